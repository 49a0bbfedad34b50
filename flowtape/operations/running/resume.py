"""Starts another attempt of a run: in place, as a fork, or only as a plan.

A run from outside the store is data. It is copied in, and its journal decides nothing about what
is executed, where, with which permissions, or where prompts go.
"""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from pathlib import Path

import msgspec
from msgspec import UNSET, Struct
from msgspec.structs import replace

from flowtape._recorder.context import Context
from flowtape._recorder.engine.launch import Launch
from flowtape._recorder.engine.preflight import resolve_changed_files
from flowtape._recorder.errors import FlowtapeError, InputError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import COPIED_IN, SCRIPT_TRUSTED, Call, Run
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage import files
from flowtape._recorder.journal.storage.rewrite import copied_lines, replace_journal
from flowtape._recorder.journal.storage.store import new_run_id
from flowtape._recorder.journal.storage.writer import MemoryWriter, Writer
from flowtape._recorder.permissions import grants_more
from flowtape._recorder.platform.clock import SECOND, now
from flowtape._recorder.redaction import for_journal
from flowtape._recorder.script.source import Script, language_of, read_script, recorded_script
from flowtape._recorder.settings import Settings
from flowtape._recorder.values import well_formed
from flowtape.operations import lookup
from flowtape.operations.running.start import RunOptions, launch_of, prepared
from flowtape.operations.settings.config_files import Layer

# These belong to one attempt: the next is safe and strict again unless it is told otherwise.
NOT_KEPT = ("reuse", "allow_failures", "changed", "trust_project")
# All that a run from outside the store may decide for itself.
KEPT_FROM_OUTSIDE = ("budget",)

Notices = list[tuple[str, str]]


class ResumeOptions(Struct, frozen=True, kw_only=True):
    script: lookup.Reference | None = None
    rerun: Sequence[str] = ()
    plan: bool = False
    fork: bool = False
    trust: bool = False
    force: bool = False
    cwd: lookup.Reference | None = None


async def resume(
    context: Context, reference: lookup.Reference, how: ResumeOptions, options: RunOptions
) -> Recording:
    """Return the run with one more attempt. With `plan`, that attempt exists only in memory."""
    found, unstored = _updated_copy(context, lookup.find_run(context, reference), how)
    path = lookup.journal_of(found)
    in_place = context.store.holds(path.parent) and path.name == files.JOURNAL and path.is_file()
    with ExitStack() as stack:
        journal: MemoryWriter | None = None
        if in_place and not (how.plan or how.fork):
            # Held before it is read, so that nobody can add to it in between.
            journal = stack.enter_context(Writer(path.parent))
            recording = journal.recording
        else:
            recording = unstored or lookup.open_with_stored_copy(context, found)
        recording.run.require_original("resumed")
        lookup.require_trusted_script(context, recording, how.trust)
        if not (how.plan or how.force):
            _refuse_if_going(context, recording, found)
        launch = _launch(context, recording, in_place, how, options)
        launch = await resolve_changed_files(launch, as_stored := _as_stored(recording, in_place))
        async with prepared(launch) as attempt:
            if how.plan:
                journal = MemoryWriter(as_stored)
            journal = journal or stack.enter_context(_copy(context, recording, in_place, how.fork))
            await _reread_imported(replace(context, cwd=launch.cwd), journal, launch)
            await attempt.record(journal)
    return journal.recording


def _updated_copy(
    context: Context, path: Path, how: ResumeOptions
) -> tuple[Path, Recording | None]:
    """If a run of Claude Code's is already imported, update that copy, and resume it instead.

    One that is not there comes back as a recording, since its files have now been read.
    """
    if how.plan or how.fork or not (client_files := lookup.claude_files(context, path)):
        return path, None
    from flowtape._replay.claude.convert.recording import recording_of
    from flowtape._replay.claude.files.read import gather
    from flowtape._replay.claude.importer import import_run, stored_copy

    client_run = gather(client_files, context)
    if stored_copy(client_run, context.store).events:
        return import_run(client_run, context)[1].path, None
    return path, recording_of(client_run, context)


def _refuse_if_going(context: Context, recording: Recording, path: Path) -> None:
    run = recording.run
    if not (run.attempts and run.latest.imported) or run.latest.ended:
        return
    from flowtape.operations.store.client_watch import Follower, is_going

    # A copy in the store knows only what had happened when it was imported.
    if context.store.holds(recording.path) and (imported := run.created.imported):
        path = Path(imported.path)
    latest, going = run.latest, is_going(run.latest)
    with suppress(FlowtapeError, OSError):
        follower = Follower(context, path)
        latest, going = follower.reading.run.latest, follower.is_going
    if going:
        raise InputError(
            f"Claude Code may still be running {run.id}: it has not ended, and was at work"
            f" {max(now() - latest.last_at, 0) // SECOND:,} s ago. Its agents would then run twice."
            " Wait for it, or if you know that it has stopped, add --force."
        )


