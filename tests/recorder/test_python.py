"""Workflows in Python: the primitives, asyncio, and how a script ends."""

import asyncio
import random
import shutil
from pathlib import Path
from textwrap import dedent

import pytest

import flowtape
from flowtape._recorder import limits
from flowtape._recorder.script.source import parse_script
from flowtape._recorder.values import UnfitValue, from_python

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
OPENING = (
    "import asyncio, sys; from flowtape import *; meta = {'name': 'test', 'description': 'A test'}"
)


def write(cli, code, name="flow.py"):
    """The code's first line is line 2."""
    return cli.write(name, OPENING + dedent(code))


async def echo(task):
    """Answers in an order of its own, and fails where the prompt says so."""
    await asyncio.sleep(60 if "hang" in task.prompt else random.random() / 200)
    if "fail" in task.prompt:
        raise OSError("no luck")
    return flowtape.Reply(f"<{task.prompt}>", output_tokens=10)


ECHO = flowtape.Function(echo, sealed=True, agent_types=True)


def run_and_replay(path, args=None, **options):
    run = flowtape.run(path, args, **{"backend": ECHO, **options})
    replay = flowtape.replay(run)
    assert replay.identical, replay.divergence
    assert replay.result == run.result
    return run


def test_the_primitives_mean_what_they_mean_in_javascript(cli):
    write(cli, """
        async def main(args):
            phase("ignored")
            print("in", args)
            try:
                workflow("deeper")
            except AgentError as error:
                return [await agent("child", phase="x"), str(error).partition(":")[0]]
    """, ".claude/workflows/child.py")  # fmt: skip
    script = write(cli, """
        def boom():
            raise ValueError("boom")

        async def main(args):
            phase("One")
            log({"a": [1, None], "é": (1.5,)})
            print("two\\nlines", end="")
            fanned = await parallel([lambda: agent("a", label=1), boom, lambda: 7, lambda: {}["k"]])
            piped = await pipeline(
                ["b", "fail", None, 0],
                lambda item, mark="!": item and agent(item + mark, phase="Two"),
                lambda *given: given,
            )
            try:
                await parallel([agent("never")])
            except TypeError as error:
                print(error, file=sys.stderr)
            children = [await workflow("test", {"n": n}) for n in (1, 2)]
            return [args, fanned, piped, children[1], budget.total, budget.spent(), budget.remaining()]
    """)  # fmt: skip
    run = run_and_replay(script, {"x": 1}, budget=100, trust_project=True)

    assert run.result == [
        {"x": 1},
        ["<a>", None, 7, None],
        [["<b!>", "b", 0], None, None, [0, 0, 3]],
        ["<child>", "workflow() cannot be called from within a child workflow"],
        *(100, 40, 60),
    ]
    assert run.logs[:8] == [
        '{"a":[1,null],"é":[1.5]}',
        "parallel[1] failed: boom",
        "parallel[3] failed: KeyError: 'k'",
        "two\nlines",
        "[fail!] failed: OSError: no luck",
        "[error] parallel() takes a list of functions, not of coroutines: write lambda: agent(...)",
        "▸ running dynamic workflow test",
        "[test] in {'n': 1}",
    ]
    assert [(call.label, call.phase) for call in run.calls] == [
        *(("1", "One"), ("b!", "Two"), ("fail!", "Two")),
        *(("child", "▸ test"), ("child", "▸ test #2")),
    ]
    assert run.status == "degraded"
    calls = [event for event in cli.events(run.to_dict()) if event["event"] == "call"]
    assert [call["line"] for call in calls] == [9, 12, 12, 8, 8]


