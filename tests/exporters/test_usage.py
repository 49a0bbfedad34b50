import csv
import io
import json

import pytest

from flowtape._recorder.journal import events as ev
from flowtape._recorder.platform.clock import SECOND
from tests.support.billed_runs import store_run

# 2026-01-01T00:00Z
NEW_YEAR = 1_767_225_600 * SECOND
UNPRICED = ev.Usage(input_tokens=2_000_000, output_tokens=1_000_000, cache_read_tokens=1_000_000)


@pytest.fixture(autouse=True)
def runs(cli):
    """wf_a makes one request before midnight and two after it."""
    store_run(cli.store, "wf_a", 3, at=NEW_YEAR - 2 * SECOND, name="review", phase="Find")
    store_run(cli.store, "wf_b", 1, name="review", phase="Judge")
    store_run(cli.store, "wf_c", 1, name="local", model="smol", usage=UNPRICED)


@pytest.fixture
def usage(flowtape):
    return lambda *arguments: json.loads(flowtape("usage", "--json", *arguments).stdout)


@pytest.mark.parametrize(
    ("by", "column", "expected"),
    [
        ("workflow", "workflow", {"review": 4000, "local": 2_000_000}),
        ("run", "run_id", {"wf_a": 3000, "wf_b": 1000, "wf_c": 2_000_000}),
        ("phase", "phase", {"Find": 3000, "Judge": 1000, None: 2_000_000}),
        ("model", "model", {"m": 4000, "smol": 2_000_000}),
    ],
)
def test_every_grouping_sums_to_the_same_total(usage, by, column, expected):
    report = usage("--by", by)
    assert [(row[column], row["input_tokens"]) for row in report["rows"]] == [*expected.items()]
    assert (report["total"]["input_tokens"], report["total"]["runs"]) == (2_004_000, 3)


def test_days_and_since_cut_a_run_where_its_requests_were(cli, usage, flowtape):
    days = [(row["day"], row["input_tokens"]) for row in usage("wf_a", "--by", "day")["rows"]]
    assert days == [("2025-12-31", 1000), ("2026-01-01", 2000)]
    journal = cli.store / "runs/wf_a/journal.jsonl"
    for run in ("wf_a", journal):
        assert usage(run, "--since", "2026-01-01")["total"]["input_tokens"] == 2000
    assert usage("wf_a", "--since", "2026-01-01T01:00:01+01:00")["total"]["input_tokens"] == 1000
    assert usage("--since", "2h")["total"]["runs"] == 2
    assert "is no time" in flowtape("usage", "--since", "lately", exit=2).stderr


def test_an_unknown_price_is_unknown_until_the_config_sets_it(cli, usage, flowtape):
    total = usage()["total"]
    assert (total["cost_usd"], total["priced_usd"]) == (None, 0.008)
    shown = flowtape("usage")
    assert [line.split()[6:-2] for line in shown.stdout.splitlines()[1:]] == [
        ["$0.0080"],
        ["unknown"],
        ["$0.0080", "+", "unknown"],
    ]
    assert "No price is known for smol" in shown.stderr
    prices = "[prices]\nsmol = { input = 1, output = 2, cache_read = 0.5 }\n"
    cli.write("flowtape.toml", prices + "m = { input = 9, output = 9 }")
    assert usage()["total"]["cost_usd"] == 3.508


def test_names_stay_text_in_a_spreadsheet_and_a_terminal(cli, flowtape):
    names = ["=1+1", " @SUM(A1)", "a;-2", 'two\n"lines", 日本', "\x1b[2Jclear"]
    for number, name in enumerate(names):
        store_run(cli.store, f"wf_n{number}", phase=name)
    rows = list(csv.DictReader(io.StringIO(flowtape("usage", "--by", "phase", "--csv").stdout)))
    assert {row["phase"] for row in rows if row["workflow"] == "flow"} == {
        "'=1+1",
        "' @SUM(A1)",
        "a;'-2",
        'two\n"lines", 日本',
        "\\x1b[2Jclear",
    }
    assert [rows[0]["cost_usd"], rows[-1]["cost_usd"]] == ["0.006", ""]
    assert "\x1b" not in flowtape("usage", "--by", "phase").stdout


