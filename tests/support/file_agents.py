"""Agents that work on real files as their prompts say, through the real engine, in process.

A prompt is steps joined by ";". A step is a verb, and for most verbs a path:

    read F, list D, search D    look, through a tool that says so
    edit F                      add a line to F with an edit tool
    shell F                     add a line to F with a command that is not understood
    unknown, fetch              a command that may see anything and writes nothing; the network
    user F                      the user adds a line to F just then, if `is_typing`
    race F                      `edit F`, and `user F` just before the tool reports its end
    wait, say WORDS             let other calls take a turn; nothing
    stop, fail, outage          where the test may end the run, fail the call, or fail the try
"""

import asyncio
import itertools
import json
import os
import subprocess
import time
from collections import Counter
from pathlib import Path

from flowtape._recorder.backends.contract import Backend, BackendError
from flowtape._recorder.backends.programs.rewrites import Replaced, Rewrites
from flowtape._recorder.context import Context
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.storage.reader import read
from flowtape._recorder.platform.clock import now
from flowtape.operations.running import start
from flowtape.operations.running.resume import ResumeOptions, resume

USAGE = ev.Usage(input_tokens=90, output_tokens=10, cost_usd=0.25)
HOW = ("fork", "plan", "trust", "rerun", "cwd")


def git(folder, *arguments):
    options = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    options += ("-c", "maintenance.auto=false")
    return subprocess.run(
        ["git", "-C", folder, *options, *arguments], check=True, capture_output=True
    ).stdout.decode()


def files_below(top):
    for folder, folders, names in os.walk(top):
        folders[:] = set(folders) - {".git"}
        paths = (Path(folder, name) for name in names if name not in (".git", "flow.js"))
        yield from filter(Path.is_file, paths)


def parallel(*prompts):
    return f"await parallel({json.dumps(prompts)}.map(p => () => agent(p)))"


def sequence(*prompts):
    return "[" + ", ".join(f"await agent({json.dumps(each)})" for each in prompts) + "]"


