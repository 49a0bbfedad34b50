"""The parent's end of a script host. Whatever the script does, a step ends in commands."""

import asyncio
import signal
from collections import deque
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Self

import msgspec

from flowtape._recorder import limits
from flowtape._recorder.errors import FlowtapeError, ScriptError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.keys import content_id
from flowtape._recorder.script import protocol
from flowtape._recorder.script.child import OUT_OF_MEMORY, STEP_TOO_LARGE, encode_limits
from flowtape._recorder.script.source import InvalidScript, Script
from flowtape._recorder.script.spawn import spawn
from flowtape._recorder.settings import Settings
from flowtape._recorder.values import has_more_items

# The kinds of failure in which the host died, and may have taken its last commands with it.
DEATHS = ("script_timeout", "script_memory", "script_crash")
# Inputs in one write.
CHUNK = 64

_encode_lines = msgspec.json.Encoder().encode_lines
_decode = msgspec.json.Decoder(list[protocol.Output]).decode


class _Channel(asyncio.Protocol):
    """Collects the lines of replies. An empty one means that the host is gone."""

    def __init__(self) -> None:
        self._lines: deque[bytearray] = deque()
        self._received = bytearray()
        self._closed = False
        self._waiter: asyncio.Future[None] | None = None

    async def line(self) -> bytearray:
        if not (self._lines or self._closed):
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        return self._lines.popleft() if self._lines else bytearray()

    def data_received(self, data: bytes) -> None:
        *ends, rest = data.split(b"\n")
        for end in ends:
            self._received += end
            self._lines.append(self._received)
            self._received = bytearray()
            self._wake()
        self._received += rest

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed = True
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


def _items_in(outputs: list[protocol.Output]) -> int:
    """Return about how many items these keep in memory."""
    parts = [getattr(each, "options", None) or getattr(each, "schema", 0) for each in outputs]
    return sum(map(msgspec.json.encode(parts).count, b"[{,"))


