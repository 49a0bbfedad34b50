"""Reads one response of a model API, within bounds of size, depth and time.

Once the server has said that the answer is finished, nothing that it does next can lose it.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import httpx2

from flowtape._recorder import limits
from flowtape._recorder.backends.api_errors import api_error
from flowtape._recorder.backends.contract import BackendError, Reporter
from flowtape._recorder.journal import events as ev
from flowtape._recorder.platform import clock
from flowtape._recorder.values import has_more_items, well_formed_json

_MAX_EVENT_BYTES = 64 << 20
# The longest answers take a tenth of this, at some hundred bytes of framing for each token.
_MAX_STREAM_CHARACTERS = 512 << 20
# Decoded, each item of an array or an object takes up to a hundred times its size.
_MAX_ITEMS = 1 << 20
_MAX_ERROR_BYTES = 64 << 10
_ERROR_SECONDS = 10
# After the answer: how long to wait for its usage, and then for the end of the stream, without
# which the connection cannot be used again.
USAGE_SECONDS = 5.0
_END_SECONDS = 0.5
_SIGN_OF_LIFE_SECONDS = 0.1


class ResponseParser(ABC):
    """Parses one response of one API, as it arrives."""

    id: str | None = None
    model: str | None = None
    # Why the model stopped, in the API's own word. None until it has.
    stop: str | None = None
    # Whether the final usage has arrived.
    counted = False
    _kept = 0

    @abstractmethod
    def take(self, data: str) -> bool:
        """Read one event, or a whole unstreamed response. Return False if it is an error."""

    @abstractmethod
    def billed(self, request: ev.RequestMade) -> list[ev.RequestMade]:
        """Return the request with what was reported of its bill, and any others on that bill."""

    @abstractmethod
    def answer(self) -> str:
        """Return a finished reply's answer. Raise BackendError if it is not one."""

    def keep(self, text: str) -> str:
        """Count text that stays in memory until the response ends."""
        self._kept += len(text)
        if self._kept > limits.VALUE_CHARACTERS:
            raise _too_large(f"is longer than {limits.VALUE_CHARACTERS:,} characters")
        return text


class NotBilled(BackendError):
    """The request never reached a model, so it is known to have used nothing."""


def refusal(reason: str | None) -> BackendError:
    """Return the error for a model that would not answer."""
    return BackendError("refusal", f"The model refused: {reason or 'no reason was given.'}")


def cut_off(stop: str) -> BackendError:
    """Return the error for an answer that ran out of room."""
    return BackendError(
        "output_limit",
        f"The answer was cut off ({stop}). Ask for less, or raise the max_output_tokens setting.",
    )


def unoffered_tool(name: str | None) -> BackendError:
    """Return the error for a reply that is a step towards an answer, not an answer."""
    return BackendError(
        "agent",
        f"The model called the tool {name}, but this backend has no tools. "
        "Use the claude or codex backend for this call.",
    )


async def read(
    response: httpx2.Response, parser: ResponseParser, reporter: Reporter, began: Callable[[], None]
) -> None:
    """Give the response to the parser. Call `began` once the model has begun to answer."""
    reporter.alive()
    media = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    if response.is_success and media == "text/event-stream":
        await _read_stream(response, parser, reporter, began)
    elif response.is_success and media == "application/json":
        # Some gateways answer in one piece although a stream was asked for.
        await _read_whole(response, parser, reporter)
        began()
    else:
        raise await _rejection(response)


@contextmanager
def waiting(reporter: Reporter) -> Iterator[None]:
    """Keep a bounded wait that flowtape chose from counting as the server's silence."""

    timer: asyncio.TimerHandle

    def sign_of_life() -> None:
        nonlocal timer
        reporter.alive()
        timer = loop.call_later(_SIGN_OF_LIFE_SECONDS, sign_of_life)

    loop = asyncio.get_running_loop()
    timer = loop.call_later(_SIGN_OF_LIFE_SECONDS, sign_of_life)
    try:
        yield
    finally:
        timer.cancel()


async def _read_stream(
    response: httpx2.Response, parser: ResponseParser, reporter: Reporter, began: Callable[[], None]
) -> None:
    size, finished, loop = 0, False, asyncio.get_running_loop()
    try:
        with ExitStack() as stack:
            async with asyncio.timeout(None) as timeout:
                async for event in httpx2.EventSource(response, _MAX_EVENT_BYTES):
                    reporter.alive()
                    if (size := size + len(event.data)) > _MAX_STREAM_CHARACTERS:
                        raise _too_large("does not end")
                    _feed(parser, event.data)
                    if parser.id or parser.stop:
                        began()
                    if parser.stop is None:
                        continue
                    if not finished:
                        finished = True
                        stack.enter_context(waiting(reporter))
                    over = parser.counted or event.data == "[DONE]"
                    deadline = loop.time() + (_END_SECONDS if over else USAGE_SECONDS)
                    timeout.reschedule(min(deadline, timeout.when() or deadline))
    except (Exception, asyncio.CancelledError):
        # The answer is paid for, so it outranks even a timeout or an interrupt that came after it.
        if not finished:
            raise


async def _read_whole(
    response: httpx2.Response, parser: ResponseParser, reporter: Reporter
) -> None:
    body, tried = bytearray(), 0
    async for chunk in response.aiter_bytes():
        reporter.alive()
        body += chunk
        if len(body) > _MAX_EVENT_BYTES:
            raise _too_large(f"is larger than {_MAX_EVENT_BYTES:,} bytes")
        # Without a length, the JSON may be whole long before the server closes the connection.
        unsized = "content-length" not in response.headers
        if unsized and chunk.rstrip().endswith(b"}") and len(body) > 2 * tried:
            tried = len(body)
            with suppress(ValueError):
                return _feed(parser, body.decode())
    return _feed(parser, body.decode())


async def _rejection(response: httpx2.Response) -> NotBilled:
    body = bytearray()
    # The status says most of it, so a body that stalls or breaks is used as far as it came.
    with suppress(httpx2.RequestError, OSError):
        async with asyncio.timeout(_ERROR_SECONDS):
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > _MAX_ERROR_BYTES:
                    break
    error = api_error(response.status_code, bytes(body), response.headers, _seconds_now())
    return NotBilled(error.kind, str(error), error.retry_after, status=error.status)


def _feed(parser: ResponseParser, data: str) -> None:
    if has_more_items(data, _MAX_ITEMS):
        raise _too_large(f"has more than {_MAX_ITEMS:,} items in one piece")
    if data and not parser.take(well_formed_json(data)):
        raise api_error(None, data.encode()[:_MAX_ERROR_BYTES], {}, _seconds_now())


def _too_large(problem: str) -> BackendError:
    return BackendError("output_limit", f"The answer {problem}.")


def _seconds_now() -> float:
    return clock.now() / clock.SECOND
