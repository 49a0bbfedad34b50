"""The `exec` backend: a call's prompt is a command, which runs with no model and no shell.

Whether the command may run is the engine's question, since a refusal must come before any try.
"""

import asyncio
import os
import shlex
import shutil
import signal
from collections.abc import Mapping
from typing import Any

from flowtape._recorder.backends.contract import Backend, BackendError, Reporter, Task
from flowtape._recorder.backends.programs.process import Control, Launcher, child_environment
from flowtape._recorder.redaction import Redact, redactor_for
from flowtape._recorder.settings import EXEC, Settings

# Bytes that are kept of each end of a long output. A tool's verdict is mostly at the end.
_HEAD, _TAIL = 64 << 10, 192 << 10
# A check runs code that an agent has just written, which must not get to spend on models.
_WITHHELD = frozenset(
    {
        *("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_CUSTOM_HEADERS"),
        *("ANTHROPIC_FOUNDRY_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN", "AWS_BEARER_TOKEN_BEDROCK"),
        *("OPENAI_API_KEY", "AZURE_OPENAI_API_KEY", "CODEX_API_KEY", "CODEX_ACCESS_TOKEN"),
        *("OPENAI_CUSTOM_HEADERS", "GEMINI_API_KEY", "GOOGLE_API_KEY", "OPENROUTER_API_KEY"),
        # These may hold a key too.
        *("ANTHROPIC_BASE_URL", "OPENAI_BASE_URL", "OPENCODE_CONFIG_CONTENT", "FLOWTAPE_COMMAND"),
    }
)
# Python takes its cached code for an edited file if the size and the second are the same. Caches
# would also pass for the run's edits where nothing ignores them.
_DEFAULTS = {"PYTHONDONTWRITEBYTECODE": "1"}


def connect(settings: Settings, environment: Mapping[str, str]) -> Backend:
    """Return the backend whose answers are `{exitCode, output}`.

    A command that is cancelled still answers, with its output so far and no `exitCode`.
    """
    launcher, redact = Launcher(), redactor_for(environment, settings)
    inherited = _DEFAULTS | {k: v for k, v in environment.items() if k not in _WITHHELD}

    async def ask(task: Task, reporter: Reporter) -> dict[str, Any]:
        name, *arguments = shlex.split(task.prompt)
        control, output = Control(), _Output()
        control.send(b"", last=True)
        try:
            ending = await launcher.run(
                [_program(name, task.cwd, inherited), *arguments],
                control=control,
                cwd=task.cwd,
                environment=child_environment(inherited, task),
                output=output.add,
                alive=reporter.alive,
                kill_marker=task.kill_marker,
                with_stderr=True,
            )
        except asyncio.CancelledError:
            return {"output": output.text(redact)}
        except BackendError as error:
            # Other commands may work, so this is no reason to pause the run.
            raise BackendError("invalid_request", redact(str(error))) from None
        text = output.text(redact)
        if ending.code >= 0:
            return {"exitCode": ending.code, "output": text}
        # A crash is a check's result like any other. Its code is the one that a shell would give.
        cause = f"[killed by signal {-ending.code}: {signal.strsignal(-ending.code)}]"
        return {"exitCode": 128 - ending.code, "output": f"{text}\n{cause}\n".removeprefix("\n")}

    return Backend(
        name=EXEC, ask=ask, tools="reported", concurrency=1, worktrees=True, close=launcher.close
    )


def _program(name: str, cwd: str, environment: Mapping[str, str]) -> str:
    """A relative folder on PATH is passed over, or an agent's file could take an allowed name."""
    folders = filter(os.path.isabs, environment.get("PATH", os.defpath).split(os.pathsep))
    wanted = os.path.join(cwd, name) if "/" in name else name
    if found := shutil.which(wanted, path=os.pathsep.join(folders)):
        return found
    where = "an executable file" if "/" in name else "a program on PATH"
    raise BackendError("setup", f"{name!r} is not {where}. Install it, or give its full path.")


class _Output:
    """The two ends of what a program writes, in bounded memory."""

    def __init__(self) -> None:
        self._kept, self._dropped = bytearray(), 0

    def add(self, chunk: bytes) -> None:
        self._kept += chunk
        if (excess := len(self._kept) - _HEAD - _TAIL) > 0:
            del self._kept[_HEAD : _HEAD + excess]
            self._dropped += excess

    def text(self, redact: Redact) -> str:
        kept = bytes(self._kept)
        if self._dropped:
            # Half a secret would not be recognised, so the word at each cut goes too.
            head = kept[:_HEAD].rsplit(None, 1)[0:1]
            tail = kept[_HEAD:].split(None, 1)[-1:]
            dropped = self._dropped + len(kept) - sum(map(len, head + tail))
            kept = b"\n".join([*head, f"[{dropped:,} bytes left out]".encode(), *tail])
        return redact(kept.decode(errors="replace"))
