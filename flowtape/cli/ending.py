"""How a command that stayed with a run ends: its result, its summary, and the exit code."""

import signal
from collections.abc import Sequence
from contextlib import suppress

from msgspec import UNSET

from flowtape._recorder.context import Context
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.views.summary import summarise
from flowtape.cli.text.next_step import command
from flowtape.cli.text.summary import summary_text
from flowtape.cli.text.terminal import inline, quoted, say, show, show_json, show_value

EXIT_CODES = {"completed": 0, "failed": 1, "degraded": 3, "paused": 4}
UNEXPECTED = 6


def report(
    context: Context,
    recording: Recording,
    *,
    quiet: bool,
    as_json: bool,
    again: Sequence[str] = (),
    unmet: Sequence[str] = (),
) -> None:
    """`again` are flags that a resume must repeat, and `unmet` what --expect found."""
    summary, run = summarise(recording), recording.run
    outcome = run.latest.outcome if run.attempts else None
    # Whoever closed the pipe has seen enough; the exit code is still the run's.
    with suppress(BrokenPipeError):
        if as_json:
            show_json(summary)
        elif isinstance(outcome, ev.Returned) and outcome.value is not UNSET:
            show_value(outcome.value)
    if not quiet or summary.status != "completed":
        say(summary_text(recording, summary, context.store.runs, again))
    for problem in unmet:
        say(inline(f"not as expected: {problem}"))


def report_start(recording: Recording, *, quiet: bool, as_json: bool) -> None:
    """Tell of a run that goes on without this command."""
    if as_json:
        show_json(summarise(recording))
    else:
        show(recording.run.id)
    for notice in recording.run.latest.notices:
        say(quoted(f"note: {notice.message}"))
    if not quiet:
        say(f"next: {command('watch', recording.run.id)}")


def exit_code(recording: Recording | None, stopped_by: int = signal.SIGINT) -> int:
    if recording is None or recording.status not in EXIT_CODES:
        return 128 + stopped_by
    return 0 if recording.ok else EXIT_CODES[recording.status]
