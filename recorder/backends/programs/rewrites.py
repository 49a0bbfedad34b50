"""Works out what an edit tool makes of a file, from what the client says that it does.

A snapshot only shows that a file has changed, and the user may have had a part in that. A rewrite
says "this tool turns that version into this one". It is true whenever the file was looked at, so a
look that comes too early or too late can cost a proof, and cannot give a false one.
"""

import os
import re
from codecs import BOM_UTF16_LE
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from flowtape._recorder.journal.events import Rewrite
from flowtape._recorder.workspace.versions import LARGEST_KEPT, read_version, version_of

# None is no file.
Text = str | None
_BOM = "\ufeff"
_HUNK = re.compile(r"^@@ -(\d{1,9})(,\d+)? \+(\d{1,9})(,\d+)? @@.*\n((?:[-+ \\].*\n?)*)", re.M)
_LINE = re.compile(r".*\n|.+")


class Replaced(NamedTuple):
    """A part of the file, or all of it, gave way to other text: once, or wherever it was."""

    old: str
    new: str

    def after(self, text: Text) -> Iterator[Text]:
        if not self.old:
            yield from () if text else (self.new, self.new or None)
        elif text and self.old in text:
            is_small = text.count(self.old) * len(self.new) <= LARGEST_KEPT
            # Claude Code removes a line's end along with its text.
            for old in (self.old, *[f"{self.old}\n"] * (not self.new)):
                yield from (
                    text.replace(old, self.new, count) for count in (1, -1 if is_small else 1)
                )
            yield from [None] * (text == self.old and not self.new)

    def before(self, text: Text) -> Iterator[Text]:
        return Replaced(self.new, self.old).after(text)


class Patched(NamedTuple):
    """A unified diff, which must fit where it says. OpenCode strips its lines' common indent."""

    diff: str
    moved_to: str | None = None

    def after(self, text: Text) -> Iterator[Text]:
        return self._applied(text, "-", "+")

    def before(self, text: Text) -> Iterator[Text]:
        return self._applied(text, "+", "-")

    def _applied(self, text: Text, goes: str, comes: str) -> Iterator[Text]:
        if text is None:
            return
        lines = _LINE.findall(text)
        for hunk in reversed(list(_HUNK.finditer(self.diff))):
            # A backslash says that the line before it has no end.
            marked = re.findall(r"^([-+ ])(.*)(?:\n\\.*|(\n))", hunk[5], re.MULTILINE)
            old = [line + end for mark, line, end in marked if mark != comes]
            start = int(hunk[1 if goes == "-" else 3]) - bool(old)
            there = lines[start : start + len(old)]
            pairs = [pair for pair in zip(there, old, strict=False) if "".join(pair).strip()]
            indent = pairs[0][0].removesuffix(pairs[0][1]) if pairs else ""
            if len(there) < len(old) or indent.strip() or any(a != indent + b for a, b in pairs):
                return
            kept, new = iter(there), []
            for mark, line, end in marked:
                if mark == comes:
                    new.append(indent * bool(line.strip()) + line + end)
                elif (own := next(kept)) and mark != goes:
                    new.append(own)
            lines[start : start + len(old)] = new
        yield "".join(lines)


class Written(NamedTuple):
    """The file was given this content, whatever it had. Only a look tells what that was."""

    content: str

    def after(self, text: Text) -> Iterator[Text]:
        yield self.content

    def before(self, text: Text) -> Iterator[Text]:
        yield from ()


Claim = Replaced | Patched | Written


class _File(NamedTuple):
    """`kind` is the first letter of a version."""

    text: Text
    kind: str = "f"
    encoding: str = "utf-8"

    @property
    def version(self) -> str | None:
        if self.text is None:
            return None
        return version_of(self.kind, self.text.encode(self.encoding, "surrogateescape"))


class Rewrites:
    """Those of one tool call."""

    def __init__(self) -> None:
        # By path, the different states in which the file was found, the first first.
        self._seen: dict[str, dict[_File, None]] = {}
        self._found: dict[Rewrite, None] = {}

    def look(self, path: str) -> None:
        seen = self._seen.setdefault(os.path.normpath(path), {})
        with suppress(OSError, ValueError):
            seen[_read(path)] = None

    def looking_at(self, paths: Iterable[str]) -> "Rewrites":
        """Return a tool's own, which takes over the looks at its files and has another."""
        own = Rewrites()
        for path in map(os.path.normpath, paths):
            own._seen[path] = self._seen.pop(path, {})
            own.look(path)
        return own

    def add(self, claims: Iterable[tuple[str, Claim]]) -> tuple[Rewrite, ...]:
        """Look at these files again, and return all that is known so far."""
        for path, claim in claims:
            # JSON can hold text that no file does.
            with suppress(UnicodeError):
                self._found |= dict.fromkeys(self._of(os.path.normpath(path), claim))
        return tuple(each for each in self._found if each[0] != each[1])

    def _of(self, path: str, claim: Claim) -> Iterator[Rewrite]:
        target = os.path.normpath((isinstance(claim, Patched) and claim.moved_to) or path)
        for each in {path, target}:
            self.look(each)
        olds = list(self._seen[path])
        # A client that does not wait for flowtape may have been quicker than the first look.
        olds += (old for new in self._seen[target] for old in _carried(new, claim, back=True))
        if isinstance(claim, Written) and [each.text for each in olds[:1]] == [claim.content]:
            olds.append(_File(None))
        for old in dict.fromkeys(olds):
            for new in _carried(old, claim):
                if target == path:
                    yield old.version, new.version
                else:
                    yield from ((old.version, None), (None, new.version))


def _read(path: str) -> _File:
    try:
        place = os.fsencode(os.path.realpath(path))
        status = os.lstat(place)
    except (FileNotFoundError, NotADirectoryError):
        return _File(None)
    version, content = read_version(place, status) if status.st_size <= LARGEST_KEPT else ("", None)
    if not version or content is None:
        raise ValueError(path)
    encoding = "utf-16-le" if content.startswith(BOM_UTF16_LE) else "utf-8"
    return _File(content.decode(encoding, "surrogateescape"), version[0], encoding)


def _carried(file: _File, claim: Claim, *, back: bool = False) -> Iterator[_File]:
    """Clients report text as it is, or without a file's BOM and CRs, which they then put back."""
    step, text = claim.before if back else claim.after, file.text
    results = set(step(text))
    if text and (plain := text.removeprefix(_BOM).replace("\r\n", "\n")) != text:
        bom = _BOM * text.startswith(_BOM)
        endings = set(re.findall(r"\r?\n", text)) or {"\n"}
        for each in filter(None, (*results, *step(plain), *step(bom + plain))):
            bare = each.removeprefix(_BOM).replace("\r\n", "\n")
            results.update(bom + bare.replace("\n", ending) for ending in endings)
    ordered = sorted(results, key=lambda each: (each is None, each))
    return (file._replace(text=each) for each in ordered)
