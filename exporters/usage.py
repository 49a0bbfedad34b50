"""Sums what runs spent, and what reuse saved them. Sums and single requests come from one `Item`.

A cost with a missing price is unknown, never a smaller number; `priced_usd` is the known part.
"""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from flowtape._recorder.account import check_key
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Run, Tally
from flowtape._recorder.journal.views.call_report import redacted_label
from flowtape._recorder.journal.views.charges import charges_of
from flowtape._recorder.journal.views.summary import Overview, savings
from flowtape._recorder.platform.clock import SECOND
from flowtape._recorder.redaction import Redact
from flowtape._recorder.settings import Price

# What to sum by, and the columns that then name a row.
GROUPINGS = {
    "workflow": ("workflow",),
    "run": ("run_id", "workflow"),
    "phase": ("workflow", "phase"),
    "model": ("model",),
    "day": ("day",),
    "label": ("workflow", "label"),
    "user": ("user",),
    "project": ("project",),
}
TAG = "tag:"

# A spreadsheet computes a cell that starts so, and in some locales it also splits at these marks.
_FORMULA = re.compile(r"(?:^|(?<=[;\t\n]))(?=[^\S\t\n]*[=+\-@＝＋－＠])")

Record = dict[str, Any]


class Item(Struct, kw_only=True, gc=False):
    """One request, from a journal. From run.json it is a sum, with no call, label or time."""

    run_id: str
    workflow: str
    user: str | None
    project: str | None
    tags: dict[str, str]
    attempt: int
    phase: str | None
    model: str | None
    day: str
    reused: bool
    usage: Tally
    call: int = 0
    label: str | None = None
    at: int = 0


class Row(Struct):
    names: dict[str, str | None] = {}
    runs: set[str] = set()
    spent: Tally = field(default_factory=Tally)
    saved: Tally = field(default_factory=Tally)

    def add(self, item: Item) -> None:
        self.runs.add(item.run_id)
        (self.saved if item.reused else self.spent).add(item.usage)

    def as_record(self) -> Record:
        """Return the fields of JSON and CSV."""
        return {
            **self.names,
            "runs": len(self.runs),
            **_amounts(self.spent),
            "saved_tokens": self.saved.tokens,
            "saved_cost_usd": self.saved.cost_usd,
        }


class Report(Struct):
    columns: list[str]
    rows: list[Row]
    total: Row
    # The models that have no price.
    unpriced: list[str]


def columns_of(by: Iterable[str]) -> list[str]:
    columns: list[str] = []
    for each in by:
        if each.startswith(TAG):
            check_key(each.removeprefix(TAG))
        elif each not in GROUPINGS:
            choices = ", ".join(GROUPINGS)
            raise InputError(f"Usage cannot be summed by {each!r}. Use {choices} or {TAG}KEY.")
        columns += GROUPINGS.get(each, [each])
    return list(dict.fromkeys(columns))


def items_of_summary(summary: Overview, project_of: Callable[[str], str]) -> Iterator[Item]:
    """Each has the user, project and tags of the latest attempt."""
    for spend in summary.spend:
        yield Item(
            run_id=summary.run_id,
            workflow=summary.name,
            user=summary.user,
            project=summary.project or project_of(summary.cwd or "") or None,
            tags=summary.tags,
            attempt=spend.attempt,
            phase=spend.phase,
            model=spend.model,
            day=spend.day,
            reused=spend.reused,
            usage=spend.usage,
        )


