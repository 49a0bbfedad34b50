"""Times the reading of a Claude Code run beside orjson parsing the same files.

    python benchmarks/claude_reader.py [RUN] [--agents N]

Without RUN it builds a run of N agents in a scratch folder. Each transcript has the rows, and about
the 83 KB, that Claude Code 2.1.358 writes for a trivial agent, with filler for the client's prose.
"""

import argparse
import hashlib
import resource
import statistics
import tempfile
import time
from pathlib import Path

import orjson

from flowtape._recorder.context import Context
from flowtape._replay.claude.convert import recording
from flowtape._replay.claude.files import find

ROUNDS = 9
RUN_ID = "wf_00000000-000"
AT = "2026-01-01T00:00:00.000Z"
PREVIEW = 400
ATTACHMENT_BYTES = (1000, 1200, 600, 14000, 1000, 300, 1000, 2800, 25000)
REQUEST_BYTES = (17000, 1700, 8000, 1100, 4000)


def chained(*parts):
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def filler(size):
    entry = {"name": "tool", "description": 'A line of "prose" about it.\n' * 14}
    return [entry] * (size // len(orjson.dumps(entry)))


def transcript(agent, prompt, result):
    start = {"parentUuid": agent, "isSidechain": True, "agentId": agent}
    end = {"timestamp": AT, "cwd": "/project", "version": "2.1.358"}
    framed = f"[Workflow harness — computed task]\n  {prompt}"
    yield {**start, "type": "user", "message": {"role": "user", "content": framed}, **end}
    for size in ATTACHMENT_BYTES:
        yield {**start, "attachment": {"content": filler(size)}, "type": "attachment", **end}
    for size in REQUEST_BYTES:
        yield {"type": "api-request-blob", "agentId": agent, "content": filler(size), **end}
    message = {
        "id": f"msg_{agent}",
        "model": "claude-haiku-4-5",
        "content": [{"type": "text", "text": result}],
        "stop_reason": "end_turn",
        "usage": {"input_tokens": 100, "output_tokens": 20},
    }
    yield {**start, "message": message, "type": "assistant", **end}


def write_lines(path, rows):
    path.write_bytes(b"".join(orjson.dumps(row) + b"\n" for row in rows))


def preview(text):
    return text if len(text) <= PREVIEW else text[:PREVIEW] + "…"


def build(folder, agents, prompt_end="", result_end=""):
    """Each prompt and result is a few words, and then the given end."""
    progress = []
    with (folder / "journal.jsonl").open("wb") as journal:
        for index in range(agents):
            agent, label = f"a{index:016x}", f"Item {index}"
            prompt, result = label + prompt_end, f"Done {index}{result_end}"
            key = "v2:" + chained(chained("", "parallel", f"slot:{index}"), prompt, "{}")
            for line in ({"type": "started", "label": label}, {"type": "result", "result": result}):
                journal.write(orjson.dumps({**line, "key": key, "agentId": agent}) + b"\n")
            write_lines(folder / f"agent-{agent}.jsonl", transcript(agent, prompt, result))
            row = {"type": "workflow_agent", "index": index + 1, "agentId": agent, "state": "done"}
            progress.append(
                {**row, "promptPreview": preview(prompt), "resultPreview": preview(result)}
            )
    script = (
        "export const meta = { name: 'wide', description: 'A fan-out' }\n"
        f"const items = Array.from({{ length: {agents} }}, (_, i) => `Item ${{i}}`)\n"
        f"const end = {orjson.dumps(prompt_end).decode()}\n"
        "const ask = item => agent(item + end).then(result => result.length)\n"
        "return (await parallel(items.map(item => () => ask(item)))).length\n"
    )
    record = {
        "runId": RUN_ID,
        "workflowName": "wide",
        "script": script,
        "status": "completed",
        "result": agents,
    }
    write_lines(folder / f"{RUN_ID}.json", [{**record, "workflowProgress": progress}])


def paths_of(files):
    named = [files.journal, files.run_file, *files.sessions, *files.transcripts.values()]
    return [path for path in named if path]


def parse_with_orjson(paths):
    for path in paths:
        for line in path.read_bytes().splitlines():
            orjson.loads(line)


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def measure(path):
    # The first reading pays for imports and the price list.
    run = recording.read(find.find(path), Context.current()).run
    assert run.latest.started.launch.reproduced, "the script did not give the recording"
    paths = paths_of(find.find(path))
    rounds = [
        (
            seconds(lambda: recording.read(find.find(path), Context.current())),
            seconds(lambda: parse_with_orjson(paths)),
        )
        for _ in range(ROUNDS)
    ]
    ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
    ratio = statistics.median(a / b for a, b in rounds)
    size = sum(path.stat().st_size for path in paths) / 1e6
    peak = sum(
        resource.getrusage(who).ru_maxrss
        for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    print(f"{len(run.latest.calls):,} agents, {size:.0f} MB, median of {ROUNDS} rounds")
    print(f"flowtape {ours:.3f} s, orjson {theirs:.3f} s, ratio {ratio:.2f}")
    print(f"peak memory at most {peak / 1024:.0f} MB, the script's process included")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", nargs="?", type=Path, help="a run that Claude Code recorded")
    parser.add_argument("--agents", type=int, default=1000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not options.run:
            build(Path(scratch), options.agents)
        measure((options.run or Path(scratch)).resolve())


if __name__ == "__main__":
    main()