def test_dry_runs_are_left_out_and_a_damaged_run_is_named(cli, flowtape):
    cli.run("return await agent('x')")
    assert "Not counted: 1 dry run." in flowtape("usage").stderr
    (cli.store / "runs/wf_c/journal.jsonl").write_text("spoilt\n")
    shown = flowtape("usage", exit=1)
    assert "wf_c" in shown.stderr and [*map(str.split, shown.stdout.splitlines())][1:] == [
        ["review", "2", "4,000", "2,800", "0", "200", "$0.0080", "-", "-"]
    ]


def test_several_groupings_at_once(usage, flowtape):
    report = usage("--by", "day", "--by", "label,model", "--by", "tag:team", "wf_a")
    assert report["by"] == "day,label,model,tag:team"
    assert [[*row.values()][:6] for row in report["rows"]] == [
        ["2025-12-31", "review", "Task 1", "m", None, 1],
        ["2026-01-01", "review", "Task 2", "m", None, 1],
        ["2026-01-01", "review", "Task 3", "m", None, 1],
    ]
    assert "tag:KEY" in flowtape("usage", "--by", "team", exit=2).stderr
    assert "tag's key" in flowtape("usage", "--by", "tag:", exit=2).stderr


def test_until_and_since_share_out_every_request(usage, flowtape):
    before, after = (usage(option, "2026-01-01")["total"] for option in ("--until", "--since"))
    assert (before["input_tokens"], after["input_tokens"]) == (1000, 2_003_000)
    assert usage("--until", "2025-01-01")["rows"] == []
    assert "--until 'soon'" in flowtape("usage", "--until", "soon", exit=2).stderr
    assert "Swap" in flowtape("usage", "--since", "1d", "--until", "2d", exit=2).stderr


def test_here_and_project_know_a_run_that_recorded_only_its_folder(usage, monkeypatch):
    assert usage("--here")["rows"] == []
    monkeypatch.chdir("/")
    assert [
        (row["project"], row["runs"]) for row in usage("--here", "--by", "project")["rows"]
    ] == [("/", 3)]


def test_sums_that_run_json_can_give_read_no_journal(usage, monkeypatch):
    for module in ("operations.reports.usage", "_recorder.journal.storage.store"):
        monkeypatch.setattr(f"flowtape.{module}.read", None)
    assert usage("--by", "day,run,phase,model,user,project,tag:x")["total"]["runs"] == 3


@pytest.mark.parametrize("form", [(), ("--json",), ("--csv",)])
@pytest.mark.parametrize("rows", [("--by", "phase,model"), ("--requests",)])
def test_no_form_shows_a_secret(cli, flowtape, form, rows):
    secret = "planted-secret-1"
    store_run(cli.store, "wf_s", name=secret, phase=secret, model=secret, usage=UNPRICED)
    shown = flowtape("usage", *form, *rows, DEPLOY_TOKEN=secret)
    assert "[hidden]" in shown.stdout and "planted" not in shown.stdout + shown.stderr


@pytest.mark.parametrize("folder", ["empty", "projects"])
def test_a_folder_without_runs_counts_as_none(cli, usage, folder):
    (cli.project / "empty").mkdir()
    cli.write("projects/-work/session.jsonl", '{"parentUuid":null,"isSidechain":false}\n')
    path = str(cli.project / folder)
    assert usage(path)["rows"] == []
    assert usage(path, str(cli.store / "runs"))["total"] == usage()["total"]


@pytest.mark.parametrize("name", ["journal.jsonl", "run.json"])
def test_what_is_left_of_a_run_is_no_folder_without_runs(cli, flowtape, name):
    folder = cli.write(f"sent/{name}", "spoilt\n").parent
    assert "journal.jsonl" in flowtape("usage", str(folder), exit=2).stderr
