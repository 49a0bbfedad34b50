"""The bundled workflows on the real Claude Code: as their backend, and run by the client itself."""

import json
import subprocess

import pytest

from benchmarks.reference.main_session import MAIN_PROMPT, MainSessionApi
from flowtape._recorder.script.source import read_script
from flowtape.operations.lookup import BUNDLED
from tests.flowtape.test_bundled_promises import ARGS, MANUAL, NAMES
from tests.support import mock_api
from tests.support.real_clients import COMMIT, claude, loopback_only

pytestmark = [pytest.mark.real, claude]

CODE = "def add(a, b):\n    return a {} b\n"
TEST = "from calc import add\n\nassert add(1, 2) == 3, f'got {add(1, 2)}'\n"
CHECK = "python3 test_calc.py"
GRANTS = ("--permission-mode", "acceptEdits", "--allow-exec", CHECK)


def write_on_seeing(api, project, edits):
    """An agent whose prompt has one of these texts writes that file, and then answers as usual."""
    respond = api.respond

    def respond_or_write(request, serial):
        reply = respond(request, serial)
        edit = next((edit for text, edit in edits.items() if text in request.prompt), None)
        if edit and request.turn < 2:
            path = {"file_path": str(project / edit[0])}
            step = ("Write", path | {"content": edit[1]}) if request.turn else ("Read", path)
            reply.blocks = [mock_api.tool_block(serial, *step)]
        return reply

    api.respond = respond_or_write


def commit_the_bug(cli):
    cli.write("calc.py", CODE.format("-"))
    subprocess.run(f"git init -q && git add . && {COMMIT}", shell=True, check=True)


@loopback_only
def test_until_green_mends_a_failing_test_from_its_output(cli, client):
    cli.write("test_calc.py", TEST)
    commit_the_bug(cli)
    edits = {"got -1": ("calc.py", CODE.format("*")), "got 2": ("calc.py", CODE.format("+"))}
    write_on_seeing(client, cli.project, edits)

    result = cli("run", "until-green", "--args", CHECK, *GRANTS).json

    assert (result["verdict"], result["rounds"]) == ("green", 2)
    assert (result["changed"], result["changedTests"]) == (["calc.py"], [])
    assert (cli.project / "calc.py").read_text() == CODE.format("+")
    assert cli("replay", "last").json == result


@loopback_only
def test_bugfix_proves_its_fix_and_its_diagnosis_cannot_write(cli, client):
    commit_the_bug(cli)
    edits = {
        "so that it will pass unchanged": ("test_calc.py", TEST),
        "whether this failure is the bug": ("meddled", ""),
        "got -1": ("calc.py", CODE.format("+")),
    }
    write_on_seeing(client, cli.project, edits)
    args = json.dumps({"bug": "add subtracts", "test": CHECK})

    result = cli("run", "bugfix", "--args", args, *GRANTS, "--allow-failures").json

    assert (result["verdict"], result["test"]["files"]) == ("fixed", ["test_calc.py"])
    status = subprocess.check_output(["git", "status", "--short"], text=True)
    assert status.splitlines() == [" M calc.py", "?? test_calc.py"]
    subprocess.run(CHECK.split(), check=True)


@loopback_only
def test_the_manual_says_which_run_in_claude_code(cli, client):
    def claim(name):
        row = next(line for line in MANUAL.splitlines() if line.startswith(f"| [`{name}`]"))
        return row.split("|")[5].strip()

    def whole(name):
        return read_script(BUNDLED / f"{name}.js").text

    # Only the children that the manual names, so that the rest are seen to run alone.
    saved = cli.project / ".claude/workflows"
    saved.mkdir(parents=True)
    for child in {claim(name).split("`")[1] for name in NAMES if "`" in claim(name)}:
        (saved / f"{child}.js").write_text(whole(child))
    launches = [{"script": whole(n), "args": ARGS[n]} for n in NAMES]
    with MainSessionApi(launches) as api:
        subprocess.run(
            [cli.env["FLOWTAPE_CLAUDE_BIN"], "-p", MAIN_PROMPT, "--allowedTools", "Workflow"],
            env={**cli.env, "ANTHROPIC_BASE_URL": api.url},
            stdin=subprocess.DEVNULL,
            check=True,
            timeout=600,
        )

    assert api.refusals == {}
    for name, run_id in zip(NAMES, api.run_ids, strict=True):
        (path,) = cli.home.glob(f".claude/projects/*/*/workflows/{run_id}.json")
        result = json.loads(path.read_bytes())["result"]
        reasons = [failure["reason"] for failure in result["failures"]]
        if claim(name) == "no":
            assert reasons == ["only flowtape can run a command as a check"], name
        else:
            assert reasons == [], name
        assert (result["verdict"] == "incomplete") == bool(reasons), name


@loopback_only
def test_read_only_reviewers_see_the_diff_and_researchers_have_the_web(cli, client):
    commit_the_bug(cli)
    cli.write("calc.py", CODE.format("+"))
    respond, requests = client.respond, []

    def respond_or_look(request, serial):
        requests.append(request)
        reply = respond(request, serial)
        if "Review a change" in request.prompt and not request.turn:
            reply.blocks = [mock_api.tool_block(serial, "Bash", {"command": "git diff HEAD"})]
        if "Research this part" in request.prompt and request.turn < 2:
            steps = [("ToolSearch", {"query": "select:WebSearch"}), ("WebSearch", {"query": "why"})]
            reply.blocks = [mock_api.tool_block(serial, *steps[request.turn])]
        return reply

    client.respond = respond_or_look
    cli("run", "review-branch", "--args", json.dumps({"dimensions": ["a"], "sceptics": 1}), *GRANTS)
    assert any("+    return a + b" in json.dumps(each.body) for each in requests)

    args = json.dumps({"question": "Why?", "maxRounds": 1})
    cli("run", "deep-research", "--args", args, "--allow-tools", "WebSearch,WebFetch")
    # The client searches through a request of its own, which it sends only if the tool is allowed.
    tools = (tool for each in requests for tool in each.body.get("tools", ()))
    assert any(tool["name"] == "web_search" for tool in tools)
