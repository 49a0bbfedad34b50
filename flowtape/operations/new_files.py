"""Writing where the user asked, so that a failure leaves no part behind and nothing is replaced."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from flowtape._recorder.journal.storage import files


def create(path: Path, text: str) -> None:
    """Raise FileExistsError if the name is taken."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        try:
            file.write(text.encode())
            file.flush()
        except OSError:
            path.unlink()
            raise


@contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """What is written there is moved into the folder. The journal is last, so a copy is whole."""
    is_new = not folder.exists()
    files.make_folder(folder)
    draft = Path(tempfile.mkdtemp(prefix=".draft-", dir=folder))
    try:
        yield draft
        for path in sorted(draft.iterdir(), key=lambda path: path.name == files.JOURNAL):
            path.rename(folder / path.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if is_new:
            # This removes it only if the copy failed, and left it empty.
            with suppress(OSError):
                folder.rmdir()
