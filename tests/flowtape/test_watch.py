import json
import signal
import sys

from flowtape._recorder.journal.storage.writer import Writer
from tests.support.agents import eventually
from tests.support.journals import Journal

# Answers at once, but for the prompt "gate", at which it waits for a file and then fails.
AGENT = """
import os, sys, time
if sys.stdin.read() == "gate":
    deadline = time.monotonic() + 300
    while not os.path.exists("open") and time.monotonic() < deadline:
        time.sleep(0.01)
    sys.exit("shut")
"""
SCRIPT = "await agent('first'); await agent('gate'); log('through'); return 7"


def read_until(process, text):
    assert any(text in line for line in process.stderr), f"it never said {text!r}"


def test_it_follows_a_live_run_and_ends_as_that_does(cli):
    agent = f"{sys.executable} -IS {cli.write('agent.py', AGENT)}"
    with cli.start("run", cli.script(SCRIPT), "--backend", "command", "--command", agent) as run:
        try:
            read_until(run, "done 1 first")
            with cli.start("watch", "last") as impatient:
                read_until(impatient, "done 1 first")
                impatient.send_signal(signal.SIGINT)
                assert impatient.wait(60) == 130
            watcher = cli.start("watch", "last", "--json")
            read_until(watcher, "done 1 first")
            assert watcher.poll() is None
        finally:
            cli.write("open", "")
        stdout, stderr = watcher.communicate(timeout=60)
        assert run.wait(60) == watcher.returncode == 3
    assert json.loads(stdout)["result"] == 7
    assert "failed 2 gate" in stderr and "  | through\n" in stderr


def test_it_ends_when_the_writer_dies(cli):
    journal = Journal()
    journal.call("slow")
    with Writer(journal.save(cli)):
        watcher = cli.start("watch", "wf_hand", "--status", "running")
        read_until(watcher, "running 1 slow")
    eventually(lambda: watcher.poll() is not None)
    assert "interrupted: hand wf_hand" in watcher.communicate()[1]
    assert watcher.returncode == 130


def test_an_ended_run_is_told_at_once_through_the_filter(cli):
    journal = Journal(allow_failures=True)
    journal.answer(journal.call("good"))
    journal.answer(journal.call("bad"), error="broke")
    journal.end("degraded").save(cli)
    done = cli("watch", "wf_hand", "--status", "failed")
    assert done.stdout == "fine\n"
    assert "failed 2 bad: broke" in done.stderr and "good" not in done.stderr
