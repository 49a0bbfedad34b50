"""However a run is stopped, a resume pays only for what had not finished."""

import json
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.agents import eventually

KILLS = Path(__file__).parents[2] / "benchmarks" / "kills.py"
FAN_OUT = "return await parallel(args.map(prompt => () => agent(prompt)))"


def journal_of(cli):
    return next(cli.store.glob("runs/wf_*/journal.jsonl"), None)


def codes(report):
    return {finding["code"]: finding["severity"] for finding in report["findings"]}


@pytest.mark.parametrize(
    "stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda s: s.name
)
def test_a_run_stopped_after_30_of_59_results_resumes_with_the_other_29(cli, api, stop):
    prompts = [f"Task {number}" + " [[hang1]]" * (number >= 30) for number in range(59)]
    with cli.start("run", cli.script(FAN_OUT), "--args", json.dumps(prompts)) as process:
        eventually(lambda: journal_of(cli))
        eventually(lambda: journal_of(cli).read_bytes().count(b'"event":"result"') == 30)
        eventually(lambda: len(api.requests) > 30)
        process.send_signal(stop)
        process.communicate(timeout=60)
    killed = stop == signal.SIGKILL
    assert process.returncode == (-stop if killed else 128 + stop)
    if killed:
        with journal_of(cli).open("ab") as journal:
            journal.write(b'{"event":"result","delivery":31,"call":31,"value":"R:Ta')
        found = codes(cli("audit", "last", "--json").json)
        assert found["torn-tail"] == found["no-end"] == "warning"

    api.launch = 1
    resumed = cli("resume", "last", "--json").json
    assert resumed["result"] == [f"R:Task {number}" for number in range(59)]
    assert (resumed["calls"]["live"], resumed["calls"]["reused"]) == (29, 30)
    assert cli("resume", "last", "--json").json["calls"]["live"] == 0
    assert {each["prompt"] for each in api.requests if each["launch"]} == set(prompts[30:])

    report = cli("audit", "last", "--json").json
    assert (report["ok"], report["paid_twice"]) == (True, 0)
    assert codes(report).get("no-end") == ("info" if killed else None)
    reasons = {each["reason"] for each in report["calls"] if each["attempt"] == 2}
    assert {"reused", "unfinished-before"} == reasons - {"unstarted-before"}


def test_runs_killed_at_random_moments_lose_nothing():
    done = subprocess.run([sys.executable, KILLS, "--runs", "1"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "runs killed: 1\nfaults: 0\n" in done.stdout


def test_a_full_disk_stops_the_run_which_resumes_once_there_is_room(cli, api):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))

    body = "let last = 0; for (let n = 0; n < 30; n++) last = await agent(`Task ${n}`); return last"
    stopped = cli("run", cli.script(body), exit=4, preexec_fn=small_disk)
    assert "Cannot write to" in stopped.stderr and "Make room" in stopped.stderr
    assert f"flowtape resume {journal_of(cli).parent.name}" in stopped.stderr
    asked = len(api.requests)
    assert 0 < asked < 30

    assert "Cannot write to" in cli("resume", "last", exit=None, preexec_fn=small_disk).stderr
    assert len(api.requests) == asked

    assert cli("resume", "last", "--json").json["result"] == "R:Task 29"
    # Only the call whose result found no room was asked again.
    assert len(api.requests) in (30, 31)
    assert cli("audit", "last", "--json").json["paid_twice"] == 0


def test_a_run_that_finds_no_room_to_start_leaves_nothing_behind(cli):
    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    done = cli("run", cli.script(""), "--backend", "dry", exit=2, preexec_fn=no_room)
    assert "Make room" in done.stderr and journal_of(cli) is None
