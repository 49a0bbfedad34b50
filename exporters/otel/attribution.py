"""What every span and metric point says of whose spend it is."""

from pathlib import PurePosixPath

from flowtape._exporters.otel import semconv
from flowtape._exporters.otel.config import SignalOptions
from flowtape._recorder.journal.model import Attempt
from flowtape._recorder.redaction import Redact


def attribution(attempt: Attempt, options: SignalOptions, redact: Redact) -> dict[str, str]:
    """Return the workflow's name and the tags, and the user and project if they are asked for."""
    started = attempt.started
    # Only the folder's name: the path differs between machines, and holds a user's name.
    project = PurePosixPath(started.project or "").name
    names = {
        semconv.WORKFLOW: started.script.name,
        semconv.USER: started.user if options.user else None,
        semconv.PROJECT: project if options.project else None,
        **{semconv.TAG + redact(key): value for key, value in sorted(started.tags.items())},
    }
    return {key: redact(name) for key, name in names.items() if name}
