"""How an attempt answers its calls. They are journalled, less any secret (see `redaction`)."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

# The backend that answers with placeholders.
DRY = "dry"
# As a call's `backend`, it asks a person.
HUMAN = "human"
# As a call's `backend`, it runs the prompt as a command.
EXEC = "exec"
# `max_agents` after `--max-agents none`.
NO_CAP = 2**53

Count = Annotated[int, Meta(ge=0)]
# The upper bound keeps out infinity, which JSON cannot hold.
Amount = Annotated[float, Meta(ge=0, le=1e15)]
Seconds = Annotated[float, Meta(gt=0, le=1e8)]


class Price(Struct, frozen=True, omit_defaults=True):
    """US dollars per million tokens. A cache price that is left out is the input price."""

    input: Amount
    output: Amount
    cache_read: Amount | None = None
    cache_write: Amount | None = None


class Settings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The choices of one attempt. A setting at its default is left out."""

    backend: str | None = None
    model: str | None = None
    command: str | None = None
    # Backend name -> base URL.
    endpoints: dict[str, str] = {}
    # Backend name -> alias -> model.
    aliases: dict[str, dict[str, str]] = {}
    prices: dict[str, Price] = {}
    # The most that one request to a model API may answer with.
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None

    # The Temporal server, as HOST:PORT, and the task queue whose workers answer calls.
    temporal: str | None = None
    queue: str | None = None
    # How long a worker may be silent before its calls are tried elsewhere.
    worker_timeout: Annotated[float, Meta(ge=2, le=1e8)] = 20

    permission_mode: str | None = None
    allow_tools: tuple[str, ...] = ()
    # Rules such as "pytest *": the commands that `exec` calls may run.
    allow_exec: tuple[str, ...] = ()

    # None leaves it to the backend.
    concurrency: Annotated[int, Meta(ge=1, le=1024)] | None = None
    max_agents: Count = 1000
    max_tokens: Count | None = None
    max_cost: Amount | None = None
    budget: Count | None = None
    timeout: Seconds = 3 * 3600
    idle_timeout: Seconds = 15 * 60
    # Further tries after a transient error, and the first pause between them, which then doubles.
    retries: Count = 5
    retry_delay: Amount = 1.0
    # How long the script's own code may run without waiting for anything.
    script_timeout: Seconds = 30
    script_memory_mb: Annotated[int, Meta(ge=16, le=1 << 20)] = 1024

    # Whether the project's own configuration may loosen what the user chose.
    trust_project: bool = False
    # Not a choice: which of the others came from the project's file and may need that trust.
    from_project: tuple[str, ...] = ()
    # Whether a used-up quota is slept through, and does not pause the run.
    wait_for_quota: bool = False

    # What to do with results that files have made doubtful. None asks.
    changed: Literal["keep", "redo"] | None = None
    # Whether results may be taken from other runs.
    cache: bool = False
    reuse: Literal["safe", "content"] = "safe"
    allow_failures: bool = False

    @property
    def caps_usage(self) -> bool:
        """Whether a cap is set that can only be kept if tokens are counted."""
        return (self.max_tokens, self.max_cost, self.budget) != (None,) * 3
