"""What `--transcripts` adds to a copy: agents' conversations, and both sides of their edits.

Only whole messages and text files are taken. A stream's pieces may split a secret in two, and
nothing can be found in an image or another binary file.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import orjson
from msgspec import Struct

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.reading import open_inside
from flowtape._recorder.workspace.contents import RunContents

# The fields that are kept of each kind of block in a message.
_BLOCKS = {
    "text": ("text",),
    "thinking": ("thinking",),
    "tool_use": ("id", "name", "input"),
    "tool_result": ("tool_use_id", "is_error"),
    "image": (),
}
# And of an ACP agent's update. Despite their names, its chunks were joined before they were stored.
_UPDATE = ("sessionUpdate", "kind", "title", "rawInput", "content")


class Attachments(Struct, frozen=True):
    """As they are stored, not yet scrubbed. Each is under the name that the journal has for it."""

    folder: Path
    # How many rows each has. They repeat every prompt and result, so they stay on disk.
    transcripts: dict[str, int] = {}
    # Of the edited files that are text, which stay there too.
    versions: set[str] = set()

    def text(self, version: str) -> str | None:
        return _text(self.folder, version) if version in self.versions else None

    def rows(self, transcript: str) -> Iterator[Any]:
        """The same rows each time, though a live agent adds more."""
        return islice(_rows(self.folder, transcript), self.transcripts[transcript])


def attachments_of(recording: Recording) -> Attachments:
    found = Attachments(recording.path)
    for event in recording.events:
        if isinstance(event, ev.TryStarted) and event.transcript:
            if rows := sum(1 for _ in _rows(recording.path, event.transcript)):
                found.transcripts[event.transcript] = rows
        elif isinstance(event, ev.SnapshotTaken):
            # A change that no call made is the user's own work, and no part of a patch.
            edits = (change for change in event.changes if change.calls)
            for version in {each for edit in edits for each in (edit.old, edit.new) if each}:
                if _text(recording.path, version) is not None:
                    found.versions.add(version)
    return found


def _text(folder: Path, version: str) -> str | None:
    content = RunContents(folder, read_only=True).get(version)
    with suppress(UnicodeDecodeError):
        return None if content is None or b"\0" in content else content.decode()
    return None


def _rows(folder: Path, name: str) -> Iterator[Any]:
    with suppress(OSError, ValueError, RecursionError), open_inside(folder, name) as lines:
        yield from filter(None, map(_row, lines))


def _row(line: str) -> Any:
    with suppress(orjson.JSONDecodeError, orjson.JSONEncodeError):
        # orjson refuses to write what is nested too deeply to be scrubbed.
        orjson.dumps(row := orjson.loads(line))
        match row:
            case {"type": "user" | "assistant" as speaker, "message": {"content": content}}:
                return {"type": speaker, "message": {"content": _content(content)}}
            case {"type": "item.completed", "item": dict(item)}:
                return {"type": "item.completed", "item": _without_images(item)}
            case {"sessionUpdate": "agent_message_chunk" | "agent_thought_chunk" | "tool_call"}:
                return {name: _without_images(row[name]) for name in _UPDATE if name in row}
    return None


def _content(content: Any) -> Any:
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    blocks = []
    for block in content:
        match block:
            case str():
                blocks.append({"type": "text", "text": block})
            case {"type": str(kind)} if kind in _BLOCKS:
                kept = {name: block[name] for name in ("type", *_BLOCKS[kind]) if name in block}
                inner = {"content": _content(block.get("content"))} if kind == "tool_result" else {}
                blocks.append(kept | inner)
    return blocks


def _without_images(value: Any) -> Any:
    match value:
        case {"type": "image" | "audio" as kind}:
            return {"type": kind}
        case {"blob": str(), "uri": uri}:
            return {"uri": uri}
        case dict():
            return {name: _without_images(item) for name, item in value.items()}
        case list():
            return list(map(_without_images, value))
    return value
