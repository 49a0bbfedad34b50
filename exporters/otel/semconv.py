"""Every attribute and metric name. The GenAI conventions still move, and only this file follows.

Names under `workflow.` are flowtape's own. None is added under `gen_ai.usage.`: Langfuse counts
every key there as tokens.
"""

from msgspec import Struct

SCOPE = "flowtape"

# Resource
SERVICE_NAME = "service.name"
SERVICE_INSTANCE = "service.instance.id"

# Operations
INVOKE_WORKFLOW = "invoke_workflow"
INVOKE_AGENT = "invoke_agent"
CHAT = "chat"
EXECUTE_TOOL = "execute_tool"
PHASE_SPAN = "phase"

# Every span
RUN_ID = "workflow.run_id"
WORKFLOW = "workflow.name"
ATTEMPT = "workflow.attempt"
DRY = "workflow.dry"
# The key of a tag follows this.
TAG = "workflow.tag."
# These two are sent only on request.
USER = "user.name"
PROJECT = "workflow.project"

OPERATION = "gen_ai.operation.name"
ERROR_TYPE = "error.type"
PHASE = "workflow.phase"
BACKEND = "workflow.backend"

# An attempt
GEN_AI_WORKFLOW = "gen_ai.workflow.name"
# Without it Phoenix and MLflow give the span no type.
OPENINFERENCE_KIND = "openinference.span.kind"
STATUS = "workflow.status"
HEAD = "workflow.journal.head"
RECORDER = "workflow.recorder"
PARENT_RUN = "workflow.parent_run_id"
GIT_COMMIT = "vcs.ref.head.revision"
CALLS_TOTAL = "workflow.calls.total"
CALLS_LIVE = "workflow.calls.live"
CALLS_REUSED = "workflow.calls.reused"
CALLS_FAILED = "workflow.calls.failed"
TOTAL_INPUT_TOKENS = "workflow.total.input_tokens"
TOTAL_OUTPUT_TOKENS = "workflow.total.output_tokens"
TOTAL_COST = "workflow.total.cost_usd"

# A call
AGENT_NAME = "gen_ai.agent.name"
OUTPUT_TYPE = "gen_ai.output.type"
CALL = "workflow.agent.call"
LABEL = "workflow.agent.label"
KEY = "workflow.agent.key"
STATE = "workflow.agent.state"
TRIES = "workflow.agent.tries"
QUEUED = "workflow.agent.queued_seconds"
CHILD = "workflow.child"
LINE = "code.line.number"
REUSED = "workflow.agent.reused"
REUSED_ATTEMPT = "workflow.reuse.from_attempt"
REUSED_CALL = "workflow.reuse.from_call"
SAVED_TOKENS = "workflow.reuse.saved_tokens"
SAVED_COST = "workflow.reuse.saved_cost_usd"
CACHED_RUN = "workflow.reuse.from_run"
FILES_CHECKED = "workflow.files.checked"
FILES_READ = "workflow.files.read"
FILES_CHANGED = "workflow.files.changed"
WHOLE_TREE = "workflow.files.whole_tree"
CHECK_DECISION = "workflow.check.decision"
CHECK_REASON = "workflow.check.reason"
TRY = "workflow.agent.try"

# A request
PROVIDER = "gen_ai.provider.name"
REQUEST_MODEL = "gen_ai.request.model"
RESPONSE_MODEL = "gen_ai.response.model"
RESPONSE_ID = "gen_ai.response.id"
FINISH_REASONS = "gen_ai.response.finish_reasons"
INPUT_TOKENS = "gen_ai.usage.input_tokens"
OUTPUT_TOKENS = "gen_ai.usage.output_tokens"
CACHE_READ_TOKENS = "gen_ai.usage.cache_read.input_tokens"
# Phoenix and Langfuse read only the older spelling.
CACHE_CREATION_TOKENS = "gen_ai.usage.cache_creation.input_tokens"
CACHE_WRITE_TOKENS = "gen_ai.usage.cache_write.input_tokens"
REASONING_TOKENS = "gen_ai.usage.reasoning.output_tokens"
MODALITY = "gen_ai.token.modality"
STREAM = "gen_ai.request.stream"
SERVER = "server.address"
COST = "workflow.cost_usd"
PRICED = "workflow.priced"
COMPLETE = "workflow.usage.complete"
AGGREGATED = "workflow.usage.aggregated"

