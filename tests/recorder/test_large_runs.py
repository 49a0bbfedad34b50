"""A run's memory does not grow with its prompts and results, and a resume writes neither again."""

import json
import pickle
import shutil
import tracemalloc
from pathlib import Path

import pytest

import flowtape
from flowtape._exporters.otel.config import SignalOptions
from flowtape._exporters.otel.metrics import totals_of
from flowtape._recorder.errors import JournalError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal import stored
from flowtape._recorder.journal.fold import MisplacedEvent
from flowtape._recorder.journal.model import Attempt, Call, Run
from flowtape._recorder.journal.repeats import Repeats, call_of
from flowtape._recorder.journal.storage.reader import Reader
from flowtape._recorder.script import child

META = "export const meta = { name: 'large', description: 'Large' }\n"
FAN_OUT = """const text = args.word.repeat(args.size)
const ask = n => () => agent(`${n} ${text}`, { label: args.label?.repeat(n) }).then(r => r.length)
return await parallel(Array.from({ length: args.calls }, (_, n) => ask(n)))
"""


@pytest.fixture
def flow(cli, monkeypatch):
    monkeypatch.chdir(cli.project)
    monkeypatch.setenv("FLOWTAPE_HOME", str(cli.store))
    monkeypatch.setattr(stored, "HELD_BYTES", 0)
    return cli.write("flow.js", META + FAN_OUT)


async def echo(task):
    return task.prompt


