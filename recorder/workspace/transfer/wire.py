"""The bytes that travel. Decoding bounds their size and checks every path and hash in them.

They hold no git tree or pack, which could unfold without end: only paths and whole contents.
"""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from flowtape._recorder.errors import FlowtapeError, InputError
from flowtape._recorder.workspace.edits import stays_inside
from flowtape._recorder.workspace.git import GitError
from flowtape._recorder.workspace.versions import as_text

MOST_BYTES = 128 << 20
MOST_COMMITS = 1000
# Walking a path's folders recurses once for each.
_MOST_DEPTH = 256

Hash = Annotated[str, Meta(pattern=r"\A([0-9a-f]{40}|[0-9a-f]{64})\Z")]
Mode = Literal["100644", "100755", "120000", "160000"]
FILE: Mode = "100644"
EXECUTABLE: Mode = "100755"
LINK: Mode = "120000"
SUBMODULE: Mode = "160000"
# A file as git knows it.
Entry = tuple[Mode, Hash]
# By path. None is a removal.
Changes = dict[bytes, Entry | None]


class Refused(FlowtapeError):
    """Files cannot travel faithfully, or what arrived is not acceptable."""


class Commit(Struct, frozen=True):
    # None if a file was left out of it or of an ancestor, so that the worker's copy differs.
    id: Hash | None
    # A commit that the worker has, or the position of an earlier one that travels.
    parents: list[Hash | Annotated[int, Meta(ge=0)]]
    # The commit's own text from its `author` line on.
    text: bytes
    # Against the first parent.
    changes: Changes


class State(Struct, frozen=True, tag="state-1"):
    """What an agent sees from its folder, as a difference from commits that have been pushed."""

    # The pushed commits that it builds on. With no `commits`, the only one is HEAD.
    bases: list[Hash]
    # Without bases, the first commits say which repository this is.
    roots: list[Hash]
    # Parents first, and HEAD last.
    commits: Annotated[list[Commit], Meta(max_length=MOST_COMMITS)]
    # The index and the disk, each against HEAD.
    staged: Changes
    files: Changes
    # Those that are checked out, the outer ones first.
    submodules: list[tuple[bytes, Hash]]
    # The agent's folder, below the root.
    folder: bytes
    contents: list[bytes]

    def paths(self) -> Iterator[bytes]:
        for changes in (self.staged, self.files, *(each.changes for each in self.commits)):
            yield from changes
        yield from (path for path, _ in self.submodules)
        yield from filter(None, [self.folder])


class Edit(Struct, frozen=True):
    old: Entry | None
    # None is a removal.
    mode: Literal["100644", "100755", "120000"] | None
    content: bytes


class Edits(Struct, frozen=True, tag="edits-1"):
    files: dict[bytes, Edit]
    withheld: list[bytes]

    def paths(self) -> Iterator[bytes]:
        yield from (*self.files, *self.withheld)


_Message = TypeVar("_Message", State, Edits)


def id_of(data: bytes) -> str:
    return sha256(data).hexdigest()[:32]


def encode(message: State | Edits) -> bytes:
    plain = msgspec.msgpack.encode(message)
    check_size(len(plain), ())
    return zlib.compress(plain)


def decode(data: bytes, kind: type[_Message]) -> _Message:
    stream = zlib.decompressobj()
    try:
        plain = stream.decompress(data, MOST_BYTES + 1)
        check_size(len(plain), ())
        if not stream.eof:
            raise ValueError("they are cut short")
        message = msgspec.msgpack.decode(plain, type=kind)
    except (zlib.error, msgspec.DecodeError, ValueError, RecursionError) as error:
        raise Refused(
            f"The files that arrived cannot be read ({error}). Run the same release of flowtape"
            " on the coordinator and the workers."
        ) from None
    check_paths(message.paths())
    return message


def check_size(size: int, largest: Iterable[bytes]) -> None:
    if size > MOST_BYTES:
        which = f" The largest: {names}." if (names := quoted(largest)) else ""
        raise Refused(
            f"More than {MOST_BYTES >> 20} MB of files would have to travel.{which}"
            " Push them, or have git ignore them."
        )


def check_paths(paths: Iterable[bytes]) -> None:
    paths = list(paths)
    if deep := [path for path in paths if path.count(b"/") > _MOST_DEPTH]:
        raise Refused(f"A path lies more than {_MOST_DEPTH} folders deep: {quoted(deep)}.")
    if bad := [path for path in paths if not stays_inside(as_text(path))]:
        raise Refused(f"A path leads out of the folder or into .git: {quoted(bad)}.")


def may_lead_out(path: bytes, target: bytes) -> bool:
    """Allow `..` only at the start of a target: after another link it could lead anywhere."""
    parts = [part for part in target.split(b"/") if part not in (b"", b".")]
    ups = next((n for n, part in enumerate(parts) if part != b".."), len(parts))
    is_plain = ups == len(parts) or stays_inside(as_text(b"/".join(parts[ups:])))
    return target[:1] in (b"", b"/") or ups > path.count(b"/") or not is_plain


def check_link(path: bytes, target: bytes) -> None:
    if may_lead_out(path, target):
        raise Refused(
            f"The link {quoted([path])} may lead out of the repository's files, to"
            f" {quoted([target])}, which is something else on another machine."
            " Remove it, or have git ignore it."
        )


def quoted(paths: Iterable[bytes]) -> str:
    names = [repr(as_text(path[:200])) for path in paths]
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


@contextmanager
def errors_as_refusals(what: str) -> Iterator[None]:
    try:
        yield
    except (GitError, InputError, OSError) as error:
        raise Refused(f"Cannot {what}: {error}") from None
