from collections.abc import Iterator
from pathlib import Path

import click

from flowtape._recorder.context import Context
from flowtape.cli.options import json_option, run_argument
from flowtape.cli.text.terminal import inline, show, show_json
from flowtape.operations.store.share import Shared, share

KINDS = {
    "secrets": "secrets",
    "home_paths": "home paths",
    "user_names": "user names",
    "email_addresses": "email addresses",
    "encoded": "encoded words that held any of those",
    "texts": "prompts, results, names and other texts",
    "hashes_and_ids": "keys, hashes and ids",
    "transcripts": "transcripts",
    "file_contents": "contents of files",
    "unknown_events": "events that it has no rule for",
}


@click.command("share")
@run_argument
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path, readable=False),
    metavar="DIR",
    help="Where to write: a new folder, or an empty one.",
)
@click.option("--no-content", is_flag=True, help="Keep only structure, times and usage.")
@click.option("--transcripts", is_flag=True, help="Add agents' transcripts and patches.")
@json_option
@click.pass_obj
def command(
    context: Context, run: str, output: Path, no_content: bool, transcripts: bool, as_json: bool
) -> None:
    """Write a redacted copy of a run, as a journal and a page, and say what it removed.

    The copy lacks home paths, user names, email addresses and the secrets that flowtape can tell.
    Its index.html opens in a browser, and show, view, usage and audit take its folder. It cannot
    be resumed.

    \b
      flowtape share last -o for-ann
      flowtape share wf_3f9 -o bug-report --no-content
    """
    shared = share(context, run, output, content=not no_content, transcripts=transcripts)
    if as_json:
        show_json(shared)
    else:
        show("\n".join(map(inline, _lines(shared))))


def _lines(shared: Shared) -> Iterator[str]:
    yield f"Wrote a redacted copy of {shared.run_id}."
    yield f"  journal: {shared.journal}"
    yield f"  page: {shared.page}"
    yield "removed:" if shared.removed else "There was nothing to remove."
    for kind, words in KINDS.items():
        if count := shared.removed.get(kind):
            yield f"  {words}: {count:,}"
    if shared.content:
        more = ", and transcripts" if shared.transcripts else ""
        yield f"It still has scripts, prompts and results{more}. Read it before you pass it on."
    else:
        yield "It has only structure, times and usage, with the names of models and tools."
