"""Compares four workers with one, and measures the coordinator's cpu for each call.

    python benchmarks/workers.py [--slots 4] [--waves 10]

Each call is one request that a mock API answers after a second. It needs the server that
.ci/install/temporal.sh installs. Exits with 1 if a target is missed.

All of it runs on this machine, and the server takes most of the cpu. On a busy machine, four
workers wait for the server, so compare the load with the cores before trusting a miss.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.cli import Cli
from tests.support.mock_api import MockApi
from tests.support.temporal import DevServer, start_workers

LEAST_SPEEDUP, MOST_CPU_MS = 3.5, 5.0
SCRIPT = "await parallel([...Array(args).keys()].map(n => () => agent(`call ${n}`)))"
# The first run loads all that a call needs, here and in every worker. The second is measured.
COORDINATOR = """import json, sys, time, flowtape
options = dict(temporal=sys.argv[1], queue=sys.argv[2], model="haiku", max_agents="none")
flowtape.run("flow.js", int(sys.argv[4]), concurrency=int(sys.argv[4]), **options)
began = time.process_time()
run = flowtape.run("flow.js", int(sys.argv[3]), **options).raise_for_status()
print(json.dumps(time.process_time() - began))
"""


def measure(cli: Cli, address: str, workers: int, slots: int, waves: int) -> tuple[float, float]:
    """Return calls a second, from the first request to the last answer, and cpu seconds a call."""
    queue, calls = f"of-{workers}", workers * slots * waves
    with MockApi(delay_ms=1000) as api:
        options = ("--temporal", address, "--queue", queue, "--concurrency", slots)
        keys = {"ANTHROPIC_BASE_URL": api.url, "ANTHROPIC_API_KEY": "dummy-key"}
        started = start_workers(cli, workers, *options, "--backend", "anthropic", env=keys)
        for worker in started:
            threading.Thread(target=worker.stdout.read, daemon=True).start()
        command = [
            sys.executable,
            "-c",
            COORDINATOR,
            address,
            queue,
            str(calls),
            str(workers * slots),
        ]
        cpu = json.loads(subprocess.check_output(command, cwd=cli.project, env=cli.env))
        cli.kill_all()
    requests = api.requests[workers * slots :]
    assert len(requests) == calls, "A call was paid for twice."
    return calls / (max(each["end"] for each in requests) - requests[0]["start"]), cpu / calls


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slots", type=int, default=4, help="calls at once on each worker")
    parser.add_argument("--waves", type=int, default=10, help="calls for each slot")
    given = parser.parse_args()
    rates = {}
    with tempfile.TemporaryDirectory() as folder, DevServer(Path(folder)) as server:
        cli = Cli(Path(folder))
        cli.script(SCRIPT)
        try:
            for workers in (1, 4):
                rates[workers], cpu = measure(
                    cli, server.address, workers, given.slots, given.waves
                )
                print(f"{workers} worker(s): {rates[workers]:.2f} calls/s, {cpu * 1000:.2f} ms cpu")
        finally:
            cli.kill_all()
    speedup = rates[4] / rates[1]
    print(f"Four against one: {speedup:.2f}x (at least {LEAST_SPEEDUP})")
    print(f"Load: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    print(f"Coordinator's cpu a call: {cpu * 1000:.2f} ms (under {MOST_CPU_MS:g})")
    return int(speedup < LEAST_SPEEDUP or cpu * 1000 >= MOST_CPU_MS)


if __name__ == "__main__":
    sys.exit(main())
