"""What the real client recorded, read whole, changed, and in parts."""

import asyncio
import json
import re
import shutil
from pathlib import Path

import pytest

from flowtape._recorder.journal.events import CallMade
from flowtape._recorder.journal.views.summary import summarise
from flowtape._replay.claude.convert.keys import traced
from flowtape._replay.claude.files.transcripts import is_prompt
from tests.support.recordings import audit, open_run, replay

RECORDINGS = Path(__file__).with_name("recordings")
CASES = sorted(path.parent.name for path in RECORDINGS.glob("*/expected.json"))
HOOKED = ("hook-stopped", "v220-hook-stopped")
DEGRADED = ("failure", "failures-resumed", "v220-failures-resumed", *HOOKED)
# The client wrote only a stream's first usage, or nothing for an empty answer.
UNDERCOUNTED = ("v220-uneven-pipeline", *HOOKED)


def tokens(summary):
    return summary["usage"]["input_tokens"] + summary["usage"]["output_tokens"]


@pytest.mark.parametrize("name", CASES)
def test_every_key_matches_and_the_replay_and_the_totals_are_the_clients(name, monkeypatch):
    expected = json.loads((RECORDINGS / name / "expected.json").read_bytes())
    if (project := RECORDINGS / name / "cwd").is_dir():
        monkeypatch.chdir(project)
    recording = open_run(RECORDINGS / name)
    run, summary, report = recording.run, summarise(recording), audit(recording)

    killed = expected["status"].startswith("process killed")
    status = "degraded" if name in DEGRADED else "interrupted" if killed else expected["status"]
    assert (run.id, summary.status, summary.result) == (
        expected["run_id"],
        status,
        expected["result"],
    )
    assert expected["calls_in_last_launch"] in (None, summary.calls.total)
    live = [sum(call.live for call in attempt.calls) for attempt in run.attempts]
    assert live == expected.get("live_agents_per_launch", live)
    assert len(live) == expected.get("launches", len(live))
    assert all(attempt.started.launch.reproduced for attempt in run.attempts)

    taken_up = sum(call.state != "queued" for attempt in run.attempts for call in attempt.calls)
    assert (report.ok, report.keys.checked, report.keys.matched) == (True, taken_up, taken_up)
    is_flat = expected["reference_version"] < "2.1.305"
    assert report.keys.schemes == ["flat" if is_flat else "branching"]
    assert report.paid_twice == expected["paid_twice"]
    assert [each.code for each in report.waste] == ["schema-retry"] * (
        name in ("schema", "failure")
    )

    true = expected["true_tokens"]
    if name in UNDERCOUNTED:
        assert run.usage.tokens < true["total"]
    else:
        assert (run.usage.tokens, run.usage.output_tokens) == (true["total"], true["output_tokens"])
    # What a request that was in flight at a kill has cost is not known either.
    assert run.usage.complete == (name not in UNDERCOUNTED and "killed" not in name)
    assert run.usage.cost_usd > 0

    replayed = asyncio.run(replay(run))
    assert (replayed.identical, replayed.result) == (True, expected["result"])


def test_every_path_of_a_run_gives_the_same_head_and_nothing_is_written(recorded, ask, cli):
    run = recorded("resumed")
    before = {path: path.read_bytes() for path in run.files}
    head = cli("show", run.folder, "--json").json["head"]
    for path in (run.journal, run.run_file, run.session, run.home):
        assert open_run(path).head == head
    assert ask("replay", run.folder, "--attempt", 1)["result"]["r"][1] is None
    assert "Check b" in json.dumps(ask("show", run.folder, 2))
    assert {path: path.read_bytes() for path in run.files} == before
    assert not cli.store.exists()
    recorded("parallel")
    shutil.copytree(run.home.with_name("parallel"), run.home, dirs_exist_ok=True)
    assert "several" in ask("show", run.home, exit=2)


def test_tools_tell_a_writing_call_from_a_reading_one(recorded):
    run = recorded("sequential")
    assert [call.wrote for call in open_run(run.folder).run.latest.calls] == [False, False]
    run.edit(run.transcripts, '"echo hi"', '"echo hi > file"')
    assert [call.wrote for call in open_run(run.folder).run.latest.calls] == [True, False]
    run.edit(run.transcripts, '"name":"Bash"', '"name":"Grep"')
    first, _ = open_run(run.folder).run.latest.calls
    assert (first.wrote, first.sealed, first.tools[0].state) == (False, False, "done")


