"""Sums of tokens and cost as a table, and remarks on what it lacks."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from flowtape._exporters import figures
from flowtape._exporters.usage import TAG, Report, Row
from flowtape._recorder.journal.model import Tally
from flowtape._recorder.project import CONFIG_FILE
from flowtape._recorder.text import count, dollars
from flowtape.cli.text.terminal import one_line, table
from flowtape.operations.reports.usage import Sums

NUMBERS = ("runs", "input", "cache read", "cache write", "output", "cost", "saved", "saved cost")
_TOKENS = ("input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens")


def usage_table(summed: Report) -> str:
    columns = ["run" if name == "run_id" else name for name in summed.columns]
    rows = [[*map(_name, row.names.values()), *_cells(row)] for row in summed.rows]
    if len(rows) > 1:
        rows.append(["total", *[""] * (len(columns) - 1), *_cells(summed.total)])
    return table([*columns, *NUMBERS], rows, NUMBERS)


def requests_table(sums: Sums) -> str:
    def cells(record: dict[str, Any]) -> list[str]:
        cost, known = record["cost_usd"], record["complete"] or record["input_tokens"]
        return [
            record["at"][:19].replace("T", " "),
            record["run_id"],
            str(record["attempt"]),
            str(record["call"]),
            *(_name(record[field], 30) for field in ("phase", "label", "model")),
            *(f"{record[field]:,}" if known else "unknown" for field in _TOKENS),
            "unknown" if cost is None else dollars(cost),
        ]

    names = ["at (UTC)", "run", "attempt", "call", "phase", "label", "model"]
    total = ["total", *[""] * (len(names) - 1), *_cells(sums.report.total)[1:6]]
    rows = [*map(cells, sums.records), total]
    return table([*names, *NUMBERS[1:6]], rows, ("attempt", "call", *NUMBERS))


def remarks(sums: Sums) -> Iterator[str]:
    """Yield what a reader of the table must know about its gaps."""
    summed = sums.report
    if not sums.records:
        yield "No usage was recorded."
    for column in summed.columns if summed.rows else ():
        if column.startswith(TAG) and not any(row.names[column] for row in summed.rows):
            key = column.removeprefix(TAG)
            yield f"None of these runs has the tag {key}. `flowtape run --tag {key}=VALUE` sets it."
    if not summed.total.spent.complete:
        yield "Some calls did not report all their tokens, so figures with ≥ are lower bounds."
    if summed.unpriced:
        models = ", ".join(one_line(model) for model in summed.unpriced[:5])
        yield f"No price is known for {models}. Set one under [prices] in {CONFIG_FILE}."
    if sums.dry_runs:
        yield f"Not counted: {count(sums.dry_runs, 'dry run')}."


def _name(name: str | None, length: int = 60) -> str:
    """Paths and labels differ at their ends, so a long one loses its middle."""
    line = one_line(name or "(none)", 1000)
    return line if len(line) <= length else f"{line[: length // 2 - 1]}…{line[-length // 2 :]}"


def _cells(row: Row) -> list[str]:
    spent = row.spent
    kinds = (spent.input_tokens, spent.cache_read_tokens, spent.cache_write_tokens)
    bound = "" if spent.complete else "≥"
    tokens = [
        f"{bound}{number:,}" if spent.complete or spent.tokens else "unknown"
        for number in (*kinds, spent.output_tokens)
    ]
    saved = (figures.tokens(row.saved), _cost(row.saved)) if row.saved != Tally() else ("-", "-")
    return [f"{len(row.runs):,}", *tokens, _cost(spent), *saved]


def _cost(tally: Tally) -> str:
    if tally.priced or not tally.priced_usd:
        return figures.cost(tally)
    return f"{figures.cost(replace(tally, priced=True))} + unknown"
