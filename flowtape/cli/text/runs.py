"""Runs as a table, one to a row."""

from collections.abc import Sequence

from flowtape._exporters import figures
from flowtape.cli.text.terminal import moment, one_line, table
from flowtape.operations.reports.runs import Damaged, Entry

HEADERS = ("RUN", "STATUS", "WORKFLOW", "STARTED", "TIME", "CALLS", "TOKENS", "COST", "BACKEND")


def runs_table(listed: Sequence[Entry]) -> str:
    return table(HEADERS, map(_row, listed), right=("TIME", "CALLS", "TOKENS", "COST"))


def _row(entry: Entry) -> list[str]:
    if isinstance(entry, Damaged):
        return [one_line(entry.run_id), entry.status, *[""] * (len(HEADERS) - 2)]
    usage = entry.usage
    known = usage.input_tokens + usage.output_tokens or (usage.complete and not entry.dry)
    backends = dict.fromkeys([entry.backend or "", *(e.backend for e in entry.answered_by or ())])
    mark = " (redacted)" if entry.redacted else " (imported)" if entry.imported else ""
    return [
        one_line(entry.run_id),
        entry.status,
        one_line(entry.name, 32),
        moment(entry.started_at) if entry.started_at else "",
        figures.duration(entry.seconds),
        f"{entry.calls.total:,}",
        figures.tokens(usage) if known else "-",
        figures.cost(usage) if known else "-",
        one_line(", ".join(backends), 24) + mark,
    ]
