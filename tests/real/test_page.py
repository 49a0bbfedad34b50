"""The page in headless Chromium. Every test also fails on a console error or on a stray request."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest

import flowtape
from flowtape._recorder.context import Context
from flowtape._recorder.journal import events as ev
from flowtape._recorder.platform.clock import now
from flowtape.operations.reports.page import served_json, served_page, whole_page
from tests.support.file_agents import Project, sequence
from tests.support.journals import EPOCH, SECOND, Journal

pytestmark = pytest.mark.real

TOOLS = Path(os.environ.get("FLOWTAPE_TEST_TOOLS") or Path.home() / ".cache/flowtape-test-tools")
# Its requests are answered within the browser's driver.
SERVED = "http://127.0.0.1:8000/token/runs/wf_hand/"
PHONE = {"viewport": {"width": 390, "height": 700}, "has_touch": True}
MARKUP = '</script><img src="x.png" onerror="document.title=1"><b>bold</b>'
SCRIPT = """
const schema = { type: 'object', properties: { n: { type: 'integer' } }, required: ['n'] }
phase('Ask')
await parallel([
  () => agent('Quick', { label: 'quick' }),
  () => agent('Slow [[delay=300]][[bad=1]][[json={"n":41}]]', { label: 'slow', schema }),
  () => agent('Broken [[fail=400]]', { label: 'broken' }),
])
phase(args)
log(args)
return await agent(args, { label: args })
"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=TOOLS / "chromium/chromium",
            args=["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND"],
            env={"PATH": "/usr/bin:/bin", "HOME": str(tmp_path_factory.mktemp("home"))},
        )
        yield browser
        browser.close()


@pytest.fixture
def visit(browser):
    trouble, pages = [], []

    def visit(address, fragment="", serve=None, **options):
        pages.append(page := browser.new_page(offline=not serve, **options))
        page.set_default_timeout(20_000)
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.on("request", lambda each: each.url.startswith(address) or trouble.append(each.url))
        if serve:
            page.route("**/*", serve)
        page.goto(address + fragment)
        page.wait_for_selector("main")
        return page

    yield visit
    for page in pages:
        page.unroute_all(behavior="ignoreErrors")
        page.context.close()
    assert trouble == []


@pytest.fixture
def view(cli, visit):
    """Open the page of a stored run, or of a journal that was written by hand."""

    def view(run="last", fragment="", *, transcripts=False, **options):
        if isinstance(run, Journal):
            page = b"".join(whole_page(Context.current(), run.recording, transcripts=transcripts))
            (path := cli.project / "page.html").write_bytes(page)
        else:
            path = Path(flowtape.view(run, transcripts=transcripts).path)
        return visit(path.as_uri(), fragment, **options)

    return view


def in_thread(function, *arguments, **options):
    """The browser's driver keeps an event loop running in this thread."""
    with ThreadPoolExecutor() as pool:
        return pool.submit(function, *arguments, **options).result()


def expect(page, selector):
    from playwright.sync_api import expect

    return expect(page.locator(selector))


def labels(page):
    return page.locator(".call .label").all_text_contents()


def figure(page, name):
    return page.locator(f"#figures div:has(dt:text-is('{name}')) dd:not(.more)").all_inner_texts()


def rows(page, card):
    return [row.locator("td").all_inner_texts() for row in page.locator(f"{card} tbody tr").all()]


def answer(journal, call, seconds, value="done"):
    delivery, at = journal.recording.run.last_delivery + 1, EPOCH + round(seconds * SECOND)
    journal.add(ev.Answered(call=call, delivery=delivery, at=at, value=value))


def spend(journal, call, model="m", **usage):
    at = journal.attempt.last_at
    usage = ev.Usage(**usage)
    journal.add(
        ev.RequestMade(call=call, provider="p", model=model, usage=usage, started=at, at=at)
    )


def fan_out(*names):
    journal = Journal()
    for call in [journal.call(name) for name in names]:
        spend(journal, call, input_tokens=1000, cost_usd=call / 8)
        answer(journal, call, call)
    return journal.end()


