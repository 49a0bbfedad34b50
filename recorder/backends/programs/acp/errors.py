"""Sorts an agent's errors. Gemini CLI gives the HTTP status as the code; others give only words."""

import re
import time

from flowtape._recorder.backends.api_errors import api_error
from flowtape._recorder.backends.contract import BackendError, ErrorKind
from flowtape._recorder.backends.programs.client import Event

_AUTH_REQUIRED = -32000
_KINDS: tuple[tuple[str, ErrorKind], ...] = (
    (r"rate.?limit|too many requests", "rate_limit"),
    (r"quota|usage limit|credit|billing|insufficient (balance|funds)", "quota"),
    (r"api.?key|unauthori[sz]ed|authenticat|forbidden|\b40[13]\b|token.{0,20}expired", "auth"),
    (r"model.{0,80}(not.?found|does not exist)|no such model", "setup"),
    (r"context.(length|size|window)|too long", "invalid_request"),
    (r"fetch failed|(cannot|unable to) connect|ECONNREFUSED|ENOTFOUND|EAI_AGAIN", "unreachable"),
    (r"ECONNRESET|socket.{0,30}(closed|hang up)|timed out", "connection"),
    (r"overloaded|server error|unavailable|bad gateway|database is locked", "server"),
)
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
    worded = worded_kind(text)
    # Gemini CLI says 500 also for an error that had no status.
    is_guess = code == 500 and worded in ("unreachable", "connection", "quota")
    if isinstance(code, int) and 400 <= code < 600 and not is_guess:
        return api_error(code, text.encode(errors="replace"), {}, time.time())
    return BackendError(worded or ("agent" if prompted else "setup"), text)


def worded_kind(text: str) -> ErrorKind | None:
    return next((kind for words, kind in _KINDS if re.search(words, text, re.I)), None)
