"""Importing and summing many runs: in several processes, and without reading any twice."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import flowtape
from flowtape._recorder.context import Context
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.views.summary import overview_of
from flowtape._recorder.platform.blocking import wait_for
from flowtape._recorder.script import fork_server, protocol
from flowtape._recorder.script.host import Host
from flowtape._recorder.script.source import parse_script
from flowtape._recorder.settings import Settings
from flowtape._replay.claude.convert.recording import recording_of, spending_of
from flowtape._replay.claude.files import find, places, read
from flowtape._replay.claude.files.session import Session
from flowtape.operations import process_pool
from flowtape.operations.store import import_runs

RECORDINGS = Path(__file__).with_name("recordings")
SOME = ("sequential", "resumed", "killed", "failure", "v220-edited", "schema")


@pytest.fixture(autouse=True)
def settled(monkeypatch):
    """Files that a test has just written count as old."""
    monkeypatch.setattr(places, "_now", lambda: 2**62)


@pytest.fixture
def were_read(monkeypatch):
    ids, gather = [], read.gather
    monkeypatch.setattr(
        read, "gather", lambda files, *more: ids.append(files.run_id) or gather(files, *more)
    )
    return ids


def folder_of(recorded, names):
    (folder,) = {recorded(name).home.parent for name in names}
    return folder


def stored_files():
    runs = Context.current().store.runs
    return {path: path.read_bytes() for path in runs.rglob("*") if path.is_file()}


def outcome_of(body, **settings):
    async def run():
        text = "export const meta = { name: 'a', description: 'b' }\n" + body
        async with Host(parse_script(text, "a.js", "javascript"), Settings(**settings)) as host:
            assert isinstance(host._process, fork_server._Fork)
            return (await host.step([protocol.Start(delivery=0)]))[-1]

    last = wait_for(run())
    return last.error.kind if isinstance(last, ev.Threw) else last.value


def test_a_forked_host_has_its_limits_and_leaves_nothing_to_the_next():
    with fork_server.forked_hosts():
        assert outcome_of("globalThis.left = Math.max = 1; return left") == 1
        assert outcome_of("for (;;);", script_timeout=0.05) == "script_timeout"
        growing = "const all = []; for (;;) all.push('x'.repeat(1e6) + all.length)"
        assert outcome_of(growing, script_memory_mb=32) == "script_memory"
        assert outcome_of("return [typeof left, Math.max(1, 2)]") == ["undefined", 2]


@pytest.mark.cold
def test_hosts_start_the_slow_way_where_a_sandbox_refuses_sockets(recorded, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(fork_server.socket, "send_fds", refuse)
    assert flowtape.import_runs(recorded("sequential").home).runs[0].missing == ()


def test_a_program_with_threads_and_no_guard_imports_the_same_in_several_processes(
    recorded, tmp_path
):
    top = folder_of(recorded, SOME)
    # An earlier state of one run, whose copies must not be stored at once.
    shutil.copytree(top / "resumed", top / "z")
    next((top / "resumed").rglob("wf_*.json")).unlink()
    alone, expected = flowtape.import_runs(top), stored_files()
    shutil.rmtree(Context.current().store.home)
    (program := tmp_path / "program.py").write_text(
        f"""
import flowtape, sys, threading
from flowtape.operations import process_pool
from flowtape.operations.store import import_runs
import_runs.RUNS_FOR_A_PROCESS, process_pool.usable_cores = 1, lambda: 2
spread, parts = import_runs.spread, []
import_runs.spread = lambda *given: (parts.append(each) or each for each in spread(*given))
def work():
    print(*(run.change for run in flowtape.import_runs({str(top)!r}).runs), len(parts))