def test_search_filters_and_details(cli, api, view):
    cli.run(SCRIPT, "--args", MARKUP, exit=3)
    page = view(viewport={"width": 1500, "height": 900})
    assert labels(page)[:3] == ["quick", "slow", "broken"]
    assert "swallowed-failure" in page.inner_text("#findings")
    assert page.locator("#call-2 .retried").count() == page.locator("#call-1 .wait").count() == 1

    for name, expected in (("failed 1", ["3"]), ("critical path 2", ["2", "4"])):
        page.get_by_role("button", name=name).click()
        expect(page, ".call .index").to_have_text(expected)
        page.get_by_role("button", name=name).click()
    page.fill("#search", '"N": 41')
    assert (labels(page), page.inner_text("#matches")) == (["slow"], "1 of 4 calls")

    page.click("#barriers a")
    page.click("text=Rejected output")
    for expected in ("Slow [[delay=300]]", '"n": 41', "'n' is a required property", '"wrong"'):
        assert expected in page.inner_text("#detail")

    page.click("#call-4")
    assert page.locator("#detail .block").all_inner_texts() == [MARKUP, f"R:{MARKUP}"]
    assert MARKUP in page.inner_text("#log") and MARKUP in page.inner_text("#by-phase")
    assert page.locator("img, b").count() == 0


def test_a_call_has_a_link_that_outlasts_reload_and_back(view):
    page = view(fan_out("one", "two", "three"))
    page.click("#call-1")
    page.fill("#search", "t")
    page.click("[data-sort=cost]")
    page.click("#call-2")
    assert page.url.endswith("#attempt=1&call=2&q=t&sort=cost")
    page.reload()
    expect(page, "#detail h2").to_have_text("two")
    assert (labels(page), page.input_value("#search")) == (["three", "two", "one"], "t")
    page.go_back()
    expect(page, "#detail h2").to_have_text("one")
    page.go_back()
    expect(page, "#detail").to_be_hidden()

    # The write that typing has put off must not undo a link that is followed before it.
    page.evaluate("""async () => {
      for (const text of 'ab') search.value = text, search.dispatchEvent(new Event('input'))
      history.pushState(null, '', '#call=3')
      await new Promise(done => setTimeout(done, 500))
    }""")
    assert page.url.endswith("#call=3")

    for fragment, said in (("#call=9", "no call 9"), ("#attempt=4", "no attempt 4")):
        page = view(fan_out("one"), fragment)
        expect(page, "#trouble").to_contain_text(said)
        assert labels(page) == ["one"]


def test_every_figure_is_the_commands_and_a_resume_explains_itself(cli, api, view):
    script = """
    const schema = { type: 'object', properties: { n: { type: 'integer' } }, required: ['n'] }
    await agent('Same', { label: 'same', phase: 'A' })
    await agent('Retried [[bad=1]]', { label: 'retried', phase: 'A', schema })
    await agent(`Be ${args} [[out=9000]][[delay=1000]]`, { label: 'edited', phase: 'B', model: 'claude-sonnet-4-5' })
    """
    cli.run(script, "--args", "quick")
    cli("resume", "last", "--args", "careful")
    page, audit = view(), cli("audit", "last", "--json").json

    assert labels(page) == ["same", "retried", "edited"]
    page.click("#call-3")
    assert audit["calls"][-1]["why"] in page.inner_text("#detail")
    assert '"quick" → "careful"' in page.inner_text("#detail")
    page.click("#call-1")
    assert "R:Same" in page.inner_text("#detail")

    def dollars(amount):
        return f"${amount:.4f}"

    for by in ("phase", "model"):
        usage = cli("usage", "last", "--by", by, "--json").json
        counts = ("input_tokens", "cache_read_tokens", "output_tokens")
        assert [row[:5] for row in rows(page, f"#by-{by}")] == [
            [row[by], *(f"{row[name]:,}" for name in counts), dollars(row["cost_usd"])]
            for row in usage["rows"]
        ]
    assert page.locator("#waste strong").all_inner_texts() == [
        dollars(each["cost_usd"]) for each in audit["waste"]
    ]
    page.click("#figures button")
    expect(page, "#waste li:has-text('schema-retry')").to_be_in_viewport()

    for number in (1, 2):
        page.click(f"#attempts a:nth-child({number})")
        expect(page, "[aria-current]").to_contain_text(f"Attempt {number}")
        calls = [cli("show", "last", call, "--attempt", number, "--json").json for call in "123"]
        spent = dollars(sum(call["usage"]["cost_usd"] for call in calls))
        tokens = sum(
            call["usage"]["input_tokens"] + call["usage"]["output_tokens"] for call in calls
        )
        total = dollars(usage["total"]["cost_usd"])
        assert figure(page, "Cost") == [spent, f"{total} over 2 attempts"]
        assert (figure(page, "Tokens")[0], figure(page, "Calls")[0]) == (f"{tokens:,}", "3")
        assert spent in page.inner_text("[aria-current]")
        text = cli("show", "last", "--attempt", number).stdout
        time, count, cost = re.search(r"edited +(\S+) +(\S+) +(\$\S+)", text).groups()
        page.click("#call-3")
        assert [page.inner_text(f"#call-3 .{name}") for name in ("time", "cost")] == [time, cost]
        assert f"{count} tokens · {cost}" in page.inner_text("#detail")


