"""Audits a run. A request that had no price gets the one that the user has set since."""

from flowtape._recorder.context import Context
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.settings import DRY
from flowtape._replay.audit.report import Audit, audit


def audit_with_prices(context: Context, recording: Recording, head: str | None = None) -> Audit:
    if recording.run.usage.priced:
        return audit(recording, context, head)
    from flowtape.operations import config

    # Nothing is asked of a model here, so no backend and no cap has a say in the prices.
    settings = config.settings_for(context, {"backend": DRY, "max_cost": "none"})
    return audit(recording, context, head, settings.prices)