# A tool call
TOOL_NAME = "gen_ai.tool.name"
TOOL_CALL_ID = "gen_ai.tool.call.id"
TOOL_WRITES = "workflow.tool.writes"

# Span events
TRY_FAILED_EVENT = "workflow.try_failed"
LOG_EVENT = "workflow.log"

# Content, which is sent only on request
INPUT_MESSAGES = "gen_ai.input.messages"
OUTPUT_MESSAGES = "gen_ai.output.messages"
TOOL_ARGUMENTS = "gen_ai.tool.call.arguments"
MESSAGE = "workflow.message"

# The journal names a provider as the price list does. These are the conventions' names for them.
_PROVIDERS = {
    "aws": "aws.bedrock",
    "azure": "azure.ai.openai",
    "google": "gcp.gemini",
    "mistral": "mistral_ai",
    "x-ai": "x_ai",
}


def provider_name(provider: str, server: str | None) -> str:
    if provider == "google" and "aiplatform" in (server or ""):
        return "gcp.vertex_ai"
    if provider == "azure" and ".services.ai." in (server or ""):
        return "azure.ai.inference"
    return _PROVIDERS.get(provider, provider)


class Instrument(Struct, frozen=True):
    """A counter, or with `bounds` a histogram."""

    name: str
    unit: str
    description: str
    bounds: tuple[float, ...] = ()


_TOKEN_BOUNDS = tuple(4.0**power for power in range(14))
_REQUEST_BOUNDS = tuple(0.01 * 2**power for power in range(14))
_AGENT_BOUNDS = (0.5, 1.0, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0, 1800.0, 3600.0, 7200.0)
_USAGE = "gen_ai.client.inference.usage"

# By the field of a request's usage that each counts.
TOKEN_COUNTERS = {
    field: Instrument(f"{_USAGE}.{name}", "{token}", description)
    for field, name, description in (
        ("input_tokens", "input_tokens", "Input tokens, cached ones included."),
        ("output_tokens", "output_tokens", "Output tokens, reasoning included."),
        ("cache_read_tokens", "cache_read.input_tokens", "Input tokens read from a cache."),
        ("cache_write_tokens", "cache_write.input_tokens", "Input tokens written to a cache."),
        ("reasoning_tokens", "reasoning.output_tokens", "Output tokens spent on reasoning."),
    )
}
COST_COUNTER = Instrument(COST, "{USD}", "The cost of requests that have a price.")
REQUESTS_COUNTER = Instrument("workflow.requests", "{request}", "Model requests.")
CALLS_COUNTER = Instrument("workflow.calls", "{call}", "Calls that ended.")
ATTEMPTS_COUNTER = Instrument("workflow.attempts", "{attempt}", "Attempts that ended.")
SAVED_TOKENS_COUNTER = Instrument(SAVED_TOKENS, "{token}", "Tokens that reuse saved.")
SAVED_COST_COUNTER = Instrument(SAVED_COST, "{USD}", "The known cost that reuse saved.")
AGENT_DURATION = Instrument(
    "gen_ai.invoke_agent.duration", "s", "The duration of live calls.", _AGENT_BOUNDS
)
WORKFLOW_DURATION = Instrument(
    "gen_ai.invoke_workflow.duration", "s", "The duration of attempts.", _AGENT_BOUNDS
)
REQUEST_DURATION = Instrument(
    "gen_ai.client.inference.duration", "s", "The duration of model requests.", _REQUEST_BOUNDS
)
TOOL_DURATION = Instrument(
    "gen_ai.execute_tool.duration", "s", "The duration of tool calls.", _REQUEST_BOUNDS
)
REQUEST_INPUT = Instrument(
    "gen_ai.client.inference.operation.input_tokens", "{token}", "Input a request.", _TOKEN_BOUNDS
)
REQUEST_OUTPUT = Instrument(
    "gen_ai.client.inference.operation.output_tokens", "{token}", "Output a request.", _TOKEN_BOUNDS
)
