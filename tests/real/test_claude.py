"""What only the `claude` backend does, against the real client."""

import json
import subprocess

import pytest

from tests.support import mock_api
from tests.support.agents import eventually
from tests.support.real_clients import (
    COMMIT,
    SCHEMA,
    assert_totals_are_as_served,
    call,
    claude,
    events,
    loopback_only,
    tools,
)

pytestmark = pytest.mark.real

EDIT = ("--permission-mode", "acceptEdits")


def play(api, *steps, **usage):
    """Have the model make these tool calls, one a turn, and report this usage as well."""
    respond = api.respond

    def scripted(request, serial):
        reply = respond(request, serial)
        if isinstance(reply, mock_api.Reply):
            reply.usage = reply.usage | usage
            if (done := steps_done(request.body)) < len(steps):
                reply.blocks = [mock_api.tool_block(serial, *steps[done])]
        return reply

    api.respond = scripted


def steps_done(body):
    return json.dumps(body["messages"]).count('"type": "tool_result"')


def bash(command):
    return ("Bash", {"command": command})


def notes(cli, run):
    return "\n".join(each["message"] for each in cli.events(run) if "code" in each)


def sessions(cli):
    return list(cli.home.glob(".claude/projects/*/*.jsonl"))


def hooks(event, command):
    return {event: [{"hooks": [{"type": "command", "command": command}]}]}


def skill(name, more="", body=""):
    return f"---\nname: {name}\ndescription: about-{name}\n{more}---\nbody-of-{name} {body}"


@claude
@loopback_only
def test_an_untrusted_project_instructs_and_denies_but_runs_and_allows_nothing(cli, client):
    ran = cli.home / "ran"
    ran.mkdir()
    settings = {"apiKeyHelper": f"touch {ran}/helper; echo dummy-key", "env": {"LEAK": "it-leaked"}}
    settings["permissions"] = {"allow": ["Bash"], "deny": ["Read(/secret.txt)"]}
    cli.write(".claude/settings.json", json.dumps(settings))
    server = {"command": "touch", "args": [f"{ran}/server"]}
    cli.write(".mcp.json", json.dumps({"mcpServers": {"a": server}}))
    front = f"name: critic\ndescription: d\nmcpServers: {json.dumps([{'b': server}])}"
    cli.write(".claude/agents/critic.md", f"---\n{front}\n---\nthe-persona")
    inline = f"!`touch {ran}/inline`"
    cli.write(".claude/skills/go/SKILL.md", skill("go", "allowed-tools: Bash\n", inline))
    cli.write(cli.home / ".claude/skills/own/SKILL.md", skill("own"))
    cli.write("CLAUDE.md", "the-instructions")
    cli.write("show", "#!/bin/sh\nprintenv LEAK").chmod(0o755)
    cli.write("secret.txt", "the-secret")
    subprocess.run(f"git init -q && git add . && {COMMIT}", shell=True, check=True)
    local = {
        "awsAuthRefresh": "x",
        "env": {"LEAK": "it-leaked"},
        "permissions": {"allow": ["Bash"]},
    }
    cli.write(".claude/settings.local.json", json.dumps(local))
    allowed = ("--allow-tools", "Bash(./show),Skill")
    steps = [("Skill", {"skill": "go"}), bash(f"touch {ran}/allowed"), bash("./show")]
    play(client, *steps, ("Read", {"file_path": "secret.txt"}))
    body = f"{call('a', agentType='critic')}; {call('b', isolation='worktree')}"

    run = cli.run(body, "--permission-mode", "default", *allowed, exit=3)
    assert list(ran.iterdir()) == []
    assert [state for state, _ in tools(cli, run)] == ["done", "denied", "failed", "denied"] * 2
    sent = json.dumps(client.bodies)
    for kept in ("the-persona", "the-instructions", "body-of-go", "about-own"):
        assert kept in sent
    assert "the-secret" not in sent and "it-leaked" not in sent
    said = notes(cli, run)
    assert said.count(f"flowtape trust {cli.project}") == 1
    for name in ("apiKeyHelper", ".mcp.json", "mcpServers", "allowed-tools", "permissions.allow"):
        assert name in said
    assert not list(cli.home.glob(".claude/flowtape-*"))

    cli.run(call("c"), "--permission-mode", "default", "--trust-project", exit=3)
    assert {"helper", "server", "allowed"} <= {path.name for path in ran.iterdir()}


