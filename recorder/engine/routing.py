"""Decides which backend and which model answer a call. Backends are connected on first use."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

from flowtape._recorder import backends
from flowtape._recorder.backends.contract import Backend, BackendError
from flowtape._recorder.engine.caps import check_enforceable
from flowtape._recorder.engine.errors import CallFailed, Paused
from flowtape._recorder.engine.launch import Launch
from flowtape._recorder.errors import InputError, ScriptError
from flowtape._recorder.script.options import malformed
from flowtape._recorder.script.source import Script
from flowtape._recorder.settings import EXEC
from flowtape._recorder.workspace import front_matter
from flowtape._recorder.workspace.agent_types import find_definition

if TYPE_CHECKING:
    from flowtape._recorder.temporal.workers import Workers


class Router:
    """Making one raises InputError if the run's own backend could not answer anything."""

    def __init__(self, launch: Launch, workers: Workers | None = None) -> None:
        """With `workers`, the run's backend is theirs, and is connected here only if need be."""
        self.workers = workers
        self._local_slots: dict[str, asyncio.Semaphore] = {}
        self._settings, self._delegation = launch.settings, launch.delegation
        # Whether a script that came with someone else's recording is running.
        self.outside_script = launch.outside_script
        # A resume may be typed anywhere, and a relative --command is relative to the run's folder.
        self._environment = {**launch.environment, "PWD": str(launch.cwd)}
        if workers:
            self.main = workers.backend
        elif launch.connect:
            self.main = launch.connect(self._settings, self._environment)
        else:
            self.main = self._connect(launch.settings.backend)
        self._connected = {} if workers else {self.main.name: self.main}
        self._models: dict[tuple[str, str | None], str | None] = {}
        self._definition = cache(
            partial(find_definition, cwd=launch.cwd, environment=self._environment)
        )
        self.check_needs(launch.script)
        # A run without a model is fine if each of its calls names one.
        if launch.settings.model or not self.main.metered:
            try:
                self._resolve(self.main, None)
            except Paused as refusal:
                raise InputError(str(refusal)) from None

    def route(self, options: Mapping[str, Any]) -> tuple[Backend, str | None]:
        """Return a call's backend and model. An option that cannot be honoured pauses the run."""
        return self._route(options) if options else self._default_route

    @cached_property
    def _default_route(self) -> tuple[Backend, str | None]:
        return self._route({})

    def _route(self, options: Mapping[str, Any]) -> tuple[Backend, str | None]:
        if problem := malformed(options):
            raise CallFailed("invalid_option", problem)
        backend = self._backend(options.get("backend"))
        if self.is_remote(backend):
            backend = self._local_if_it_writes(options)
        if options.get("isolation") == "remote" and backend.tools != "none":
            raise _unable(backend, "isolation: 'remote'", "a backend without tools")
        if backend.name == EXEC:
            return backend, None
        if "agentType" in options and not backend.agent_types:
            raise _unable(backend, f"agentType {options['agentType']!r}", "--backend claude")
        if options.get("isolation") == "worktree" and not backend.worktrees:
            raise _unable(backend, "isolation: 'worktree'", "a backend with tools")
        if "bashCommandClamp" in options and backend.tools != "none" and not backend.clamps:
            raise _unable(backend, "bashCommandClamp", "--backend claude")
        if options.get("readOnly") and backend.tools == "reported" and not backend.read_only:
            raise _unable(backend, "readOnly", "--backend claude or codex")
        asked = options.get("model") or self._defined_model(options.get("agentType"))
        choice = (backend.name, str(asked) if asked and asked != "inherit" else None)
        if choice not in self._models:
            self._models[choice] = self._resolve(backend, choice[1])
        return backend, self._models[choice]

    @property
    def concurrency(self) -> int:
        own = self.workers.slots if self.workers else self.main.concurrency
        return self._settings.concurrency or own

    def is_remote(self, backend: Backend) -> bool:
        return self.workers is not None and backend is self.main

    def local_slots(self, backend: Backend) -> asyncio.Semaphore:
        """With workers, the run's concurrency is theirs, and may be too much for this machine."""
        return self._local_slots.setdefault(backend.name, asyncio.Semaphore(backend.concurrency))

    def _local_if_it_writes(self, options: Mapping[str, Any]) -> Backend:
        from flowtape._recorder.temporal.orders import stays_local

        if not stays_local(self.main, options, self._settings):
            return self.main
        if (name := self.main.name) not in self._connected:
            try:
                self._connected[name] = self._connect(name)
            except InputError as error:
                raise Paused(
                    "setup",
                    "A call may write in the shared folder, so it stays on this machine. To send"
                    f" it to a worker, give it readOnly or isolation: 'worktree'. {error}",
                ) from None
        return self._connected[name]

    def check_needs(self, script: Script) -> None:
        """Refuse a script whose agents would answer about files that they cannot see."""
        needs = script.meta.get("needs") or []
        needs = needs if isinstance(needs, list | tuple) else [needs]
        if unknown := [each for each in needs if each != "tools"]:
            raise ScriptError(
                f"{script.ref.path}: meta.needs has {unknown[0]!r}, and can only be ['tools']."
            )
        if needs and self.main.tools == "none" and not self.main.placeholder:
            raise ScriptError(
                f"The workflow {script.ref.name} needs agents with tools, and the {self.main.name}"
                " backend has none. Use --backend claude or --backend codex."
            )

    async def close(self) -> None:
        for backend in self._connected.values():
            with suppress(OSError):
                await backend.close()

    def _defined_model(self, agent_type: Any) -> Any:
        """--model is only the default, so the `model` of an agent's definition goes before it."""
        definition = self._definition(str(agent_type)) if agent_type else None
        return definition and front_matter.split(definition)[0].get("model")

    def _connect(self, name: str | None) -> Backend:
        return backends.connect(name, self._settings, self._environment)

    def _backend(self, name: Any) -> Backend:
        # A dry run spends nothing, whatever the script asks for.
        if not name or name == self.main.name or self.main.placeholder:
            return self.main
        if (name := str(name)) != self.main.name and self.outside_script:
            raise Paused(
                "trust",
                f"A call asks for the backend {name!r}, and the script, or a child of it, came with"
                " a recording from outside the store. Read it, then resume with --trust.",
            )
        # The user's rules say what `exec` may run, whoever asks.
        if name not in (self.main.name, EXEC) and self._delegation:
            raise Paused(
                "setup",
                f"A call asks for the backend {name!r}, and a run that a model starts has only the"
                f" user's, {self.main.name}. Take the option out of the script.",
            )
        if name == EXEC and name not in self._connected:
            from flowtape._recorder.backends.programs import exec

            self._connected[name] = exec.connect(self._settings, self._environment)
        if name not in self._connected:
            try:
                self._connected[name] = self._connect(name)
            except InputError as error:
                raise Paused("setup", f"A call asks for the backend {name!r}. {error}") from None
        return self._connected[name]

    def _resolve(self, backend: Backend, asked: str | None) -> str | None:
        aliases = self._settings.aliases.get(backend.name, {})
        if backend.name == self.main.name:
            asked = asked or self._settings.model or aliases.get("default")
        else:
            # --model was chosen for another backend, and a coding client has a default of its own.
            inherited = self._settings.model if backend.tools == "none" else None
            asked = asked or aliases.get("default") or inherited
        try:
            model = backend.resolve_model(asked and aliases.get(asked, asked))
        except BackendError as error:
            raise Paused("setup", str(error)) from None
        check_enforceable(backend, model, self._settings)
        is_unmetered = not (backend.metered or backend.placeholder)
        shared = self._delegation.budget if self._delegation else None
        if shared and is_unmetered and (refusal := shared.reached(metered=False)):
            raise refusal
        return model


def _unable(backend: Backend, option: str, instead: str) -> Paused:
    return Paused(
        "setup",
        f"A call asks for {option}, which the {backend.name} backend cannot honour."
        f" Resume with {instead}, or take the option out of the script.",
    )
