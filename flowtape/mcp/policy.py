"""The settings of a model's attempts. All that they allow, the user chose.

A model can write a project's files, so those only tighten, also in a project that is trusted. So do
variables, which a client takes from a project's settings. A recording gives a resume its limits,
and none of its grants.
"""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from flowtape._recorder.backends import BACKENDS
from flowtape._recorder.context import Context
from flowtape._recorder.engine.delegation import Delegation
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal.model import Attempt, Run
from flowtape._recorder.platform.clock import SECOND, now
from flowtape._recorder.settings import DRY, NO_CAP, Settings
from flowtape.mcp.budget import Budget, Limits
from flowtape.operations.settings import config, config_files
from flowtape.operations.settings.config_files import Layer
from flowtape.operations.settings.project_settings import LIMITS, lower_limits
from flowtape.operations.settings.trust import trust_of

# The code of the notice that marks an attempt as a model's.
DELEGATED = "mcp"
# A new server counts what others spent for this long before it started.
MEMORY = 24 * 3600 * SECOND
# These come only from the user's file.
GRANTS = ("permission_mode", "allow_tools", "allow_exec", "command", "trust_project")
WORKERS = ("temporal", "queue", "worker_timeout")
# Nothing confines the other backends, so only the user's file may choose one of them.
CONFINED = BACKENDS.keys() - {"command", "acp"}
HOW_TO_TRUST = (
    "Through MCP, a project is trusted only after `flowtape trust`, and with trusted_projects ="
    " true under [mcp] in the user's own flowtape.toml."
)
HOW_TO_READ_ALL = (
    "These tools see other projects' runs only with all_projects = true under [mcp] in the user's"
    " own flowtape.toml."
)


class Section(Limits, frozen=True, kw_only=True):
    """`[mcp]` in the user's flowtape.toml."""

    # Whether a trusted project's settings for Claude Code and Codex apply whole.
    trusted_projects: bool = False
    # Whether a model may read the runs of other projects, with their prompts and results.
    all_projects: bool = False


def reads_all_projects(context: Context) -> bool:
    return bool(_section(context).get("all_projects"))


def is_delegated(attempt: Attempt) -> bool:
    return attempt.made_here and any(each.code == DELEGATED for each in attempt.notices)


def is_wary(context: Context) -> bool:
    """Return whether the user has a server, and its runs do not go by `flowtape trust`."""
    with suppress(InputError):
        return (context.store.home / "mcp").is_dir() and not _section(context).get(
            "trusted_projects"
        )
    return False


class Policy:
    """The user's file is read for each attempt, so that a change to it holds at once."""

    def __init__(self, context: Context) -> None:
        self._context, self._since = context, now() - MEMORY
        # Taking a limit out of the project's file must not lift it.
        self._project_limits: Layer = {}
        with suppress(InputError):
            self._project()

    def budget(self) -> Budget:
        """Unless `[mcp]` differs, a cap on one run covers all, or a new run would lift it."""
        own, given = config_files.from_user(self._context), _section(self._context)
        caps = {name: own.get(name) for name in Limits.__struct_fields__}
        chosen = {name: cap for name, cap in caps.items() if cap not in (None, NO_CAP)}
        lowered = lower_limits(asdict(Limits(**chosen)), self._own())
        chosen |= {name: lowered[name] for name in caps if name in lowered}
        chosen |= {name: given[name] for name in caps if name in given}
        return Budget(
            limits=Limits(**chosen),
            needs_usage=bool(chosen.keys() & {"max_cost", "max_tokens"}),
            since=self._since,
            ledger=self._context.store.home / "mcp/spent.sqlite",
            user_config=self._context.user_config,
        )

    def delegation(
        self, client: str | None, run: Run | None = None, dry: bool = False
    ) -> Delegation:
        """`client` is the backend of last resort, and `run` the one to resume."""
        own, project = self._own(), self._project()
        theirs = [each for each in run.attempts if not is_delegated(each)] if run else []
        recorded = theirs[-1].started.settings if theirs and theirs[-1].made_here else Settings()
        layer = _with_models(own, project, recorded, client)
        if dry:
            layer["backend"] = DRY
        if not layer.get("backend"):
            raise InputError(
                f'No backend is chosen. The user can put backend = "claude", or another, in'
                f" {self._context.user_config}. Until then, only dry runs work."
            )
        if layer["backend"] not in {
            *CONFINED,
            config_files.from_user(self._context).get("backend"),
        }:
            raise InputError(
                f"Through MCP, FLOWTAPE_BACKEND cannot choose {layer['backend']!r}. The user can"
                f" set backend, and any command, in {self._context.user_config}."
            )
        settings = msgspec.convert(layer, Settings)
        for limits in (self._project_limits, _chosen_limits(recorded)):
            settings = replace(settings, **lower_limits(asdict(settings), limits))
        notices = [(DELEGATED, "A model started this attempt through MCP.")]
        if ignored := [name for name in project if project[name] != getattr(settings, name)]:
            message = f"Through MCP, the project's flowtape.toml does not set {', '.join(ignored)}."
            notices.append(("untrusted-settings", message))
        settings = replace(settings, trust_project=self.trusts_project())
        return Delegation(settings=settings, notices=notices, budget=self.budget())

    def trusts_project(self) -> bool:
        is_wanted = bool(_section(self._context).get("trusted_projects"))
        return is_wanted and trust_of(self._context, self._context.cwd).trusted

    def _own(self) -> Layer:
        """Return what the user's file and variables say, with no project and no recording."""
        context = self._context
        hidden = {f"FLOWTAPE_{name.upper()}" for name in (*GRANTS, *WORKERS, *LIMITS)}
        environment = {k: v for k, v in context.environment.items() if k not in hidden}
        own = config.without_project(replace(context, environment=environment))
        variables = config_files.from_variables(context.environment)
        return own | lower_limits(asdict(Settings()) | own, variables)

    def _project(self) -> Layer:
        project = config_files.from_project(self._context)
        self._project_limits |= lower_limits(self._project_limits, project)
        return project


def _section(context: Context) -> dict[str, Any]:
    given = config_files.from_user(context).get("mcp", {})
    try:
        checked = msgspec.convert(given, Section)
    except msgspec.ValidationError as error:
        raise InputError(
            f"[mcp] in {context.user_config} will not do: {error}. It takes max_cost,"
            " max_tokens and max_agents, each a finite number, trusted_projects and all_projects."
        ) from None
    return {name: getattr(checked, name) for name in given}


def _with_models(own: Layer, project: Layer, recorded: Settings, client: str | None) -> Layer:
    """Choose the backend and the model. What the user gave this very run goes first."""
    earlier = recorded.backend if recorded.backend in CONFINED - {DRY} else None
    suggested = project.get("backend") if project.get("backend") in CONFINED else None
    backend = earlier or own.get("backend") or suggested or client
    if earlier in recorded.endpoints and earlier not in own.get("endpoints", {}):
        raise InputError(
            f"The run sent its prompts to a server of its own, and {earlier} has none here. The"
            " user can name it under [endpoints] in their flowtape.toml, or resume from a shell."
        )
    model = (recorded.model if earlier else None) or own.get("model")
    if "default" not in own.get("aliases", {}).get(backend, {}):
        model = model or project.get("model")
    return own | {"backend": backend, "model": model}


def _chosen_limits(settings: Settings) -> Layer:
    defaults = Settings()
    values = {name: getattr(settings, name) for name in LIMITS}
    return {name: value for name, value in values.items() if value != getattr(defaults, name)}
