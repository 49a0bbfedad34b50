"""`flowtape setup` and the plugin, in the real clients, against a mock on a loopback-only network."""

import json
import os
import re
import signal
import subprocess
import tomllib

import pytest

from benchmarks.reference.main_session import LAST_RUN
from flowtape._recorder.context import Context
from flowtape.mcp.opening import prepare
from flowtape.operations.native import state
from tests.support import otlp
from tests.support.agents import eventually
from tests.support.cli import PROGRAM
from tests.support.native_sessions import SessionApi, is_idle, launch, session, shown, start
from tests.support.real_clients import (
    ROOT,
    assert_totals_are_as_served,
    both,
    call,
    claude,
    codex,
    loopback_only,
)

pytestmark = pytest.mark.real

CONFIG = ".config/flowtape/flowtape.toml"
DELTA, CUMULATIVE = 1, 2


def in_order(*prompts):
    return f"return [{', '.join(map(call, prompts))}]"


def client_command(cli, *arguments):
    command = [cli.env["FLOWTAPE_CLAUDE_BIN"], *map(str, arguments)]
    done = subprocess.run(command, env=cli.env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


def stored(cli):
    """Return the one stored run, once the plugin has done its work."""
    eventually(lambda: is_idle(cli))
    (listed,) = cli("ls", "--json").json
    return cli("show", listed["run_id"], "--json").json


def temporalities(receiver):
    return {data.aggregation_temporality for *_, data in receiver.points(otlp.INPUT_COUNTER)}


def assert_exported_once(receiver, run, launches):
    spans = receiver.spans
    assert len({span.id for span in spans}) == len(spans)
    assert sum(span.name.startswith("invoke_workflow") for span in spans) == launches
    chats = [span for span in spans if span.name.startswith("chat")]
    assert otlp.total(chats) == receiver.counted() == run["usage"]["input_tokens"]
    assert otlp.total(chats, "gen_ai.usage.output_tokens") == run["usage"]["output_tokens"]


@claude
@loopback_only
def test_setup_says_what_it_changed_and_remove_takes_it_back(cli, client):
    settings = cli.write(cli.home / ".claude/settings.json", '{"model": "haiku"}')
    setup = cli("setup", "claude", "--json").json
    assert (setup["program"], setup["records"], setup["caps"]) == (PROGRAM, True, True)
    assert len(setup["changes"]) == 3 and not cli("setup", "claude", "--json").json["changes"]
    for folder in (ROOT, ROOT / "flowtape/plugin", cli.home / ".claude/flowtape"):
        client_command(cli, "plugin", "validate", "--strict", folder)

    # As after an upgrade.
    (cli.home / ".claude/flowtape/plugin/hooks/register.js").write_text("old")
    client_command(cli, "plugin", "disable", "flowtape@flowtape")
    wrote, enabled = cli("setup", "claude", "--json").json["changes"]
    assert wrote.startswith("wrote") and enabled.startswith("enabled")

    assert len(cli("setup", "claude", "--remove", "--json").json["changes"]) == 3
    assert {k: v for k, v in json.loads(settings.read_text()).items() if v} == {"model": "haiku"}
    assert not (cli.home / ".claude/flowtape").exists()

    settings.write_text('{"disableAllHooks": true}')
    setup = cli("setup", "claude", "--json").json
    assert not (setup["records"] or setup["caps"]) and "disableAllHooks" in setup["notes"][0]


@codex
@loopback_only
def test_setup_gives_codex_the_server_and_the_skill(cli, client):
    config = cli.home / ".codex/config.toml"
    before = tomllib.loads(config.read_text())
    cli("setup", "codex")
    server = tomllib.loads(config.read_text())["mcp_servers"]["flowtape"]
    assert (server["command"], server["args"]) == (PROGRAM, ["mcp"])
    assert {"OPENAI_API_KEY", "FLOWTAPE_HOME"} <= set(server["env_vars"])
    assert "dummy-key" not in config.read_text()
    assert (cli.home / ".codex/skills/flowtape/SKILL.md").exists()
    assert not cli("setup", "codex", "--json").json["changes"]

    cli("setup", "codex", "--remove")
    assert tomllib.loads(config.read_text()) == before
    assert not (cli.home / ".codex/skills/flowtape").exists()


@both
@loopback_only
def test_flowtapes_own_agents_get_nothing_of_the_plugin(cli, client):
    cli("setup", client.name)
    cli.run(call("a"), "--permission-mode", "acceptEdits")
    assert not re.search(
        r"mcp__\w*flowtape|flowtape:flowtape|skills/flowtape|- flowtape:", json.dumps(client.bodies)
    )
    eventually(lambda: is_idle(cli))
    assert not list(cli.home.glob(".claude/plugins/data/*/locks"))


@claude
@loopback_only
def test_a_completed_and_then_resumed_run_is_stored_and_exported_once(cli, client):
    # From the repository, as a marketplace, with flowtape on PATH.
    client_command(cli, "plugin", "install", "flowtape", "--marketplace", ROOT)
    cli.env["PATH"] += f":{os.path.dirname(PROGRAM)}"
    first = launch(in_order("a [[multi]]", "b", "c", "d"))
    edited = launch(in_order("a [[multi]]", "B", "c", "d"), LAST_RUN)
    with otlp.Receiver() as receiver, SessionApi([first]) as api:
        cli.write(cli.home / CONFIG, f'[telemetry]\nendpoint = "{receiver.url}"')
        session(cli, api)
        assert_exported_once(receiver, run := stored(cli), launches=1)
        assert run["status"] == "completed"
        # The client asks for deltas for itself, and the user did not.
        assert temporalities(receiver) == {CUMULATIVE}

        api.launches.append(edited)
        (notice,) = shown(session(cli, api, "--continue"))
        assert api.prompts(1) == ["B", "c", "d"]
        assert "reuse 1 finished call and pay again for 3" in notice and notice in api.told
        assert re.search("`flowtape resume wf_.* would reuse 1 and run 1", notice)
        assert_totals_are_as_served(run := stored(cli), api)
        assert_exported_once(receiver, run, launches=2)


@claude
@loopback_only
def test_a_killed_run_is_stored_and_exported_at_once(cli, client):
    cli("setup", "claude")
    with otlp.Receiver() as receiver, SessionApi([launch(in_order("a", "b", "[[hang]]"))]) as api:
        with start(cli, api, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url) as process:
            eventually(lambda: len(list(cli.home.rglob("agent-*.jsonl"))) == len(api.requests) == 3)
            eventually(
                lambda: (
                    b'"toolUseResult"'
                    in next(cli.home.glob(".claude/projects/*/*.jsonl")).read_bytes()
                )
            )
            os.killpg(process.pid, signal.SIGKILL)
        run = stored(cli)
        assert (run["status"], run["usage"]["complete"]) == ("interrupted", False)
        assert_totals_are_as_served(run, api)
        assert_exported_once(receiver, run, launches=1)
    assert cli("resume", "last", "--backend", "dry", "--json").json["calls"]["reused"] == 2


@claude
@loopback_only
def test_a_broken_flowtape_breaks_no_session_and_the_run_is_caught_up(cli, client):
    cli("setup", "claude")
    broken = cli.write("broken", "#!/bin/sh\necho nonsense; echo it broke >&2; exit 2")
    broken.chmod(0o755)
    client_command(cli, "plugin", "install", "flowtape@flowtape", "--config", f"program={broken}")
    with otlp.Receiver() as receiver, SessionApi([launch(in_order("a", "b"))]) as api:
        cli.write(cli.home / CONFIG, "max_agents = 1")
        (warning,) = shown(session(cli, api))
        assert "No cap is kept" in warning and "it broke" in warning
        assert '["R:a","R:b"]' in api.told and "nonsense" not in api.told and warning in api.told
        assert not cli("ls", "--json").json

        cli("setup", "claude")
        session(cli, api, "--continue", OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url)
        assert_exported_once(receiver, stored(cli), launches=1)


@claude
@loopback_only
def test_nothing_waits_for_a_hung_flowtape_but_a_cap_and_that_only_once(cli, client):
    # Once `hung` exists, it answers nothing. A session that waited would say so, or never end.
    hang = 'echo "$*" >>hung; [ "$1" = mcp ] || [ "$2" = caps ] || [ "$2" = price ] || exit'
    hang += "; exec sleep 300"
    program = cli.write("program", f'#!/bin/sh\n[ -e hung ] || exec {PROGRAM} "$@"\n{hang}')
    program.chmod(0o755)
    install = ("plugin", "install", "flowtape", "--marketplace", ROOT)
    client_command(cli, *install, "--config", f"program={program}")
    prepare(Context.current(), state.usual_folder(Context.current()) / f"opening{program}")
    config = cli.write(cli.home / CONFIG, "max_agents = 2")
    script = launch("for (const p of 'abc') await agent(p).catch(() => null)")
    with SessionApi([script]) as api:
        session(cli, api)
        eventually(lambda: is_idle(cli))
        hung = cli.write("hung", "")

        api.launches.append(script)
        events = session(cli, api, "--continue")
        assert api.prompts(0) == api.prompts(1) == ["a", "b"] and "caps" not in hung.read_text()
        opened = next(event for event in events if event.get("subtype") == "init")
        assert "mcp__plugin_flowtape_flowtape__run" in opened["tools"]

        config.write_text("[mcp]\nmax_agents = 2")
        api.launches.append(script)
        assert not shown(session(cli, api, "--continue")) and len(api.prompts(2)) == 3

        # The first launch waits in vain. A second wait would give flowtape the time to answer.
        first = '[ "$2" = caps ] || exit; [ -e asked ] || { : >asked; exec sleep 300; }'
        program.write_text(f'#!/bin/sh\n{first}\nsleep 5; exec {PROGRAM} "$@"')
        config.write_text("max_agents = 0")
        api.launches += [script, script]
        lines = shown(session(cli, api, "--continue"))
        assert len(api.prompts(3)) == 3 and api.prompts(4)[:1] == ["a"]
        assert "did not answer in time" in lines[0] and lines[0] in api.told
    eventually(lambda: is_idle(cli))


@claude
@loopback_only
def test_the_variables_reach_only_the_recording_and_agents_do_not_wait_for_prices(cli, client):
    # The second count answers only once the last agent runs. At $1.30, no call can reach the cap.
    wait = "[ -e counted ] && timeout 15 sh -c 'until [ -e seen ]; do sleep 0.1; done'"
    counted = f'if [ "$2" = price ]; then {wait}; : >counted; fi'
    slow = cli.write("slow", f'#!/bin/sh\n{counted}\nexec {PROGRAM} "$@"')
    slow.chmod(0o755)
    install = ("plugin", "install", "flowtape", "--marketplace", ROOT)
    client_command(cli, *install, "--config", f"program={slow}")
    script = launch(in_order("a", "b", "c", "d [[bash=env >seen]]"))
    with otlp.Receiver() as named, otlp.Receiver() as in_file, SessionApi([script]) as api:
        prices = '[prices."claude-haiku-4-5"]\ninput = 1000\noutput = 0'
        telemetry = f'[telemetry]\nendpoint = "{in_file.url}"'
        cli.write(cli.home / CONFIG, f"max_cost = 12\n{prices}\n{telemetry}")
        flags = ("--model", "claude-haiku-4-5", "--allowedTools", "Bash")
        events = session(cli, api, *flags, OTEL_EXPORTER_OTLP_ENDPOINT=named.url)
        assert not shown(events)
        assert_exported_once(named, stored(cli), launches=1)
        assert temporalities(named) == {DELTA}
        assert not in_file.paths and named.url not in (cli.project / "seen").read_text()


@claude
@loopback_only
@pytest.mark.parametrize("cap", ["max_agents", "max_cost"])
def test_a_cap_stops_a_run_and_its_resume_pays_only_for_the_rest(cli, client, cap):
    # A call has 1,300 input tokens, which cost $1.30 here.
    prices = '[prices."claude-haiku-4-5"]\ninput = 1000\noutput = 0'
    config = cli.write(cli.home / CONFIG, f"{cap} = 3\n{prices}")
    cli("setup", "claude")
    body = """const all = []
        for (const p of 'abcde') all.push(await agent(p, {model: 'claude-haiku-4-5'}).catch(() => null))
        return all"""
    with SessionApi([launch(body), launch(body, LAST_RUN)]) as api:
        lines = shown(session(cli, api))
        # The resume did not get the cap anew.
        assert (api.prompts(0), api.prompts(1)) == (["a", "b", "c"], [])
        reports = [line for line in lines if "is incomplete: flowtape refused 2" in line]
        assert len(reports) == 2 and f"raise {cap} in {config}" in reports[0]
        assert reports[0] in api.told and "did not run its mod" not in api.told
        assert stored(cli)["status"] == "degraded"

        config.write_text(f"{cap} = 6\n{prices}")
        api.launches.append(launch(body, LAST_RUN))
        (notice,) = shown(session(cli, api, "--continue"))
        assert "reuse 3 finished calls and pay again for none" in notice
        assert api.prompts(2) == ["d", "e"]
        assert stored(cli)["result"] == [f"R:{prompt}" for prompt in "abcde"]


@claude
@loopback_only
@pytest.mark.parametrize("cap", ["max_agents", "max_cost"])
def test_neither_a_project_nor_a_session_without_transcripts_lifts_a_cap(cli, client, cap):
    cli.write(
        cli.home / CONFIG, f'{cap} = 3\n[prices."claude-haiku-4-5"]\ninput = 1000\noutput = 0'
    )
    cli.write(".claude/settings.json", json.dumps({"env": {f"FLOWTAPE_{cap.upper()}": "100"}}))
    cli("setup", "claude")
    body = "for (const p of 'abcde') await agent(p, {model: 'claude-haiku-4-5'}).catch(() => null)"
    with SessionApi([launch(body), *[launch(body, LAST_RUN)] * 2]) as api:
        session(cli, api, "--no-session-persistence")
        assert [api.prompts(n) for n in range(3)] == [["a", "b", "c"], [], []]
    eventually(lambda: is_idle(cli))


@claude
@loopback_only
def test_flowtape_finishes_a_capped_run_and_the_notice_counts_its_results(cli, client):
    cli.write(cli.home / CONFIG, "max_agents = 2")
    cli("setup", "claude")
    body = "return parallel([...'abcde'].map(p => () => agent(p, {model: 'haiku'})))"
    with SessionApi([launch(body)]) as api:
        session(cli, api)
        assert stored(cli)["status"] == "degraded"
        # The three calls that were refused do not count towards the cap.
        resumed = cli("resume", "last", "--backend", "claude", "--max-agents", "5", "--json").json
        assert (resumed["status"], resumed["calls"]["live"]) == ("completed", 3)

        cli.write(cli.home / CONFIG, "")
        api.launches.append(launch(body, LAST_RUN))
        (notice,) = shown(session(cli, api, "--continue"))
        assert "pay again for 3 that finished in flowtape, which cost $" in notice
        assert sorted(api.prompts(1)) == ["c", "d", "e"]
    eventually(lambda: is_idle(cli))


@claude
@loopback_only
def test_a_cap_outlasts_a_kept_answer_of_another_form_and_one_crash(cli, client):
    crash = '[ "$2" = caps ] && rm crash 2>/dev/null && exit 1'
    program = cli.write("program", f'#!/bin/sh\n{crash}\n{PROGRAM} "$@" && : >"answered-$2"')
    program.chmod(0o755)
    install = ("plugin", "install", "flowtape", "--marketplace", ROOT)
    client_command(cli, *install, "--config", f"program={program}")
    cli.write(cli.home / CONFIG, "max_agents = 1")
    wait = "a [[bash=timeout 30 sh -c 'until [ -e answered-caps ]; do sleep 0.1; done']]"
    script = launch(f"{call(wait)}; await agent('b').catch(() => null)")
    with SessionApi([script]) as api:
        session(cli, api, "--allowedTools", "Bash")
        (kept,) = (
            p for p in cli.home.glob(".claude/plugins/store/*") if "maxAgents" in p.read_text()
        )
        kept.write_text(kept.read_text().replace("maxAgents", "mostAgents"))
        (cli.project / "answered-caps").unlink()
        cli.write("crash", "")
        api.launches.append(script)
        lines = shown(session(cli, api, "--continue", "--allowedTools", "Bash"))
        assert "No cap is kept" in lines[0] and "kept only after a delay" in api.told
        assert "b" not in api.prompts(0) + api.prompts(1)
    eventually(lambda: is_idle(cli))


@claude
@loopback_only
def test_the_notice_foresees_what_the_client_pays_for_again(cli, client):
    def stages(items):
        return (
            f"return pipeline({json.dumps(items)}, p => agent(p), (r, _, i) => agent('then ' + i))"
        )

    def fan(*prompts):
        return (
            f"await agent('first'); return parallel({json.dumps(prompts)}.map(p => () => agent(p)))"
        )

    pairs = [
        [in_order("a", "b [[fail=400]]", "c", "d")] * 2,
        [fan("a", "b", "c", "d"), fan("a", "B", "c", "d")],
        [stages(["a", "b", "c"]), stages(["a", "b", "C"])],
        ["return Promise.all([agent('a [[fail=400]]'), agent('b [[delay=500]]').then(agent)])"] * 2,
    ]
    launches = [each for old, new in pairs for each in (launch(old), launch(new, LAST_RUN))]
    cli("setup", "claude")
    with SessionApi(launches) as api:
        notices = shown(session(cli, api, "--model", "haiku"))
    eventually(lambda: is_idle(cli))
    for notice, run_id in zip(notices, api.run_ids[::2], strict=True):
        (run_file,) = cli.home.rglob(f"workflows/{run_id}.json")
        cached = sum(
            bool(row.get("cached")) for row in json.loads(run_file.read_text())["workflowProgress"]
        )
        assert f"Claude Code will reuse {cached} " in notice
    again = [re.search(r"pay again for (\w+)", notice)[1] for notice in notices]
    assert again == ["2", "3", "4", "1"]


@claude
@loopback_only
def test_a_session_without_the_mod_says_that_the_cap_is_off(cli, client):
    cli.write(cli.home / CONFIG, "max_agents = 0")
    cli("setup", "claude")
    # Forbidding mods takes a managed setting, which is the whole machine's.
    for path in (cli.home / ".claude").rglob("hooks/hooks.json"):
        path.write_text(json.dumps({"hooks": json.loads(path.read_text())["hooks"]}))
    with SessionApi([launch(in_order("a"))]) as api:
        output = session(cli, api)
        assert api.prompts(0) == ["a"] and stored(cli)["status"] == "completed"
        assert "cannot keep your max_agents" in str(output)
        assert "cannot keep your max_agents" in api.told