def items_of_run(run: Run, project_of: Callable[[str], str], redact: Redact) -> Iterator[Item]:
    """`project_of` finds the project of an attempt that recorded only its folder."""
    for call, at, model, usage in charges_of(run, savings(run)):
        started = run.attempts[call.attempt - 1].started
        yield Item(
            run_id=run.id,
            workflow=run.name,
            user=started.user,
            project=started.project or project_of(started.cwd) or None,
            tags=started.tags,
            attempt=call.attempt,
            phase=call.made.phase,
            model=model,
            day=time.strftime("%F", time.gmtime(at // SECOND)),
            reused=call.state == "reused",
            usage=Tally.of([usage]),
            call=call.number,
            label=redacted_label(call, redact),
            at=at,
        )


def report(runs: Iterable[Overview], by: str, prices: Mapping[str, Price]) -> Report:
    """Sum whole runs by what run.json tells. The caller redacts the names."""
    items = [item for each in runs for item in items_of_summary(each, str)]
    for item in items:
        item.usage = priced(item.usage, item.model, prices)
    return sum_items(items, columns_of([by]), str)


def sum_items(items: Iterable[Item], columns: list[str], redact: Redact) -> Report:
    """Return days in order, and otherwise the dearest row first. Names are redacted."""
    total, unpriced, getters = Row(), set(), [_getter(column) for column in columns]
    rows: dict[tuple[str | None, ...], Row] = {}
    for item in items:
        if not item.usage.priced and item.model:
            unpriced.add(redact(item.model))
        key = tuple([(name := get(item)) and redact(name) for get in getters])
        if key not in rows:
            rows[key] = Row(dict(zip(columns, key, strict=True)))
        rows[key].add(item)
        total.add(item)
    ordered = [rows[key] for key in sorted(rows, key=repr)]
    ordered.sort(key=lambda row: (row.names.get("day"), -row.spent.priced_usd, -row.spent.tokens))
    return Report(columns, ordered, total, sorted(unpriced))


def requests(items: Iterable[Item], redact: Redact) -> tuple[list[str], list[Record]]:
    """Return the fields, and a record for each request in order of time. Names are redacted."""
    spent = sorted((each for each in items if not each.reused), key=attrgetter("at", "run_id"))
    tags = sorted({TAG + key for item in spent for key in item.tags})
    first = ["run_id", "attempt", "call", "label", "phase", "model"]
    last = ["workflow", "user", "project", *tags]
    getters = {column: _getter(column) for column in (*first, *last)}

    def names(item: Item, columns: list[str]) -> Record:
        found = ((column, getters[column](item)) for column in columns)
        return {column: redact(name) if isinstance(name, str) else name for column, name in found}

    records = [
        {**names(item, first), "at": _iso(item.at), **_amounts(item.usage), **names(item, last)}
        for item in spent
    ]
    return [*first, "at", *_amounts(Tally()), *last], records


def as_csv(fields: Sequence[str], records: Iterable[Record]) -> str:
    """Return the records without a total, which a sum over a column would count again."""
    import csv
    import io

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, fields))
    writer.writerows(map(_cell, record.values()) for record in records)
    return text.getvalue()


def priced(tally: Tally, model: str | None, prices: Mapping[str, Price]) -> Tally:
    """Apply a price that the user has set since. A cost that was recorded stays as it is."""
    if tally.priced or tally.priced_usd or not (prices and model):
        return tally

    from flowtape._recorder.prices import cost

    usage = ev.Usage(
        input_tokens=tally.input_tokens,
        output_tokens=tally.output_tokens,
        cache_read_tokens=tally.cache_read_tokens,
        cache_write_tokens=tally.cache_write_tokens,
    )
    # Without a provider no list price applies.
    request = ev.RequestMade(call=0, provider="", model=model, usage=usage, started=0, at=0)
    if (dollars := cost(request, prices)) is None:
        return tally
    return replace(tally, priced_usd=dollars, priced=True)


def _getter(column: str) -> Callable[[Item], Any]:
    key = column.removeprefix(TAG)
    return attrgetter(column) if key == column else lambda item: item.tags.get(key)


def _amounts(spent: Tally) -> Record:
    return {
        "input_tokens": spent.input_tokens,
        "output_tokens": spent.output_tokens,
        "cache_read_tokens": spent.cache_read_tokens,
        "cache_write_tokens": spent.cache_write_tokens,
        "reasoning_tokens": spent.reasoning_tokens,
        "cost_usd": spent.cost_usd,
        "priced_usd": round(spent.priced_usd, 10),
        "complete": spent.complete,
    }


def _iso(at: int) -> str:
    return f"{time.strftime('%FT%T', time.gmtime(at // SECOND))}.{at % SECOND:06}Z"


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return _FORMULA.sub("'", value)
    if isinstance(value, float):
        return f"{value:.10f}".rstrip("0").rstrip(".")
    return str(value).lower() if isinstance(value, bool) else value
