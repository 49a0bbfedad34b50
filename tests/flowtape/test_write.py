"""`write`, with a function or the mock API as the model."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

import flowtape
from flowtape.cli.main import group
from flowtape.operations.scripts.write_review import script_in
from tests.support.cli import META

GOOD = META + "phase('Ask')\nreturn await parallel([() => agent('a'), () => agent('b')])\n"
LARGE = META + "return await parallel([1, 2, 3, 4, 5].map(n => () => agent(`${n}`)))\n"
THROWS = META + "return (await agent('a')).no.such\n"


class Model:
    """Gives these answers in turn, and then the last one for ever."""

    def __init__(self, *answers):
        self.answers, self.prompts = answers, []

    def __call__(self, task):
        self.prompts.append(task.prompt)
        return self.answers[min(len(self.prompts), len(self.answers)) - 1]


def command(*arguments, exit=0):
    done = CliRunner().invoke(group, ["write", *arguments], catch_exceptions=False)
    assert done.exit_code == exit, done.output
    return done


def test_a_broken_script_is_repaired_from_the_check_and_the_dry_run(cli):
    model = Model(META + "return Date.now(\n", THROWS, f"Here it is:\n```js\n{GOOD}```\nEnjoy.")
    written = flowtape.write(
        "Ask twice", output="new/a.js", backend=model, permission_mode="acceptEdits", args={"x": 1}
    )
    assert (written.ok, written.rounds, written.calls) == (True, 3, 2)
    assert [(row.phase, row.calls) for row in written.phases] == [("Ask", 2)]
    assert (cli.project / "new/a.js").read_text() == written.script == GOOD
    first, second, third = model.prompts
    for told in ("`pipeline(items, ...stages)`", "fewer than 15", '{"x":1}', "Ask twice"):
        assert told in first
    assert "Which tool" not in first
    assert "workflow.js:" in second.partition("Date.now(\n")[2]
    assert "In the dry run: workflow.js:2:" in third.partition(THROWS)[2]

    (run,) = flowtape.list_runs()
    assert (run.run_id, run.status) == (written.run_id, "completed")
    assert flowtape.replay(run.run_id).identical
    journal = Path(run.path, "journal.jsonl").read_text()
    assert "acceptEdits" not in journal


def test_a_model_that_never_writes_a_good_script_leaves_none(cli, api):
    done = command("Do it", "-o", "a.js", "--run", exit=1)
    assert (done.stdout, os.listdir(cli.project), len(api.requests)) == ("", [], 4)
    assert "No script passed in 4 rounds" in done.stderr
    assert [run.status for run in flowtape.list_runs()] == ["failed"]


def test_nothing_runs_unless_it_is_asked_for(cli):
    cli.write("answer", GOOD)
    model = ("--backend", "command", "--command", "sh -c 'echo >> asked; cat answer'")
    done = command("Do it", *model)
    assert (done.stdout, (cli.project / "asked").read_text()) == (GOOD, "\n")
    assert "it makes 2 calls" in done.stderr
    run = json.loads(command("Do it", *model, "--run", "--json").stdout)
    assert (run["name"], run["calls"]["live"]) == ("test", 2)


def test_the_dry_run_spends_asks_and_runs_nothing(cli, api):
    commit = "git -c user.name=t -c user.email=t@example.com commit -q --allow-empty -m c"
    subprocess.run(f"git init -q && {commit}", shell=True, check=True)
    calls = "".join(
        f"await agent('touch ran', {{backend: '{name}'}})\n"
        for name in ("anthropic", "command", "exec", "human")
    )
    cli.script(calls, "child.js")
    cli.write("child.py", "meta = {'name': 'p', 'description': 'd'}\nopen('ran', 'w')\n")
    script = f"""{META}{calls}await agent('a', {{isolation: 'worktree'}})
        await workflow({{scriptPath: 'child.js'}})
        try {{ await workflow({{scriptPath: 'child.py'}}) }} catch {{}}"""
    written = flowtape.write("Do it", backend=Model(script), command="touch ran")
    assert (written.ok, written.calls, api.requests) == (True, 9, [])
    assert not (cli.project / "ran").exists()
    assert not (cli.store / "worktrees").exists()


@pytest.mark.parametrize(("later", "rounds", "calls"), [(GOOD, 2, 2), (LARGE, 2, 5), ("?", 4, 5)])
def test_a_script_over_the_size_gets_one_more_round_and_is_never_lost(later, rounds, calls):
    model = Model(LARGE, later)
    written = flowtape.write("Do it", size="small", backend=model)
    assert (written.status, written.rounds, written.calls) == ("completed", rounds, calls)
    assert "makes 5 calls" in model.prompts[1]
    assert bool(written.warnings) == (calls == 5)


def test_a_cap_holds_for_all_rounds_together(api):
    written = json.loads(command("Do it", "--max-agents", "2", "--json", exit=4).stdout)
    assert (written["ok"], written["status"], len(api.requests)) == (False, "paused", 2)


@pytest.mark.parametrize(
    ("cap", "value", "requests"),
    [
        ("max_tokens", 1000, 1),
        ("max_agents", 2, 2),
        ("max_tokens", 2000, 2),
        ("max_cost", 0.0006, 2),
    ],
)
def test_a_cap_covers_the_writing_and_the_run(cli, api, monkeypatch, cap, value, requests):
    monkeypatch.setattr(
        "flowtape.operations.scripts.write_review.script_in",
        lambda _: f"{META}await agent('a'); await agent('b')",
    )
    cli.write("flowtape.toml", f"{cap} = {value}")
    command("Do it", "--run", "-o", "a.js", "--model", "claude-haiku-4-5", exit=4)
    assert len(api.requests) == requests and (cli.project / "a.js").exists()


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((" ",), "empty"),
        (("x", "-o", "mine.js"), "exists already"),
        (("x", "-o", "mine.js/a.js"), "Cannot write"),
        (("x", "-o", "a.py"), "JavaScript"),
        (("x", "--backend", "dry"), "no model"),
        (("x", "--detach"), "Add --run"),
    ],
)
def test_a_bad_request_is_refused_before_anything_is_spent(cli, api, arguments, error):
    cli.write("mine.js", "mine")
    assert error in command(*arguments, exit=2).stderr
    assert (api.requests, flowtape.list_runs()) == ([], [])


FENCED = META + "return await agent(`Fix:\n```\ncode\n```\n`.trim())\n".replace("```", "~~~")


@pytest.mark.parametrize(
    ("answer", "script"),
    [
        (f"// A note\n{GOOD}".replace("\n", "\r\n"), f"// A note\n{GOOD}"),
        (f"Here is the script you asked for.\n\n{GOOD}", GOOD),
        (f"```sh\nls\n```\nThen:\n```javascript\n{GOOD}```\n```sh\nflowtape run\n```", GOOD),
        (f"~~~js\n{FENCED}~~~\n", FENCED),
        (FENCED, FENCED),
    ],
)
def test_the_script_is_found_among_other_words(answer, script):
    assert script_in(answer) == script
