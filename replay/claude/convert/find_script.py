"""Finds the script, key scheme and order under which a launch's files make sense.

A script or a child that the files lack is taken from the disk, where the keys must confirm it.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from flowtape._recorder.account import user_of
from flowtape._recorder.context import Context
from flowtape._recorder.errors import ScriptError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.stored import loaded
from flowtape._recorder.project import claude_home
from flowtape._recorder.script.children import failure_of, find_child
from flowtape._recorder.script.host import DEATHS
from flowtape._recorder.script.options import malformed
from flowtape._recorder.script.saved import SavedWorkflows
from flowtape._recorder.script.source import InvalidScript, Script, parse_script
from flowtape._recorder.values import well_formed
from flowtape._replay.claude.convert import engine_messages
from flowtape._replay.claude.convert.keys import NEWEST_KNOWN, drive_keyed, schemes_for
from flowtape._replay.claude.convert.match_calls import CacheOrder, CallMatcher, Trace
from flowtape._replay.claude.files.model import (
    KEY_PREFIX,
    ClientCall,
    ClientLaunch,
    Omission,
    version_of,
)
from flowtape._replay.claude.files.resumes import MAY_BE_SEVERAL, may_be_several
from flowtape._replay.claude.files.transcripts import is_prompt

MISSING_SCRIPT, MISSING_ARGS, MISSING_CHILD = "missing-script", "missing-args", "missing-child"
# The codes are stored in journals. "parted": the script's calls part from those in the files.
CALLS_DIFFER, UNCONFIRMED = "parted", "unconfirmed"
_SUPPLY = (
    "Put it beside Claude Code's journal.jsonl as a .js file, or give it to `flowtape replay` or"
    " `flowtape resume` with --script."
)
# The first client that is known to give null for a thunk that throws before it has awaited.
FIRST_TO_CATCH = (2, 1, 220)
# What a script can learn from Claude Code, and from no recording.
_UNRECORDED = re.compile(r"\bbudget\s*\.\s*(?:spent|total)\b|\b(?:Intl|Temporal)\s*\.\s*\w+")


class SourceFinder:
    """Finds the files that a launch read, where they are now."""

    def __init__(self, launch: ClientLaunch, context: Context, *, here_only: bool = False) -> None:
        self.folders = [context.cwd] if here_only else launch.folders(context.cwd)
        self.environment = dict(context.environment)
        if launch.home:
            self.environment["CLAUDE_CONFIG_DIR"] = str(launch.home)
        # The files name no user, but those in a user's own folder are theirs.
        is_own = launch.home == claude_home(context.environment).resolve()
        self.user = user_of(context.environment) if is_own else None
        self._stored = launch.children
        self._children = {target: c.script for target, c in self._stored.items() if c.confirmed}

    def child(self, asked: ev.ChildAsked) -> Script:
        target = (asked.name, asked.path)
        if target not in self._children:
            self._children[target] = self._find_child(asked)
        return self._children[target]

    def _find_child(self, asked: ev.ChildAsked) -> Script:
        errors = []
        for folder in self.folders:
            try:
                # Only JavaScript is taken, and Claude Code put the project's first.
                saved = SavedWorkflows(cwd=folder, environment=self.environment, trusted=True)
                return find_child(asked, saved, "javascript")
            except ScriptError as error:
                errors.append(failure_of(asked, error).message)
        if stored := self._stored.get((asked.name, asked.path)):
            return stored.script
        # The list of other workflows is of this machine today, and so no part of the recording.
        raise ScriptError(errors[0].partition(" Available: ")[0])


def as_script(text: str, launch: ClientLaunch) -> Script:
    """Read a recorded text as its file would be read."""
    text = re.sub("\r\n?", "\n", well_formed(text).removeprefix("\ufeff"))
    return parse_script(text, launch.script_path or "workflow.js", "javascript")


async def trace_launch(
    launch: ClientLaunch, earlier: Sequence[ClientCall], sources: SourceFinder, last_delivery: int
) -> tuple[Trace, list[Omission]]:
    """Return the run of the script that fits the files best, and what stands in its way."""
    trace, omissions = await _trace_or_guess(launch, earlier, sources, last_delivery)
    if not trace.followed and (may_be_several(launch) or _may_be_misread(launch, trace)):
        omissions.append(MAY_BE_SEVERAL)
    return trace, omissions


def _may_be_misread(launch: ClientLaunch, trace: Trace) -> bool:
    """Whether the script may be right, and the place where its launch begins wrongly inferred."""
    calls = sum(isinstance(step, ev.CallMade) for step in trace.steps)
    is_confirmed = not trace.unkeyed and 0 < calls == len(trace.client_calls)
    return not launch.task and trace.script is not None and (launch.resumed or is_confirmed)


async def _trace_or_guess(
    launch: ClientLaunch, earlier: Sequence[ClientCall], sources: SourceFinder, last_delivery: int
) -> tuple[Trace, list[Omission]]:
    if launch.script is None:
        return await _guess(launch, earlier, sources, last_delivery)
    try:
        trace = await _best_trace(
            launch, as_script(launch.script, launch), earlier, sources, last_delivery
        )
    except ScriptError as error:
        problem = error.failure.message if isinstance(error, InvalidScript) else error
        message = f"flowtape cannot run the recorded script: {problem}. {_SUPPLY}"
        return Trace(), [Omission(MISSING_SCRIPT, message, "script")]
    return trace, [] if reproduces(launch, trace) else list(_omissions_in(launch, trace))


async def _guess(
    launch: ClientLaunch, earlier: Sequence[ClientCall], sources: SourceFinder, last_delivery: int
) -> tuple[Trace, list[Omission]]:
    traces = []
    for guess in launch.guesses:
        with suppress(ScriptError):
            trace = await _best_trace(
                launch, as_script(guess, launch), earlier, sources, last_delivery
            )
            if trace.client_calls and not trace.unkeyed and reproduces(launch, trace):
                return trace, []
            traces.append(trace)
    for trace in traces:
        # Without these, not even the right script could be confirmed.
        omissions = list(_omissions_in(launch, trace))
        if any(omission.code in (MISSING_ARGS, MISSING_CHILD) for omission in omissions):
            return trace, omissions
    # Another version of the script still tells the options of the calls whose keys it gives.
    best = max(traces, key=lambda each: len(each.client_calls) - len(each.unkeyed), default=Trace())
    unkeyed = {call.call for call in best.unkeyed}
    confirmed = {
        call: client_call
        for call, client_call in best.client_calls.items()
        if client_call.key and call not in unkeyed
    }
    place = f" It was launched from {launch.script_path}." if launch.script_path else ""
    message = f"The files do not hold the script.{place} {_SUPPLY}"
    return Trace(None, best.steps, 0, confirmed), [Omission(MISSING_SCRIPT, message, "script")]


async def _best_trace(
    launch: ClientLaunch,
    script: Script,
    earlier: Sequence[ClientCall],
    sources: SourceFinder,
    last_delivery: int,
) -> Trace:
    orders: list[CacheOrder] = ["recorded", "asked"] if earlier else ["asked"]
    traces = []
    for scheme in schemes_for(launch.version):
        for order in orders:
            matcher = CallMatcher(
                launch, script, earlier, (scheme, order), sources.child, last_delivery
            )
            await drive_keyed(script, launch.args, scheme, matcher.cached_salts, matcher)
            traces.append(trace := matcher.trace)
            if reproduces(launch, trace) and not trace.unkeyed:
                return trace
            # Trying again would only take as long again.
            if isinstance(trace.outcome, ev.Threw) and trace.outcome.error.kind in DEATHS:
                return trace
    return max(
        traces,
        key=lambda t: (t.followed, reproduces(launch, t), len(t.client_calls) - len(t.unkeyed)),
    )


def _agrees(launch: ClientLaunch, trace: Trace) -> bool:
    return launch.outcome is None or engine_messages.same_outcome(launch.outcome, trace.outcome)


def reproduces(launch: ClientLaunch, trace: Trace) -> bool:
    """Whether the script did all that the files say, and nothing else."""
    if not (trace.followed and _agrees(launch, trace)):
        return False
    if (trace.lost_children and launch.outcome is None) or unconfirmed(launch, trace):
        return False
    for call in (step for step in trace.steps if isinstance(step, ev.CallMade)):
        client_call = trace.client_calls.get(call.call)
        if (
            client_call
            and client_call.prompt is not None
            and not is_prompt(client_call.prompt, call)
        ):
            return False
    logs, whole = launch.logs, launch.finished
    return logs is None or not engine_messages.first_log_difference(logs, trace.logs, whole=whole)


def unconfirmed(launch: ClientLaunch, trace: Trace) -> set[int]:
    """Return the calls whose options only code from outside the files vouches for, and no key."""
    unkeyed, calls = trace.unkeyed, len(trace.client_calls)
    if not unkeyed:
        return set()
    has_prefix = any(
        (client_call.key or "").startswith(KEY_PREFIX) for client_call in launch.client_calls
    )
    should_fit = has_prefix and version_of(launch.version) <= NEWEST_KNOWN
    # A recorded script's own first call has the right options, so there the scheme is at fault.
    is_scheme_known = len(unkeyed) < calls or (should_fit and (launch.supplied or unkeyed[0].child))
    # Other options would have changed the later keys too.
    is_one_damaged = len(unkeyed) == 1 and unkeyed[0].call < calls and not launch.supplied
    if not is_scheme_known or is_one_damaged:
        return set()
    return {call.call for call in unkeyed if launch.supplied or call.child}


def _was_ended_by_a_thunk(launch: ClientLaunch, trace: Trace) -> bool:
    if not (isinstance(launch.outcome, ev.Threw) and version_of(launch.version) < FIRST_TO_CATCH):
        return False
    error = launch.outcome.error.message.split("Error: ", 1)[-1]
    caught = (step.text for step in trace.steps if isinstance(step, ev.Logged) and step.swallowed)
    return any(engine_messages.same_text(error, text.partition(" failed: ")[2]) for text in caught)


def _is_refused(options: dict[str, Any]) -> bool:
    return bool(malformed(options)) or isinstance(options.get("disallowedTools"), str)


def _omissions_in(launch: ClientLaunch, trace: Trace) -> Iterator[Omission]:
    """Yield each reason, other than a changed recording, why the script may have gone astray."""
    for name in dict.fromkeys(trace.lost_children):
        message = (
            f"Claude Code does not record child workflows, and {name!r} was not found. Supply it:"
            " run flowtape in the project whose .claude/workflows or folder holds it."
        )
        yield Omission(MISSING_CHILD, message, f"child workflow {name}")
    children = [s.script for s in trace.steps if not isinstance(s, ev.Tagged) and s.script]
    if launch.supplied and trace.followed and unconfirmed(launch, trace):
        message = "The keys do not confirm this script: its options or its fan-outs may differ."
        yield Omission(UNCONFIRMED, message)
    elif children and (not trace.followed or unconfirmed(launch, trace)):
        paths = ", ".join(dict.fromkeys(child.ref.path for child in children))
        message = f"The keys do not confirm {paths}. Supply the child workflow as it was."
        yield Omission(UNCONFIRMED, message, "child workflow")
    body = "\n".join(script.body for script in (trace.script, *children) if script)
    if not launch.args_known and re.search(r"\bargs\b", body):
        message = (
            "The files do not hold the args. Put the run file or the main transcript beside the"
            " journal."
        )
        yield Omission(MISSING_ARGS, message, "args")
    if found := _UNRECORDED.search(body):
        yield Omission("unrepeatable", f"The script reads {found[0]}, which was not recorded.")
    if trace.raced:
        yield Omission("unrepeatable", "A timer raced a call, and the files do not say which won.")
    if _was_ended_by_a_thunk(launch, trace):
        yield Omission(
            "unrepeatable", "This client let a thunk's error end the run; later ones go on."
        )
    options = (step.options for step in trace.steps if isinstance(step, ev.CallMade))
    if not trace.followed and any(map(_is_refused, options)):
        message = "A call has a malformed option. Claude Code refuses those and records nothing."
        yield Omission("unrepeatable", message)
    prompts = (loaded(s.prompt) for s in trace.steps if isinstance(s, ev.CallMade))
    if not trace.followed and any(map(engine_messages.has_our_wording, prompts)):
        yield Omission("unrepeatable", "A prompt quotes an error whose wording was not recorded.")
    if not trace.followed:
        message = (
            "The script does not make the recorded calls; the rest are as the files show them."
        )
        yield Omission(CALLS_DIFFER, message)
