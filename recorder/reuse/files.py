"""The rule for files. Pure: it is told of the disk by the journal's snapshots, and plans writes.

`rule.py` finds the result that fits a call. This says whether the files still allow its use.

1. A result with a *changed* file (see `compare.py`) is stale. Its call runs again.
2. It is only in doubt, and the user is asked, if the file is not one that the call named, or if the
   call, or one made after it ended, still has edits on disk. So there is no surprising bill.
3. Reusing a result puts back its files that are *behind*, before any live call starts.
4. That is in doubt if it would bring back the edit of a call whose result is not being reused; and
   on another branch, after `flowtape undo`, with narrower permissions, or without the content.
5. A call that was cut off continues only if none of its files is changed or behind, and after a
   kill, if nothing has touched what it may have written. Otherwise its half-made edits are taken
   out first. That is in doubt unless edit tools made them. Those that may hold the user's work
   too (`views/proof.py`) stay, with a note.
6. A result made without tools is in doubt once the backend has them.
7. A command (`exec`) is free, so it is never in doubt: it runs again, on the files as they are.
   So does one that follows a live command, which may have changed what no snapshot sees.
   `commands.py` has the other reasons.
8. The edits of finished calls that are not reused come out before the first live call, if all
   of them can, exactly and safely (`superseded.py`).

The answer `keep` uses those results, and is journalled so that it is not asked for again. `redo`
takes out the calls' edits, except in files that the user has changed since, and runs them.
"""

from collections.abc import Container, Iterable
from functools import cached_property
from itertools import chain, islice
from operator import attrgetter
from typing import Literal, Protocol

from msgspec import Struct
from msgspec.structs import replace

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.history import Version
from flowtape._recorder.journal.model import Call, CallRef, Run
from flowtape._recorder.journal.views.inputs import NAMED
from flowtape._recorder.permissions import grants_more
from flowtape._recorder.reuse.compare import Comparison, Disk
from flowtape._recorder.reuse.doubts import Doubt, changed_since
from flowtape._recorder.reuse.exec_results import why_run_again
from flowtape._recorder.reuse.results import Results
from flowtape._recorder.reuse.superseded import Superseded
from flowtape._recorder.reuse.undo import (
    Writers,
    edits_on_disk,
    entangled,
    mixed_files,
    undone,
    undone_if_proven,
)
from flowtape._recorder.reuse.unfinished import Unfinished, session_of
from flowtape._recorder.text import listed, plural


class Facts(Protocol):
    """What the rule needs to know that the journal does not hold."""

    def has_content(self, version: str) -> bool: ...

    def differences_from(self, commit: str) -> dict[str, bool] | None:
        """Return the files that differ between a commit and HEAD, and whether each is in both."""

    def is_as_left(self, killed: Call) -> bool:
        """Return whether nothing has touched the files that a call may have written."""

    def has_worktree_as_left(self, cut_off: Call) -> bool: ...


class Verdict(Struct, frozen=True):
    """Why a result is stale or in doubt."""

    reason: Literal["file-changed", "edits-missing", "no-tools", "redone"]
    message: str
    paths: tuple[str, ...] = ()
    in_doubt: bool = True
    puts_back: bool = False


class Writes(Struct):
    """What to do to the files before live calls start."""

    restore: dict[str, Version] = {}
    revert: dict[str, Version] = {}
    # Results whose worktrees should exist.
    worktrees: list[Call] = []
    # The answer `redo` is not enough: calls of this attempt would have to run again too.
    must_pause: bool = False


