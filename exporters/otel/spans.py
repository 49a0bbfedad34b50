"""A run's spans, as a function of its journal.

A span is made only once it is final, so one that was sent live equals the one that a later export
would make. Tokens stand on `chat` spans alone, and so a sum over spans counts each once. Text from
prompts, results, logs and errors is added only through `Content`.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice, pairwise

from msgspec import Struct

from flowtape._exporters.otel import semconv
from flowtape._exporters.otel.attribution import attribution
from flowtape._exporters.otel.config import SignalOptions
from flowtape._exporters.otel.content import Attributes, Content
from flowtape._exporters.otel.finished import (
    agent_name,
    ending_of,
    error_of,
    outcome_of,
    times_of,
)
from flowtape._exporters.otel.ids import Ids
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt, Call, CallRef, Run, Tally
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.views.call_files import files_of, is_unchecked
from flowtape._recorder.journal.views.call_report import redacted_label
from flowtape._recorder.journal.views.summary import answered_by, count_calls, savings
from flowtape._recorder.platform.clock import SECOND

# The SDK's default limit for a span's events.
MAX_EVENTS = 128
MAX_LABEL = 1000


class SpanEvent(Struct, frozen=True, gc=False):
    name: str
    at: int
    attributes: Attributes


class Span(Struct, gc=False):
    """Times are the journal's. A span with an `error.type` attribute has failed."""

    trace: bytes
    id: bytes
    parent: bytes | None
    name: str
    start: int
    end: int
    attributes: Attributes
    client: bool = False
    message: str | None = None
    events: Sequence[SpanEvent] = ()
    # Trace and span id of the call whose result was reused.
    link: tuple[bytes, bytes] | None = None


def finished_spans(
    recording: Recording, options: SignalOptions, skip: Container[bytes] = (), since: int = 0
) -> Iterator[Span]:
    """Yield the final spans whose ids are not in `skip`, parents first.

    With `since`, only calls that have an event after the first `since` events are looked at.
    """
    attempts, new_events = recording.run.own_attempts, recording.events[since:]
    ongoing = attempts and not ending_of(recording, attempts[-1])
    if since and ongoing and not any(isinstance(event, ev.AttemptStarted) for event in new_events):
        numbers = sorted({getattr(event, "call", None) or 0 for event in new_events})
        calls = (call for number in numbers for call in attempts[-1].calls[number - 1 : number])
        yield from _AttemptSpans(recording, attempts[-1], options, skip).of_calls(calls)
        return
    for attempt in attempts:
        yield from _AttemptSpans(recording, attempt, options, skip).whole()


