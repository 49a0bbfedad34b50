"""Times `import` and `usage` on many Claude Code runs, beside ccusage on the same folder.

The work is not the same: ccusage sums the usage in transcripts, and keeps nothing. Everything runs
in a network namespace that has only loopback, which needs Linux. Installing ccusage needs npm.
"""

import argparse
import json
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import client_runs
import environments
from processes import Cost, measure, median, scrubbed_environment

CCUSAGE = "ccusage@20.0.24"


def install_ccusage() -> Path:
    """Return its own program, which spares it the start of Node."""
    folder = environments.CACHE / CCUSAGE
    npm = ["npm", "install", "--ignore-scripts", "--silent", "--prefix", folder, CCUSAGE]
    subprocess.run(npm, check=True)
    (program,) = folder.glob("node_modules/@ccusage/*/bin/ccusage")
    program.chmod(0o755)
    return program


def one_round(flowtape: Path, ccusage: Path, home: Path, runs: int) -> dict[str, Cost]:
    costs, theirs = {}, home / "claude"
    store = Path(tempfile.mkdtemp(dir=home))
    env = scrubbed_environment(home) | {
        "CLAUDE_CONFIG_DIR": str(theirs),
        "FLOWTAPE_HOME": str(store),
    }

    def timed(name: str, *command: str | Path, **variables: str) -> dict:
        alone = ["unshare", "-rn", *command, "--json"]
        costs[name], output = measure(alone, cwd=home, env=env | variables)
        return json.loads(output)

    assert timed("ccusage claude daily", ccusage, "claude", "daily", "--offline")["daily"]
    by_day = [flowtape, "usage", "--by", "day"]
    sums = [timed("usage of the folder, not imported", *by_day, theirs / "projects")]
    assert timed("first import", flowtape, "import")["new"] == runs
    assert timed("second import", flowtape, "import")["unchanged"] == runs
    sums.append(timed("usage of the folder, imported", *by_day, theirs / "projects"))
    sums.append(timed("usage of the store", *by_day))
    elsewhere = {"FLOWTAPE_HOME": str(home / "empty")}
    sums.append(timed("usage of another store's folder", *by_day, store, **elsewhere))
    totals = {(each["total"]["runs"], each["total"]["input_tokens"]) for each in sums}
    assert len(totals) == 1, totals
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    flowtape, ccusage = environments.install_checkout() / "flowtape", install_ccusage()
    rounds = defaultdict(list)
    with tempfile.TemporaryDirectory(dir=environments.CACHE) as folder:
        client_runs.build(Path(folder, "claude"), options.runs)
        size = sum(path.stat().st_size for path in Path(folder).rglob("*.json*"))
        for _ in range(options.rounds):
            for name, cost in one_round(flowtape, ccusage, Path(folder), options.runs).items():
                rounds[name].append(cost)
    print(f"{options.runs:,} runs, {size / 1e6:.0f} MB, median of {options.rounds} rounds")
    print(f"{'':36}{'wall s':>8}{'cpu s':>8}{'wall ms a run':>15}")
    for name, costs in rounds.items():
        wall, cpu, _ = median(costs)
        print(f"{name:36}{wall:8.2f}{cpu:8.2f}{wall / options.runs * 1000:15.2f}")


if __name__ == "__main__":
    main()
