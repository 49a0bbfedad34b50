"""The journal's vocabulary: one class for each kind of line. This file is the format.

A journal is a `run` event, then attempts. Within an attempt there are three kinds of event:

- a *delivery* is something that the script was given. Their order is all of a run's
  nondeterminism. Each has a run-wide number, which it keeps when a resume delivers it again;
  the script's start is delivery 0.
- a *command* is something that the script did. `after` is the delivery that woke it.
- the rest tell how live calls went. The script never sees them.

Times are microseconds since the Unix epoch. Calls, timers and children count from 1 in each
attempt. A field at its default is left out of the line.

The format grows without a new number: add an event, or a field with a default. A reader that
lacks either carries it along. Only a change that such a reader would get wrong needs a new
`FORMAT`: another meaning for a field, another value in a Literal, or another kind of delivery.
"""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from flowtape._recorder.settings import Settings

FORMAT = 3
START = 0
LARGEST = 2**53

Time = Annotated[int, Meta(ge=0, le=LARGEST)]
Tokens = Annotated[int, Meta(ge=0, le=LARGEST)]
Ending = Literal["completed", "degraded", "failed", "paused", "interrupted"]
Language = Literal["javascript", "python"]
# What a backend's agents can do to files: nothing, what their reported tools do, or anything.
Tools = Literal["none", "reported", "unknown"]
# Of a repository, versions and content are kept; of another folder, only versions; and of one that
# is too large, only the versions of files that calls named.
Scope = Literal["content", "versions", "named"]
GIT = ".git"
# A version of a file, as in `Change`, and the one that an edit tool makes of it.
Rewrite = tuple[str | None, str | None]
Action = Literal["pause", "interrupt", "stop", "retry", "answer"]


