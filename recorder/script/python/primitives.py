"""agent(), parallel(), pipeline() and the rest, as a workflow imports them from `flowtape`.

They mean what dialect.js says, and start their work in the same order, so that a run in one
language resumes in the other. Like any coroutine, one does nothing until it is awaited.
"""

from __future__ import annotations

import asyncio
import inspect
import json
import math
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from typing import Any, Literal, NotRequired, TypedDict, TypeVar, Unpack, get_origin, overload

from flowtape._recorder import values
from flowtape._recorder.script.python import failures, shapes
from flowtape._recorder.script.python.session import AgentError, Scope, scope_for
from flowtape._recorder.values import UnfitValue, plain

T = TypeVar("T")

# The journal, and so a call's key, has JavaScript's names.
JOURNAL_NAMES = {
    "agent_type": "agentType",
    "disallowed_tools": "disallowedTools",
    "timeout_ms": "timeoutMs",
    "stall_ms": "stallMs",
    "bash_command_clamp": "bashCommandClamp",
    "read_only": "readOnly",
}


class AgentOptions(TypedDict, total=False):
    label: str | None
    phase: str | None
    model: str | None
    effort: str | None
    backend: str | None
    agent_type: str | None
    isolation: Literal["worktree"] | None
    disallowed_tools: Sequence[str] | None
    timeout_ms: float | None
    stall_ms: float | None
    bash_command_clamp: Sequence[str] | None
    inputs: Sequence[str] | None
    read_only: bool | None


class ChangedPath(TypedDict):
    path: str
    status: Literal["added", "changed", "removed"]
    version: str | None


class ExecResult(TypedDict):
    exitCode: int
    timedOut: NotRequired[bool]
    output: str
    changes: NotRequired[list[ChangedPath] | None]


@overload
def agent(  # type: ignore[overload-overlap]
    prompt: str,
    *,
    backend: Literal["exec"],
    changes: bool | None = None,
    label: str | None = None,
    phase: str | None = None,
    isolation: Literal["worktree"] | None = None,
    timeout_ms: float | None = None,
    stall_ms: float | None = None,
    inputs: Sequence[str] | None = None,
) -> Coroutine[Any, Any, ExecResult | None]: ...
@overload
def agent(
    prompt: str, *, schema: None = None, **options: Unpack[AgentOptions]
) -> Coroutine[Any, Any, str | None]: ...
@overload
def agent(
    prompt: str, *, schema: type[T], **options: Unpack[AgentOptions]
) -> Coroutine[Any, Any, T | None]: ...
@overload
def agent(
    prompt: str, *, schema: Mapping[str, Any], **options: Unpack[AgentOptions]
) -> Coroutine[Any, Any, dict[str, Any] | None]: ...
def agent(prompt: str, *, schema: Any = None, **options: Any) -> Coroutine[Any, Any, Any]:
    """Ask an agent. Gives its text, or with `schema` its value; or None if the call failed.

    `schema` is a JSON Schema, a pydantic model or a dataclass.
    """
    scope = scope_for("agent()")
    if not isinstance(prompt, str):
        raise TypeError(f"agent() takes a str as its prompt, not {type(prompt).__name__}")
    line = scope.line()
    command = {"prompt": plain(prompt), "phase": scope.phase, "line": line, "options": {}}
    for name, value in options.items():
        if name in ("label", "phase") and value is not None:
            command[name] = _text(value) or command.get(name)
        elif value is not None:
            was_unknown = name == "bash_command_clamp" and scope.session.is_format_1
            key = name if was_unknown else JOURNAL_NAMES.get(name, name)
            command["options"][key] = _json(value, f"The option {name}")
    if scope.child:
        command |= {"child": scope.child, "phase": scope.phase}
    if get_origin(schema):
        raise TypeError(f"An answer is an object, so put {schema} in a field of a dataclass")
    if not (schema is None or isinstance(schema, type)):
        schema = _json(schema, "The schema")
    return _awaitable("agent", scope, line, _call, command, schema)


async def _call(ticket: object, scope: Scope, command: dict[str, Any], schema: Any) -> Any:
    session, build = scope.session, None
    del session.unstarted[ticket]
    if isinstance(schema, type):
        schema, build = shapes.shape_of(schema)
    if schema is not None:
        command["options"]["schema"] = session.schema_id(schema)
    number, answer = session.ask("call", command), session.loop.create_future()
    # Only a label is ever made of the prompt, so a waiting call need not keep the rest.
    command["prompt"] = command["prompt"][:1000]
    session.calls[number] = (answer, command)
    value = await answer
    if build is None or value is None:
        return value
    try:
        return build(json.dumps(value))
    except ValueError as error:
        problem = f"The answer to call {number} fits its schema but not its class: {error}"
        raise AgentError(problem) from error


def parallel(thunks: Iterable[Callable[[], Awaitable[T]]]) -> Coroutine[Any, Any, list[T | None]]:
    """Run functions at once, and give their results in order. One that raises gives None."""
    scope = scope_for("parallel()")
    listed = _listed(thunks)
    if listed is None or not all(map(callable, listed)):
        for each in filter(inspect.iscoroutine, listed or [thunks]):
            each.close()
        raise TypeError(
            "parallel() takes a list of functions, not of coroutines: write lambda: agent(...)"
        )

    async def run_thunk(thunk: Callable[[], Any], _: int) -> Any:
        value = thunk()
        return await value if inspect.isawaitable(value) else value

    return _awaitable("parallel", scope, scope.line(), _fan_out, "parallel", listed, run_thunk)


