"""Whatever is done to a recording, reading it ends in a run or in an error for people."""

import asyncio
import json
import random

import pytest
from msgspec.structs import replace

from flowtape._recorder.context import Context
from flowtape._recorder.errors import FlowtapeError
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage.reader import read
from flowtape._replay.claude.files.find import find
from flowtape._replay.claude.files.read import gather
from flowtape._replay.claude.importer import import_run
from flowtape._replay.claude.key_audit import check_keys
from tests.support.damage import with_odd_value
from tests.support.recordings import audit, open_run, replay

NAMES = ("resumed", "failures-resumed", "v220-failures-resumed", "nested", "killed-and-resumed")


def damage(path, chance):
    content = path.read_bytes()
    lines = content.splitlines(keepends=True) or [b"{}"]
    at, cut = chance.randrange(len(lines)), chance.randrange(len(content) + 1)
    match chance.choice(["remove", "cut", "byte", "drop", "repeat", "move", *["value"] * 6]):
        case "remove":
            return path.unlink()
        case "cut":
            lines = [content[:cut]]
        case "byte":
            lines = [content[:cut], chance.randbytes(1), content[cut + 1 :]]
        case "drop":
            del lines[at]
        case "repeat":
            lines.insert(chance.randrange(len(lines)), lines[at])
        case "move":
            lines.insert(chance.randrange(len(lines)), lines.pop(at))
        case "value":
            try:
                lines[at] = (
                    json.dumps(with_odd_value(json.loads(lines[at]), chance)).encode() + b"\n"
                )
            except ValueError:
                return None
    return path.write_bytes(b"".join(lines))


def check(run, seed):
    chance = random.Random(seed)
    for _ in range(chance.choice([1, 1, 2, 5])):
        path = chance.choice(
            [run.journal, run.journal, run.run_file, run.session, *run.transcripts[:2]]
        )
        if path.exists():
            damage(path, chance)
    try:
        recording = open_run(run.folder)
    except FlowtapeError:
        return
    report = asyncio.run(replay(recording.run))
    audit(recording)
    assert report.identical is not None or report.unverifiable
    # A replay that vouches for a recorded result has the true one.
    if report.identical and recording.run.latest.outcome:
        assert report.result == run.expected["result"]

    _, stored = import_run(gather(find(run.folder), Context.current()), Context.current())
    assert read(stored.path / "journal.jsonl").head == recording.head
    assert (
        import_run(gather(find(run.folder), Context.current()), Context.current())[0] == "unchanged"
    )


@pytest.mark.parametrize("seed", range(len(NAMES)))
def test_a_damaged_recording_is_read_or_refused(recorded, seed):
    check(recorded(NAMES[seed % len(NAMES)]), seed)


def test_an_audit_never_executes_python_that_claims_to_be_imported(recorded, cli):
    events = open_run(recorded("parallel").folder).events
    source, started = events[1:3]
    source.text = (
        'meta = {"name": "n", "description": "d"}\nopen("ran", "w")\nasync def main(args): 0'
    )
    started.script = replace(started.script, language="python")
    check = check_keys(Recording.of(events, cli.project), Context.current())
    assert (check.checked, "cannot be run" in check.unverifiable) == (0, True)
    assert not (cli.project / "ran").exists()