@pytest.mark.parametrize(
    ("name", "where", "old", "new", "kind"),
    [
        ("sequential", "journal", "R:Polish", "R:Varnish", "return"),
        ("sequential", "journal", '"R:Draft a', '"R:Craft a', "call"),
        ("sequential", "run_file", '"final":"R:', '"final":"Q:', "return"),
        ("sequential", "transcripts", "  Polish", "  Varnish", "call"),
        ("sequential", "files", "`Polish", "`Varnish", "call"),
        ("sequential", "session", "first pass", "rough cut", "contradiction"),
        ("nested-fan-outs", "journal", "R:Warm up", "R:Cool down", "contradiction"),
        ("nested-fan-outs", "run_file", '"2 {', '"3 {', "log"),
        ("script-throws", "run_file", "Error: gave up", "Error: went on", "throw"),
    ],
)
def test_a_changed_recording_diverges(recorded, ask, name, where, old, new, kind):
    run = recorded(name)
    paths = getattr(run, where)
    run.edit(paths if isinstance(paths, list) else [paths], old, new)
    assert ask("replay", run.folder, exit=1)["divergence"]["kind"] == kind


@pytest.mark.parametrize("lines", [1, 2])
def test_a_changed_key_fails_the_audit_alone(recorded, ask, lines):
    run = recorded("parallel")
    text = run.journal.read_text()
    run.journal.write_text("v2:00000".join(text.rsplit("v2:e815d", lines)))
    report = ask("audit", run.folder, exit=1)
    assert (report["keys"]["checked"], report["keys"]["matched"]) == (4, 3)
    assert report["findings"][0]["calls"] == [2]


@pytest.mark.parametrize("change", ["prefix", "hash", "newer"])
def test_keys_of_another_scheme_are_unverifiable_and_calls_replay_by_prompt(recorded, ask, change):
    run = recorded("resumed")
    if change == "newer":
        run.edit(run.files, "2.1.358", "2.2.0")
        run.edit([run.journal], "v2:93f755", "v2:000000")
    else:
        run.edit([run.journal], '"v2:', '"v3:' if change == "prefix" else '"v2:0')
    report = ask("audit", run.folder)
    assert "unverifiable-keys" in [finding["code"] for finding in report["findings"]]
    assert report["keys"]["checked"] == report["keys"]["matched"] < 8
    assert report["paid_twice"] == 1
    assert ask("replay", run.folder)["result"] == run.expected["result"]


def test_a_missing_child_is_unverifiable_until_the_keys_confirm_one(recorded, ask, cli):
    run = recorded("nested")
    summary = ask("show", run.folder)
    assert (summary["calls"]["total"], tokens(summary)) == (4, 5280)
    assert summary["imported"]["missing"] == ["child workflow child"]
    assert "'child' was not found" in ask("replay", run.folder, exit=5)["unverifiable"]
    assert ask("audit", run.folder)["keys"]["checked"] == 1

    ask("import", run.home)
    child = (run.home / "cwd/.claude/workflows/child.js").read_text()
    cli.write(".claude/workflows/any.js", child.replace("Child", "Kid"))
    assert "do not confirm" in ask("replay", run.id, exit=5)["unverifiable"]
    cli.write(".claude/workflows/any.js", child)
    assert ask("replay", run.id)["result"] == run.expected["result"]
    assert ask("audit", run.id)["keys"]["matched"] == 4


def test_a_missing_script_gives_every_call_and_replays_once_supplied(recorded, ask, cli):
    run = recorded("failure")
    script = cli.write("found.js", run.script)
    run.remove(run.session, run.run_file, *run.scripts)
    recording = open_run(run.folder)
    calls = recording.run.latest.calls
    assert [call.made.prompt for call in calls][::3] == ["Fine", "Carry on"]
    assert [call.state for call in calls] == ["done", "failed", "failed", "done"]
    assert recording.run.usage.tokens == 12360
    assert recording.run.created.imported.missing == ("run file", "main transcript", "script")
    assert "--script" in ask("replay", run.folder, exit=5)["unverifiable"]
    assert ask("replay", run.folder, "--script", script)["result"] == run.expected["result"]
    cli.write("found.js", script.read_text().replace("Carry on", "Stop"))
    assert ask("replay", run.folder, "--script", script, exit=1)["divergence"]["call"] == 4


