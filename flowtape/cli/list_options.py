"""The options that choose runs and limit a list, for `ls` and `search`."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from flowtape._recorder.context import Context
from flowtape.cli.options import combined, json_option, status_option
from flowtape.operations.reports import runs

MOST_LISTED = 30

_OPTIONS = (
    status_option(runs.STATUSES, "runs"),
    click.option("--name", metavar="TEXT", help="Only workflows with this in their name."),
    click.option("--backend", metavar="NAME", help="Only runs on this backend."),
    click.option(
        "--since", metavar="AGE|DATE", help="Only runs active since, as in 2h or 2026-01-31."
    ),
    click.option("--here", is_flag=True, help="Only this project's runs."),
    click.option(
        "--tag", "tags", metavar="KEY=VALUE", multiple=True, help="Only runs with all these tags."
    ),
    click.option(
        "-n",
        "--limit",
        type=click.IntRange(1, 10**9),
        metavar="N",
        help=f"List this many. Default: {MOST_LISTED}, or all with --json.",
    ),
    click.option("-a", "--all", "everything", is_flag=True, help="List all."),
    json_option,
)


def list_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command its context, `wanted`, `limit`, `everything` and `as_json`."""

    @wraps(command)
    def with_filter(context: Context, /, *, since: str | None, **given: Any) -> None:
        chosen = {name: given.pop(name) for name in ("statuses", "name", "backend", "here", "tags")}
        command(context, wanted=runs.filter_of(context, since=_time(since), **chosen), **given)

    return combined(*_OPTIONS, click.pass_obj)(with_filter)


def _time(since: str | None) -> int | None:
    if since is None:
        return None
    from flowtape.operations.lookup import parse_since

    return parse_since(since)