class _AttemptSpans:
    """The spans of one attempt."""

    def __init__(
        self, recording: Recording, attempt: Attempt, options: SignalOptions, skip: Container[bytes]
    ) -> None:
        self._recording, self._run, self._attempt = recording, recording.run, attempt
        self._options, self._skip, self._content = options, skip, Content(options)
        self._ids = Ids(recording.run.id, attempt)
        self._ending = ending_of(recording, attempt)
        self._common: Attributes = {
            semconv.RUN_ID: recording.run.id,
            semconv.ATTEMPT: attempt.number,
            **attribution(attempt, options, self._content.name),
        } | ({semconv.DRY: True} if attempt.dry else {})

    def whole(self) -> Iterator[Span]:
        if self._ending:
            if self._ids.root() not in self._skip:
                yield self._root()
            # A script can come back to a phase, so none is final before the attempt is.
            yield from self._phases()
        yield from self.of_calls(self._attempt.calls)

    def of_calls(self, calls: Iterable[Call]) -> Iterator[Span]:
        for call in calls:
            parent, over = self._ids.call(call.number), call.answer or self._ending
            if self._attempt.imported and not over:
                # Another client's files show a request before its usage is final.
                continue
            if over and parent not in self._skip:
                yield self._call(call, parent)
            for number, try_ in enumerate(call.tries, 1):
                place = f"call {call.number} try {number}"
                within = {
                    semconv.CALL: call.number,
                    semconv.TRY: number,
                    semconv.PHASE: call.made.phase and self._content.redact(call.made.phase),
                }
                for index, request in enumerate(try_.requests):
                    own = self._ids.request(f"{place} request {index}", request)
                    if own not in self._skip:
                        yield self._request(request, own, parent, within)
                # A copy, since a live run may have more by the time of the next span.
                for tool in list(try_.tools.values()):
                    own = self._ids.tool(place, tool, try_.started.agent)
                    if (tool.state != "running" or over) and own not in self._skip:
                        end = tool.at if tool.state != "running" else try_.ended_at
                        yield self._tool(tool, own, parent, within, end or self._attempt.last_at)

    def _span(
        self, own: bytes, parent: bytes | None, name: str, start: int, end: int, known: Attributes
    ) -> Span:
        attributes = self._common | {key: each for key, each in known.items() if each is not None}
        start = start or self._attempt.started.at
        return Span(self._ids.trace, own, parent, name, start, max(start, end), attributes)

    def _root(self) -> Span:
        attempt, started, content = self._attempt, self._attempt.started, self._content
        name, parent = content.name(started.script.name), self._run.created.parent
        counts, usage, answerers = count_calls(attempt), attempt.usage, answered_by(attempt)
        error = attempt.ended.error if attempt.ended else None
        failure = error.kind if error else None if self._ending == "completed" else self._ending
        attributes = {
            semconv.OPERATION: semconv.INVOKE_WORKFLOW,
            semconv.AGENT_NAME: name,
            semconv.GEN_AI_WORKFLOW: name,
            semconv.OPENINFERENCE_KIND: "CHAIN",
            semconv.STATUS: self._ending,
            semconv.ERROR_TYPE: failure,
            semconv.LINE: error.position.line if error and error.position else None,
            semconv.HEAD: _head_after(self._recording, attempt),
            semconv.BACKEND: answerers[0].backend if answerers else started.settings.backend,
            semconv.RECORDER: started.recorder,
            semconv.PARENT_RUN: parent.run_id if parent else None,
            semconv.GIT_COMMIT: started.git_commit,
            semconv.CALLS_TOTAL: counts.total,
            semconv.CALLS_LIVE: counts.live,
            semconv.CALLS_REUSED: counts.reused,
            semconv.CALLS_FAILED: counts.failed,
            **content.exchange(started.args, attempt.result),
        }
        if not attempt.dry:
            attributes |= _totals(usage)
        title, ids = f"{semconv.INVOKE_WORKFLOW} {name}", self._ids
        span = self._span(ids.root(), ids.outer, title, started.at, attempt.last_at, attributes)
        span.message = content.text(error and error.message)
        span.events = [
            SpanEvent(semconv.LOG_EVENT, line.at or span.start, {semconv.MESSAGE: text})
            for line in attempt.logs[-MAX_EVENTS:]
            if (text := content.text(line.text))
        ]
        return span

    def _phases(self) -> Iterator[Span]:
        """A phase lasts until the script last leaves it, and until its last call ends."""
        attempt = self._attempt
        ends = dict(attempt.phases)
        entered = [(c.title, c.at) for c in attempt.commands if isinstance(c, ev.PhaseEntered)]
        for (title, _), (_, left) in pairwise([*entered, ("", attempt.last_at)]):
            ends[title] = left
        for call in attempt.calls:
            if call.made.phase is not None:
                ends[call.made.phase] = max(ends[call.made.phase], times_of(call, attempt)[1])
        for title, start in attempt.phases.items():
            if (own := self._ids.phase(title)) not in self._skip:
                shown = self._content.redact(title)
                name = f"{semconv.PHASE_SPAN} {shown[:MAX_LABEL]}"
                attributes = {semconv.PHASE: shown, semconv.OPENINFERENCE_KIND: "CHAIN"}
                yield self._span(own, self._ids.root(), name, start, ends[title], attributes)

    def _call(self, call: Call, own: bytes) -> Span:
        made, content = call.made, self._content
        name = (agent := agent_name(call)) and content.name(agent)
        start, end = times_of(call, self._attempt)
        child = self._attempt.children.get(made.child or 0)
        attributes: Attributes = {
            semconv.OPERATION: semconv.INVOKE_AGENT,
            semconv.AGENT_NAME: name,
            semconv.OUTPUT_TYPE: "json" if "schema" in made.options else "text",
            semconv.CALL: made.call,
            semconv.LABEL: self._label(call),
            semconv.KEY: made.key or made.client_key,
            semconv.PHASE: made.phase and content.redact(made.phase),
            semconv.CHILD: content.name(child.name) if child else None,
            semconv.LINE: made.line,
            semconv.STATE: outcome_of(call),
            semconv.REUSED: call.state == "reused",
            semconv.TRIES: len(call.tries),
            semconv.ERROR_TYPE: error_of(call),
        }
        if call.tries:
            attributes[semconv.BACKEND] = call.tries[-1].started.backend
            attributes[semconv.QUEUED] = max(start - (made.at or start), 0) / SECOND
        if call.state == "reused":
            attributes |= self._reuse(call)
        attributes |= _files(self._run, call)
        if self._options.content:
            attributes |= content.exchange(call.prompt, call.value)
        parent = self._ids.root() if made.phase is None else self._ids.phase(made.phase)
        title = f"{semconv.INVOKE_AGENT} {name}" if name else semconv.INVOKE_AGENT
        span = self._span(own, parent, title, start, end, attributes)
        span.message = content.text(call.error and call.error.message)
        span.events = list(self._failed_tries(call))[-MAX_EVENTS:]
        span.link = self._link_to(call.origin) if call.origin else None
        return span

    def _label(self, call: Call) -> str | None:
        """A call without a label is known by the start of its prompt, which is content."""
        label = call.made.label
        if self._options.content and not label:
            return redacted_label(call, self._content.redact) or None
        if label and self._attempt.imported and not (self._options.content or call.made.line):
            # Only another client's files tell of this call. They hold that default as if the script
            # had chosen it, and the prompt may be cut short, or follow words of the client's own.
            prompt = " ".join(call.prompt.split())
            if label[:20].rstrip("… ") in prompt or label.startswith(prompt):
                return None
        return self._content.redact(label)[:MAX_LABEL] if label else None

    def _failed_tries(self, call: Call) -> Iterator[SpanEvent]:
        for number, try_ in enumerate(call.tries, 1):
            if failed := try_.failed:
                attributes = {semconv.TRY: number, semconv.ERROR_TYPE: failed.error.kind}
                if text := self._content.text(failed.error.message):
                    attributes[semconv.MESSAGE] = text
                yield SpanEvent(semconv.TRY_FAILED_EVENT, failed.at, attributes)

    @cached_property
    def _savings(self) -> dict[CallRef, Tally]:
        return savings(self._run)

    def _reuse(self, call: Call) -> Attributes:
        attributes: Attributes = {}
        if origin := call.origin:
            attributes[semconv.REUSED_ATTEMPT] = origin.attempt
            attributes[semconv.REUSED_CALL] = origin.number
        if cached := call.cached:
            attributes[semconv.CACHED_RUN] = cached.run_id
        if (saved := self._savings.get(call.ref)) and saved.tokens:
            attributes |= {semconv.SAVED_TOKENS: saved.tokens, semconv.SAVED_COST: saved.cost_usd}
        return attributes

    def _link_to(self, origin: Call) -> tuple[bytes, bytes] | None:
        # A fork does not know under which run's id an inherited attempt was exported.
        if (parent := self._run.created.parent) and origin.attempt <= parent.attempts:
            return None
        ids = Ids(self._run.id, self._run.attempts[origin.attempt - 1])
        return ids.trace, ids.call(origin.number)

    def _request(
        self, request: ev.RequestMade, own: bytes, parent: bytes, within: Attributes
    ) -> Span:
        usage, model = request.usage, self._content.name(request.model)
        attributes = {
            semconv.OPERATION: semconv.CHAT,
            semconv.PROVIDER: semconv.provider_name(request.provider, request.server),
            semconv.SERVER: request.server,
            semconv.STREAM: request.streamed,
            semconv.REQUEST_MODEL: model,
            semconv.RESPONSE_MODEL: self._content.name(request.response_model or request.model),
            semconv.RESPONSE_ID: request.id,
            semconv.FINISH_REASONS: [request.stop] if request.stop else None,
            semconv.ERROR_TYPE: request.error,
            semconv.AGGREGATED: request.aggregated or None,
            semconv.COMPLETE: usage.complete,
            **within,
        }
        # Counts that nobody knows are left out, where a 0 would say that they were free.
        if not self._attempt.dry and (usage.complete or usage.input_tokens or usage.output_tokens):
            write = (
                semconv.CACHE_WRITE_TOKENS
                if self._options.latest
                else semconv.CACHE_CREATION_TOKENS
            )
            attributes |= {
                semconv.INPUT_TOKENS: usage.input_tokens,
                semconv.OUTPUT_TOKENS: usage.output_tokens,
                semconv.CACHE_READ_TOKENS: usage.cache_read_tokens or None,
                write: usage.cache_write_tokens or None,
                semconv.REASONING_TOKENS: usage.reasoning_tokens or None,
                semconv.COST: usage.cost_usd,
            }
        name = f"{semconv.CHAT} {model}"
        span = self._span(own, parent, name, request.started, request.at, attributes)
        span.client = True
        return span

    def _tool(
        self, tool: ev.ToolUsed, own: bytes, parent: bytes, within: Attributes, end: int
    ) -> Span:
        summary = self._content.text(tool.summary)
        attributes = {
            semconv.OPERATION: semconv.EXECUTE_TOOL,
            semconv.TOOL_NAME: tool.name,
            semconv.TOOL_CALL_ID: tool.id,
            semconv.TOOL_WRITES: tool.writes,
            semconv.TOOL_ARGUMENTS: summary and self._content.structure({"summary": summary}),
            semconv.ERROR_TYPE: {"done": None, "running": "unfinished"}.get(tool.state, tool.state),
            **within,
        }
        name = f"{semconv.EXECUTE_TOOL} {tool.name}"
        return self._span(own, parent, name, tool.started, end, attributes)


