"""Connects flowtape to a coding client, through the client's own commands, or takes that back."""

from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape.operations.setup import claude, codex
from flowtape.operations.setup.common import Setup

__all__ = ["Setup", "set_up"]


def set_up(context: Context, client: str, *, remove: bool) -> Setup:
    match client:
        case "claude":
            return claude.remove(context) if remove else claude.install(context)
        case "codex":
            return codex.remove(context) if remove else codex.install(context)
    raise InputError(f"There is no setup for {client!r}. Name claude or codex.")
