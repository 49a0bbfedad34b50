"""Audits a run. A request that had no price gets the one that the user has set since."""

from flowtape._recorder.context import Context
from flowtape._recorder.journal.recording import Recording
from flowtape._replay.audit.report import Audit, audit
from flowtape.operations.reports.later_prices import prices_for


def audit_with_prices(context: Context, recording: Recording, head: str | None = None) -> Audit:
    return audit(recording, context, head, prices_for(context, recording.run))
