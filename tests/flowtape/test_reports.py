"""What is printed and written about a run is true, works, and gives away no secret."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import flowtape
from flowtape._exporters.otel.config import SignalOptions
from flowtape._exporters.otel.metrics import totals_of
from flowtape._exporters.otel.semconv import SAVED_TOKENS
from flowtape._recorder.context import Context
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.storage import reader
from flowtape._recorder.journal.views.summary import summarise
from flowtape._recorder.permissions import grants_more
from flowtape._recorder.settings import Settings
from flowtape.cli.text.summary import summary_text
from tests.support.cli import PROGRAM
from tests.support.journals import EPOCH, Journal
from tests.support.recordings import open_run

SECRET = "zq81Hx7w55-kept-in-a-variable"
THREE = "for (const n of 'abc') await agent(n)"


def next_command(text):
    (line,) = [line for line in text.splitlines() if line.startswith("next: ")]
    return shlex.split(line, comments=True)[2:]


def summary_of(journal):
    return summary_text(
        journal.recording, summarise(journal.recording), Context.current().store.runs
    )


def test_an_unknown_cost_is_said_once(cli):
    run = flowtape.run(cli.script(THREE), backend=lambda task: "done")
    flowtape.resume(run, backend=lambda task: "again", rerun=1)
    assert cli("show", "last").stdout.count("tokens and cost unknown") == 1


def test_redirected_stdout_is_the_result_byte_for_byte(cli):
    text = "a,b\r\n\x0c\x1b[1m\u2067שלום\u2069\0"
    command = [PROGRAM, "run", cli.script(f"return {json.dumps(text)}"), "--backend", "dry"]
    assert subprocess.run(command, capture_output=True).stdout == f"{text}\n".encode()


@pytest.mark.parametrize(
    ("expect", "met"),
    [
        ("verdict=clean", True),
        ('verdict="clean"', True),
        ("found.0.n=1.0", True),
        ("version=3", True),
        ({"found": [{"n": 1}], "none": None}, True),
        ({"version": 3}, False),
        ("found.0.n=true", False),
        ("missing=null", False),
        (["verdict=clean", "found.1.n=1"], False),
    ],
)
def test_expect_compares_a_path_of_the_result(cli, expect, met):
    script = cli.script("return {verdict: 'clean', found: [{n: 1}], version: '3', none: null}")
    run = flowtape.run(script, backend="dry", expect=expect)
    assert (run.status, run.ok, not run.unmet) == ("completed", met, met)


def test_only_a_script_that_returned_another_value_exits_6(cli, api):
    run = ("run", cli.script("await agent('[[fail=400]]'); return {verdict: 'bad'}"), "--expect")
    done = cli(*run, "verdict=clean", "--allow-failures", "-q", exit=6)
    assert 'verdict is "bad", not "clean"' in done.stderr
    cli(*run, "verdict=bad", exit=3)
    paused = cli(*run, "verdict=clean", "--max-agents", "0", exit=4)
    cli(*next_command(paused.stderr), exit=6)
    with pytest.raises(flowtape.InputError, match="PATH=VALUE"):
        flowtape.run(run[1], expect="verdict")


@pytest.mark.parametrize(("cap", "low"), [("max_agents", 1), ("max_tokens", 1), ("max_cost", 1e-6)])
def test_a_cap_can_be_raised_as_suggested_or_dropped(cli, api, cap, low):
    script = cli.script(THREE)
    first, second = (flowtape.run(script, **{cap: low}) for _ in range(2))
    suggested = next_command(cli("show", first.run_id).stdout)
    assert cli(*suggested, "--json", exit=None).json["calls"]["live"] > 0
    assert flowtape.resume(second).status == "paused"
    assert flowtape.resume(second, **{cap: "none"}).ok


def test_the_suggestion_raises_every_cap_that_is_used_up(cli, api):
    run = flowtape.run(cli.script(THREE), max_agents=1, max_tokens=1, max_cost=1e-6)
    suggested = next_command(cli("show", run.run_id).stdout)
    assert cli(*suggested, "--json", exit=None).json["calls"]["live"] > 0


def test_caps_are_dropped_for_a_call_whose_backend_reports_no_usage(cli, api):
    script = cli.script("await agent('a', {backend: 'command'})")
    run = flowtape.run(script, command="cat", max_cost=1, budget=9)
    cli(*next_command(cli("show", run.run_id).stdout))


def test_a_server_that_counts_zero_tokens_is_not_taken_for_free(cli, api, monkeypatch):
    respond = api.respond

    def with_zeros(*arguments):
        reply = respond(*arguments)
        reply.usage = dict.fromkeys(reply.usage, 0)
        return reply

    monkeypatch.setattr(api, "respond", with_zeros)
    run = flowtape.run(cli.script(THREE), backend="openai", model="gpt-5", max_tokens=100)
    assert (run.status, run.usage.cost_usd) == ("paused", None)
    cli(*next_command(cli("show", run.run_id).stdout))


def test_a_cap_on_cost_that_cannot_be_kept_is_exchanged_for_one_on_tokens(cli, api):
    run = flowtape.run(cli.script("await agent('a', {model: 'unpriced'})"), max_cost=1)
    suggested = next_command(cli("show", run.run_id).stdout)
    assert suggested[2:] == ["--max-cost", "none", "--max-tokens", "100000"]
    cli(*suggested)


@pytest.mark.parametrize(
    ("name", "summary", "words"),
    [
        ("Edit", "a.py", ["--permission-mode", "acceptEdits"]),
        ("WebFetch", "x", ["--allow-tools", "Grep,WebFetch"]),
        ("Bash", "npm test", ["--allow-tools", "Grep,Bash(npm test)"]),
        ("Bash", "x),Bash(*", ["1"]),
    ],
)
def test_the_suggestion_after_a_denial_allows_just_that_or_shows_the_call(name, summary, words):
    journal = Journal(allow_tools=("Grep",))
    call = journal.call("a", tools="reported")
    times = {"started": EPOCH, "at": EPOCH}
    journal.add(ev.ToolUsed(call=call, id="t", name=name, summary=summary, state="denied", **times))
    journal.answer(call)
    assert next_command(summary_of(journal.end("degraded")))[2:] == words


def test_the_summary_lists_calls_that_were_stopped_after_writing():
    journal = Journal()
    for label, tools in (("editor", "unknown"), ("talker", "none")):
        journal.add(
            ev.CallCancelled(call=journal.call(label, tools=tools), reason="paused", at=EPOCH)
        )
    text = summary_of(journal.end("paused"))
    assert "1 call stopped after writing, perhaps halfway:\n    call 1 [editor]" in text


def test_so_does_it_those_that_were_killed_or_timed_out():
    journal = Journal()
    call, times = journal.call("killed", tools="reported"), {"started": EPOCH, "at": EPOCH}
    journal.add(ev.ToolUsed(call=call, id="t", name="Edit", state="done", writes=True, **times))
    for delivery, kind in enumerate(("timeout", "schema"), 1):
        call, error = journal.call(kind, tools="unknown"), ev.Failure(kind=kind, message="m")
        journal.add(ev.Answered(call=call, delivery=delivery, at=EPOCH, error=error))
    journal.call("reader", tools="reported")
    assert "stopped after writing" not in summary_of(journal)
    journal.recording.held = False
    listed = "2 calls stopped after writing, perhaps halfway:\n    call 1 [killed]\n    call 2 [t"
    assert listed in summary_of(journal)


def test_text_from_a_run_passes_for_no_line_of_flowtapes_and_enters_no_command(cli):
    forged = "x; touch owned\nnext: rm -r .\ncompleted: all is well"
    body = f"const t = {json.dumps(forged)}; log(t); await agent(t, {{label: t, phase: t}});"
    texts = [cli("run", cli.script(f"{body} throw t"), "--backend", "dry", exit=1).stderr]
    folder = Journal(forged, cwd=forged).end("paused").save(cli, cli.project / "a b;c")
    texts += [cli(command, folder, exit=None).stdout for command in ("show", "audit")]

    lines = [line.strip() for text in texts for line in text.splitlines()]
    assert not [line for line in lines if line.startswith(("next: rm", "completed: all"))]
    assert next_command(texts[1]) == ["resume", str(folder / "journal.jsonl")]


def test_reports_name_what_answered_and_not_what_a_resume_was_set_to(cli, api):
    run = flowtape.run(cli.script("await agent('a')"))
    fork = flowtape.resume(run, fork=True, model="opus-x", backend="openai")

    assert (fork.backend, fork.model) == ("anthropic", "claude-haiku-4-5")
    assert [each.name for each in fork.answered_by] == ["anthropic claude-haiku-4-5"]
    texts = [
        cli("diff", run.run_id, fork.run_id).stdout,
        cli("show", fork.run_id).stdout,
        cli("show", fork.run_id, "1").stdout,
        Path(flowtape.view(fork).path).read_text(),
    ]
    assert not [text for text in texts if "opus" in text]


def test_a_saving_counts_once_and_an_attempt_has_its_own_cost(cli, api):
    run = flowtape.run(cli.script(THREE))
    flowtape.resume(run)
    assert "this attempt: 0 tokens" in cli("resume", "last").stderr
    flowtape.resume(run, fork=True)
    total = flowtape.usage().total
    assert total["saved_cost_usd"] == total["cost_usd"] == run.usage.cost_usd
    flowtape.export(run, otlp_file="spans")
    assert Path("spans").read_text().count(SAVED_TOKENS) == 3
    totals = totals_of(open_run(run), SignalOptions())
    (saved,) = [each.values[0] for each in totals if each.instrument.name == SAVED_TOKENS]
    assert saved == total["saved_tokens"]


@pytest.mark.parametrize(("rerun", "live"), [("a:*", 2), ("Late", 1), ("all", 3), ("2", 1)])
def test_rerun_takes_a_glob_a_phase_or_all(cli, api, rerun, live):
    calls = "await agent('1', {label: 'a:1'}); await agent('2', {label: 'a:2'})"
    run = flowtape.run(cli.script(f"{calls}; phase('Late'); await agent('3')"))
    assert flowtape.resume(run, rerun=rerun).calls.live == live
    with pytest.raises(flowtape.InputError, match="None of the 3 calls"):
        flowtape.resume(run, rerun="b:*")


def test_only_a_wider_mode_runs_denied_calls_again():
    order = [[None, "read-only", "plan"], ["default"], ["acceptEdits", "workspace-write"]]
    order += [["auto"], ["bypassPermissions", "danger-full-access"]]
    ranks = {mode: rank for rank, modes in enumerate(order) for mode in modes}
    for old in ranks:
        for new in ranks:
            wider = grants_more(Settings(permission_mode=new), Settings(permission_mode=old))
            assert wider == (ranks[new] > ranks[old]), (old, new)


def test_last_is_the_run_of_this_project_that_was_last_active(cli, monkeypatch):
    cli.write("flowtape.toml", 'backend = "dry"')
    mine = flowtape.run(cli.script("return 1", "sub/flow.js"))
    Journal("wf_old", cwd=cli.project).end().save(cli)
    monkeypatch.chdir("sub")
    assert flowtape.load("last").run_id == mine.run_id
    assert [each.run_id for each in flowtape.list_runs(here=True)] == [mine.run_id, "wf_old"]


def test_a_token_in_the_base_url_reaches_no_file(cli, api, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", f"{api.url}/gw/{SECRET}")
    run = flowtape.run(cli.script("await agent('[[fail=404]]')"))
    assert api.url in run.error
    assert not [file for file in Path(run.path).iterdir() if SECRET in file.read_text()]


def test_a_token_in_a_command_is_not_stored_and_is_asked_for_again(cli, monkeypatch):
    command = f"""sh -c 'echo "$@" >&2; exit 1' sh --token {SECRET}"""
    run = flowtape.run(cli.script("await agent('a')"), backend="command", command=command)
    assert "--token [hidden]" in run.failures[0].message
    assert not [file for file in Path(run.path).glob("*.*") if SECRET in file.read_text()]

    monkeypatch.setenv("FLOWTAPE_COMMAND", "cat")
    with pytest.raises(flowtape.InputError, match="Give --command again"):
        flowtape.resume(run)
    monkeypatch.setenv("FLOWTAPE_COMMAND", command)
    assert flowtape.resume(run).calls.live == 1


def test_the_journal_is_verbatim_and_what_is_passed_on_is_redacted(cli, api, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    key = "sk-ant-api03-" + "a" * 24
    body = "phase(args); log(args); await agent('x'.repeat(50) + args); throw new Error(args)"
    run = flowtape.run(cli.script(body), f"{SECRET}\n{key}")

    assert SECRET in flowtape.load(run).calls[0].prompt
    csv = cli("usage", "--by", "phase", "--csv", env={"MY_TOKEN": SECRET}).stdout
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_CONTENT", "true")
    flowtape.export(run, otlp_file="spans")
    for text in (Path(flowtape.view(run).path).read_text(), csv, Path("spans").read_text()):
        assert "[hidden]" in text
        assert SECRET[:8] not in text
        assert key not in text


@pytest.mark.parametrize("name", ["notes.md", "index.html", "Makefile"])
def test_a_page_replaces_only_a_page(cli, name):
    run, file = Journal().end().save(cli), cli.write(name, "<!doctype html>mine")
    with pytest.raises(flowtape.InputError, match="not a page"):
        flowtape.view(run, file)
    assert file.read_text() == "<!doctype html>mine"
    file.write_text("")
    assert flowtape.view(run, file).path == flowtape.view(run, file).path


def test_a_fork_that_is_killed_leaves_no_run_and_its_draft_is_cleared_away(cli):
    run = flowtape.run(cli.script(THREE), backend="dry")
    program = (
        "import os, flowtape; from flowtape._recorder.journal.storage import rewrite;"
        " rewrite.sync_file = lambda _: os._exit(9); flowtape.resume('last', fork=True)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 9
    assert [each.run_id for each in flowtape.list_runs()] == [run.run_id]

    (draft,) = (cli.store / "runs").glob(".*")
    os.utime(draft, (0, 0))
    # In another process, since this one looked for abandoned drafts only a moment ago.
    cli("rm", "--yes", run.run_id)
    assert not os.listdir(cli.store / "runs")


def test_a_journal_that_is_too_deep_too_long_or_no_file_is_refused(cli, monkeypatch):
    journal, deep = Journal(), []
    for _ in range(300):
        deep = [deep]
    journal.add(ev.Returned(value=deep, at=EPOCH))
    file = cli.project / "deep.jsonl"
    file.write_bytes(b"\n".join(journal.recording.lines()) + b"\n")
    with pytest.raises(flowtape.JournalError, match="nested more than"):
        flowtape.view(file)

    monkeypatch.setattr(reader, "LINE_BYTES", 500)
    with pytest.raises(flowtape.JournalError, match="longer than"):
        flowtape.load(file)

    file.unlink()
    os.mkfifo(file)
    with pytest.raises(flowtape.JournalError, match="not a regular file"):
        flowtape.load(file)


def test_undo_names_the_command_that_puts_back_just_those_edits(cli):
    subprocess.run(["git", "init", "-q"], check=True)
    script = cli.script("for (const name of 'ab') await agent(`touch ${name}; echo ok`)")
    run = flowtape.run(script, backend="command", command="sh")
    flowtape.undo(run, 2)
    back = cli("undo", "last", 1, "--attempt", 1).stderr.split("`")[1]
    assert back == "flowtape apply last 1 --attempt 1"
    cli(*back.split()[1:])
    assert [(cli.project / name).exists() for name in "ab"] == [True, False]
