import os
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import click

from flowtape._exporters import figures
from flowtape._recorder.context import Context
from flowtape._recorder.text import count
from flowtape.cli.options import json_option
from flowtape.cli.text.terminal import indented, one_line, say, show, show_json, table
from flowtape.operations.store.import_runs import (
    Copied,
    Imported,
    Skipped,
    import_runs,
    source_folder,
)

HEADERS = ("RUN", "IMPORT", "STATUS", "NAME", "CALLS", "TOKENS", "COST", "MISSING")
# Between two lines of progress, where they cannot replace each other.
LINE_SECONDS = 2


@click.command("import")
@click.argument("path", required=False, type=click.Path(path_type=Path))
@json_option
@click.pass_obj
def command(context: Context, path: Path | None, as_json: bool) -> None:
    """Copy the runs at or under PATH into the store: Claude Code's, or a colleague's.

    PATH is CLAUDE_CONFIG_DIR or ~/.claude unless given, and is only read. Importing again adds what
    is new. Exits 1 if a run could not be read; the others are still imported.

    \b
      flowtape import
      flowtape import ~/Downloads/wf_33284ab2-24f
    """
    top, found = source_folder(context, path), []
    with closing(_Progress()) as progress:
        for each in import_runs(context, top, progress.report):
            found.append(each)
            if isinstance(each, Skipped):
                progress.close()
                say(indented(f"Error: {each.source}: {each.error}"))
    done = Imported.of(found)
    if as_json:
        show_json(done)
    elif rows := [_row(each) for each in done.runs if each.change != "unchanged"]:
        show(table(HEADERS, rows, right=("CALLS", "TOKENS", "COST")))
    counts = (done.new, done.updated, done.unchanged, len(done.errors))
    words = zip(counts, ("new", "updated", "unchanged", "failed"), strict=True)
    tally = ", ".join(f"{number:,} {word}" for number, word in words if number)
    say(f"Found {count(len(found), 'run')} under {top}{tally and ': '}{tally}.")
    sys.exit(0 if done.ok else 1)


class _Progress:
    """One line that is rewritten on a terminal, and elsewhere a line every few seconds."""

    def __init__(self) -> None:
        self._rewrites = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._due = 0.0

    def report(self, done: int, total: int) -> None:
        text = f"Importing run {done + 1:,} of {total:,}…"
        if self._rewrites:
            self._rewrite(text)
        elif total > 1 and time.monotonic() >= self._due:
            self._due = time.monotonic() + LINE_SECONDS
            say(text)

    def close(self) -> None:
        if self._rewrites:
            self._rewrite("")

    def _rewrite(self, text: str) -> None:
        with suppress(OSError):
            sys.stderr.write(f"\r\x1b[K{text}")
            sys.stderr.flush()


def _row(run: Copied) -> list[str]:
    return [
        *(run.run_id, run.change, run.status, one_line(run.name, 32), f"{run.calls.total:,}"),
        *(figures.tokens(run.usage), figures.cost(run.usage), one_line(", ".join(run.missing))),
    ]
