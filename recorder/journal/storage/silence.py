"""Which of a live run's calls are silent, and since when.

Signs of life are too many to journal. The run keeps this file only while a call is silent, and
writes it only when one falls silent or speaks again.
"""

from contextlib import suppress
from pathlib import Path

import msgspec

from flowtape._recorder.journal.storage import files

# A shorter silence is not worth a mention.
SECONDS = 10
_FILE = "silent"


def write(run_folder: Path, heard_at: dict[int, int]) -> None:
    """`heard_at` has the time of each silent call's last sign of life, by the call's number."""
    # It is only for display, so a full disk is left for the journal to report.
    with suppress(OSError):
        if heard_at:
            files.replace(run_folder / _FILE, msgspec.json.encode(heard_at))
        else:
            (run_folder / _FILE).unlink()


def read(run_folder: Path) -> dict[int, int]:
    """Return what was last written, which may have been by an attempt that was killed."""
    try:
        return msgspec.json.decode((run_folder / _FILE).read_bytes(), type=dict[int, int])
    except (OSError, msgspec.DecodeError):
        return {}
