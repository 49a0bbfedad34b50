"""What an audit finds, and the reasons that it gives."""

import json

import pytest
from msgspec.structs import replace

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage.reader import read
from flowtape._replay.compare.changes import changed_words
from tests.support.languages import JAVASCRIPT
from tests.support.recordings import audit
from tests.support.staged import Stage

CALLS = "return await parallel(args.map(([prompt, options]) => () => agent(prompt, options)))"


def found(report):
    return {finding.code: finding for finding in report.findings}


def reasons(stage):
    decisions = audit(stage.recording).calls
    return [each.why for each in decisions if each.attempt == stage.latest.number]


def forged(recording, kind, **changes):
    """The recording with its first event of a kind changed, and the whole chain made anew."""
    events = list(recording.events)
    index = next(index for index, event in enumerate(events) if type(event) is kind)
    events[index] = replace(events[index], **changes)
    return Recording.of(events, recording.path)


@pytest.fixture
def resumed(cli):
    stage = Stage()
    stage.run(cli.script(CALLS), [["One", {"schema": {"type": "object"}}], ["Two"], ["Three"]])
    stage.resume([["Two"], ["Three"]])
    return stage.recording


def test_a_clean_run_audits_in_a_few_lines_and_lists_every_call_on_request(cli):
    stage = Stage()
    stage.run(JAVASCRIPT.write(cli, "parallel"), [f"Task {n} \x1b[2J" for n in range(40)])
    head, run_id = stage.recording.head, stage.recording.run.id
    assert cli("audit", "last", "--head", head).stdout.splitlines() == [
        f"ok: test {run_id} (completed)",
        f"chain: {len(stage.recording.events)} events, head {head}",
        "keys: 40 of 40 match (k1)",
        "attempt 1: 40 calls (40 live)",
    ]
    listed = cli("audit", "last", "--calls").stdout
    assert len(listed.splitlines()) == 44 and "\x1b" not in listed

    stage.resume()
    report = cli("audit", "last", "--json").json
    assert (report["ok"], report["paid_twice"], report["findings"]) == (True, 0, [])
    assert (report["keys"]["checked"], report["keys"]["matched"]) == (80, 80)
    assert [each["decision"] for each in report["calls"]] == ["live"] * 40 + ["reused"] * 40
    assert report["calls"][-1]["cause"] == {"attempt": 1, "call": 40}
    assert (
        "those are intact, and more follow" in cli("audit", "last", "--head", head, exit=1).stdout
    )


def test_a_changed_line_is_an_error_that_names_it(cli, resumed):
    journal = resumed.path / "journal.jsonl"
    lines = journal.read_bytes().splitlines(keepends=True)
    number = next(n for n, line in enumerate(lines, 1) if b'"prompt":"Two"' in line)
    lines[number - 1] = lines[number - 1].replace(b"Two", b"Ten")
    journal.write_bytes(b"".join(lines))
    report = cli("audit", "last", "--json", exit=1).json
    first = report["findings"][0]
    assert (report["ok"], first["code"], first["line"]) == (False, "broken-chain", number)


def test_a_journal_cut_anywhere_is_ok_unless_its_head_is_known(resumed):
    journal, summary = resumed.path / "journal.jsonl", resumed.path / "run.json"
    whole, saved = journal.read_bytes(), summary.read_bytes()
    line_ends = [index + 1 for index, byte in enumerate(whole[:-1]) if byte == 10]
    for size in (0, *line_ends, *range(1, len(whole) - 1, 97)):
        journal.write_bytes(whole[:size])
        cut = read(journal, damaged=True)
        summary.write_bytes(saved)
        assert not audit(cut).ok and not audit(cut, resumed.head).ok
        # As after a power cut, when run.json had reached the disk and the journal had not.
        summary.write_bytes(saved.replace(b'"completed"', b'"running"'))
        assert audit(cut).ok == bool(cut.events)
        summary.unlink()
        assert audit(cut).ok == bool(cut.events)


