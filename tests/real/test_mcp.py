"""The real clients use flowtape's tools, after `flowtape setup` and with no backend chosen."""

import json
import subprocess
import time

import pytest

from tests.support import mock_api
from tests.support.cli import META
from tests.support.real_clients import both, loopback_only

pytestmark = pytest.mark.real

TASK = "Run the workflow."
SCRIPT = f"{META}return (await agent(args.word)).toUpperCase()"
STEPS = [("run", {"script": SCRIPT, "args": {"word": "ping"}}), ("wait", {"run": "last"})]
SERVER = {"claude": "mcp__plugin_flowtape_flowtape", "codex": "mcp__flowtape"}
SKILL = {"claude": "flowtape:flowtape", "codex": "flowtape/SKILL.md"}
# Nobody is there to approve `run`.
UNATTENDED = {
    "claude": ["-p", TASK, "--allowedTools", SERVER["claude"]],
    "codex": [
        *("exec", "--skip-git-repo-check", TASK),
        *("-c", 'mcp_servers.flowtape.default_tools_approval_mode="approve"'),
    ],
}


def tool_call(client, tool, arguments):
    name = f"{SERVER[client]}__{tool}"
    if client == "claude":
        return name, arguments
    # Codex's default model reaches MCP tools only through code.
    return "exec", f"text(await tools.{name}({json.dumps(arguments)}))"


@both
@loopback_only
def test_a_client_runs_a_workflow_and_reads_its_result(cli, client):
    respond, session, steps = client.respond, [], [*STEPS]

    def take_steps(request, serial):
        reply = respond(request, serial)
        if request.prompt == TASK:
            session.append(request.body)
            # On a busy machine Codex's one second can pass. It adds the tools to a later request.
            outputs = [item["output"] for item in request.body.get("input", []) if "output" in item]
            if "is not a function" in json.dumps(outputs[-1:]):
                steps[:] = STEPS if request.turn < 60 else []
                time.sleep(0.5)
            if steps:
                step = tool_call(client.name, *steps.pop(0))
                reply.blocks = [mock_api.tool_block(serial, *step)]
        return reply

    client.respond = take_steps
    del cli.env["FLOWTAPE_BACKEND"]
    cli("setup", client.name)
    prepared = (kept := cli.store / "mcp/opening.json").read_text()
    done = subprocess.run(
        [cli.env[f"FLOWTAPE_{client.name.upper()}_BIN"], *UNATTENDED[client.name]],
        env=cli.env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert done.returncode == 0, done.stderr
    # The client asked for nothing that `setup` had not kept.
    assert kept.read_text() == prepared
    last = session[-1].get("messages") or session[-1]["input"]
    assert "R:PING" in json.dumps(last), json.dumps(last)[-1500:]
    assert SKILL[client.name] in json.dumps(session[0])
    (run,) = cli("ls", "--json").json
    assert (run["status"], run["backend"], run["cwd"]) == (
        "completed",
        client.name,
        str(cli.project),
    )