class Project:
    """A repository, and one run in it. `run` and `resume` return the prompts that ran live."""

    def __init__(self, cli, files=(), *, repository=True, sessions=False):
        self.cli, self.root, self.keeps_sessions = cli, cli.project, sessions
        # How `stop` ends the run: None, "interrupt", "kill", or "power cut", which ends the watchdog too.
        self.ending, self.stops_needed, self.failing = None, 1, False
        self.is_typing = True
        # Conversations by id, as the steps that each has finished and what they showed.
        self.sessions, self.steps_taken = {}, Counter()
        self._ids = itertools.count()
        for name in files:
            self.write(name, f"{name}\n")
        if repository:
            git(self.root, "init", "-q", "-b", "main")
            self.commit()

    def write(self, name, text):
        self.cli.write(name, text)

    def add_line(self, name, line="by hand", root=None):
        (path := (root or self.root) / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            file.write(f"{line}\n")

    def lines(self, name):
        return (self.root / name).read_text().splitlines()

    def commit(self):
        git(self.root, "add", "-A", "--", ".", ":!flow.js")
        git(self.root, "commit", "-q", "--allow-empty", "-m", "A commit")

    def revert(self):
        git(self.root, "reset", "-q", "--hard")
        git(self.root, "clean", "-qfd", "-e", "flow.js")

    def tree(self):
        paths = (p for p in self.root.rglob("*") if ".git" not in p.parts and p.name != "flow.js")
        return {str(p.relative_to(self.root)): p.read_bytes() for p in paths if p.is_file()}

    def run(self, body, **settings):
        script = self.cli.script(f"return {body}")
        return self._attempt(start.run(Context.current(), script, self._options(settings)))

    def resume(self, body=None, *, run=None, **settings):
        if body:
            self.cli.script(f"return {body}")
        how = ResumeOptions(**{name: settings.pop(name) for name in HOW if name in settings})
        return self._attempt(
            resume(Context.current(), run or self.path, how, self._options(settings))
        )

    @property
    def latest(self):
        return self.recording.run.latest

    @property
    def notices(self):
        return "\n".join(each.message for each in self.latest.notices)

    def _options(self, settings):
        remove = (lambda id: self.sessions.pop(id, None)) if self.keeps_sessions else None
        backend = Backend(
            name="files",
            ask=self._ask,
            tools="reported",
            concurrency=16,
            worktrees=True,
            remove_session=remove,
        )
        settings = {
            "backend": "files",
            "permission_mode": "acceptEdits",
            "retry_delay": 0,
            **settings,
        }
        return start.RunOptions(settings=settings, connect=lambda *_: backend, warn=print)

    def _attempt(self, attempt):
        async def until_ended():
            self._task = asyncio.ensure_future(attempt)
            await asyncio.wait([self._task], timeout=120)
            return None if self._task.cancelled() else self._task.result()

        self.asked, self._stopped, self._journal = [], 0, None
        recording, self.ending = asyncio.run(until_ended()), None
        if self._journal is not None:
            (self.path / "journal.jsonl").write_bytes(self._journal)
        self.recording = recording or read(self.path / "journal.jsonl")
        if recording and recording.run.latest.ended:
            self.path = recording.path
        return self.asked

    async def _ask(self, task, reporter):
        self.path = Path(task.kill_marker).parent
        if task.session and task.session.id not in self.sessions:
            raise BackendError("session_lost", "No such conversation.")
        self.asked.append(task.prompt)
        seen = self.sessions[task.session.id] if task.session else []
        if self.keeps_sessions and (not task.session or task.session.branch):
            self.sessions[id := f"s{next(self._ids)}"] = seen = list(seen)
            reporter.session(id)
        for step in task.prompt.split(";")[len(seen) :]:
            verb, _, name = step.strip().partition(" ")
            if verb == "stop" and self.ending:
                await self._stop(task)
            if verb in ("fail", "outage") and self.failing:
                self.failing -= 1
                raise BackendError("agent" if verb == "fail" else "server", "It went wrong.")
            seen.append(await self._step(verb, name, task, reporter))
            self.steps_taken[step.strip()] += 1
            if verb == "say":
                reporter.record(
                    ev.RequestMade(
                        call=task.call,
                        provider="p",
                        model="m",
                        usage=USAGE,
                        stop="tool_use",
                        started=now(),
                        at=now(),
                    )
                )
                if reporter.must_stop():
                    raise BackendError("stopped", "A cap was reached.")
        reporter.record(
            ev.RequestMade(
                call=task.call, provider="p", model="m", usage=USAGE, started=now(), at=now()
            )
        )
        return json.dumps([each for each in seen if each is not None])

    async def _step(self, verb, name, task, reporter):
        is_racing, root = verb == "race", Path(task.cwd)
        verb = "edit" if is_racing else verb
        path = root / name
        access = {
            "read": ev.Access(read=(str(path),)),
            "list": ev.Access(listed=(str(path),)),
            "search": ev.Access(searched=(str(path),)),
            "edit": ev.Access(edited=(str(path),)),
            "shell": None,
            "unknown": ev.Access(everything=True),
            "fetch": ev.Access(network=True),
        }
        if verb == "user" and self.is_typing:
            self.add_line(name)
        if verb not in access:
            await asyncio.sleep(0.002 if verb == "wait" else 0)
            return None
        tool = {
            "call": task.call,
            "id": f"t{next(self._ids)}",
            "name": verb,
            "summary": name,
            "started": now(),
        }
        tool |= {"access": access[verb], "writes": verb in ("edit", "shell")}
        reporter.record(ev.ToolUsed(**tool, state="running", at=now()))
        shown = None
        if verb == "edit":
            old = path.read_text() if path.exists() else ""
            self.add_line(name, task.prompt, root)
            tool["rewrites"] = Rewrites().add([(str(path), Replaced(old, path.read_text()))])
            if is_racing and self.is_typing:
                self.add_line(name)
        elif verb == "shell":
            self.add_line(name, task.prompt, root)
        elif verb == "read":
            shown = path.read_text() if path.exists() else ""
        elif verb != "fetch":
            below = sorted(files_below(path))
            shown = "".join(p.name if verb == "list" else p.read_text() for p in below)
        reporter.record(ev.ToolUsed(**tool, state="done", at=now()))
        return shown

    async def _stop(self, task):
        self._stopped += 1
        if self._stopped == self.stops_needed:
            await asyncio.sleep(0)
            if self.ending != "interrupt":
                # All that a kill would leave. What the interrupt below adds is thrown away.
                self._journal = (self.path / "journal.jsonl").read_bytes()
            if self.ending == "kill":
                Path(task.kill_marker).touch()
            self._task.cancel()
            # Files' times move in ticks, and the user's next edit must fall in a later one.
            time.sleep(0.012)
        await asyncio.Event().wait()
