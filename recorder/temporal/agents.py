"""Runs one order with a worker's own backend, or refuses it with the reason.

An order chooses no program, server, folder or conversation, and gets no more than the permissions
that the worker was started with.
"""

import asyncio
import os
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from flowtape._recorder import backends, values
from flowtape._recorder.backends.contract import ALIASES, Backend, BackendError, Rejection, Task
from flowtape._recorder.backends.validation import valid_error
from flowtape._recorder.errors import InputError, no_answer_within, no_sign_of_life_for
from flowtape._recorder.permissions import MODES, Mode, grants_more
from flowtape._recorder.redaction import known_secrets, redactor
from flowtape._recorder.settings import DRY, Settings
from flowtape._recorder.temporal import parcels
from flowtape._recorder.temporal.messages import (
    PROTOCOL,
    Ending,
    Failure,
    Job,
    Offer,
    Order,
    Parcel,
    backend_fields,
    task_fields,
)
from flowtape._recorder.temporal.orders import (
    WITH_COMMAND,
    command_digest,
    grants_writes,
    with_texts,
)
from flowtape._recorder.temporal.reports import Reports, with_workers_advice
from flowtape._recorder.temporal.server import Server
from flowtape._recorder.workspace.transfer import Checkout, Checkouts, PathMap, Refused

_MOST_CONNECTIONS = 16


class Agents:
    """Making one raises InputError if the backend could not answer anything."""

    def __init__(
        self, settings: Settings, environment: Mapping[str, str], clone: Path, scratch: Path
    ) -> None:
        if settings.backend == DRY:
            raise InputError("A dry run needs no worker. Give a --backend that answers calls.")
        self._settings = settings
        self._redact = redactor(known_secrets(environment, settings))
        self._environment = _for_agents(environment, clone)
        self._clone, self._checkouts = clone, Checkouts(clone, scratch, self._environment)
        self._main = self._connect(settings, clone)
        # Those without tools, by `max_output_tokens`. They keep their connections open.
        self._apis: dict[int | None, Backend] = {}
        self._files: tuple[Parcel, bytes] | None = None
        self._fetching = asyncio.Lock()
        self.offer = _offer_of(self._main, settings)

    async def close(self) -> None:
        for backend in (self._main, *self._apis.values()):
            await backend.close()
        await asyncio.to_thread(self._checkouts.close)

    async def serve(self, server: Server, job: Job, reports: Reports) -> Ending:
        """If it is cancelled, it ends the agent and returns what there is."""
        try:
            settings = self._settings_for(job.order)
            if self.offer.tools == "none":
                return await self._without_tools(settings, job, reports)
            files = await self._files_of(server, job)
            is_shared = not job.order.worktree and self.offer.tools == "reported"
            async with self._checkouts.open(files, shared=is_shared) as checkout:
                # Anew for each try, since a client's backend checks the project that it is in.
                backend = self._connect(settings, checkout.cwd)
                ending = await self._with_tools(backend, job, reports, checkout)
                wanted = job.order.worktree
                may_write = wanted and not backend.only_reads
                ending = await self._with_edits(
                    server, ending, checkout, wanted=wanted, may_write=may_write
                )
                if links := ", ".join(checkout.links_out):
                    why = "they lead out of the repository"
                    reports.note("", f"Call {job.call}'s links are left out, since {why}: {links}.")
                return ending
        except (InputError, Refused) as error:
            return self.failed(
                BackendError("setup", f"The worker {reports.worker} refuses: {error}")
            )

    def _settings_for(self, order: Order) -> Settings:
        own = self._settings
        if order.backend != self.offer.backend:
            raise InputError(
                f"it has the {self.offer.backend} backend, and the call {order.backend!r}."
                " Give each backend's workers a --queue of their own."
            )
        if order.command and order.command != command_digest(own):
            raise InputError("its --command is not the run's. Start the run without --command.")
        offer = self.offer
        if (
            (order.agent_type and not offer.agent_types)
            or (order.worktree and not offer.worktrees)
            or (order.bash_command_clamp is not None and offer.tools != "none" and not offer.clamps)
        ):
            raise InputError(f"the {offer.backend} backend cannot honour the call's options.")
        asked = replace(
            own,
            permission_mode=order.permission_mode,
            allow_tools=order.allow_tools,
            trust_project=own.trust_project and order.trust_project,
            max_output_tokens=order.max_output_tokens or own.max_output_tokens,
        )
        if grants_writes(asked) and not order.worktree:
            raise InputError("only a call with isolation: 'worktree' may write on a worker.")
        allows_all = MODES.get(own.permission_mode or "") is Mode.EVERYTHING
        if grants_more(asked, own) and not allows_all:
            raise InputError(
                f"the call has {_grants(asked)}, and the worker allows only {_grants(own)}. Start"
                " the workers with more, or the run with less."
            )
        return asked

    def _connect(self, settings: Settings, cwd: Path) -> Backend:
        # PWD says whose project it is, but also where a relative --command is.
        folder = self._clone if settings.backend in WITH_COMMAND else cwd
        environment = {**self._environment, "PWD": str(folder)}
        return backends.connect(settings.backend, settings, environment)

    async def _without_tools(self, settings: Settings, job: Job, reports: Reports) -> Ending:
        if not (backend := self._apis.get(settings.max_output_tokens)):
            backend = self._connect(settings, self._clone)
            if len(self._apis) < _MOST_CONNECTIONS:
                self._apis[settings.max_output_tokens] = backend
        try:
            return await self._ask(backend, _task(job, self._clone, PathMap("", "")), job, reports)
        finally:
            if backend is not self._apis.get(settings.max_output_tokens):
                await backend.close()

    async def _with_tools(
        self, backend: Backend, job: Job, reports: Reports, checkout: Checkout
    ) -> Ending:
        task = _task(job, checkout.cwd, PathMap(job.root, str(checkout.root)))
        reports.root = str(checkout.root)
        with tempfile.TemporaryDirectory(prefix="flowtape-") as folder:
            if backend.tools == "reported" or backend.transcripts:
                reports.transcript = Path(folder, "transcript.jsonl")
                task = replace(task, transcript=str(reports.transcript))
            try:
                return await self._ask(backend, task, job, reports)
            finally:
                reports.read_transcript()
                # The next try may go to another worker, so no conversation is kept.
                if remove := backend.remove_session:
                    for session in reports.sessions:
                        with suppress(OSError):
                            remove(session)
                # After that, since it waits for removals that a backend only began.
                with suppress(OSError):
                    await backend.close()

    async def _ask(self, backend: Backend, task: Task, job: Job, reports: Reports) -> Ending:
        try:
            task = replace(task, model=backend.resolve_model(task.model))
            answer = values.plain(await _ask_within_limits(backend, task, job, reports))
            return Ending(answer=with_texts(answer, self._redact))
        except asyncio.CancelledError:
            return Ending()
        except BackendError as error:
            return self.failed(error)
        except values.UnfitValue as error:
            return self.failed(BackendError("output_limit", f"The answer {error}."))
        except Exception as error:
            # No order may end the worker, or leave its coordinator waiting.
            return self.failed(BackendError("agent", f"{type(error).__name__}: {error}"))

    async def _with_edits(
        self, server: Server, ending: Ending, checkout: Checkout, *, wanted: bool, may_write: bool
    ) -> Ending:
        try:
            if wanted:
                edits = await asyncio.to_thread(checkout.edits)
                ending = replace(ending, edits=await parcels.send(server, edits))
            changed = [] if may_write else await asyncio.to_thread(checkout.changed)
        except (Refused, parcels.TooLarge) as error:
            return self.failed(BackendError("agent", f"Its edits cannot come back: {error}"))
        if changed and ending.answer is not UNSET:
            message = (
                f"The call could only read on a worker, and changed {', '.join(changed[:5])} there."
                " To write, it needs isolation: 'worktree' and the permission."
            )
            failure = Failure(kind="read_only", message=values.well_formed(message))
            return Ending(failure=failure, edits=ending.edits)
        return ending

    async def _files_of(self, server: Server, job: Job) -> bytes:
        if job.files is None:
            raise InputError("its agents have tools, and the call came without files.")
        async with self._fetching:
            if not (self._files and self._files[0] == job.files):
                self._files = job.files, await parcels.receive(server, job.files)
            return self._files[1]

    def failed(self, error: BackendError) -> Ending:
        error = valid_error(error)
        message, wait = values.well_formed(self._redact(str(error))), error.retry_after
        wait = wait and min(wait, 1e8)
        if error.kind == "setup":
            message = with_workers_advice(message)
        return Ending(
            failure=Failure(kind=error.kind, message=message, retry_after=wait, status=error.status)
        )


