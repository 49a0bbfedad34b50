import asyncio
import sys
from functools import partial
from typing import Any

import click

from flowtape._recorder.context import Context
from flowtape.cli.attempt_options import attempt_options
from flowtape.cli.foreground import Foreground
from flowtape.cli.text.terminal import indented, say, show, show_json
from flowtape.operations.running.start import run


@click.command("run")
@click.argument("script", metavar="SCRIPT|NAME", type=click.Path(readable=False))
@click.option(
    "--estimate",
    is_flag=True,
    help="Run nothing: count calls in a dry run, and take a cost from earlier runs.",
)
@attempt_options
@click.pass_obj
def command(context: Context, /, script: str, estimate: bool, **options: Any) -> None:
    """Run a workflow script, or a saved workflow by its name, and record it.

    The result goes to stdout and progress to stderr. Exit codes: 0 completed, 1 the script threw,
    2 nothing ran, 3 calls failed, 4 paused, 6 not as --expect says, 130 or 143 interrupted.

    \b
      flowtape run review.js --backend dry
      flowtape run review.js --backend claude --args '{"base": "main"}' --max-cost 20
      flowtape run review.js --backend claude --estimate
    """
    foreground = Foreground(context, **options)
    if not estimate:
        foreground.run_to_end(partial(run, context, script))

    from flowtape.cli.text.estimate import estimate_text
    from flowtape.operations.running.estimate import estimate as estimate_of

    estimated = asyncio.run(estimate_of(context, script, foreground.options))
    if options["as_json"]:
        show_json(estimated)
    else:
        show(estimate_text(estimated))
    if estimated.error:
        say(f"Error: the dry run stopped early. {indented(estimated.error)}")
        sys.exit(1)
