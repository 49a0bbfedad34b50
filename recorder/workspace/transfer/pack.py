"""The coordinator's side. It only reads the user's repository, and writes in a call's worktree."""

import os
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from flowtape._recorder.workspace import listing
from flowtape._recorder.workspace.git import GitError
from flowtape._recorder.workspace.privacy import private_files
from flowtape._recorder.workspace.transfer import entries, history, returned, wire
from flowtape._recorder.workspace.transfer.entries import (
    FileChanging,
    FolderEntries,
    git_words,
    run_git,
)
from flowtape._recorder.workspace.transfer.wire import Changes, Entry, Refused, quoted
from flowtape._recorder.workspace.versions import as_text
from flowtape._recorder.workspace.worktree_include import included


class PackedFiles(Struct, frozen=True):
    """Only `data` travels. It does not say where the folder is."""

    id: str
    data: bytes
    # The root of the checkout that was packed.
    root: Path
    # Secret-looking files that a local agent would see, and the worker's will not.
    withheld: tuple[str, ...]


class _Files(Struct):
    """A checkout, with the submodules that are checked out in it."""

    committed: dict[bytes, Entry] = {}
    paths: set[bytes] = set()
    submodules: list[tuple[bytes, str]] = []


class Packer:
    def __init__(
        self, cwd: Path, environment: Mapping[str, str], skipped: Iterable[Path] = ()
    ) -> None:
        """`cwd` is the run's folder. `skipped` are folders that never travel, as the store."""
        self._cwd, self._environment = cwd.resolve(), environment
        self._skipped = [folder.resolve() for folder in skipped]
        self._lock = threading.Lock()
        self._root: Path | None = None
        self._disk: FolderEntries | None = None
        # The last state that was packed, and its bytes.
        self._last: tuple[object, bytes] = None, b""

    def pack(self, cwd: str | Path | None = None) -> PackedFiles:
        """Pack what an agent would see from the run's folder, or from one in a worktree of it."""
        folder = Path(cwd).resolve() if cwd else self._cwd
        with self._lock, wire.errors_as_refusals(f"pack the files of {folder}"):
            for _ in range(2):
                # An editor or another agent may be writing.
                with suppress(FileChanging, FileNotFoundError):
                    return self._pack(folder)
            return self._pack(folder)

    def put_edits(self, root: Path, data: bytes) -> tuple[str, ...]:
        """Make a worker's edits in the call's worktree. Doing so again changes nothing.

        Return the secret-looking files that the agent changed, which stay as they are here.
        """
        with wire.errors_as_refusals(f"put the worker's edits into {root}"):
            return returned.put(root, data, self._privacy())

    def _own_root(self) -> Path:
        self._root = self._root or self._root_of(self._cwd)
        return self._root

    def _root_of(self, folder: Path) -> Path:
        root, scope = listing.recorded_folder(folder, self._environment)
        if scope != "content":
            raise Refused(
                f"{folder} is in no git repository, or git ignores it, so a worker cannot get its"
                " files. Run in a repository that the workers have a clone of."
            )
        return root

    def _privacy(self) -> history.IsPrivate:
        """By the run's folder: a worktree lacks the settings that are not committed."""
        is_private = private_files(self._own_root(), self._environment, self._cwd)
        return lambda path: bool(is_private(as_text(path)))

    def _pack(self, cwd: Path) -> PackedFiles:
        root = self._own_root() if cwd == self._cwd else self._root_of(cwd)
        is_private, head = self._privacy(), _head(root)
        disk = FolderEntries(root, entries.algorithm_of(head))
        if root == self._own_root():
            disk = self._disk = self._disk or disk
        parents = history.parents_of_unpushed(root, head)
        unpushed = history.commits_as_changes(root, head, parents, is_private)
        staged, withheld = history.without_secrets(history.staged(root, head), is_private)
        if moved := [path for path, new in staged.items() if new and new[0] == wire.SUBMODULE]:
            raise _dirty(moved[0])
        checkout = self._files(root, head)
        changes = entries.difference(checkout.committed, disk.entries(checkout.paths))
        _check_submodules(changes, checkout)
        files, secrets = history.without_secrets(changes, is_private)
        # An older version that has been pushed must not stand in for what is withheld.
        files |= dict.fromkeys(sorted(unpushed.withheld | (secrets & checkout.committed.keys())))
        withheld |= secrets | unpushed.withheld
        folder = b"" if cwd == root else os.fsencode(cwd.relative_to(root))

        state = (head, parents, sorted(withheld), staged, files, checkout.submodules, folder)
        if state != self._last[0]:
            new = {path: entry for path, entry in files.items() if entry}
            blobs = unpushed.blobs | dict(history.blobs_of(staged))
            _check_filters(root, new.keys())
            contents = {*disk.contents(new).values(), *_blobs(root, blobs)}
            message = wire.State(
                unpushed.bases,
                unpushed.roots,
                unpushed.commits,
                staged,
                files,
                checkout.submodules,
                folder,
                sorted(contents),
            )
            wire.check_paths(message.paths())
            self._last = state, wire.encode(message)
        data = self._last[1]
        return PackedFiles(wire.id_of(data), data, root, tuple(map(as_text, sorted(withheld))))

    def _files(self, root: Path, head: str) -> _Files:
        below = (each for each in self._skipped if root in each.parents)
        skipped = tuple(os.fsencode(each.relative_to(root)) + b"/" for each in below)
        found = _Files()

        def add(repo: Path, commit: str, prefix: bytes) -> None:
            tree = entries.tree(repo, commit, prefix)
            inner = {path: hash for path, (mode, hash) in tree.items() if mode == wire.SUBMODULE}
            found.committed |= {path: tree[path] for path in tree.keys() - inner.keys()}
            try:
                listed = [prefix + each for each in listing.list_repository(os.fsencode(repo))]
            except listing.TooManyFiles:
                raise Refused(f"{repo} has too many files. Have git ignore some.") from None
            listed = [path for path in listed if not path.startswith(skipped)]
            found.paths.update(listed, tree)
            if others := [path for path in listed if path[-1:] == b"/" and path[:-1] not in inner]:
                raise Refused(
                    f"{quoted(others)} is another repository, which workers do not have."
                    " Have git ignore it, or make it a submodule."
                )
            for path, hash in inner.items():
                if os.path.lexists((submodule := root / os.fsdecode(path)) / ".git"):
                    if _head(submodule) != hash:
                        raise _dirty(path)
                    found.submodules.append((path, hash))
                    add(submodule, hash, path + b"/")

        add(root, head, b"")
        extra = map(os.fsencode, included(self._own_root()))
        found.paths.update(path for path in extra if not path.startswith(skipped))
        return found


