"""The library has what the commands have, gives the same data, and prints nothing."""

import json
from datetime import datetime, timedelta

import msgspec
import pytest
from msgspec.structs import replace

import flowtape
from flowtape._recorder.context import Context
from flowtape._recorder.journal import stored
from flowtape._recorder.journal.storage.store import Store
from flowtape.operations import lookup
from flowtape.operations.reports import page
from flowtape.operations.scripts import check
from flowtape.operations.store import remove
from tests.replay.claude.conftest import Recorded

SCRIPT = "return [await agent(`Review ${args}`), await agent('Report')]"


def as_json(value):
    return json.loads(msgspec.json.encode(value))


def answer(task):
    return flowtape.Reply(f"R:{task.prompt}", input_tokens=10, output_tokens=2, cost_usd=0.5)


@pytest.fixture
def two(cli, capfd):
    script = cli.script(SCRIPT)
    yield [
        flowtape.run(script, each, backend=flowtape.Function(answer, sealed=True)) for each in "ab"
    ]
    assert capfd.readouterr() == ("", "")


def test_each_report_is_what_its_command_prints(cli, two):
    old, new = (run.run_id for run in two)
    cli.write("bad.js", "export const meta = { name: 'a', description: 'b' }\nDate.now()")
    for data, command in (
        (flowtape.usage(by="run"), ["usage", "--by", "run"]),
        (flowtape.usage(two[0], since="1h"), ["usage", old, "--since", "1h"]),
        (flowtape.diff(*two), ["diff", old, new]),
        (flowtape.plan(old, args="c"), ["resume", old, "--plan", "--args", "c"]),
        (flowtape.view(old, "run.html"), ["view", old, "-o", "run.html"]),
        (flowtape.check("bad.js", "gone.js"), ["check", "bad.js", "gone.js"]),
        (flowtape.list_workflows(), ["workflows"]),
    ):
        assert as_json(data) == cli(*command, "--json", exit=None).json
    assert flowtape.usage().total["cost_usd"] == 2


def test_runs_are_listed_filtered_and_removed(cli, two):
    old, new = (run.run_id for run in two)
    assert [each.run_id for each in flowtape.list_runs()] == [new, old]
    assert [each.run_id for each in flowtape.list_runs(here=True, name="TEST", limit=1)] == [new]
    assert not flowtape.list_runs(status="failed")
    assert not flowtape.list_runs(since=datetime.now() + timedelta(minutes=1))
    with pytest.raises(flowtape.InputError):
        flowtape.remove(old, "wf_none")
    assert flowtape.remove(flowtape.list_runs()[1]) == [old]
    assert [each["run_id"] for each in cli("ls", "--json").json] == [new]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: flowtape.list_runs(status="done"),
        lambda: flowtape.list_runs(limit=0),
        lambda: flowtape.usage(by="colour"),
        lambda: flowtape.usage(since="soon"),
        lambda: flowtape.export("last"),
        lambda: flowtape.import_runs(),
        lambda: flowtape.export(otlp_file="spans.jsonl"),
        lambda: flowtape.check(),
    ],
)
def test_what_a_command_refuses_is_an_input_error(two, mistake):
    with pytest.raises(flowtape.InputError):
        mistake()


def test_export_sends_each_span_once(two):
    first, second = (flowtape.export(*two, otlp_file="spans.jsonl") for _ in range(2))
    assert first.ok and [each.sent for each in first.exports] == [5, 5]
    assert second.ok and [each.sent for each in second.exports] == [0, 0]


def test_import_says_what_is_new(cli, capfd):
    theirs = Recorded("parallel", cli.home / ".claude")
    first, second = flowtape.import_runs(), flowtape.import_runs("~/.claude")
    assert (first.new, second.new, second.unchanged) == (1, 0, 1)
    assert first.runs[0].run_id == flowtape.load(theirs.id).run_id
    assert capfd.readouterr() == ("", "")


def test_a_use_case_follows_its_context_and_not_the_process(cli, two, monkeypatch):
    context = Context.current()
    monkeypatch.chdir(cli.home)
    monkeypatch.setenv("FLOWTAPE_HOME", str(cli.home / "another"))
    assert lookup.open_run(context, "last").run.id == two[1].run_id
    assert check.check_scripts(context, ["flow.js"]).ok
    assert page.write_page(context, "last", "a.html", None).path == str(cli.project / "a.html")
    assert remove.removable(context, ["last"])
    with pytest.raises(flowtape.InputError):
        lookup.find_run(replace(context, store=Store(cli.home)), "last")


def test_prompts_and_results_are_read_only_through_the_accessors(cli, two, monkeypatch):
    """With both left on disk, as a large run's are, every view of a run is still the same."""
    old, new = two
    flowtape.resume(old, args="c", backend=flowtape.Function(answer, sealed=True))
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_CONTENT", "true")

    def views(name):
        flowtape.view(old, f"{name}.html")
        flowtape.export(old, otlp_file=f"{name}.jsonl")
        files = [(cli.project / name).with_suffix(end).read_text() for end in (".html", ".jsonl")]
        reports = flowtape.audit(old), flowtape.replay(old), flowtape.diff(old, new)
        return files, reports, flowtape.plan(old, args="d"), list(flowtape.load(old).calls)

    expected = views("before")
    monkeypatch.setattr(stored, "LONG_LINE", 0)
    monkeypatch.setattr(stored, "HELD_BYTES", 0)
    call = lookup.open_run(Context.current(), old.run_id).run.latest.calls[0]
    assert type(call.made.prompt) is type(call.answer.value) is stored.Stored
    assert views("after") == expected
