"""`flowtape ui` in headless Chromium. Every test also fails on an error in a page's script, and on
a request that goes elsewhere or has a Referer or a cookie."""

import csv
import queue
import re
import webbrowser

import pytest

from flowtape._recorder.journal import events as ev
from flowtape._recorder.platform.clock import SECOND, now
from flowtape.web.server import in_browser
from tests.support.billed_runs import store_run
from tests.support.journals import Journal
from tests.support.real_clients import TOOLS

pytestmark = pytest.mark.real

DAY = 86_400 * SECOND
MARKUP = '</script><img src="x.png" onerror="document.title=1"><b>bold</b>'


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    return expect


@pytest.fixture
def visit(cli):
    from playwright.sync_api import sync_playwright

    trouble, requests = [], []

    def visit(**options):
        visit.server = cli.start("ui", "--no-open")
        visit.url = visit.server.stdout.readline().strip()
        page = browser.new_page(timezone_id="UTC", **options)
        page.on("pageerror", trouble.append)
        page.on("console", lambda line: "Policy" in line.text and trouble.append(line.text))
        page.on("request", requests.append)
        page.goto(visit.url)
        return page

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=TOOLS / "chromium/chromium",
            args=["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
        )
        yield visit
        for request in requests:
            assert request.url.startswith((visit.url.partition("?")[0], "file:"))
            assert not request.headers.get("referer")
        assert not any(each.cookies() for each in browser.contexts)
        browser.close()
    assert trouble == []


def test_the_figures_are_those_of_ls_and_usage(cli, visit, expect):
    for number in range(1, 6):
        usage = ev.Usage(
            input_tokens=123_457 * number, output_tokens=9, cost_usd=0.03125 * number**7
        )
        at, name = now() - number // 2 * DAY - 9999 * SECOND, "ab"[number % 2]
        store_run(cli.store, f"wf_{number}", number * 17, at=at + number, name=name, usage=usage)
    store_run(
        cli.store, "wf_unpriced", at=now() - 9 * DAY, name="c", usage=ev.Usage(input_tokens=5)
    )
    store_run(cli.store, "wf_instant", 0, at=now() - 10 * DAY, name="c")
    page = visit()
    expect(page.locator("#runs tbody tr")).to_have_count(7)

    cells = (
        "code",
        ".status",
        ".run",
        ".started",
        ".time",
        ".calls",
        ".tokens",
        ".cost",
        ".backend",
    )
    rows = [
        [row.locator(cell).text_content() for cell in cells]
        for row in page.locator("#runs tbody tr").all()
    ]
    listed = cli("ls", env={"TZ": "UTC"}).stdout.splitlines()[1:]
    assert rows == [re.split(r"  +", line) for line in listed]

    days = list(csv.DictReader(cli("usage", "--by", "day", "--csv").stdout.splitlines()))
    bars = page.locator(".columns [aria-label]")
    expect(bars).to_have_count(len(days))
    table = cli("usage", "--by", "day").stdout
    for bar, day in zip(bars.all(), days, strict=True):
        bar.hover()
        date, cost = re.match(r"(\S+): (\S+), ", page.locator("#day").text_content()).groups()
        assert date == day["day"] and re.search(
            rf"{date} .* {re.escape(cost if day['cost_usd'] else '')}", table
        )
    total = cli("usage", "--json").json["total"]
    expect(page.locator("#sums .value").nth(1)).to_have_text(f"≥${total['priced_usd']:,.2f}")
    dearest = cli("usage", "--json").json["rows"][0]
    expect(page.locator("#workflows li").first).to_have_text(
        f"{dearest['workflow']}${dearest['cost_usd']:,.2f}"
    )


def test_a_live_run_is_followed_in_the_list_and_on_its_page(cli, api, visit, expect):
    page = visit()
    expect(page.locator("#more")).to_contain_text("No runs yet")
    # The first call waits for the mock for as long as the test likes.
    script = cli.script("""
await parallel([() => agent('[[hang]]', { label: 'first' })])
await parallel([() => agent('Zebra [[text=Stripes]]', { label: 'second' }), () => agent('[[hang]]', { label: 'third' })])
""")
    run = cli("run", script, "--detach").stdout.strip()
    try:
        expect(page.locator("#runs .pill")).to_have_text("running")
        page.locator("#runs .run").click()
        expect(page.locator(".call .label")).to_have_text(["first"])
        cli("stop", run, "first")
        expect(page.locator(".call .label")).to_have_text(["first", "second", "third"])
        assert "Zebra" not in page.content()
        page.locator(".call", has_text="second").click()
        expect(page.locator("#detail")).to_contain_text("Zebra")
        expect(page.locator("#masthead .pill")).to_have_text("running")
    finally:
        cli("stop", run, "--now")
    expect(page.locator("#masthead .pill")).to_have_text("interrupted")
    page.get_by_text("All runs").click()
    expect(page.locator("#runs .pill")).to_have_text("interrupted")
    visit.server.kill()
    expect(page.locator("#problem")).to_contain_text("does not answer")