def test_a_javascript_run_resumes_from_its_translation(cli):
    original = cli.script("""
        const vote = () => agent('vote')
        const schema = { type: 'object', properties: { n: { type: 'number', maximum: 1e6 } } }
        const options = { model: 'm', disallowedTools: ['Bash'], agentType: 'Explore', timeoutMs: 9000 }
        return await Promise.all([
          pipeline([1, 2, 3], vote, (answer, item) => agent(`after ${item}`), vote),
          pipeline([1, 2], item => item, vote),
          parallel([() => parallel([vote, vote]), vote, () => agent('typed', { schema, ...options })]),
          vote(),
        ])""")
    translation = write(cli, """
        def vote():
            return agent("vote")

        async def main():
            schema = {"properties": {"n": {"type": "number", "maximum": 1e6}}, "type": "object"}
            options = dict(model="m", disallowed_tools=("Bash",), agent_type="Explore", timeout_ms=9000)
            return await asyncio.gather(
                pipeline([1, 2, 3], vote, lambda answer, item: agent(f"after {item}"), vote),
                pipeline([1, 2], lambda item: item, vote),
                parallel([lambda: parallel([vote, vote]), vote, lambda: agent("typed", schema=schema, **options)]),
                vote(),
            )
    """)  # fmt: skip

    async def numbered(task):
        await asyncio.sleep(random.random() / 200)
        return {"n": task.call} if task.schema else f"answer {task.call}"

    # Not sealed, so that nothing could be borrowed: every name must match.
    backend = flowtape.Function(numbered, agent_types=True)
    first = flowtape.run(original, backend=backend).raise_for_status()
    second = flowtape.resume(first, script=translation, backend=backend)

    assert (second.calls.total, second.calls.live, second.result) == (16, 0, first.result)
    assert [call.key for call in second.calls] == [call.key for call in first.calls]


@pytest.mark.cold
def test_asyncio_replays_and_resumes_exactly_whatever_finished_first(cli):
    script = write(cli, """
        order = []

        async def two_steps(name):
            order.append(await agent(name))
            return await agent(f"{name} came {len(order)}")

        async def limited(gate, call):
            async with gate:
                order.append(await call)

        async def worker(queue):
            while True:
                await two_steps(await queue.get())
                queue.task_done()

        async def main(args):
            await asyncio.gather(*(two_steps(f"gather {n}") for n in range(5)))
            async with asyncio.TaskGroup() as group:
                gate = asyncio.Semaphore(2)
                for n in range(5):
                    group.create_task(limited(gate, agent(f"group {n}")))
            for each in asyncio.as_completed([two_steps(f"completed {n}") for n in range(20)]):
                order.append(await each)

            pending = {asyncio.create_task(two_steps(f"wait {n}")) for n in range(9)}
            pending |= {asyncio.gather(agent(f"inner {n}")) for n in range(9)}
            order.append([await each for each in (await asyncio.wait(pending))[0]])

            queue = asyncio.Queue()
            for word in {"set", "order", "is", "the", "same", "every", "time"}:
                queue.put_nowait(word)
            workers = [asyncio.create_task(worker(queue)) for _ in range(3)]
            await queue.join()

            order.append(await asyncio.wait_for(agent("in time"), 30))
            for late in asyncio.wait_for(agent("hang"), 0.02), hang_under_timeout():
                try:
                    await late
                except TimeoutError:
                    order.append(asyncio.get_running_loop().time())
            return await asyncio.sleep(0.01, order)

        async def hang_under_timeout():
            async with asyncio.timeout(0.03):
                await parallel([lambda: agent("hang too")])
    """)  # fmt: skip
    run = run_and_replay(script)
    again = flowtape.resume(run, backend=ECHO)

    assert (run.status, run.result[-3:], run.logs) == ("completed", ["<in time>", 0.02, 0.05], [])
    started = [call.prompt for call in run.calls if call.prompt.startswith("completed")][:20]
    assert started == [f"completed {n}" for n in range(20)]
    assert [call.prompt for call in run.calls if call.state == "cancelled"] == ["hang", "hang too"]
    assert "Cancelled 2 calls" in run.warnings[0]
    assert (again.result, again.calls.live) == (run.result, 0)


def test_a_class_as_the_schema_gives_an_instance(cli):
    script = cli.write("typed.py", dedent("""
        from __future__ import annotations
        import dataclasses, enum, pydantic
        from flowtape import AgentError, agent
        meta = {"name": "typed", "description": "Classes"}

        class Size(enum.Enum):
            BIG = "big"

        @dataclasses.dataclass
        class Tree:
            size: Size
            children: list[Tree]

        class Model(pydantic.BaseModel):
            size: Size
            children: list[Model]

        class Picky(Model):
            @pydantic.field_validator("size")
            def never(cls, size):
                raise ValueError("too big")

        async def main(args):
            tree, model = await agent("a", schema=Tree), await agent("b", schema=Model)
            assert tree == Tree(Size.BIG, [Tree(Size.BIG, [])]) and type(model.children[0]) is Model
            assert await agent("fail", schema=Model) is None
            try:
                await agent("c", schema=Picky)
            except AgentError as error:
                return [tree, model, "too big" in str(error)]
    """))  # fmt: skip
    tree = {"size": "big", "children": [{"size": "big", "children": []}]}

    def answer(task):
        assert task.prompt != "fail"
        return tree if task.rejections else {"size": "huge"}

    run = run_and_replay(script, backend=answer)

    assert run.result == [tree, tree, True]
    assert run.calls[0].options["schema"]["required"] == ["size", "children"]


