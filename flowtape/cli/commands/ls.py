from itertools import islice
from typing import Any

import click
from msgspec.structs import asdict

from flowtape._recorder.context import Context
from flowtape.cli.first_use import suggest_import
from flowtape.cli.list_options import MOST_LISTED, list_options
from flowtape.cli.text.runs import runs_table
from flowtape.cli.text.terminal import inline, say, show, show_json
from flowtape.operations.reports import runs


@click.command("ls")
@list_options
def command(
    context: Context, wanted: runs.Filter, limit: int | None, everything: bool, as_json: bool
) -> None:
    """List the store's runs, the latest first.

    \b
      flowtape ls --here --since 2d
      flowtape ls --status failed --status degraded --json
    """
    found = runs.entries(context, wanted)
    listed = list(islice(found, limit or (None if everything or as_json else MOST_LISTED)))
    if as_json:
        show_json([_as_data(entry) for entry in listed])
    elif listed:
        show(runs_table(listed))
    else:
        say(f"No runs in {context.store.runs}." if wanted == runs.Filter() else "No run fits.")
    if not listed:
        suggest_import(context)
    for entry in listed:
        if isinstance(entry, runs.Damaged):
            say(inline(f"damaged: {entry.error}"))
    if not limit and next(found, None):
        say(f"These are the latest {MOST_LISTED}. --all lists the rest.")


def _as_data(entry: runs.Entry) -> dict[str, Any]:
    # `spend` grows with the run, and `usage` is the command for it.
    return {name: value for name, value in asdict(entry).items() if name != "spend"}