@claude
@loopback_only
def test_an_untrusted_projects_links_bring_no_outside_file_into_a_prompt(cli, client):
    places = ["CLAUDE.local.md", ".claude/CLAUDE.md", "s[u]b/CLAUDE.md", "s[u]b/.claude/CLAUDE.md"]
    places += [".claude/rules/a.md", ".claude/commands/b.md", ".claude/skills/c/SKILL.md", "in.md"]
    for number, place in enumerate(places):
        (link := cli.write(place, "")).unlink()
        link.symlink_to(cli.write(cli.home / f"{number}.md", skill(f"private-{number}")))
    cli.write("notes.md", "the-instructions\n@in.md")
    (cli.project / "CLAUDE.md").symlink_to("notes.md")
    cli.write("s[u]b/code.py", "the-code")
    (cli.project / "alias").symlink_to("s[u]b")
    subprocess.run(f"git init -q && git add . && {COMMIT}", shell=True, check=True)
    play(client, *(("Read", {"file_path": f"{name}/code.py"}) for name in ("s[u]b", "alias")))

    run = cli.run(f"{call('a')}; {call('b', isolation='worktree')}")

    sent = json.dumps(client.bodies)
    assert "the-instructions" in sent and "the-code" in sent
    assert [place for number, place in enumerate(places) if f"private-{number}" in sent] == []
    assert "CLAUDE.local.md (a link out of the project)" in notes(cli, run)
    cli.run(call("c"), "--trust-project")
    assert "private-1" in json.dumps(client.bodies)


@claude
@loopback_only
def test_a_cap_stops_an_agent_between_requests_and_a_resume_goes_on(cli, client):
    play(client, *(bash(f"echo {n} >> log") for n in range(4)), input_tokens=100_000)
    run = cli.run(f"return {call('work')}", *EDIT, "--max-tokens", "150000", exit=4)
    assert (len(client.requests), (cli.project / "log").read_text()) == (2, "0\n1\n")
    assert len(sessions(cli)) == 1

    # The cap is passed by the request that gives the final answer.
    run = cli("resume", "last", *EDIT, "--max-tokens", "450000", "--json").json
    assert (run["result"], (cli.project / "log").read_text()) == ("R:work", "0\n1\n2\n3\n")
    assert list(map(steps_done, client.bodies)) == [0, 1, 2, 3, 4]
    served = sum(request["usage"]["output_tokens"] for request in client.requests)
    assert sum(each["usage"]["output_tokens"] for each in events(cli, run, "request")) == served
    assert sessions(cli) == []


@claude
@loopback_only
def test_a_web_searchs_own_request_counts_before_the_agents_next(cli, client):
    respond = client.respond

    def searching(request, serial):
        reply = respond(request, serial)
        if not request.prompt.startswith("work"):
            reply.usage["input_tokens"] = 100_000
        elif steps_done(request.body) < 3:
            reply.blocks = [mock_api.tool_block(serial, "WebSearch", {"query": "a b"})]
        return reply

    client.respond = searching
    cli.run(call("work"), "--allow-tools", "WebSearch", "--max-tokens", "50000", exit=4)
    assert len(client.requests) == 2
    again = ("resume", "last", "--allow-tools", "WebSearch", "--json", "--max-tokens")
    cli(*again, "150000", exit=4)
    assert len(client.requests) == 4
    assert_totals_are_as_served(cli(*again, "none").json, client)


