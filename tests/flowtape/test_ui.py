import os
import random
import shutil
import socket
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import pytest

import flowtape
from flowtape._recorder.context import Context
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.storage.writer import Writer
from flowtape._recorder.platform.clock import SECOND, now
from flowtape.web.server import Server
from tests.support.billed_runs import attempt, store_run
from tests.support.journals import Journal
from tests.support.ui import Ui, served

DAY = 86_400 * SECOND
PATHS = ("", "runs.json", "search.json?text=Task", "diff.json?old=wf_a&new=wf_a", "runs/wf_a/", "runs/wf_a/data", "runs/wf_a/call?call=1")  # fmt: skip


@pytest.fixture
def ui():
    with served() as ui:
        yield ui


def ids(ui, **query):
    return [run["id"] for run in ui.json("runs.json", **query)["runs"]]


def test_a_request_without_the_token_or_with_another_host_gets_nothing(cli, ui):
    store_run(cli.store, "wf_a")
    refusal = ui.request("/").text
    hosts = (f"example.com:{ui.port}", "127.0.0.1", f"127.0.0.1:{ui.port + 1}", "")
    for path in PATHS:
        allowed = ui.request(f"/{ui.token}/{path}")
        assert allowed.status == 200 and allowed.headers["Referrer-Policy"] == "no-referrer"
        assert "Set-Cookie" not in allowed.headers
        refused = [ui.request(f"{start}/{path}") for start in ("", f"/{ui.token[:-1]}", "/%C3%A9")]
        refused += [ui.request(f"/{ui.token}/{path}", Host=host) for host in hosts]
        assert {(each.status, each.text) for each in refused} == {(403, refusal)}
    assert ui.request(f"/?token={ui.token}", Host=f"localhost:{ui.port}").status == 200
    assert ui.request(f"/?token={ui.token}", Host=hosts[0]).status == 403
    assert ui.request("/?token=wrong").status == 403


def test_it_only_reads_and_only_from_the_store(cli, ui):
    outside = shutil.copytree(store_run(cli.store, "wf_a"), cli.project / "wf_outside")
    (cli.store / "runs/wf_a/run.json").unlink()

    def files():
        return {path: path.stat().st_mtime_ns for path in cli.store.rglob("*")}

    before = files()
    for path in PATHS:
        assert ui.request(f"/{ui.token}/{path}").status == 200
        assert ui.request(f"/{ui.token}/{path}", "POST").status == 405
    assert files() == before
    assert ui.get("diff.json", old=outside, new="wf_a").status == 400
    assert ui.get("runs/../data").status == 400
    assert ui.get("runs/wf_outside/data").status == 404


def test_bad_addresses_are_explained(cli, ui):
    assert "is no time" in ui.get("runs.json", since="lately").text
    assert "cannot be sorted" in ui.get("runs.json", sort="size").text
    assert "must be a number" in ui.get("runs.json", limit="-1").text
    assert "Give a text" in ui.get("search.json").text
    assert ids(ui) == [] and not cli.store.exists()


def test_no_odd_value_in_an_address_is_a_server_error(cli, ui):
    store_run(cli.store, "wf_a")
    names = ("since", "tag", "status", "sort", "limit", "most", "text", "old", "call", "attempt")
    odd = ("", "-1", "9" * 5000, "²", "\0", b"\xed\xa0\xbd", "..", "(", "=", "0001-01-01")
    chance = random.Random(0)
    for path in PATHS[1:]:
        for _ in range(8):
            query = urlencode({name: chance.choice(odd) for name in chance.sample(names, 3)})
            address = f"/{ui.token}/{path}{'&' if '?' in path else '?'}{query}"
            assert ui.request(address).status in (200, 400, 404), address


