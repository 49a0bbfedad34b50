"""Sessions of the real Claude Code in which the mock model launches workflows."""

import json
import subprocess
from contextlib import suppress
from pathlib import Path

from benchmarks.reference.main_session import MAIN_PROMPT, MainSessionApi
from tests.support.cli import META, Process
from tests.support.mock_api import message_texts


def launch(body, resume=None, **more):
    """Return an input of the Workflow tool."""
    return {"script": META + body, **({"resumeFromRunId": resume} if resume else {}), **more}


class SessionApi(MainSessionApi):
    """Also keeps all that the main session's model was told."""

    told = ""

    def respond(self, request, serial):
        if not request.agent_id:
            messages = request.body["messages"]
            self.told = "\n".join(text for each in messages for text in message_texts(each))
        return super().respond(request, serial)

    def prompts(self, launch):
        return sorted(each["prompt"] for each in self.requests if each["launch"] == launch)


def start(cli, api, *flags, **variables):
    """Start `claude -p` in a process group of its own."""
    command = [cli.env["FLOWTAPE_CLAUDE_BIN"], "-p", MAIN_PROMPT, "--allowedTools", "Workflow"]
    env = {**cli.env, "ANTHROPIC_BASE_URL": api.url, **variables}
    env |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "TMPDIR": str(cli.home)}
    return Process(
        [*command, "--output-format", "stream-json", "--verbose", *flags],
        cwd=cli.project,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def session(cli, api, *flags, **variables):
    """Run a session to its end, and return its events."""
    with start(cli, api, *flags, **variables) as process:
        output = process.communicate(timeout=120)[0]
    assert process.returncode == 0, output
    return [json.loads(line) for line in output.splitlines()]


def shown(events):
    """Return the lines that the mod showed the user."""
    return [event["text"] for event in events if event.get("subtype") == "ui_log"]


def is_idle(cli):
    """Whether all that the plugin started in the background for this store has ended."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            is_hook = b"\0hook\0" in (process / "cmdline").read_bytes()
            if is_hook and f"={cli.store}\0".encode() in (process / "environ").read_bytes():
                return False
    return True
