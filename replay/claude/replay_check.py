"""How an imported attempt is held to its replay.

Claude Code records no order for its log lines and words errors its own way. And a difference shows
that a recording was changed only if the files hold all that the script depended on.
"""

from flowtape._recorder.context import Context
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt, Run
from flowtape._recorder.journal.stored import whole
from flowtape._recorder.script.source import Script
from flowtape._replay.claude.convert import engine_messages
from flowtape._replay.claude.convert.events import has_only_previews
from flowtape._replay.claude.convert.find_script import CALLS_DIFFER, UNCONFIRMED
from flowtape._replay.claude.convert.reread import reread
from flowtape._replay.claude.files.run_file import CONTRADICTION
from flowtape._replay.compare.divergence import Divergence, DivergenceReporter, replay_key

# These notices name nothing that is missing, so they cannot explain a difference.
_NOT_OMISSIONS = (CALLS_DIFFER, CONTRADICTION, "missing-transcript", "unused-file")
# Without a recorded ending to agree with, a replay of what is left of these proves little.
_BROKEN = ("unreadable-lines", "unreadable-run-file")


def omissions_of(attempt: Attempt) -> list[str]:
    """Return what the files lack that could explain a difference, each with what to supply."""
    launch = attempt.started.launch
    if launch is None or launch.reproduced:
        return []
    return [notice.message for notice in attempt.notices if notice.code not in _NOT_OMISSIONS]


def cannot_start(run: Run, attempt: Attempt, script: Script | None) -> bool:
    return has_only_previews(attempt) or not (script or run.sources[attempt.started.script.source])


async def with_script(
    run: Run, attempt: Attempt, script: Script, context: Context
) -> tuple[Run, Attempt]:
    """Return the attempt as this script makes it, in a copy of the run."""
    if attempt.started.launch and attempt.started.launch.reproduced:
        return run, attempt
    copy, _ = await reread(run, attempt, script, attempt.started.args, context)
    return copy, copy.latest


def last_difference(
    attempt: Attempt, issued: list[ev.Command], divergences: DivergenceReporter
) -> Divergence | None:
    """Compare all but the calls' prompts and options, which a replay has compared on its way."""
    outcome = next((c for c in issued[-1:] if isinstance(c, ev.Returned | ev.Threw)), None)
    if attempt.outcome and not engine_messages.same_outcome(attempt.outcome, outcome):
        return divergences.describe(attempt.outcome, outcome)
    calls = (command for command in issued if isinstance(command, ev.CallMade))
    for recorded, came in zip(attempt.calls, calls, strict=False):
        if recorded.made.line and replay_key(recorded.made) != replay_key(came):
            return divergences.describe(whole(recorded.made), came)
    if attempt.started.launch and attempt.started.launch.logs:
        theirs = [line.text for line in attempt.logs]
        ours = [command.text for command in issued if isinstance(command, ev.Logged)]
        if lines := engine_messages.first_log_difference(
            theirs, ours, whole=attempt.outcome is not None
        ):
            return divergences.describe(*(None if t is None else ev.Logged(text=t) for t in lines))
    return None


def judge(
    attempt: Attempt, divergence: Divergence | None, *, own_script: bool
) -> tuple[Divergence | None, str | None]:
    """Return the divergence that stands, or else why nothing can be said."""
    launch = attempt.started.launch
    is_confirmed = all(notice.code != UNCONFIRMED for notice in attempt.notices)
    if divergence is None and launch and launch.followed and is_confirmed:
        conflict = next((n for n in attempt.notices if n.code == CONTRADICTION), None)
        if conflict and own_script:
            fields = {"call": None, "recorded": None, "actual": None}
            return Divergence(kind=CONTRADICTION, message=conflict.message, **fields), None
        broken = (n.message for n in attempt.notices if n.code in _BROKEN)
        return None, None if attempt.outcome else next(broken, None)
    if omissions := omissions_of(attempt):
        return None, " ".join(omissions)
    if divergence is None:
        return None, "The script stops short of the recorded ending. Supply the whole journal."
    was, came = divergence.recorded, divergence.actual
    if (
        divergence.kind == "return"
        and was != came
        and engine_messages.same_but_for_wording(was, came)
    ):
        return None, "The result quotes an error that Claude Code words differently."
    return divergence, None
