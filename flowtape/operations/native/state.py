"""What the plugin remembers between sessions. It lies in the folder that the client gives it."""

from pathlib import Path

from flowtape._recorder.context import Context
from flowtape._recorder.journal import files
from flowtape._recorder.plugins import OWN_ID
from flowtape._recorder.project import claude_home


def usual_folder(context: Context) -> Path:
    home = context.path(claude_home(context.environment))
    return home / "plugins/data" / OWN_ID.replace("@", "-")


def since(folder: Path) -> float:
    """Return when recording began, which is now if it had not. Older runs are left alone."""
    if not (stamp := folder / "since").exists():
        files.make_folder(folder)
        stamp.touch(0o600)
    return stamp.stat().st_mtime
