"""A run as the fold builds it: attempts, their calls, and the tries of live calls.

These hold the events themselves and add only what follows from them. Only the fold changes them.
A prompt is read through `Call.prompt` and a result through `Call.value`, and nowhere else, so that
nothing else need know that a large run's are on disk (see `stored`).
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import UNSET, Struct, field

from flowtape._recorder.errors import InputError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.history import History
from flowtape._recorder.journal.stored import Stored, bytes_on_disk, label_of, loaded
from flowtape._recorder.settings import DRY, EXEC, HUMAN
from flowtape._recorder.text import count

CallRef = ev.CallRef
Status = ev.Ending | Literal["running"]
CallState = Literal["queued", "running", "done", "reused", "failed", "cancelled", "waiting"]

# The notice that follows the last attempt of a run that was copied into the store from outside.
COPIED_IN = "copied-in"
# The notice that the user has given --trust to the scripts of such a run.
SCRIPT_TRUSTED = "script-trusted"
_BEFORE_ANY_REQUEST = ("setup", "auth", "unknown_agent_type")


class Tally(Struct, gc=False):
    """A sum of usage. `priced` and `complete` turn false once a price or a count is missing."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    # The cost of the requests that have a price.
    priced_usd: float = 0.0
    priced: bool = True
    complete: bool = True

    @classmethod
    def of(cls, parts: Iterable[Tally | ev.Usage]) -> Tally:
        total = cls()
        for part in parts:
            total.add(part)
        return total

    def add(self, part: Tally | ev.Usage) -> None:
        self.input_tokens += part.input_tokens
        self.output_tokens += part.output_tokens
        self.cache_read_tokens += part.cache_read_tokens
        self.cache_write_tokens += part.cache_write_tokens
        self.reasoning_tokens += part.reasoning_tokens
        self.complete &= part.complete
        if isinstance(part, Tally):
            self.priced_usd += part.priced_usd
            self.priced &= part.priced
        elif part.cost_usd is not None:
            self.priced_usd += part.cost_usd
        elif part.input_tokens or part.output_tokens:
            self.priced = False

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def cost_usd(self) -> float | None:
        """None where a price is missing, or where work was done and nothing is known of it."""
        if not self.priced or not (self.complete or self.tokens):
            return None
        return round(self.priced_usd, 10)


class Try(Struct, gc=False):
    """One time that a backend was asked to answer a call. A retry or a repair is another try."""

    started: ev.TryStarted
    # Where in the journal it starts, and ends.
    start_index: int
    end_index: int | None = None
    requests: list[ev.RequestMade] = []
    tools: dict[str, ev.ToolUsed] = {}
    reads: tuple[ev.Access, ...] = ()
    session: str | None = None
    failed: ev.TryFailed | None = None
    # Whether someone had its call start afresh, during this try or in the wait after it.
    retried: bool = False
    ended_at: int | None = None

    @property
    def dry(self) -> bool:
        return self.started.backend == DRY

    @property
    def rejected(self) -> Any:
        """The answer that the schema rejected, or UNSET."""
        failed = self.failed
        return loaded(failed.output) if failed and failed.error.kind == "schema" else UNSET

    @property
    def whole_error(self) -> Any:
        """The whole of an error message that was cut, or UNSET."""
        failed = self.failed
        return loaded(failed.output) if failed and failed.error.kind != "schema" else UNSET

    @property
    def metered(self) -> bool:
        """Whether its recorded requests account for all that it spent."""
        if self.requests:
            return self.ended_at is not None
        refused = self.failed is not None and self.failed.error.kind in _BEFORE_ANY_REQUEST
        is_free = self.started.backend in (DRY, HUMAN, EXEC)
        return refused or is_free or self.started.cached is not None

    @property
    def wrote(self) -> bool:
        """Whether files may have changed. A try with tools that never ended counts as writing."""
        if self.started.cached:
            return any(access.edited for access in self.reads)
        if self.started.tools == "reported" and self.ended_at is not None:
            return any(tool.writes for tool in self.tools.values())
        return self.started.tools != "none" and not (self.failed and self.failed.not_started)


