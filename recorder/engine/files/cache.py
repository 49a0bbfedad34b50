"""Takes results from other runs, for --cache.

Each run's folder has a `keys` file with the end of each result's key, so that only a journal that
holds a wanted result is read.
"""

from __future__ import annotations

import os
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from flowtape._recorder.engine.files import cache_hint
from flowtape._recorder.engine.launch import Launch
from flowtape._recorder.engine.routing import Router
from flowtape._recorder.errors import JournalError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Call, Run, Tally
from flowtape._recorder.journal.storage import files
from flowtape._recorder.journal.storage.reader import read
from flowtape._recorder.journal.storage.writer import MemoryWriter
from flowtape._recorder.journal.views.inputs import access_of, inputs_of
from flowtape._recorder.platform.clock import now
from flowtape._recorder.reuse import cache as rule

if TYPE_CHECKING:
    from flowtape._recorder.engine.files.workspace import Workspace

KEYS = "keys"
# Hex digits that are kept of each key.
_KEY_LENGTH = 16


class Cache:
    def __init__(
        self, launch: Launch, journal: MemoryWriter, workspace: Callable[[], Workspace]
    ) -> None:
        self._launch, self._journal, self._workspace = launch, journal, workspace
        self._run = journal.recording.run
        self._results: dict[str, tuple[Run, dict[str, list[Call]]]] = {}
        self._differences: dict[tuple[str, int, int], dict[str, bool] | None] = {}
        self._keys_file: int | None = None

    def remember(self, calls: Iterable[Call]) -> None:
        """Let later runs find these results."""
        if keys := "".join(call.made.key[-_KEY_LENGTH:] for call in calls):
            with suppress(OSError):
                flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
                path = self._journal.recording.path / KEYS
                self._keys_file = self._keys_file or files.private(path, flags)
                os.write(self._keys_file, keys.encode())

    def close(self) -> None:
        if self._keys_file:
            os.close(self._keys_file)

    def may_have(self, call: Call) -> bool:
        is_known = self._launch.settings.cache and call.made.key[-_KEY_LENGTH:] in self._runs_by_key
        return is_known and not (call.check or call.made.key in self._discarded_keys)

    def note_end(self) -> ev.Cacheable | None:
        """Leave what later runs' hints need, and return the most that --cache could have saved."""
        store, run = self._launch.store, self._run
        cache_hint.remember(store, run, asked := cache_hint.asked_in(run))
        if self._launch.settings.cache or not (calls := cache_hint.made_before(store, run, asked)):
            return None
        return ev.Cacheable(calls=len(calls), usage=_usage(Tally.of(c.usage for c in calls)))

    async def take(self, call: Call, router: Router) -> Call | None:
        """Return a result of another run that this call may have. Its edits have been applied."""
        backend, model = router.route(call.made.options)
        for run, result in self._candidates(call):
            if result.sealed != (backend.tools == "none") or rule.identity_of(result) in self._used:
                continue
            if not rule.has_same_setup(run, result, self._run.latest.started, backend.name, model):
                continue
            if any(each.started.package != backend.package for each in result.tries):
                continue
            if not (result.sealed or await self._has_same_inputs(run, result, call)):
                continue
            # Another call may have taken it while this one waited for a snapshot.
            if rule.identity_of(result) in self._used:
                continue
            self._used.add(rule.identity_of(result))
            return result if await self._copy(run, result, call) else None
        return None

    @cached_property
    def _runs_by_key(self) -> dict[str, list[str]]:
        store, found = self._launch.store, defaultdict(list)
        for run_id in (each for each in store.ids() if each != self._run.id):
            with suppress(OSError, ValueError), open(f"{store.runs}/{run_id}/{KEYS}") as file:
                keys = file.read()
                for key in {keys[at : at + _KEY_LENGTH] for at in range(0, len(keys), _KEY_LENGTH)}:
                    found[key].append(run_id)
        return found

    @cached_property
    def _used(self) -> set[tuple[str, int, int]]:
        """Each result serves once a run, or three votes would be one vote three times."""

        return {
            rule.identity_of(call)
            for each in self._run.attempts
            for call in each.calls
            if call.tries
        }

    @cached_property
    def _discarded_keys(self) -> set[str]:
        """--rerun asks for a new answer."""
        discards = set(self._run.latest.started.discards)
        calls = (call for each in self._run.attempts for call in each.calls) if discards else ()
        return {call.made.key for call in calls if call.answer and call.answer.delivery in discards}

    def _candidates(self, call: Call) -> Iterator[tuple[Run, Call]]:
        for run_id in self._runs_by_key[call.made.key[-_KEY_LENGTH:]]:
            if run_id not in self._results:
                try:
                    run = read(self._launch.store.runs / run_id / files.JOURNAL).run
                except JournalError:
                    continue
                self._results[run_id] = run, _results_by_key(run)
            run, results = self._results[run_id]
            yield from ((run, result) for result in results.get(call.made.key, ()))

    async def _has_same_inputs(self, run: Run, result: Call, call: Call) -> bool:

        from flowtape._recorder.workspace.contents import RunContents

        inputs = inputs_of(result, run.folder_of(result), call.made.options.get("inputs"))
        if not rule.is_repeatable(run, result, inputs):
            return False
        workspace, ours, start = self._workspace(), self._run.files, _start_of(run, result)
        await workspace.open()
        if not workspace.shared:
            return False
        workspace.shared.named |= inputs.named
        workspace.shared.follow(inputs.declared or ())
        await workspace.take()
        then, git = run.files.git_at(start), ours.git_at()
        if inputs.widened_by and (then.head, then.branch, then.rest) != (
            git.head,
            git.branch,
            git.rest,
        ):
            return False
        state = run.id, bisect(run.files.indices, start), len(ours.indices)
        if state not in self._differences:
            first = RunContents(self._launch.store.runs / run.id).tree(run.files.trees[-1][1])
            tree = None if first is None else run.files.tree_at(first, start)
            found = None if tree is None else rule.differences(tree, workspace.shared.tree.versions)
            self._differences[state] = found
        differing, unlisted = self._differences[state], run.files.unlisted | ours.unlisted
        return differing is not None and rule.has_same_inputs(inputs, differing, unlisted)

    async def _copy(self, run: Run, result: Call, call: Call) -> bool:
        """Journal the result's try as this call's, and apply its edits as a live call's."""
        from flowtape._recorder.workspace import edits
        from flowtape._recorder.workspace.contents import RunContents

        made = {each.path: (each.old, each.new) for each in run.files.edits([result.ref])}
        try:
            writes = edits.writes_for(RunContents(self._launch.store.runs / run.id), made)
            if writes and (shared := self._workspace().shared):
                await shared.write(writes, None, call.number)
        except edits.Conflict:
            return False
        origin = result.cached
        cached = ev.Cached(
            run_id=origin.run_id if origin else run.id,
            attempt=origin.attempt if origin else result.attempt,
            call=origin.call if origin else result.number,
            answered_at=rule.identity_of(result)[1],
            usage=_usage(_cost_of(result)),
        )
        first = result.tries[0].started
        self._journal.append(
            ev.TryStarted(
                call=call.number,
                backend=first.backend,
                model=first.model,
                tools=first.tools,
                package=first.package,
                cached=cached,
                at=now(),
            )
        )
        if not result.sealed:
            self._journal.append(ev.FilesRead(call=call.number, access=access_of(result), at=now()))
        return True


def _results_by_key(run: Run) -> dict[str, list[Call]]:
    """The latest first. A result that its own run discarded with --rerun was not wanted."""
    discards = {delivery for each in run.attempts for delivery in each.started.discards}
    results = defaultdict(list)
    for attempt in reversed([] if run.unknown_events or run.redacted else run.attempts):
        for call in attempt.calls:
            if call.tries and call.answer and not (call.error or call.answer.delivery in discards):
                results[call.made.key].append(call)
    return results


def _start_of(run: Run, result: Call) -> int:
    """A result that was itself taken from the cache had its edits applied just before its try."""
    steps = (s for path in run.files.written_by.get(result.ref, ()) for s in run.files.steps[path])
    own = (step.index - 1 for step in steps if result.ref in step.authors)
    return min([result.tries[0].start_index, *own])


def _cost_of(result: Call) -> Tally:
    return Tally.of([result.cached.usage]) if result.cached else result.usage


def _usage(tally: Tally) -> ev.Usage:
    counts: dict[str, Any] = {
        name: getattr(tally, name) for name in ev.Usage.__struct_fields__ if hasattr(tally, name)
    }
    return ev.Usage(**counts)
