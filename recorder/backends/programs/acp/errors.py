"""Sorts an agent's errors. Gemini CLI gives the HTTP status as the code; others give only words."""

import re
import time

from flowtape._recorder.backends.api_errors import api_error
from flowtape._recorder.backends.contract import BackendError, ErrorKind
from flowtape._recorder.backends.programs.event_stream import Event

_AUTH_REQUIRED = -32000
# OpenCode passes on the provider's message or, if there is none, the name of the HTTP status.
# Each of these was seen from a real agent; the first that matches counts.
_KINDS: tuple[tuple[str, ErrorKind], ...] = (
    (r"too large to compact", "invalid_request"),
    (r"rate limit|too many requests", "rate_limit"),
    (r"exceeded your current quota|credit balance is too low", "quota"),
    (r"api.key|unauthorized|forbidden", "auth"),
    (r"model.{0,80}(not found|does not exist)", "setup"),
    (r"ECONNRESET", "connection"),
    (r"cannot connect to API|fetch failed", "unreachable"),
    (r"overloaded|server (had an )?error|service unavailable|bad gateway", "server"),
)
# OpenCodes that start together race to make or upgrade their database, and the losers give up.
LOST_RACE = re.compile(r"Failed query:|database is locked")
STOPS: dict[str, tuple[ErrorKind, str]] = {
    "max_tokens": ("output_limit", "The agent reached its limit on tokens."),
    "max_turn_requests": ("agent", "The agent reached its limit on requests, or was in a loop."),
    "refusal": ("refusal", "The model refused to go on."),
    "cancelled": ("agent", "The agent cancelled its own turn."),
}


def failure(error: Event, *, prompted: bool) -> BackendError:
    """Describe a JSON-RPC error. One that comes before the prompt would come for every call."""
    code, text = error.get("code"), str(error.get("message"))[:10_000]
    if isinstance(data := error.get("data"), dict) and data.get("details"):
        text = f"{text}: {str(data['details'])[:10_000]}"
    if code == _AUTH_REQUIRED:
        return BackendError("auth", f"{text} Log in with the agent itself, or set its key.")
    if LOST_RACE.search(text):
        return BackendError("server", text)
    worded = next((kind for words, kind in _KINDS if re.search(words, text, re.I)), None)
    # Gemini CLI says 500 also for an error that had no status.
    is_guess = code == 500 and worded in ("unreachable", "connection", "quota")
    if isinstance(code, int) and 400 <= code < 600 and not is_guess:
        return api_error(code, text.encode(errors="replace"), {}, time.time())
    return BackendError(worded or ("agent" if prompted else "setup"), text)