async def _reread_imported(context: Context, journal: MemoryWriter, launch: Launch) -> None:
    """Give an imported run's results their keys. Only running its script shows their options."""
    run = journal.recording.run
    if run.latest.imported:
        from flowtape._replay.claude.convert.reread import reread_if_better

        for event in await reread_if_better(run, launch.script, launch.args, context):
            journal.append(event)


def _launch(
    context: Context, recording: Recording, stored: bool, how: ResumeOptions, options: RunOptions
) -> Launch:
    run = recording.run
    if not run.attempts:
        raise InputError(f"Run {run.id} ended before it began, so nothing is lost: run it again.")
    started = run.latest.started
    made_here = stored and run.latest.made_here
    notices = _check_unknown_events(run, how)
    folder = _folder(context, Path(started.cwd), made_here, how, notices)
    outside = how.script is None and _has_outside_script(run, stored)
    script = _script(context, run, made_here, how, options, notices)
    if outside and how.trust:
        notices.append((SCRIPT_TRUSTED, "The recording's script is trusted from now on."))
    lacks_args = started.launch and not (started.launch.args or started.launch.followed)
    if lacks_args and options.args is UNSET and re.search(r"\bargs\b", script.body):
        raise InputError(f"Run {run.id} was recorded without its args. Give --args, if only null.")
    kept = _kept(started.settings, made_here, options)
    tags = started.tags if made_here else {}
    launch = launch_of(
        context, script, options, kept=kept, kept_tags=tags, folder=folder, plan=how.plan
    )
    if how.script is None and made_here:
        _refuse_if_trust_is_gone(launch, started)
    discarded = [call for reference in how.rerun for call in lookup.find_calls(run, reference)]
    discarded += _denied_but_now_granted(run, for_journal(launch.settings, launch.environment))
    answers = ((call.origin or call).answer for call in discarded)
    return replace(
        launch,
        args=started.args if options.args is UNSET else launch.args,
        notices=[*launch.notices, *notices],
        trusts_recording=how.trust,
        restarts=tuple(call.ref for call in discarded if _was_left_open(call)),
        outside_script=outside and not how.trust,
        discards=tuple(sorted({each.delivery for each in answers if each})),
    )


def _was_left_open(call: Call) -> bool:
    """One that lost a race to a timer has no try in an attempt that only repeated the race."""
    is_unawaited = call.cancelled and call.cancelled.reason == "unawaited"
    return bool(call.tries or is_unawaited) and not call.is_origin


def _check_unknown_events(run: Run, how: ResumeOptions) -> Notices:
    """An event that only a later release knows may say that a result must not be reused.

    So this release never adds to such a run. A fork leaves the run as it is, and is allowed.
    """
    inherited = len(run.attempts) - len(run.own_attempts)
    own = (
        kind for kind, where in run.unknown_events.items() if not inherited or where[-1] > inherited
    )
    if not (kinds := ", ".join(islice(own, 5))):
        return []
    problem = f"Run {run.id} has events that this flowtape does not know ({kinds})."
    if not how.fork:
        raise InputError(f"{problem} Upgrade flowtape to resume it.")
    return [("unknown-event", f"{problem} The fork keeps them, and does not act on them.")]


def _has_outside_script(run: Run, stored: bool) -> bool:
    """Say whether the run's script came with a recording, and the user has not trusted it since."""
    for attempt in reversed(run.attempts):
        if not (stored and attempt.made_here):
            return attempt.started.script.path == run.latest.started.script.path
        if any(each.code == SCRIPT_TRUSTED for each in attempt.notices):
            break
    return False


def _refuse_if_trust_is_gone(launch: Launch, started: ev.AttemptStarted) -> None:
    """A resume reads the script again, so a project's saved Python needs the trust again too."""
    ref, saved = launch.script.ref, launch.saved
    is_saved_python = ref.language == "python" and Path(ref.path).parent in saved.project_folders()
    if is_saved_python and started.settings.trust_project and not saved.trusted:
        raise saved.refusal(launch.script)


def _kept(settings: Settings, made_here: bool, options: RunOptions) -> Layer:
    kept: Layer = msgspec.to_builtins(settings)
    if not made_here:
        return {name: kept[name] for name in KEPT_FROM_OUTSIDE if name in kept}
    backend = options.settings.get("backend")
    # Concurrency was chosen for the old backend. The model stays: a gateway may serve it too.
    if backend not in (None, settings.backend):
        kept.pop("concurrency", None)
    # Marked, so that this shell's key is not sent to a server that only the journal names.
    kept["endpoints"] = {
        name: url if url.startswith("$") else f"${name.upper()}_BASE_URL={url}"
        for name, url in settings.endpoints.items()
    }
    return {name: value for name, value in kept.items() if name not in NOT_KEPT}