class Part(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """A value inside an event."""


class CallRef(Struct, frozen=True, gc=False):
    """Names a call within its run."""

    attempt: int
    call: int


class Position(Part, frozen=True, kw_only=True):
    """A place in a script. Lines and columns count from 1."""

    file: str
    line: int
    column: int


class Failure(Part, frozen=True, kw_only=True):
    """What went wrong. `kind` is a stable word; `message` is for people."""

    kind: str
    message: str
    position: Position | None = None
    stack: str | None = None
    # When a quota or a rate limit is expected to lift.
    resets_at: Time | None = None


class Usage(Part, frozen=True, kw_only=True):
    """Tokens of one request. Cache counts are parts of input; reasoning is part of output."""

    input_tokens: Tokens = 0
    output_tokens: Tokens = 0
    cache_read_tokens: Tokens = 0
    cache_write_tokens: Tokens = 0
    cache_write_1h_tokens: Tokens = 0
    reasoning_tokens: Tokens = 0
    # Searches that the provider ran, which it bills by number.
    web_searches: Tokens = 0
    # None is unknown, never free.
    cost_usd: float | None = None
    # False: the counts are a lower bound.
    complete: bool = True


class Access(Part, frozen=True, kw_only=True):
    """What a tool call did with files. A backend reports absolute paths.

    The journal has those inside the recorded folder relative to it, with "" for the folder itself.
    """

    # Files whose content or absence it saw.
    read: tuple[str, ...] = ()
    # Folders of which it saw the names of everything below.
    listed: tuple[str, ...] = ()
    # Files or folders of which it saw the content of everything below.
    searched: tuple[str, ...] = ()
    # Files that it changed, where it is an edit tool, which changes no others.
    edited: tuple[str, ...] = ()
    # Files that the client put into the agent's context unasked, such as CLAUDE.md.
    instructions: tuple[str, ...] = ()
    # It may have seen any file, and git's state.
    everything: bool = False
    # It used the network or another service, so it may give another answer on the same files.
    network: bool = False


class Change(Part, frozen=True, kw_only=True):
    """A file that differs from the snapshot before. An absent version means that it did not exist.

    A version is `f:` for a file, `x:` for an executable or `l:` for a link, and then a hash.
    The path `.git` stands for the repository's HEAD, and its versions are commits.
    """

    path: str
    old: str | None = None
    new: str | None = None
    # The calls that may have made the change. With none, it came from outside the run.
    calls: tuple[int, ...] = ()
    # An edit tool named the file, and nothing that could have written it unseen was running.
    # That the user had no part in the change is proven only by that tool's `rewrites`.
    proven: bool = False


class GitState(Part, frozen=True, kw_only=True):
    """The user's repository, apart from its files."""

    head: str | None = None
    branch: str | None = None
    # A hash of the index and of every branch and tag.
    rest: str = ""
    # Whether HEAD is a descendant of the one before.
    descends: bool = False


class Cached(Part, frozen=True, kw_only=True):
    """The result of another run that --cache took, and what it cost there."""

    run_id: str
    attempt: int
    call: int
    # When it was given. With the call's number, this tells one result from all its copies.
    answered_at: Time
    usage: Usage


class Cacheable(Part, frozen=True, kw_only=True):
    """The live calls of an attempt that --cache might have saved, and what they cost."""

    calls: int
    usage: Usage


class ScriptRef(Part, frozen=True, kw_only=True):
    """A workflow script as it was launched. `source` is the id of a `source` event."""

    name: str
    description: str
    path: str
    source: str
    language: Language = "javascript"
    phases: tuple[str, ...] = ()


class Parent(Part, frozen=True, kw_only=True):
    """The run that a fork was copied from, and how many of its attempts the copy holds."""

    run_id: str
    head: str
    attempts: int


class Imported(Part, frozen=True, kw_only=True):
    """Where a run that another client recorded came from, and what its files lacked."""

    client: str
    path: str
    version: str | None = None
    session: str | None = None
    missing: tuple[str, ...] = ()


class ClientLaunch(Part, frozen=True, kw_only=True):
    """Marks an attempt as imported, and says how much of it the client's files held."""

    # The client's id for the launch.
    task: str | None = None
    # Whether the files hold its args, and its log lines.
    args: bool = False
    logs: bool = False
    # Whether its script, run again on the recorded results, made every recorded call.
    followed: bool = False
    # Whether that run also gave the recorded prompts, log lines and ending.
    reproduced: bool = False


class Tagged(Struct, kw_only=True, omit_defaults=True, gc=False, tag_field="event"):
    """A line of the journal."""


class RunCreated(Tagged, tag="run", kw_only=True):
    """The first line of every journal."""

    format: int
    run_id: str
    at: Time
    parent: Parent | None = None
    imported: Imported | None = None
    # Random, and left out of a shared copy. So its head gives away nothing that such a copy lacks.
    nonce: str | None = None


class Redacted(Tagged, tag="redacted", kw_only=True):
    """The journal is a copy that `share` made. Its texts are not the run's, so it is only read."""

    # The original's.
    head: str
    # False: it has only structure, times and usage.
    content: bool
    # How many of each kind were taken out.
    removed: dict[str, int] = {}


class SourceStored(Tagged, tag="source", kw_only=True):
    """The text of a script or of an agent definition, stored once. `id` is a hash of it."""

    id: str
    text: str


class SchemaStored(Tagged, tag="schema", kw_only=True):
    """A JSON Schema that calls ask for, stored once. `id` is a hash of it."""

    id: str
    schema: Any


class AttemptStarted(Tagged, tag="attempt", kw_only=True):
    """The script starts from its first line: the run itself, then each resume."""

    number: int
    # A resume may be made by a later release than the one that began the run.
    format: int = 1
    at: Time
    script: ScriptRef
    args: Any = UNSET
    settings: Settings
    cwd: str
    git_commit: str | None = None
    # The program that made the attempt, such as "flowtape 0.1.0".
    recorder: str
    # Live results of earlier attempts, by delivery number, that must never be reused.
    discards: tuple[int, ...] = ()
    # Calls that were cut off in earlier attempts, and whose conversations must not be continued.
    restarts: tuple[CallRef, ...] = ()
    # The name of a backend function, and a hash of its code.
    function: str | None = None
    traceparent: str | None = None
    launch: ClientLaunch | None = None
    # Whom its cost is booked to. `project` is the path of the project's root.
    user: str | None = None
    project: str | None = None
    tags: dict[str, str] = {}


class AttemptEnded(Tagged, tag="end", kw_only=True):
    """An attempt without this event is still running, or its process died."""

    status: Ending
    error: Failure | None = None
    cacheable: Cacheable | None = None
    at: Time


class Noted(Tagged, tag="notice", kw_only=True):
    """Something that the recorder wants people to know."""

    code: str
    message: str
    call: int | None = None
    at: Time


# Commands


class Issued(Tagged, kw_only=True):
    """Something that the script did. The script host leaves `after` and `at` to the loop."""

    after: int = START
    at: Time = 0


class CallMade(Issued, tag="call", kw_only=True):
    """agent(). `options` are as written, less label and phase, with a schema's id for a schema."""

    call: int
    prompt: str
    options: dict[str, Any] = {}
    label: str | None = None
    phase: str | None = None
    key: str = ""
    # The id of the source that defines the call's agentType.
    definition: str | None = None
    # The key that the recording client gave an imported call.
    client_key: str | None = None
    # When a call runs a second time, that client mixes this into the keys of the calls after it.
    client_salt: str | None = None
    # The child workflow that made the call, and the line of that script or of the main one.
    child: int | None = None
    line: int | None = None


class CallRepeated(Issued, tag="repeat", kw_only=True):
    """Stands for a `call` with the prompt, key and definition of a call of an earlier attempt.

    Its options, label and phase are that call's too, unless they are given. New in format 3.
    """

    call: int
    from_attempt: int
    from_call: int
    options: dict[str, Any] | UnsetType = UNSET
    label: str | UnsetType | None = UNSET
    phase: str | UnsetType | None = UNSET
    child: int | None = None
    line: int | None = None


class PhaseEntered(Issued, tag="phase", kw_only=True):
    """phase(), or the start of a child workflow."""

    title: str


class Logged(Issued, tag="log", kw_only=True):
    """log() or console, or the dialect's own line about a failure."""

    text: str
    # The line reports an error in the script's code that parallel() or pipeline() made null.
    swallowed: bool = False


class TimerSet(Issued, tag="timer", kw_only=True):
    """setTimeout()."""

    timer: int
    ms: int


class TimerCleared(Issued, tag="clear", kw_only=True):
    """clearTimeout() on a timer that had not fired."""

    timer: int


class ChildAsked(Issued, tag="child", kw_only=True):
    """workflow(), by saved name or by path."""

    child: int
    name: str | None = None
    path: str | None = None


class Returned(Issued, tag="return", kw_only=True):
    """The script ended well."""

    value: Any = UNSET


class Threw(Issued, tag="throw", kw_only=True):
    """The script ended with an error."""

    error: Failure


# Deliveries


class Delivered(Tagged, kw_only=True):
    """Something that the script was given."""

    delivery: int
    at: Time


class Answered(Delivered, tag="result", kw_only=True):
    """A live call ended. With an `error`, agent() gave null, or threw if `throws`.

    Only an imported call can have both: Claude Code gives "" for an agent that a hook stopped.
    """

    call: int
    value: Any = None
    error: Failure | None = None
    throws: bool = False


class Reused(Delivered, tag="reuse", kw_only=True):
    """A call was given the result of a live call of an earlier attempt."""

    call: int
    from_attempt: int
    from_call: int


class TimerFired(Delivered, tag="fire", kw_only=True):
    """A timer ran out, or a resume skipped a wait that was already served."""

    timer: int


class ChildLoaded(Delivered, tag="load", kw_only=True):
    """A child workflow's script was found, or workflow() threw `error`."""

    child: int
    script: ScriptRef | None = None
    error: Failure | None = None


# Live calls


class TryStarted(Tagged, tag="try", kw_only=True):
    """A backend took up a call. The try ends with the call's next try_failed, result or cancel."""

    call: int
    backend: str
    model: str | None = None
    tools: Tools = "none"
    # A file in the run's folder.
    transcript: str | None = None
    # The recording client's id for the agent of an imported try.
    agent: str | None = None
    # The call of an earlier attempt that was cut off, and whose conversation this try continues.
    continues: CallRef | None = None
    # No backend was asked: the try stands for the one in another run that gave the result.
    cached: Cached | None = None
    # The id of the Temporal activity, if a worker served it. A resume re-attaches under that id.
    activity: str | None = None
    # The name and version of the package that the backend is from, if it is not built in.
    package: str | None = None
    at: Time


class RequestMade(Tagged, tag="request", kw_only=True):
    """A model request of the call's current try ended, well or not."""

    call: int
    # The attempt that `call` is of, if that left it with a worker and this one has no use for it.
    attempt: int | None = None
    provider: str
    model: str
    # Only where it differs from `model`.
    response_model: str | None = None
    id: str | None = None
    usage: Usage
    stop: str | None = None
    # A failure's kind.
    error: str | None = None
    # As the provider reported them, where they are not its standard ones. Each changes the price.
    service_tier: str | None = None
    speed: str | None = None
    region: str | None = None
    # Known where flowtape made the request itself: the server's host, and whether it streamed.
    server: str | None = None
    streamed: bool | None = None
    # The backend gave only a total for several requests.
    aggregated: bool = False
    started: Time
    at: Time


class ToolUsed(Tagged, tag="tool", kw_only=True):
    """An agent's tool call began (`running`) or ended. A later event replaces one with its id."""

    call: int
    id: str
    name: str
    state: Literal["running", "done", "failed", "denied"]
    # Whether it may have changed files.
    writes: bool = False
    # A short account of its input, such as a path or a command.
    summary: str | None = None
    # None: not known, which counts as having seen everything.
    access: Access | None = None
    # What an edit tool makes of its files, by its own account. None: that was not worked out.
    rewrites: tuple[Rewrite, ...] | None = None
    started: Time
    at: Time


class FilesRead(Tagged, tag="read", kw_only=True):
    """The call's current try saw files other than through a tool call."""

    call: int
    access: Access
    at: Time


class SessionStarted(Tagged, tag="session", kw_only=True):
    """The client keeps the conversation of the call's current try under this id."""

    call: int
    id: str
    at: Time


class TryFailed(Tagged, tag="try_failed", kw_only=True):
    """A try gave no usable answer.

    `output` is the answer that the schema rejected or, with an error of another kind, the whole of
    a message that was cut.
    """

    call: int
    error: Failure
    output: Any = UNSET
    # It is known that no program was started for the try, so it did nothing.
    not_started: bool = False
    at: Time


class WorktreeChanged(Tagged, tag="worktree", kw_only=True):
    """A call's git worktree was created from `base`, kept because it changed, or removed."""

    call: int
    state: Literal["created", "kept", "removed"]
    path: str
    branch: str
    base: str
    at: Time


class CallCancelled(Tagged, tag="cancel", kw_only=True):
    """The call will get no result in this attempt."""

    call: int
    reason: Literal["unawaited", "paused", "interrupted"]
    at: Time


class OrderGiven(Tagged, tag="order", kw_only=True):
    """Someone steered the attempt. An answer may come after its end, so it has no `at`."""

    id: str
    # `pause` and `interrupt` concern the attempt, and the others one call.
    action: Action
    attempt: int
    call: int | None = None
    value: Any = UNSET
    # The user and the machine.
    by: str
    time: Time


# Files


class SnapshotTaken(Tagged, tag="snapshot", kw_only=True):
    """How the files differ from the snapshot before. One that found nothing new is left out."""

    # An attempt's first snapshot names the folder, and says how much of it is recorded.
    folder: str | None = None
    scope: Scope | None = None
    # A run's first names the list of all files and versions, which is kept in the run's folder.
    tree: str | None = None
    # The call whose own worktree this is a snapshot of.
    worktree: int | None = None
    # flowtape made these changes itself: it put back a reused call's edits, or took edits out.
    cause: Literal["restored", "reverted"] | None = None
    # The attempt that the changes' `calls` are of, if that was killed before it could record them.
    attempt: int | None = None
    changes: tuple[Change, ...] = ()
    # Files that existed before and are recorded from now on, and their versions.
    noticed: dict[str, str] = {}
    # From now on these count only for calls that name them: ignored files, and flowtape's own.
    unlisted: tuple[str, ...] = ()
    git: GitState | None = None
    at: Time


class ResultChecked(Tagged, tag="check", kw_only=True):
    """An earlier result fitted a call, and was in doubt. It was `kept` because the user said so."""

    call: int
    result: CallRef
    decision: Literal["stale", "kept"]
    reason: str
    message: str
    paths: tuple[str, ...] = ()
    at: Time


class FilesApplied(Tagged, tag="applied", kw_only=True):
    """`flowtape apply` or `undo` changed a folder. It is part of no attempt, so it has no `at`."""

    action: Literal["apply", "undo"]
    folder: str
    calls: tuple[CallRef, ...]
    changes: tuple[Change, ...]
    time: Time


Command = CallMade | PhaseEntered | Logged | TimerSet | TimerCleared | ChildAsked | Returned | Threw
Delivery = Answered | Reused | TimerFired | ChildLoaded
Progress = (
    TryStarted
    | RequestMade
    | ToolUsed
    | FilesRead
    | SessionStarted
    | TryFailed
    | WorktreeChanged
    | CallCancelled
)
Event = (
    RunCreated
    | Redacted
    | SourceStored
    | SchemaStored
    | AttemptStarted
    | AttemptEnded
    | Noted
    | Command
    | CallRepeated
    | Delivery
    | Progress
    | SnapshotTaken
    | ResultChecked
    | FilesApplied
    | OrderGiven
)


class Unknown(Struct, frozen=True, gc=False):
    """Stands for a line whose kind of event a later release added. It is never encoded."""

    event: str


def present(value: Any | UnsetType) -> Any:
    """Return a value that may be absent (JavaScript's undefined) as JSON shows it."""
    return None if value is UNSET else value
