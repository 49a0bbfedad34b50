import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click
import msgspec

from flowtape._recorder.context import Context
from flowtape.cli.options import allow_tools_option, json_option
from flowtape.cli.text.terminal import inline, say, show
from flowtape.operations.running.signals import on_ending_signals

if TYPE_CHECKING:
    from flowtape._recorder.worker_event import WorkerEvent


@click.command("worker")
@click.option("--temporal", metavar="HOST:PORT", help="The Temporal server to take calls from.")
@click.option("--queue", metavar="NAME", help="Its task queue. Default: flowtape.")
@click.option("--backend", metavar="NAME", help="What answers calls, as for `run`.")
@click.option("--command", metavar="CMD", help="The program of a backend that needs one.")
@click.option("--concurrency", metavar="N", help="Calls at once. Default: the backend's.")
@click.option(
    "--permission-mode", metavar="MODE", help="The most that a run may grant. Default: only read."
)
@allow_tools_option("The rules that a run may give with its own --allow-tools.")
@click.option(
    "--trust-project",
    is_flag=True,
    help="Let a run that trusts its project have that project's client settings here too.",
)
@json_option
@click.pass_obj
def command(context: Context, /, as_json: bool, **settings: Any) -> None:
    """Serve the calls of runs that were started with --temporal.

    It uses this machine's keys and clients. For agents with tools, start it in a clone of the
    repository. The first Ctrl-C or SIGTERM lets running calls finish, and a second gives them up.
    With --json, each event is a line on stdout.

    \b
      flowtape worker --temporal localhost:7233 --backend anthropic
      flowtape worker --temporal localhost:7233 --backend claude --permission-mode acceptEdits
    """
    from flowtape.operations.running.worker import work

    def tell(told: "WorkerEvent") -> None:
        # A log that can no longer be written must not cost a call.
        with suppress(OSError):
            if as_json:
                show(msgspec.json.encode(told).decode())
            else:
                say(inline("  ".join(filter(None, (told.event, told.id, told.message)))))

    async def until_signalled() -> None:
        drain = asyncio.Event()
        working = asyncio.create_task(work(context, settings, tell, drain))
        on_ending_signals(lambda _: working.cancel() if drain.is_set() else drain.set())
        with suppress(asyncio.CancelledError):
            await working

    asyncio.run(until_signalled())
