import click

from flowtape._recorder.context import Context
from flowtape._recorder.project import how_to_trust
from flowtape.cli.options import json_option
from flowtape.cli.text.terminal import inline, one_line, say, show, show_json, table
from flowtape.operations.scripts.workflows import list_workflows


@click.command("workflows")
@json_option
@click.pass_obj
def command(context: Context, as_json: bool) -> None:
    """List the workflows that `flowtape run NAME` can run.

    A workflow is known by its meta.name, and a plugin's by PLUGIN:NAME. The user's
    .claude/workflows go before the bundled ones. The project's go before both once it is trusted,
    and until then come last. The first of a name shadows the rest.
    """
    found = list_workflows(context)
    if as_json:
        show_json(found)
        return
    runnable = [each for each in found.workflows if not (each.shadowed_by or each.needs_trust)]
    rows = ([one_line(e.name), e.origin, one_line(e.description, 100)] for e in runnable)
    show(table(["NAME", "FROM", "DESCRIPTION"], rows))
    for each in found.workflows:
        if each.shadowed_by:
            say(inline(f"shadowed: {one_line(each.name)} in {each.path}, by {each.shadowed_by}"))
        elif each.needs_trust:
            advice = how_to_trust(context.cwd, context.environment)
            say(inline(f"not trusted: {one_line(each.name)} in {each.path} is Python. {advice}"))
    for problem in found.unreadable:
        say(inline(f"unreadable: {problem}"))
