"""Writes the parts of the manual that are made from the code. A test fails if they are stale."""

import json
from pathlib import Path

import click
import msgspec

from flowtape._recorder.journal import events
from flowtape._recorder.journal.views.summary import Summary
from flowtape.cli.main import group

DOCS = Path(__file__).parent
DRAFT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def journal_schema() -> dict[str, object]:
    link = {
        "description": "The SHA-256 of the line before, without its newline; zeros on the first.",
        "type": "string",
        "pattern": "^[0-9a-f]{64}$",
    }
    schema = msgspec.json.schema(events.Event)
    schema.pop("discriminator")
    title = f"One line of a flowtape journal, format {events.FORMAT}"
    return {**DRAFT, "title": title, "properties": {"prev": link}, "required": ["prev"], **schema}


def summary_schema() -> dict[str, object]:
    return {**DRAFT, "title": "flowtape's run.json", **msgspec.json.schema(Summary)}


def command_reference() -> str:
    root = click.Context(group, info_name="flowtape", **group.context_settings)
    parts = ["# Commands\n\nMade from `--help` by `python docs/generate.py`.", _block(root)]
    for name in group.list_commands(root):
        command = group.get_command(root, name)
        assert command
        parts += [f"## {name}", _block(click.Context(command, root, name))]
    return "\n\n".join(parts) + "\n"


def _block(context: click.Context) -> str:
    return f"```text\n{context.get_help()}\n```"


def generated() -> dict[Path, str]:
    return {
        DOCS / "schema/journal.schema.json": json.dumps(journal_schema(), indent=1) + "\n",
        DOCS / "schema/run.schema.json": json.dumps(summary_schema(), indent=1) + "\n",
        DOCS / "commands.md": command_reference(),
    }


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, encoding="utf-8")
