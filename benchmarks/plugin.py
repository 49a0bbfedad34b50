"""Times `claude -p` with flowtape's plugin, beside plugins that do nothing, against the mock API.

Those show what the client itself spends on loading a plugin, a mod, and an MCP server.
CLIENT is a copy installed for the purpose, such as the one that .ci/install/clients.sh installs.
It runs with a dummy key in a network namespace that has only loopback, which needs Linux.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from processes import scrubbed_environment

from benchmarks.reference.main_session import MAIN_PROMPT, MainSessionApi

FLOWTAPE = Path(sys.executable).with_name("flowtape")
META = "export const meta = {name: 'three', description: 'Three calls'}\n"
SESSIONS = {
    "no workflow": [],
    "3 agents": [{"script": META + "for (const p of 'abc') await agent(p, {model: 'haiku'})"}],
}
MOD = {
    "hooks/hooks.json": '{"modules": ["./register.js"]}',
    "hooks/register.js": "export function register(on) {}",
}
# Answers the opening at once, and has no tools.
SERVER = r"""exec sed -un '/"id"/{
s/.*"id":\([^,}]*\).*/{"jsonrpc":"2.0","id":\1,"result":{"resultType":"complete","tools":[],\
"supportedVersions":["2026-07-28"],"capabilities":{"tools":{}},"ttlMs":0,"cacheScope":"private"}}/p
}'""".replace("\\\n", "")
SERVERS = {"mcpServers": {"empty": {"command": "sh", "args": ["-c", SERVER]}}}
EMPTY = {
    "empty plugin": {},
    "empty mod": MOD,
    "empty mod and server": {**MOD, ".mcp.json": json.dumps(SERVERS)},
}
SETTINGS = {"flowtape": "", "flowtape, max_cost": "max_cost = 20"}


def prepare(client: Path, home: Path, name: str) -> dict[str, str]:
    """Install the plugin of this name in a new home, say how long that took, and return its env."""
    env = scrubbed_environment(home) | {
        "FLOWTAPE_CLAUDE_BIN": str(client),
        "ANTHROPIC_API_KEY": "dummy-key",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "TMPDIR": str(home),
    }
    files: dict[str, str] = {"project/README": ""}
    command: list[str | Path] = ["true"]
    if name in SETTINGS:
        files[".config/flowtape/flowtape.toml"] = SETTINGS[name]
        command = [FLOWTAPE, "setup", "claude"]
    elif name in EMPTY:
        listed = [{"name": "empty", "source": "./plugin"}]
        market = {"name": "empty", "owner": {"name": "nobody"}, "plugins": listed}
        files["market/.claude-plugin/marketplace.json"] = json.dumps(market)
        files["market/plugin/.claude-plugin/plugin.json"] = '{"name": "empty"}'
        files |= {f"market/plugin/{path}": text for path, text in EMPTY[name].items()}
        command = [client, "plugin", "install", "empty", "--marketplace", home / "market"]
    for path, text in files.items():
        (home / path).parent.mkdir(parents=True, exist_ok=True)
        (home / path).write_text(text)
    with MainSessionApi([]) as api:
        started = time.perf_counter()
        at_mock = env | {"ANTHROPIC_BASE_URL": api.url}
        subprocess.run(command, env=at_mock, cwd=home, check=True, capture_output=True)
        print(f"install {name:<22}{time.perf_counter() - started:6.2f} s")
    return env


def seconds(env: dict[str, str], launches: list[dict[str, str]]) -> float:
    command = [env["FLOWTAPE_CLAUDE_BIN"], "-p", MAIN_PROMPT, "--allowedTools", "Workflow"]
    with MainSessionApi(launches) as api:
        started = time.perf_counter()
        subprocess.run(
            command,
            cwd=Path(env["HOME"], "project"),
            env=env | {"ANTHROPIC_BASE_URL": api.url},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            check=True,
        )
        wall = time.perf_counter() - started
        assert len(api.requests) == 3 * len(launches)
    if launches and Path(env["FLOWTAPE_HOME"]).exists():
        # The recording goes on after the session, and would slow the next one that is timed.
        time.sleep(2.5)
    return wall


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("client", type=Path, metavar="CLIENT")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if "LOOPBACK_ONLY" not in os.environ:
        enter = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        env = {"PATH": "/usr/bin:/bin:/usr/sbin:/sbin", "LOOPBACK_ONLY": "1"}
        os.execvpe(enter[0], [*enter, sys.executable, *sys.argv], env)
    with tempfile.TemporaryDirectory() as folder:
        homes = {
            name: prepare(options.client.absolute(), Path(folder, str(number)), name)
            for number, name in enumerate(["no plugin", *EMPTY, *SETTINGS])
        }
        for title, launches in SESSIONS.items():
            # In turns, so that all meet the same load. The first round fills the caches.
            rounds = [
                [seconds(env, launches) for env in homes.values()]
                for _ in range(options.rounds + 1)
            ]
            times = list(zip(*rounds[1:], strict=True))
            print(f"{title:<24}{'fastest':>15}{'median':>15}")
            for name, each in zip(homes, times, strict=True):
                pairs = ((pick(each), pick(times[0])) for pick in (min, statistics.median))
                cells = (f"{own:6.2f} s{own / bare:6.2f}x" for own, bare in pairs)
                print(f"  {name:<22}{''.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
