from itertools import islice
from typing import Any

import click
from msgspec.structs import asdict

from flowtape._recorder.context import Context
from flowtape.cli.options import json_option, status_option
from flowtape.cli.text.runs import runs_table
from flowtape.cli.text.terminal import inline, say, show, show_json
from flowtape.operations import runs
from flowtape.operations.lookup import parse_since

MOST_RUNS = 30


@click.command("ls")
@status_option(runs.STATUSES, "runs")
@click.option("--name", metavar="TEXT", help="Only workflows with this in their name.")
@click.option("--backend", metavar="NAME", help="Only runs on this backend.")
@click.option("--since", metavar="AGE|DATE", help="Only runs active since, as in 2h or 2026-01-31.")
@click.option("--here", is_flag=True, help="Only this project's runs.")
@click.option(
    "--tag", "tags", metavar="KEY=VALUE", multiple=True, help="Only runs with all these tags."
)
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(1, 10**9),
    metavar="N",
    help=f"List this many. Default: {MOST_RUNS}, or all with --json.",
)
@click.option("-a", "--all", "everything", is_flag=True, help="List every run.")
@json_option
@click.pass_obj
def command(
    context: Context,
    statuses: tuple[str, ...],
    name: str | None,
    backend: str | None,
    since: str | None,
    here: bool,
    tags: tuple[str, ...],
    limit: int | None,
    everything: bool,
    as_json: bool,
) -> None:
    """List the store's runs, the latest first.

    \b
      flowtape ls --here --since 2d
      flowtape ls --status failed --status degraded --json
    """
    after = None if since is None else parse_since(since)
    wanted = runs.filter_of(context, statuses, name, backend, after, here, tags)
    found = runs.entries(context.store, wanted)
    listed = list(islice(found, limit or (None if everything or as_json else MOST_RUNS)))
    if as_json:
        show_json([_as_data(entry) for entry in listed])
    elif listed:
        show(runs_table(listed))
    else:
        say(f"No runs in {context.store.runs}." if wanted == runs.Filter() else "No run fits.")
    for entry in listed:
        if isinstance(entry, runs.Damaged):
            say(inline(f"damaged: {entry.error}"))
    if not limit and next(found, None):
        say(f"These are the latest {MOST_RUNS}. --all lists the rest.")


def _as_data(entry: runs.Entry) -> dict[str, Any]:
    # `spend` grows with the run, and `usage` is the command for it.
    return {name: value for name, value in asdict(entry).items() if name != "spend"}
