"""What telemetry says of whose spend it is, and `export --all`."""

import json

import pytest

import flowtape as library
from tests.support.billed_runs import store_run
from tests.support.otlp import INPUT_COUNTER, total

ASKED = {"FLOWTAPE_TELEMETRY_USER": "true", "FLOWTAPE_TELEMETRY_PROJECT": "1"}


@pytest.fixture
def run(cli, api, monkeypatch):
    """Ada starts it, and Bob resumes it with another tag."""
    monkeypatch.setenv("FLOWTAPE_USER", "ada-lovelace")
    first = library.run(cli.script("return await agent(args)"), "a", tags="team=x")
    monkeypatch.setenv("FLOWTAPE_USER", "bob-babbage")
    return first, library.resume(first, args="b", tags="team=y")


def test_tags_are_always_sent_and_user_and_project_only_on_request(cli, run, flowtape, receiver):
    first, both = (each.usage.input_tokens for each in run)
    flowtape("export", "last", "--otlp", receiver.url)
    sent = repr(receiver.taken)
    assert not any(word in sent for word in ("lovelace", "babbage", "project"))
    assert {span.attributes["workflow.tag.team"] for span in receiver.spans} == {"x", "y"}
    assert (receiver.counted(**{"workflow.tag.team": "x"}), receiver.counted()) == (first, both)

    flowtape("export", "last", "--otlp", receiver.url, **ASKED)
    assert repr(receiver.taken) == sent
    receiver.taken = {"traces": [], "metrics": []}
    flowtape("export", "last", "--otlp", receiver.url, "--force", **ASKED)
    whose = {"user.name": "ada-lovelace", "workflow.project": "project"}
    ada = [span for span in receiver.spans if whose.items() <= span.attributes.items()]
    assert total(ada) == first
    assert receiver.counted() == both and "lovelace" not in repr(receiver.taken["metrics"])


def test_turning_the_names_on_and_off_counts_nothing_twice(cli, flowtape, receiver, monkeypatch):
    monkeypatch.setenv("FLOWTAPE_USER", "ada-lovelace")
    store_run(cli.store, "wf_a", 4)
    journal = cli.store / "runs/wf_a/journal.jsonl"
    lines = journal.read_text().splitlines(keepends=True)
    for calls, asked in enumerate([{}, ASKED, {}, ASKED], 1):
        # As the run was after that many calls.
        journal.write_text("".join(lines[: 3 + 4 * calls]))
        for force in ([], ["--force"]):
            known = len(receiver.taken["metrics"])
            flowtape("export", "wf_a", "--otlp", receiver.url, *force, **asked)
            assert receiver.counted() == 1000 * calls
            assert asked or "lovelace" not in repr(receiver.taken["metrics"][known:])


def test_two_users_of_one_run_never_share_a_series(run, flowtape, receiver, monkeypatch):
    flowtape("export", "last", "--otlp", receiver.url, **ASKED)
    monkeypatch.setenv("FLOWTAPE_USER", "cy")
    last = library.resume(run[0], args="c")
    flowtape("export", "last", "--otlp", receiver.url, **ASKED)
    assert receiver.counted() == last.usage.input_tokens


def test_a_secret_in_a_name_reaches_no_span_or_metric(cli, flowtape, receiver):
    secret = "planted-secret-1"
    store_run(cli.store, "wf_a", name=f"deploy {secret}", model=secret)
    flowtape("export", "wf_a", "--otlp", receiver.url, DEPLOY_TOKEN=secret)
    assert "planted" not in repr(receiver.taken)
    assert receiver.spans[0].name == "invoke_workflow deploy [hidden]"
    assert receiver.points(INPUT_COUNTER)[0][0]["workflow.name"] == "deploy [hidden]"


def test_export_all_sends_each_run_once_and_goes_past_damage(cli, flowtape, receiver):
    export = ("export", "--all", "--otlp", receiver.url)
    assert "no stored run" in flowtape(*export).stderr
    (store_run(cli.store, "wf_bad") / "journal.jsonl").write_text("spoilt\n")
    assert json.loads(flowtape(*export, "--json", exit=1).stdout)["unreadable"]
    for number in range(3):
        store_run(cli.store, f"wf_{number}", 2)
    assert "sent 15 spans of 3 runs" in flowtape(*export, exit=1).stderr
    library.remove("wf_bad")
    store_run(cli.store, "wf_new")
    assert library.export(all=True, otlp=receiver.url).ok
    assert total(receiver.spans) == receiver.counted() == 7000
    assert "no new spans" in flowtape(*export).stderr
    for wrong in (export[:1], (*export, "wf_new")):
        assert "--all" in flowtape(*wrong, exit=2).stderr