class FileRule:
    """The rule over one attempt. Ask `allows` for each result, and `settle` before live calls."""

    def __init__(
        self,
        run: Run,
        facts: Facts,
        current: set[CallRef],
        redo: frozenset[CallRef],
        has_tools: bool,
    ) -> None:
        """`current` are the results in use when the attempt began. Those in `redo` run again."""
        self._run, self._facts, self._has_tools = run, facts, has_tools
        self._current = {ref for result in current for ref in run.call(result).refs}
        self._redo, self._answer = redo, run.latest.started.settings.changed
        self._checks_files = run.latest.started.settings.reuse != "content"
        self._disk, self._unfinished = Disk(run.files), Unfinished(run)
        self._results = Results(run, self._disk, self._current, facts.differences_from)
        self._reused: set[CallRef] = set()
        self._redone: set[CallRef] = set()
        # The results of commands that run again on the files as they are.
        self._stale_commands: list[Call] = []
        self._superseded = Superseded(run, self._disk, facts.differences_from, has_tools)
        self._put_back: list[tuple[Call, Call, Comparison]] = []
        self._worktrees: list[Call] = []
        self._is_live = self._has_live_command = False
        # What the engine collects: events to journal, doubts without an answer, and notices.
        self.checks: list[ev.ResultChecked] = []
        self.doubts: list[Doubt] = []
        self.notices: list[tuple[str, str]] = []
        # By number, the live calls that continue a cut-off call, and those that replace one.
        self.continued: dict[int, Call] = {}
        self.replaced: dict[int, Call] = {}

    def allows(self, call: Call, result: Call) -> bool:
        comparison = self._results.compare(result, call)
        verdict = self._verdict(call, result, comparison)
        if verdict and result.is_command:
            verdict = replace(verdict, in_doubt=False)
            self._stale_commands.append(result)
        if verdict and not (verdict.in_doubt and self._answer == "keep"):
            self._check(call, result, verdict, "stale")
            if verdict.in_doubt:
                self._redone.update(result.refs)
                message = verdict.message if verdict.reason != "redone" else ""
                self._doubt(message, result.refs, verdict.puts_back)
            return False
        if verdict:
            self._check(call, result, verdict, "kept")
        self._reused.update(result.refs)
        for path, steps in comparison.behind.items():
            if self._can_write(path, steps[-1].new):
                self._disk.plan({path: steps[-1].new})
        self._put_back += [(call, result, comparison)] if comparison.behind else []
        self._worktrees += [result] if result.ref in self._run.files.in_worktree else []
        return True

    def settle(self, live: list[Call]) -> Writes:
        """Plan the writes that must come before these calls start, or before the attempt ends."""
        disk, history = self._disk, self._run.files
        for call, result, comparison in self._put_back:
            if (verdict := self._brings_back_others(result, comparison)) and self._answer == "keep":
                self._check(call, result, verdict, "kept")
            elif verdict:
                self._doubt(verdict.message, result.refs)
        writes = Writes(dict(disk.planned), {}, self._worktrees)
        if live:
            if self._redone and not self._is_live:
                self._doubt_later_results()
            restarted = [ref for earlier in self._restarted(live) for ref in earlier.refs]
            disk.plan(revert := self._take_out(restarted))
            is_first = self._checks_files and not self._is_live
            writes.revert = revert | (self._take_out_superseded() if is_first else {})
            self._is_live = True
            self._has_live_command |= any(call.is_command for call in live)
        disk.drop_plans()
        self._put_back, self._worktrees = [], []
        writes.restore = {p: v for p, v in writes.restore.items() if v != history.version(p)}
        return writes

    def restart(self, call: Call) -> Writes:
        """Plan the writes that must come before a live call tries again from the beginning."""
        self._disk.plan(revert := self._take_out(call.refs))
        left = (steps for _, steps in edits_on_disk(self._disk, call.refs))
        is_stuck = any(all(step.cause == "agent" for step in steps) for steps in left)
        self._disk.drop_plans()
        return Writes(revert=revert, must_pause=is_stuck and self._answer == "redo")

    # Results

    def _verdict(self, call: Call, result: Call, comparison: Comparison) -> Verdict | None:
        if changed := comparison.changed:
            message = changed_since(
                changed, result.number, self._results.inputs(result, call).widened_by
            )
            paths = tuple(islice(chain(*changed.values()), 20))
            if changed.keys().isdisjoint(NAMED):
                return Verdict("file-changed", message, paths)
            if not (
                writers := self._writers.since(
                    self._disk, result, self._results.deliveries[result.ref]
                )
            ):
                return Verdict("file-changed", message, paths, in_doubt=False)
            whose = listed((str(each.number) for each in writers), count=len(writers))
            message += f", and edits of {plural('call', len(writers))} {whose} are on disk"
            return Verdict("file-changed", message, paths)
        if result.is_command and self._has_live_command:
            return Verdict("file-changed", "an earlier command ran again")
        if result.is_command and (why := why_run_again(self._run, call, result)):
            return Verdict("file-changed", why)
        if not self._redo.isdisjoint(result.refs):
            return Verdict("redone", "its edits cannot be told from those of a call that is redone")
        if comparison.behind:
            if gone := self._superseded.relied_on(result, comparison.behind, self._reused):
                message = f"it saw edits of call {gone.call}, which were taken out"
                return Verdict("edits-missing", message, in_doubt=False)
            # A neighbour whose edits were taken out may yet be reused, which `settle` will know.
            spared = self._superseded.taken_out
            late = self._brings_back_others(result, comparison, spared) if self._is_live else None
            return self._obstacle_to_putting_back(result, comparison) or late
        return self._made_without_tools(call, result) if result.sealed else None

    def _made_without_tools(self, call: Call, result: Call) -> Verdict | None:
        backend = result.tries[0].started.backend if result.tries else None
        now = self._run.latest.started.settings.backend
        if not self._has_tools or "backend" in call.made.options or backend in (None, now):
            return None
        if result.kept or not self._checks_files:
            return None
        return Verdict("no-tools", f"{backend} answered without tools, and {now} has them")

    def _obstacle_to_putting_back(self, result: Call, comparison: Comparison) -> Verdict | None:
        run, end = self._run, result.answer_index or 0
        history, behind = run.files, comparison.behind
        gone = f"{listed(behind)} no longer {'have' if len(behind) > 1 else 'has'} the run's edits"
        if lost := [p for p, steps in behind.items() if not self._can_write(p, steps[-1].new)]:
            message = f"the run's edits to {listed(lost)} are gone, and were not kept"
            return Verdict("edits-missing", message, tuple(lost))
        applied = (event for index, event in history.applied if index > end)
        last_action = {change.path: event.action for event in applied for change in event.changes}
        before = run.attempts[result.attempt - 1].started.settings
        if result.attempt < run.first_local_attempt:
            why = "the run was recorded elsewhere"
        elif (branch := history.git_at().branch) != history.git_at(end).branch:
            why = f"this is another branch ({branch or 'detached'})"
        elif "undo" in map(last_action.get, behind):
            why = "`flowtape undo` took them out"
        elif grants_more(before, run.latest.started.settings):
            why = "the permissions are narrower now"
        else:
            return None
        return Verdict("edits-missing", f"{gone}, and {why}", puts_back=True)

    def _brings_back_others(
        self, result: Call, comparison: Comparison, spared: Container[CallRef] = ()
    ) -> Verdict | None:
        for path, steps in comparison.behind.items():
            for author in (author for step in steps for author in step.authors):
                # One that is not current was left standing by an earlier attempt.
                if (
                    (author in self._current or author in self._superseded.taken_out)
                    and author not in spared
                    and author not in self._reused
                    and author not in result.refs
                ):
                    message = (
                        f"putting back {path} may bring back an edit of call {author.call},"
                        " whose result is not being reused"
                    )
                    return Verdict("edits-missing", message)
        return None

    def _can_write(self, path: str, version: Version) -> bool:
        """What is overwritten must have been kept too, so that nothing is ever lost for good."""
        versions = filter(None, (version, self._run.files.version(path)))
        return path not in self._run.files.unlisted and all(map(self._facts.has_content, versions))

    @cached_property
    def _writers(self) -> Writers:
        return Writers(self._run, self._current | {call.ref for call in self._unfinished})

    def _doubt_later_results(self) -> None:
        """The answer also holds for results that the script reaches only after the redone ones."""
        others = map(self._run.call, self._current - self._reused - self._redone)
        for result in sorted(filter(attrgetter("answer"), others), key=attrgetter("made_index")):
            if result.is_command:
                continue
            if (found := self._results.compare(result)).changed:
                self._doubt("", [result.ref])
            elif found.behind and (verdict := self._obstacle_to_putting_back(result, found)):
                self._doubt(verdict.message, [result.ref], verdict.puts_back)

    # Half-made edits

    def _restarted(self, live: list[Call]) -> list[Call]:
        """Return the cut-off calls whose work nothing continues."""
        restarted = []
        for call in live:
            if not (earlier := self._unfinished.take(call)):
                continue
            obstacle = self._unfinished.obstacle(earlier) or self._obstacle_in_files(earlier, call)
            if obstacle is None:
                self.continued[call.number] = earlier
                continue
            restarted.append(earlier)
            self.replaced[call.number] = earlier
            if session_of(earlier):
                self.notices.append(("restarted", f"Call {call.number} starts afresh: {obstacle}."))
        if not self._is_live:
            # The script has changed, or will come to these only after other calls have run.
            last = max((c.attempt for c in self._unfinished), default=0)
            since = self._run.attempts[last:-1]
            if not any(call.tries and not call.sealed for each in since for call in each.calls):
                restarted += (c for c in self._unfinished if c.attempt == last and not c.answer)
        return restarted

    def _obstacle_in_files(self, earlier: Call, call: Call) -> str | None:
        if earlier.ref in self._redo:
            return "it is redone"
        comparison, inputs = (
            self._results.compare(earlier, call),
            self._results.inputs(earlier, call),
        )
        if comparison.changed:
            return changed_since(comparison.changed, earlier.number, inputs.widened_by)
        if earlier.worktree:
            return None if self._facts.has_worktree_as_left(earlier) else "its worktree has changed"
        # No snapshot saw a killed call's last edits, so none would show that they were reverted.
        if earlier.state == "running" and not self._facts.is_as_left(earlier):
            return "its last edits may have been changed since it was killed"
        # Edits that are planned to be put back were not there for its conversation to rely on.
        missing = [*comparison.behind]
        for path, steps in self._run.files.steps.items() if self._is_live else ():
            if steps and steps[-1].attempt > earlier.attempt and inputs.use_of(path):
                missing.append(path)
        return f"{listed(missing)} changed since it was cut off" if missing else None

    def _take_out(self, half_made: list[CallRef]) -> dict[str, Version]:
        """Return the versions that files get without the half-made edits and the redone ones."""
        if not self._checks_files:
            return {}
        disk, calls = self._disk, set(half_made)
        by_tools = self._writable(undone(disk, calls, lambda _, step: step.by_edit_tool))
        must_ask = any(by_tools.get(p, disk[p]) != s[0].old for p, s in edits_on_disk(disk, calls))
        proven = self._writable(undone_if_proven(self._run, disk, calls))
        disk.plan(proven)
        if left := [path for path, _ in edits_on_disk(disk, calls)]:
            whose = listed(
                map(str, sorted({ref.call for ref in calls if any(edits_on_disk(disk, [ref]))}))
            )
            message = (
                f"{listed(left)} may hold half-made edits of call {whose}, or changes of yours"
            )
            if self._answer == "keep" or not (self._answer or must_ask):
                self.notices.append(("half-made", f"Left as it is: {message}."))
            else:
                self._redone |= calls
                self._doubt(message, calls)
        if not self._redone:
            return proven
        deliveries = (
            each for ref in self._redone for each in self._results.deliveries[ref].items()
        )
        # The earliest in each attempt.
        writers = self._writers.after(dict(sorted(deliveries, reverse=True)))
        later = {ref for call in writers for ref in call.refs}
        redone = entangled(disk, self._redone | (later - self._reused))
        mixed = listed(mixed_files(self._run, disk, redone))
        self._doubt(mixed and f"redo also takes out what you changed in {mixed} meanwhile", redone)
        self._redone = set()
        running = {call.ref for call in self._run.latest.calls} - calls
        return proven | self._writable(undone(disk, redone - self._reused - running))

    def _take_out_superseded(self) -> dict[str, Version]:
        # What is in doubt already is taken out, or not, by the answer to that.
        settled = self._reused.union(*(doubt.calls for doubt in self.doubts))
        tested = (
            self._writers.after(self._results.deliveries[c.ref]) for c in self._stale_commands
        )
        seen = {ref for calls in tested for call in calls for ref in call.refs}
        plan = self._superseded.plan(self._current, settled, seen, self._writable, self._answer)
        self.notices += plan.notices
        self.doubts += plan.doubts
        return plan.revert

    def _writable(self, versions: dict[str, Version]) -> dict[str, Version]:
        return {path: each for path, each in versions.items() if self._can_write(path, each)}

    def _doubt(self, message: str, calls: Iterable[CallRef], puts_back: bool = False) -> None:
        self.doubts.append(Doubt(message, frozenset(calls), puts_back))

    def _check(
        self, call: Call, result: Call, verdict: Verdict, decision: Literal["stale", "kept"]
    ) -> None:
        self.checks.append(
            ev.ResultChecked(
                call=call.number,
                result=result.ref,
                decision=decision,
                reason=verdict.reason,
                message=verdict.message,
                paths=verdict.paths,
                at=0,
            )
        )
