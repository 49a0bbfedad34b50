"""Which files a call's result depends on: those that its tools saw, or that its author declared.

Whatever is not understood depends on the whole tree. Paths are relative to the recorded folder.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any, Literal

from msgspec import Struct

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Call
from flowtape._recorder.journal.views.pattern import Pattern

# How a call depends on a file, from the surest to the least sure.
Use = Literal["edited", "read", "declared", "instructions", "searched", "listed", "tree"]
# A change to a file that was used in one of these ways is a change to what the call was about.
NAMED: tuple[Use, ...] = ("edited", "read", "declared")

# The clients load these unasked, from the working folder and above each file that they read. Saved
# workflows are no instructions, and an agent's definition is part of its call's key.
_INSTRUCTIONS = re.compile(
    r"(?P<folder>(?:.*/)?)(?:(?:CLAUDE|AGENTS|GEMINI)(?:\.local|\.override)?\.md"
    r"|\.(?:claude/(?!workflows/|agents/|worktrees/)|agents/|codex/).+)",
    re.DOTALL,
)


class Inputs(Struct, kw_only=True):
    read: set[str] = set()
    edited: set[str] = set()
    listed: set[str] = set()
    searched: set[str] = set()
    instructions: set[str] = set()
    # The call's `inputs` option, which replaces all that was seen but instructions and edits.
    declared: tuple[str, ...] | None = None
    # What made it depend on the whole tree, such as a command.
    widened_by: str | None = None
    network: bool = False
    # The folder that a client which loads instruction files worked in.
    client_folder: str | None = None

    @property
    def named(self) -> set[str]:
        return self.read | self.edited | self.instructions

    @property
    def outside(self) -> "Inputs":
        """What it only read, beyond its folder. No worktree has a copy of that."""
        paths = {path for path in self.named - self.edited if path.startswith("/")}
        return Inputs(read=paths & self.read, instructions=paths & self.instructions)

    @property
    def is_broad(self) -> bool:
        """Whether it depends on files that it did not name one by one."""
        return bool(self.widened_by or self.listed or self.searched or self.declared)

    def use_of(self, path: str, *, unlisted: bool = False) -> Use | None:
        """An `unlisted` file, such as an ignored one, counts only if named or declared."""
        if path in self.edited:
            return "edited"
        if path in self.read:
            return "read"
        if path in self.instructions:
            return "instructions"
        if path == ev.GIT:
            return "tree" if self.widened_by else None
        if self.declared and pattern_of(self.declared).fullmatch(path):
            return "declared"
        if unlisted:
            return None
        if self._would_be_loaded(path):
            return "instructions"
        if self.widened_by:
            return "tree"
        if not self.searched.isdisjoint(places := {path, *folders_above(path)}):
            return "searched"
        return None if self.listed.isdisjoint(places) else "listed"

    def _would_be_loaded(self, path: str) -> bool:
        if self.client_folder is None or not (found := _INSTRUCTIONS.fullmatch(path)):
            return False
        visited = (f"{self.client_folder}/", *self.read, *self.edited)
        return any(each.startswith(found["folder"]) for each in visited)


def inputs_of(call: Call, cwd: str, declared: Any = None) -> Inputs:
    """`cwd` is the run's folder within the recorded one. `declared` overrides the call's option."""
    inputs = Inputs()
    for what, access in _accesses(call):
        inputs.read.update(access.read)
        inputs.edited.update(access.edited)
        inputs.listed.update(access.listed)
        inputs.searched.update(access.searched)
        inputs.instructions.update(access.instructions)
        inputs.network |= access.network
        inputs.widened_by = inputs.widened_by or (what if access.everything else None)
    if any(each.started.tools == "reported" for each in call.all_tries):
        inputs.client_folder = cwd
    globs = call.made.options.get("inputs") if declared is None else declared
    if isinstance(globs, list) and all(isinstance(each, str) for each in globs):
        paths = [_joined(cwd, each) for each in globs]
        inputs.declared, inputs.read = tuple(paths), set(paths)
        inputs.listed, inputs.searched, inputs.widened_by = set(), set(), None
    return inputs


def access_of(call: Call) -> ev.Access:
    """Return all that a call's tools did with files, as if one tool had done it."""
    accesses = [access for _, access in _accesses(call)]
    paths: dict[str, Any] = {
        name: tuple(sorted({path for access in accesses for path in getattr(access, name)}))
        for name in ("read", "listed", "searched", "edited", "instructions")
    }
    return ev.Access(
        **paths,
        everything=any(each.everything for each in accesses),
        network=any(each.network for each in accesses),
    )


def is_instructions(path: str) -> bool:
    return bool(_INSTRUCTIONS.fullmatch(path))


def folders_above(path: str) -> Iterator[str]:
    """Yield a path's folders, up to the recorded one, which is ""."""
    while path:
        yield (path := path.rpartition("/")[0])


def _accesses(call: Call) -> Iterator[tuple[str, ev.Access]]:
    everything = ev.Access(everything=True)
    for try_ in call.all_tries:
        backend = f"the {try_.started.backend} backend"
        if try_.started.tools == "unknown":
            yield backend, everything
        yield from ((backend, access) for access in try_.reads)
        for tool in try_.tools.values():
            if tool.access or tool.state != "denied" or tool.writes:
                yield f"{tool.name} {tool.summary or ''}".strip(), tool.access or everything


def _joined(cwd: str, glob: str) -> str:
    parts = [] if glob.startswith("/") or not cwd else cwd.split("/")
    for part in glob.split("/"):
        if part == ".." and parts:
            parts.pop()
        elif part not in ("", "."):
            parts.append(part)
    return "/" * glob.startswith("/") + "/".join(parts)


@cache
def pattern_of(globs: tuple[str, ...]) -> Pattern:
    return Pattern(globs)
