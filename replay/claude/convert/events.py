"""Writes a launch as one attempt.

The script's run supplies only what the files cannot: options, exact prompts and what woke each
call. Keys, results, logs and the ending are always the files' own, and so is any prompt that
differs, so that a replay has something to be checked against.
"""

from collections import defaultdict, deque
from contextlib import suppress
from operator import attrgetter

from msgspec.structs import replace

from flowtape._recorder.account import project_path
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.keys import KEYED_OPTIONS, Keys, content_id
from flowtape._recorder.journal.model import Attempt, CallRef
from flowtape._recorder.journal.storage.writer import MemoryWriter
from flowtape._recorder.journal.stored import loaded
from flowtape._recorder.journal.views.summary import failed_calls
from flowtape._recorder.settings import Settings
from flowtape._recorder.workspace.agent_types import find_definition
from flowtape._replay.claude.convert.find_script import SourceFinder, reproduces, unconfirmed
from flowtape._replay.claude.convert.match_calls import Delivery, Trace
from flowtape._replay.claude.files.model import (
    CLIENT,
    ClientCall,
    ClientLaunch,
    ClientTry,
    Omission,
)
from flowtape._replay.claude.files.read import PREVIEWS
from flowtape._replay.claude.files.transcripts import is_prompt

_STALLED = ev.Failure(kind="timeout", message="The agent stalled, and another took its place.")


