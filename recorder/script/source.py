"""A workflow script, read and ready for a host. Reading never runs any of it."""

from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from flowtape._recorder import limits
from flowtape._recorder.errors import ScriptError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.keys import content_id
from flowtape._recorder.reading import read_utf8
from flowtape._recorder.script.bundled_helpers import with_helpers
from flowtape._recorder.text import text_width
from flowtape._recorder.values import well_formed

SUFFIXES: dict[str, ev.Language] = {".js": "javascript", ".mjs": "javascript", ".py": "python"}
EXCERPT_WIDTH = 100

# The line and byte column, from 1, at which something starts, and those at which it ends.
Span = tuple[int, int, int, int]


class Script(Struct, frozen=True):
    """`body` is what the host runs: `text`, less whatever it must not see, on the same lines."""

    ref: ev.ScriptRef
    text: str
    body: str
    meta: dict[str, Any]
    # Where each agent(...) stands, for an engine that reports only some place inside a call.
    calls: tuple[Span, ...] = ()


class InvalidScript(ScriptError):
    """A script that cannot be launched, and the place that is at fault."""

    def __init__(
        self, message: str, position: ev.Position, text: str, *, in_meta: bool = False
    ) -> None:
        self.in_meta = in_meta
        self.failure = ev.Failure(kind="syntax", message=message, position=position)
        self.text = text
        super().__init__(locate(self.failure, text))


def read_script(path: Path) -> Script:
    """Read a script file. A BOM and CRLF line endings make no difference."""
    try:
        text = read_utf8(path, limits.SCRIPT_BYTES)
    except OSError as error:
        raise ScriptError(f"Cannot read the script {path}: {error.strerror}.") from None
    language = language_of(path)
    whole = with_helpers(text) if language == "javascript" else text
    return parse_script(whole, well_formed(str(path.absolute())), language)


def language_of(path: Path) -> ev.Language:
    return SUFFIXES.get(path.suffix.lower(), "javascript")


def parse_script(text: str, path: str, language: ev.Language) -> Script:
    """Check a script's `meta` and its top-level form. The host finds other syntax errors."""
    source = text.encode()
    if len(source) > limits.SCRIPT_BYTES:
        raise ScriptError(
            f"{path} is larger than {limits.SCRIPT_BYTES >> 20} MiB. Pass its data with --args."
        )
    meta, body, position, calls = import_module(f"{__package__}.{language}.meta").split(text, path)
    for field in ("name", "description"):
        if not isinstance(meta.get(field), str) or not meta[field].strip():
            message = f"meta needs a `{field}` that is a non-empty string"
            raise InvalidScript(message, position, text, in_meta=True)
    ref = ev.ScriptRef(
        name=meta["name"],
        description=meta["description"],
        path=path,
        source=content_id(source),
        language=language,
        phases=_phase_titles(meta.get("phases")),
    )
    return Script(ref, text, body, meta, calls)


def recorded_script(ref: ev.ScriptRef, sources: dict[str, str]) -> Script:
    """Return a script as a journal holds it."""
    return parse_script(sources[ref.source], ref.path, ref.language)


def suffix_of(ref: ev.ScriptRef) -> str:
    """By its language, since a recorded path may be anything."""
    return next(suffix for suffix, language in SUFFIXES.items() if language == ref.language)


def renamed(script: Script, name: str) -> str:
    """Return a script's text with another meta.name, and nothing else changed."""
    if name == script.ref.name:
        return script.text
    dialect = import_module(f"{__package__}.{script.ref.language}.meta")
    (start, end), source = dialect.name_span(script.text, script.ref.path), script.text.encode()
    return (source[:start] + msgspec.json.encode(name) + source[end:]).decode()


def source_line(text: str, line: int) -> str:
    lines = text.split("\n", min(line, len(text)) if line > 0 else 0)
    return lines[line - 1] if 0 < line <= len(lines) else ""


def locate(failure: ev.Failure, text: str) -> str:
    """Return `file:line:column: message`, then the source line with a caret under the column."""
    if not (position := failure.position):
        return failure.message
    start = max(0, position.column - 1 - EXCERPT_WIDTH * 3 // 4)
    line = source_line(text, position.line)[start : start + EXCERPT_WIDTH].replace("\t", " ")
    gutter = f"  {position.line} | "
    caret = " " * (len(gutter) + text_width(line[: position.column - 1 - start])) + "^"
    where = f"{position.file}:{position.line}:{position.column}"
    return f"{where}: {failure.message}\n{gutter}{line}\n{caret}"


def _phase_titles(phases: Any) -> tuple[str, ...]:
    entries = phases if isinstance(phases, list) else []
    titles = (entry.get("title") if isinstance(entry, dict) else entry for entry in entries)
    return tuple(title for title in titles if isinstance(title, str))
