"""What holds for every bundled workflow."""

import re
import shutil
from pathlib import Path

import pytest

import flowtape
from flowtape.operations.lookup import BUNDLED
from tests.flowtape.test_bundled import RIVALS, SCOPE, bug, finding, issues, scores
from tests.flowtape.test_bundled_gates import DIAGNOSIS, FAIL, PASS, REPRODUCTION, SURVEYS
from tests.support.played import FAILS, THROWS, Played, exits, vote

NAMES = [path.stem for path in sorted(BUNDLED.glob("*.js"))]
MANUAL = (Path(__file__).parents[2] / "docs/bundled-workflows.md").read_text(encoding="utf-8")
STEP = {"prompt": "Do", "gate": {"judge": "Is it done?"}}
ARGS = dict.fromkeys(NAMES, "main") | {
    "gated-steps": {"steps": [STEP]},
    "until-green": {"task": "Do", "check": "true"},
}
CLAIM = {"claim": "c", "source": "s", "quote": "q"}
# The answers that lead to the most calls.
COSTLIEST = SURVEYS | {
    "scope": SCOPE,
    "review ?": issues("high"),
    "fix ?": {"outcomes": []},
    "review *": {"findings": [finding("f")] * 15},
    "hunter *": lambda label: {"bugs": [bug(f"{label}: {n}") for n in range(5)]},
    "triage *": {"repeats": []},
    "sceptic *": vote("confirmed"),
    "plan round *": lambda label: {"angles": [f"{label}: {n}" for n in range(4)]},
    "research *": {"claims": [CLAIM] * 5},
    "check claim *": {"verdict": "supported", "note": ""},
    "write": {"report": "r"},
    "gather *": {"facts": [{"fact": "f", "source": "s"}]},
    "explain": {"explanations": RIVALS * 2},
    "report": {"report": "r"},
    "draft *": {"plan": "p"},
    "judge ?": scores(A=1, B=1, C=1, D=1),
    "judge * round 3": PASS,
    "judge *": FAIL,
    "*, round ?": "Done",
    "reproduce *": REPRODUCTION,
    "diagnose 1": DIAGNOSIS | {"reproduces": False},
    "diagnose 2": DIAGNOSIS,
    "work *": "Done",
    "test *": exits(1),
    "check *": lambda label: exits(1, a=label),
}
MERGES = {"review-branch": {"groups": []}, "plan-hunter": {"plan": "p", "questions": []}}
WRITER = re.compile(r"(fix|work|reproduce) \d|(implement|write|build|step 1), round \d")


def test_the_recorded_script_has_the_helpers_that_it_uses(cli):
    saved = flowtape.save(flowtape.run("until-green", "true", backend="dry"), name="mine")
    text = Path(saved.path).read_text()
    assert "function runCommand(" in text and "function vote(" not in text
    assert "bundled_helpers" not in text


def test_none_has_a_finding():
    assert flowtape.check(*NAMES).findings == []


@pytest.mark.parametrize("name", NAMES)
def test_a_copy_runs_dry(cli, name):
    run = flowtape.run(shutil.copy(BUNDLED / f"{name}.js", cli.project), ARGS[name], backend="dry")
    assert (run.status, run.result["failures"]) == ("completed", [])
    assert run.calls.total > 1
    assert name != "bugfix" or run.result["fix"]["rounds"] == 1


@pytest.mark.parametrize("name", NAMES)
def test_each_is_incomplete_when_every_agent_fails(name):
    run = Played(name, ARGS[name], {"check ?": exits(0), "*1*": THROWS, "*": FAILS})
    assert run.result["verdict"] == "incomplete"
    assert run.failed == run.agents != []


@pytest.mark.parametrize("name", NAMES)
def test_the_manual_has_the_most_calls_and_only_those_who_edit_may_write(name):
    run = Played(name, ARGS[name], COSTLIEST | {"merge": MERGES.get(name)})
    row = next(line for line in MANUAL.splitlines() if line.startswith(f"| [`{name}`]"))

    assert run.failed == []
    assert len(run.agents) == int(row.split("|")[4].split()[0])
    assert run.writers == list(filter(WRITER.fullmatch, run.agents))
    assert all("do not commit, push" in run.calls[label].prompt for label in run.writers)


