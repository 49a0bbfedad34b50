import json
import os
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flowtape
from flowtape._recorder.context import Context
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.storage import search
from flowtape._recorder.journal.storage.needle import Needle
from flowtape.cli.commands import search as command
from flowtape.operations.reports.runs import Filter
from flowtape.operations.reports.search import search as search_runs
from tests.support.journals import EPOCH, Journal


def save(cli, prompt, value=None, run_id="wf_hand", **more):
    journal = Journal(run_id, **more)
    journal.add(ev.CallMade(call=1, prompt=prompt, at=EPOCH))
    journal.add(ev.Answered(call=1, delivery=1, value=value, at=EPOCH))
    return journal.end().save(cli)


def places(text, **filters):
    return [(each.attempt, each.call, each.field) for each in flowtape.search(text, **filters)]


def runs(text, **filters):
    return [each.run_id for each in flowtape.search(text, **filters)]


def test_each_field_is_found_once_and_the_journal_s_own_words_are_not(cli):
    journal = Journal()
    call = journal.call("label")
    for state in ("running", "done"):
        tool = {"id": "1", "name": "Bash", "summary": "grep zebra", "started": EPOCH}
        journal.add(ev.ToolUsed(call=call, state=state, at=EPOCH, **tool))
    journal.add(ev.TryFailed(call=call, error=ev.Failure(kind="agent", message="No zebra"), at=0))
    journal.answer(call, error="No zebra")
    journal.add(ev.CallMade(call=2, prompt="Zebra, zebra", at=EPOCH))
    journal.add(ev.Answered(call=2, delivery=2, value={"seen": ["a zebra"]}, at=EPOCH))
    journal.end().save(cli)

    assert places("zebra") == [(1, 1, "tool"), (1, 1, "error"), (1, 2, "prompt"), (1, 2, "result")]
    assert places("bash: grep") == [(1, 1, "tool")]
    assert places("fine") == [(1, None, "result")]
    assert places('"seen": ["a') == places('{"seen":["a') == [(1, 2, "result")]
    assert places("prev") == places("delivery") == places("z.bra") == []


@pytest.mark.parametrize(
    ("held", "typed"),
    [
        ("ОШИБКА доступа", "ошибка Доступа"),
        ("権限がありません", "がありま"),
        ("ΟΔΌΣ", "οδός"),
        ("İSTANBUL ılık", "istanbul ILIK"),
        ("שלום עולם", "עולם"),
        ("ok 🎉 done", "🎉"),
        (unicodedata.normalize("NFD", "Café 한글"), "café 한글"),
        ('say "hi"\n\tC:\\new\\u0041', '"hi"\n\tC:\\new\\u0041'),
        ('"', '"'),
    ],
)
def test_any_language_is_found_also_as_json_inside_a_text(cli, held, typed):
    save(cli, held, {"nested": [held]}, "wf_plain")
    assert places(typed) == [(1, 1, "prompt"), (1, 1, "result")]
    save(cli, f"Judge {json.dumps(held)}", run_id="wf_dumped")
    assert "wf_dumped" in runs(typed)


TEXT = st.text('aAiIİıkKKsSſßẞσΣςéÉe\u0301яЯ日🎉un0 "\\/<:,\n\x01', max_size=8)


@settings(max_examples=150)
@given(
    TEXT, TEXT.filter(str.strip), TEXT, st.sampled_from([str, str.upper, str.lower]), st.booleans()
)
def test_the_quick_look_at_raw_json_misses_no_match(before, text, after, case, only_ascii):
    needle, held = Needle(text), before + case(text) + after
    for each in (held, json.dumps(held)):
        if needle.excerpt(each) is not None:
            assert needle.lines_in(json.dumps(each, ensure_ascii=only_ascii).encode())


def test_a_match_is_found_wherever_a_block_ends(cli, monkeypatch):
    save(cli, "x" * 300 + "zebra" + "y" * 300)
    for size in range(1, 40):
        monkeypatch.setattr(search, "BLOCK_BYTES", size)
        (found,) = flowtape.search("zebra")
        assert found.excerpt == f"…{'x' * 40}zebra{'y' * 80}…"


