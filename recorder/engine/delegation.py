"""An attempt that a model asks for, on behalf of the user, and so may not widen.

Its settings are given whole. Its script is sandboxed, and its calls choose no other backend and no
longer time limit. It also spends from a budget that other runs share.
"""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from flowtape._recorder.engine.errors import Paused
from flowtape._recorder.errors import ScriptError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.settings import Settings

# The kinds of pause for a shared budget whose money or tokens, or whose calls, are used up.
SHARED_SPEND, SHARED_CALLS = "mcp_budget", "mcp_calls"


class SharedBudget(Protocol):
    def admit_call(self) -> None:
        """Count one more live call, or raise Paused."""

    def charge(self, usage: ev.Usage) -> None: ...

    def reached(self, *, metered: bool) -> Paused | None:
        """Return why no request may be made. `metered` says that the backend counts tokens."""


class Delegation(Struct, frozen=True, kw_only=True):
    settings: Settings
    notices: Sequence[tuple[str, str]]
    budget: SharedBudget


def refuse_python(script: ev.ScriptRef) -> None:
    """A child has its parent's language, so the first script is the only one to look at."""
    if script.language != "javascript":
        raise ScriptError(
            f"{script.path} is Python, which can do anything that the user can, so only they may"
            " run it. Write the workflow in JavaScript."
        )
