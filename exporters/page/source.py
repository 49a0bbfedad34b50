"""What a page is made from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from flowtape._exporters.text import as_text
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Call, CallRef, Tally
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.views.findings import Finding
from flowtape._recorder.redaction import Redact

Json = dict[str, Any]


class Patch(Struct, frozen=True):
    text: str
    warnings: list[str]


class Why(Struct, frozen=True, gc=False):
    """Why a call of a later attempt was not reused, and the call that this is about."""

    text: str
    cause: CallRef | None


class Reports(Struct, frozen=True):
    """What `audit` and `usage` say of the run. The page shows theirs, so that the two agree."""

    findings: Sequence[Finding]
    reasons: Mapping[CallRef, Why]
    waste: Sequence[object]
    usage: Tally
    # Each name with what it spent and what reuse saved it, costliest first.
    by_phase: Sequence[tuple[str | None, Tally, Tally]]
    by_model: Sequence[tuple[str | None, Tally, Tally]]


class Text(Struct, frozen=True, omit_defaults=True, gc=False):
    """A value, written out here because JavaScript would round long numbers and reorder keys."""

    text: str
    json: bool = False


class Source(Struct, frozen=True, kw_only=True):
    recording: Recording
    redact: Redact
    # Gives a model's usage that had no price the one that the user has set since.
    price: Callable[[Tally, str], Tally]
    # Whether to show what agents did, which holds source code.
    transcripts: bool
    # One for each call, in order. Many together take far less time than each alone.
    patches_of: Callable[[Sequence[Call]], Iterator[Patch]]
    # The role and the text of each turn of the transcript of this name. None if it is missing.
    turns_of: Callable[[str], list[tuple[str, str]] | None]

    def encode(self, data: object) -> bytes:
        """Return JSON that is redacted, and has no "<" to close an element that holds it."""
        return self.redact(msgspec.json.encode(data).decode()).encode().replace(b"<", rb"\u003c")

    def text(self, value: Any) -> Text:
        if isinstance(value, str):
            return Text(value)
        # Once this is quoted again, a secret in it may no longer be known.
        return Text(self.redact(as_text(value)), True)

    def priced(self, request: ev.RequestMade) -> Tally:
        return self.price(Tally.of([request.usage]), request.response_model or request.model)

    def usage(self, call: Call) -> Tally:
        if (recorded := call.usage).priced:
            return recorded
        return replace(Tally.of(map(self.priced, call.requests)), complete=recorded.complete)
