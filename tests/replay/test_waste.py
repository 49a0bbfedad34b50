"""The waste that an audit reports, in dollars that are worked out by hand."""

import random
from pathlib import Path

import pytest
from msgspec.structs import replace

import flowtape
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.prices import cost
from flowtape._recorder.settings import Price
from flowtape._replay.audit.waste import waste
from tests.support.journals import EPOCH, SECOND, Journal
from tests.support.recordings import open_run
from tests.support.staged import Stage

# A million tokens cost $1 as input, $1.25 to write to the cache and $0.10 to read from it.
PRICES = {"m": Price(input=1, output=5, cache_read=0.1, cache_write=1.25)}
M = 1_000_000
RECORDINGS = Path(__file__).with_name("claude") / "recordings"


class Billed(Journal):
    def __init__(self, priced=True):
        self.prices = PRICES if priced else {}
        super().__init__(prices=self.prices)

    def request(self, call, seconds=0, *, fresh=0, read=0, write=0, hour=False):
        usage = ev.Usage(
            input_tokens=fresh + read + write,
            cache_read_tokens=read,
            cache_write_tokens=write,
            cache_write_1h_tokens=write * hour,
        )
        at = EPOCH + seconds * SECOND
        request = ev.RequestMade(call=call, provider="", model="m", usage=usage, started=at, at=at)
        self.add(replace(request, usage=replace(usage, cost_usd=cost(request, self.prices))))

    def asks(self, *requests):
        """Make and answer a call. Each request is its time and its counts."""
        call = self.call("ask")
        for seconds, counts in requests:
            self.request(call, seconds, **counts)
        self.answer(call, seconds)
        return self

    def found(self):
        return found(self.end().recording.run)


def found(run):
    return [(each.code, each.cost_usd, [ref.call for ref in each.calls]) for each in waste(run)]