threading.Thread(target=work).start()
"""
    )
    done = subprocess.run([sys.executable, program], capture_output=True, text=True, timeout=60)
    assert done.stdout.split() == [*(run.change for run in alone.runs), "5"], done.stderr
    assert alone.updated == 1 and stored_files() == expected


def test_an_interruption_ends_the_processes_and_leaves_only_whole_runs(recorded, monkeypatch):
    top, started = folder_of(recorded, SOME), []
    start = process_pool.start_python
    monkeypatch.setattr(
        process_pool, "start_python", lambda *a: started.append(start(*a)) or started[-1]
    )
    monkeypatch.setattr(process_pool, "usable_cores", lambda: 2)
    monkeypatch.setattr(import_runs, "RUNS_FOR_A_PROCESS", 1)

    def progress(done, _total):
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(import_runs.import_runs(Context.current(), top, progress))
    assert [each.returncode is not None for each in started] == [True, True]
    left = stored_files()
    assert flowtape.import_runs(top).ok
    assert left.items() <= stored_files().items()
    assert not any(".draft" in str(path) for path in left)


def test_what_a_killed_process_had_begun_is_done_by_the_caller(recorded, monkeypatch):
    top, start = folder_of(recorded, SOME[:2]), process_pool.start_python

    def doomed(*given):
        (process := start(*given)).kill()
        return process

    monkeypatch.setattr(process_pool, "start_python", doomed)
    monkeypatch.setattr(process_pool, "usable_cores", lambda: 2)
    monkeypatch.setattr(import_runs, "RUNS_FOR_A_PROCESS", 1)
    assert flowtape.import_runs(top).new == 2


def test_a_second_import_reads_only_what_changed(recorded, were_read):
    going, other = recorded("resumed"), recorded("killed")
    top, finish = going.home.parent, going.rewind(2)

    def again():
        were_read.clear()
        return [run.change for run in flowtape.import_runs(top).runs], were_read

    first = flowtape.import_runs(top)
    assert again() == (["unchanged", "unchanged"], [])
    for before, now in zip(first.runs, flowtape.import_runs(top).runs, strict=True):
        assert (before.status, before.calls, before.usage, before.missing, before.source) == (
            now.status,
            now.calls,
            now.usage,
            now.missing,
            now.source,
        )
    finish()
    assert again() == (["unchanged", "updated"], [going.id])
    for path in (going.session, going.run_file, going.journal, going.transcripts[0]):
        path.write_bytes(path.read_bytes() + b"\n")
        assert again() == (["unchanged", "unchanged"], [going.id])
    flowtape.remove(other.id)
    assert again() == (["new", "unchanged"], [other.id])
    (Context.current().store.home / "imports.json").write_bytes(b'{"version": [\xff')
    assert again() == (["unchanged", "unchanged"], [other.id, going.id])


def test_a_file_that_has_only_just_changed_is_read_again(recorded, were_read, monkeypatch):
    run = recorded("sequential")
    monkeypatch.setattr(places, "_now", lambda: run.journal.stat().st_ctime_ns)
    flowtape.import_runs(run.home), flowtape.import_runs(run.home)
    assert were_read == [run.id, run.id]


def test_a_run_that_failed_to_import_is_reported_each_time(recorded):
    run = recorded("sequential")
    flowtape.import_runs(run.home)
    (Context.current().store.folder(run.id) / "journal.jsonl").write_text("damaged\nlines\n")
    assert [flowtape.import_runs(run.home).ok for _ in range(2)] == [False, False]


def sums(*runs, by):
    rows = flowtape.usage(*runs, by=by).rows
    rounded = json.loads(json.dumps(rows), parse_float=lambda text: round(float(text), 9))
    return sorted(rounded, key=repr)


def test_usage_of_a_folder_is_that_of_its_runs_once_imported(tmp_path, were_read):
    groupings = ("run,model,day,user,project", "run,phase,label")
    unimported = [sums(RECORDINGS, by=by) for by in groupings]
    assert not Context.current().store.runs.exists()
    assert flowtape.import_runs(RECORDINGS).new > 30
    copy = shutil.copytree(Context.current().store.runs, tmp_path / "copy")
    were_read.clear()
    for folders in ([], [RECORDINGS], [copy], [copy, RECORDINGS, Context.current().store.home]):
        assert [sums(*folders, by=by) for by in groupings] == unimported
    assert not were_read


@pytest.mark.parametrize(
    ("name", "is_run"), [("sequential", False), ("resumed", True), ("killed-with-a-queue", True)]
)
def test_usage_runs_a_script_only_where_the_files_do_not_tell_of_every_call(recorded, name, is_run):
    context, (files,) = Context.current(), find.runs_at(recorded(name).journal)
    quick, whole = (
        convert(read.gather(files, context, Session), context)
        for convert in (spending_of, recording_of)
    )
    assert overview_of(quick).calls == overview_of(whole).calls
    assert quick.run.usage == whole.run.usage
    assert (quick.head == whole.head) == is_run


def test_usage_of_a_folder_names_what_it_cannot_read_and_sums_the_rest(recorded, ask):
    good, bad = recorded("sequential"), recorded("schema")
    bad.remove(*bad.files)
    found = ask("usage", good.home.parent, exit=1)
    assert found["total"] == ask("usage", good.folder)["total"]
    assert [bad.id in each for each in found["unreadable"]] == [True]