def pipeline(items: Iterable[Any], *stages: Callable[..., Any]) -> Coroutine[Any, Any, list[Any]]:
    """Take each item through the stages, with no barrier between them. None ends an item.

    A stage is given as many of (previous result, item, index) as it requires.
    """
    scope = scope_for("pipeline()")
    listed = _listed(items)
    if listed is None or not all(map(callable, stages)):
        raise TypeError("pipeline() takes a list of items, then a function for each stage")
    staged = [(stage, arity(stage, 3)) for stage in stages]

    async def run_item(item: Any, index: int) -> Any:
        value = await _settled(item)
        for stage, wanted in staged:
            if value is None:
                break
            value = await _settled(stage(*(value, item, index)[:wanted]))
        return value

    return _awaitable("pipeline", scope, scope.line(), _fan_out, "pipeline", listed, run_item)


async def _fan_out(
    ticket: object, scope: Scope, kind: str, items: list[Any], work: Callable[[Any, int], Any]
) -> list[Any]:
    del scope.session.unstarted[ticket]
    await scope.session.loop.own_turn()

    async def guarded(index: int, item: Any) -> Any:
        try:
            return await work(item, index)
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and tasks[index].cancelling():
                raise
            scope.swallow(f"{kind}[{index}]", error)
            return None

    tasks = [scope.session.loop.create_task(guarded(*each)) for each in enumerate(items)]
    return await asyncio.gather(*tasks)


def workflow(
    reference: str | os.PathLike[str] | Mapping[str, str], args: Any = None
) -> Coroutine[Any, Any, Any]:
    """Run another Python workflow, by its saved name or by its Path, and give its result."""
    scope = scope_for("workflow()")
    if scope.child:
        raise AgentError(
            "A child workflow cannot call workflow()"
            if scope.session.is_format_1
            else "workflow() cannot be called from within a child workflow:"
            " nesting is limited to one level"
        )
    path = reference.get("scriptPath") if isinstance(reference, Mapping) else reference
    if not isinstance(path, str | os.PathLike):
        raise TypeError("workflow() takes a saved workflow's name, or a Path")
    target = {"name" if isinstance(reference, str) else "path": plain(os.fspath(path))}
    return _awaitable("workflow", scope, scope.line(), _child, target, _json(args, "args"))


async def _child(ticket: object, scope: Scope, target: dict[str, str], args: Any) -> Any:
    session = scope.session
    del session.unstarted[ticket]
    number = session.ask("child", target)
    session.children[number] = loaded = session.loop.create_future()
    run_child = await loaded
    return _json(await run_child(args), "The child workflow's result")


def phase(title: str) -> None:
    """Put the calls that follow under this title."""
    scope = scope_for("phase()")
    if not scope.child:
        scope.phase = _text(title)
        scope.session.issue({"event": "phase", "title": scope.phase})


def log(message: object) -> None:
    """Add a line to the run's log. Anything but text is written as JSON where it can be."""
    scope_for("log()").say(_text(message))


class Budget:
    """The output tokens that the run may use, and those of the results delivered so far."""

    __slots__ = ()

    @property
    def total(self) -> int | None:
        return scope_for("budget.total").session.budget

    def spent(self) -> int:
        return scope_for("budget.spent()").session.spent

    def remaining(self) -> float:
        """Return what is left, which is `math.inf` without a budget."""
        return math.inf if self.total is None else max(0, self.total - self.spent())


budget = Budget()


def arity(function: Callable[..., Any], most: int) -> int:
    """Return how many arguments to give. Past the first, one with a default keeps its default."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return 1
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return most
    positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return max(sum(each.default is each.empty for each in positional), bool(positional))


def _awaitable(
    name: str, scope: Scope, line: int | None, body: Callable[..., Any], *arguments: Any
) -> Coroutine[Any, Any, Any]:
    """Return a primitive's coroutine, noted so that a forgotten `await` can be reported."""
    coroutine: Any = body(ticket := object(), scope, *arguments)
    coroutine.__qualname__ = name
    scope.session.unstarted[ticket] = (coroutine, scope, line)
    return coroutine  # type: ignore[no-any-return]


async def _settled(value: Any) -> Any:
    """JavaScript's `await`, which lets others go first even where there is nothing to wait for."""
    return await (value if inspect.isawaitable(value) else asyncio.sleep(0, value))


def _listed(items: Any) -> list[Any] | None:
    is_list = isinstance(items, Iterable) and not isinstance(items, str | bytes | Mapping)
    return list(items) if is_list and not asyncio.isfuture(items) else None


def _json(value: Any, what: str) -> Any:
    try:
        return values.from_python(value)
    except UnfitValue as error:
        raise TypeError(f"{what} {error}") from None


def _text(value: object) -> str:
    try:
        data = values.from_python(value)
    except UnfitValue:
        return failures.repeatable(value)
    if isinstance(data, str):
        return data
    return json.dumps(data, ensure_ascii=False, separators=(",", ":"))
