import sys
from collections.abc import Iterator

import click

from flowtape._exporters.otlp.destinations import SendResult
from flowtape._recorder.context import Context
from flowtape._recorder.text import count
from flowtape.cli.options import complete_run, json_option, otlp_options
from flowtape.cli.text.terminal import say, show_json
from flowtape.operations.store.export import Exported, RunExport, Unreadable, export

MOST_LINES = 4
_NOUNS = {"traces": "span", "metrics": "metric point"}


@click.command("export")
@click.argument("runs", metavar="[RUN...]", nargs=-1, shell_complete=complete_run)
@click.option("-a", "--all", "everything", is_flag=True, help="Export every stored run.")
@otlp_options
@click.option("--force", is_flag=True, help="Also send what the destination already has.")
@json_option
@click.pass_obj
def command(
    context: Context,
    runs: tuple[str, ...],
    everything: bool,
    otlp: str | None,
    otlp_file: str | None,
    force: bool,
    as_json: bool,
) -> None:
    """Send the spans and metrics that a destination does not have yet.

    Without a flag, the destination is OTEL_EXPORTER_OTLP_ENDPOINT or the config file's. No prompt,
    result or error text is sent unless you opt in. Exits 1 if anything was not delivered.

    \b
      flowtape export last --otlp http://127.0.0.1:4318
      flowtape export wf_1a2b wf_3c4d --otlp-file spans.jsonl
      flowtape export --all
    """
    done = []
    for run in export(context, runs, otlp, otlp_file, force, everything=everything):
        done.append(run)
        if isinstance(run, Unreadable):
            say(f"Error: {run.error}")
        elif not everything:
            say("\n".join(_lines(run)))
    if everything:
        say("\n".join(_totals([run for run in done if isinstance(run, RunExport)])))
    exported = Exported.of(done)
    if as_json:
        show_json(exported)
    sys.exit(0 if exported.ok else 1)


def _totals(runs: list[RunExport]) -> Iterator[str]:
    """A store has thousands of runs, so say each thing once."""
    places: dict[tuple[str, str], list[SendResult]] = {}
    for outcome in (outcome for run in runs for outcome in run.outcomes):
        places.setdefault((outcome.signal, outcome.destination), []).append(outcome)
    if not runs:
        yield "There is no stored run to export."
    for (signal, place), outcomes in places.items():
        noun, sent = _NOUNS[signal], [each.sent for each in outcomes if each.sent]
        failed = [each for each in outcomes if each.error]
        if sent:
            of = count(len(sent), "run")
            yield f"sent {count(sum(sent), noun)} of {of} to {place}"
        elif any(each.skipped for each in outcomes):
            yield f"{place} takes no metrics"
        elif not failed:
            yield f"no new {noun}s for {place} (--force sends all again)"
        yield from _first(list(map(_complaint, failed)), "runs that failed; --json lists them")
    if going := sum(run.may_be_running for run in runs):
        yield f"{count(going, 'run')} may still be running. Export again for the rest."
    yield from _first([each for run in runs for each in run.warnings], "warnings")


def _first(lines: list[str], things: str) -> list[str]:
    left = len(lines) - MOST_LINES
    return [*lines[:MOST_LINES], *[f"… and {left:,} more {things}"] * (left > 0)]


def _complaint(outcome: SendResult) -> str:
    again = "--force sends all again" if outcome.rejected else "Export again for the rest"
    return f"Error: {outcome.run_id}: {outcome.complaint} {again}."


def _lines(run: RunExport) -> Iterator[str]:
    name = run.run_id
    for outcome in run.outcomes:
        noun = _NOUNS[outcome.signal]
        if outcome.sent:
            yield f"{name}: sent {count(outcome.sent, noun)} to {outcome.destination}"
        if outcome.error:
            yield _complaint(outcome)
        elif outcome.skipped:
            yield f"{name}: {outcome.destination} takes no metrics"
        elif not outcome.sent:
            yield f"{name}: no new {noun}s for {outcome.destination} (--force sends all again)"
    if run.may_be_running:
        yield f"{name} may still be running. Export it again later for the rest."
    yield from run.warnings
