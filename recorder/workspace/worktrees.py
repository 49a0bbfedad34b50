"""A git worktree for one call. Work is never thrown away: what may have changed is kept."""

import asyncio
import hashlib
import os
import re
import shutil
import stat
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal

from flowtape._recorder.errors import FlowtapeError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.platform import clock
from flowtape._recorder.reading import read_file
from flowtape._recorder.workspace.git import GitError, git
from flowtape._recorder.workspace.worktree_include import copy_included

# Git reads every worktree's files while it adds or removes one, and fails on a half-made one.
_ONE_AT_A_TIME = threading.Lock()
# A repository's settings can tell git not to look closely at files.
_NOTICE_EVERY_EDIT = (
    *("-c", "core.ignoreStat=false"),
    *("-c", "core.trustctime=true"),
    *("-c", "core.checkStat=default"),
)


class WorktreeError(FlowtapeError):
    """A call asked for a worktree that git cannot make, or git cannot remove one."""


@asynccontextmanager
async def worktree(
    repo: Path,
    folder: Path,
    branch: str,
    call: int,
    record: Callable[[ev.WorktreeChanged], None],
    kept_from: str | None = None,
) -> AsyncIterator[Path]:
    """Check HEAD out at `folder`, on a new branch, and yield the counterpart of `repo` in it.

    With `kept_from`, take over the worktree that an earlier call made there from that commit.
    """
    tree = _Tree(repo, folder.absolute(), branch)
    prepare = partial(tree.take_over, kept_from) if kept_from else tree.create

    def report(state: Literal["created", "kept", "removed"]) -> None:
        record(
            ev.WorktreeChanged(
                call=call,
                state=state,
                path=str(tree.folder),
                branch=tree.branch,
                base=tree.base,
                at=clock.now(),
            )
        )

    try:
        try:
            await in_thread_uncancelled(prepare, on_cancel=tree.unwanted.set)
        finally:
            if tree.exists:
                report("created")
        yield tree.cwd
    finally:
        if tree.exists:
            try:
                await in_thread_uncancelled(tree.remove_if_unchanged)
            finally:
                report("kept" if tree.exists else "removed")


def recreate(repo: Path, folder: Path, branch: str, base: str) -> str:
    """Make a lost worktree again: on its branch if that still exists, or else from `base`.

    Return the branch, which has another name if the old one can no longer be made.
    """
    folder = folder.absolute()
    with _ONE_AT_A_TIME:
        if _is_registered(repo, folder):
            if (folder / ".git").exists():
                return branch
            with suppress(OSError):
                folder.rmdir()
            # Unlike `worktree prune`, this forgets no other worktree that is missing.
            _git(repo, "worktree", "remove", str(folder))
        if _has_branch(repo, branch):
            _check_out(repo, folder, branch)
        else:
            branch = _add(repo, folder, branch, base)
    try:
        copy_included(repo, folder)
    except (OSError, GitError) as error:
        raise WorktreeError(f"cannot copy what .worktreeinclude names: {error}") from None
    return branch


def remove(repo: Path, folder: Path, branch: str) -> None:
    """Remove a kept worktree and its branch, with all work in them. Either may be gone already."""
    folder = folder.absolute()
    with _ONE_AT_A_TIME:
        if _is_registered(repo, folder):
            # Git refuses to remove a folder that has lost its link to the repository.
            if not (folder / ".git").exists():
                shutil.rmtree(folder, ignore_errors=True)
            _git(repo, "worktree", "remove", "--force", str(folder))
        elif folder.exists():
            raise WorktreeError(
                f"{folder} is not a worktree of {repo}. Delete it yourself if you do not need it."
            )
        if _has_branch(repo, branch):
            _git(repo, "branch", "-D", "--", branch)


def is_untouched(folder: Path, since: int) -> bool:
    """Return whether nothing in a folder has changed after a time, in nanoseconds."""
    try:
        below = (os.path.join(top, n) for top, *names in os.walk(folder) for n in chain(*names))
        return all(os.lstat(path).st_ctime_ns <= since for path in chain([str(folder)], below))
    except OSError:
        return False


def main_checkout(root: Path) -> Path:
    """Return the checkout that a worktree's root belongs to. Any other folder is its own."""
    try:
        link = os.fsdecode(read_file(root / ".git", 1 << 16)).removeprefix("gitdir:").strip()
    except OSError:
        return root
    checkout, linked, _ = link.rpartition("/.git/worktrees/")
    return root / checkout if linked else root


async def in_thread_uncancelled(
    step: Callable[[], None], on_cancel: Callable[[], None] | None = None
) -> None:
    """Run a step in a thread. Cancellation waits for it, so git never stops halfway."""
    done = asyncio.get_running_loop().run_in_executor(None, step)
    cancelled = None
    while not done.done():
        try:
            await asyncio.wait([done])
        except asyncio.CancelledError as error:
            cancelled = error
            if on_cancel:
                on_cancel()
    failure = done.exception()
    if stopped := cancelled or failure:
        raise stopped


