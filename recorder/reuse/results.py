"""Compares a recorded result with the files of now: in the shared folder, or for a worktree, HEAD.

`files.py` decides what follows from the differences.
"""

from collections import defaultdict
from collections.abc import Callable

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.history import Step
from flowtape._recorder.journal.model import Call, CallRef, Run
from flowtape._recorder.journal.views.inputs import Inputs, inputs_of
from flowtape._recorder.reuse.compare import Comparer, Comparison, Disk


class Results:
    def __init__(
        self,
        run: Run,
        disk: Disk,
        current: set[CallRef],
        differences_from: Callable[[str], dict[str, bool] | None],
    ) -> None:
        self._run, self._current, self._differences_from = run, current, differences_from
        self._checks_files = run.latest.started.settings.reuse != "content"
        self._comparer = Comparer(disk)
        # For each result: attempt -> where in the journal that attempt gave it to the script.
        self.deliveries: defaultdict[CallRef, dict[int, int]] = defaultdict(dict)
        for call in (call for attempt in run.attempts for call in attempt.calls):
            if call.answer_index and not call.sealed:
                self.deliveries[(call.origin or call).ref][call.attempt] = call.answer_index

    def compare(self, result: Call, call: Call | None = None) -> Comparison:
        history = self._run.files
        if result.sealed or not self._checks_files:
            return Comparison()
        if not history.covers(result.all_tries[0].start_index):
            return Comparison()
        if result.worktree:
            found = self._compare_with_head(result, inputs := self.inputs(result, call))
            outside = self._comparer.compare(result, inputs.outside, self.deliveries[result.ref])
            for use, paths in outside.changed.items():
                found.changed.setdefault(use, {}).update(paths)
            return found
        if not history.disturbed:
            return Comparison()
        inputs = self.inputs(result, call)
        comparison = self._comparer.compare(result, inputs, self.deliveries[result.ref])
        behind: dict[str, list[Step]] = {}
        for path, steps in comparison.behind.items():
            # What a neighbour had half done when it was cut off is nothing to put back.
            while steps and not any(self._has_result(each, result) for each in steps[-1].authors):
                steps = steps[:-1]
            behind |= {path: steps} if steps else {}
        return Comparison(comparison.changed, behind)

    def inputs(self, result: Call, call: Call | None) -> Inputs:
        declared = call.made.options.get("inputs") if call else None
        return inputs_of(result, self._run.folder_of(result), declared)

    def _has_result(self, author: CallRef, result: Call) -> bool:
        is_done = self._run.call(author).state in ("done", "reused")
        return is_done or author in self._current or author in result.refs

    def _compare_with_head(self, result: Call, inputs: Inputs) -> Comparison:
        """A worktree is a checkout of HEAD, so uncommitted changes are nothing to it."""
        assert result.worktree
        history, own = self._run.files, self._run.files.in_worktree.get(result.ref, {})
        base = (result.kept and history.git_at(result.kept[-1][0]).head) or result.worktree.base
        if base == history.git_at().head:
            return Comparison()
        if (paths := self._differences_from(base)) is None:
            return Comparison({"tree": {ev.GIT: None}})
        comparison = Comparison()
        for path in sorted(paths):
            last = history.steps[path][-1] if history.steps.get(path) else None
            is_merged = last and path in own and last.new == own[path][-1].new
            is_ours = last and last.cause != "outside" and last.index > result.made_index
            use = (
                "edited" if path in own else inputs.use_of(path, unlisted=path in history.unlisted)
            )
            if use and not (is_merged or is_ours or (use == "listed" and paths[path])):
                comparison.add_changed(path, use)
        return comparison
