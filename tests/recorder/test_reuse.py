"""Which calls a resume runs, and the reason that an audit gives for each."""

import asyncio
import time
from hashlib import sha256
from selectors import DefaultSelector

import msgspec
import pytest

from flowtape._recorder.engine.scheduler import Scheduler
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.recording import Recording
from tests.support.languages import JAVASCRIPT, PYTHON, each_language
from tests.support.recordings import audit, replay
from tests.support.staged import Stage

SLEEP = "const sleep = (ms, value) => new Promise(wake => setTimeout(() => wake(value), ms))\n"


@pytest.fixture
def virtual_time(monkeypatch):
    """Time passes only while a run waits for its calls and timers, and then at once.

    It stands still while a thread works, or a snapshot of the files could outlast any timeout.
    """
    select, until_ready = DefaultSelector.select, Scheduler._until_ready
    run_in_executor = asyncio.BaseEventLoop.run_in_executor
    moment, is_waiting, in_threads = time.monotonic(), False, set()

    def skipping(selector, timeout):
        nonlocal moment
        if in_threads or not is_waiting:
            return select(selector, timeout)
        # A little more, or rounding could leave a timer just short of due for ever.
        moment += timeout + 1e-6
        return select(selector, 0)

    async def waiting(scheduler, context):
        nonlocal is_waiting
        is_waiting = True
        await until_ready(scheduler, context)
        is_waiting = False

    def tracked(*args):
        in_threads.add(work := run_in_executor(*args))
        work.add_done_callback(in_threads.remove)
        return work

    monkeypatch.setattr(asyncio.BaseEventLoop, "run_in_executor", tracked)
    monkeypatch.setattr(time, "monotonic", lambda: moment)
    monkeypatch.setattr(DefaultSelector, "select", skipping)
    monkeypatch.setattr(Scheduler, "_until_ready", waiting)


def prompts(number, verb="read"):
    return [f"{verb} part {index} of the report" for index in range(1, number + 1)]


def edited(items, number):
    return [item + " twice" * (index == number) for index, item in enumerate(items, 1)]


def live_reasons(stage):
    report = audit(stage.recording)
    assert report.ok
    latest = (each for each in report.calls if each.attempt == stage.latest.number)
    return {each.call: each.reason for each in latest if each.decision == "live"}


@each_language
def test_in_a_flat_parallel_only_the_edited_or_inserted_call_runs(cli, language):
    stage, items = Stage("unknown"), prompts(40, "write")
    assert stage.run(language.write(cli, "parallel"), items) == items
    first = stage.latest.result

    assert stage.resume() == []
    assert stage.latest.result == first

    items = edited(items, 4)
    assert stage.resume(items) == [items[3]]
    assert live_reasons(stage) == {4: "prompt-changed"}
    second = stage.latest.result
    assert second[:3] + second[4:] == first[:3] + first[4:]

    assert stage.resume(["write the preface", *items]) == ["write the preface"]
    assert live_reasons(stage) == {1: "new"}
    assert stage.latest.result[1:] == second
    assert audit(stage.recording).paid_twice == 0


@each_language
@pytest.mark.parametrize(
    ("tools", "verb", "reuse", "live"),
    [
        ("none", "write", "safe", 1),
        ("reported", "read", "safe", 1),
        ("reported", "write", "safe", 9),
        ("unknown", "read", "safe", 9),
        ("reported", "write", "content", 1),
    ],
)
def test_in_a_sequence_an_edit_reruns_what_follows_only_if_it_may_have_written(
    cli, language, tools, verb, reuse, live
):
    stage, items = Stage(tools), prompts(12, verb)
    stage.run(language.write(cli, "sequence"), items)
    items = edited(items, 4)
    assert stage.resume(items, reuse=reuse) == items[3 : 3 + live]
    followers = dict.fromkeys(range(5, 4 + live), "follows-writer")
    assert live_reasons(stage) == {4: "prompt-changed", **followers}
    assert audit(stage.recording).paid_twice == live - 1