class Call(Struct, gc=False):
    """One agent() call of one attempt."""

    attempt: int
    number: int
    made: ev.CallMade
    # Where `made` and `answer` stand in the journal. Unlike times, these never go backwards.
    made_index: int
    answer_index: int | None = None
    tries: list[Try] = []
    state: CallState = "queued"
    # Whether a backend was asked, or the call was refused on its way to one.
    live: bool = False
    answer: ev.Answered | ev.Reused | None = None
    error: ev.Failure | None = None
    # The live call whose result a reused call was given.
    origin: Call | None = None
    # The cut-off call of an earlier attempt whose conversation this one went on with.
    continued: Call | None = None
    cancelled: ev.CallCancelled | None = None
    worktree: ev.WorktreeChanged | None = None
    # Why an earlier result that fitted it was not used, or was used in spite of a doubt.
    check: ev.ResultChecked | None = None
    # Where in the journal the user chose to keep this call's result, and the event.
    kept: tuple[tuple[int, ev.ResultChecked], ...] = ()
    # The latest order that concerned it.
    order: ev.OrderGiven | None = None
    # Where the result came from, if --cache took it from another run.
    cached: ev.Cached | None = None
    # Whether whatever answered the call could not see files.
    sealed: bool = True

    @property
    def ref(self) -> CallRef:
        return CallRef(self.attempt, self.number)

    @property
    def prompt(self) -> str:
        return loaded(self.made.prompt)

    @property
    def label(self) -> str:
        """The script's label, else the start of the prompt, which may be confidential."""
        prompt: str | Stored = self.made.prompt
        return self.made.label or (prompt.label if isinstance(prompt, Stored) else label_of(prompt))

    @property
    def asks_a_person(self) -> bool:
        return self.made.options.get("backend") == HUMAN

    @property
    def is_command(self) -> bool:
        return self.made.options.get("backend") == EXEC

    @property
    def read_only(self) -> bool:
        return self.made.options.get("readOnly") is True

    @property
    def is_agent(self) -> bool:
        """Whether it is the kind of call that caps count."""
        return self.made.options.get("backend") not in (HUMAN, EXEC)

    @property
    def is_origin(self) -> bool:
        """Whether it holds a result that later attempts can reuse."""
        return type(self.answer) is ev.Answered and not self.error

    @property
    def refs(self) -> list[CallRef]:
        """The calls whose edits are its own: the one that gave its result, and any it continued."""
        source = self.origin or self
        # A call that takes over a worktree records the edits in it again.
        earlier = source.continued.refs if source.continued and not source.worktree else ()
        return [*earlier, source.ref]

    @property
    def value(self) -> Any:
        answer = (self.origin or self).answer
        return loaded(answer.value) if isinstance(answer, ev.Answered) else None

    @property
    def weight(self) -> int:
        """How many small results its own counts as in a batch, which must fit in memory."""
        answer = (self.origin or self).answer
        return 1 + bytes_on_disk(answer.value) // 512 if isinstance(answer, ev.Answered) else 1

    @property
    def started_at(self) -> int | None:
        """When the call stopped queueing."""
        return self.tries[0].started.at if self.tries else None

    @property
    def ended_at(self) -> int | None:
        ending = self.answer or self.cancelled
        return ending.at if ending else None

    @property
    def all_tries(self) -> list[Try]:
        """The tries that led to the call's result, in this attempt and in earlier ones."""
        source = self.origin or self
        return source.continued.all_tries + source.tries if source.continued else source.tries

    @property
    def requests(self) -> list[ev.RequestMade]:
        return [request for try_ in self.tries for request in try_.requests]

    @property
    def tools(self) -> list[ev.ToolUsed]:
        return [tool for try_ in self.tries for tool in try_.tools.values()]

    @property
    def usage(self) -> Tally:
        """What this call spent in this attempt: nothing, if it was reused."""
        total = Tally()
        for try_ in self.tries:
            for request in try_.requests:
                total.add(request.usage)
            total.complete &= try_.metered
        return total

    @property
    def output_tokens(self) -> int:
        """What the call's result counts against the script's budget, live or reused."""
        total = 0
        for try_ in self.all_tries:
            for request in try_.requests:
                total += request.usage.output_tokens
            if try_.started.cached:
                total += try_.started.cached.usage.output_tokens
        return total

    @property
    def wrote(self) -> bool:
        """Whether whatever answered the call may have changed files."""
        return not self.sealed and any(try_.wrote for try_ in self.all_tries)

    @property
    def denied(self) -> list[ev.ToolUsed]:
        """The tools that whatever answered the call was refused."""
        tools = (tool for try_ in self.all_tries for tool in try_.tools.values())
        return [tool for tool in tools if tool.state == "denied"]


