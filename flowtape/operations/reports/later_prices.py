"""A request that had no price gets the one that the user has set since, in every report.

Nothing is written: the journal and run.json keep what was known when the run was made.
"""

from collections.abc import Mapping
from functools import cached_property

from msgspec.structs import replace

from flowtape._exporters.usage import priced
from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.fold import apply
from flowtape._recorder.journal.model import Run, Tally
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.views.summary import Overview, Totals, overview_of
from flowtape._recorder.settings import DRY, Price
from flowtape.operations import lookup
from flowtape.operations.settings import config


def prices_now(context: Context) -> Mapping[str, Price]:
    # Nothing is asked of a model here, so no backend and no cap has a say in the prices.
    return config.settings_for(context, {"backend": DRY, "max_cost": "none"}).prices


def prices_for(context: Context, run: Run) -> Mapping[str, Price]:
    """Return none for a run that needs none, so that the settings are not even read."""
    is_priced = all(attempt.spent.priced for attempt in run.attempts)
    return {} if is_priced else _readable_prices(context)


def open_priced(context: Context, reference: lookup.Reference) -> Recording:
    """Read RUN to report on it. Its `run` no longer says what its lines do, so never copy it."""
    recording = lookup.open_run(context, reference)
    return _with_prices(recording, prices_for(context, recording.run))


class RepricedOverviews:
    """Prices the runs of a list, and reads the settings at most once."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def priced(self, run: Overview) -> Overview:
        if run.usage.cost_usd is not None or not self._prices:
            return run
        # An earlier release summed requests with and without a price together.
        if any(each.usage.priced_usd and not each.usage.priced for each in run.spend):
            return overview_of(_with_prices(lookup.open_run(self._context, run), self._prices))
        spend = [replace(e, usage=priced(e.usage, e.model, self._prices)) for e in run.spend]
        if spend == run.spend:
            return run
        total = Totals.of(Tally.of(each.usage for each in spend if not each.reused))
        return replace(run, spend=spend, usage=replace(run.usage, cost_usd=total.cost_usd))

    @cached_property
    def _prices(self) -> Mapping[str, Price]:
        return _readable_prices(self._context)


def _readable_prices(context: Context) -> Mapping[str, Price]:
    """A mistake in the settings must not keep anyone from looking at a run. `usage` names it."""
    try:
        return prices_now(context)
    except InputError:
        return {}


def _with_prices(recording: Recording, prices: Mapping[str, Price]) -> Recording:
    if not prices:
        return recording

    def with_cost(usage: ev.Usage, model: str | None) -> ev.Usage:
        if (tally := Tally.of([usage])).priced:
            return usage
        tally = priced(tally, model, prices)
        return replace(usage, cost_usd=tally.priced_usd) if tally.priced else usage

    run = Run(recording.run.created)
    for event in recording.events[1:]:
        if isinstance(event, ev.RequestMade):
            model = event.response_model or event.model
            apply(run, replace(event, usage=with_cost(event.usage, model)))
        elif isinstance(event, ev.TryStarted) and (cached := event.cached):
            usage = with_cost(cached.usage, event.model)
            apply(run, replace(event, cached=replace(cached, usage=usage)))
        else:
            apply(run, event)
    return replace(recording, run=run)
