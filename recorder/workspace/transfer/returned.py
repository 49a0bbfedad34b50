"""Puts the edits that a worker returned into the coordinator's worktree for that call."""

from pathlib import Path

from flowtape._recorder.workspace import edits
from flowtape._recorder.workspace.transfer import entries, wire
from flowtape._recorder.workspace.transfer.history import IsPrivate
from flowtape._recorder.workspace.transfer.wire import Refused
from flowtape._recorder.workspace.versions import LARGEST_KEPT, as_text

_KINDS = {wire.FILE: "f", wire.EXECUTABLE: "x", wire.LINK: "l"}


def put(root: Path, data: bytes, is_private: IsPrivate) -> tuple[str, ...]:
    """Return the secret-looking files, which are left as they are."""
    message = wire.decode(data, wire.Edits)
    files = {path: edit for path, edit in message.files.items() if not is_private(path)}
    algorithm = entries.words(root, "rev-parse", "--show-object-format")[0]
    here = entries.Disk(root, algorithm).entries(files)
    todo = {}
    for path, edit in files.items():
        if edit.mode == wire.LINK:
            wire.check_link(path, edit.content)
        new = (edit.mode, entries.blob_hash(edit.content, algorithm)) if edit.mode else None
        if here.get(path) != new:
            todo[path] = edit
    if differing := [path for path, edit in todo.items() if here.get(path) != edit.old]:
        raise Refused(
            f"{wire.named(differing)} in {root} is not what the worker started from, so its edits"
            " were not made. Run the call again."
        )
    try:
        writes = {
            as_text(path): edits.Write(
                edits.current(root, as_text(path))[0] if edit.old else None,
                edits.File(_KINDS[edit.mode], edit.content) if edit.mode else None,
            )
            for path, edit in todo.items()
        }
        _write(root, writes)
    except edits.Conflict as conflict:
        raise Refused(
            f"The worker's edits were not made: {wire.named(map(str.encode, conflict.paths))} is"
            f" behind a link, is over {LARGEST_KEPT >> 20} MB, or cannot be written in {root}."
        ) from None
    return tuple(map(as_text, sorted({*message.withheld, *(message.files.keys() - files.keys())})))


def _write(root: Path, writes: dict[str, edits.Write]) -> None:
    """Nothing is written through a link, so a link that gives way to a folder goes first."""
    gone = [p for p, each in writes.items() if not each.file and (each.expected or "")[:1] == "l"]
    links = {path: edits.current(root, path)[1] or b"" for path in gone}
    edits.write_all(root, {path: writes[path] for path in links})
    try:
        edits.write_all(root, {path: each for path, each in writes.items() if path not in links})
    except edits.Conflict:
        edits.write_all(root, {p: edits.Write(None, edits.File("l", t)) for p, t in links.items()})
        raise
