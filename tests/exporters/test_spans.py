from pathlib import Path

import pytest

from flowtape._exporters.otel.config import SignalOptions
from flowtape._exporters.otel.ids import valid_traceparent
from flowtape._exporters.otel.spans import finished_spans
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.platform.clock import QUIET, now
from tests.support.billed_runs import attempt

CREATED = ev.RunCreated(format=ev.FORMAT, run_id="wf_a", at=1)


def with_tools(at):
    """Yield a second call whose agent uses tools, and is still in the last of them."""
    yield ev.CallMade(call=2, prompt="Fix", options={"agentType": "fixer"}, at=at)
    yield ev.TryStarted(call=2, backend="claude", tools="reported", at=at)
    unknown = ev.Usage(complete=False)
    yield ev.RequestMade(call=2, provider="p", model="lost", usage=unknown, started=at, at=at + 1)
    for name, state in [("Read", "running"), ("Read", "done"), ("Edit", "denied")]:
        yield ev.ToolUsed(call=2, id=name, name=name, state=state, started=at, at=at + 2)
    yield ev.ToolUsed(
        call=2, id="b", name="Bash", state="running", summary="SECRET", started=at, at=at + 3
    )


@pytest.mark.parametrize("ends", [True, False])
def test_spans_made_event_by_event_equal_those_made_afterwards(ends):
    events = [*attempt(1, at=1, phase="One"), *with_tools(2_000_000)]
    if ends:
        events += [
            ev.Answered(delivery=2, call=2, at=3_000_000),
            ev.Noted(code="note", message="", call=7, at=3_000_000),
            ev.AttemptEnded(status="degraded", at=3_000_000),
        ]
    recording, live = Recording.of([CREATED], Path()), {}
    recording.held = True
    for event in events:
        recording.append(event)
        since = len(recording.events) - 1
        live |= {span.id: span for span in finished_spans(recording, SignalOptions(), live, since)}
    # The process has died, unless the attempt ended.
    recording.held = False
    live |= {
        s.id: s for s in finished_spans(recording, SignalOptions(), live, len(recording.events))
    }

    assert live == {span.id: span for span in finished_spans(recording, SignalOptions())}
    named = {span.name: span.attributes for span in live.values()}
    errors = [named[f"execute_tool {name}"].get("error.type") for name in ("Read", "Edit", "Bash")]
    assert errors == [None, "denied", "unfinished"]
    assert named["invoke_agent fixer"]["workflow.agent.state"] == ("done" if ends else "cancelled")
    assert not any(key.startswith("gen_ai.usage") for key in named["chat lost"])
    assert "SECRET" not in repr(live)


def test_another_clients_run_is_open_until_it_has_been_quiet_for_a_while():
    def names(at):
        recording = Recording.of([CREATED, *attempt(1, at=at, imported=True)], Path())
        return {span.name: span.id for span in finished_spans(recording, SignalOptions())}

    recent, quiet = names(now()), names(now() - 2 * QUIET)
    assert quiet.pop("invoke_workflow flow") and recent == quiet


@pytest.mark.parametrize(
    ("prompt", "line", "sent"),
    [
        ("Fix  the\nlogin page", None, None),
        ("A preamble of the client's.\n  Fix the login page", None, None),
        ("Fix the", None, None),
        ("Something else", None, "Fix the login"),
        ("Fix the login page", 3, "Fix the login"),
    ],
)
def test_another_clients_label_is_sent_unless_it_may_be_from_the_prompt(prompt, line, sent):
    events = [CREATED, *attempt(0, at=1, imported=True)]
    events.append(ev.CallMade(call=1, prompt=prompt, label="Fix the login", line=line))
    *_, call = finished_spans(Recording.of(events, Path()), SignalOptions())
    assert call.attributes.get("workflow.agent.label") == sent


def test_an_imported_tool_keeps_its_id_when_its_call_is_read_as_another():
    def tool_id(earlier):
        call, events = earlier + 1, [CREATED, *attempt(earlier, at=1, imported=True)]
        events += [
            ev.CallMade(call=call, prompt="Fix"),
            ev.TryStarted(call=call, backend="claude-code", agent="a1", at=1),
            ev.ToolUsed(call=call, id="t", name="Read", state="done", started=1, at=2),
        ]
        *_, tool = finished_spans(Recording.of(events, Path()), SignalOptions())
        return tool.name, tool.id

    assert tool_id(0) == tool_id(1) and tool_id(0)[0] == "execute_tool Read"


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        (f" 00-{'a' * 32}-{'b' * 16}-01\n", True),
        (f"01-{'a' * 32}-{'b' * 16}-01-more", True),
        (f"00-{'a' * 32}-{'b' * 16}-01-more", False),
        (f"ff-{'a' * 32}-{'b' * 16}-01", False),
        (f"00-{'0' * 32}-{'b' * 16}-01", False),
        (f"00-{'a' * 32}-{'0' * 16}-01", False),
        ("", False),
    ],
)
def test_only_a_valid_traceparent_is_adopted(text, valid):
    assert valid_traceparent(text) == (f"00-{'a' * 32}-{'b' * 16}-01" if valid else None)


def test_a_request_names_its_provider_and_server_as_the_conventions_do():
    fields = {"provider": "x-ai", "model": "g", "server": "api.x.ai", "streamed": True}
    request = ev.RequestMade(call=2, usage=ev.Usage(), started=2, at=3, **fields)
    recording = Recording.of([CREATED, *attempt(1, at=1), *with_tools(2), request], Path())
    (span,) = (s for s in finished_spans(recording, SignalOptions(), (), 0) if s.name == "chat g")
    names = ("gen_ai.provider.name", "server.address", "gen_ai.request.stream")
    assert [span.attributes[name] for name in names] == ["x_ai", "api.x.ai", True]
