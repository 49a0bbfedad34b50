import json
from pathlib import Path

import pytest

from flowtape._recorder.backends.programs.transcripts import read_transcript
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.storage.reader import read
from flowtape._recorder.journal.storage.writer import Writer
from flowtape.cli.text.call import call_text
from flowtape.cli.text.run import run_text
from flowtape.operations.reports.calls import call_details, transcripts_of
from tests.support.journals import EPOCH, Journal

SCRIPT = r"""
const schema = { type: 'object', properties: { n: { type: 'integer' } }, required: ['n'] }
phase('Count')
await agent('Count \x1b]0;title\x07 [[bad=1]][[json={"n":3}]]', { label: 'count', schema })
log('bell \x07')
return await agent('Flaky [[fail1=400]][[text=\x1b[31mred]]', { label: 'flaky \x9b2J' })
"""


def test_a_run_and_its_calls_over_two_attempts(cli, api):
    first = cli.run(SCRIPT, exit=3)
    assert cli("show", "last", "--json").json == json.loads(
        Path(first["path"], "run.json").read_text()
    )
    call = cli("show", "last", "count", "--json").json
    assert (call["result"], call["options"]["schema"]["required"]) == ({"n": 3}, ["n"])
    assert (call["model_asked"], call["models_used"]) == ("claude-haiku-4-5", ["claude-haiku-4-5"])
    assert ["rejected" in each for each in call["tries"]] == [True, False]

    api.launch = 1
    cli("resume", "last")
    run, reused = cli("show", "last").stdout, cli("show", "last", 1).stdout
    assert "attempt 2 of 2 (completed)" in run
    assert r"flaky \x9b2J" in run and r"bell \x07" in run and r"\x1b[31mred" in run
    assert "from call 1 of attempt 1" in reused
    assert 'rejected output\n    {"wrong": 1}' in reused and "'n' is a required property" in reused
    assert not set(run + reused) & set("\x1b\x07\x9b")

    failed = cli("show", "last", "--attempt", 1, "--status", "failed", "--json").json
    assert [(each["call"], each["error"]["kind"]) for each in failed] == [(2, "invalid_request")]
    assert "has 2 attempts" in cli("show", "last", "--attempt", 3, exit=2).stderr


def test_a_dry_call_says_so(cli):
    recording = read(Path(cli.run("return await agent('hi')")["path"], "journal.jsonl"))
    call = recording.run.latest.calls[0]
    assert call_text(call, recording, transcripts_of(call, recording), False).startswith(
        "done (dry"
    )
    assert call_details(call, recording)["dry"] is True


def test_a_large_run_lists_its_failures_and_counts_the_rest():
    journal = Journal()
    for number in range(1, 1001):
        journal.answer(journal.call(f"item-{number}"), error="broke" if number == 900 else None)
    recording = journal.end("degraded").recording
    text = run_text(recording, recording.path.parent, None, (), False)
    assert len(text.splitlines()) < 80
    assert "900  failed    item-900" in text and "and 950 more (950 done)" in text
    assert "item-1000" in run_text(recording, recording.path.parent, None, (), True)
    assert "item-1 " not in run_text(recording, recording.path.parent, None, ("failed",), False)


def test_a_call_is_running_only_while_a_process_holds_its_run(cli):
    journal = Journal()
    journal.call("slow")
    with Writer(journal.save(cli)):
        assert "1  running   slow" in cli("show", "wf_hand").stdout
    assert cli("show", "wf_hand", "slow").stdout.startswith("unfinished: call 1")


def test_a_run_without_an_attempt(cli):
    journal = Journal().save(cli) / "journal.jsonl"
    journal.write_bytes(journal.read_bytes().splitlines(keepends=True)[0])
    assert "before its first attempt" in cli("show", "wf_hand").stdout
    assert "has no attempt" in cli("show", "wf_hand", 1, exit=2).stderr


def test_an_imported_call_with_tools_a_worktree_and_a_transcript(cli):
    journal = Journal(imported=ev.Imported(client="claude-code", path="/x", missing=("script",)))
    journal.call("fix", tools="reported", transcript="agent.jsonl")
    edit = {"id": "t", "name": "Edit", "state": "done", "writes": True, "summary": "a.py"}
    tree = {"state": "kept", "path": "/trees/1", "branch": "b", "base": "c0ffee"}
    journal.add(
        ev.ToolUsed(call=1, started=EPOCH, at=EPOCH, **edit),
        ev.WorktreeChanged(call=1, at=EPOCH, **tree),
    )
    journal.answer(1)
    folder = journal.end().save(cli, cli.project / "theirs")
    said = [{"type": "text", "text": "\n".join(map(str, range(20)))}]
    (folder / "agent.jsonl").write_text(
        json.dumps({"type": "assistant", "message": {"content": said}})
    )
    recording = read(folder / "journal.jsonl")
    assert "missing from that recording: script" in run_text(
        recording, recording.path.parent, None, (), False
    )
    call = recording.run.latest.calls[0]
    text = call_text(call, recording, transcripts_of(call, recording), False)
    for expected in ("may have changed files", "kept: /trees/1", "writes   a.py", "and 12 more"):
        assert expected in text
    assert "      19\n" in call_text(call, recording, transcripts_of(call, recording), True)


def test_both_clients_transcripts_read_as_turns(cli):
    use = {"type": "tool_use", "name": "Read", "input": {"path": "a"}}
    result = {"type": "tool_result", "content": [{"type": "text", "text": "text of a"}]}
    command = {"type": "command_execution", "command": "ls", "aggregated_output": "a"}
    events = [
        {"type": "user", "message": {"content": "Look"}},
        {"type": "assistant", "message": {"content": [use, 7]}},
        {"type": "user", "message": {"content": [result]}},
        {"type": "item.completed", "item": command},
        {"type": "item.completed", "item": {"type": "agent_message", "text": "Seen"}},
        ["something else"],
    ]
    cli.write("t.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, events)) + '\r\n{"type": "us')
    assert [(turn.role, turn.text) for turn in read_transcript(cli.project, "t.jsonl").turns] == [
        ("user", "Look"),
        ("tool", 'Read {"path":"a"}'),
        ("output", "text of a"),
        ("tool", "ls"),
        ("output", "a"),
        ("agent", "Seen"),
    ]


@pytest.mark.parametrize("name", ["../other.jsonl", "{project}/other.jsonl", "link", ".", "a\0b"])
def test_a_transcript_is_never_read_from_outside_the_runs_folder(cli, name):
    other = cli.write("other.jsonl", '{"type": "user", "message": {"content": "not ours"}}')
    (folder := cli.project / "run").mkdir()
    (folder / "link").symlink_to(other)
    assert read_transcript(folder, name.format(project=cli.project)) is None


def test_the_shell_completes_runs_and_calls(cli):
    journal = Journal()
    for label in ("review:auth", "review $(two words)", "report"):
        journal.call(label)
    journal.save(cli)

    def complete(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        return cli(env={"_FLOWTAPE_COMPLETE": "bash_complete", **words}).stdout.split()

    assert complete("flowtape watch wf") == ["plain,wf_hand"]
    assert complete("flowtape show wf_hand rev") == ["plain,review:auth"]
    assert complete("flowtape show wf_none rev") == []
