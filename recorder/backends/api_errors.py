"""Sorts a model API's errors by what to do next: try again, pause the run, or fail the call.

The status alone is not enough. Both vendors send 429 for a transient rate limit and for an empty
account, and Anthropic sends 400 for a spend limit.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import orjson

from flowtape._recorder import values
from flowtape._recorder.backends.contract import BackendError, ErrorKind
from flowtape._recorder.platform.network import retry_after

# An error in the middle of a stream has no status, only one of these types.
_STATUS_OF_TYPE = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
}
# What a kind becomes when the server's x-should-retry header says otherwise.
_BY_SHOULD_RETRY: dict[tuple[ErrorKind, str | None], ErrorKind] = {
    ("rate_limit", "false"): "quota",
    ("server", "false"): "invalid_request",
    ("invalid_request", "true"): "server",
}
_QUOTA_CODES = re.compile(
    r"insufficient_quota|credit_balance|(spend|usage|hard)_limit|budget_exceeded|billing_"
)
_QUOTA_WORDS = re.compile(r"credit balance is too low|reached your [\w ]{0,40}(usage|spend) limit")
_REFUSAL_CODES = re.compile(r"content_filter|content_policy|cyber_policy|invalid_prompt")
# Errors that every call would meet, although their status is that of one bad request.
_KEY_ERRORS = re.compile(
    r"API_KEY_INVALID|invalid_api_key|API key (not valid|expired)|No connected db"
    r"|disabled organization|organization has been disabled",
    re.IGNORECASE,
)
_SETUP_ERRORS = re.compile(
    r"model_not_found|DeploymentNotFound|Invalid model name|not a valid model ID"
    r"|anthropic-workspace-id|not supported when using Codex|organization must be verified",
    re.IGNORECASE,
)
_REGAIN = re.compile(r"regain access on (\d{4}-\d\d-\d\d) at (\d\d:\d\d) UTC")
_RETRY_DELAY = re.compile(r"retryDelay\W+(\d{1,9}(?:\.\d+)?)s")
_TOO_LONG = re.compile(r"context[ _](length|size|window)|prompt is too long")


def api_error(
    status: int | None, body: bytes, headers: Mapping[str, str], now: float
) -> BackendError:
    """Describe an error response or, without a status, an error event in a stream."""
    error = _error_object(body)
    words = str(error.get("message") or body.decode(errors="replace"))
    codes = " ".join(str(error.get(field, "")) for field in ("type", "code", "details"))
    label = f"HTTP {status}" if status else "Error in the stream"
    # OpenRouter's 403 for one flagged input lists the reasons.
    flagged = isinstance(error.get("metadata"), dict) and "reasons" in error["metadata"]
    kind = "refusal" if flagged else _kind(status or _implied_status(error), codes, words)
    kind = _BY_SHOULD_RETRY.get((kind, headers.get("x-should-retry")), kind)
    if _TOO_LONG.search(f"{codes} {words}") and kind == "invalid_request":
        label += ", the prompt does not fit the model's context"
    if isinstance(param := error.get("param"), str) and param not in ("", "None"):
        words += "" if f"'{param}'" in words else f" (param: {param})"
    if (wait := retry_after(headers, now)) is None:
        wait = _wait_in_body(codes, words, now)
    message = f"{label}: {' '.join(words.split()) or 'no details'}"
    return BackendError(kind, message, wait, status=status)


def _error_object(body: bytes) -> dict[str, Any]:
    """Return {message, type, code} from any of the shapes that servers use, else nothing."""
    try:
        document = values.plain(orjson.loads(body))
    except (orjson.JSONDecodeError, values.UnfitValue):
        return {}
    if isinstance(document, list) and document:
        document = document[0]
    if isinstance(document, dict) and isinstance(document.get("response"), dict):
        document = document["response"]
    if not isinstance(document, dict):
        return {}
    error = document.get("error") or document.get("detail") or document
    if isinstance(error, dict):
        return error if error.keys() & {"message", "type", "code"} else {}
    return {"message": error}


def _implied_status(error: dict[str, Any]) -> int:
    code = str(error.get("code"))
    if re.fullmatch(r"[45][0-9][0-9]", code):
        return int(code)
    return _STATUS_OF_TYPE.get(code) or _STATUS_OF_TYPE.get(str(error.get("type")), 500)


def _kind(status: int, codes: str, words: str) -> ErrorKind:
    if status == 402 or _QUOTA_CODES.search(codes) or _QUOTA_WORDS.search(words):
        return "quota"
    if "model_not_found" in codes or (status < 429 and _SETUP_ERRORS.search(f"{codes} {words}")):
        return "setup"
    if _REFUSAL_CODES.search(codes):
        return "refusal"
    if status in (401, 403, 407) or (status == 400 and _KEY_ERRORS.search(f"{codes} {words}")):
        return "auth"
    if status == 429:
        # One request that is larger than a whole minute's allowance never gets through.
        return "invalid_request" if words.startswith("Request too large") else "rate_limit"
    # Whatever answered is not this API, or has no such model.
    if status < 400 or status in (404, 405, 501):
        return "setup"
    return "server" if status in (408, 409) or status >= 500 else "invalid_request"


def _wait_in_body(codes: str, words: str, now: float) -> float | None:
    """Gemini's rate limit and Anthropic's spend limit give their time in no header."""
    if delay := _RETRY_DELAY.search(codes):
        return float(delay[1])
    with suppress(ValueError):
        if regain := _REGAIN.search(words):
            moment = datetime.fromisoformat(f"{regain[1]}T{regain[2]}").replace(tzinfo=UTC)
            return max(moment.timestamp() - now, 0.0)
    return None
