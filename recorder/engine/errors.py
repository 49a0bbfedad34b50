"""The two ways in which a live call ends without a result."""

from string import ascii_letters, digits

from flowtape._recorder.journal import events as ev
from flowtape._recorder.limits import ERROR_CHARACTERS
from flowtape._recorder.values import well_formed

# These are the script's own fault, so agent() throws. For the rest it gives null.
THROWN = ("invalid_schema", "invalid_option", "schema", "unknown_agent_type", "worktree", "budget")
_IN_A_TOKEN = ascii_letters + digits + "_+/=.~%-"


class _NoResult(Exception):
    def __init__(self, kind: str, message: str, resets_at: int | None = None) -> None:
        super().__init__(message)
        self.failure = ev.Failure(kind=kind, message=well_formed(message), resets_at=resets_at)


class CallFailed(_NoResult):
    """The script is told, and goes on."""


class Paused(_NoResult):
    """Nothing more may start. The script is not told, so it cannot catch this."""


def stopped_by(order: ev.OrderGiven) -> CallFailed:
    return CallFailed("stopped", f"Stopped by {order.by}.")


def shortened(message: str) -> str:
    """Return a redacted message, or the two ends of one that is too long.

    The token at each cut goes too. It may be a secret that only `share` is told of, which would
    not recognise half of it.
    """
    if len(message) <= ERROR_CHARACTERS:
        return message
    each_end = ERROR_CHARACTERS // 2 - 50
    head, tail = message[:each_end].rstrip(_IN_A_TOKEN), message[-each_end:].lstrip(_IN_A_TOKEN)
    missing = len(message) - len(head) - len(tail)
    return f"{head}[{missing:,} characters left out; see `flowtape show RUN CALL`]{tail}"
