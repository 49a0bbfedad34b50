"""`usage --requests` sums, in SQL, to what `usage` says and to what the server billed."""

import csv
import io
import json
import sqlite3

import pytest

import flowtape as library
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.storage.writer import Writer
from tests.exporters.test_claude_runs import true_input
from tests.replay.claude.conftest import Recorded
from tests.support.billed_runs import USAGE, attempt

AMOUNTS = ["input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "priced_usd"]


@pytest.fixture
def checked(flowtape):
    """Load the CSV into SQLite, compare its sums with `usage`, and return its rows and total."""

    def check(*arguments, by=("run", "phase", "model", "label", "user", "project", "day")):
        header, *rows = csv.reader(
            io.StringIO(flowtape("usage", "--requests", "--csv", *arguments).stdout)
        )
        database = sqlite3.connect(":memory:")
        database.execute(f"create table requests ({', '.join(map(json.dumps, header))})")
        database.executemany(f"insert into requests values ({','.join('?' * len(header))})", rows)
        for what in by:
            summed = json.loads(flowtape("usage", "--json", "--by", what, *arguments).stdout)
            column = {"run": "run_id"}.get(what, what)
            key = "substr(at, 1, 10)" if what == "day" else json.dumps(column)
            for amount in AMOUNTS:
                expected = {}
                for row in filter(lambda row: row[amount], summed["rows"]):
                    name = row[column] or ""
                    expected[name] = expected.get(name, 0) + row[amount]
                query = f"select {key}, sum({amount}) s from requests group by 1 having s"
                assert dict(database.execute(query)) == pytest.approx(expected, abs=1e-8)
        database.close()
        return [dict(zip(header, row, strict=True)) for row in rows], summed["total"]

    return check


def test_resumes_forks_and_failures_give_one_row_a_request(cli, api, checked, monkeypatch):
    script = cli.script("""
    phase('Find'); await parallel(['one', 'two [[fail1=400]]'].map(x => () => agent(x)))
    phase('Sum up'); return await agent('sum up ' + args, { label: 'summary' })
    """)
    run = library.run(script, "a", tags="team=x")
    monkeypatch.setenv("FLOWTAPE_USER", "bob")
    api.launch += 1
    library.resume(run, args="b", tags="team=y")
    fork = library.resume(run, args="c", fork=True)
    library.run(script, "c", cache=True)
    library.run(script, backend="dry")

    rows, total = checked(by=("run", "phase", "label", "user", "tag:team"))
    assert len(rows) == len(api.requests) == 6 and total["saved_tokens"] > 0
    assert [(row["attempt"], row["tag:team"], row["user"] == "bob") for row in rows[2:]] == [
        ("1", "x", False),
        ("2", "y", True),
        ("2", "y", True),
        ("3", "y", True),
    ]
    assert sum(float(row["cost_usd"]) for row in rows) == pytest.approx(total["cost_usd"])
    assert [row["call"] for row in library.usage(fork, requests=True).rows] == [3]


@pytest.mark.parametrize("name", ["resumed", "failure", "killed"])
def test_claude_codes_runs_count_once_by_path_and_import(tmp_path, checked, name):
    run = Recorded(name, tmp_path / "claude")
    library.import_runs(run.home)
    rows, _ = checked(run.id, run.folder, by=("model",))
    assert sum(int(row["input_tokens"]) for row in rows) == true_input(run)
    assert checked()[0] == rows


def test_a_late_price_and_a_cut_off_request_agree_too(cli, checked, flowtape):
    with Writer(cli.store / "runs/wf_a") as journal:
        journal.append(ev.RunCreated(format=ev.FORMAT, run_id="wf_a", at=1))
        events = [*attempt(3, at=1)][:-2]
        events[4].usage = ev.Usage(input_tokens=1_000_000)
        for event in events:
            journal.append(event)
        journal.flush()
    assert checked()[1]["cost_usd"] is None
    cli.write("flowtape.toml", "[prices]\nm = { input = 1, output = 1 }")
    rows, total = checked()
    assert total["cost_usd"] == 1 + USAGE.cost_usd and not total["complete"]
    assert [(row["cost_usd"], row["complete"]) for row in rows] == [
        ("1", "true"),
        ("0.002", "true"),
        ("", "false"),
    ]
    assert flowtape("usage", "--requests").stdout.split()[-1] == "≥$1.00"
    assert "without --by" in flowtape("usage", "--requests", "--by", "day", exit=2).stderr
