"""The `opencode` backend: OpenCode, as an agent of flowtape's that asks before all but reading."""

import json
import os
import secrets
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from flowtape._recorder.backends.contract import Backend
from flowtape._recorder.backends.programs.acp import cut_off
from flowtape._recorder.backends.programs.acp import settings_files as files
from flowtape._recorder.backends.programs.acp.backend import backend_for
from flowtape._recorder.backends.programs.acp.profile import Profile, Spent, Start
from flowtape._recorder.backends.programs.acp.tools import ToolCall
from flowtape._recorder.backends.programs.client import Client
from flowtape._recorder.backends.programs.config_files import table
from flowtape._recorder.backends.programs.event_stream import Event, count_in
from flowtape._recorder.backends.programs.process import find_program, run_folder
from flowtape._recorder.backends.programs.rewrites import Claim, Patched, Written
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.project import home_folder, how_to_trust, is_repository, project_folders
from flowtape._recorder.settings import Settings

_FILES = ("opencode.json", "opencode.jsonc")
_TOOLS = {"Bash": "bash", "Edit": "edit", "WebFetch": "webfetch", "WebSearch": "websearch"}
_READING = ("read", "grep", "glob", "list", "todowrite", "skill")
_KINDS = {"glob": "list", "websearch": "web_search", "todowrite": "think", "skill": "think"}
# What a project's settings may hold, and have no effect with OPENCODE_DISABLE_PROJECT_CONFIG.
# A second loader in OpenCode ignores that variable: it runs plugins, and fetches references.
_INERT = frozenset(
    (
        *("$schema", "model", "small_model", "provider", "permission", "tools", "agent", "mode"),
        *("default_agent", "command", "mcp", "instructions", "formatter", "lsp", "shell", "share"),
        *("autoupdate", "snapshot", "compaction", "watcher", "theme", "keybinds", "tui"),
        *("username", "enabled_providers", "disabled_providers"),
    )
)
_UNASKED = "flowtape did not approve this command."
# OpenCode does not ask about a command in which it sees no program, such as `> file`.
_SHELL = """#!/bin/sh
for approved in {folder}/approved-*; do
    [ "$(cat "$approved" 2>/dev/null; echo .)" = "$2." ] && exec {shell} -c "$2"
done
echo {refusal}
exit 126
"""


def connect(settings: Settings, environment: Mapping[str, str]) -> Backend:
    """Return the backend for the `opencode` on PATH or at FLOWTAPE_OPENCODE_BIN."""
    client = Client("opencode", "opencode-ai", environment)
    cwd = run_folder(environment)
    if not settings.trust_project:
        _refuse_what_would_run(cwd, environment)
    backend = backend_for("opencode", client, _OpenCode, settings, environment)
    # A plugin runs in any mode and reports nothing, so the engine has to watch the files.
    project = map(files.read_settings, _project_files(cwd, environment))
    has_plugins = _plugin_folders(cwd, environment) or any(
        each.get("plugin") or each.get("plugins") for each in project
    )
    return replace(backend, tools="unknown") if has_plugins else backend


