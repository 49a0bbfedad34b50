"""The ways to answer a call: one Task in, one answer out.

A backend never retries, never writes the journal and knows nothing of the engine. Its module is
imported only when a run uses it.
"""

from collections.abc import Mapping
from importlib import import_module

from flowtape._recorder import sandbox
from flowtape._recorder.backends.contract import Backend, Connect
from flowtape._recorder.errors import InputError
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
        problem = f"There is no backend {name!r}." if name else "No backend is chosen."
        choices = "".join(f"\n  {name:<10} {about}" for name, (_, about) in BACKENDS.items())
        raise InputError(
            f"{problem} Name one with --backend, FLOWTAPE_BACKEND or flowtape.toml:{choices}"
        )
    if name not in _OFFLINE and sandbox.blocks_network(environment):
        raise InputError(
            f"This sandbox allows no network, so the {name} backend could reach no model."
            f" {sandbox.WAY_OUT}"
        )
    connect_it: Connect = import_module(f"{__name__}.{BACKENDS[name][0]}").connect
    return connect_it(settings, environment)


def remove_session(name: str, id: str, environment: Mapping[str, str]) -> None:
    """Have a backend's client delete a conversation, if the backend is one that keeps them."""
    module = import_module(f"{__name__}.{BACKENDS[name][0]}") if has_tools(name) else None
    if remove := getattr(module, "remove_session", None):
        remove(id, environment)


def has_tools(name: str | None) -> bool:
    return name in BACKENDS and BACKENDS[name][0].startswith("programs.")
