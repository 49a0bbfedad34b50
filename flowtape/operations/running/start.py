"""Starts a new run."""

import os
import shutil
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

from msgspec import UNSET, Struct
from msgspec.structs import replace

from flowtape._recorder import values
from flowtape._recorder.account import Tags, parse_tags, with_tags
from flowtape._recorder.backends.contract import Connect
from flowtape._recorder.context import Context
from flowtape._recorder.engine.attempt import Prepared, prepare
from flowtape._recorder.engine.delegation import Delegation, refuse_python
from flowtape._recorder.engine.launch import Launch, Watcher
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.recording import NO_LINE, Recording, line_of
from flowtape._recorder.journal.storage import files
from flowtape._recorder.journal.storage.rewrite import replace_journal
from flowtape._recorder.journal.storage.store import Store, new_run_id
from flowtape._recorder.journal.storage.temporary_store import TemporaryStore
from flowtape._recorder.journal.storage.writer import CannotWrite, Writer
from flowtape._recorder.platform.clock import now
from flowtape._recorder.project import how_to_trust
from flowtape._recorder.redaction import redactor_for
from flowtape._recorder.script.source import Script
from flowtape._recorder.settings import Settings
from flowtape.operations import lookup, telemetry
from flowtape.operations.settings import config
from flowtape.operations.settings.config_files import Layer


class RunOptions(Struct, frozen=True, kw_only=True):
    """What the caller asks of an attempt. A setting that is None is not given."""

    settings: Mapping[str, Any] = {}
    args: Any = UNSET
    tags: Tags | None = None
    # Whether the caller checks the result against expectations.
    has_expectations: bool = False
    # Makes the backend that `settings` name, where that is the caller's own.
    connect: Connect | None = None
    # For a model's attempt. It takes the place of `settings`, and of all that a resume keeps.
    delegation: Delegation | None = None
    otlp: str | None = None
    otlp_file: str | None = None
    # Takes each problem with telemetry, which never stops a run.
    warn: Callable[[str], None]
    watchers: Sequence[Watcher] = ()
    waits_for_people: bool = False


async def run(context: Context, script: lookup.Reference, options: RunOptions) -> Recording:
    """Run a script, or a saved workflow, to its end. Nothing is stored if it cannot start."""
    launch = launch_of(context, lookup.find_script(context, script, options.settings), options)
    launch = replace(launch, notices=[*launch.notices, *_passed_over(script, launch)])
    async with prepared(launch) as attempt:
        folder = context.store.folder(new_run_id())
        created = ev.RunCreated(
            format=ev.FORMAT, run_id=folder.name, at=now(), nonce=os.urandom(16).hex()
        )
        replace_journal(Recording.empty(folder), [line_of(created, NO_LINE)])
        try:
            with Writer(folder) as journal:
                await attempt.record(journal)
        except CannotWrite:
            # run.json is written before the script starts, so without it nothing has run.
            if not os.path.exists(folder / files.SUMMARY):
                shutil.rmtree(folder, ignore_errors=True)
            raise
    return journal.recording


@asynccontextmanager
async def prepared(launch: Launch) -> AsyncIterator[Prepared]:
    """Prepare a launch. A refusal also tells of settings that were set aside, its likely cause."""
    async with AsyncExitStack() as stack:
        try:
            attempt = await stack.enter_async_context(prepare(launch))
        except InputError as error:
            notes = (f"note: {text}" for code, text in launch.notices if code in config.SET_ASIDE)
            error.args = ("\n".join([str(error), *notes]),)
            raise
        yield attempt


def launch_of(
    context: Context,
    script: Script,
    options: RunOptions,
    *,
    kept: Layer | None = None,
    kept_tags: Mapping[str, str] = {},
    folder: Path | None = None,
    plan: bool = False,
) -> Launch:
    """A resume passes the settings and tags that it kept, and the run's `folder`."""
    # Paths on the command line are relative to the shell's folder, and all else to the run's.
    otlp_file = options.otlp_file and str(context.path(options.otlp_file))
    context = replace(context, cwd=folder or context.cwd)
    if delegation := options.delegation:
        refuse_python(script.ref)
        chosen = config.Chosen(delegation.settings, [*delegation.notices])
    else:
        chosen = config.choose(
            context, options.settings, kept, has_expectations=options.has_expectations
        )
    launch = Launch(
        script=script,
        args=_for_script(options.args),
        settings=chosen.settings,
        notices=[*chosen.notices, *_store_notices(context.store)],
        cwd=context.cwd,
        environment=context.environment,
        store=context.store,
        tags=with_tags(kept_tags, _redacted(parse_tags(options.tags), context, chosen.settings)),
        own_files=[otlp_file] if otlp_file else [],
        saved=lookup.saved_workflows(context, {"trust_project": chosen.settings.trust_project}),
        delegation=delegation,
        connect=options.connect,
        plan=plan,
        waits_for_people=options.waits_for_people,
    )
    if plan:
        return launch
    launch = telemetry.attach(context, launch, options.otlp, otlp_file, options.warn)
    # The caller's watchers are left first, so a live display has ended before telemetry warns.
    return replace(launch, watchers=[*launch.watchers, *options.watchers])


def _store_notices(store: Store) -> Iterator[tuple[str, str]]:
    if isinstance(store, TemporaryStore):
        yield (
            "temporary-store",
            f"{store.usual.home} cannot be written from here, so the run is in {store.home}, which"
            " the system may clear. To keep it, run `flowtape import` outside the sandbox.",
        )


def _passed_over(reference: lookup.Reference, launch: Launch) -> Iterator[tuple[str, str]]:
    """Tell of a workflow that would have run under this name, if its project were trusted."""
    if launch.saved.trusted or not lookup.is_name(reference):
        return
    own = (
        each.script.ref for each in launch.saved.named(str(reference)) if each.origin == "project"
    )
    if (ref := next(own, None)) and ref.path != launch.script.ref.path:
        yield (
            "untrusted-workflow",
            f"The project is not trusted, so {ref.path} does not take the name {ref.name}."
            f" {how_to_trust(launch.cwd, launch.environment)}",
        )


def _redacted(tags: dict[str, str], context: Context, settings: Settings) -> dict[str, str]:
    if not tags:
        return tags
    redact = redactor_for(context.environment, settings)
    return {key: redact(value) for key, value in tags.items()}


def _for_script(args: Any) -> Any:
    try:
        return args if args is UNSET else values.plain(values.parsed_args(args))
    except values.UnfitValue as error:
        raise InputError(f"args {error}.") from None
