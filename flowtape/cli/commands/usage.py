import sys
from datetime import UTC

import click

from flowtape._exporters.usage import GROUPINGS, TAG, as_csv
from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape.cli.first_use import suggest_import
from flowtape.cli.options import complete_run, json_option
from flowtape.cli.text.terminal import inline, say, show, show_json
from flowtape.cli.text.usage import remarks, requests_table, usage_table
from flowtape.operations.lookup import parse_since
from flowtape.operations.reports.usage import Usage, parse_until, sum_up


@click.command("usage")
@click.argument("runs", metavar="[RUN...]", nargs=-1, shell_complete=complete_run)
@click.option(
    "--by",
    metavar="WHAT",
    multiple=True,
    help=f"What a row sums: {', '.join(GROUPINGS)} or {TAG}KEY. May be repeated."
    " Default: workflow. Days are UTC.",
    shell_complete=lambda _c, _p, typed: [each for each in GROUPINGS if each.startswith(typed)],
)
@click.option(
    "--since", metavar="WHEN", help="A UTC date or time, or an age such as 12h, 7d or 2w."
)
@click.option("--until", metavar="WHEN", help="Only what was spent before this date, time or age.")
@click.option("--here", is_flag=True, help="Only this project's runs.")
@click.option(
    "--tag", "tags", metavar="KEY=VALUE", multiple=True, help="Only attempts with all these tags."
)
@click.option("--requests", is_flag=True, help="List each request, and sum nothing.")
@click.option("--csv", "in_csv", is_flag=True, help="Print CSV.")
@json_option
@click.pass_obj
def command(
    context: Context,
    runs: tuple[str, ...],
    by: tuple[str, ...],
    since: str | None,
    until: str | None,
    here: bool,
    tags: tuple[str, ...],
    requests: bool,
    in_csv: bool,
    as_json: bool,
) -> None:
    """Sum up tokens, cost and what reuse saved, over the named runs or all stored ones.

    RUN may be a folder of many, flowtape's or Claude Code's. Input includes cached tokens. Dry
    runs are not counted, and a fork counts only what it spent itself. Exits 1 if one of the runs
    could not be read.

    \b
      flowtape usage --since 7d
      flowtape usage last --by phase
      flowtape usage --tag team=search --by run,label    # the costliest calls first
      flowtape usage ~/.claude/projects --by day
      flowtape usage --by tag:team --by model --since 2026-11-01 --until 2026-12-01
      flowtape usage --requests --csv > requests.csv
    """
    if in_csv and as_json:
        raise InputError("Give --csv or --json, not both.")
    start = None if since is None else parse_since(since, UTC)
    end = None if until is None else parse_until(until)
    sums = sum_up(context, runs, by, start, end, here=here, requests=requests, tags=tags)
    if as_json:
        show_json(Usage.of(sums))
    elif in_csv:
        show(as_csv(sums.fields, sums.records).removesuffix("\n"))
    else:
        if sums.records:
            show(requests_table(sums) if requests else usage_table(sums.report))
        for remark in remarks(sums):
            say(remark)
        if not (runs or sums.records):
            suggest_import(context)
    for problem in sums.unreadable:
        say(inline(f"Error: a run is missing from these sums. {problem}"))
    sys.exit(1 if sums.unreadable else 0)
