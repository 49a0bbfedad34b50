import click

from flowtape._recorder.context import Context
from flowtape.cli.options import attempt_option, json_option, run_argument
from flowtape.cli.text.terminal import inline, say, show_json
from flowtape.operations.scripts.save import save


@click.command("save")
@run_argument
@click.option("--name", metavar="NAME", help="The name to run it by. Default: its meta.name.")
@click.option("--user", is_flag=True, help="Save it for all your projects, in ~/.claude/workflows.")
@attempt_option
@click.option("--trust", is_flag=True, help="Save Python from outside the store.")
@json_option
@click.pass_obj
def command(
    context: Context,
    run: str,
    name: str | None,
    user: bool,
    attempt: int | None,
    trust: bool,
    as_json: bool,
) -> None:
    """Keep a run's script as a named workflow, in .claude/workflows. It never overwrites.

    \b
      flowtape save last --name triage
    """
    done = save(context, run, name=name, user=user, attempt=attempt, trust=trust)
    if as_json:
        show_json(done)
    say(f"Saved {inline(done.path)}. Run it with `flowtape run {inline(done.name)}`.")
    for note in done.notes:
        say(f"note: {inline(note)}")
