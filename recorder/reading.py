"""Reads files that someone else may have made. None can block a command or fill memory."""

import errno
import os
import re
import stat
from codecs import BOM_UTF8
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import msgspec

# A client's own state, such as ~/.claude.json, grows with use.
JSON_BYTES = 64 * 2**20
IS_UTF16 = "It is UTF-16 text. Save it as UTF-8"

_UTF16 = re.compile(rb"\xff\xfe|\xfe\xff|\0?[^\0]\0[^\0]\0[^\0]")


def is_utf16(start: bytes) -> bool:
    """Windows PowerShell's `>` writes it. Read as UTF-8, such a file seems to say nothing."""
    return bool(_UTF16.match(start))


def open_regular(path: str | Path) -> BinaryIO:
    """Open a file to read. A pipe or a device, which may never end, is an OSError."""
    file = open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))  # noqa: SIM115
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise OSError(errno.EINVAL, "It is not a regular file")
    return file


def read_file(path: str | Path, most: int) -> bytes:
    """Return a regular file's bytes, less a BOM. More than `most` is an OSError."""
    with open_regular(path) as file:
        if (size := os.fstat(file.fileno()).st_size) > most:
            raise OSError(errno.EFBIG, f"It is larger than {most >> 10:,} KiB")
        return file.read(size).removeprefix(BOM_UTF8)


def object_in(path: Path, *keys: str) -> dict[str, Any]:
    """Return the object under these keys of another program's JSON file, else an empty one."""
    try:
        value = msgspec.json.decode(read_file(path, JSON_BYTES))
        for key in keys:
            value = value[key]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def open_inside(folder: Path, name: str) -> TextIO:
    """Open a text that someone else named. Raise OSError also if it lies outside the folder."""
    # A name can hold a null byte or lead into a loop of links.
    with suppress(ValueError, RuntimeError):
        path = (folder / name).resolve()
        if path.is_relative_to(folder.resolve()) and path.is_file():
            return path.open(encoding="utf-8-sig", errors="replace")
    raise FileNotFoundError(name)
