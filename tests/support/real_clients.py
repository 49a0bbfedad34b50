"""Helpers for tests of the real coding clients. The `client` fixture is in tests/real."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

TOOLS = Path(os.environ.get("FLOWTAPE_TEST_TOOLS") or Path.home() / ".cache/flowtape-test-tools")
PROGRAMS = TOOLS / "clients/node_modules"
ISOLATED = "PYTEST_LOOPBACK_ONLY" in os.environ
ROOT = Path(__file__).parents[2]
SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {"n": {"type": "integer"}, "note": {"type": "string", "pattern": "^S"}},
    "required": ["n"],
}
COMMIT = "git -c user.name=t -c user.email=t@example.com commit -q --allow-empty -m c"
both = pytest.mark.parametrize("client", ["claude", "codex"], indirect=True)
claude = pytest.mark.parametrize("client", ["claude"], indirect=True)
codex = pytest.mark.parametrize("client", ["codex"], indirect=True)


def loopback_only(test):
    """Run the test in a pytest of its own, in a network namespace with nothing but loopback."""

    @functools.wraps(test)
    def isolated(**fixtures):
        if ISOLATED:
            return test(**fixtures)
        name = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0]
        enter = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        run = [sys.executable, "-m", "pytest", "-q", "-m", "real", "-p", "no:cacheprovider", name]
        run += ["-n", "0", f"--basetemp={fixtures['cli'].home / 'inner'}"]
        environment = {
            "PATH": "/usr/bin:/bin:/usr/sbin:/sbin",
            "FLOWTAPE_TEST_TOOLS": str(TOOLS),
            "PYTEST_LOOPBACK_ONLY": "1",
        }
        done = subprocess.run(
            enter + run, cwd=ROOT, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return None

    return isolated


def call(prompt, **options):
    return f"await agent({json.dumps(prompt)}, {json.dumps(options)})"


def events(cli, run, kind):
    return [event for event in cli.events(run) if event["event"] == kind]


def tools(cli, run):
    last = {(tool["call"], tool["id"]): tool for tool in events(cli, run, "tool")}
    return [(tool["state"], tool.get("writes", False)) for tool in last.values()]


def assert_totals_are_as_served(run, api):
    served = [request["usage"] for request in api.requests if request["usage"]]
    output = sum(usage["output_tokens"] for usage in served)
    assert run["usage"]["output_tokens"] == output
    assert run["usage"]["input_tokens"] == sum(sum(usage.values()) for usage in served) - output
    assert run["usage"]["cache_read_tokens"] == sum(u["cache_read_input_tokens"] for u in served)
