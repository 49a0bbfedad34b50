"""flowtape as a library, and a Python function as its backend."""

import ast
import asyncio
import json
import pkgutil
import re
import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest

import flowtape
from flowtape.api.arguments import Options
from flowtape.operations.settings.config_files import SETTINGS

ROOT = Path(__file__).resolve().parents[2]
FAN_OUT = "return await parallel(args.map(prompt => () => agent(prompt)))"
SEQUENCE = "const all = []; for (const p of args) all.push(await agent(p)); return all"


def python(cli, *arguments, check=True):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cli.project, capture_output=True, text=True, timeout=120)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def test_a_run_is_its_run_json_and_its_calls_and_prints_nothing(cli, api, capfd):
    run = flowtape.run(cli.script(f"log('hello'); {FAN_OUT}"), ["a", "b"], concurrency=1)

    assert json.loads(json.dumps(run.to_dict())) == json.loads(Path(run, "run.json").read_text())
    assert (run.status, run.logs, run.calls.live, len(run.calls)) == ("completed", ["hello"], 2, 2)
    assert [call.result for call in run.calls] == run.result
    assert sum(call.usage.output_tokens for call in run.calls) == run.usage.output_tokens > 0
    assert flowtape.load(run.run_id) == flowtape.load("last") == run

    fork = flowtape.resume(run, rerun=2, fork=True)
    assert [call.state for call in fork.calls] == ["reused", "done"]
    assert fork.parent.run_id == run.run_id
    assert flowtape.replay(fork, attempt=1).result == run.result
    assert flowtape.audit(run, head=run.head).ok and not flowtape.audit(run, head=fork.head).ok
    assert capfd.readouterr() == ("", "")


def test_bad_input_raises_and_a_bad_ending_is_returned(cli):
    script = cli.script("throw new Error('boom')")
    for error, match, attempt in [
        (flowtape.InputError, "mean max_agents", lambda: flowtape.run(script, max_agent=1)),
        (flowtape.InputError, "concurrency", lambda: flowtape.run(script, concurrency=0)),
        (flowtape.InputError, "No backend", lambda: flowtape.run(script)),
        (flowtape.InputError, "args holds", lambda: flowtape.run(script, print, backend="dry")),
        (flowtape.ScriptError, "Cannot read", lambda: flowtape.run("none.py", backend="dry")),
        (flowtape.InputError, "No run", lambda: flowtape.load("last")),
        (flowtape.NotInWorkflow, "flowtape run", lambda: flowtape.agent("a")),
        (flowtape.NotInWorkflow, "flowtape run", lambda: flowtape.budget.spent()),
    ]:
        with pytest.raises(error, match=match):
            attempt()

    run = flowtape.run(script, backend="dry")
    with pytest.raises(flowtape.RunIncomplete, match="is failed: Error: boom") as incomplete:
        run.raise_for_status()
    assert incomplete.value.run.failure.position.line == 2


def test_sync_functions_run_at_once_and_whatever_they_do_the_call_ends(cli, monkeypatch):
    @dataclass
    class Point:
        x: int

    monkeypatch.setenv("SOME_API_KEY", "very-secret-key")
    together, tries = threading.Barrier(3, timeout=20), []

    def busy():
        tries.append(1)
        if len(tries) < 3:
            raise flowtape.BackendError("server", "overloaded")
        return "at last"

    def throw(error):
        raise error

    ways = {
        "text": lambda: together.wait() * 0 or "text",
        "value": lambda: together.wait() * 0 or Point(1),
        "awaitable": lambda: together.wait() * 0 or asyncio.sleep(0, "awaited"),
        "busy": busy,
        "none": lambda: None,
        "unfit": lambda: print,
        "miscounted": lambda: flowtape.Reply("a", input_tokens=-1),
        "leak": lambda: throw(ValueError("bad key very-secret-key")),
        "stop": lambda: next(iter([])),
        "exit": sys.exit,
        "cancel": lambda: throw(asyncio.CancelledError()),
    }
    script = cli.script(FAN_OUT)
    run = flowtape.run(script, list(ways), backend=lambda task: ways[task.prompt](), retry_delay=0)

    assert run.result == ["text", {"x": 1}, "awaited", "at last", *[None] * 7]
    assert (run.status, run.backend, run.usage.complete) == ("degraded", "function", False)
    assert run.calls[7].error.message == "ValueError: bad key [hidden]"

    never, briefly = threading.Event(), {"timeout": 0.05, "allow_failures": True}
    late = flowtape.run(script, ["a"], backend=lambda task: never.wait(), **briefly)
    never.set()
    assert (late.calls[0].error.kind, late.ok, run.ok) == ("timeout", True, False)


def test_a_function_is_taken_to_write_files_unless_it_is_sealed(cli):
    def upper(task):
        return task.prompt.upper()

    for backend, live in ((upper, 2), (flowtape.Function(upper, sealed=True), 1)):
        run = flowtape.run(cli.script(SEQUENCE), ["a", "b", "c"], backend=backend)
        again = flowtape.resume(run, args=["a", "x", "c"], backend=backend)
        assert (again.result, again.calls.live) == (["A", "X", "C"], live)


