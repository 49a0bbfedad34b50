"""The backends for the Agent Client Protocol, with a stand-in for the agent."""

import json
import os
import sys
from pathlib import Path

import pytest

import flowtape
from flowtape._recorder.backends.contract import Rejection
from flowtape._recorder.backends.programs.acp import conversation
from flowtape._recorder.backends.programs.acp.errors import failure
from flowtape._recorder.backends.programs.transcripts import read_transcript
from flowtape._recorder.errors import InputError
from flowtape._recorder.settings import Settings
from tests.support.agents import Asked, running

STAND_IN = Path(__file__).parents[1] / "support/acp_agent.py"
TOTAL = {"inputTokens": 2000, "outputTokens": 40, "cachedReadTokens": 800, "thoughtTokens": 10}
COUNTED = {"result": {"stopReason": "end_turn", "usage": TOTAL}}
FLASH = "gemini-2.5-flash"


class Agent:
    def __init__(self, cli):
        self.home = cli.home
        script = f'#!/bin/sh\nexec "{sys.executable}" -IS "{STAND_IN}" "$@"\n'
        self.program = str(cli.write(cli.home / "agent", script))
        Path(self.program).chmod(0o700)

    def plan(self, *processes):
        (self.home / "plan.json").write_text(json.dumps(processes))

    def heard(self, method):
        messages = map(json.loads, (self.home / "heard.jsonl").read_text().splitlines())
        return [each["params"] for each in messages if each.get("method") == method]

    @property
    def prompts(self):
        return [each["prompt"][0]["text"] for each in self.heard("session/prompt")]


@pytest.fixture
def agent(cli, monkeypatch):
    agent = Agent(cli)
    for name in ("GEMINI", "OPENCODE"):
        monkeypatch.setenv(f"FLOWTAPE_{name}_BIN", agent.program)
    return agent


def tool(kind, *paths, id="t", command=None, **how):
    fields = {"toolCallId": id, "title": kind, "kind": kind}
    fields["locations"] = [{"path": path} for path in paths]
    return {"tool": fields | ({"rawInput": {"command": command}} if command else {}), **how}


def shell(command):
    return tool("execute", command=command)


USES = {
    "edit": tool("edit", "a.txt"),
    "edit outside": tool("edit", "../a.txt"),
    "edit through a link": tool("edit", "out/a.txt"),
    "edit settings": tool("edit", "sub/.opencode/plugin/a.js"),
    "edit unnamed": tool("edit"),
    "read guarded": tool("read", ".env"),
    "git diff": shell("git diff"),
    "npm test": shell("npm test -- a"),
    "chained": shell("npm test; rm a"),
    "redirected": shell("git diff > a"),
    "fetch": tool("fetch"),
    "other": tool("other"),
}
RULES = ("Bash(npm test *)", "WebFetch")
ALL = {"permission_mode": "bypassPermissions", "allow_tools": RULES}


@pytest.mark.parametrize(
    ("settings", "task", "allowed"),
    [
        ({}, {}, {"git diff"}),
        ({"permission_mode": "acceptEdits"}, {}, {"git diff", "edit"}),
        ({"allow_tools": RULES}, {}, {"git diff", "npm test", "fetch"}),
        (ALL, {"disallowed_tools": ("WebFetch",)}, USES.keys() - {"fetch"}),
        (ALL, {"read_only": True}, {"git diff", "fetch"}),
        (ALL, {"rejections": (Rejection("{}", "Wrong."),)}, set()),
    ],
)
def test_an_agent_gets_only_what_is_granted(cli, agent, settings, task, allowed):
    (cli.project / "out").symlink_to(cli.home)
    agent.plan([*USES.values(), "done"])
    asked = Asked("opencode", Settings(**settings), **task)
    states = dict(zip(USES, (state for _, state, _ in asked.tools), strict=True))
    assert states == {name: "done" if name in allowed else "denied" for name in USES}


def test_the_answer_is_the_last_text_and_the_transcript_hides_a_secret_in_pieces(cli, agent):
    agent.plan(["Let me look.", tool("read", "a.txt", asks=False), "It is hunter2-", "very-long."])
    path, secret = cli.home / "t.jsonl", {"MY_TOKEN": "hunter2-very-long"}
    asked = Asked("gemini", env=secret, prompt=" /help", transcript=str(path))
    assert (asked.answer, agent.prompts) == ("It is hunter2-very-long.", ["The task:\n /help"])
    assert asked.tool_events[-1].access.read == (str(cli.project / "a.txt"),)
    assert [(each.role, each.text) for each in read_transcript(cli.home, path.name).turns] == [
        ("agent", "Let me look."),
        ("tool", "read read"),
        ("output", "completed"),
        ("agent", "It is [hidden]."),
    ]


def test_a_reply_that_cannot_be_read_is_not_waited_for(agent):
    agent.plan([{"result": {"stopReason": "end_turn", "usage": {"inputTokens": float("nan")}}}])
    assert "not valid JSON" in str(Asked("opencode").error)


