import click

from flowtape._recorder.context import Context
from flowtape.cli.options import json_option
from flowtape.cli.text.terminal import inline, show, show_json
from flowtape.mcp import opening
from flowtape.operations.native import state
from flowtape.operations.setup import Setup, set_up


@click.command("setup")
@click.argument("client", type=click.Choice(["claude", "codex"]))
@click.option("--remove", is_flag=True, help="Take it all back. Stored runs stay.")
@json_option
@click.pass_obj
def command(context: Context, client: str, remove: bool, as_json: bool) -> None:
    """Put flowtape inside Claude Code or Codex.

    Both get the MCP server and the skill. Claude Code's own workflow runs are then also recorded,
    exported, and kept to your max_cost and max_agents. Run it again after an upgrade.

    \b
      flowtape setup claude
      flowtape setup codex --remove
    """
    setup = set_up(context, client, remove=remove)
    if setup.installed:
        copy = state.usual_folder(context) / f"opening{setup.program}"
        opening.prepare(context, copy if client == "claude" else None)
    if as_json:
        show_json(setup)
        return
    notes = (f"note: {note}" for note in setup.notes)
    for line in (
        *(setup.changes or ["nothing had to change"]),
        *notes,
        *_what_follows(setup, context),
    ):
        show(inline(line))


def _what_follows(setup: Setup, context: Context) -> list[str]:
    if not setup.installed:
        return []
    lines = [f"New sessions of {setup.client} have flowtape's tools and skill."]
    if setup.records:
        lines.append("Their workflow runs are recorded. `flowtape import` adds the earlier ones.")
    if setup.caps:
        lines.append(f"To cap each run, set max_cost or max_agents in {context.user_config}.")
    return lines
