"""Takes secrets, home folders, user names and email addresses out of text and JSON values.

It finds them as they are written, and inside Base64, hex and the escapes of URLs, HTML and JSON,
also one within another. An encoded word that holds one is hidden whole.
"""

import html
import json
import re
import unicodedata
from binascii import a2b_base64
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from flowtape._exporters.share.literals import folded, sub_in_lines
from flowtape._recorder.redaction import HIDDEN, redactor

HOME, USER, EMAIL = "~", "[user]", "[email]"
# Accounts that name nobody. As words they would spoil ordinary text, so only their homes go.
_GENERIC_ACCOUNTS = frozenset(
    [
        "admin",
        "agent",
        "app",
        "build",
        "builder",
        "claude",
        "codex",
        "dev",
        "developer",
        "docker",
        "ec2-user",
        "git",
        "guest",
        "home",
        "human",
        "jenkins",
        "nobody",
        "node",
        "python",
        "root",
        "runner",
        "sandbox",
        "test",
        "tester",
        "tmp",
        "ubuntu",
        "unknown",
        "user",
        "vscode",
        "work",
        "worker",
        "workspace",
    ]
)
# A shorter name also occurs inside ordinary words, so it is hidden only as a word.
_LONG_NAME = 6
_MOST_ENCODINGS = 3

# A path also starts after an escape, a terminal's colour code or a compiler's flag.
_PATH_START = (
    r"(?:(?<![\w.~-])|(?<=\\[nrt])|(?<=[\[;]\dm)|(?<=[\[;]\d\dm)|(?<=[\[;]\d{3}m)|(?<=\[[mK])"
    r"|(?<=(?<![\w.-])-[A-Za-z]))"
)
_MOUNT = r"/mnt/[a-z]|/cygdrive/[a-z]|/[a-z]|/Volumes/[\w -]{1,40}(?:/Data)?|/var|/usr|/export"
ANY_HOME = (
    rf"(?:{_PATH_START}(?:{_MOUNT})?/(?:home|Users)/|[A-Za-z]:\\+Users\\+"
    r"|\\wsl[$.\w]{1,10}\\+[\w.-]{1,40}\\+home\\+)"
    # On Windows the folder is often a full name.
    r"([\w$-]+(?:[.@][\w-]+)*(?:(?: [A-Z][\w-]*){1,2}(?=\\(?![nrt])|/))?)"
)
_OTHER_HOMES = (
    r"(?<![\w~])~[A-Za-z][\w.-]*(?=/)",
    # Claude Code's folder for a project.
    r"(?<![\w-])-(?:home|Users)-[A-Za-z0-9]+",
)
# Each match of those has one of these.
_HOME_SIGNS = ("home", "Users", "~")
_GIT_AUTHOR = r"(?<=: )(?:(?<=Author: )|(?<=-[Bb]y: ))[^\n<\[]{1,80}(?= <)"
_EMAIL = re.compile(r"(?<![\w.+-])[\w.+-]{1,64}+@(?:[^\W\d_][\w-]*+\.)+[A-Za-z]{2,}\b")
# Tools such as base64 and xxd break their output into lines.
_BASE64 = re.compile(r"(?:(?:[\w+/-]{60,}+\r?\n)++[\w+/-]*+|[\w+/-]{6,}+)=*", re.ASCII)
_HEX = re.compile(r"[0-9a-f]{8,}", re.IGNORECASE)
_ESCAPED_WORD = re.compile(r"""(?<![^\s"'<>])[^\s"'<>%\\&]*+[%\\&][^\s"'<>]*+""")
_ESCAPE_MARK = re.compile(r"[%\\&]")
_BACKSLASHED = re.compile(r"(?<!\\)\\++(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|(?=/))")
_TEXT = re.compile(r"[^\x00-\x08\x0e-\x1f\ufffd]{3,}")
_LONG_TEXT = 300
# A word of this length may go on in the next line.
_WRAPPED = 60
_BASE64_WORDS = re.sub(rb"[^\w+/=-]", b" ", bytes(range(256)))
_MOST_HARMLESS = 1 << 17
_URL_SAFE = str.maketrans("-_", "+/", "=\r\n")