def test_a_price_that_was_set_later_counts_and_ranks(cli, view):
    journal = Journal()
    for model, tokens in (("small", 9_000_000), ("large", 1_000_000)):
        spend(journal, call := journal.call(model), model, input_tokens=tokens)
        answer(journal, call, call)
    folder = journal.end().save(cli)
    assert figure(view(folder), "Cost")[0] == "unknown"

    prices = "[prices.small]\ninput = 0.125\noutput = 1\n[prices.large]\ninput = 1500\noutput = 1\n"
    cli.write("flowtape.toml", prices)
    page = view(folder, "#sort=cost")
    printed = re.findall(r"\$[\d,.]+", cli("usage", folder, "--by", "model").stdout)
    assert printed == ["$1,500.00", "$1.12", "$1,501.12"]
    assert [*(row[-1] for row in rows(page, "#by-model")), figure(page, "Cost")[0]] == printed
    assert page.locator(".call .cost").all_inner_texts() == printed[:2]


def pipeline(*, report):
    """Four items go through two stages of 300 ms, except the last, which takes 1.5 s and 6 s."""
    journal, second = Journal(), {}

    def call(label, line):
        number, at = len(journal.attempt.calls) + 1, journal.attempt.last_at
        after = journal.recording.run.last_delivery
        journal.add(
            ev.CallMade(call=number, prompt="", label=label, line=line, after=after, at=at),
            ev.TryStarted(call=number, backend="claude", at=at),
        )
        return number

    first = {item: call(f"draft {item}", 1) for item in "abcd"}
    for items, drafted, edited in (("abc", 0.3, 0.6), ("d", 1.5, 7.5)):
        for item in items:
            answer(journal, first[item], drafted)
            second[item] = call(f"edit {item}", 2)
        for item in items:
            answer(journal, second[item], edited)
    if report:
        answer(journal, call("report", 3), 7.8)
    return journal.end()


def test_the_straggler_is_the_slow_stage_and_a_pipeline_alone_has_no_barrier(cli, view):
    folder = pipeline(report=True).save(cli)
    page, (barrier,) = view(folder), flowtape.view(folder).analysis.barriers
    assert page.locator("#barriers a").all_inner_texts() == ["edit d"]
    assert 6 < barrier.held / SECOND < 7
    assert figure(page, "Lost at barriers")[0] == f"{barrier.held / SECOND:.1f}s"
    assert figure(view(pipeline(report=False)), "Lost at barriers") == ["0ms", "no result waited"]


def test_two_equal_stragglers_both_count(view):
    journal = Journal()
    calls = [journal.call(name) for name in ("a", "b", "c", "slow", "as slow")]
    for call, seconds in zip(calls, (1, 1, 1, 9, 9), strict=True):
        answer(journal, call, seconds)
    answer(journal, journal.call("report"), 10)
    page = view(journal.end())
    assert sorted(page.locator("#barriers a").all_inner_texts()) == ["as slow", "slow"]
    assert figure(page, "Lost at barriers") == ["8.0s", "80% of the time"]


def test_reused_results_do_not_wait(cli, api, view):
    script = (
        "await parallel(['a', 'b', args].map(p => () => agent(p))); await agent('after ' + args)"
    )
    cli.run(script, "--args", "c")
    cli("resume", "last", "--args", "d [[delay=200]]")
    page = view()
    assert page.locator(".call .bar.reused").count() == 2
    assert page.locator(".call .wait").count() == 0
    assert figure(page, "Lost at barriers") == ["0ms", "no result waited"]


