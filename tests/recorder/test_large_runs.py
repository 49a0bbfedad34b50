"""A run's memory does not grow with its prompts and results, and a resume writes neither again."""

import json
import pickle
import shutil
import tracemalloc
from pathlib import Path

import pytest

import flowtape
from flowtape._recorder.errors import JournalError
from flowtape._recorder.journal import stored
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
    args = {"calls": 60, "word": "%", "size": 200_000}
    edited, options = {**args, "word": "&"}, {"backend": echo, "concurrency": 1}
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
    assert max(peaks.values()) < 0.8 * args["calls"] * args["size"], peaks


@pytest.mark.parametrize("word", ["é😀\n", "a\0b", "a\ud800"], ids=["wide", "nul", "surrogate"])
def test_a_long_prompt_arrives_whole(flow, word):
    flow.write_text(META + f"return await agent({json.dumps(word)}.repeat(9000))")
    run = flowtape.run(flow, backend=echo)
    assert run.result == run.calls[0].prompt == word.replace("\ud800", "\ufffd") * 9000


def test_a_step_waits_on_disk_or_if_there_is_none_in_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(child, "LINE_BYTES", 10_000)
    for folder, is_small in ((tmp_path, True), (tmp_path / "missing", False)):
        monkeypatch.setattr(child, "_TEMPORARY", str(folder))
        outbox = child.Outbox()
        for _ in range(2):
            peak = peak_of(lambda: [outbox.add(b"%5000d" % n) for n in range(200)])[1]  # noqa: B023
            assert (peak < 300_000) == is_small
            lines = b"".join(outbox.reply()).split(b",\n")
            assert [n for line in lines for n in json.loads(line)] == list(range(200))
    assert not list(tmp_path.glob("flowtape-*"))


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
