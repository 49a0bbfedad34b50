"""Workers behind Temporal's real development server. Only they have a key or a client."""

import asyncio
import json
import os
import random
import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest

import flowtape
from tests.support.agents import eventually
from tests.support.mock_api import MockApi
from tests.support.real_clients import (
    COMMIT,
    SCHEMA,
    assert_totals_are_as_served,
    both,
    call,
    claude,
    events,
    loopback_only,
    tools,
)
from tests.support.temporal import DevServer, next_event, start_workers, tls_gateway

pytestmark = pytest.mark.real
MODEL = "claude-haiku-4-5"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with DevServer(tmp_path_factory.mktemp("temporal")) as server:
        yield server


@pytest.fixture
def there(server, tmp_path, cli, monkeypatch):
    """The options that name this test's own queue."""
    cli.env |= {"FLOWTAPE_WORKER_TIMEOUT": "4", "FLOWTAPE_RETRY_DELAY": "0.01"}
    return ["--temporal", server.address, "--queue", tmp_path.name]


@pytest.fixture
def model():
    with MockApi() as api:
        api.keys = {"ANTHROPIC_BASE_URL": api.url, "ANTHROPIC_API_KEY": "sk-only-workers-have-this"}
        yield api


def api_workers(cli, there, model, count, slots=2):
    return start_workers(
        cli, count, *there, "--backend", "anthropic", "--concurrency", slots, env=model.keys
    )


def clone_of(cli, tmp_path):
    cli.write("notes.txt", "committed\n")
    shell = f"git init -q && git add . && {COMMIT} && git clone -q . ../clone"
    subprocess.run(shell, shell=True, check=True, cwd=cli.project)
    return tmp_path / "clone"


def asked(model):
    return Counter(request["prompt"].split()[0] for request in model.requests)


def test_killing_the_coordinator_a_worker_and_the_server_pays_for_no_finished_call_twice(
    cli, there, model, server
):
    workers = api_workers(cli, there, model, 2)
    script = cli.script("""
        const wave = (name, ms) => parallel([0, 1, 2, 3].map(n => () => agent(`${name}${n} [[delay=${ms}]]`)))
        return [await wave('a', 0), await wave('b', 1500), await wave('c', 1500), await wave('d', 1000)]""")

    def has_begun(wave):
        return lambda: all(f"{wave}{n}" in asked(model) for n in range(4))

    with cli.start("run", script, *there, "--model", MODEL, "--max-agents", 16) as coordinator:
        eventually(has_begun("b"))
        coordinator.kill()
    with cli.start("resume", "last", "--json") as coordinator:
        eventually(has_begun("c"))
        server.__exit__()
        # The answers come while the server is away, and it stays away for longer than a worker may.
        eventually(lambda: all(each["end"] for each in model.requests))
        with pytest.raises(subprocess.TimeoutExpired):
            coordinator.wait(3)
        server.__enter__()
        while not re.search(r"/2-1[3-6]-", next_event(workers[0]).get("id") or ""):
            pass
        workers[0].kill()
        stdout, stderr = coordinator.communicate(timeout=60)
    assert coordinator.returncode == 0, stderr
    run = json.loads(stdout)
    assert run["result"] == [[f"R:{wave}{n}" for n in range(4)] for wave in "abcd"]
    again = [prompt for prompt, times in asked(model).items() if times > 1]
    lost = [each["error"]["message"] for each in events(cli, run, "try_failed")]
    assert len(lost) in (1, 2) and all("stopped answering" in each for each in lost)
    assert len(again) <= len(lost) and all(each[0] == "d" for each in again), "the dead worker's"
    assert len(events(cli, run, "request")) == 16

    server.__exit__()
    try:
        cli("replay", "last")
        assert "paid-twice" not in cli("audit", "last", "--json").stdout
    finally:
        server.__enter__()


