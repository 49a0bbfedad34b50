"""Counting a script's calls spends, asks, runs and stores nothing."""

import asyncio
import os

import pytest
from msgspec.structs import astuple

from flowtape._recorder.context import Context
from flowtape._recorder.script.source import read_script
from flowtape.operations.running.dry_run import dry_run
from tests.support.cli import META


def count(script, *args, **settings):
    return asyncio.run(dry_run(Context.current(), script, *args, settings=settings))


def test_no_call_or_child_reaches_a_backend_and_no_timer_waits(cli, api, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", api.url)
    calls = """
    for (const backend of ['anthropic', 'command', 'human', 'exec'])
      await agent('touch ran', { backend, isolation: 'worktree' })
    """
    cli.script(f"phase('Child'); {calls}", "child.js")
    body = f"""
    phase('Own'); {calls}
    await new Promise(resolve => setTimeout(resolve, 3600_000))
    await parallel(args.map(x => () => agent(x, {{ model: 'opus' }})))
    await workflow({{ scriptPath: 'child.js' }})
    """
    counted = count(META + body, ["a", "b"], command="touch ran", cache=True)
    assert (counted.error, counted.problems, counted.calls) == (None, [], 10)
    assert [astuple(row) for row in counted.rows[:5]] == [
        ("Own", "anthropic", "claude-haiku-4-5", 1),
        ("Own", "command", None, 1),
        ("Own", "human", None, 1),
        ("Own", "exec", None, 1),
        ("Own", "anthropic", "opus", 2),
    ]
    assert not api.requests and not cli.store.exists()
    assert os.listdir(cli.project) == ["child.js"]


@pytest.mark.parametrize(
    ("source", "calls", "error"),
    [
        ("return 1", 0, "meta"),
        (META + "await agent('x')\nnull.field", 1, "workflow.js:3:"),
        (META + "while (await agent('x') !== 'done');", 6, "had not ended after 5 calls"),
    ],
)
def test_a_script_that_does_not_return_gives_its_error(source, calls, error):
    counted = count(source, max_agents=5)
    assert counted.calls == calls and error in counted.error


def test_python_cannot_run_write_or_connect(cli, api):
    source = f"""
import os, pathlib, subprocess, urllib.request
from flowtape import agent
meta = {{"name": "py", "description": "Acts by itself"}}
async def main(args):
    for act in (
        lambda: subprocess.run(["touch", "ran"]),
        lambda: os.system("touch ran"),
        lambda: pathlib.Path("written").write_text("x"),
        lambda: os.remove("flow.py"),
        lambda: urllib.request.urlopen("{api.url}/v1/messages", b"{{}}"),
    ):
        try:
            act()
        except OSError as error:
            assert "only counted" in str(error)
            await agent(pathlib.Path("flow.py").read_text())
"""
    counted = count(read_script(cli.write("flow.py", source)))
    assert (counted.error, counted.calls) == (None, 5)
    assert not api.requests and os.listdir(cli.project) == ["flow.py"]
