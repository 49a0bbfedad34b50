"""`watch` on a workflow that the real Claude Code is running."""

import subprocess

import pytest

from benchmarks.reference.main_session import MAIN_PROMPT, MainSessionApi
from tests.support.agents import eventually
from tests.support.cli import META
from tests.support.real_clients import claude, loopback_only

pytestmark = [pytest.mark.real, claude]


@pytest.mark.parametrize("is_killed", [False, True])
@loopback_only
def test_watch_follows_it_to_its_end_or_its_death(cli, client, is_killed):
    wait = "[[bash=until [ -e go ]; do sleep 0.1; done]]"
    script = f"{META}await agent('first')\nawait agent('{wait}')\nreturn 'the end'"
    with MainSessionApi([{"script": script}]) as api:
        program = [cli.env["FLOWTAPE_CLAUDE_BIN"], "-p", MAIN_PROMPT]
        session = subprocess.Popen(
            [*program, "--allowedTools", "Workflow,Bash"],
            env={**cli.env, "ANTHROPIC_BASE_URL": api.url},
            stdin=subprocess.DEVNULL,
        )
        try:
            eventually(lambda: len(api.requests) == 2)
            with cli.start("watch", "last") as watcher:
                assert any("done 1 first" in line for line in watcher.stderr)
                assert watcher.poll() is None
                if is_killed:
                    session.kill()
                cli.write("go", "")
                stdout, _ = watcher.communicate(timeout=60)
        finally:
            cli.write("go", "")
            session.kill()
            session.wait()
    assert (watcher.returncode, stdout) == ((130, "") if is_killed else (0, "the end\n"))