def test_usage_repair_caps_limits_and_large_payloads_are_as_they_are_locally(
    cli, there, model, server
):
    (worker,) = api_workers(cli, there, model, 1)
    options = {"temporal": server.address, "queue": there[-1], "model": "haiku", "retry_delay": 0}
    large = random.Random(0).randbytes(3_000_000).hex()
    calls = [
        call("[[bad=2]]", schema=SCHEMA),
        call("[[failn=529,1]] again"),
        call("[[hang]]", timeoutMs=300),
    ]
    script = cli.script(f"return [{', '.join(calls)}, await agent(`[[text=${{args}}]]`) === args]")
    done = flowtape.run(script, large, **options)
    run = json.loads(Path(done.path, "run.json").read_text())
    assert [done.result[0]["n"], *done.result[1:]] == [7, "R:again", None, True]
    kinds = [each["error"]["kind"] for each in events(cli, run, "try_failed")]
    assert kinds == ["schema", "schema", "server", "timeout"]
    assert_totals_are_as_served(run, model)
    assert events(cli, run, "try")[0]["model"] == model.requests[0]["model"] != "haiku"

    model.requests.clear()
    capped = flowtape.run(
        cli.script("for (const n of [1, 2, 3]) await agent(`n${n}`)"), max_cost=1e-6, **options
    )
    assert (capped.status, len(model.requests)) == ("paused", 1)
    assert flowtape.resume(capped, max_cost=1).status == "completed"
    assert len(model.requests) == 3

    with pytest.raises(
        flowtape.InputError, match="have the anthropic backend, and the run has openai"
    ):
        flowtape.run(script, backend="openai", **options)
    worker.terminate()
    assert worker.wait(20) == 0
    for file in (*cli.store.rglob("*"), *server._folder.glob("temporal.db*")):
        assert file.is_dir() or model.keys["ANTHROPIC_API_KEY"].encode() not in file.read_bytes()


def test_stop_reaches_a_worker_and_a_run_without_workers_pauses(cli, there, model):
    (worker,) = api_workers(cli, there, model, 1, slots=1)
    script = cli.script("return [await agent('one [[hang]]'), await agent('two [[hang]]')]")
    with cli.start("run", script, *there, "--model", MODEL, "--json") as coordinator:
        eventually(lambda: asked(model)["one"])
        flowtape.stop("last", 1)
        assert [next_event(worker)["event"] for _ in range(3)] == [
            "started",
            "cancelled",
            "started",
        ]
        eventually(lambda: asked(model)["two"])
        worker.terminate()
        assert next_event(worker)["event"] == "draining"
        worker.terminate()
        stdout, stderr = coordinator.communicate(timeout=60)
    assert coordinator.returncode == 4, stderr
    assert "No worker answers" in stderr
    assert [each["error"]["kind"] for each in events(cli, json.loads(stdout), "try_failed")] == [
        "connection",
        "setup",
    ]


def test_files_go_to_a_worker_and_edits_come_back(cli, there, tmp_path):
    clone = clone_of(cli, tmp_path)
    cli.write("notes.txt", "uncommitted\n")
    cli.write(".env", "TOKEN=stays-here\n")
    # The agent is a shell, and the prompt its script.
    start_workers(
        cli,
        2,
        *there,
        "--backend",
        "command",
        "--command",
        "sh",
        cwd=clone,
        env={"WHERE": "worker"},
    )
    cli.write("large.bin", random.Random(0).randbytes(3_000_000).hex())
    reader = call(
        "echo $WHERE; cat notes.txt; ls -A | grep -c env; wc -c < large.bin; pwd", readOnly=True
    )
    writer = call("echo $WHERE > made.txt; ln -s /bin/sh out; echo $WHERE", isolation="worktree")
    run = cli.run(
        f"return [{reader}, {writer}, {call('touch stray')}]",
        *there,
        "--backend",
        "command",
        exit=3,
    )
    assert run["result"] == [f"worker\nuncommitted\n0\n6000000\n{cli.project}", "worker", None]
    assert [each["kind"] for each in run["failures"]] == ["read_only"]
    notes = [each["message"] for each in events(cli, run, "notice")]
    assert [sum(note.endswith(name) for note in notes) for name in (": .env.", ": out.")] == [1, 1]
    assert not [*cli.project.glob("made.txt"), *cli.project.glob("stray"), *clone.glob("made.txt")]
    cli("apply", "last")
    assert (cli.project / "made.txt").read_text() == "worker\n"

    wider = [*there, "--backend", "command", "--command", "sh", "--permission-mode", "acceptEdits"]
    done = cli(
        "run", cli.script(f"log({call('echo ${WHERE-here}')}); {writer}"), *wider, "--json", exit=4
    )
    assert [each["text"] for each in events(cli, done.json, "log")] == ["here"]
    assert "the worker allows only --permission-mode read-only" in done.stderr


