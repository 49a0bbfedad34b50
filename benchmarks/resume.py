"""Times resume, audit and diff against the dry run that made their recording.

    python benchmarks/resume.py [--calls 10000] [--repeats 5] [--against OTHER_FLOWTAPE]

Each figure is the median time of a whole process, as a share of the dry run's. With `--against`,
that is the dry run of another installation, such as an earlier commit's.
"""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from processes import Cost, measure, median, scrubbed_environment

FLOWTAPE = Path(sys.executable).with_name("flowtape")
WORKLOAD = Path(__file__).with_name("workloads") / "calls.js"


def one_round(
    folder: Path, shape: str, calls: int, against: Path | None
) -> Iterator[tuple[str, Cost]]:
    def flowtape(*arguments: str | Path, exits: int = 0) -> tuple[Cost, dict]:
        command = [FLOWTAPE, *arguments, "--json"]
        if exits:
            command = ["sh", "-c", f'"$@"; test $? = {exits}', "sh", *command]
        cost, output = measure(command, cwd=folder, env=scrubbed_environment(folder))
        return cost, json.loads(output)

    edited = folder / "edited.js"
    edited.write_text(WORKLOAD.read_text().replace("Task ${", "The job ${"))
    args = json.dumps({"calls": calls, "shape": shape})
    options = ("--backend", "dry", "--max-agents", str(calls), "--args", args)

    if against:
        command = [against, "run", WORKLOAD, *options, "--json"]
        yield (
            "other dry run",
            measure(command, cwd=folder, env=scrubbed_environment(folder / "other"))[0],
        )
    cost, first = flowtape("run", WORKLOAD, *options)
    yield "dry run", cost
    run = first["run_id"]
    same, other = (flowtape("run", each, *options)[1]["run_id"] for each in (WORKLOAD, edited))
    yield "audit", flowtape("audit", run)[0]
    yield "diff, no difference", flowtape("diff", run, same)[0]
    cost, report = flowtape("diff", run, other, exits=1)
    assert len(report["calls"]["changed"]) == calls
    yield "diff, every prompt changed", cost
    yield "resume --plan", flowtape("resume", run, "--plan")[0]
    cost, resumed = flowtape("resume", run)
    assert (resumed["calls"]["reused"], resumed["result"]) == (calls, first["result"])
    assert resumed["journal_bytes"] - first["journal_bytes"] < 400 * calls + 10_000
    yield "resume", cost
    flowtape("resume", same, "--script", edited)
    cost, report = flowtape("audit", same)
    assert sum(each["reason"] == "prompt-changed" for each in report["calls"]) == calls
    yield "audit of two attempts, every prompt changed", cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--against", type=Path, help="the absolute path of another flowtape")
    options = parser.parse_args()
    for shape in ("fan-out", "sequence"):
        costs: dict[str, list[Cost]] = defaultdict(list)
        for _ in range(options.repeats):
            with tempfile.TemporaryDirectory() as folder:
                for name, cost in one_round(Path(folder), shape, options.calls, options.against):
                    costs[name].append(cost)
        base = median(costs["other dry run" if options.against else "dry run"])
        print(f"{f'{options.calls:,} calls, {shape}':<46} seconds   wall    cpu")
        for name, cost in ((name, median(each)) for name, each in costs.items()):
            shares = f"{cost.wall / base.wall:5.2f}x {cost.cpu / base.cpu:5.2f}x"
            print(f"  {name:<44} {cost.wall:7.2f} {shares}")


if __name__ == "__main__":
    main()