class _Tree:
    def __init__(self, repo: Path, folder: Path, branch: str) -> None:
        self.repo, self.folder, self.branch = repo, folder, branch
        self.cwd = folder
        self.base = ""
        self.exists = False
        self.unwanted = threading.Event()
        self._copied: list[Path] = []
        self._fresh: object = None
        self._earlier_stashes: set[str] = set()

    def create(self) -> None:
        try:
            self.base = _git(self.repo, "rev-parse", "--verify", "HEAD^{commit}")
        except WorktreeError as error:
            raise WorktreeError(
                f"isolation: 'worktree' needs a git repository with a commit in {self.repo} "
                f"({error}). Commit there, or drop the option."
            ) from None
        self.cwd = self.folder / _git(self.repo, "rev-parse", "--show-prefix")
        with _ONE_AT_A_TIME:
            if self.unwanted.is_set():
                return
            self.branch = _add(self.repo, self.folder, self.branch, self.base)
        self.exists = True
        try:
            # The folder that the run started in may hold no tracked file.
            self.cwd.mkdir(parents=True, exist_ok=True)
            self._copied = copy_included(self.repo, self.folder)
            self._earlier_stashes = self._stashes()
            self._fresh = self._state()
        except (OSError, GitError, WorktreeError) as error:
            remove(self.repo, self.folder, self.branch)
            self.exists = False
            raise WorktreeError(f"cannot prepare a worktree of {self.repo}: {error}") from None

    def take_over(self, base: str) -> None:
        """How it was when it was fresh is not known any more, so it will be kept."""
        self.base, self.exists = base, True
        self.cwd = self.folder / _git(self.repo, "rev-parse", "--show-prefix")

    def remove_if_unchanged(self) -> None:
        try:
            if self._state() != self._fresh or self._has_commits() or self._has_stashed():
                return
            with _ONE_AT_A_TIME:
                # Forced, because git may take the copied files for work.
                _git(self.repo, "worktree", "remove", "--force", str(self.folder))
                self.exists = False
                _git(self.repo, "branch", "-D", self.branch)
        except (WorktreeError, OSError):
            # The agent locked or broke it. Its owner can judge that better.
            return

    def _state(self) -> object:
        """Return something that differs once a file has been added, changed or removed."""
        return (
            # Git does not look under a submodule's path, or into a `.git` in a tracked folder.
            set(_files_below(self.folder)),
            [_fingerprint(path) for path in self._copied],
            # With the marks that hide a file from `status`, such as assume-unchanged.
            _git(self.folder, "ls-files", "-z", "--stage", "-v"),
            # A file that differs from the start, as by its line endings, is known by its content.
            {name: _fingerprint(self.folder / name) for name in self._modified()},
        )

    def _modified(self) -> list[str]:
        status = ("status", "-z", "--porcelain", "--untracked-files=no", "--no-renames")
        entries = _git(self.folder, *_NOTICE_EVERY_EDIT, *status).split("\0")
        return [entry[3:] for entry in entries if entry]

    def _has_commits(self) -> bool:
        # The reflog also shows commits on a branch or detached HEAD that the agent then left.
        commits = _git(self.folder, "rev-parse", "HEAD", f"refs/heads/{self.branch}").split()
        commits += _git(self.folder, "reflog", "--format=%H").split()
        return set(commits) != {self.base}

    def _stashes(self) -> set[str]:
        return set(_git(self.folder, "stash", "list", "--format=%H %s").splitlines())

    def _has_stashed(self) -> bool:
        # All worktrees share one list of stashes, where only a branch's name says whose each is.
        new = self._stashes() - self._earlier_stashes
        if new and "checkout: " in _git(self.folder, "reflog", "--format=%gs"):
            return True
        name = re.escape(self.branch.rpartition("/")[2])
        return any(re.search(rf"[ /]{name}: ", stash) for stash in new)


def _add(repo: Path, folder: Path, branch: str, base: str) -> str:
    """Check `base` out on a new branch, and return that branch's name."""
    try:
        _git(repo, "branch", "--no-track", "--", branch, base)
    except WorktreeError:
        if "/" not in branch or _has_branch(repo, branch):
            raise
        # Git cannot have both a branch `a` and a branch `a/b`.
        branch = branch.replace("/", "-")
        _git(repo, "branch", "--no-track", "--", branch, base)
    try:
        _check_out(repo, folder, branch)
    except WorktreeError:
        with suppress(WorktreeError):
            _git(repo, "branch", "-D", "--", branch)
        raise
    return branch


def _check_out(repo: Path, folder: Path, branch: str) -> None:
    try:
        _git(repo, *_NOTICE_EVERY_EDIT, "worktree", "add", "-q", "--", str(folder), branch)
    except WorktreeError as error:
        advice = (
            "Install the filter's program (git-lfs, for Git LFS) or repair its settings"
            if re.search(r"(smudge|external) filter|filter-process", str(error))
            else "Fix what git reports"
        )
        raise WorktreeError(
            f"cannot check out a worktree of {repo} ({error}). {advice}, then try again."
        ) from None


def _has_branch(repo: Path, branch: str) -> bool:
    ref = f"refs/heads/{branch}"
    return ref in _git(repo, "for-each-ref", "--format=%(refname)", ref).split()


def _is_registered(repo: Path, folder: Path) -> bool:
    # The first entry is the main checkout.
    _, _, linked = _git(repo, "worktree", "list", "--porcelain").partition("\n\n")
    return f"\nworktree {folder.resolve()}\n" in f"\n{linked}"


def _files_below(folder: str | Path) -> Iterator[str]:
    waiting = [folder]
    while waiting:
        with os.scandir(waiting.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
                else:
                    yield entry.path


def _fingerprint(path: Path) -> tuple[int, bytes]:
    mode = path.lstat().st_mode
    if not stat.S_ISREG(mode):
        return mode, os.readlink(bytes(path)) if stat.S_ISLNK(mode) else b""
    with path.open("rb") as file:
        return mode, hashlib.file_digest(file, "sha256").digest()


def _git(folder: Path, *arguments: str) -> str:
    try:
        return os.fsdecode(git(folder, *arguments)).removesuffix("\n")
    except GitError as error:
        raise WorktreeError(str(error)) from None
