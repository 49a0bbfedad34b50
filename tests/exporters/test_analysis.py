"""The page's figures of time, against a simulation that knows where its barriers are."""

import heapq
import random
from collections import deque
from statistics import median_high, median_low

import pytest

from flowtape._exporters.page.analysis import analyse
from flowtape._recorder.journal import events as ev
from tests.support.journals import EPOCH, SECOND, Journal
from tests.support.staged import Stage

MS = SECOND // 1000


class Simulation:
    """Runs pipelines one after another. Each is a list of items, and an item its stages' times.

    It writes the journal, and notes what it knows by construction: the results of each pipeline,
    as (when it came, its call, how long its item ran), and the calls that led to the last one.
    """

    def __init__(self, pipelines, slots=100, one_line=False):
        self.journal, self.slots = Journal(), slots
        self.now, self.results, self.path = EPOCH, [], []
        for index, items in enumerate(pipelines):
            self.results.append(self._pipeline(items, None if one_line else 10 * index + 1))
        self.analysis = analyse(self.journal.end().attempt)

    def _pipeline(self, items, line):
        queue, running, results = deque(), [], []

        def call(item, before):
            number, after = len(self.journal.attempt.calls) + 1, self._delivered
            place = line + len(before) if line else 1
            made = ev.CallMade(call=number, prompt="", line=place, after=after, at=self.now)
            self.journal.add(made)
            queue.append((item, [*before, number]))

        for item in items:
            call(item, [])
        while queue or running:
            while queue and len(running) < self.slots:
                item, chain = queue.popleft()
                self.journal.add(ev.TryStarted(call=chain[-1], backend="claude", at=self.now))
                heapq.heappush(running, (self.now + item[len(chain) - 1] * MS, chain, item))
            self.now, chain, item = heapq.heappop(running)
            self.journal.add(ev.Answered(call=chain[-1], delivery=self._delivered + 1, at=self.now))
            if len(chain) < len(item):
                call(item, chain)
            else:
                results.append((self.now, chain[-1], sum(item) * MS))
        self.path += chain
        return results

    @property
    def _delivered(self):
        return self.journal.recording.run.last_delivery


REPORT = [[300]]


def barriers(analysis):
    return [
        (each.straggler, each.waiting, each.waited / SECOND, each.held / SECOND)
        for each in analysis.barriers
    ]


@pytest.mark.parametrize("one_line", [False, True])
@pytest.mark.parametrize(("slots", "lost"), [(2, 6300), (4, 6900)])
def test_the_straggler_of_a_pipeline_is_the_last_stage_of_its_slow_item(slots, lost, one_line):
    items = [[300, 300]] * 3 + [[1500, 6000]]
    analysis = Simulation([items, REPORT], slots, one_line).analysis
    assert [(each.straggler, each.waiting) for each in analysis.barriers] == [(8, [5, 6, 7])]
    assert (analysis.critical_path, analysis.lost_at_barriers) == ([4, 8, 9], lost * MS)
    assert Simulation([items], slots, one_line).analysis.barriers == []


@pytest.mark.parametrize(
    ("times", "slots", "stragglers", "lost"),
    [
        ([1, 3, 10], 9, [3], 7),
        ([1, 1, 10, 10], 9, [3, 4], 9),
        ([1, 10, 10], 9, [2, 3], 9),
        ([1, 10, 10, 10, 10], 9, [], 0),
        ([10] * 6, 1, [], 0),
    ],
)
def test_stragglers_are_slower_than_is_usual(times, slots, stragglers, lost):
    analysis = Simulation([[[time] for time in times], REPORT], slots).analysis
    assert (analysis.barriers[0].stragglers, analysis.lost_at_barriers) == (stragglers, lost * MS)


