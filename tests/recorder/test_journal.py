"""The journal as a promise: any prefix opens, any change shows, and old ones stay readable."""

import json
from pathlib import Path

import jsonschema
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from flowtape._recorder.errors import JournalError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage import files
from flowtape._recorder.journal.storage.reader import read
from flowtape._recorder.journal.stored import hash_of
from flowtape._recorder.journal.views.summary import summarise
from tests.support.recordings import audit

ROOT = Path(__file__).parents[2]
GOLDEN = ROOT / "tests/golden/format-1"
JOURNAL = (GOLDEN / "journal.jsonl").read_bytes()
LINES = JOURNAL.splitlines(keepends=True)
BEFORE_LAST_LINE = len(JOURNAL) - len(LINES[-1])

seeded = settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])


def saved(folder, data):
    (folder / "journal.jsonl").write_bytes(data)
    return folder / "journal.jsonl"


@pytest.mark.parametrize("golden", sorted(GOLDEN.parent.glob("format-*")), ids=lambda p: p.name)
def test_a_run_of_every_format_opens_replays_audits_and_resumes(cli, golden):
    expected = json.loads((golden / "run.json").read_bytes())
    shown = cli("show", golden, "--json").json
    assert {**expected, "path": None}.items() <= {**shown, "path": None}.items()
    for attempt in range(1, expected["attempts"] + 1):
        assert cli("replay", golden, "--attempt", attempt, "--json").json["identical"]
    assert cli("audit", golden, "--head", expected["head"], "--json").json["ok"]
    # The files that the run of format 2 read.
    cli.write("a.txt", "aa\n"), cli.write("CLAUDE.md", "Be brief.\n")
    options = ("--backend", "command", "--command", "false", "--changed", "keep", "--trust")
    resumed = cli("resume", golden, *options, "--json").json
    assert (resumed["calls"]["live"], resumed["result"]) == (0, expected["result"])


def test_the_files_of_format_2_can_be_applied(cli):
    cli("apply", GOLDEN.with_name("format-2"), "--trust")
    assert (cli.project / "b.txt").read_text() == "written\n"


def test_the_published_schemas_describe_every_kind_of_line_and_run_json():
    def validator(name):
        schema = json.loads((ROOT / f"docs/schema/{name}.schema.json").read_bytes())
        return jsonschema.Draft202012Validator(schema)

    journals = GOLDEN.parent.glob("*/journal.jsonl")
    events = [json.loads(each) for path in journals for each in path.read_bytes().splitlines()]
    line = validator("journal")
    for event in events:
        line.validate(event)
    assert {event["event"] for event in events} == {
        kind.__struct_config__.tag for kind in ev.Event.__args__
    }
    assert not line.is_valid({**events[0], "run_id": 1})
    validator("run").validate(json.loads((GOLDEN / "run.json").read_bytes()))


@seeded
@given(st.integers(0, len(JOURNAL)))
def test_a_journal_cut_at_any_byte_opens_with_its_whole_lines(tmp_path, length):
    recording = read(saved(tmp_path, JOURNAL[:length]))
    assert len(recording.events) == JOURNAL[: length + 1].count(b"\n")
    assert recording.size + recording.torn == length
    assert summarise(recording).status != "running"
    assert audit(recording).ok == bool(recording.events)


@seeded
@given(st.integers(0, BEFORE_LAST_LINE - 1), st.integers(1, 255))
def test_a_changed_byte_before_the_last_line_fails_the_audit_at_that_line(tmp_path, at, flip):
    changed = bytearray(JOURNAL)
    changed[at] ^= flip
    # A line whose first byte became a newline now stands one line further down.
    moved = changed[at] == 10 and (at == 0 or JOURNAL[at - 1] == 10)
    line = JOURNAL[:at].count(b"\n") + 1 + moved
    report = audit(read(saved(tmp_path, changed), damaged=True))
    assert not report.ok
    assert f"line {line}:" in report.findings[0].message.lower().replace(",", ":")
    with pytest.raises(JournalError, match=f"line {line}:"):
        read(tmp_path / "journal.jsonl")


@seeded
@given(st.lists(st.integers(0, len(LINES) - 1), max_size=len(LINES) + 2))
def test_lines_that_are_dropped_repeated_or_moved_are_damage(tmp_path, order):
    recording = read(saved(tmp_path, b"".join(LINES[index] for index in order)), damaged=True)
    assert (recording.damage is None) == (order == list(range(len(order))))


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=5), inner),
    max_leaves=3,
)


@seeded
@given(st.data())
def test_a_forged_event_with_a_sound_chain_is_read_or_refused_cleanly(tmp_path, data):
    events = [json.loads(line) for line in LINES]
    victim = data.draw(st.sampled_from(events))
    field = data.draw(st.sampled_from(sorted(victim.keys() - {"prev"})))
    victim[field] = data.draw(st.integers(-2, 9) | json_values)
    recording, lines = Recording.empty(tmp_path), []
    for event in events:
        lines.append(json.dumps({**event, "prev": recording.head}, separators=(",", ":")).encode())
        recording.link = hash_of(lines[-1])
    try:
        recording = read(saved(tmp_path, b"\n".join(lines)), damaged=True)
    except JournalError as error:
        assert "format" in str(error)
        return
    assert summarise(recording).attempts == len(recording.run.attempts)
    assert not (recording.damage and audit(recording).ok)
    audit(recording)


def test_a_journal_as_windows_saves_it_is_the_same_run(tmp_path):
    windows = b"\xef\xbb\xbf" + JOURNAL.replace(b"\n", b"\r\n\r\n").rstrip()
    original, copy = read(GOLDEN / "journal.jsonl"), read(saved(tmp_path, windows))
    assert (copy.events, copy.head) == (original.events, original.head)


def test_lines_that_end_in_cr_alone_are_damage_and_not_an_empty_run(tmp_path):
    with pytest.raises(JournalError, match="line 1"):
        read(saved(tmp_path, JOURNAL.replace(b"\n", b"\r")))


def test_a_newer_format_is_refused_by_name(cli):
    first = LINES[0].replace(b'"format":1', b'"format":7')
    done = cli("show", saved(cli.project, first), exit=2)
    assert "format 7" in done.stderr and "Upgrade" in done.stderr


def test_run_json_is_derived_so_losing_it_loses_nothing(cli):
    run = cli.run("return await agent('a')")
    summary = Path(run["path"], "run.json")
    assert json.loads(summary.read_bytes()) == run
    summary.write_text("{")
    assert cli("show", "last", "--json").json == run


def test_runs_at_once_in_one_store_with_readers_lose_nothing(cli):
    script = cli.script("for (let i = 0; i < 150; i++) await agent(`${args} ${i}`); return args")
    runs = [cli.start("run", script, "--backend", "dry", "-q", "--args", n) for n in range(8)]
    while any(process.poll() is None for process in runs):
        cli("ls", "--json")
    assert [process.communicate()[0] for process in runs] == [f"{n}\n" for n in range(8)]
    for journal in (stored := list(cli.store.glob("runs/wf_*/journal.jsonl"))):
        recording = read(journal)
        assert audit(recording).ok and summarise(recording).calls.live == 150
    assert len(stored) == 8


def test_two_writers_in_one_process_do_not_share_a_draft(tmp_path):
    def slow_content():
        yield b"first "
        files.replace(tmp_path / "run.json", b"second")
        yield b"writer"

    files.replace(tmp_path / "run.json", slow_content())
    assert (tmp_path / "run.json").read_bytes() == b"first writer"