class Attempt(Struct):
    """One pass of the script from its first line."""

    started: ev.AttemptStarted
    # Deliveries with higher numbers are new in this attempt.
    inherited_deliveries: int
    # Call n is calls[n - 1].
    calls: list[Call] = []
    commands: list[ev.Command] = []
    deliveries: list[ev.Delivery] = []
    logs: list[ev.Logged] = []
    notices: list[ev.Noted] = []
    orders: list[ev.OrderGiven] = []
    # Title -> when the phase was first entered, or named by a call.
    phases: dict[str, int] = {}
    children: dict[int, ev.ScriptRef] = {}
    outcome: ev.Returned | ev.Threw | None = None
    ended: ev.AttemptEnded | None = None
    # The requests so far, kept up as events arrive.
    spent: Tally = field(default_factory=Tally)
    # Its working folder, relative to the one that its snapshots are of.
    subfolder: str = ""
    open_tries: int = 0
    last_at: int = 0

    @property
    def number(self) -> int:
        return self.started.number

    @property
    def dry(self) -> bool:
        return self.started.settings.backend == DRY

    @property
    def imported(self) -> bool:
        """Whether another client made it, and flowtape read it from that client's files."""
        return self.started.launch is not None

    @property
    def made_here(self) -> bool:
        """An attempt that was imported or copied is someone else's, though it is in the store."""
        return not (self.imported or any(each.code == COPIED_IN for each in self.notices))

    @property
    def usage(self) -> Tally:
        total = Tally.of([self.spent])
        total.complete &= self.dry or not self.open_tries
        return total

    @property
    def open_questions(self) -> list[Call]:
        """The questions that it ended with, and that nobody has answered since."""
        return [call for call in self.calls if call.state == "waiting" and not call.order]

    @property
    def result(self) -> Any:
        return ev.present(self.outcome.value) if isinstance(self.outcome, ev.Returned) else None

    @property
    def swallowed_errors(self) -> list[str]:
        """Errors in the script's own code that parallel() or pipeline() turned into null."""
        if not (lines := [line for line in self.logs if line.swallowed]):
            return []
        # An error right after a failed call is that call's, and is reported with it.
        failures = {call.answer.delivery for call in self.calls if call.answer and call.error}
        return [line.text for line in lines if line.after not in failures]


class Run(Struct):
    """Everything that a journal says."""

    created: ev.RunCreated
    attempts: list[Attempt] = []
    sources: dict[str, str] = {}
    schemas: dict[str, Any] = {}
    # Each kind of event that only a later release knows -> the attempts in which it occurs.
    unknown_events: dict[str, list[int]] = {}
    # Set in a copy that `share` made.
    redacted: ev.Redacted | None = None
    files: History = field(default_factory=History)
    # How many events were folded, and the highest delivery number among them.
    length: int = 1
    last_delivery: int = ev.START

    @property
    def id(self) -> str:
        return self.created.run_id

    @property
    def latest(self) -> Attempt:
        return self.attempts[-1]

    @property
    def name(self) -> str:
        return self.latest.started.script.name if self.attempts else ""

    @property
    def own_attempts(self) -> list[Attempt]:
        """The attempts that this run paid for: a fork's inherited ones are its parent's."""
        return self.attempts[self.created.parent.attempts if self.created.parent else 0 :]

    @property
    def usage(self) -> Tally:
        return Tally.of(attempt.usage for attempt in self.own_attempts)

    def require_original(self, verb: str) -> None:
        """Refuse to act on a shared copy, whose script, results and files are not the run's."""
        if self.redacted:
            raise InputError(
                f"Run {self.id} is a redacted copy, so it cannot be {verb}. Ask for the original,"
                " or look at the copy with show, view, usage or audit."
            )

    def folder_of(self, call: Call) -> str:
        """Return the folder that a call worked in, relative to the one that was recorded."""
        return self.attempts[call.attempt - 1].subfolder

    def attempt(self, number: int | None) -> Attempt:
        """Return the attempt that a user named, or the latest if they named none."""
        if not self.attempts:
            raise InputError(f"Run {self.id} has no attempt, and so no calls to look at.")
        if number is not None and not 0 < number <= len(self.attempts):
            had = count(len(self.attempts), "attempt")
            raise InputError(f"There is no attempt {number}: run {self.id} has {had}.")
        return self.attempts[number - 1 if number else -1]

    @property
    def first_local_attempt(self) -> int:
        """The number from which on attempts were made with this store, and can be believed."""
        return 1 + max((each.number for each in self.attempts if not each.made_here), default=0)

    def call(self, ref: CallRef) -> Call:
        return self.attempts[ref.attempt - 1].calls[ref.call - 1]

    def options_of(self, call: Call) -> dict[str, Any]:
        """Return a call's options with the schema itself, where the journal has its id."""
        options = call.made.options
        schema = options.get("schema")
        return options if schema is None else options | {"schema": self.schemas[schema]}

    def script_of(self, attempt: Attempt, child: int | None) -> ev.ScriptRef:
        """Return the script that a command came from."""
        return attempt.children.get(child or 0, attempt.started.script)