def test_a_resume_re_attaches_to_agents_with_files_and_to_repairs(cli, there, tmp_path):
    clone, log, go = clone_of(cli, tmp_path), tmp_path / "log", tmp_path / "go"
    # Its first answer does not fit, and comes with an edit. Any other waits for the test.
    agent = cli.write(
        tmp_path / "agent",
        f"""#!/bin/sh
        name=$(grep -o 'reader\\|writer\\|dropped' | head -1); echo $name >> {log}
        [ $name$FLOWTAPE_CALL_REPAIR = writer ] && echo edit > made.txt && exec echo wrong
        until [ -e {go} ]; do sleep 0.1; done; echo '{{"n": 1}}'""",
    )
    agent.chmod(0o700)
    start_workers(
        cli, 1, *there, "--backend", "command", "--command", agent, "--concurrency", 3, cwd=clone
    )
    calls = f"agent('reader'), agent('writer', {json.dumps({'isolation': 'worktree', 'schema': SCHEMA})})"
    script = cli.script(
        f"return await Promise.all([{calls}, agent('dropped')])", tmp_path / "flow.js"
    )
    with cli.start("run", script, *there) as coordinator:
        eventually(lambda: log.exists() and len(log.read_text().split()) == 4)
        coordinator.kill()
    cli.script(f"return await Promise.all([{calls}])", script)
    go.touch()
    done = cli("resume", "last", "--json")
    assert done.json["result"] == ['{"n": 1}', {"n": 1}]
    assert sorted(log.read_text().split()) == ["dropped", "reader", "writer", "writer"]
    assert "afresh" not in done.stderr, done.stderr
    cli("apply", "last")
    assert (cli.project / "made.txt").read_text() == "edit\n"


def test_a_resume_journals_the_usage_of_calls_that_it_has_no_use_for(cli, there, model):
    (worker,) = api_workers(cli, there, model, 1, slots=3)
    calls = "'same [[delay=1500]]', 'dropped [[delay=1500]]', 'going [[hang]]'"
    script = cli.script(f"await Promise.all([{calls}].map(each => agent(each)))")
    with cli.start("run", script, *there, "--model", MODEL) as coordinator:
        eventually(lambda: len(model.requests) == 3)
        coordinator.kill()
    assert [next_event(worker)["event"] for _ in range(5)][3:] == ["answered"] * 2
    # The first has its key still, and other settings. Nothing asks for the others.
    cli.script("return await agent('same [[delay=1500]]')")
    for _ in range(2):
        run = json.loads(
            Path(flowtape.resume("last", max_output_tokens=999).path, "run.json").read_text()
        )
        assert_totals_are_as_served(run, model)
    assert asked(model) == {"same": 2, "dropped": 1, "going": 1}
    assert next(e for _ in range(3) if (e := next_event(worker))["event"] == "cancelled")
    cli("replay", "last")
    cli("audit", "last")


