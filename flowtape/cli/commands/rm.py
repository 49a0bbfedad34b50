import sys

import click

from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape._recorder.text import count
from flowtape.cli.options import complete_run, json_option
from flowtape.cli.text.runs import runs_table
from flowtape.cli.text.terminal import inline, say, show_json
from flowtape.operations.reports.runs import entry_of
from flowtape.operations.store.remove import removable, remove


@click.command("rm")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, shell_complete=complete_run)
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@click.option(
    "--worktrees",
    is_flag=True,
    help="Also remove their worktrees and branches, with all work in them.",
)
@json_option
@click.pass_obj
def command(
    context: Context, runs: tuple[str, ...], yes: bool, worktrees: bool, as_json: bool
) -> None:
    """Remove runs from the store, with their snapshots and their agents' sessions, after asking.

    Worktrees that agents changed are kept, unless you say otherwise.

    \b
      flowtape rm last
      flowtape ls --backend dry --json | jq -r '.[].run_id' | xargs flowtape rm --yes
    """
    removals = removable(context, runs)
    trees = [inline(str(tree.folder)) for each in removals for tree in each.worktrees]
    if not yes:
        say(runs_table([entry_of(context.store, each.folder.name) for each in removals]))
        also = f" and {count(len(trees), 'worktree')}" if worktrees and trees else ""
        if not _confirm(f"Remove {count(len(removals), 'run')}{also} for good?"):
            say("Nothing was removed.")
            sys.exit(1)
        if trees and not worktrees and sys.stdin.isatty():
            say("\n".join(trees))
            kept = count(len(trees), "kept worktree")
            worktrees = _confirm(f"Also remove {kept}, with the branches and all work in them?")
    for run_id in remove(context, removals, with_worktrees=worktrees):
        say(f"removed {run_id}")
    for tree in trees:
        say(f"{'removed' if worktrees else 'kept'} worktree {tree}")
    if as_json:
        show_json({"removed": [each.folder.name for each in removals]})


def _confirm(question: str) -> bool:
    try:
        return click.confirm(question, err=True)
    except click.Abort:
        say()
        raise InputError("No answer, so nothing was removed. In a script, pass --yes.") from None
