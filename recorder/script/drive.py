"""The one loop. Run, resume and replay differ only in where the answers come from."""

from collections.abc import Iterable
from typing import Protocol, runtime_checkable

from flowtape._recorder.script.host import Host
from flowtape._recorder.script.protocol import Input, Output


class Answers(Protocol):
    async def exchange(self, commands: list[Output]) -> Iterable[Input] | None:
        """Take what the script did, and return what it gets next, or None to end the loop.

        The inputs may be lazy: the script starts on the first while the rest are being made.
        """


@runtime_checkable
class TakesParts(Protocol):
    def take_part(self, commands: list[Output]) -> None:
        """Take the start of a large step, so that its prompts are never all in memory."""


async def drive(host: Host, start: Input | None, answers: Answers) -> None:
    """`start` is None if the caller has already sent it."""
    if start:
        host.send([start])
    take_part = answers.take_part if isinstance(answers, TakesParts) else None
    while (inputs := await answers.exchange(await host.receive(take_part))) is not None:
        host.send(inputs)
