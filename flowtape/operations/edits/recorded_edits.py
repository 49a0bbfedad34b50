"""What `changes`, `apply`, `undo` and `checkout` share: the chosen edits, and their content."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path

from flowtape._recorder.context import Context
from flowtape._recorder.engine.files.authors import killed_calls
from flowtape._recorder.engine.files.snapshots import FAILURES
from flowtape._recorder.engine.files.workspace import Workspace
from flowtape._recorder.engine.launch import Launch
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import CallRef
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage.writer import Writer
from flowtape._recorder.journal.views import authored
from flowtape._recorder.journal.views.proof import is_mixed
from flowtape._recorder.script.source import recorded_script
from flowtape._recorder.text import listed
from flowtape._recorder.workspace.contents import RunContents, existing_project
from flowtape._recorder.workspace.merging import Merger
from flowtape._recorder.workspace.scratch import ScratchRepository
from flowtape.operations import lookup

MOST_NAMED = 20


class Selection:
    """The edits of some calls, or without any, of the whole run."""

    def __init__(self, recording: Recording, calls: Sequence[str], attempt: int | None) -> None:
        self._run = run = recording.run
        self.attempt = authored.last_real_attempt(run) if attempt is None else run.attempt(attempt)
        self.calls = [lookup.find_call(self.attempt, each) for each in calls]
        if self.calls:
            self.edits = authored.edits_of_calls(run, self.calls)
        else:
            self.edits = authored.edits_of_run(run, self.attempt)
        self.authors = authored.authors_of(each for all in self.edits.values() for each in all)
        self._numbers = authored.numbers_in(self.attempt, self.authors | self._committers())
        if self._unrecorded() and not run.files.trees:
            raise not_recorded(recording)

    @cached_property
    def mixed(self) -> list[str]:
        """The files in which the edits include more than edit tools said that they did."""
        return [
            path
            for path, series in self.edits.items()
            if any(is_mixed(self._run, path, step) for each in series for step in each)
        ]

    def is_ignored_or_outside(self, path: str) -> bool:
        """Whether a file is no part of the project: it is ignored, or lies outside the folder."""
        files = self._run.files
        return path.startswith("/") or path in files.unlisted or path in files.unlisted_in_worktrees

    def names(self, authors: Iterable[CallRef]) -> str:
        ordered = sorted(
            authors, key=lambda ref: (self._numbers.get(ref, 0), ref.attempt, ref.call)
        )
        names = (
            str(self._numbers.get(ref) or f"{ref.call} of attempt {ref.attempt}") for ref in ordered
        )
        return ", ".join(dict.fromkeys(names))

    def why_not_kept(self) -> str:
        if self._run.redacted:
            return "a redacted copy has only text files, and those only with `share --transcripts`"
        if self._run.files.scope == "content":
            return "the content of large and secret files is not kept"
        return "no content is kept outside a git repository, or of a very large one"

    def warnings(self) -> Iterator[str]:
        """Say where the edits may not be what was asked for."""
        if unrecorded := self._unrecorded():
            yield f"The edits of call {listed(unrecorded)} were not recorded."
        if unended := self._unended():
            yield (
                f"Call {listed(unended)} is running or was killed, so its edits may be half made,"
                " and its last ones missing."
            )
        if self._run.files.scope == "named":
            yield "The folder was too large to record, so only edit tools' changes are known."
        if committers := self._committers():
            yield f"Call {self.names(committers)} may have moved HEAD. Only files are covered."
        if apart := sorted(self._edited_apart() - self.edits.keys()):
            yield f"Also edited, but ignored or outside the project: {named(apart)}."
        if self.mixed:
            yield f"May include changes that you made while the agent worked: {named(self.mixed)}."
        uncertain, earlier = defaultdict(list), defaultdict(list)
        for path, series in self.edits.items():
            steps = (step for each in series for step in each if len(step.authors) > 1)
            for names in {self.names(step.authors) for step in steps}:
                uncertain[names].append(path)
            # Not a difference with its keys, which would go through all calls for each file.
            others = [ref for ref in authored.authors_of(series) if ref not in self._numbers]
            if others and not self.calls:
                earlier[self.names(others)].append(path)
        for names, paths in sorted(uncertain.items()):
            yield f"Changed by one of calls {names}, which overlapped: {named(paths)}."
        for names, paths in earlier.items():
            yield f"Included, as it was never taken out: what call {names} did to {named(paths)}."
        if not self.calls:
            yield from self._abandoned()

    def _abandoned(self) -> Iterator[str]:
        in_use = authored.results_in_use(self.attempt)
        holders = {call.ref for call in authored.worktree_holders(self._run)} - in_use
        refs = [
            f"{ref.call} of attempt {ref.attempt}"
            for ref in self._run.files.in_worktree
            if ref in holders and ref.attempt <= self.attempt.number
        ]
        if refs:
            yield (
                f"Left out: the worktree of call {listed(refs)}, which gave no result that is in"
                " use. Name the call and its --attempt to have it."
            )

    def _unended(self) -> list[str]:
        if self._run.files.last_attempt > self.attempt.number:
            return []
        calls = self.calls or self.attempt.calls
        return [str(call.number) for call in calls if call.state == "running" and call.wrote]

    def _committers(self) -> set[CallRef]:
        refs = (ref for call in self.calls or self.attempt.calls for ref in call.refs)
        return {ref for ref in refs if ev.GIT in self._run.files.written_by.get(ref, ())}

    def _edited_apart(self) -> set[str]:
        """Such a file is first looked at once a tool has named it, too late to see the change."""
        tries = (each for call in self.calls or self.attempt.calls for each in call.all_tries)
        done = (tool for each in tries for tool in each.tools.values() if tool.state == "done")
        edited = (path for tool in done if tool.access for path in tool.access.edited)
        return set(filter(self.is_ignored_or_outside, edited))

    def _unrecorded(self) -> list[str]:
        trees = self._run.files.trees
        return [
            str(call.number)
            for call in self.calls or self.attempt.calls
            if call.wrote and not (trees and trees[0][0] < call.all_tries[0].start_index)
        ]


def open_with_last_edits(context: Context, reference: lookup.Reference) -> Recording:
    """Open a run. If it was killed, first record what its calls did after the last snapshot."""
    recording = lookup.open_run(context, reference)
    run = recording.run
    is_ours_to_add_to = not (recording.held or run.unknown_events or run.redacted)
    if not (is_ours_to_add_to and lookup.is_stored(context, recording)):
        return recording
    if not (killed_calls(run) and (folder := Path(run.latest.started.cwd)).is_dir()):
        return recording
    if run.files.last_attempt != run.latest.number:
        return recording
    launch = Launch(
        script=recorded_script(run.latest.started.script, run.sources),
        settings=run.latest.started.settings,
        cwd=folder,
        environment=context.environment,
        store=context.store,
        saved=lookup.saved_workflows(context),
    )
    # The run can still be looked at if this fails, or if a resume has just taken it over.
    with suppress(*FAILURES), Writer(recording.path) as journal:
        if len(journal.recording.events) == len(recording.events):
            journal.recording.held = False
            Workspace(launch, journal, lambda *_: None).record_killed()
            journal.sync()
            journal.save_summary()
            return journal.recording
    return recording


def named(paths: Iterable[str]) -> str:
    return listed(paths, MOST_NAMED)


def not_recorded(recording: Recording) -> InputError:
    return InputError(
        f"Run {recording.run.id} has no record of those files (files not checked). An import, a run"
        " of journal format 1 and agents without tools leave none. Look at the folder with git."
    )


def require_trusted_edits(
    context: Context, recording: Recording, authors: Iterable[CallRef], trusted: bool
) -> None:
    """Refuse to write what a stranger's journal says, unless the user has agreed to."""
    first = recording.run.first_local_attempt
    is_ours = lookup.is_stored(context, recording) and all(ref.attempt >= first for ref in authors)
    if not (is_ours or trusted):
        raise InputError(
            f"Run {recording.run.id} was recorded elsewhere, and its files can hold anything. Look"
            " at its edits with `flowtape changes`, and then add --trust."
        )


@contextmanager
def opened_contents(context: Context, recording: Recording) -> Iterator[RunContents]:
    project = existing_project(context.store, recording.run.files.folder)
    with closing(project) if project else nullcontext():
        yield RunContents(recording.path, project, read_only=True)


@contextmanager
def merging(context: Context, recording: Recording) -> Iterator[tuple[Merger, ScratchRepository]]:
    sha256 = len(recording.run.files.git_at().head or "") == 64
    with (
        opened_contents(context, recording) as contents,
        closing(ScratchRepository(sha256=sha256)) as git,
    ):
        yield Merger(contents, git), git
