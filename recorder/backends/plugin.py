"""The public contract of a backend from another package.

It is narrower than `contract`, which changes with the engine. This one only grows, by fields and
methods that have defaults.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Protocol

from msgspec import Struct

from flowtape._recorder.backends.contract import Task


class BackendOptions(Struct, frozen=True, kw_only=True):
    """What the user chose for the run."""

    environment: Mapping[str, str]
    # As given. With neither, an agent may only read.
    permission_mode: str | None = None
    allow_tools: tuple[str, ...] = ()
    max_output_tokens: int | None = None


class Progress(Protocol):
    """Where one try reports as it goes. Call it on the event loop, and not from a thread."""

    def request(
        self,
        *,
        input_tokens: int,
        output_tokens: int,
        cache_read_tokens: int = 0,
        cache_write_tokens: int = 0,
        cost_usd: float | None = None,
        model: str | None = None,
    ) -> None:
        """Record one model request, also if the try then fails. Input includes cached tokens.

        Without a cost, the tokens are priced by the model: this one, else the task's.
        """

    def check_caps(self) -> None:
        """Raise if a cap forbids another request. Call it between requests, and let it raise."""

    def alive(self) -> None:
        """Put off the idle timeout, as `request` does too."""


class BackendPlugin(ABC):
    """The class that an entry point in the group `flowtape.backends` names.

    One is made for each attempt that uses it. Retries, timeouts, schema checks and the journal are
    flowtape's.
    """

    # It neither reads nor writes files, so its results hold whatever other calls have done.
    sealed: ClassVar[bool] = False
    # It reports every request, so caps on tokens and cost can be kept.
    metered: ClassVar[bool] = False
    # It honours `task.agent_type`; it works in `task.cwd`.
    agent_types: ClassVar[bool] = False
    worktrees: ClassVar[bool] = False
    # How many calls run at once, unless the user says.
    concurrency: ClassVar[int] = 4

    def __init__(self, options: BackendOptions) -> None:
        """Raise `InputError` if nothing could be answered, as without a key."""
        self.options = options

    @abstractmethod
    async def ask(self, task: Task, progress: Progress) -> Any:
        """Return the answer to one try: text, or with a schema the value. Or raise `BackendError`.

        It is cancelled on a timeout or a stop.
        """

    async def close(self) -> None:  # noqa: B027
        """Release connections and processes, at the end of the attempt."""