def left_to_right(page, selector, words):
    """Return the words in the order in which they stand on the screen."""
    script = """(node, words) => words.map(word => {
      const texts = document.createTreeWalker(node, NodeFilter.SHOW_TEXT), range = new Range()
      while (texts.nextNode() && !texts.currentNode.data.includes(word));
      const at = texts.currentNode.data.indexOf(word)
      range.setStart(texts.currentNode, at), range.setEnd(texts.currentNode, at + word.length)
      return range.getBoundingClientRect().left
    })"""
    lefts = page.locator(selector).first.evaluate(script, words)
    return [word for _, word in sorted(zip(lefts, words, strict=True))]


def test_long_numbers_and_right_to_left_text_are_shown_as_they_are(view):
    journal, words = Journal(), ["שלום", "main", "עולם", "!"]
    text = " ".join(words)
    journal.add(
        ev.CallMade(call=1, prompt=text, label=text, phase="שלב", line=3, at=EPOCH),
        ev.TryStarted(call=1, backend="claude", at=EPOCH),
        ev.Logged(text=text, at=EPOCH),
    )
    answer(journal, 1, 1, {"id": 1234567890123456789, "2": 1, "מפתח": "ערך"})
    page = view(journal.end(), "#call=1")
    assert '"id": 1234567890123456789,\n  "2"' in page.inner_text("#detail")
    for selector in ("#call-1 .label", "#detail h2", "#detail .block", "#log .block"):
        assert left_to_right(page, selector, words) == words[::-1], selector
    assert left_to_right(page, "#detail .code", ["מפתח", "ערך"]) == ["מפתח", "ערך"]


def test_labels_keep_what_tells_them_apart_and_hide_nothing(cli, view):
    path = "review:packages/some/very/deep/folder/of/the/repository/that/goes/on/"
    page = view(fan_out(f"{path}one.py", f"{path}two.py", "long " * 5000 + "end"), "#call=3")
    assert [each[-6:] for each in labels(page)] == ["one.py", "two.py", "ng end"]
    cut = "nodes => nodes.filter(node => node.scrollWidth > node.clientWidth).length"
    assert page.locator(".call .label").evaluate_all(cut) == 0
    assert page.locator("#detail > header").bounding_box()["height"] < 150

    page = view(
        fan_out(f"{path}one/{path}", f"{path}two/{path}", f"Item 1 {path}", f"Item 2 {path}")
    )
    for label, word in zip(labels(page), ("one", "two", "Item 1", "Item 2"), strict=True):
        assert word in label and "…" in label

    cli.run("for (const n of ['one', 'two']) await agent('Review this. '.repeat(9) + n + '.py')")
    assert [each[-6:] for each in labels(view())] == ["one.py", "two.py"]