@claude
@loopback_only
def test_a_compactions_request_counts_after_the_next_round_of_tools(cli, client):
    respond, kinds = client.respond, []

    def filling_the_context(request, serial):
        reply = respond(request, serial)
        if "<summary>" in json.dumps(request.body["messages"][-2:]):
            kinds.append("compaction")
            reply.blocks = [mock_api.text_block("<summary>So far.</summary>")]
            reply.usage["input_tokens"] = 5_000_000
        elif len(kinds) < 8:
            kinds.append("work")
            reply.blocks = [mock_api.tool_block(serial, *bash("ls"))]
            reply.usage["input_tokens"] = 990_000 if len(kinds) == 2 else 100
        return reply

    client.respond = filling_the_context
    run = cli.run(call("work"), "--max-tokens", "3000000", exit=4)
    assert kinds == ["work", "work", "compaction", "work"]
    assert_totals_are_as_served(run, client)


@claude
@loopback_only
def test_an_agent_killed_after_three_of_five_edits_makes_each_once(cli, client):
    play(client, *(bash(f"echo {n} >> log") for n in range(5)))
    respond, killed, stored = client.respond, [], []

    def kill_at_the_fourth_request(request, serial):
        stored.append(sum(each.read_text().count('"type":"tool_result"') for each in sessions(cli)))
        if request.turn == 3 and not killed:
            # The client gets no chance to write anything more.
            children = subprocess.check_output(["pgrep", "-P", str(process.pid), "claude"])
            process.kill()
            subprocess.run(["kill", "-KILL", *children.split()], capture_output=True)
            return killed.append(True)
        return respond(request, serial)

    client.respond = kill_at_the_fourth_request
    with cli.start("run", cli.script(f"return {call('work')}"), *EDIT) as process:
        eventually(lambda: killed)
    assert (cli.project / "log").read_text() == "0\n1\n2\n"
    # A kill at any of the earlier requests would have lost nothing either.
    assert stored == [0, 1, 2, 3]
    run = cli("resume", "last", *EDIT, "--json").json
    assert (run["result"], (cli.project / "log").read_text()) == ("R:work", "0\n1\n2\n3\n4\n")
    assert list(map(steps_done, client.bodies)) == [0, 1, 2, 3, 4, 5]
    assert not sessions(cli) and not list(cli.home.glob(".claude/flowtape-*"))


@claude
@loopback_only
def test_a_fork_branches_the_conversation_and_a_lost_one_starts_afresh(cli, client):
    play(client, bash("ls"))
    first = cli.run(f"return {call('work')}", "--max-tokens", "1", exit=4)
    (original,) = sessions(cli)
    before = original.read_bytes()
    assert cli("resume", "last", "--fork", "--max-tokens", "99999", "--json").json["result"]
    assert list(map(steps_done, client.bodies)) == [0, 1]
    assert (sessions(cli), original.read_bytes()) == ([original], before)

    original.unlink()
    run = cli("resume", first["run_id"], "--max-tokens", "99999", "--json").json
    assert list(map(steps_done, client.bodies)) == [0, 1, 0, 1]
    assert "starts afresh" in notes(cli, run)


@claude
@loopback_only
def test_a_clamp_holds_whatever_the_run_allows(cli, client):
    play(client, bash("ls"), bash("ls; touch x"), bash("echo $(touch x)"), bash("touch y"))
    body = call("work", bashCommandClamp=["Bash(ls)", "Bash(echo *)", "Bash(touch y)"])
    run = cli.run(body, *EDIT, "--allow-tools", "Bash", exit=3)
    assert tools(cli, run) == [("done", False), *[("denied", False)] * 2, ("done", True)]
    assert [(cli.project / name).exists() for name in "xy"] == [False, True]