@pytest.mark.parametrize("status", [b'"completed"', b'"running"'])
def test_a_last_line_that_contradicts_run_json_fails_the_audit(resumed, status):
    journal, summary = resumed.path / "journal.jsonl", resumed.path / "run.json"
    summary.write_bytes(summary.read_bytes().replace(b'"completed"', status))
    start, _, end = journal.read_bytes().rpartition(b'"completed"')
    journal.write_bytes(start + b'"interrupted"' + end)
    report = audit(read(journal))
    assert not report.ok and "summary-mismatch" in found(report)
    # A copy under another name is not what the run.json beside it describes.
    assert audit(read(journal.rename(journal.with_name("old.jsonl")))).ok


@pytest.mark.parametrize(
    ("kind", "changes", "code"),
    [
        (ev.CallMade, {"prompt": "Another"}, "wrong-key"),
        (ev.SourceStored, {"text": "return 1"}, "wrong-source"),
        (ev.SchemaStored, {"schema": {}}, "wrong-schema"),
        (ev.Reused, {"from_call": 3}, "wrong-reuse"),
    ],
)
def test_a_forgery_with_a_whole_chain_is_found_by_its_hashes(resumed, kind, changes, code):
    report = audit(forged(resumed, kind, **changes))
    assert not report.ok and found(report)[code].severity == "error"
    assert (report.keys.matched < report.keys.checked) == (kind in (ev.CallMade, ev.SchemaStored))


def test_a_forged_result_is_found_only_by_a_head_kept_elsewhere(resumed):
    forgery = forged(resumed, ev.Returned, value="forged")
    assert audit(forgery).ok
    assert audit(resumed, f" {resumed.head.upper()}\n").ok
    for head in (resumed.head, "", forgery.head[:8]):
        assert found(audit(forgery, head))["wrong-head"].severity == "error"


def test_each_kind_of_edit_is_told_in_plain_words(cli):
    def schema(kind):
        return {"schema": {"type": "object", "properties": {"n": {"type": kind}}}}

    stage = Stage()
    old = [
        ["Review the parser for bugs"],
        ["Keep this"],
        ["Rank them", {"model": "haiku"}],
        ["Count them", schema("string")],
        ["Dropped altogether"],
        ["Keep that"],
        ["Write a haiku", {"label": "poem"}],
    ]
    new = [
        ["A question that nobody has put"],
        ["Compose some limericks", {"label": "poem"}],
        ["Review the lexer for subtle bugs"],
        ["Keep this"],
        ["Rank them", {"model": "opus", "effort": "high"}],
        ["Count them", schema("integer")],
        ["Keep that"],
    ]
    stage.run(cli.script(CALLS), old)
    stage.resume(new)
    assert reasons(stage) == [
        "new",
        'prompt changed: "Write a haiku" → "Compose some limericks"',
        'prompt changed: "parser" → "lexer", added "subtle"',
        "result of call 2 of attempt 1",
        'option changed: effort from nothing to "high"; option changed: model from "haiku" to "opus"',
        'option changed: schema.properties.n.type from "string" to "integer"',
        "result of call 6 of attempt 1",
    ]


def test_a_changed_agent_definition_is_a_changed_option(cli):
    stage = Stage()
    definition = "---\nname: critic\ndescription: Finds fault\n---\nBe {} about what you read.\n"
    cli.write(".claude/agents/critic.md", definition.format("kind"))
    stage.run(cli.script("return agent('Look', { agentType: 'critic' })"))
    cli.write(".claude/agents/critic.md", definition.format("harsh"))
    assert stage.resume() == ["Look"]
    assert reasons(stage) == ["""option changed: agentType's definition "kind" → "harsh\""""]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("a b\nc", "a  b c", "only in white space"),
        ("a b c", "a c", 'removed "b"'),
        ("a x b x c x d", "A x B x C x D", '"a" → "A", "b" → "B", "c" → "C", and 1 more'),
        ("文" * 99 + "旧", "文" * 99 + "新", f'"…{"文" * 15}旧" → "…{"文" * 15}新"'),
        ("x y " * 50_000, "y x " * 50_000, f'"{"x y " * 14}x y…" → "{"y x " * 14}y x…"'),
    ],
    ids=["spaces", "removed", "many", "no spaces", "huge"],
)
def test_changed_words_are_short_whatever_the_prompts(old, new, words):
    assert changed_words(old, new) == words


