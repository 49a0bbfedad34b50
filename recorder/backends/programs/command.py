"""The `command` backend: any program, with the prompt on stdin and the answer on stdout."""

import shlex
from collections.abc import Mapping

from flowtape._recorder.backends.contract import Backend, BackendError, NotStarted, Reporter, Task
from flowtape._recorder.backends.programs.process import (
    MAX_OUTPUT,
    Control,
    Launcher,
    child_environment,
    default_concurrency,
    find_program,
    too_much_output,
)
from flowtape._recorder.backends.programs.prompts import prompt_for, with_schema
from flowtape._recorder.errors import InputError
from flowtape._recorder.redaction import redactor_for
from flowtape._recorder.settings import Settings


def connect(settings: Settings, environment: Mapping[str, str]) -> Backend:
    """Return the backend for `settings.command`."""
    command = parse_command("command", settings, environment)
    launcher, redact = Launcher(), redactor_for(environment, settings)
    inherited = {k: v for k, v in environment.items() if not k.startswith("FLOWTAPE_CALL_")}

    async def ask(task: Task, reporter: Reporter) -> str:
        if task.disallowed_tools:
            raise NotStarted(
                "setup",
                "The command backend cannot keep a program from using a tool. "
                "Drop disallowedTools, or use --backend claude.",
            )
        answer = bytearray()

        def collect(chunk: bytes) -> None:
            answer.extend(chunk)
            if len(answer) > MAX_OUTPUT:
                raise too_much_output()

        control = Control()
        control.send(with_schema(prompt_for(task), task.schema).encode(errors="replace"), last=True)
        ending = await launcher.run(
            command,
            control=control,
            cwd=task.cwd,
            environment=child_environment(inherited, task) | _variables(task, settings),
            output=collect,
            alive=reporter.alive,
            kill_marker=task.kill_marker,
        )
        if ending.code:
            raise BackendError("agent", ending.describe("The command", redact))
        text = answer.decode("utf-8-sig", errors="replace")
        return text[:-2] if text.endswith("\r\n") else text.removesuffix("\n")

    return Backend(
        name="command",
        ask=ask,
        tools="unknown",
        concurrency=default_concurrency(),
        worktrees=True,
        metered=False,
        close=launcher.close,
    )


def parse_command(backend: str, settings: Settings, environment: Mapping[str, str]) -> list[str]:
    """Return the words of --command, with the program's full path."""
    try:
        words = shlex.split(settings.command or "")
    except ValueError as error:
        raise InputError(f"--command cannot be split into words: {error}.") from None
    if not words:
        raise InputError(f"The {backend} backend needs a program: add --command 'PROGRAM ARGS'.")
    program = find_program(words[0], environment)
    if program is None:
        raise InputError(
            f"--command names {words[0]!r}, which is not an executable file or on PATH. "
            "No shell is involved; for one, use --command \"sh -c '...'\"."
        )
    return [program, *words[1:]]


def _variables(task: Task, settings: Settings) -> dict[str, str]:
    """Return what the call asks of the program, besides the prompt."""
    values = {
        "MODEL": task.model,
        "EFFORT": task.effort,
        "REPAIR": "1" if task.rejections else None,
        "PERMISSION_MODE": "read-only" if task.read_only else settings.permission_mode,
        "ALLOW_TOOLS": None if task.read_only else ",".join(settings.allow_tools),
    }
    return {f"FLOWTAPE_CALL_{name}": value for name, value in values.items() if value}
