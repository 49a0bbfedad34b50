"""Measures each command's memory on a run with long prompts and results, and what a resume adds.

    python benchmarks/memory.py [--calls 10000] [--runs flowtape] [--only resume 'usage*']

Memory is the sum of the peaks of a command's processes that are alive at the same time. The default
needs 9 GB of disk.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import claude_reader
from processes import measure, scrubbed_environment

FLOWTAPE = Path(sys.executable).with_name("flowtape")
WORKLOAD = Path(__file__).with_name("workloads") / "large.js"
HELPER = (sys.executable, WORKLOAD.with_name("large_api.py"))
RUNS = ("flowtape", "edits", "client")
ENDLESS = """export const meta = { name: 'endless', description: 'Never waits' }
const text = 'x'.repeat(1e6)
for (let number = 0; ; number++) agent(number + text)
"""


def exits(code: int) -> tuple[str | Path, ...]:
    return ("sh", "-c", f'"$@" >/dev/null; test $? = {code}', "sh", FLOWTAPE)


class Collector(BaseHTTPRequestHandler):
    """Takes every span. It runs in this process, so its memory is no part of any figure."""

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


class Bench:
    """Runs commands in one folder, and prints a row for each."""

    def __init__(self, folder: Path, collector_port: int, options: argparse.Namespace) -> None:
        self.folder, self.collector_port, self.options = folder, collector_port, options
        calls = options.calls
        self.runs, self.out = folder / "flowtape/runs", str(folder / "out")
        self.project = folder / "project"
        self.project.mkdir(parents=True, exist_ok=True)
        self.environment = scrubbed_environment(folder)
        # A fan-out's prompts count against these, though they wait on disk.
        self.environment["FLOWTAPE_SCRIPT_MEMORY_MB"] = str(max(1024, calls * options.prompt >> 19))
        self.environment["FLOWTAPE_SCRIPT_TIMEOUT"] = str(max(30, calls // 500))
        self.to_collector = (
            "env",
            f"OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:{collector_port}",
        )
        self.with_content = (*self.to_collector, "OTEL_INSTRUMENTATION_GENAI_CAPTURE_CONTENT=true")
        self.other_store = ("env", f"FLOWTAPE_HOME={self.out}")
        sizes = {name: getattr(options, name) for name in ("calls", "shape", "prompt", "result")}
        self.args, self.edited = (json.dumps({**sizes, "task": task}) for task in ("Task", "Job"))

    def wants(self, name: str) -> bool:
        return not self.options.only or any(fnmatch(name, each) for each in self.options.only)

    def row(self, name: str, *command: str | Path, needed: bool = False) -> str:
        if not (needed or self.wants(name)):
            return ""
        cost, output = measure(command, cwd=self.project, env=self.environment, at_once=True)
        print(f"{name:<32} {cost.wall:7.2f} {cost.cpu:7.2f} {cost.megabytes:7.0f}", flush=True)
        shutil.rmtree(self.out, ignore_errors=True)
        return output

    def command(self, name: str, *words: str | Path, under: Sequence[str] = ()) -> str:
        """The name is the command and its flags, and after a comma what sets this case apart."""
        return self.row(name, *under, FLOWTAPE, *name.partition(",")[0].split(), *words)

    def function(self, call: str, case: str = "", under: Sequence[str] = ()) -> None:
        name = f"{call.partition('(')[0]}(){case}"
        self.row(name, *under, sys.executable, "-c", f"import flowtape; flowtape.{call}")

    def kept(self, name: str, *command: str | Path) -> str:
        """Return the id of the run that a command makes, unless the folder has it already."""
        note = self.folder / f"{name}.json"
        if not note.exists():
            note.write_text(self.row(name, *command, needed=True))
        return json.loads(note.read_text())["run_id"]

    @contextmanager
    def new_runs(self) -> Iterator[None]:
        before = set(self.runs.glob("*"))
        try:
            yield
        finally:
            for path in set(self.runs.glob("*")) - before:
                shutil.rmtree(path)


def reading(bench: Bench, run: str) -> None:
    command, out = bench.command, bench.out
    for name in ("replay", "audit", "show", "show --all --json", "show --markdown", "watch"):
        command(name, run)
    command("show --markdown --all", run)
    for name in ("usage", "usage --requests", "usage --by label", "usage --by phase", "changes"):
        command(name, run)
    command("ls")
    command("search", "faults")
    command("save", run, "--name", f"saved-{os.getpid()}")
    command("view", run, "-o", bench.folder / "page.html")
    command("extract", run, out)
    command("share --no-content", run, "-o", out)
    command("share", run, "-o", out)
    command("export --force", run, under=bench.to_collector)
    command("export --force, content", run, under=bench.with_content)
    command("export --all --force, content", under=bench.with_content)
    command("import", bench.runs / run, under=bench.other_store)
    bench.row("mcp", *HELPER, "mcp", run)


def running(bench: Bench, run: str, start: Sequence[str | Path]) -> None:
    command, args, edited = bench.command, bench.args, bench.edited
    command("resume --plan", run)
    command("resume --plan, edited", run, "--args", edited)
    size = (journal := bench.runs / run / "journal.jsonl").stat().st_size
    if command("resume", run):
        added = (journal.stat().st_size - size) / bench.options.calls
        print(f"  adds {added:.0f} bytes a call to a journal of {size / 1e6:,.0f} MB")
    command("run --estimate", *start, args)
    with bench.new_runs():
        if forked := command("resume --fork", run, "--json"):
            bench.row("rm", FLOWTAPE, "rm", "--yes", json.loads(forked)["run_id"], needed=True)
    with bench.new_runs():
        if exported := command("run, exporting", *start, edited, under=bench.with_content):
            other = json.loads(exported)["run_id"]
            bench.row("diff", *exits(1), "diff", run, other)
            bench.function(f"diff({run!r}, {other!r})")
            bench.row("ui", *HELPER, "ui", run, other)
    with bench.new_runs():
        # `dry` results are never taken from the cache, so a program answers here.
        answer = bench.folder / "answer.json"
        answer.write_text(json.dumps({"text": "x" * bench.options.result}))
        program = (*start, args, "--backend", "command", "--command", f"cat {answer}")
        if bench.wants("run --cache"):
            bench.row("run, on `command`", FLOWTAPE, "run", *program, needed=True)
            command("run --cache", *program)
    (endless := bench.folder / "endless.js").write_text(ENDLESS)
    with bench.new_runs():
        bench.row("endless loop", *exits(1), "run", endless, "--backend", "dry")


def library(bench: Bench, run: str) -> None:
    function, out, most = bench.function, bench.out, bench.options.calls
    for name in ("load", "replay", "audit", "plan", "resume", "markdown"):
        function(f"{name}({run!r})")
    function(f"usage({run!r}, requests=True)")
    function("list_runs()")
    function("search('faults')")
    function(f"save({run!r}, name='saved-{os.getpid()}-again')")
    function(f"view({run!r}, {str(bench.folder / 'page.html')!r})")
    function(f"extract({run!r}, {out!r})")
    function(f"share({run!r}, {out!r})")
    function(f"export({run!r}, force=True)", under=bench.with_content)
    function(f"import_runs({str(bench.runs / run)!r})", under=bench.other_store)
    function(f"estimate({str(WORKLOAD)!r}, {bench.args}, backend='dry', max_agents={most})")
    with bench.new_runs():
        if made := bench.row("run()", *HELPER, "library", WORKLOAD, bench.args, ""):
            bench.row("run(), cache", *HELPER, "library", WORKLOAD, bench.args, "cache")
            function(f"remove({json.loads(made)['run_id']!r})")


def editing(bench: Bench) -> None:
    """On a run whose agents each edited a file, and whose results are source code."""
    if not (bench.project / ".git").exists():
        measure(("git", "init"), cwd=bench.project, env=bench.environment)
    run = bench.kept("run(), edits", *HELPER, "edits", WORKLOAD, bench.args)
    last, out = bench.options.calls, bench.out
    for name in ("changes", "undo", "apply"):
        bench.command(f"{name}, edits", run)
    for name in ("changes", "undo", "apply"):
        bench.function(f"{name}({run!r})", ", edits")
    bench.command("checkout, edits", run, str(last), out)
    bench.function(f"checkout({run!r}, {last}, {out!r})", ", edits")
    bench.command("extract, edits", run, out)
    bench.command("view --transcripts, edits", run, "-o", bench.folder / "page.html")
    bench.command("share --transcripts, edits", run, "-o", out)


def client(bench: Bench) -> None:
    """On Claude Code's own files."""
    files, options = bench.folder / claude_reader.RUN_ID, bench.options
    if not files.exists():
        files.mkdir()
        words = " Review this change for faults, and say what you find."
        ends = ((words * (size // 50 + 1))[:size] for size in (options.prompt, options.result))
        claude_reader.build(files, options.calls, *ends)
    for name in ("show", "audit", "usage", "usage --by label", "replay"):
        bench.command(f"{name}, Claude Code", files)
    with bench.new_runs():
        if bench.command("import, Claude Code", files):
            bench.command("audit, Claude Code, imported", claude_reader.RUN_ID)
            bench.command("import, Claude Code, again", files)


def measure_all(bench: Bench) -> None:
    options = bench.options
    print(f"{f'{options.calls:,}, {options.shape}':<32} seconds     cpu      MB")
    start = (WORKLOAD, "--backend", "dry", "--max-agents", str(options.calls), "--json", "--args")
    if "flowtape" in options.runs:
        run = bench.kept("run", FLOWTAPE, "run", *start, bench.args)
        reading(bench, run)
        running(bench, run, start)
        library(bench, run)
    # Each in a store and a project of its own, so that the other rows do not read them.
    for name, measure_on in (("edits", editing), ("client", client)):
        if name in options.runs:
            measure_on(Bench(bench.folder / name, bench.collector_port, options))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--prompt", type=int, default=20_000, help="characters")
    parser.add_argument("--result", type=int, default=50_000, help="characters")
    parser.add_argument("--shape", choices=("fan-out", "sequence"), default="fan-out")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS, help="what to measure on")
    parser.add_argument("--only", nargs="+", help="names of rows, in which * stands for any text")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the runs for the next time")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        measure_all(Bench((options.keep or Path(folder)).resolve(), server.server_port, options))


if __name__ == "__main__":
    main()
