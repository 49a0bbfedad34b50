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
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import msgspec
from msgspec import Struct

from flowtape._exporters import usage
from flowtape._exporters.page.analysis import Analysis, analyse
from flowtape._exporters.page.detail import calls_data, matching_calls
from flowtape._exporters.page.document import render, render_served
from flowtape._exporters.page.overview import attempt_data, run_data, version_of
from flowtape._exporters.page.source import Patch, Reports, Source, Why
from flowtape._recorder.backends.programs.transcripts import read_transcript, without_arrows
from flowtape._recorder.context import Context
from flowtape._recorder.errors import FlowtapeError, InputError
from flowtape._recorder.journal.model import Attempt, Call, CallRef
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage import files
from flowtape._recorder.journal.views.call_report import is_live
from flowtape._recorder.journal.views.summary import summarise
from flowtape._recorder.platform.clock import now
from flowtape._replay.audit.reasons import Decision
from flowtape.operations import lookup
from flowtape.operations.reports.audit import audit_with_prices
from flowtape.operations.reports.later_prices import prices_for
from flowtape.operations.settings import config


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
    until = now() if attempt and is_live(recording, attempt) else None
    try:
        files.replace(path, whole_page(context, recording, number, transcripts=transcripts))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Name another with -o.") from None
    return Page(str(path), analyse(attempt, until))


def whole_page(
    context: Context, recording: Recording, number: int | None = None, *, transcripts: bool = False
) -> Iterator[bytes]:
    """Yield the page that works offline. It opens at the attempt with this number."""
    source = _source(context, recording, transcripts)
    return render(source, _attempt(recording, number), _reports(context, source))


def served_page(home: str) -> bytes:
    """Return the page that fetches its run. `home` is the address of the list, such as `../../`.

    It is the same for every run, and has its own Content-Security-Policy in a meta element.
    """
    return render_served(home)


def served_json(
    context: Context, recording: Recording, name: str, query: Mapping[str, str]
) -> bytes:
    """Answer the page's request for `name`, redacted. It only reads. A bad one is an InputError."""
    number, source = number_in(query, "attempt"), _source(context, recording, transcripts=True)
    if name == "data":
        # A live run's times move on even while its journal stands still.
        if query.get("since") == version_of(recording) and recording.status != "running":
            return b"null"
        attempt, reports = _attempt(recording, number), _reports(context, source)
        shown = attempt_data(source, attempt, reports) if attempt else None
        return source.encode({"run": run_data(source, reports), "attempt": shown})
    attempt = recording.run.attempt(number)
    if name == "call":
        (data,) = calls_data(source, [lookup.find_call(attempt, query.get("call", ""))])
        return source.encode(data)
    if name == "matches":
        return msgspec.json.encode(matching_calls(source, attempt, query.get("text", "")))
    raise InputError(f"A run's page has no {name[:40]!r}.")


def _source(context: Context, recording: Recording, transcripts: bool) -> Source:
    return Source(
        recording=recording,
        redact=config.redactor(context, recording.run),
        price=partial(usage.priced, prices=prices_for(context, recording.run)),
        transcripts=transcripts,
        patches_of=partial(_patches, context, recording),
        turns_of=partial(_turns, recording),
    )


def _reports(context: Context, source: Source) -> Reports:
    audited = audit_with_prices(context, source.recording)
    reasons = {
        CallRef(each.attempt, each.call): Why(_reason(source, each), each.cause)
        for each in audited.calls
        if each.attempt > 1 and each.decision != "reused"
    }
    runs, prices = [summarise(source.recording)], prices_for(context, source.recording.run)
    by_phase, by_model = (usage.report(runs, by, prices) for by in ("phase", "model"))
    return Reports(
        findings=audited.findings,
        reasons=reasons,
        waste=audited.waste,
        usage=by_model.total.spent,
        by_phase=[(row.names["phase"], row.spent, row.saved) for row in by_phase.rows],
        by_model=[(row.names["model"], row.spent, row.saved) for row in by_model.rows],
    )


def _reason(source: Source, decision: Decision) -> str:
    """A change is quoted from where it begins, which may be in the middle of a secret."""
    if decision.cause and decision.reason in ("prompt-changed", "option-changed"):
        run = source.recording.run
        calls = map(run.call, (decision.cause, CallRef(decision.attempt, decision.call)))
        asked = msgspec.json.encode(
            [(each.prompt, run.options_of(each)) for each in calls]
        ).decode()
        if source.redact(asked) != asked:
            return f"{decision.reason.replace('-', ' ')} (not quoted, as the call holds a secret)"
    return decision.why


def _turns(recording: Recording, name: str) -> list[tuple[str, str]] | None:
    if not (transcript := read_transcript(recording.path, name)):
        return None
    return [(turn.role, without_arrows(turn.text)) for turn in transcript.turns]


def _patches(context: Context, recording: Recording, calls: Sequence[Call]) -> Iterator[Patch]:
    from flowtape.operations.edits.changes import patches_of_calls

    done = 0
    try:
        for patch, warnings in patches_of_calls(context, recording, calls):
            yield Patch(patch.decode(errors="replace"), warnings)
            done += 1
    except (FlowtapeError, OSError) as error:
        if len(left := calls[done:]) == 1:
            yield Patch("", [f"The patch could not be made: {error}"])
        elif left:
            # One call's fault should cost no other call its patch.
            yield from _patches(context, recording, left[: len(left) // 2])
            yield from _patches(context, recording, left[len(left) // 2 :])


def number_in(query: Mapping[str, str], name: str) -> int | None:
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
