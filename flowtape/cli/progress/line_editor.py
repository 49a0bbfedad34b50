"""A line of input that is drawn as part of a frame, which the terminal's own echo cannot be."""

import re

from rich.cells import cell_len

from flowtape.cli.text.terminal import inline


class LineEditor:
    def __init__(self) -> None:
        # On either side of the cursor.
        self._before = self._after = ""

    @property
    def text(self) -> str:
        return self._before + self._after

    def press(self, key: str) -> None:
        before, after = self._before, self._after
        match key:
            case "left":
                before, after = before[:-1], before[-1:] + after
            case "right":
                before, after = before + after[:1], after[1:]
            case "home":
                before, after = "", self.text
            case "end":
                before, after = self.text, ""
            case "backspace":
                before = before[:-1]
            case "delete":
                after = after[1:]
            case "erase-line":
                before = ""
            case "erase-word":
                before = re.sub(r"(?<!\S)\S*\Z", "", before.rstrip())
            case _ if len(key) == 1:
                before += key
        self._before, self._after = before, after

    def shown(self, cells: int) -> tuple[str, int]:
        """Return the part around the cursor that starts within this many cells, and its column."""
        before, after = (
            inline(part).replace("\t", " ") for part in (self._before[-cells:], self._after[:cells])
        )
        while before and cell_len(before) >= cells:
            before = before[1:]
        return before + after, cell_len(before)
