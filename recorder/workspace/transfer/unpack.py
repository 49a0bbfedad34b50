"""Makes one worktree of the worker's clone from what a coordinator sent, and packs its edits.

Git checks nothing out, so the sender's `.gitattributes` can choose no filter. Every folder is made
before any link is, so nothing is written through one.
"""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from flowtape._recorder.workspace import listing
from flowtape._recorder.workspace.git import GitError
from flowtape._recorder.workspace.locks import locked_folder
from flowtape._recorder.workspace.privacy import private_files
from flowtape._recorder.workspace.transfer import entries, history, wire
from flowtape._recorder.workspace.transfer.entries import FolderEntries, run_git
from flowtape._recorder.workspace.transfer.wire import Changes, Entry, Refused, State
from flowtape._recorder.workspace.versions import as_text

# A small message could name one large content under a great many paths.
_MOST_BYTES_REPEATED = 2 << 30


class Checkout:
    """The coordinator's files on this machine. Making one, and each method, blocks."""

    def __init__(
        self, clone: Path, root: Path, data: bytes, environment: Mapping[str, str]
    ) -> None:
        state = wire.decode(data, State)
        self.root, self.cwd = root, root / os.fsdecode(state.folder)
        self._clone = clone
        # The links that `edits` has left out, since they mean something else on another machine.
        self.links_out: list[str] = []
        try:
            with wire.errors_as_refusals(f"make a worktree of {clone}"):
                self._is_private = private_files(clone, environment)
                # Workers may share a clone, and git fails on another's fetch or half-made worktree.
                with locked_folder(clone):
                    start = _starting_point(clone, state)
                    run_git(
                        clone,
                        "worktree",
                        "add",
                        "-q",
                        "--no-checkout",
                        "--detach",
                        str(root),
                        start,
                    )
                self._disk = FolderEntries(root, entries.algorithm_of(start))
                self._files = self._fill(state)
        except BaseException:
            self.remove()
            raise

    def changed(self) -> list[str]:
        """Return the files that differ from what was sent. Those that git ignores do not count."""
        with wire.errors_as_refusals(f"read the files of {self.root}"):
            return [*map(as_text, self._changes())]

    def edits(self) -> bytes:
        """Pack what has changed since the files were sent, whether it was committed or not."""
        with wire.errors_as_refusals(f"pack the edits in {self.root}"):
            changes = self._changes()
            withheld = [path for path in changes if self._is_private(as_text(path))]
            for path in withheld:
                del changes[path]
            contents = self._disk.contents({path: new for path, new in changes.items() if new})
        # The coordinator would refuse all of the edits for one of these, and they are paid for.
        for path, new in [*changes.items()]:
            if new and new[0] == wire.LINK and wire.may_lead_out(path, contents[path]):
                self.links_out.append(as_text(path))
                del changes[path]
        files = {
            path: wire.Edit(
                self._files.get(path),
                new[0] if new and new[0] != "160000" else None,
                contents.get(path, b""),
            )
            for path, new in changes.items()
        }
        return wire.encode(wire.Edits(files, withheld))

    def remove(self) -> None:
        remove_worktree(self._clone, self.root)

    def _changes(self) -> Changes:
        root = os.fsencode(self.root)
        try:
            paths = listing.list_repository(root)
            # The list grows as folders in it turn out to be repositories.
            for path in paths:
                place = os.path.join(root, folder := path.rstrip(b"/"))
                if path not in self._files and os.path.isdir(place) and not os.path.islink(place):
                    inner = listing.list_inner(place, ())
                    paths += [folder + b"/" + each for each in inner if each != b"./"]
        except listing.TooManyFiles:
            raise Refused(f"The agent left too many files in {self.root}.") from None
        return entries.difference(self._files, self._disk.entries({*paths, *self._files}))

    def _fill(self, state: State) -> dict[bytes, Entry]:
        sent = {entries.blob_hash(each, self._disk.algorithm): each for each in state.contents}
        files = entries.tree(self.root, history.rebuild_commits(self.root, state, sent))
        own = _own_files(self._clone, b"")
        repos = [self._clone]
        for path, commit in state.submodules:
            if files.get(path) != (wire.SUBMODULE, commit):
                raise Refused(f"{wire.quoted([path])} arrived as a submodule, and is none.")
            repos.append(repo := self._submodule(path, commit))
            files |= entries.tree(repo, commit, path + b"/")
            own |= _own_files(repo, path + b"/")
        folders = [state.folder, *(path for path in files if files[path][0] == wire.SUBMODULE)]
        merged = (files | state.files).items()
        files = {path: entry for path, entry in merged if entry and entry[0] != wire.SUBMODULE}
        wire.check_paths([*files, *filter(None, folders)])

        root = os.fsencode(self.root) + b"/"
        for folder in {*map(os.path.dirname, files), *(f for f in folders if f not in files)}:
            os.makedirs(root + folder, exist_ok=True)
        if state.folder in files:
            raise Refused(f"The agent's folder {wire.quoted([state.folder])} is a file or a link.")
        paths = defaultdict[str, list[bytes]](list)
        for path, (_, hash) in files.items():
            paths[hash].append(path)
        for hash, content in _contents(paths, sent, repos):
            for path in paths[hash]:
                # A link that the worker's own checkout has is none of the sender's choosing.
                if files[path][0] == wire.LINK and own.get(path) != files[path]:
                    wire.check_link(path, content)
                _create(root + path, files[path][0], content)
        return files

    def _submodule(self, path: bytes, commit: str) -> Path:
        repo = self._clone / os.fsdecode(path)
        if repo.resolve() != repo or not (repo / ".git").exists():
            raise Refused(
                f"The worker's clone lacks the submodule {wire.quoted([path])}. Run"
                f" `git submodule update --init --recursive` in {self._clone}."
            )
        with locked_folder(repo):
            history.fetch_missing(repo, [commit])
        return repo


