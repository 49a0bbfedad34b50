"""A live call whose tries run on workers. Its retries, repairs and journal are any live call's.

What a worker reports is a stranger's: it may concern only this call, and only its folder.
"""

from __future__ import annotations

import asyncio
from contextlib import nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec import UNSET
from msgspec.structs import replace

from flowtape._recorder import values
from flowtape._recorder.backends.contract import PAUSING, BackendError, Task
from flowtape._recorder.backends.validation import valid_report
from flowtape._recorder.engine.call_context import CallContext
from flowtape._recorder.engine.errors import Paused
from flowtape._recorder.engine.in_flight import PendingActivity, pending_activities
from flowtape._recorder.engine.live_call import LiveCall
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Call
from flowtape._recorder.journal.storage import files
from flowtape._recorder.platform.clock import now
from flowtape._recorder.temporal import parcels, remote_try
from flowtape._recorder.temporal.messages import (
    PROTOCOL,
    Ending,
    Job,
    Note,
    Order,
    Report,
    Unreadable,
    Written,
)
from flowtape._recorder.temporal.orders import digest_of, order_for, with_texts
from flowtape._recorder.temporal.remote_try import NoWorker, RemoteTry, Withdrawn
from flowtape._recorder.temporal.server import ServerError
from flowtape._recorder.temporal.workers import SERVER_PATIENCE
from flowtape._recorder.text import listed

if TYPE_CHECKING:
    from flowtape._recorder.workspace import transfer

_MOST_NOTE_CHARACTERS = 4000
_MOST_NAMED = 50
_MOST_TRANSCRIPT = 2**30


