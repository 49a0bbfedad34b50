"""OpenAI's Responses API, for the models that Chat Completions does not serve."""

from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from flowtape._recorder.backends.apis import response
from flowtape._recorder.backends.contract import BackendError
from flowtape._recorder.journal import events as ev

# What OpenAI reports for a request at its ordinary price.
_STANDARD_TIERS = ("default", "auto")


class TokenDetails(Struct):
    """The parts of a count, which both of OpenAI's APIs name alike."""

    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


def with_usage(
    request: ev.RequestMade,
    usage: ev.Usage,
    of_input: TokenDetails | None,
    of_output: TokenDetails | None,
    tier: str | None,
) -> ev.RequestMade:
    """Return the request with its counts, their parts and its service tier."""
    cache = of_input or TokenDetails()
    usage = replace(
        usage,
        cache_read_tokens=cache.cached_tokens or 0,
        cache_write_tokens=cache.cache_write_tokens or 0,
        reasoning_tokens=(of_output or TokenDetails()).reasoning_tokens or 0,
    )
    unusual = tier[:100] if tier and tier not in _STANDARD_TIERS else None
    return replace(request, usage=usage, service_tier=unusual)


class _Usage(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: TokenDetails | None = None
    output_tokens_details: TokenDetails | None = None


class _Part(Struct):
    text: str | None = None
    refusal: str | None = None


class _Item(Struct):
    type: str = ""
    name: str | None = None
    content: list[_Part] | None = None


class _Incomplete(Struct):
    reason: str | None = None


class _Node(Struct):
    """An event or a response: their fields do not clash."""

    type: str = ""
    response: "_Node | None" = None
    item: _Item | None = None
    id: str | None = None
    model: str | None = None
    status: str | None = None
    service_tier: str | None = None
    output: Any = None
    incomplete_details: _Incomplete | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Node).decode


class Parser(response.ResponseParser):
    """Reads whole items only. The deltas before each say the same."""

    def __init__(self) -> None:
        self._items: list[_Item] = []
        self._last = _Node()

    def take(self, data: str) -> bool:
        if data == "[DONE]" or self.stop:
            return True
        event = _decode(data)
        if event.type == "response.output_item.done" and event.item:
            self.keep(data)
            self._items.append(event.item)
        elif state := event.response or (None if event.type else event):
            self._last = state
            self.id, self.model = state.id or self.id, state.model or self.model
            status = state.status or event.type.removeprefix("response.")
            if status in ("completed", "incomplete", "failed", "cancelled"):
                self.counted = state.usage is not None
                # Before `stop` is set: output that cannot be read must not pass for none.
                self._items = msgspec.convert(state.output or [], list[_Item]) or self._items
                self.stop = (state.incomplete_details or _Incomplete()).reason or status
        return event.type != "error" and not (event.error or self._last.error)

    def billed(self, request: ev.RequestMade) -> list[ev.RequestMade]:
        told = self._last.usage or _Usage()
        usage = ev.Usage(
            input_tokens=told.input_tokens or 0,
            output_tokens=told.output_tokens or 0,
            web_searches=sum(item.type == "web_search_call" for item in self._items),
            complete=self.counted,
        )
        details = told.input_tokens_details, told.output_tokens_details
        return [with_usage(request, usage, *details, self._last.service_tier)]

    def answer(self) -> str:
        messages = [item.content or [] for item in self._items if item.type == "message"]
        parts = messages[-1] if messages else []
        refused = "".join(part.refusal or "" for part in parts)
        if refused or self.stop == "content_filter":
            raise response.refusal(refused)
        if self.stop == "max_output_tokens":
            raise response.cut_off(self.stop)
        if self.stop in ("failed", "cancelled"):
            raise BackendError("server", f"The server gave up on the answer ({self.stop}).")
        if self.stop != "completed":
            raise BackendError("agent", f"The model stopped without an answer ({self.stop}).")
        for item in self._items:
            if item.type in ("function_call", "custom_tool_call"):
                raise response.unoffered_tool(item.name)
        if not (texts := [part.text for part in parts if part.text is not None]):
            raise BackendError("server", "The server called a response complete that has no text.")
        return "".join(texts)
