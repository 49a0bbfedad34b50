import sys
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing

import click

from flowtape._recorder.context import Context
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage.reader import Reader
from flowtape._recorder.journal.views.call_report import STATES
from flowtape.cli import ending
from flowtape.cli.options import json_option, run_argument, status_option
from flowtape.cli.progress import display
from flowtape.operations import lookup
from flowtape.operations.store import client_watch


@click.command("watch")
@run_argument
@status_option(STATES, "calls")
@click.option("-q", "--quiet", is_flag=True, help="Only wait, and print the result.")
@json_option
@click.pass_obj
def command(
    context: Context, run: str, statuses: tuple[str, ...], quiet: bool, as_json: bool
) -> None:
    """Follow a run that another shell or Claude Code started, and end as it does.

    The output and the exit code are those of `run`. Ctrl-C stops the watching, not the run.
    On a terminal, keys open, stop or retry a call, pause the run and answer its questions.
    A run of Claude Code's need not be imported: its id and `last` find it too.

    \b
      flowtape watch last
      flowtape watch last --status running --status failed
    """
    recording = _follow(context, run, quiet=quiet, statuses=statuses)
    ending.report(context, recording, quiet=quiet, as_json=as_json)
    sys.exit(ending.exit_code(recording))


def _follow(
    context: Context, reference: str, *, quiet: bool, statuses: Collection[str]
) -> Recording:
    """Show progress until no process holds the run, and return it as it then is."""
    path = client_watch.find_run(context, reference)
    if follower := client_watch.follower_of(context, path):
        _show(follower.catch_up, quiet=quiet, statuses=statuses)
        return follower.reading
    recording = lookup.open_run(context, path)
    catch_up = Reader(lookup.journal_of(path)).catch_up if recording.held else lambda: recording
    return _show(catch_up, quiet=quiet, statuses=statuses)


def _show(
    catch_up: Callable[[], Recording], *, quiet: bool, statuses: Collection[str]
) -> Recording:
    shown = None
    with ExitStack() as stack:
        while True:
            recording = catch_up()
            if shown and shown.attempt is recording.run.latest:
                shown.report()
            elif recording.run.attempts:
                # A resume can begin between two looks.
                stack.close()
                shown = display.start(recording, quiet=quiet, statuses=statuses)
                stack.enter_context(closing(shown))
            if not recording.held:
                return recording
            for _ in range(display.LISTENS):
                time.sleep(display.TICK_SECONDS / display.LISTENS)
                if shown:
                    shown.listen()