@each_language
def test_a_pipeline_that_finished_out_of_order_resumes_and_replays_in_that_order(cli, language):
    stage = Stage("unknown")
    stage.seconds = lambda prompt: {"slow": 2, "middling": 1}.get(prompt, 0)
    stage.run(language.write(cli, "race"), ["slow", "middling", "quick"])
    first = stage.latest.result
    assert first["order"] == ["quick", "middling", "slow"]

    assert stage.resume() == []
    assert stage.latest.result == first
    for attempt in (1, 2):
        replayed = asyncio.run(replay(stage.recording.run, number=attempt))
        assert (replayed.identical, replayed.result) == (True, first)


def test_only_the_failed_calls_of_a_fan_out_run_again(cli):
    stage, items = Stage("unknown"), prompts(102)
    stage.fails = [items[3], items[59]].__contains__
    stage.run(JAVASCRIPT.write(cli, "parallel"), items)
    assert stage.recording.status == "degraded"

    stage.fails = lambda prompt: False
    assert stage.resume() == [items[3], items[59]]
    assert live_reasons(stage) == {4: "failed-before", 60: "failed-before"}
    assert (stage.recording.status, audit(stage.recording).paid_twice) == ("completed", 0)


def test_equal_votes_keep_their_own_results(cli):
    stage, outcomes = Stage("unknown"), iter([False, True, False, False, False])
    stage.fails = lambda prompt: next(outcomes)
    stage.run(JAVASCRIPT.write(cli, "parallel"), ["vote"] * 3)
    first, failed, third = stage.latest.result
    assert failed is None

    assert stage.resume(["vote"] * 4) == ["vote"] * 2
    assert stage.latest.result[::2] == [first, third]
    assert len(set(stage.latest.result)) == 4
    assert live_reasons(stage) == {2: "failed-before", 4: "new"}
    assert audit(stage.recording).paid_twice == 0


def test_a_revert_gets_its_old_result_back_unless_files_were_written_since(cli):
    script = JAVASCRIPT.write(cli, "sequence")
    for verb, live in (("read", []), ("write", ["write one", "read the tests"])):
        stage = Stage("reported")
        stage.run(script, [f"{verb} one", "read the tests"])
        stage.resume([f"{verb} two", "read the tests"])
        assert stage.resume([f"{verb} one", "read the tests"]) == live
    assert live_reasons(stage) == {1: "follows-writer", 2: "follows-writer"}


def test_a_writer_that_fails_still_makes_later_results_stale(cli):
    stage = Stage("reported")
    stage.run(JAVASCRIPT.write(cli, "sequence"), ["read the tests"])
    stage.fails = "write a fix".__eq__
    assert stage.resume(["write a fix", "read the tests"]) == ["write a fix", "read the tests"]


def test_labels_phases_timeouts_and_settings_are_not_in_the_key_but_other_options_are(cli):
    stage = Stage()
    script = cli.script("return await agent('Look', args)")
    schema = {"type": "string"}
    stage.run(script, {"label": "a", "disallowedTools": ["Bash", "Edit"]})
    same = {"label": "b", "phase": "p", "timeoutMs": 9000, "disallowedTools": ["Edit", "Bash"]}
    assert stage.resume(same, model="another") == []
    for options in ({"model": "opus"}, {"effort": "high"}, {"schema": schema}):
        stage.resume(same | options)
        assert live_reasons(stage) == {1: "option-changed"}


def test_a_key_is_the_documented_hash(cli):
    stage, options = Stage(), {"schema": {"type": "string", "maxLength": 20.0}, "model": "haiku"}
    stage.run(cli.script("return await agent('Say hé', args)"), options)
    schema = sha256(b'{"maxLength":20,"type":"string"}').hexdigest()
    asked = f'["Say hé",{{"model":"haiku","schema":"{schema}"}}]'
    assert stage.latest.calls[0].made.key == f"k1:{sha256(asked.encode()).hexdigest()}"


