"""Time `search` against `grep -r`, and the list of `ui` against `ls`, over a large store."""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

from processes import scrubbed_environment

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.storage.writer import Writer
from flowtape._recorder.platform.clock import SECOND, now
from flowtape._recorder.settings import Settings

FLOWTAPE = Path(sys.executable).with_name("flowtape")
# English about code, with quotes, newlines and some characters that are not ASCII.
PROSE = "".join(topics.values())
# Each is in one run of a hundred. COMMON is in nearly every run, about four times.
RARE = ("deadlock", "connection refused", "Ошибка доступа", "権限がありません")
COMMON = "exception"
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
NAMES = ("review-branch", "bughunt", "deep-research", "triage", "until-green")


def events(number: int, calls: int, at: int) -> Iterator[ev.Event]:
    """Yield a run whose calls each have a prompt and a result of 1,000 characters."""
    chance = random.Random(number)

    def prose() -> str:
        start = chance.randrange(len(PROSE) - 1000)
        return PROSE[start : start + 1000]

    script = ev.ScriptRef(name=chance.choice(NAMES), description="", path="flow.js", source="s")
    model, settings = "claude-haiku-4-5", Settings(backend="anthropic")
    yield ev.RunCreated(format=ev.FORMAT, run_id=f"wf_{number:012x}", at=at)
    yield ev.SourceStored(id="s", text=prose())
    yield ev.AttemptStarted(number=1, at=at, script=script, settings=settings, cwd="/", recorder="")
    for call in range(1, calls + 1):
        tokens, start, at = chance.randrange(90_000), at, at + chance.randrange(20 * SECOND)
        usage = ev.Usage(input_tokens=tokens, output_tokens=300, cost_usd=tokens / 1e6)
        planted = " ".join(RARE) if call == 1 and number % 100 == 0 else ""
        yield ev.CallMade(call=call, prompt=prose(), key=f"k{call}", at=start)
        yield ev.TryStarted(call=call, backend="anthropic", model=model, at=start)
        yield ev.RequestMade(call=call, provider="", model=model, usage=usage, started=start, at=at)
        yield ev.Answered(delivery=call, call=call, value=prose() + planted, at=at)
    yield ev.AttemptEnded(status="completed", at=at)


def fill(store: Path, runs: int, calls: int) -> None:
    for number in range(runs):
        at = now() - (runs - number) * 1000 * SECOND
        with Writer(store / "runs" / f"wf_{number:012x}") as journal:
            for event in events(number, calls, at):
                journal.append(event)
            journal.save_summary()


def timed(command: list[str | Path], env: dict[str, str]) -> Callable[[], float]:
    def once() -> float:
        started = time.perf_counter()
        # Into /dev/null, grep would stop at its first match.
        subprocess.run(command, env=env, capture_output=True, check=True)
        return time.perf_counter() - started

    return once


def first_list(env: dict[str, str]) -> float:
    """Return how long a new server takes to give the page and the data of its list."""
    with subprocess.Popen([FLOWTAPE, "ui", "--no-open"], env=env, **PIPES) as server:
        try:
            origin, _, token = server.stdout.readline().decode().strip().partition("/?token=")
            started = time.perf_counter()
            for path in ("", "runs.json"):
                urllib.request.urlopen(f"{origin}/{token}/{path}").read()
            return time.perf_counter() - started
        finally:
            server.terminate()


def compare(ways: dict[str, Callable[[], float]], rounds: int, target: str) -> None:
    times = [[way() for way in ways.values()] for _ in range(rounds)]
    (base_name, name), (base, ours) = ways, map(statistics.median, zip(*times, strict=True))
    print(f"{name:<28} {ours:5.2f} s  {base_name} {base:5.2f} s  {ours / base:5.2f}x  {target}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5_000)
    parser.add_argument("--calls", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        env = scrubbed_environment(Path(home)) | {"LANG": "C.UTF-8"}
        store = Path(env["FLOWTAPE_HOME"])
        fill(store, options.runs, options.calls)
        size = sum(each.stat().st_size for each in store.glob("runs/*/journal.jsonl"))
        print(f"{options.runs:,} runs, {size / 1e6:,.0f} MB of journals")
        for text in (*RARE, COMMON):
            grep = timed(["grep", "-r", "--include=journal.jsonl", text, store], env)
            # Without --json, a search would stop after its first matches.
            search = timed([FLOWTAPE, "search", text, "--json"], env)
            compare({"grep -r": grep, f"search {text}": search}, options.rounds, "target: under 3x")
        ls = timed([FLOWTAPE, "ls", "--all"], env)
        ways = {"ls --all": ls, "ui, first list": lambda: first_list(env)}
        compare(ways, options.rounds, "target: under 1 s")


if __name__ == "__main__":
    main()
