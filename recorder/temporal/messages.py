"""All that a coordinator and a worker say to each other. What has no field here cannot travel."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from flowtape._recorder import limits, values
from flowtape._recorder.backends.contract import Backend, ErrorKind, Rejection, Task
from flowtape._recorder.errors import FlowtapeError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.settings import Amount, Count, Price, Seconds

# Both sides must have the same. An unknown field is refused too, since it may restrict a call.
PROTOCOL = 1
DEFAULT_QUEUE = "flowtape"

T = TypeVar("T")
Name = Annotated[str, Meta(max_length=200)]
Digest = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]


class Unreadable(FlowtapeError):
    """What came from the other side is not what flowtape sends."""


class Message(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Parcel(Message, frozen=True, kw_only=True):
    """Compressed bytes: here, or in pieces that the server keeps under a prefix and a digest."""

    inline: bytes = b""
    prefix: Annotated[str, Meta(pattern=r"^[0-9a-f]{0,32}\Z")] = ""
    pieces: Annotated[tuple[Digest, ...], Meta(max_length=2048)] = ()


class Offer(Message, frozen=True, kw_only=True):
    """What a queue's workers can do. Most of it is their `Backend`, less its functions."""

    protocol: int
    backend: Annotated[str, Meta(pattern=r"^[\w.-]{1,100}\Z")]
    tools: ev.Tools
    concurrency: Annotated[int, Meta(ge=1, le=1024)]
    agent_types: bool
    worktrees: bool
    clamps: bool
    read_only: bool
    transcripts: bool
    metered: bool
    provider: Name | None
    # By alias, and by "" for no model: the model that it means, or why it is unusable.
    models: dict[str, Name | None]
    unusable: dict[str, str]


def backend_fields(source: Backend | Offer) -> dict[str, Any]:
    """Return what a `Backend` and its offer have in common. Both sides copy by this one list."""
    names = "tools agent_types worktrees clamps read_only transcripts metered provider"
    return {name: getattr(source, name) for name in names.split()}


class Order(Message, frozen=True, kw_only=True):
    """What decides a try's answer. A resume re-attaches only to a try with the same."""

    backend: Name
    prompt: str
    schema: dict[str, Any] | None = None
    rejections: tuple[Rejection, ...] = ()
    model: str | None = None
    effort: str | None = None
    agent_type: str | None = None
    agent_definition: str | None = None
    disallowed_tools: tuple[str, ...] = ()
    bash_command_clamp: tuple[str, ...] | None = None
    read_only: bool = False
    # Whether the agent's edits are wanted. Otherwise it must make none.
    worktree: bool = False
    # What the run asks for. The worker refuses more than it was started with.
    permission_mode: Name | None = None
    allow_tools: tuple[str, ...] = ()
    trust_project: bool = False
    # Of the run's --command, if it has one. A worker only compares it with its own.
    command: Digest | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None


def task_fields(source: Task | Order) -> dict[str, Any]:
    """Return what a `Task` and its order have in common. Both sides copy by this one list."""
    names = (
        "prompt schema rejections model effort agent_type agent_definition disallowed_tools"
        " bash_command_clamp read_only"
    )
    return {name: getattr(source, name) for name in names.split()}


class Job(Message, frozen=True, kw_only=True):
    """An activity's input: an order, with the limits that hold even if the coordinator is gone."""

    protocol: int
    call: Count
    order: Order
    files: Parcel | None = None
    # Where the coordinator has those files. Paths below it in a prompt become the worker's.
    root: str = ""
    timeout: Seconds
    idle_timeout: Seconds
    # Whether the run has a cap on spending, and what was left of it.
    capped: bool = False
    tokens_left: int | None = None
    dollars_left: float | None = None
    prices: dict[str, Price] = {}
    traceparent: Annotated[str, Meta(pattern=r"^[0-9a-f-]{55}\Z")] | None = None


class Note(Message, frozen=True, kw_only=True, tag="note", tag_field="event"):
    message: str


class Written(Message, frozen=True, kw_only=True, tag="written", tag_field="event"):
    """More of the transcript."""

    data: bytes


Report = ev.RequestMade | ev.ToolUsed | ev.FilesRead | Note | Written


class Failure(Message, frozen=True, kw_only=True):
    kind: ErrorKind | Literal["read_only"]
    message: str
    retry_after: Amount | None = None
    status: int | None = None


class Ending(Message, frozen=True, kw_only=True):
    answer: Any | UnsetType = UNSET
    failure: Failure | None = None
    edits: Parcel | None = None


class Progress(Message, frozen=True, kw_only=True):
    """A heartbeat, or with `ending` the result. The server keeps only the last, so each is whole.

    Its reports are those in `earlier`, which are lists that no longer change, and then `latest`.
    """

    worker: Name
    beats: int
    # Where the worker has the files. It is only ever compared, and never opened.
    root: Annotated[str, Meta(max_length=4096)] = ""
    signs_of_life: int = 0
    earlier: Annotated[tuple[Parcel, ...], Meta(max_length=4096)] = ()
    latest: tuple[Report, ...] = ()
    ending: Parcel | None = None


def hello_queue(queue: str) -> str:
    """A worker polls this one even when it is busy, so an answer shows that it is there."""
    return f"{queue}.hello"


def cap_flag(activity: str) -> str:
    """Return the id under which the coordinator says that a cap forbids further requests."""
    return f"{activity}/cap"


def encode(message: object) -> bytes:
    return msgspec.json.encode(message)


def decode(data: bytes, kind: type[T]) -> T:
    if values.has_more_items(data, 2 * limits.ITEMS):
        raise Unreadable("it holds too many items")
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.MsgspecError, RecursionError, ValueError) as error:
        raise Unreadable(values.well_formed(str(error))[:300]) from None
