import asyncio
from functools import partial
from pathlib import Path
from typing import Any

import click

from flowtape._recorder.context import Context
from flowtape.cli.attempt_options import attempt_options
from flowtape.cli.foreground import Foreground
from flowtape.cli.options import run_argument, trust_option
from flowtape.cli.text.terminal import show, show_json
from flowtape.operations.running.resume import ResumeOptions, resume


@click.command("resume")
@run_argument
@click.option("--script", metavar="FILE", help="Use this script. Default: the run's, as it is now.")
@click.option("--plan", is_flag=True, help="Show what would be reused and why, and spend nothing.")
@click.option(
    "--reuse",
    type=click.Choice(["safe", "content"]),
    help="`content` reuses any result with the same key, even after files may have changed.",
)
@click.option(
    "--rerun",
    metavar="CALLS",
    multiple=True,
    help="Run these again: a call, a glob over labels, a phase's title, or `all`. May be repeated.",
)
@click.option("--fork", is_flag=True, help="Make a new run, and leave this one as it is.")
@click.option(
    "--cwd",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Work in this folder. Default: the run's.",
)
@click.option("--force", is_flag=True, help="Resume although Claude Code may still be running it.")
@trust_option
@attempt_options
@click.pass_obj
def command(
    context: Context,
    /,
    run: str,
    script: str | None,
    plan: bool,
    rerun: tuple[str, ...],
    fork: bool,
    cwd: Path | None,
    trust: bool,
    force: bool,
    **options: Any,
) -> None:
    """Run a run's script again, reusing every result that still holds.

    The run keeps its id, args, settings and folder; options given here replace those. Exit codes
    are those of `run`.

    \b
      flowtape resume last
      flowtape resume last --plan
      flowtape resume wf_3f9 --rerun review:auth --max-cost 40
    """
    how = ResumeOptions(
        script=script, rerun=rerun, plan=plan, fork=fork, trust=trust, force=force, cwd=cwd
    )
    foreground = Foreground(context, **options)
    if not plan:
        foreground.run_to_end(partial(resume, context, run, how))

    from flowtape.cli.text.decisions import plan_text
    from flowtape.operations.running.plan import plan_of

    planned = asyncio.run(resume(context, run, how, foreground.options))
    if options["as_json"]:
        show_json(plan_of(planned))
    else:
        show(plan_text(plan_of(planned), planned.run))
