"""Turns the paths of one machine's checkout into those of the other's."""

import os
import re
from collections.abc import Iterable

from msgspec.structs import replace

from flowtape._recorder.journal import events as ev


class PathMap:
    def __init__(self, theirs: str, ours: str) -> None:
        """Both are roots. With the two swapped, `text` fits a prompt to the worker's checkout."""
        self._theirs, self._ours = theirs.rstrip("/"), ours.rstrip("/")
        # Not as a part of a longer name, but before the full stop of a sentence.
        self._pattern = re.compile(rf"(?<![\w.-]){re.escape(self._theirs)}(?![\w-]|\.\w)")

    def path(self, path: str) -> str | None:
        """Return None for a path beyond their checkout, which says nothing about this machine."""
        plain = os.path.normpath(os.path.join(self._theirs, path))
        is_inside = self._theirs and f"{plain}/".startswith(f"{self._theirs}/")
        return self._ours + plain.removeprefix(self._theirs) if is_inside else None

    def text(self, text: str) -> str:
        return self._pattern.sub(lambda _: self._ours, text) if self._theirs else text

    def access(self, access: ev.Access) -> ev.Access:
        """Their other files cannot be followed from here, so they count as another service."""

        def ours(paths: Iterable[str]) -> tuple[str, ...]:
            return tuple(filter(None, map(self.path, paths)))

        def folders(paths: tuple[str, ...]) -> tuple[str, ...]:
            above = (os.path.normpath(each).rstrip("/") + "/" for each in paths)
            return ours(
                (*paths, *(self._theirs for each in above if self._theirs.startswith(each)))
            )

        named = (*access.read, *access.listed, *access.searched, *access.edited)
        return replace(
            access,
            read=ours(access.read),
            listed=folders(access.listed),
            searched=folders(access.searched),
            edited=ours(access.edited),
            instructions=ours(access.instructions),
            network=access.network or len(ours(named)) < len(named),
        )

    def tool(self, event: ev.ToolUsed) -> ev.ToolUsed:
        return replace(
            event,
            summary=event.summary and self.text(event.summary),
            access=event.access and self.access(event.access),
        )
