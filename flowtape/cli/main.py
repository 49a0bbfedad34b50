"""The `flowtape` command. It imports nothing but click until it knows which command is wanted."""

import gc
import io
import os
import sys
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

import click

from flowtape._recorder import VERSION
from flowtape._recorder.errors import FlowtapeError

# `--help` has two commands to a line, to fit 80 by 24. That leaves each 24 characters.
COMMANDS = {
    "Run": {
        "run": "run and record a script",
        "resume": "run only what is missing",
        "watch": "follow a live run",
        "stop": "pause a run, end a call",
        "answer": "answer a run's question",
    },
    "Scripts": {
        "write": "have a model write one",
        "check": "lint without running",
        "workflows": "list the named ones",
        "save": "give one a name",
    },
    "Look": {
        "ls": "list runs",
        "show": "one run, or one call",
        "search": "find text in all runs",
        "usage": "tokens and cost",
        "view": "a run as an HTML page",
        "ui": "all runs in a browser",
    },
    "Edits": {
        "changes": "agents' edits as a patch",
        "apply": "put them in this folder",
        "undo": "take them out of it",
        "checkout": "the files after a call",
    },
    "Verify": {
        "replay": "rerun offline, compare",
        "audit": "check, explain each call",
        "diff": "compare two runs",
    },
    "Store": {
        "import": "add Claude Code's runs",
        "export": "send OpenTelemetry data",
        "share": "write a redacted copy",
        "extract": "write a run out as files",
        "rm": "remove runs",
    },
    "Set up": {
        "setup": "in Claude Code or Codex",
        "mcp": "serve tools over MCP",
        "worker": "serve calls over Temporal",
        "trust": "allow a project's config",
    },
}
# The plugin runs this one, and people have no use for it.
HIDDEN = ("hook",)
# With a fixed width, click does not import shutil to measure the terminal, so `--help` is faster.
CONTEXT = {"help_option_names": ["-h", "--help"], "terminal_width": 78}
RUN_SCRIPTS = ("run", "resume", "replay")
HELP = {"-h", "--help"}
NO_MEMORY = "Out of memory. Give flowtape more of it, or a smaller input."
BAD_INPUT = 2
INTERRUPTED = 130
# As for any program that SIGPIPE ends. 1 would say that an audit or a replay had failed.
PIPE_CLOSED = 141


def _head_start(words: list[str]) -> AbstractContextManager[None]:
    if not words or words[0] not in RUN_SCRIPTS or not HELP.isdisjoint(words):
        return nullcontext()
    from flowtape._recorder.script.spawn import head_start

    return head_start(*words)


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for section in COMMANDS.values() for name in section]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in (*self.list_commands(ctx), *HIDDEN):
            return None
        module = "import_" if cmd_name == "import" else cmd_name
        command: click.Command = import_module(f"flowtape.cli.commands.{module}").command
        return command

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List the commands in place of the options, which are both in the usage line."""
        formatter.write_paragraph()
        for title, section in COMMANDS.items():
            cells = [f"{name:<10}{about:<26}" for name, about in section.items()]
            for first in range(0, len(cells), 2):
                line = f"{'' if first else title:<9}{''.join(cells[first : first + 2])}"
                formatter.write(f"{line.rstrip()}\n")

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _head_start(sys.argv[1:]):
                return super().invoke(ctx)
        except BrokenPipeError:
            ctx.exit(PIPE_CLOSED)
        except (FlowtapeError, OSError, MemoryError) as error:
            from flowtape.cli.text.terminal import indented, say

            say(indented(f"Error: {NO_MEMORY if isinstance(error, MemoryError) else error}"))
            ctx.exit(BAD_INPUT)
        except KeyboardInterrupt:
            ctx.exit(INTERRUPTED)


@click.group(
    "flowtape",
    cls=LazyGroup,
    context_settings=CONTEXT,
    options_metavar="[--version]",
    subcommand_metavar="COMMAND [--help] [ARGS]...",
)
@click.version_option(VERSION, prog_name="flowtape")
@click.pass_context
def group(invocation: click.Context) -> None:
    """A flight recorder for multi-agent workflows. Most commands take a RUN: an id, a unique prefix
    of one, `last` for this project's latest, or the path of a run that flowtape or Claude Code
    recorded.
    """
    from flowtape._recorder.context import Context

    invocation.obj = Context.current()


def main() -> None:
    # A run makes many small objects that all stay alive, so frequent collections find nothing.
    gc.set_threshold(100_000, 50, 100)
    # A closed descriptor would be given to the next file opened, which may be a journal.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        group()
    finally:
        # Skips the garbage collection at exit, which takes time and frees nothing that matters.
        gc.freeze()
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:
                # Nobody is reading. Python would try again as it exits, and change the exit code.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