def test_missing_args_are_unverifiable_and_a_resume_asks_for_them(recorded, ask):
    run = recorded("sequential")
    record = json.loads(run.run_file.read_bytes())
    run.remove(run.session, run.run_file)
    assert "args" in ask("replay", run.folder, exit=5)["unverifiable"]
    assert "--args" in ask("resume", run.folder, "--backend", "dry", exit=2)
    resumed = ask("resume", run.folder, "--backend", "dry", "--args", json.dumps(record["args"]))
    assert (resumed["calls"]["live"], resumed["result"]) == (0, run.expected["result"])


@pytest.mark.parametrize(
    ("kept", "attempts", "spent", "exit"),
    [
        (["journal"], 2, 0, 5),
        (["run_file"], 1, 0, 5),
        (["transcripts"], 1, 6600, 5),
        (["journal", "transcripts"], 2, 6600, 5),
        (["journal", "run_file"], 2, 0, 0),
        (["journal", "run_file", "transcripts"], 2, 6600, 0),
        (["journal", "run_file", "transcripts", "session"], 2, 6600, 0),
    ],
)
def test_flattened_renamed_parts_give_what_they_hold(
    recorded, ask, cli, kept, attempts, spent, exit
):
    run = recorded("resumed")
    parts = [getattr(run, part) for part in kept]
    paths = [path for part in parts for path in (part if isinstance(part, list) else [part])]
    for number, path in enumerate(paths):
        # As an editor on Windows would save them.
        text = "\ufeff" + path.read_text().replace("\n", "\r\n\r\n")
        cli.write(f"a bug report/{number}{path.suffix}", text)
    summary = ask("show", "a bug report")
    assert (summary["attempts"], tokens(summary)) == (attempts, spent)
    assert summary["usage"]["complete"] == ("transcripts" in kept)
    assert ("missing" in summary["imported"]) == (len(kept) < 4)
    assert ask("replay", "a bug report", exit=exit)["identical"] is (None if exit else True)
    assert ask("audit", "a bug report")["ok"]


def test_the_start_of_a_result_is_never_reused(recorded, ask):
    run = recorded("parallel")
    shutil.rmtree(run.folder)
    assert ask("resume", run.run_file, "--backend", "dry")["calls"]["reused"] == 0


def test_a_script_that_the_session_edited_is_recovered(recorded, ask):
    run = recorded("edited-and-resumed")
    rows = [json.loads(line) for line in run.session.read_text().splitlines()]
    blocks = [(row, row["message"]["content"][0]) for row in rows if row["type"] == "assistant"]
    (_, first), (row, second) = [pair for pair in blocks if pair[1]["type"] == "tool_use"]
    path = next(row for row in rows if "toolUseResult" in row)["toolUseResult"]["scriptPath"]
    old, new = first["input"]["script"], second["input"].pop("script")
    second["input"]["scriptPath"] = path
    edit = {"file_path": path, "old_string": old[70:], "new_string": new[70:]}
    row["message"]["content"].insert(0, {"type": "tool_use", "name": "Edit", "input": edit})
    run.session.write_text("\n".join(map(json.dumps, rows)))
    run.remove(run.run_file, *run.scripts)
    assert ask("replay", run.folder)["result"] == run.expected["result"]


def test_usage_that_grows_within_a_message_counts_once_at_its_largest(recorded, ask):
    run = recorded("sequential")
    for path in run.transcripts:
        text = re.sub(r'"output_tokens":20,', '"output_tokens":2,', path.read_text(), count=1)
        request = {"type": "user", "message": {"content": "[Workflow harness — user request]\nGo"}}
        unknown = {"type": "from-the-future", "message": {"usage": {"output_tokens": 9}}}
        path.write_text(f"{json.dumps(request)}\n{json.dumps(unknown)}\n{text}")
    assert tokens(ask("show", run.folder)) == 4272 - 18
    assert ask("replay", run.folder)["identical"]


def test_a_torn_journal_is_reported_and_its_agents_are_still_counted(recorded, ask):
    run = recorded("parallel")
    run.journal.write_bytes(run.journal.read_bytes()[:-40])
    summary = ask("show", run.folder)
    assert ("journal lines" in summary["imported"]["missing"], tokens(summary)) == (True, 5280)
    assert "cannot be read (9)" in ask("replay", run.folder, exit=5)["unverifiable"]


def test_awaits_are_traced_only_in_code():
    body = "await (a).b + await\n!c; for await (x of y) o.await('await z', `${await d}`) // await e"
    assert traced(body, "branching") == (
        "await $awaited( (a).b) + await $awaited(\n!c);"
        " for await (x of y) o.await('await z', `${await $awaited( d)}`) // await e"
    )


