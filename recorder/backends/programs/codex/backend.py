"""Runs a try: chooses its thread and prompt, and asks again if the API refuses an option."""

import asyncio
import os
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from flowtape._recorder.backends.contract import (
    NEAREST_EFFORT,
    OPENAI_EFFORTS,
    Backend,
    BackendError,
    Reporter,
    Task,
    refuse_alias,
)
from flowtape._recorder.backends.programs.client import Client, checked_effort
from flowtape._recorder.backends.programs.codex import options, sessions
from flowtape._recorder.backends.programs.codex.events import CodexParser
from flowtape._recorder.backends.programs.codex.project import Project, read_project
from flowtape._recorder.backends.programs.event_stream import decode_event
from flowtape._recorder.backends.programs.process import default_concurrency, run_folder
from flowtape._recorder.backends.programs.prompts import prompt_for, with_schema
from flowtape._recorder.backends.programs.schemas import strict, without_filler_nulls
from flowtape._recorder.errors import InputError
from flowtape._recorder.permissions import mode_of
from flowtape._recorder.settings import Settings

_OLDEST = "0.160.0"
# While a command runs, the sandbox keeps an empty folder in place of each of these that is missing.
_PLACEHOLDERS = (".git", ".codex", ".agents", ".aws")
_REFUSES_SCHEMA = re.compile(r"schema|response.format|text\.format|structured output", re.I)
_REFUSES_EFFORT = r"effort|'{}' is not supported"


def connect(settings: Settings, environment: Mapping[str, str]) -> Backend:
    """Return the backend for the `codex` on PATH or at FLOWTAPE_CODEX_BIN."""
    codex = _Codex(settings, environment)
    return Backend(
        name="codex",
        ask=codex.ask,
        tools="reported",
        concurrency=default_concurrency(),
        worktrees=True,
        read_only=True,
        remove_session=codex.remove_session,
        resolve_model=partial(refuse_alias, "codex"),
        close=codex.close,
    )


class _Codex:
    def __init__(self, settings: Settings, environment: Mapping[str, str]) -> None:
        self._sandbox = options.SANDBOXES[mode_of(settings, set(options.SANDBOXES))]
        if settings.allow_tools:
            raise InputError(
                "Codex has a sandbox, not rules for single tools. "
                "Replace --allow-tools with --permission-mode workspace-write."
            )
        self._client = Client("codex", "@openai/codex", environment)
        self._environment, self._trusted = environment, settings.trust_project
        self._folder = run_folder(environment)
        self._project(self._folder)
        # What the API has refused, so that later calls do not ask for it again.
        self._efforts: dict[tuple[str | None, str | None], str | None] = {}
        self._schemas: list[tuple[str | None, Any]] = []
        self._removals: set[asyncio.Future[None]] = set()
        writable = {self._folder, Path("/tmp"), Path(environment.get("TMPDIR") or "/tmp")}
        places = (folder / name for folder in writable for name in _PLACEHOLDERS)
        self._missing = [place for place in places if not os.path.lexists(place)]
        self._cut_off_a_tool = False

    def remove_session(self, id: str) -> None:
        """Start removing a session. That takes a process, which the run does not wait for."""
        loop = asyncio.get_running_loop()
        removal = loop.run_in_executor(None, sessions.remove_session, id, self._environment)
        self._removals.add(removal)
        removal.add_done_callback(self._removals.discard)

    async def close(self) -> None:
        await self._client.launcher.close()
        await asyncio.gather(*self._removals)
        # Not sooner: while any agent runs, they keep its commands from making the real thing.
        for place in self._missing if self._cut_off_a_tool else ():
            with suppress(OSError):
                place.rmdir()

    def _project(self, cwd: Path) -> Project:
        return read_project(
            cwd, self._folder, self._environment, sandbox=self._sandbox, trusted=self._trusted
        )

    async def ask(self, task: Task, reporter: Reporter) -> Any:
        checked_effort(task, OPENAI_EFFORTS)
        await self._client.require_version(_OLDEST)
        try:
            # Read for every try: a worktree has files of its own, and an agent may add some.
            project = self._project(Path(task.cwd))
        except InputError as error:
            raise BackendError("setup", str(error)) from None
        if project.note:
            reporter.note("untrusted-project", project.note)
        while True:
            while (task.model, task.effort) in self._efforts:
                task = replace(task, effort=self._efforts[task.model, task.effort])
            in_prompt = task.schema is None or (task.model, task.schema) in self._schemas
            schema = None if in_prompt else strict(task.schema or {})
            log = sessions.SessionLog(sessions.codex_home(self._environment), task.session)
            if log.is_unanswered:
                # There is nothing to go on from, and Codex may not even have stored the prompt.
                task = replace(task, session=None)
                continue
            parser = CodexParser(task, reporter, self._client.redact, log, project)
            try:
                text = await self._run(parser, project, schema)
            except BackendError as error:
                if parser.answered or not self._drop_refused_option(parser, error, bool(schema)):
                    raise
                if parser.session and (task.session is None or task.session.branch):
                    self.remove_session(parser.session)
                continue
            if schema and task.schema and (value := decode_event(text)) is not None:
                return without_filler_nulls(value, task.schema)
            return text

    def _drop_refused_option(
        self, parser: CodexParser, error: BackendError, sent_schema: bool
    ) -> bool:
        """If the error refuses the schema or the effort, choose another way and return True."""
        task, note = parser.task, parser.reporter.note
        if error.status not in (400, 422):
            return False
        if sent_schema and _REFUSES_SCHEMA.search(str(error)):
            self._schemas.append((task.model, task.schema))
            note("schema-in-prompt", "The API refused a schema, so Codex gets it in the prompt.")
            return True
        if task.effort and re.search(_REFUSES_EFFORT.format(task.effort), str(error), re.I):
            nearest = self._efforts[task.model, task.effort] = NEAREST_EFFORT.get(task.effort)
            instead = f"effort {nearest!r}" if nearest else "its default effort"
            message = f"{parser.model} refused effort {task.effort!r}, and gets {instead}."
            note("effort-changed", message)
            return True
        return False

    async def _run(self, parser: CodexParser, project: Project, schema: Any) -> str:
        task = parser.task
        prompt = prompt_for(task) if schema else with_schema(prompt_for(task), task.schema)
        # Codex refuses an empty prompt, which the dialect allows.
        stdin = (prompt if prompt.strip() else "(no content)").encode(errors="replace")
        with tempfile.TemporaryDirectory(prefix="flowtape-") as folder:
            instructions, schema_file = Path(folder, "instructions.md"), Path(folder, "schema.json")
            instructions.write_text(options.instructions(project), encoding="utf-8")
            flags = options.flags(task, project, prompt, instructions)
            if schema:
                schema_file.write_bytes(msgspec.json.encode(schema))
                flags += ["--output-schema", str(schema_file)]
            if task.session:
                flags += ["fork" if task.session.branch else "resume", task.session.id]
            try:
                text: str = await self._client.run([*flags, "-"], stdin, parser)
            finally:
                failed = any(tool.state == "failed" for tool in parser.tools.values())
                self._cut_off_a_tool |= failed and project.sandbox == "workspace-write"
        return text
