"""Arguments and options that several commands take."""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click
from click.shell_completion import CompletionItem

from flowtape._recorder.context import Context
from flowtape._recorder.errors import FlowtapeError

MOST_COMPLETIONS = 200
# A shell inserts a completion as it is, so only what needs no quoting is offered.
_WORD = re.compile(r"\w[\w./:@+-]*")

Function = TypeVar("Function", bound=Callable[..., Any])


def complete_run(
    _context: click.Context, _parameter: click.Parameter, typed: str
) -> list[CompletionItem]:
    if "/" in typed or typed.startswith((".", "~")):
        return [CompletionItem(typed, type="file")]
    return _completions(("last", *Context.current().store.ids()), typed)


def complete_call(
    context: click.Context, _parameter: click.Parameter, typed: str
) -> list[CompletionItem]:
    from flowtape.operations.lookup import open_run

    try:
        run = open_run(Context.current(), context.params["run"] or "").run
    except FlowtapeError:
        return []
    calls = run.latest.calls if run.attempts else []
    labels = [call.made.label for call in calls if call.made.label]
    return _completions([*dict.fromkeys(labels), *(str(call.number) for call in calls)], typed)


def _completions(words: Sequence[str], typed: str) -> list[CompletionItem]:
    fitting = [word for word in words if word.startswith(typed) and _WORD.fullmatch(word)]
    return [CompletionItem(word) for word in fitting[:MOST_COMPLETIONS]]


def status_option(statuses: Sequence[str], things: str) -> Callable[[Function], Function]:
    return click.option(
        "--status",
        "statuses",
        type=click.Choice(statuses),
        multiple=True,
        metavar="STATUS",
        help=f"Only {things} that are {', '.join(statuses[:-1])} or {statuses[-1]}."
        " May be repeated.",
    )


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
run_argument = click.argument("run", shell_complete=complete_run)
attempt_option = click.option(
    "--attempt", type=int, metavar="N", help="Use this attempt. Default: the latest."
)
trust_option = click.option(
    "--trust",
    is_flag=True,
    help="Let a recording from outside the store run Python, and choose backends.",
)
trust_files_option = click.option(
    "--trust", is_flag=True, help="Write the files of a run that was recorded elsewhere."
)


def combined(*options: Callable[[Any], Any]) -> Callable[[Function], Function]:
    """Return one decorator for several. Help lists them in this order."""

    def decorate(function: Function) -> Function:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def allow_tools_option(purpose: str) -> Callable[[Function], Function]:
    return click.option(
        "--allow-tools",
        metavar="TOOLS",
        multiple=True,
        callback=lambda _context, _option, given: ",".join(given) if given else None,
        help=f"{purpose} May be repeated.",
    )


otlp_options = combined(
    click.option("--otlp", metavar="URL", help="Send spans and metrics to this OTLP base URL."),
    click.option(
        "--otlp-file", metavar="FILE", help="Append spans to this file, as OTLP JSON Lines."
    ),
)