class Scrubber:
    """`removed` counts what it has taken out, by kind."""

    def __init__(self, secrets: Iterable[str], homes: Iterable[str], users: Iterable[str]) -> None:
        self.removed: Counter[str] = Counter()
        known = set(secrets)
        # The redactor adds one more escaping to each, as in JSON that is quoted in JSON.
        self._redact = redactor({form for each in known for form in _escaped(each)})
        # It spares numbers in JSON text, to keep that valid. Here JSON is text like any other.
        numbers = [each for each in known if each.isdecimal() and len(each) >= 8]
        self._numbers = numbers and re.compile("|".join(numbers))
        homes, users = list(homes), list(users)
        self._homes = re.compile(_homes_pattern(homes))
        self._home_signs = {*_HOME_SIGNS, *(f for h in _own_homes(homes) for f in _forms_of(h))}
        self._names = re.compile("|".join([_GIT_AUTHOR, *_name_patterns(users)]))
        self._name_signs = [*map(_sign_of, ("author: ", "-by: ", *_own_names(users)))]
        self._short_encodes_any = lru_cache(1 << 16)(self._encodes_any_uncached)
        self._harmless: set[bytes] = set()

    def text(self, text: str) -> str:
        text = self._plain(text, self.removed)
        text = sub_in_lines(_ESCAPED_WORD, self._encoded_word, text, "%\\&")[0]
        return _BASE64.sub(self._encoded_word, text) if self._may_hold_base64(text) else text

    def value(self, value: Any) -> Any:
        """Scrub a JSON value, with its keys."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list | tuple):
            return type(value)(map(self.value, value))
        if isinstance(value, dict):
            scrubbed: dict[str, Any] = {}
            for key, item in value.items():
                name = self.text(key)
                # Two keys may have become the same.
                scrubbed[f"{name} {len(scrubbed)}" if name in scrubbed else name] = self.value(item)
            return scrubbed
        if type(value) is int and value >= 1000 and self._redact(str(value)) == HIDDEN:
            self.removed["secrets"] += 1
            return HIDDEN
        return value

    def _plain(self, text: str, removed: Counter[str]) -> str:
        if (redacted := self._redact(text)) != text:
            removed["secrets"] += max(1, redacted.count(HIDDEN) - text.count(HIDDEN))
        if self._numbers:
            redacted, count = self._numbers.subn(HIDDEN, redacted)
            removed["secrets"] += count
        redacted, count = sub_in_lines(self._homes, HOME, redacted, self._home_signs)
        removed["home_paths"] += count
        redacted, count = sub_in_lines(_EMAIL, EMAIL, redacted, "@")
        removed["email_addresses"] += count
        # The parts of a name may stand on two lines.
        lower = folded(redacted)
        if any(sign.search(lower) for sign in self._name_signs):
            redacted, count = self._names.subn(USER, redacted)
            removed["user_names"] += count
        return redacted

    def _may_hold_base64(self, text: str) -> bool:
        """Most words of a long text have been seen before, and the rest are looked at together."""
        if len(text) < _LONG_TEXT:
            return True
        words = set(text.encode(errors="replace").translate(_BASE64_WORDS).split()) - self._harmless
        short = [word for word in words if len(word) < _WRAPPED]
        found = set(_BASE64.findall(b" ".join(short).decode()))
        if len(short) < len(words):
            found.update(word for word in _BASE64.findall(text) if len(word) >= _WRAPPED)
            long = b" ".join(words.difference(short)).decode()
            found.update(_BASE64.findall(long))
        if self._any_encodes(found, _MOST_ENCODINGS):
            return True
        if len(self._harmless) > _MOST_HARMLESS:
            self._harmless.clear()
        self._harmless.update(short)
        return False

    def _any_encodes(self, words: Iterable[str], depth: int) -> bool:
        """True if one of them does, and at worst where two together look as if one did."""
        decoded = " \n".join(filter(None, ("\n".join(_decodings(word)) for word in words)))
        if self._plain(decoded, Counter()) != decoded:
            return True
        if not decoded or depth == 1:
            return False
        inner = {*_ESCAPED_WORD.findall(decoded), *_BASE64.findall(decoded)}
        return self._any_encodes(inner, depth - 1)

    def _encoded_word(self, found: re.Match[str]) -> str:
        if not self._encodes_any(found[0], _MOST_ENCODINGS):
            return found[0]
        self.removed["encoded"] += 1
        return HIDDEN

    def _encodes_any(self, word: str, depth: int) -> bool:
        """Short words recur. Long ones, such as images in base64, would fill the memory."""
        ask = self._short_encodes_any if len(word) < 200 else self._encodes_any_uncached
        return ask(word, depth)

    def _encodes_any_uncached(self, word: str, depth: int) -> bool:
        if not (decoded := "\n".join(_decodings(word))):
            return False
        if self._plain(decoded, Counter()) != decoded:
            return True
        inner = _ESCAPED_WORD.findall(decoded)
        return depth > 1 and any(
            self._encodes_any(each, depth - 1) for each in (*inner, *_BASE64.findall(decoded))
        )


def _decodings(word: str) -> Iterator[str]:
    """Yield what a word may stand for. Encoded text may begin anywhere in it."""
    if _ESCAPE_MARK.search(word):
        plain = _BACKSLASHED.sub(_unescaped, html.unescape(unquote(word)))
        yield from [plain] if plain != word else []
    elif not (word.isalpha() and word[1:].islower()):
        digits = word.translate(_URL_SAFE)
        padded, size = digits + "AAA", len(digits) + 3
        raw = [a2b_base64(padded[start : size - (size - start) % 4]) for start in range(4)]
        for run in _HEX.findall(digits):
            raw += (bytes.fromhex(each[: len(each) // 2 * 2]) for each in (run, run[1:]))
        for each in raw:
            # Windows writes UTF-16. Of either, only stretches of text are worth a look.
            for encoding in ("utf-8", "utf-16-le") if b"\0" in each.rstrip(b"\0") else ("utf-8",):
                yield from _TEXT.findall(each.decode(encoding, errors="replace"))


def _unescaped(found: re.Match[str]) -> str:
    code = found[1] or found[2]
    return chr(int(code, 16)) if code else ""


def _escaped(secret: str) -> tuple[str, ...]:
    return secret, json.dumps(secret)[1:-1], html.escape(secret)


def _spellings(names: Iterable[str]) -> list[str]:
    """macOS writes an accented letter as two characters. The longest comes first."""
    forms = {unicodedata.normalize(form, name) for name in names for form in ("NFC", "NFD")}
    return sorted(forms, key=len, reverse=True)


def _own_homes(homes: Iterable[str]) -> list[str]:
    return _spellings(each.rstrip("/") for each in homes if each.strip("/"))


def _forms_of(home: str) -> tuple[str, str]:
    """Claude Code names a project's folder after its path, in the second way."""
    return home, re.sub(r"[^A-Za-z0-9]", "-", home)


