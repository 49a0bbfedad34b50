"""An estimate as text."""

from flowtape._recorder.text import count, dollars
from flowtape.cli.text.terminal import inline, one_line, table
from flowtape.operations.running.estimate import Estimate, Row


def estimate_text(estimate: Estimate) -> str:
    calls = count(estimate.calls, "call")
    lines = [f"{one_line(estimate.name)}: {'at least ' * bool(estimate.error)}{calls} in a dry run"]
    if estimate.rows:
        columns = ["PHASE", "BACKEND", "MODEL", "CALLS", *["COST"] * bool(estimate.runs)]
        rows = (_cells(row)[: len(columns)] for row in estimate.rows)
        lines += ["", table(columns, rows, ("CALLS", "COST")), ""]
    if estimate.runs:
        source = count(len(estimate.runs), "earlier run")
        rest = "" if estimate.complete else " + unknown"
        lines.append(f"cost: {_range(estimate)}{rest}, going by {source}")
    else:
        lines.append("cost: unknown")
    lines += (f"note: {inline(note)}" for note in estimate.notes)
    lines.append("Calls were answered with placeholders. Real answers can lead to more, or fewer.")
    return "\n".join(lines)


def _cells(row: Row) -> list[str]:
    names = (row.phase or "(none)", row.backend or "(not chosen)", row.model or "(default)")
    return [*(one_line(name, 40) for name in names), f"{row.calls:,}", _range(row)]


def _range(of: Estimate | Row) -> str:
    if of.low_usd is None or of.high_usd is None:
        return "unknown"
    low, high = dollars(of.low_usd), dollars(of.high_usd)
    return f"about {low}" if low == high else f"{low} to {high}"
