"""A run as Markdown, without the secrets that are known here."""

from collections.abc import Collection

from flowtape._exporters.markdown import markdown_of
from flowtape._recorder.context import Context
from flowtape._recorder.redaction import redactor_for
from flowtape.operations import config, lookup
from flowtape.operations.later_prices import open_priced


def markdown(
    context: Context,
    reference: lookup.Reference,
    attempt: int | None = None,
    statuses: Collection[str] = (),
    *,
    everything: bool = False,
) -> str:
    recording = open_priced(context, reference)
    recorded = (each.started.settings for each in recording.run.attempts)
    redact = redactor_for(context.environment, config.own_settings(context), *recorded)
    return markdown_of(recording, redact, attempt, statuses, everything=everything)
