"""What the parts of an Anthropic message mean.

The same messages arrive from the API, from a live `claude` and from Claude Code's stored
transcripts. Each of those parsers counts tokens and describes tools through this file.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from flowtape._recorder.journal import events as ev
from flowtape._recorder.redaction import Redact
from flowtape._recorder.settings import Settings

# The tool through which an agent gives a structured answer. Scripts' prompts use this name.
ANSWER_TOOL = "StructuredOutput"
READ_ONLY_TOOLS = frozenset(
    (
        *("Read", "Glob", "Grep", "LS", "LSP", "NotebookRead", "WebFetch", "WebSearch"),
        *("ToolSearch", "TodoWrite", "TaskCreate", "TaskGet", "TaskList", "TaskUpdate"),
        *("TaskOutput", "ListMcpResourcesTool", "ReadMcpResourceTool"),
    )
)
EDIT_TOOLS = frozenset(("Edit", "MultiEdit", "Write", "NotebookEdit"))
_COUNTS = (
    *("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"),
    *("ephemeral_1h_input_tokens", "thinking_tokens", "web_search_requests"),
)
# What Anthropic reports for a request at its ordinary price.
_STANDARD = ("standard", "global", "not_available", "")
_SUMMARY_FIELDS = ("command", "file_path", "notebook_path", "pattern", "url", "query", "skill")
_SUMMARY_LENGTH = 200


def counts_in(usage: Mapping[str, Any] | None) -> Counter[str]:
    """Return the counts of a message's `usage`.

    A streamed message repeats its running counts, so `|` (the larger of each) joins two readings.
    """
    flat = dict(usage or {})
    for details in ("cache_creation", "output_tokens_details", "server_tool_use"):
        flat |= flat.get(details) or {}
    return Counter({name: int(flat.get(name) or 0) for name in _COUNTS})


def usage_of(counts: Counter[str], *, complete: bool = True) -> ev.Usage:
    """Anthropic leaves cached tokens out of `input_tokens`; the journal includes them."""
    read, written = counts["cache_read_input_tokens"], counts["cache_creation_input_tokens"]
    return ev.Usage(
        input_tokens=counts["input_tokens"] + read + written,
        output_tokens=counts["output_tokens"],
        cache_read_tokens=read,
        cache_write_tokens=written,
        cache_write_1h_tokens=min(written, counts["ephemeral_1h_input_tokens"]),
        reasoning_tokens=counts["thinking_tokens"],
        web_searches=counts["web_search_requests"],
        complete=complete,
    )


def billed_requests(
    request: ev.RequestMade, *readings: Mapping[str, Any] | None
) -> list[ev.RequestMade]:
    """Return the request with its tier, speed and region, then the others that it is billed for.

    `readings` are the message's `usage` objects in the order of their arrival. The request already
    has their counts. Those leave out an advisor, a compaction, and a model that began to answer
    before a fallback took over: each of these becomes a request of its own, without a cost yet.
    """
    usage = {name: value for seen in readings for name, value in (seen or {}).items() if value}

    def unusual(name: str) -> str | None:
        value = usage.get(name)
        return value if isinstance(value, str) and value not in _STANDARD else None

    request = replace(
        request,
        service_tier=unusual("service_tier"),
        speed=unusual("speed"),
        region=unusual("inference_geo"),
    )
    steps = usage.get("iterations") or ()
    fallback = next((s.get("model") for s in steps if s.get("type") == "fallback_message"), None)
    requests = [request]
    for number, step in enumerate(steps, 1):
        served = request.response_model or request.model
        kind, model = step.get("type"), step.get("model") or served
        # A model that declines before it has written anything is free.
        declined = kind == "message" and fallback not in (None, model) and step.get("output_tokens")
        if declined or kind in ("advisor_message", "compaction"):
            extra = replace(
                request,
                model=model,
                response_model=None,
                id=request.id and f"{request.id}/{number}",
                usage=usage_of(counts_in(step)),
                stop=None,
                error=None,
                speed=request.speed if model in (served, request.model) else None,
            )
            requests.append(extra)
    return requests


def tool_subject(given: Any) -> str | None:
    """Return the part of a tool's input that says most, such as its command or its path."""
    fields = given if isinstance(given, dict) else {}
    return next((fields[key] for key in _SUMMARY_FIELDS if isinstance(fields.get(key), str)), None)


def tool_summary(subject: str | None, redact: Redact) -> str | None:
    """Return that as one short line. It is redacted first, so the cut cannot split a secret."""
    return " ".join(redact(subject).split())[:_SUMMARY_LENGTH] if subject else None


def only_reading(settings: Settings) -> Settings:
    """Return the settings of a `readOnly` call. It keeps only the rules that cannot write."""
    rules = (rule for rule in settings.allow_tools if rule.partition("(")[0] in READ_ONLY_TOOLS)
    return replace(settings, permission_mode=None, allow_tools=tuple(rules))
