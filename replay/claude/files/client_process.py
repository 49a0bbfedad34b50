"""Whether the Claude Code that launched a run is still there. It holds no lock on the run.

Each of its processes describes itself in `sessions/PID.json`, and removes that when it exits.
"""

from pathlib import Path
from typing import Any

from flowtape._recorder.platform import system
from flowtape._recorder.reading import object_in
from flowtape._replay.claude.files.model import ClientLaunch, version_of

# The oldest client that was seen to keep those files.
_SINCE = (2, 1, 358)


class ClientProcess:
    def __init__(self, session: str | None, launch: ClientLaunch) -> None:
        self._session, self._launch = session, launch
        # Kept, because its file is gone after an exit, and names another session after /clear.
        self._known: dict[str, Any] | None = None

    def is_alive(self) -> bool | None:
        """None means that it cannot be told."""
        home = self._launch.home
        if not (home and (home / "sessions").is_dir()):
            return None
        possible = [] if self._known else self._started_before_launch(home / "sessions")
        own = (each for each in possible if each.get("sessionId") == self._session)
        self._known = self._known or next(own, None)
        if self._known:
            return _is_alive(self._known)
        are_all_gone = all(_is_alive(each) is False for each in possible)
        return False if are_all_gone and version_of(self._launch.version) >= _SINCE else None

    def _started_before_launch(self, folder: Path) -> list[dict[str, Any]]:
        return [
            each
            for each in map(object_in, folder.glob("*.json"))
            if not isinstance(ms := each.get("startedAt"), int) or ms * 1000 <= self._launch.at
        ]


def _is_alive(process: dict[str, Any]) -> bool | None:
    pid, domain = process.get("pid"), str(process.get("pidDomain") or "")
    # In a container or a sandbox, the number means another process or none.
    is_visible = not domain or domain.endswith(system.pid_namespace())
    if not (isinstance(pid, int) and 0 < pid < 2**31 and is_visible):
        return None
    return system.is_running(pid, str(process.get("procStart") or ""))
