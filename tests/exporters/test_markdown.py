"""`show --markdown`, as a CommonMark parser with GitHub's tables reads it."""

import json

from markdown_it import MarkdownIt

import flowtape as library
from tests.support.billed_runs import store_run

PLANTED = [
    "<img src=x onerror=EVIL> [EVIL](https://evil.example) @EVIL #1 **EVIL**",
    "a | EVIL \\| EVIL \\\\| `EVIL` ``",
    "\n```\n# EVIL\n````\n~~~\n<!-- EVIL\r::error::EVIL \x1b[2J\u202e",
]


def tokens_of(text):
    blocks = MarkdownIt("commonmark").enable("table").parse(text)
    return [token for block in blocks for token in block.children or [block]]


def test_text_from_scripts_and_models_stays_text_and_secrets_are_hidden(cli, flowtape, monkeypatch):
    def answer(task):
        if task.call % 2:
            raise library.BackendError("refusal", task.prompt)
        return task.prompt

    secret = "planted-secret-1"
    texts = [*PLANTED, "x" * 150 + secret + "y" * 100, "z" * 19_995 + secret]
    script = cli.write(
        "flow.js",
        f"""export const meta = {{ name: {json.dumps(PLANTED[0] + secret)}, description: 'd' }}
        for (const text of args) {{
          phase(text); log(text); await agent(text); await agent(text, {{ label: text }})
        }}
        return args.join('\\n')""",
    )
    run = library.run(script, texts, backend=answer, tags={"k": PLANTED[1]})
    monkeypatch.setenv("DEPLOY_TOKEN", secret)
    text = flowtape("show", "last", "--markdown").stdout
    assert text == library.markdown(run)
    assert "plant" not in text + library.markdown(run, all=True)
    assert "\x1b" not in text and "\u202e" not in text
    tokens = tokens_of(text)
    assert {each.type for each in tokens if "EVIL" in each.content} == {"code_inline", "fence"}
    assert not [each for each in tokens if each.type.startswith(("html", "link", "image"))]
    headings = [tokens[at + 1].content for at, each in enumerate(tokens) if each.markup == "###"]
    assert headings[::2] == [
        "Failed calls",
        "Result",
        "Phases",
        "Calls, the costliest first",
        "Log",
    ]
    assert any(each.content == PLANTED[0] for each in tokens)


def test_a_large_run_is_cut_visibly_and_its_figures_are_whole(cli, flowtape):
    store_run(cli.store, "wf_a", 60, phase="Find")
    text = flowtape("show", "wf_a", "--markdown").stdout
    assert text.startswith("## `flow`: completed\n")
    assert "| `Find` | 60 | 63,000 | $0.1200 |" in text and "10 more are left out." in text
    assert flowtape("show", "wf_a", "--markdown", "--all").stdout.count("| done |") == 60
    assert "| done |" not in flowtape("show", "wf_a", "--markdown", "--status", "failed").stdout
    flowtape("show", "wf_a", "1", "--markdown", exit=2)