def test_a_match_names_its_attempt(cli):
    script = cli.script("return await agent(args)")
    first = flowtape.run(script, args="zebra", backend="dry")
    flowtape.resume(first, args="okapi")
    assert (1, 1, "prompt") in places("zebra") and (2, 1, "prompt") in places("okapi")


def test_the_filters_are_those_of_ls(cli):
    os.utime(save(cli, "zebra", run_id="wf_old", cwd=cli.project) / "journal.jsonl", (1, 1))
    save(cli, "zebra", run_id="wf_new", name="review", backend="codex")
    assert runs("zebra") == ["wf_new", "wf_old"]
    assert runs("zebra", here=True) == ["wf_old"]
    assert runs("zebra", name="REV") == runs("zebra", limit=1) == ["wf_new"]
    assert runs("zebra", status="failed") == runs("zebra", tags={"a": "b"}) == []
    with pytest.raises(flowtape.InputError, match="Give a text"):
        flowtape.search(" ")


def test_a_damaged_run_is_searched_and_an_unreadable_one_is_named(cli):
    journal = save(cli, "zebra") / "journal.jsonl"
    journal.write_bytes(b"\xef\xbb\xbfzebra \xff\n" + journal.read_bytes().replace(b"\n", b"\r\n"))
    (save(cli, "zebra", run_id="wf_lost") / "journal.jsonl").unlink()
    with pytest.warns(UserWarning, match="Cannot read .*wf_lost"):
        assert runs("zebra") == ["wf_hand"]


def test_the_command_prints_safe_lines_and_exits_1_without_a_match(cli):
    save(cli, "A\nzebra\x1b[2J")
    assert cli("search", "zebra").stdout.splitlines() == [
        "RUN        ATTEMPT    CALL  FIELD   TEXT",
        r"wf_hand          1       1  prompt  A zebra\x1b[2J",
    ]
    place = {"run_id": "wf_hand", "attempt": 1, "call": 1, "field": "prompt"}
    assert cli("search", "zebra", "--json").json == [place | {"excerpt": "A zebra\x1b[2J"}]
    assert cli("search", "zebra", "--json", "--status", "failed", exit=1).json == []


@pytest.mark.parametrize("own", ["transcripts/a.jsonl", "agent-imported.jsonl"])
def test_tools_whole_inputs_and_outputs_are_found_in_transcripts(cli, own):
    journal = Journal()
    for name in (own, "../outside.jsonl", "transcripts/lost.jsonl"):
        journal.answer(journal.call("busy", transcript=name))
    folder = journal.end().save(cli)
    blocks = [
        {"type": "text", "text": "an okapi"},
        {"type": "tool_use", "name": "Write", "input": {"content": "a Зебра"}},
        {"type": "tool_result", "content": "Connection refused\nconnection refused"},
        {"type": "tool_use", "name": "StructuredOutput", "input": {"seen": "okapi"}},
    ]
    lines = "".join(
        json.dumps({"type": "user", "message": {"content": [b]}}) + "\n" for b in blocks
    )
    (folder / own).parent.mkdir(exist_ok=True)
    for name in (own, "../outside.jsonl"):
        (folder / name).write_text(lines * 2)
    assert places("зебра") == places("connection refused") == [(1, 1, "tool")]
    assert places("okapi") == places("tool_result") == []


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("children_fail", [False, True])
def test_several_processes_find_the_same_in_the_same_order(cli, monkeypatch, children_fail):
    for number in range(7):
        save(cli, f"zebra {number}", run_id=f"wf_{number}")
    monkeypatch.setattr(command, "RUNS_FOR_A_PROCESS", 2)
    monkeypatch.setattr(command, "usable_cores", lambda: 3)
    parent, searched_here = os.getpid(), []

    def search_part(*arguments, among):
        assert os.getpid() == parent or not children_fail
        searched_here.extend(among)
        return search_runs(*arguments, among=among)

    monkeypatch.setattr(command, "search", search_part)
    found = command._search_all(Context.current().store, Needle("zebra"), Filter(), pytest.fail)
    assert list(found) == flowtape.search("zebra")
    assert len(searched_here) == (7 if children_fail else 2)
