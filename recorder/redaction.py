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
from itertools import pairwise
from urllib.parse import quote, quote_plus, unquote, unquote_plus

from msgspec.structs import replace

from flowtape._recorder.settings import Settings

Redact = Callable[[str], str]

HIDDEN = "[hidden]"
# A secret shorter than this also occurs inside ordinary words, so it is hidden only as a word.
_SHORT = 8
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
# What stands before an empty group, (), is kept.
_SECRET_SHAPES = (
    _word_start("sk-") + r"(?:(?:ant|proj|svcacct|admin|or)-[\w*-]{16,}|[A-Za-z0-9]{32,})",
    r"sk_live_\w{16,}",
    r"gh[pousr]_[A-Za-z0-9]{20,}",
    r"github_pat_\w{20,}",
    r"glpat-[\w-]{20,}",
    r"gsk_[A-Za-z0-9]{40,}",
    r"hf_[A-Za-z0-9]{30,}",
    r"npm_[A-Za-z0-9]{30,}",
    r"xox[abeprs]-[\w-]{16,}",
    r"A[KS]IA[A-Z0-9]{16}\b",
    r"AIza[\w-]{35}",
    _word_start("eyJ") + r"(?<!-eyJ)[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,}",
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----()(?:[\w+/=\s]|\\+[nr]){40,}",
    r"Bearer ()(?=[\w.~+/-]{0,200}\d)[\w.~+/-]{16,}=*",
    r"""://()[^\s/@:"\\]*:[^\s/@"\\]+(?=@)""",
    *(
        rf"{mark}(?i:[\w-]{{0,30}}(?:key|token|secret|password|signature|sig))=()[\w.~%+/-]{{8,}}"
        for mark in (r"\?", "&")
    ),
)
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
_SCHEME = r"(?:(?:Bearer|Basic|Token) ++)?"
_JSON_FIELD = re.compile(rf'"([\w-]+)" *: *"{_SCHEME}([^"]+)"')
_TOKEN_IN_HOST = re.compile(r"(?<![a-z0-9])(?=[a-z]*\d)[a-z0-9]{20,}", re.IGNORECASE)
# In a run's own text, a name must say more than a variable's does: most keys there are no secret.
_LABEL_WORD = re.compile(
    r"key|token|secret|pass|pwd|credential|authorization|cookie", re.IGNORECASE
)
_LABEL = re.compile(
    r"(?:(?i:(?:api|access|secret|private|auth|license|encryption|signing|master)[_-]?key"
    r"|token|secret|passw(?:or)?d|passphrase|credentials?|authorization|cookie|secrets|passwords)"
    r"|_KEY|_PASS|_PWD)$"
)
_LABELLED = re.compile(
    r"""(?<![\w-])(?=[\w-]{0,80}?(?i:""" + _LABEL_WORD.pattern + r"""))"""
    r"""(?P<name>[\w-]{3,80}+)(?=\\*["']?(?P<sign>[ \t]*[:=][ \t]*| is | )"""
    r"""(?:\\*(?P<quote>["'`])""" + _SCHEME + r"""(?P<quoted>[^\n]{1,500}?)\\*(?P=quote)"""
    r"""|(?P<scheme>(?:Bearer|Basic|Token) +)?(?P<bare>[^\s"'`\\,;(){}\[\]<>]{1,2000}+)"""
    r"""(?![(\[])))"""
)
# Where a program or a file's format has a password. Each has one group, which is the password,
# and is tried only on text that has one of the words before it.
_PASSWORD_PLACES = tuple(
    (words.split(), re.compile(place, re.IGNORECASE | re.MULTILINE))
    for words, place in (
        ("curl", r"""\bcurl\b[^\n]{0,300}? (?:-u ?|--user[ =])["']?[^\s:]{1,80}:([^\s"']+)"""),
        ("mysql mariadb", r"""\b(?:mysql|mariadb)\w*\b[^\n]{0,300}? (?-i:-p)["']?([^\s"']+)"""),
        ("sshpass", r"""\bsshpass -p ?["']?([^\s"']+)"""),
        ("password", r"\blogin\s+\S{1,80}\s+password\s+(\S+)"),
        ("</", r"(?:password|secret|token|api_?key)>([^\s<>]+)</"),
        ("pwd= password=", r";\s?(?:pwd|password)=([^\s;]+)"),
        # A line of a settings file.
        (
            "password passphrase secret",
            r"(?:password|passphrase|secret)[ \t]{0,40}[:=][ \t]{0,40}"
            r"([\w!@#%^&*+/=-]{1,200}+)\r?$",
        ),
    )
)
_MAY_HOLD_SECRET = re.compile(f"{_LABEL_WORD.pattern}|curl|mysql|mariadb")
_COOKIES = re.compile(r"""cookie: ([^\n"']+)""", re.IGNORECASE)
_TERMINAL_STYLE = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_PLACEHOLDER = re.compile(
    r"[$<{%\[~*]|\.?/|\w+://|(?:process|os|self|this)\."
    r"|(?:required|optional|undefined|redacted|password|true|false)$",
    re.IGNORECASE,
)


