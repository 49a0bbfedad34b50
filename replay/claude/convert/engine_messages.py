"""Tells a real difference from one that is only the wording of an engine or of a client.

Claude Code runs scripts on JavaScriptCore and flowtape on QuickJS, which word their errors
differently. Where one of our texts holds such a message, only what comes before it must agree.
"""

import re
from collections import Counter
from typing import Any

import msgspec

from flowtape._recorder.journal import events as ev
from flowtape._recorder.redaction import HIDDEN
from flowtape._replay.claude.files.model import UNEXPLAINED

# Claude Code keeps no more.
MOST_LOG_LINES = 1000

_OUR_MESSAGES = re.compile(
    r"(?:\b\w*Error: )?(?:"
    + "|".join(
        (
            re.escape(UNEXPLAINED),
            r"cannot (?:read|set) property",
            r"[Cc]annot convert",
            r"(?:(?<![\w$.])[\w$.]+ is )?not an? (?:function|constructor|object)",
            r"'?(?<![\w$])[\w$]+'? is (?:not defined|not initialized|read-only)",
            r"value is not iterable",
            r"[Uu]nexpected (?:token|end of|data at)",
            r"[Ee]xpect(?:ed|ing) (?:'|property name|double-quoted)",
            r"Bad (?:control|escaped) character|Unterminated string",
            r"invalid (?:array length|repeat count|'in' operand|'instanceof')",
            r"circular reference|empty array|Maximum call stack|Date value is NaN",
            r"(?:new )?(?:Date|Date\.now|Math\.random)\(\) is not available",
            r"(?:parallel|pipeline|workflow)\(\) takes ",
            r"A (?:child )?workflow cannot |The workflow's result is not JSON",
            r"No saved workflow has|Cannot read the script|workflow\(\) cannot be called from",
            r"workflow\([^\n]{0,300}\): (?:no workflow with that name|Workflow script file not)",
            re.escape(HIDDEN),
            r"invalid (?:number of digits|BigInt)|expecting hex digit|    at \S",
            # The run file words these otherwise than the errors that the script got.
            r"stalled — |agent\(\{\w+\}\)|Workflow agent\(\) call cap",
        )
    )
    + ")"
)
# Lines that a client writes itself, perhaps after the name of a child workflow.
_CLIENT_LINE = re.compile(
    r"(?:\[[^\n]*?\] )?(?:(?:parallel|pipeline)(?:\[\d+\] failed: |: \d+ slots? )|▸ |Resume[: ]"
    r"|a timer's callback failed: )|\[.{0,200}?\] (?:failed: |stalled|throttled)|\[stall\] ",
    re.DOTALL,
)
# Whatever else a client has to say of an agent starts with the agent's label.
_ABOUT_AN_AGENT = re.compile(r"\[(?!warn\]|error\]).{0,200}?\] ")
_PLACEHOLDER = re.compile(r"\[(?:object\b|function\]|bigint\])|\w{3} \w{3} \d\d \d{4} ")
_OBJECT = re.compile(r'[\[{"\d-]|\w*Error\b')


def has_our_wording(text: str) -> bool:
    return _OUR_MESSAGES.search(text) is not None


def same_text(theirs: str, ours: str) -> bool:
    if theirs == ours:
        return True
    # A recorded error is redacted, and the script's own is not.
    if HIDDEN in theirs and ours.startswith(theirs.partition(HIDDEN)[0]):
        return True
    message = _OUR_MESSAGES.search(ours[:10_000])
    return message is not None and theirs.startswith(ours[: message.start()])


def same_but_for_wording(theirs: Any, ours: Any) -> bool:
    if isinstance(theirs, str) and isinstance(ours, str):
        return same_text(theirs, ours)
    if isinstance(theirs, dict) and isinstance(ours, dict):
        theirs, ours = [*theirs, *theirs.values()], [*ours, *ours.values()]
    if isinstance(theirs, list) and isinstance(ours, list):
        return len(theirs) == len(ours) and all(map(same_but_for_wording, theirs, ours))
    return bool(theirs == ours)


def same_outcome(theirs: ev.Returned | ev.Threw, ours: ev.Returned | ev.Threw | None) -> bool:
    if isinstance(theirs, ev.Threw) and isinstance(ours, ev.Threw):
        if ours.error.kind != "script":
            return False
        # A client may put the name of an error class before a value that was thrown bare.
        was, came = (re.sub(r"^\w*Error: ", "", each.error.message) for each in (theirs, ours))
        return same_text(was, came) or came.startswith(("{", "["))
    if isinstance(theirs, ev.Returned) and isinstance(ours, ev.Returned):
        encode = msgspec.json.encode
        return encode(ev.present(theirs.value)) == encode(ev.present(ours.value))
    return False


def first_log_difference(
    theirs: list[str], ours: list[str], *, whole: bool
) -> tuple[str | None, str | None] | None:
    """Return a line of the script's own that each side has and the other lacks, if either does.

    Order is not compared: lines of parallel branches interleave as each engine pleases. Unless the
    record is `whole`, lines that only we have may have come after it was taken.
    """
    whole = whole and len(theirs) < MOST_LOG_LINES
    was, came = (Counter(t for t in side if not _CLIENT_LINE.match(t)) for side in (theirs, ours))
    lacking, extra = list((was - came).elements()), list((came - was).elements())
    extra = extra[: 2 * MOST_LOG_LINES]
    for line in lacking[:MOST_LOG_LINES]:
        twin = next((each for each in extra if _same_line(line, each)), None)
        if twin is not None:
            extra.remove(twin)
        elif not _ABOUT_AN_AGENT.match(line):
            return line, next(iter(extra), None)
    return (None, extra[0]) if extra and whole else None


def _same_line(theirs: str, ours: str) -> bool:
    # Claude Code prints a placeholder for most objects, where flowtape prints what they hold.
    found = _PLACEHOLDER.search(theirs)
    if found and ours.startswith(theirs[: found.start()]) and _OBJECT.match(ours, found.start()):
        return True
    # A very long line loses its middle or its end.
    if len(ours) > len(theirs) > 2000:
        return ours.startswith(theirs[:1000])
    # Its console prints nothing for undefined.
    return same_text(theirs, ours) or theirs == ours.replace("undefined", "")