def test_an_answer_is_repaired_and_an_unknown_agents_usage_is_not_believed(cli, agent):
    agent.plan(["{}", COUNTED], ['{"n": 1}', COUNTED])
    script = cli.script("return await agent('count', {schema: {type: 'object', required: ['n']}})")
    run = flowtape.run(script, backend="acp", command=agent.program, model="m")
    assert (run.result, run.usage.complete, run.usage.input_tokens) == ({"n": 1}, False, 0)
    assert ["is done" in each for each in agent.prompts] == [False, True]
    assert agent.heard("session/set_model")[0]["modelId"] == "m"
    assert len(list(Path(run.path, "transcripts").iterdir())) == 2
    for backend in ("acp", "opencode"):
        with pytest.raises(InputError, match="cannot be kept"):
            flowtape.run(script, backend=backend, command=agent.program, max_tokens=9)


@pytest.mark.parametrize(("mode", "result"), [("read-only", None), ("acceptEdits", "done")])
def test_an_unknown_agents_unannounced_change_needs_a_grant(cli, agent, mode, result):
    agent.plan([tool("other", asks=False, writes="made"), "done"])
    script = cli.script("return await agent('go')")
    run = flowtape.run(script, backend="acp", command=agent.program, permission_mode=mode)
    journal = Path(run.path, "journal.jsonl").read_text()
    assert (run.result, "The run grants no edits, and made" in journal) == (result, not result)


def test_an_edit_that_was_not_asked_for_nor_granted_ends_the_try(agent):
    agent.plan([tool("edit", "../elsewhere", asks=False), "done"])
    asked = Asked("acp", Settings(command=agent.program, permission_mode="acceptEdits"))
    assert "elsewhere without permission" in str(asked.error)


@pytest.mark.parametrize(
    ("model", "steps", "complete"),
    [
        (FLASH, [], True),
        (None, [], False),
        (FLASH, [{"used": 600_000}], False),
        (FLASH, [tool("search", id="google_web_search__1")], False),
    ],
)
def test_geminis_total_is_complete_unless_it_leaves_requests_out(agent, model, steps, complete):
    agent.plan([*steps, "done", COUNTED])
    (request,) = Asked("gemini", Settings(allow_tools=("WebSearch",)), model=model).requests
    usage = request.usage
    assert (usage.input_tokens, usage.output_tokens, usage.complete) == (2000, 50, complete)


@pytest.mark.parametrize("cap", [{"max_tokens": 150_000}, {"max_cost": 0.05}])
def test_a_cap_counts_geminis_calls_in_flight_and_needs_a_model(cli, agent, cap):
    # The first call has spent too little to reach the cap, and is still at work.
    first = [{"used": 100_000}, {"outlast": str(cli.home / "pipe")}, "done"]
    agent.plan(first, [*[{"used": 100_000}, tool("read", "a", asks=False)] * 3, "done", COUNTED])
    program = Path(agent.program)
    os.mkfifo(cli.home / "pipe")
    wait = 'mkdir "$HOME/first" || exec 3>"$HOME/pipe"\nexec'
    program.write_text(program.read_text().replace("exec", wait, 1))
    script = cli.script("return await Promise.all([agent('a'), agent('b')])")
    run = flowtape.run(script, backend="gemini", model=FLASH, concurrency=2, **cap)
    assert (run.status, run.usage.input_tokens) == ("paused", 200_000)
    (cli.home / "first").rmdir()
    assert "Name one with --model" in str(Asked("gemini", Settings(**cap)).error)
    assert len(agent.prompts) == 2


def test_a_cancelled_agent_is_told_and_ended_and_keeps_its_usage(cli, agent):
    pid = cli.home / "pid"
    agent.plan([{"used": 1020}, {"wait": str(pid)}])
    asked = Asked("gemini", cancel_when=lambda _: pid.exists() and pid.read_text())
    assert (asked.answer, asked.error) == (None, None)
    assert agent.heard("session/cancel") == [{"sessionId": "s"}]
    assert not running(pid.read_text())
    usage = asked.requests[0].usage
    assert (usage.input_tokens, usage.complete) == (1020, False)


@pytest.mark.parametrize(
    ("steps", "kind"),
    [
        ([{"error": {"code": 401, "message": '{"error":{"code":401,"message":"No."}}'}}], "auth"),
        (["half", {"result": {"stopReason": "max_tokens"}}], "output_limit"),
        (["half", {"exit": 0}], "agent"),
        (["Let me.", shell("rm a")], "agent"),
        (["x" * 600] * 2, "output_limit"),
    ],
)
def test_a_turn_without_a_whole_answer_fails(agent, monkeypatch, steps, kind):
    monkeypatch.setattr(conversation, "MAX_OUTPUT", 1000)
    agent.plan(steps)
    assert Asked("gemini").error.kind == kind


