"""Starts, resumes and stops runs for a model, or refuses to."""

import asyncio
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from flowtape._recorder.context import Context
from flowtape._recorder.engine.delegation import Delegation, refuse_python
from flowtape._recorder.errors import InputError, JournalError
from flowtape._recorder.journal.model import Attempt, Run
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.project import same_project
from flowtape._recorder.reuse.doubts import FilesChanged
from flowtape._recorder.settings import DRY
from flowtape.mcp import references
from flowtape.mcp.policy import HOW_TO_TRUST, Policy, is_delegated
from flowtape.operations import lookup
from flowtape.operations.running import resume, start, steer
from flowtape.operations.running.detach import Start, detached

# Each has requests in flight when the budget runs out, and even a dry one is two processes.
MOST_LIVE_RUNS = 4


class _StillPausing(Exception):
    """The run has the order. Its calls in flight may take longer than a client waits."""


class Attempts:
    def __init__(self, context: Context, policy: Policy) -> None:
        self._context, self._policy = context, policy
        self._started: set[str] = set()
        self._starting = asyncio.Lock()

    async def run(self, client: str | None, script: str, args: Any, dry: bool) -> Recording:
        delegation = self._policy.delegation(client, dry=dry)
        if delegation.settings.backend != DRY:
            self._policy.budget().require_some_left()
        path = self._script(script, delegation)
        delegation = replace(
            delegation, notices=[*delegation.notices, *self._passed_over(script, path)]
        )
        return await self._detach(partial(start.run, self._context, path), delegation, args)

    async def resume(
        self,
        client: str | None,
        reference: str,
        script: str | None,
        args: Any,
        rerun: Sequence[str],
        changed: Literal["keep", "redo"] | None,
    ) -> Recording:
        recording = await asyncio.to_thread(self._open, reference)
        run, recorded = recording.run, recording.run.latest.started.script
        self._require_this_project(run)
        refuse_python(recorded)
        delegation = self._policy.delegation(client, run)
        if changed:
            delegation = replace(delegation, settings=replace(delegation.settings, changed=changed))
        if script is None and run.latest.made_here and os.path.islink(recorded.path):
            references.javascript_file(Path(recorded.path))
        path = None if script is None else self._script(script, delegation)
        how = resume.ResumeOptions(script=path, rerun=rerun)
        again = partial(resume.resume, self._context, recording.path, how)
        try:
            return await self._detach(again, delegation, args)
        except FilesChanged as error:
            raise InputError(
                f'Files have changed. Resume with `changed`: "keep" or "redo".\n{error}'
            ) from None

    def stop(self, reference: str, call: str | None, now: bool, retry: bool) -> Recording:
        recording = self._open(reference)
        self._require_this_project(recording.run)
        if call is not None:
            attempt = recording.run.latest
            if not is_delegated(attempt):
                raise InputError(
                    "The user started this attempt, so only they may fail or retry its calls."
                    " Without `call`, `stop` pauses the run."
                )
            if lookup.find_call(attempt, call).asks_a_person:
                raise InputError("That call asks a person. To stop it would be to answer for them.")
            if retry:
                # A try that is cut off may not report what it cost.
                self._policy.budget().admit_call()
        with suppress(_StillPausing):
            steer.stop(self._context, recording.path, call, now=now, retry=retry, on_wait=_go_on)
        return self._open(recording.run.id)

    def _open(self, reference: str) -> Recording:
        recording = lookup.open_run(self._context, references.run_folder(self._context, reference))
        if not recording.run.attempts:
            raise InputError(f"Run {recording.run.id} ended before it began. Run it again.")
        return recording

    def _script(self, script: str, delegation: Delegation) -> Path:
        trusted = delegation.settings.trust_project
        return references.script_file(self._context, script, trusted=trusted)

    def _passed_over(self, script: str, path: Path) -> Iterator[tuple[str, str]]:
        if lookup.is_name(script) and "\n" not in script:
            named = lookup.saved_workflows(self._context, {"trust_project": True}).named(script)
            if (first := next(named, None)) and first.script.ref.path != str(path):
                message = f"{first.script.ref.path} does not take the name {script}."
                yield "untrusted-workflow", f"{message} {HOW_TO_TRUST}"

    def _require_this_project(self, run: Run) -> None:
        """Agents work in the run's folder. One that was recorded elsewhere goes on in this one."""
        is_here, folder = (
            same_project(self._context.cwd, self._context.environment),
            run.latest.started.cwd,
        )
        if run.latest.made_here and not is_here(folder):
            raise InputError(
                f"Run {run.id} belongs to another project, in {folder}. The user can steer or"
                " resume it from a shell."
            )

    async def _detach(self, attempt: Start, delegation: Delegation, args: Any) -> Recording:
        options = start.RunOptions(args=args, delegation=delegation, warn=_warn)
        async with self._starting:
            self._started = set(await asyncio.to_thread(self._still_running))
            if len(self._started) >= MOST_LIVE_RUNS:
                raise InputError(
                    f"{MOST_LIVE_RUNS} runs are going already: {', '.join(sorted(self._started))}."
                    " `wait` for one, or `stop` it."
                )
            # A client that gives up meanwhile does not stop the run, which must still count.
            return await asyncio.shield(self._counted(attempt, options))

    async def _counted(self, attempt: Start, options: start.RunOptions) -> Recording:
        recording = await detached(attempt, options)
        self._started.add(recording.run.id)
        return recording

    def _still_running(self) -> list[str]:
        def is_running(run_id: str) -> bool:
            with suppress(JournalError):
                return self._context.store.overview(run_id).status == "running"
            return False

        return list(filter(is_running, list(self._started)))


def _go_on(_attempt: Attempt) -> None:
    raise _StillPausing


def _warn(text: str) -> None:
    print(text, file=sys.stderr)  # noqa: T201