def test_filters_are_kept_in_the_address_and_a_match_leads_to_its_call(cli, api, visit, expect):
    cli.run("await agent('Other')\nawait agent('ОШИБКА ' + args)", "--args", MARKUP, "--tag", "team=a", env={"FLOWTAPE_USER": "ada"})  # fmt: skip
    Journal("wf_marked", name=MARKUP).end("failed").save(cli)
    page = visit()
    rows = page.locator("#runs .run")
    expect(rows).to_have_text(["test", MARKUP])
    page.get_by_role("button", name="team=a").click()
    expect(rows).to_have_text(["test"])
    page.reload()
    expect(rows).to_have_text(["test"])
    page.go_back()
    page.get_by_role("button", name="failed").click()
    expect(rows).to_have_text([MARKUP])
    page.get_by_text("Clear filters").click()
    page.get_by_label("User").select_option("ada")
    expect(rows).to_have_text(["test"])

    page.locator("#text").fill("ошибка")
    expect(page.locator(".match .field")).to_have_text(["prompt", "result"])
    expect(page.locator("mark").first).to_have_text("ОШИБКА")
    expect(page.locator(".excerpt").first).to_have_text(f"ОШИБКА {MARKUP}")
    assert page.locator("img, b").count() == 0
    page.locator(".match").first.click()
    expect(page.locator("#detail")).to_contain_text("ОШИБКА")


def test_two_runs_side_by_side_are_what_diff_says(cli, api, visit, expect):
    body = "await agent('Same')\nreturn await agent(`Count ${args}`, { label: 'count' })"
    old, new = (
        cli.run(body, "--args", "apples"),
        cli.run(f"await agent('More')\n{body}", "--args", "pears"),
    )
    page = visit()
    for run in (new, old):
        page.get_by_label(f"Compare {run['run_id']}").check()
    page.get_by_text("Compare these two").click()

    said = cli("diff", old["run_id"], new["run_id"], exit=1).stdout
    expect(page.locator("h2", has_text="Calls").locator(".note")).to_have_text(
        re.search(r"calls: (.*)", said)[1]
    )
    was, is_now, more = re.search(r"cost: (\S+) → (\S+) \(\+(\S+)\)", said).groups()
    expect(page.locator(".both", has_text="Cost").locator("> div")).to_have_text(
        [was, f"{is_now}+${more}"]
    )
    expect(page.locator(".lines .plus")).to_have_text("+await agent('More')")
    page.locator("summary", has_text="count").first.click()
    expect(page.locator("details .block")).to_have_text(
        ["Count apples", "Count pears", "R:Count apples", "R:Count pears"]
    )


def test_a_long_list_fits_a_phone_and_the_rest_comes_on_request(cli, visit, expect):
    for number in range(105):
        store_run(
            cli.store,
            f"wf_{number}",
            1 + (number == 0),
            at=now() - DAY + number * 9 * SECOND,
            name="long" * 90,
        )
    page = visit(viewport={"width": 390, "height": 800})
    expect(page.locator("#runs .run")).to_have_count(100)
    page.get_by_role("button", name="Cost", exact=True).click()
    expect(page.locator("#runs code").first).to_have_text("wf_0")
    page.get_by_text("Show more").click()
    expect(page.locator("#runs .run")).to_have_count(105)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    cost = page.locator("#runs td.cost").first.bounding_box()
    assert cost["x"] + cost["width"] <= 390


def test_the_private_file_leads_to_the_list(cli, visit, expect, monkeypatch):
    page, opened = visit(), queue.Queue()
    page.goto("about:blank")
    monkeypatch.setattr(webbrowser, "open", opened.put)
    with in_browser(visit.url):
        page.goto(opened.get(timeout=60))
        expect(page.locator("#more")).to_contain_text("No runs yet")
