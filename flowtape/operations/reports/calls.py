"""A run's calls in full, with their schemas and their agents' transcripts."""

from collections.abc import Collection
from typing import Any

import msgspec

from flowtape._recorder.backends.programs.transcripts import Transcript, read_transcript
from flowtape._recorder.journal.model import Attempt, Call
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.views.call_report import TryReport, describe, is_live, state_of


def choose_calls(recording: Recording, attempt: Attempt, statuses: Collection[str]) -> list[Call]:
    live = is_live(recording, attempt)
    return [call for call in attempt.calls if not statuses or state_of(call, live=live) in statuses]


def call_details(call: Call, recording: Recording) -> dict[str, Any]:
    report = describe(call, recording)
    tries = [
        msgspec.to_builtins(each) | {"transcript": _transcript_of(each, recording)}
        for each in report.tries
    ]
    options = recording.run.options_of(call)
    return msgspec.structs.asdict(report) | {"options": options, "tries": tries}


def transcripts_of(call: Call, recording: Recording) -> list[Transcript | None]:
    return [_transcript_of(each, recording) for each in describe(call, recording).tries]


def _transcript_of(try_: TryReport, recording: Recording) -> Transcript | None:
    return read_transcript(recording.path, try_.transcript) if try_.transcript else None