def test_a_parent_and_a_child_that_send_the_same_prompt_keep_their_own_results(cli):
    stage = Stage("unknown")
    cli.script("return [await agent('Look'), await agent('Close')]", "child.js")
    body = "return await Promise.all([workflow({ scriptPath: 'child.js' }), agent('Look')])"
    stage.run(cli.script(body))
    (inner, _), outer = first = stage.latest.result
    assert inner != outer

    assert stage.resume() == []
    assert stage.latest.result == first

    cli.script("return [await agent('Look'), await agent('Close well')]", "child.js")
    assert stage.resume() == ["Close well"]
    assert (stage.latest.result[0][0], stage.latest.result[1]) == (inner, outer)

    (cli.project / "child.js").unlink()
    assert stage.resume() == []


def test_a_wait_that_was_served_is_not_served_again(cli):
    stage = Stage("unknown")
    stage.run(cli.script(SLEEP + "await sleep(50); return await agent(args)"), "One")
    first = stage.latest.deliveries[0].delivery
    assert stage.resume("Two") == ["Two"]
    assert stage.latest.deliveries[0].delivery == first


@pytest.mark.parametrize("number", [1, 2])
@pytest.mark.usefixtures("virtual_time")
def test_a_timeout_that_lost_its_race_does_not_beat_the_edited_call(cli, number):
    stage, items = Stage(), ["One", "Two"]
    stage.seconds = lambda prompt: 3.1 if prompt == "Linger" else 0.01
    body = """
        const both = async () => [await agent(args[0]), await agent(args[1])]
        const won = await Promise.race([both(), sleep(3000, 'late')])
        await agent('Linger')
        return won"""
    stage.run(cli.script(SLEEP + body), items)
    items = edited(items, number)
    assert stage.resume(items) == [items[number - 1]]
    assert stage.latest.result != "late"


@pytest.mark.parametrize("seconds", [4, 60], ids=["finished later", "never finished"])
@pytest.mark.parametrize("rerun", ["1", "2"])
@pytest.mark.usefixtures("virtual_time")
def test_a_timeout_that_won_runs_again_with_rerun_of_what_it_beat(cli, seconds, rerun):
    stage = Stage()
    stage.seconds = {"First": 0.01, "Slow": seconds, "Linger": 2}.get
    body = """
        const both = async () => [await agent('First'), await agent('Slow')]
        const won = await Promise.race([both(), sleep(3000, 'late')])
        await agent('Linger')
        return won"""
    stage.run(cli.script(SLEEP + body))
    assert stage.resume() == [] and stage.latest.result == "late"
    assert "Linger" in stage.resume(rerun=["3"]) and stage.latest.result == "late"

    stage.seconds = lambda prompt: 0.01
    stage.resume(rerun=[rerun])
    assert stage.latest.result != "late"
    assert stage.resume() == [] and stage.latest.result != "late"


@pytest.mark.usefixtures("virtual_time")
def test_a_timeout_that_won_holds_until_its_call_is_edited(cli):
    stage = Stage()
    stage.seconds = lambda prompt: 60 if prompt == "Slow" else 0.01
    stage.run(cli.script(SLEEP + "return Promise.race([agent(args), sleep(3000, 'late')])"), "Slow")
    assert stage.latest.result == "late"

    assert stage.resume() == []
    assert stage.latest.result == "late"

    assert stage.resume("Quick") == ["Quick"]
    assert stage.latest.result.startswith("answer")