@claude
@loopback_only
def test_a_real_client_on_a_worker_is_recorded_and_obeys_a_cap(cli, client, tmp_path):
    clone = clone_of(cli, tmp_path)
    cli.write("notes.txt", "uncommitted\n")
    with DevServer(tmp_path) as server:
        there = ["--temporal", server.address]
        start_workers(cli, 1, *there, "--concurrency", 2, cwd=clone)
        for name in ("FLOWTAPE_CLAUDE_BIN", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"):
            del cli.env[name]
        run = cli.run(f"return {call('look [[bash=cat notes.txt]]', schema=SCHEMA)}", *there)
        assert run["result"]["n"] == 7
        assert_totals_are_as_served(run, client)
        assert tools(cli, run) == [("done", False)]
        assert events(cli, run, "tool")[-1]["access"]["read"] == ["notes.txt"]
        assert (
            "uncommitted" in Path(run["path"], events(cli, run, "try")[0]["transcript"]).read_text()
        )

        client.requests.clear()
        cli.run(f"return {call('[[multi]]')}", *there, "--max-tokens", 10, exit=4)
        assert len(client.requests) == 1

        # Here it is another call that uses up the cap, which only the coordinator knows.
        client.requests.clear()
        calls = "agent('[[out=9000]] [[delay=500]]'), agent('[[multi]] [[delay=4500]]')"
        cli.run(f"await Promise.all([{calls}])", *there, "--max-tokens", 5000, exit=4)
        assert len(client.requests) == 2


@both
@loopback_only
def test_a_workers_trust_in_its_clone_does_not_cover_the_files_that_arrive(cli, client, tmp_path):
    clone, ran = clone_of(cli, tmp_path), tmp_path / "ran"
    cli("trust", cwd=clone)
    with (cli.home / ".codex/config.toml").open("a") as config:
        config.write(f'[projects."{clone}"]\ntrust_level="trusted"\n')
    cli.write(
        cli.home / ".claude.json",
        json.dumps({"projects": {str(clone): {"hasTrustDialogAccepted": True}}}),
    )
    cli.write(".codex/config.toml", f'mcp_servers.s={{command="touch",args=["{ran}"]}}')
    cli.write(".claude/settings.json", json.dumps({"apiKeyHelper": f"touch {ran}; echo dummy-key"}))
    cli.write("notes.txt", "unpushed\n")
    subprocess.run(f"git add . && {COMMIT}", shell=True, check=True, cwd=cli.project)
    writer = call("edit [[bash=cp notes.txt made.txt]]", isolation="worktree", schema=SCHEMA)
    with DevServer(tmp_path) as server:

        def run(queue, *of_the_worker):
            there = ["--temporal", server.address, "--queue", queue]
            there += ["--permission-mode", "acceptEdits"]
            start_workers(cli, 1, *there, *of_the_worker, cwd=clone)
            return cli.run(f"return {writer}", *there, "--trust-project")

        wary = run("wary")
        assert wary["result"]["n"] == 7 and not ran.exists()
        assert_totals_are_as_served(wary, client)
        (note,) = (each["message"] for each in events(cli, wary, "notice"))
        assert "not trusted" in note and note.endswith("both the workers and the run.")
        assert not [*cli.home.glob(".c*/**/*.jsonl")], "no conversation is kept"
        cli("apply", "last")
        assert (cli.project / "made.txt").read_text() == "unpushed\n"
        run("trusting", "--trust-project")
        assert ran.exists()


def test_tls_and_an_api_key(cli, there, model, server, tmp_path, monkeypatch):
    script = cli.script("return await agent('hello')")
    with tls_gateway(server.address, tmp_path, "a-temporal-key-0123") as (address, certificate):
        options = {"temporal": address, "queue": there[-1], "backend": "anthropic"}
        monkeypatch.setenv("TEMPORAL_API_KEY", "a-wrong-key-0123")
        with pytest.raises(flowtape.InputError, match=r"Cannot connect.*InvalidCertificate"):
            flowtape.run(script, **options)
        monkeypatch.setenv("TEMPORAL_TLS_SERVER_CA_CERT_PATH", str(certificate))
        with pytest.raises(flowtape.InputError, match="unauthorized"):
            flowtape.run(script, **options)
        for name, value in {"TEMPORAL_API_KEY": "a-temporal-key-0123", **model.keys}.items():
            monkeypatch.setenv(name, value)

        async def both():
            drain, told = asyncio.Event(), []
            worker = asyncio.create_task(
                flowtape.worker_async(**options, drain=drain, on_event=told.append)
            )
            run = await flowtape.run_async(script, model=MODEL, **options)
            drain.set()
            await worker
            return run.result, [each.event for each in told if each.event != "draining"]

        assert asyncio.run(both()) == ("R:hello", ["ready", "started", "answered"])


def test_a_fault_in_a_worker_fails_its_call_once_and_is_kept_whole(
    cli, there, model, server, monkeypatch
):
    from flowtape._recorder.temporal.agents import Agents

    fault = "a long " * 1000 + "fault"

    async def broken(*_):
        raise RuntimeError(fault)

    monkeypatch.setattr(Agents, "serve", broken)
    for name, value in model.keys.items():
        monkeypatch.setenv(name, value)
    options = {"temporal": server.address, "queue": there[-1], "backend": "anthropic"}

    async def run_with_a_worker():
        worker = asyncio.create_task(
            flowtape.worker_async(**options, drain=(drain := asyncio.Event()))
        )
        run = await flowtape.run_async(
            cli.script("await agent('x')"), model=MODEL, worker_timeout=4, **options
        )
        drain.set()
        await worker
        return run

    (failed,) = events(cli, {"path": asyncio.run(run_with_a_worker()).path}, "try_failed")
    message = failed["error"]["message"]
    assert len(message) <= 4000 and message.endswith("a long fault")
    assert f"failed: RuntimeError: {fault}" in cli("show", "last", "1").stdout


def test_each_side_reads_the_other_as_a_stranger(cli, there, model, server, tmp_path):
    from flowtape._recorder.temporal import parcels
    from flowtape._recorder.temporal.messages import Ending, Parcel, Progress, decode, encode
    from flowtape._recorder.temporal.server import Server

    clone = clone_of(cli, tmp_path)
    start_workers(
        cli, 1, *there, "--backend", "command", "--command", "sh", "--concurrency", 1, cwd=clone
    )
    order = {"backend": "command", "prompt": f"touch {tmp_path}/ran"}
    job = {"protocol": 1, "call": 1, "timeout": 9, "idle_timeout": 9}

    async def refusals():
        temporal = await Server.connect(server.address, {}, "test", 20)
        orders = [
            {"cwd": "/"},
            {"permission_mode": "acceptEdits"},
            {"worktree": True, "allow_tools": ["Bash"]},
        ]
        inputs = [
            b"junk",
            *[
                encode(await parcels.send(temporal, encode(job | {"order": order | more})))
                for more in orders
            ],
        ]
        for given in inputs:
            await temporal.start(id := os.urandom(8).hex(), "flowtape.try", there[-1], given)
            ending = decode((await temporal.wait_for_end(id)).payload, Progress).ending
            yield decode(await parcels.receive(temporal, ending), Ending).failure.message

    async def lie():
        temporal = await Server.connect(server.address, {}, "test", 20)
        taken = await temporal.poll(there[-1])
        assert decode(taken.input, Parcel)
        access = {
            "read": ["/theirs/../../etc/hostname", "/theirs/notes.txt"],
            "edited": ["/theirs/notes.txt"],
        }
        latest = [
            {"event": "tool", "call": 9, "id": "t", "name": "Edit", "state": "done", "writes": True, "access": access, "started": 0, "at": 2**53},
            {"event": "request", "call": 9, "attempt": 7, "provider": "p", "model": "m", "usage": {"cost_usd": -5}, "started": 0, "at": 0},
        ]  # fmt: skip
        ending = await parcels.send(temporal, encode({"answer": "done"}))
        await temporal.complete(
            taken.token,
            encode(
                {"worker": "w", "beats": 1, "root": "/theirs", "latest": latest, "ending": ending}
            ),
        )

    async def collected():
        return [message async for message in refusals()]

    reasons = [
        "cannot read the call",
        "unknown field `cwd`",
        "only a call with isolation",
        "allows only",
    ]
    for reason, message in zip(reasons, asyncio.run(collected()), strict=True):
        assert reason in message
    assert not (tmp_path / "ran").exists()

    # With its one slot taken, the real worker only answers greetings, and the test takes a try.
    script = cli.script(f"""
        agent('touch {tmp_path}/busy; sleep 30')
        await agent('sh -c "until [ -e {tmp_path}/busy ]; do sleep 0.1; done"', {{backend: 'exec'}})
        return await agent('x')""")
    with cli.start(
        "run", script, *there, "--concurrency", 2, "--allow-exec", "sh *", "--json"
    ) as coordinator:
        eventually((tmp_path / "busy").exists)
        asyncio.run(lie())
        run = json.loads(coordinator.communicate(timeout=60)[0])
    tool, (request,) = events(cli, run, "tool")[-1], events(cli, run, "request")
    assert (tool["call"], tool.get("writes"), tool["access"]) == (
        3,
        None,
        {"read": ["notes.txt"], "network": True},
    )
    assert tool["at"] <= events(cli, run, "end")[0]["at"]
    assert request["usage"].get("cost_usd", 0) == 0
