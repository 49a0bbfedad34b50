"""What the protocol leaves to each agent: how it starts, and which of its reports are true."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from flowtape._recorder.backends.contract import Task
from flowtape._recorder.backends.programs.acp.grants import Grants
from flowtape._recorder.backends.programs.acp.tools import READING, ToolCall
from flowtape._recorder.backends.programs.event_stream import Event
from flowtape._recorder.backends.programs.rewrites import Claim
from flowtape._recorder.journal import events as ev


class Start(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]
    # Text that goes before the prompt.
    preamble: str = ""
    # The instruction files that flowtape passes on, since the agent does not load them itself.
    instructions: tuple[Path, ...] = ()
    # The project's settings that do not apply.
    set_aside: tuple[Path, ...] = ()


class Spent(NamedTuple):
    provider: str
    model: str
    usage: ev.Usage


class Profile:
    """One try with an agent. As it stands, it assumes nothing beyond the protocol."""

    # Whether the model is among the arguments. If not, it is chosen through the protocol.
    starts_with_model = False
    # Whether it asks to read only where its own rules want a person to decide, as for a .env.
    reads_unasked = False

    def __init__(self, task: Task, grants: Grants, folder: Path) -> None:
        """`folder` is the try's own, for temporary files."""
        self.task, self.grants, self.folder = task, grants, folder

    def start(self, environment: dict[str, str], *, trusted: bool) -> Start:
        """Raises InputError if the agent cannot be started safely in the task's folder."""
        return Start([], environment)

    def kind_of(self, first: Event) -> str | None:
        """Return a tool's kind, where the protocol's says too little, from its first report."""
        return None

    def completed(self, report: Event) -> Event:
        """Return a report of a tool call, with what the agent says elsewhere put in its place."""
        return report

    def claims_of(self, tool: ToolCall) -> Iterator[tuple[str, Claim]]:
        """Yield what an edit tool says that it does to each file."""
        return tool.claims

    def was_denied(self, tool: ToolCall) -> bool:
        """Return whether a tool that has ended was kept from running by the agent's own rules."""
        return False

    def allows(self, tool: ToolCall) -> bool:
        """Answer a request for permission."""
        is_guarded = self.reads_unasked and tool.kind in READING and not self.grants.everything
        return not is_guarded and self.grants.allow(tool)

    def check_model(self, model: str | None) -> None:
        """Raise BackendError if the model that the session has will not do."""

    def follow(self, update: Event) -> None:
        """See an update of the session."""

    def was_cut_off(self, session: str) -> bool:
        """Return whether a turn that seemed to end well met the model's output limit."""
        return False

    def spent(self, result: Event | None, model: str) -> list[Spent]:
        """Return the try's usage, so far if it has no result. Only a profile knows what counts."""
        return []
