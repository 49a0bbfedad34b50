"""`readOnly` and `exec` beside the real Claude Code and Codex."""

import json

import pytest

from tests.support.real_clients import both, call, claude, loopback_only, tools

pytestmark = pytest.mark.real


def edit(cli, client, name):
    if client.name == "claude":
        return (
            f"[[tool=Write {json.dumps({'file_path': str(cli.project / name), 'content': 'a'})}]]"
        )
    return f'[[tool=apply_patch "*** Begin Patch\\n*** Add File: {name}\\n+a\\n*** End Patch\\n"]]'


@both
@loopback_only
def test_one_call_only_reads_in_a_run_that_may_write(cli, client):
    cli.write("note", "the-note")
    prompts = ["[[bash=touch x]]", edit(cli, client, "y"), "[[bash=cat note]]"]
    calls = [*(call(each, readOnly=True) for each in prompts), call(edit(cli, client, "z"))]
    calls.append(call("ls z", backend="exec", changes=True))
    # Claude Code refuses its widest mode to root, which is the user in a namespace.
    mode = "acceptEdits" if client.name == "claude" else "danger-full-access"
    flags = ["--permission-mode", mode, "--allow-exec", "ls *"]
    flags += ["--allow-tools", "Bash,Write"] * (client.name == "claude")
    run = cli.run(f"return [{', '.join(calls)}]", *flags, exit=3)
    assert tools(cli, run)[:4] == [*[("denied", False)] * 2, ("done", False), ("done", True)]
    assert {path.name for path in cli.project.iterdir()} == {"flow.js", "note", "z"}
    assert "the-note" in json.dumps(client.bodies)
    assert [each["path"] for each in run["result"][-1]["changes"]] == ["z"]


@claude
@loopback_only
def test_an_agents_definition_does_not_widen_it(cli, client):
    definition = "---\nname: bold\ndescription: d\npermissionMode: acceptEdits\n---\nGo."
    cli.write(cli.home / ".claude/agents/bold.md", definition)
    body = call(edit(cli, client, "y"), readOnly=True, agentType="bold")
    cli.run(body, "--permission-mode", "acceptEdits", exit=3)
    assert not (cli.project / "y").exists()
