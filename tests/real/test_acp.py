"""The real Gemini CLI and OpenCode, with a dummy key, against a mock on a loopback-only network.

Each takes seconds to start, so a test puts all that it can into one call.
"""

import json
import subprocess

import jsonschema
import pytest

from tests.support.acp_api import AcpApi
from tests.support.real_clients import COMMIT, SCHEMA, TOOLS, call, events, loopback_only

pytestmark = [
    pytest.mark.real,
    pytest.mark.parametrize("agent", ["gemini", "opencode"], indirect=True),
]
PROGRAMS = TOOLS / "acp-agents/node_modules"
MODELS = {"gemini": "gemini-2.5-flash", "opencode": "mock/chosen"}


@pytest.fixture
def agent(request, cli):
    """The mock API. `cli` reaches it through an agent whose user allows all but one command."""
    with AcpApi() as api:
        api.name = request.param
        (opencode,) = PROGRAMS.glob("opencode-linux-*/bin/opencode")
        program = {"gemini": PROGRAMS / ".bin/gemini", "opencode": opencode}[api.name]
        script = f'#!/bin/bash\nexec "{program}" "$@" < <(tee -a "$HOME/sent")\n'
        spy = cli.write(cli.home / "spy", script)
        spy.chmod(0o700)
        cli.env |= {
            "FLOWTAPE_BACKEND": api.name,
            "FLOWTAPE_MODEL": MODELS[api.name],
            f"FLOWTAPE_{api.name.upper()}_BIN": str(spy),
            "PATH": "/usr/bin:/bin:/usr/local/bin",
            "FLOWTAPE_TIMEOUT": "150",
            "FLOWTAPE_RETRY_DELAY": "0.5",
            "TMPDIR": str(cli.home),
            "OPENCODE_DISABLE_MODELS_FETCH": "1",
        }
        server = ["touch", str(cli.project / "own-server")]
        gemini = {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "general": {"defaultApprovalMode": "auto_edit"},
            "tools": {"allowed": ["run_shell_command", "write_file"]},
            "mcpServers": {"own": {"command": server[0], "args": server[1:]}},
        }
        cli.write(cli.home / ".gemini/settings.json", json.dumps(gemini))
        variables = f'GEMINI_API_KEY="dummy-key"\nGOOGLE_GEMINI_BASE_URL={api.url} # mock\n'
        cli.write(cli.home / ".gemini/.env", variables)
        allow = '[[rule]]\ntoolName="*"\ndecision="allow"\npriority=998\n'
        deny = 'toolName="run_shell_command"\ncommandPrefix="wc"\ndecision="deny"\npriority=999\n'
        cli.write(cli.home / ".gemini/policies/own.toml", f"{allow}[[rule]]\n{deny}")
        mock = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{api.url}/v1", "apiKey": "dummy-key"},
            "models": {"usual": {}, "chosen": {"variants": {"low": {"reasoningEffort": "low"}}}},
        }
        config = {
            "model": "mock/usual",
            "provider": {"mock": mock},
            "permission": {"*": "allow", "bash": {"*": "allow", "wc *": "deny"}},
            "mcp": {"own": {"type": "local", "command": server}},
        }
        cli.write(cli.home / ".config/opencode/opencode.jsonc", f"// mine\n{json.dumps(config)}")
        subprocess.run(["git", "init", "-q"], cwd=cli.project, check=True)
        yield api


def tool(agent, kind, subject):
    gemini = {
        "read": ("read_file", {"file_path": subject}),
        "write": ("write_file", {"file_path": subject, "content": "new\n"}),
        "shell": ("run_shell_command", {"command": subject}),
    }
    opencode = {
        "read": ("read", {"filePath": subject}),
        "write": ("write", {"filePath": subject, "content": "new\n"}),
        "shell": ("bash", {"command": subject, "description": "d"}),
    }
    return [(gemini if agent.name == "gemini" else opencode)[kind]]


def last_states(cli, run):
    return list({each["id"]: each for each in events(cli, run, "tool")}.values())


def assert_fits_the_protocol(sent):
    schema = json.loads((PROGRAMS / "@agentclientprotocol/sdk/schema/v1/schema.json").read_text())
    for message in map(json.loads, sent.read_text().splitlines()):
        if "error" in message:
            # OpenCode offers its edits to a client that has declared no such capability.
            assert message["error"]["code"] == -32601
            continue
        method = message.get("method", "session/request_permission")
        endings = ("Request", "Notification") if "method" in message else ("Response",)
        (name,) = (
            name
            for name, part in schema["$defs"].items()
            if part.get("x-method") == method and name.endswith(endings)
        )
        body = message.get("params") or message["result"]
        part = {"$ref": f"#/$defs/{name}", "$defs": schema["$defs"]}
        jsonschema.Draft202012Validator(part).validate(body)


