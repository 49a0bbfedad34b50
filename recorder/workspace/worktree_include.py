"""Copies the ignored files that `.worktreeinclude` names into a worktree, as Claude Code does."""

import os
import re
import shutil
from pathlib import Path, PurePosixPath

from flowtape._recorder.reading import IS_UTF16, is_utf16
from flowtape._recorder.workspace.git import git

_FILE = ".worktreeinclude"


def copy_included(repo: Path, worktree: Path) -> list[Path]:
    """Return the copies. No link is copied or written through, and no file is replaced."""
    top = repo / os.fsdecode(git(repo, "rev-parse", "--show-cdup")).removesuffix("\n")
    copies = []
    for name in included(top):
        source, copy = top / name, worktree.resolve() / name
        if source.is_symlink() or not source.is_file():
            continue
        if os.path.lexists(copy) or os.path.realpath(copy) != str(copy):
            continue
        try:
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, copy)
        except (FileNotFoundError, FileExistsError, NotADirectoryError):
            # It has just been deleted, or the commit has a file where its folder would be.
            continue
        copies.append(copy)
    return copies


def included(top: Path) -> list[str]:
    if not (top / _FILE).is_file():
        return []

    def untracked(*options: str) -> set[str]:
        names = git(top, "ls-files", "-z", "--others", "--ignored", *options)
        return set(os.fsdecode(names).split("\0")) - {""}

    if is_utf16(content := (top / _FILE).read_bytes()):
        raise OSError(f"git cannot read {top / _FILE}. {IS_UTF16}.")
    patterns = content.decode("utf-8-sig", "surrogateescape").splitlines()
    # With --directory, a folder that matches as a whole is one name, which ends in a slash.
    ignored = untracked("--exclude-standard", "--directory")
    named = untracked(f"--exclude-from={_FILE}", "--directory")
    # `.env` is not meant to find every such file in node_modules.
    opened = {
        folder
        for folder in ignored
        if folder.endswith("/")
        and (named & {folder, *_above(folder)} or any(_leads_into(p, folder) for p in patterns))
    }
    files = untracked(f"--exclude-from={_FILE}")
    return sorted(name for name in files if name in ignored or opened & _above(name))


def _above(name: str) -> set[str]:
    return {f"{folder}/" for folder in PurePosixPath(name).parents}


def _leads_into(pattern: str, folder: str) -> bool:
    if pattern.startswith("**/"):
        return pattern.split("/")[1] in folder.split("/")
    literal, *wildcard = re.split(r"[*?\[]", pattern.removeprefix("/"), maxsplit=1)
    return literal.startswith(folder) or bool(wildcard and literal and folder.startswith(literal))
