import click

from flowtape._recorder.context import Context
from flowtape._recorder.journal.views.call_report import STATES
from flowtape._recorder.journal.views.summary import summarise
from flowtape.cli.options import (
    attempt_option,
    complete_call,
    json_option,
    run_argument,
    status_option,
)
from flowtape.cli.text.call import call_text
from flowtape.cli.text.run import run_text
from flowtape.cli.text.terminal import show, show_json
from flowtape.operations import lookup
from flowtape.operations.reports.calls import call_details, choose_calls, transcripts_of
from flowtape.operations.reports.later_prices import open_priced


@click.command("show")
@run_argument
@click.argument("call", required=False, shell_complete=complete_call)
@status_option(STATES, "calls")
@attempt_option
@click.option("-a", "--all", "everything", is_flag=True, help="Cut nothing short.")
@click.option("--markdown", is_flag=True, help="Print Markdown, as for a CI job's summary.")
@json_option
@click.pass_obj
def command(
    context: Context,
    run: str,
    call: str | None,
    statuses: tuple[str, ...],
    attempt: int | None,
    everything: bool,
    markdown: bool,
    as_json: bool,
) -> None:
    """Show a run, or one of its calls, also while it is going.

    CALL is a call's number, its label or a prefix of its key. --json prints run.json, or the call,
    or with --status a list of calls.

    \b
      flowtape show last
      flowtape show last --status failed
      flowtape show last 17 --json | jq .result
      flowtape show last --markdown >> "$GITHUB_STEP_SUMMARY"
    """
    if markdown:
        if as_json or call is not None:
            raise click.UsageError("--markdown is of a whole run, and goes without CALL or --json.")
        from flowtape.operations.reports.markdown import markdown as markdown_text

        show(markdown_text(context, run, attempt, statuses, everything=everything).rstrip("\n"))
        return
    if statuses and call is not None:
        raise click.UsageError("--status chooses among a run's calls, so it goes without CALL.")
    if as_json and attempt is not None and call is None and not statuses:
        raise click.UsageError(
            "run.json is of the whole run. With --attempt, add CALL or --status."
        )
    recording = open_priced(context, run)
    if call is not None:
        found = lookup.find_call(recording.run.attempt(attempt), call)
        if as_json:
            show_json(call_details(found, recording))
        else:
            show(call_text(found, recording, transcripts_of(found, recording), everything))
    elif as_json and statuses:
        calls = choose_calls(recording, recording.run.attempt(attempt), statuses)
        show_json([call_details(each, recording) for each in calls])
    elif as_json:
        show_json(summarise(recording))
    else:
        show(run_text(recording, context.store.runs, attempt, statuses, everything))
