"""Files as people save them, and text that is made to be slow to read."""

import json
import random
import re
import subprocess
import tomllib
from pathlib import Path

import pytest

import flowtape
from flowtape._exporters import usage
from flowtape._recorder import redaction
from flowtape._recorder.backends.programs import config_files
from flowtape._recorder.backends.programs.codex import tools
from flowtape._recorder.context import Context
from flowtape._recorder.errors import FlowtapeError, InputError
from flowtape._recorder.journal.storage import reader
from flowtape._recorder.journal.storage.needle import Needle
from flowtape._recorder.journal.views.inputs import pattern_of
from flowtape._recorder.project import same_project
from flowtape._recorder.reading import read_config
from flowtape._recorder.schemas import InvalidSchema, Schema
from flowtape._recorder.script.source import read_script
from flowtape._recorder.workspace import front_matter
from flowtape._recorder.workspace.privacy import private_files
from flowtape._recorder.workspace.worktree_include import copy_included
from flowtape._replay.claude.convert.engine_messages import has_our_wording
from flowtape._replay.claude.files import rows, session
from flowtape.cli.script_args import read_text
from flowtape.operations.native import hooks
from tests.support.file_agents import Project

UTF16 = pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])


def with_pattern(pattern):
    return Schema({"type": "object", "properties": {"a": {"pattern": pattern}}})


@UTF16
@pytest.mark.parametrize(
    "read",
    [
        read_script,
        read_text,
        reader.read,
        read_config,
        rows.read_bytes,
        lambda path: list(rows.lines_of(path)),
        lambda path: copy_included(path.parent, path.parent / "worktree"),
    ],
)
def test_utf16_is_refused_by_name(cli, read, encoding):
    subprocess.run(["git", "init", "-q"], check=True)
    (path := cli.project / ".worktreeinclude").write_text("local.env\r\n", encoding)
    with pytest.raises((FlowtapeError, OSError), match="Save it as UTF-8"):
        read(path)


def test_an_import_reports_a_journal_in_utf16(cli):
    journal = (Path(__file__).parents[1] / "golden/format-2/journal.jsonl").read_text("utf-8")
    cli.write("sent/journal.jsonl", "").write_text(journal, "utf-16")
    (skipped,) = flowtape.import_runs("sent").errors
    assert "UTF-16" in skipped.error


def test_an_agent_definition_in_utf16_is_not_passed_over(cli, play):
    cli.write(".claude/agents/a.md", "").write_text("---\r\nname: Explore\r\n---\r\n", "utf-16")
    asked = play("claude", [], agent_type="Explore")
    assert "a.md. It is UTF-16" in str(asked.error)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
def test_denied_files_stay_private_however_the_rules_are_saved(cli, encoding):
    rules = [None, "Read(./café/**)", f"Read(/{cli.project}/a/b)", "Read(~/*.vault)"]
    rules += [f"Read(/{cli.project.parent}/*/c.txt)", "Read(//**/*.db)", "Read(//other/open.txt)"]
    text = json.dumps({"permissions": {"deny": rules}}, ensure_ascii=False, indent=1)
    cli.write(".claude/settings.json", "").write_text(text, encoding, newline="\r\n")
    is_private = private_files(cli.project, {"HOME": str(cli.project)})
    assert all(map(is_private, ["café/x", "cafe\u0301/x", "a/b/c", "my.vault", "c.txt", "d/e.db"]))
    assert not any(map(is_private, ["a/c", "open.txt"]))


def test_a_subfolders_rules_count_for_a_run_in_it(cli):
    cli.write("app/.claude/settings.json", '{"permissions": {"deny": ["Read(./vault)"]}}')
    assert private_files(cli.project, cli.env, cli.project / "app/src")("app/vault")


DENY = '{"permissions": {"deny": ["Read(./vault)"]}}'


