"""What runs spent, for `usage`. Each counts once, and its journal is read only if need be."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC
from functools import cache, cached_property, partial
from math import inf
from pathlib import Path
from typing import Self

from msgspec import Struct

from flowtape._exporters import usage
from flowtape._exporters.usage import Item, Record, Report, Row
from flowtape._recorder.account import project_path
from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError, JournalError
from flowtape._recorder.journal.files import JOURNAL
from flowtape._recorder.journal.model import Run
from flowtape._recorder.journal.reader import read
from flowtape._recorder.journal.summary import Overview, overview_of
from flowtape._recorder.project import same_project
from flowtape._recorder.redaction import redactor_for
from flowtape._recorder.settings import Price
from flowtape.operations import config, lookup
from flowtape.operations.later_prices import prices_now

# The `by` of a list of requests.
REQUEST = "request"

# A run at a glance, and the run itself if it has been read.
_Found = tuple[Overview, Run | None]


class Sums(Struct, frozen=True):
    by: str
    report: Report
    dry_runs: int
    # Why each stored run that is missing from the report could not be read.
    unreadable: list[str]
    # Of JSON and CSV: the report's rows, or the requests.
    fields: list[str]
    records: list[Record]


class Usage(Struct, frozen=True):
    """A row has the fields that `by` names, such as `model`, then its tokens and cost."""

    by: str
    rows: list[Record]
    total: Record
    unreadable: list[str]

    @classmethod
    def of(cls, sums: Sums) -> Self:
        return cls(sums.by, sums.records, sums.report.total.as_record(), sums.unreadable)


def sum_up(
    context: Context,
    references: Sequence[lookup.Reference],
    by: str | Sequence[str] = (),
    since: int | None = None,
    until: int | None = None,
    *,
    here: bool = False,
    requests: bool = False,
) -> Sums:
    """Sum the named runs, or else all stored ones, from `since` and to just before `until`."""
    given = [by] if isinstance(by, str) else by
    groupings = [word.strip() for each in given for word in each.split(",")]
    if requests and groupings:
        raise InputError("--requests lists requests and sums nothing, so it goes without --by.")
    if since is not None and until is not None and until <= since:
        raise InputError("--until is not later than --since, so no time is left. Swap them.")
    columns = usage.columns_of(groupings := groupings or ["workflow"])
    reader = _Reader(context, since, until, ["label"] if requests else columns)
    items = list(reader.items(references, here))
    report = usage.sum_items(items, columns, reader.redact)
    if requests:
        fields, records = usage.requests(items, reader.redact)
    else:
        fields = [*Row(dict.fromkeys(columns)).as_record()]
        records = [row.as_record() for row in report.rows]
    name = REQUEST if requests else ",".join(dict.fromkeys(groupings))
    return Sums(name, report, reader.dry_runs, reader.unreadable, fields, records)


def items_of(context: Context, runs: Iterable[Overview], since: int | None = None) -> list[Item]:
    """Return what `sum_up` would sum of runs that the caller has listed already."""
    return list(_Reader(context, since, None, []).items_in((each, None) for each in runs))


def parse_until(text: str) -> int:
    try:
        return lookup.parse_since(text, UTC)
    except InputError as error:
        raise InputError(str(error).replace("--since", "--until", 1)) from None


class _Reader:
    """Turns runs into items, and keeps count of the runs that give none."""

    def __init__(
        self, context: Context, since: int | None, until: int | None, columns: list[str]
    ) -> None:
        self._context = context
        self._since, self._until = since or 0, inf if until is None else until
        self._by_call = "label" in columns
        self._by_attempt = any(each.startswith(("user", "project", usage.TAG)) for each in columns)
        self._project_of = cache(partial(project_path, environment=context.environment))
        self.redact = cache(redactor_for(context.environment, config.own_settings(context)))
        self.dry_runs = 0
        self.unreadable: list[str] = []

    def items(self, references: Sequence[lookup.Reference], here: bool) -> Iterator[Item]:
        context = self._context
        is_here = same_project(context.cwd, context.environment) if here else None
        return self.items_in(_named(context, references) if references else self._stored(), is_here)

    def items_in(
        self, found: Iterator[_Found], is_here: Callable[[str | None], bool] | None = None
    ) -> Iterator[Item]:
        for summary, run in _once(found):
            is_in_time = self._since <= summary.updated_at and summary.started_at < self._until
            if not is_in_time or (is_here and not is_here(summary.cwd)):
                continue
            self.dry_runs += summary.dry and not summary.spend
            try:
                yield from map(self._priced, self._items(summary, run))
            except JournalError as error:
                self.unreadable.append(self.redact(str(error)))

    def _stored(self) -> Iterator[_Found]:
        for _, found in self._context.store.overviews():
            if isinstance(found, Overview):
                yield found, None
            else:
                self.unreadable.append(self.redact(str(found)))

    def _items(self, summary: Overview, run: Run | None) -> Iterator[Item]:
        if not (summary.spend and self._needs_journal(summary)):
            return usage.items_of_summary(summary, self._project_of)
        run = run or read(Path(summary.path, JOURNAL)).run
        items = usage.items_of_run(run, self._project_of, self.redact)
        return (item for item in items if self._since <= item.at < self._until)

    def _needs_journal(self, summary: Overview) -> bool:
        return (
            self._by_call
            or (self._by_attempt and summary.attempts > 1)
            or summary.started_at < self._since
            or summary.updated_at >= self._until
            # An earlier release summed requests with and without a price together.
            or any(each.usage.priced_usd and not each.usage.priced for each in summary.spend)
        )

    def _priced(self, item: Item) -> Item:
        if not item.usage.priced:
            item.usage = usage.priced(item.usage, item.model, self._prices)
        return item

    @cached_property
    def _prices(self) -> Mapping[str, Price]:
        return prices_now(self._context)


def _named(context: Context, references: Sequence[lookup.Reference]) -> Iterator[_Found]:
    store = context.store
    paths = dict.fromkeys(lookup.find_run(context, each) for each in references)
    folders = (lookup.journal_of(path).parent for path in paths)
    stored = {folder.name for folder in folders if store.holds(folder)}
    for path in paths:
        if path.is_dir() and store.holds(path):
            yield store.overview(path.name), None
        else:
            recording = lookup.open_with_stored_copy(context, path, among=stored)
            yield overview_of(recording), recording.run


def _once(runs: Iterator[_Found]) -> Iterator[_Found]:
    """Of several copies of a run, take the one that knows most of it."""
    best: dict[str, _Found] = {}
    for summary, run in runs:
        if summary.run_id not in best or _extent(summary) > _extent(best[summary.run_id][0]):
            best[summary.run_id] = summary, run
    return iter(best.values())


def _extent(summary: Overview) -> tuple[int, int]:
    return summary.usage.input_tokens + summary.usage.output_tokens, summary.attempts
