"""Runs and resumes in process, through the real loop, with agents that a test directs."""

import asyncio
import itertools
from dataclasses import dataclass

from msgspec import UNSET

from flowtape._recorder.backends.contract import Backend, BackendError
from flowtape._recorder.context import Context
from flowtape._recorder.journal import events as ev
from flowtape._recorder.platform.clock import now
from flowtape.operations.running import start
from flowtape.operations.running.resume import ResumeOptions, resume

USAGE = ev.Usage(input_tokens=90, output_tokens=10, cost_usd=0.25)


@dataclass
class Work:
    """One go of an agent. `began` and `ended` are on one clock for all attempts."""

    attempt: int
    call: int
    prompt: str
    began: int
    ended: float = float("inf")


class Stage:
    """One run. Each answer is unlike any other, so a result shows which work gave it.

    With `tools="reported"`, an agent writes if its prompt starts with "write".
    """

    def __init__(self, tools="none"):
        self.tools = tools
        self.fails = lambda prompt: False
        self.seconds = lambda prompt: 0
        self.work = []
        self.recording = None
        self._clock = itertools.count()
        self._attempt = 0

    def run(self, script, args=UNSET, **settings):
        """Return the prompts that ran live, as `resume` does."""
        return self._attempt_with(
            start.run(Context.current(), script, self._options(args, settings))
        )

    def resume(self, args=UNSET, *, script=None, rerun=(), fork=False, **settings):
        how = ResumeOptions(script=script, rerun=rerun, fork=fork)
        path = self.recording.path
        return self._attempt_with(
            resume(Context.current(), path, how, self._options(args, settings))
        )

    @property
    def latest(self):
        return self.recording.run.latest

    def backend(self, name, tools):
        async def ask(task, reporter):
            work = Work(self._attempt, task.call, task.prompt, next(self._clock))
            self.work.append(work)
            if tools == "reported" and task.prompt.startswith("write"):
                edit = {"id": "1", "name": "Edit", "state": "done", "writes": True}
                reporter.record(ev.ToolUsed(call=task.call, started=now(), at=now(), **edit))
            await asyncio.sleep(self.seconds(task.prompt))
            request = {"provider": "test", "model": "test", "usage": USAGE}
            reporter.record(ev.RequestMade(call=task.call, started=now(), at=now(), **request))
            work.ended = next(self._clock)
            if self.fails(task.prompt):
                raise BackendError("agent", "It went wrong.")
            return f"answer {work.began}"

        return Backend(name=name, ask=ask, tools=tools, concurrency=128, agent_types=True)

    def _options(self, args, settings):
        return start.RunOptions(
            settings={"backend": "staged", **settings},
            connect=lambda *_: self.backend("staged", self.tools),
            args=args,
            warn=print,
        )

    def _attempt_with(self, attempt):
        self._attempt += 1
        before = len(self.work)
        self.recording = asyncio.run(attempt)
        return [work.prompt for work in self.work[before:]]