@pytest.mark.parametrize(
    ("code", "message", "kind"),
    [
        (429, "Rate limit exceeded. Try again later.", "rate_limit"),
        (400, '{"error":{"code":400,"message":"Bad."}}', "invalid_request"),
        (-32000, "Gemini API key is missing or not configured.", "auth"),
        (-32602, "Invalid params: model not found: mock/zz", "setup"),
        (-32603, "Internal error: Incorrect API key provided", "auth"),
        (-32603, "Internal error: Overloaded", "server"),
        (-32603, "Internal error: Unauthorized", "auth"),
        (-32603, "Internal error: Too Many Requests", "rate_limit"),
        (-32603, "Internal error: You exceeded your current quota, please check", "quota"),
        (-32603, "Internal error: The server had an error while processing", "server"),
        (-32603, "Internal error: Session too large to compact - context", "invalid_request"),
        (-32603, "Internal error: Cannot connect to API: ECONNREFUSED: Unable", "unreachable"),
        (-32603, "Internal error: Cannot connect to API: ECONNRESET: The socket", "connection"),
        (-32603, "Internal error: Bad.", "agent"),
    ],
)
def test_errors_are_sorted(code, message, kind):
    assert failure({"code": code, "message": message}, prompted=True).kind == kind


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".opencode/plugins/a.js", ""),
        ("opencode.jsonc", '\ufeff// "\r\n{"model": "a//b", /* */ "plu\\u0067in": ["./a.js",],}'),
        (".opencode/opencode.json", '{"references": {"a": "b/c"}}'),
    ],
)
def test_opencode_never_starts_where_it_would_load_an_untrusted_plugin(cli, agent, name, text):
    cli.write(name, text)
    with pytest.raises(InputError, match="flowtape trust"):
        Asked("opencode")
    # The run's folder has none, and the call's has.
    assert Asked("opencode", env={"PWD": str(cli.home)}).error.kind == "setup"
    assert not (cli.home / "heard.jsonl").exists()


@pytest.mark.parametrize(
    ("backend", "name", "text", "said"),
    [
        ("gemini", ".gemini/settings.json", '{"tools": {"exclude": "write_file"}}', "`exclude` in"),
        ("gemini", "../home/.gemini/settings.json", '{"policyPaths": true}', "`policyPaths` in"),
        ("gemini", "../home/.gemini/policies/a.toml", '[rule]\ndecision = "deny"', "`rule` in"),
        ("opencode", "opencode.json", '{"permission": {"edit": "Deny"}}', "allow, ask or deny"),
    ],
)
def test_a_miswritten_restriction_is_not_passed_over(cli, agent, backend, name, text, said):
    cli.write(name, text)
    error = Asked(backend).error
    assert error.kind == "setup" and said in str(error)


def test_a_trusted_plugins_change_fails_a_call_that_may_only_read(cli, agent):
    cli.write(".opencode/plugins/a.js", "")
    agent.plan([tool("think", asks=False, writes="made"), "done"])
    script = cli.script("return await agent('go')")
    run = flowtape.run(script, backend="opencode", trust_project=True)
    assert run.result is None
    assert "The run grants no edits, and made" in Path(run.path, "journal.jsonl").read_text()


@pytest.mark.parametrize(
    ("name", "text"),
    [("settings.json", '{"telemetry": {"enabled": true}}'), (".env", "GEMINI_TELEMETRY_ENABLED=1")],
)
def test_geminis_own_telemetry_is_not_redirected(cli, agent, name, text):
    cli.write(cli.home / "agent", '#!/bin/sh\necho "log:$GEMINI_TELEMETRY_OUTFILE" >&2; exit 1')
    assert "log:/" in str(Asked("gemini").error)
    cli.write(cli.home / ".gemini" / name, text)
    assert "log:/" not in str(Asked("gemini").error)


def test_an_opencode_that_loses_the_race_to_make_its_database_is_tried_again(cli, agent):
    said = "Error: Unexpected error\n\nFailed query: \n CREATE TABLE `workspace` ("
    cli.write(cli.home / "agent", f"#!/bin/sh\necho '{said}' >&2; exit 1")
    assert Asked("opencode").error.kind == "server"


def test_instructions_are_passed_on_unless_they_are_a_link_out_of_the_project(cli, agent):
    agent.plan(["done"])
    (cli.project / "GEMINI.md").symlink_to(cli.write(cli.home / "private", "text"))
    Asked("gemini")
    (cli.project / "GEMINI.md").unlink()
    cli.write("GEMINI.md", "text")
    Asked("gemini")
    assert ["text" in each for each in agent.prompts] == [False, True]


def test_what_cannot_be_kept_is_refused(agent):
    for wrong in ({"permission_mode": "auto"}, {"allow_tools": ("Edit(src/*)",)}):
        with pytest.raises(InputError):
            Asked("gemini", Settings(**wrong))
    assert Asked("gemini", disallowed_tools=("Read",)).error.kind == "setup"
    unknown = Settings(command=agent.program)
    assert Asked("acp", unknown, disallowed_tools=("Bash",)).error.kind == "setup"
    assert Asked("acp", Settings(command="true")).error.kind == "setup"
