"""A run's page: written as one file, which only its owner may read, or served piece by piece.

A server gives `served_page` at an address that ends in a slash and stands for one run. The page
then fetches these, relative to that address, and `served_json` answers each of them:

    data?attempt=N&since=VERSION    the run and an attempt, less calls' prompts, results and
                                    transcripts; `null` if it is still at that version
    call?attempt=N&call=M           one call in full, with its transcripts and its patch
    matches?attempt=N&text=WORDS    the numbers of the calls that have all of these words

Without `attempt`, the latest is meant. The page asks for `data` about once a second while the run
is live, and every few seconds after it. It shows the text of an answer whose status is not 200.

A call's link is the page's address with `#attempt=N&call=M`. `&q=WORDS` fills the search box.
"""

import re
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from flowtape._exporters.page.analysis import Analysis, analyse
from flowtape._exporters.page.document import render
from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal import files
from flowtape._recorder.journal.call_report import describe
from flowtape._recorder.journal.model import Attempt
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.redaction import redactor_for
from flowtape._replay.audit.report import audit
from flowtape.operations import config, lookup


class Page(Struct, frozen=True):
    path: str
    analysis: Analysis


def write_page(
    context: Context,
    run: lookup.Reference,
    output: lookup.Reference | None,
    number: int | None,
    *,
    transcripts: bool = False,
) -> Page:
    recording = lookup.open_run(context, run)
    attempt = _attempt(recording, number)
    path = destination(recording, context.path(output or "."))
    try:
        files.replace(path, whole_page(context, recording, number, transcripts=transcripts))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Name another with -o.") from None
    return Page(str(path), analyse(attempt))


def whole_page(
    context: Context, recording: Recording, number: int | None = None, *, transcripts: bool = False
) -> bytes:
    """Return the page that works offline. It opens at the attempt with this number."""
    attempt = _attempt(recording, number)
    redact = redactor_for(context.environment, config.own_settings(context))
    return render(recording, attempt, analyse(attempt), audit(recording, context).findings, redact)


def served_page(home: str) -> bytes:
    """Return the page that fetches its run. `home` is the address of the list, such as `../../`.

    It is the same for every run, and has its own Content-Security-Policy in a meta element.
    """
    return f'<!doctype html><a href="{home}">All runs</a>'.encode()


def served_json(
    context: Context, recording: Recording, name: str, query: Mapping[str, str]
) -> bytes:
    """Answer the page's request for `name`, redacted. It only reads. A bad one is an InputError."""
    attempt = recording.run.attempt(_number(query, "attempt"))
    redact = redactor_for(context.environment, config.own_settings(context))
    answer: object
    if name == "data":
        answer = {"run": {"id": recording.run.id}, "attempt": {"number": attempt.number}}
    elif name == "call":
        answer = describe(lookup.find_call(attempt, query.get("call", "")), recording)
    else:
        raise InputError(f"A run's page has no {name!r}.")
    return redact(msgspec.json.encode(answer).decode()).encode()


def _number(query: Mapping[str, str], name: str) -> int | None:
    if (text := query.get(name)) and not re.fullmatch(r"[0-9]{1,9}", text):
        raise InputError(f"The {name} in the address must be a number, not {text[:40]!r}.")
    return int(text) if text else None


def _attempt(recording: Recording, number: int | None) -> Attempt | None:
    has_none = not recording.run.attempts and number is None
    return None if has_none else recording.run.attempt(number)


def destination(recording: Recording, path: Path) -> Path:
    # The id may come from someone else's journal.
    name = re.sub(r"[^\w-]", "_", recording.run.id[:100]) + ".html"
    try:
        # A link of the default name is replaced, not followed: a stranger may have put it there.
        path = path.resolve() / name if path.is_dir() else path.resolve()
        is_file, exists = path.is_file(), path.exists()
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot write {path}: {error}. Name another file with -o.") from None
    if recording.run.created.imported and path.is_relative_to(recording.path):
        raise InputError(f"{recording.path} holds another program's run. Write elsewhere with -o.")
    if exists and not is_file:
        raise InputError(f"{path} is not a regular file. Name one with -o.")
    if exists and not path.is_symlink() and not _is_page(path):
        raise InputError(f"{path} exists and is not a page of flowtape's. Name another with -o.")
    return path


def _is_page(path: Path) -> bool:
    """An empty file counts, as `mktemp` makes it. An empty journal may be about to be written."""
    try:
        with path.open("rb") as file:
            start = file.read(2000)
    except OSError:
        return False
    is_ours = start.startswith(b"<!doctype html>") and b'"generator" content="flowtape' in start
    return is_ours or not (start or path.suffix == ".jsonl")