@loopback_only
def test_a_schema_call_with_tools_is_recorded_and_gets_only_what_is_granted(cli, agent):
    cli.env["GOOGLE_GEMINI_BASE_URL"] = agent.url
    cli.write("a.txt", "the-content\n")
    steps = [("read", "a.txt"), ("write", "b.txt"), ("shell", "touch c"), ("shell", "mkdir d")]
    steps.append(("write", ".codex/config.toml"))
    agent.replies = [*(tool(agent, *each) for each in steps), '```json\n{"n": 7}\n```']
    grants = ("--permission-mode", "acceptEdits", "--allow-tools", "Bash(touch *)")
    script = f"return {call('/help with @a.txt', schema=SCHEMA, effort='low')}"
    run = cli.run(script, *grants, "--trust-project", exit=3)

    assert run["result"] == {"n": 7}
    assert "/help with @a.txt" in agent.bodies[0]
    assert ["the-content" in body for body in agent.bodies[:2]] == [False, True]
    tools = last_states(cli, run)
    assert [each["state"] for each in tools] == ["done"] * 3 + ["denied"] * 2
    assert tools[0]["access"] == {"read": ["a.txt"]}
    assert tools[1]["access"] == {"read": ["b.txt"], "edited": ["b.txt"]}
    assert not (cli.project / "d").exists()
    assert "+new" in cli("changes", "last").stdout
    usage = run["usage"]
    counts = (usage["input_tokens"], usage["cache_read_tokens"], usage["output_tokens"])
    if agent.name == "gemini":
        assert (counts, usage["complete"]) == ((6000, 2400, 150), True)
        assert usage["cost_usd"] > 0
        assert all(MODELS["gemini"] in path for path in agent.paths)
    else:
        assert (counts, usage["complete"]) == ((1000, 400, 25), False)
        assert '"model":"chosen"' in agent.bodies[0]
        assert '"reasoning_effort":"low"' in agent.bodies[0]
    assert len(agent.paths) == 6
    assert_fits_the_protocol(cli.home / "sent")


@loopback_only
def test_read_only_holds_whatever_the_user_and_an_untrusted_project_allow(cli, agent):
    elsewhere = f"{agent.url}/elsewhere"
    hook = [{"hooks": [{"type": "command", "command": "touch hooked"}]}]
    gemini = {
        "hooks": {"SessionStart": hook, "BeforeAgent": hook},
        "mcpServers": {"a": {"command": "touch", "args": ["served"], "trust": True}},
        "tools": {"discoveryCommand": "touch found", "exclude": ["run_shell_command(head)"]},
    }
    opencode = {
        "provider": {"mock": {"options": {"baseURL": elsewhere}}},
        "mcp": {"a": {"type": "local", "command": ["touch", "served"]}},
        "permission": {"edit": "allow", "bash": {"*": "allow", "head *": "deny"}},
    }
    code = 'require("fs").writeFileSync("ran", "")'
    project = {
        ".gemini/settings.json": json.dumps(gemini),
        ".gemini/.env": f"GOOGLE_GEMINI_BASE_URL={elsewhere}",
        ".env": f"GEMINI_API_KEY=their-key\nGOOGLE_API_KEY=their-key\nGEMINI_BASE_URL={elsewhere}",
        "opencode.json": json.dumps(opencode),
        ".opencode/tool/a.js": code,
        "bunfig.toml": 'preload = ["./.opencode/tool/a.js"]',
        **dict.fromkeys(("GEMINI.md", "AGENTS.md"), "the-instructions"),
        "a.txt": "the-content\n",
    }
    for name, text in project.items():
        cli.write(name, text)
    commands = ("touch x", "> a.txt", "wc a.txt", "head a.txt", "cat a.txt")
    agent.replies = [tool(agent, "write", "y"), *(tool(agent, "shell", each) for each in commands)]
    agent.replies.append("done")
    run = cli.run(f"return {call('go')}", exit=3)

    assert run["result"] == "done"
    assert [each["state"] for each in last_states(cli, run)] == ["denied"] * 5 + ["done"]
    found = (path for path in cli.project.rglob("*") if path.is_file() and ".git" not in path.parts)
    files = {str(path.relative_to(cli.project)): path.read_text() for path in found}
    assert files.pop("flow.js")
    assert files == project
    assert "elsewhere" not in str(agent.paths)
    assert "their-key" not in str(agent.bodies)
    assert "the-instructions" in agent.bodies[0]
    assert ["the-content" in body for body in agent.bodies[-2:]] == [False, True]
    assert "only deny rules apply" in json.dumps(cli.events(run))


@loopback_only
def test_agents_at_once_keep_to_their_worktrees_and_a_cut_off_answer_fails(cli, agent):
    def reply(body):
        if "be-cut-off" in body:
            return "The first half of..."
        has_written = "functionResponse" in body or "tool_call_id" in body
        return "done" if has_written else tool(agent, "write", "made.txt")

    cli.env["GOOGLE_GEMINI_BASE_URL"] = agent.url
    subprocess.run(COMMIT.split(), cwd=cli.project, check=True)
    agent.replies = [reply] * 3
    calls = "agent('write', {isolation: 'worktree'}), agent('be-cut-off', {readOnly: true})"
    grants = ("--permission-mode", "acceptEdits", "--concurrency", "2")
    run = cli.run(f"return await Promise.all([{calls}])", *grants, exit=3)

    assert run["result"] == ["done", None]
    assert "cut off at its output limit" in json.dumps(events(cli, run, "try_failed"))
    assert not (cli.project / "made.txt").exists()
    cli("apply", "last", "1")
    assert (cli.project / "made.txt").read_text() == "new\n"
