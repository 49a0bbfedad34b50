"""Serves other machines' calls. No project's flowtape.toml has a say in how."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape._recorder.settings import Settings
from flowtape._recorder.temporal.worker import Worker
from flowtape._recorder.worker_event import WorkerEvent
from flowtape.operations.settings import config, config_files


async def work(
    context: Context,
    given: Mapping[str, Any],
    tell: Callable[[WorkerEvent], None],
    drain: asyncio.Event,
) -> None:
    """Serve until `drain` is set and the running calls have ended, or until cancelled."""
    layer = config.without_project(context) | config_files.from_options(given)
    # Trust in this clone says nothing of the files that a coordinator will send.
    layer["trust_project"] = bool(given.get("trust_project"))
    settings = msgspec.convert(layer, Settings)
    if not settings.temporal:
        raise InputError("A worker needs a server. Add --temporal HOST:PORT.")
    scratch = context.store.home / "worker"
    await Worker(settings, context.environment, context.cwd, scratch, tell).serve(drain)
