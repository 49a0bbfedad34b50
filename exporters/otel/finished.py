"""Which parts of a run will never change again. Spans and metrics describe only those."""

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt, Call
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.platform.clock import QUIET, now


def ending_of(recording: Recording, attempt: Attempt) -> ev.Ending | None:
    """Return how an attempt ended, or None while it may still go on."""
    if attempt.ended:
        return attempt.ended.status
    if attempt is not recording.run.latest:
        return "interrupted"
    may_go_on = abs(now() - attempt.last_at) < QUIET if attempt.imported else recording.held
    return None if may_go_on else "interrupted"


def outcome_of(call: Call) -> str:
    """Return the word for how a call ended. Telemetry has one for all calls without a result."""
    return call.state if call.answer else "cancelled"


def error_of(call: Call) -> str | None:
    """Return a word for what went wrong with a finished call."""
    return call.error.kind if call.error else "denied" if call.live and call.denied else None


def times_of(call: Call, attempt: Attempt) -> tuple[int, int]:
    """Return when a finished call stopped queueing, and when it ended."""
    start = call.started_at or call.made.at
    return start, max(start, call.ended_at or attempt.last_at)


def agent_name(call: Call) -> str | None:
    """Return the call's agentType. Its label would make a new span name and series each time."""
    return str(name) if (name := call.made.options.get("agentType")) else None
