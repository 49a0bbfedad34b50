"""Whatever a server, a worker or another command sends, it is used as it is or refused."""

import json
import os
import random
from contextlib import suppress

import msgspec
import pytest

from flowtape._recorder.backends.apis import openai
from flowtape._recorder.backends.apis.request import Form
from flowtape._recorder.backends.contract import BackendError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.storage import orders
from flowtape._recorder.temporal import messages
from flowtape._recorder.values import plain
from tests.support.damage import damaged_json
from tests.support.scripted_api import Tried, connect, sse, stream

MESSAGE = {"type": "message", "content": [{"type": "output_text", "text": "fine"}]}
RESPONSE = {"status": "completed", "output": [{"type": "reasoning"}, MESSAGE], "usage": {}}


@pytest.fixture
def ask_responses(server, monkeypatch):
    form = Form(effort=None, max_tokens=None, responses=True)
    monkeypatch.setattr(openai, "_form", lambda *_: form)

    def ask(response):
        server.responses = [response]
        return Tried(connect("openai", server.url))

    return ask


def whole(text):
    return 200, {"content-type": "application/json"}, text


@pytest.mark.parametrize(
    "output",
    [[], [MESSAGE, 7], [{"type": "message"}], [{"type": "message", "content": [{}]}]],
    ids=["none", "unreadable", "no parts", "no text"],
)
def test_a_response_without_readable_text_is_no_empty_answer(ask_responses, output):
    ended = RESPONSE | {"output": output}
    delta = {"type": "response.output_text.delta", "delta": "fine"}
    events = sse(delta, {"type": "response.completed", "response": ended})
    for sent in (whole(json.dumps(ended)), stream(events)):
        tried = ask_responses(sent)
        assert (tried.answer, tried.error.kind, len(tried.requests)) == (None, "server", 1)


def test_a_damaged_response_gives_its_own_text_or_an_error(ask_responses):
    for seed in range(40):
        sent = damaged_json(RESPONSE, random.Random(seed)).decode(errors="replace")
        tried = ask_responses(whole(sent))
        assert isinstance(tried.error, BackendError) or f": {json.dumps(tried.answer)}" in sent
        assert len(tried.requests) == 1


def test_a_damaged_order_is_dropped_or_fit_for_the_journal(tmp_path):
    good = msgspec.to_builtins(orders.new("answer", 1, 1, {"a": [1]}))
    (folder := tmp_path / "orders").mkdir()
    for seed in range(300):
        (folder / str(seed)).write_bytes(damaged_json(good, random.Random(seed)))
    os.mkfifo(folder / "pipe")
    taken = list(orders.received(tmp_path))
    assert taken and not os.listdir(folder)
    for order in taken:
        assert order.value == plain(order.value)
        assert msgspec.json.decode(msgspec.json.encode(order), type=ev.Event) == order


def test_a_damaged_message_between_machines_is_unreadable_or_can_be_passed_on():
    tool = ev.ToolUsed(call=1, id="t", name="Read", state="failed", started=1, at=2)
    order = messages.Order(backend="claude", prompt="p", schema={"type": "object"})
    parcel = messages.Parcel(inline=b"x", pieces=("0" * 64,))
    samples = (
        messages.Job(protocol=1, call=1, order=order, files=parcel, timeout=1, idle_timeout=1),
        messages.Progress(worker="w", beats=1, earlier=(parcel,), latest=(tool,)),
        messages.Ending(answer={"a": 1}, edits=parcel),
    )
    for sample in samples:
        kind, good = type(sample), json.loads(messages.encode(sample))
        assert messages.decode(messages.encode(sample), kind) == sample
        for seed in range(200):
            with suppress(messages.Unreadable):
                messages.encode(messages.decode(damaged_json(good, random.Random(seed)), kind))
