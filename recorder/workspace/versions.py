"""A file's version, and its path as the journal writes it.

A version is taken of the bytes on disk: no line ending is converted, and no filter of git's is run.
"""

import os
import re
import stat
from hashlib import file_digest, sha256

# Of a larger file only the hash is kept.
LARGEST_KEPT = 10 << 20
# A larger one is not even read: its size and its time stand for its content.
LARGEST_HASHED = 256 << 20
# A file system's clock may be this coarse, so a file this new can change and keep its times.
CLOCK_NANOSECONDS = 2 * 10**9

_ESCAPE = re.compile(rb"\\(\\|x[0-9a-f]{2})")


def hash_of(content: bytes) -> str:
    return sha256(content).hexdigest()[:32]


def version_of(kind: str, content: bytes) -> str:
    return f"{kind}:{hash_of(content)}"


def hash_in(version: str) -> str:
    return version.rpartition(":")[2]


def stamp_of(status: os.stat_result) -> tuple[int, int, int, int]:
    """While this stays the same, a file that was not new need not be read again."""
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino


def read_version(path: bytes, status: os.stat_result) -> tuple[str | None, bytes | None]:
    """Return a file's version, and its content unless that is too large to keep.

    A folder, a device and a file that has gone or cannot be read have no version.
    """
    kind = "x" if status.st_mode & stat.S_IXUSR else "f"
    try:
        if stat.S_ISLNK(status.st_mode):
            return version_of("l", target := os.readlink(path)), target
        if not stat.S_ISREG(status.st_mode):
            return None, None
        if status.st_size > LARGEST_HASHED:
            return version_of(kind, b"%d %d" % (status.st_size, status.st_mtime_ns)), None
        # If it has been swapped for a pipe since, opening it must not wait for a writer.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            if status.st_size > LARGEST_KEPT:
                return f"{kind}:{file_digest(file, 'sha256').hexdigest()[:32]}", None
            content = file.readall() or b""
    except (FileNotFoundError, IsADirectoryError):
        return None, None
    except OSError:
        # It exists all the same, so nothing may take it for absent and write in its place.
        return version_of(kind, b"unreadable %d %d" % (status.st_size, status.st_mtime_ns)), None
    return version_of(kind, content), content


def as_text(path: bytes) -> str:
    """JSON cannot hold a name that is not UTF-8, so such bytes, and backslashes, are escaped."""
    return path.replace(b"\\", b"\\\\").decode(errors="backslashreplace")


def as_bytes(path: str) -> bytes:
    def unescaped(found: re.Match[bytes]) -> bytes:
        return b"\\" if found[1] == b"\\" else bytes.fromhex(found[1][1:].decode())

    return _ESCAPE.sub(unescaped, path.encode()) if "\\" in path else path.encode()
