"""Whatever a coding client says, a try gives its answer or an error, and no tokens go unnoticed."""

import json
import random

import pytest

from flowtape._recorder.backends.contract import Session
from flowtape._recorder.backends.programs.acp.dotenv import variables_in
from tests.support.client_streams import ANSWER, STREAMS, THREAD, TOKENS, Heard
from tests.support.damage import with_odd_value

# No text and no fit count is among them: nothing could tell those from the truth.
ODD = (None, True, -1, 1e308, 2**63, float("nan"), [None], json.loads("[" * 300 + "]" * 300))


def line(event):
    return json.dumps(event).encode()


def index_of(events, text):
    return next(index for index, event in enumerate(events) if text in json.dumps(event))


def damaged(event, chance):
    text = line(event)
    match chance.choice(["cut", "joined", "noise", *["value"] * 7]):
        case "cut":
            return text[: chance.randrange(2, len(text))]
        case "joined":
            return text * 2
        case "noise":
            return b"\xff" + text
    return line(with_odd_value(json.loads(text), chance, ODD))


@pytest.mark.parametrize("name", STREAMS)
def test_a_damaged_stream_gives_the_answer_or_an_error(tmp_path, name):
    events = STREAMS[name](str(tmp_path))
    whole = Heard.of(name, tmp_path, events)
    assert (whole.answer, whole.tokens) == (ANSWER, None if name == "opencode" else TOKENS)
    assert any(tool.rewrites for tool in whole.tools.values())
    for seed in range(60):
        chance = random.Random(seed)
        index = chance.randrange(len(events))
        heard = Heard.of(name, tmp_path, events, {index: damaged(events[index], chance)})
        assert heard.error or (heard.answer == ANSWER and heard.tokens in (TOKENS, None)), seed


@pytest.mark.parametrize("name", STREAMS)
def test_a_damaged_last_event_is_no_crash_and_no_free_failure(tmp_path, name):
    for seed in range(15):
        events = STREAMS[name](str(tmp_path), fails=True)
        last = damaged(events[-1], random.Random(seed))
        heard = Heard.of(name, tmp_path, events, {len(events) - 1: last})
        assert heard.error and heard.tokens in (TOKENS, None), seed


@pytest.mark.parametrize("name", STREAMS)
def test_stray_text_and_a_bom_do_no_harm(tmp_path, name):
    events = STREAMS[name](str(tmp_path))
    first = b'\xef\xbb\xbf%s\nloaded {"a": 1}\n{\n{"level": 30}' % line(events[0])
    assert Heard.of(name, tmp_path, events, {0: first}).answer == ANSWER


@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.parametrize(
    "banner", [b"\x1b]0;title\x07", b"Loading...\r", b'{"level": 30}\n{"node": v22} is ready\n']
)
def test_what_a_wrapper_prints_before_the_client_starts_does_no_harm(tmp_path, name, banner):
    events = STREAMS[name](str(tmp_path))
    heard = Heard.of(name, tmp_path, events, {0: banner + line(events[0])})
    assert (heard.answer, heard.tokens) == (ANSWER, Heard.of(name, tmp_path, events).tokens)


def test_instructions_that_claude_calls_no_hook_for_are_taken_from_its_session(tmp_path):
    events = STREAMS["claude"](str(tmp_path))
    Heard.of("claude", tmp_path, events)
    files = [{"path": f"{tmp_path}/CLAUDE.md"}, {"path": "/more.md"}, {"path": 1}]
    row = {"attachment": {"type": "instructions", "files": files}}
    with (tmp_path / "session").open("a") as session:
        print(json.dumps(row, separators=(",", ":")), file=session)
    reads = Heard.of("claude", tmp_path, events).reads
    assert [each.instructions for each in reads] == [("CLAUDE.md",), ("/more.md",)]


@pytest.mark.parametrize(
    ("name", "mark", "field"),
    [
        ("claude", "PreToolUse", "request"),
        ("claude", "initialize", "response"),
        ("gemini", "end_turn", "id"),
        ("gemini", "request_permission", "id"),
    ],
)
def test_a_message_that_cannot_be_answered_ends_the_try_at_once(tmp_path, name, mark, field):
    events = STREAMS[name](str(tmp_path))
    del events[index := index_of(events, mark)][field]
    assert "No result" not in str(Heard.of(name, tmp_path, events[: index + 1]).error)


def test_claude_gets_its_prompt_once(tmp_path):
    events = STREAMS["claude"](str(tmp_path))
    heard = Heard.of("claude", tmp_path, [events[0], *events])
    assert heard.control.unsent.count(b"client_composed") == 1


def test_without_claudes_totals_a_request_that_gave_no_count_is_a_lower_bound(tmp_path):
    events = STREAMS["claude"](str(tmp_path))
    del events[index_of(events, "message_delta")]["event"]["usage"]
    assert Heard.of("claude", tmp_path, events).tokens == TOKENS
    events[-1]["modelUsage"] = {"m": {"outputTokens": -1}}
    heard = Heard.of("claude", tmp_path, events)
    assert (heard.answer, heard.tokens) == (ANSWER, None)


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("copies", [0, 2])
def test_a_codex_request_that_is_logged_never_or_twice_counts_once(tmp_path, fails, copies):
    events = STREAMS["codex"](str(tmp_path), fails=fails)
    index = index_of(events, "token_usage_record")
    events[index : index + 1] *= copies
    assert Heard.of("codex", tmp_path, events).tokens == TOKENS


def test_a_continued_codex_thread_with_an_unreadable_record_is_a_lower_bound(tmp_path):
    events, session = STREAMS["codex"](str(tmp_path)), Session(THREAD)
    index = index_of(events, "token_usage_record")
    heard = Heard.of("codex", tmp_path, events, {index: b'{"torn'}, session=session)
    assert (heard.answer, heard.tokens, heard.reads[-1].everything) == (ANSWER, None, True)
    # Without the record, its tokens are those of an earlier try.
    assert Heard.of("codex", tmp_path, events, {index: b""}, session=session).tokens == TOKENS / 2


def test_a_lost_output_in_codexs_log_leaves_later_requests_open_to_a_cap(tmp_path):
    events = STREAMS["codex"](str(tmp_path))
    index = index_of(events, "custom_tool_call_output")
    call, output = (events[index_of(events, f'"function_call{end}"')] for end in ("", "_output"))
    heard = Heard.of("codex", tmp_path, [*events[: index + 2], call, output], {index: b'{"torn'})
    assert heard.parser._is_between_requests


def test_an_edit_that_was_refused_and_then_made_counts_as_made(tmp_path):
    events = STREAMS["gemini"](str(tmp_path))
    events[index_of(events, "request_permission")]["params"]["options"] = []
    (tool,) = Heard.of("gemini", tmp_path, events).tools.values()
    assert (tool.state, tool.writes, tool.access.edited) == ("done", True, (f"{tmp_path}/f",))


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_dotenv_is_read_as_gemini_reads_it(tmp_path, end):
    lines = ["\ufeffA=1 # note", "export\tB = 'x#y'", "#C=3", "D: é", 'E="a\\nb', 'F=c"', "G=`'`"]
    (path := tmp_path / ".env").write_bytes(end.join([*lines, 'H="a" b', "I=", "J=2"]).encode())
    wanted = {"A": "1", "B": "x#y", "D": "é", "E": "a\nb\nF=c", "G": "'", "H": '"a" b'}
    assert variables_in(path) == wanted | {"I": "", "J": "2"}