def _files(run: Run, call: Call) -> Attributes:
    """Only counts: a file's name is content. A killed call's last edits are not known yet."""
    attributes: Attributes = (
        {} if call.sealed else {semconv.FILES_CHECKED: not is_unchecked(run, call)}
    )
    if call.answer and (files := files_of(run, call)):
        attributes[semconv.FILES_READ] = len(files.read)
        attributes[semconv.FILES_CHANGED] = len(files.changed)
        attributes[semconv.WHOLE_TREE] = files.depends_on.whole_tree is not None
    if check := call.check:
        attributes |= {semconv.CHECK_DECISION: check.decision, semconv.CHECK_REASON: check.reason}
    return attributes


def _totals(usage: Tally) -> Attributes:
    known = usage.complete or usage.tokens
    return {
        semconv.TOTAL_INPUT_TOKENS: usage.input_tokens if known else None,
        semconv.TOTAL_OUTPUT_TOKENS: usage.output_tokens if known else None,
        semconv.TOTAL_COST: usage.cost_usd,
        semconv.COMPLETE: usage.complete,
    }


def _head_after(recording: Recording, attempt: Attempt) -> str:
    """Return the head that the journal had when the attempt was its latest."""
    length = len(events := recording.events)
    if attempt is not recording.run.latest:
        following = recording.run.attempts[attempt.number].started
        length = next(index for index, event in enumerate(events) if event is following)
    # A script is stored just before the attempt that runs it, and `apply` is part of no attempt.
    while isinstance(events[length - 1], ev.SourceStored | ev.FilesApplied):
        length -= 1
    if length == len(events):
        return recording.head
    return next(islice(recording.heads(), length - 1, None))
