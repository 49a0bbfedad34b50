"""Puts together all that a run's files say, and lists what they lack. It runs nothing."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from hashlib import sha256
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from sys import intern
from typing import Any

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from flowtape._recorder import limits, values
from flowtape._recorder.context import Context
from flowtape._recorder.errors import JournalError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.redaction import Redact, redactor_for
from flowtape._recorder.text import count, listed
from flowtape._replay.claude.files import run_file
from flowtape._replay.claude.files.find import RUN_ID, Files
from flowtape._replay.claude.files.journal import CallSorter, Journal, settle_failures
from flowtape._replay.claude.files.model import ClientLaunch, ClientRun, ClientTry, Omission
from flowtape._replay.claude.files.rows import RunFile
from flowtape._replay.claude.files.session import Session
from flowtape._replay.claude.files.spill import Spill
from flowtape._replay.claude.files.transcripts import read_try

PREVIEWS = "previews-only"


def gather(
    files: Files, context: Context, session_at: Callable[[Path], Session] = Session
) -> ClientRun:
    if files.problem:
        raise JournalError(files.problem)
    spill = Spill()
    record = run_file.read_run_file(files.run_file, spill) if files.run_file else None
    journal = Journal(files.journal, spill)
    redact = redactor_for(context.environment)
    client_tries = {
        id: _lightened(read_try(id, path, redact), spill, needs_answer=not journal.lines)
        for id, path in files.transcripts.items()
    }
    sessions = [session_at(path) for path in files.sessions]
    run_id = _run_id(files, record, sessions, client_tries) or _made_up_id(
        files, journal, client_tries
    )
    told = (session.launches.pop(run_id, None) for session in sessions)
    launches = next(filter(None, told), [])
    told_of_it = bool(launches)
    had = {"journal": files.journal, "run file": record, "main transcript": launches}
    missing = [name for name, found in had.items() if not found]

    _add_client_calls(launches, record, journal, client_tries)
    launches = [each for each in launches if each.client_calls or each.args_known]
    if not launches:
        raise JournalError(
            f"Nothing of a run can be read from {files.path}. Supply its journal.jsonl or its"
            " wf_*.json as Claude Code wrote it."
        )
    for launch in launches:
        launch.home = files.home
        settle_failures(launch)
        _describe(launch)
        _redact_errors(launch, redact)
    for later, launch in pairwise(reversed(launches)):
        launch.at = launch.at or later.at
    _find_scripts(launches, files, journal.input_hash, context.cwd)
    launches[-1].omissions += _file_omissions(files, record, journal)
    launches[-1].omissions += _session_omissions(sessions, told_of_it)
    session = next((try_.session for try_ in client_tries.values() if try_.session), None)
    return ClientRun(run_id, files.path, session, launches, missing)


def _lightened(try_: ClientTry, spill: Spill, *, needs_answer: bool) -> ClientTry:
    answer, try_.answer = try_.answer, UNSET
    try_.prompt = try_.prompt and spill.prompt(try_.prompt)
    # Nearly all agents have the same.
    shared = (try_.model, try_.version, try_.cwd, try_.session)
    try_.model, try_.version, try_.cwd, try_.session = (each and intern(each) for each in shared)
    if needs_answer:
        with suppress(values.UnfitValue):
            try_.answer = spill.value(run_file.plain_or_unset(answer))
    return try_


def _run_id(
    files: Files,
    record: RunFile | None,
    sessions: list[Session],
    client_tries: dict[str, ClientTry],
) -> str | None:
    names = [files.run_id if files.home else None, record and record.run_id, files.run_id]
    if first := min(client_tries.values(), key=attrgetter("started"), default=None):
        names += [session.run_of(first) for session in sessions]
    return next((name for name in names if name and RUN_ID.fullmatch(name)), None)


def _made_up_id(files: Files, journal: Journal, client_tries: dict[str, ClientTry]) -> str:
    # The first agent stays the first however the run grows.
    agents = [line.agent_id for line in journal.lines if line.agent_id] or sorted(client_tries)
    seed = agents[0].encode() if agents else bytes(files.path)
    return "wf_" + sha256(seed).hexdigest()[:12]


def _add_client_calls(
    launches: list[ClientLaunch],
    record: RunFile | None,
    journal: Journal,
    client_tries: dict[str, ClientTry],
) -> None:
    last, in_run_file = None, {}
    if record:
        last = run_file.launch_of(record, launches)
        live = (row for row in run_file.calls_in(record) if not run_file.is_cached(row))
        in_run_file = {row.agent_id: last for row in live if row.agent_id}
    sorter = CallSorter(launches, client_tries, in_run_file)
    sorter.sort(journal.lines)
    place = sorter.add_unjournalled(len(journal.lines))
    if record and last and (cut := run_file.add_calls(record, last, sorter.by_agent, place)):
        message = (
            f"The journal lacks {count(cut, 'result')}, of which the run file keeps only the start."
            " Supply the whole journal.jsonl."
        )
        last.omissions.append(Omission(PREVIEWS, message, "results"))


def _describe(launch: ClientLaunch) -> None:
    """Take from its agents what a launch's own record lacks."""
    client_tries = [try_ for call in launch.client_calls for try_ in call.tries]
    launch.at = launch.at or next((try_.started for try_ in client_tries if try_.started), 0)
    launch.version = launch.version or next(
        (try_.version for try_ in client_tries if try_.version), None
    )
    launch.cwd = launch.cwd or next((try_.cwd for try_ in client_tries if try_.cwd), None)
    try:
        launch.args = run_file.plain_or_unset(launch.args)
    except values.UnfitValue:
        launch.args, launch.args_known = UNSET, False
    if lost := sum(
        call.done and not call.tries[-1].transcript for call in launch.client_calls if call.tries
    ):
        message = f"Tokens and tools are unknown for {count(lost, 'agent')} with no transcript."
        launch.omissions.append(Omission("missing-transcript", message, "transcripts"))
    if damaged := [try_ for try_ in client_tries if try_.unreadable]:
        which = count(len(damaged), "transcript")
        message = f"There are unreadable rows in {which}: {damaged[0].transcript}."
        launch.omissions.append(Omission("unreadable-transcript", message))
    if stray := sum(call.key is None and bool(call.tries) for call in launch.client_calls):
        message = (
            f"The journal has no key for {count(stray, 'agent')}. Supply the whole journal.jsonl."
        )
        launch.omissions.append(Omission("missing-lines", message))


