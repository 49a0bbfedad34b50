"""The options that `run` and `resume` share."""

import click

from flowtape._recorder.backends import BACKENDS
from flowtape._recorder.journal.views.call_report import STATES
from flowtape.cli.options import (
    allow_tools_option,
    combined,
    json_option,
    otlp_options,
    status_option,
)

attempt_options = combined(
    click.option("--args", metavar="JSON|@FILE", help="The script's `args`: JSON or plain text."),
    click.option(
        "--backend",
        metavar="NAME",
        help=f"What answers calls: {', '.join(BACKENDS)}.",
        shell_complete=lambda _c, _p, typed: [b for b in BACKENDS if b.startswith(typed)],
    ),
    click.option("--command", metavar="CMD", help="The program of the `command` or `acp` backend."),
    click.option("--model", metavar="MODEL", help="The model of calls that name none."),
    click.option(
        "--temporal", metavar="HOST:PORT|none", help="Send calls to workers, through this server."
    ),
    click.option("--queue", metavar="NAME", help="Those workers' task queue. Default: flowtape."),
    click.option("--concurrency", metavar="N", help="Live calls at once. Default: the backend's."),
    click.option(
        "--max-agents", metavar="N|none", help="Pause after this many live agents. Default: 1000."
    ),
    click.option(
        "--max-tokens", metavar="N|none", help="Pause after this many tokens, in and out."
    ),
    click.option("--max-cost", metavar="USD|none", help="Pause after this many dollars."),
    click.option("--budget", metavar="N|none", help="The script's budget.total, in output tokens."),
    click.option("--timeout", metavar="SECONDS", help="Fail a call after this long. Default: 3 h."),
    click.option(
        "--idle-timeout",
        metavar="SECONDS",
        help="Fail a call that is silent this long. Default: 15 min.",
    ),
    click.option(
        "--permission-mode", metavar="MODE", help="What agents may do. Default: only read."
    ),
    allow_tools_option("More tools, as in 'Edit,Bash(git diff:*)'."),
    click.option(
        "--allow-exec",
        metavar="RULE",
        multiple=True,
        callback=lambda _context, _option, given: given or None,
        help="Let the script run this command, as in 'pytest *'. May be repeated.",
    ),
    click.option(
        "--allow-failures", is_flag=True, default=None, help="Exit 0 although calls failed."
    ),
    click.option(
        "--expect",
        metavar="PATH=VALUE",
        multiple=True,
        help="Exit 6 unless the result has this value, as in verdict=clean. May be repeated.",
    ),
    click.option(
        "--trust-project",
        is_flag=True,
        default=None,
        help="Trust this project's configuration, for this command.",
    ),
    click.option(
        "--wait-for-quota",
        is_flag=True,
        default=None,
        help="Sleep until a used-up quota is reset, and go on.",
    ),
    click.option(
        "--changed",
        type=click.Choice(["keep", "redo"]),
        help="Keep or redo results that changed files have made doubtful. Default: ask.",
    ),
    click.option(
        "--cache",
        is_flag=True,
        default=None,
        help="Take results from earlier runs, where their inputs are unchanged.",
    ),
    click.option(
        "--tag",
        "tags",
        metavar="KEY=VALUE",
        multiple=True,
        help="Record this tag, for `ls`, `usage` and telemetry. May be repeated.",
    ),
    click.option("--detach", is_flag=True, help="Run in the background, and print the run's id."),
    otlp_options,
    click.option(
        "-q", "--quiet", is_flag=True, help="Print no progress, and a summary only of trouble."
    ),
    status_option(STATES, "calls in the progress"),
    json_option,
)