class RemoteCall(LiveCall):
    def __init__(self, call: Call, context: CallContext, *, admitted: bool) -> None:
        """A call that may re-attach is not yet `admitted`: it was counted when it first began."""
        super().__init__(call, context)
        assert context.router.workers
        self._workers, self._admitted = context.router.workers, admitted
        # The worker keeps the limits. These only catch one that does not.
        self._deadline.grace = (SERVER_PATIENCE + 2) * self._workers.patience
        self._earlier: Call | None = None
        self._left: list[PendingActivity] = []
        # Of the current try.
        self._current, self._is_attached = PendingActivity("", 0), False
        self._task_now: Task | None = None
        self._parcel: transfer.PackedFiles | None = None
        self._transcript_size, self._has_edits = 0, False

    def _admit_try(self) -> None:
        # A try that is re-attached to has been paid for. `_activity_for` admits any other.
        if self._admitted and not self._left:
            super()._admit_try()

    async def _try(self, task: Task) -> Any:
        context, in_worktree = self._context, self._call.worktree is not None
        order = order_for(task, self._backend, context.launch.settings, worktree=in_worktree)
        self._task_now, self._transcript_size, self._has_edits = task, 0, False
        self._parcel = await self._pack(task) if self._files else None
        try:
            self._current, self._is_attached = await self._activity_for(order)
            continues = self._earlier.ref if self._earlier and self._is_attached else None
            started = self._try_started(task)
            context.record(replace(started, activity=self._current.activity, continues=continues))
            # After a kill, a resume finds the activity only if the journal names it.
            context.journal.flush()
            ending, root = await self._follow(order)
        except ServerError as error:
            raise Paused("unreachable", f"{error} A resume re-attaches to its calls.") from None
        except Withdrawn as withdrawn:
            cause = Paused("setup", str(withdrawn)) if isinstance(withdrawn, NoWorker) else None
            cause = cause or context.halted or context.caps.reached()
            message = f"No worker began it. {cause or ''}".strip()
            self._fail_try(ev.Failure(kind="setup", message=message))
            raise cause or Paused("setup", message) from None
        return self._answer_in(ending, root)

    def _handle_failed_try(self, error: BackendError) -> None:
        if self._is_attached and error.kind in (*PAUSING, "stopped"):
            # That is how things stood before the resume, so it is no reason to pause again.
            self._fail(error.kind, str(error))
        else:
            super()._handle_failed_try(error)

    async def _pack(self, task: Task) -> transfer.PackedFiles:
        from flowtape._recorder.workspace.transfer import Refused

        packer = self._context.files.packer
        try:
            parcel = await asyncio.to_thread(packer.pack, task.cwd if self._call.worktree else None)
        except Refused as error:
            raise Paused("setup", f"The files cannot go to a worker. {error}") from None
        if parcel.withheld:
            names = listed(parcel.withheld, _MOST_NAMED)
            self.note("withheld", f"Secret-looking files do not go to workers: {names}.")
        return parcel

    async def _activity_for(self, order: Order) -> tuple[PendingActivity, bool]:
        """Return the try's activity, and whether an earlier attempt started it."""
        context, call, server = self._context, self._call, self._workers.server
        digest = digest_of(order, self._parcel.id if self._parcel else "")
        while True:
            if self._left and self._earlier:
                left = self._left[0]
                fits = left.activity.endswith(digest) and not call.order
                fits = fits and not context.in_flight.is_unwanted(self._earlier)
                if fits and await remote_try.can_attach(server, left.activity):
                    self._admitted = True
                    context.note("re-attached", "Re-attached to calls that workers had in hand.")
                    return self._left.pop(0), True
                await _abandon(context, self._earlier)
                self._left = []
            if call.tries or not (earlier := context.in_flight.take(call)):
                break
            self._earlier, self._left = earlier, pending_activities(earlier)
        if not self._admitted:
            context.caps.admit_call()
            self._admitted = True
        elif not (order.rejections and self._files):
            context.caps.admit_try()
        # With the digest, an id never stands for other input, even if a store was put back in time.
        place = f"{call.attempt}-{call.number}-{len(call.tries) + 1}"
        began = context.run.latest.started.at
        return PendingActivity(
            f"flowtape/{context.run.id}/{place}/{began:x}-{digest}", now()
        ), False

    async def _follow(self, order: Order) -> tuple[Ending, str]:
        remote = RemoteTry(self._workers, self._current.activity, self)
        during = self._files.during_try(is_elsewhere=True) if self._files else nullcontext()
        ending = Ending()
        try:
            async with during:
                with self._deadline:
                    ending = await remote.ending(partial(self._job, order))
                    await self._put_edits(ending)
                    if ending.answer is UNSET and self._own_task.cancelling():
                        raise asyncio.CancelledError
        except TimeoutError:
            raise BackendError("timeout", self._deadline.explain()) from None
        except parcels.TooLarge as error:
            raise BackendError("invalid_request", f"The call is {error}.") from None
        except asyncio.CancelledError:
            # An answer is paid for and is kept, unless its edits have not been made.
            if ending.answer is UNSET or (ending.edits and not self._has_edits):
                raise
        return ending, remote.root

    async def _job(self, order: Order) -> Job:
        context, task, parcel = self._context, self._task_now, self._parcel
        settings, spent = context.launch.settings, context.caps.spent
        tokens, dollars = settings.max_tokens, settings.max_cost
        return Job(
            protocol=PROTOCOL,
            call=self._call.number,
            order=order,
            files=await self._workers.send_once(parcel.id, parcel.data) if parcel else None,
            root=values.well_formed(str(parcel.root)) if parcel else "",
            timeout=self._deadline.left,
            idle_timeout=self._deadline.idle,
            capped=(tokens, dollars, context.launch.delegation) != (None, None, None),
            tokens_left=None if tokens is None else tokens - spent.tokens,
            dollars_left=None if dollars is None else dollars - spent.priced_usd,
            prices={} if dollars is None else settings.prices,
            traceparent=task.traceparent if task else None,
        )

    async def _put_edits(self, ending: Ending) -> None:
        if not (self._call.worktree and self._parcel):
            return
        from flowtape._recorder.workspace.transfer import Refused

        if ending.edits is None:
            if ending.answer is not UNSET:
                raise BackendError("agent", "The worker's answer came without its edits.")
            return
        try:
            edits = await parcels.receive(self._workers.server, ending.edits)
            withheld = self._context.files.packer.put_edits(self._parcel.root, edits)
        except (Refused, Unreadable) as error:
            raise BackendError("agent", f"The worker's edits cannot be made: {error}") from None
        self._has_edits = True
        if withheld:
            names = listed(withheld, _MOST_NAMED)
            message = f"Call {self._call.number}'s edits to secret-looking files are left out"
            self._context.note("withheld", f"{message}: {names}.", self._call.number)

    def _answer_in(self, ending: Ending, root: str) -> Any:
        if failure := ending.failure:
            kind: Any = "agent" if failure.kind == "session_lost" else failure.kind
            raise BackendError(kind, failure.message, failure.retry_after, status=failure.status)
        if ending.answer is UNSET:
            raise BackendError("agent", "The worker gave neither an answer nor a reason.")
        try:
            answer = values.plain(ending.answer)
        except values.UnfitValue as error:
            raise BackendError("output_limit", f"The answer {error}.") from None
        return with_texts(answer, self._paths(root).text) if self._parcel else answer

    def _paths(self, root: str) -> transfer.PathMap:
        from flowtape._recorder.workspace.transfer import PathMap

        return PathMap(root, str(self._parcel.root) if self._parcel else "")

    # What a RemoteTry tells and asks, besides `alive` and `must_stop`

    def report(self, report: Report, root: str) -> None:
        if isinstance(report, Note):
            # Under a code of our own, since some codes change what a resume does.
            self.note("worker", f"A worker says: {report.message[:_MOST_NOTE_CHARACTERS]}")
        elif isinstance(report, ev.RequestMade):
            if self._current.requests:
                self._current.requests -= 1
            else:
                self.record(_on_our_clock(report, self._current))
        elif isinstance(report, Written):
            self._write_transcript(report.data)
        elif self._files and isinstance(report, ev.FilesRead):
            self.read(replace(self._paths(root).access(report.access), edited=()))
        elif self._files and isinstance(report, ev.ToolUsed):
            tool = self._paths(root).tool(_on_our_clock(report, self._current))
            if not self._call.worktree:
                # Whatever it did there, it changed nothing here.
                access = tool.access and replace(tool.access, edited=())
                tool = replace(tool, writes=False, access=access)
            self.record(tool)

    def waiting(self) -> None:
        self._deadline.hold()

    def may_begin(self) -> bool:
        is_repair = bool(self._files and self._task_now and self._task_now.rejections)
        return is_repair or not (self._context.halted or self.must_stop())

    def _write_transcript(self, data: bytes) -> None:
        self._transcript_size += len(data)
        path = self._task_now and self._task_now.transcript
        if path and self._transcript_size <= _MOST_TRANSCRIPT:
            files.make_folder(self._context.journal.recording.path / files.TRANSCRIPTS)
            with suppress(OSError), open(path, "ab", opener=files.private) as transcript:
                transcript.write(data)


