"""Reads and checks settings as people write them: in flowtape.toml, variables and options."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from flowtape._recorder import limits
from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape._recorder.project import CONFIG_FILE, project_folders
from flowtape._recorder.reading import read_file
from flowtape._recorder.settings import NO_CAP, Price, Settings

SETTINGS = [name for name in Settings.__struct_fields__ if name != "from_project"]
TABLES = ("endpoints", "aliases", "prices")
# Read by those who need them; they are not settings, and so are never journalled.
SECTIONS = ("telemetry", "mcp")
# What is executed, where prompts are sent and what agents may do.
NEVER_IN_PROJECT = (
    "command",
    "endpoints",
    "temporal",
    "queue",
    "worker_timeout",
    "permission_mode",
    "allow_tools",
    "allow_exec",
    *SECTIONS,
)
# What `none` stands for.
CAPS = {"max_cost": None, "max_tokens": None, "budget": None, "max_agents": NO_CAP}
_FORMS = {
    "temporal": (
        r"([\w.-]+|\[[0-9A-Fa-f:.]+\]):\d{1,5}",
        "HOST:PORT, as in localhost:7233, or none",
    ),
    "queue": (r"\w[\w.:/-]{0,99}", "a name of up to 100 letters, digits and . : / - _"),
}
FILE_BYTES = 256 * 2**10

Layer = dict[str, Any]


def project_file(context: Context) -> Path | None:
    inside = (each / CONFIG_FILE for each in project_folders(context.cwd, context.environment))
    return next((p for p in inside if p != context.user_config and os.path.isfile(p)), None)


def from_project(context: Context) -> Layer:
    layer = _read(path) if (path := project_file(context)) else {}
    if refused := [name for name in NEVER_IN_PROJECT if name in layer]:
        raise InputError(
            f"{path} sets {refused[0]}, which a project's file may not, trusted or not."
            f" Move it to {context.user_config}, or give it as a flag."
        )
    return layer


def from_user(context: Context) -> Layer:
    return _read(context.user_config) if os.path.isfile(context.user_config) else {}


def from_variables(environment: Mapping[str, str]) -> Layer:
    layer: Layer = {}
    for name in SETTINGS:
        if name not in TABLES and (text := environment.get(variable := f"FLOWTAPE_{name.upper()}")):
            layer |= _checked({name: text}, variable)
    return layer


def from_options(given: Mapping[str, Any]) -> Layer:
    return _checked({k: v for k, v in given.items() if v is not None}, "the options")


def _read(path: Path) -> Layer:
    import tomllib

    try:
        text = read_file(path, FILE_BYTES).decode()
        # The parser needs memory by the square of the number of parts in a dotted key.
        if any(line.count(".") > limits.NESTING for line in text.split("\n")):
            raise RecursionError
        layer = tomllib.loads(text)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Mend or remove it.") from None
    except RecursionError:
        raise InputError(f"Cannot read {path}: it is nested too deeply. Mend it.") from None
    except ValueError as error:
        raise InputError(f"Cannot read {path}: {error}. It must be TOML, in UTF-8.") from None
    layer = {name.replace("-", "_"): value for name, value in layer.items()}
    if "trust_project" in layer:
        raise InputError(
            f"{path} sets trust_project, which no file may. Take it out, and run `flowtape trust`"
            " in each project that you trust."
        )
    sections = {name: layer.pop(name) for name in SECTIONS if name in layer}
    return _checked(layer, str(path)) | sections


def _checked(layer: Layer, source: str) -> Layer:
    """Return the settings with the types that they have in a journal."""
    if unknown := [name for name in layer if name not in SETTINGS]:
        from difflib import get_close_matches

        meant = get_close_matches(unknown[0], SETTINGS, 1)
        hint = f"Did you mean {meant[0]}?" if meant else f"There are: {', '.join(SETTINGS)}."
        raise InputError(f"There is no setting {unknown[0]!r} (in {source}). {hint}")
    checked = {name: _converted(name, value, source) for name, value in layer.items()}
    # Price ignores unknown fields, so that journals can grow. Typos are caught here instead.
    for model, price in layer.get("prices", {}).items():
        if unknown := [name for name in price if name not in Price.__struct_fields__]:
            raise InputError(
                f"The price of {model} (in {source}) has no field {unknown[0]!r}."
                f" There are: {', '.join(Price.__struct_fields__)}."
            )
    return checked


def _converted(name: str, value: Any, source: str) -> Any:
    if name in CAPS and isinstance(value, str) and value.strip().lower() == "none":
        return CAPS[name]
    if name in _FORMS and isinstance(value, str):
        if name == "temporal" and value.strip().lower() == "none":
            return None
        if not re.fullmatch(_FORMS[name][0], value, re.ASCII):
            # Not shown, since a URL may hold a secret.
            raise InputError(f"{name} (in {source}) must be {_FORMS[name][1]}.")
    if name == "allow_tools" and isinstance(value, str):
        value = re.findall(r"(?:[^\s,(]|\([^)]*+\)?)+", value)
    if name == "allow_exec" and isinstance(value, str):
        value = value.splitlines()
    try:
        converted = getattr(msgspec.convert({name: value}, Settings, strict=False), name)
        msgspec.json.encode(converted)
    except UnicodeError:
        raise InputError(f"{name} (in {source}) is not UTF-8 text.") from None
    except msgspec.ValidationError as error:
        problem = str(error).replace(f" - at `$.{name}`", "").replace("`", "")
        # These two may hold a secret.
        shown = "The value" if name in ("command", "endpoints") else repr(value)[:200]
        raise InputError(f"{shown} will not do for {name} (in {source}): {problem}.") from None
    for rule in converted if name == "allow_exec" else ():
        try:
            shlex.split(rule)
        except ValueError as error:
            raise InputError(
                f"The rule {rule[:200]!r} of allow_exec (in {source}) cannot be split into words:"
                f" {str(error).lower()}."
            ) from None
    return msgspec.to_builtins(converted)
