"""The page's data for one call: what it was asked, what its agent did, and what came of it.

A reused call has no `work` of its own. The page shows that of the call that it came from.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import msgspec
from msgspec import UNSET, Struct
from msgspec.structs import replace

from flowtape._exporters.page.source import Json, Patch, Source, Text
from flowtape._recorder.journal.model import Attempt, Call
from flowtape._recorder.journal.views.call_files import files_of
from flowtape._recorder.journal.views.call_report import TryReport, describe


class _Turn(Struct, frozen=True, gc=False):
    role: str
    # A tool's name, and the fields of its input. Any other turn is one part without a name.
    name: str
    parts: list[tuple[str, Text]]


def calls_data(source: Source, calls: Sequence[Call], most: int | None = None) -> Iterator[Json]:
    """`most` is the number of characters after which a prompt and a result are cut."""
    editors = [call for call in calls if source.transcripts and _has_edits(source, call)]
    patches, numbers = source.patches_of(editors), {call.number for call in editors}
    for call in calls:
        yield _call_data(source, call, next(patches) if call.number in numbers else None, most)


def _has_edits(source: Source, call: Call) -> bool:
    files = None if call.origin else files_of(source.recording.run, call)
    return bool(files and files.changed)


def _call_data(source: Source, call: Call, patch: Patch | None, most: int | None) -> Json:
    report = describe(call, source.recording)
    options = {name: value for name, value in report.options.items() if name != "schema"}
    data: Json = {
        "dry": report.dry,
        "place": report.line and f"{report.script.rpartition('/')[2]}:{report.line}",
        "options": options and source.text(options),
        "schema": report.options.get("schema"),
        "model_asked": report.model_asked,
        "models_used": report.models_used,
        "cached": report.cached,
        "wrote": report.wrote,
        "unchecked": not report.files_checked,
        "files": report.files,
        "check": report.check,
        "worktree": report.worktree,
        "error": report.error,
    }
    if not call.origin:
        # Tries that go on with one conversation may share its transcript.
        last = {each.transcript: each for each in report.tries}
        data["work"] = {
            "prompt": _cut(source, Text(report.prompt), most),
            "result": _cut(source, source.text(report.result), most) if call.is_origin else None,
            "tries": [_try(source, each, last[each.transcript] is each) for each in report.tries],
            "patch": patch and _redacted(source, patch),
        }
    return {name: value for name, value in data.items() if value}


def matching_calls(source: Source, attempt: Attempt, text: str) -> list[int]:
    """Return the calls that have all of these words. An offline page does the same in source.js."""
    words = text.lower().split()

    def has_words(text: str) -> bool:
        lowered = text.lower()
        return all(word in lowered for word in words)

    texts = ((call, "\n".join(filter(None, _searched(source, call)))) for call in attempt.calls)
    # Redacting is slow, so only what would match is redacted.
    return [
        call.number for call, each in texts if has_words(each) and has_words(source.redact(each))
    ]


def _searched(source: Source, call: Call) -> Iterator[str | None]:
    report = describe(call, source.recording)
    yield from (f"#{call.number}", report.label, report.phase, report.prompt, *report.models_used)
    yield source.text(report.result).text if (call.origin or call).is_origin else None
    yield report.error.message if report.error else None
    yield from (each.path for each in report.files.changed) if report.files else ()
    for try_ in report.tries:
        yield try_.error.message if try_.error else None
        yield from (f"{tool.name} {tool.summary or ''}" for tool in try_.tools)
        for turn in _turns(source, try_) or ():
            yield from (turn.name, *(value.text for _, value in turn.parts))


def _cut(source: Source, value: Text, most: int | None) -> Text:
    if most is None or len(value.text) <= most:
        return value
    # The cut may split a secret.
    return replace(
        value, text=f"{source.redact(value.text)[:most]}… (`flowtape show` has the rest)"
    )


def _redacted(source: Source, patch: Patch) -> Patch:
    def shown(diff: str) -> str:
        # Git writes a binary file in an encoding that the redactor cannot see into.
        text = source.redact(re.sub(r"(?ms)^GIT binary patch$.*", "Binary file\n", diff))
        # The marks before its lines would keep a secret of several lines from being known.
        unmarked = re.sub(r"(?m)^[-+ ]", "", text)
        if source.redact(unmarked) == unmarked:
            return text
        return text.partition("\n")[0] + "\nLeft out, as it holds a secret\n"

    return replace(patch, text="".join(map(shown, re.split(r"(?m)^(?=diff --git )", patch.text))))


def _try(source: Source, try_: TryReport, with_turns: bool) -> Json:
    data = {
        "backend": try_.backend,
        "started_at": try_.started_at,
        "ended_at": try_.ended_at,
        "requests": [
            (
                usage.input_tokens,
                usage.cache_read_tokens,
                usage.output_tokens,
                usage.cost_usd,
                total,
            )
            for usage, total in ((source.priced(each), each.aggregated) for each in try_.requests)
        ],
        "tools": [(each.name, each.summary, each.state, each.writes) for each in try_.tools],
        "error": try_.error,
        "rejected": None if try_.rejected is UNSET else source.text(try_.rejected),
        "transcript": try_.transcript if with_turns else None,
        "turns": _turns(source, try_) if with_turns else None,
    }
    return {name: value for name, value in data.items() if value is not None}


def _turns(source: Source, try_: TryReport) -> list[_Turn] | None:
    if not (source.transcripts and try_.transcript):
        return None
    turns = source.turns_of(try_.transcript)
    return None if turns is None else [_turn(source, role, text) for role, text in turns]


def _turn(source: Source, role: str, text: str) -> _Turn:
    """A tool's turn is its name and its input as JSON, or else a command line."""
    name, _, given = text.partition(" ")
    if role == "tool" and given.startswith("{"):
        with suppress(msgspec.DecodeError, RecursionError):
            fields = msgspec.json.decode(given).items()
            return _Turn(role, name, [(field, source.text(value)) for field, value in fields])
    return _Turn(role, "", [("", Text(source.redact(text)))])
