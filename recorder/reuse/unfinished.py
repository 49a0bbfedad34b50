"""The calls that earlier attempts started and got no result for, and which of them can go on.

Such a call may have left a conversation with a client, and half-made edits. The next live call with
its key takes its place: it continues that conversation, or else it starts afresh.
"""

from collections import defaultdict
from collections.abc import Iterator

from flowtape._recorder.journal.events import Failure
from flowtape._recorder.journal.model import Call, Run
from flowtape._recorder.permissions import grants_more

# The failures that say nothing about the conversation: the provider was down for too long.
_OUTAGES = ("server", "connection")


class Unfinished:
    """Those of a run's latest attempt, which is just starting."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._by_key: defaultdict[str, list[Call]] = defaultdict(list)
        self._restarts = {ref for each in run.attempts for ref in each.started.restarts}
        for attempt in (each for each in run.attempts[:-1] if not each.dry):
            # A result from the cache has its edits applied before its try is journalled.
            started = [
                call
                for call in attempt.calls
                if (call.tries and not call.sealed) or call.ref in run.files.written_by
                # A command just runs again, on whatever it left.
                if not call.is_command
            ]
            for call in started:
                waiting = self._by_key[call.made.key]
                waiting[:] = (
                    [each for each in waiting if each is not call.continued]
                    if call.continued
                    else waiting[1:]
                )
            for call in started:
                if call.error or not call.answer:
                    self._by_key[call.made.key].append(call)

    def __iter__(self) -> Iterator[Call]:
        """Yield those whose place no call has taken."""
        return (call for calls in self._by_key.values() for call in calls)

    def take(self, call: Call) -> Call | None:
        """Return the one whose place this live call takes."""
        waiting = self._by_key.get(call.made.key)
        return waiting.pop(0) if waiting else None

    def obstacle(self, earlier: Call) -> str | None:
        """Return why a call's conversation cannot be continued, apart from changes to files."""
        now, then = self._run.latest.started, self._run.attempts[earlier.attempt - 1].started
        new, old = now.settings, then.settings
        if earlier.attempt < self._run.first_local_attempt:
            return "it was recorded elsewhere"
        if not session_of(earlier):
            return "it left no conversation"
        if earlier.ref in self._restarts:
            return "it was given to --rerun"
        if earlier.error and not can_go_on(earlier.error):
            return "it failed"
        if (new.backend, new.model, new.aliases) != (old.backend, old.model, old.aliases):
            return "the backend or the model has changed"
        if now.cwd != then.cwd:
            return "it worked in another folder"
        if earlier.worktree and not own_sessions(self._run, earlier):
            return "its worktree belongs to the run that was forked"
        if grants_more(new, old) or grants_more(old, new):
            return "the permissions have changed"
        return None


def session_of(call: Call) -> str | None:
    """Return the id of the conversation in which a call last worked, if the client still has it."""
    for try_ in reversed(call.all_tries):
        if try_.retried or (try_.failed and try_.failed.error.kind == "session_lost"):
            return None
        if try_.session:
            return try_.session
    return None


def own_sessions(run: Run, call: Call) -> set[str]:
    """Return the conversations that this run made for a call. A fork's parent keeps its own."""
    first = max(run.first_local_attempt, len(run.attempts) - len(run.own_attempts) + 1)
    own = {each.session for each in call.tries if each.session and call.attempt >= first}
    return own | own_sessions(run, call.continued) if call.continued else own


def can_go_on(failure: Failure) -> bool:
    """Return whether a resume would continue the conversation of a call that failed so."""
    return failure.kind in _OUTAGES
