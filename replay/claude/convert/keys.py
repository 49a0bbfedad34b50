"""Runs a script so that each of its calls comes with the key that Claude Code would give it."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal, TypeVar

from msgspec.structs import replace

from flowtape._recorder.errors import ScriptError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.stored import loaded
from flowtape._recorder.script import protocol
from flowtape._recorder.script.drive import Answers, drive
from flowtape._recorder.script.host import Host
from flowtape._recorder.script.javascript.meta import call_spans
from flowtape._recorder.script.javascript.syntax import Syntax
from flowtape._recorder.script.source import Script
from flowtape._recorder.settings import Settings
from flowtape._replay.claude.files.model import KEY_PREFIX, version_of

Scheme = Literal["flat", "branching"]
T = TypeVar("T")

FIRST_BRANCHING = (2, 1, 305)
# The first clients that are known to hash `bashCommandClamp`, `disallowedTools` and `effort`.
FIRST_TO_HASH = ((2, 1, 300), (2, 1, 274), (2, 1, 220))
NEWEST_KNOWN = (2, 1, 358)
# Where no key fits, searching for the next call would take quadratic time.
MOST_MISSES = 20_000

_AWAIT = re.compile(rb"\b(for\s+)?await\b")


def schemes_for(version: str | None) -> tuple[Scheme, Scheme]:
    """The keys decide which scheme a launch used. Its version only says which to try first."""
    is_old = () < version_of(version) < FIRST_BRANCHING
    return ("flat", "branching") if is_old else ("branching", "flat")


class FlatChain:
    """Gives calls their keys under the flat scheme, in the order in which the client made them.

    Calls that are made at almost the same moment come in an order that depends on the engine. So
    the next call is whichever extends the chain to a recorded key.
    """

    def __init__(
        self, is_recorded: Callable[[ev.CallMade, str], bool], version: str | None
    ) -> None:
        self._is_recorded, self._at = is_recorded, ""
        self._generations = 1 + sum(version_of(version) < first for first in FIRST_TO_HASH)
        self.pending: deque[ev.CallMade] = deque()
        # How many of those are known not to come next, and how many have ever been tried in vain.
        self._ruled_out = self._misses = 0

    def confirmed(self) -> Iterator[ev.CallMade]:
        while self._ruled_out < len(self.pending):
            call = self.pending[self._ruled_out]
            if self._is_recorded(call, self._key_of(call)):
                yield self.take(self._ruled_out)
            elif self._misses < MOST_MISSES:
                self._ruled_out, self._misses = self._ruled_out + 1, self._misses + 1
            else:
                return

    def take(self, index: int = 0) -> ev.CallMade:
        """Make a pending call the next, whether or not its key is recorded."""
        call = self.pending[index]
        del self.pending[index]
        call.client_key = self._at = self._key_of(call)
        self._ruled_out = 0
        return call

    def _key_of(self, call: ev.CallMade) -> str:
        # keys.js cannot know the flat order, so in `client_key` it sends what it would hash: the
        # options, one line for each way in which a client version has written them.
        forms = dict.fromkeys((call.client_key or "").split("\n")[: self._generations])
        prompt = loaded(call.prompt)
        texts = (f"{self._at}\0{prompt}\0{options}" for options in forms)
        keys = [KEY_PREFIX + sha256(text.encode()).hexdigest() for text in texts]
        return next((key for key in keys if self._is_recorded(call, key)), keys[0])


async def drive_keyed(
    script: Script, args: Any, scheme: Scheme, cached_salts: dict[str, str], answers: Answers
) -> None:
    # A journal can claim to be imported, and only JavaScript runs in a sandbox.
    if script.ref.language != "javascript":
        raise ScriptError(f"{script.ref.path} is not JavaScript, so Claude Code never ran it.")
    source = Path(__file__).with_name("keys.js").read_text(encoding="utf-8")
    plugin = f"{source}({'true' if scheme == 'branching' else 'false'})"
    main = traced_input(protocol.load(script), scheme)
    keyed = replace(script, body=main.body, calls=main.calls)
    async with Host(keyed, Settings(), plugin=plugin) as host:
        await drive(host, protocol.Start(delivery=0, args=args, note=cached_salts), answers)


def traced_input(load: protocol.Load, scheme: Scheme) -> protocol.Load:
    """Return the input that loads the same script, traced."""
    if (body := traced(load.body, scheme)) == load.body:
        return load
    return replace(load, body=body, calls=call_spans(Syntax(body, load.path)))


@lru_cache(16)
def traced(body: str, scheme: Scheme) -> str:
    """Return a body, on the same lines, in which each `await x` is `await $awaited(x)`."""
    if scheme == "flat":
        return body
    source = body.encode()
    # The grammar takes `await (x).y` for a call. `void` binds as `await` does, and is not misread.
    masked = _AWAIT.sub(lambda found: found[0] if found[1] else b"void ", source)
    root = Syntax(masked.decode(), "").root
    insertions: list[tuple[int, bytes]] = []
    for found in _AWAIT.finditer(source):
        keyword = root.descendant_for_byte_range(found.start(), found.start() + len("void"))
        operation = keyword.parent if keyword and keyword.type == "void" else None
        if operation and operation.type == "unary_expression" and not operation.has_error:
            insertions += [(found.end(), b" $awaited("), (operation.end_byte, b")")]
    pieces, done = [], 0
    for offset, text in sorted(insertions):
        pieces += [source[done:offset], text]
        done = offset
    return b"".join([*pieces, source[done:]]).decode()