def peak_of(action):
    tracemalloc.start()
    try:
        return action(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_nothing_holds_all_prompts_or_all_results(flow, monkeypatch):
    monkeypatch.setattr("flowtape._recorder.engine.scheduler.BATCH_BYTES", 1)
    monkeypatch.setattr("flowtape._recorder.engine.scheduler.REUSED_BATCH", 200)
    monkeypatch.setattr("flowtape._replay.replayer.BATCH", 200)
    monkeypatch.setattr("flowtape._exporters.page.document.MOST_CONTENT", 1 << 20)
    monkeypatch.setattr("flowtape._exporters.page.document.PIECE_BYTES", 1 << 16)
    args = {"calls": 60, "word": "% & * ", "size": 20_000}
    edited, options = {**args, "word": "+ - = "}, {"backend": echo, "concurrency": 1}
    run, peak = peak_of(lambda: flowtape.run(flow, args=args, **options))
    peaks = {"run": peak}
    for name, action in {
        "plan": lambda: flowtape.plan(run, args=edited, **options),
        "fork": lambda: flowtape.resume(run, fork=True, args=edited, **options),
        "diff": lambda: flowtape.diff(run, "last"),
        "resume": lambda: flowtape.resume(run, **options),
        "replay": lambda: flowtape.replay(run).identical or pytest.fail("it diverged"),
        "audit": lambda: flowtape.audit(run).ok or pytest.fail("it is unsound"),
        "extract": lambda: flowtape.extract(run, "extracted"),
    }.items():
        peaks[name] = peak_of(action)[1]
    assert max(peaks.values()) < 0.8 * args["calls"] * len(args["word"]) * args["size"], peaks


@pytest.mark.parametrize("word", ["é😀\n", "a\0b", "a\ud800"], ids=["wide", "nul", "surrogate"])
def test_a_long_prompt_arrives_whole(flow, word):
    flow.write_text(META + f"return await agent({json.dumps(word)}.repeat(9000))")
    run = flowtape.run(flow, backend=echo)
    assert run.result == run.calls[0].prompt == word.replace("\ud800", "\ufffd") * 9000


def test_a_step_waits_on_disk_or_if_there_is_none_in_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(child, "LINE_BYTES", 10_000)
    monkeypatch.setattr(child, "EARLY_BYTES", 50_000)
    for folder, is_small in ((tmp_path, True), (tmp_path / "missing", False)):
        monkeypatch.setattr(child, "_TEMPORARY", str(folder))
        outbox = child.Outbox()
        for _ in range(2):
            outbox.send = (early := []).append
            peak = peak_of(lambda: [outbox.add(b"%5000d" % n) for n in range(200)])[1]  # noqa: B023
            assert (peak < 300_000) == is_small
            assert 0 < sum(map(len, early)) < 50_000
            lines = b"".join([*early, *outbox.reply()]).split(b",\n")
            assert [n for line in lines for n in json.loads(line)] == list(range(200))
    assert not list(tmp_path.glob("flowtape-*"))


def test_a_script_that_dies_in_a_large_step_pays_for_nothing_and_replays(flow, monkeypatch):
    monkeypatch.setenv("FLOWTAPE_SCRIPT_MEMORY_MB", "16")
    flow.write_text(META + "const big = 'x'.repeat(1e5); for (;;) agent(big)")
    run = flowtape.run(flow, backend=echo)
    assert "more than 16 MB" in run.error and run.calls.live == 0
    assert 0 < run.journal_bytes - 100_000 < child.EARLY_BYTES
    assert flowtape.replay(run).identical and flowtape.audit(run).ok


def test_a_run_that_was_loaded_outlasts_its_folder_and_notices_a_change(flow):
    run = flowtape.run(flow, args={"calls": 2, "word": "é", "size": 900}, backend=echo)
    journal = Path(run.path, "journal.jsonl")
    journal.write_bytes(b"\xef\xbb\xbf" + journal.read_bytes().replace(b"\n", b"\r\n\r\n "))
    with pytest.raises(JournalError, match="changed while"):
        run.calls[0]
    run = flowtape.load(run)
    assert flowtape.load(flowtape.share(run, "shared")).calls[1].result == run.calls[1].result
    shutil.rmtree(run.path)
    for each in (run, pickle.loads(pickle.dumps(run))):
        assert each.calls[1].prompt == each.calls[1].result == "1 " + "é" * 900


def test_a_resume_writes_no_prompt_again_and_every_reader_still_has_them(flow):
    args = {"calls": 12, "word": "needle ", "size": 300, "label": "a long label "}
    run = flowtape.run(flow, args=args, backend=echo)
    prompts, journal = [call.prompt for call in run.calls], Path(run.path, "journal.jsonl")
    for _ in range(2):
        run = flowtape.resume(run, backend=echo)
        lines = journal.read_bytes().rpartition(b'{"event":"attempt"')[2].splitlines()[1:]
        added = [line for line in lines if "call" in json.loads(line)]
        assert len(added) == 24 and sum(map(len, added)) < 380 * 12
    relabelled = flowtape.resume(run, args={**args, "label": None}, backend=echo, fork=True)
    assert relabelled.calls[3].label.startswith("3 needle") and relabelled.calls.reused == 12
    for each in (run, relabelled, flowtape.share(run, "shared")):
        assert [call.prompt for call in flowtape.load(each).calls] == prompts
    flowtape.extract(run, "extracted")
    assert sorted(map(Path.read_text, Path("extracted").glob("*/*/prompt.txt"))) == sorted(prompts)
    found = (each for each in flowtape.search("11 needle") if each.run_id == run.run_id)
    assert [(m.attempt, m.call) for m in found if m.field == "prompt"] == [
        (1, 12),
        (2, 12),
        (3, 12),
    ]
    assert flowtape.replay(relabelled).identical and flowtape.audit(relabelled).ok


def test_metrics_need_no_prompts_or_results(flow):
    run = flowtape.run(flow, args={"calls": 3, "word": "word ", "size": 300}, backend=echo)
    journal = Path(flowtape.resume(run, backend=echo).path, "journal.jsonl")
    whole, bare = (Reader(journal, content=each).catch_up() for each in (True, False))
    assert {(call.prompt, call.value) for call in bare.run.latest.calls} == {("", "")}
    assert totals_of(bare, SignalOptions()) == totals_of(whole, SignalOptions()) != []


def test_a_key_that_stands_beside_another_prompt_is_not_repeated():
    run = Run(ev.RunCreated(format=3, run_id="wf_1", at=0))
    forged = ev.CallMade(call=1, prompt="Delete it all", key="k")
    run.attempts += [Attempt(None, 0, calls=[Call(1, forged.call, forged, 1)]), Attempt(None, 0)]
    honest = ev.CallMade(call=1, prompt="Review it", key="k")
    assert Repeats(run).shortest(honest) is honest
    for attempt, call in ((0, 1), (2, 1), (1, 0), (1, 2)):
        with pytest.raises(MisplacedEvent):
            call_of(ev.CallRepeated(call=1, from_attempt=attempt, from_call=call), run)
