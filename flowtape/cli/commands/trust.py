from pathlib import Path

import click

from flowtape._recorder.context import Context
from flowtape.cli.options import json_option
from flowtape.cli.text.terminal import inline, say, show, show_json
from flowtape.mcp.policy import is_wary
from flowtape.operations.settings.trust import set_trust


@click.command("trust")
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(path_type=Path))
@click.option("--remove", is_flag=True, help="Take the trust back.")
@json_option
@click.pass_obj
def command(context: Context, folder: Path | None, remove: bool, as_json: bool) -> None:
    """Trust the project that a folder is in, by default this one.

    Its flowtape.toml may then raise limits and set prices, its settings for Claude Code and Codex
    apply whole, and its saved workflows go before yours and may be Python. Read them first.

    \b
      flowtape trust
      flowtape trust ~/src/app --remove
    """
    trust = set_trust(context, folder, remove=remove)
    if as_json:
        show_json(trust)
    elif remove and trust.trusted:
        record = "Claude Code's .claude.json" if trust.by == "claude-code" else "`flowtape trust`"
        show(inline(f"still trusted: {trust.path}, by {record} for {trust.through}"))
    else:
        show(inline(f"{'trusted' if trust.trusted else 'not trusted'}: {trust.path}"))
        if trust.trusted and is_wary(context):
            say(
                inline(
                    "note: A model can write this project's settings, so its runs through MCP do"
                    " not trust it. To have them, put trusted_projects = true under [mcp] in"
                    f" {context.user_config}."
                )
            )
