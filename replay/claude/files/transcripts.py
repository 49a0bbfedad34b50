"""Reads an agent's transcript: its prompt, what it spent and which tools it used.

A message is written once for each of its blocks, with usage that may grow from row to row. So each
message counts once, with the largest figures. Attachments, which can hold the user's e-mail
address, and the rows that hold system prompts are never read into anything, but for a hook's reason
to stop the agent.
"""

import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from flowtape._recorder import prices
from flowtape._recorder.backends import messages
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.stored import loaded
from flowtape._recorder.redaction import Redact
from flowtape._recorder.values import well_formed_json
from flowtape._recorder.workspace import shell
from flowtape._replay.claude.files import rows
from flowtape._replay.claude.files.model import ClientTry, version_of

_TASK = "[Workflow harness — computed task]"
_REQUEST = "[Workflow harness — user request]"
_LAST_WITHOUT_FRAME = (2, 1, 270)
# The client's reply to an answer with no content, which it does not write down.
_AFTER_SILENCE = "[Your previous response had no visible output"
# Tools for which the client makes model requests of its own, which no transcript has.
_ASKING_TOOLS = ("WebFetch", "WebSearch", "Agent", "Task")
# What older clients send in place of an empty prompt.
_NO_PROMPT = "(no content)"
_WORKTREE_NOTICE = "\n\n---\nYou are running in an isolated git worktree"
_LINE_BREAK = re.compile("\r\n|[\r\v\f\x1c-\x1e\x85\u2028\u2029]")
# Nine tenths of a transcript are rows of other kinds, which say so near their start.
_OTHER_ROW = re.compile(
    rb'\{"type":"api-request'
    rb'|\{"parentUuid":"[\w-]*","isSidechain":true,"agentId":"\w*","attachment":\{'
    rb'(?!"type":"hook_stopped_continuation")'
    rb"|\s*\Z"
)


class _CopiedMessage(msgspec.Struct, omit_defaults=True):
    role: str | None = None
    id: str | None = None
    model: str | None = None
    content: msgspec.Raw = msgspec.Raw()
    stop_reason: str | None = None
    usage: msgspec.Raw = msgspec.Raw()


class _CopiedRow(rows.Camel, omit_defaults=True):
    """All of a row that a copy keeps."""

    type: str = ""
    timestamp: str | None = None
    is_meta: bool | None = None
    message: _CopiedMessage | None = None


def conversation_of(path: Path, redact: Redact) -> bytes:
    """Return a copy that holds only what the agent was asked, said and was told by its tools."""
    kept = []
    for line in rows.lines_except(path, _OTHER_ROW):
        # Raw parts are not mended by `decode`.
        row = rows.decode(well_formed_json(line.decode(errors="replace")).encode(), _CopiedRow)
        if row and row.message and row.type in ("user", "assistant") and not row.is_meta:
            kept.append(redact(msgspec.json.encode(row).decode()) + "\n")
    return "".join(kept).encode()


def read_try(agent: str, path: Path, redact: Redact) -> ClientTry:
    parser = _Parser(ClientTry(agent, transcript=path.name), redact)
    for line in rows.lines_except(path, _OTHER_ROW):
        parser.take(rows.decode(line, rows.TranscriptRow))
    return parser.finish()


