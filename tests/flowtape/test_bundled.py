"""The bundled workflows that review and research, branch by branch in the real script host."""

import json

import pytest

from tests.support.played import BLOCKED, FAILS, THROWS, Played, vote


def finding(title, severity="high"):
    return {
        "title": title,
        "file": "a.py",
        "line": 1,
        "severity": severity,
        "scenario": "s",
        "fix": "f",
    }


def bug(title):
    return {
        "title": title,
        "file": "a.py",
        "line": 1,
        "severity": "high",
        "trigger": "t",
        "fix": "f",
    }


def issues(*priorities):
    place = {"file": "a.py", "line": 1, "scenario": "s"}
    return {"issues": [dict(title=each, priority=each, **place) for each in priorities]}


SCOPE = {"mergeBase": "abc1234", "files": ["a.py"], "intent": "Add a"}
OUTCOMES = ("confirmed", "unverified", "refuted")


def test_review_branch_needs_a_majority_of_the_sceptics_that_it_asked():
    run = Played(
        "review-branch",
        {"base": "origin/main", "maxFindings": 4},
        {
            "scope": SCOPE,
            "review correctness": {"findings": [finding("nit", "low"), *map(finding, "ABCD")]},
            "review security": {"findings": [finding("A again")]},
            "review tests": THROWS,
            "review *": {"findings": []},
            "merge": {"groups": [[5, 1]]},
            "sceptic 1 on finding 1": vote("refuted"),
            "sceptic [12] on finding [23]": FAILS,
            "* finding [12]": vote("confirmed"),
            "* finding [34]": vote("refuted"),
        },
    )

    assert run.titles(*OUTCOMES) == [["A"], ["B", "C", "nit"], ["D"]]
    assert run.result["confirmed"][0]["duplicates"][0]["title"] == "A again"
    assert (run.result["verdict"], len(run.failed)) == ("defects found", 5)
    assert "origin/main" in run.calls["scope"].prompt
    assert "git diff abc1234" in run.calls["review security"].prompt


@pytest.mark.parametrize(
    ("answers", "verdict", "failed"),
    [
        ({}, "clean", []),
        ({"review tests": {"findings": [], **BLOCKED}}, "incomplete", ["review tests"]),
        ({"scop?": {**SCOPE, "files": []}}, "no changes", []),
        ({"scop?": {**SCOPE, "files": [], **BLOCKED}}, "incomplete", ["scope"]),
    ],
)
def test_review_branch_is_clean_only_if_every_reviewer_did_its_job(answers, verdict, failed):
    run = Played("review-branch", "main", {**answers, "scope": SCOPE, "review *": {"findings": []}})
    assert (run.result["verdict"], run.failed) == (verdict, failed)


def test_bughunt_stops_when_rounds_bring_only_repeats_and_refuted_bugs():
    run = Played(
        "bughunt",
        "src/",
        {
            "hunter 1 in round 1": {"bugs": [bug("real"), bug("doubtful")]},
            "hunter 1 in round 2": {"bugs": [bug("real, reworded"), bug("mistaken")]},
            "hunter 1 in round 3": {"bugs": [bug("mistaken")]},
            "hunter *": {"bugs": []},
            "triage in round 2": {"repeats": [{"report": 3, "sameAs": 1}]},
            "triage in round 3": FAILS,
            "triage *": {"repeats": [{"report": 1, "sameAs": 2}, {"report": 2, "sameAs": 2}]},
            "sceptic 2 on bug 2": FAILS,
            "* bug [12]": vote("confirmed"),
            "* bug 3": vote("refuted"),
        },
    )

    assert (run.result["stopped"], run.result["rounds"]) == ("nothing new", 3)
    assert run.titles(*OUTCOMES) == [["real"], ["doubtful"], ["mistaken"]]
    assert run.result["confirmed"][0]["duplicates"][0]["title"] == "real, reworded"
    assert run.failed == ["sceptic 2 on bug 2", "triage in round 3"]
    assert "a.py:1: mistaken" in run.calls["hunter 4 in round 3"].prompt


@pytest.mark.parametrize(
    ("second", "ending"),
    [({"bugs": []}, ("clean", "nothing new", 2)), (FAILS, ("incomplete", "maxRounds", 4))],
)
def test_bughunt_counts_no_round_as_quiet_in_which_a_hunter_failed(second, ending):
    result = Played("bughunt", None, {"hunter 2 *": second, "hunter *": {"bugs": []}}).result
    assert (result["verdict"], result["stopped"], result["rounds"]) == ending


def test_bughunt_lite_is_one_round():
    run = Played("bughunt-lite", "src/", {"hunter *": {"bugs": []}})
    assert (run.result["verdict"], len(run.calls)) == ("clean", 3)
    assert "src/" in run.calls["hunter 3 in round 1"].prompt


def test_deep_research_writes_only_from_claims_that_held_at_their_source():
    def claims(*names):
        return {
            "claims": [{"claim": f"claim {n}", "source": f"url:{n}", "quote": "q"} for n in names]
        }

    run = Played(
        "deep-research",
        {"question": "Why?", "maxRounds": 5},
        {
            "plan round 1": {"angles": ["one", "two"]},
            "plan *": {"angles": ["two", "three"]},
            "research angle 1": claims("A", "B", "C"),
            "research angle 2": FAILS,
            "research angle 3": claims("D"),
            "check claim 1.2": {"verdict": "unsupported", "note": ""},
            "check claim 1.3": {"verdict": "supported", "note": "", **BLOCKED},
            "check *": {"verdict": "supported", "note": ""},
            "write": {"report": "Because [1][2]."},
        },
    )

    assert run.result["report"] == "Because [1][2].\n\n## Sources\n\n1. url:A\n2. url:D"
    assert [n for n in "ABCD" if f"claim {n}" in run.calls["write"].prompt] == ["A", "D"]
    assert [run.result[kind][0]["source"] for kind in ("unsupported", "unchecked")] == [
        "url:B",
        "url:C",
    ]
    assert (run.result["verdict"], run.result["stopped"]) == ("incomplete", "no gaps")
    assert run.failed == ["research angle 2", "check claim 1.3"]