def test_transcripts_give_their_answers_where_there_is_no_journal(recorded, ask):
    run = recorded("schema")
    run.remove(run.journal)
    assert ask("replay", run.folder)["result"] == run.expected["result"]
    run.remove(run.session, run.run_file, *run.scripts)
    calls = open_run(run.folder).run.latest.calls
    assert [call.value for call in calls] == list(run.expected["result"].values())


def test_options_that_no_key_confirms_are_neither_vouched_for_nor_reused(recorded, ask, cli):
    run = recorded("parallel")
    script = cli.write("edited.js", run.script.replace("${x}`", "${x}`, { model: 'haiku' }"))
    run.remove(run.session, run.run_file, *run.scripts)
    assert "do not confirm" in ask("replay", run.folder, "--script", script, exit=5)["unverifiable"]
    resumed = ask("resume", run.folder, "--script", script, "--backend", "dry")
    assert resumed["calls"]["reused"] == 0

    nested = recorded("nested")
    child = (nested.home / "cwd/.claude/workflows/child.js").read_text()
    cli.write(".claude/workflows/child.js", child.replace("${x}`", "${x}`, { effort: 'low' }"))
    assert "do not confirm" in ask("replay", nested.folder, exit=5)["unverifiable"]
    assert ask("audit", nested.folder)["ok"]


def test_scripts_launched_by_path_are_found_where_the_project_moved_with_the_run(recorded, ask):
    run = recorded("children-by-path")
    project = (run.home / "cwd").rename(run.home.with_name("proj"))
    assert ask("replay", run.folder, "--attempt", 1)["identical"]
    (project / "one.js").unlink()
    assert "one.js" in ask("replay", run.folder, "--attempt", 1, exit=5)["unverifiable"]
    assert ask("replay", run.folder)["identical"]


def test_a_later_script_tells_the_options_of_earlier_calls_whose_keys_it_gives(recorded, ask):
    run = recorded("failures-resumed")
    run.remove(run.session)
    run.edit([run.run_file], "Broken [[", "Mended [[")
    first = open_run(run.folder).run.attempts[0]
    assert "missing-script" in [notice.code for notice in first.notices]
    assert ["schema" in call.made.options for call in first.calls] == [0, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("name", "old", "new", "exit"),
    [
        ("v154-identical-prompts", "')}`", "', { effort: 'low' })}`", 0),
        ("v154-identical-prompts", "')}`", "', { model: 'haiku' })}`", 1),
        ("v220-uneven-pipeline", "phase: 'Fix'", "phase: 'Fix', disallowedTools: ['Bash']", 0),
        ("v220-uneven-pipeline", "phase: 'Fix'", "phase: 'Fix', effort: 'low'", 1),
    ],
)
def test_keys_cover_only_the_options_that_their_client_hashed(recorded, ask, name, old, new, exit):
    run = recorded(name)
    run.edit([run.session, run.run_file], old, new)
    keys = ask("audit", run.folder, exit=exit)["keys"]
    assert (keys["checked"] > 3, keys["matched"] < keys["checked"]) == (True, bool(exit))


def test_an_empty_prompt_fits_the_words_that_old_clients_send_for_it():
    fits = [is_prompt("(no content)", CallMade(call=1, prompt=text)) for text in ("", "Hi")]
    assert fits == [True, False]


def test_a_thunk_that_ended_an_old_clients_run_is_no_divergence(recorded, ask):
    run = recorded("v154-identical-prompts")
    record = json.loads(run.run_file.read_bytes())
    script = record["script"].replace("return", "await parallel([() => { throw Error('x') }]);", 1)
    record.update(script=script, status="failed", result=None, error="Error: x")
    run.run_file.write_text(json.dumps(record))
    run.remove(run.session)
    assert "thunk's error" in ask("replay", run.folder, exit=5)["unverifiable"]


def test_a_flattened_killed_run_finds_its_script_in_the_main_transcript(recorded, ask, cli):
    run = recorded("killed")
    for path in (run.session, run.journal, *run.transcripts):
        shutil.copy(path, cli.project)
    report = ask("audit", cli.project)
    assert (report["run_id"], report["keys"]["matched"]) == (run.id, 3)


def test_a_prompt_that_the_files_lack_is_not_said_to_have_changed(recorded, ask):
    run = recorded("edited-and-resumed")
    run.remove(run.session, *run.transcripts)
    reasons = {each["reason"] for each in ask("audit", run.folder)["calls"] if each["attempt"] == 2}
    assert "reused" in reasons and "prompt-changed" not in reasons
