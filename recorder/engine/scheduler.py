"""Answers a script for real: from earlier attempts where the reuse rule allows, else live.

Deliveries are journalled in the order in which the script gets them, and a live result is on disk
before the script sees it. Whatever finished while the script was busy shares one sync and one step.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from itertools import chain
from typing import Any

from flowtape._recorder.engine.call_context import CallContext
from flowtape._recorder.engine.commands import CommandWriter
from flowtape._recorder.engine.deadline import AwakeClock
from flowtape._recorder.engine.errors import THROWN, CallFailed, Paused, stopped_by
from flowtape._recorder.engine.files.attempt import Files
from flowtape._recorder.engine.files.starting import may_any_start
from flowtape._recorder.engine.launch import Launch
from flowtape._recorder.engine.live_call import LiveCall
from flowtape._recorder.engine.notices import Notices
from flowtape._recorder.engine.people import People
from flowtape._recorder.engine.routing import Router
from flowtape._recorder.engine.timers import Timers
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Call, CallRef
from flowtape._recorder.journal.storage import orders, silence
from flowtape._recorder.journal.storage.writer import CannotWrite, MemoryWriter
from flowtape._recorder.platform.clock import now
from flowtape._recorder.reuse.memory import remember, wants_in
from flowtape._recorder.reuse.rule import Grant, Record, Reuse
from flowtape._recorder.script.protocol import Input, Output, Result, input_for

# The most deliveries in one step, so that instant agents cannot keep the script waiting for long.
BATCH = 1024
REUSED_BATCH = 2048
# No call starts while this much has been journalled since the oldest result that waits.
BATCH_BYTES = 1 << 20


class Scheduler:
    """Delivers results and starts live calls. Without a router, as for a plan, it starts none."""

    def __init__(self, launch: Launch, router: Router | None, journal: MemoryWriter) -> None:
        self._journal, self._settings = journal, launch.settings
        self._run = run = journal.recording.run
        self._attempt = run.latest
        self._commands = CommandWriter(launch, router, journal)
        memory = remember(run)
        records = (each for each in memory.named.values() if isinstance(each, Record))
        notices = Notices(journal)
        self.files = files = Files(
            launch, journal, notices, (each.origin for each in records if each.origin)
        )
        self._reuse = Reuse(
            memory,
            self._attempt.inherited_deliveries,
            by_content=launch.settings.reuse == "content",
            allows=files.check.allows if files.is_checked else None,
        )
        self._timers = Timers(self._fire, AwakeClock())
        self.context = (
            CallContext(launch, router, journal, self._record, self._timers, files, notices)
            if router
            else None
        )
        self._people = People(self.context, self._end_call) if self.context else None
        self._loop = asyncio.get_running_loop()
        self._queue: deque[Call] = deque()
        # Each live call's task, by the call's number.
        self._running: dict[int, asyncio.Task[None]] = {}
        self._wake = asyncio.Event()
        self._ready: list[Input] = []
        self._size_before_ready = 0
        self._parts: list[Output] = []
        self._budget_spent = 0
        self._silent: dict[int, int] = {}
        self._flush_due = self._has_offered = False
        self._interruption = asyncio.timeout(None)
        self._error: BaseException | None = None
        # Why the loop ended, if it was for a pause.
        self.paused: ev.Failure | None = None

    @asynccontextmanager
    async def taking_orders(self) -> AsyncIterator[None]:
        """`stop --now` cancels the block as Ctrl-C would, even while the script is busy."""
        if self._people:
            self._timers.clock.listeners = [
                self._people.expire,
                self._take_orders,
                self._write_silent_calls,
            ]
        if self.context and self.context.router.workers:
            # More workers may join at any time.
            self._timers.clock.listeners.append(lambda _: self._start_calls())
        try:
            async with self._interruption:
                yield
        except TimeoutError:
            if not self._interruption.expired():
                raise
        finally:
            self._timers.clock.listeners = []
            if self._people:
                silence.write(self._journal.recording.path, {})

    def take_part(self, commands: list[Output]) -> None:
        self._commands.take(commands)
        self._parts += commands
        self._journal.flush()

    async def exchange(self, commands: list[Output]) -> Iterable[Input] | None:
        self._commands.take(commands)
        commands, self._parts = self._parts + commands, []
        if self._attempt.outcome:
            await self._settle_files([])
            return None
        self._timers.note(commands)
        wants = list(wants_in(commands))
        # A result is checked against the files as they are now, however long the run has gone on.
        is_first = not self._has_offered
        if (
            self.files.is_checked
            and self._run.files.trees
            and (is_first or self._reuse.may_borrow_unsealed(wants))
        ):
            await self.files.workspace.take()
        self._has_offered = True
        self._reuse.offer(wants)
        grants = self._reuse.grants(REUSED_BATCH)
        if not grants:
            await self._start_live()
            if self.context:
                await self._until_ready(self.context)
        ready, self._ready = self._ready, []
        if ready:
            self._journal.sync()
            self._after_sync(ready)
        else:
            self._journal.flush()
        # The queue moves on while the script takes this step.
        self._start_calls()
        return chain(ready, map(self._grant, grants)) if grants else ready or None

    async def stop(self) -> None:
        """End every live call. Each backend cleans up after itself before this returns."""
        self._timers.stop()
        self._timers.clock.stop()
        self._queue.clear()
        for task in (tasks := list(self._running.values())):
            task.cancel()
        if tasks:
            await asyncio.wait(tasks)
        if self.context and self.context.router.workers and self._attempt.outcome:
            from flowtape._recorder.engine.remote_call import abandon_rest

            await abandon_rest(self.context)
        await self.files.close()

    def _grant(self, grant: Grant) -> Input:
        number, delivery = grant.want.number, grant.delivery
        if grant.want.kind == "timer":
            return self._give(ev.TimerFired(delivery=delivery, timer=number, at=now()))
        if grant.record and (origin := grant.record.origin):
            attempt, call = origin.attempt, origin.call
            return self._give(
                ev.Reused(
                    delivery=delivery, call=number, from_attempt=attempt, from_call=call, at=now()
                )
            )
        return self._give(self._commands.load_child(number, delivery))

    def _give(self, event: ev.Delivery) -> Input:
        self._journal.append(event)
        given = input_for(event, self._attempt, self._run)
        if type(given) is Result:
            self._budget_spent += given.spent
        return given

    def _deliver(self, event: ev.Delivery) -> None:
        if not self._ready:
            self._size_before_ready = self._journal.recording.size
            self._wake.set()
        self._ready.append(self._give(event))

    def _record(self, event: ev.Progress) -> None:
        """Journal an event, and let readers have it before the loop next sleeps."""
        self._journal.append(event)
        if _may_write(event):
            self._reuse.files_changed(CallRef(self._attempt.number, event.call))
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_due = False
        try:
            self._journal.flush()
        except CannotWrite as error:
            self._abort(error)

    def _abort(self, error: BaseException) -> None:
        self._error = self._error or error
        self._queue.clear()
        self._wake.set()

    async def _start_live(self) -> None:
        wants = self._reuse.live()
        calls = [self._attempt.calls[want.number - 1] for want in wants if want.kind == "call"]
        await self._settle_files(calls)
        if self._people:
            # A dry run has placeholders for people too.
            if not self._attempt.dry and (asking := [each for each in calls if each.asks_a_person]):
                self._people.ask(asking)
                calls = [each for each in calls if not each.asks_a_person]
            self._queue += calls
            for timer in (want.number for want in wants if want.kind == "timer"):
                self._timers.start(timer)
            self._start_calls()

    async def _settle_files(self, live: list[Call]) -> None:
        try:
            if self.files.is_checked:
                if live and self.context and not self._running:
                    live = live if may_any_start(live, self.context, self._budget_spent) else []
                await self.files.check.settle(live)
        except Paused as cause:
            assert self.context
            self.context.pause(cause)
            # Even a script that has returned must not pass for done while its edits are missing.
            self.paused = cause.failure if self._attempt.outcome else None

    def _start_calls(self) -> None:
        if (context := self.context) is None or context.paused or len(self._ready) >= BATCH:
            return
        if self._ready and self._journal.recording.size - self._size_before_ready > BATCH_BYTES:
            return
        most = context.router.concurrency
        while self._queue and len(self._running) < most:
            call = self._queue.popleft()
            self._running[call.number] = self._loop.create_task(self._run_call(call, context))

    async def _until_ready(self, context: CallContext) -> None:
        if not self._running:
            self._journal.flush()
        while not (self._ready or self._error):
            if self._people and not (self._running or self._timers.is_waiting):
                self._people.pause_if_waiting()
            if context.paused and not self._running:
                break
            if context.launch.only_counts and not self._running:
                self._timers.skip()
            self._wake.clear()
            await self._wake.wait()
        # Calls that are about to end can share this step's sync, so let them take their turn.
        collected = 0
        while self._running and collected < len(self._ready):
            collected = len(self._ready)
            await asyncio.sleep(0)
        if self._error:
            raise self._error
        if context.paused and not self._ready:
            # A cap's message is made afresh, to count what calls spent after it was reached.
            reached = (
                context.paused.failure.kind in ("max_tokens", "max_cost") and context.caps.reached()
            )
            self.paused = (reached or context.paused).failure

    def _fire(self, timer: int) -> None:
        # No timer fires during a pause, or the script would take its paused calls for timed out.
        if self.context and self.context.paused:
            return
        self._deliver(ev.TimerFired(delivery=self._reuse.next_delivery(), timer=timer, at=now()))

    async def _run_call(self, call: Call, context: CallContext) -> None:
        try:
            # The run may have paused between the making of this task and its first turn.
            if not context.paused:
                await self._answer(call, context)
            if not call.sealed and call.wrote:
                self._reuse.files_changed(call.ref)
        except Exception as error:
            self._abort(error)
        finally:
            del self._running[call.number]
            self._start_calls()
            if not self._ready:
                self._wake.set()

    async def _answer(self, call: Call, context: CallContext) -> None:
        value = error = None
        router, cache, continued = context.router, self.files.cache, self.files.continued(call)
        try:
            is_wanted = cache and cache.may_have(call) and not (continued or call.order)
            if call.is_command:
                from flowtape._recorder.engine.live_exec import LiveExec

                context.caps.admit_command()
                async with _local_slot(call, context):
                    value = await LiveExec(call, context).answer()
            elif is_wanted and cache and (result := await cache.take(call, router)):
                value = result.value
            elif not router.workers:
                self._admit(context)
                value = await LiveCall(call, context, continued).answer()
            elif router.is_remote(router.route(call.made.options)[0]):
                from flowtape._recorder.engine.remote_call import RemoteCall

                if is_new := not context.in_flight.has(call):
                    self._admit(context)
                value = await RemoteCall(call, context, admitted=is_new).answer()
            else:
                async with _local_slot(call, context):
                    self._admit(context)
                    value = await LiveCall(call, context, continued).answer()
        except CallFailed as failed:
            error = failed.failure
        except Paused as cause:
            context.pause(cause)
            if call.tries:
                self._record(ev.CallCancelled(call=call.number, reason="paused", at=now()))
            return
        self._end_call(call, value, error)

    def _end_call(self, call: Call, value: Any, error: ev.Failure | None) -> None:
        throws = error is not None and error.kind in THROWN
        delivery = self._reuse.next_delivery()
        self._deliver(
            ev.Answered(
                delivery=delivery,
                call=call.number,
                value=value,
                error=error,
                throws=throws,
                at=now(),
            )
        )

    def _write_silent_calls(self, _moment: float) -> None:
        if (silent := self._timers.clock.silent_for(silence.SECONDS)) != self._silent:
            self._silent = silent
            silence.write(self._journal.recording.path, silent)

    def _take_orders(self, _moment: float) -> None:
        try:
            for order in orders.received(self._journal.recording.path):
                if not (self._attempt.outcome or orders.obstacle(order, self._attempt)):
                    self._journal.append(order)
                    self._obey(order)
                    self._journal.sync()
                    self._wake.set()
        except CannotWrite as error:
            self._abort(error)

    def _obey(self, order: ev.OrderGiven) -> None:
        assert self.context and self._people
        if order.action == "interrupt":
            if not self._interruption.expired():
                self._interruption.reschedule(0)
        elif order.action == "pause":
            self.context.pause(Paused("user", f"Paused by {order.by}."))
        elif self._people.is_asking(call := self._attempt.calls[(order.call or 0) - 1]):
            if order.action == "answer":
                self._people.close(call, order.value, None)
            else:
                self._people.close(call, None, stopped_by(order).failure)
        elif task := self.context.stoppable.pop(call.number, None):
            task.cancel()
        elif any(each is call for each in self._queue):
            self._queue = deque(each for each in self._queue if each is not call)
            self._end_call(call, None, stopped_by(order).failure)
        # Any other call is about to start, and looks at its order then.

    def _after_sync(self, ready: list[Input]) -> None:
        if cache := self.files.cache:
            results = (each for each in ready if type(each) is Result and each.error is None)
            cache.remember(self._attempt.calls[each.call - 1] for each in results)
        while self.context and self.context.after_sync:
            with suppress(OSError):
                self.context.after_sync.pop()()

    def _admit(self, context: CallContext) -> None:
        context.caps.admit_call()
        if (total := self._settings.budget) is not None and self._budget_spent >= total:
            raise CallFailed("budget", f"The budget of {total:,} output tokens is used up.")


@asynccontextmanager
async def _local_slot(call: Call, context: CallContext) -> AsyncIterator[None]:
    if not (router := context.router).workers:
        yield
        return
    async with router.local_slots(router.route(call.made.options)[0]):
        if context.paused:
            raise context.paused
        yield


def _may_write(event: ev.Progress) -> bool:
    if type(event) is ev.TryStarted:
        return event.tools == "unknown"
    # Whether a shell command only reads is known when it ends.
    return type(event) is ev.ToolUsed and event.writes and event.state != "running"
