"""Times the commands and library functions that commands.py, stops.py and store.py leave out.

    python benchmarks/features.py [--agents 100] [--only share,extract]

Each works on a run of that many agents, then of ten times as many, where each agent edited a file
and gave 4 KB of text. A figure is the cpu time of whole processes, as a multiple of `audit`'s on
the same run: that is what it costs to start, and to read the run once. `growth` is the larger
run's time over the smaller's.
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import claude_reader
from processes import measure, scrubbed_environment

FLOWTAPE = Path(sys.executable).with_name("flowtape")
WORKLOADS = Path(__file__).resolve().with_name("workloads")
SCRIPT = str(WORKLOADS / "edits.js")
FLOOR = "audit"
SESSION = "00000000-0000-0000-0000-000000000000"

Command = list[str | Path]


class Case(NamedTuple):
    name: str
    command: Command
    # The same through the library, as a call of one of its functions.
    function: str | None = None


def cases(home: Path, run: str, client_run: str, agents: int) -> Iterator[Case]:
    """Each may write to `out`. They are in an order in which each finds what it needs."""
    out = str(home / "out")

    def on_run(name: str, function: str, *words: str) -> Case:
        command, *flags = name.split()
        return Case(name, [FLOWTAPE, command, run, *flags, *words], function)

    yield on_run(FLOOR, f"audit({run!r})")
    yield Case("trust", [FLOWTAPE, "trust"], "trust()")
    yield on_run("changes", f"changes({run!r})")
    yield on_run("undo", f"undo({run!r})")
    yield on_run("apply", f"apply({run!r})")
    yield on_run("checkout", f"checkout({run!r}, {agents}, {out!r})", str(agents), out)
    yield Case("search", [FLOWTAPE, "search", "--all", "import"], "search('import')")
    yield on_run("share", f"share({run!r}, {out!r})", "-o", out)
    yield on_run("extract", f"extract({run!r}, {out!r})", out)
    yield on_run("save", f"save({run!r})")
    yield on_run("show --markdown", f"markdown({run!r})")
    yield on_run("usage --requests", f"usage({run!r}, requests=True)")
    yield Case(
        "export --all",
        [FLOWTAPE, "export", "--all", "--otlp-file", out],
        f"export(all=True, otlp_file={out!r})",
    )
    yield on_run("answer", f"answer({run!r}, {agents + 1}, 'yes')", str(agents + 1), "yes")
    yield Case("MCP tools", [sys.executable, WORKLOADS / "large_api.py", "mcp", run])
    yield Case(
        "view --transcripts",
        [FLOWTAPE, "view", client_run, "--transcripts", "-o", out],
        f"view({client_run!r}, {out!r}, transcripts=True)",
    )
    yield from hooks(home, agents)
    yield from new_runs(home, agents)


def hooks(home: Path, agents: int) -> Iterator[Case]:
    request = {"model": "claude-haiku-4-5", "usage": {"input_tokens": 100, "output_tokens": 20}}
    given = {"session": SESSION, "run": claude_reader.RUN_ID, "requests": [request] * agents}
    (file := home / "hook.json").write_text(json.dumps(given | {"models": []}))
    for name in ("caps", "price", "resume", "catch-up"):
        line = 'FLOWTAPE_MAX_COST=100 exec "$0" hook "$1" <"$2"'
        yield Case(f"hook {name}", ["sh", "-c", line, FLOWTAPE, name, file])


def new_runs(home: Path, agents: int) -> Iterator[Case]:
    args, most = {"agents": agents}, ("--max-agents", str(agents))
    yield Case(
        "run --estimate",
        [FLOWTAPE, "run", SCRIPT, "--estimate", "--args", json.dumps(args), *most],
        f"estimate({SCRIPT!r}, {args}, max_agents={agents})",
    )
    # The model is `cat`, and has this script ready.
    (draft := home / "draft.js").write_text(Path(SCRIPT).read_text())
    model = ("--backend", "command", "--command", f"cat {draft}")
    yield Case(
        "write",
        [FLOWTAPE, "write", "Review", "--size", "any", "--args", json.dumps(args), *model],
        f"write('Review', {args}, size='any', backend='command', command={model[-1]!r})",
    )
    commands = ("--args", json.dumps({"commands": agents // 10}), "--allow-exec", "echo *")
    passed = ("--expect", f"passed={agents // 10}")
    yield Case("exec, a tenth as many", [FLOWTAPE, "run", SCRIPT, *commands, *passed, *model])


def timings(home: Path, agents: int, library: bool, only: list[str]) -> Iterator[tuple[str, float]]:
    (project := home / "project").mkdir()

    def cpu(command: Command) -> float:
        return measure(command, cwd=project, env=scrubbed_environment(home))[0].cpu

    cpu(["git", "init"])
    cpu([sys.executable, WORKLOADS / "edits_api.py", str(agents)])
    (run,) = (each.name for each in (home / "flowtape/runs").iterdir())
    session = home / ".claude/projects/-project" / SESSION
    (client_run := session / "subagents/workflows" / claude_reader.RUN_ID).mkdir(parents=True)
    claude_reader.build(client_run, agents)
    (session / "workflows").mkdir()
    shutil.move(client_run / f"{claude_reader.RUN_ID}.json", session / "workflows")

    for name, command, function in cases(home, run, str(client_run), agents):
        if (only and name not in (FLOOR, *only)) or (library and not function):
            continue
        call = f"import flowtape; flowtape.{function}"
        yield name, cpu([sys.executable, "-c", call] if library else command)
        shutil.rmtree(home / "out", ignore_errors=True)
        (home / "out").unlink(missing_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--agents", type=int, default=100)
    parser.add_argument("--only", type=lambda names: names.split(","), help="names of rows")
    options = parser.parse_args()
    sizes = (options.agents, 10 * options.agents)
    for title, library in (("Commands", False), ("Library", True)):
        seconds: dict[str, list[float]] = defaultdict(list)
        for agents in sizes:
            with tempfile.TemporaryDirectory() as home:
                for name, cpu in timings(Path(home), agents, library, options.only):
                    seconds[name].append(cpu)
        print(f"\n{title:<24}" + "".join(f"{size:>16,}" for size in sizes) + "  growth")
        for name, row in seconds.items():
            pairs = zip(row, seconds[FLOOR], strict=True)
            cells = "".join(f"{cpu:8.2f}s{cpu / floor:6.1f}x" for cpu, floor in pairs)
            print(f"  {name:<22}{cells}{row[1] / row[0]:7.1f}x", flush=True)


if __name__ == "__main__":
    main()
