"""What a project's `.codex` folders may do.

Codex takes all of such a folder or none, by its own record of trust. All of it can start MCP
servers, set variables and let commands out of the sandbox, also under read-only. So flowtape's
trust replaces that record, and an untrusted project's instructions and restrictions are handed over
one by one.
"""

import ast
import stat
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from flowtape._recorder.backends.contract import Task
from flowtape._recorder.backends.programs.codex.sessions import codex_home
from flowtape._recorder.backends.programs.config_files import leads_out, list_in, table
from flowtape._recorder.errors import InputError
from flowtape._recorder.project import how_to_trust, project_folders, repository_of
from flowtape._recorder.reading import read_config

Config = dict[str, Any]
# A file of rules -> what they decide.
Rules = dict[Path, set[str]]

# Codex's default for all of a project's AGENTS.md files together.
_MAX_AGENTS_FILES = 32 << 10
_SANDBOXES = ("read-only", "workspace-write", "danger-full-access")
_TEXTS = ("instructions", "developer_instructions", "model_instructions_file")
# Each setting that can take something away, and the value with which it does.
_RESTRICTIONS = {
    "web_search": "disabled",
    "allow_login_shell": False,
    "sandbox_workspace_write.network_access": False,
    "sandbox_workspace_write.exclude_slash_tmp": True,
    "sandbox_workspace_write.exclude_tmpdir_env_var": True,
    "features.shell_tool": False,
    "features.view_image": False,
    "features.apps": False,
    "features.browser_use": False,
    "features.computer_use": False,
}


class Project(Struct, kw_only=True):
    """The configuration that applies in one folder."""

    sandbox: str
    users_config: Config
    # Those that Codex loads, the weakest first.
    configs: list[Config]
    # Settings for the command line.
    overrides: Config
    # Those that Codex would load.
    rules: Rules
    # What the user or a trusted project puts in place of Codex's own instructions.
    base_instructions: str | None = None
    # The project's instructions that Codex will not load itself.
    instructions: list[str] = []
    # Every file whose text the agent gets unasked.
    instruction_files: list[Path] = []
    note: str | None = None

    def sandbox_for(self, task: Task) -> str:
        return "read-only" if task.rejections or task.read_only else self.sandbox


def read_project(
    cwd: Path, run_folder: Path, environment: Mapping[str, str], *, sandbox: str, trusted: bool
) -> Project:
    """Read the configuration for an agent in `cwd`. Raises InputError if none may run there."""
    cwd, home = cwd.resolve(), codex_home(environment).resolve()
    users = _config(home / "config.toml")
    folders, markers = _folders(cwd, users)
    layers = [each / ".codex" for each in folders if (each / ".codex").resolve() != home]
    project = Project(
        sandbox=sandbox,
        users_config=users,
        configs=[users],
        overrides={"project_root_markers": markers},
        rules=_rules(home),
        instruction_files=[*_agents_files([home], {}), *_agents_files(folders, users)],
    )
    _take_base_instructions(project, users, home)
    places = (*folders, run_folder, repository_of(run_folder, environment))
    records = (table(users, "projects", str(each)) for each in places)
    if any(record.get("trust_level") == "untrusted" for record in records):
        # The user has told Codex so, and that is not flowtape's to loosen.
        levels = dict.fromkeys(folders, "untrusted")
        project.instruction_files = _agents_files([home], {})
    elif trusted:
        # Codex's root can lie above the project, in a folder that others write to.
        is_repository = markers in ([".git/HEAD"], [".git"])
        is_own = is_repository and not folders[0].stat().st_mode & stat.S_ISVTX
        own = folders if is_own else project_folders(cwd, environment)
        levels = {each: "trusted" if each in own else "untrusted" for each in folders}
        _load_trusted(project, [layer for layer in layers if layer.parent in own])
    else:
        level = _load_untrusted(project, layers, folders, how_to_trust(run_folder, environment))
        levels = dict.fromkeys(folders, level) if level else {}
    if levels:
        # Codex looks for the nearest record, and a folder below the root may have its own.
        project.overrides["projects"] = {str(k): {"trust_level": v} for k, v in levels.items()}
    return project


def _load_trusted(project: Project, layers: list[Path]) -> None:
    for layer in layers:
        project.configs.append(config := _config(layer / "config.toml"))
        _take_base_instructions(project, config, layer)
        project.rules |= _rules(layer)


def _load_untrusted(
    project: Project, layers: list[Path], folders: list[Path], advice: str
) -> str | None:
    """Take what an untrusted project may give. Return the level of trust to tell Codex, if any."""
    granted, root = project.sandbox, folders[0]
    # A file that cannot be read may hold hooks or a sandbox, which only a reader can do without.
    only_reads = granted == "read-only"
    configs = {layer: _config(layer / "config.toml", or_empty=only_reads) for layer in layers}
    hooks = [str(file) for file in _hook_files(layers, root)]
    rules = {file: found for layer in layers for file, found in _rules(layer).items()}
    denying = [*map(str, may_forbid(rules))]
    aside = [*map(str, may_allow(rules)), *hooks]
    if not (hooks or rules or any((layer / "config.toml").exists() for layer in layers)):
        return None
    for layer, config in configs.items():
        given = _settings(config)
        names = [
            key for key, value in given if not _apply_if_harmless(project, key, value, layer, root)
        ]
        if names := list(dict.fromkeys(name.partition(".")[0] for name in names)):
            aside.append(f"{', '.join(map(repr, names[:20]))} in {layer / 'config.toml'}")
        elif not config and read_config(layer / "config.toml").strip():
            aside.append(str(layer / "config.toml"))
    if denying and not aside and not any(configs.values()):
        # Rules cannot be handed over, but these folders hold nothing else.
        project.rules |= rules
        return "trusted"
    if not only_reads and (protective := hooks or denying):
        raise InputError(
            f"This project is not trusted, so Codex would run without the "
            f"{'hooks' if hooks else 'rules'} in {protective[0]}, which may be there to protect "
            f"it. Leave out --permission-mode to run read-only. {advice}"
        )
    # Codex reads no AGENTS.md in a project that it is told not to trust.
    text = "\n\n".join(
        _read_if_in_project(file, root) for file in _agents_files(folders, project.users_config)
    )
    if text.strip():
        project.instructions.append(f"The project's AGENTS.md:\n\n{text[:_MAX_AGENTS_FILES]}")
    if aside := list(dict.fromkeys(aside + denying)):
        # A worktree's files are named as the user knows them, so that the note is given once.
        listed = "; ".join(aside).replace(f"{root}/", "")
        project.note = f"This project is not trusted, so Codex runs without {listed}. {advice}"
    return "untrusted"


