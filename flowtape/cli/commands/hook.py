"""What Claude Code's plugin runs. It takes one JSON object on stdin, and may answer with one."""

import os
import sys

import click
import msgspec

from flowtape._recorder.context import Context
from flowtape.operations.native import hooks


@click.command("hook", hidden=True)
@click.argument("name", type=click.Choice([*hooks.IN_BACKGROUND, *hooks.QUESTIONS]))
@click.pass_obj
def command(context: Context, name: str) -> None:
    """Answer Claude Code's plugin."""
    given = sys.stdin.buffer.read()
    if name in hooks.QUESTIONS:
        # By this the mod tells a busy flowtape from a hung one.
        os.write(sys.stdout.fileno(), b"\n")
        sys.stdout.buffer.write(msgspec.json.encode(hooks.answer(context, name, given)))
    else:
        hooks.in_background(context, name, given, os.fstat(sys.stdin.fileno()).st_mtime)
