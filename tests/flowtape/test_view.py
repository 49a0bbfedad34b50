import json
import re
import stat
from pathlib import Path

import pytest

import flowtape
from flowtape._exporters.page import document
from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.storage.reader import read
from flowtape._recorder.workspace.git import GitError
from flowtape._recorder.workspace.scratch import ScratchRepository
from flowtape.operations.edits import changes
from flowtape.operations.reports.page import destination, served_json, served_page
from tests.support.file_agents import Project, sequence
from tests.support.journals import Journal

SECRET = 'hunter2/Zq81"Lm40xTw97Rd'
MARKUP = "</script><!-- data --><img src=x>"


def embedded(page, name):
    return json.loads(re.search(f'<script type="application/json" id="{name}">(.*?)<', page)[1])


def page_of(run, **options):
    return Path(flowtape.view(run, **options).path).read_text()


def fetched(folder, name, **query):
    return json.loads(served_json(Context.current(), read(folder / "journal.jsonl"), name, query))


def test_the_page_is_private_whole_and_holds_markup_only_as_text(cli):
    script = "await agent(args, { label: args, phase: args }); log(args); throw Error(args)"
    run_id = cli.run(script, "--args", MARKUP, exit=1)["run_id"]
    path = Path(cli("view", "last").stdout.strip())
    page = path.read_text()
    assert path == cli.project / f"{run_id}.html"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert "<img" not in page and page.count("</script>") == 4
    assert "A dry run" in page and "The script failed" in page
    assert embedded(page, "details-1")[0]["work"]["prompt"] == {"text": MARKUP}


def test_audit_findings_and_what_an_import_lacks_are_on_the_page(cli):
    journal = Journal(imported=ev.Imported(client="claude-code", path="/x", missing=("args",)))
    journal.answer(journal.call("bad"), error="broke")
    journal.end("degraded").save(cli)
    done = cli("view", "wf_hand", "-o", "out.html", "--json").json
    page = Path(done["path"]).read_text()
    assert done["analysis"]["critical_path"] == [1]
    assert "swallowed-failure" in [each["code"] for each in embedded(page, "run")["findings"]]
    assert "Missing from that recording: args." in page


def test_a_run_without_an_attempt_has_a_page(cli):
    (Journal().save(cli) / "journal.jsonl").write_text("")
    assert "has no attempt" in Path(cli("view", "wf_hand").stdout.strip()).read_text()
    assert "Cannot write" in cli("view", "wf_hand", "-o", "no/such.html", exit=2).stderr


def test_the_page_goes_nowhere_that_it_should_not(cli):
    recording = Journal("../../wf_x", imported=ev.Imported(client="c", path="/x")).recording
    recording.path = cli.write("theirs/journal.jsonl", "").parent
    assert destination(recording, cli.project) == cli.project / "______wf_x.html"
    for output in (recording.path, cli.write("mine/journal.jsonl", "")):
        with pytest.raises(InputError):
            destination(recording, output)


