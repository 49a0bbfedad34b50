"""Detached runs, stopping them and their calls, and questions for people."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

import flowtape
from flowtape._recorder.backends.contract import BackendError
from flowtape._recorder.backends.programs import signals
from flowtape._recorder.engine.files.workspace import Workspace
from flowtape._recorder.journal.storage import orders, silence
from flowtape._recorder.journal.storage.reader import read
from flowtape.cli.progress.tracker import CallTracker
from tests.support.agents import eventually, running
from tests.support.file_agents import Project, parallel

# It notes its process, and answers once a file of its prompt's name is there.
AGENT = """read -r name
echo $$ >> "../pid-$name"
until [ -e "../$name" ]; do sleep 0.02; done
echo "$name"
"""
SCHEMA = {"type": "object", "required": ["ok"], "properties": {"ok": {"type": "boolean"}}}
APPROVE = f"agent(`Ship ${{plan}}?`, {{ backend: 'human', schema: {json.dumps(SCHEMA)} }})"
GATED = f"const plan = await agent(args)\nreturn [await {APPROVE}, await agent('ship')]"


def let_answer(*names):
    for name in names:
        Path("..", name).touch()


def pids(name):
    return path.read_text().split() if (path := Path(f"../pid-{name}")).exists() else []


def ended(run):
    return eventually(lambda: (now := flowtape.load(run)).status != "running" and now)


def assert_sound(run):
    assert flowtape.replay(run).identical and flowtape.audit(run).ok
    assert flowtape.export(run, otlp_file="../spans.jsonl").ok
    eventually(lambda: not any(running(pid) for name in "abc" for pid in pids(name)))


@pytest.fixture
def detach(cli):
    """Start a run of waiting agents, and return its id once those that are named are at work."""
    started = []

    def detach(body, at_work, *options):
        cli.write("agent.sh", AGENT)
        command = ("--backend", "command", "--command", "sh agent.sh", "--detach")
        started.append(cli("run", cli.script(body), *command, *options).stdout.strip())
        eventually(lambda: all(map(pids, at_work)))
        return started[-1]

    yield detach
    for run in started:
        if flowtape.load(run).status == "running":
            flowtape.stop(run, now=True)


@pytest.fixture
def run(detach):
    """Calls a and b are at work, and c is queued."""
    return detach(f"return {parallel(*'abc')}", "ab", "--concurrency", 2)


def holder(cli, run):
    return int((cli.store / "runs" / run / "writer").read_text().split()[1])


def test_another_process_can_tell_which_calls_are_silent(cli, monkeypatch):
    monkeypatch.setattr(silence, "SECONDS", 0.3)
    project, speaking = Project(cli, repository=False), {"b"}

    async def until_silent(*labels):
        while True:
            await asyncio.sleep(0.02)
            tracker = CallTracker(read(project.path / "journal.jsonl"))
            tracker.recording.held = True
            tracker.catch_up()
            calls = (call for call in tracker.attempt.calls if call.tries)
            if tuple(call.label for call in calls if tracker.silence(call)) == labels:
                return

    async def ask(task, reporter):
        project.path = Path(task.kill_marker).parent
        if task.prompt == "watcher":
            await until_silent("a", "watcher")
            speaking.symmetric_difference_update("ab")
            await until_silent("b", "watcher")
            speaking.clear()
        while speaking:
            if task.prompt in speaking:
                reporter.alive()
            await asyncio.sleep(0.02)
        return "done"

    project._ask = ask
    project.run(parallel("a", "b", "watcher"), timeout=30)
    assert project.latest.result == ["done"] * 3 and not silence.read(project.path)


STARTING = """
import asyncio, os
from flowtape._recorder.backends.programs import signals
from flowtape._recorder.backends.programs.process import Control, Launcher
from flowtape._recorder.workspace.git import git

# Ctrl-Z comes from a terminal. A real one would need a shell, or the job could not be stopped.
signals._has_terminal = lambda: True

async def main():
    launcher, quiet = Launcher(), {"output": len, "alive": int}
    print(flush=True)
    while True:
        git(".", "--version")
        await launcher.run(["true"], control=Control(), cwd=".", environment=os.environ, **quiet)

