"""What flowtape does differently when a coding client runs it inside its own sandbox.

Codex's refuses to send on any socket, even one of a pair, and ends all of a command's processes
with the command. Each limit is found by trying, so another sandbox that has it is treated alike.
"""

import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

WAY_OUT = (
    "Run the command outside the sandbox, which Codex can ask you to approve, or through"
    " flowtape's MCP server (`flowtape setup codex`)."
)
# The first process of a sandbox that has its own list of processes.
_SUPERVISORS = ("bwrap", "codex-linux-sandbox")


def let_threads_wake_asyncio() -> None:
    """Keep event loops from sleeping for ever on a thread that has finished.

    A thread wakes a loop by sending on a socket, and asyncio ignores a refusal. Writing is allowed.
    The loop may be the caller's, and running already, so it is asyncio's own class that is changed.
    """
    with suppress(OSError):
        one, other = socket.socketpair()
        with one, other:
            try:
                one.send(b"\0")
            except PermissionError:
                from asyncio.selector_events import BaseSelectorEventLoop

                BaseSelectorEventLoop._write_to_self = _wake  # type: ignore[attr-defined]


def _wake(loop: Any) -> None:
    # The socket is gone if the loop has closed, and full if the loop is about to wake.
    with suppress(OSError):
        if waker := loop._csock:
            os.write(waker.fileno(), b"\0")


def blocks_network(environment: Mapping[str, str]) -> bool:
    """Say whether nothing can be reached, not even a server on this machine."""
    try:
        socket.socket().close()
    except PermissionError:
        return True
    # On macOS it is connecting that is refused, and only Codex's own word tells of that.
    return "CODEX_SANDBOX" in environment and "CODEX_SANDBOX_NETWORK_DISABLED" in environment


def ends_with_command() -> bool:
    """Say whether every process that this command starts is killed when it ends."""
    with suppress(OSError):
        program = Path("/proc/1/cmdline").read_bytes().partition(b"\0")[0]
        return os.path.basename(os.fsdecode(program)) in _SUPERVISORS
    return False
