"""Takes unpushed commits apart into changes, and puts them together again in another clone.

A commit keeps its hash, unless a secret-looking file was left out of it or of an ancestor.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec import Struct

from flowtape._recorder.workspace.git import GitError
from flowtape._recorder.workspace.transfer import entries, wire
from flowtape._recorder.workspace.transfer.entries import as_stdin, git_words, run_git
from flowtape._recorder.workspace.transfer.wire import Changes, Commit, Refused, State

IsPrivate = Callable[[bytes], bool]

_RAW = ("-r", "-z", "--raw", "--no-abbrev", "--no-renames", "--ignore-submodules=none")
_FETCH = (
    *("-c", "http.lowSpeedLimit=1", "-c", "http.lowSpeedTime=60"),
    *("-c", "gc.auto=0", "-c", "maintenance.auto=false"),
    *("fetch", "--quiet", "--no-tags", "--no-prune"),
    *("--no-write-fetch-head", "--no-recurse-submodules", "--"),
)


class Unpushed(Struct, frozen=True):
    bases: list[str]
    roots: list[str]
    commits: list[Commit]
    # The contents that the commits need and the bases lack, each with a path that has it.
    blobs: dict[str, bytes]
    withheld: set[bytes]


def parents_of_unpushed(repo: Path, head: str) -> dict[str, list[str]]:
    """Return the commits that no remote is known to have, parents first."""
    most = f"--max-count={wire.MOST_COMMITS + 1}"
    listing = ("rev-list", "--topo-order", "--parents", most, head, "--not", "--remotes", "--")
    rows = [row.split() for row in run_git(repo, *listing).decode().splitlines()]
    if len(rows) > wire.MOST_COMMITS:
        raise Refused(
            f"More than {wire.MOST_COMMITS} commits are on no remote of {repo}. Push them to one"
            " that the workers can fetch from."
        )
    return {row[0]: row[1:] for row in reversed(rows)}


def commits_as_changes(
    repo: Path, head: str, parents: dict[str, list[str]], is_private: IsPrivate
) -> Unpushed:
    if not parents:
        return Unpushed([head], [], [], {}, set())
    bases = sorted({each for some in parents.values() for each in some} - parents.keys())
    texts = dict(entries.objects(repo, entries.sizes(repo, parents, "commit")))
    pairs = as_stdin(" ".join([id, *some[:1]]) for id, some in parents.items())
    diffs = _changes(run_git(repo, "diff-tree", "--stdin", "--root", *_RAW, input=pairs))
    position = {id: n for n, id in enumerate(parents)}
    commits, withheld, altered = [], set[bytes](), set[str]()
    for id, some in parents.items():
        changes, left_out = without_secrets(diffs.get(id, {}), is_private)
        withheld |= left_out
        if left_out or altered.intersection(some):
            altered.add(id)
        text = re.sub(rb"\A(?:(?:tree|parent) \w+\n)+", b"", texts[id])
        own = [position.get(each, each) for each in some]
        commits.append(Commit(None if id in altered else id, [*own], text, changes))
    range_ = as_stdin([head, *(f"^{base}" for base in bases)])
    new = set(
        git_words(repo, "rev-list", "--objects", "--no-object-names", "--stdin", input=range_)
    )
    blobs = {hash: path for each in commits for hash, path in blobs_of(each.changes) if hash in new}
    roots = [] if bases else [id for id, some in parents.items() if not some]
    return Unpushed(bases, roots, commits, blobs, withheld)


def staged(repo: Path, head: str) -> Changes:
    compare = ("diff-index", "--cached", "--ita-invisible-in-index", *_RAW, head, "--")
    return _changes(run_git(repo, *compare)).get("", {})


def without_secrets(changes: Changes, is_private: IsPrivate) -> tuple[Changes, set[bytes]]:
    left_out = {path for path, entry in changes.items() if entry and is_private(path)}
    return {path: entry for path, entry in changes.items() if path not in left_out}, left_out


def blobs_of(changes: Changes) -> Iterator[tuple[str, bytes]]:
    return ((new[1], path) for path, new in changes.items() if new and new[0] != wire.SUBMODULE)


def fetch_missing(clone: Path, commits: list[str]) -> None:
    """Only the clone's own remotes are asked. The sender names none."""

    def missing() -> list[str]:
        return sorted(set(commits) - entries.sizes(clone, commits, "commit").keys())

    if not (wanted := missing()):
        return
    problem = "it has no remote"
    for remote in git_words(clone, "remote"):
        # A clone of one branch, or a shallow one, gets other commits only by their hashes.
        for by_hash in (False, True):
            try:
                run_git(clone, *_FETCH, remote, *(wanted if by_hash else ()))
            except GitError as error:
                problem = str(error)
            if not (wanted := missing()):
                return
    raise Refused(
        f"The worker's clone {clone} lacks commit {wanted[0][:12]} and cannot fetch it ({problem})."
        " If it is a clone of another repository, start the worker in one of this. Otherwise push"
        " that commit to the worker's remote."
    )


def rebuild_commits(worktree: Path, state: State, contents: dict[str, bytes]) -> str:
    """Give a worktree that has no files yet the sender's HEAD and index. Return that HEAD."""
    needed = (state.staged, *(commit.changes for commit in state.commits))
    hashes = {hash for changes in needed for hash, _ in blobs_of(changes)} & contents.keys()
    if hashes:
        stream = (b"blob\ndata %d\n%b\n" % (len(contents[h]), contents[h]) for h in hashes)
        run_git(worktree, "fast-import", "--quiet", input=b"".join(stream))
    present = entries.sizes(worktree, (each.id for each in state.commits if each.id), "commit")
    made: list[str] = []
    in_index = None
    for commit in state.commits:
        if commit.id and commit.id in present:
            made.append(commit.id)
            continue
        is_early = any(isinstance(each, int) and each >= len(made) for each in commit.parents)
        if is_early or not commit.text.startswith(b"author "):
            raise Refused("A commit that arrived is malformed.")
        parents = [made[each] if isinstance(each, int) else each for each in commit.parents]
        if parents[:1] != [in_index]:
            run_git(worktree, "read-tree", *(parents[:1] or ["--empty"]))
        _stage(worktree, commit.changes, state)
        tree = git_words(worktree, "write-tree")[0]
        text = as_stdin([f"tree {tree}", *(f"parent {each}" for each in parents)]) + commit.text
        made += git_words(worktree, "hash-object", "-w", "-t", "commit", "--stdin", input=text)
        in_index = made[-1]
    head = (made or state.bases)[-1]
    run_git(worktree, "update-ref", "--no-deref", "HEAD", head)
    run_git(worktree, "read-tree", head)
    _stage(worktree, state.staged, state)
    return head


def _stage(worktree: Path, changes: Changes, state: State) -> None:
    gone = ("0", "0" * len((state.bases or state.roots)[0]))
    rows = (" ".join(new or gone).encode() + b"\t%b\0" % path for path, new in changes.items())
    if changes:
        run_git(worktree, "update-index", "-z", "--index-info", input=b"".join(rows))


def _changes(output: bytes) -> dict[str, Changes]:
    """Read git's raw differences, by the commit that they follow."""
    found: dict[str, Changes] = {}
    commit, fields = "", iter(output.split(b"\0")[:-1])
    for field in fields:
        if not field.startswith(b":"):
            commit = field.decode()
            continue
        (_, mode, _, hash, status), path = field.split(), next(fields)
        if status == b"U":
            raise Refused(f"{wire.quoted([path])} has a merge conflict. Resolve it first.")
        found.setdefault(commit, {})[path] = None if status == b"D" else entries.entry(mode, hash)
    return found
