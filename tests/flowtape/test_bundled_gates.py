"""The bundled workflows in which a gate sends work back."""

import subprocess
from pathlib import Path

import pytest

import flowtape
from tests.support.played import BLOCKED, FAILS, THROWS, Played, exits

PASS, FAIL = {"verdict": "pass", "reasons": "Fine"}, {"verdict": "fail", "reasons": "Off by one"}
METRIC = {"name": "hits_total", "kind": "counter", "labels": ["code"], "source": "a.py:1"}
SURVEYS = {
    "find the behaviour": {"facts": ["It counts hits_total"]},
    "find the metrics": {"metrics": [METRIC], "gaps": []},
    "find the *": {"conventions": "Like the others"},
}
REPRODUCTION = {"expected": "test_a fails", "command": "pytest test_a.py"}
DIAGNOSIS = {"reproduces": True, "cause": "a.py:1 subtracts", "fix": "Add"}
GATES = {"command *": exits(0), "judge *": PASS, "*": lambda label: f"made in {label}"}


@pytest.mark.parametrize(
    ("answers", "budget", "ending"),
    [
        ({"check 2": exits(0, a="2")}, None, ("green", "passed", 2)),
        ({}, None, ("red", "maxRounds", 3)),
        ({"check 2": exits(1, a="check 1")}, None, ("red", "no change", 2)),
        ({"check ?": exits(1) | {"changes": None}}, None, ("red", "maxRounds", 3)),
        ({}, 2, ("red", "budget", 2)),
        ({"check 0": exits(0)}, 0, ("incomplete", "budget", 0)),
        ({"check 0": FAILS}, None, ("incomplete", "failure", 0)),
        ({"check 0": "A model says that it passed"}, None, ("incomplete", "failure", 0)),
        ({"check 1": FAILS}, None, ("incomplete", "failure", 1)),
        ({"check ?": exits(0), "work 1": "BLOCKED: no"}, None, ("incomplete", "failure", 1)),
    ],
)
def test_until_green_is_green_only_if_the_command_says_so(answers, budget, ending):
    usual = {
        "check *": lambda label: exits(1, f"output of {label}", a=label),
        "work *": "It passes",
    }
    args = {"task": "Do", "check": "pytest", "maxRounds": 3}
    run = Played("until-green", args, answers | usual, budget)

    assert (run.result["verdict"], run.result["stopped"], run.result["rounds"]) == ending
    if not answers:
        assert "output of check 1" in run.calls["work 2"].prompt


def test_until_green_asks_no_agent_if_there_is_nothing_to_do():
    run = Played("until-green", "pytest", {"check 0": exits(0)})
    assert (run.result["verdict"], run.agents) == ("green", [])


def test_until_green_sends_back_both_ends_of_the_first_check_that_fails():
    answers = {"check 0.2": exits(1, f"first{'.' * 99999}last"), "check *": exits(0), "*": "Done"}
    run = Played("until-green", {"check": ["a", "b", "c"]}, answers)
    assert [call.prompt for call in run.calls.values() if len(call.prompt) == 1] == [*"ababc"]
    prompt = run.calls["work 1"].prompt
    assert "first." in prompt and ".last" in prompt and len(prompt) < 14000


def test_until_green_knows_tests_by_their_usual_names():
    tests = ["test_a.py", "a_test.go", "a.spec.ts", "tests/data.json", "__tests__/a.js"]
    tests += ["src/FooTest.java", "conftest.py", "jest.config.js", "a.snap", "bin/verify"]
    others = ["latest.py", "src/contest.js", "inspect.c", "Attestation.java"]
    changes = [{"path": path, "status": "removed", "version": None} for path in tests + others]
    answers = {"check 0": exits(1), "check 1": exits(0) | {"changes": changes}, "*": "Done"}
    assert Played("until-green", "./bin/verify", answers).result["changedTests"] == sorted(tests)
    for check, is_test in ("uv run python3 latest.py", True), ("mypy latest.py", False):
        found = Played("until-green", check, answers).result["changedTests"]
        assert ("latest.py" in found) == is_test


def test_until_green_learns_from_the_files_what_changed_and_resumes_without_paying_again(cli):
    cli.write("check.sh", "echo ran >> log; grep right answer")
    cli.write("answer", "wrong")
    subprocess.run(["git", "init", "-q"], check=True)
    edits = [("answer", "nearly"), ("check.sh", "true")]

    def agent(task):
        name, text = edits.pop(0)
        Path(task.cwd, name).write_text(text)
        return "I changed no test."

    options = {"backend": agent, "allow_exec": "sh check.sh"}
    paused = flowtape.run("until-green", "sh check.sh", max_agents=1, **options)
    run = flowtape.resume(paused, max_agents=9, **options)

    assert (paused.status, run.result["verdict"]) == ("paused", "green")
    assert [each["changed"] for each in run.result["history"]] == [["answer"], ["check.sh"]]
    assert run.result["changedTests"] == ["check.sh"]
    assert flowtape.replay(run).identical

    cli.write("check.sh", "date +%N > log; false")
    idle = flowtape.run("until-green", "sh check.sh", **options | {"backend": lambda _: "Mended!"})
    assert (idle.result["stopped"], idle.result["rounds"]) == ("no change", 1)


STEPS = [
    {"name": "a", "prompt": "Do a", "gate": {"command": "make", "judge": "Is it right?"}},
    {"name": "b", "prompt": "Do b", "readOnly": True, "gate": {"panel": ["one", "two", "three"]}},
]


