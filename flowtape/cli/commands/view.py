from pathlib import Path

import click

from flowtape._recorder.context import Context
from flowtape.cli.options import attempt_option, json_option, run_argument
from flowtape.cli.text.terminal import show, show_json
from flowtape.operations.reports.page import write_page


@click.command("view")
@run_argument
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="Where to write. Default: RUN_ID.html in this folder.",
)
@attempt_option
@click.option(
    "--transcripts",
    is_flag=True,
    help="Add agents' transcripts and patches, which hold source code.",
)
@click.option("--open", "launch", is_flag=True, help="Open the page in a browser.")
@json_option
@click.pass_obj
def command(
    context: Context,
    run: str,
    output: Path | None,
    attempt: int | None,
    transcripts: bool,
    launch: bool,
    as_json: bool,
) -> None:
    """Write a run as one HTML page that works offline, and print its path.

    The page holds every prompt and result of all attempts, less the secrets that flowtape can
    tell, and opens at --attempt. It replaces no file but an earlier page. --json adds the critical
    path and the barriers.

    \b
      flowtape view last --open
      flowtape view wf_3f9 --transcripts -o review.html
    """
    page = write_page(context, run, output, attempt, transcripts=transcripts)
    if as_json:
        show_json(page)
    else:
        show(page.path)
    if launch:
        click.launch(Path(page.path).as_uri())