def test_work_paid_for_twice_is_counted_with_its_price_and_its_cause(cli):
    stage = Stage("reported")
    stage.run(JAVASCRIPT.write(cli, "sequence"), ["write a fix", "write docs", "read the tests"])
    stage.resume(["write a better fix", "write docs", "read the tests"])
    assert reasons(stage)[1:] == [
        "follows call 1 (write a better fix), a writing call that ran again",
        "follows call 2 (write docs), a writing call that ran again after call 1 (write a better fix)",
    ]
    report = audit(stage.recording)
    assert (report.ok, report.paid_twice, report.paid_twice_usage.cost_usd) == (True, 2, 0.5)
    finding = found(report)["paid-twice"]
    assert finding.calls == [2, 3] and "200 tokens ($0.5000)" in finding.message


def test_trouble_that_a_script_hides_is_a_warning_until_it_is_mended(cli):
    stage = Stage()
    stage.fails = "Fail".__eq__
    body = """
        const thunks = args.map(item => () => agent(item.text.trim() + (item.more ? item.x : '')))
        return (await parallel(thunks)).filter(Boolean)"""
    items = [{"text": "Fail"}, {}, {"text": "Check ", "more": True}, {"text": "Is it undefined?"}]
    stage.run(cli.script(body), items)
    findings = found(audit(stage.recording))
    assert {code: (each.severity, each.calls) for code, each in findings.items()} == {
        "swallowed-failure": ("warning", [1]),
        "swallowed-error": ("warning", []),
        "undefined-in-prompt": ("warning", [2]),
    }
    stage.resume([{"text": "Check"}])
    assert {each.severity for each in audit(stage.recording).findings} == {"info"}


def test_a_denied_tool_is_found_and_its_call_runs_again_with_more_permissions(cli):
    stage = Stage("reported")
    stage.run(cli.script("return agent('write a fix')"))
    stage.recording = forged(stage.recording, ev.ToolUsed, state="denied")
    lines = [line + b"\n" for line in stage.recording.lines()]
    (stage.recording.path / "journal.jsonl").write_bytes(b"".join(lines))

    assert stage.resume() == []
    finding = found(audit(stage.recording))["denied-tool"]
    assert (finding.severity, finding.attempt) == ("warning", 2) and "Edit" in finding.message
    assert stage.resume(allow_tools="Edit") == ["write a fix"]
    assert reasons(stage) == ["was denied Edit in attempt 1, so it runs again"]


def test_an_answer_that_shrank_to_fit_its_schema_is_suspicious(cli):
    answers = {"Shrink": ["analysis " * 100, "n/a"], "Repair": ["analysis " * 100] * 2}
    for prompt, (first, second) in answers.items():
        cli.write(f"{prompt}.1", json.dumps({"wrong": first}))
        cli.write(f"{prompt}.2", json.dumps({"text": second}))
    cli.write("agent.sh", "p=$(grep -oE 'Shrink|Repair' | head -1); cat $p.1; cp $p.2 $p.1")
    schema = {"type": "object", "required": ["text"]}
    args = json.dumps([[prompt, {"schema": schema}] for prompt in answers])
    cli.run(CALLS, "--args", args, "--backend", "command", "--command", "sh agent.sh")
    findings = {each["code"]: each for each in cli("audit", "last", "--json").json["findings"]}
    assert findings["suspicious-retry"]["calls"] == [1]
    assert findings["incomplete-usage"]["calls"] == [1, 2]