def remove_worktree(clone: Path, root: Path) -> None:
    shutil.rmtree(root, ignore_errors=True)
    if root.exists():
        # Some build tools leave folders that cannot be written in.
        for top, folders, _ in os.walk(root):
            for folder in (os.path.join(top, name) for name in folders):
                if not os.path.islink(folder):
                    with suppress(OSError):
                        os.chmod(folder, 0o700)
        shutil.rmtree(root, ignore_errors=True)
    with suppress(GitError, OSError), locked_folder(clone):
        # Twice, in case the agent has locked it.
        run_git(clone, "worktree", "remove", "--force", "--force", str(root))


def _starting_point(clone: Path, state: State) -> str:
    if state.bases:
        history.fetch_missing(clone, state.bases)
        return state.bases[0]
    if state.commits and (shared := entries.sizes(clone, state.roots, "commit")):
        return next(iter(shared))
    raise Refused(
        f"The worker's clone {clone} is of another repository: it has none of the first commits."
        " Start the worker in a clone of this one."
    )


def _own_files(repo: Path, prefix: bytes) -> dict[bytes, Entry]:
    try:
        return entries.tree(repo, "HEAD", prefix)
    except GitError:
        return {}


def _contents(
    paths: Mapping[str, list[bytes]], sent: dict[str, bytes], repos: list[Path]
) -> Iterator[tuple[str, bytes]]:
    sizes = {hash: len(sent[hash]) for hash in paths.keys() & sent.keys()}
    sources: list[Iterator[tuple[str, bytes]]] = [((hash, sent[hash]) for hash in [*sizes])]
    for repo in repos:
        found = entries.sizes(repo, paths.keys() - sizes.keys(), "blob")
        sources.append(entries.objects(repo, found))
        sizes |= found
    if missing := [paths[hash][0] for hash in paths.keys() - sizes.keys()]:
        raise Refused(f"{wire.quoted(missing)} neither arrived nor is in the worker's clone.")
    if sum(size * (len(paths[hash]) - 1) for hash, size in sizes.items()) > _MOST_BYTES_REPEATED:
        raise Refused(
            f"The files that arrived hold over {_MOST_BYTES_REPEATED >> 30} GB of copies."
        )
    for source in sources:
        yield from source


def _create(place: bytes, mode: wire.Mode, content: bytes) -> None:
    if mode == wire.LINK:
        os.symlink(content, place)
        return
    permissions = 0o777 if mode == wire.EXECUTABLE else 0o666
    with open(os.open(place, os.O_WRONLY | os.O_CREAT | os.O_EXCL, permissions), "wb") as file:
        file.write(content)