def _folder(
    context: Context, recorded: Path, made_here: bool, how: ResumeOptions, notices: Notices
) -> Path:
    cwd = context.path(how.cwd).resolve() if how.cwd else recorded if made_here else context.cwd
    if not cwd.is_dir():
        raise InputError(f"The run's folder {cwd} does not exist. Name another with --cwd.")
    if cwd != recorded and recorded.is_absolute():
        notices.append(("folder-changed", f"Agents now work in {cwd}, not in {recorded}."))
    return cwd


def _script(
    context: Context,
    run: Run,
    made_here: bool,
    how: ResumeOptions,
    options: RunOptions,
    notices: Notices,
) -> Script:
    recorded = run.latest.started.script
    # The path may have come from outside, and must not lead from a sandboxed script to Python.
    is_same_language = language_of(Path(recorded.path)) == recorded.language
    if how.script is not None:
        script = lookup.find_script(context, how.script, options.settings)
    elif made_here and is_same_language and os.path.isfile(recorded.path):
        script = read_script(Path(recorded.path))
        # An upgrade is no edit of the user's, and its new prompts would be paid for again.
        is_bundled = Path(recorded.path).parent == lookup.BUNDLED
        if is_bundled and script.ref.source != recorded.source and run.sources[recorded.source]:
            script = recorded_script(recorded, run.sources)
            kept = f"Using {recorded.name} as this run recorded it. For this flowtape's version,"
            notices.append(("script-recorded", f"{kept} add --script {recorded.name}."))
    elif run.sources[recorded.source]:
        script = recorded_script(recorded, run.sources)
        notices.append(("script-recorded", f"Using the recorded source of {recorded.path}."))
    else:
        raise InputError(f"Run {run.id} was recorded without its script. Name it with --script.")
    if script.ref.source != recorded.source:
        notices.append(("script-changed", f"The script has changed: {script.ref.path}."))
    return script


def _denied_but_now_granted(run: Run, settings: Settings) -> Iterator[Call]:
    """Yield the calls that were denied a tool under narrower permissions than these."""
    for attempt in run.attempts:
        if grants_more(settings, attempt.started.settings):
            calls = (call for call in attempt.calls if call.is_origin and not call.read_only)
            yield from (call for call in calls if not call.sealed and call.denied)


def _marks(recording: Recording, stored: bool) -> list[ev.Noted]:
    """Return the notice that marks a run as someone else's once it is in the store, if needed."""
    if stored or (latest := recording.run.latest).imported:
        return []
    message = f"It was copied into the store from {well_formed(str(recording.path))}."
    return [ev.Noted(code=COPIED_IN, message=message, at=latest.last_at)]


def _as_stored(recording: Recording, stored: bool) -> Recording:
    if not (marks := _marks(recording, stored)):
        return recording
    copy = recording.first(len(recording.events))
    copy.append(marks[0])
    return copy


def _copy(context: Context, recording: Recording, stored: bool, fork: bool) -> Writer:
    """Return the writer of a self-contained copy in the store."""
    run, run_id = recording.run, new_run_id() if fork else recording.run.id
    folder = context.store.folder(run_id)
    if (folder / files.JOURNAL).exists():
        raise InputError(
            f"The store already has a run {run.id}. Resume that by its id, or add --fork."
        )
    parent = ev.Parent(run_id=run.id, head=recording.head, attempts=len(run.attempts))
    run_fields: dict[str, object] = {"run_id": run_id, "at": now(), "parent": parent}
    # Marked now, so that a crash cannot leave the copy's settings looking like the user's own.
    lines = copied_lines(recording, run_fields if fork else {}, _marks(recording, stored))
    replace_journal(Recording.empty(folder), lines, partial(_copy_files, recording, context))
    return Writer(folder)


def _copy_files(recording: Recording, context: Context, folder: Path) -> None:
    if recording.run.created.imported:
        from flowtape._replay.claude.importer import copy_transcripts

        copy_transcripts(recording.events, recording.path, folder, context)
    source = recording.path.resolve()
    patterns = (f"{files.TRANSCRIPTS}/*.jsonl", f"{files.CONTENTS}/*", f"{files.KILLED}*")
    for path in (path for pattern in patterns for path in source.glob(pattern)):
        if path.resolve().is_relative_to(source) and path.is_file():
            files.make_folder((copy := folder / path.relative_to(source)).parent)
            with path.open("rb") as original, open(copy, "wb", opener=files.private) as target:
                shutil.copyfileobj(original, target)
            os.utime(copy, ns=(path.stat().st_atime_ns, path.stat().st_mtime_ns))
