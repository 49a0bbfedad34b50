"""One attempt, from launch to its end. However it stops, the journal says how."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from msgspec.structs import replace

from flowtape._recorder import VERSION
from flowtape._recorder.account import project_path, user_of
from flowtape._recorder.engine.files.attempt import Files
from flowtape._recorder.engine.launch import Launch
from flowtape._recorder.engine.routing import Router
from flowtape._recorder.engine.scheduler import Scheduler
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt
from flowtape._recorder.journal.storage.writer import CannotWrite, MemoryWriter
from flowtape._recorder.journal.views.summary import failed_calls
from flowtape._recorder.platform.clock import now
from flowtape._recorder.project import is_in_repository
from flowtape._recorder.redaction import for_journal
from flowtape._recorder.script import protocol
from flowtape._recorder.script.drive import drive
from flowtape._recorder.script.host import Host
from flowtape._recorder.script.python import guard
from flowtape._recorder.settings import DRY
from flowtape._recorder.text import count
from flowtape._recorder.values import well_formed

if TYPE_CHECKING:
    from flowtape._recorder.temporal.workers import Workers

SUMMARY_SECONDS = 2.0


class Prepared:
    """A launch whose script compiles and whose backend is usable. Nothing is written yet."""

    def __init__(self, launch: Launch, host: Host, router: Router | None) -> None:
        self._launch, self._host, self._router = launch, host, router

    async def record(self, journal: MemoryWriter) -> Files:
        """Run the script to its end. If cancelled, the attempt ends as `interrupted`."""
        launch, recording = self._launch, journal.recording
        begin(launch, journal)
        attempt = recording.run.latest
        # The script makes its first calls while the scheduler goes through the earlier attempts.
        self._host.send([protocol.start(attempt)])
        scheduler = Scheduler(launch, self._router, journal)
        async with AsyncExitStack() as stack:
            for watcher in launch.watchers:
                await stack.enter_async_context(watcher(recording))
            # A watcher, such as an exporter, may take a minute to finish.
            stack.callback(self._host.close)
            refresher = asyncio.create_task(_keep_summary_fresh(journal))
            try:
                async with scheduler.taking_orders():
                    await drive(self._host, None, scheduler)
            finally:
                refresher.cancel()
                await _await_uncancellable(asyncio.create_task(scheduler.stop()))
                if not launch.plan:
                    _end(attempt, scheduler, journal)
        return scheduler.files


@asynccontextmanager
async def prepare(launch: Launch) -> AsyncIterator[Prepared]:
    """Raise InputError for all that can be known to be wrong before a run exists."""
    is_guarded = launch.only_counts and launch.script.ref.language == "python"
    plugin = guard.PLUGIN if is_guarded else ""
    async with Host(launch.script, launch.settings, launch.cwd, plugin) as host:
        if launch.plan:
            yield Prepared(launch, host, None)
            return
        async with AsyncExitStack() as stack:
            if workers := await _find_workers(launch):
                stack.push_async_callback(workers.close)
                settings = replace(launch.settings, backend=workers.backend.name)
                launch = replace(launch, settings=settings)
            router = Router(launch, workers)
            stack.push_async_callback(router.close)
            yield Prepared(launch, host, router)


async def _find_workers(launch: Launch) -> "Workers | None":
    if not launch.settings.temporal or launch.settings.backend == DRY:
        return None
    if launch.connect:
        raise InputError("A backend function runs only in this process. Leave out `temporal`.")
    from flowtape._recorder.temporal.workers import Workers

    return await Workers.find(launch.settings, launch.environment)


def _git_commit(cwd: Path) -> str | None:
    if not is_in_repository(cwd):
        return None
    from flowtape._recorder.workspace.git import GitError, git

    try:
        return git(cwd, "rev-parse", "--verify", "--quiet", "HEAD").decode().strip()
    except GitError:
        return None


def begin(launch: Launch, journal: MemoryWriter) -> None:
    run = journal.recording.run
    journal.store_source(launch.script.text)
    started = ev.AttemptStarted(
        number=len(run.attempts) + 1,
        format=ev.FORMAT,
        at=now(),
        script=launch.script.ref,
        args=launch.args,
        settings=for_journal(launch.settings, launch.environment),
        cwd=well_formed(str(launch.cwd)),
        git_commit=_git_commit(launch.cwd),
        recorder=f"flowtape {VERSION}",
        discards=launch.discards,
        restarts=launch.restarts,
        function=launch.function,
        traceparent=launch.traceparent,
        user=user_of(launch.environment),
        project=project_path(launch.cwd, launch.environment),
        tags=launch.tags,
    )
    notices = list(launch.notices)
    before = run.latest.started.git_commit if run.attempts else None
    if before and started.git_commit and before != started.git_commit:
        moved = f"{before[:10]} to {started.git_commit[:10]}"
        notices.append(("commit-changed", f"The git commit has changed from {moved}."))
    journal.append(started)
    for code, message in notices:
        journal.append(ev.Noted(code=code, message=message, at=started.at))
    journal.sync()
    journal.save_summary()


async def _keep_summary_fresh(journal: MemoryWriter) -> None:
    pause, saved = SUMMARY_SECONDS, journal.recording.size
    with suppress(CannotWrite):
        while True:
            await asyncio.sleep(pause)
            if journal.recording.size != saved:
                began, saved = time.monotonic(), journal.recording.size
                journal.save_summary()
                # Summing up takes longer as a run grows. This keeps it to 2% of the run's time.
                pause = max(SUMMARY_SECONDS, 50 * (time.monotonic() - began))


async def _await_uncancellable(task: asyncio.Task[None]) -> None:
    """Wait for a clean-up. A signal during it is too late to change how the attempt ended."""
    while not task.done():
        with suppress(asyncio.CancelledError):
            await asyncio.shield(task)


def _end(attempt: Attempt, scheduler: Scheduler, journal: MemoryWriter) -> None:
    ended = _ending(attempt, scheduler)
    ended.cacheable = scheduler.files.cache.note_end() if scheduler.files.cache else None
    reason: Literal["unawaited", "paused", "interrupted"] = (
        ended.status if ended.status == "paused" or ended.status == "interrupted" else "unawaited"
    )
    left = [call for call in attempt.calls if not (call.answer or call.cancelled)]
    for call in left:
        journal.append(ev.CallCancelled(call=call.number, reason=reason, at=ended.at))
    if left and isinstance(attempt.outcome, ev.Returned):
        calls = count(len(left), "call")
        message = f"Cancelled {calls} that the script returned without waiting for."
        journal.append(
            ev.Noted(code="unawaited", message=message, call=left[0].number, at=ended.at)
        )
    if scheduler.context and ended.status != "paused" and (cap := scheduler.context.caps.reached()):
        journal.append(ev.Noted(code="overshoot", message=str(cap), at=ended.at))
    journal.append(ended)
    journal.sync()
    journal.save_summary()


def _ending(attempt: Attempt, scheduler: Scheduler) -> ev.AttemptEnded:
    if scheduler.paused:
        return ev.AttemptEnded(status="paused", error=scheduler.paused, at=now())
    if isinstance(attempt.outcome, ev.Threw):
        return ev.AttemptEnded(status="failed", error=attempt.outcome.error, at=now())
    if attempt.outcome:
        return ev.AttemptEnded(
            status="degraded" if failed_calls(attempt) else "completed", at=now()
        )
    return ev.AttemptEnded(status="interrupted", at=now())
