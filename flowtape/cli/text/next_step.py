"""The command to type next. It works as it stands, and gets further than the last one did."""

from collections.abc import Sequence
from pathlib import Path

from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.views.summary import Summary
from flowtape._recorder.permissions import NOT_ALLOWED
from flowtape._recorder.redaction import HIDDEN
from flowtape._recorder.text import shell_word
from flowtape.operations.running.resume_flags import flags_for

# The pauses that only the user can get past.
_FIRST = {
    "changed": "with --changed keep or --changed redo",
    "rejected": "once the key, the model and the URL are right",
    "setup": "once that is put right",
    NOT_ALLOWED: "if you want that to run",
    "auth": "once the key or the login is right",
}


def command(*words: str) -> str:
    return " ".join(["flowtape", *map(shell_word, words)])


def reference_of(recording: Recording, stored_runs: Path) -> str:
    """Return what RUN must be to mean this recording. Only the store is searched by id."""
    folder, run_id = recording.path, recording.run.id
    return run_id if folder == stored_runs / run_id else str(recording.file or folder)


def next_step(recording: Recording, summary: Summary, run: str, again: Sequence[str]) -> str:
    if recording.run.redacted:
        return command("view", run)
    if summary.status == "running":
        return command("watch", run)
    if summary.status == "completed" and not summary.dry:
        return command("show", run)
    error = recording.run.latest.ended and recording.run.latest.ended.error
    # Any other pause, such as that for a cap, is not ended by an answer.
    if (not error or error.kind in ("waiting", "user")) and (
        asking := recording.run.latest.open_questions
    ):
        value = "JSON" if "schema" in asking[0].made.options else "TEXT"
        return answer_step(run, asking[0].number, value)
    flags = flags_for(recording, summary)
    if flags is None:
        # Only a person can say what to allow, once they have seen what was asked for.
        denied = next(each.call for each in summary.failures if each.kind == "denied")
        return command("show", run, str(denied))
    resume = command("resume", run, *flags, *again)
    if HIDDEN in (recording.run.latest.started.settings.command or ""):
        return f"{resume}   # with your --command, which held a secret and was not stored"
    if error and error.kind in _FIRST:
        return f"{resume}   # {_FIRST[error.kind]}"
    return f"{resume}   # once the script is mended" if summary.status == "failed" else resume


def answer_step(run: str, call: int, value: str = "VALUE") -> str:
    return f"{command('answer', run, str(call))} {value}   # and then resume"
