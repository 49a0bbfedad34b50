"""Lists the store's runs. A run that cannot be read is an entry like any other."""

from collections.abc import Callable, Collection, Iterator
from typing import Literal

from msgspec import Struct

from flowtape._recorder.account import Tags, parse_tags
from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError, JournalError
from flowtape._recorder.journal.storage.store import Store
from flowtape._recorder.journal.views.summary import Overview
from flowtape._recorder.project import same_project

STATUSES = ("running", "completed", "degraded", "failed", "paused", "interrupted", "damaged")


class Damaged(Struct, frozen=True, kw_only=True):
    run_id: str
    status: Literal["damaged"] = "damaged"
    error: str


Entry = Overview | Damaged


class Filter(Struct, frozen=True, kw_only=True):
    statuses: Collection[str] = ()
    name: str | None = None
    backend: str | None = None
    since: int | None = None
    is_here: Callable[[str | None], bool] | None = None
    # An empty value asks for runs without that tag.
    tags: dict[str, str] = {}

    def fits(self, entry: Entry) -> bool:
        if self.statuses and entry.status not in self.statuses:
            return False
        if isinstance(entry, Damaged):
            # Nothing else is known of it.
            return self == Filter(statuses=self.statuses)
        return (
            (self.name is None or self.name.casefold() in entry.name.casefold())
            and self.backend in (None, entry.backend, *(e.backend for e in entry.answered_by or ()))
            and (self.since is None or entry.updated_at >= self.since)
            and (self.is_here is None or self.is_here(entry.cwd))
            and all(entry.tags.get(key, "") == value for key, value in self.tags.items())
        )


def filter_of(
    context: Context,
    statuses: Collection[str],
    name: str | None,
    backend: str | None,
    since: int | None,
    here: bool,
    tags: Tags | None = None,
) -> Filter:
    if unknown := [each for each in statuses if each not in STATUSES]:
        raise InputError(f"There is no status {unknown[0]!r}. There are: {', '.join(STATUSES)}.")
    is_here = same_project(context.cwd, context.environment) if here else None
    return Filter(
        statuses=tuple(statuses),
        name=name,
        backend=backend,
        since=since,
        is_here=is_here,
        tags=parse_tags(tags),
    )


def entry_of(store: Store, run_id: str) -> Entry:
    try:
        return store.overview(run_id)
    except JournalError as error:
        return Damaged(run_id=run_id, error=str(error))


def entries(context: Context, wanted: Filter) -> Iterator[Entry]:
    """Yield the latest first. Each is read on demand, so a short list of a large store is cheap."""
    found = (
        each if isinstance(each, Overview) else Damaged(run_id=run_id, error=str(each))
        for run_id, each in context.store.overviews()
    )
    prices = None
    for entry in filter(wanted.fits, found):
        if isinstance(entry, Damaged) or entry.usage.cost_usd is not None:
            yield entry
            continue
        # Most lists need no prices, and importing the settings would slow them.
        from flowtape.operations.reports.later_prices import RepricedOverviews

        prices = prices or RepricedOverviews(context)
        try:
            yield prices.priced(entry)
        except JournalError as error:
            yield Damaged(run_id=entry.run_id, error=str(error))