DISPUTED = {"outcomes": [{"issue": 1, "action": "disputed", "note": "It is checked above."}]}


@pytest.mark.parametrize(
    ("answers", "verdict", "calls"),
    [
        ({"review 2": issues("low")}, "clean", 3),
        ({}, "issues remain", 5),
        ({"review 2": {**issues(), **BLOCKED}}, "incomplete", 3),
        ({"fix 2": THROWS}, "incomplete", 4),
    ],
)
def test_review_loop_is_clean_only_after_a_review_that_says_so(answers, verdict, calls):
    args = {"reviewer": "codex", "fixer": "claude", "threshold": "medium", "maxRounds": 2}
    usual = {"review *": issues("medium", "low"), "fix *": DISPUTED}
    run = Played("review-loop", args, answers | usual)

    backends = [call.options["backend"] for call in run.calls.values()]
    assert backends == ["codex", "claude", "codex", "claude", "codex"][:calls]
    assert run.result["verdict"] == verdict
    assert run.titles("blocking", "minor") == [[] if verdict == "clean" else ["medium"], ["low"]]
    assert "It is checked above." in run.calls["review 2"].prompt


def test_review_loop_mends_a_file_and_replays(cli):
    def says(answer):
        return f"echo '{json.dumps({'finished': True, 'obstacle': '', **answer})}'"

    fixed = {"outcomes": [{"issue": 1, "action": "fixed", "note": "Done."}]}
    cli.write("a.py", "bug")
    cli.write(
        "agent.sh",
        f"if grep -q 'raised these issues'; then echo mended > a.py; {says(fixed)}\n"
        f"elif grep -q bug a.py; then {says(issues('high'))}\nelse {says(issues())}; fi",
    )

    backend = ("--backend", "command", "--command", "sh agent.sh")
    result = cli("run", "review-loop", "--args", "a.py", *backend).json

    assert (result["verdict"], result["rounds"]) == ("clean", 1)
    assert result["history"][0]["action"] == "fixed"
    assert (cli.project / "a.py").read_text() == "mended\n"
    assert cli("replay", "last").json == result


RIVALS = [{"cause": cause, "mechanism": "m", "prediction": "p"} for cause in ("cache", "clock")]


@pytest.mark.parametrize(
    ("answers", "verdict", "causes"),
    [
        ({}, "cause found", [["clock"], [], ["cache"]]),
        ({"sceptic [12] *2": vote("unsure")}, "inconclusive", [[], ["clock"], ["cache"]]),
        ({"sceptic [12] *1": FAILS}, "incomplete", [["clock"], ["cache"], []]),
        ({"gather ?": {"facts": []}}, "inconclusive", [[], [], []]),
        ({"explai?": THROWS}, "incomplete", [[], [], []]),
    ],
)
def test_investigate_names_only_a_cause_that_its_sceptics_confirmed(answers, verdict, causes):
    usual = {
        "gather *": {"facts": [{"fact": "It began on Monday", "source": "log"}]},
        "explain": {"explanations": RIVALS},
        "* explanation 1": vote("refuted"),
        "* explanation 2": vote("confirmed"),
        "report": {"report": "The report"},
    }
    run = Played("investigate", "It is slow", answers | usual)

    assert run.result["verdict"] == verdict
    assert [[each["cause"] for each in run.result[name]] for name in OUTCOMES] == causes
    if verdict == "cause found":
        assert run.result["report"] == "The report"
        assert "CONFIRMED: clock" in run.calls["report"].prompt
        assert "It began on Monday" in run.calls["sceptic 1 on explanation 1"].prompt


def scores(**given):
    return {
        name: {"score": n, "strength": "s", "flaw": f"flaw {name}"} for name, n in given.items()
    }


@pytest.mark.parametrize(
    ("answers", "verdict", "ranking"),
    [
        ({}, "planned", [("B", 7), ("A", 6)]),
        ({"judge [3]": FAILS}, "incomplete", [("A", 8), ("B", 6)]),
        ({"judge [23]": FAILS}, "incomplete", None),
        ({"draft [1]": THROWS, "judge ?": scores(B=4)}, "incomplete", [("B", 4)]),
    ],
)
def test_plan_hunter_ranks_by_the_judges_who_answered_if_most_did(answers, verdict, ranking):
    usual = {
        "draft *": lambda label: {"plan": f"text of {label}"},
        "judge 3": scores(A=2, B=9),
        "judge *": scores(A=8, B=6),
        "merge": {"plan": "The plan", "questions": []},
    }
    run = Played("plan-hunter", {"task": "Do", "priorities": ["speedy", "safe"]}, answers | usual)

    assert (run.result["verdict"], run.result["plan"]) == (verdict, ranking and "The plan")
    if ranking:
        assert [(each["name"], each["score"]) for each in run.result["drafts"]] == ranking
        assert f"Build on plan {ranking[0][0]}" in run.calls["merge"].prompt
    if verdict == "planned":
        second = run.calls["judge 2"].prompt
        assert second.index("text of draft 2") < second.index("text of draft 1")
        assert "speedy" not in second
