"""`watch` and `ls` on runs that are only in Claude Code's folder. tests/real has the real client."""

import json
import os
import subprocess
import time
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import flowtape
from flowtape._recorder.context import Context
from flowtape.cli.commands import watch
from flowtape.cli.main import group
from flowtape.cli.progress.controls import Controls
from flowtape.cli.progress.tracker import CallTracker
from flowtape.operations.store import client_watch


def command(*arguments, exit=0):
    done = CliRunner().invoke(group, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == exit, done.output
    return done


@pytest.fixture
def live(cli, recorded, monkeypatch):
    """Gives a run with only its first lines. Each of its `steps` happens while `watch` sleeps."""

    def begin(name, lines):
        run = recorded(name)
        first = run.transcripts[0].read_bytes().splitlines()[0]
        run.edit(run.files, json.loads(first)["cwd"], str(cli.project))
        run.session_id = json.loads(first)["sessionId"]
        run.steps, began = [], flowtape.load(run.folder).updated_at
        run.finish = run.rewind(lines)
        monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(run.home))
        monkeypatch.setattr(client_watch, "now", lambda: began)
        monkeypatch.setattr(client_watch, "_REST", 0)
        monkeypatch.setattr(watch.display, "LISTENS", 1)
        monkeypatch.setattr(watch, "time", SimpleNamespace(sleep=lambda _: run.steps.pop(0)()))
        return run

    return begin


@pytest.mark.parametrize("reference", ["path", "id", "last", "imported"])
def test_it_tells_of_each_call_once_and_ends_with_the_result(cli, live, reference):
    run = live("parallel", 2)
    if reference == "imported":
        flowtape.import_runs()
    run.steps += [lambda n=n: (run.finish(), run.rewind(n)) for n in (4, 7)] + [run.finish]
    done = command("watch", {"path": run.folder, "last": "last"}.get(reference, run.id[:8]))
    assert run.steps == []
    assert done.stdout == command("watch", run.folder).stdout != ""
    assert [done.stderr.count(f"  done {number} ") for number in (1, 2, 3, 4)] == [1] * 4
    assert "note:" not in done.stderr
    assert cli.store.exists() == (reference == "imported")


def test_it_ends_when_the_client_is_gone_or_long_silent(live, monkeypatch):
    run = live("parallel", 4)
    (run.home / "sessions").mkdir()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as client:
        described = {"pid": client.pid, "sessionId": run.session_id, "startedAt": 1}
        (file := run.home / f"sessions/{client.pid}.json").write_text(json.dumps(described))
        run.steps += [lambda: None, client.communicate]
        command("watch", run.id, exit=130)
    assert run.steps == []

    file.unlink()
    os.rmdir(file.parent)
    later = (time.time() + 3600) * 1e6
    run.steps.append(lambda: monkeypatch.setattr(client_watch, "now", lambda: later))
    command("watch", run.id, exit=130)
    assert run.steps == []


def test_resume_goes_by_the_clients_process_and_not_by_its_silence(live, monkeypatch):
    run = live("parallel", 4)
    began = client_watch.now()
    stored = flowtape.import_runs().runs[0].run_id
    (run.home / "sessions").mkdir()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as client:
        described = {"pid": client.pid, "sessionId": run.session_id, "startedAt": 1}
        (run.home / f"sessions/{client.pid}.json").write_text(json.dumps(described))
        monkeypatch.setattr(client_watch, "now", lambda: began + 3600 * 10**6)
        for reference in (run.folder, stored):
            with pytest.raises(flowtape.InputError, match="may still be running"):
                flowtape.resume(reference, backend="dry")
    monkeypatch.setattr(client_watch, "now", lambda: began)
    assert flowtape.resume(stored, backend="dry").ok


def test_no_key_writes_to_the_clients_folder(live):
    run = live("parallel", 4)
    tracker = CallTracker(client_watch.Follower(Context.current(), run.folder).catch_up())
    tracker.catch_up()
    controls = Controls(tracker, ())
    for keys in ("py", "jsy", "ry"):
        controls.press(list(keys[:-1]))
        assert "only be steered there" in str(controls.frame(100, 30))
        controls.press(["y"])
    assert not (run.folder / "orders").exists()


def test_an_empty_list_tells_of_runs_to_import(recorded, monkeypatch):
    assert "import" not in command("ls").stderr
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(recorded("parallel").home))
    for name in ("ls", "usage"):
        assert "`flowtape import` finds 1 run" in command(name).stderr
    flowtape.import_runs()
    assert "import" not in command("ls", "--status", "failed").stderr
