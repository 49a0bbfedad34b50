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

COMMANDS = {
    "Run": {
        "run": "Run a workflow script and record it.",
        "resume": "Finish or redo a run, paying only for what is missing.",
        "write": "Have a model write a workflow script.",
        "check": "Find mistakes in scripts without running them.",
        "workflows": "List the workflows that can be run by name.",
        "save": "Keep a run's script as a named workflow.",
        "trust": "Trust a project's settings and saved workflows.",
        "setup": "Put flowtape inside Claude Code or Codex.",
        "mcp": "Serve flowtape's tools to a model, over MCP.",
    },
    "Steer": {
        "stop": "Pause a live run, or stop or retry one call.",
        "answer": "Answer a call that asks a person.",
    },
    "Look": {
        "ls": "List runs.",
        "search": "Find a text in all runs.",
        "show": "Show a run, or one of its calls.",
        "watch": "Follow a run that another shell started.",
        "view": "Write a run as one HTML page.",
        "ui": "Browse, search and compare all runs in a browser.",
        "usage": "Sum up tokens and cost.",
    },
    "Files": {
        "changes": "Print what a run's agents changed, as a patch.",
        "apply": "Put a run's edits into the current folder.",
        "undo": "Take a run's edits out of the current folder.",
        "checkout": "Write the files as they were when a call ended.",
        "extract": "Write a run's script, prompts and results as files.",
    },
    "Verify": {
        "replay": "Run a recording again offline, and compare.",
        "audit": "Check a run's chain and keys, and explain each call.",
        "diff": "Compare two runs.",
    },
    "Move": {
        "import": "Copy Claude Code's or a colleague's runs into the store.",
        "export": "Send runs' spans and metrics over OTLP.",
        "share": "Write a redacted copy of a run to pass on.",
        "rm": "Remove runs from the store.",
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

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{name:<9}", about) for name, about in section.items()])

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


@click.group("flowtape", cls=LazyGroup, context_settings=CONTEXT)
@click.version_option(VERSION, prog_name="flowtape")
@click.pass_context
def group(invocation: click.Context) -> None:
    """A flight recorder for multi-agent workflows.

    RUN is a run's id, a unique prefix of it, `last` for this project's latest, or the path of a
    run that flowtape or Claude Code recorded.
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
