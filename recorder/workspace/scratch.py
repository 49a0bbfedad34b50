"""Has git write patches and merge text, in a temporary repository and never in the user's."""

import tempfile
from collections.abc import Mapping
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
_COMPARE = ("diff-tree", "-r", "--no-renames", "--no-ext-diff", "--no-textconv")

# The lines added and removed, or None for a binary file.
Lines = tuple[int, int] | None


class ScratchRepository:
    """The repository is made when it is first needed."""

    def __init__(self, *, sha256: bool = False) -> None:
        """A binary patch names content by its hash, which must be of the repository's kind."""
        self._format = "sha256" if sha256 else "sha1"
        self._temporary = tempfile.TemporaryDirectory(prefix="flowtape-")

    def close(self) -> None:
        self._temporary.cleanup()

    def patch(
        self, files: Mapping[str, tuple[File | None, File | None]]
    ) -> tuple[bytes, dict[str, Lines]]:
        """Return the patch from each file's first form to its second, and its counts of lines."""
        stream = []
        for side, name in enumerate((b"old", b"new")):
            stream.append(b"commit refs/%b\ncommitter <flowtape> 0 +0000\ndata 0\n" % name)
            for path, pair in files.items():
                if file := pair[side]:
                    quoted = b"".join(b"\\%03o" % byte for byte in as_bytes(path))
                    mode, size = _MODES.get(file.kind, b"100644"), len(file.content)
                    stream += [b'M %b inline "%b"\ndata %d\n' % (mode, quoted, size), file.content]
                    stream.append(b"\n")
        self._git("fast-import", "--quiet", "--force", input=b"".join(stream))
        lines: dict[str, Lines] = {}
        for row in self._git(*_COMPARE, "--numstat", "-z", "old", "new").split(b"\0")[:-1]:
            added, removed, name = row.split(b"\t", 2)
            lines[as_text(name)] = None if added == b"-" else (int(added), int(removed))
        return self._git(*_COMPARE, "--patch", "--binary", "old", "new"), lines

    def merge(self, ours: bytes, base: bytes, theirs: bytes) -> bytes | None:
        """Return the text with the changes of both sides. None if they meet, or it is no text."""
        for name, content in (("ours", ours), ("base", base), ("theirs", theirs)):
            (self._folder / name).write_bytes(content)
        try:
            return self._git("merge-file", "--stdout", "--quiet", "ours", "base", "theirs")
        except GitError:
            return None

    @cached_property
    def _folder(self) -> Path:
        folder = Path(self._temporary.name)
        git(folder, "init", "--quiet", "--bare", "--template=", f"--object-format={self._format}")
        return folder

    def _git(self, *arguments: str, input: bytes = b"") -> bytes:
        return git(self._folder, "--git-dir=.", *_SETTINGS, *arguments, input=input)
