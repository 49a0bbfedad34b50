"""Whatever a script does, the run ends in a clear error with its journal whole."""

import json
import signal
import time
import tracemalloc

import pytest

from flowtape._recorder import limits
from flowtape._recorder.errors import InputError
from flowtape._recorder.script.javascript.engine import Engine
from flowtape._recorder.values import has_more_items
from flowtape.cli.script_args import from_option
from tests.support.cli import META
from tests.support.languages import PYTHON
from tests.support.staged import Stage

LIMITS = {"FLOWTAPE_SCRIPT_TIMEOUT": "0.5"}
MEMORY = {"FLOWTAPE_SCRIPT_MEMORY_MB": "32"}
SMALL_MEMORY = {"FLOWTAPE_SCRIPT_MEMORY_MB": "16"}


@pytest.mark.parametrize(
    ("body", "env", "message"),
    [
        ("for (;;) {}", LIMITS, "endless loop"),
        ("for (;;) await null", LIMITS, "endless loop"),
        ("for (;;) new Promise(() => { for (;;) {} })", LIMITS, "endless loop"),
        ("/^(a+)+$/.test('a'.repeat(99) + 'b')", LIMITS, "endless loop"),
        ("const all = []; for (;;) all.push({ all: [1] })", MEMORY, "out of memory"),
        ("let list = null; for (;;) { list = { list }; await null }", MEMORY, "out of memory"),
        ("new ArrayBuffer(2 ** 30)", MEMORY, "out of memory"),
        ("const f = () => f() + 1; f()", {}, "call stack"),
        ("Map.prototype.get = () => 0; await agent('a', { schema: {} })", {}, "built-in"),
        ("await new Promise(() => {})", {}, "nothing can settle"),
        ("let v = []; for (let i = 0; i < 1e5; i++) v = [v]; return v", {}, "200 levels"),
    ],
)
def test_a_runaway_script_fails_clearly_and_replays(cli, body, env, message):
    run = cli.run(f"await agent('paid for');\n{body}", env=env, exit=1)
    assert run["status"] == "failed" and message in run["error"]
    assert [event["event"] for event in cli.events(run)][-3:] == ["result", "throw", "end"]
    # Every endless loop is journalled alike, and replaying one waits for the whole limit again.
    if env is not LIMITS or body == "for (;;) {}":
        assert cli("replay", "last", "--json").json["identical"]


@pytest.mark.parametrize("command", ["asyncio.ensure_future(agent(text))", "print(text)"])
def test_a_script_that_dies_after_part_of_a_large_step_has_left_replays(cli, command):
    # The run gets both results in one step and the replay in two, so they cut at other places.
    body = f"""
        import asyncio
        async def branch(n):
            await agent(str(n))
            for text in [f"{{n}} {{i}}" + "x" * 9000 for i in range(3)]:
                {command}
            await asyncio.sleep(0)
            while n == 2: pass
        await asyncio.gather(branch(1), branch(2))"""
    script, env = cli.write("flow.py", PYTHON.opening + body), {"FLOWTAPE_SCRIPT_TIMEOUT": "0.3"}
    run = cli("run", script, "--backend", "dry", "--json", env=env, exit=1).json
    assert "endless loop" in run["error"] and "2 0xxx" in json.dumps(cli.events(run))
    assert cli("replay", "last", "--json").json["identical"]


def test_a_script_past_the_size_limit_is_refused(cli):
    done = cli("run", cli.script("//" + "x" * 5_000_000), "--backend", "dry", exit=2)
    assert "larger than 1 MiB" in done.stderr


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_is_answered_while_the_script_spins(cli, number, code):
    script = cli.script("log('spinning'); await agent('a'); for (;;) {}")
    with cli.start("run", script, "--backend", "dry") as process:
        while "spinning" not in process.stderr.readline():
            assert process.poll() is None
        time.sleep(0.1)
        process.send_signal(number)
        assert process.wait(timeout=20) == code
        assert "next: flowtape resume" in process.stderr.read()
    assert cli("show", "last", "--json").json["status"] == "interrupted"


def test_prompts_that_fit_in_memory_one_at_a_time_also_replay(cli):
    cli.run("for (let i = 0; i < 50; i++) await agent(i + 'x'.repeat(2e5))", env=SMALL_MEMORY)
    assert cli("replay", "last", "--json").json["identical"]


def test_a_loop_of_unawaited_calls_ends_at_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "COMMANDS", 3)
    engine = Engine(32 << 20)
    body = "for (let i = 0; i < 99; i++) agent(Math.made = i)"
    for given in ({"input": "load", "child": 0, "body": body}, {"input": "start"}):
        engine.feed(json.dumps({**given, "delivery": 0}).encode())
    commands = json.loads(b"".join(engine.drain()))
    assert [each["event"] for each in commands] == ["call"] * 3 + ["throw"]
    assert engine._context.eval("Math.made") == 4


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("flow.js", META + "for (;;) { log('x'.repeat(3e6)); await agent('a') }"),
        ("flow.py", PYTHON.opening + "\n    while True: print('x' * 3_000_000)"),
    ],
)
def test_endless_logging_ends_at_the_limit(cli, name, text):
    stage = Stage()
    stage.run(cli.write(name, text))
    assert "logged more than" in stage.latest.ended.error.message
    assert len(stage.latest.logs) == limits.LOG_CHARACTERS // 3_000_000


def test_commands_that_wait_to_be_sent_count_as_the_scripts_memory(cli):
    run = cli.run("const big = 'x'.repeat(1e6); for (;;) agent(big)", env=SMALL_MEMORY, exit=1)
    assert "more than 16 MB of prompts" in run["error"]


def test_a_result_of_too_many_items_is_not_parsed(cli, monkeypatch):
    monkeypatch.setattr(limits, "STEP_ITEMS", 1000)
    stage = Stage()
    stage.run(cli.script("log(','.repeat(2000)); await agent('a'); return Array(600).fill([])"))
    assert len(stage.latest.calls) == 1 and "items at once" in stage.latest.ended.error.message


def test_args_of_too_many_items_are_refused_before_they_are_parsed(cli):
    args = cli.write("args.json", "[" + "[]," * limits.ITEMS + "0]")
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="more than 4,000,000 items"):
            from_option(f"@{args}")
        assert tracemalloc.get_traced_memory()[1] < 10 * args.stat().st_size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("form", [str, str.encode])
def test_only_what_is_outside_strings_counts_as_items(form):
    text = form(json.dumps(['a,[{"\\', ",,,", [], {"\\": 1}]))
    assert [has_more_items(text, most) for most in (6, 7)] == [True, False]
    assert not has_more_items(form('["never closed' + '\\",' * 100_000), 2)
