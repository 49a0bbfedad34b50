"""Finds the values that a run's own text labels as secrets, as in `PASSWORD=...`."""

import re
from collections.abc import Iterator
from itertools import pairwise

from flowtape._exporters.share.literals import folded, lines_with
from flowtape._recorder.redaction import AUTH_SCHEME, SHORT_SECRET, is_distinct, looks_random


def _compiled(*places: tuple[str, str]) -> list[tuple[list[str], re.Pattern[str]]]:
    flags = re.IGNORECASE | re.MULTILINE
    return [(words.split(), re.compile(place, flags)) for words, place in places]


# In a run's own text, a name must say more than a variable's does: most keys there are no secret.
_LABEL_WORDS = ("key", "token", "secret", "pass", "pwd", "credential", "authorization", "cookie")
_LABEL = re.compile(
    r"(?:(?i:(?:api|access|secret|private|auth|license|encryption|signing|master)[_-]?key"
    r"|token|secret|passw(?:or)?d|passphrase|credentials?|authorization|cookie|secrets|passwords)"
    r"|_KEY|_PASS|_PWD)$"
)
_LABELLED = re.compile(
    r"""(?<![\w-])(?=[\w-]{0,80}?(?i:""" + "|".join(_LABEL_WORDS) + r"""))"""
    r"""(?P<name>[\w-]{3,80}+)(?=\\*["']?(?P<sign>[ \t]*[:=][ \t]*| is | )"""
    r"""(?:\\*(?P<quote>["'`])""" + AUTH_SCHEME + r"""(?P<quoted>[^\n]{1,500}?)\\*(?P=quote)"""
    r"""|(?P<scheme>(?:Bearer|Basic|Token) +)?(?P<bare>[^\s"'`\\,;(){}\[\]<>]{1,2000}+)"""
    r"""(?![(\[])))"""
)
# Where a program or a file's format has a password. Each has one group, which is the password,
# and is tried only on text that has one of the words before it.
_PASSWORD_PLACES = _compiled(
    ("curl", r"""\bcurl\b[^\n]{0,300}? (?:-u ?|--user[ =])["']?[^\s:]{1,80}:([^\s"']+)"""),
    ("mysql mariadb", r"""\b(?:mysql|mariadb)\w*\b[^\n]{0,300}? (?-i:-p)["']?([^\s"']+)"""),
    ("sshpass", r"""\bsshpass -p ?["']?([^\s"']+)"""),
    ("password", r"\blogin\s+\S{1,80}\s+password\s+(\S+)"),
    ("pwd= password=", r";\s?(?:pwd|password)=([^\s;]+)"),
)
# These lie within one line that has a label word.
_PASSWORD_LINES = _compiled(
    ("</", r"(?:password|secret|token|api_?key)>([^\s<>]+)</"),
    # A line of a settings file.
    (
        "password passphrase secret",
        r"(?:password|passphrase|secret)[ \t]{0,40}[:=][ \t]{0,40}([\w!@#%^&*+/=-]{1,200}+)\r?$",
    ),
)
_TELLING_WORDS = (*_LABEL_WORDS, "curl", "mysql", "mariadb")
_COOKIES = re.compile(r"""cookie: ([^\n"']+)""", re.IGNORECASE)
_TERMINAL_STYLE = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_PLACEHOLDER = re.compile(
    r"[$<{%\[~*]|\.?/|\w+://|(?:process|os|self|this)\."
    r"|(?:required|optional|undefined|redacted|password|true|false)$",
    re.IGNORECASE,
)


def secrets_in_value(value: object) -> Iterator[str]:
    """Yield what a JSON value labels as a secret: by a key, or in text such as `PASSWORD=...`."""
    if isinstance(value, str):
        yield from _secrets_in_text(_TERMINAL_STYLE.sub("", value))
    elif isinstance(value, dict):
        # As Kubernetes and many APIs list variables and headers.
        named = [(value.get("name"), value.get("value"))]
        for name, item in (*value.items(), *named):
            yield from _secrets_under(name, item) if isinstance(name, str) else ()
        for name, item in value.items():
            yield from secrets_in_value(name)
            yield from secrets_in_value(item)
    elif isinstance(value, list | tuple):
        for before, item in pairwise([None, *value]):
            if isinstance(before, str) and before.startswith("--"):
                yield from _secrets_under(before, item)
            yield from secrets_in_value(item)


def _secrets_under(name: str, item: object) -> Iterator[str]:
    if type(item) in (str, int):
        text = re.sub(f"^{AUTH_SCHEME}", "", str(item))
        yield from [text] if _is_labelled_secret(name, text) else []
    elif isinstance(item, list | dict) and _LABEL.search(name):
        # Plain words are left, as they may be a user's name or a schema's keywords.
        for each in item.values() if isinstance(item, dict) else item:
            yield from _secrets_under(name, each) if _is_random_word(each) else ()


def _is_random_word(value: object) -> bool:
    return isinstance(value, str) and " " not in value and looks_random(value)


def _secrets_in_text(value: str) -> Iterator[str]:
    if not any(map((lower := value.casefold()).__contains__, _TELLING_WORDS)):
        return
    lines = lines_with(lower if value.isascii() else folded(value), _LABEL_WORDS)
    labelled_lines = "\n".join(value[start:end] for start, end in lines)
    for found in _LABELLED.finditer(labelled_lines):
        name, text = found["name"], found["quoted"] or found["bare"].rstrip(".:!?")
        # Elsewhere a bare word is more likely a variable, a type or the rest of a sentence.
        is_setting = found["sign"] == "=" and (name.isupper() or "password" in name)
        is_literal = found["quoted"] or found["scheme"] or is_setting or looks_random(text)
        is_labelled = found["sign"] != " " or name.startswith("--")
        if is_labelled and is_literal and _is_labelled_secret(name, text):
            yield text
    for places, searched in ((_PASSWORD_PLACES, value), (_PASSWORD_LINES, labelled_lines)):
        for words, place in places:
            passwords = place.findall(searched) if any(word in lower for word in words) else ()
            yield from (each for each in passwords if _is_labelled_secret("password", each))
    for cookies in _COOKIES.findall(labelled_lines):
        yield from filter(looks_random, re.findall(r"=([^\s;]{12,})", cookies))


def _is_labelled_secret(name: str, text: str) -> bool:
    if not _LABEL.search(name) or _PLACEHOLDER.match(text) or not is_distinct(text):
        return False
    is_password = "pass" in name.lower()
    return is_password or not (" " in text or (text.isdecimal() and len(text) < SHORT_SECRET))
