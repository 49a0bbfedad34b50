"""Which files of a folder are recorded, and the state of its repository. Nothing here writes.

In a repository they are those that git tracks or does not ignore, also in repositories within it.
"""

import os
from collections.abc import Iterator, Mapping
from hashlib import sha256
from pathlib import Path

from msgspec.structs import replace

from flowtape._recorder.journal import events as ev
from flowtape._recorder.project import home_folder, repository_of
from flowtape._recorder.values import well_formed
from flowtape._recorder.workspace.git import GitError, git

# Outside a repository nothing says what to ignore, and the folder may be someone's home.
MOST_FILES_OUTSIDE_GIT = 20_000
MOST_BYTES_OUTSIDE_GIT = 1 << 30
MOST_FILES = 1_000_000


class TooManyFiles(Exception):
    pass


def recorded_folder(cwd: Path, environment: Mapping[str, str]) -> tuple[Path, ev.Scope]:
    """Return the folder to take snapshots of for agents in `cwd`, and how much of it to keep."""
    root = repository_of(cwd, environment)
    # A repository of dotfiles has all of the home folder as its untracked files.
    if root != home_folder(environment) and (root / ".git").exists():
        try:
            is_ignored = root != cwd and not git(cwd, "ls-files", "-co", "--exclude-standard")
            git(root, "rev-parse", "--git-dir")
        except GitError:
            return cwd, "versions"
        if not (is_ignored and any(cwd.iterdir())):
            return root, "content"
    return cwd, "versions"


def list_repository(folder: bytes) -> list[bytes]:
    """A repository within this one is listed as its folder."""
    listed = git(os.fsdecode(folder), "ls-files", "-z", "-co", "--exclude-standard")
    if listed.count(b"\0") > MOST_FILES:
        raise TooManyFiles
    return listed.split(b"\0")[:-1]


def is_tracked(file: bytes) -> bool:
    """Ask the innermost repository that the file is in."""
    folder, name = os.path.split(os.fsdecode(file))
    try:
        return bool(git(folder, "--literal-pathspecs", "ls-files", "--", name))
    except GitError:
        return False


def list_inner(folder: bytes, skipped: tuple[bytes, ...]) -> list[bytes]:
    """List a folder that git takes as a whole: a repository, or a submodule that is not set up."""
    if os.path.lexists(folder + b"/.git"):
        try:
            return list_repository(folder)
        except GitError:
            pass
    return list(walk(folder, skipped))


def walk(folder: bytes, skipped: tuple[bytes, ...]) -> Iterator[bytes]:
    """List a folder without git. `skipped` are whole paths of folders, each ending in a slash."""
    pending, count, size = [b""], 0, 0
    while pending:
        prefix = pending.pop()
        try:
            entries = [
                (each, each.stat(follow_symlinks=False)) for each in _entries(folder, prefix)
            ]
        except OSError:
            continue
        for entry, status in entries:
            count, size = count + 1, size + status.st_size
            if count > MOST_FILES_OUTSIDE_GIT or size > MOST_BYTES_OUTSIDE_GIT:
                raise TooManyFiles
            if not entry.is_dir(follow_symlinks=False):
                yield prefix + entry.name
            elif entry.path + b"/" not in skipped:
                pending.append(prefix + entry.name + b"/")


def _entries(folder: bytes, prefix: bytes) -> list[os.DirEntry[bytes]]:
    with os.scandir(folder + b"/" + prefix) as entries:
        return [each for each in entries if each.name != b".git" and os.path.lexists(each.path)]


class Repository:
    """Follows HEAD, the index and the refs. It asks git only if one of their files has changed."""

    def __init__(self, root: Path, before: ev.GitState) -> None:
        self._root, self.state = root, before
        own, common = self._ask("rev-parse", "--git-dir", "--git-common-dir").split("\n")[:2]
        names = ("packed-refs", "refs/heads", "refs/tags", "FETCH_HEAD", "reftable")
        self._watched_files = [root / own / name for name in ("HEAD", "index", "logs/HEAD")]
        self._watched_files += [root / common / name for name in names]
        self._seen: object = None

    def changed_state(self) -> ev.GitState | None:
        seen = [_times(path) for path in self._watched_files]
        if seen == self._seen:
            return None
        self._seen, before = seen, self.state
        refs = self._ask("for-each-ref", "--format=%(objectname) %(refname)").split("\n")
        rest = [*(ref for ref in refs if "/heads/flowtape" not in ref), self._ask("ls-files", "-s")]
        self.state = state = ev.GitState(
            head=self._ask("rev-parse", "-q", "--verify", "HEAD").strip() or None,
            branch=well_formed(self._ask("symbolic-ref", "-q", "--short", "HEAD").strip()) or None,
            rest=sha256(os.fsencode("\n".join(rest))).hexdigest()[:16],
        )
        if state == replace(before, descends=False):
            return None
        return replace(state, descends=self._descends(before.head, state.head))

    def differences(self, commit: str) -> dict[bytes, bool] | None:
        """Return the files that differ between a commit and HEAD, and whether each is in both.

        None if git lacks the commit.
        """
        try:
            names = ("diff-tree", "-r", "-z", "--name-status", "--end-of-options", commit, "HEAD")
            words = git(self._root, *names).split(b"\0")[:-1]
        except (GitError, ValueError):
            return None
        return {path: how not in b"AD" for how, path in zip(words[::2], words[1::2], strict=True)}

    def _descends(self, old: str | None, new: str | None) -> bool:
        if not (old and new and old != new):
            return new is not None and old is None
        return old.isalnum() and self._ask("merge-base", old, new).strip() == old

    def _ask(self, *arguments: str) -> str:
        """These commands also fail to say "none", as of HEAD before the first commit."""
        try:
            return os.fsdecode(git(self._root, *arguments))
        except GitError:
            return "\n"


def _times(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ctime_ns, status.st_ino