@pytest.mark.parametrize("seconds", [4, 60], ids=["finished later", "never finished"])
@pytest.mark.parametrize("number", [1, 2, 3])
@pytest.mark.usefixtures("virtual_time")
def test_a_timeout_that_won_runs_again_with_an_edit_of_what_it_beat(cli, seconds, number):
    stage, items = Stage(), ["First", "Slow", "Linger"]
    stage.seconds = {"First": 0.01, "Slow": seconds, "Linger": 2}.get
    body = """
        const both = async () => [await agent(args[0]), await agent(args[1])]
        const won = await Promise.race([both(), sleep(3000, 'late')])
        await agent(args[2])
        return won"""
    stage.run(cli.script(SLEEP + body), items)
    assert stage.latest.result == "late"

    stage.seconds = lambda prompt: 0.01
    stage.resume(edited(items, number))
    result = stage.latest.result
    assert (result == "late") == (number == 3)
    assert stage.resume() == [] and stage.latest.result == result


@pytest.mark.parametrize("seconds", [0.01, 5], ids=["before the sleeps", "across the sleeps"])
@pytest.mark.usefixtures("virtual_time")
def test_an_edit_spares_branches_that_sleep_in_a_script_with_timeouts(cli, seconds):
    stage, items = Stage("reported"), ["write a", "write b", "write c"]
    stage.seconds = lambda prompt: seconds
    body = """
        return parallel(args.map((prompt, index) => async () => {
          if (index) await sleep(index * 1000)
          return Promise.race([agent(prompt), sleep(60000, 'late')])
        }))"""
    stage.run(cli.script(SLEEP + body), items)
    items = edited(items, 1)
    assert stage.resume(items) == items[:1]


@pytest.mark.parametrize(
    "race",
    [
        "asyncio.wait_for(agent(args[0]), 3)",
        "asyncio.wait([asyncio.ensure_future(agent(args[0]))], timeout=3)",
    ],
)
@pytest.mark.usefixtures("virtual_time")
def test_asyncios_timeouts_run_again_with_an_edit_of_what_they_beat(cli, race):
    stage = Stage()
    stage.seconds = {"Slow": 4, "Linger": 2}.get
    body = f"""
        import asyncio
        try:
            done = await {race}
        except TimeoutError:
            done = [None]
        await agent('Linger')
        return bool(list(done)[0])"""
    stage.run(cli.write("flow.py", PYTHON.opening + body), ["Slow"])
    assert stage.resume() == [] and stage.latest.result is False
    stage.seconds = lambda prompt: 0.01
    assert stage.resume(["Quick"]) == ["Quick"] and stage.latest.result is True


@pytest.mark.usefixtures("virtual_time")
def test_a_journal_whose_causes_form_a_circle_can_still_be_planned(cli):
    stage = Stage()
    stage.seconds = {"Slow": 4, "Linger": 2}.get
    body = "await Promise.race([agent('Slow'), sleep(3000)]); return agent('Linger')"
    stage.run(cli.script(SLEEP + body))
    events = [msgspec.structs.replace(each) for each in stage.recording.events]
    slow, linger = (each for each in events if type(each) is ev.CallMade)
    slow.after = linger.after = stage.latest.calls[1].answer.delivery
    next(each for each in events if type(each) is ev.TimerFired).timer = 7
    (cli.project / "odd").mkdir()
    journal = cli.project / "odd" / "journal.jsonl"
    journal.write_bytes(b"\n".join([*Recording.of(events, journal.parent).lines(), b""]))
    cli("resume", journal, "--plan", "--backend", "dry", "--rerun", "1")


def test_a_rerun_replaces_one_result_for_good(cli):
    stage, items = Stage("reported"), ["read a", "write b", "read c"]
    stage.run(JAVASCRIPT.write(cli, "sequence"), items)
    assert stage.resume(rerun=["1"]) == ["read a"]
    assert live_reasons(stage) == {1: "rerun"}

    assert stage.resume(rerun=["write b"]) == ["write b", "read c"]
    assert live_reasons(stage) == {2: "rerun", 3: "follows-writer"}
    last = stage.latest.result

    assert stage.resume(reuse="content") == []
    assert stage.latest.result == last
