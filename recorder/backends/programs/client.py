"""Finds a coding client, checks its version, and runs it for one try."""

import asyncio
import re
import signal
from collections.abc import Mapping, Sequence
from typing import Any

from flowtape._recorder.backends.contract import EFFORTS, BackendError, Task
from flowtape._recorder.backends.programs.event_stream import ODD_SHAPE, EventParser, EventStream
from flowtape._recorder.backends.programs.process import (
    MAX_MESSAGE,
    Control,
    Exit,
    Launcher,
    child_environment,
    find_program,
)
from flowtape._recorder.errors import InputError
from flowtape._recorder.redaction import Redact, redactor, secrets_in_environment


def find_client(name: str, package: str, environment: Mapping[str, str], *, needed_by: str) -> str:
    variable = f"FLOWTAPE_{name.upper()}_BIN"
    given = environment.get(variable)
    if program := find_program(given or name, environment):
        return program
    raise InputError(
        f"{variable} is {given!r}, which is not an executable file."
        if given
        else f"{needed_by} needs `{name}` on PATH. Install it "
        f"(npm install -g {package}), or set {variable}."
    )


class Client:
    """An installed coding client."""

    def __init__(
        self,
        name: str,
        package: str,
        environment: Mapping[str, str],
        program: str | None = None,
        redact: Redact | None = None,
    ) -> None:
        needed_by = f"The {name} backend"
        self._program = program or find_client(name, package, environment, needed_by=needed_by)
        self._environment = environment
        self.launcher = Launcher()
        self.redact = redact or redactor(secrets_in_environment(environment))
        self._package = package
        self._version: list[int] | None = None
        self._asking_version = asyncio.Lock()

    async def require_version(self, oldest: str) -> None:
        """Raise if the client names a version older than this. It is asked only once."""
        async with self._asking_version:
            if self._version is None:
                self._version = _version_in(await self._output_of("--version"))
        if self._version and self._version < _version_in(oldest):
            raise BackendError(
                "setup",
                f"{self._program} is version {'.'.join(map(str, self._version))}, and flowtape"
                f" needs {oldest} or later. Upgrade it: npm install -g {self._package}",
            )

    async def _output_of(self, flag: str) -> str:
        said, control = bytearray(), Control()
        control.send(b"", last=True)
        await self.launcher.run(
            [self._program, flag],
            control=control,
            cwd="/",
            environment=self._environment,
            output=lambda chunk: said.extend(chunk[: MAX_MESSAGE - len(said)]),
            alive=lambda: None,
        )
        return said.decode(errors="replace")

    async def run(
        self,
        arguments: Sequence[str],
        stdin: bytes,
        parser: EventParser,
        environment: Mapping[str, str] | None = None,
    ) -> Any:
        """Run the client once and return the parser's answer."""
        task = parser.task
        lines = EventStream(parser)
        parser.control.send(stdin, last=not parser.replies)
        try:
            ending = await self.launcher.run(
                [self._program, *arguments],
                control=parser.control,
                cwd=task.cwd,
                environment=child_environment(environment or self._environment, task),
                output=lines.feed,
                alive=parser.reporter.alive,
                kill_marker=task.kill_marker,
            )
            lines.end()
        except (BackendError, asyncio.CancelledError):
            # The answer is paid for, so it outranks a timeout or an interrupt that came after it.
            if not parser.control.asked_to_exit:
                raise
            ending = Exit(-signal.SIGTERM, "")
        finally:
            try:
                parser.finish()
            except ODD_SHAPE as error:
                raise BackendError("agent", "The client's totals have an unknown shape.") from error
            finally:
                lines.close()
            for id, tool in parser.tools.items():
                if tool.state == "running":
                    parser.end_tool(id, "failed")
        try:
            return parser.answer(ending)
        except BackendError as error:
            raise error.with_message(self.redact(str(error))[: 2 * MAX_MESSAGE]) from None


def _version_in(text: str) -> list[int]:
    found = re.search(r"\d{1,9}(\.\d{1,9})+", text)
    return [int(part) for part in found[0].split(".")] if found else []


def checked_effort(task: Task, levels: Sequence[str] = EFFORTS) -> str | None:
    """Return the task's effort. The clients would ignore a wrong one, or send it on."""
    if task.effort and task.effort not in levels:
        raise BackendError("setup", f"effort {task.effort!r} is not one of {', '.join(levels)}.")
    return task.effort
