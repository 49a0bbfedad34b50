"""Runs a try: starts the agent as its profile says, and tells it when the call is cancelled."""

import asyncio
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from flowtape._recorder.backends.contract import Backend, BackendError, Reporter, Task, refuse_alias
from flowtape._recorder.backends.programs.acp.conversation import Conversation
from flowtape._recorder.backends.programs.acp.grants import Grants
from flowtape._recorder.backends.programs.acp.profile import Profile
from flowtape._recorder.backends.programs.client import Client
from flowtape._recorder.backends.programs.process import default_concurrency, run_folder
from flowtape._recorder.backends.programs.prompts import prompt_for, with_schema
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.project import how_to_trust
from flowtape._recorder.settings import Settings
from flowtape._recorder.values import well_formed

# Gemini CLI and OpenCode each take about this much. Half of the memory is left to their tools.
_AGENT_MEMORY = 500 << 20
# Seconds that an agent gets to stop its turn, before it is ended.
_TIME_TO_CANCEL = 1.0


def backend_for(
    name: str,
    client: Client,
    profile_for: Callable[[Task, Grants, Path], Profile],
    settings: Settings,
    environment: Mapping[str, str],
    *,
    arguments: Sequence[str] = (),
    is_known: bool = True,
) -> Backend:
    """`is_known` says that the profile makes the agent report each tool, and ask before a write."""
    grants = Grants.of_run(settings)
    how = how_to_trust(run_folder(environment), environment)

    async def ask(task: Task, reporter: Reporter) -> Any:
        if task.disallowed_tools and not is_known:
            raise BackendError(
                "setup",
                "An unknown agent need not ask before it uses a tool. "
                "Drop disallowedTools, or use --backend claude, gemini or opencode.",
            )
        with tempfile.TemporaryDirectory(prefix="flowtape-") as folder:
            profile = profile_for(task, grants.of_task(task), Path(folder))
            try:
                # For every try: a worktree has files of its own, and an agent may add some.
                start = profile.start(dict(environment), trusted=settings.trust_project)
            except InputError as error:
                raise BackendError("setup", str(error)) from None
            if start.set_aside and not settings.trust_project:
                names = ", ".join(sorted({each.name for each in start.set_aside}))
                message = f"The project is not trusted, so of its {names} only deny rules apply."
                reporter.note("untrusted-project", f"{message} {how}")
            if start.instructions:
                reporter.read(ev.Access(instructions=tuple(map(str, start.instructions))))
            prompt = well_formed(start.preamble + with_schema(prompt_for(task), task.schema))
            conversation = Conversation(profile, prompt, reporter, client.redact)
            words = [*arguments, *start.arguments]
            running = asyncio.create_task(client.run(words, b"", conversation, start.environment))
            return await _answer(running, conversation)

    return Backend(
        name=name,
        ask=ask,
        tools="reported" if is_known else "unknown",
        concurrency=default_concurrency(_AGENT_MEMORY),
        worktrees=True,
        read_only=is_known,
        only_reads=grants.only_reads,
        transcripts=True,
        metered=False,
        resolve_model=partial(refuse_alias, name) if is_known else lambda model: model,
        close=client.launcher.close,
    )


async def _answer(running: asyncio.Task[Any], conversation: Conversation) -> Any:
    """An agent may have work going on elsewhere, which ending its process would not stop."""
    try:
        await asyncio.wait([running])
    except asyncio.CancelledError:
        try:
            if conversation.cancel():
                await asyncio.wait([running], timeout=_TIME_TO_CANCEL)
        finally:
            running.cancel()
            await asyncio.wait([running])
        # An answer is paid for, so it outranks a timeout or an interrupt.
        if running.cancelled() or running.exception():
            raise
    return running.result()