@pytest.mark.parametrize(
    "content",
    [
        DENY.replace('"]', '",]').encode(),
        f"// Ours\n{DENY}".encode(),
        DENY.replace("[", "").replace("]", "").encode(),
        f"[{DENY}]".encode(),
        DENY.encode("utf-16-be"),
    ],
    ids=["last comma", "comment", "no list", "no object", "UTF-16"],
)
def test_deny_rules_that_cannot_be_read_are_not_passed_over(cli, content):
    cli.write(".claude/settings.json", "").write_bytes(content)
    with pytest.raises(InputError, match=r"settings\.json cannot be read"):
        private_files(cli.project, cli.env)


@pytest.mark.parametrize(
    "content",
    [DENY.encode("utf-16"), DENY.replace("{", '{"name": "\\ud83d", ', 1).encode()],
    ids=["UTF-16 with a BOM", "half an emoji"],
)
def test_odd_settings_that_claude_code_obeys_are_read(cli, content):
    cli.write(".claude/settings.json", "").write_bytes(content)
    assert private_files(cli.project, cli.env)("vault")


def test_no_agent_starts_and_no_file_is_copied_until_the_deny_rules_can_be_read(cli):
    subprocess.run(["git", "init", "-q"], check=True)
    cli.write("vault", "hush")
    rules = cli.write(".claude/settings.json", DENY + ",")
    options = {"backend": "command", "command": "touch ../asked"}
    run = flowtape.run(cli.script("await agent('q')"), **options)
    assert run.status == "paused" and str(rules) in cli("show", "last").stdout
    assert not (cli.project / "../asked").exists()
    rules.write_text(DENY)
    assert flowtape.resume(run).status == "completed"
    rules.write_text(DENY + ",")
    with pytest.raises(InputError, match="The deny rules in"):
        flowtape.resume(run)


def test_a_transcript_in_utf16_is_named_wherever_it_is_read(cli):
    project = Project(cli, repository=False)
    project.run("await agent('read a')")
    (started,) = (each for each in cli.events({"path": project.path}) if each["event"] == "try")
    cli.write(project.path / started["transcript"], "").write_text("{}\r\n{}\r\n", "utf-16")
    assert "Save it as UTF-8" in cli("show", "last", 1).stdout
    assert "Save it as UTF-8" in cli("search", "absent", exit=None).stderr
    assert "Save it as UTF-8" in cli("share", "last", "--transcripts", "-o", "out", exit=2).stderr


@pytest.mark.parametrize(
    ("suffix", "meta", "child", "parent"),
    [
        (
            "js",
            "export const meta = {\n name: 'NAME', description: 'é' }\n",
            "return `漢\n😀`\n",
            "return [await workflow('child'), await workflow({ scriptPath: 'PATH' })]",
        ),
        (
            "py",
            "from flowtape import workflow\nmeta = {'name': 'NAME', 'description': 'é'}\n",
            "async def main(args):\n    return '''漢\n😀'''\n",
            "from pathlib import Path\nasync def main(args):\n"
            "    return [await workflow('child'), await workflow(Path('PATH'))]",
        ),
    ],
    ids=["javascript", "python"],
)
def test_a_child_with_a_bom_and_crlf_is_the_same_script(cli, suffix, meta, child, parent):
    path = cli.write(f".claude/workflows/дочерний.{suffix}", "")
    path.write_text(meta.replace("NAME", "child") + child, "utf-8-sig", newline="\r\n")
    script = cli.write(f"flow.{suffix}", meta + parent.replace("PATH", str(path)))
    assert flowtape.run(script, backend="dry", trust_project=True).result == ["漢\n😀"] * 2


@pytest.mark.parametrize(
    ("text", "items"),
    [
        ("[\"a, b\", 'c # d'] # e", ["a, b", "c # d"]),
        ("[Bash(a, b), # c, d\n  Read, x[1],\n  ]", ["Bash(a, b)", "Read", "x[1]"]),
        ("[]", []),
        ('["\\ud800"]', ["\ufffd"]),
    ],
)
def test_a_list_in_front_matter(text, items):
    fields, body = front_matter.split(f"---\ntools: {text}\n---\nBody")
    assert fields == {"tools": items}
    assert front_matter.split(front_matter.join(fields, body)) == (fields, body)


