"""What memory.py cannot do with one command: the library and the servers."""

import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

FLOWTAPE = str(Path(sys.executable).with_name("flowtape"))


def library(script: str, text: str, cache: str) -> None:
    import flowtape

    args = json.loads(text)
    answer = ("The change is sound. " * args["result"])[: args["result"]]

    async def backend(task: flowtape.Task) -> object:
        return {"text": task.prompt[:20] + answer}

    run = flowtape.run(
        script, args=args, backend=backend, max_agents=args["calls"], cache=bool(cache)
    )
    assert sum(len(call.prompt) > args["prompt"] for call in run.calls) == args["calls"]
    assert run.calls.reused == (args["calls"] if cache else 0)
    print(json.dumps({"run_id": run.run_id}))


def edits(script: str, text: str) -> None:
    """Record a run in which each agent edits a file of this folder, and answers in source code."""
    import flowtape

    args = json.loads(text)
    sources = sorted(Path(os.__file__).parent.glob("*.py"))
    code = "".join(each.read_text() for each in sources)

    def piece(number: int, size: int) -> str:
        return code[(start := number * size % (len(code) - size)) : start + size]

    def file_of(number: int) -> Path:
        return Path(f"{number % 100}/{number}.py")

    async def backend(task: flowtape.Task) -> object:
        with file_of(task.call).open("a") as file:
            file.write(f"# Reviewed in call {task.call}\n")
        return {"text": piece(task.call, args["result"])}

    for number in range(1, args["calls"] + 1):
        file_of(number).parent.mkdir(exist_ok=True)
        file_of(number).write_text(piece(number, 4000))
    run = flowtape.run(script, args=args, backend=backend, max_agents=args["calls"])
    print(json.dumps({"run_id": run.run_id}))


def ui(run: str, other: str) -> None:
    with subprocess.Popen([FLOWTAPE, "ui", "--no-open"], stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            root = server.stdout.readline().decode().strip().replace("?token=", "")
            opener = build_opener(ProxyHandler({}))
            for path in (
                "runs.json",
                f"runs/{run}/data",
                f"runs/{run}/call?call=1",
                f"runs/{run}/matches?text=nowhere",
                f"diff.json?old={run}&new={other}",
            ):
                opener.open(f"{root}/{path}").read()
        finally:
            server.terminate()


def mcp(run: str) -> None:
    client = {"name": "benchmark", "version": "1"}
    opening = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
    tools = [("show", {}), ("show", {"call": "1"}), ("audit", {}), ("wait", {})]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([FLOWTAPE, "mcp"], text=True, **pipes) as server:

        def send(**message: object) -> None:
            print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)

        def ask(id: int, method: str, params: object) -> None:
            send(id=id, method=method, params=params)
            reply = next(each for each in map(json.loads, server.stdout) if each.get("id") == id)
            assert not reply["result"].get("isError"), reply

        ask(0, "initialize", opening)
        send(method="notifications/initialized")
        for id, (name, more) in enumerate(tools, 1):
            ask(id, "tools/call", {"name": name, "arguments": {"run": run, **more}})


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
