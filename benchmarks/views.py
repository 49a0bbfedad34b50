"""Time what looking at a run costs, as ratios of whole processes that take turns in each round."""

import argparse
import json
import os
import pty
import shutil
import sys
import tempfile
import termios
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from processes import Cost, measure, median, scrubbed_environment

FLOWTAPE = Path(sys.executable).with_name("flowtape")
WORKLOAD = Path(__file__).resolve().with_name("workloads") / "calls.js"

Command = list[str | Path]


def run_command(calls: int) -> Command:
    args = json.dumps({"shape": "fan-out", "calls": calls})
    options = ["--backend", "dry", "--concurrency", "16", "--max-agents", str(calls)]
    return [FLOWTAPE, "run", WORKLOAD, *options, "--args", args]


@contextmanager
def terminal(drawn: bytearray) -> Iterator[str]:
    """Yield the path of a terminal of 120 by 50, and keep what is written to it."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (50, 120))

    def drain() -> None:
        with suppress(OSError):
            while chunk := os.read(ours, 65536):
                drawn.extend(chunk)

    reader = threading.Thread(target=drain)
    reader.start()
    try:
        yield os.ttyname(theirs)
    finally:
        os.close(theirs)
        reader.join()
        os.close(ours)


def in_turns(commands: dict[str, Command], home: Path, rounds: int) -> dict[str, Cost]:
    env = scrubbed_environment(home) | {"TERM": "xterm-256color"}
    costs: dict[str, list[Cost]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            costs[name].append(measure(command, cwd=home, env=env)[0])
    return {name: median(each) for name, each in costs.items()}


def compare(costs: dict[str, Cost], figure: str, targets: dict[str, str]) -> None:
    """Print each command's figure against the first one's."""
    (base_name, base), *others = ((name, getattr(cost, figure)) for name, cost in costs.items())
    print(f"{base_name:<28} {base:6.2f} s {figure}")
    for name, value in others:
        print(f"{name:<28} {value:6.2f} s {figure} {value / base:6.2f}x  {targets.get(name, '')}")
    print()


def progress(home: Path, calls: int, rounds: int) -> None:
    run, drawn = run_command(calls), bytearray()
    with terminal(drawn) as path:
        commands = {
            f"run --quiet, {calls:,} calls": [*run, "--quiet"],
            "with plain lines": run,
            "with the live tree": ["/bin/sh", "-c", 'exec "$@" 2>"$0"', path, *run],
        }
        costs = in_turns(commands, home, rounds)
    if f"{calls:,}/{calls:,} agents".encode() not in drawn:
        raise SystemExit("The tree was not drawn.")
    compare(costs, "cpu", {"with the live tree": "target: under 1.10x"})
    commands = {name: [FLOWTAPE, name, "last"] for name in ("replay", "view", "show")}
    compare(in_turns(commands, home, rounds), "wall", {"view": "target: under 2x"})


def listing(home: Path, runs: int, rounds: int) -> None:
    _, output = measure([*run_command(1), "--json"], cwd=home, env=scrubbed_environment(home))
    summary = json.loads(output)
    first = Path(summary["path"])
    for number in range(1, runs):
        copy = shutil.copytree(first, first.with_name(f"wf_{number:012x}"))
        (copy / "run.json").write_text(json.dumps(summary | {"path": str(copy)}))
    commands: dict[str, Command] = {
        "--version": [FLOWTAPE, "--version"],
        f"ls, {runs:,} runs": [FLOWTAPE, "ls"],
        "ls --json": [FLOWTAPE, "ls", "--json"],
        "ls --all": [FLOWTAPE, "ls", "--all"],
    }
    compare(in_turns(commands, home, rounds), "wall", {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=5_000)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        progress(Path(home), options.calls, options.rounds)
    with tempfile.TemporaryDirectory() as home:
        listing(Path(home), options.runs, options.rounds)


if __name__ == "__main__":
    main()
