"""A Python script as a state machine: `feed` takes one input, and the commands go to an outbox.

Loading a script compiles it and no more. None of its code runs before `start`.
"""

import asyncio
import json
import os
import sys
import warnings
from collections import Counter
from contextvars import copy_context
from functools import cache, partial
from types import CodeType, ModuleType
from typing import Any

from flowtape._recorder import values
from flowtape._recorder.script.child import Outbox
from flowtape._recorder.script.python import failures
from flowtape._recorder.script.python.output import Output
from flowtape._recorder.script.python.primitives import arity
from flowtape._recorder.script.python.session import (
    SCOPE,
    AgentError,
    Scope,
    Session,
    die_if_out_of_memory,
)
from flowtape._recorder.values import UnfitValue

LABEL_LENGTH = 60
MOST_LOOSE_ENDS = 10
STALLED = "The script awaits something that nothing can settle: no call or timer is left"
UNCOMPILABLE = (SyntaxError, ValueError, RecursionError)

Input = dict[str, Any]


class Machine:
    def __init__(self, outbox: Outbox) -> None:
        self._session = Session(outbox)
        self._session.loop.install()
        self._output = Output(self._session)
        self._main: CodeType
        self._task: asyncio.Task[Any] | None = None
        self._times_run: Counter[str] = Counter()

    def feed(self, line: bytes) -> None:
        session = self._session
        if session.ended:
            return
        given = json.loads(line.decode())
        session.after = given["delivery"]
        try:
            getattr(self, f"_on_{given['input']}")(given)
            session.loop.run_until_quiet()
            self._output.send()
        except BaseException as error:
            self._fail(error)
        outstanding = session.calls or session.children or session.loop.timers
        if self._task and not (outstanding or session.ended):
            position = failures.waiting_at(self._task.get_coro())
            session.fail({"kind": "stalled", "message": STALLED, "position": position})

    def _on_load(self, given: Input) -> None:
        if given["child"]:
            self._load_child(given)
            return
        try:
            self._main = _compile(given["body"], given["path"])
        except UNCOMPILABLE as error:
            self._session.fail(failures.syntax_failure(error, given["path"]))

    def _load_child(self, given: Input) -> None:
        waiting = self._session.children.pop(given["child"], None)
        if waiting is None or waiting.cancelled():
            return
        if "error" in given:
            waiting.set_exception(AgentError(given["error"]))
            return
        try:
            code = _compile(given["body"], given["path"])
        except UNCOMPILABLE as error:
            failure = failures.syntax_failure(error, given["path"])
            where = ":".join(map(str, failure["position"].values()))
            waiting.set_exception(AgentError(f"{where}: {failure['message']}"))
        else:
            waiting.set_result(partial(self._run_child, code, given["child"], given["name"]))

    def _on_start(self, given: Input) -> None:
        session, path = self._session, self._main.co_filename
        session.budget, session.is_format_1 = given.get("budget"), given.get("format") == 1
        sys.argv[:] = [path]
        SCOPE.set(Scope(session, path))
        self._task = session.loop.create_task(_run(self._main, "__workflow__", given.get("args")))
        self._task.add_done_callback(self._finish)

    def _on_result(self, given: Input) -> None:
        session = self._session
        if given["call"] not in session.calls:
            return
        answer, call = session.calls.pop(given["call"])
        session.spent += given.get("spent", 0)
        error = given.get("error")
        if answer.cancelled():
            pass
        elif given.get("throws"):
            answer.set_exception(AgentError(error))
        else:
            answer.set_result(given["value"])
        if error is not None and not given.get("throws"):
            label = call.get("label") or " ".join(call["prompt"].split())[:LABEL_LENGTH]
            session.log(f"[{label}] failed: {error}")

    def _on_fire(self, given: Input) -> None:
        self._session.loop.fire(given["timer"])

    async def _run_child(self, code: CodeType, child: int, name: str, args: Any) -> Any:
        session = self._session
        self._times_run[name] += 1
        phase = f"▸ {name} #{times}" if (times := self._times_run[name]) > 1 else f"▸ {name}"
        session.log(f"▸ running dynamic workflow {name}")
        context = copy_context()
        context.run(SCOPE.set, Scope(session, code.co_filename, child, name, phase))
        running = _run(code, f"__workflow_{child}__", args)
        value = await session.loop.create_task(running, context=context)
        session.log(f"▸ {name} done")
        return value

    def _finish(self, task: asyncio.Task[Any]) -> None:
        try:
            self._output.send()
            value = values.from_python(result := task.result())
            self._report_loose_ends()
            self._session.end({"event": "return", **({} if result is None else {"value": value})})
        except UnfitValue as error:
            self._fail(TypeError(f"The workflow's result {error}"))
        except BaseException as error:
            self._fail(error)

    def _report_loose_ends(self) -> None:
        """Python would tell of these when it collects them, and so at no repeatable moment."""
        session = self._session
        for error in session.loop.unawaited_errors()[:MOST_LOOSE_ENDS]:
            Scope(session, "").swallow("a task that nothing awaited", error)
        # A coroutine that was closed or cancelled has no frame.
        forgotten = [each for each in session.unstarted.values() if each[0].cr_frame]
        for coroutine, scope, line in forgotten[:MOST_LOOSE_ENDS]:
            where = f" on line {line}" if line else ""
            scope.say(f"{coroutine.__qualname__}(){where} was never awaited, so it never ran", True)

    def _fail(self, error: BaseException) -> None:
        die_if_out_of_memory(error)
        self._session.fail(failures.failure_of(error, "script"))


@cache
def _compile(body: str, path: str) -> CodeType:
    failures.register(path, body)
    with warnings.catch_warnings(action="ignore"):
        return compile(body, path, "exec", dont_inherit=True, optimize=0)


async def _run(code: CodeType, name: str, args: Any) -> Any:
    # Last, so that a file beside the script never takes the place of a library, or of flowtape.
    if (folder := os.path.dirname(code.co_filename)) not in sys.path:
        sys.path.append(folder)
    sys.modules[name] = module = ModuleType(name)
    module.__file__ = code.co_filename
    exec(code, vars(module))
    return await module.main(*(args,)[: arity(module.main, 1)])