WRITE, READ = {"write": M}, {"read": M}


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ([[(0, WRITE)]], [("cache-unread", 0.25, [1])]),
        ([[(0, WRITE)], [(1, WRITE)]], [("cache-unread", 0.5, [1, 2])]),
        ([[(0, WRITE)], [(1, READ)]], []),
        # The second call reads only what it wrote itself, and its last write cannot be helped.
        ([[(0, WRITE)], [(1, WRITE), (2, READ | {"write": 9 * M})]], [("cache-unread", 0.25, [1])]),
        ([[(0, WRITE), (400, {"write": M + 9}), (401, READ)]], [("cache-expired", 1.15, [1])]),
        ([[(0, WRITE)], [(400, WRITE)]], [("cache-expired", 1.15, [2])]),
        (
            [[(0, WRITE)], [(1, READ)], [(400, WRITE)], [(401, READ)]],
            [("cache-expired", 1.15, [3])],
        ),
        # OpenAI reports reads alone.
        ([[(0, READ), (400, {"fresh": M})]], [("cache-expired", 0.9, [1])]),
        # A hit after a long wait, a miss within the hour, and a conversation that was compacted.
        ([[(0, WRITE), (400, READ)]], []),
        ([[(0, WRITE | {"hour": True}), (400, WRITE), (401, READ)]], []),
        ([[(0, WRITE), (1, READ), (400, {"write": M // 2})]], []),
    ],
)
def test_the_cache(calls, expected):
    journal = Billed()
    for requests in calls:
        journal.asks(*requests)
    assert journal.found() == expected


def test_a_cache_may_yet_be_read_while_the_run_goes_on():
    assert found(Billed().asks((0, WRITE)).recording.run) == []


@pytest.mark.parametrize(
    ("dollars", "expected"),
    [
        ([1] * 8 + [20, 30], [("costly-calls", 50, [10, 9])]),
        ([1] * 9 + [30], [("costly-calls", 30, [10])]),
        ([1] * 9 + [8], []),
        ([1] * 10, []),
        ([1, 30], []),
    ],
)
def test_the_few_calls_that_hold_most_of_the_cost(dollars, expected):
    journal = Billed()
    for each in dollars:
        journal.asks((0, {"fresh": each * M}))
    assert journal.found() == expected


def test_the_call_that_writes_a_shared_prefix_is_no_costly_one():
    journal = Billed()
    journal.asks((0, WRITE))
    for _ in range(5):
        journal.asks((1, {"read": WRITE["write"]}))
    assert journal.found() == []


def test_retries_and_unawaited_calls_that_changed_no_file():
    journal = Billed()
    schema = ev.SchemaStored(id="s", schema={})
    journal.add(schema, ev.CallMade(call=1, prompt="Count", options={"schema": schema.id}))
    for rejected in (True, True, False):
        journal.add(ev.TryStarted(call=1, backend="claude", at=EPOCH))
        journal.request(1, fresh=M)
        if rejected:
            journal.add(ev.TryFailed(call=1, error=ev.Failure(kind="schema", message=""), at=EPOCH))
    journal.answer(1)
    journal.request(journal.call("forgotten"), write=4 * M)
    journal.request(journal.call("edits", tools="unknown"), fresh=M)
    assert journal.found() == [("unused-result", 5, [2]), ("schema-retry", 2, [1])]


def test_audit_prints_waste_with_a_price_that_was_set_since(cli):
    stage = Stage()
    stage.run(cli.script("await agent('Long'); return 1"))
    journal = Billed(priced=False)
    usage = ev.Usage(input_tokens=M, cache_write_tokens=M)
    journal.recording = Recording.of(
        [
            replace(each, model="m", usage=usage) if type(each) is ev.RequestMade else each
            for each in stage.recording.events
        ],
        Path("copy"),
    )
    folder = journal.save(cli, cli.project / "copy")
    assert "waste cache-unread, 1,000,000 tokens: 1 call" in cli("audit", folder).stdout
    cli.write("flowtape.toml", "[prices.m]\ninput = 1\noutput = 5\ncache_write = 1.25\n")
    line = cli("audit", folder).stdout.splitlines()[-1]
    assert line.startswith("waste cache-unread, $0.2500: ") and line.endswith("call 1 (Long).")
    (entry,) = cli("audit", folder, "--json").json["waste"]
    assert (entry["cost_usd"], entry["calls"]) == (0.25, [{"attempt": 1, "call": 1}])
    assert flowtape.audit(folder).waste[0].cost_usd == 0.25


@pytest.mark.parametrize(("again", "expected"), [("B", []), ("C", [("unused-result", 0.25, [2])])])
def test_a_result_that_a_cut_off_attempt_left_is_unused_unless_it_is_reused(cli, again, expected):
    stage = Stage()
    script = cli.script("await agent('A'); return await parallel(args.map(p => () => agent(p)))")
    stage.run(script, ["B", "Never"], concurrency=1, max_agents=2)
    assert [call.state for call in stage.latest.calls] == ["done", "done", "cancelled"]
    assert stage.recording.status == "paused" and found(stage.recording.run) == []
    stage.resume([again], max_agents=9)
    assert found(stage.recording.run) == expected


def test_no_dollar_is_counted_twice():
    for seed in range(100):
        rng, journal = random.Random(seed), Billed()
        for _ in range(rng.randint(1, 12)):
            call = journal.call("any")
            size = M * rng.choice([1, 1, 1, 1, 50])
            for _ in range(rng.randint(1, 3)):
                kind = rng.choice(["fresh", "read", "write"])
                journal.request(call, rng.randrange(2000), **{kind: size})
            if rng.random() < 0.7:
                journal.answer(call)
        run = journal.end().recording.run
        dollars = [each.cost_usd for each in waste(run)]
        assert dollars == sorted(dollars, reverse=True) and all(dollars), seed
        named = {ref for each in waste(run) for ref in each.calls}
        assert sum(dollars) <= sum(run.call(ref).usage.cost_usd for ref in named) + 1e-6, seed


@pytest.mark.parametrize(("name", "requests"), [("schema", 2), ("failure", 4)])
def test_claude_codes_own_schema_retries_are_found(name, requests):
    run = open_run(RECORDINGS / name).run
    (entry,) = waste(run)
    retries = run.call(entry.calls[0]).requests[1:]
    assert (entry.code, len(retries)) == ("schema-retry", requests)
    assert entry.cost_usd == pytest.approx(sum(each.usage.cost_usd for each in retries))
