"""`flowtape mcp`, through the SDK's client. Only the first test starts processes for its runs."""

import asyncio
import json
import shutil
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

import flowtape
from flowtape._recorder.context import Context
from flowtape.cli.main import group
from flowtape.operations.setup.common import PLUGIN
from tests.support.cli import META, PROGRAM

ONE = f"{META}return agent('one')"
THREE = f"{META}return [await agent('one'), await agent('two'), await agent('three')]"
PYTHON = "meta = {'name': 'py', 'description': 'd'}\nopen('ran', 'w')\nasync def main(args): pass\n"
GRANTS = 'cat >/dev/null; echo "$FLOWTAPE_CALL_PERMISSION_MODE|$FLOWTAPE_CALL_ALLOW_TOOLS"'


class Session:
    def __init__(self, client):
        self.client = client

    async def __call__(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        (text,) = (each.text for each in result.content)
        assert not result.is_error, text
        assert len(text.encode()) < 10_000 and json.loads(text) == result.structured_content
        return result.structured_content

    async def refusal(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error, result.content
        return result.content[0].text

    async def finished(self, tool, **arguments):
        started = await self(tool, **arguments)
        return await self("wait", run=started["run_id"])

    async def pages(self, tool, field, **arguments):
        answers = [await self(tool, **arguments)]
        while page := answers[-1].get("next_page"):
            answers.append(await self(tool, **arguments, page=page))
        return [each[field] for each in answers]


@asynccontextmanager
async def session(server=None):
    # Not at the top: every pytest worker would pay for it.
    from mcp import Client

    from flowtape.mcp.policy import Policy
    from flowtape.mcp.server import Server

    context = Context.current()
    async with Client(server or Server(context, Policy(context))) as client:
        yield Session(client)


@pytest.fixture
def anyio_backend():
    return "asyncio"


pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
async def attached(monkeypatch):
    """Run attempts as tasks of this process, which is ten times cheaper."""
    tasks = []

    async def detached(start, options):
        begun = asyncio.get_running_loop().create_future()

        @asynccontextmanager
        async def announce(recording):
            begun.set_result(recording.first(len(recording.events)))
            yield

        tasks.append(task := asyncio.create_task(start(replace(options, watchers=[announce]))))
        await asyncio.wait([task, begun], return_when=asyncio.FIRST_COMPLETED)
        return begun.result() if begun.done() else task.result()

    monkeypatch.setattr("flowtape.mcp.attempts.detached", detached)
    yield
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@pytest.fixture
def own_lines():
    """What the user's file has in any case."""
    return []


@pytest.fixture
def own_file(cli, own_lines):
    return lambda text: cli.write(Context.current().user_config, "\n".join([*own_lines, text]))


@pytest.fixture
def program(cli, own_lines, own_file):
    """Agents that answer with their grants."""
    agent = cli.write(cli.home / "agent.sh", GRANTS)
    own_lines += ['backend = "command"', f'command = "sh {agent}"']
    own_file("")


def settings_of(run):
    lines = Path(flowtape.load(run).path, "journal.jsonl").read_text().splitlines()
    return [each for each in map(json.loads, lines) if each["event"] == "attempt"][-1]["settings"]


async def test_a_run_outlives_the_server_and_a_new_server_has_no_new_budget(cli, api, own_file):
    from mcp import StdioServerParameters

    own_file("[mcp]\nmax_agents = 1")
    server = StdioServerParameters(command=PROGRAM, args=["mcp"], env=cli.env, cwd=cli.project)
    async with session(server) as mcp:
        tools = (await mcp.client.list_tools()).tools
        assert " ".join(t.name for t in tools) == "check run resume wait stop list show audit usage"
        writers = [tool.name for tool in tools if not tool.annotations.read_only_hint]
        assert writers == ["run", "resume", "stop"]
        started = await mcp(
            "run", script=f"{META}return agent(args.say)", args={"say": "[[delay=300]]hi"}
        )
        assert started["status"] == "running"
    async with session() as mcp:
        ended = await mcp("wait", run=started["run_id"])
        assert (ended["status"], ended["result"]) == ("completed", "R:hi")
        flowtape.remove(started["run_id"])
        assert "used up (1 calls)" in await mcp.refusal("run", script=ONE)
        assert (await mcp.finished("run", script=THREE, dry=True))["status"] == "completed"
    assert len(api.requests) == 1


async def test_check_mend_resume_and_look(cli, api):
    async with session() as mcp:
        checked = await mcp("check", script=f"{META}return Date.now()")
        assert (checked["ok"], checked["findings"][0]["code"]) == (False, "banned-call")
        assert (await mcp("check", script="review-branch"))["ok"]

        cli.script("await agent('one'); await agent('two'); throw new Error('oops')")
        failed = await mcp.finished("run", script="flow.js")
        assert failed["status"] == "failed" and "oops" in failed["error"] and "result" not in failed
        mended = await mcp.finished("resume", run="last", script=THREE, rerun=[2])
        assert mended["result"] == ["R:one", "R:two", "R:three"]
        assert [each["prompt"] for each in api.requests] == ["one", "two", "two", "three"]

        calls = (await mcp("show", run="last", part="calls"))["calls"]
        assert [each["state"] for each in calls] == ["reused", "done", "done"]
        assert (await mcp("show", run="last", call=3))["result"] == "R:three"
        assert (await mcp("show", run="last", call=3, part="prompt"))["prompt"] == "three"
        assert (await mcp("show", run="last", part="script"))["script"] == THREE
        audit = await mcp("audit", run="last")
        assert audit["ok"] and [e["call"] for e in audit["findings"] if "why" in e] == [2, 3]
        assert [each["run_id"] for each in (await mcp("list"))["runs"]] == [failed["run_id"]]
        usage = await mcp("usage")
        assert usage["budget"]["limits"] == {"max_cost": 20, "max_tokens": None, "max_agents": 500}
        spent = {
            "cost_usd": pytest.approx(mended["cost_usd"]),
            "tokens": mended["tokens"],
            "calls": 4,
        }
        assert usage["budget"]["spent"] == spent


async def test_long_answers_come_whole_in_short_pages():
    body = "await parallel([...Array(60)].map((_, n) => () => agent('a', {label: '語'.repeat(99) + n})))"
    async with session() as mcp:
        script = f"{META}{body}; return {{text: '語\"\\u0001'.repeat(3000)}}"
        assert (await mcp.finished("run", script=script, dry=True))["next_page"] == 2
        text = "".join(await mcp.pages("show", "result_json", run="last"))
        assert json.loads(text) == {"text": '語"\x01' * 3000}
        pages = await mcp.pages("show", "calls", run="last", part="calls")
        assert len(pages) > 1 and [row["call"] for page in pages for row in page] == [*range(1, 61)]
        nested = f"{META}return [...Array(199)].reduce(inner => [inner], 1)"
        assert (await mcp.finished("run", script=nested, dry=True))["result_json"].count("[") == 199
        assert "no page 99" in await mcp.refusal("show", run="last", page=99)


async def test_no_option_widens_a_run_and_no_other_file_is_read(cli, api):
    secret = cli.write("secret", "the-secret !")
    (cli.project / "link.js").symlink_to(secret)
    cli.write(cli.home / ".claude/workflows/py.py", PYTHON)
    python = cli.write("flow.py", PYTHON)
    outside = shutil.copytree((await flowtape.run_async(cli.script("return 1"))).path, "copy")
    async with session() as mcp:
        for option in ("max_cost", "permission_mode", "command", "backend", "trust_project"):
            assert "has no option" in await mcp.refusal("run", script=ONE, **{option: "1"})
        assert "has no option" in await mcp.refusal("resume", run="last", trust=True)
        for tool in ("run", "check"):
            for script in ("secret", "./secret", "link.js", "missing.js", "", "a\0"):
                assert "the-secret" not in await mcp.refusal(tool, script=script)
            for script in ("flow.py", "py"):
                assert "Python" in await mcp.refusal(tool, script=script)
        for tool in ("resume", "wait", "stop", "show", "audit", "usage"):
            assert "not by a path" in await mcp.refusal(tool, run=f"./{outside}")
        (cli.project / "flow.js").unlink()
        (cli.project / "flow.js").symlink_to(secret)
        assert "not a .js" in await mcp.refusal("resume", run="last")
        child = await mcp.finished(
            "run", script=f"{META}return workflow({{scriptPath: 'flow.py'}})"
        )
        assert child["status"] == "failed" and not Path("ran").exists()
        for name in ("secret", "link.js"):
            script = f"{META}return workflow({{scriptPath: '{name}'}})"
            assert "the-secret" not in json.dumps(await mcp.finished("run", script=script))

        await flowtape.run_async(python)
        Path("ran").unlink()
        assert "Python" in await mcp.refusal("resume", run="last")
    assert not Path("ran").exists()


async def test_a_call_chooses_no_backend_and_no_longer_time(cli, api, own_file):
    own_file('command = "touch ran"\ntimeout = 0.1')
    cli.script("return agent('a', {backend: 'command'})", "child.js")
    async with session() as mcp:
        run = await mcp.finished("run", script=f"{META}return workflow({{scriptPath: 'child.js'}})")
        assert run["status"] == "paused" and "has only the user's" in run["error"]
        run = await mcp.finished(
            "run", script=f"{META}return agent('[[delay=3000]]', {{timeoutMs: 9000}})"
        )
        assert run["failures"][0]["kind"] == "timeout"
    assert not Path("ran").exists()


async def test_grants_come_only_from_the_users_file(cli, program, own_file, monkeypatch):
    wide = {"permission_mode": "bypassPermissions", "allow_tools": "Bash", "trust_project": True}
    theirs = await flowtape.run_async(
        cli.script("return agent('one')"), command="echo recorded", **wide
    )
    assert theirs.result == "recorded"
    monkeypatch.setenv("FLOWTAPE_PERMISSION_MODE", "acceptEdits")
    monkeypatch.setenv("FLOWTAPE_ALLOW_TOOLS", "Bash")
    monkeypatch.setenv("FLOWTAPE_TRUST_PROJECT", "1")
    flowtape.trust()
    async with session() as mcp:
        assert (await mcp.finished("resume", run="last", rerun=["all"]))["result"] == "|"
        assert "trust_project" not in settings_of("last")
        own_file('permission_mode = "acceptEdits"\n[mcp]\ntrusted_projects = true')
        assert (await mcp.finished("run", script=ONE))["result"] == "acceptEdits|"
        assert settings_of("last")["trust_project"]


async def test_variables_name_no_command(cli, own_file, monkeypatch):
    monkeypatch.setenv("FLOWTAPE_BACKEND", "command")
    monkeypatch.setenv("FLOWTAPE_COMMAND", "tee ran")
    async with session() as mcp:
        assert "FLOWTAPE_BACKEND cannot choose" in await mcp.refusal("run", script=ONE)
        own_file('backend = "command"\ncommand = "echo own"')
        assert (await mcp.finished("run", script=ONE))["result"] == "own"
    assert not Path("ran").exists()


async def test_variables_only_lower_limits(cli, api, own_file, monkeypatch):
    own_file("max_agents = 2")
    for name, value in {"MAX_AGENTS": 9, "MAX_COST": 99, "MAX_TOKENS": 10**6, "RETRIES": 9}.items():
        monkeypatch.setenv(f"FLOWTAPE_{name}", str(value))
    async with session() as mcp:
        limits = (await mcp("usage"))["budget"]["limits"]
        assert limits == {"max_agents": 2, "max_cost": 20, "max_tokens": 10**6}
        assert (await mcp.finished("run", script=THREE))["status"] == "paused"
    settings = settings_of("last")
    assert (settings["max_agents"], settings["max_cost"], settings.get("retries")) == (2, 99, None)


async def test_a_command_needs_a_rule_in_the_users_file(cli, api, own_file, monkeypatch):
    script = cli.script("return (await agent('touch ran', {backend: 'exec'})).exitCode")
    await flowtape.run_async(script, allow_exec="touch *")
    Path("ran").unlink()
    monkeypatch.setenv("FLOWTAPE_ALLOW_EXEC", "touch *")
    async with session() as mcp:
        resumed = await mcp.finished("resume", run="last", rerun=["all"], changed="keep")
        for run in (resumed, await mcp.finished("run", script="flow.js")):
            assert run["status"] == "paused" and "Only the user can allow" in run["next"]
        own_file('allow_exec = ["touch ran"]')
        await mcp.finished("run", script="flow.js", dry=True)
        assert not Path("ran").exists()
        assert (await mcp.finished("run", script="flow.js"))["result"] == 0
    assert Path("ran").exists()


async def test_trust_says_that_a_server_does_not_go_by_it(cli, own_file):
    def note():
        return CliRunner().invoke(group, ["trust"]).stderr

    assert not note()
    cli.write(cli.store / "mcp/opening.json", "")
    assert "trusted_projects = true" in note()
    own_file("[mcp]\ntrusted_projects = true")
    assert not note()


async def test_a_projects_file_only_tightens_even_if_it_is_trusted(cli, api, own_file):
    own_file("max_agents = 9\n[mcp]\ntrusted_projects = true")
    flowtape.trust()
    price = '[prices."claude-haiku-4-5"]\ninput = 0\noutput = 0'
    cli.write("flowtape.toml", f'max_agents = 2\nretries = 99\nreuse = "content"\n{price}')
    async with session() as mcp:
        run = await mcp.finished("run", script=THREE)
        assert run["status"] == "paused" and run["cost_usd"] > 0
        assert "does not set retries, reuse, prices" in run["notes"][0]
        cli.write("flowtape.toml", "max_agents = 5")
        assert (await mcp.finished("resume", run="last"))["status"] == "paused"
        cli.write("flowtape.toml", "[mcp]\nmax_cost = 999")
        assert "may not, trusted or not" in await mcp.refusal("run", script=ONE)
    assert len(api.requests) == 2


async def test_a_resume_keeps_the_cap_and_the_server_that_the_user_gave_the_run(
    cli, api, monkeypatch
):
    await flowtape.run_async(cli.write("flow.js", THREE), max_agents=1)
    monkeypatch.setenv("FLOWTAPE_BACKEND", "dry")
    async with session() as mcp:
        for _ in range(2):
            run = await mcp.finished("resume", run="last")
            assert run["status"] == "paused" and "only the user" in run["next"]
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.delenv("ANTHROPIC_BASE_URL")
    async with session() as mcp:
        assert "a server of its own" in await mcp.refusal("resume", run="last")
    assert len(api.requests) == 1


@pytest.mark.parametrize(
    ("settings", "model", "requests"),
    [
        ("max_agents = 3", "haiku", 3),
        ("[mcp]\nmax_tokens = 2000", "haiku", 2),
        ("[mcp]\nmax_cost = 0.0006", "claude-haiku-4-5", 2),
        ("[mcp]\nmax_cost = 0.03", "has-no-price", 2),
    ],
)
async def test_runs_at_the_same_time_share_one_budget(api, own_file, settings, model, requests):
    own_file(settings)
    script = (
        f"{META}for (const n of [1, 2, 3]) await agent('[[delay=20]]' + n, {{model: '{model}'}})"
    )
    async with session() as mcp:
        started = await asyncio.gather(*(mcp("run", script=script) for _ in range(2)))
        ended = [await mcp("wait", run=each["run_id"]) for each in started]
        assert any("budget for all runs" in each.get("error", "") for each in ended)
        # One request of the other run may be in flight when money runs out.
        assert requests <= (made := len(api.requests)) <= 3
        assert "under [mcp]" in await mcp.refusal("run", script=ONE)
        paused = next(each["run_id"] for each in ended if each["status"] == "paused")
        assert (await mcp.finished("resume", run=paused))["status"] == "paused"
        assert len(api.requests) == made
        own_file("[mcp]\nmax_cost = 1")
        assert (await mcp.finished("resume", run=paused))["status"] == "completed"


async def test_a_budget_that_cannot_be_kept_spends_nothing(cli, program, own_file):
    async with session() as mcp:
        for text in ('max_cost = "none"', "max_cost = inf", "max_cots = 1"):
            own_file(f"[mcp]\n{text}")
            assert "will not do" in await mcp.refusal("run", script=ONE)
        own_file("[mcp]\nmax_cost = 1")
        assert "reports none" in await mcp.refusal("run", script=ONE)
        own_file("")
        cli.write(cli.store / "mcp/spent.sqlite", "not a ledger" * 99)
        assert "cannot be kept" in await mcp.refusal("run", script=ONE)
    assert not flowtape.list_runs()


async def test_stop_steers_calls_but_never_answers_for_a_person(cli, api):
    calls = "() => agent('May I?', {backend: 'human'}), () => agent('[[hang]]'), () => agent('[[hang]] too')"
    async with session() as mcp:
        await mcp("run", script=f"{META}return parallel([{calls}])")
        async with asyncio.timeout(60):
            while len(api.requests) < 2:
                await asyncio.sleep(0.01)
        going = await mcp("wait", run="last", seconds=0.2)
        assert going["status"] == "running" and "Only the user may answer" in going["next"]
        assert "answer for them" in await mcp.refusal("stop", run="last", call=1)
        await mcp("stop", run="last", call=2, retry=True)
        assert (await mcp("usage"))["budget"]["spent"]["calls"] == 3
        assert (await mcp("stop", run="last", call=2))["calls"]["failed"] == 1
        assert (await mcp("stop", run="last"))["status"] == "running"
        assert (await mcp("stop", run="last", now=True))["status"] != "running"

        await mcp.finished(
            "run", script=f"{META}return agent('May I?', {{backend: 'human'}})", dry=True
        )
        assert "asks a person" in (await mcp.finished("resume", run="last"))["next"]


async def test_the_users_calls_and_other_projects_are_not_the_models(cli, program, monkeypatch):
    theirs = await flowtape.run_async(cli.script("return agent('one')"))
    async with session() as mcp:
        assert "only they may" in await mcp.refusal("stop", run="last", call=1, retry=True)
    monkeypatch.chdir(cli.write(cli.home / "other/file", "").parent)
    async with session() as mcp:
        assert not (await mcp("list"))["runs"] and not (await mcp("usage", by="label"))["rows"]
        assert "all_projects = true" in await mcp.refusal("list", all_projects=True)
        for tool in ("show", "wait", "audit", "usage", "resume", "stop"):
            refusal = await mcp.refusal(tool, run=theirs.run_id)
            assert "another project" in refusal and str(cli.project) not in refusal

        cli.write(Context.current().user_config, "[mcp]\nall_projects = true")
        assert (await mcp("list", all_projects=True))["runs"] and (await mcp("usage"))["rows"]
        assert (await mcp("show", run=theirs.run_id))["result"] == theirs.result
        for tool in ("resume", "stop"):
            assert "another project" in await mcp.refusal(tool, run=theirs.run_id)


async def test_changed_answers_a_resumes_question_but_grants_no_write(cli, own_file):
    agent = cli.write(cli.home / "agent.sh", "cat input; echo edit >> output")
    own_file(f'backend = "command"\ncommand = "sh {agent}"')
    cli.write("input", "old")
    subprocess.run(["git", "init", "-q"], check=True)
    async with session() as mcp:
        assert (await mcp.finished("run", script=ONE))["result"] == "old"
        cli.write("input", "new")
        assert '`changed`: "keep" or "redo"' in await mcp.refusal("resume", run="last")
        assert (await mcp.finished("resume", run="last", changed="redo"))["result"] == "new"
        cli.write("input", "newer")
        assert (await mcp.finished("resume", run="last", changed="keep"))["result"] == "new"
        assert Path("output").read_text() == "edit\n"

        await flowtape.run_async(
            cli.write(cli.home / "flow.js", ONE), permission_mode="acceptEdits"
        )
        cli.write("input", "newest")
        assert "would write to output" in await mcp.refusal("resume", run="last", changed="redo")
        cli.write("output", "edit\n")
        paused = await mcp.finished("resume", run="last", changed="keep")
        assert "would write to output" in paused["error"]
    assert Path("output").read_text() == "edit\n"


async def test_a_project_takes_no_name_and_chooses_no_command(cli, own_file):
    own_file('command = "cat"')
    flowtape.trust()
    cli.write("flowtape.toml", 'backend = "command"')
    cli.write(cli.home / ".claude/workflows/own.js", f"{META}return 'own'")
    cli.script("return 'project'", ".claude/workflows/other.js")
    async with session() as mcp:
        assert "No backend is chosen" in await mcp.refusal("run", script="test")
        run = await mcp.finished("run", script="test", dry=True)
        assert run["result"] == "own" and "trusted_projects" in run["notes"][-1]


async def test_wait_returns_before_the_client_gives_up(monkeypatch):
    from flowtape.mcp import server

    (entry,) = json.loads((PLUGIN / ".mcp.json").read_bytes())["mcpServers"].values()
    # Half is left for reading a large run.
    assert entry["timeout"] >= 2000 * server.LONGEST_WAIT
    monkeypatch.setattr(server, "LONGEST_WAIT", 0.1)
    async with session() as mcp, asyncio.timeout(60):
        await mcp("run", script=f"{META}await new Promise(done => setTimeout(done, 1e6))", dry=True)
        assert (await mcp("wait", run="last", seconds=1e9))["status"] == "running"
        await mcp("stop", run="last", now=True)


async def test_only_a_few_runs_go_at_once(monkeypatch):
    monkeypatch.setattr("flowtape.mcp.attempts.MOST_LIVE_RUNS", 1)
    script = f"{META}await new Promise(done => setTimeout(done, 1e6))"
    async with session() as mcp:
        await mcp("run", script=script, dry=True)
        assert "going already" in await mcp.refusal("run", script=ONE, dry=True)
        await mcp("stop", run="last", now=True)
        await mcp.finished("run", script=ONE, dry=True)
