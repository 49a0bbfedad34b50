"""One try's side of the protocol: a session, its options, one prompt, and the agent's requests."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from flowtape._recorder.backends.contract import BackendError, Reporter
from flowtape._recorder.backends.messages import tool_summary
from flowtape._recorder.backends.programs.acp.errors import LOST_RACE, STOPS, failure
from flowtape._recorder.backends.programs.acp.profile import Profile
from flowtape._recorder.backends.programs.acp.tools import EDITING, ToolCall
from flowtape._recorder.backends.programs.event_stream import ODD_SHAPE, Event, EventParser, checked
from flowtape._recorder.backends.programs.process import MAX_OUTPUT, Exit, too_much_output
from flowtape._recorder.backends.programs.rewrites import Rewrites
from flowtape._recorder.journal import events as ev
from flowtape._recorder.platform import clock
from flowtape._recorder.redaction import Redact

_VERSION = 1
_METHOD_NOT_FOUND = -32601
_MESSAGE, _THOUGHT = "agent_message_chunk", "agent_thought_chunk"
# A prompt that begins with one of these may be taken for a command.
_COMMAND = re.compile(r"[\s\ufeff]*[/$!#@]")
_MAX_TOOLS = 100_000


class Conversation(EventParser):
    replies = True
    # Text comes in pieces, and a secret that is cut in two would pass the redactor.
    verbatim = False
    opening = '"jsonrpc":'

    def __init__(self, profile: Profile, prompt: str, reporter: Reporter, redact: Redact) -> None:
        super().__init__(profile.task, reporter, redact)
        self._profile = profile
        self._prompt = f"The task:\n{prompt}" if _COMMAND.match(prompt) else prompt
        self._model = self.task.model
        self._options: list[Event] = []
        self._requests = 0
        self._on_result: Callable[[Event], None] | None = None
        self._prompted_at: int | None = None
        self._cancelled = False
        self._calls: dict[str, ToolCall] = {}
        self._ids: dict[str, str] = {}
        # The text since the last tool call, and the pieces that the transcript does not have yet.
        self._text = bytearray()
        self._unwritten, self._unwritten_kind = bytearray(), _MESSAGE
        self._result: Event | None = None
        self._error: BackendError | None = None
        # With no capabilities, the agent reads files and runs commands itself.
        self._request("initialize", self._open, protocolVersion=_VERSION, clientCapabilities={})

    @property
    def has_answer(self) -> bool:
        return self._result is not None and self._result.get("stopReason") == "end_turn"

    def cancel(self) -> bool:
        """Ask the agent to stop. Return whether it was at work."""
        self._cancelled = True
        if at_work := self._prompted_at is not None and not self.control.asked_to_exit:
            self._send(method="session/cancel", params={"sessionId": self.session})
        return at_work

    def _send(self, **message: Any) -> None:
        # An agent that asks and never reads would have the replies pile up.
        if "method" not in message and len(self.control.unsent) > MAX_OUTPUT:
            raise too_much_output()
        self.control.send(msgspec.json.encode({"jsonrpc": "2.0", **message}) + b"\n")

    def _request(self, method: str, then: Callable[[Event], None], **params: Any) -> None:
        self._requests += 1
        self._on_result = then
        if self.session is not None:
            params["sessionId"] = self.session
        self._send(id=self._requests, method=method, params=params)

    def take(self, event: Event) -> None:
        match event:
            case {"method": "session/update"}:
                is_ours = checked(event["params"]["sessionId"], str) == self.session
                if is_ours and self._prompted_at is not None:
                    self._take_update(event["params"]["update"])
            case {"method": "session/request_permission"}:
                self._send(id=event["id"], result={"outcome": self._outcome(event["params"])})
            case {"method": _, "id": id}:
                self._send(id=id, error={"code": _METHOD_NOT_FOUND, "message": "Method not found"})
            case {"id": self._requests} if self._on_result:
                then, self._on_result = self._on_result, None
                if error := event.get("error"):
                    self._write(event)
                    self._error = failure(error, prompted=self._prompted_at is not None)
                    self.conclude()
                else:
                    then(checked(event["result"] or {}, dict))
            case {"method": str()}:
                pass
            case {"jsonrpc": _} if event.get("id") not in range(1, self._requests + 1):
                # It may be meant as the reply that is awaited, and then nothing more comes.
                self._write(event)
                raise BackendError("agent", "The agent sent a reply that fits no request.")

    def _open(self, agent: Event) -> None:
        self._write({key: agent.get(key) for key in ("protocolVersion", "agentInfo")})
        if (version := agent.get("protocolVersion")) != _VERSION:
            message = f"The agent speaks version {version!r:.20} of ACP, and flowtape {_VERSION}."
            raise BackendError("setup", message)
        self._request("session/new", self._choose_model, cwd=self.task.cwd, mcpServers=[])

    def _choose_model(self, session: Event) -> None:
        self.session = str(session["sessionId"])
        self._options = session.get("configOptions") or []
        option, models = self._option("model"), session.get("models") or {}
        if not (model := self.task.model) or self._profile.starts_with_model:
            current = option["currentValue"] if option else models.get("currentModelId")
            self._model = str(current) if current else model
            self._choose_effort({})
        elif option:
            self._set(option, model, self._choose_effort)
        elif models:
            # From before the protocol had options. Gemini CLI and its forks still use it.
            self._request("session/set_model", self._choose_effort, modelId=model)
        else:
            raise BackendError(
                "setup",
                f"The agent offers no choice of models, so it cannot be given {model!r}."
                " Name the model in --command, and none to flowtape.",
            )

    def _choose_effort(self, changed: Event) -> None:
        self._profile.check_model(self._model)
        self._options = changed.get("configOptions") or self._options
        option, effort = self._option("thought_level"), self.task.effort
        if option and effort and effort in _values(option):
            return self._set(option, effort, self._ask)
        if effort:
            model = self._model or "The agent"
            message = f"{model} offers no effort {effort!r} through ACP, and gets its default."
            self.reporter.note("effort-changed", message)
        return self._ask({})

    def _option(self, category: str) -> Event | None:
        return next((each for each in self._options if each.get("category") == category), None)

    def _set(self, option: Event, value: str, then: Callable[[Event], None]) -> None:
        self._request("session/set_config_option", then, configId=option["id"], value=value)

    def _ask(self, _: Event) -> None:
        if not self._cancelled:
            self._prompted_at = clock.now()
            text = self._prompt if self._prompt.strip() else "(no content)"
            self._request("session/prompt", self._end, prompt=[{"type": "text", "text": text}])

    def _end(self, result: Event) -> None:
        self._result = result
        self._write(result)
        self.conclude()

    def _take_update(self, update: Event) -> None:
        self._profile.follow(update)
        if (kind := checked(update["sessionUpdate"], str)) in (_MESSAGE, _THOUGHT):
            self._take_text(kind, update)
        elif kind in ("tool_call", "tool_call_update"):
            self._take_tool(update)
        elif kind in ("plan", "usage_update", "current_mode_update"):
            self._write(update)
        if kind == "usage_update" and self._result is None:
            for so_far in self._spent():
                self.reporter.estimate(so_far)

    def _take_text(self, kind: str, update: Event) -> None:
        content = update["content"]
        is_text = "text" in content or content["type"] == "text"
        text = content["text"].encode() if is_text else b""
        if kind != self._unwritten_kind:
            self._write_text()
        self._unwritten_kind = kind
        self._unwritten += text
        if kind == _MESSAGE:
            # Gemini CLI starts a message again after a broken stream.
            if (update.get("_meta") or {}).get("reset"):
                self._text.clear()
            self._text += text
        if max(len(self._text), len(self._unwritten)) > MAX_OUTPUT:
            raise too_much_output()

    def _write_text(self) -> None:
        if self._unwritten:
            content = {"type": "text", "text": self._unwritten.decode()}
            self._unwritten.clear()
            self.transcribe({"sessionUpdate": self._unwritten_kind, "content": content})

    def _write(self, event: Event) -> None:
        self._write_text()
        self.transcribe(event)

    def _call(self, fields: Event) -> tuple[str, ToolCall]:
        given = str(fields["toolCallId"])[:200]
        id = self._ids.get(given, given)
        # Some models' servers number the calls of each response afresh.
        is_update = fields.get("sessionUpdate") == "tool_call_update"
        if id in self._calls and self._calls[id].transcribed and not is_update:
            id = self._ids[given] = f"{given}#{len(self._calls)}"
        if id not in self._calls:
            if len(self._calls) >= _MAX_TOOLS:
                raise BackendError("output_limit", f"The agent used over {_MAX_TOOLS:,} tools.")
            self._write_text()
            self._text.clear()
            self._calls[id] = ToolCall({}, self.task.cwd, self._profile.kind_of(fields))
        return id, self._calls[id]

    def _take_tool(self, update: Event) -> None:
        id, call = self._call(update)
        if call.transcribed:
            return
        call.update(self._profile.completed(update))
        self._report(id, call)
        if (status := call.fields.get("status")) not in ("completed", "failed"):
            return
        is_denied = not call.approved and self._profile.was_denied(call)
        self.end_tool(id, "denied" if is_denied else "failed" if status == "failed" else "done")
        self._write_tool(call)
        is_unasked = status == "completed" and call.kind in EDITING and not call.approved
        if is_unasked and self.tools[id].state == "denied":
            self.amend_tool(id, state="done", writes=True, access=call.use.access)
        if is_unasked and not self._profile.grants.allow(call):
            message = f"The agent changed {call.subject} without permission."
            raise BackendError("agent", self.redact(message)[:2000])
        # What it read or wrote may be large, and is of no more use.
        call.fields, call.reported, call.rewrites = {}, None, Rewrites()
        self._obey_caps()

    def _obey_caps(self) -> None:
        """The agent makes its next request when its tools have ended."""
        is_busy = any(tool.state == "running" for tool in self.tools.values())
        if (
            not (is_busy or self._cancelled or self.control.asked_to_exit)
            and self.reporter.must_stop()
        ):
            raise BackendError("stopped", "The agent was stopped after a tool call.")

    def _report(self, id: str, call: ToolCall) -> None:
        use = call.use
        self.begin_tool(id, call.name, call.subject, writes=use.writes, access=use.access)
        # A tool is often announced before its input is known.
        described = (call.name, call.subject, use)
        if call.reported not in (None, described) and self.tools[id].state == "running":
            summary = tool_summary(call.subject, self.redact)
            self.amend_tool(
                id, name=call.name, summary=summary, writes=use.writes, access=use.access
            )
        call.reported = described
        if use.access.edited and self.tools[id].state == "running":
            self.report_edits(id, call.rewrites, self._profile.claims_of(call))

    def _write_tool(self, call: ToolCall) -> None:
        call.transcribed = True
        self._write(call.fields | {"sessionUpdate": "tool_call"})

    def _outcome(self, params: Event) -> Event:
        fields = self._profile.completed(params["toolCall"])
        id, call = self._call(fields)
        asked = ToolCall(dict(call.fields), call.cwd, call.known_kind)
        asked.update(fields)
        # OpenCode asks apart, and as `other`, for leave to go out of the folder.
        if call.fields.get("kind") in (None, asked.fields.get("kind")):
            call.fields = asked.fields
        else:
            asked.known_kind = None
        self._report(id, call)
        if self._cancelled:
            return {"outcome": "cancelled"}
        # Never `allow_always`, which the agent may store for later sessions.
        offered = {option["kind"]: option["optionId"] for option in params["options"]}
        call.approved = "allow_once" in offered and self._profile.allows(asked)
        if not call.approved:
            self.end_tool(id, "denied")
        choice = offered.get("allow_once" if call.approved else "reject_once")
        if choice is None:
            return {"outcome": "cancelled"}
        return {"outcome": "selected", "optionId": choice}

    def _spent(self) -> Iterator[ev.RequestMade]:
        if self._prompted_at is None:
            return
        try:
            spent = self._profile.spent(self._result, self._model or "unknown")
        except ODD_SHAPE:
            # With no request, the try's usage counts as unknown.
            return
        for provider, model, usage in spent:
            yield ev.RequestMade(
                call=self.task.call,
                provider=provider,
                model=model,
                usage=usage,
                stop="end_turn" if self.has_answer else None,
                error=self._error.kind if self._error else None,
                aggregated=True,
                started=self._prompted_at,
                at=clock.now(),
            )

    def finish(self) -> None:
        for request in self._spent():
            self.reporter.record(request)
        for call in self._calls.values():
            if not call.transcribed:
                self._write_tool(call)
        self._write_text()

    def answer(self, ending: Exit) -> str:
        if self._error:
            raise self._error
        if self._result is None:
            # Before the prompt, the program was refusing its arguments or its settings.
            is_setup = self._prompted_at is None and ending.code >= 0
            message = f"No result: {ending.describe('the agent', self.redact)}"
            if is_setup and LOST_RACE.search(message):
                raise BackendError("server", message)
            raise BackendError("setup" if is_setup else "agent", message)
        if not self.has_answer:
            reason = str(self._result.get("stopReason"))
            raise BackendError(*STOPS.get(reason, ("agent", f"The agent stopped: {reason}.")))
        if self._profile.was_cut_off(self.session or ""):
            raise BackendError(
                "output_limit", "The model's answer was cut off at its output limit."
            )
        # Gemini CLI reports a blocked or broken response as an ordinary end.
        if not self._text.strip():
            raise BackendError("agent", "The agent ended its turn without an answer.")
        return self._text.decode()


def _values(option: Event) -> Iterator[str]:
    for each in option.get("options") or ():
        yield from _values(each) if "group" in each else [each["value"]]
