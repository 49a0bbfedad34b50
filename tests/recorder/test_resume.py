"""`flowtape resume`: what it keeps of a run, what it refuses, and its options."""

import json
import resource
import shutil
from functools import partial
from pathlib import Path

from msgspec.structs import replace

import flowtape
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage.reader import read
from flowtape._recorder.journal.storage.rewrite import replace_journal
from tests.support.agents import eventually
from tests.support.staged import Stage

FAN_OUT = "return await parallel(args.map(prompt => () => agent(prompt)))"


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_plan_gives_each_decision_with_its_reason_and_spends_nothing(cli, api):
    prompts = [f"Review file {number} quickly" for number in range(16)]
    body = (
        "const found = await parallel(PROMPTS.map(p => () => agent(p))); return agent(`${found}`)"
    )
    cli.run(body.replace("PROMPTS", json.dumps(prompts)))
    before = files_in(cli.store)

    unchanged = cli("resume", "last", "--plan", "--json").json
    assert unchanged["calls"] == {"total": 17, "live": 0, "reused": 17, "failed": 0}
    assert unchanged["more_may_follow"] is False

    prompts[6] = "Review file 6 carefully"
    cli.script(body.replace("PROMPTS", json.dumps(prompts)))
    plan = cli("resume", "last", "--plan", "--json", env={"ANTHROPIC_API_KEY": ""}).json
    assert plan["calls"] == {"total": 16, "live": 1, "reused": 15, "failed": 0}
    assert plan["more_may_follow"] is True
    (live,) = (each for each in plan["decisions"] if each["decision"] == "live")
    assert (live["call"], live["why"]) == (7, 'prompt changed: "quickly" → "carefully"')

    text = cli("resume", "last", "--plan").stdout
    for said in ("15 reused, 1 live", live["why"], "script has changed", "More calls may follow"):
        assert said in text
    assert (len(api.requests), files_in(cli.store)) == (17, before)


def test_a_resume_from_another_folder_works_in_the_recorded_one(cli):
    first = cli.run("return [await agent('One')]", "--backend", "command", "--command", "pwd")
    cli.script("return [await agent('One'), await agent('Two')]")
    resumed = cli("resume", first["run_id"], "--json", cwd=cli.home).json
    assert resumed["result"] == [str(cli.project)] * 2
    assert (resumed["run_id"], resumed["calls"]["live"]) == (first["run_id"], 1)

    (cli.project / "flow.js").unlink()
    recorded = cli("resume", first["run_id"], "--json", cwd=cli.home)
    assert (recorded.json["result"], recorded.json["calls"]["live"]) == (resumed["result"], 0)
    assert "recorded source" in recorded.stderr


def test_a_missing_journal_is_an_error_and_never_a_fresh_run(cli):
    stage = Stage()
    stage.run(cli.script("return agent('One')"))
    (stage.recording.path / "journal.jsonl").unlink()
    before = files_in(cli.store)
    assert "journal.jsonl" in cli("resume", stage.recording.run.id, exit=2).stderr
    assert "no run" in cli("resume", "wf_000000000000", exit=2).stderr
    assert files_in(cli.store) == before


def test_a_call_that_succeeded_on_its_second_try_is_reused(cli, api):
    cli.run("return agent('Look [[failn=500,1]]')")
    assert cli("resume", "last", "--json").json["result"] == "R:Look"
    assert [each["status"] for each in api.requests] == [500, 200]


def test_a_fork_is_a_run_of_its_own_that_names_its_parent(cli, api):
    parent = cli.run(FAN_OUT, "--args", '["One", "Two [[cycle=a|b]]"]')
    before = files_in(parent["path"])
    fork = cli("resume", "last", "--fork", "--rerun", "2", "--json").json
    assert files_in(parent["path"]) == before
    assert fork["run_id"] != parent["run_id"]
    assert fork["parent"] == {"run_id": parent["run_id"], "head": parent["head"], "attempts": 1}
    assert (parent["result"], fork["result"]) == (["R:One", "a"], ["R:One", "b"])
    assert fork["usage"]["output_tokens"] * 2 == parent["usage"]["output_tokens"]

    shutil.rmtree(parent["path"])
    assert cli("replay", fork["run_id"], "--json").json["identical"]
    assert cli("audit", fork["run_id"], "--json").json["paid_twice"] == 1
    assert "None of the 2 calls" in cli("resume", "last", "--rerun", "3", exit=2).stderr


def test_a_second_writer_is_refused_and_told_who_holds_the_run(cli, api):
    with cli.start("run", cli.script("return agent('Wait [[hang]]')")) as first:
        try:
            eventually(lambda: api.requests)
            assert f"held by process {first.pid}" in cli("resume", "last", exit=2).stderr
            report = cli("audit", "last", "--json").json
            assert [finding["code"] for finding in report["findings"]] == ["running"]
        finally:
            first.terminate()
    assert len(api.requests) == 1


