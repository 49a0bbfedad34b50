"""Numbers as people read them, the same in a terminal and in Markdown."""

from flowtape._recorder.journal.model import Tally
from flowtape._recorder.journal.views.summary import Counts, Totals
from flowtape._recorder.text import count, dollars

NOTHING_KNOWN = "tokens and cost unknown"


def duration(seconds: float) -> str:
    if seconds < 59.95:
        # A clock that was set back can make it negative.
        return f"{max(0.0, seconds):.1f}s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes}m{seconds:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def tokens(usage: Tally | Totals) -> str:
    total = usage.input_tokens + usage.output_tokens
    return f"{total:,}" if usage.complete else f"≥{total:,}" if total else "unknown"


def cost(usage: Tally | Totals) -> str:
    if usage.cost_usd is None:
        return "unknown"
    return ("" if usage.complete else "≥") + dollars(usage.cost_usd)


def spending(usage: Tally | Totals) -> str:
    if not usage.complete and not usage.input_tokens + usage.output_tokens:
        return NOTHING_KNOWN
    cached = f", of which {usage.cache_read_tokens:,} cached" if usage.cache_read_tokens else ""
    parts = f"{usage.input_tokens:,} in{cached}; {usage.output_tokens:,} out"
    price = "cost unknown" if usage.cost_usd is None else cost(usage)
    return f"{tokens(usage)} tokens ({parts}), {price}"


def calls(counts: Counts) -> str:
    kinds = ("live", "reused", "failed", "cancelled")
    parts = [f"{number:,} {kind}" for kind in kinds if (number := getattr(counts, kind))]
    return count(counts.total, "call") + (f" ({', '.join(parts)})" if parts else "")