class _Parser:
    """Fills a try from the rows of its transcript."""

    def __init__(self, try_: ClientTry, redact: Redact) -> None:
        self._try, self._redact = try_, redact
        self._requests: dict[str, ev.RequestMade] = {}
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._readings: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
        self._incomplete: set[str] = set()
        self._commands: dict[str, str] = {}
        self._lacks_requests = False
        self._last_speaker: str | None = None

    def take(self, row: rows.TranscriptRow | None) -> None:
        try_ = self._try
        if row is None:
            try_.unreadable += 1
        elif row.attachment and row.attachment.type == "hook_stopped_continuation":
            reason = self._redact(str(row.attachment.message or "it gave no reason"))
            try_.stopped = f"A hook stopped the agent before it answered: {reason}"
        elif (message := row.message) and row.type in ("user", "assistant"):
            at = max(rows.moment(row.timestamp), try_.ended)
            if not try_.started:
                try_.started = try_.ended = at
                try_.version, try_.cwd, try_.session = (row.version, row.cwd, row.session_id)
            try_.stopped = None
            if row.type == "user":
                self._user(row, message, at)
            elif row.is_api_error_message:
                self._api_error(row, message, at)
            elif message.model != "<synthetic>":
                self._assistant(row, message, at)
            try_.ended, self._last_speaker = at, row.type

    def finish(self) -> ClientTry:
        try_ = self._try
        used = (tool.name for tool in try_.tools.values() if tool.state != "denied")
        is_whole = not (
            self._lacks_requests or try_.unreadable or any(name in _ASKING_TOOLS for name in used)
        )
        for id, request in self._requests.items():
            complete = is_whole and id not in self._incomplete
            request.usage = messages.usage_of(self._counts[id], complete=complete)
            for billed in messages.billed_requests(request, *self._readings[id]):
                billed.usage = replace(billed.usage, cost_usd=prices.cost(billed, {}))
                try_.requests.append(billed)
        self._clear_reading_commands()
        return try_

    def _clear_reading_commands(self) -> None:
        """Analysis is slow, and after an agent's first write it could change nothing for reuse."""
        for tool in self._try.tools.values():
            if tool.writes and tool.id in self._commands:
                tool.writes = shell.analyse(self._commands[tool.id], None).writes
            if tool.writes:
                return

    def _user(self, row: rows.TranscriptRow, message: rows.Message, at: int) -> None:
        try_ = self._try
        for block in message.blocks:
            if block.is_error or block.type == "text":
                try_.answer = UNSET
            if tool := try_.tools.get(block.tool_use_id or ""):
                tool.at, tool.state = at, "failed" if block.is_error else "done"
                if row.tool_denial_kind:
                    tool.state, tool.writes = "denied", False
                # Until a later row shows otherwise. Old clients do not say that a hook did it.
                try_.stopped = f"The agent was stopped after {tool.name}, before it answered."
        follows_silence = self._last_speaker == "user" and message.text.startswith(_AFTER_SILENCE)
        # The request that sums up a long conversation is not written down either.
        self._lacks_requests |= follows_silence or bool(row.is_compact_summary)
        # After a lost row, or once the model has spoken, a user's row is not the prompt.
        if not (try_.model or try_.unreadable or row.is_meta):
            self._prompt(message.text, version_of(row.version))

    def _prompt(self, text: str, version: tuple[int, ...]) -> None:
        try_ = self._try
        # An old client writes the prompt bare, even one that begins as a frame does.
        has_frames = not () < version <= _LAST_WITHOUT_FRAME
        if has_frames and text.startswith(_TASK):
            body = text.partition("\n")[2].partition(_WORKTREE_NOTICE)[0]
            # With `sharedHeadLength`, a prompt is split over two rows.
            head = try_.prompt or ""
            try_.prompt = head + body.removeprefix("  ").replace("\n  ", "\n")
        elif try_.prompt is None and not (has_frames and text.startswith(_REQUEST)):
            try_.prompt = text

    def _api_error(self, row: rows.TranscriptRow, message: rows.Message, at: int) -> None:
        from flowtape._recorder.backends.api_errors import api_error

        status = row.api_error_status
        if message.stop_reason == "refusal":
            kind = "refusal"
        elif status == 429:
            # Even for a used-up quota: `settle_failures` knows by it that the line may be late.
            kind = "rate_limit"
        else:
            kind = api_error(status, message.text.encode(), {}, 0).kind if status else "agent"
        self._try.failure = ev.Failure(kind=kind, message=self._redact(message.text))
        if status:
            self._request(message, self._try.model or "unknown", at)[1].error = kind

    def _assistant(self, row: rows.TranscriptRow, message: rows.Message, at: int) -> None:
        try_, served = self._try, message.model or "unknown"
        try_.failure, try_.model = None, row.requested_model or served
        id, request = self._request(message, try_.model, at)
        request.response_model = served if served != request.model else None
        request.at, request.stop = at, message.stop_reason or request.stop
        usage = message.usage or rows.ApiUsage()
        self._readings[id].append(reading := msgspec.to_builtins(usage))
        counts = messages.counts_in(reading)
        self._counts[id] = self._counts[id] | counts if id in self._counts else counts
        # Without a stop reason, the row holds only the usage from the start of the stream.
        if None in (request.stop, usage.input_tokens, usage.output_tokens):
            self._incomplete.add(id)
        else:
            self._incomplete.discard(id)
        for block in message.blocks:
            if block.type == "tool_use" and block.name == messages.ANSWER_TOOL:
                try_.answer = block.input
            elif block.type == "tool_use":
                tool = _tool(block, at, self._redact)
                try_.tools.setdefault(tool.id, tool)
                match block.name, block.input:
                    case "Bash", {"command": str(command)}:
                        self._commands.setdefault(tool.id, command)
            elif block.text is not None and request.stop == "end_turn":
                is_text = isinstance(try_.answer, str | UnsetType)
                try_.answer = block.text if is_text else try_.answer

    def _request(self, message: rows.Message, model: str, at: int) -> tuple[str, ev.RequestMade]:
        """Return the id and the request of a message, which an earlier row may have begun."""
        id = message.id or f"{self._try.id}-{len(self._requests)}"
        if id not in self._requests:
            self._requests[id] = ev.RequestMade(
                call=0,
                provider="anthropic",
                model=model,
                id=id,
                usage=ev.Usage(),
                started=self._try.ended,
                at=at,
            )
        return id, self._requests[id]


def is_prompt(recorded: str, call: ev.CallMade) -> bool:
    """Whether a transcript's prompt is this call's, as the client would have passed it on."""
    if recorded == call.prompt or (recorded == _NO_PROMPT and not call.prompt):
        return True
    recorded, asked = plain_lines(recorded), plain_lines(call.prompt)
    return recorded.startswith(asked) if "isolation" in call.options else recorded == asked


def plain_lines(prompt: str) -> str:
    """The client's frame makes every kind of line break a line feed."""
    return _LINE_BREAK.sub("\n", loaded(prompt))


def _tool(block: rows.Block, at: int, redact: Redact) -> ev.ToolUsed:
    return ev.ToolUsed(
        call=0,
        id=block.id or f"{block.name}-{at}",
        name=block.name or "unknown",
        state="running",
        writes=block.name not in messages.READ_ONLY_TOOLS,
        summary=messages.tool_summary(messages.tool_subject(block.input), redact),
        started=at,
        at=at,
    )