class Host:
    """A child process that holds one script, compiled and ready to start.

    `plugin` is code in the script's language that watches the dialect; its engine says how.
    """

    def __init__(
        self, script: Script, settings: Settings, cwd: Path | None = None, plugin: str = ""
    ) -> None:
        self._script, self._settings = script, settings
        self._schema_ids: dict[str, str] = {}
        self._calls = 0
        self._last_delivery = ev.START
        self._limits = encode_limits(
            settings.script_timeout, settings.script_memory_mb, str(cwd or "."), plugin
        )
        self._process = spawn(script.ref.language, self._limits)

    async def __aenter__(self) -> Self:
        try:
            loop = asyncio.get_running_loop()
            process = self._process
            self._replies, self._channel = await loop.connect_read_pipe(_Channel, process.replies)
            self._transport, _ = await loop.connect_write_pipe(asyncio.BaseProtocol, process.inputs)
            self._transport.write(self._limits)
            for command in await self.step([protocol.load(self._script)]):
                if isinstance(command, ev.Threw):
                    raise self._load_error(command.error)
        except BaseException:
            self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the process. It may be called again."""
        self._process.kill()
        if hasattr(self, "_replies"):
            self._replies.close()
        if hasattr(self, "_transport") and not self._transport.is_closing():
            self._transport.abort()

    async def step(self, inputs: Iterable[protocol.Input]) -> list[protocol.Output]:
        self.send(inputs)
        return await self.receive()

    def send(self, inputs: Iterable[protocol.Input]) -> None:
        """Begin a step: give the script these inputs in order."""
        remaining, more = iter(inputs), True
        while more:
            chunk = list(islice(remaining, CHUNK))
            more = len(chunk) == CHUNK
            self._last_delivery = chunk[-1].delivery if chunk else self._last_delivery
            if not self._transport.is_closing():
                self._transport.write(_encode_lines(chunk) + (b"" if more else b"\n"))

    async def receive(
        self, take_part: Callable[[list[protocol.Output]], None] | None = None
    ) -> list[protocol.Output]:
        """End the step: return what the script did.

        If that is much, `take_part` is given it in parts, and only the last part is returned.
        """
        outputs: list[protocol.Output] = []
        items_left = limits.STEP_ITEMS
        while True:
            line = await self._channel.line()
            if goes_on := line.endswith(b","):
                del line[-1]
            if isinstance(part := self._outputs_on(line, items_left), ev.Failure):
                return [*outputs, ev.Threw(after=self._last_delivery, error=part)]
            if not goes_on:
                return outputs + part if outputs else part
            items_left = max(1, items_left - _items_in(part))
            (take_part or outputs.extend)(part)

    def _outputs_on(self, line: bytearray, most_items: int) -> list[protocol.Output] | ev.Failure:
        if not line:
            return self._cause_of_death()
        if has_more_items(line, most_items):
            message = (
                f"The script gave out more than {limits.STEP_ITEMS:,} items at once, in its result"
                " or in its calls' options. Make them smaller."
            )
            return ev.Failure(kind="script_memory", message=message)
        try:
            outputs = _decode(line)
            for output in outputs:
                self._admit(output)
        except (ValueError, RecursionError) as error:
            message = f"The script broke its host, by changing a built-in perhaps ({error})."
            return ev.Failure(kind="script_crash", message=message)
        return outputs

    def _load_error(self, error: ev.Failure) -> FlowtapeError:
        """Only the engine's own verdict is a syntax error. A death has no place in the script."""
        path = self._script.ref.path
        if error.kind not in DEATHS:
            top = ev.Position(file=path, line=1, column=1)
            return InvalidScript(error.message, error.position or top, self._script.text)
        if error.kind != "script_crash":
            return ScriptError(f"{path} could not be compiled. {error.message}")
        if self._process.status() in (-signal.SIGSEGV, -signal.SIGBUS):
            return ScriptError(f"{path} crashed the compiler. Look for very deep nesting.")
        return FlowtapeError(
            f"flowtape could not load {path}, and found no fault in it. {error.message} Look for a"
            " sandbox or a limit that ends processes, or a damaged installation of flowtape."
        )

    def _admit(self, output: protocol.Output) -> None:
        """Refuse a call that the journal could not take. Give a schema its id for all attempts."""
        if type(output) is ev.CallMade:
            self._calls += 1
            if output.call != self._calls or output.definition is not None:
                raise ValueError("a call is out of order")
            if "schema" in output.options:
                if not (stored := self._schema_ids.get(str(output.options["schema"]))):
                    raise ValueError("a call names an unknown schema")
                output.options["schema"] = stored
        elif type(output) is ev.SchemaStored:
            stored = content_id(msgspec.json.encode(output.schema))
            self._schema_ids[output.id] = stored
            output.id = stored

    def _cause_of_death(self) -> ev.Failure:
        status, settings = self._process.wait(), self._settings
        if status == -signal.SIGALRM:
            message = (
                f"The script ran for {settings.script_timeout:g} s without waiting for a call or a"
                " timer. Look for an endless loop, or raise FLOWTAPE_SCRIPT_TIMEOUT."
            )
            return ev.Failure(kind="script_timeout", message=message)
        if status == OUT_OF_MEMORY:
            message = (
                f"The script ran out of memory ({settings.script_memory_mb} MB). Look for"
                " something that grows without end, or raise FLOWTAPE_SCRIPT_MEMORY_MB."
            )
            return ev.Failure(kind="script_memory", message=message)
        if status == STEP_TOO_LARGE:
            message = (
                f"The script gave out more than {settings.script_memory_mb} MB of prompts, logs and"
                " results at once. Look for an endless loop, start fewer calls together, or raise"
                " FLOWTAPE_SCRIPT_MEMORY_MB."
            )
            return ev.Failure(kind="script_memory", message=message)
        how = f"signal {-status}" if status < 0 else f"exit status {status}"
        return ev.Failure(kind="script_crash", message=f"The script's process ended with {how}.")
