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

from flowtape._recorder.errors import InputError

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


def read_config(path: Path, most: int = 1 << 20) -> str:
    """Return a client's configuration, or "" for what is not a file. A device is never opened."""
    try:
        content = read_file(path, most) if path.is_file() else b""
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Correct it.") from None
    if is_utf16(content):
        raise InputError(f"{path} cannot be read. {IS_UTF16}.")
    return content.decode(errors="replace")


def read_utf8(path: str | Path, most: int) -> str:
    """Return a text that the user named, perhaps a pipe, up to one character more than `most`."""
    with suppress(ValueError), open(path, encoding="utf-8-sig") as file:
        if not is_utf16((text := file.read(most + 1))[:8].encode()):
            return text
    raise OSError(errno.EILSEQ, "It is not UTF-8 text. Save it as UTF-8")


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
    """Open a text in a folder. Raise OSError if it lies outside, InputError if UTF-16."""
    # A name can hold a null byte or lead into a loop of links.
    with suppress(ValueError, RuntimeError):
        path = (folder / name).resolve()
        if path.is_relative_to(folder.resolve()) and path.is_file():
            with path.open("rb") as file:
                if is_utf16(file.read(8)):
                    raise InputError(f"{path} cannot be read. {IS_UTF16}.")
            return path.open(encoding="utf-8-sig", errors="replace")
    raise FileNotFoundError(name)