def redactor(secrets: Iterable[str], shapes: Iterable[str] = ()) -> Redact:
    """Return a function that hides these secrets, and text that has the shape of one.

    It also finds a secret inside a JSON string, and the JSON stays valid.
    """
    forms = {form for each in secrets if each.strip() for form in _forms(each)}
    patterns = map(_pattern, sorted(forms, key=len, reverse=True))
    pattern = re.compile("|".join([*patterns, *_SECRET_SHAPES, *shapes]))

    def hidden(found: re.Match[str]) -> str:
        mark = found.lastindex
        kept = found.start(mark) - found.start() if mark and not found[mark] else 0
        return found[0][:kept] + HIDDEN

    return lambda text: pattern.sub(hidden, text)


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
            yield from filter(_is_distinct, secrets_in_url(value) if whole else _logins(url))
        elif name == "FLOWTAPE_COMMAND":
            yield from secrets_in_command(value)
        elif _is_secret(name, value):
            yield value
            # A program may print one line of a key, one header of a list or one field of JSON.
            if "\n" in value or value.startswith("{") or name.upper().endswith("HEADERS"):
                words = re.findall(r"[\w.~+/-]{8,}", unquote(value))
                yield from (word for word in words if _looks_random(word))
                yield from filter(_is_distinct, _header_values(name, value))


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
        yield from (form for each in found if _is_distinct(each) for form in (each, unquote(each)))
    for part in (parts["query"], parts["fragment"]):
        yield part
        for field in part.split("&"):
            name, equals, value = field.partition("=")
            if not equals or _SECRET_NAME.search(name) or len(value) >= _SHORT:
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
        elif named := re.fullmatch(rf"([\w.-]+)(?:=|: *){_SCHEME}(\S+)", word):
            yield from _literal(*named.groups()) if _ENDS_AS_SECRET.search(named[1]) else ()
        if len(word.split()) > 1 and word != command:
            # It may be a command itself, as after `sh -c`.
            yield from secrets_in_command(word)
        elif url := _URL.search(word):
            yield from secrets_in_url(url[0])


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
        text = re.sub(f"^{_SCHEME}", "", str(item))
        yield from [text] if _is_labelled_secret(name, text) else []
    elif isinstance(item, list | dict) and _LABEL.search(name):
        # Plain words are left, as they may be a user's name or a schema's keywords.
        for each in item.values() if isinstance(item, dict) else item:
            yield from _secrets_under(name, each) if _is_random_word(each) else ()


def _is_random_word(value: object) -> bool:
    return isinstance(value, str) and " " not in value and _looks_random(value)


def _secrets_in_text(value: str) -> Iterator[str]:
    if not _MAY_HOLD_SECRET.search(lower := value.casefold()):
        return
    labelled_lines = "\n".join(filter(_LABEL_WORD.search, value.split("\n")))
    for found in _LABELLED.finditer(labelled_lines):
        name, text = found["name"], found["quoted"] or found["bare"].rstrip(".:!?")
        # Elsewhere a bare word is more likely a variable, a type or the rest of a sentence.
        is_setting = found["sign"] == "=" and (name.isupper() or "password" in name)
        is_literal = found["quoted"] or found["scheme"] or is_setting or _looks_random(text)
        is_labelled = found["sign"] != " " or name.startswith("--")
        if is_labelled and is_literal and _is_labelled_secret(name, text):
            yield text
    for words, place in _PASSWORD_PLACES:
        passwords = place.findall(value) if any(word in lower for word in words) else ()
        yield from (each for each in passwords if _is_labelled_secret("password", each))
    for cookies in _COOKIES.findall(value):
        yield from filter(_looks_random, re.findall(r"=([^\s;]{12,})", cookies))


def _is_labelled_secret(name: str, text: str) -> bool:
    if not _LABEL.search(name) or _PLACEHOLDER.match(text) or not _is_distinct(text):
        return False
    is_password = "pass" in name.lower()
    return is_password or not (" " in text or (text.isdecimal() and len(text) < _SHORT))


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
        if len(secret) >= _SHORT:
            yield b64encode(secret.encode()).decode()


def _pattern(form: str) -> str:
    text = re.escape(form)
    if form.isdecimal():
        # Not as a number in JSON, which would no longer be valid.
        return rf'{text}(?<![\w.]{text})(?<!":{text})(?!\w)'
    if len(form) < _SHORT:
        return rf"{_word_start(text)}(?!\w)"
    if len(form) > _LONG and _TOKEN.fullmatch(form):
        return rf"{text}|{re.escape(form[:_LONG])}[\w+/=-]*"
    return text


def _is_secret(name: str, value: str) -> bool:
    """Tell a secret from a setting about one, such as SSH_KEY_FILE or TOKEN_LIMIT."""
    if not _SECRET_NAME.search(name) or (value.startswith("/") and os.path.exists(value)):
        return False
    if value.isdecimal() and len(value) < _SHORT:
        return False
    if _ENDS_AS_SECRET.search(name):
        return _is_distinct(value)
    return len(value) >= _SHORT and not re.match(r"~?/|\d+$", value)


def _is_distinct(value: str) -> bool:
    """Whether hiding it would leave ordinary text alone."""
    return len(value) >= _SHORT or (len(value) >= 4 and not value.isalpha())


def _looks_random(word: str) -> bool:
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
        for each in (password, user) if not colon or _looks_random(user) else (password,):
            yield from (each, unquote(each))
        with suppress(UnicodeError):
            yield b64encode(f"{unquote(user)}:{unquote(password)}".encode()).decode()