def _head(repo: Path) -> str:
    try:
        return git_words(repo, "rev-parse", "--verify", "HEAD^{commit}")[0]
    except GitError:
        raise Refused(f"{repo} has no commit that a worker could start from. Commit.") from None


def _check_submodules(changes: Changes, checkout: _Files) -> None:
    for submodule, _ in checkout.submodules:
        if any(path.startswith(submodule + b"/") for path in changes):
            raise _dirty(submodule)


def _dirty(submodule: bytes) -> Refused:
    return Refused(
        f"The submodule {quoted([submodule])} has changes, which cannot travel. Commit and push"
        " them there, then commit the submodule here."
    )


def _check_filters(root: Path, paths: Iterable[bytes]) -> None:
    """Such a file is kept out of git for its size, or is encrypted there."""
    names = b"".join(path + b"\0" for path in paths)
    fields = run_git(root, "check-attr", "-z", "--stdin", "filter", input=names).split(b"\0")[:-1]
    for path, name in zip(fields[::3], fields[2::3], strict=True):
        if name not in (b"unspecified", b"unset", b"set"):
            what = "Git LFS" if name == b"lfs" else f"the git filter {quoted([name])}"
            raise Refused(
                f"{quoted([path])} is stored through {what}, and workers run no filters."
                " Run this workflow's agents on this machine."
            )


def _blobs(root: Path, paths: dict[str, bytes]) -> list[bytes]:
    if not paths:
        return []
    sizes = entries.sizes(root, paths, "blob")
    largest = sorted(sizes, key=lambda hash: -sizes[hash])[:3]
    wire.check_size(sum(sizes.values()), (paths[hash] for hash in largest))
    return [content for _, content in entries.objects(root, sizes)]