@pytest.mark.parametrize(
    ("name", "user"),
    [("bughunt", "hunter"), ("deep-research", "research"), ("investigate", "gather")],
)
def test_those_who_search_can_be_given_the_runs_tools(name, user):
    first = {"bughunt": "scope", "deep-research": "question", "investigate": "symptom"}[name]
    run = Played(name, {first: "x", "readOnly": False}, COSTLIEST)
    checker = "check" if user == "research" else "sceptic"
    assert {label.split()[0] for label in run.writers} == {user, checker}


@pytest.mark.parametrize(
    ("name", "args", "problem"),
    [
        ("review-branch", "please review my work", 'base cannot be "please'),
        ("review-branch", {"base": "--output=x"}, "base cannot be"),
        ("review-branch", {"dimensions": "security"}, "dimensions cannot be"),
        ("review-branch", {"skeptics": 2}, 'no argument "skeptics"'),
        ("bughunt", ["src"], '["src"] is not an object'),
        ("bughunt", {"maxRounds": 1000}, "maxRounds cannot be 1000"),
        ("bughunt", {"maxRounds": 1, "quietRounds": 2}, "quietRounds"),
        ("bughunt-lite", {"maxRounds": 2}, 'no argument "maxRounds"'),
        ("deep-research", {"question": "Why?", "breadth": "3"}, "breadth cannot be"),
        ("review-loop", {"fixer": "openai"}, "claude|codex|gemini|opencode|acp|command"),
        ("until-green", {"task": "Do"}, '"check" is missing'),
        ("until-green", {"check": []}, "check cannot be"),
        ("gated-steps", {"steps": [STEP, {"prompt": "Do"}]}, '"gate" is missing. Step 2'),
        ("gated-steps", {"steps": [STEP, STEP | {"gate": {}}]}, "and has none"),
        ("gated-steps", {"steps": [STEP | {"gate": {"cmd": "true"}}]}, 'no argument "cmd"'),
        ("gated-steps", {"steps": [STEP | {"name": "a"}] * 2}, 'two are called "a"'),
        ("autopilot", " ", "task cannot be"),
        ("bugfix", None, '"bug" is missing'),
        ("dashboard", {"check": None}, "check cannot be null"),
        ("docs", {"feature": "f", "maxRounds": 0}, "maxRounds cannot be 0"),
        ("investigate", {"symptom": "s", "explanations": 1}, "explanations cannot be 1"),
        ("plan-hunter", {"task": "Do", "priorities": ["one"]}, "priorities cannot be"),
    ],
)
def test_bad_args_are_refused_with_the_usage_before_any_call(name, args, problem):
    run = Played(name, args, {})
    assert problem in run.error
    assert f"{name} takes" in run.error


def test_a_backend_without_tools_is_refused_before_any_request(cli, api):
    for name in NAMES:
        with pytest.raises(flowtape.InputError, match="needs agents with tools"):
            flowtape.run(name, ARGS[name])
    child = flowtape.run(cli.script("return workflow('bughunt')"))
    assert (child.status, "needs agents with tools" in child.error) == ("failed", True)
    assert not api.requests


@pytest.mark.parametrize("as_child", [False, True])
def test_a_resume_after_an_upgrade_pays_again_only_if_asked(cli, tmp_path, monkeypatch, as_child):
    installed = shutil.copytree(BUNDLED, tmp_path / "flowtape/workflows")
    monkeypatch.setattr("flowtape.operations.lookup.BUNDLED", installed)
    prompts = []

    def agent(task):
        prompts.append(task.prompt)
        return {"bugs": [], "finished": True, "obstacle": ""}

    run = flowtape.run("bughunt-lite" if as_child else "bughunt", backend=agent)
    prompts.clear()
    for path in installed.glob("bughunt*.js"):
        path.write_text(path.read_text().replace("Hunt for bugs in", "Seek in") + "// New\n")

    assert (flowtape.resume(run, backend=agent).result, prompts) == (run.result, [])
    flowtape.resume(run, script="bughunt-lite" if as_child else "bughunt", backend=agent)
    assert prompts[0].startswith("Seek in")
