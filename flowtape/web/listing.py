"""The data of the list and of a search. It comes from the code of `ls`, `usage` and `search`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import groupby, islice
from operator import attrgetter
from typing import Any

from msgspec.structs import asdict, replace
from starlette.datastructures import QueryParams

from flowtape._exporters.usage import Row, sum_items
from flowtape._recorder.account import project_path
from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal.model import Tally
from flowtape._recorder.journal.storage.needle import Needle
from flowtape._recorder.journal.views.summary import Overview
from flowtape.operations.lookup import parse_since
from flowtape.operations.reports.page import number_in
from flowtape.operations.reports.runs import STATUSES, Damaged, Entry, Filter, filter_of
from flowtape.operations.reports.search import search
from flowtape.operations.reports.usage import items_of
from flowtape.operations.settings import config
from flowtape.web.store_cache import StoreCache

FIRST_ROWS = 100
# A menu cannot hold a tag that every run has another value for. The latest runs' values stay.
MOST_CHOICES = 200

Data = dict[str, Any]

_SORT_KEYS: dict[str, Callable[[Overview, Tally], Any]] = {
    "active": lambda run, _: run.updated_at,
    "name": lambda run, _: run.name.casefold(),
    "started_at": lambda run, _: run.started_at,
    "seconds": lambda run, _: run.seconds,
    "calls": lambda run, _: run.calls.total,
    "tokens": lambda _, spent: spent.tokens,
    "cost": lambda _, spent: spent.priced_usd,
}


class _Selection:
    """The runs that fit a query's filters, by the name of their folder."""

    def __init__(self, context: Context, store: StoreCache, query: QueryParams) -> None:
        self._project_at = cache(partial(project_path, environment=context.environment))
        self.since = parse_since(text) if (text := query.get("since")) else None
        name, backend, user, project = map(query.get, ("name", "backend", "user", "project"))
        statuses, tags = query.getlist("status"), query.getlist("tag")
        wanted = filter_of(context, statuses, name, backend, self.since, False, tags)
        any_status = replace(wanted, statuses=())

        def fits(entry: Entry) -> bool:
            if isinstance(entry, Damaged):
                return any_status.fits(entry) and user is None and project is None
            is_theirs = user in (None, entry.user) and project in (None, self.project_of(entry))
            return is_theirs and any_status.fits(entry)

        self.all = store.entries()
        found = {run_id: entry for run_id, entry in self.all.items() if fits(entry)}
        # Each status says how many runs choosing it would add.
        self.statuses = Counter[str](entry.status for entry in found.values())
        by_status = Filter(statuses=wanted.statuses)
        self.runs = {run_id: entry for run_id, entry in found.items() if by_status.fits(entry)}

    def project_of(self, run: Overview) -> str | None:
        return run.project or (run.cwd and self._project_at(run.cwd))

    def choices(self) -> dict[str, list[str]]:
        every = [each for each in self.all.values() if isinstance(each, Overview)]
        found: dict[str, Iterable[str | None]] = {
            "name": (run.name for run in every),
            "backend": (backend for run in every for backend in _backends(run)),
            "project": map(self.project_of, every),
            "user": (run.user for run in every),
            "tag": (tag for run in every for tag in _tags(run)),
        }
        return {
            name: sorted(islice(dict.fromkeys(filter(None, values)), MOST_CHOICES))
            for name, values in found.items()
        }

    def row(self, run_id: str, spent: Tally | None = None) -> Data:
        if isinstance(run := self.runs[run_id], Damaged):
            return {"id": run_id, "status": run.status, "error": run.error}
        marks = {"dry": run.dry, "imported": run.imported, "fork": run.parent}
        marks[f"{run.attempts} attempts"] = run.attempts > 1
        plain = ("name", "status", "error", "attempts", "started_at", "seconds", "model", "user")
        return {name: getattr(run, name) for name in plain} | {
            "id": run_id,
            "calls": run.calls.total,
            "failed": run.calls.failed,
            # As in `ls`, a run that has nothing to count shows no figure.
            "usage": spent
            if spent and (spent.tokens or (spent.complete and not run.dry))
            else None,
            "backends": _backends(run),
            "project": self.project_of(run),
            "tags": _tags(run),
            "marks": [mark for mark, applies in marks.items() if applies],
        }


def runs(context: Context, store: StoreCache, query: QueryParams) -> Data:
    """Return the first rows, and the sums of all that fit."""
    chosen = _Selection(context, store, query)
    readable = {run_id: run for run_id, run in chosen.runs.items() if isinstance(run, Overview)}
    items = items_of(context, readable.values())
    spent = defaultdict[str, Tally](Tally)
    for item in items:
        if not item.reused:
            spent[item.run_id].add(item.usage)
    if chosen.since:
        items = items_of(context, readable.values(), chosen.since)
    days, workflows = (sum_items(items, [by], str) for by in ("day", "workflow"))

    sort = query.get("sort", "-active")
    if not (key := _SORT_KEYS.get(sort.removeprefix("-"))):
        raise InputError(f"Runs cannot be sorted by {sort!r}. Use one of: {', '.join(_SORT_KEYS)}.")
    keys = {run_id: key(run, spent[run.run_id]) for run_id, run in readable.items()}
    order = sorted(keys, key=keys.__getitem__, reverse=sort.startswith("-"))
    order += (run_id for run_id in chosen.runs if run_id not in readable)
    return {
        "store": str(context.store.runs),
        "count": len(order),
        "damaged": len(order) - len(readable),
        "dry": sum(run.dry and not run.spend for run in readable.values()),
        "runs": [
            chosen.row(run_id, spent[readable[run_id].run_id] if run_id in readable else None)
            for run_id in order[: _number(query, "limit")]
        ],
        "total": sums(days.total),
        "days": [sums(row) for row in days.rows],
        "workflows": [sums(row) for row in workflows.rows],
        "unpriced": days.unpriced,
        "statuses": {status: chosen.statuses[status] for status in STATUSES},
        "choices": chosen.choices(),
    }


def matches(context: Context, store: StoreCache, query: QueryParams) -> Data:
    chosen, text = _Selection(context, store, query), query.get("text", "")
    unreadable: list[str] = []
    needle = Needle(text, config.redactor(context))
    found = search(context.store, needle, Filter(), unreadable.append, among=chosen.runs)
    first = list(islice(found, _number(query, "most")))
    # An excerpt is on one line.
    shown = Needle(" ".join(text.split()))
    return {
        "runs": [
            {
                "run": chosen.row(run_id),
                "matches": [asdict(each) | {"parts": shown.split(each.excerpt)} for each in group],
            }
            for run_id, group in groupby(first, attrgetter("run_id"))
        ],
        "more": next(found, None) is not None,
        "unreadable": unreadable,
    }


def sums(row: Row) -> Data:
    return {**row.names, "runs": len(row.runs), "spent": row.spent, "saved": row.saved}


def _backends(run: Overview) -> list[str]:
    named = (run.backend, *(each.backend for each in run.answered_by or ()))
    return list(dict.fromkeys(filter(None, named)))


def _tags(run: Overview) -> list[str]:
    return [f"{key}={value}" for key, value in run.tags.items()]


def _number(query: QueryParams, name: str) -> int:
    return FIRST_ROWS if (given := number_in(query, name)) is None else given
