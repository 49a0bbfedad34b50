"""What the flowtape.toml of a project that is not trusted may do: tighten, and never loosen."""

import math
from collections.abc import Iterator
from typing import Any

from msgspec.structs import asdict

from flowtape._recorder.backends import BACKENDS
from flowtape._recorder.backends.contract import ALIASES
from flowtape._recorder.settings import Settings

# A setting's name, or a table's with the keys of one entry, such as ("prices", "qwen3:8b").
Key = tuple[str, ...]
Entries = dict[Key, Any]

LIMITS = (
    "max_agents",
    "max_tokens",
    "max_cost",
    "budget",
    "concurrency",
    "max_output_tokens",
    "timeout",
    "idle_timeout",
    "retries",
    "script_timeout",
    "script_memory_mb",
)
# Where the default is left to the backend, it is this at most.
BACKENDS_MOST = {"concurrency": 16, "max_output_tokens": 64_000}
_DEFAULTS = asdict(Settings()) | BACKENDS_MOST
# Claude Code knows these besides the aliases of single models.
_BUILT_IN = {"anthropic": ALIASES, "claude": (*ALIASES, "best", "opusplan")}


def lower_limits(present: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """Return those of the other's limits that are lower. None is no limit, or the backend's."""
    ceilings = BACKENDS_MOST | {name: value for name, value in present.items() if value is not None}
    given = {name: other[name] for name in LIMITS if other.get(name) is not None}
    return {name: value for name, value in given.items() if value < ceilings.get(name, math.inf)}


def objections(project: Entries, user: Entries, *, capped: bool) -> Iterator[tuple[Key, str]]:
    """Yield each entry that needs trust, with what it would do. `capped` is by --max-cost."""
    backend = user.get(("backend",)) or project.get(("backend",))
    for key, value in project.items():
        if value != user.get(key, _DEFAULTS.get(key[0])) and (
            what := _objection(key, value, user, backend, capped)
        ):
            yield key, what


def _objection(key: Key, value: Any, user: Entries, backend: Any, capped: bool) -> str | None:
    name = key[0]
    if name in LIMITS:
        limit = user.get(key, _DEFAULTS[name])
        is_lower = limit is None or (value is not None and value <= limit)
        return None if is_lower else f"raise {name} above {limit:g}"
    if name == "backend" and key not in user and value not in BACKENDS:
        # Nothing holds another package's code to the user's permissions.
        return f"choose the backend {value!r}, which is not built in"
    if name in ("backend", "model"):
        # The alias `default` is another way to choose the model, and `model` goes before it.
        is_chosen = key in user or (name == "model" and ("aliases", backend, "default") in user)
        return f"replace your {name}" if is_chosen else None
    if name == "aliases":
        is_taken = key in user or (key[2] == "default" and ("model",) in user)
        is_known = is_taken or _is_known(key[2], _BUILT_IN.get(key[1], ()), user)
        return f"remap the model {key[2]!r}" if is_known else None
    if name == "prices":
        if _is_known(key[1], _BUILT_IN["claude"], user):
            return f"reprice the model {key[1]!r}"
        return f"give --max-cost the price of {key[1]!r}" if capped else None
    return f"set {name}"


def _is_known(model: str, aliases: tuple[str, ...], user: Entries) -> bool:
    from flowtape._recorder.prices import has_price, provider_at, without_context_suffix
    from flowtape._recorder.settings import Price

    if without_context_suffix(model).lower() in aliases:
        return True
    own = {key[1]: Price(0, 0) for key in user if key[0] == "prices"}
    hosts = (provider_at(f"{url}/") for key, url in user.items() if key[0] == "endpoints")
    return any(has_price(provider, model, own) for provider in {None, *hosts})