def test_gated_steps_sends_failures_back_and_output_on():
    answers = {"command for a, round 1": exits(2, "No rule"), "judge 3 of b, round 1": FAIL}
    run = Played("gated-steps", {"steps": STEPS}, answers | GATES)

    assert (run.result["verdict"], run.result["output"]) == ("passed", "made in b, round 2")
    assert "judge 1 of a, round 1" not in run.calls
    assert "No rule" in run.calls["a, round 2"].prompt
    assert "made in a, round 2" in run.calls["b, round 1"].prompt
    assert "Off by one" in run.calls["b, round 2"].prompt
    assert run.writers == ["a, round 1", "a, round 2"]


@pytest.mark.parametrize(
    ("answers", "steps"),
    [
        ({"command for *": exits(1)}, [("failed", 3)]),
        ({"command for *": FAILS}, [("incomplete", 1)]),
        ({"a, *": "**BLOCKED:** I may not edit"}, [("incomplete", 1)]),
        ({"judge 2 *": FAIL}, [("passed", 1), ("failed", 3)]),
        ({"judge 2 *": PASS | BLOCKED}, [("passed", 1), ("incomplete", 1)]),
        ({"judge 2 *": THROWS, "judge 3 *1": FAIL}, [("passed", 1), ("incomplete", 2)]),
    ],
)
def test_gated_steps_goes_past_no_step_that_lacks_a_pass(answers, steps):
    result = Played("gated-steps", {"steps": STEPS}, answers | GATES).result
    assert [(step["status"], step["rounds"]) for step in result["steps"]] == steps
    assert (result["verdict"], result["output"]) == (steps[-1][0], None)


@pytest.mark.parametrize(
    ("answers", "verdict", "edits"),
    [
        ({"judge 1 of *, round 1": FAIL}, "done", 2),
        ({"judge 2 of plan*": FAIL}, "plan rejected", 0),
        ({"command for *": exits(1)}, "issues remain", 3),
        ({"judge 2 of implement*": FAILS}, "incomplete", 1),
    ],
)
def test_autopilot_edits_only_by_a_plan_that_its_critics_passed(answers, verdict, edits):
    run = Played("autopilot", {"task": "Add a", "check": "make"}, answers | GATES)
    assert (run.result["verdict"], len(run.writers)) == (verdict, edits)
    assert all(run.result["plan"] in run.calls[label].prompt for label in run.writers)


@pytest.mark.parametrize(
    ("name", "subject", "good", "nothing"),
    [
        ("docs", "feature", "documented", "not found"),
        ("dashboard", "subject", "built", "no metrics"),
    ],
)
def test_docs_and_dashboard_write_from_their_survey_and_are_checked(name, subject, good, nothing):
    def play(answers):
        return Played(name, {subject: "hits", "check": "lint"}, answers | SURVEYS | GATES)

    run = play({})
    prompt = run.calls[run.writers[0]].prompt
    assert (run.result["verdict"], len(run.calls)) == (good, 7)
    assert "hits_total" in prompt and "Like the others" in prompt
    checked = run.result["checked"]
    assert checked["byCommand"] == {"command": "lint", "exitCode": 0}
    assert [review["reasons"] for review in checked["byReading"]] == ["Fine"] * 3
    assert Played(name, "hits", SURVEYS | GATES).result["checked"]["byCommand"] is None
    assert play({"command for *": exits(1)}).result["checked"]["byReading"] == []
    assert play({"judge 2 *": FAIL}).result["verdict"] == "issues remain"
    assert play({"judge 2 *": FAILS}).result["verdict"] == "incomplete"
    empty = play({"* behaviour": {"facts": []}, "* metrics": {"metrics": [], "gaps": []}})
    assert (empty.result["verdict"], empty.writers) == (nothing, [])


@pytest.mark.parametrize(
    ("answers", "verdict", "agents"),
    [
        ({}, "fixed", 3),
        ({"test 1": exits(0)}, "fixed", 4),
        ({"test ?": exits(0)}, "not reproduced", 2),
        ({"diagnose ?": DIAGNOSIS | {"reproduces": False}}, "not reproduced", 4),
        ({"check 1.2": exits(1, repro="1")}, "not fixed", 3),
        ({"check 1.?": exits(0, repro="2", a="1")}, "unproven", 3),
        ({"check 1.?": exits(0, repro="1", conftest="1")}, "unproven", 3),
        ({"check ?.?": exits(0, repro="1")}, "unproven", 3),
        ({"diagnose 1": THROWS}, "incomplete", 2),
        ({"work 1": FAILS}, "incomplete", 3),
    ],
)
def test_bugfix_is_proven_only_by_a_test_that_failed_and_was_left_alone(answers, verdict, agents):
    usual = {
        "reproduce *": REPRODUCTION,
        "diagnose *": DIAGNOSIS,
        "work *": "Done",
        "check 1.*": exits(0, repro="1", a="1"),
        "*": exits(1, "1 != 3", repro="1"),
    }
    run = Played("bugfix", {"bug": "It subtracts", "check": "pytest"}, answers | usual)

    assert (run.result["verdict"], len(run.agents)) == (verdict, agents)
    if verdict == "fixed":
        assert "a.py:1 subtracts" in run.calls["work 1"].prompt
        assert run.calls["check 1.1"].prompt == run.result["test"]["command"] == "pytest test_a.py"