def test_globs_match_what_their_regular_expressions_do():
    meanings = {"a": "a", "b": "b", "/": "/", "?": "[^/]", "*a": "[^/]*a", "**b": ".*b"}
    meanings |= {"**/": "(?:.*/)?", "{a,b/}": "(?:a|b/)", "{,{a,b}?}": "(?:|[ab][^/])"}
    chance = random.Random(1)
    for _ in range(500):
        parts = chance.choices(list(meanings), k=chance.randint(1, 4))
        expected = re.compile("".join(map(meanings.get, parts)) + "(?:/.*)?")
        pattern = pattern_of(("".join(parts),))
        for length in range(8):
            path = "".join(chance.choices("ab/", k=length))
            assert pattern.fullmatch(path) == bool(expected.fullmatch(path)), (parts, path)


@pytest.mark.parametrize(
    ("glob", "path"),
    [
        ("app/[id]/*", "app/[id]/a"),
        ("{{name}}/*.py", "{{name}}/a.py"),
        ("a{,b", "a{,b"),
        ("café/*", "cafe\u0301/a"),
    ],
)
def test_a_glob_matches_names_with_its_own_marks(glob, path):
    assert pattern_of((glob,)).fullmatch(path)


# If its time grew by the square of its length, each would take minutes or hours.
@pytest.mark.parametrize(
    ("read", "unit"),
    [
        (lambda text: pattern_of((text[:300] + "b",)).fullmatch("a/" * 40), "**/"),
        (lambda text: pattern_of((text[:300] + "b",)).fullmatch("a"), "{,}"),
        (lambda text: pattern_of((text[:300] + "b",)).fullmatch("a" * 200), "*a"),
        (lambda text: usage._FORMULA.sub("'", text), "\n"),
        (lambda text: tools._effects_of({"name": "exec", "input": text}), "'\\"),
        (lambda text: list(redaction.secrets_in_environment({"A_HEADERS": text})), "a"),
        (lambda text: redaction._OPTION_NAME.fullmatch(text + "!"), "a_"),
        (lambda text: Needle(f"a{text}a"), " "),
        (has_our_wording, "a"),
        (session.thrown, "\n"),
    ],
)
def test_a_long_repetition_is_read_once(read, unit):
    read(unit * (500_000 // len(unit)))


def test_a_run_in_a_folder_whose_name_is_not_utf8_is_of_that_project(cli):
    is_here = same_project(cli.project / "caf\udce9", cli.env)
    assert is_here(f"{cli.project}/caf\ufffd") and not is_here(f"{cli.project}/other")


def test_totals_that_no_journal_could_hold_are_left_out(play):
    events = [{"type": "turn.completed", "usage": {"output_tokens": 1e308}}]
    asked = play("codex", events)
    assert (asked.error, asked.requests) == (None, [])


def test_a_pattern_that_would_fill_memory_is_refused():
    with_pattern(r"^([0-9a-f]{64},){100}.{1,999999}$")
    for pattern in ("(a{999}){999}", "a{200000,}", "[" * 200_000):
        with pytest.raises(InvalidSchema, match="use minLength"):
            with_pattern(pattern)


@pytest.mark.parametrize(
    "requests", ["[" * 100_000, '[{"model": "m", "usage": {"cache_creation": 1}}]'], ids=len
)
def test_odd_input_from_the_plugin_is_explained(requests):
    given = f'{{"session": "s", "run": "r", "requests": {requests}}}'
    with pytest.raises(InputError, match="cannot read"):
        hooks.answer(Context.current(), "price", given.encode())


def test_inline_toml_reads_back_as_it_was_given():
    value = {"a.b": [{"c": '\x7f\n"é😀'}, 1.5, True], "lone": "\ud800"}
    assert tomllib.loads(f"v={config_files.inline_toml(value)}")["v"] == value | {"lone": "?"}