asyncio.run(main())
"""


def test_ctrl_z_never_catches_a_process_half_started(cli):
    command = [sys.executable, "-c", STARTING]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=cli.env, process_group=0) as job:
        try:
            job.stdout.readline()
            for number in range(300):
                time.sleep(number % 10 / 5000)
                os.killpg(job.pid, signal.SIGTSTP)
                deadline = time.monotonic() + 20
                while not os.waitid(os.P_PID, job.pid, os.WSTOPPED | os.WNOHANG):
                    assert time.monotonic() < deadline, "its shell would never get the terminal"
                    time.sleep(0.001)
                os.killpg(job.pid, signal.SIGCONT)
        finally:
            os.killpg(job.pid, signal.SIGKILL)


SUSPENDS_A_JOB = """
import os, signal
for number in (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU):
    if not (job := os.fork()):
        os.setpgid(0, 0)
        signal.raise_signal(number)
        os._exit(0)
    assert os.WIFSTOPPED(os.waitpid(job, os.WUNTRACED)[1])
    os.kill(job, signal.SIGKILL)
print(len(signal.pthread_sigmask(signal.SIG_BLOCK, ())), "blocked")
"""


@pytest.mark.parametrize("place", ["terminal", "no terminal", "detached"])
def test_job_control_works_in_an_agents_commands(cli, monkeypatch, tmp_path, place):
    monkeypatch.setattr(signals, "_has_terminal", lambda: place == "terminal")
    (agent := tmp_path / "agent.py").write_text(SUSPENDS_A_JOB)
    options = {"backend": "command", "command": f"{sys.executable} {agent}"}
    script = cli.project / cli.script("return agent('a')")
    run = flowtape.run(script, detach=place == "detached", **options)
    assert ended(run).result == "0 blocked"


class TestDetaching:
    def test_it_has_a_session_of_its_own_and_ends_by_itself(self, cli, run):
        assert os.getsid(holder(cli, run)) != os.getsid(0)
        let_answer(*"abc")
        assert cli("watch", run, "--json").json["result"] == list("abc")

    def test_bad_input_is_refused_in_the_foreground(self, cli):
        script = cli.script("return (")
        assert "flow.js:" in cli("run", script, "--backend", "dry", "--detach", exit=2).stderr
        with pytest.raises(flowtape.InputError, match="No backend"):
            flowtape.run(cli.script("return 1"), detach=True)
        with pytest.raises(flowtape.InputError, match="cannot detach"):
            flowtape.run("flow.js", backend=str, detach=True)
        assert not flowtape.list_runs()

    def test_the_library_detaches_runs_and_resumes(self, cli):
        cli.write("pickle.py", "raise SystemExit('a module of the project was imported')")
        run = flowtape.run(cli.script("return args"), {"é": 1}, backend="dry", detach=True)
        assert ended(run).result == {"é": 1}
        assert flowtape.resume(run, detach=True).attempts == 2
        assert ended(run).result == {"é": 1}


class TestStopping:
    def test_calls_in_flight_finish_and_the_run_pauses(self, cli, run):
        with cli.start("stop", run, "--json") as stopping:
            assert "2 calls in flight" in stopping.stderr.readline()
            let_answer(*"abc")
            assert json.loads(stopping.communicate()[0])["status"] == "paused"
        assert "Paused by " in flowtape.load(run).failure.message and not pids("c")
        assert_sound(run)
        assert flowtape.resume(run).calls.live == 1

    def test_now_interrupts_also_a_run_that_is_pausing(self, cli, run):
        with cli.start("stop", run) as stopping:
            stopping.stderr.readline()
            assert flowtape.stop(run, now=True).status == "interrupted"
            assert stopping.wait(60) == 0
        assert_sound(run)
        assert "not running: it is interrupted" in cli("stop", run, exit=2).stderr

    def test_now_does_not_wait_for_a_busy_script(self, cli, detach):
        let_answer("a")
        run = detach("await agent('a')\nwhile (true) {}", "a")
        journal = cli.store / "runs" / run / "journal.jsonl"
        eventually(lambda: '"event":"result"' in journal.read_text())
        assert flowtape.stop(run, now=True).status == "interrupted"
        assert flowtape.audit(run).ok

    @pytest.mark.parametrize("call", [1, 3], ids=["running", "queued"])
    def test_a_stopped_call_gives_null(self, cli, run, call):
        assert cli("stop", run, call, "--json").json["state"] == "failed"
        assert "already stopped by" in cli("stop", run, call, exit=2).stderr
        let_answer(*"abc")
        result = ended(run)
        assert (result.status, result.result[call - 1]) == ("degraded", None)
        assert result.failures[0].message.startswith("Stopped by ") and result.calls.failed == 1
        assert_sound(run)
        assert flowtape.resume(run).result == list("abc")

    def test_a_retried_call_starts_afresh(self, cli, run):
        assert "nothing to start afresh" in cli("stop", run, 3, "--retry", exit=2).stderr
        assert flowtape.stop(run, 1, retry=True).state == "running"
        first, second = eventually(lambda: len(pids("a")) == 2 and pids("a"))
        assert not running(first) and running(second)
        let_answer(*"abc")
        assert ended(run).result == list("abc")
        assert_sound(run)

    def test_a_retry_drops_the_conversation_and_its_edits(self, cli, monkeypatch):
        project = Project(cli, ["a"], sessions=True)

        async def be_retried(task):
            project.ending = None
            orders.send(project.path, orders.new("retry", 1, task.call))
            await asyncio.Event().wait()

        project.ending = "retry"
        monkeypatch.setattr(project, "_stop", be_retried)
        assert len(project.run(parallel("edit a; stop"))) == 2
        assert (project.lines("a"), project.steps_taken["edit a"]) == (["a", "edit a; stop"], 2)
        assert not project.sessions

    def test_a_retry_does_not_wait_for_a_rate_limit_nor_hide_it(self, cli):
        project, stops = Project(cli, ["a"], sessions=True), []

        def retry_once_limited(path):
            eventually(lambda: b'"rate_limit"' in (path / "journal.jsonl").read_bytes())
            return flowtape.stop(path, 1, retry=True)

        async def be_limited(task):
            project.ending = None
            stops.append(pool.submit(retry_once_limited, project.path))
            raise BackendError("rate_limit", "Slow down.", 280)

        project.ending, project._stop = "limit", be_limited
        with ThreadPoolExecutor() as pool:
            project.run(parallel("edit a; stop"))
        assert stops[0].result().state in ("running", "done")
        first, second = project.latest.calls[0].tries
        assert first.failed.error.kind == "rate_limit" and first.session != second.session
        assert (project.lines("a"), project.steps_taken["edit a"]) == (["a", "edit a; stop"], 2)

    def test_of_two_stops_at_once_one_is_told_of_the_other(self, run):
        with ThreadPoolExecutor() as pool:
            stops = [pool.submit(flowtape.stop, run, 1) for _ in range(2)]
        (refusal,) = (each.exception() for each in stops if each.exception())
        assert "already stopped by" in str(refusal)

    def test_a_stop_as_the_result_arrives_does_not_lose_it(self, cli):
        project = Project(cli, ["a"])

        async def answer_in_spite_of_it(task, reporter):
            project.path = Path(task.kill_marker).parent
            orders.send(project.path, orders.new("stop", 1, task.call))
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                return "paid for"

        project._ask = answer_in_spite_of_it
        project.run(parallel("a"))
        assert project.latest.result == ["paid for"]
        assert_sound(project.path)

    def test_nor_does_a_stop_during_the_last_snapshot(self, cli, monkeypatch):
        project, take = Project(cli, ["a"]), Workspace.take

        async def slowly(workspace, snapshots=None):
            await take(workspace, snapshots)
            if project.asked:
                orders.send(project.path, orders.new("stop", 1, 1))
                await asyncio.Event().wait()

        monkeypatch.setattr(Workspace, "take", slowly)
        project.run(parallel("read a"))
        assert project.latest.calls[0].order and project.latest.result == [json.dumps(["a\n"])]

    def test_a_kill_during_a_stop_ends_both_and_binds_no_resume(self, cli, run):
        with cli.start("stop", run, "--json") as stopping:
            stopping.stderr.readline()
            os.kill(holder(cli, run), signal.SIGKILL)
            assert json.loads(stopping.communicate()[0])["status"] == "interrupted"
        assert_sound(run)
        orders.send(cli.store / "runs" / run, orders.new("interrupt", 1))
        flowtape.resume(run, detach=True)
        eventually(lambda: not os.listdir(cli.store / "runs" / run / "orders"))
        let_answer(*"abc")
        assert ended(run).result == list("abc")


class TestAskingAPerson:
    @pytest.fixture
    def paused(self, cli):
        options = ("--backend", "command", "--command", "cat", "--max-agents", 2, "--args", "v1")
        return cli.run(GATED, *options, exit=4)["run_id"]

    def test_it_pauses_keeps_the_answer_and_is_free(self, cli, paused):
        shown = cli("show", paused).stdout
        assert (
            "call 2 asks: Ship v1?" in shown and f"next: flowtape answer {paused} 2 JSON" in shown
        )
        assert flowtape.resume(paused).status == "paused"
        assert 'takes JSON that fits {"' in cli("answer", paused, 2, "yes", exit=2).stderr
        cli("answer", paused, 2, '{"ok": 1}', exit=2)
        assert "does not ask a person" in cli("answer", paused, 1, "x", exit=2).stderr
        cli("answer", paused, 2, "@" + str(cli.write("../yes.json", '\ufeff{"ok": true}\r\n')))
        assert "already answered by" in cli("answer", paused, 2, '{"ok": false}', exit=2).stderr
        assert '"ok": true' in cli("show", paused, 2).stdout.partition("answer by ")[2]
        assert flowtape.resume(paused).result == [{"ok": True}, "ship"]
        assert_sound(paused)
        assert flowtape.resume(paused).calls.reused == 3
        assert flowtape.resume(paused, rerun=3, max_agents=3).ok
        assert (
            flowtape.run("flow.js", "v1", backend="command", command="cat", cache=True).status
            == "paused"
        )

    @pytest.mark.parametrize("used", [True, False])
    @pytest.mark.parametrize("change", [{"args": "v2"}, {"rerun": 1}])
    def test_it_is_asked_again_after_a_change_before_it(self, paused, used, change):
        flowtape.answer(paused, 2, {"ok": True})
        if used:
            assert flowtape.resume(paused).ok
        assert flowtape.resume(paused, max_agents=9, **change).failure.kind == "waiting"

    @pytest.mark.parametrize("used", [True, False])
    def test_rerun_takes_an_answer_back(self, paused, used):
        flowtape.answer(paused, 2, {"ok": True})
        if used:
            assert flowtape.resume(paused).ok
        assert flowtape.resume(paused, rerun=2).status == "paused"
        assert flowtape.resume(paused).status == "paused"
        flowtape.answer(paused, 2, {"ok": False})
        assert flowtape.resume(paused).result[0] == {"ok": False}

    @pytest.mark.skipif(os.geteuid() != 0, reason="only root can enter another user's run")
    def test_root_leaves_nothing_in_the_run_of_another_user(self, cli, paused):
        os.chown(folder := Path(flowtape.load(paused).path), 65534, -1)
        before = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
        for steer in (flowtape.stop, lambda run: flowtape.answer(run, 2, {"ok": True})):
            with pytest.raises(flowtape.InputError, match="belongs to user 65534"):
                steer(paused)
        assert {path: path.stat().st_mtime_ns for path in folder.iterdir()} == before

    def test_an_open_question_waits_and_the_plan_knows_a_kept_answer(self, cli, paused):
        @dataclass
        class Approval:
            ok: object

        run = flowtape.load(paused)
        assert (run.calls[1].state, run.calls.live, run.calls.cancelled) == ("waiting", 1, 0)
        assert "nobody answered" in flowtape.plan(paused).decisions[1].why
        with pytest.raises(flowtape.InputError, match="does not fit"):
            flowtape.answer(paused, 2, Approval(object()))
        assert flowtape.answer(paused, 2, Approval(True)).questions == []
        assert "keeps the answer of" in cli("show", paused, "--status", "waiting").stdout
        assert flowtape.plan(paused).decisions[1].reason == "answer-kept"
        assert "no longer holds" in flowtape.plan(paused, rerun=2).decisions[1].why
        assert flowtape.resume(paused).result[0] == {"ok": True}

    @pytest.mark.parametrize("how", [[], ["--now"]])
    def test_a_run_that_was_stopped_suggests_the_answer(self, cli, detach, how):
        let_answer("a")
        ask = "agent('Who?', { backend: 'human', timeoutMs: 1e6 })"
        run = detach(f"return parallel([() => {ask}, () => agent('a')])", "a")
        assert f"next: flowtape answer {run} 1 VALUE" in cli("stop", run, *how).stderr
        shown = cli("show", run).stdout
        assert "1 call asked a person:\n    call 1 asks: Who?" in shown
        assert f"next: flowtape answer {run} 1 TEXT" in shown

    def test_other_branches_go_on_and_a_live_run_gets_one_of_two_answers(self, detach):
        body = "return parallel([() => agent('Who?', { backend: 'human' }), () => agent('a')])"
        run = detach(body, "a", "--concurrency", 1)
        with ThreadPoolExecutor() as pool:
            given = {name: pool.submit(flowtape.answer, run, 1, name) for name in ("Ann", "Bo")}
        (taken,) = (name for name, each in given.items() if not each.exception())
        assert given[taken].result().state == "done"
        let_answer("a")
        assert ended(run).result == [taken, "a"]
        assert_sound(run)

    def test_a_timeout_keeps_the_run_going_and_a_dry_run_asks_nobody(self, cli):
        script = cli.script("return agent('Who?', { backend: 'human', timeoutMs: 100 })")
        assert flowtape.run(script, backend="command", command="cat").failures[0].kind == "timeout"
        assert flowtape.run(script, backend="dry").ok
        assert [each.code for each in flowtape.check(script).findings] == ["human-backend"]
