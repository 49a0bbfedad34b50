"""A run as text: how it stands, its calls, its log and its result. Long parts are cut, visibly."""

from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from flowtape._exporters import figures
from flowtape._exporters.text import as_text
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt, Call
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.views.authored import changed_files, edits_of_run
from flowtape._recorder.journal.views.call_report import (
    STATES,
    attempt_status,
    is_live,
    models_used,
    state_of,
)
from flowtape._recorder.journal.views.summary import answered_by, summarise
from flowtape._recorder.platform.clock import SECOND, now
from flowtape.cli.text.files import changed_line
from flowtape.cli.text.summary import summary_text
from flowtape.cli.text.terminal import answerers_text, inline, moment, one_line, section, table
from flowtape.operations.reports.calls import choose_calls

MOST_CALLS = 50
MOST_LINES = 20
# What is listed first when not all calls fit.
URGENT = ("failed", "running", "unfinished")
NUMBERS = ("CALL", "TIME", "TRIES", "TOKENS", "COST")


def provenance(recording: Recording) -> Iterator[str]:
    """Say where a run came from, unless it began here."""
    if mark := recording.run.redacted:
        lacking = "" if mark.content else " without content"
        yield f"a redacted copy{lacking} of the run with head {mark.head}"
    if parent := recording.run.created.parent:
        yield f"forked from {parent.run_id} after attempt {parent.attempts}"
    if imported := recording.run.created.imported:
        client = " ".join(filter(None, (imported.client, imported.version)))
        yield f"recorded by {client} in {imported.path}"
        if imported.missing:
            yield f"missing from that recording: {', '.join(imported.missing)}"


def run_text(
    recording: Recording,
    stored_runs: Path,
    number: int | None,
    statuses: Collection[str],
    everything: bool,
) -> str:
    parts = [summary_text(recording, summarise(recording), stored_runs)]
    if not recording.run.attempts and number is None:
        return "\n".join([*parts, *map(inline, provenance(recording))])
    attempt, most = recording.run.attempt(number), None if everything else MOST_LINES
    parts.append("\n".join(map(inline, [*_setting(recording, attempt), *provenance(recording)])))
    parts.append(_calls(recording, attempt, statuses, everything))
    if changed := changed_files(edits_of_run(recording.run, attempt), attempt):
        parts.append(section("files", "\n".join(map(changed_line, changed)), most))
    if attempt.notices:
        parts.append(section("notes", "\n".join(each.message for each in attempt.notices), most))
    if attempt.logs:
        parts.append(section("log", "\n".join(line.text for line in attempt.logs), most, last=True))
    if isinstance(attempt.outcome, ev.Returned):
        parts.append(section("result", as_text(attempt.result), most))
    return "\n\n".join(parts)


def _setting(recording: Recording, attempt: Attempt) -> Iterator[str]:
    started, ended = attempt.started, attempt.ended
    backend = " ".join(filter(None, (started.settings.backend, started.settings.model)))
    is_all_reused = attempt.calls and all(call.origin for call in attempt.calls)
    yield (
        f"attempt {attempt.number} of {len(recording.run.attempts)}"
        f" ({attempt_status(recording, attempt)}), started {moment(started.at)}"
        + (f" on {backend}" if backend and not is_all_reused else "")
    )
    if answerers := answered_by(attempt):
        yield f"answered by {answerers_text(answerers)}"
    if ended and ended.error and attempt is not recording.run.latest:
        yield f"it ended with: {ended.error.message}"
    commit = f" at {started.git_commit[:10]}" if started.git_commit else ""
    yield f"script {started.script.path}, run in {started.cwd}{commit}"
    if started.tags:
        yield f"tags {', '.join(map('='.join, started.tags.items()))}"
    if ev.present(started.args) is not None:
        yield f"args {one_line(as_text(started.args), 200)}"


def _calls(
    recording: Recording, attempt: Attempt, statuses: Collection[str], everything: bool
) -> str:
    live, calls = is_live(recording, attempt), choose_calls(recording, attempt, statuses)
    if not calls:
        return f"No call is {' or '.join(statuses)}." if statuses else "No calls."
    ranked = sorted(calls, key=lambda call: state_of(call, live=live) not in URGENT)
    most = len(calls) if everything else MOST_CALLS
    until = now() if live else attempt.last_at
    rows = [_row(call, live, until) for call in sorted(ranked[:most], key=lambda c: c.number)]
    used = [header for header in rows[0] if any(row[header] for row in rows)]
    text = table(used, ([row[header] for header in used] for row in rows), NUMBERS)
    if left := Counter(state_of(call, live=live) for call in ranked[most:]):
        kinds = ", ".join(f"{left[state]:,} {state}" for state in STATES if left[state])
        text += f"\nand {left.total():,} more ({kinds}); choose with --status, or pass --all"
    return text


def _row(call: Call, live: bool, until: int) -> dict[str, str]:
    usage, started = call.usage, call.started_at
    return {
        "CALL": str(call.number),
        "STATUS": state_of(call, live=live),
        "PHASE": one_line(call.made.phase or "", 24),
        "LABEL": one_line(call.label, 48),
        "TIME": figures.duration(((call.ended_at or until) - started) / SECOND) if started else "",
        "TRIES": str(len(call.tries)) if len(call.tries) > 1 else "",
        "TOKENS": figures.tokens(usage) if usage.tokens else "",
        "COST": figures.cost(usage) if usage.tokens else "",
        "MODEL": one_line(", ".join(models_used(call)), 40),
    }
