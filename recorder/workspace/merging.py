"""Carries recorded edits over to another version of their file. It writes to no folder.

Content is needed only where a version is not one that the edits started from or led to.
"""

from collections.abc import Sequence
from contextlib import suppress

from flowtape._recorder.journal.history import Version
from flowtape._recorder.workspace.contents import RunContents
from flowtape._recorder.workspace.edits import File
from flowtape._recorder.workspace.scratch import ScratchRepository
from flowtape._recorder.workspace.versions import version_of

# The versions that a file went through, each made from the one before by an edit.
Chain = list[Version]
RECENT_BYTES = 2 << 20


class Overlap(Exception):
    """Two changes are to the same lines, or to a file that has no lines to merge."""


class NotKept(Exception):
    """The content of a version was not kept."""


class Merger:
    def __init__(self, contents: RunContents, scratch: ScratchRepository) -> None:
        self._contents, self._scratch = contents, scratch
        self._known: dict[str, bytes] = {}
        # A file is asked for again and again: each of the calls that overlapped has its edit.
        self._recent: dict[str, bytes] = {}
        self._recent_bytes = 0

    def learn(self, version: Version, content: bytes | None) -> None:
        """Make known a version that the run may not have, such as the one on disk."""
        if version and content is not None:
            self._known[version] = content

    def file(self, version: Version) -> File | None:
        if version is None:
            return None
        content = self._known[version] if version in self._known else self._read(version)
        if content is None:
            raise NotKept
        return File(version[0], content)

    def chains(self, edits: Sequence[tuple[Version, Version]]) -> list[Chain]:
        """Join one folder's edits of a file, as far as nobody changed it between them."""
        chains: list[Chain] = []
        for old, new in edits:
            # Someone who takes an edit out and changes other lines leaves a version that is new.
            while chains and chains[-1][-1] != old and self._has(old, chains[-1][::-1]):
                chains.pop()
            if chains and chains[-1][-1] == old:
                chains[-1].append(new)
            else:
                chains.append([old, new])
        return chains

    def carry(self, version: Version, chains: list[Chain]) -> Version:
        """Return a version with one folder's edits made to it. Those that it has are not redone."""
        # A version that the file had then holds all the edits before it.
        reached = max((n for n, chain in enumerate(chains) if version in chain), default=0)
        for chain in chains[reached:]:
            version = chain[-1] if version in chain else self._carry_one(version, chain)
        return version

    def _read(self, version: str) -> bytes | None:
        if (content := self._recent.get(version)) is None:
            if self._recent_bytes > RECENT_BYTES:
                self._recent, self._recent_bytes = {}, 0
            if (content := self._contents.get(version)) is not None:
                self._recent[version] = content
                self._recent_bytes += len(content)
        return content

    def _carry_one(self, version: Version, chain: Chain) -> Version:
        # It may have the first few edits, which the later ones would seem to conflict with.
        for done, base in enumerate(chain[:-1]):
            if not done or self._has(version, chain[: done + 1]):
                with suppress(Overlap):
                    return self._merge(version, base, chain[-1])
        raise Overlap

    def _has(self, version: Version, chain: Chain) -> bool:
        try:
            return chain[0] != chain[-1] and self._merge(version, chain[0], chain[-1]) == version
        except (Overlap, NotKept):
            return False

    def _merge(self, *versions: Version) -> Version:
        ours, base, theirs = versions
        if ours == theirs or base in (ours, theirs):
            return theirs if ours == base else ours
        mine, old, new = map(self.file, versions)
        if not (mine and old and new) or "l" in (mine.kind, old.kind, new.kind):
            raise Overlap
        # One side may have changed only the executable bit, of a file that is no text.
        content: bytes | None = new.content if mine.content == old.content else mine.content
        if len({mine.content, old.content, new.content}) == 3:
            content = self._scratch.merge(mine.content, old.content, new.content)
        if content is None:
            raise Overlap
        merged = version_of(new.kind if mine.kind == old.kind else mine.kind, content)
        self.learn(merged, content)
        return merged