def test_on_a_phone_costs_are_in_sight_and_a_call_opens_on_screen(view):
    page = view(fan_out(*(f"call {n}" for n in range(30))), **PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    for selector in ("#call-1 .cost", "#by-model td:last-child", "#figures dt:text('Cost')"):
        box = page.locator(selector).bounding_box()
        assert box["x"] + box["width"] <= 390, selector
    page.tap("#call-2")
    expect(page, "#detail .block >> nth=0").to_be_in_viewport(ratio=1)
    page.tap("[aria-label=Close]")
    expect(page, "#call-2").to_be_in_viewport()


def test_what_an_agent_did_is_shown_and_found(cli, view):
    journal = Journal()
    answer(journal, journal.call("idle"), 1)
    call = journal.call("busy", transcript="t.jsonl")
    tool = {
        "name": "Grep",
        "summary": "renew_lease",
        "state": "done",
        "started": EPOCH,
        "at": EPOCH,
    }
    journal.add(ev.ToolUsed(call=call, id="t", **tool))
    for size in (1000, 4000):
        spend(journal, call, input_tokens=size, cache_read_tokens=size - 1000)
    answer(journal, call, 2)
    folder = journal.end().save(cli)
    blocks = [
        {"type": "tool_use", "name": "Grep", "input": {"pattern": "renew_lease", "path": "queue"}},
        {"type": "tool_result", "content": f"lease.py:7\n{MARKUP}"},
    ]
    (folder / "t.jsonl").write_text(json.dumps({"type": "user", "message": {"content": blocks}}))

    page = view(folder, "#q=grep+renew_lease&call=2")
    assert labels(page) == ["busy"] and "--transcripts" in page.inner_text("#detail")
    heights = [each.bounding_box()["height"] for each in page.locator(".context span").all()]
    assert heights[1] == pytest.approx(4 * heights[0], abs=1)

    page = view(folder, "#q=lease.py&call=2", transcripts=True)
    assert labels(page) == ["busy"]
    for role, shown in (("tool", "queue"), ("output", MARKUP)):
        page.click(f".turn.{role} summary")
        assert shown in page.inner_text(f".turn.{role} .block >> nth=-1")
    assert page.locator("img, b").count() == 0


def test_a_call_shows_its_files_and_its_patch(cli, view):
    project = Project(cli, ["a"])
    in_thread(project.run, sequence("read a; list .", "edit <b>new"))
    project.add_line("a")
    in_thread(project.resume, changed="keep")
    page = view(transcripts=True)
    page.click("#call-1")
    shown = page.inner_text("#detail")
    assert "a changed since" in shown and "the names below ." in shown
    page.click("#call-2")
    assert "added <b>new" in page.inner_text("#detail")
    assert page.text_content(".line.added") == "+edit <b>new\n"


def test_a_served_page_follows_a_live_run_and_keeps_the_readers_place(visit):
    journal, asked = Journal(), []
    for number in range(60):
        journal.call(f"item {number + 1}", phase="Early" if number < 2 else "Late")
    spend(journal, 40, input_tokens=1000, cost_usd=0.5)

    def serve(route):
        address = urlsplit(route.request.url)
        if name := address.path.rpartition("/")[2]:
            asked.append(name)
            query = dict(parse_qsl(address.query))
            route.fulfill(body=served_json(Context.current(), journal.recording, name, query))
        else:
            route.fulfill(body=served_page("../../"), content_type="text/html")

    page = visit(SERVED, serve=serve)
    assert page.evaluate("document.getElementById('home').href") == "http://127.0.0.1:8000/token/"
    assert page.inner_text("#status") == "running" and set(asked) == {"data"}
    running = re.fullmatch(r"ran (\d+)h.*", figure(page, "Critical path")[1])
    assert int(running[1]) == pytest.approx((now() - EPOCH) / SECOND / 3600, abs=1)

    page.evaluate("document.getElementById('timeline').scrollTop = 900")
    page.click("#call-40")
    page.click("#detail summary")
    page.locator("#detail .block").select_text()
    place = (
        page.locator("#call-40").bounding_box()["y"] - page.locator(".chart").bounding_box()["y"]
    )

    answer(journal, 40, 1, "The answer")
    journal.call("added above", phase="Early")
    journal.end()
    expect(page, "#status").to_have_text("completed")
    expect(page, "#detail").to_contain_text("The answer")
    row = page.locator("[aria-selected=true]")
    assert row.bounding_box()["y"] - page.locator(".chart").bounding_box()["y"] == place
    assert page.evaluate("String(getSelection())") == "Do it" and page.is_visible("#detail table")

    page.fill("#search", "the answer")
    expect(page, ".call .label").to_have_text(["item 40"])


def test_ten_thousand_calls_by_keyboard_alone(cli, view):
    script = (
        "await parallel(Array.from({ length: 10000 }, (_, n) => () => agent(`item ${n + 1}.`)))"
    )
    cli.run(script, "--max-agents", 10_000)
    page = view()
    for key in ("/", "Enter", "End", "ArrowUp", "Enter"):
        page.keyboard.press(key)
    assert page.inner_text("#detail h2") == "item 9999."
    assert page.get_attribute("#timeline", "aria-activedescendant") == "call-9999"
    assert page.locator(".call").count() < 100
    # More changes of the address than Chromium allows in ten seconds.
    page.keyboard.type("k" * 250)
    assert page.inner_text("#detail h2") == "item 9749."
    page.wait_for_url("**#attempt=1&call=9749")
    page.keyboard.press("Escape")
    assert page.is_hidden("#detail")

    page.click("#minimap")
    page.wait_for_selector("#call-5000")
    page.keyboard.press("/")
    page.keyboard.type("item 7777.")
    assert labels(page) == ["item 7777."]
    page.keyboard.type("x")
    assert page.is_visible("#nothing")


def test_light_and_dark_and_a_run_that_never_began(cli, view):
    (Journal().save(cli) / "journal.jsonl").write_text("")
    light, dark = (view("wf_hand", color_scheme=scheme) for scheme in ("light", "dark"))
    background = "getComputedStyle(document.body).backgroundColor"
    assert light.evaluate(background) != dark.evaluate(background)
    light.click("#theme")
    assert light.evaluate(background) == dark.evaluate(background)
    assert "NaN" not in light.inner_text("main") and "has no attempt" in light.inner_text("main")
