"""The form of a request, and how it changes when a server objects to a part of it.

Each change moves one way, so a call makes only a few requests, and all but the last are free.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from flowtape._recorder.backends.apis.response import ResponseParser
from flowtape._recorder.backends.contract import NEAREST_EFFORT, BackendError, Task


class Form(Struct, frozen=True, kw_only=True):
    """How a task is put to an API."""

    effort: str | None
    max_tokens: int | None
    schema_as_text: bool = False
    stream: bool = True
    # Whether a prefix may be marked for caching.
    cache: bool = False
    # OpenAI's Responses API in place of Chat Completions.
    responses: bool = False


class Request(Struct, frozen=True):
    """What to send, and the parser for its response."""

    path: str
    body: dict[str, Any]
    parser: ResponseParser


class ApiSpec(Struct, frozen=True, kw_only=True):
    """How one API is spoken."""

    headers: dict[str, str]
    efforts: tuple[str, ...]
    # The form to try first, apart from its effort.
    form: Callable[[str], Form]
    # The last argument is where in the prompt the prefixes end that are to be cached.
    request: Callable[[Task, Form, tuple[int, ...]], Request]
    # A field of Form -> a pattern for the error of a server that objects to it.
    # The pattern for `max_tokens` captures the limit that the server names.
    objections: Mapping[str, str]
    aliases: Mapping[str, str] = {}


class Forms:
    """Chooses each request's form, and remembers for each model which one was answered."""

    def __init__(self, spec: ApiSpec) -> None:
        self._spec = spec
        self._answered: dict[tuple[object, ...], Any] = {}

    def first(self, task: Task) -> Form:
        effort = task.effort
        while effort and effort not in self._spec.efforts:
            effort = NEAREST_EFFORT.get(effort)
        form = replace(self._spec.form(task.model or ""), effort=effort)
        if not self._answered:
            return form
        known = {name: self._answered[key] for name, key in _keys(task) if key in self._answered}
        return replace(form, **known)

    def after(self, task: Task, form: Form, error: BackendError) -> Form | None:
        """Return the form that meets the server's objection, if the error is one."""
        if error.kind not in ("invalid_request", "setup"):
            return None
        for name, pattern in self._spec.objections.items():
            if found := re.search(pattern, str(error), re.IGNORECASE):
                changed = replace(form, **{name: _fallback_value(name, task, form, found)})
                if changed != form:
                    return changed
        return None

    def remember(self, task: Task, first: Form, answered: Form) -> None:
        if answered != first:
            for name, key in _keys(task):
                if (value := getattr(answered, name)) != getattr(first, name):
                    self._answered[key] = value


def conversation(task: Task) -> list[dict[str, Any]]:
    """Return the prompt, then each rejected answer and its feedback."""
    # An empty turn is a bad request.
    turns = [{"role": "user", "content": task.prompt if task.prompt.strip() else "(no prompt)"}]
    for rejection in task.rejections:
        turns.append({"role": "assistant", "content": rejection.output.strip() or "(no answer)"})
        turns.append({"role": "user", "content": rejection.feedback})
    return turns


def _fallback_value(name: str, task: Task, form: Form, objection: re.Match[str]) -> object:
    match name:
        case "effort":
            return NEAREST_EFFORT.get(form.effort or "")
        case "schema_as_text":
            return task.schema is not None
        case "max_tokens":
            return form.max_tokens and min(int(objection[1]), form.max_tokens)
    return name == "responses"


def _keys(task: Task) -> Iterator[tuple[str, tuple[object, ...]]]:
    """Yield each field of Form with what an objection to it depends on."""
    asked = {"effort": task.effort, "schema_as_text": msgspec.json.encode(task.schema)}
    for name in Form.__struct_fields__:
        yield name, (task.model, name, asked.get(name))
