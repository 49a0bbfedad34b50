"""Has git write patches and merge text, in a temporary repository and never in the user's."""

import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from flowtape._recorder.workspace.edits import File
from flowtape._recorder.workspace.git import GitError, git
from flowtape._recorder.workspace.versions import as_bytes, as_text

_MODES = {"l": b"120000", "x": b"100755"}
# The user's settings must not change what a patch says.
_SETTINGS = (
    *("-c", "core.ignoreCase=false"),
    *("-c", "core.quotePath=false"),
    *("-c", "core.attributesFile="),
    *("-c", "diff.suppressBlankEmpty=false"),
)
# It is read once and thrown away, so packing it well would not pay.
_IMPORT = ("-c", "pack.compression=1", "fast-import", "--quiet", "--force", "--depth=0")
_COMPARE = ("diff-tree", "-r", "--no-renames", "--no-ext-diff", "--no-textconv")
# No line of a patch is like it: those of a text begin with a mark, and a binary one has 5n+1 bytes.
_COMMIT_LINE = re.compile(rb"(?m)^(?:[0-9a-f]{40}|[0-9a-f]{64})\n")

# The lines added and removed, or None for a binary file.
Lines = tuple[int, int] | None
# By path: a file before and after, or None where there is none.
FilePairs = Mapping[str, tuple[File | None, File | None]]


class ScratchRepository:
    """The repository is made when it is first needed."""

    def __init__(self, *, sha256: bool = False) -> None:
        """A binary patch names content by its hash, which must be of the repository's kind."""
        self._format = "sha256" if sha256 else "sha1"
        self._temporary = tempfile.TemporaryDirectory(prefix="flowtape-")

    def close(self) -> None:
        self._temporary.cleanup()

    def patch(self, files: FilePairs) -> tuple[bytes, dict[str, Lines]]:
        """Return the patch from each file's first form to its second, and its counts of lines."""
        (commit,) = self._commit([files])
        lines: dict[str, Lines] = {}
        compare = (*_COMPARE, "--no-commit-id", commit.decode())
        for row in self._git(*compare, "--numstat", "-z").split(b"\0")[:-1]:
            added, removed, name = row.split(b"\t", 2)
            lines[as_text(name)] = None if added == b"-" else (int(added), int(removed))
        return self._git(*compare, "--patch", "--binary"), lines

    def patches(self, several: Sequence[FilePairs]) -> list[bytes]:
        """Return a patch for each. Starting git takes far longer than a small patch does."""
        commits = b"".join(commit + b"\n" for commit in self._commit(several))
        written = self._git(*_COMPARE, "--stdin", "--always", "--patch", "--binary", input=commits)
        return _COMMIT_LINE.split(written)[1:]

    def merge(self, ours: bytes, base: bytes, theirs: bytes) -> bytes | None:
        """Return the text with the changes of both sides. None if they meet, or it is no text."""
        for name, content in (("ours", ours), ("base", base), ("theirs", theirs)):
            (self._folder / name).write_bytes(content)
        try:
            return self._git("merge-file", "--stdout", "--quiet", "ours", "base", "theirs")
        except GitError:
            return None

    def _commit(self, several: Sequence[FilePairs]) -> list[bytes]:
        """Return, for each, a commit of the second forms whose parent has the first."""
        stream = (piece for files in several for piece in _two_commits(files))
        return self._git(*_IMPORT, input=b"".join(stream)).split()

    @cached_property
    def _folder(self) -> Path:
        folder = Path(self._temporary.name)
        git(folder, "init", "--quiet", "--bare", "--template=", f"--object-format={self._format}")
        return folder

    def _git(self, *arguments: str, input: bytes = b"") -> bytes:
        return git(self._folder, "--git-dir=.", *_SETTINGS, *arguments, input=input)


def _two_commits(files: FilePairs) -> Iterator[bytes]:
    """Yield what makes `git fast-import` write them, and print the id of the second."""
    yield b"reset refs/edit\n"
    for side in range(2):
        yield b"commit refs/edit\nmark :1\ncommitter <flowtape> 0 +0000\ndata 0\ndeleteall\n"
        for path, pair in files.items():
            if file := pair[side]:
                quoted = b"".join(b"\\%03o" % byte for byte in as_bytes(path))
                mode, size = _MODES.get(file.kind, b"100644"), len(file.content)
                yield from (b'M %b inline "%b"\ndata %d\n' % (mode, quoted, size), file.content)
                yield b"\n"
    yield b"\nget-mark :1\n"
