"""An agent's transcript as a conversation. It reads what each coding client writes.

A journal may be someone else's, so a transcript is opened only if it lies in the run's folder.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import orjson
from msgspec import Struct

from flowtape._recorder.errors import InputError
from flowtape._recorder.reading import open_inside


class Turn(Struct, frozen=True):
    # user, agent, thinking, tool or output; or error, for why the file cannot be read.
    role: str
    text: str


class Transcript(Struct, frozen=True):
    path: str
    turns: list[Turn]


def read_transcript(
    folder: Path, name: str, wanted: Callable[[str], object] | None = None
) -> Transcript | None:
    """Return None for a file that is missing, or is not the run's own. `wanted` chooses lines."""
    try:
        with open_inside(folder, name) as lines:
            turns = [turn for line in filter(wanted, lines) for turn in _turns(line)]
            return Transcript(lines.name, turns)
    except InputError as error:
        return Transcript(str(folder / name), [Turn("error", str(error))])
    except (OSError, ValueError, RecursionError):
        return None


def without_arrows(output: str) -> str:
    """Claude Code starts each line that it reads with `N→`, which hides a multi-line secret."""
    return re.sub(r"(?m)^( *\d+)→", r"\1\t", output)


def _turns(line: str) -> Iterator[Turn]:
    try:
        event = orjson.loads(line)
    except orjson.JSONDecodeError:
        # The agent may be in the middle of writing it.
        return
    match event:
        case {"type": "user" | "assistant" as speaker, "message": {"content": content}}:
            for block in content if isinstance(content, list) else [content]:
                if turn := _claude_turn("user" if speaker == "user" else "agent", block):
                    yield turn
        case {"type": "item.completed", "item": item}:
            yield from _codex_turns(item)
        case {"sessionUpdate": "agent_message_chunk", "content": content}:
            yield Turn("agent", _text(content))
        case {"sessionUpdate": "agent_thought_chunk", "content": content}:
            yield Turn("thinking", _text(content))
        case {"sessionUpdate": "tool_call"}:
            yield from _acp_turns(event)


def _claude_turn(speaker: str, block: Any) -> Turn | None:
    match block:
        case str(text) | {"type": "text", "text": str(text)} if text:
            return Turn(speaker, text)
        case {"type": "thinking", "thinking": str(text)} if text:
            return Turn("thinking", text)
        case {"type": "tool_use", "name": str(name), "input": given}:
            return Turn("tool", f"{name} {_text(given)}")
        case {"type": "tool_result", "content": content}:
            parts = content if isinstance(content, list) else [content]
            return Turn("output", "\n".join(map(_text, parts)))
    return None


def _codex_turns(item: Any) -> Iterator[Turn]:
    match item:
        case {"type": "agent_message", "text": str(text)}:
            yield Turn("agent", text)
        case {"type": "reasoning", "text": str(text)}:
            yield Turn("thinking", text)
        case {"command": str(command), "aggregated_output": str(output)}:
            yield Turn("tool", command)
            yield Turn("output", output)
        case {"type": str(kind), **details}:
            yield Turn("tool", f"{kind} {_text(details)}")


def _acp_turns(tool: dict[str, Any]) -> Iterator[Turn]:
    given = (tool.get("kind"), tool.get("rawInput") or tool.get("title"))
    yield Turn("tool", " ".join(_text(each) for each in given if each))
    if isinstance(parts := tool.get("content"), list) and parts:
        blocks = (each.get("content", each) if isinstance(each, dict) else each for each in parts)
        yield Turn("output", "\n".join(map(_text, blocks)))


def _text(value: Any) -> str:
    match value:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": "image"}:
            return "(an image)"
    try:
        return orjson.dumps(value).decode()
    except orjson.JSONEncodeError:
        return "(too deeply nested to print)"