def test_random_schedules_give_the_figures_of_the_simulation():
    for seed in range(300):
        rng = random.Random(seed)
        pipelines = [
            [
                [rng.choice([100, 100, 3000]) + rng.randrange(200) for _ in range(stages)]
                for _ in range(rng.randint(1, 7))
            ]
            for stages in rng.choices([1, 2, 3], k=rng.randint(1, 4))
        ]
        slots = rng.choice([1, 2, 3, 100])
        ran = Simulation(pipelines, slots, one_line=seed % 3 == 0)
        expected = []
        for items, results in zip(pipelines[:-1], ran.results, strict=False):
            *others, (opened, last, _) = results
            if not others:
                continue
            times = [took for _, _, took in results]
            faster = [time for time in times if time < 0.9 * max(times)]
            usual = median_high(faster) if len(faster) >= len(times) / 3 else median_low(times)
            sooner = max(at - took + min(took, usual) for at, _, took in results)
            if slots == 100:
                # With no queue, the time held can be had by running the faster items.
                again = Simulation([[[min(sum(item), usual // MS)] for item in items]])
                assert opened - sooner == max(times) - (again.now - EPOCH), seed
            waited = sum(opened - at for at, _, _ in others)
            expected.append((last, [call for _, call, _ in others], waited, opened - sooner))
        found = ran.analysis
        assert [(b.straggler, b.waiting, b.waited, b.held) for b in found.barriers] == expected, (
            seed
        )
        assert found.lost_at_barriers == sum(held for *_, held in expected), seed
        assert found.critical_path == ran.path, seed
        assert found.critical_running + found.critical_queued == ran.now - EPOCH, seed


def test_barriers_within_items_are_told_from_the_one_after_them(tmp_path):
    script = tmp_path / "flow.js"
    script.write_text(
        """export const meta = { name: 'flow', description: 'Votes' }
        await pipeline(['fast', 'slow'],
          item => agent(`find ${item}`),
          (_, item) => parallel([1, 2].map(n => () => agent(`vote ${n} ${item}`))),
          (_, item) => agent(`judge ${item}`))
        await agent('report')"""
    )
    stage = Stage()
    stage.seconds = lambda prompt: 0.2 if prompt == "find slow" else 0
    stage.run(script)
    names = {call.number: call.prompt for call in stage.latest.calls}
    found = [
        (names[each.straggler], [names[call] for call in each.waiting])
        for each in analyse(stage.latest).barriers
    ]
    assert found == [
        ("vote 2 fast", ["vote 1 fast"]),
        ("vote 2 slow", ["vote 1 slow"]),
        ("judge slow", ["judge fast"]),
    ]
    stage.resume(rerun=["judge slow"])
    analysis = analyse(stage.latest)
    assert [call.state for call in stage.latest.calls].count("reused") >= 7
    assert (analysis.barriers, analysis.lost_at_barriers) == ([], 0)


def test_results_wait_on_where_nothing_follows_their_own_fork():
    journal = Journal()
    branch, slow = journal.call("branch"), journal.call("slow", phase="Other")
    journal.answer(branch, 1)
    first, second = journal.call("vote", phase="Vote"), journal.call("vote", phase="Vote")
    for call, seconds in ((first, 2), (second, 5), (slow, 9)):
        journal.answer(call, seconds)
    journal.answer(journal.call("report", phase="Report"), 10)
    assert barriers(analyse(journal.end().attempt)) == [(slow, [first, second], 7 + 4, 4)]


def test_a_live_critical_path_ends_at_the_running_call():
    journal = Journal()
    first, other = journal.call("first"), journal.call("other")
    journal.answer(first, 1)
    running = journal.call("running")
    journal.answer(other, 2)
    journal.call("queued", start=False)
    analysis = analyse(journal.attempt, now=EPOCH + 60 * SECOND)
    assert (analysis.critical_path, analysis.critical_running) == ([first, running], 60 * SECOND)
    assert analyse(journal.attempt).critical_path == [first, running]


def test_the_critical_path_passes_through_timers():
    journal = Journal()
    journal.answer(journal.call("before"), 1)
    journal.add(
        ev.TimerSet(timer=1, ms=1000, after=1, at=EPOCH + SECOND),
        ev.TimerFired(timer=1, delivery=2, at=EPOCH + 2 * SECOND),
    )
    journal.call("queued", start=False)
    journal.add(ev.TryStarted(call=2, backend="claude", at=EPOCH + 5 * SECOND))
    analysis = analyse(journal.attempt)
    assert (analysis.critical_path, analysis.critical_queued) == ([1, 2], 3 * SECOND)