def _apply_if_harmless(project: Project, key: str, value: Any, layer: Path, root: Path) -> bool:
    """Apply an untrusted setting if it is an instruction or a restriction, and say whether."""
    if key in _TEXTS and isinstance(value, str):
        if key == "model_instructions_file":
            file = layer / value.replace("\0", "")
            if not (value := _read_if_in_project(file, root)):
                return False
            project.instruction_files.append(file)
        project.instruction_files.append(layer / "config.toml")
        project.instructions.append(f"The project's instructions:\n\n{value}")
    elif key == "sandbox_mode" and value in _SANDBOXES[: _SANDBOXES.index(project.sandbox) + 1]:
        project.sandbox = value
    elif key in _RESTRICTIONS and value == _RESTRICTIONS[key]:
        project.overrides[key] = _RESTRICTIONS[key]
    else:
        return False
    return True


def _take_base_instructions(project: Project, config: Config, folder: Path) -> None:
    if isinstance(name := config.get("model_instructions_file"), str):
        file = folder / Path(name).expanduser()
        if not (text := read_config(file)):
            raise InputError(f"{folder / 'config.toml'} names {file}, which cannot be read.")
        project.base_instructions = text
        project.instruction_files.append(file)
    elif isinstance(config.get("instructions"), str):
        project.base_instructions = config["instructions"]


def _folders(cwd: Path, users: Config) -> tuple[list[Path], Any]:
    """Return the folders from the project's root down to `cwd`, and the markers that give it.

    Codex takes any `.git` for a root, also the empty one that comes and goes while another agent's
    command runs. So it is told markers with which it finds the root that was found here.
    """
    above, markers = [cwd, *cwd.parents], users.get("project_root_markers")
    for depth, folder in enumerate(above):
        if isinstance(markers, list):
            if any((folder / str(each)).exists() for each in markers):
                return above[depth::-1], markers
        elif found := [each for each in (".git/HEAD", ".git") if (folder / each).is_file()]:
            return above[depth::-1], found
    return [cwd], []


def _hook_files(layers: list[Path], root: Path) -> Iterator[Path]:
    # In a linked worktree, Codex runs the hooks of the main checkout.
    link = read_config(root / ".git").removeprefix("gitdir:").strip()
    main, is_linked, _ = link.replace("\0", "").rpartition("/.git/worktrees/")
    twins = [root / main / layer.relative_to(root) for layer in layers] if is_linked else []
    for layer in (*layers, *twins):
        if (layer / "hooks.json").is_file():
            yield layer / "hooks.json"
        if _config(layer / "config.toml", or_empty=True).get("hooks"):
            yield layer / "config.toml"


def _agents_files(folders: list[Path], users: Config) -> list[Path]:
    names = ["AGENTS.override.md", "AGENTS.md", *users.get("project_doc_fallback_filenames", ())]
    found = ([folder / name for name in names if (folder / name).is_file()] for folder in folders)
    return [files[0] for files in found if files]


def may_allow(rules: Rules) -> list[Path]:
    return [file for file, found in rules.items() if found - {"forbidden", "prompt"}]


def may_forbid(rules: Rules) -> list[Path]:
    return [file for file, found in rules.items() if found - {"allow"}]


def _rules(folder: Path) -> Rules:
    return {file: _decisions(file) for file in sorted(folder.glob("rules/*.rules"))}


def _decisions(file: Path) -> set[str]:
    """Return what a file's rules decide. Starlark that is more than plain rules gives "unknown"."""
    found = set()
    try:
        for statement in ast.parse(read_config(file)).body:
            match statement:
                case ast.Expr(ast.Call(ast.Name("prefix_rule"), [], keywords)):
                    given = {each.arg: ast.literal_eval(each.value) for each in keywords}
                    found.add(str(given.get("decision", "allow")))
                case _:
                    found.add("unknown")
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        found.add("unknown")
    return found


def _settings(config: Config) -> Iterator[tuple[str, Any]]:
    """Yield each setting, with a dotted name for those of a table."""
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from ((f"{key}.{name}", item) for name, item in value.items())
        else:
            yield key, value


def _config(path: Path, *, or_empty: bool = False) -> Config:
    try:
        config = tomllib.loads(read_config(path))
    except (ValueError, RecursionError) as error:
        if or_empty:
            return {}
        raise InputError(f"{path} cannot be read ({error}). Correct it.") from None
    if not or_empty:
        list_in(config, "project_doc_fallback_filenames", str, path)
    return config


def _read_if_in_project(file: Path, root: Path) -> str:
    """Return a project's file, unless it leads to one of the user's."""
    return "" if leads_out(file, root) else read_config(file)
