"""Sorts the client's failures by kind. Its exit code and its result's subtype can both hide one."""

import re
import time

import orjson

from flowtape._recorder.backends.api_errors import api_error
from flowtape._recorder.backends.contract import BackendError, ErrorKind
from flowtape._recorder.backends.programs.event_stream import Event

# The client's word for an error of the API's.
KINDS: dict[str | None, ErrorKind] = {
    "authentication_failed": "auth",
    "oauth_org_not_allowed": "auth",
    "cloud_credential_error": "auth",
    "account_on_hold": "auth",
    "verification_required": "auth",
    "billing_error": "quota",
    "rate_limit": "rate_limit",
    "overloaded": "server",
    "server_error": "server",
    "model_not_found": "setup",
    "max_output_tokens": "output_limit",
}
_USAGE_LIMIT = re.compile(
    r"(hit|reached) your [\w ]{0,30}(limit|budget)|usage limit (reached|is set to)"
    r"|out of [\w ]{0,9}usage|(include|requires) (extra )?usage|usage allocation has been disabled",
    re.I,
)
_UNREACHABLE = re.compile(
    r"Unable to connect|reach the API|ECONNREFUSED|ENOTFOUND|EAI_AGAIN|E(NET|HOST)UNREACH"
    r"|ERR_PROXY_TUNNEL"
)
_NO_CONNECTION = re.compile(r"connect|timed out|socket|ECONN|stream idle", re.I)


def failure_of(result: Event, error: str | None, resets_at: float | None) -> BackendError | None:
    """Return what went wrong, given the client's last word for an error and a limit's end."""
    if result.get("subtype") == "error_max_structured_output_retries":
        return None
    is_error = result.get("is_error")
    if result.get("subtype") == "success" and not (is_error or (error and is_error is not False)):
        return None
    errors = "; ".join(map(str, result.get("errors") or ()))
    text = errors or str(result.get("result") or result.get("subtype"))
    if text.startswith("No conversation found"):
        return BackendError("session_lost", text)
    if result.get("startup_failure_reason"):
        return BackendError("setup", text)
    if result.get("stop_reason") == "refusal":
        return BackendError("refusal", text)
    status = result.get("api_error_status")
    status = status if isinstance(status, int) else None
    if resets_at or _USAGE_LIMIT.search(text):
        wait = resets_at and max(resets_at - time.time(), 0.0)
        return BackendError("quota", text, wait, status=status)
    kind = "auth" if "disabled organization" in text else KINDS.get(error)
    if status:
        by_status = api_error(status, orjson.dumps({"message": text}), {}, time.time())
        kind = kind if kind and by_status.kind != "quota" else by_status.kind
        return BackendError(kind, text, by_status.retry_after, status=status)
    if error == "invalid_request":
        return BackendError(kind or "invalid_request", text)
    if kind in (None, "server") and _UNREACHABLE.search(text):
        return BackendError("unreachable", text)
    if kind in (None, "server") and _NO_CONNECTION.search(text):
        return BackendError("connection", text)
    # What is left of the API's errors came in the middle of a stream.
    return BackendError(kind or ("server" if text.startswith("API Error") else "agent"), text)


def refuses_schema(error: BackendError) -> bool:
    return error.status == 400 and "input_schema" in str(error)