def test_caps_hold_for_a_function_or_the_run_pauses(cli):
    script, prices = cli.script(SEQUENCE), {"mine": {"input": 1e6, "output": 0}}

    def metered(task):
        return flowtape.Reply("a", input_tokens=2)

    run = flowtape.run(script, [*"abc"], backend=metered, model="mine", prices=prices, max_cost=3)
    assert (run.status, run.calls.live, run.usage.cost_usd) == ("paused", 2, 4)
    blind = flowtape.run(script, [*"abc"], backend=lambda task: "a", max_tokens=100)
    assert blind.status == "paused" and "reported no tokens" in blind.error


def test_async_code_can_await_block_and_cancel(cli):
    script = cli.script(FAN_OUT)

    async def program():
        asked = asyncio.Event()

        async def hang(task):
            asked.set()
            await asyncio.Event().wait()

        task = asyncio.create_task(flowtape.run_async(script, ["a"], backend=hang))
        await asked.wait()
        assert flowtape.load("last").status == "running"
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert flowtape.load("last").status == "interrupted"

        run = await flowtape.resume_async("last", backend=lambda task: "done")
        assert (await flowtape.replay_async(run)).result == ["done"]
        with pytest.raises(flowtape.InputError):
            flowtape.replay(run, attempt=9)
        return flowtape.replay(run).identical

    assert asyncio.run(program())


@pytest.mark.parametrize("how", ["go()", "asyncio.new_event_loop().run_until_complete(cell())"])
def test_ctrl_c_ends_the_run_as_interrupted(cli, how):
    cli.script(FAN_OUT)
    program = f"""
import asyncio, flowtape, os, signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)
def hang(task): os.kill(os.getpid(), signal.SIGINT); time.sleep(600)
def go(): flowtape.run("flow.js", ["a"], backend=hang)
async def cell(): go()
{how}"""

    assert python(cli, "-c", program, check=False).returncode == -signal.SIGINT
    assert cli.events(flowtape.load("last").to_dict())[-1]["status"] == "interrupted"


def test_telemetry_is_written_as_by_the_command(cli):
    run = flowtape.run(cli.script(FAN_OUT), ["a"], backend="dry", otlp_file=Path("spans.jsonl"))
    spans = Path("spans.jsonl").read_text()
    assert run.run_id in spans and "invoke_agent" in spans


def test_importing_is_light_and_survives_files_with_our_packages_names(cli):
    cli.write("recorder.py", "raise SystemExit('shadowed')")
    cli.script("return 1")
    program = cli.write(
        "replay.py",
        """
import sys
before = set(sys.modules)
import flowtape
assert {m for m in set(sys.modules) - before if "importlib" not in m} <= {"flowtape", "warnings"}
from flowtape import agent, budget, log, parallel, phase, pipeline, workflow
assert not {"msgspec", "click", "pydantic"} & set(sys.modules)
print(flowtape.replay(flowtape.run("flow.js", backend="dry")).result, "click" in sys.modules)
""",
    )
    assert python(cli, program).stdout == "1 False\n"


def test_the_public_names_and_options_are_complete():
    submodules = {each.name for each in pkgutil.iter_modules(flowtape.__path__)}
    assert all(getattr(flowtape, name) for name in flowtape.__all__)
    stub = ast.parse(Path(flowtape.__file__).with_suffix(".pyi").read_text())
    assert {e.asname: line.module for line in stub.body for e in line.names} == flowtape._HOME_OF
    assert not submodules & set(flowtape.__all__)
    assert set(Options.__annotations__) == {
        *SETTINGS,
        "otlp",
        "otlp_file",
        "expect",
        "detach",
        "tags",
    }


def test_the_docs_examples_work_and_the_regression_test_catches_an_edit(cli):
    page = (ROOT / "docs" / "python.md").read_text()
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        if named := re.match(r"# (\S+\.py)\n", block):
            cli.write(named[1], block)
        else:
            exec(block, {})
    shutil.copytree(flowtape.load("last"), cli.project / "tests" / "review-run")
    shutil.rmtree(cli.store)
    python(cli, "-m", "pytest", "--disable-plugin-autoload", "tests")

    script = cli.project / "review.py"
    script.write_text(script.read_text().replace("Review {path}", "Skim {path}"))
    test = {}
    exec(Path("tests/test_review.py").read_text(), test)
    with pytest.raises(AssertionError, match="Skim a"):
        test["test_review_does_what_was_recorded"]()


def test_each_call_has_a_task_of_its_own(cli):
    tasks = []

    async def answer(task):
        tasks.append(asyncio.current_task())
        return "x"

    assert flowtape.run(cli.script(FAN_OUT), list("abc"), backend=answer, concurrency=1).ok
    assert len(set(tasks)) == 3