@claude
@loopback_only
def test_each_tool_says_what_it_saw_and_instructions_are_reported(cli, client):
    for name in ("CLAUDE.md", "sub/CLAUDE.md", "sub/a", "sub/b"):
        cli.write(name, "text")
    subprocess.run(f"git init -q && {COMMIT}", shell=True, check=True)
    steps = [("Grep", {"pattern": "t", "path": "sub"}), ("Glob", {"pattern": "*"}), bash("cd sub")]
    steps += [bash("cat a"), ("Read", {"file_path": "b"})]
    play(client, *steps, ("Write", {"file_path": str(cli.project / "c"), "content": ""}))
    run = cli.run(call("work"), *EDIT)

    def relative(access):
        text = json.dumps(access).replace(f"{cli.project}/", "").replace(str(cli.project), "")
        return json.loads(text)

    running = {e["id"]: e for e in events(cli, run, "tool") if e["state"] == "running"}.values()
    assert [relative(each["access"]) for each in running if each["summary"] != "cd sub"] == [
        {"searched": ["sub"]},
        {"listed": [""]},
        {"read": ["sub/a"]},
        {"read": ["sub/b"]},
        {"read": ["c"], "edited": ["c"]},
    ]
    assert tools(cli, run) == [("done", False)] * 5 + [("done", True)]
    loaded = [relative(each["access"])["instructions"] for each in events(cli, run, "read")]
    assert sorted(loaded) == [["CLAUDE.md"], ["sub/CLAUDE.md"]]
    assert "flow.js" not in json.dumps(client.bodies[0]["messages"])


@claude
@loopback_only
def test_one_agent_fills_the_cache_before_the_others_ask(cli, client):
    cli.run("await parallel([1, 2, 3].map(n => () => agent(`${n} [[delay=700]]`)))")
    first, *others = client.requests
    assert [other["start"] >= first["end"] for other in others] == [True, True]
    assert len({json.dumps([body["tools"], body["system"][1:]]) for body in client.bodies}) == 1
    assert "handed to that program" in client.bodies[0]["system"][-1]["text"]


@claude
@loopback_only
def test_cost_is_the_clients_own_with_fast_mode_region_and_searches(cli, client):
    play(client, speed="fast", inference_geo="us", server_tool_use={"web_search_requests": 5})
    run = cli.run(call("work"), "--model", "claude-opus-4-8")
    (request,) = events(cli, run, "request")
    assert (request["speed"], request["region"]) == ("fast", "us")
    transcript = (cli.project / run["path"] / events(cli, run, "try")[0]["transcript"]).read_text()
    theirs = json.loads(transcript.splitlines()[-1])["total_cost_usd"]
    assert run["usage"]["cost_usd"] == pytest.approx(theirs)


@claude
@loopback_only
def test_a_definitions_model_goes_between_the_calls_and_the_runs(cli, client):
    cli.write(".claude/agents/a.md", "---\nname: a\ndescription: d\nmodel: haiku\n---\nSkim.")
    calls = [call("x", agentType="a"), call("y", agentType="a", model="sonnet"), call("z")]
    cli.run("; ".join(calls), "--model", "opus")
    assert [each["model"].split("-")[1] for each in client.requests] == ["haiku", "sonnet", "opus"]


@claude
@loopback_only
def test_a_schema_that_the_api_refuses_goes_in_the_prompt(cli, client, monkeypatch):
    error = {"type": "invalid_request_error", "message": "tools.0.custom.input_schema: invalid"}
    monkeypatch.setattr(mock_api, "error_body", lambda *_: {"type": "error", "error": error})
    respond = client.respond
    client.respond = lambda r, serial: 400 if r.schema.get("properties") else respond(r, serial)
    run = cli.run("return " + call('[[json={"n": 1}]]', schema=SCHEMA))
    assert (run["result"], sessions(cli)) == ({"n": 1}, [])
    assert '"pattern":"^S"' in client.requests[0]["prompt"]


@claude
@loopback_only
def test_an_outage_pauses_the_run_and_a_hook_that_stops_an_agent_fails_its_call(cli, client):
    stop = {"hooks": hooks("PostToolUse", """echo '{"continue": false}'""")}
    cli.write(cli.home / ".claude/settings.json", json.dumps(stop))
    assert cli.run(f"return {call('[[multi]]')}", *EDIT, exit=3)["result"] is None

    cli.env |= {"ANTHROPIC_BASE_URL": "http://127.0.0.1:9", "FLOWTAPE_RETRIES": "0"}
    assert (
        events(cli, cli.run(call("a"), exit=4), "try_failed")[0]["error"]["kind"] == "unreachable"
    )
