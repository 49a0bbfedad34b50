"""What a later release adds to a journal survives this one, and old journals go on in place."""

import json
import shutil
from hashlib import sha256
from pathlib import Path

import pytest

import flowtape

GOLDEN = Path(__file__).parents[1] / "golden"
LATER_EVENT = {"event": "later", "tree": "abc", "at": 1}


def lines_of(folder):
    return Path(folder, "journal.jsonl").read_bytes().splitlines()


def rewrite(folder, change):
    """Write the journal as a later release might have, with a sound chain. Return its hashes."""
    events = [json.loads(line) for line in lines_of(folder)]
    change(events)
    lines, hashes = [], ["0" * 64]
    for event in events:
        event.pop("prev", None)
        lines.append(json.dumps({**event, "prev": hashes[-1]}, separators=(",", ":")).encode())
        hashes.append(sha256(lines[-1]).hexdigest())
    Path(folder, "journal.jsonl").write_bytes(b"\n".join(lines) + b"\n")
    Path(folder, "run.json").unlink()
    return hashes[1:]


def add_fields(events):
    for event in events:
        # Python's encoder escapes this, and flowtape's would not.
        event["later"] = {"é": [1.50, 10**30]}
        if event["event"] == "attempt":
            event["settings"] |= {"later": 1, "prices": {"m": {"input": 1, "output": 1, "fee": 2}}}


def unlinked(lines):
    return [line[:-66] for line in lines]


@pytest.fixture
def run(cli):
    return cli.run("return [await agent('a'), await agent('b')]")


@pytest.mark.parametrize("how", ["in place", "fork", "from outside"])
def test_unknown_fields_keep_their_bytes_through_a_resume(cli, run, how):
    rewrite(run["path"], add_fields)
    before, source = lines_of(run["path"]), run["path"]
    if how == "from outside":
        source = shutil.move(source, cli.home / "sent")
    fork = ["--fork"] * (how == "fork")
    resumed = cli("resume", source, "--backend", "dry", "--json", *fork).json
    after = lines_of(resumed["path"])
    assert resumed["calls"]["reused"] == 2 and cli("audit", resumed["path"])
    assert unlinked(after[1 : len(before)]) == unlinked(before[1:])
    assert json.loads(after[0])["later"] == json.loads(before[0])["later"]
    assert (after[: len(before)] == before) == (how != "fork")


def test_earlier_heads_are_those_of_the_stored_lines(cli, run):
    hashes = rewrite(run["path"], add_fields)
    cli("resume", "last")
    report = cli("audit", "last", "--head", hashes[-1], exit=1).stdout
    assert f"its head after {len(hashes)} events" in report
    cli("export", "last", "--otlp-file", "spans.jsonl")
    assert hashes[-1] in (cli.project / "spans.jsonl").read_text()


@pytest.mark.parametrize("place", [1, 4, 99])
def test_an_unknown_event_is_read_by_everything_and_stops_only_a_resume(cli, run, place):
    hashes = rewrite(run["path"], lambda events: events.insert(place, LATER_EVENT))
    before, folder = lines_of(run["path"]), run["path"]
    assert flowtape.load(folder).result == run["result"]
    assert flowtape.replay(folder).identical and flowtape.diff(folder, folder).identical
    report = flowtape.audit(folder, head=hashes[-1])
    assert report.ok and [finding.code for finding in report.findings] == ["unknown-event"]
    assert flowtape.export(folder, otlp_file="spans.jsonl").ok and flowtape.view(folder).path
    assert cli("watch", folder) and flowtape.list_runs()[0].status == "completed"
    for plan in ([], ["--plan"]):
        refusal = cli("resume", folder, *plan, exit=2).stderr
        assert "(later)" in refusal and "Upgrade flowtape" in refusal
    assert lines_of(folder) == before

    fork = flowtape.resume(folder, fork=True)
    assert unlinked(lines_of(fork)[1 : len(before)]) == unlinked(before[1:])
    assert "does not act on them" in fork.warnings[0] and flowtape.audit(fork).ok
    assert flowtape.resume(fork).calls.reused == 2


def test_an_unknown_event_that_was_changed_is_damage(cli, run):
    rewrite(run["path"], lambda events: events.insert(4, LATER_EVENT))
    journal = Path(run["path"], "journal.jsonl")
    journal.write_bytes(journal.read_bytes().replace(b'"abc"', b'"abd"'))
    assert "line 5" in cli("audit", run["path"], exit=1).stdout


@pytest.mark.parametrize("fields", [{"format": 4}, {"format": 4, "script": "another shape"}])
def test_an_attempt_in_a_newer_format_asks_for_an_upgrade(cli, run, fields):
    rewrite(run["path"], lambda events: events[2].update(fields))
    refusal = cli("show", run["path"], exit=2).stderr
    assert "format 4" in refusal and "Upgrade" in refusal


def test_a_stored_run_of_format_1_goes_on_in_place(cli):
    golden = GOLDEN / "format-1"
    folder = cli.store / "runs" / json.loads(lines_of(golden)[0])["run_id"]
    shutil.copytree(golden, folder)
    cli("resume", folder.name, "--cwd", ".", "--backend", "command", "--command", "false")
    assert lines_of(folder)[: len(lines_of(golden))] == lines_of(golden)
    attempts = [each for each in map(json.loads, lines_of(folder)) if each["event"] == "attempt"]
    assert [each.get("format", 1) for each in attempts] == [1, 1, 3]
    assert cli("audit", folder.name) and cli("replay", folder.name)