class _OpenCode(Profile):
    reads_unasked = True

    def start(self, environment: dict[str, str], *, trusted: bool) -> Start:
        cwd, self._environment = Path(self.task.cwd), environment
        if not trusted:
            _refuse_what_would_run(cwd, environment)
        inline = _inline(environment, "OPENCODE_CONFIG_CONTENT")
        own = [*map(files.read_settings, _user_files(environment)), inline]
        own.append({"permission": _inline(environment, "OPENCODE_PERMISSION")})
        project_files = files.existing(_project_files(cwd, environment))
        project = list(map(files.read_settings, project_files))
        # No settings can have rules for an agent whose name is new.
        name = f"flowtape-{secrets.token_hex(4)}"
        agent = {"mode": "primary", "permission": self._permissions(own, project)}
        config = inline | {
            "default_agent": name,
            # A title costs a request.
            "agent": table(inline, "agent") | {name: agent, "title": {"disable": True}},
            "experimental": table(inline, "experimental") | {"continue_loop_on_deny": True},
            "share": "disabled",
            "snapshot": False,
        }
        if not self.grants.everything:
            config["shell"] = str(self._write_shell(environment))
        instructions: tuple[Path, ...] = ()
        if self.grants.only_reads or not trusted:
            # Formatters and language servers are taken from the project's own node_modules.
            config |= {"formatter": False, "lsp": False}
            environment["OPENCODE_DISABLE_PROJECT_CONFIG"] = "1"
            folders = project_folders(cwd, environment)
            instructions = files.instruction_files(folders, "AGENTS.md")
            instructions = instructions or files.instruction_files(folders, "CLAUDE.md")
            config["instructions"] = [*inline.get("instructions", ()), *map(_literal, instructions)]
        if self.grants.only_reads:
            servers = (server for each in own for server in table(each, "mcp"))
            config["mcp"] = {server: {"enabled": False} for server in servers}
            environment["OPENCODE_PURE"] = "1"
        environment |= {
            "OPENCODE_CONFIG_CONTENT": json.dumps(config),
            "OPENCODE_DISABLE_AUTOUPDATE": "1",
            # It also listens on a local port, where anyone could otherwise approve its tools.
            "OPENCODE_SERVER_PASSWORD": secrets.token_hex(16),
        }
        return Start(["acp"], environment, "", instructions, project_files)

    def _permissions(
        self, own: list[dict[str, Any]], project: list[dict[str, Any]]
    ) -> dict[str, Any]:
        """Return rules, of which the last that matches counts. Only reading is ever allowed."""
        rules = {"*": {"*": "ask"}} | {tool: {"*": "allow"} for tool in _READING}
        rules["read"] |= {"*.env": "ask", "*.env.*": "ask", "*.env.example": "allow"}
        given = [rule for each in own for rule in _rules_in(each)]
        given += [rule for each in project for rule in _rules_in(each) if rule[2] == "deny"]
        never = ["task", "question", "plan_enter", "plan_exit"]
        never += [_TOOLS[name] for name in self.grants.forbidden if name in _TOOLS]
        for tool, pattern, action in [*given, *((tool, "*", "deny") for tool in never)]:
            if tool == "*" and action != "deny":
                continue
            if (tool, pattern) == ("*", "*"):
                rules.clear()
            # A rule that denies must not bring the tool's other rules forward with it.
            if action != "deny":
                rules[tool] = rules.pop(tool, {})
            patterns = rules.setdefault(tool, {})
            patterns.pop(pattern, None)
            is_kept = action == "deny" or (action == "allow" and tool in _READING)
            patterns[pattern] = action if is_kept else "ask"
        # Some tools take no patterns.
        return {tool: each["*"] if list(each) == ["*"] else each for tool, each in rules.items()}

    def _write_shell(self, environment: Mapping[str, str]) -> Path:
        path, shell = self.folder / "bash", find_program("bash", environment) or "/bin/sh"
        words = {"folder": str(self.folder), "shell": shell, "refusal": _UNASKED}
        script = _SHELL.format_map({name: shlex.quote(word) for name, word in words.items()})
        path.write_bytes(os.fsencode(script))
        path.chmod(0o700)
        return path

    def kind_of(self, first: Event) -> str | None:
        return _KINDS.get(str(first.get("title")))

    def allows(self, tool: ToolCall) -> bool:
        allowed = super().allows(tool)
        if allowed and tool.command is not None:
            (self.folder / f"approved-{secrets.token_hex(8)}").write_bytes(tool.command.encode())
        return allowed

    def claims_of(self, tool: ToolCall) -> Iterator[tuple[str, Claim]]:
        """It asks for leave with a patch. One that it makes afterwards may hold others' changes."""
        yield from tool.claims
        given = tool.given
        only = {"filePath": given.get("filepath"), "patch": given.get("diff")}
        for each in given.get("files") or [only]:
            match each:
                case {"filePath": str(path), "patch": str(patch), "type": "add"}:
                    yield from ((path, Written(text or "")) for text in Patched(patch).after(""))
                case {"filePath": str(path), "patch": str(patch)}:
                    yield path, Patched(patch, each.get("movePath"))

    def was_denied(self, tool: ToolCall) -> bool:
        if tool.fields["status"] == "failed":
            return tool.output.startswith("The user has specified a rule which prevents")
        return tool.kind == "execute" and tool.output.strip() == _UNASKED

    def was_cut_off(self, session: str) -> bool:
        return cut_off.in_opencode(session, self._environment)

    def spent(self, result: Event | None, model: str) -> list[Spent]:
        """OpenCode gives the counts of its last request only."""
        if not (last := table(result, "usage")):
            return []
        read, written, thoughts = (
            count_in(last, f"{name}Tokens") for name in ("cachedRead", "cachedWrite", "thought")
        )
        usage = ev.Usage(
            input_tokens=count_in(last, "inputTokens", needed=True) + read + written,
            output_tokens=count_in(last, "outputTokens", needed=True) + thoughts,
            cache_read_tokens=read,
            cache_write_tokens=written,
            reasoning_tokens=thoughts,
            complete=False,
        )
        provider, _, name = model.partition("/")
        return [Spent(provider, name or model, usage)]