def test_the_sums_are_those_of_usage_also_with_a_later_price_and_a_period(cli, ui):
    store_run(cli.store, "wf_old", 3, at=now() - 3 * DAY)
    store_run(cli.store, "wf_across", 600, at=now() - 3900 * SECOND, name="long")
    store_run(cli.store, "wf_free", model="own", usage=ev.Usage(input_tokens=10**6))
    cli.write(cli.home / ".config/flowtape/flowtape.toml", "[prices.own]\ninput = 2\noutput = 2\n")

    for period in ({}, {"since": datetime.fromtimestamp(now() // SECOND - 3600, UTC).isoformat()}):
        listed = ui.json("runs.json", **period)
        for by in ("day", "workflow"):
            got = [(row[by], round(row["spent"]["priced_usd"], 10)) for row in listed[f"{by}s"]]
            assert got == [
                (row[by], row["cost_usd"]) for row in flowtape.usage(by=by, **period).rows
            ]
        assert ids(ui, **period) == [run.run_id for run in flowtape.list_runs(**period)]
    assert ids(ui, sort="-cost") == ["wf_free", "wf_across", "wf_old"]
    assert ids(ui, sort="calls", limit=2) == ["wf_free", "wf_old"]


def test_filters_narrow_the_list_and_a_search(cli, ui, monkeypatch):
    Journal("wf_away", name="review").end("failed").save(cli)
    (Journal("wf_broken").save(cli) / "journal.jsonl").write_text("nonsense\nmore\n")
    monkeypatch.setenv("FLOWTAPE_USER", "ada")
    mine = flowtape.run(cli.script("return 'fine'"), backend="dry", tags={"team": "a"}).run_id

    assert ids(ui) == [mine, "wf_away", "wf_broken"]
    assert ids(ui, status="damaged") == ["wf_broken"] and ui.json("runs.json")["damaged"] == 1
    assert ids(ui, name="REV") == ids(ui, status="failed") == ids(ui, project="/") == ["wf_away"]
    for only in ({"user": "ada"}, {"tag": "team=a"}, {"project": cli.project}, {"backend": "dry"}):
        assert ids(ui, **only) == [mine]
        assert [
            each["run"]["id"] for each in ui.json("search.json", text="fine", **only)["runs"]
        ] == [mine]


def test_the_list_notices_a_run_that_grows_is_killed_is_replaced_or_is_removed(cli, ui):
    def seen():
        return [(run["status"], run["calls"]) for run in ui.json("runs.json")["runs"]]

    folder = cli.store / "runs/wf_a"
    with Writer(folder) as journal:
        journal.append(ev.RunCreated(format=ev.FORMAT, run_id="wf_a", at=0))
        for event in attempt(2, at=0):
            journal.append(event)
            journal.flush()
            if isinstance(event, ev.CallMade):
                assert seen() == [("running", event.call)]
        assert seen() == [("running", 2)]
    assert seen() == [("interrupted", 2)]
    shutil.rmtree(folder)
    store_run(cli.store, "wf_a", 3)
    assert seen() == [("completed", 3)]
    assert "Task 3" in ui.get("runs/wf_a/call", call=3).text
    shutil.rmtree(folder)
    assert seen() == []


def test_secrets_are_hidden(cli, ui):
    key = "sk-ant-" + "a1" * 20
    run = flowtape.run(cli.script(f"return await agent('Use {key}')"), backend="dry").run_id
    both = {"old": run, "new": run}
    for response in (
        ui.get("search.json", text="Use sk-"),
        ui.get("search.json", text="a1a1"),
        ui.get("calls.json", old_call=1, **both),
        ui.get(f"runs/{run}/call", call=1),
    ):
        assert "[hidden]" in response.text and "a1a1a1a1" not in response.text


def test_the_browser_gets_a_private_file_and_no_token(cli):
    os.mkfifo(told := cli.home / "told")
    browser = cli.write("browser", f'#!/bin/sh\necho "$@" > {told}\n')
    browser.chmod(0o700)
    with cli.start("ui", env={"BROWSER": str(browser), "TMPDIR": str(cli.home)}) as process:
        ui, words = Ui(process.stdout.readline().strip()), told.read_text()
        page = Path(urlsplit(words.strip()).path)
        assert ui.token not in words and ui.url in page.read_text()
        assert page.parent.stat().st_mode & 0o077 == 0
        assert ui.url.startswith("http://127.0.0.1:") and ids(ui) == []
        process.terminate()
        assert ui.token not in process.communicate()[1]
    assert not page.parent.exists()


def test_a_port_in_use_is_said_so():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(flowtape.InputError, match="in use"),
    ):
        Server(Context.current(), taken.getsockname()[1])
