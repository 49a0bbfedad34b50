"""The `gemini` backend: Gemini CLI, under a policy that has it ask before all but reading."""

import tomllib
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from flowtape._recorder.backends.contract import Backend, BackendError, Task
from flowtape._recorder.backends.programs.acp import cut_off
from flowtape._recorder.backends.programs.acp import settings_files as files
from flowtape._recorder.backends.programs.acp.backend import backend_for
from flowtape._recorder.backends.programs.acp.dotenv import variables_in
from flowtape._recorder.backends.programs.acp.grants import Grants
from flowtape._recorder.backends.programs.acp.profile import Profile, Spent, Start
from flowtape._recorder.backends.programs.acp.tools import ToolCall
from flowtape._recorder.backends.programs.client import Client
from flowtape._recorder.backends.programs.config_files import inline_toml, list_in, table
from flowtape._recorder.backends.programs.event_stream import Event, count_in
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.project import home_folder, project_folders
from flowtape._recorder.reading import read_config
from flowtape._recorder.settings import Settings

_PROVIDER = "google"
_TOOLS = {
    "Bash": ["run_shell_command"],
    "Edit": ["replace", "write_file"],
    "WebFetch": ["web_fetch"],
    "WebSearch": ["google_web_search"],
}
# A sub-agent's tools are not reported, and leaving plan mode can turn approvals off.
_NEVER = ["invoke_agent", "enter_plan_mode", "exit_plan_mode"]
_READING = [
    *("read_file", "read_many_files", "grep_search", "glob", "list_directory"),
    *("get_internal_docs", "update_topic", "write_todos", "activate_skill"),
]
_DENY = {"decision": "deny", "priority": 999}
_KINDS = {
    "google_web_search": "web_search",
    "glob": "list",
    "list_directory": "list",
    **dict.fromkeys(("activate_skill", "write_todos"), "think"),
}
# Gemini CLI takes these from the .env of a project even if it does not trust it.
_ACCOUNT = ("GEMINI_API_KEY", "GOOGLE_API_KEY", "GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_LOCATION")
# From so many requests on, it asks a model whether the agent is in a loop.
_LOOP_CHECK = 30


def connect(settings: Settings, environment: Mapping[str, str]) -> Backend:
    """Return the backend for the `gemini` on PATH or at FLOWTAPE_GEMINI_BIN."""
    client = Client("gemini", "@google/gemini-cli", environment)
    profile_for = partial(_Gemini, settings)
    backend = backend_for("gemini", client, profile_for, settings, environment)
    return replace(backend, metered=True, provider=_PROVIDER)


