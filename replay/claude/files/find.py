"""Finds a run's files, as Claude Code left them or as people pass them on: flat, renamed, partial.

Files outside the client's layout are told apart by what they hold, and joined only by an id.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Literal

from msgspec import Struct

from flowtape._recorder.errors import InputError
from flowtape._recorder.reading import is_utf16
from flowtape._replay.claude.files.rows import lines_of

Kind = Literal["flowtape", "journal", "agent", "session", "run"]

RUN_ID = re.compile(r"wf_[a-z0-9][a-z0-9-]{5,60}")
_AGENT_FILE = re.compile(r"agent-([\w-]+)\.jsonl")
_AGENT_ID = re.compile(rb'"agentId"\s*:\s*"([\w-]+)"')
_HEAD_BYTES = 1 << 14
# The first that fits the start of a file names its kind. Joined, they would be much slower.
_SIGNS: list[tuple[Kind, re.Pattern[bytes]]] = [
    ("flowtape", re.compile(rb'\A\W*"event"\s*:')),
    ("flowtape", re.compile(rb'"prev":"[0-9a-f]{64}"\}')),
    ("agent", re.compile(rb'"isSidechain"\s*:\s*true')),
    ("session", re.compile(rb'"(isSidechain|parentUuid|leafUuid|messageId|operation)"\s*:')),
    ("session", re.compile(rb'"type"\s*:\s*"(call-started|api-request-route)"')),
    ("run", re.compile(rb'\A\W*"(runId|agentCount)"\s*:')),
    ("run", re.compile(rb'"workflowProgress"\s*:')),
    ("journal", re.compile(rb'"type"\s*:\s*"launched"|"key"\s*:\s*"v\d+:')),
    ("journal", re.compile(rb'"type"\s*:\s*"(started|result|failed)"[^\n]{0,200}"agentId"')),
    ("run", re.compile(rb'"runId"\s*:\s*"wf_')),
]
_SESSION_GLOBS = ("projects/*/*", "*/*", "*", ".")


class Files(Struct):
    """The files of one run. Any of them may be missing."""

    folder: Path
    run_id: str | None = None
    journal: Path | None = None
    run_file: Path | None = None
    # By agent id.
    transcripts: dict[str, Path] = {}
    sessions: list[Path] = []
    scripts: list[Path] = []
    home: Path | None = None
    # Files beside it that may be the client's, and have no place in it.
    unused: list[Path] = []
    # Why nothing can be read here.
    problem: str | None = None

    @property
    def path(self) -> Path:
        return self.folder if self.transcripts else self.journal or self.run_file or self.folder


def kind_of(path: Path) -> Kind | None:
    with suppress(OSError):
        # Not a pipe or a device, which could block.
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(_HEAD_BYTES)
            # So that its reader says what is wrong with it, and it is not passed over.
            head = head.replace(b"\0", b"") if is_utf16(head) else head
            return next((kind for kind, sign in _SIGNS if sign.search(head)), None)
    return None


def find(path: Path) -> Files | None:
    """Return the one run that a path stands for, or None if Claude Code did not write it."""
    found = list(islice(runs_at(path), 6))
    if not found and path.is_dir():
        found = list(islice(_distinct(map(runs_at, _inside_layout(path))), 6))
    if len(found) > 1:
        listed = "".join(f"\n  {files.journal or files.path}" for files in found[:5])
        raise InputError(
            f"{path} holds several of Claude Code's runs. Name one, or `flowtape import` all:"
            + listed
        )
    return found[0] if found else None


def is_home(path: Path) -> bool:
    """Whether it is a configuration folder, such as ~/.claude."""
    return (path / "projects").is_dir() and (path.name == ".claude" or _has_run(path))


def _has_run(home: Path) -> bool:
    ways = ("subagents/workflows/wf_*", "workflows/wf_*.json")
    return any(any(home.glob(f"{_SESSION_GLOBS[0]}/{way}")) for way in ways)


def in_home(home: Path) -> Iterator[Path]:
    """Yield where each run of a configuration folder is, without reading any."""
    return _inside_layout(home, _SESSION_GLOBS[:1])


def unreadable(error: OSError) -> Files:
    problem = f"Cannot read {error.filename}: {error.strerror}. Check its permissions."
    return Files(Path(error.filename), problem=problem)


def _inside_layout(path: Path, ways: Iterable[str] = _SESSION_GLOBS) -> Iterator[Path]:
    """Yield the places for runs below a configuration, project or session folder."""
    for way in ways:
        runs = sorted(path.glob(f"{way}/subagents/workflows/wf_*"))
        names = {run.name for run in runs}
        yield from runs
        run_files = sorted(path.glob(f"{way}/workflows/wf_*.json"))
        yield from (run_file for run_file in run_files if run_file.stem not in names)


def _distinct(groups: Iterable[Iterable[Files]]) -> Iterator[Files]:
    seen = set()
    for files in (files for group in groups for files in group):
        if (identity := files.journal or files.run_file or files.folder) not in seen:
            seen.add(identity)
            yield files


def runs_at(path: Path) -> Iterator[Files]:
    if path.is_dir():
        return runs_in(path, named=True)
    kind = kind_of(path)
    if kind == "session":
        return _runs_of_session(path)
    if kind == "run" and path.parent.name == "workflows" and RUN_ID.fullmatch(path.stem):
        return iter([_in_session(path.parent.parent, path.stem)])
    if kind == "flowtape" or (kind is None and path.name != "journal.jsonl"):
        return iter(())
    runs = runs_in(path.parent, named=True)
    return (run for run in runs if kind in ("agent", None) or path in (run.journal, run.run_file))


def _runs_of_session(path: Path) -> Iterator[Files]:
    runs = list(_distinct(map(runs_at, _inside_layout(path.with_suffix(""), ["."]))))
    runs = runs or [run for run in runs_in(path.parent, named=True) if path in run.sessions]
    problem = (
        f"{path} is a main transcript of Claude Code's, and no workflow run lies beside it. Name a"
        " run's folder, SESSION/subagents/workflows/wf_..., or put the run's files beside it."
    )
    return iter(runs or [Files(path, problem=problem)])


def runs_in(folder: Path, *, named: bool) -> Iterator[Files]:
    """Transcripts alone are a run only in a folder that was named: other agents leave them too."""
    is_id = RUN_ID.fullmatch(folder.name)
    if is_id and folder.parts[-3:-1] == ("subagents", "workflows"):
        yield _in_session(folder.parents[2], folder.name)
        return
    try:
        kinds, transcripts = _files_by_kind(folder)
    except OSError as error:
        yield unreadable(error)
        return
    if folder / "journal.jsonl" in kinds.get("flowtape", ()):
        return
    run_files = kinds.get("run", [])
    if folder.name == "workflows" and not kinds.get("journal"):
        in_place = [path for path in run_files if RUN_ID.fullmatch(path.stem)]
        yield from (_in_session(folder.parent, path.stem) for path in in_place)
        run_files = [path for path in run_files if path not in in_place]
    runs = _paired(folder, kinds.get("journal", []), run_files)
    if not runs and transcripts and (named or is_id):
        runs = [Files(folder)]
    for run in runs:
        own = _agent_ids(run.journal or run.run_file) if runs[1:] else transcripts.keys()
        run.transcripts = {id: path for id, path in transcripts.items() if id in own}
        run.sessions = kinds.get("session", [])
        run.scripts = sorted([*folder.glob("*.js"), *folder.glob("scripts/*.js")])[:8]
        names = (run.journal.name if run.journal else "", "" if runs[1:] else folder.name)
        run.run_id = next((found[0] for name in names if (found := RUN_ID.search(name))), None)
    used = {path for run in runs for path in run.transcripts.values()}
    for run in runs:
        run.unused = _unused(kinds, transcripts, used)
        yield run


def _in_session(session: Path, run_id: str) -> Files:
    """A file that is not in its place may have been put beside the journal."""
    folder = session / "subagents/workflows" / run_id
    try:
        kinds, transcripts = _files_by_kind(folder)
    except OSError as error:
        return unreadable(error)

    def found(place: Path, kind: Kind) -> Path | None:
        return place if place.is_file() else next(iter(kinds.get(kind, ())), None)

    journal = found(folder / "journal.jsonl", "journal")
    run_file = found(session / "workflows" / f"{run_id}.json", "run")
    transcript = found(session.parent / f"{session.name}.jsonl", "session")
    used = {journal, run_file, transcript, *transcripts.values()}
    return Files(
        folder,
        run_id,
        journal,
        run_file,
        transcripts,
        [transcript] if transcript else [],
        [
            *_files_ending_in(session / "workflows/scripts", f"{run_id}.js"),
            *_files_ending_in(folder, ".js"),
        ][:8],
        session.parents[2] if session.parts[-3:-2] == ("projects",) else None,
        [path for paths in kinds.values() for path in paths if path not in used],
    )


def _files_ending_in(folder: Path, end: str) -> list[Path]:
    """Quicker than a glob, which compiles a pattern for each run."""
    try:
        return [folder / name for name in sorted(os.listdir(folder)) if name.endswith(end)]
    except OSError:
        return []


def _unused(
    kinds: dict[Kind | None, list[Path]], transcripts: dict[str, Path], used: set[Path]
) -> list[Path]:
    """Outside the client's layout, a .json of no known kind is more likely someone else's."""
    unknown = (path for path in kinds.get(None, ()) if ".jsonl" in path.name.lower())
    return sorted({*unknown, *kinds.get("agent", ()), *transcripts.values()} - used)


def _files_by_kind(folder: Path) -> tuple[dict[Kind | None, list[Path]], dict[str, Path]]:
    """Return a folder's files by kind, and its agents' transcripts by id."""
    kinds: dict[Kind | None, list[Path]] = {}
    transcripts: dict[str, Path] = {}
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for name in sorted(entry.name for entry in entries if entry.is_file()):
            if found := _AGENT_FILE.fullmatch(name):
                transcripts[found[1]] = folder / name
            elif name.lower().endswith((".jsonl", ".json")) and not name.endswith(".meta.json"):
                kinds.setdefault(kind_of(folder / name), []).append(folder / name)
            elif ".jsonl" in name.lower():
                # Compressed, perhaps, or a backup.
                kinds.setdefault(None, []).append(folder / name)
    for path in kinds.get("agent", ()):
        if agent := next(_agent_ids_in(path), None):
            transcripts.setdefault(agent, path)
    # A journal whose start is damaged is still known by its name and its neighbours.
    if transcripts and (journal := folder / "journal.jsonl") in kinds.get(None, ()):
        kinds[None].remove(journal)
        kinds.setdefault("journal", []).append(journal)
    return kinds, transcripts


def _paired(folder: Path, journals: list[Path], run_files: list[Path]) -> list[Files]:
    """A journal and a run file belong together if they name the same agent, or neither any."""
    runs = [Files(folder, journal=journal) for journal in journals]
    by_agent = {id: run for run in runs if run_files for id in _agent_ids(run.journal)}
    for path in run_files:
        agents = sorted(_agent_ids(path) & by_agent.keys()) if by_agent else []
        if agents and not by_agent[agents[0]].run_file:
            by_agent[agents[0]].run_file = path
        elif len(journals) == len(run_files) == 1 and not (by_agent or _agent_ids(path)):
            runs[0].run_file = path
        else:
            runs.append(Files(folder, run_file=path))
    return runs


def _agent_ids(path: Path | None) -> set[str]:
    return set(_agent_ids_in(path)) if path else set()


def _agent_ids_in(path: Path) -> Iterator[str]:
    return (found[1].decode() for line in lines_of(path) for found in _AGENT_ID.finditer(line))