def _homes_pattern(homes: Iterable[str]) -> str:
    patterns, firsts = [], "/\\~-"
    for home in _own_homes(homes):
        firsts += home[0]
        # One such as /root may also be the end of another path.
        start = "" if home.count("/") > 1 else _PATH_START
        for form in _forms_of(home):
            patterns.append(rf"{start}{re.escape(form)}(?![A-Za-z0-9])")
    # Trying them only where a path or a drive can begin is many times as fast.
    return rf"(?=[{re.escape(firsts)}]|.:)(?:{'|'.join([*patterns, ANY_HOME, *_OTHER_HOMES])})"


def _own_names(users: Iterable[str]) -> list[str]:
    return _spellings(each for each in users if each and each.lower() not in _GENERIC_ACCOUNTS)


def _sign_of(name: str) -> re.Pattern[str]:
    """Return a quick pattern that a folded text matches wherever it has this name."""
    parts = (
        r"[^\0-\x7f]" if not each.isascii() else each if each.isalnum() else "."
        for each in folded(name)
    )
    return re.compile("".join(parts), re.DOTALL)


def _name_patterns(users: Iterable[str]) -> Iterator[str]:
    users = set(users)
    for name in _spellings(each for each in users if 0 < len(each) <= 2):
        # Too short to hide as a word, but here it is a login: in a shell's prompt, or in `ls -l`.
        yield rf"(?<![\w.-]){re.escape(name)}(?:(?=@\w)| +{re.escape(name)}\b)"
    for name in _spellings(
        each for each in users if len(each) > 2 and each.lower() not in _GENERIC_ACCOUNTS
    ):
        # In a file's name, `ann.lee` may be `ann-lee`.
        pattern = r"(?i:" + r"[\W_]".join(map(re.escape, re.split(r"[ ._-]", name))) + ")"
        if len(name) >= _LONG_NAME:
            yield pattern
        else:
            start = r"(?<![A-Za-z])|(?<=\\[nrt])|(?<=%2[Ff])|(?<=[a-z])(?=[A-Z])"
            yield rf"(?={pattern})(?:{start}){pattern}(?![a-z])"
