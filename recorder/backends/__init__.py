"""The ways to answer a call: one Task in, one answer out.

A backend never retries, never writes the journal and knows nothing of the engine. Its module is
imported only when a run uses it, and other packages are searched only for a name that is not here.
"""

from collections.abc import Mapping
from importlib import import_module

from flowtape._recorder.backends.contract import Backend, Connect
from flowtape._recorder.errors import InputError
from flowtape._recorder.platform import sandbox
from flowtape._recorder.settings import DRY, Settings

# Name -> the module that has its `connect`, and what people are told about it.
BACKENDS = {
    "claude": ("programs.claude", "Claude Code (`claude -p`), with tools"),
    "codex": ("programs.codex", "Codex (`codex exec`), with tools"),
    "gemini": ("programs.acp.gemini", "Gemini CLI (`gemini --acp`), with tools"),
    "opencode": ("programs.acp.opencode", "OpenCode (`opencode acp`), with tools"),
    "acp": ("programs.acp.unknown", "any Agent Client Protocol agent: --command 'PROGRAM ARGS'"),
    "anthropic": ("apis.anthropic", "the Anthropic Messages API, no tools"),
    "openai": ("apis.openai", "OpenAI Chat Completions (also llama.cpp, Ollama, vLLM), no tools"),
    "command": (
        "programs.command",
        "any program: --command 'PROGRAM ARGS', prompt on stdin, answer on stdout",
    ),
    DRY: ("dry.backend", "placeholders, with no model and no cost"),
}
_OFFLINE = ("command", "acp", DRY)


def connect(name: str | None, settings: Settings, environment: Mapping[str, str]) -> Backend:
    """Return the backend of that name, ready to be asked."""
    if name not in BACKENDS:
        return _from_package(name, settings, environment)
    if name not in _OFFLINE and sandbox.blocks_network(environment):
        raise InputError(
            f"This sandbox allows no network, so the {name} backend could reach no model."
            f" {sandbox.WAY_OUT}"
        )
    connect_it: Connect = import_module(f"{__name__}.{BACKENDS[name][0]}").connect
    return connect_it(settings, environment)


def remove_session(name: str, id: str, environment: Mapping[str, str]) -> None:
    """Have a backend's client delete a conversation, if the backend is one that keeps them."""
    # The name may come from a stranger's recording, so it must not have a package imported.
    is_program = name in BACKENDS and has_tools(name)
    module = import_module(f"{__name__}.{BACKENDS[name][0]}") if is_program else None
    if remove := getattr(module, "remove_session", None):
        remove(id, environment)


def has_tools(name: str | None) -> bool:
    """For another package's backend this imports it, so the name must be the user's choice."""
    if not name or name in BACKENDS:
        return name in BACKENDS and BACKENDS[name][0].startswith("programs.")
    from flowtape._recorder.backends import installed

    return installed.has_tools(name)


def _from_package(name: str | None, settings: Settings, environment: Mapping[str, str]) -> Backend:
    from flowtape._recorder.backends import installed

    offers = installed.offers()
    if name in offers:
        return installed.connect(name, offers[name], settings, environment)
    choices = {name: about for name, (_, about) in BACKENDS.items()}
    for other, (offer, *_) in sorted(offers.items()):
        choices.setdefault(other, f"from {offer.package}")
    problem = f"There is no backend {name!r}." if name else "No backend is chosen."
    listed = "".join(f"\n  {name:<10} {about}" for name, about in choices.items())
    raise InputError(
        f"{problem} Name one with --backend, FLOWTAPE_BACKEND or flowtape.toml:{listed}"
    )
