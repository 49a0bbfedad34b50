"""Importing Claude Code's runs, and finishing them."""

import json
import resource
import shutil
from functools import partial

import pytest

from tests.support.recordings import open_run

ECHO = ("--backend", "command", "--command", "cat")


def tokens(usage):
    return usage["input_tokens"] + usage["output_tokens"]


def test_import_copies_each_run_once_and_goes_on_past_a_bad_one(recorded, ask, cli, monkeypatch):
    home = cli.home / ".claude"
    runs = [recorded(name) for name in ("resumed", "killed", "sequential")]
    private = {"type": "attachment", "attachment": {"email": "private@example.com"}}
    prompt = {"type": "api-request-blob", "message": {"role": "system", "content": "private"}}
    with runs[0].transcripts[0].open("a") as transcript:
        transcript.write(f"{json.dumps(private)}\n{json.dumps(prompt)}\n")
    for run in runs:
        shutil.copytree(run.home / "projects", home / "projects", dirs_exist_ok=True)
    bad = home / "projects/-a/session/subagents/workflows/wf_00000000-000"
    bad.mkdir(parents=True)
    (bad / "journal.jsonl").write_text("not a journal\n")

    first = cli("import", "--json", exit=1).json
    assert (first["new"], [error["source"] for error in first["errors"]]) == (
        3,
        [f"{bad}/journal.jsonl"],
    )
    stored = {path: path.read_bytes() for path in cli.store.rglob("*") if path.is_file()}
    assert not any(b"private" in content for content in stored.values())
    assert {path.stat().st_mode & 0o777 for path in stored} == {0o600}

    shutil.rmtree(bad)
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(home.rename(cli.home / "moved")))
    assert ask("import")["unchanged"] == 3
    stored.pop(cli.store / "imports.json", None)
    assert {path: path.read_bytes() for path in stored} == stored

    shutil.rmtree(cli.home / "moved")
    assert tokens(ask("usage")["total"]) == 6600 + 2640 + 4272
    assert ask("audit", runs[0].id)["keys"] == {
        "checked": 8,
        "matched": 8,
        "schemes": ["branching"],
    }
    assert ask("replay", runs[0].id)["identical"]
    assert "echo hi" in json.dumps(ask("show", runs[2].id, "draft"))
    assert "nothing at" in ask("import", exit=2)


@pytest.mark.parametrize("lines", [4, 9])
def test_a_run_that_has_grown_ends_as_if_imported_at_once(recorded, ask, lines):
    run = recorded("resumed")
    grow = run.rewind(lines)
    assert ask("import", run.home)["runs"][0]["status"] == "interrupted"
    grow()
    assert [ask("import", run.home)["runs"][0]["change"] for _ in "12"] == ["updated", "unchanged"]
    assert ask("show", run.id)["head"] == ask("show", run.folder)["head"]


def test_a_further_launch_is_appended_and_keeps_what_the_client_overwrote(recorded, ask, cli):
    run = recorded("resumed")
    first_task = "w1v1o4hr8"
    record = json.loads(run.run_file.read_bytes())
    grow = run.rewind(9)
    record.update(taskId=first_task, logs=["[x] first launch"], workflowProgress=[])
    record["result"]["r"][1] = None
    run.run_file.write_text(json.dumps(record))
    ask("import", run.home)
    journal = cli.store / "runs" / run.id / "journal.jsonl"
    before = journal.read_bytes()
    grow()
    (after,) = ask("import", run.home)["runs"]
    assert (after["calls"]["reused"], tokens(after["usage"])) == (2, 6600)
    assert b"first launch" in before and journal.read_bytes().startswith(before)
    assert (ask("audit", run.id)["paid_twice"], ask("replay", run.id)["identical"]) == (1, True)


def test_growth_after_a_resume_keeps_both_sides_and_exports_each_request_once(recorded, ask, cli):
    run = recorded("resumed")
    grow = run.rewind(4)
    ask("import", run.home)
    assert ask("resume", run.id, *ECHO)["result"]["r"][::2] == ["R:Check a", "Check c"]
    ask("export", run.id, "--otlp-file", "spans.jsonl")
    grow()
    assert [ask("import", run.home)["runs"][0]["change"] for _ in "12"] == ["updated", "unchanged"]

    summary = ask("show", run.id)
    assert (summary["attempts"], summary["result"]) == (4, run.expected["result"])
    assert tokens(summary["usage"]) == tokens(ask("usage")["total"]) == 6600
    assert ask("replay", run.id, "--attempt", 2)["result"]["r"][2] == "Check c"
    assert ask("audit", run.id)["ok"]
    ask("export", run.id, "--otlp-file", "spans.jsonl")
    spans = (cli.project / "spans.jsonl").read_text()
    assert spans.count('gen_ai.usage.output_tokens","value":{"intValue":"20"') == 5
    assert ask("resume", run.folder, *ECHO)["calls"]["live"] == 0


