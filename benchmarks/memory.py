"""Measures each command's memory on a run with long prompts and results, and what a resume adds.

    python benchmarks/memory.py [--calls 10000] [--shape fan-out] [--only run,resume]

Memory is the sum of the peaks of all of a command's processes. The default needs 5 GB of disk.
"""

import argparse
import json
import shutil
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from processes import measure, scrubbed_environment

FLOWTAPE = Path(sys.executable).with_name("flowtape")
WORKLOAD = Path(__file__).with_name("workloads") / "large.js"
HELPER = (sys.executable, WORKLOAD.with_name("large_api.py"))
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


def measure_all(folder: Path, collector_port: int, options: argparse.Namespace) -> None:
    calls, environment = options.calls, scrubbed_environment(folder)
    # A fan-out's prompts count against these, though they wait on disk.
    environment["FLOWTAPE_SCRIPT_MEMORY_MB"] = str(max(1024, calls * options.prompt >> 19))
    environment["FLOWTAPE_SCRIPT_TIMEOUT"] = str(max(30, calls // 500))
    runs, out = folder / "flowtape/runs", folder / "out"
    exporting = (
        "env",
        f"OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:{collector_port}",
        "OTEL_INSTRUMENTATION_GENAI_CAPTURE_CONTENT=true",
        FLOWTAPE,
    )

    def row(name: str, *command: str | Path, needed: bool = False) -> str:
        if options.only and name not in options.only.split(",") and not needed:
            return ""
        cost, output = measure(command, cwd=folder, env=environment)
        print(f"{name:<22} {cost.wall:7.2f} {cost.cpu:7.2f} {cost.megabytes:7.0f}", flush=True)
        shutil.rmtree(out, ignore_errors=True)
        return output

    def remove_all_but(*kept: str) -> None:
        for path in runs.iterdir():
            if path.name not in kept:
                shutil.rmtree(path)

    sizes = {name: getattr(options, name) for name in ("calls", "shape", "prompt", "result")}
    args, edited = (json.dumps({**sizes, "task": task}) for task in ("Task", "Job"))
    start = ("run", WORKLOAD, "--backend", "dry", "--max-agents", str(calls), "--json", "--args")
    print(f"{f'{calls:,}, {options.shape}':<22} seconds     cpu      MB")
    run = json.loads(row("run", FLOWTAPE, *start, args, needed=True))["run_id"]
    size = (journal := runs / run / "journal.jsonl").stat().st_size
    row("resume --plan", FLOWTAPE, "resume", run, "--plan")
    row("resume --plan edited", FLOWTAPE, "resume", run, "--plan", "--args", edited)
    if row("resume", FLOWTAPE, "resume", run):
        added = (journal.stat().st_size - size) / calls
        print(f"  adds {added:.0f} bytes a call to a journal of {size / 1e6:,.0f} MB")
    for name in ("replay", "audit", "show", "usage", "watch", "changes"):
        row(name, FLOWTAPE, name, run)
    row("show --all --json", FLOWTAPE, "show", run, "--all", "--json")
    row("ls", FLOWTAPE, "ls")
    row("search", FLOWTAPE, "search", "faults")
    row("view", FLOWTAPE, "view", run, "-o", folder / "page.html")
    row("extract", FLOWTAPE, "extract", run, out)
    row("share --no-content", FLOWTAPE, "share", run, "--no-content", "-o", out)
    row("share", FLOWTAPE, "share", run, "-o", out)
    row("export", *exporting, "export", run)
    row("import", "env", f"FLOWTAPE_HOME={out}", FLOWTAPE, "import", runs / run)
    row("mcp", *HELPER, "mcp", run)
    row("resume --fork", FLOWTAPE, "resume", run, "--fork")
    remove_all_but(run)
    if exported := row("run with export", *exporting, *start, edited):
        other = json.loads(exported)["run_id"]
        row("diff", *exits(1), "diff", run, other)
        row("ui", *HELPER, "ui", run, other)
    remove_all_but()
    if row("library", *HELPER, "library", WORKLOAD, args, ""):
        row("library with cache", *HELPER, "library", WORKLOAD, args, "cache")
    (folder / "endless.js").write_text(ENDLESS)
    row("endless loop", *exits(1), "run", "endless.js", "--backend", "dry")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--prompt", type=int, default=20_000, help="characters")
    parser.add_argument("--result", type=int, default=50_000, help="characters")
    parser.add_argument("--shape", choices=("fan-out", "sequence"), default="fan-out")
    parser.add_argument("--only", help="names of rows, with commas between them")
    with (
        tempfile.TemporaryDirectory() as folder,
        ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        measure_all(Path(folder), server.server_port, parser.parse_args())


if __name__ == "__main__":
    main()
