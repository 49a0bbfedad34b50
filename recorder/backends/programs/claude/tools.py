"""What each of the client's tools does with files."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flowtape._recorder.backends.messages import EDIT_TOOLS, READ_ONLY_TOOLS
from flowtape._recorder.backends.programs.rewrites import Claim, Patched, Replaced, Written
from flowtape._recorder.journal.events import Access
from flowtape._recorder.workspace.shell import ShellUse, analyse

_WITHOUT_FILES = ("ToolSearch", "TodoWrite", "TaskCreate", "TaskGet", "TaskList", "TaskUpdate")
# The fields with an edit's old and new text.
_TEXTS = (
    ("old_string", "new_string"),
    ("oldString", "newString"),
    ("originalFile", "content"),
    ("original_file", "updated_file"),
)
_WILDCARD = re.compile(r"[*?\[{]")


def use_of(name: str, given: Any, cwd: str, home: Path) -> ShellUse:
    """Describe a tool call from its input. `cwd` is where the agent's shell stands."""
    fields = given if isinstance(given, dict) else {}
    if name == "Bash" and isinstance(command := fields.get("command"), str):
        return analyse(command, cwd)
    return ShellUse(_access(name, fields, cwd, home), name not in READ_ONLY_TOOLS, cwd)


def claims_in(said: Any) -> Iterator[Claim]:
    """Yield what an edit tool does, given its input or its result.

    The result has the text that was really matched. Its `structuredPatch` has spaces for tabs,
    but alone shows that the new text was given the file's curly quotes.
    """
    for old, new in _TEXTS if isinstance(said, dict) else ():
        if isinstance(said.get(old), str) and isinstance(said.get(new), str):
            yield Replaced(said[old], said[new])
    match said:
        case {"type": "create", "content": str(content)}:
            yield Replaced("", content)
        case {"file_path": _, "content": str(content)}:
            yield Written(content)
        case {"oldString": _, "structuredPatch": list(hunks)}:
            yield Patched("".join(map(_hunk_text, hunks)))


def _hunk_text(hunk: Any) -> str:
    match hunk:
        case {"oldStart": int(old), "newStart": int(new), "lines": list(lines)}:
            return f"@@ -{old} +{new} @@\n" + "".join(f"{line}\n" for line in lines)
    return ""


def _access(name: str, fields: dict[str, Any], cwd: str, home: Path) -> Access:
    def absolute(path: Any) -> str:
        text = re.sub(r"^~(?=/|$)", lambda _: str(home), str(path or "").strip())
        return os.path.normpath(Path(cwd, text))

    file = fields.get("file_path") or fields.get("notebook_path")
    if name == "Read" and file:
        return Access(read=(absolute(file),))
    if name in EDIT_TOOLS and file:
        return Access(read=(absolute(file),), edited=(absolute(file),))
    if name == "Grep":
        return Access(searched=(absolute(fields.get("path")),))
    if name == "Glob" and ".." not in (pattern := str(fields.get("pattern"))):
        # An absolute pattern brings its own folder.
        fixed = _WILDCARD.split(pattern)[0].rpartition("/")[0] or "/"
        return Access(listed=(absolute(fixed if pattern[:1] in "/~" else fields.get("path")),))
    if name in ("WebFetch", "WebSearch"):
        return Access(network=True)
    if name in _WITHOUT_FILES:
        return Access()
    return Access(everything=True, network="mcp" in name.lower())
