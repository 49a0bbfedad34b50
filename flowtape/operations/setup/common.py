"""What setting up either client needs: its commands, our own path, and folders that are ours."""

import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from msgspec import Struct

from flowtape._recorder.context import Context
from flowtape._recorder.errors import FlowtapeError, InputError
from flowtape._recorder.journal.storage import files
from flowtape._recorder.platform.system import starting_process

PLUGIN = Path(__file__).parents[2] / "plugin"
COMMAND_SECONDS = 120
# In each folder that setup made. A folder without it is someone else's, and is left alone.
OWNED = ".from-flowtape"


class Setup(Struct, frozen=True, kw_only=True):
    """`records` and `caps` say whether the client's own workflow runs are now recorded, capped."""

    client: str
    installed: bool
    program: str | None = None
    records: bool = False
    caps: bool = False
    changes: list[str] = []
    notes: list[str] = []


class Commands:
    """A client's command line."""

    def __init__(self, context: Context, name: str, package: str) -> None:
        from flowtape._recorder.backends.programs.client import find_client

        self._program = find_client(name, package, context.environment, needed_by="Setup")
        self._environment = context.environment

    def attempt(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        try:
            with starting_process():
                return subprocess.run(
                    [self._program, *arguments],
                    # Outside any project, so that only the user's own settings count.
                    cwd="/",
                    env=self._environment,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    encoding="utf-8",
                    errors="replace",
                    timeout=COMMAND_SECONDS,
                )
        except subprocess.TimeoutExpired:
            raise self._failure(arguments, f"No answer came in {COMMAND_SECONDS} s.") from None

    def run(self, *arguments: str) -> str:
        if (done := self.attempt(*arguments)).returncode:
            raise self._failure(arguments, (done.stderr.strip() or done.stdout.strip())[-2000:])
        return done.stdout

    def _failure(self, arguments: tuple[str, ...], said: str) -> FlowtapeError:
        command = " ".join([self._program, *arguments])
        return FlowtapeError(f"`{command}` failed. Mend that, and run setup again.\n{said}")


def own_program() -> str:
    """Return the full path of this installation's command. A client's PATH may not have it."""
    try:
        listed = [
            each.locate() for each in metadata.files("flowtape") or () if each.stem == "flowtape"
        ]
    except metadata.PackageNotFoundError:
        listed = []
    for path in (*map(str, listed), str(Path(sys.executable).with_name("flowtape"))):
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return os.path.abspath(path)
    raise InputError("This flowtape has no `flowtape` command. Install it with pip or uv first.")


def contents_of(folder: Path) -> dict[str, bytes]:
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.name != OWNED)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def refuse_if_taken(folder: Path) -> None:
    if os.path.lexists(folder) and not (folder / OWNED).is_file():
        raise InputError(f"{folder} exists, and setup did not make it. Move it away first.")


def fill(folder: Path, contents: dict[str, bytes]) -> bool:
    """Make a folder hold these files and no others. Return whether that changed it."""
    refuse_if_taken(folder)
    if (before := contents_of(folder)) == contents:
        return False
    for name, content in {OWNED: b"", **contents}.items():
        files.make_folder((folder / name).parent)
        files.replace(folder / name, content)
    for name in before.keys() - contents.keys():
        (folder / name).unlink()
    return True


def remove_folder(folder: Path) -> bool:
    if is_ours := (folder / OWNED).is_file():
        shutil.rmtree(folder)
    return is_ours
