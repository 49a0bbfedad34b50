"""What runs spent, for `usage`. Each counts once, and its journal is read only if need be."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC
from functools import cache, cached_property, lru_cache, partial
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Self

from msgspec import Struct

from flowtape._exporters import usage
from flowtape._exporters.usage import Item, Record, Report, Row
from flowtape._recorder.account import Tags, parse_tags, project_path
from flowtape._recorder.context import Context
from flowtape._recorder.errors import FlowtapeError, InputError, JournalError
from flowtape._recorder.journal.model import Run
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage.files import JOURNAL, SUMMARY
from flowtape._recorder.journal.storage.reader import read
from flowtape._recorder.journal.views.summary import Overview, overview_of
from flowtape._recorder.project import same_project
from flowtape._recorder.settings import Price
from flowtape._recorder.values import well_formed
from flowtape.operations import lookup
from flowtape.operations.reports.later_prices import prices_now
from flowtape.operations.settings import config

if TYPE_CHECKING:
    from flowtape._replay.claude.files.find import Files
    from flowtape._replay.claude.files.session import Session
    from flowtape.operations.store.run_folders import Source

# The `by` of a list of requests.
REQUEST = "request"

RUNS_FOR_A_PROCESS = 100

# A run at a glance, and its items if its journal has been read.
_Found = tuple[Overview, list[Item] | None]


class Sums(Struct, frozen=True):
    by: str
    report: Report
    dry_runs: int
    # Why each run that is missing from the report could not be read.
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
    tags: Tags | None = None,
) -> Sums:
    """Sum the named runs, or else all stored ones, from `since` and to just before `until`."""
    given = [by] if isinstance(by, str) else by
    groupings = [word.strip() for each in given for word in each.split(",")]
    if requests and groupings:
        raise InputError("--requests lists requests and sums nothing, so it goes without --by.")
    if since is not None and until is not None and until <= since:
        raise InputError("--until is not later than --since, so no time is left. Swap them.")
    columns = usage.columns_of(groupings := groupings or ["workflow"])
    wanted = parse_tags(tags)
    needed = ["label"] if requests else [*columns, *(usage.TAG + key for key in wanted)]
    reader = _Reader(context, since, until, needed)
    items = [
        item
        for item in reader.items(references, here)
        if all(item.tags.get(key, "") == value for key, value in wanted.items())
    ]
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
        self._again = partial(_Reader, context, since, until, columns)
        self._since, self._until = since or 0, inf if until is None else until
        self._by_call = "label" in columns
        self._by_script = self._by_call or "phase" in columns
        self._by_attempt = any(each.startswith(("user", "project", usage.TAG)) for each in columns)
        self._project_of = cache(partial(project_path, environment=context.environment))
        self.redact = cache(config.redactor(context))
        self.dry_runs = 0
        self.unreadable: list[str] = []

    def items(self, references: Sequence[lookup.Reference], here: bool) -> Iterator[Item]:
        context = self._context
        is_here = same_project(context.cwd, context.environment) if here else None
        return self.items_in(self._named(references) if references else self._stored(), is_here)

    def items_in(
        self, found: Iterator[_Found], is_here: Callable[[str | None], bool] | None = None
    ) -> Iterator[Item]:
        for summary, items in _once(found):
            is_in_time = self._since <= summary.updated_at and summary.started_at < self._until
            if not is_in_time or (is_here and not is_here(summary.cwd)):
                continue
            self.dry_runs += summary.dry and not summary.spend
            try:
                yield from map(self._priced, self._items(summary) if items is None else items)
            except JournalError as error:
                self.unreadable.append(self.redact(str(error)))

    def _stored(self) -> Iterator[_Found]:
        for _, found in self._context.store.overviews():
            if isinstance(found, Overview):
                yield found, None
            else:
                self.unreadable.append(self.redact(str(found)))

    def _named(self, references: Sequence[lookup.Reference]) -> Iterator[_Found]:
        context, store = self._context, self._context.store
        paths, in_folders = _expand(context, references)
        journals = [*paths, *(each for each in in_folders if isinstance(each, Path))]
        folders = (lookup.journal_of(path).parent for path in journals)
        stored = {folder.name for folder in folders if store.holds(folder)}
        for path in paths:
            if path.is_dir() and store.holds(path):
                yield store.overview(path.name), None
            elif client_files := lookup.claude_files(context, path):
                from flowtape._replay.claude.files.session import Session

                yield self._client_run(client_files, stored, Session)
            else:
                yield self._found(lookup.open_run(context, path))
        for found in self._read_all(in_folders, stored) if in_folders else ():
            if isinstance(found, str):
                self.unreadable.append(self.redact(found))
            else:
                yield found

    def _read_all(self, sources: "list[Source]", stored: set[str]) -> Iterator[_Found | str]:
        from flowtape.operations.process_pool import spread
        from flowtape.operations.store.run_folders import Unchanged

        to_read = {}
        for number, each in enumerate(sources):
            if isinstance(each, Unchanged):
                yield each.stored, None
            else:
                to_read[number] = each
        prepare = partial(_reading, self._again, stored)
        done = dict(spread(prepare, to_read, RUNS_FOR_A_PROCESS))
        if left := [number for number in to_read if number not in done]:
            with prepare() as read_one:
                done |= {number: read_one(to_read[number]) for number in left}
        # In the order of the folder, so that sums of fractions come out the same each time.
        yield from (done[number] for number in to_read)

    def read_one(
        self, source: "Files | Path", stored: set[str], session_at: "Callable[[Path], Session]"
    ) -> _Found | str:
        """Return a run of a folder, or why it cannot be read."""
        context = self._context
        try:
            if not isinstance(source, Path):
                return self._client_run(source, stored, session_at)
            if source.parent.name in stored and context.store.holds(source.parent):
                return context.store.overview(source.parent.name), None
            return self._found(read(source, outside=True))
        except (FlowtapeError, OSError) as error:
            return well_formed(str(error))

    def _client_run(
        self, files: "Files", stored: set[str], session_at: "Callable[[Path], Session]"
    ) -> _Found:
        from flowtape._replay.claude.convert.recording import recording_of, spending_of
        from flowtape._replay.claude.files.read import gather

        context = self._context
        client_run = gather(files, context, session_at)
        if client_run.id in stored:
            from flowtape._replay.claude.importer import merge, stored_copy

            return self._found(merge(client_run, stored_copy(client_run, context.store), context))
        convert = recording_of if self._by_script else spending_of
        return self._found(convert(client_run, context))

    def _found(self, recording: Recording) -> _Found:
        summary = overview_of(recording)
        return summary, list(self._items(summary, recording.run))

    def _items(self, summary: Overview, run: Run | None = None) -> Iterator[Item]:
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


def _expand(
    context: Context, references: Sequence[lookup.Reference]
) -> "tuple[list[Path], list[Source]]":
    """Return the runs that are named one by one, and those of the folders that hold several."""
    paths: list[Path] = []
    in_folders: list[Source] = []
    for path in dict.fromkeys(lookup.find_run(context, each) for each in references):
        if not path.is_dir() or context.store.holds(path):
            paths.append(path)
            continue
        from flowtape.operations.store.run_folders import RunFinder, Unchanged, path_of

        found = [each for _, group in RunFinder(context, exact=True).groups(path) for each in group]
        if len(found) > 1 or any(isinstance(each, Unchanged) for each in found):
            in_folders += found
        elif found or _looks_like_a_run(context, path):
            paths.append(next((path_of(e) for e in found if not isinstance(e, Unchanged)), path))
    return paths, in_folders


def _looks_like_a_run(context: Context, folder: Path) -> bool:
    """The search passes over a run that is damaged past recognition, or lies behind a link."""
    has_own_file = any(os.path.lexists(folder / name) for name in (JOURNAL, SUMMARY))
    return has_own_file or lookup.claude_files(context, folder) is not None


@contextmanager
def _reading(
    make_reader: Callable[[], _Reader], stored: set[str]
) -> "Iterator[Callable[[Files | Path], _Found | str]]":
    from flowtape._recorder.script.fork_server import forked_hosts
    from flowtape._replay.claude.files.session import Session

    with forked_hosts():
        yield partial(make_reader().read_one, stored=stored, session_at=lru_cache(1)(Session))


def _once(runs: Iterator[_Found]) -> Iterator[_Found]:
    """Of several copies of a run, take the one that knows most of it."""
    best: dict[str, _Found] = {}
    for summary, items in runs:
        if summary.run_id not in best or _extent(summary) > _extent(best[summary.run_id][0]):
            best[summary.run_id] = summary, items
    return iter(best.values())


def _extent(summary: Overview) -> tuple[int, int]:
    return summary.usage.input_tokens + summary.usage.output_tokens, summary.attempts
