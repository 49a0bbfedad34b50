"""Keeps a Python workflow from acting while its calls are only being counted.

It stops what a script does in good faith. It is no sandbox: native code gets past it.
"""

import os
import sys
from typing import Any

# The host's plug-in that puts the guard in place.
PLUGIN = f"from {__name__} import install; install()"

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Python's audit events, by what they do.
_EVENTS = {
    "run a program": "subprocess.Popen os.system os.exec os.posix_spawn os.fork os.forkpty",
    "signal a process": "os.kill os.killpg",
    "use the network": "socket.connect socket.bind socket.sendto socket.sendmsg"
    " socket.getaddrinfo socket.gethostbyname socket.gethostbyaddr",
    "open a database": "sqlite3.connect",
    "change a file": "os.remove os.rename os.mkdir os.rmdir os.link os.symlink os.truncate"
    " os.chmod os.chown os.utime os.setxattr os.removexattr",
}
_REFUSED = {event: what for what, events in _EVENTS.items() for event in events.split()}


def install() -> None:
    import _posixsubprocess

    def fork_exec(*arguments: Any) -> Any:
        _audit("os.fork", arguments)

    # multiprocessing starts its processes through this, which raises no audit event.
    _posixsubprocess.fork_exec = fork_exec
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    what = _REFUSED.get(event)
    if event == "open":
        path, _, flags = arguments
        is_file = not isinstance(path, int) and path != os.devnull
        what = "change a file" if is_file and flags & _WRITING else None
    if what:
        # An OSError, which libraries expect of a cache that they cannot write.
        raise PermissionError(f"A script may not {what} while its calls are only counted.")
