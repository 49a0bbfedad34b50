"""Finds the files of `inputs` globs that lie in an ignored folder, or outside the recorded one.

A glob reaches them only by naming that folder, as `dist/*.js` does. Otherwise `packages/a` would
mean its `node_modules` too.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from flowtape._recorder.journal.views.inputs import pattern_of
from flowtape._recorder.workspace import listing
from flowtape._recorder.workspace.git import GitError, git
from flowtape._recorder.workspace.versions import as_bytes, as_text

_FROM_FIRST_WILDCARD = re.compile(r"(?:^|/)[^/]*[*?{].*", re.DOTALL)


class Globs:
    def __init__(self, root: Path) -> None:
        self._root = root
        # Whether a snapshot has had each glob's files yet.
        self._is_known: dict[str, bool] = {}
        self._is_ignored: dict[str, bool] = {}

    def start_from(self, globs: Iterable[str]) -> None:
        """Go on with those of earlier attempts."""
        self._is_known |= dict.fromkeys(globs, True)

    def add(self, globs: Iterable[str]) -> None:
        for glob in globs:
            self._is_known.setdefault(glob, False)

    def expand(self, *, list_all: bool) -> tuple[set[str], set[str]]:
        """Return the files of new globs, and those of known ones. This blocks.

        `list_all` is for a folder that is too large to list as a whole.
        """
        new, known = set[str](), set[str]()
        for glob, is_known in self._is_known.copy().items():
            folder = _FROM_FIRST_WILDCARD.sub("", glob)
            place = os.path.join(os.fsencode(self._root), as_bytes(folder))
            if folder and os.path.isdir(place) and (list_all or self._is_outside_listing(folder)):
                with suppress(listing.TooManyFiles):
                    paths = [f"{folder}/{as_text(each)}" for each in listing.walk(place, ())]
                    (known if is_known else new).update(
                        filter(pattern_of((glob,)).fullmatch, paths)
                    )
            self._is_known[glob] = True
        return new, known

    def _is_outside_listing(self, folder: str) -> bool:
        if folder.startswith("/") or folder.split("/")[0] == "..":
            return True
        if folder not in self._is_ignored:
            try:
                git(self._root, "check-ignore", "-q", "--", os.fsdecode(as_bytes(folder)))
            except GitError:
                self._is_ignored[folder] = False
            else:
                self._is_ignored[folder] = True
        return self._is_ignored[folder]
