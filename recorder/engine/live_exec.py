"""One live `exec` call: whether its command may run, its single try, and the files it changed.

The try is journalled as one use of a tool that may have seen every file.
"""

import asyncio
import shlex
from typing import Any

from msgspec.structs import replace

from flowtape._recorder.backends.contract import BackendError, Task
from flowtape._recorder.backends.validation import valid_error
from flowtape._recorder.engine.errors import CallFailed, Paused
from flowtape._recorder.engine.live_call import LiveCall
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.history import status_of
from flowtape._recorder.journal.model import Run
from flowtape._recorder.permissions import NOT_ALLOWED, may_execute, rule_for
from flowtape._recorder.platform.clock import now
from flowtape._recorder.redaction import redactor_for
from flowtape._recorder.reuse.compare import Disk
from flowtape._recorder.reuse.exec_results import files_are_known
from flowtape._recorder.reuse.undo import edits_on_disk
from flowtape._recorder.script.options import malformed_command, shell_syntax
from flowtape._recorder.settings import EXEC
from flowtape._recorder.text import shell_word

# The exit code that `timeout` gives.
_TIMED_OUT = 124


class LiveExec(LiveCall):
    async def answer(self) -> Any:
        call, context = self._call, self._context
        if self._backend.placeholder:
            context.record(ev.TryStarted(call=call.number, backend=self._backend.name, at=now()))
            value: dict[str, Any] = {"exitCode": 0, "output": ""}
        else:
            self._require_grant()
            if warning := shell_syntax(call.prompt):
                context.note("no-shell", warning, call.number)
            value = await super().answer()
        if call.made.options.get("changes"):
            is_known = self._backend.placeholder or files_are_known(context.run)
            value["changes"] = agents_changes(context.run) if is_known else None
        return value

    def _require_grant(self) -> None:
        if problem := malformed_command(self._call.prompt):
            raise CallFailed("invalid_request", problem)
        launch, words = self._context.launch, shlex.split(self._call.prompt)
        if may_execute(words, launch.settings):
            return
        rule = redactor_for(launch.environment, launch.settings)(rule_for(self._call.prompt))
        how = "The user can resume from a shell, and add" if launch.delegation else "Add"
        if launch.settings.allow_exec:
            # The flag replaces a run's rules.
            how = f"{how}, beside a flag for each rule that the run has,"
        raise Paused(
            NOT_ALLOWED,
            f"No rule allows the command of call {self._call.number}."
            f" {how} --allow-exec {shell_word(rule)}",
        )

    async def _until_accepted(self, cwd: str) -> Any:
        context = self._context
        assert self._files
        await self._files.before_try(context.run.latest, may_write=True)
        try:
            value = await self._try(self._task(cwd, ()))
        except BackendError as error:
            self._end_tool("failed")
            raise self._fail(error.kind, str(valid_error(error))) from None
        if "exitCode" not in value:
            if self._own_task.cancelling():
                raise asyncio.CancelledError
            # A test that hangs has failed, and what it wrote until then says which one it is.
            output = f"{value['output']}\n[{self._deadline.explain()}]\n".removeprefix("\n")
            value = {"exitCode": _TIMED_OUT, "output": output, "timedOut": True}
        self._end_tool("done")
        return value

    def _end_tool(self, state: str) -> None:
        """A check that changed nothing must not make a resume pay for later agents again."""
        call, history = self._call, self._context.run.files
        wrote = call.ref in history.written_by or call.ref in history.in_worktree
        # Where files are not known, every resume repeats a command. That alone costs no agent.
        writes = wrote or not (files_are_known(self._context.run) or call.check)
        self.record(replace(call.tries[-1].tools[EXEC], state=state, writes=writes, at=now()))

    def _begin_try(self, task: Task) -> None:
        super()._begin_try(task)
        self.record(
            ev.ToolUsed(
                call=self._call.number,
                id=EXEC,
                name=EXEC,
                state="running",
                writes=True,
                access=ev.Access(everything=True),
                started=now(),
                at=now(),
            )
        )

    def _transcript(self) -> None:
        return None


def agents_changes(run: Run) -> list[dict[str, Any]]:
    """Return the files that hold edits of the run's agents, each as the last agent left it."""
    agents = {ref for ref in run.files.written_by if not run.call(ref).is_command}
    changes = []
    for path, steps in edits_on_disk(Disk(run.files), agents):
        old, new = steps[0].old, [s for s in steps if not agents.isdisjoint(s.authors)][-1].new
        changes.append({"path": path, "status": status_of(old, new), "version": new})
    return changes
