"""Whatever a backend hands over, the journal can be read, and a paid answer is kept."""

import asyncio

import pytest

import flowtape
from flowtape._recorder.backends.contract import Backend
from flowtape._recorder.context import Context
from flowtape._recorder.journal import events as ev
from flowtape.operations.running import start

REQUEST = {"call": 1, "provider": "p", "model": "m", "started": 1, "at": 2}
TOOL = {"call": 1, "id": "t", "name": "Edit", "state": "done", "started": 1, "at": 2}
TOKENS = ev.Usage(input_tokens=7)


@pytest.mark.parametrize(
    "fields",
    [
        (503, "down"),
        (None, "down"),
        ("\ud800", "down"),
        ("agent", "down \ud800"),
        ("server", "down", "soon"),
        ("server", "down", float("nan")),
        ("server", "down", -(10**400)),
    ],
    ids=lambda fields: ascii(fields)[:30],
)
def test_an_error_with_odd_fields_fails_its_call_and_no_more(cli, fields):
    def answer(task):
        raise flowtape.BackendError(*fields)

    run = flowtape.run(cli.script("return agent('a')"), backend=answer, retries=0)
    assert run.status == "degraded" and "down" in flowtape.load(run).calls[0].error.message
    assert flowtape.audit(run).ok


@pytest.mark.parametrize("answer", [10**5000, {"n": -(10**5000)}], ids=["bare", "nested"])
def test_a_number_that_no_reader_would_take_fails_its_call(cli, answer):
    run = flowtape.run(cli.script("return agent('a')"), backend=lambda task: answer)
    assert "digits" in flowtape.load(run).calls[0].error.message


@pytest.mark.parametrize(
    ("event", "tokens", "complete"),
    [
        (ev.RequestMade(**REQUEST | {"model": 5, "id": 5, "stop": {}}, usage=TOKENS), 7, True),
        (ev.RequestMade(**REQUEST | {"call": 9, "started": -1, "at": 1e3}, usage=TOKENS), 7, True),
        (ev.RequestMade(**REQUEST | {"model": "\ud800"}, usage=TOKENS), 7, True),
        (ev.RequestMade(**REQUEST, usage=ev.Usage(input_tokens=7, output_tokens=-1)), 7, False),
        (ev.RequestMade(**REQUEST, usage=ev.Usage(input_tokens=7.0, cost_usd="1")), 0, False),
        (ev.ToolUsed(**TOOL | {"id": 5, "name": None, "state": "odd", "summary": []}), 0, False),
    ],
)
def test_a_report_with_odd_fields_is_repaired(cli, event, tokens, complete):
    async def ask(task, reporter):
        reporter.record(event)
        return "paid for"

    backend = Backend(name="own", ask=ask, tools="reported", concurrency=1)
    options = start.RunOptions(settings={"backend": "own"}, connect=lambda *_: backend, warn=print)
    asyncio.run(start.run(Context.current(), cli.script("return agent('a')"), options))
    run = flowtape.load("last")
    assert run.result == "paid for"
    assert (run.usage.input_tokens, run.usage.complete) == (tokens, complete)


def test_a_negative_cost_is_unknown(cli):
    reply = flowtape.Reply("x", input_tokens=1, cost_usd=-5.0)
    run = flowtape.run(cli.script("return agent('a')"), backend=lambda task: reply)
    assert run.usage.cost_usd is None


LONG = "It began. " + "and so on " * 5000 + "It ended."


@pytest.mark.parametrize("kind", ["agent", "server", "quota"])
def test_a_long_error_is_cut_and_its_try_keeps_the_whole(cli, kind):
    def answer(task):
        raise flowtape.BackendError(kind, LONG)

    run = flowtape.run(cli.script("return agent('a')"), backend=answer, retries=0)
    summary = cli("show", "last", "--json")
    assert len(summary.stdout) < 12_000
    assert all(part in summary.stdout for part in ("It began.", "left out", "It ended."))
    assert str(cli.events(summary.json)).count(LONG) == 1
    [try_] = cli("show", "last", "1", "--json").json["tries"]
    assert try_["whole_error"] == LONG and len(try_["error"]["message"]) <= 4000
    shown = cli("show", "last", "1").stdout
    assert LONG in shown and "rejected" not in shown and "rejected" not in try_
    assert cli("replay", run.path)


def test_a_long_error_is_no_rejected_answer(cli):
    errors = [flowtape.BackendError("server", LONG)]

    def answer(task):
        if errors:
            raise errors.pop()
        return "ok"

    flowtape.run(cli.script("return agent('a')"), backend=answer, retry_delay=0.001)
    assert "were rejected" not in cli("audit", "last").stdout


@pytest.mark.parametrize("is_known", [True, False])
def test_no_cut_of_an_error_leaves_part_of_a_secret(cli, monkeypatch, is_known):
    """One that is not known yet must stay whole, for `share` to find."""
    secret = "Qq7" * 12
    if is_known:
        monkeypatch.setenv("MY_TOKEN", secret)

    def answer(task):
        raise ValueError(" " * task.call + f"{secret} " * 1000 + " " * task.call)

    run = flowtape.run(cli.script("await agent('a'); await agent('b')"), backend=answer)
    for call in flowtape.load(run).calls:
        assert "left out" in call.error.message
        assert not {"Q", "q"} & set(call.error.message.replace(secret, ""))
    assert (secret in cli("show", "last", "1").stdout) != is_known
