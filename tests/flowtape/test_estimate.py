"""`run --estimate` counts calls in a dry run, and takes dollars only from earlier runs."""

import pytest

import flowtape

# How many checks follow depends on a real answer. Placeholders give one.
SCRIPT = """
phase('Find')
const found = await parallel(args.map(x => () => agent(x)))
phase('Check')
await parallel(found.flatMap(x => x === 'many' ? [1, 2, 3] : [1]).map(n => () => agent('c' + n)))
if (found.includes('many')) { phase('Rare'); await agent('rare') }
"""


def billing(dollars, answer="one"):
    return lambda task: flowtape.Reply(answer, input_tokens=10, output_tokens=1, cost_usd=dollars)


def rows(estimate):
    return [(row.phase, row.calls, row.low_usd, row.high_usd) for row in estimate.rows]


def test_without_history_it_counts_calls_invents_nothing_and_stores_nothing(cli, api):
    arguments = ("run", cli.script(SCRIPT), "--estimate", "--args", '["a", "b"]', "--detach")
    text = cli(*arguments).stdout
    assert "4 calls" in text and "no earlier run of test" in text and "$" not in text
    assert ["Find", "anthropic", "claude-haiku-4-5", "2"] in map(str.split, text.splitlines())
    assert not api.requests and not cli.store.exists()


def test_the_range_follows_the_args_and_what_real_answers_led_to(cli):
    script = cli.script(SCRIPT)
    cheap = flowtape.run(script, ["a"], backend=billing(1))
    dear = flowtape.run(script, ["a", "b"], backend=billing(2, "many"))
    estimate = flowtape.estimate(script, ["a", "b", "c", "d"])
    assert rows(estimate) == [("Find", 4, 4, 8), ("Check", 4, 4, 24), ("Rare", 0, 0, 2)]
    assert (estimate.low_usd, estimate.high_usd, estimate.complete) == (8, 34, True)
    assert estimate.runs == [dear.run_id, cheap.run_id]
    assert flowtape.estimate(script, ["a", "b"]).high_usd == dear.usage.cost_usd
    assert len(flowtape.list_runs()) == 2
    capped = flowtape.estimate(script, ["a", "b"], max_agents=1, max_cost=10)
    assert (capped.calls, capped.error) == (4, None)
    assert "--max-agents 1" in capped.notes[0] and "--max-cost 10" in capped.notes[1]


def test_a_phase_that_only_placeholders_reached_is_not_taken_for_free(cli):
    script = cli.script("if (await agent('a') !== 'one') await agent('b', { phase: 'Fix' })")
    flowtape.run(script, backend=billing(1))
    assert rows(flowtape.estimate(script))[1] == ("Fix", 1, None, None)
    flowtape.run(script, backend=billing(1, "two"))
    assert rows(flowtape.estimate(script))[1] == ("Fix", 1, 0, 1)


def test_a_resumed_run_counts_what_its_results_cost_and_new_calls_stay_unknown(cli):
    script = cli.script(SCRIPT)
    flowtape.resume(flowtape.run(script, ["a"], backend=billing(1)), backend=billing(1))
    cli.script(SCRIPT + "phase('Find'); await agent('new', { model: 'opus' })")
    estimate = flowtape.estimate(script, ["a"])
    assert rows(estimate) == [("Find", 1, 1, 1), ("Check", 1, 1, 1), ("Find", 1, None, None)]
    text = cli("run", script, "--estimate", "--args", '["a"]').stdout
    assert not estimate.complete and "about $2.00 + unknown, going by 1 earlier run" in text


def test_runs_that_say_nothing_of_the_cost_are_passed_over(cli, tmp_path, monkeypatch):
    script = cli.script(SCRIPT)
    flowtape.run(script, ["a"], backend="dry")
    flowtape.run(script, ["a"], backend=billing(1), model="small")
    flowtape.run(script, ["a"], backend=billing(1), model="large", max_agents=1)
    flowtape.run(script, ["a"], backend=billing(None), model="large")
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir(cli.home)
        other = cli.script("await agent('x')", tmp_path / "other.js")
        flowtape.run(other, backend=billing(1), model="large")
    estimate = flowtape.estimate(script, ["a"], model="large")
    assert (estimate.low_usd, estimate.high_usd, estimate.runs) == (None, None, [])
    assert estimate.notes[0].count(" 1 ") == 5


def test_a_script_that_throws_on_placeholders_is_no_whole_count(cli):
    script = cli.script("await agent('a'); if (await agent('b') !== 'one') throw Error('odd')")
    flowtape.run(script, backend=billing(1))
    done = cli("run", script, "--estimate", "--json", exit=1)
    assert "odd" in done.stderr and (done.json["calls"], done.json["high_usd"]) == (2, 2)
    with pytest.raises(flowtape.ScriptError):
        flowtape.estimate(cli.script("return ("))
