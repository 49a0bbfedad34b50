"""A run as GitHub-flavoured Markdown, for a CI job's summary.

Text from a script, a model or a journal is redacted, and then stands only in code spans and fenced
blocks. Escaping would not do: a forge still makes links of URLs, @names and #numbers.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice

from flowtape._exporters import figures
from flowtape._exporters.text import as_text, safe
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt, Call, Tally
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.views.authored import changed_files, edits_of_run
from flowtape._recorder.journal.views.call_report import (
    is_live,
    models_used,
    redacted_label,
    state_of,
)
from flowtape._recorder.journal.views.summary import count_calls, failed_calls, savings, summarise
from flowtape._recorder.platform.clock import SECOND
from flowtape._recorder.redaction import Redact

# GitHub drops a summary of over 1 MiB. These keep one below that, even at four bytes a character.
MOST_ROWS, CELL_LENGTH, BLOCK_LENGTH = 50, 200, 20_000


def markdown_of(
    recording: Recording,
    redact: Redact,
    number: int | None = None,
    statuses: Collection[str] = (),
    *,
    everything: bool = False,
) -> str:
    """Return the run and one attempt, by default the latest. `statuses` choose among its calls."""
    document = _Document(recording, redact, everything)
    parts = [*document.head()]
    if recording.run.attempts or number is not None:
        parts += document.attempt(recording.run.attempt(number), statuses)
    return "\n\n".join(parts) + "\n"


class _Document:
    def __init__(self, recording: Recording, redact: Redact, everything: bool) -> None:
        self._recording, self._redact, self._everything = recording, redact, everything

    def head(self) -> Iterator[str]:
        summary, run = summarise(self._recording), self._recording.run
        yield f"## {self._span(summary.name or summary.run_id)}: {summary.status}"
        facts = {"Run": self._span(summary.run_id), "Time": figures.duration(summary.seconds)}
        if summary.dry and not summary.spend:
            facts["Spent"] = "nothing: this is a dry run, whose answers are placeholders"
        else:
            facts["Spent"] = figures.spending(summary.usage)
        own = {attempt.number for attempt in run.own_attempts}
        saved = Tally.of(each for call, each in savings(run).items() if call.attempt in own)
        if saved.tokens:
            facts["Saved by reuse"] = f"{figures.tokens(saved)} tokens, {figures.cost(saved)}"
        if summary.tags:
            facts["Tags"] = " ".join(self._span("=".join(tag)) for tag in summary.tags.items())
        yield "\n".join(f"- **{name}:** {fact}" for name, fact in facts.items())

    def attempt(self, attempt: Attempt, statuses: Collection[str]) -> Iterator[str]:
        run, live = self._recording.run, is_live(self._recording, attempt)
        which = f"Attempt {attempt.number} of {len(run.attempts)}"
        yield f"{which} made {figures.calls(count_calls(attempt))}."
        if attempt.ended and (error := attempt.ended.error):
            yield from self._block("Why it stopped", error.message)
        failures = [
            [str(each.call), self._label(attempt.calls[each.call - 1]), self._cell(each.message)]
            for each in failed_calls(attempt)
        ]
        yield from self._table("Failed calls", ["Call:", "Label", "Error"], failures)
        if isinstance(attempt.outcome, ev.Returned):
            language = "text" if isinstance(result := attempt.result, str) else "json"
            yield from self._block("Result", as_text(result), language)
        yield from self._table(
            "Phases", ["Phase", "Calls:", "Tokens:", "Cost:"], self._phases(attempt)
        )
        calls = [c for c in attempt.calls if not statuses or state_of(c, live=live) in statuses]
        calls.sort(key=lambda call: -call.usage.priced_usd)
        columns = ["Call:", "Status", "Phase", "Label", "Model", "Time:", "Tokens:", "Cost:"]
        rows = (self._call(call, live) for call in calls)
        yield from self._table("Calls, the costliest first", columns, rows, len(calls))
        changed = changed_files(edits_of_run(run, attempt), attempt)
        files = [[self._cell(each.path), each.status] for each in changed]
        yield from self._table("Files", ["Path", "Status"], files)
        if attempt.notices:
            yield from self._block("Notes", "\n".join(each.message for each in attempt.notices))
        if attempt.logs:
            yield from self._block("Log", "\n".join(each.text for each in attempt.logs), last=True)

    def _phases(self, attempt: Attempt) -> list[list[str]]:
        phases: dict[str | None, list[Tally]] = {}
        for call in attempt.calls if attempt.phases else ():
            phases.setdefault(call.made.phase, []).append(call.usage)
        return [
            [self._cell(title or ""), f"{len(usages):,}", *_amounts(Tally.of(usages))]
            for title, usages in phases.items()
        ]

    def _call(self, call: Call, live: bool) -> list[str]:
        started, ended = call.started_at, call.ended_at
        return [
            str(call.number),
            state_of(call, live=live),
            self._cell(call.made.phase or ""),
            self._label(call),
            self._cell(", ".join(models_used(call))),
            figures.duration((ended - started) / SECOND) if started and ended else "",
            *_amounts(call.usage),
        ]

    def _label(self, call: Call) -> str:
        return self._cell(redacted_label(call, self._redact))

    def _span(self, text: str) -> str:
        # Redacted first, since a cut may split a secret.
        line = safe(" ".join(self._redact(text).split()))
        if len(line) > CELL_LENGTH and not self._everything:
            line = f"{line[: CELL_LENGTH - 41]}…{line[-40:]}"
        fence = _fence(line, 1)
        pad = " " * ("`" in line)
        return line and f"{fence}{pad}{line}{pad}{fence}"

    def _cell(self, text: str) -> str:
        # Parsers disagree on whether a backslash can escape the one that escapes a bar.
        return self._span(text).replace("\\|", "\\ |").replace("|", "\\|")

    def _block(
        self, title: str, text: str, language: str = "text", *, last: bool = False
    ) -> Iterator[str]:
        whole = safe(self._redact(text))
        most = len(whole) if self._everything else BLOCK_LENGTH
        kept = whole[-most:] if last else whole[:most]
        fence = _fence(kept, 3)
        yield f"### {title}"
        yield f"{fence}{language}\n{kept}\n{fence}"
        if left := len(whole) - len(kept):
            yield f"{left:,} {'earlier' if last else 'more'} characters are left out."

    def _table(
        self, title: str, columns: Sequence[str], rows: Iterable[list[str]], length: int = 0
    ) -> Iterator[str]:
        """A column whose name ends in a colon holds numbers. Lazy `rows` come with a `length`."""
        length = len(rows) if isinstance(rows, list) else length
        if not (most := length if self._everything else min(length, MOST_ROWS)):
            return
        head = [name.rstrip(":") for name in columns]
        rule = ["---:" if name.endswith(":") else "---" for name in columns]
        yield f"### {title}"
        yield "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *islice(rows, most)))
        if most < length:
            yield f"{length - most:,} more are left out."


def _amounts(usage: Tally) -> list[str]:
    if usage.complete and not usage.tokens:
        return ["", ""]
    return [figures.tokens(usage), figures.cost(usage)]


def _fence(text: str, least: int) -> str:
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))