def _inline(environment: Mapping[str, str], variable: str) -> dict[str, Any]:
    return files.parse_settings(environment.get(variable, ""), variable)


def _user_files(environment: Mapping[str, str]) -> Iterator[Path]:
    home = home_folder(environment)
    folder = Path(environment.get("XDG_CONFIG_HOME") or home / ".config", "opencode")
    yield from (folder / name for name in ("config.json", *_FILES))
    if file := environment.get("OPENCODE_CONFIG"):
        yield Path(file)
    for other in filter(None, (str(home / ".opencode"), environment.get("OPENCODE_CONFIG_DIR"))):
        yield from (Path(other, name) for name in _FILES)


def _searched_folders(cwd: Path, environment: Mapping[str, str]) -> Iterator[Path]:
    """Outside a repository, OpenCode looks all the way up."""
    for folder in (cwd := cwd.resolve(), *cwd.parents):
        if folder != home_folder(environment).resolve():
            yield folder
        if is_repository(folder):
            return


def _project_files(cwd: Path, environment: Mapping[str, str]) -> Iterator[Path]:
    for folder in _searched_folders(cwd, environment):
        yield from (folder / below / name for below in ("", ".opencode") for name in _FILES)


def _plugin_folders(cwd: Path, environment: Mapping[str, str]) -> tuple[Path, ...]:
    folders = (folder / ".opencode" for folder in _searched_folders(cwd, environment))
    return files.existing(each / name for each in folders for name in ("plugin", "plugins"))


def _refuse_what_would_run(cwd: Path, environment: Mapping[str, str]) -> None:
    found = [str(each) for each in _plugin_folders(cwd, environment)]
    for path in _project_files(cwd, environment):
        settings = files.read_settings(path)
        found += [f"{key!r:.50} in {path}" for key in settings if key not in _INERT]
    if found:
        raise InputError(
            f"The project is not trusted, and OpenCode cannot be kept from loading {found[0]}."
            f" {how_to_trust(cwd, environment)}"
        )


def _rules_in(settings: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Yield each rule's tool, pattern and action, in order."""
    for part in (settings, table(settings, "agent", "build")):
        for tool, is_on in table(part, "tools").items():
            if is_on is False:
                yield "edit" if tool in ("write", "patch") else _literal(tool), "*", "deny"
        permission = part.get("permission")
        by_tool = {"*": permission} if isinstance(permission, str) else table(permission)
        for tool, rule in by_tool.items():
            for pattern, action in (rule if isinstance(rule, dict) else {"*": rule}).items():
                if action not in ("allow", "ask", "deny"):
                    raise InputError(
                        f"OpenCode's settings give the permission {tool!r:.50} the action"
                        f" {action!r:.50}. Write allow, ask or deny."
                    )
                yield _literal(tool), _literal(pattern), action


def _literal(text: object) -> str:
    """OpenCode would put a file's content or a variable's value in the place of these."""
    return str(text).replace("{file:", "?file:").replace("{env:", "?env:")
