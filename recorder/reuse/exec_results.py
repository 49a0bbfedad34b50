"""When a command's result is not reused although no file is known to have changed.

A check that passed on other files would be a wrong pass, and running it again costs nothing.
"""

from flowtape._recorder.journal.model import Call, Run


def files_are_known(run: Run, since_attempt: int | None = None) -> bool:
    """Return whether snapshots saw the whole folder, in the latest attempt or since another."""
    attempts = run.attempts[(since_attempt or run.latest.number) - 1 :]
    codes = {notice.code for attempt in attempts for notice in attempt.notices}
    is_whole = run.files.scope in ("content", "versions")
    return is_whole and codes.isdisjoint(("snapshot-failed", "files-named-only"))


def why_run_again(run: Run, call: Call, result: Call) -> str | None:
    if run.latest.dry:
        return None
    if run.latest.started.settings.reuse == "content":
        return "--reuse content checks no files"
    start = result.all_tries[0].start_index
    if not (files_are_known(run, result.attempt) and run.files.covers(start)):
        return "the files are not all recorded"
    if result.value.get("timedOut") and _time_limits(run, call) != _time_limits(run, result):
        return "it timed out, and its time limits have changed"
    return None


def _time_limits(run: Run, call: Call) -> tuple[object, object]:
    options, settings = call.made.options, run.attempts[call.attempt - 1].started.settings
    return (
        options.get("timeoutMs") or settings.timeout * 1000,
        options.get("stallMs") or settings.idle_timeout * 1000,
    )