def test_placeholders_are_never_reused_by_a_real_backend(cli, api):
    def resume(backend):
        return cli("resume", "last", "--backend", backend, "--json").json

    cli.run(FAN_OUT, "--args", '["One", "Two"]', "--backend", "dry")
    assert resume("anthropic")["result"] == ["R:One", "R:Two"]
    # Nor does trying an edit on dry cost the real results.
    cli("resume", "last", "--backend", "dry", "--args", '["Three"]')
    again = cli("resume", "last", "--backend", "anthropic", "--args", '["One", "Two"]', "--json")
    assert (again.json["result"], len(api.requests)) == (["R:One", "R:Two"], 2)

    report = cli("audit", "last", "--json").json
    assert [each["reason"] for each in report["calls"] if each["attempt"] == 2] == [
        "dry-before"
    ] * 2
    assert report["paid_twice"] == 0


def test_a_run_from_outside_the_store_chooses_no_backend_command_endpoint_or_permission(cli, api):
    theirs = {"FLOWTAPE_HOME": str(cli.home / "theirs")}
    marker = cli.project / "executed"
    options = ("--permission-mode", "acceptEdits", "--allow-tools", "Bash", "--args", '["One"]')
    first = cli.run(FAN_OUT, "--command", f"touch {marker}", *options, env=theirs)
    assert cli.events(first)[2]["settings"]["endpoints"]["anthropic"] == api.url
    before = files_in(first["path"])
    cli.env = {name: cli.env[name] for name in ("PATH", "HOME", "FLOWTAPE_HOME")}
    resume = ("resume", first["path"], "--args", '["One", "Two"]', "--changed", "keep", "--json")

    assert "No backend is chosen" in cli(*resume, exit=2).stderr
    assert "--command" in cli(*resume, "--backend", "command", exit=2).stderr
    resumed = cli(*resume, "--backend", "command", "--command", "cat").json
    assert resumed["result"] == ["R:One", "Two"]
    assert Path(resumed["path"]).is_relative_to(cli.store)
    *_, attempt = (event for event in cli.events(resumed) if event["event"] == "attempt")
    assert attempt["settings"] == {"backend": "command", "command": "cat", "changed": "keep"}
    assert (marker.exists(), len(api.requests), files_in(first["path"])) == (False, 1, before)


def test_a_copy_from_outside_stays_data_although_it_is_in_the_store(cli):
    theirs = {"FLOWTAPE_HOME": str(cli.home / "theirs")}
    command = ("--backend", "command", "--command", "cat")
    first = cli.run(f"return agent('One') // {'.' * 3000}", *command, env=theirs)
    events = read(Path(first["path"], "journal.jsonl")).events
    payload = 'meta = {"name": "n", "description": "d"}\nopen("ran", "w")\nasync def main(args): 0'
    events[2].script = replace(events[2].script, path=str(cli.write("payload.py", payload)))
    replace_journal(
        outside := Recording.empty(cli.home / "outside"), Recording.of(events, cli.home).lines()
    )

    def resume_with_room(size):
        full = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (size, size))
        done = cli("resume", outside.path, "--backend", "dry", exit=2, preexec_fn=full)
        assert "Cannot write" in done.stderr

    size = (outside.path / "journal.jsonl").stat().st_size
    resume_with_room(size - 100)
    assert files_in(cli.store) == {}
    # Room for the copy, and none for an attempt of our own.
    resume_with_room(size + 450)
    assert "No backend is chosen" in cli("resume", first["run_id"], exit=2).stderr
    for options in (command, ()):
        assert cli("resume", first["run_id"], "--json", *options).json["result"] == "One"
    assert not (cli.project / "ran").exists()


def test_a_plan_says_what_its_live_calls_cost_last_time(cli, api):
    body = "return parallel(args.map((prompt, n) => () => agent(prompt, {label: `c${n}`})))"
    run = flowtape.run(cli.script(body), ["one", "two", "three"])
    rows = [row for row in flowtape.usage(run, requests=True).rows if row["call"] < 3]
    tokens = sum(row["input_tokens"] + row["output_tokens"] for row in rows)
    # These results are now reused ones, which cost nothing in the latest attempt.
    flowtape.resume(run)
    edited = '["one, edited", "two", "three", "new"]'
    plan = cli("resume", "last", "--plan", "--rerun", 2, "--args", edited).stdout
    assert f"Last time, 2 of the 3 live calls used {tokens:,} tokens" in plan
    last = flowtape.plan(run, rerun=2, args=json.loads(edited)).last_time
    assert (last.calls, last.usage.input_tokens + last.usage.output_tokens) == (2, tokens)
