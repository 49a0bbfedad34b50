import json

from flowtape.operations.lookup import BUNDLED


def save(folder, file, name, description):
    path = folder / ".claude" / "workflows" / file
    path.parent.mkdir(parents=True, exist_ok=True)
    meta = json.dumps({"name": name, "description": description})
    path.write_text(f"export const meta = {meta}\nreturn {json.dumps(description)}")
    return str(path)


def test_the_listing_says_which_file_a_name_runs_and_which_cannot_be_read(cli):
    ours = save(cli.project, "any-name.js", "bughunt", "Ours")
    mine = save(cli.home, "hunt.js", "bughunt", "Mine")
    save(cli.home, "notes.js", "notes", "Two\nlines \x1b[2J")
    broken = cli.write(".claude/workflows/broken.js", "return 1")
    cli.write(".claude/workflows/workflow.d.ts", "declare const args: any")
    cli("trust")
    bundled = [path.stem for path in sorted(BUNDLED.glob("*.js"))]

    listing, printed = cli("workflows", "--json").json, cli("workflows")

    assert [(w["name"], w["origin"], w["shadowed_by"]) for w in listing["workflows"]] == [
        ("bughunt", "project", None),
        ("bughunt", "user", ours),
        ("notes", "user", None),
        *((name, "bundled", ours if name == "bughunt" else None) for name in bundled),
    ]
    [problem] = listing["unreadable"]
    assert problem.startswith(f"{broken}:1:1: a workflow's first statement must be")
    rows = [line.split(maxsplit=2) for line in printed.stdout.splitlines()]
    assert rows[1:3] == [["bughunt", "project", "Ours"], ["notes", "user", r"Two lines \x1b[2J"]]
    assert len(rows) == 2 + len(bundled)
    assert f"shadowed: bughunt in {mine}, by {ours}" in printed.stderr
    assert f"unreadable: {problem}" in printed.stderr
    assert cli("run", "bughunt", "--backend", "dry").stdout == "Ours\n"
