import sys
from collections.abc import Callable, Iterator
from itertools import islice

import click

from flowtape._recorder.context import Context
from flowtape._recorder.journal.storage.needle import Needle
from flowtape._recorder.journal.storage.search import Match
from flowtape._recorder.journal.storage.store import Store
from flowtape.cli.forked import map_forked
from flowtape.cli.list_options import MOST_LISTED, list_options
from flowtape.cli.text.terminal import inline, say, show, show_json, table
from flowtape.operations.process_pool import usable_cores
from flowtape.operations.reports.runs import Filter
from flowtape.operations.reports.search import search

MOST_PROCESSES, RUNS_FOR_A_PROCESS = 4, 500


@click.command("search")
@click.argument("text")
@list_options
def command(
    context: Context, text: str, wanted: Filter, limit: int | None, everything: bool, as_json: bool
) -> None:
    """Find a text in the prompts, results, errors and tool calls of all runs, the latest first.

    TEXT is plain text, and its case does not matter. Exits 1 if nothing is found.

    \b
      flowtape search 'connection refused' --since 7d
      flowtape search src/auth.py --here --json
    """
    most = limit or (None if everything or as_json else MOST_LISTED)
    found = (search if most else _search_all)(context.store, Needle(text), wanted, _warn)
    listed = list(islice(found, most))
    if as_json:
        show_json(listed)
    elif listed:
        show(_lines(listed))
    else:
        say("Nothing was found." if wanted == Filter() else "Nothing was found in runs that fit.")
    if not limit and next(found, None):
        say(f"These are the latest {MOST_LISTED}. --all lists the rest.")
    sys.exit(0 if listed else 1)


def _warn(problem: str) -> None:
    say(inline(problem))


def _search_all(
    store: Store, needle: Needle, wanted: Filter, unreadable: Callable[[str], object]
) -> Iterator[Match]:
    def search_part(among: list[str]) -> tuple[list[Match], list[str]]:
        problems: list[str] = []
        return list(search(store, needle, wanted, problems.append, among=among)), problems

    ids = store.ids()
    count = max(1, min(usable_cores(), MOST_PROCESSES, len(ids) // RUNS_FOR_A_PROCESS))
    parts = [ids[len(ids) * n // count : len(ids) * (n + 1) // count] for n in range(count)]
    for matches, problems in map_forked(search_part, parts, tuple[list[Match], list[str]]):
        for problem in problems:
            unreadable(problem)
        yield from matches


def _lines(listed: list[Match]) -> str:
    places = (
        [each.run_id, str(each.attempt), str(each.call or "-"), each.field] for each in listed
    )
    # The last column needs no padding, and measuring text that is not ASCII is slow.
    lines = table(("RUN", "ATTEMPT", "CALL", "FIELD"), places, ("ATTEMPT", "CALL")).split("\n")
    width, texts = max(map(len, lines)), ["TEXT", *(inline(each.excerpt) for each in listed)]
    return "\n".join(f"{line:<{width}}  {text}" for line, text in zip(lines, texts, strict=True))