class _Gemini(Profile):
    starts_with_model = True
    reads_unasked = True

    def __init__(self, settings: Settings, task: Task, grants: Grants, folder: Path) -> None:
        super().__init__(task, grants, folder)
        self._settings = settings
        self._log = folder / "requests.log"
        # Each request's input and output are reported only as a sum.
        self._requests = self._tokens = 0
        # Whether it has made requests that its total leaves out.
        self._has_uncounted = False

    def start(self, environment: dict[str, str], *, trusted: bool) -> Start:
        home = Path(environment.get("GEMINI_CLI_HOME") or home_folder(environment))
        cwd = Path(self.task.cwd)
        self._write_policies(home)
        arguments = ["--acp", "--approval-mode=default", f"--policy={self.folder}"]
        arguments += [f"--model={self.task.model}"] if self.task.model else []
        if self.grants.only_reads:
            arguments.append("--extensions=none")
        # Where it trusts no folder, it starts no hook and no MCP server.
        whole = trusted and not self.grants.only_reads
        environment |= {
            "GEMINI_CLI_TRUST_WORKSPACE": str(whole).lower(),
            "GEMINI_CLI_NO_RELAUNCH": "true",
        }
        for name in ("GEMINI_CLI_IN_SHELL", "GEMINI_CLI_NESTED_SESSION"):
            environment.pop(name, None)
        folders = [home / ".gemini", *[cwd / ".gemini"] * whole]
        # Gemini CLI would not let a .env override a variable that is set.
        dotenvs = (each / ".env" for folder in folders for each in (folder, folder.parent))
        variables = dict(each for path in dotenvs for each in variables_in(path).items())
        environment |= cut_off.gemini_logging(self._log, folders, variables | environment)
        if whole:
            return Start(arguments, environment)
        # It then also skips the user's own .env and the project's GEMINI.md.
        own = variables_in(home / ".gemini/.env") or {
            name: value for name, value in variables_in(home / ".env").items() if name in _ACCOUNT
        }
        environment = ({} if trusted else dict.fromkeys(_ACCOUNT, "")) | own | environment
        instructions = files.instruction_files(project_folders(cwd, environment), "GEMINI.md")
        preamble = "".join(
            f"<project_instructions>\n{read_config(each)}\n</project_instructions>\n\n"
            for each in instructions
        )
        set_aside = () if cwd == home else files.existing([cwd / ".gemini"])
        return Start(arguments, environment, preamble, instructions, set_aside)

    def _write_policies(self, home: Path) -> None:
        """They take the place of the user's, and keep what those deny or want asked."""
        forbidden = [tool for name in self.grants.forbidden for tool in _TOOLS.get(name, ())]
        # Above `tools.allowed` and a trusted server, and below each setting that restricts.
        ours = [
            {"toolName": "*", "decision": "ask_user", "priority": 310},
            {"toolName": _READING, "decision": "allow", "priority": 320},
            {"toolName": [*_NEVER, *forbidden], **_DENY},
        ]
        own, project = (Path(each, ".gemini/settings.json") for each in (home, self.task.cwd))
        # A fault in one file makes Gemini CLI drop all of that file.
        policies = (ours, _exclusions(own), _exclusions(project), *_restrictions(own, home))
        for number, rules in enumerate(policies):
            (self.folder / f"{number}.toml").write_text("".join(map(_toml, rules)), "utf-8")

    def kind_of(self, first: Event) -> str | None:
        return _KINDS.get(_tool_name(first))

    def completed(self, report: Event) -> Event:
        if _tool_name(report) != "run_shell_command" or not report.get("title"):
            return report
        # Its title is the whole command. A note names the folder, or says that it is the usual one.
        report = report | {"rawInput": {"command": report["title"]}}
        if ToolCall(report, "").output.startswith("[current working directory "):
            is_output = report.get("status") == "completed"
            report["locations"] = [] if is_output else [{"path": self.task.cwd}]
        return report

    def was_denied(self, tool: ToolCall) -> bool:
        return tool.fields["status"] == "failed" and tool.output.endswith("denied by policy.")

    def check_model(self, model: str | None) -> None:
        caps = (self._settings.max_tokens, self._settings.max_cost, self._settings.budget)
        self._has_uncounted = (model or "auto").startswith("auto")
        if self._has_uncounted and caps != (None,) * 3:
            raise BackendError(
                "setup",
                "Gemini CLI does not count the requests with which it chooses a model, so"
                " --max-tokens, --max-cost and --budget cannot be kept. Name one with --model.",
            )

    def follow(self, update: Event) -> None:
        if update["sessionUpdate"] == "usage_update":
            self._requests += 1
            self._tokens += int(update["used"])
            # At half of the context, it has a model sum the conversation up.
            self._has_uncounted |= 2 * update["used"] >= update["size"]
        uses_web = _tool_name(update) in ("web_fetch", "google_web_search")
        self._has_uncounted |= uses_web and update.get("status") == "completed"
        self._has_uncounted |= bool(table(update, "_meta").get("retry"))

    def was_cut_off(self, session: str) -> bool:
        return cut_off.in_gemini(self._log)

    def spent(self, result: Event | None, model: str) -> list[Spent]:
        if not (total := table(result, "usage")):
            return [Spent(_PROVIDER, model, ev.Usage(input_tokens=self._tokens, complete=False))]
        parts = table(result, "_meta", "quota").get("model_usage") or []
        if len(parts) > 1:
            # Cached and reasoning tokens are not given by model.
            counts = ((each["model"], each["token_count"]) for each in parts)
            return [Spent(_PROVIDER, name, ev.Usage(**n, complete=False)) for name, n in counts]
        thoughts = count_in(total, "thoughtTokens")
        usage = ev.Usage(
            input_tokens=count_in(total, "inputTokens", needed=True),
            output_tokens=count_in(total, "outputTokens", needed=True) + thoughts,
            cache_read_tokens=count_in(total, "cachedReadTokens"),
            reasoning_tokens=thoughts,
            complete=not self._has_uncounted and self._requests < _LOOP_CHECK,
        )
        return [Spent(_PROVIDER, parts[0]["model"] if parts else model, usage)]


def _exclusions(settings: Path) -> Iterator[dict[str, Any]]:
    for entry in list_in(table(files.read_settings(settings), "tools"), "exclude", str, settings):
        tool, _, prefix = entry.removesuffix(")").partition("(")
        if prefix and tool in ("run_shell_command", "ShellTool"):
            yield {"toolName": "run_shell_command", "commandPrefix": prefix, **_DENY}
        elif tool:
            yield {"toolName": tool, **_DENY}


def _restrictions(settings: Path, home: Path) -> Iterator[list[dict[str, Any]]]:
    """Yield each of the user's policies, without the rules that allow."""
    places = list_in(files.read_settings(settings), "policyPaths", str, settings)
    for place in places or ["~/.gemini/policies"]:
        path = home / place[2:] if place.startswith("~/") else Path(place)
        for file in sorted(path.glob("*.toml")) if path.is_dir() else [path]:
            try:
                rules = list_in(tomllib.loads(read_config(file)), "rule", dict, file)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{file} is not valid TOML: {error}. Correct it.") from None
            yield [rule | _DENY for rule in rules if rule.get("decision") == "deny"]
            yield [rule | {"priority": 330} for rule in rules if rule.get("decision") == "ask_user"]


def _tool_name(report: Event) -> str:
    return str(report.get("toolCallId")).partition("__")[0]


def _toml(rule: dict[str, Any]) -> str:
    return "[[rule]]\n" + "".join(
        f"{inline_toml(key)} = {inline_toml(rule[key])}\n" for key in rule
    )
