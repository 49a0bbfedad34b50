"""Keeps credentials out of errors, transcripts, journalled settings and whatever is passed on.

A secret is known by where it stands (a variable, a URL, a command's flag) or by its shape.
"""

import json
import os
import re
import shlex
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from urllib.parse import quote, quote_plus, unquote, unquote_plus

from msgspec.structs import replace

from flowtape._recorder.settings import Settings

Redact = Callable[[str], str]

HIDDEN = "[hidden]"
# A secret shorter than this also occurs inside ordinary words, so it is hidden only as a word.
SHORT_SECRET = 8
# A longer token is also known by this much of its start, since a label may have cut it short.
_LONG = 16
_TOKEN = re.compile(r"[\w+/=-]+")


def _word_start(literal: str) -> str:
    """Match a text at the start of a word, which in JSON may follow the letter of an escape."""
    return rf"{literal}(?:(?<!\w{literal})|(?<=\\[nrt]{literal}))"


_SECRET_WORD = (
    r"(?:KEY|TOKEN|SECRETS?|PASSW(?:OR)?D|PASSPHRASE|CREDENTIALS?|HEADERS|AUTHORIZATION|COOKIE"
    r"|(?<![a-z])(?:PASS|PAT|AUTH|BEARER)|(?<=_)PWD)"
)
_SECRET_NAME = re.compile(rf"{_SECRET_WORD}(?:[_-]|$)", re.IGNORECASE)
_ENDS_AS_SECRET = re.compile(rf"{_SECRET_WORD}$", re.IGNORECASE)
# Each starts with a literal, which lets `re` skip through other text several times faster.
# What stands before an empty group, (), is kept. A text that lacks the first item has no match.
_SECRET_SHAPES = (
    ("sk-", _word_start("sk-") + r"(?:(?:ant|proj|svcacct|admin|or)-[\w*-]{16,}|[A-Za-z0-9]{32,})"),
    ("sk_live_", r"sk_live_\w{16,}"),
    ("_", r"gh[pousr]_[A-Za-z0-9]{20,}"),
    ("github_pat_", r"github_pat_\w{20,}"),
    ("glpat-", r"glpat-[\w-]{20,}"),
    ("gsk_", r"gsk_[A-Za-z0-9]{40,}"),
    ("hf_", r"hf_[A-Za-z0-9]{30,}"),
    ("npm_", r"npm_[A-Za-z0-9]{30,}"),
    ("xox", r"xox[abeprs]-[\w-]{16,}"),
    ("IA", r"A[KS]IA[A-Z0-9]{16}\b"),
    ("AIza", r"AIza[\w-]{35}"),
    ("eyJ", _word_start("eyJ") + r"(?<!-eyJ)[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,}"),
    ("-----BEGIN ", r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----()(?:[\w+/=\s]|\\+[nr]){40,}"),
    ("Bearer ", r"Bearer ()(?=[\w.~+/-]{0,200}\d)[\w.~+/-]{16,}=*"),
    ("://", r"""://()[^\s/@:"\\]*:[^\s/@"\\]+(?=@)"""),
    *(
        (
            mark,
            rf"[{mark}](?i:[\w-]{{0,30}}(?:key|token|secret|password|signature|sig))="
            r"()[\w.~%+/-]{8,}",
        )
        for mark in "?&"
    ),
)
# In a shorter text, one pattern for everything is quicker than a look for each literal.
_LONG_TEXT = 300
# Unlike urlsplit, it takes any text, and a password may hold a character that should be escaped.
_URL = re.compile(
    r"(?P<scheme>[a-z][\w+.-]{0,30}://)(?:(?P<login>[^/?#]*|[^/?#:]*:(?!\d+[/?#]).*)@)?"
    r"(?P<host>[^/?#]*)(?P<path>[^?#]*)\??(?P<query>[^#]*)#?(?P<fragment>.*)",
    re.IGNORECASE | re.DOTALL,
)
# Any other part of a path may be a gateway's token.
_PLAIN_SEGMENT = re.compile(
    r"|v\d+(?:alpha|beta)?\d?|api|openai|anthropic|inference|messages|responses|chat|completions"
    r"|models|otel|otlp|opentelemetry|public|insert|traces|metrics|logs"
)
# A flag, or a bare name such as that in `-o api_key VALUE`.
_OPTION_NAME = re.compile(r"-.*|\w(?=.*[_.-].)[\w.-]+")
AUTH_SCHEME = r"(?:(?:Bearer|Basic|Token) ++)?"
_JSON_FIELD = re.compile(rf'"([\w-]+)" *: *"{AUTH_SCHEME}([^"]+)"')
_TOKEN_IN_HOST = re.compile(r"(?<![a-z0-9])(?=[a-z]*\d)[a-z0-9]{20,}", re.IGNORECASE)


def redactor(secrets: Iterable[str], shapes: Iterable[str] = ()) -> Redact:
    """Return a function that hides these secrets, and text that has the shape of one.

    It also finds a secret inside a JSON string, and the JSON stays valid.
    """
    forms = {form for each in secrets if each.strip() for form in _forms(each)}
    known = ((form[:_LONG], _pattern(form)) for form in sorted(forms, key=len, reverse=True))
    choices = [*known, *_SECRET_SHAPES, *(("", shape) for shape in shapes)]
    compiled = lru_cache(len(choices) + 256)(re.compile)
    everything = "|".join(pattern for _, pattern in choices)

    def hidden(found: re.Match[str]) -> str:
        mark = found.lastindex
        kept = found.start(mark) - found.start() if mark and not found[mark] else 0
        return found[0][:kept] + HIDDEN

    def redact(text: str) -> str:
        wanted = everything
        if len(text) >= _LONG_TEXT:
            # Leaving out the choices that match nowhere changes nothing but the time.
            likely = (pattern for literal, pattern in choices if _has(text, literal))
            wanted = "|".join(each for each in likely if compiled(each).search(text))
        return compiled(wanted).sub(hidden, text) if wanted else text

    return redact


def _has(text: str, literal: str) -> bool:
    """Finding one character is many times as fast as finding several, and a sign is often rare."""
    return literal[-1:] in text and literal in text


def redactor_for(environment: Mapping[str, str], *settings: Settings) -> Redact:
    """Return the redactor of all that is known to be secret here."""
    return redactor(known_secrets(environment, *settings))


def known_secrets(environment: Mapping[str, str], *settings: Settings) -> Iterator[str]:
    yield from secrets_in_environment(environment)
    for each in settings:
        yield from secrets_in_command(each.command or "")
        yield from (secret for url in each.endpoints.values() for secret in secrets_in_url(url))


def for_journal(settings: Settings, environment: Mapping[str, str]) -> Settings:
    """Return settings as they may be stored."""
    if not (settings.command or settings.endpoints or settings.allow_tools or settings.allow_exec):
        return settings
    redact = redactor_for(environment, settings)
    return replace(
        settings,
        command=settings.command and redact(settings.command),
        endpoints={name: stored_endpoint(name, url) for name, url in settings.endpoints.items()},
        allow_tools=tuple(map(redact, settings.allow_tools)),
        allow_exec=tuple(map(redact, settings.allow_exec)),
    )


def stored_endpoint(backend: str, url: str) -> str:
    """Return a base URL, or if it may hold a secret, the variable in which a resume must get it."""
    variable = f"${backend.upper()}_BASE_URL"
    # That is how a resume marks a URL that it took from the journal.
    url = url.removeprefix(f"{variable}=")
    return url if url.isascii() and without_secrets(url) == url else variable


def secrets_in_environment(environment: Mapping[str, str]) -> Iterator[str]:
    for name, text in environment.items():
        value = text.strip()
        if url := _URL.fullmatch(value):
            # The path of any other URL is more likely a repository's or a database's name.
            whole = re.search("BASE_URL|ENDPOINT|WEBHOOK", name) or _ENDS_AS_SECRET.search(name)
            yield from filter(is_distinct, secrets_in_url(value) if whole else _logins(url))
        elif name == "FLOWTAPE_COMMAND":
            yield from secrets_in_command(value)
        elif _is_secret(name, value):
            yield value
            # A program may print one line of a key, one header of a list or one field of JSON.
            if "\n" in value or value.startswith("{") or name.upper().endswith("HEADERS"):
                words = re.findall(r"[\w.~+/-]{8,}", unquote(value))
                yield from (word for word in words if looks_random(word))
                yield from filter(is_distinct, _header_values(name, value))


def secrets_in_url(url: str) -> Iterator[str]:
    """Yield each part of a URL that may be secret, as a server or a proxy may echo it."""
    if not (parts := _URL.fullmatch(url.strip())):
        return
    yield from _logins(parts)
    yield from _TOKEN_IN_HOST.findall(parts["host"])
    segments = parts["path"].split("/")
    if odd := [index for index, each in enumerate(segments) if not _PLAIN_SEGMENT.fullmatch(each)]:
        path = "/".join(segments[odd[0] : odd[-1] + 1])
        # A short word alone is left, or "/gateway/v1" would spoil "502 Bad gateway".
        found = [path, *(segments[index] for index in odd)]
        yield from (form for each in found if is_distinct(each) for form in (each, unquote(each)))
    for part in (parts["query"], parts["fragment"]):
        yield part
        for field in part.split("&"):
            name, equals, value = field.partition("=")
            if not equals or _SECRET_NAME.search(name) or len(value) >= SHORT_SECRET:
                yield from (value or name, unquote_plus(value or name))


def secrets_in_command(command: str) -> Iterator[str]:
    """Yield what a command line has after `--token`, in `API_KEY=`, in a header or in a URL."""
    words = command.split()
    with suppress(ValueError):
        words = shlex.split(command)
    # `--header=VALUE` means what `--header VALUE` does.
    joined = (word.partition("=")[::2] for word in words if word[:1] == "-" and "=" in word)
    for before, word in (*pairwise(["", *words]), *joined):
        for name, value in _JSON_FIELD.findall(word):
            yield from _literal(name, value) if _ENDS_AS_SECRET.search(name) else ()
        if before in ("-u", "--user") and ":" in word:
            yield word.partition(":")[2]
        elif _OPTION_NAME.fullmatch(before) and _ENDS_AS_SECRET.search(before) and word[:1] != "-":
            yield from _literal(before, word)
        elif named := re.fullmatch(rf"([\w.-]+)(?:=|: *){AUTH_SCHEME}(\S+)", word):
            yield from _literal(*named.groups()) if _ENDS_AS_SECRET.search(named[1]) else ()
        if len(word.split()) > 1 and word != command:
            # It may be a command itself, as after `sh -c`.
            yield from secrets_in_command(word)
        elif url := _URL.search(word):
            yield from secrets_in_url(url[0])


def without_secrets(url: str) -> str:
    """Return a URL as it may be shown: without login, query and fragment, or a token elsewhere."""
    if not (parts := _URL.fullmatch(url.strip())):
        return HIDDEN
    path = (each if _PLAIN_SEGMENT.fullmatch(each) else HIDDEN for each in parts["path"].split("/"))
    return parts["scheme"] + _TOKEN_IN_HOST.sub(HIDDEN, parts["host"]) + "/".join(path)


def _forms(secret: str) -> Iterator[str]:
    yield secret
    yield from (json.dumps(secret, ensure_ascii=only)[1:-1] for only in (False, True))
    with suppress(UnicodeError):
        yield from (quote(secret, safe=""), quote_plus(secret))
        if len(secret) >= SHORT_SECRET:
            yield b64encode(secret.encode()).decode()


def _pattern(form: str) -> str:
    text = re.escape(form)
    if form.isdecimal():
        # Not as a number in JSON, which would no longer be valid.
        return rf'{text}(?<![\w.]{text})(?<!":{text})(?!\w)'
    if len(form) < SHORT_SECRET:
        return rf"{_word_start(text)}(?!\w)"
    if len(form) > _LONG and _TOKEN.fullmatch(form):
        return rf"{text}|{re.escape(form[:_LONG])}[\w+/=-]*"
    return text


def _is_secret(name: str, value: str) -> bool:
    """Tell a secret from a setting about one, such as SSH_KEY_FILE or TOKEN_LIMIT."""
    if not _SECRET_NAME.search(name) or (value.startswith("/") and os.path.exists(value)):
        return False
    if value.isdecimal() and len(value) < SHORT_SECRET:
        return False
    if _ENDS_AS_SECRET.search(name):
        return is_distinct(value)
    return len(value) >= SHORT_SECRET and not re.match(r"~?/|\d+$", value)


def is_distinct(value: str) -> bool:
    """Whether hiding it would leave ordinary text alone."""
    return len(value) >= SHORT_SECRET or (len(value) >= 4 and not value.isalpha())


def looks_random(word: str) -> bool:
    return any(map(str.isdigit, word)) or len(word) >= 32


def _literal(name: str, value: str) -> Iterator[str]:
    if not value.startswith("$") and value != HIDDEN and _is_secret(name, value):
        yield value


def _header_values(name: str, text: str) -> Iterator[str]:
    if name.upper().endswith("HEADERS"):
        for header, value in re.findall(r"(?<![\w-])([\w-]+)[=:] *([^,\n]+)", text):
            if _SECRET_NAME.search(header):
                yield unquote(value).strip().rpartition(" ")[2]


def _logins(url: re.Match[str]) -> Iterator[str]:
    user, colon, password = (url["login"] or "").partition(":")
    if user or password:
        # Beside a password, a short name such as `postgres` is no secret.
        for each in (password, user) if not colon or looks_random(user) else (password,):
            yield from (each, unquote(each))
        with suppress(UnicodeError):
            yield b64encode(f"{unquote(user)}:{unquote(password)}".encode()).decode()