def _redact_errors(launch: ClientLaunch, redact: Redact) -> None:
    """The run file and the main transcript quote errors. Prompts and results stay as they are."""

    def clean(failure: ev.Failure) -> ev.Failure:
        stack = failure.stack and redact(failure.stack)
        return replace(failure, message=redact(failure.message), stack=stack)

    for call in launch.client_calls:
        call.failure = call.failure and clean(call.failure)
    if isinstance(launch.outcome, ev.Threw):
        launch.outcome.error = clean(launch.outcome.error)
    if launch.logs:
        launch.logs = [redact(line) if "] failed: " in line else line for line in launch.logs]


def _session_omissions(sessions: list[Session], told_of_it: bool) -> Iterator[Omission]:
    for session in sessions:
        name = values.well_formed(session.path.name)
        if session.unreadable:
            message = (
                f"The main transcript {name} has {count(session.unreadable, 'line')} about"
                " workflows that cannot be read. Supply a whole copy."
            )
            yield Omission("unreadable-session", message)
        elif not told_of_it:
            message = f"The main transcript {name} was not used: no launch in it is this run's."
            yield Omission("unused-file", message)


def _file_omissions(files: Files, record: RunFile | None, journal: Journal) -> Iterator[Omission]:
    if lines := journal.unreadable:
        which = listed(map(str, lines), 5)
        message = f"The journal has lines that cannot be read ({which}). Supply a whole copy."
        yield Omission("unreadable-lines", message, "journal lines")
    if files.run_file and not record:
        message = f"The run file {files.run_file.name} cannot be read. Supply a whole copy."
        yield Omission("unreadable-run-file", values.well_formed(message))
    if unused := [path.name for path in files.unused]:
        some, names = count(len(unused), "file"), listed(unused, 5)
        message = f"{some} beside the run could not be used as part of it: {names}."
        yield Omission("unused-file", values.well_formed(message))


def _find_scripts(
    launches: list[ClientLaunch], files: Files, input_hash: str | None, here: Path
) -> None:
    """A script that was launched by path is not recorded, so collect what it may have been."""
    known = [launch.script for launch in reversed(launches) if launch.script]
    beside = list(_texts(files.scripts)) if len(known) < len(launches) else []
    any_args = next((each.args for each in launches if each.args_known), UNSET)
    for launch in launches:
        if not launch.args_known:
            launch.args = any_args
        if launch.script is None:
            own = _texts(_places_of(launch, here))
            launch.guesses = list(dict.fromkeys([*launch.guesses, *own, *beside, *known]))
    if input_hash:
        _confirm(launches[0], input_hash)
    for launch in launches:
        launch.args = values.parsed_args(launch.args)


def _places_of(launch: ClientLaunch, here: Path) -> list[Path]:
    """Return where the script's file may be now."""
    path = Path(launch.script_path or "")
    if launch.cwd and path.is_relative_to(launch.cwd):
        return [folder / path.relative_to(launch.cwd) for folder in launch.folders(here)]
    return [here / path]


def _confirm(first: ClientLaunch, input_hash: str) -> None:
    for script in [first.script] if first.script else first.guesses:
        for args in (first.args, values.parsed_args(first.args)):
            if sha256(msgspec.json.encode([script, ev.present(args)])).hexdigest() == input_hash:
                first.script, first.args_known = script, True
                return
    # Python and JavaScript print some fractions differently, so those prove nothing.
    if first.script and not first.resumed and not _has_fraction(first.args):
        message = "The script or its args are not those whose hash the journal starts with."
        first.omissions.append(Omission(run_file.CONTRADICTION, message))


def _has_fraction(value: Any) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return isinstance(value, float) or any(map(_has_fraction, inner))


def _texts(paths: list[Path]) -> Iterator[str]:
    for path in paths:
        with suppress(OSError, ValueError):
            if path.is_file() and path.stat().st_size <= limits.SCRIPT_BYTES:
                yield path.read_bytes().decode()
