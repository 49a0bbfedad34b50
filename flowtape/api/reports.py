"""Reading, replaying, comparing and finding runs."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime, tzinfo
from itertools import islice
from typing import TYPE_CHECKING

from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape._recorder.platform.blocking import blocking
from flowtape.operations import lookup
from flowtape.operations.lookup import Reference
from flowtape.results import Run, result_of

if TYPE_CHECKING:
    from flowtape._recorder.account import Tags
    from flowtape._recorder.journal.storage.search import Match
    from flowtape._replay.audit.report import Audit
    from flowtape._replay.compare.diff import Diff
    from flowtape._replay.replayer import Replay
    from flowtape.operations.reports.page import Page
    from flowtape.operations.reports.runs import Entry
    from flowtape.operations.reports.usage import Usage


def load(run: Reference) -> Run:
    """Read a run. None of its code is executed."""
    from flowtape.operations.reports.later_prices import open_priced

    return result_of(open_priced(Context.current(), run))


async def replay_async(
    run: Reference,
    *,
    script: Reference | None = None,
    attempt: int | None = None,
    trust: bool = False,
) -> Replay:
    """Run a recording again offline, with its own script or an edited one, and compare."""
    from flowtape.operations.reports.replay import replay

    return await replay(Context.current(), run, script, attempt, trust)


replay = blocking(replay_async)


def audit(run: Reference, *, head: str | None = None) -> Audit:
    """Check a run's hash chain and keys, say why each call ran, and find wasted money."""
    from flowtape.operations.reports.audit import audit_with_prices

    context = Context.current()
    return audit_with_prices(context, lookup.open_run(context, run, damaged=True), head)


def diff(old: Reference, new: Reference) -> Diff:
    """Compare two runs: script, args, calls, results, tokens, cost and time."""
    from flowtape._replay.compare.diff import diff
    from flowtape.operations.reports.later_prices import open_priced

    context = Context.current()
    return diff(open_priced(context, old), open_priced(context, new))


def list_runs(
    *,
    status: str | Sequence[str] = (),
    name: str | None = None,
    backend: str | None = None,
    since: str | datetime | None = None,
    here: bool = False,
    tags: Tags | None = None,
    limit: int | None = None,
) -> list[Entry]:
    """List the store's runs, the latest first. One that cannot be read has the status `damaged`."""
    from flowtape.operations.reports import runs

    context = Context.current()
    statuses = [status] if isinstance(status, str) else status
    wanted = runs.filter_of(context, statuses, name, backend, _time(since), here, tags)
    return list(islice(runs.entries(context, wanted), _limit(limit)))


def search(
    text: str,
    *,
    status: str | Sequence[str] = (),
    name: str | None = None,
    backend: str | None = None,
    since: str | datetime | None = None,
    here: bool = False,
    tags: Tags | None = None,
    limit: int | None = None,
) -> list[Match]:
    """Find a text in prompts, results, errors and tool calls. An unreadable run is a warning."""
    from warnings import warn

    from flowtape._recorder.journal.storage.needle import Needle
    from flowtape.operations.reports import runs
    from flowtape.operations.reports.search import search

    context = Context.current()
    statuses = [status] if isinstance(status, str) else status
    wanted = runs.filter_of(context, statuses, name, backend, _time(since), here, tags)
    return list(islice(search(context.store, Needle(text), wanted, warn), _limit(limit)))


def usage(
    *runs: Reference,
    by: str | Sequence[str] = (),
    since: str | datetime | None = None,
    until: str | datetime | None = None,
    here: bool = False,
    requests: bool = False,
    tags: Tags | None = None,
) -> Usage:
    """Sum up tokens, cost and what reuse saved, over these runs or all stored ones.

    A row is a workflow, or what `by` names, or with `requests` one request.
    """
    from flowtape.operations.reports.usage import Usage, parse_until, sum_up

    end = None if until is None else parse_until(str(until))
    start = _time(since, UTC)
    sums = sum_up(Context.current(), runs, by, start, end, here=here, requests=requests, tags=tags)
    return Usage.of(sums)


def markdown(run: Reference, *, attempt: int | None = None, all: bool = False) -> str:
    """Return a run as Markdown, as for a CI job's summary. `all` cuts nothing short."""
    from flowtape.operations.reports.markdown import markdown

    return markdown(Context.current(), run, attempt, everything=all)


def view(
    run: Reference,
    output: Reference | None = None,
    *,
    attempt: int | None = None,
    transcripts: bool = False,
) -> Page:
    """Write a run as one HTML page that works offline. Transcripts hold source code."""
    from flowtape.operations.reports.page import write_page

    return write_page(Context.current(), run, output, attempt, transcripts=transcripts)


def _limit(limit: int | None) -> int | None:
    if limit is not None and limit < 1:
        raise InputError(f"limit must be at least 1, not {limit}.")
    return limit


def _time(since: str | datetime | None, zone: tzinfo | None = None) -> int | None:
    return None if since is None else lookup.parse_since(str(since), zone)