def _on_our_clock(event: Any, left: PendingActivity) -> Any:
    at = min(max(event.at, left.began_at), now())
    started = max(at - max(event.at - event.started, 0), left.began_at)
    return replace(event, started=min(started, at), at=at)


async def abandon_rest(context: CallContext) -> None:
    """The script has ended, so no call will want what earlier attempts left with workers."""
    abandoning = [_abandon(context, earlier) for earlier in context.in_flight.take_rest()]
    with suppress(TimeoutError):
        async with asyncio.timeout(20):
            for error in await asyncio.gather(*abandoning, return_exceptions=True):
                if error and not isinstance(error, ServerError):
                    raise error


async def _abandon(context: CallContext, earlier: Call) -> None:
    """Cancel a try, and journal the requests that it has made since its attempt ended."""
    assert context.router.workers
    left = pending_activities(earlier)[-1]
    was_going, reports = await remote_try.abandon(context.router.workers.server, left.activity)
    payer = earlier
    while payer.continued and payer.tries[-1].started.activity != left.activity:
        payer = payer.continued
    requests = [each for each in reports if isinstance(each, ev.RequestMade)]
    for request in requests[left.requests :]:
        request = valid_report(_on_our_clock(request, left), payer.number)
        context.record(context.caps.priced(replace(request, attempt=payer.attempt)))
    if was_going:
        context.note(
            "abandoned",
            f"Call {earlier.number} of attempt {earlier.attempt} was still with a worker and is"
            " cancelled: the script, the settings or the files have changed.",
        )