def test_loose_ends_and_real_io_are_reported(cli):
    script = write(cli, """
        async def broken():
            raise RuntimeError(f"lost {object()}")

        async def main(args):
            agent("forgotten")
            broken()
            asyncio.create_task(broken())
            await agent("one", colour="red")
            await parallel([
                lambda: asyncio.to_thread(print),
                lambda: asyncio.create_subprocess_exec("true"),
                lambda: asyncio.open_unix_connection("nowhere"),
            ])
    """)  # fmt: skip
    run = run_and_replay(script)

    assert run.logs[0] == "[warn] RuntimeWarning: coroutine 'broken' was never awaited"
    assert all("threads, sockets and subprocesses" in line for line in run.logs[1:4])
    assert run.logs[4:] == [
        "a task that nothing awaited failed: lost <object object>",
        "agent() on line 6 was never awaited, so it never ran",
    ]
    assert "'colour', which is ignored" in run.warnings[0]


@pytest.mark.cold
def test_printing_an_object_does_not_spoil_the_replay(cli):
    script = write(cli, """
        async def main():
            print(main, object())
            log(f"got {object()}")
            await agent("all", schema=list[str])
    """)  # fmt: skip
    run = run_and_replay(script)
    assert run.logs == ["<function main> <object object>", "got <object object>"]
    assert "put list[str] in a field of a dataclass" in run.error


def test_a_traceback_has_the_users_lines_even_when_the_file_is_gone(cli):
    script = write(cli, """
        async def divide(text):
            return ["é", await agent(text), 1 / 0]

        async def main(args):
            async with asyncio.TaskGroup() as group:
                group.create_task(divide("x"))
    """)  # fmt: skip
    assert (
        "flow.py:3:37: ZeroDivisionError" in cli("run", script, "--backend", "dry", exit=1).stderr
    )
    script.unlink()
    failure = flowtape.resume("last").failure

    assert failure.message == "ZeroDivisionError: division by zero"
    assert 'return ["é", await agent(text), 1 / 0]' in failure.stack
    assert failure.stack.count('File "') == failure.stack.count(f'File "{script}"') == 2


@pytest.mark.parametrize(
    ("statement", "kind", "message", "line"),
    [
        ("await parallel([lambda: sys.exit(0)])", "script", "SystemExit: 0. A workflow ends", 4),
        ("await asyncio.Event().wait()", "stalled", "nothing can settle", 4),
        ("asyncio.current_task().cancel(); await agent('b')", "script", "CancelledError", 4),
        ("return [agent('b')]", "script", "is an `await` missing?", None),
        ("while True: await asyncio.sleep(0)", "script_timeout", "endless loop", None),
        ("return [[0] * 999 for _ in range(10**9)]", "script_memory", "64 MB", None),
        ("await parallel([lambda: b'x' * 10**11])", "script_memory", "64 MB", None),
        ("import os; os._exit(0)", "script_crash", "exit status 0", None),
    ],
)
def test_a_script_that_cannot_go_on_fails_and_keeps_its_results(
    cli, statement, kind, message, line
):
    script = write(cli, f"\nasync def main(args):\n    await agent('a')\n    {statement}")
    seconds = 1 if kind == "script_timeout" else 30
    run = flowtape.run(script, backend="dry", script_timeout=seconds, script_memory_mb=64)

    assert (run.status, run.failure.kind, run.calls[0].state) == ("failed", kind, "done")
    assert message in run.error
    assert (run.failure.position and run.failure.position.line) == line


@pytest.mark.parametrize(
    ("code", "problem"),
    [
        ("async def main(): pass", ":1:1: a workflow needs `meta"),
        ("meta = {'name': 'é', 'description': str(1)}", ":1:37: meta must be a pure literal"),
        ("meta = {**other}", ":1:8: meta must be a pure literal"),
        ("meta = {'name': 'a'}\nasync def main(): pass", "needs a `description`"),
        ("meta = {}\nmeta = {}", ":2:8: `meta` is already assigned"),
        (f"{OPENING}\ndef main(args): pass", ":2:1: a workflow needs `async def main"),
        (f"{OPENING}\nasync def main(a, b): pass", "takes one argument"),
        (f"{OPENING}\nx = (1,\n", ":2:5: SyntaxError"),
        ("\0", "SyntaxError"),
        ("x = " + "-" * 100_000 + "1", "nested too deeply"),
    ],
    ids=range(10),
)
def test_a_file_of_the_wrong_form_is_refused_at_its_place(code, problem):
    with pytest.raises(flowtape.ScriptError) as refusal:
        parse_script(code, "flow.py", "python")
    assert problem in str(refusal.value)


