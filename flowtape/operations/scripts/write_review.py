"""What a model is told when it writes a workflow, and the verdict on what it answers.

Its script is a stranger's. It is only ever JavaScript, which reaches nothing but its host, and it
is run only on placeholders.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import UNSET, Struct

from flowtape._recorder.check.check import check
from flowtape._recorder.context import Context
from flowtape._recorder.errors import ScriptError
from flowtape._recorder.script.source import InvalidScript, Script, parse_script, source_line
from flowtape._recorder.text import clip
from flowtape.operations.running.dry_run import DryRun, dry_run

FILE = "workflow.js"
SKILL = Path(__file__).parents[2] / "plugin/skills/flowtape/SKILL.md"
DIALECT = "## The dialect"
# A script chooses its errors' words and number, and each repair pays for them.
MOST_PROBLEMS, LONGEST_PROBLEM, LONGEST_ARGS = 10, 1000, 4000

_META = re.compile(r"^[ \t]*export\s+const\s+meta\b", re.MULTILINE)
_FENCE = re.compile(r"^ {0,3}(?:`{3,}|~{3,})[^`\n]*$", re.MULTILINE)


class Draft(Struct, frozen=True, kw_only=True):
    """A script that passed has its `counted` calls, and no `problems`."""

    script: str
    problems: list[str] = []
    # What `check` doubts, and would not stop a run for.
    warnings: list[str] = []
    counted: DryRun | None = None


def brief_for(task: str, most_calls: int | None, args: Any, *, has_tools: bool) -> str:
    _, heading, rest = SKILL.read_text(encoding="utf-8").partition(DIALECT)
    rules = [
        "Answer with the script as plain text, and nothing else. Do not do the task yourself.",
        "It is tried on placeholder answers first, and must return without an error there too.",
        f"Aim at fewer than {most_calls} agent() calls in all."
        if most_calls
        else "Use as many agent() calls as the task needs.",
        "It is run without `args`, so give each one that it reads a default."
        if args is UNSET
        else f"Its `args` are: {clip(msgspec.json.encode(args).decode(), LONGEST_ARGS)}",
    ]
    if not has_tools:
        rules.append("Its agents have no tools: they see no files, so it cannot have `needs`.")
    listed = "\n".join(f"- {rule}" for rule in rules)
    dialect = heading + rest.partition("\n## ")[0].rstrip()
    return f"Write a flowtape workflow.\n\n{dialect}\n\n# Rules\n\n{listed}\n\n# The task\n\n{task}"


async def judge(
    context: Context, answer: str, args: Any, settings: Mapping[str, Any], *, has_tools: bool
) -> Draft:
    text = script_in(answer)
    script: Script | None = None
    try:
        findings = check(script := parse_script(text, FILE, "javascript"))
    except InvalidScript as refused:
        findings = check(refused)
    except ScriptError as error:
        return Draft(script=text, problems=[str(error)])
    found: dict[str, list[str]] = {"error": [], "warning": []}
    for each in findings:
        line = source_line(text, each.line).strip()[:200]
        found[each.severity].append(f"{FILE}:{each.line}:{each.column}: {each.message}\n  {line}")
    problems, counted = found["error"], None
    if script and not has_tools and script.meta.get("needs"):
        problems.append("meta.needs asks for tools, and the agents of this run have none.")
    if not problems:
        counted = await dry_run(context, script or text, args, settings)
        problems = [f"In the dry run: {e}" for e in (counted.error, *counted.problems) if e]
    problems = [clip(each, LONGEST_PROBLEM) for each in problems[:MOST_PROBLEMS]]
    passed = None if problems else counted
    return Draft(script=text, problems=problems, warnings=found["warning"], counted=passed)


def script_in(answer: str) -> str:
    """Return the script in an answer, which may have words around it, and a fence."""
    answer = answer.removeprefix("\ufeff").replace("\r\n", "\n")
    meta, fences = _META.search(answer), list(_FENCE.finditer(answer))
    if before := [each for each in fences if not meta or each.start() < meta.start()]:
        start = before[-1 if meta else 0].end()
        # A prompt in the script may hold a fence of its own.
        ends = [each.start() for each in fences if each.start() > start][:20]
        texts = [answer[start:end] for end in ends] or [answer[start:]]
    else:
        texts = [answer, answer[meta.start() :]] if meta else [answer]
    texts = [text.strip() + "\n" for text in texts]
    likeliest = texts[0 if before else -1]
    return next(filter(_parses, texts), likeliest) if texts[1:] else likeliest


def _parses(text: str) -> bool:
    with suppress(ScriptError):
        return not any(
            each.code == "syntax" for each in check(parse_script(text, FILE, "javascript"))
        )
    return False
