"""A tool call as the agent has described it so far, and what it does with files."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from flowtape._recorder.backends.programs.event_stream import Event
from flowtape._recorder.backends.programs.rewrites import Claim, Replaced, Rewrites, Written
from flowtape._recorder.journal.events import Access
from flowtape._recorder.workspace.shell import ShellUse, analyse

READING = ("read", "search", "list")
EDITING = ("edit", "delete", "move")
# The protocol's kinds, and a profile's `list` and `web_search`, by the names that --allow-tools
# and disallowedTools have for them.
NAMES = {
    **dict.fromkeys(EDITING, "Edit"),
    "execute": "Bash",
    "read": "Read",
    "search": "Grep",
    "list": "Glob",
    "fetch": "WebFetch",
    "web_search": "WebSearch",
    "think": "Think",
}


@dataclass
class ToolCall:
    fields: Event
    cwd: str
    # From the profile. It outranks the agent's own word.
    known_kind: str | None = None
    approved: bool = False
    transcribed: bool = False
    # How the journal last had it described.
    reported: object = None
    rewrites: Rewrites = field(default_factory=Rewrites)

    def update(self, fields: Event) -> None:
        self.fields |= {name: value for name, value in fields.items() if value not in (None, [])}

    @property
    def kind(self) -> str:
        return self.known_kind or str(self.fields.get("kind"))

    @property
    def name(self) -> str:
        return NAMES.get(self.kind, "Tool")

    @property
    def title(self) -> str:
        return str(self.fields.get("title") or "")

    @property
    def given(self) -> Event:
        return given if isinstance(given := self.fields.get("rawInput"), dict) else {}

    @property
    def command(self) -> str | None:
        """A title is for people, and may be a command's summary, so it is never taken for one."""
        command = self.given.get("command")
        return command if self.kind == "execute" and isinstance(command, str) else None

    @property
    def paths(self) -> tuple[str, ...]:
        diffs = [each for each in self.fields.get("content", ()) if each.get("type") == "diff"]
        named = (each["path"] for each in (*self.fields.get("locations", ()), *diffs))
        return tuple(dict.fromkeys(str(Path(self.cwd, path)) for path in named))

    @property
    def claims(self) -> Iterator[tuple[str, Claim]]:
        """A diff has whole files from Gemini CLI, and may have only a part from OpenCode."""
        for each in self.fields.get("content", ()):
            match each:
                case {"type": "diff", "path": str(path), "newText": str(new)}:
                    yield str(Path(self.cwd, path)), Replaced(str(each.get("oldText") or ""), new)
        if isinstance(content := self.given.get("content"), str):
            yield from ((path, Written(content)) for path in self.paths)

    @property
    def output(self) -> str:
        blocks = (each.get("content") or {} for each in self.fields.get("content", ()))
        return "\n".join(str(block.get("text", "")) for block in blocks)

    @property
    def subject(self) -> str:
        if self.kind in ("read", *EDITING) and self.paths:
            return " ".join(self.paths)
        return self.command or str(self.given.get("pattern") or self.title)

    @property
    def use(self) -> ShellUse:
        if self.command is not None:
            # A command's one location is its folder.
            return analyse(self.command, self.paths[0] if len(self.paths) == 1 else None)
        reads = self.kind in NAMES and self.kind not in ("execute", *EDITING)
        return ShellUse(self._access(tuple(map(os.path.normpath, self.paths))), not reads, None)

    def _access(self, paths: tuple[str, ...]) -> Access:
        match self.kind:
            case "read" if paths:
                return Access(read=paths, listed=tuple(filter(os.path.isdir, paths)))
            case "edit" if paths:
                return Access(read=paths, edited=paths)
            case "search":
                return Access(searched=paths or (self.cwd,))
            case "list":
                return Access(listed=paths or (self.cwd,))
            case "fetch" | "web_search":
                return Access(network=True)
            case "think":
                return Access()
        return Access(everything=True, network=self.kind not in ("read", *EDITING))
