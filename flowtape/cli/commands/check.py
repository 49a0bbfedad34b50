import sys
from pathlib import Path

import click

from flowtape._recorder.check.diagnostics import Diagnostic
from flowtape._recorder.context import Context
from flowtape._recorder.text import count
from flowtape.cli.options import json_option
from flowtape.cli.text.terminal import indented, inline, say, show, show_json
from flowtape.operations.scripts.check import check_scripts

TYPES = Path(__file__).parents[2] / "workflow.d.ts"


def _print_types(context: click.Context, _parameter: click.Parameter, wanted: bool) -> None:
    if wanted and not context.resilient_parsing:
        show(TYPES.read_text(encoding="utf-8").rstrip())
        context.exit()


@click.command("check")
@click.argument(
    "scripts", metavar="SCRIPT...", nargs=-1, required=True, type=click.Path(readable=False)
)
@click.option(
    "--types",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_types,
    help="Print the dialect's TypeScript declarations, for editors, and exit.",
)
@json_option
@click.pass_obj
def command(context: Context, scripts: tuple[str, ...], as_json: bool) -> None:
    """Find mistakes in scripts, or in saved workflows, without running them.

    Prints FILE:LINE:COLUMN: SEVERITY: MESSAGE [CODE] for each. Exit codes: 0 nothing or only
    warnings, 1 errors, 2 a file cannot be read.

    \b
      flowtape check .claude/workflows/*.js
      flowtape check --types > .claude/workflows/workflow.d.ts
    """
    checked = check_scripts(context, scripts)
    if as_json:
        show_json(checked)
    else:
        _print(checked.findings, len(set(scripts)) - len(checked.unreadable))
        for each in checked.unreadable:
            say(indented(f"Error: {each.message}"))
    sys.exit(2 if checked.unreadable else 0 if checked.ok else 1)


def _print(findings: list[Diagnostic], checked: int) -> None:
    for each in findings:
        message = " ".join(each.message.splitlines())
        place = f"{inline(each.file)}:{each.line}:{each.column}"
        show(f"{place}: {each.severity}: {message} [{each.code}]")
    if checked:
        errors = sum(each.severity == "error" for each in findings)
        counts = count(errors, "error"), count(len(findings) - errors, "warning")
        say(f"{count(checked, 'script')}: {', '.join(counts)}")
