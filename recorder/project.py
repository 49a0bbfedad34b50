"""Where a project begins, and where Claude Code keeps the user's own files."""

import os
import stat
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

from flowtape._recorder.text import shell_word
from flowtape._recorder.values import well_formed

CONFIG_FILE = "flowtape.toml"


def is_repository(folder: Path) -> bool:
    """An empty `.git` is none. Codex's sandbox makes those, and leaves them if it is killed."""
    return os.path.isfile(folder / ".git") or os.path.exists(folder / ".git/HEAD")


def repository_of(folder: Path, environment: Mapping[str, str]) -> Path:
    """Return the root of the repository that a folder is in, else the folder."""
    top = project_folders(folder, environment)[-1]
    return top if is_repository(top) else folder


def project_of(folder: Path, environment: Mapping[str, str]) -> Path:
    """Return a folder's repository, else where its flowtape.toml or .claude is, else the folder."""
    folders = project_folders(folder, environment)
    if is_repository(folders[-1]):
        return folders[-1]
    marks = (each / name for name in (CONFIG_FILE, ".claude") for each in folders)
    return next((mark.parent for mark in marks if os.path.exists(mark)), folder)


def same_project(cwd: Path, environment: Mapping[str, str]) -> Callable[[str | None], bool]:
    """Return a test of whether the folder that a run was made in is of `cwd`'s project."""
    project = project_of(cwd, environment)
    if (recorded := well_formed(str(project))) != str(project):
        # A path that is not UTF-8 is recorded in a form that names no folder.
        return lambda made_in: Path(made_in or "").is_relative_to(recorded)
    return cache(
        lambda made_in: bool(made_in) and project_of(Path(made_in), environment) == project
    )


def how_to_trust(folder: Path, environment: Mapping[str, str]) -> str:
    root = shell_word(str(repository_of(folder, environment)))
    return f"If you trust it, run `flowtape trust {root}`, or run or resume with --trust-project."


def project_folders(cwd: Path, environment: Mapping[str, str]) -> list[Path]:
    """Return the folders whose settings, agents and workflows apply in `cwd`, nearest first.

    As in Claude Code, they end at the repository's root, and stop short of the home folder. Outside
    a repository they also stop short of a folder that other users can write to, such as /tmp.
    """
    home, folders = home_folder(environment), []
    in_repository = is_in_repository(cwd)
    for folder in (cwd, *cwd.parents):
        if folder != cwd and (folder == home or (not in_repository and _is_shared(folder))):
            break
        folders.append(folder)
        if is_repository(folder):
            break
    return folders


def is_in_repository(folder: Path) -> bool:
    roots = (each for each in (folder, *folder.parents) if is_repository(each))
    # Anyone can put a .git into a folder such as /tmp, which is told by its sticky bit.
    return any(each == folder or not each.stat().st_mode & stat.S_ISVTX for each in roots)


def _is_shared(folder: Path) -> bool:
    try:
        status = folder.stat()
    except OSError:
        return False
    return status.st_uid not in (0, os.getuid()) or bool(status.st_mode & stat.S_IWOTH)


def home_folder(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("HOME") or Path.home())


def claude_home(environment: Mapping[str, str]) -> Path:
    """Return the folder of the user's Claude Code settings and sessions."""
    return Path(environment.get("CLAUDE_CONFIG_DIR") or home_folder(environment) / ".claude")
