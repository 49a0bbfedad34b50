"""A run as Markdown, without the secrets that are known here."""

from collections.abc import Collection

from flowtape._exporters.markdown import markdown_of
from flowtape._recorder.context import Context
from flowtape.operations import lookup
from flowtape.operations.reports.later_prices import open_priced
from flowtape.operations.settings import config


def markdown(
    context: Context,
    reference: lookup.Reference,
    attempt: int | None = None,
    statuses: Collection[str] = (),
    *,
    everything: bool = False,
) -> str:
    recording = open_priced(context, reference)
    redact = config.redactor(context, recording.run)
    return markdown_of(recording, redact, attempt, statuses, everything=everything)