def test_a_run_too_large_for_a_browser_has_its_long_texts_shortened(cli, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    script = cli.script(
        "await agent('x'.repeat(990) + args + 'x'.repeat(4000)); await agent('short')"
    )
    run = flowtape.run(script, SECRET, backend="dry")
    monkeypatch.setattr(document, "MOST_CONTENT", 4000)
    long, short = (each["work"]["prompt"]["text"] for each in embedded(page_of(run), "details-1"))
    assert long.startswith("x" * 990 + "[hidden]xx…") and short == "short"


def test_transcripts_come_only_when_asked_for_and_are_redacted(cli, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    journal = Journal()
    journal.answer(journal.call("look", transcript="t.jsonl"))
    folder = journal.end().save(cli)
    blocks = [
        {"type": "tool_use", "name": "Bash", "input": {"command": f"login {SECRET}"}},
        {"type": "tool_result", "content": f"def source_code(): {SECRET}"},
    ]
    (folder / "t.jsonl").write_text(json.dumps({"type": "user", "message": {"content": blocks}}))

    assert "source_code" not in page_of(folder)
    page = Path(cli("view", folder, "--transcripts", env={"MY_TOKEN": SECRET}).stdout.strip())
    (detail,) = embedded(page.read_text(), "details-1")
    tool, output = detail["work"]["tries"][0]["turns"]
    assert (tool["name"], tool["parts"]) == ("Bash", [["command", {"text": "login [hidden]"}]])
    assert output["parts"] == [["", {"text": "def source_code(): [hidden]"}]]
    assert fetched(folder, "call", call="1") == detail
    assert fetched(folder, "matches", text="SOURCE_CODE bash") == [1]
    assert fetched(folder, "matches", text="hunter2") == []


@pytest.mark.parametrize("group_bytes", [1, 1 << 20])
def test_a_patch_comes_only_when_asked_for_and_is_the_commands(cli, monkeypatch, group_bytes):
    monkeypatch.setattr(changes, "GROUP_BYTES", group_bytes)
    Project(cli, ["a", "b"])
    like_a_commit = "0" * 40
    prompts = [f"echo {like_a_commit} | tee a > b", "true", "echo x > .env", "rm a; mkdir a; :>a/c"]
    cli.write(
        "flow.js",
        "export const meta = { name: 'test', description: 'A test' }\n"
        "for (const each of args) await agent(`${each}; echo done`)",
    )
    run = flowtape.run("flow.js", prompts, backend="command", command="sh")
    assert "diff --git a/a" not in page_of(run)
    details = embedded(page_of(run, transcripts=True), "details-1")
    found = [flowtape.changes(run, number) for number in "134"]
    first, *rest = ({"text": each.patch.decode(), "warnings": each.warnings} for each in found)
    assert [each["work"]["patch"] for each in details] == [first, None, *rest]
    assert [each.patch.count(b"diff --git") for each in found] == [2, 0, 2]


def test_a_patch_that_cannot_be_made_costs_no_other(cli, monkeypatch):
    project, patches = Project(cli, ["a", "b", "c"]), ScratchRepository.patches
    project.run(sequence("edit a", "edit b", "edit c"))

    def failing(self, several):
        if any("b" in files for files in several):
            raise GitError("no")
        return patches(self, several)

    monkeypatch.setattr(ScratchRepository, "patches", failing)
    details = embedded(page_of(project.path, transcripts=True), "details-1")
    a, b, c = (each["work"]["patch"] for each in details)
    assert "a/a" in a["text"] and "a/c" in c["text"]
    assert b == {"text": "", "warnings": ["The patch could not be made: no"]}


def test_a_key_in_a_patchs_lines_is_left_out(cli):
    project = Project(cli, ["a"])
    project.write("a", f"-----BEGIN PRIVATE KEY-----\n{'MIIE' * 8}\n{'QUJD' * 8}\n")
    project.commit()
    project.add_line = lambda name, *_: project.write(name, "gone\n")
    project.run(sequence("edit a"))
    assert b"-QUJD" in flowtape.changes(project.path).patch
    page = page_of(project.path, transcripts=True)
    assert "diff --git a/a" in page and "QUJD" not in page


def test_no_part_of_a_secret_is_quoted_as_a_change_or_a_label(cli):
    old, new = (f"sk-ant-api03-{'a' * 40}{end * 30}" for end in "XY")
    script = "for (const key of args) await agent('Sign in. '.repeat(9) + key)"
    run = flowtape.run(cli.script(script), [old, new + "Y"], backend="dry")
    flowtape.resume(run, args=[new, new + "Z"])
    page = page_of(run)
    assert embedded(page, "attempt-2")["calls"][0]["why"]["text"].startswith("prompt changed")
    assert "XXXX" not in page and "YYYY" not in page


def test_a_served_page_is_given_prompts_only_with_their_call(cli):
    journal = Journal()
    journal.answer(journal.call("first"))
    folder = journal.end().save(cli)
    data = fetched(folder, "data")
    assert data["attempt"]["calls"][0]["label"] == "first" and "Do it" not in json.dumps(data)
    assert fetched(folder, "call", attempt="1", call="1")["work"]["prompt"] == {"text": "Do it"}
    assert fetched(folder, "data", since=data["run"]["version"]) is None
    for name, query in (
        ("data", {"attempt": "2"}),
        ("data", {"attempt": "x"}),
        ("call", {}),
        ("x", {}),
    ):
        with pytest.raises(InputError):
            fetched(folder, name, **query)
    assert b"connect-src" in served_page("../") and "connect-src" not in page_of(folder)
