"""flowtape as a command that the real Codex runs inside its `workspace-write` sandbox."""

import json
import subprocess

import pytest

from tests.support.cli import PROGRAM
from tests.support.real_clients import COMMIT, codex, loopback_only

pytestmark = [pytest.mark.real, codex]

PYTHON = """from flowtape import agent
meta = {"name": "p", "description": "d"}
async def main(args):
    return await agent("in python")
"""


@pytest.fixture
def inside(cli, client, tmp_path):
    """Runs a command in the sandbox, where only the project and TMPDIR can be written."""
    cli.env["TMPDIR"] = str(tmp_path / "tmp")
    (tmp_path / "tmp").mkdir()
    del cli.env["FLOWTAPE_HOME"], cli.env["FLOWTAPE_BACKEND"]
    subprocess.run(f"git init -q && {COMMIT}", shell=True, check=True)

    def run(*arguments, exit=0, network=False):
        sandbox = [cli.env["FLOWTAPE_CODEX_BIN"], "sandbox", "-c", 'sandbox_mode="workspace-write"']
        for setting in ("exclude_slash_tmp=true", f"network_access={json.dumps(network)}"):
            sandbox += ["-c", f"sandbox_workspace_write.{setting}"]
        done = subprocess.run(
            [*sandbox, "--", PROGRAM, *map(str, arguments)],
            env=cli.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert done.returncode == exit, done.stderr
        return done

    return run


@loopback_only
def test_a_run_is_made_resumed_and_replayed_inside_and_imported_outside(cli, client, inside):
    earlier = cli.run("return 1")["run_id"]
    script = cli.script("return await parallel([() => agent('a'), () => agent('b')])")
    inside("check", script)
    done = inside("run", script, "--backend", "command", "--command", "tee -a log", "--json")
    run = json.loads(done.stdout)
    assert run["result"] == ["a", "b"]
    assert "`flowtape import`" in done.stderr
    inside("resume", "last", "--rerun", "1")
    inside("replay", "last")
    assert sorted((cli.project / "log").read_text().replace("\n", "")) == ["a", "a", "b"]
    listed = json.loads(inside("ls", "--json").stdout)
    assert [each["run_id"] for each in listed] == [run["run_id"], earlier]
    inside("show", earlier)
    assert "in python" in inside("run", cli.write("p.py", PYTHON), "--backend", "dry").stdout

    assert cli("import", "--json").json["new"] == 2
    assert cli("show", run["run_id"], "--json").json["result"] == ["a", "b"]
    # Whatever ran in the sandbox could have written it.
    assert "--trust" in cli("replay", "last", exit=2).stderr


@loopback_only
def test_what_the_sandbox_would_break_is_refused_before_it_starts(cli, client, inside):
    script = cli.script("return await agent('a')")
    model = ("--backend", "anthropic", "--model", "claude-haiku-4-5")
    assert "allows no network" in inside("run", script, *model, exit=2).stderr
    assert "would be killed" in inside("run", script, "--backend=dry", "--detach", exit=2).stderr
    assert inside("run", script, *model, network=True).stdout == "R:a\n"
