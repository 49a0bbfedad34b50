import json
import re
import stat
from pathlib import Path

import pytest

from flowtape._exporters.page import document
from flowtape._exporters.page.analysis import analyse
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.reader import read
from flowtape.operations.page import destination
from tests.support.journals import Journal

MARKUP = "</script><!-- data --><img src=x>"


def embedded(page):
    return json.loads(re.search('<script type="application/json" id="run">(.*?)</script>', page)[1])


def test_the_page_is_private_whole_and_holds_markup_only_as_text(cli):
    script = "await agent(args, { label: args, phase: args }); log(args); throw Error(args)"
    run_id = cli.run(script, "--args", MARKUP, exit=1)["run_id"]
    path = Path(cli("view", "last").stdout.strip())
    page = path.read_text()
    assert path == cli.project / f"{run_id}.html"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert "<img" not in page and page.count("</script>") == 2
    assert "A dry run" in page and "The script failed" in page
    assert embedded(page)["calls"][0]["prompt"] == MARKUP


def test_audit_findings_and_what_an_import_lacks_are_on_the_page(cli):
    journal = Journal(imported=ev.Imported(client="claude-code", path="/x", missing=("args",)))
    journal.answer(journal.call("bad"), error="broke")
    journal.end("degraded").save(cli)
    done = cli("view", "wf_hand", "-o", "out.html", "--json").json
    page = Path(done["path"]).read_text()
    assert done["analysis"]["critical_path"] == [1]
    assert "<code>swallowed-failure</code>" in page
    assert "Missing from that recording: args." in page


def test_a_run_without_an_attempt_has_a_page(cli):
    (Journal().save(cli) / "journal.jsonl").write_text("")
    assert "has no attempt" in Path(cli("view", "wf_hand").stdout.strip()).read_text()
    assert "Cannot write" in cli("view", "wf_hand", "-o", "no/such.html", exit=2).stderr


def test_the_page_goes_nowhere_that_it_should_not(cli):
    recording = Journal("../../wf_x", imported=ev.Imported(client="c", path="/x")).recording
    recording.path = cli.write("theirs/journal.jsonl", "").parent
    assert destination(recording, cli.project) == cli.project / "______wf_x.html"
    for output in (recording.path, cli.write("mine/journal.jsonl", "")):
        with pytest.raises(InputError):
            destination(recording, output)


def test_a_run_too_large_for_a_browser_has_its_long_texts_shortened(cli, monkeypatch):
    run = cli.run("await agent('x'.repeat(5000)); await agent('short')")
    recording = read(Path(run["path"], "journal.jsonl"))
    attempt = recording.run.latest
    monkeypatch.setattr(document, "MOST_CONTENT", 4000)
    page = document.render(recording, attempt, analyse(attempt), [], str)
    long, short = (call["prompt"] for call in embedded(page.decode())["calls"])
    assert long.startswith("x" * 1000 + "…") and short == "short"
