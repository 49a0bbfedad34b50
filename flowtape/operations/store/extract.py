"""Writes a run's script, args, result and calls as plain files, into a new folder.

A file's name takes nothing from the run but letters and digits, since the run may be a stranger's.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt, Call
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage import files
from flowtape._recorder.journal.views.call_report import describe
from flowtape._recorder.script.source import suffix_of
from flowtape._recorder.text import file_word
from flowtape._recorder.values import well_formed
from flowtape.operations import lookup
from flowtape.operations.new_files import draft_in


class Extracted(Struct, frozen=True, kw_only=True):
    run_id: str
    attempt: int
    folder: str
    calls: int
    # Relative to the folder.
    files: list[str]


def extract(
    context: Context, reference: lookup.Reference, folder: lookup.Reference, attempt: int | None
) -> Extracted:
    recording, target = lookup.open_run(context, reference), context.path(folder)
    chosen = recording.run.attempt(attempt)
    try:
        lookup.require_unused(context, target, recording)
        written = _write(target, _contents(recording, chosen))
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}. Name another.") from None
    return Extracted(
        run_id=recording.run.id,
        attempt=chosen.number,
        folder=well_formed(str(target)),
        calls=len(chosen.calls),
        files=written,
    )


def _contents(recording: Recording, attempt: Attempt) -> Iterator[tuple[str, str]]:
    sources, started = recording.run.sources, attempt.started
    if text := sources[started.script.source]:
        yield f"script{suffix_of(started.script)}", text
    children = {each.source: each for each in attempt.children.values()}
    for number, child in enumerate(children.values(), 1):
        yield (
            f"children/{_numbered(number, 1, child.name)}{suffix_of(child)}",
            sources[child.source],
        )
    yield "args.json", _json(ev.present(started.args))
    yield "result.json", _json(attempt.result)
    digits = max(3, len(str(len(attempt.calls))))
    for call in attempt.calls:
        folder = f"calls/{_numbered(call.number, digits, call.made.label or '')}"
        yield from ((f"{folder}/{name}", text) for name, text in _of_call(call, recording))


def _of_call(call: Call, recording: Recording) -> Iterator[tuple[str, str]]:
    yield "prompt.txt", call.prompt
    if call.error:
        yield "error.txt", f"{call.error.message}\n"
    elif isinstance(call.value, str):
        yield "result.txt", call.value
    elif call.answer:
        yield "result.json", _json(call.value)
    report = describe(call, recording)
    facts = {name: getattr(report, name) for name in ("call", "label", "phase", "state", "usage")}
    yield "call.json", _json(facts | {"options": recording.run.options_of(call)})


def _numbered(number: int, digits: int, name: str) -> str:
    return f"{number:0{digits}}-{file_word(name)}".removesuffix("-")


def _json(value: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=2).decode() + "\n"


def _write(folder: Path, contents: Iterator[tuple[str, str]]) -> list[str]:
    """A failure leaves no part of the files. Like the journal, they are the user's alone."""
    written = []
    with draft_in(folder) as draft:
        files.make_folder(draft / "calls")
        for name, text in contents:
            files.make_folder((draft / name).parent)
            with open(draft / name, "xb", opener=files.private) as file:
                file.write(text.encode(errors="replace"))
            written.append(name)
    return written
