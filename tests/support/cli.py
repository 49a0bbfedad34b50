"""Drives the installed command as a user would: a process of its own in a scrubbed environment."""

import json
import subprocess
import sys
from pathlib import Path

from tests.support.warm import Forkable

PROGRAM = str(Path(sys.executable).with_name("flowtape"))
META = "export const meta = { name: 'test', description: 'A test' }\n"


class Done(subprocess.CompletedProcess):
    @property
    def json(self):
        return json.loads(self.stdout)


class Process(Forkable):
    def __exit__(self, failure, *details):
        # Popen would wait for a command that the failed test never got to stop.
        if failure:
            self.kill()
        super().__exit__(failure, *details)


class Cli:
    """A project folder, a home and a store of its own. Call it with a command's arguments.

    Once `warm` is set, a command is a fork (see warm.py). With any of Popen's options, it is always
    the installed program.
    """

    def __init__(self, root):
        self.warm = None
        self.project, self.home, self.store = root / "project", root / "home", root / "store"
        self.project.mkdir()
        self.home.mkdir()
        self.env = {"PATH": "/usr/bin:/bin", "HOME": str(self.home)}
        self.env["FLOWTAPE_HOME"] = str(self.store)
        self._started = []

    def __call__(self, *arguments, exit=0, input=None, **options):
        """Run to the end and check the exit code; `exit=None` accepts any."""
        code, stdout, stderr = self._finish(arguments, input, **options)
        assert "Traceback (most recent call last)" not in stderr or exit == 1, stderr
        assert exit in (None, code), f"exit {code}\n{stderr}{stdout}"
        return Done(arguments, code, stdout, stderr)

    def _finish(self, arguments, input, env=None, cwd=None, **options):
        env, cwd = {**self.env, **(env or {})}, cwd or self.project
        command = [PROGRAM, *map(str, arguments)]
        if self.warm and not options and (ended := self.warm.run(command, env, cwd, input)):
            return ended
        with self.start(*arguments, env=env, cwd=cwd, **options) as process:
            outputs = process.communicate(input, timeout=120)
        return process.returncode, *outputs

    def start(self, *arguments, env=None, cwd=None, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        env = {**self.env, **(env or {})}
        if "preexec_fn" in options:
            # Under a limit on file size, Python leaves truncated .pyc files that break later runs.
            env["PYTHONDONTWRITEBYTECODE"] = "1"
        process = Process(
            [PROGRAM, *map(str, arguments)],
            server=self.warm.server_for(env) if self.warm and not options else None,
            cwd=cwd or self.project,
            env=env,
            encoding="utf-8",
            **{**pipes, **options},
        )
        self._started = [*(each for each in self._started if each.returncode is None), process]
        return process

    def kill_all(self):
        for process in self._started:
            process.kill()
            process.wait()

    def wait_for(self, event):
        """Shell code with which an agent waits until the run's journal has such an event."""
        found = f"""grep -q '"event":"{event}"' '{self.store}'/runs/*/journal.jsonl"""
        return f"n=0; until {found}; do [ $((n += 1)) -lt 1200 ] || exit 1; sleep 0.05; done\n"

    def write(self, name, text):
        path = self.project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path

    def script(self, body, name="flow.js"):
        """Write a script whose body starts on line 2."""
        return self.write(name, META + body)

    def run(self, body, *arguments, **options):
        """Write a script, run it (on dry, unless told otherwise) and return run.json."""
        chosen = "FLOWTAPE_BACKEND" in self.env or "--backend" in arguments
        backend = () if chosen else ("--backend", "dry")
        return self("run", self.script(body), "--json", *backend, *arguments, **options).json

    def events(self, summary):
        """Return a journal's lines, with each `repeat` as the `call` that it stands for."""
        journal = Path(summary["path"], "journal.jsonl")
        events, calls, attempt = list(map(json.loads, journal.read_bytes().splitlines())), {}, 0
        for event in events:
            attempt += event["event"] == "attempt"
            if event["event"] == "repeat":
                earlier = calls[event.pop("from_attempt"), event.pop("from_call")]
                kept = earlier.keys() & {"prompt", "key", "definition", "options", "label", "phase"}
                event |= {name: earlier[name] for name in kept - event.keys()} | {"event": "call"}
            if event["event"] == "call":
                calls[attempt, event["call"]] = event
        return events
