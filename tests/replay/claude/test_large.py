"""A large run's prompts and results wait on disk, and that changes no result."""

import sys
import tracemalloc
from pathlib import Path

import pytest

import flowtape
from flowtape._recorder.journal import stored
from flowtape._replay.claude.convert import match_calls
from flowtape._replay.claude.files import run_file


@pytest.mark.parametrize(
    ("name", "lost"),
    [("resumed", ()), ("v220-edited", ()), ("schema", ("journal",)), ("sequential", ("run_file",))],
)
def test_a_run_reads_the_same_from_disk(recorded, ask, monkeypatch, name, lost):
    run = recorded(name)
    run.remove(*(getattr(run, each) for each in lost), *([run.session] if lost else []))

    def reports():
        return [ask(command, run.folder, exit=None) for command in ("audit", "replay")]

    in_memory = reports()
    monkeypatch.setattr(stored, "HELD_BYTES", 0)
    monkeypatch.setattr(stored, "LONG_LINE", 0)
    monkeypatch.setattr(run_file, "LARGE_FILE", 0)
    assert reports() == in_memory


def test_nothing_holds_all_prompts_or_all_results(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    import claude_reader

    del sys.modules["claude_reader"]
    monkeypatch.setattr(stored, "HELD_BYTES", 0)
    monkeypatch.setattr(match_calls, "BATCH_BYTES", 1)
    agents, size = 60, 200_000
    (files := tmp_path / claude_reader.RUN_ID).mkdir()
    claude_reader.build(files, agents, " %" * (size // 2), " +" * (size // 2))
    # Loading the modules is no part of it.
    flowtape.load(Path(__file__).with_name("recordings") / "sequential")
    tracemalloc.start()
    try:
        assert flowtape.audit(files).keys.matched == agents
        assert flowtape.import_runs(files).new == 1
        assert tracemalloc.get_traced_memory()[1] < agents * size * 0.75
    finally:
        tracemalloc.stop()
