"""Gives Codex the MCP server and the skill."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from flowtape._recorder.backends.programs.codex.sessions import codex_home
from flowtape._recorder.backends.programs.config_files import table
from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal.storage import files
from flowtape._recorder.plugins import OWN_NAME
from flowtape.operations.settings.config_files import SETTINGS, TABLES
from flowtape.operations.setup import common
from flowtape.operations.setup.common import Commands, Setup

PACKAGE = "@openai/codex"
# Codex gives a server only the variables that are listed for it. Their values are never stored.
PASSED = (
    *(f"FLOWTAPE_{name.upper()}" for name in SETTINGS if name not in TABLES),
    *(f"FLOWTAPE_{name}_BIN" for name in ("CLAUDE", "CODEX", "GEMINI", "OPENCODE")),
    "FLOWTAPE_HOME",
    *("GEMINI_API_KEY", "GOOGLE_API_KEY", "GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_LOCATION"),
    *("XDG_CONFIG_HOME", "XDG_DATA_HOME", "CODEX_HOME", "CODEX_API_KEY", "CLAUDE_CONFIG_DIR"),
    *("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_BASE_URL"),
    *("OPENAI_API_KEY", "OPENAI_BASE_URL", "SSL_CERT_FILE", "SSL_CERT_DIR"),
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"),
    *(f"OTEL_EXPORTER_OTLP_{name}" for name in ("ENDPOINT", "HEADERS", "PROTOCOL")),
    "OTEL_SDK_DISABLED",
)
# So are any others of these kinds that are set when setup runs.
PASSED_IF_SET = ("FLOWTAPE_", "OTEL_", "ANTHROPIC_", "OPENAI_", "GEMINI_", "GOOGLE_", "OPENCODE_")
_HEADER = re.compile(rf"^\[mcp_servers\.{OWN_NAME}\][^\n]*\n", re.MULTILINE)


def install(context: Context) -> Setup:
    codex, program = Commands(context, "codex", PACKAGE), common.own_program()
    config, skill = _places(context)
    common.refuse_if_taken(skill)
    changes, notes = [], []
    # Adding it again would drop whatever the user has set for the server since.
    if (_server(config).get("command"), _server(config).get("args")) != (program, ["mcp"]):
        files.make_folder(config.parent)
        codex.run("mcp", "add", OWN_NAME, "--", program, "mcp")
        changes.append(f"registered the MCP server {OWN_NAME} in {config}")
    if "env_vars" not in _server(config):
        if _pass_variables(context, config):
            changes.append("listed the variables that Codex passes to it, in its env_vars")
        else:
            notes.append(f"List your keys' variables in env_vars, for {OWN_NAME} in {config}.")
    if common.fill(skill, common.contents_of(common.PLUGIN / "skills" / OWN_NAME)):
        changes.append(f"wrote the skill to {skill}")
    return Setup(client="codex", installed=True, program=program, changes=changes, notes=notes)


def remove(context: Context) -> Setup:
    config, skill = _places(context)
    changes = []
    if _server(config):
        Commands(context, "codex", PACKAGE).run("mcp", "remove", OWN_NAME)
        changes.append(f"removed the MCP server {OWN_NAME} from {config}")
    if common.remove_folder(skill):
        changes.append(f"removed {skill}")
    return Setup(client="codex", installed=False, changes=changes)


def _places(context: Context) -> tuple[Path, Path]:
    home = context.path(codex_home(context.environment))
    return home / "config.toml", home / "skills" / OWN_NAME


def _read(config: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(config.read_text(encoding="utf-8-sig")) if config.exists() else {}
    except ValueError as error:
        raise InputError(f"Cannot read {config}: {error}. Mend it first.") from None


def _server(config: Path) -> dict[str, Any]:
    return dict(table(table(_read(config), "mcp_servers"), OWN_NAME))


def _pass_variables(context: Context, config: Path) -> bool:
    """`codex mcp add` has no option for this, so one line is added to the table that it wrote."""
    providers = table(_read(config), "model_providers")
    keys = (table(providers, name).get("env_key") for name in providers)
    others = sorted(name for name in context.environment if name.startswith(PASSED_IF_SET))
    names = dict.fromkeys([*PASSED, *others, *(key for key in keys if isinstance(key, str))])
    text = config.read_bytes().decode()
    if not (header := _HEADER.search(text)):
        return False
    ending = "\r\n" if header[0].endswith("\r\n") else "\n"
    line = f"env_vars = {json.dumps(list(names))}{ending}"
    # Through a link, as a dotfile manager may have made it.
    files.replace(config.resolve(), (text[: header.end()] + line + text[header.end() :]).encode())
    return True
