"""`==` on long strings, which the engine alone gets wrong."""

import flowtape

SAME = "const joined = 'é' + 'x'.repeat(9000), whole = await agent(joined)\n"


def run(cli, body):
    return flowtape.run(cli.script(SAME + body), backend=lambda task: task.prompt)


def test_equal_strings_are_equal_however_they_were_made(cli):
    cases = {
        "whole == joined": True,
        "joined != whole": False,
        "whole == joined + '!'": False,
        "(() => { return(whole)==joined })()": True,
        "`${await agent(joined) == 'é' + whole.slice(1)}`": "true",
        "whole == joined == (joined == whole)": True,
        "[whole] == joined": True,
        "[['1', 1], [null, undefined], [{}, {}]].map(([a, b]) => a == b)": [True, True, False],
        "'whole == joined'": "whole == joined",
    }
    assert run(cli, f"return [{', '.join(cases)}]").result == list(cases.values())


def test_an_error_after_a_comparison_keeps_its_column(cli):
    loose, strict = (
        run(cli, f"if (whole {operator} whole && '😀') null.x").failure.position
        for operator in ("== ", "===")
    )
    assert (loose.line, loose.column) == (strict.line, strict.column)
