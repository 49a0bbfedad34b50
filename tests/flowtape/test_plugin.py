"""What the plugin asks of flowtape, on Claude Code's recorded runs. tests/real has the client."""

import fcntl
import json
import os
import random
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

import flowtape
from flowtape._exporters.otel import config
from flowtape._recorder import VERSION
from flowtape._recorder.context import Context
from flowtape._recorder.journal.storage.temporary_store import TemporaryStore
from flowtape.operations.native import hooks, record, state
from flowtape.operations.setup import claude, common
from flowtape.operations.store import export
from flowtape.operations.telemetry import ENDPOINT_VARIABLES
from tests.replay.claude.conftest import Recorded
from tests.support.cli import META
from tests.support.damage import damaged_json
from tests.support.otlp import Receiver

CONFIG = ".config/flowtape/flowtape.toml"
# No system gives a process this id.
GONE = 2**31 - 2


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(record, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(export, "RETRY_SECONDS", 0)


def recorded(cli, name):
    run = Recorded(name, cli.home / ".claude")
    run.data = state.usual_folder(Context.current())
    return run


def follow(run, pid, at=1e12, task=None):
    rows = map(json.loads, run.session.read_bytes().splitlines())
    told = [row["toolUseResult"] for row in rows if "runId" in row.get("toolUseResult", ())]
    launched = record.Launched(run.id, task or told[-1]["taskId"], str(run.folder))
    record.follow(Context.current(), launched, pid, at)


def ask(name, of=None, **question):
    if of:
        question = {"session": of.session.stem, "run": of.id, **question}
    question = {"session": "new", "run": "wf_new", "models": [], **question}
    return msgspec.to_builtins(hooks.answer(Context.current(), name, json.dumps(question).encode()))


def stored():
    return [each.status for each in flowtape.list_runs()]


def test_the_plugin_has_flowtapes_version():
    manifest = json.loads((common.PLUGIN / ".claude-plugin/plugin.json").read_bytes())
    assert manifest["version"] == VERSION


def test_a_failed_export_is_told_and_caught_up_once(cli):
    run = recorded(cli, "killed")
    with Receiver() as receiver:
        cli.write(cli.home / CONFIG, f'[telemetry]\nendpoint = "{receiver.url}"')
        receiver.answer = lambda *_: (503, {}, b"")
        follow(run, GONE)
        assert stored() == ["interrupted"]
        assert f"{run.id} is stored. Not all" in (run.data / "problem.json").read_text()

        receiver.answer = lambda *_: None
        record.catch_up(Context.current())
        assert sum(span.name.startswith("invoke_workflow") for span in receiver.spans) == 1
        requests = len(receiver.paths)
        flowtape.remove(run.id)
        record.catch_up(Context.current())
        assert (len(receiver.paths), stored()) == (requests, [])


def test_catching_up_leaves_older_runs_followed_runs_and_other_stores_alone(cli, monkeypatch):
    run = recorded(cli, "sequential")
    for path in run.files:
        os.utime(path, (1, 1))
    record.catch_up(Context.current())
    assert not stored()

    os.utime(run.journal, (2e9, 2e9))
    with state.lock(run.data, run.id, wait=True):
        record.catch_up(Context.current())
    assert not stored()
    record.catch_up(Context.current())
    assert stored() == ["completed"]

    os.utime(run.journal)
    monkeypatch.setenv("FLOWTAPE_HOME", str(cli.home / "other"))
    record.catch_up(Context.current())
    assert not stored()


def test_a_follower_waits_for_its_own_launch_or_a_later_one(cli, monkeypatch):
    run = recorded(cli, "sequential")
    with monkeypatch.context() as patch:
        patch.setattr(record.time, "sleep", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            follow(run, os.getpid(), task="a resume")
    assert not stored()
    follow(run, os.getpid(), at=0, task="an earlier launch")
    assert stored() == ["completed"]


def test_caps_are_the_users_own_and_count_earlier_launches(cli, monkeypatch):
    run = recorded(cli, "sequential")
    cli.write("flowtape.toml", "max_cost = 99")
    caps = ask("caps", run)
    assert (caps["maxAgents"], caps["maxCost"]) == (None, None)

    cli.write(cli.home / CONFIG, "max_cost = 2\nmax_agents = 9")
    monkeypatch.setenv("FLOWTAPE_MAX_AGENTS", "8")
    monkeypatch.setenv("FLOWTAPE_MAX_COST", "3")
    monkeypatch.setenv("FLOWTAPE_MAX_TOKENS", "a mistake")
    caps = ask("caps", run)
    assert (caps["maxAgents"], caps["maxCost"], caps["agents"]) == (8, 2, len(run.transcripts))
    assert caps["cost"] == pytest.approx(flowtape.load(run.folder).usage.cost_usd)
    assert ask("price", run, requests=[])["recorded"] == caps["cost"]
    assert "FLOWTAPE_MAX_AGENTS" in caps["remedies"]["max_agents"]
    assert CONFIG in caps["remedies"]["max_cost"]

    monkeypatch.setenv("FLOWTAPE_MAX_AGENTS", "none")
    monkeypatch.setenv("FLOWTAPE_MAX_COST", "none")
    caps = ask("caps", run)
    assert (caps["maxAgents"], caps["maxCost"]) == (9, 2)


@pytest.mark.parametrize("tokens", [10, 500_000])
def test_no_request_costs_more_than_its_ceiling(tokens):
    counts = dict.fromkeys(("input_tokens", "output_tokens", "cache_read_input_tokens"), tokens)
    usage = {**counts, "cache_creation_input_tokens": tokens, "model": "claude-sonnet-4-5"}
    priced = ask("price", requests=[{"model": "sonnet", "usage": usage}])
    most = sum(rate * usage[kind] for kind, rate in priced["ceilings"][usage["model"]].items())
    assert priced["cost"] <= most < 3 * priced["cost"]
    unknown = ask("price", requests=[{"model": "mine", "usage": counts}])
    assert unknown["modelWithoutPrice"] == "mine"
    ahead = ask("price", requests=[], models=["mine", usage["model"]])
    assert (ahead["ceilings"], ahead["modelWithoutPrice"]) == (priced["ceilings"], None)


@pytest.mark.parametrize(
    "name", ["edited-and-resumed", "failures-resumed", "killed-and-resumed", "v220-edited"]
)
def test_the_notice_says_what_the_client_then_reused(cli, name):
    run = recorded(cli, name)
    then = json.loads(run.run_file.read_bytes())
    cached = sum(bool(row.get("cached")) for row in then["workflowProgress"])
    live = {row.get("agentId") for row in then["workflowProgress"] if not row.get("cached")}
    lines = map(json.loads, run.journal.read_bytes().splitlines())
    run.rewind(next(n for n, line in enumerate(lines) if line.get("agentId", "") in live))
    notice = ask("resume", run, script=then["script"], args=then.get("args"))["notice"]
    assert f"Claude Code will reuse {cached} finished" in notice and "` would reuse" in notice


def test_there_is_no_notice_for_a_launch_that_the_client_will_refuse(cli):
    run = recorded(cli, "sequential")
    assert ask("resume", run, script=f"{META}return (")["notice"] is None
    assert ask("resume", run, run="*", script=META)["notice"] is None


@pytest.mark.parametrize("name", ["follow", *hooks.QUESTIONS])
def test_damaged_input_gets_an_answer_or_a_plain_error(cli, monkeypatch, name):
    run, chance = recorded(cli, "sequential"), random.Random(name)
    cli.write(cli.home / CONFIG, "max_cost = 1")
    monkeypatch.setenv("CLAUDE_PID", str(GONE))
    monkeypatch.setattr(os, "setsid", lambda: None)
    usage = {"model": "claude-haiku-4-5", "input_tokens": 5, "server_tool_use": {"a": 1}}
    launched = {"runId": run.id, "taskId": "task", "transcriptDir": str(run.folder)}
    asked = {"session": run.session.stem, "run": run.id}
    whole = {
        "follow": {"tool_response": launched},
        "caps": asked,
        "price": asked | {"requests": [{"model": "haiku", "usage": usage}], "models": ["haiku"]},
        "resume": asked | {"script": "(", "scriptPath": None, "name": None, "args": [1]},
    }[name]
    for _ in range(100):
        given = damaged_json(whole, chance)
        with suppress(flowtape.FlowtapeError):
            if name == "follow":
                hooks.in_background(Context.current(), name, given, 0)
            else:
                msgspec.json.encode(hooks.answer(Context.current(), name, given))


def script(cli, name, *arguments, given=b"{}", **variables):
    """Run one of the plugin's scripts, wait for all that it started, and return its output."""
    command = ["sh", common.PLUGIN / "hooks" / name, *arguments]
    ended, held = os.pipe()
    # Out of the way of the descriptors that the scripts use.
    kept = fcntl.fcntl(held, fcntl.F_DUPFD, 10)
    done = subprocess.run(
        command, env=cli.env | variables, input=given, capture_output=True, pass_fds=[kept]
    )
    os.close(held)
    os.close(kept)
    with open(ended) as pipe:
        pipe.read()
    assert done.returncode == 0
    return done.stdout


def noting_program(cli):
    """Return a program that only notes its arguments, and a function that takes those notes."""
    notes = cli.write("notes", "")
    program = cli.write("program", f'#!/bin/sh\necho "$@" >>"{notes}"')
    program.chmod(0o755)

    def taken():
        lines = notes.read_text().splitlines()
        notes.write_text("")
        return lines

    return str(program), taken


def test_a_hook_says_if_flowtape_is_missing_or_had_a_problem(cli):
    def hook(program):
        env = {"CLAUDE_PLUGIN_OPTION_PROGRAM": program, "CLAUDE_PLUGIN_DATA": str(cli.home)}
        return script(cli, "hook.sh", "follow", **env)

    assert "was not found" in json.loads(hook("/gone/flowtape"))["systemMessage"]
    state.report(cli.home, ['It "broke".', "So did this."])
    assert 'It "broke". There are 1 more' in json.loads(hook("/usr/bin/false"))["systemMessage"]
    assert hook("/bin/echo") == b""


def test_a_launch_that_the_mod_did_not_see_is_recorded_and_told_that_its_cap_is_off(cli):
    cli.env["CLAUDE_PLUGIN_OPTION_PROGRAM"], calls = noting_program(cli)

    def hook(saw, **variables):
        given = b'{"session_id":"s","tool_use_id":"this"}'
        return script(cli, "hook.sh", "follow", given=given, FLOWTAPE_MOD_SAW=saw, **variables)

    assert (hook(""), calls()) == (b"", ["hook follow"])
    assert (hook("follow:this follow:next", FLOWTAPE_MAX_COST="5"), calls()) == (b"", [])
    told = json.loads(hook("catch-up:s follow:other", FLOWTAPE_MAX_COST="5"))
    assert "cannot keep your max_cost on" in told["systemMessage"] and calls() == ["hook follow"]


def test_a_session_starts_no_python_unless_a_run_is_owed(cli, monkeypatch):
    cli.env["CLAUDE_PLUGIN_OPTION_PROGRAM"], calls = noting_program(cli)
    monkeypatch.setattr(state, "COARSEST_FILE_TIME", -60)

    def starts():
        script(cli, "detach.sh", "catch-up")
        return calls() == ["hook catch-up"]

    run = recorded(cli, "sequential")
    for path in (*run.files, cli.write(run.data / "since", "")):
        os.utime(path, (1, 1))
    assert starts()
    record.catch_up(Context.current())
    assert not starts()
    os.utime(run.data / "caught-up", (2, 2))
    os.utime(run.journal, (3, 3))
    assert starts()
    with Receiver() as receiver:
        cli.write(cli.home / CONFIG, f'[telemetry]\nendpoint = "{receiver.url}"')
        receiver.answer = lambda *_: (503, {}, b"")
        record.catch_up(Context.current())
        assert starts()
        receiver.answer = lambda *_: None
        record.catch_up(Context.current())
        assert not starts()


def test_a_run_from_before_flowtape_was_installed_is_caught_up(cli):
    run = recorded(cli, "sequential")
    script(cli, "hook.sh", "catch-up", CLAUDE_PLUGIN_OPTION_PROGRAM="/gone/flowtape")
    os.utime(run.data / "since", (1, 1))
    for path in run.files:
        os.utime(path, (2, 2))
    record.catch_up(Context.current())
    assert stored() == ["completed"]


def test_a_store_that_cannot_be_written_is_told_of_and_gets_the_run_later(cli, monkeypatch):
    run, context = recorded(cli, "sequential"), Context.current()
    os.utime(cli.write(run.data / "since", ""), (1, 1))
    in_the_way = cli.write(context.store.runs, "")
    temporary = TemporaryStore(cli.home / "temporary", context.store)
    monkeypatch.setattr(os, "setsid", lambda: None)
    hooks.in_background(replace(context, store=temporary), "catch-up", b"", 0)
    assert f"{run.id} could not be imported" in (run.data / "problem.json").read_text()
    in_the_way.unlink()
    record.catch_up(context)
    assert stored() == ["completed"]


@pytest.mark.parametrize(
    ("text", "variables"),
    [
        ("", {"FLOWTAPE_MAX_AGENTS": "0"}),
        ('\ufeff"max-cost"=1\r\n\tmax_agents = "2" # none\r\n', {}),
        ("# max_cost = 1\nmax_agents = 'None'\nmax_tokens = 5\n[ mcp ]\nmax_cost = 1", {}),
        ("mcp = {max_cost = 1}", {}),
        ('allow_exec = [\n  "mcp x",\n]\nmax_agents = 1 # cost', {}),
        ("max_cost = 1\nmax_agents = 1", {"FLOWTAPE_MAX_COST": "none"}),
        ("max_cost = 1", {"XDG_CONFIG_HOME": "/nonexistent"}),
    ],
)
def test_the_shell_sees_the_caps_that_flowtape_does(cli, monkeypatch, text, variables):
    cli.write(cli.home / CONFIG, text)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    caps = ask("caps")
    names = {"max_cost": caps["maxCost"], "max_agents": caps["maxAgents"]}
    seen = script(cli, "caps.sh", **variables).decode().partition("\n")[0]
    assert seen == " and ".join(name for name, cap in names.items() if cap is not None)


def test_the_stamp_of_the_settings_changes_with_the_file_and_the_variables(cli):
    stamps = [script(cli, "caps.sh"), script(cli, "caps.sh", FLOWTAPE_MAX_COST="1")]
    for cap in "12":
        cli.write(cli.home / CONFIG, f"max_cost = {cap}")
        stamps += [script(cli, "caps.sh"), script(cli, "caps.sh", FLOWTAPE_MAX_COST="2")]
    assert len(set(stamps)) == 6


@pytest.mark.parametrize(
    ("said", "managed", "why"),
    [
        ("error: unknown command 'test'", {}, "has no mods"),
        ("no hooks module to load", {"allowManagedModsOnly": True}, "sets allowManagedModsOnly"),
        ("no hooks module to load", {}, "need Claude Code 2.1.292"),
    ],
)
def test_setup_says_where_caps_do_not_work(cli, monkeypatch, said, managed, why):
    tested = f'[ "$2" != test ] || {{ echo "{said}" >&2; exit 1; }}'
    version = '[ "$1" != --version ] || echo "2.1.287 (Claude Code)"'
    client = cli.write("claude", f"#!/bin/sh\n{tested}\n{version}")
    client.chmod(0o755)
    monkeypatch.setenv("FLOWTAPE_CLAUDE_BIN", str(client))
    monkeypatch.setattr(claude, "MANAGED", cli.project)
    guard = {"pluginConfigs": {"cc-plugin-sec-default@builtin": {"options": managed}}}
    cli.write("managed-settings.d/mods.json", json.dumps(guard))
    setup = flowtape.setup("claude")
    assert (setup.records, setup.caps) == (True, False) and why in setup.notes[0]
    assert Path(setup.program).is_file()


def test_setup_needs_the_client_and_leaves_a_skill_of_the_users_alone(cli, monkeypatch):
    monkeypatch.setenv("PATH", str(cli.project))
    with pytest.raises(flowtape.InputError, match="needs `codex` on PATH"):
        flowtape.setup("codex")
    monkeypatch.setenv("FLOWTAPE_CODEX_BIN", "/usr/bin/false")
    skill = cli.write(cli.home / ".codex/skills/flowtape/SKILL.md", "mine")
    with pytest.raises(flowtape.InputError, match="setup did not make it"):
        flowtape.setup("codex")
    assert not flowtape.setup("codex", remove=True).changes and skill.read_text() == "mine"


def test_codex_passes_on_what_the_other_clients_need():
    from flowtape._recorder.backends.programs.acp.gemini import _ACCOUNT
    from flowtape.operations.setup.codex import PASSED

    assert {*_ACCOUNT, "FLOWTAPE_GEMINI_BIN", "FLOWTAPE_OPENCODE_BIN"} <= set(PASSED)


def test_the_mod_hands_over_the_variables_that_an_export_reads():
    mod = (common.PLUGIN / "hooks/recording.js").read_text()
    handed = set(re.findall(r"(\w+): \$\.env\.get\('\1'\)", mod))
    read = set(re.findall(r'"(OTEL_\w*[A-Z])"', Path(config.__file__).read_text()))
    # These two pace a live export, and the plugin exports only at a run's end.
    assert read - handed == {"OTEL_BSP_SCHEDULE_DELAY", "OTEL_METRIC_EXPORT_INTERVAL"}
    assert handed >= set(ENDPOINT_VARIABLES)