def test_a_script_that_does_not_compile_makes_no_run(cli):
    script = write(cli, "\nasync def main(): pass\nreturn 1")
    assert "flow.py:3:1: SyntaxError" in cli("run", script, "--backend", "dry", exit=2).stderr
    assert not list(cli.store.glob("runs/*"))


def test_values_leave_as_plain_json():
    assert from_python({1: {Path("a")}, "b": (float("nan"), "\ud800")}) == {
        "1": ["a"],
        "b": [None, "\ufffd"],
    }
    cycle, deep = [], []
    cycle.append(cycle)
    for _ in range(limits.NESTING):
        deep = [deep]
    for unfit in (cycle, deep, {(1, 2): 3}, print):
        with pytest.raises(UnfitValue):
            from_python(unfit)


@pytest.mark.cold
def test_files_beside_a_script_can_be_imported_and_shadow_nothing(cli):
    for name in ("recorder", "replay", "exporters", "flowtape", "msgspec", "fractions"):
        cli.write(f"{name}.py", "raise SystemExit('shadowed')")
    cli.write("helper.py", "from flowtape import agent\nask = lambda: agent('from helper')")
    script = write(cli, """
        import fractions, helper
        async def main(args):
            return {await helper.ask()}
        if __name__ == "__main__":
            sys.exit("not under flowtape")
    """)  # fmt: skip
    script.write_bytes(b"\xef\xbb\xbf" + script.read_bytes().replace(b"\n", b"\r\n"))

    assert run_and_replay(script).result == ["<from helper>"]


def test_a_divergence_of_an_unchanged_script_names_the_likely_cause(cli):
    code = "\nimport time\nasync def main():\n    await agent(f'It is {time.time_ns()}')"
    run = flowtape.run(write(cli, code), backend="dry")
    said = cli("replay", "last", exit=1).stderr

    assert "a clock, randomness, I/O" in said and "flow.py:4" in said
    edited = flowtape.replay(run, script=write(cli, code.replace("It is", "Now")))
    assert "randomness" not in edited.divergence.message


def test_python_from_outside_the_store_is_executed_only_with_trust(cli, tmp_path):
    mark = tmp_path / "executed"
    script = write(cli, f"\nopen({str(mark)!r}, 'w').close()\nasync def main(): await agent('a')")
    outside = tmp_path / "download"
    shutil.move(flowtape.run(script, backend="dry").path, outside)
    mark.unlink()

    for command in (["replay"], ["resume", "--backend", "dry"], ["resume", "--plan"]):
        assert "--trust" in cli(*command, outside, exit=2).stderr
    for command in (["audit"], ["show"], ["diff", outside], ["view"], ["usage"]):
        cli(*command, outside, exit=None)
    cli("check", script, exit=None)
    with pytest.raises(flowtape.InputError, match="--trust"):
        flowtape.replay(outside)
    assert flowtape.load(outside).calls.total == 1 and flowtape.audit(outside).ok
    assert not mark.exists() and not list(cli.store.glob("runs/*"))

    # A copy in the store is still someone else's.
    cli("import", outside)
    (copy,) = cli.store.glob("runs/*")
    for command in (["replay"], ["resume", "--backend", "dry"], ["resume", "--plan"]):
        assert "--trust" in cli(*command, copy.name, exit=2).stderr
    assert not mark.exists()

    cli("replay", outside, "--trust")
    assert mark.exists()


def test_recorded_javascript_is_never_given_to_the_python_host(cli):
    cli.script("return 1", "child.js")
    run = flowtape.run(cli.script("await workflow({ scriptPath: 'child.js' })"), backend="dry")
    script = write(cli, "\nasync def main(): await workflow({'scriptPath': 'child.js'})")

    with pytest.raises(flowtape.InputError, match="not in python"):
        flowtape.replay(run, script=script)


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_the_examples_run_and_replay(example):
    assert run_and_replay(example, backend="dry").raise_for_status().result
