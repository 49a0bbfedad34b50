"""What the engine and a backend promise each other.

A backend turns one Task into one answer. It reports what it spends and does as it goes, also when
it then fails or is cancelled. Retries, timeouts, schema checks and the journal are the engine's.
"""

import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal, Protocol

from msgspec import Struct

from flowtape._recorder.journal import events as ev
from flowtape._recorder.settings import Settings

# The names by which workflow scripts choose a model.
ALIASES = ("haiku", "sonnet", "opus", "fable")
# The dialect's levels of effort. OpenAI's models take two more.
EFFORTS = ("low", "medium", "high", "xhigh", "max")
OPENAI_EFFORTS = ("none", "minimal", *EFFORTS)
# The level to try when a model refuses one. Asking for no level at all is the last resort: that
# means the model's default, which may be no reasoning.
NEAREST_EFFORT = {"max": "xhigh", "xhigh": "high", "none": "minimal", "minimal": "low"}

# Transient errors, worth another try after a delay.
RETRYABLE = ("rate_limit", "unreachable", "server", "connection")
# Every other call would fail the same way, so the run pauses and the script sees nothing.
# Those that are also retryable get their retries first.
PAUSING = ("quota", "auth", "setup", "rate_limit", "unreachable")

ErrorKind = Literal[
    "rate_limit",
    "unreachable",
    "server",
    "connection",
    "quota",
    "auth",
    "setup",
    # The rest fail the call.
    "invalid_request",
    "refusal",
    "output_limit",
    "timeout",
    "agent",
    # The backend obeyed `Reporter.must_stop`. The call is unfinished, and the run pauses.
    "stopped",
    # The client no longer has `Task.session`, and did nothing. The call starts afresh.
    "session_lost",
    # agent() throws.
    "unknown_agent_type",
]


