import click

from flowtape._recorder.context import Context


@click.command("mcp")
@click.pass_obj
def command(context: Context) -> None:
    """Serve flowtape's tools to a model, over MCP on stdin and stdout.

    `flowtape setup claude` and `flowtape setup codex` register it. Its runs have only the
    permissions in your own flowtape.toml. They share one budget: $20 and 500 calls, or your own
    caps, or max_cost, max_tokens and max_agents under [mcp] in that file.

    \b
      flowtape mcp
    """
    from flowtape.mcp.opening import serve

    serve(context)
