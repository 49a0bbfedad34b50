"""Puts the edits that a worker returned into the coordinator's worktree for that call."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flowtape._recorder.workspace import edits
from flowtape._recorder.workspace.transfer import entries, wire
from flowtape._recorder.workspace.transfer.history import IsPrivate
from flowtape._recorder.workspace.transfer.wire import Refused
from flowtape._recorder.workspace.versions import LARGEST_KEPT, as_bytes, as_text

_KINDS = {wire.FILE: "f", wire.EXECUTABLE: "x", wire.LINK: "l"}


def put(root: Path, data: bytes, is_private: IsPrivate) -> tuple[str, ...]:
    """Return the secret-looking files, which are left as they are."""
    message = wire.decode(data, wire.Edits)
    files = {path: edit for path, edit in message.files.items() if not is_private(path)}
    algorithm = entries.git_words(root, "rev-parse", "--show-object-format")[0]
    here = entries.FolderEntries(root, algorithm).entries(files)
    todo = {}
    for path, edit in files.items():
        if edit.mode == wire.LINK:
            wire.check_link(path, edit.content)
        new = (edit.mode, entries.blob_hash(edit.content, algorithm)) if edit.mode else None
        if here.get(path) != new:
            todo[path] = edit
    if differing := [path for path, edit in todo.items() if here.get(path) != edit.old]:
        raise Refused(
            f"{wire.quoted(differing)} in {root} is not what the worker started from, so its edits"
            " were not made. Run the call again."
        )
    # Nothing is written through a link, and `write_all` replaces no file that it could not hold.
    in_the_way = [
        path
        for path, edit in todo.items()
        if edit.old
        and (edit.old[0] == wire.LINK or _place(root, path).stat().st_size > LARGEST_KEPT)
    ]
    try:
        with _set_aside(root, in_the_way):
            writes = {
                as_text(path): edits.Write(
                    edits.current(root, as_text(path))[0] if edit.old else None,
                    edits.File(_KINDS[edit.mode], edit.content) if edit.mode else None,
                )
                for path, edit in todo.items()
            }
            edits.write_all(root, writes)
    except edits.Conflict as conflict:
        raise Refused(
            f"The worker's edits were not made: {wire.quoted(map(as_bytes, conflict.paths))} is"
            f" behind a link, or cannot be written in {root}."
        ) from None
    return tuple(map(as_text, sorted({*message.withheld, *(message.files.keys() - files.keys())})))


@contextmanager
def _set_aside(root: Path, paths: list[bytes]) -> Iterator[None]:
    """Remove these files, and put them back if the block fails."""
    with tempfile.TemporaryDirectory(prefix=".flowtape-", dir=root) as folder:
        moved: dict[Path, Path] = {}
        try:
            for number, path in enumerate(paths):
                place = _place(root, path)
                moved[place] = place.rename(Path(folder, str(number)))
            yield
        except BaseException:
            for place, aside in moved.items():
                place.parent.mkdir(parents=True, exist_ok=True)
                aside.rename(place)
            raise


def _place(root: Path, path: bytes) -> Path:
    return root / os.fsdecode(path)
