"""What a run would call, from a dry run, and what it would cost, from earlier runs.

Placeholders say little about a fan-out that depends on real answers. So each earlier run is given
a dry run too, and its real cost is scaled by how this dry run differs from that one.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from flowtape._exporters.usage import priced
from flowtape._recorder.context import Context
from flowtape._recorder.errors import FlowtapeError, JournalError
from flowtape._recorder.journal.events import Usage
from flowtape._recorder.journal.model import Call, Run, Tally
from flowtape._recorder.journal.storage.files import JOURNAL
from flowtape._recorder.journal.storage.reader import read
from flowtape._recorder.journal.views.summary import Overview, answered_by
from flowtape._recorder.project import same_project
from flowtape._recorder.script.source import Script, recorded_script
from flowtape._recorder.settings import EXEC, HUMAN, Price, Settings
from flowtape.operations import lookup
from flowtape.operations.running.dry_run import DryRun, Group, count_calls, group_of, resolved
from flowtape.operations.running.start import RunOptions
from flowtape.operations.settings import config

# The earlier runs that a range comes from, and the journals that are read to find them.
MOST_RUNS, MOST_READ = 10, 200
_FREE = (HUMAN, EXEC)
_RUNS_OWN = Group(None, None, None)


class Row(Struct, frozen=True):
    """A null backend or model is not chosen yet. A null cost is unknown."""

    phase: str | None
    backend: str | None
    model: str | None
    # In the dry run. It is 0 for calls that only earlier runs made.
    calls: int
    low_usd: float | None
    high_usd: float | None


class Estimate(Struct, frozen=True, kw_only=True):
    name: str
    calls: int
    rows: list[Row]
    # Null if no earlier run tells anything. Unless `complete`, they leave some rows out.
    low_usd: float | None
    high_usd: float | None
    complete: bool
    # The ids of the runs that the range comes from.
    runs: list[str]
    # Why the script did not return in the dry run, whose calls are then only the first ones.
    error: str | None
    notes: list[str]


async def estimate(context: Context, reference: lookup.Reference, options: RunOptions) -> Estimate:
    script = lookup.find_script(context, reference, options.settings)
    # The count goes on past --max-agents, to say how far it would have to be raised.
    flags = {**options.settings, "max_agents": "none"}
    planned = await count_calls(context, script, options.args, flags)
    history = _History(context, script, flags, planned)
    samples = {run.id: await history.scaled(run) for run in islice(history, MOST_RUNS)}
    counts = {Group(row.phase, row.backend, row.model): row.calls for row in planned.rows}
    groups = dict.fromkeys([*counts, *(group for each in samples.values() for group in each)])
    rows = []
    for group in groups:
        # A run that never came to a branch that the dry run misses too paid nothing for it.
        costs = (each.get(group, None if group in counts else 0.0) for each in samples.values())
        known = [round(cost, 6) for cost in costs if cost is not None and group in history.made]
        low, high = min(known, default=None), max(known, default=None)
        rows.append(Row(group.phase, group.backend, group.model, counts.get(group, 0), low, high))
    is_known = any(row.low_usd is not None for row in rows)
    missing = sum(row.calls for row in rows if row.low_usd is None and row.backend not in _FREE)
    notes = [*planned.notices, *planned.problems[:5]]
    if not samples:
        notes.append(history.why_none())
    elif missing:
        notes.append(f"No earlier run says what {missing:,} of these calls cost.")
    if is_known and planned.error:
        notes.append("The dry run did not end, so the range is of the earlier runs as they were.")
    high_usd = round(sum(row.high_usd or 0 for row in rows), 6)
    caps = config.settings_for(context, options.settings)
    if sum(row.calls for row in rows if row.backend not in _FREE) > caps.max_agents:
        notes.append(f"The run would pause at --max-agents {caps.max_agents:,}.")
    if caps.max_cost is not None and high_usd > caps.max_cost:
        notes.append(f"The run may pause at --max-cost {caps.max_cost:g}.")
    return Estimate(
        name=script.ref.name,
        calls=planned.calls,
        rows=rows,
        low_usd=round(sum(row.low_usd or 0 for row in rows), 6) if is_known else None,
        high_usd=high_usd if is_known else None,
        complete=is_known and not missing,
        runs=list(samples) if is_known else [],
        error=planned.error,
        notes=notes,
    )


class _History:
    """The earlier runs of a workflow that say what it costs, the latest first."""

    def __init__(
        self, context: Context, script: Script, flags: Mapping[str, Any], planned: DryRun
    ) -> None:
        self._context, self._script, self._flags = context, script, flags
        self._planned, self._settings = planned, planned.settings
        self._counted: dict[bytes, DryRun | None] = {}
        self._passed_over: Counter[str] = Counter()
        # The groups of which some run that was scaled really made a call.
        self.made: set[Group] = set()

    def __iter__(self) -> Iterator[Run]:
        context, ref = self._context, self._script.ref
        is_here = same_project(context.cwd, context.environment)
        for summary in islice(self._ended(), MOST_READ):
            try:
                run = read(Path(summary.path, JOURNAL)).run
            except JournalError:
                self._passed_over["damaged"] += 1
                continue
            then = run.latest.started.script
            if not (is_here(summary.cwd) or then.source == ref.source or then.path == ref.path):
                self._passed_over["of another project's script"] += 1
            elif not _is_on(run, resolved(_RUNS_OWN, self._settings)):
                self._passed_over["on another backend or model"] += 1
            elif any(_cost(call, self._settings.prices) is None for call in run.latest.calls):
                self._passed_over["of unknown cost"] += 1
            else:
                yield run

    def why_none(self) -> str:
        text = f"There is no earlier run of {self._script.ref.name} to take a cost from."
        reasons = ", ".join(f"{runs:,} {why}" for why, runs in self._passed_over.items())
        return f"{text} Passed over: {reasons}." if reasons else text

    async def scaled(self, run: Run) -> dict[Group, float]:
        """Return what the run says of each group's cost. Of one that it lacks, it says nothing."""
        spent: defaultdict[Group, float] = defaultdict(float)
        made: Counter[Group] = Counter()
        for call in run.latest.calls:
            made[group := group_of(run, call)] += 1
            spent[group] += _cost(call, self._settings.prices) or 0
        self.made.update(resolved(group, self._settings) for group in made)
        now = self._planned.groups
        then = None if self._planned.error else await self._dry_run_of(run)
        costs: defaultdict[Group, float] = defaultdict(float)
        for group in dict.fromkeys([*spent, *(then.groups if then else ())]):
            before = then.groups.get(group, 0) if then else made[group]
            if self._planned.error or not (before or group in now):
                share = 1.0
            else:
                share = now.get(group, 0) / (before or made[group])
            if share:
                costs[resolved(group, self._settings)] += spent[group] * share
        return costs

    def _ended(self) -> Iterator[Overview]:
        for _, each in self._context.store.overviews():
            if isinstance(each, Overview) and each.name == self._script.ref.name:
                if not each.dry and each.status in ("completed", "degraded"):
                    yield each
                else:
                    self._passed_over["dry" if each.dry else each.status] += 1

    async def _dry_run_of(self, run: Run) -> DryRun | None:
        started = run.latest.started
        is_same = started.script.source == self._script.ref.source
        # Python runs only where the user names it.
        if not is_same and started.script.language != "javascript":
            return None
        key = msgspec.json.encode([started.script.source, repr(started.args)])
        if key not in self._counted:
            self._counted[key] = None
            with suppress(FlowtapeError):
                script = self._script if is_same else recorded_script(started.script, run.sources)
                counted = await count_calls(self._context, script, started.args, self._flags)
                self._counted[key] = None if counted.error else counted
        return self._counted[key]


def _is_on(run: Run, wanted: Group) -> bool:
    """Say whether a run had this backend and model, as far as those are chosen."""
    attempt = run.latest
    settings: Settings = attempt.started.settings
    had = resolved(_RUNS_OWN, settings)
    if wanted.backend not in (None, "claude" if attempt.imported else had.backend):
        return False
    if wanted.model is None:
        # A client's default model may cost ten times what a chosen one did.
        return wanted.backend is None or had.model is None or attempt.imported
    return wanted.model == had.model or [wanted.model] == [e.model for e in answered_by(attempt)]


def _cost(call: Call, prices: Mapping[str, Price]) -> float | None:
    """Return what a call's result cost, in whichever attempt or run it was paid for."""
    total = Tally()
    for try_ in call.all_tries:
        paid: list[tuple[str | None, Usage]] = [
            (each.response_model or each.model, each.usage) for each in try_.requests
        ]
        if cached := try_.started.cached:
            paid.append((try_.started.model, cached.usage))
        for model, usage in paid:
            total.add(priced(Tally.of([usage]), model, prices))
        # A try that failed or was cut off before its first request says nothing of the price.
        total.complete &= try_.metered or not (call.origin or call).is_origin
    return total.cost_usd