def test_resume_by_path_pays_only_for_what_a_kill_left_undone(recorded, cli, api):
    run = recorded("killed-with-a-queue")
    script = json.loads(run.session.read_text().splitlines()[1])["message"]["content"][0]["input"]
    healed = json.dumps({"items": ["a", "b", "c"]})
    assert "[[hang]]" in script["args"]["items"][0]
    summary = cli("resume", run.folder, "--args", healed, "--json").json
    assert (summary["run_id"], summary["status"]) == (run.id, "completed")
    assert (summary["calls"]["reused"], len(api.requests)) == (1, 6)
    assert cli("resume", run.journal, "--json").json["calls"]["reused"] == 7


@pytest.mark.parametrize(
    ("name", "live"),
    [("killed", 2), ("order-unchanged", 0), ("nested-fan-outs", 0), ("awaits-and-timers", 0)],
)
def test_resume_by_id_reuses_every_result(recorded, ask, name, live):
    run = recorded(name)
    ask("import", run.home)
    shutil.rmtree(run.home)
    summary = ask("resume", run.id, *ECHO)
    assert (summary["status"], summary["calls"]["live"]) == ("completed", live)
    assert summary["result"] == (
        run.expected["result"] or "Wrap up R:Work a,Work b [[hang]],R:Work c"
    )


def test_resume_of_a_degraded_run_repeats_only_its_failures(recorded, ask):
    run = recorded("failure")
    plan = ask("resume", run.run_file, "--plan")
    summary = ask("resume", run.run_file, "--backend", "dry")
    assert (summary["calls"]["live"], summary["result"]["after"]) == (2, "R:Carry on"), plan


def test_a_supplied_script_lets_results_with_a_schema_be_reused(recorded, ask, cli):
    run = recorded("schema")
    script = cli.write("found.js", run.script)
    run.remove(run.session, run.run_file, *run.scripts)
    ask("import", run.home)
    shutil.rmtree(run.home)
    assert "--script" in ask("resume", run.id, *ECHO, exit=2)
    summary = ask("resume", run.id, "--script", script, *ECHO)
    assert (summary["calls"]["live"], summary["result"]) == (0, run.expected["result"])
    assert tokens(summary["usage"]) == 6216
    assert ask("audit", run.id)["ok"]


def test_results_of_an_agent_type_are_reused_where_it_is_defined(recorded, ask, cli):
    run = recorded("script-throws")
    run.edit(run.files, "agent('Only step')", "agent('Only step', { agentType: 'critic' })")
    ask("import", run.home)
    cli.write(".claude/agents/critic.md", "---\nname: critic\ndescription: d\n---\nFind fault.\n")
    assert ask("resume", run.id, "--backend", "dry", exit=1)["calls"]["reused"] == 1


def test_what_a_model_answered_in_a_persons_place_is_asked_again(recorded, ask):
    run = recorded("script-throws")
    run.edit(run.files, "agent('Only step')", "agent('Only step', { backend: 'human' })")
    assert "waits for a person" in ask("resume", run.folder, *ECHO, exit=4)["error"]
    ask("answer", run.id, 1, "yes")
    assert [ask("resume", run.id, exit=1)["calls"]["reused"] for _ in "12"] == [0, 1]


def test_what_a_model_answered_for_a_command_is_not_its_result(recorded, ask):
    run = recorded("script-throws")
    run.edit(run.files, "agent('Only step')", "agent('Only step', { backend: 'exec' })")
    assert "No rule allows" in ask("resume", run.folder, *ECHO, "--trust", exit=4)["error"]


def test_an_import_that_is_cut_short_leaves_the_stored_run_as_it_was(recorded, ask, cli):
    run = recorded("resumed")
    grow = run.rewind(4)
    ask("import", run.home)
    journal = cli.store / "runs" / run.id / "journal.jsonl"
    before = journal.read_bytes()
    grow()
    full = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (len(before), len(before)))
    assert "Cannot write" in cli("import", run.home, exit=1, preexec_fn=full).stderr
    assert journal.read_bytes() == before
    assert ask("import", run.home)["updated"] == 1
    assert ask("show", run.id)["head"] == ask("show", run.folder)["head"]


def test_a_run_that_has_grown_keeps_the_scripts_that_only_the_store_still_has(recorded, ask):
    run = recorded("children-by-path")
    project = (run.home / "cwd").rename(run.home.with_name("proj"))
    grow = run.rewind(6)
    ask("import", run.home)
    shutil.rmtree(project)
    grow()
    assert ask("import", run.home)["updated"] == 1
    assert ask("replay", run.id, "--attempt", 1)["identical"]


@pytest.mark.parametrize(
    ("status", "words", "kind"),
    [
        (402, "Payment required", "quota"),
        (400, "Your credit balance is too low", "quota"),
        (413, "Too large", "invalid_request"),
        (429, "You have reached your usage limit", "rate_limit"),
        (529, "Overloaded", "server"),
    ],
)
def test_an_api_error_has_the_kind_that_a_live_one_has(recorded, status, words, kind):
    run = recorded("failure")
    run.edit(run.transcripts, '"apiErrorStatus":400', f'"apiErrorStatus":{status}')
    run.edit(run.transcripts, "mock invalid_request_error", words)
    calls = open_run(run.folder).run.latest.calls
    assert {call.error.kind for call in calls if call.error} == {kind, "schema"}
