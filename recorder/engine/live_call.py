"""One live call, from its first try to its result: timeouts, retries and schema repair."""

from __future__ import annotations

import asyncio
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from msgspec import UNSET

from flowtape._recorder import backends, values
from flowtape._recorder.backends.contract import (
    PAUSING,
    RETRYABLE,
    BackendError,
    NotStarted,
    Rejection,
    Session,
    Task,
)
from flowtape._recorder.backends.validation import valid_error, valid_report
from flowtape._recorder.engine.backoff import LONGEST_DELAY, LONGEST_RETRY_AFTER
from flowtape._recorder.engine.call_context import ALIKE_FAILURES, REJECTED, CallContext
from flowtape._recorder.engine.deadline import Deadline
from flowtape._recorder.engine.errors import CallFailed, Paused, shortened, stopped_by
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Call
from flowtape._recorder.journal.storage import files
from flowtape._recorder.permissions import grants_more
from flowtape._recorder.platform.clock import SECOND, now
from flowtape._recorder.reuse.unfinished import can_go_on, own_sessions, session_of
from flowtape._recorder.settings import Settings

if TYPE_CHECKING:
    from flowtape._recorder.engine.files.call import CallFiles

SCHEMA_TRIES = 5


class LiveCall:
    """Gets a call's value, or raises CallFailed or Paused. It is also the backend's Reporter."""

    def __init__(self, call: Call, context: CallContext, continued: Call | None = None) -> None:
        """`continued` is the cut-off call of an earlier attempt whose conversation goes on."""
        self._call, self._context, self._continued = call, context, continued
        options = call.made.options
        self._schema = context.schema(options["schema"]) if "schema" in options else None
        self._backend, self._model = context.router.route(options)
        self._own_task = task = cast("asyncio.Task[Any]", asyncio.current_task(context.loop))
        self._deadline = Deadline(context.clock, task, call.number, *context.time_limits(options))
        self._files: CallFiles | None = None
        if self._backend.tools != "none":
            from flowtape._recorder.engine.files.call import CallFiles

            self._files = CallFiles(call, context.files.workspace)
        self._failures = self._retries = 0
        self._cap: Paused | None = None
        self._answered_before = context.backoff.answered

    async def answer(self) -> Any:
        is_isolated = self._files and self._call.made.options.get("isolation") == "worktree"
        try:
            value = await (
                self._in_worktree() if is_isolated else self._obeying_orders(self._context.cwd)
            )
        except CallFailed as failed:
            if not can_go_on(failed.failure):
                self._remove_sessions(self._call)
            raise
        self._remove_sessions(self._call)
        return value

    async def _in_worktree(self) -> Any:
        from flowtape._recorder.workspace.worktrees import WorktreeError, worktree

        context, call = self._context, self._call
        # Beside the runs and not in one, so that removing a run never removes an agent's work.
        name = f"{context.run.id}-{call.attempt}-{call.number}"
        trees = context.journal.recording.path.parent.with_name("worktrees")
        files.make_folder(trees)
        earlier = self._continued and self._continued.worktree
        folder = Path(earlier.path) if earlier else trees / name
        branch = earlier.branch if earlier else f"flowtape/{name}"
        base = earlier.base if earlier and earlier.state != "removed" else None
        value: Any = UNSET
        try:
            tree = worktree(context.launch.cwd, folder, branch, call.number, context.record, base)
            async with tree as cwd:
                if self._files:
                    await self._files.work_in(folder, self._continued if base else None)
                value = await self._obeying_orders(str(cwd))
        except WorktreeError as error:
            raise CallFailed("worktree", str(error)) from None
        except asyncio.CancelledError:
            if value is UNSET:
                raise
        return value

    async def _obeying_orders(self, cwd: str) -> Any:
        """An order to stop or retry the call cancels its task, but only while it is in here."""
        context, call, task = self._context, self._call, self._own_task
        while not (call.order and call.order.action == "stop"):
            context.stoppable[call.number] = task
            try:
                return await self._until_accepted(cwd)
            except asyncio.CancelledError:
                if call.number in context.stoppable or task.uncancel():
                    raise
            finally:
                context.stoppable.pop(call.number, None)
            if call.order and call.order.action == "retry":
                if call.tries[-1].ended_at is None:
                    self._fail("retried", f"Retried by {call.order.by}.")
                self._remove_sessions(call)
                self._deadline.restart()
                self._failures = self._retries = 0
        raise stopped_by(call.order)

    def record(self, event: ev.RequestMade | ev.ToolUsed) -> None:
        if isinstance(event, ev.RequestMade):
            self._context.caps.estimates.pop(self._call.number, None)
            self._context.record(self._context.caps.priced(valid_report(event, self._call.number)))
        else:
            tool = valid_report(event, self._call.number)
            if self._files and tool.access:
                tool.access = self._files.relative(tool.access)
                self._files.note(tool)
            self._context.record(tool)
        self.alive()

    def estimate(self, so_far: ev.RequestMade) -> None:
        priced = self._context.caps.priced(valid_report(so_far, self._call.number))
        self._context.caps.estimates[self._call.number] = priced.usage

    def read(self, access: ev.Access) -> None:
        if self._files:
            access = self._files.relative(access)
            self._context.record(ev.FilesRead(call=self._call.number, access=access, at=now()))

    def session(self, id: str) -> None:
        event = ev.SessionStarted(call=self._call.number, id=values.well_formed(str(id)), at=now())
        self._context.record(event)
        self._context.journal.flush()

    def note(self, code: str, message: str) -> None:
        self._context.note(code, message)

    def must_stop(self) -> bool:
        # Kept, because another call's estimate may give way to a smaller total.
        self._cap = self._context.caps.reached()
        return self._cap is not None

    def alive(self) -> None:
        self._deadline.alive()

    async def _until_accepted(self, cwd: str) -> Any:
        context = self._context
        rejections: tuple[Rejection, ...] = ()
        repairing = False
        while True:
            # A backend that had its answer in hand returns it in spite of an interrupt.
            if self._own_task.cancelling():
                raise asyncio.CancelledError
            # Whoever asks for a retry wants it now, also while the run waits for a rate limit.
            if context.backoff.until and not (self._call.tries and self._call.tries[-1].retried):
                await context.backoff.wait()
            # Even in a pause, an agent with tools may repair its answer: that is one small
            # request, and without it a resume would pay for all of the agent's work again.
            if not (repairing and self._backend.tools != "none"):
                if context.halted:
                    raise context.halted
                self._admit_try()
            if self._files:
                await self._prepare_files(self._files, afresh=not (rejections or self._session()))
            try:
                answer = await self._try(self._task(cwd, rejections))
            except BackendError as error:
                self._handle_failed_try(valid_error(error))
                repairing = False
                continue
            context.backoff.answered += 1
            if self._files and (broken := self._files.read_only_breach(context.run, self._backend)):
                raise self._fail("read_only", broken)
            accepted = self._accept(answer)
            if not isinstance(accepted, Rejection):
                return accepted
            rejections, repairing = (*rejections, accepted), True

    def _admit_try(self) -> None:
        self._context.caps.admit_try()

    async def _prepare_files(self, call_files: CallFiles, *, afresh: bool) -> None:
        context, call = self._context, self._call
        if afresh and call.wrote:
            if call.worktree:
                await call_files.reset_worktree(context.run.files.edits([call.ref]))
            else:
                await context.files.check.restart(call)
        settings = context.launch.settings
        may_write = self._backend.tools == "unknown" or grants_more(settings, Settings())
        may_write &= not (call.read_only or self._backend.only_reads)
        if call.read_only and self._backend.tools == "unknown":
            context.note(
                "read-only-unenforced",
                f"The {self._backend.name} backend can only pass readOnly on. flowtape cannot"
                " prevent a write there, and fails such a call if files change.",
            )
        await call_files.before_try(context.run.latest, may_write=may_write)

    def _task(self, cwd: str, rejections: tuple[Rejection, ...]) -> Task:
        call, context = self._call, self._context
        transcript, traceparent_of = self._transcript(), context.launch.traceparent_of
        return Task(
            call=call.number,
            prompt=call.prompt,
            schema=self._schema.schema if self._schema else None,
            rejections=rejections,
            session=self._session(),
            model=self._model,
            agent_definition=call.made.definition and context.run.sources[call.made.definition],
            cwd=cwd,
            kill_marker=context.kill_marker,
            transcript=transcript and str(context.journal.recording.path / transcript),
            traceparent=traceparent_of and traceparent_of(context.journal.recording, call),
            **(_task_options(call) if call.made.options else {}),
        )

    def _session(self) -> Session | None:
        call = self._call if self._call.tries else self._continued
        if not (call and self._backend.remove_session and (id := session_of(call))):
            return None
        return Session(id, branch=id not in own_sessions(self._context.run, call))

    def _remove_sessions(self, call: Call) -> None:
        if remove := self._backend.remove_session:
            sessions = own_sessions(self._context.run, call)
            self._context.after_sync += (partial(remove, id) for id in sessions)

    async def _remove_replaced_sessions(self, replaced: Call) -> None:
        if (name := replaced.tries[-1].started.backend) == self._backend.name:
            return self._remove_sessions(replaced)
        for id in own_sessions(self._context.run, replaced):
            await asyncio.to_thread(
                backends.remove_session, name, id, self._context.launch.environment
            )
        return None

    def _transcript(self) -> str | None:
        if self._backend.tools != "reported" and not self._backend.transcripts:
            return None
        call = self._call
        return f"{files.TRANSCRIPTS}/{call.attempt}-{call.number}-{len(call.tries) + 1}.jsonl"

    def _begin_try(self, task: Task) -> None:
        self._context.record(self._try_started(task))

    def _try_started(self, task: Task) -> ev.TryStarted:
        return ev.TryStarted(
            call=task.call,
            backend=self._backend.name,
            model=self._model,
            tools=self._backend.tools,
            package=self._backend.package,
            transcript=self._transcript(),
            continues=self._continued.ref if self._continued and task.session else None,
            at=now(),
        )

    async def _try(self, task: Task) -> Any:
        backend, context = self._backend, self._context
        self._begin_try(task)
        if backend.tools != "none":
            files.make_folder(context.journal.recording.path / files.TRANSCRIPTS)
            # After any crash, a resume must know that files may have changed.
            context.journal.sync()
            if replaced := context.files.replaced(self._call):
                await self._remove_replaced_sessions(replaced)
        if backend.placeholder:
            return await backend.ask(task, self)
        answer: Any = UNSET
        try:
            if not self._files:
                with self._deadline:
                    return await backend.ask(task, self)
            async with self._files.during_try():
                with self._deadline:
                    answer = await backend.ask(task, self)
        except TimeoutError:
            raise BackendError("timeout", self._deadline.explain()) from None
        except asyncio.CancelledError:
            # If it came during the last snapshot, the answer is paid for and is kept.
            if answer is UNSET:
                raise
        return answer

    def _handle_failed_try(self, error: BackendError) -> None:
        """Journal a failed try. Return only if another is worth making."""
        context, wait = self._context, error.retry_after
        resets_at = now() + int(min(wait, 1e8) * SECOND) if wait and wait > 0 else None
        not_started = isinstance(error, NotStarted)
        failed = self._fail(error.kind, str(error), resets_at, not_started=not_started)
        if error.kind == "session_lost":
            message = f"Call {self._call.number} starts afresh: its conversation is gone."
            return context.note("restarted", message, self._call.number)
        if error.kind == "stopped":
            raise context.caps.reached() or self._cap or failed
        is_long_wait = (wait or 0) > LONGEST_RETRY_AFTER
        if error.kind in RETRYABLE and not is_long_wait and self._may_retry(error):
            return context.backoff.delay(self._failures, wait)
        if (error.kind == "quota" or is_long_wait) and self._waits_for_quota(error):
            return None
        if error.kind in PAUSING or is_long_wait:
            raise Paused(error.kind, str(failed), resets_at)
        if context.is_every_call_rejected(error.status):
            raise Paused(
                REJECTED,
                f"The first {ALIKE_FAILURES} calls all failed with HTTP {error.status}, so the"
                f" cause is most likely the key, the model or the URL. The last said: {failed}",
            )
        raise failed

    def _waits_for_quota(self, error: BackendError) -> bool:
        context, wait = self._context, error.retry_after
        if not context.launch.settings.wait_for_quota or wait is None:
            return False
        # A reset time that has come, and has not helped, is an error like any other.
        if wait < LONGEST_DELAY and not self._may_retry(error):
            return False
        wait = min(wait, 1e8) + context.launch.settings.retry_delay * 2**self._failures
        context.backoff.delay(self._failures, wait)
        # Otherwise the script's own timeouts would run out, and it would give up on its calls.
        context.timers.hold(wait)
        until = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(time.time() + wait))
        context.note("quota", f"The quota is used up. The run sleeps until {until}, and goes on.")
        return True

    def _may_retry(self, error: BackendError) -> bool:
        backoff, most = self._context.backoff, self._context.launch.settings.retries
        # If other calls were answered meanwhile, the limit is letting requests through and this
        # call was only unlucky. Its count of failures in a row starts again; the total does not.
        if error.kind == "rate_limit" and backoff.answered > self._answered_before:
            self._failures = 0
        self._answered_before = backoff.answered
        self._failures += 1
        self._retries += 1
        return self._failures <= most and self._retries <= 4 * most

    def _accept(self, answer: Any) -> Any:
        """Return the call's value, or a Rejection if the model should try again."""
        if self._schema is None or self._backend.placeholder:
            try:
                return values.plain(answer)
            except values.UnfitValue as error:
                raise self._fail("output_limit", f"The answer {error}.") from None

        from flowtape._recorder.schemas import InvalidSchema, Mismatch, as_text

        try:
            return self._schema.accept(answer)
        except InvalidSchema as error:
            raise self._fail("invalid_schema", f"The schema is invalid: {error}.") from None
        except Mismatch as mismatch:
            problems, output = values.well_formed(str(mismatch)), _storable(answer)
        self._fail_try(ev.Failure(kind="schema", message=problems), output)
        rejected = [
            each for each in self._call.tries if each.failed and each.failed.error.kind == "schema"
        ]
        if len(rejected) >= SCHEMA_TRIES:
            raise CallFailed(
                "schema", f"{len(rejected)} answers did not fit the schema. The last: {problems}"
            )
        feedback = f"That does not fit the schema.\n{problems}\nGive the whole answer again."
        return Rejection(as_text(output), feedback)

    def _fail(
        self, kind: str, message: str, resets_at: int | None = None, *, not_started: bool = False
    ) -> CallFailed:
        """A long message is kept whole only as the try's output, which can stay on disk."""
        failed = CallFailed(kind, short := shortened(message), resets_at)
        whole = UNSET if short == message else values.well_formed(message)
        self._fail_try(failed.failure, whole, not_started=not_started)
        return failed

    def _fail_try(
        self, failure: ev.Failure, output: Any = UNSET, *, not_started: bool = False
    ) -> None:
        self._context.record(
            ev.TryFailed(
                call=self._call.number,
                error=failure,
                output=output,
                not_started=not_started,
                at=now(),
            )
        )


def _storable(answer: Any) -> Any:
    try:
        return values.plain(answer)
    except values.UnfitValue as error:
        return f"(an answer that {error})"


def _task_options(call: Call) -> dict[str, Any]:
    options = call.made.options
    return {
        "effort": _text(options.get("effort")),
        "agent_type": _text(options.get("agentType")),
        "disallowed_tools": _texts(options.get("disallowedTools")) or (),
        "bash_command_clamp": _texts(options.get("bashCommandClamp")),
        "read_only": call.read_only,
    }


def _text(option: Any) -> str | None:
    return None if option is None else str(option)


def _texts(option: Any) -> tuple[str, ...] | None:
    if option is None:
        return None
    return tuple(map(str, option if isinstance(option, list | tuple) else [option]))
