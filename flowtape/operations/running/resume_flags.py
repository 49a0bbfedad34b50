"""Which flags would get a resume further than the last attempt got."""

import math
import re
import shlex
from itertools import islice

from flowtape._recorder.backends import BACKENDS
from flowtape._recorder.engine.caps import UNMETERED, UNPRICED, Caps
from flowtape._recorder.journal.model import Attempt, Run
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.views.summary import Summary
from flowtape._recorder.permissions import MODES, NOT_ALLOWED, Mode, may_execute, rule_for
from flowtape._recorder.script.options import malformed_command

_EDIT_TOOLS = {"Edit", "MultiEdit", "Write", "NotebookEdit", "apply_patch"}
# A command that a rule can name whole. Any other character may end the rule, or widen it.
_PLAIN_COMMAND = re.compile(r"[\w ./=:@+-]{1,100}")
# The kinds of pause that a cap makes.
CAP_KINDS = ("max_agents", "max_tokens", "max_cost", UNPRICED, UNMETERED)


def flags_for(recording: Recording, summary: Summary) -> list[str] | None:
    """Return None if a tool was denied, and no flag can be named that allows just that."""
    attempt = recording.run.latest
    error = attempt.ended and attempt.ended.error
    if summary.dry and summary.status == "completed":
        earlier = (each for each in reversed(recording.run.attempts) if not each.dry)
        last = next(earlier, None)
        name = last.started.settings.backend if last else None
        # Someone else's recording must not get to suggest another package's code.
        is_fit = last and (last.made_here or name in BACKENDS)
        return ["--backend", name if name and is_fit else "claude"]
    kind = error.kind if error else None
    if kind in CAP_KINDS:
        return [word for pair in _higher_caps(recording.run, kind).items() for word in pair]
    if kind == NOT_ALLOWED:
        return _allowing(attempt)
    if kind == "trust":
        return ["--trust"]
    if any(failed.kind == "denied" for failed in summary.failures):
        return _granting(attempt) if summary.status == "degraded" else []
    # A run that another client made has no backend of its own.
    return ["--backend", "claude"] if attempt.imported else []


def _higher_caps(run: Run, kind: str) -> dict[str, str]:
    """Raise every cap that is used up, and not only the one that was noticed first."""
    settings, spent, caps = run.latest.started.settings, Caps(run).spent, {}
    calls = sum(
        call.live and call.is_agent
        for each in run.own_attempts
        if not each.dry
        for call in each.calls
    )
    if kind == "max_agents" or calls >= settings.max_agents:
        caps["--max-agents"] = f"{_doubled(max(settings.max_agents, calls, 5)):.0f}"
    if kind == UNMETERED:
        # Without usage, only calls can be capped.
        limits = {"--max-cost": settings.max_cost, "--max-tokens": settings.max_tokens}
        limits["--budget"] = settings.budget
        return caps | {flag: "none" for flag, limit in limits.items() if limit is not None}
    if kind == UNPRICED:
        caps["--max-cost"] = "none"
        caps["--max-tokens"] = f"{settings.max_tokens or _doubled(max(spent.tokens, 50_000)):.0f}"
    elif settings.max_cost is not None and spent.priced_usd >= settings.max_cost:
        caps["--max-cost"] = f"{_doubled(max(spent.priced_usd, 0.005)):.2f}".removesuffix(".00")
    if settings.max_tokens is not None and spent.tokens >= settings.max_tokens:
        caps["--max-tokens"] = f"{_doubled(max(spent.tokens, 500)):.0f}"
    return caps


def _doubled(amount: float) -> float:
    """Return twice as much, rounded up to two digits."""
    step = 10.0 ** (math.floor(math.log10(2 * amount)) - 1)
    return math.ceil(round(2 * amount / step, 6)) * step


def _allowing(attempt: Attempt) -> list[str]:
    """The flag takes the place of the run's rules, so those are given again."""
    settings = attempt.started.settings
    calls = (call for call in attempt.calls if call.is_command and not call.answer)
    commands = (call.prompt for call in calls if not malformed_command(call.prompt))
    refused = (rule_for(each) for each in commands if not may_execute(shlex.split(each), settings))
    rules = dict.fromkeys([*settings.allow_exec, *islice(refused, 10)])
    return [word for rule in rules for word in ("--allow-exec", rule)]


def _granting(attempt: Attempt) -> list[str] | None:
    """Return the narrowest flags that allow what was denied, if that can be worked out."""
    settings = attempt.started.settings
    # No flag widens a readOnly call.
    calls = (call for call in attempt.calls if not (call.sealed or call.read_only))
    denied = [tool for call in calls for tool in call.denied]
    mode = MODES.get(settings.permission_mode or "read-only", Mode.EVERYTHING)
    flags = ["--backend", "claude"] if attempt.imported else []
    if mode < Mode.EDIT and any(
        tool.name in _EDIT_TOOLS or settings.backend == "codex" for tool in denied
    ):
        return [*flags, "--permission-mode", "acceptEdits"]
    rules = dict.fromkeys(settings.allow_tools)
    for tool in denied:
        if tool.name == "Bash" and _PLAIN_COMMAND.fullmatch(tool.summary or ""):
            rules[f"Bash({tool.summary})"] = None
        elif tool.name not in {"Bash", *_EDIT_TOOLS} and re.fullmatch(r"[\w-]+", tool.name):
            rules[tool.name] = None
    if settings.backend == "codex" or len(rules) == len(settings.allow_tools):
        return None
    return [*flags, "--allow-tools", ",".join(rules)]
