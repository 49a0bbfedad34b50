"""Runs a bundled workflow in the real script host, with scripted agents and commands."""

import asyncio
import itertools
from fnmatch import fnmatch
from functools import cache

from msgspec import UNSET

from flowtape._recorder.journal import events as ev
from flowtape._recorder.schemas import Schema
from flowtape._recorder.script import protocol
from flowtape._recorder.script.host import Host
from flowtape._recorder.script.source import read_script
from flowtape._recorder.settings import Settings
from flowtape.operations.lookup import BUNDLED

FAILS, THROWS = "the call gives null", "the call throws"
BLOCKED = {"finished": False, "obstacle": "git was denied"}


@cache
def _bundled(name):
    return read_script(BUNDLED / f"{name}.js")


class Played:
    """One run. The first pattern that fits a call's label gives its answer, or a function of it.

    Each agent spends one token of `budget`.
    """

    def __init__(self, name, args, answers, budget=None):
        self.calls, self._answers, self._schemas = {}, answers, {}
        self._deliveries = itertools.count(1)
        args = UNSET if args is None else args
        start = protocol.Start(delivery=ev.START, args=args, budget=budget)
        ending = asyncio.run(self._play(_bundled(name), [start]))
        self.error = ending.error.message if isinstance(ending, ev.Threw) else None
        self.result = None if self.error else ending.value

    async def _play(self, script, inputs):
        async with Host(script, Settings()) as host:
            while True:
                outputs = await host.step(inputs)
                if outputs and isinstance(outputs[-1], ev.Returned | ev.Threw):
                    return outputs[-1]
                self._schemas |= {o.id: o.schema for o in outputs if type(o) is ev.SchemaStored}
                inputs = [self._load(o) for o in outputs if type(o) is ev.ChildAsked]
                inputs += [self._answer(o) for o in outputs if type(o) is ev.CallMade]

    def _load(self, asked):
        return protocol.load(_bundled(asked.name), asked.child, next(self._deliveries))

    def _answer(self, call):
        assert call.label not in self.calls
        self.calls[call.label] = call
        answer = next(value for key, value in self._answers.items() if fnmatch(call.label, key))
        answer = answer(call.label) if callable(answer) else answer
        result = protocol.Result(delivery=next(self._deliveries), call=call.call, value=answer)
        result.spent = int(call.label in self.agents)
        if answer in (FAILS, THROWS):
            result.value, result.error, result.throws = None, answer, answer == THROWS
        elif "schema" in call.options:
            schema = Schema(self._schemas[call.options["schema"]])
            result.value = schema.accept({"finished": True, "obstacle": "", **answer})
        return result

    @property
    def agents(self):
        """The labels of the calls that are no commands."""
        return [name for name, call in self.calls.items() if call.options.get("backend") != "exec"]

    @property
    def writers(self):
        return [name for name in self.agents if not self.calls[name].options.get("readOnly")]

    @property
    def failed(self):
        return [failure["call"] for failure in self.result["failures"]]

    def titles(self, *lists):
        return [[each["title"] for each in self.result[name]] for name in lists]


def vote(verdict):
    return {"verdict": verdict, "evidence": "a.py:1"}


def exits(code, output="", **versions):
    """A command's result. Each keyword is a Python file that agents have changed."""
    changes = [{"path": f"{n}.py", "status": "changed", "version": v} for n, v in versions.items()]
    return {"exitCode": code, "output": output, "changes": changes}
