import asyncio
import sys

import click

from flowtape._recorder.context import Context
from flowtape._recorder.text import count
from flowtape._replay.replayer import Replay
from flowtape.cli.options import attempt_option, json_option, run_argument, trust_option
from flowtape.cli.text.terminal import indented, say, show_json, show_value
from flowtape.operations.reports.replay import replay

EXIT_CODES = {True: 0, False: 1, None: 5}


@click.command("replay")
@run_argument
@click.option("--script", metavar="FILE", help="Replay this edited script against the recording.")
@attempt_option
@trust_option
@json_option
@click.pass_obj
def command(
    context: Context, run: str, script: str | None, attempt: int | None, trust: bool, as_json: bool
) -> None:
    """Run a recording again offline, and compare all that the script does.

    It needs no backend, key or script file, and writes nothing. Exit codes: 0 identical,
    1 diverged, 5 the recording lacks something.

    \b
      flowtape replay last
      flowtape replay tests/recorded-run --script review.js
    """
    report = asyncio.run(replay(context, run, script, attempt, trust))
    if as_json:
        show_json(report)
    else:
        if report.returned:
            show_value(report.result)
        say(indented(_verdict(report)))
    sys.exit(EXIT_CODES[report.identical])


def _verdict(report: Replay) -> str:
    if report.unverifiable:
        return f"unverifiable: {report.unverifiable}"
    if divergence := report.divergence:
        place = f"\n  {divergence.file}:{divergence.line}: {divergence.source}"
        return f"diverged: {divergence.message}{place if divergence.line else ''}"
    ending = "" if report.returned else ", as far as it was recorded"
    if report.error:
        ending = f", down to its error ({report.error})"
    calls = count(report.calls, "call")
    return f"identical: {calls} of {report.run_id}, attempt {report.attempt}{ending}"