class EventWriter:
    """Adds attempts to a run. What the run already holds of a client call is not written again."""

    def __init__(self, journal: MemoryWriter) -> None:
        self._journal, run = journal, journal.recording.run
        self._run, self._keys = run, Keys(run)
        self._results: dict[str, CallRef] = {}
        self._requests: set[tuple[str, str | None]] = set()
        self._closed: set[str] = set()
        for attempt, call in ((each, call) for each in run.attempts for call in each.calls):
            for try_ in call.tries:
                if agent := try_.started.agent:
                    self._requests.update((agent, request.id) for request in try_.requests)
                    if call.answer or try_.failed:
                        self._closed.add(agent)
                    if call.state == "done" and not has_only_previews(attempt):
                        self._results[agent] = call.ref

    def write(
        self, launch: ClientLaunch, trace: Trace, omissions: list[Omission], sources: SourceFinder
    ) -> None:
        self._launch, self._sources = launch, sources
        self._clock, self._after = launch.at, ev.START
        self._calls: dict[ClientCall, int] = {}
        self._definitions: dict[str, str | None] = {}
        self._logs = deque(launch.logs or ())
        self._unconfirmed = {trace.client_calls[call] for call in unconfirmed(launch, trace)}
        self._begin(trace, omissions)
        asked = self._write_trace(trace)
        self._write_rest(asked, with_cached=not trace.followed)
        self._end()

    def _begin(self, trace: Trace, omissions: list[Omission]) -> None:
        launch = self._launch
        unknown = ev.ScriptRef(
            name=launch.name or self._run.name or "unknown",
            description=launch.description or "",
            path=launch.script_path or "",
            source=content_id(b""),
        )
        self._journal.store_source(trace.script.text if trace.script else "")
        started = ev.AttemptStarted(
            number=len(self._run.attempts) + 1,
            format=ev.FORMAT,
            at=launch.at,
            script=trace.script.ref if trace.script else unknown,
            args=launch.args,
            settings=Settings(backend=CLIENT, model=launch.model),
            cwd=launch.cwd or "",
            recorder=f"{CLIENT} {launch.version}" if launch.version else CLIENT,
            user=self._sources.user,
            project=project_path(launch.cwd, self._sources.environment) if launch.cwd else None,
            launch=ev.ClientLaunch(
                task=launch.task,
                logs=launch.logs is not None,
                args=launch.args_known,
                followed=trace.followed,
                reproduced=reproduces(launch, trace),
            ),
        )
        self._journal.append(started)
        for omission in omissions:
            self._journal.append(
                ev.Noted(code=omission.code, message=omission.message, at=launch.at)
            )

    def _write_trace(self, trace: Trace) -> dict[ClientCall, ev.CallMade]:
        """Write the steps that can be trusted, and return the script's calls that came later."""
        later = {}
        for index, step in enumerate(trace.steps):
            if isinstance(step, ev.SchemaStored):
                self._journal.store_schema(step)
            elif trace.trusted is not None and index >= trace.trusted:
                if isinstance(step, ev.CallMade) and (
                    client_call := trace.client_calls.get(step.call)
                ):
                    later[client_call] = replace(step, child=None, line=None)
            elif isinstance(step, Delivery):
                self._deliver(step)
            elif isinstance(step, ev.CallMade):
                self._call(step, trace.client_calls.get(step.call))
            elif isinstance(step, ev.Logged):
                self._place_log(step)
            elif not isinstance(step, ev.Returned | ev.Threw):
                self._journal.append(replace(step, at=self._clock))
        return later

    def _place_log(self, ours: ev.Logged) -> None:
        """Their lines have no times, so each goes where the script says the same, or last."""
        with suppress(ValueError):
            for _ in range(self._logs.index(ours.text, 0, 8) + 1):
                text = self._logs.popleft()
                swallowed = ours.swallowed and text == ours.text
                self._journal.append(replace(ours, text=text, swallowed=swallowed, at=self._clock))

    def _call(self, asked: ev.CallMade | None, client_call: ClientCall | None) -> None:
        made = replace(asked) if asked else ev.CallMade(call=0, prompt="")
        made.call, made.client_key = len(self._run.latest.calls) + 1, None
        made.after, made.at = self._after, self._clock
        if client_call:
            self._calls[client_call] = made.call
            is_closing = asked and asked.client_key == client_call.key and client_call.closing_key
            made.client_key = client_call.closing_key if is_closing else client_call.key
            made.client_salt = client_call.salt
            if not asked:
                made.prompt = client_call.prompt or client_call.preview or ""
                made.label, made.phase = client_call.label, client_call.phase
            elif client_call.prompt is not None and not is_prompt(client_call.prompt, asked):
                made.prompt = client_call.prompt
        if "agentType" in made.options:
            made.definition = self._definition(str(made.options["agentType"]))
        # A call whose prompt or options are unknown gets no key, so it is never reused wrongly.
        if (asked and client_call not in self._unconfirmed) or (
            client_call and _is_bare(client_call) and KEYED_OPTIONS.isdisjoint(made.options)
        ):
            made.key = self._keys.of(made, loaded(made.prompt))
        self._journal.append(made)
        self._journal.flush()

    def _definition(self, agent_type: str) -> str | None:
        if agent_type not in self._definitions:
            sources, text = self._sources, None
            with suppress(OSError, ValueError):
                found = (
                    find_definition(agent_type, f, sources.environment) for f in sources.folders
                )
                text = next(filter(None, found), None)
            self._definitions[agent_type] = text and self._journal.store_source(text)
        return self._definitions[agent_type]

    def _deliver(self, given: Delivery) -> None:
        self._clock = at = max(self._clock, given.at)
        self._after = delivery = given.delivery
        if given.kind == "timer":
            self._journal.append(ev.TimerFired(delivery=delivery, timer=given.number, at=at))
        elif given.kind == "child":
            script = given.script.ref if given.script else None
            if given.script:
                self._journal.store_source(given.script.text)
            loaded = ev.ChildLoaded(delivery=delivery, child=given.number, script=script, at=at)
            self._journal.append(replace(loaded, error=given.failure))
        else:
            self._answer(given)

    def _answer(self, given: Delivery) -> None:
        client_call, call = given.client_call, given.number
        delivery, at = given.delivery, self._clock
        if (
            client_call
            and client_call.done
            and (origin := client_call.origin or self._stored_result(client_call))
        ):
            client_call.origin, attempt, number = origin, origin.attempt, origin.call
            self._journal.append(
                ev.Reused(
                    delivery=delivery, call=call, from_attempt=attempt, from_call=number, at=at
                )
            )
            return
        answer = ev.Answered(
            delivery=delivery, call=call, error=given.failure, throws=given.throws, at=at
        )
        if client_call:
            self._write_tries(client_call, call)
            answer.value = ev.present(client_call.value)
            if client_call.done and given.failure:
                # The client may hand it to a later launch, which then spends nothing on it.
                self._closed.update(each.id for each in client_call.tries)
                self._requests.update((t.id, r.id) for t in client_call.tries for r in t.requests)
            elif client_call.done:
                client_call.origin = CallRef(self._run.latest.number, call)
        self._journal.append(answer)
        self._journal.flush()

    def _stored_result(self, client_call: ClientCall) -> CallRef | None:
        return self._results.get(client_call.tries[-1].id) if client_call.tries else None

    def _write_tries(self, client_call: ClientCall, call: int) -> None:
        for client_try in client_call.tries:
            requests = [
                r for r in client_try.requests if (client_try.id, r.id) not in self._requests
            ]
            if client_try.id in self._closed and not requests:
                continue
            self._journal.append(self._try_of(client_try, call))
            progress: list[ev.RequestMade | ev.ToolUsed] = [*requests, *client_try.tools.values()]
            for event in sorted(progress, key=attrgetter("at")):
                self._journal.append(replace(event, call=call, at=event.at or self._clock))
            if client_try is not client_call.tries[-1]:
                self._journal.append(
                    ev.TryFailed(call=call, error=_STALLED, at=client_try.ended or self._clock)
                )

    def _try_of(self, client_try: ClientTry, call: int) -> ev.TryStarted:
        return ev.TryStarted(
            call=call,
            backend=CLIENT,
            model=client_try.model,
            tools="reported" if client_try.transcript and not client_try.unreadable else "unknown",
            transcript=client_try.transcript,
            agent=client_try.id,
            at=client_try.started or self._clock,
        )

    def _write_rest(self, asked: dict[ClientCall, ev.CallMade], *, with_cached: bool) -> None:
        """Write what the script's run did not reach, in the order of the journal."""
        launch, calls = self._launch, self._run.latest.calls
        steps: dict[float, list[tuple[ClientCall, bool]]] = defaultdict(list)
        cached = (
            launch.cached if launch.cached is not None else [each for each in asked if each.origin]
        )
        for client_call in dict.fromkeys([*(cached if with_cached else ()), *launch.client_calls]):
            if client_call not in self._calls:
                steps[client_call.opened].append((client_call, False))
            is_answered = client_call in self._calls and calls[self._calls[client_call] - 1].answer
            if client_call.closed is not None and not is_answered:
                steps[max(client_call.closed, client_call.opened)].append((client_call, True))
        for client_call, closes in (step for place in sorted(steps) for step in steps[place]):
            if closes:
                given = Delivery(
                    "call",
                    self._calls[client_call],
                    client_call,
                    client_call.failure,
                    bool(client_call.throws),
                )
                self._deliver(
                    replace(given, delivery=self._run.last_delivery + 1, at=client_call.ended)
                )
            else:
                self._call(asked.get(client_call), client_call)
        for client_call in launch.client_calls:
            if calls[self._calls[client_call] - 1].answer is None:
                self._write_tries(client_call, self._calls[client_call])

    def _end(self) -> None:
        """A launch whose process was killed gets no end, like any attempt whose process died."""
        launch, attempt = self._launch, self._run.latest
        at = max(self._clock, launch.ended, attempt.last_at)
        for text in self._logs:
            self._journal.append(ev.Logged(text=text, after=self._after, at=at))
        if launch.outcome:
            self._journal.append(replace(launch.outcome, after=self._after, at=at))
        if launch.ending is None:
            return
        for call in attempt.calls:
            if call.answer is None:
                cancelled = ev.CallCancelled(call=call.number, reason="interrupted", at=at)
                self._journal.append(
                    replace(cancelled, reason="unawaited") if launch.finished else cancelled
                )
        ended = ev.AttemptEnded(status="interrupted", at=at)
        if launch.ending == "failed":
            ended.status = "failed"
            ended.error = launch.outcome.error if isinstance(launch.outcome, ev.Threw) else None
        elif launch.ending == "completed":
            ended.status = "degraded" if failed_calls(attempt) else "completed"
        self._journal.append(ended)


def new_events(journal: MemoryWriter) -> list[ev.Event]:
    """Return what was appended to a recording that was made around an existing Run."""
    return [event for event in journal.recording.events if not isinstance(event, ev.Unknown)]


def has_only_previews(attempt: Attempt) -> bool:
    """Whether some of its results are only as much of them as a run file keeps."""
    return any(notice.code == PREVIEWS for notice in attempt.notices)


def _is_bare(client_call: ClientCall) -> bool:
    if client_call.prompt is None or client_call.is_cut:
        return False
    # Only a call with a schema, which the files do not show, gives anything but text.
    return not client_call.done or isinstance(loaded(client_call.value), str)