class BackendError(Exception):
    """A try gave no answer. The message is journalled, so it must hold no credential."""

    def __init__(
        self,
        kind: ErrorKind,
        message: str,
        retry_after: float | None = None,
        *,
        status: int | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        # Seconds until the provider expects a limit or a quota to lift.
        self.retry_after = retry_after
        # The HTTP status that the provider answered with, where that is known.
        self.status = status

    def with_message(self, message: str) -> "BackendError":
        return BackendError(self.kind, message, self.retry_after, status=self.status)


class NotStarted(BackendError):
    """The try failed before its program was started, so it did nothing."""


def no_such_alias(backend: str, model: str) -> BackendError:
    # A context suffix, as in "opus[1m]", needs quotes in TOML.
    key = model if model in ALIASES else json.dumps(model)
    return BackendError(
        "setup",
        f"The {backend} backend has no model called {model}. Say which model that means "
        f'in flowtape.toml:\n\n[aliases.{backend}]\n{key} = "MODEL"',
    )


def refuse_alias(backend: str, model: str | None) -> str | None:
    """The `resolve_model` of a backend that has no model of its own for any alias."""
    if model in ALIASES:
        raise no_such_alias(backend, model)
    return model


class Rejection(Struct, frozen=True):
    """An earlier answer to this task that did not fit the schema, and what to tell the model."""

    output: str
    feedback: str


class Session(Struct, frozen=True):
    """A conversation that a client has stored."""

    id: str
    # Go on in a copy, under a new id: the original belongs to the run that this one is a fork of.
    branch: bool = False


class Task(Struct, frozen=True, kw_only=True):
    """One try at one call. Plain data, so that it could be sent to another machine."""

    call: int
    prompt: str
    schema: dict[str, Any] | None = None
    # With rejections the work is done and only the answer needs repair: no tool may run again.
    rejections: tuple[Rejection, ...] = ()
    # The conversation to go on with. Without rejections it was cut off, and the work is not done.
    session: Session | None = None
    # As the backend's `resolve_model` returned it.
    model: str | None = None
    effort: str | None = None
    agent_type: str | None = None
    # The text of the file that defines `agent_type`; None for a built-in one.
    agent_definition: str | None = None
    disallowed_tools: tuple[str, ...] = ()
    # Rules such as "Bash(ls)": the only shell commands that the agent may run. None is no limit.
    bash_command_clamp: tuple[str, ...] | None = None
    # The agent may only read, whatever the run's permissions are.
    read_only: bool = False
    cwd: str
    # Where a backend with tools writes its transcript. The folder exists; the file does not.
    transcript: str | None = None
    traceparent: str | None = None
    # A file to create if flowtape dies, once the agent's processes have been ended too. Its time
    # tells a resume which changes to files were the agent's.
    kill_marker: str | None = None


class Reporter(Protocol):
    """Where a backend reports. Each report also counts as a sign of life."""

    def record(self, event: ev.RequestMade | ev.ToolUsed) -> None:
        """Journal an event. It is validated, and a request without a cost is priced."""

    def estimate(self, so_far: ev.RequestMade) -> None:
        """Have the caps count what the try has spent and cannot record yet, until it does."""

    def read(self, access: ev.Access) -> None:
        """Journal files that the agent saw other than through a tool call."""

    def session(self, id: str) -> None:
        """Journal the id under which the client stores this try's conversation.

        Say it before the client starts where that is possible, so that a kill cannot lose it.
        """

    def note(self, code: str, message: str) -> None:
        """Tell the user something. An attempt journals the same message only once."""

    def must_stop(self) -> bool:
        """Return whether a cap forbids another model request.

        Ask before each request but a try's first, after reporting the one before. If it does, let
        running tools finish, then raise BackendError("stopped"). A final answer is still returned.
        """

    def alive(self) -> None:
        """Put off the idle timeout."""


def _as_given(model: str | None) -> str | None:
    return model


async def _nothing_to_close() -> None:
    pass


class Backend(Struct, frozen=True, kw_only=True):
    """A way to answer calls. Each backend's module has `connect(settings, environment)`."""

    name: str
    # Returns the answer's text. With a schema it may return the decoded value instead.
    ask: Callable[[Task, Reporter], Awaitable[Any]]
    tools: ev.Tools
    concurrency: int
    # Whether it can honour agentType, and work in another folder for `isolation`.
    agent_types: bool = False
    worktrees: bool = False
    # Whether it enforces `Task.bash_command_clamp`. One without tools has no shell to limit.
    clamps: bool = False
    # Whether it enforces `Task.read_only`. One whose tools are unknown can only pass that on, like
    # any permission, so the engine fails such a call if files change.
    read_only: bool = False
    # Whether the run's permissions let its agents change no file. Where its tools are unknown,
    # the engine then checks each call as it does one that is `readOnly`.
    only_reads: bool = False
    # Whether it writes `Task.transcript` although its tools are unknown.
    transcripts: bool = False
    # Deletes a conversation that it reported, if it is still there. Only a backend that has this
    # is given a `Task.session`. Its module also has it, as `remove_session(id, environment)`.
    # Call this one on the event loop: it may only begin the work, for which `close` then waits.
    remove_session: Callable[[str], None] | None = None
    # Whether its answers are made up: they are instant and free, and need not fit the schema.
    placeholder: bool = False
    # Whether it reports tokens; without them, token and cost caps cannot be kept.
    metered: bool = True
    # What tells one backend function from another, as the settings do for other backends.
    function: str | None = None
    # The name and version of the package that it is from, if it is not built in.
    package: str | None = None
    # Whose price list applies, where the backend knows.
    provider: str | None = None
    # Takes the model after the user's aliases. Raises BackendError("setup") if it is unusable.
    resolve_model: Callable[[str | None], str | None] = _as_given
    close: Callable[[], Awaitable[None]] = _nothing_to_close


# Raises InputError if the backend cannot work at all: no key, no program, a bad URL.
Connect = Callable[[Settings, Mapping[str, str]], Backend]
