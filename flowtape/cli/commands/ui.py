import signal
import sys
from contextlib import nullcontext

import click

from flowtape._recorder.context import Context
from flowtape.cli.text.terminal import inline, say, show


@click.command("ui")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    metavar="N",
    help="Listen on this port of 127.0.0.1. Default: any free one.",
)
@click.option("--no-open", is_flag=True, help="Do not open a browser.")
@click.pass_obj
def command(context: Context, port: int, no_open: bool) -> None:
    """Browse, search and compare all runs, and follow live ones, in a browser.

    It only reads. The first line that it prints is its URL, with a token that is new each time.
    Whoever has that URL, on this machine, can read every run.

    \b
      flowtape ui
      flowtape ui --port 8642 --no-open
    """
    from flowtape.web.server import Server, in_browser

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            # So that the file which the browser was given is removed.
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    server = Server(context, port)
    show(server.url)
    say(inline(f"Serving {context.store.runs}. Ctrl-C stops it."))
    with in_browser(server.url) if _has_browser(context) and not no_open else nullcontext():
        server.serve()


def _has_browser(context: Context) -> bool:
    """Without a display, Python would start a text browser in this terminal."""
    named = ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")
    return sys.platform == "darwin" or any(map(context.environment.get, named))
