"""One thing that an audit has to say about a run. `replay` makes them, and the page shows them."""

from typing import Literal

from msgspec import Struct

Severity = Literal["error", "warning", "info"]


class Finding(Struct, frozen=True):
    """`calls` are numbers in `attempt`, and `line` is a line of the journal."""

    code: str
    severity: Severity
    message: str
    attempt: int | None = None
    calls: list[int] = []
    line: int | None = None