def _for_agents(environment: Mapping[str, str], clone: Path) -> dict[str, str]:
    # With Temporal's key, an agent could read every prompt, and give orders to other workers.
    kept = {name: text for name, text in environment.items() if not name.startswith("TEMPORAL_")}
    # In a checkout, a relative path would name a program of the sender's.
    for name, text in kept.items():
        if name == "PATH":
            kept[name] = os.pathsep.join(os.path.join(clone, p) for p in text.split(os.pathsep))
        elif name.startswith("FLOWTAPE_") and name.endswith("_BIN") and "/" in text:
            kept[name] = text if text.startswith("~") else os.path.join(clone, text)
    return kept


async def _ask_within_limits(backend: Backend, task: Task, job: Job, reports: Reports) -> Any:
    """The worker keeps the time limits, so that they hold when the coordinator is gone."""
    reports.alive()
    began, asking = time.monotonic(), asyncio.ensure_future(backend.ask(task, reports))
    try:
        while not asking.done():
            total, idle = began + job.timeout, reports.heard_at + job.idle_timeout
            if (left := min(total, idle) - time.monotonic()) <= 0:
                late, silent = no_answer_within(job.timeout), no_sign_of_life_for(job.idle_timeout)
                raise BackendError("timeout", late if total <= idle else silent)
            await asyncio.wait([asking], timeout=left)
    finally:
        asking.cancel()
        await asyncio.gather(asking, return_exceptions=True)
    return asking.result()


def _task(job: Job, cwd: Path, paths: PathMap) -> Task:
    task = Task(call=job.call, cwd=str(cwd), traceparent=job.traceparent, **task_fields(job.order))
    rejections = tuple(Rejection(paths.text(r.output), r.feedback) for r in task.rejections)
    return replace(task, prompt=paths.text(task.prompt), rejections=rejections)


def _grants(settings: Settings) -> str:
    tools = f" --allow-tools {','.join(settings.allow_tools)!r}" if settings.allow_tools else ""
    return f"--permission-mode {settings.permission_mode or 'read-only'}{tools}"[:500]


def _offer_of(backend: Backend, settings: Settings) -> Offer:
    models, unusable = {}, {}
    for name in ("", *ALIASES):
        try:
            models[name] = backend.resolve_model(name or None)
        except BackendError as error:
            unusable[name] = str(error)
    return Offer(
        protocol=PROTOCOL,
        backend=backend.name,
        concurrency=settings.concurrency or backend.concurrency,
        **backend_fields(backend),
        models=models,
        unusable=unusable,
    )
