"""The codex backend, against a program that replays the real client's event shapes."""

import json
import os
import sys
import time
from datetime import date
from functools import reduce

import jsonschema
import pytest

from flowtape._recorder.backends.contract import Session
from flowtape._recorder.backends.programs.codex import remove_session
from flowtape._recorder.backends.programs.schemas import outline, strict, without_filler_nulls
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal.events import Access
from flowtape._recorder.settings import Settings
from flowtape._recorder.workspace.worktrees import main_checkout

ID = "01a2e125-7dcb-79f3-8a03-af07cf81b9cf"
THREAD = {"type": "thread.started", "thread_id": ID}
URL = "url: http://127.0.0.1:43487/v1/responses"
OURS = '{"type": "session_meta", "payload": {"thread_source": "flowtape"}}\n'
CODEX_USAGE = {"input_tokens": 1300, "cached_input_tokens": 1000, "output_tokens": 20}


def spent(asked):
    return [
        (each.model, each.usage.input_tokens, each.usage.output_tokens, each.aggregated)
        for each in asked.requests
    ]


def test_codex_without_a_session_log_reports_its_total(play):
    command = {"id": "1", "type": "command_execution", "command": "make", "status": "failed"}
    events = [THREAD, {"type": "error", "message": "Reconnecting... 1/5"}]
    for item in (command, {"id": "2", "type": "agent_message", "text": "done"}):
        events.append({"type": "item.completed", "item": item})
    events.append({"type": "turn.completed", "usage": CODEX_USAGE})
    asked = play("codex", events, Settings(permission_mode="acceptEdits"), model="gpt-5")
    assert (asked.answer, asked.tools) == ("done", [("command_execution", "failed", True)])
    assert spent(asked) == [("gpt-5", 1300, 20, True)]


def test_the_codex_session_log_supplies_requests_denials_and_the_reset_time(play, cli):
    window = {"used_percent": 100.0, "resets_at": time.time() + 3600}
    blocked = "Process exited with code 1\nOutput:\ntouch: Read-only file system"
    records = [("turn_context", {"model": "gpt-x"})]
    for id, output in (("1", blocked), ("2", blocked.replace("code 1", "code 0"))):
        records.append(
            ("response_item", {"type": "function_call", "call_id": id, "name": "exec_command"})
        )
        ending = {"type": "function_call_output", "call_id": id, "output": output}
        records.append(("response_item", ending))
    count = {"type": "token_count", "info": {}, "rate_limits": {"primary": window}}
    records += [("token_usage_record", {"usage": CODEX_USAGE}), ("event_msg", count)]
    stamp = {"timestamp": "2026-01-01T00:00:00.000Z"}
    lines = [json.dumps({**stamp, "type": kind, "payload": payload}) for kind, payload in records]
    log = cli.home / f".codex/sessions/{date.today():%Y/%m/%d}/rollout-{ID}.jsonl"
    cli.write(log, "\n".join([*lines, '{"torn']))
    failed = {"type": "turn.failed", "error": {"message": "You’ve hit your usage limit."}}
    asked = play("codex", [THREAD, failed])
    assert spent(asked) == [("gpt-x", 1300, 20, False), ("gpt-x", 0, 0, False)]
    assert asked.tools == [("exec_command", "denied", False), ("exec_command", "done", False)]
    assert (asked.error.kind, asked.error.retry_after) == ("quota", pytest.approx(3600, abs=60))


@pytest.mark.parametrize(
    ("message", "kind", "status"),
    [
        ("exceeded retry limit, last status: 429 Too Many Requests", "rate_limit", 429),
        (f"unexpected status 401 Unauthorized: Incorrect API key, {URL}", "auth", 401),
        (f"unexpected status 403 Forbidden: Your input was flagged, {URL}", "refusal", 403),
        (f"unexpected status 404 Not Found: The API deployment is gone., {URL}", "setup", 404),
        (f"unexpected status 422 Unprocessable Entity: bad, {URL}", "invalid_request", 422),
        (f"unexpected status 503 Service Unavailable: x, {URL}", "server", 503),
        ("Quota exceeded. Check your plan and billing details.", "quota", None),
        ('{"error": {"type": "invalid_request_error", "message": "no"}}', "invalid_request", 400),
        ('{"detail":"x is not supported when using Codex with a ChatGPT account."}', "setup", 400),
        ("Codex ran out of room in the model's context window.", "invalid_request", None),
        ("We’re currently experiencing high demand", "server", None),
        ("stream disconnected before completion: stream closed", "connection", None),
        ("Incomplete response returned, reason: max_output_tokens", "output_limit", None),
        ("something new", "agent", None),
    ],
)
def test_codex_errors_are_sorted_by_kind(play, message, kind, status):
    partial = {"type": "item.completed", "item": {"id": "1", "type": "agent_message", "text": "a"}}
    asked = play("codex", [THREAD, partial, {"type": "turn.failed", "error": {"message": message}}])
    assert (asked.answer, asked.error.kind, asked.error.status) == (None, kind, status)


def test_a_client_that_is_too_old_is_refused(play):
    error = play("codex", [THREAD], env={"CLIENT_VERSION": "codex-cli 0.144.0"}).error
    assert (error.kind, "0.160.0" in str(error)) == ("setup", True)


def test_an_answer_is_kept_although_the_client_then_hangs(play):
    answer = {"type": "item.completed", "item": {"id": "1", "type": "agent_message", "text": "a"}}
    events = [THREAD, answer, {"type": "turn.completed", "usage": CODEX_USAGE}, ""]
    asked = play("codex", events, then="sleep 600")
    assert (asked.answer, asked.reads) == ("a", [Access(everything=True)])


def test_a_child_that_was_stopped_as_it_left_the_clients_group_goes_on(play, cli):
    log = cli.write(cli.home / f".codex/sessions/{date.today():%Y/%m/%d}/rollout-{ID}.jsonl", "")
    child = "import os; os.setsid(); os.kill(os.getpid(), __import__('signal').SIGSTOP)"
    stopped = "until ps -o stat= -p $! | grep -q T; do sleep 0.02; done"
    ending = json.dumps({"type": "turn.completed"})
    then = f"{sys.executable} -c \"{child}\" & {stopped}; echo >>{log}; wait; echo '{ending}'"
    assert play("codex", [THREAD, ""], then=then).answer == ""


@pytest.mark.parametrize("id", ["--last", "my thread", "*", "../x", f"{ID}\n"])
def test_only_a_threads_id_reaches_the_client(play, cli, id):
    assert play("codex", [THREAD], session=Session(id)).error.kind == "session_lost"
    cli.write(cli.home / f".codex/sessions/2026/01/01/rollout-{ID}.jsonl", OURS)
    remove_session(id, {**cli.env, "FLOWTAPE_CODEX_BIN": str(cli.project / "client")})
    assert not [*cli.project.parent.rglob("arguments")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hooks.json", '{"hooks": {}}'),
        ("config.toml", '\ufeff[[hooks.PreToolUse]]\r\nmatcher = "Bash"\r\n'),
        ("rules/a.rules", 'for x in ["rm"]: prefix_rule(pattern=[x], decision="forbidden")'),
    ],
)
def test_an_untrusted_project_with_protection_that_would_be_lost_stays_read_only(
    play, cli, name, text
):
    cli.write(f".codex/{name}", text)
    with pytest.raises(InputError, match="flowtape trust"):
        play("codex", [THREAD], Settings(permission_mode="acceptEdits"))
    assert "flowtape trust" in play("codex", [THREAD]).notes[0]
    assert not play("codex", [], Settings(permission_mode="acceptEdits", trust_project=True)).notes


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".codex/config.toml", "sandbox_mode = read-only"),
        ("../home/.codex/config.toml", "project_doc_fallback_filenames = [1]"),
    ],
)
def test_no_writer_starts_with_a_configuration_that_cannot_be_read(play, cli, name, text):
    cli.write(name, text)
    with pytest.raises(InputError, match=r"config\.toml .*Correct it"):
        play("codex", [THREAD], Settings(permission_mode="acceptEdits"))


def test_the_hooks_of_a_worktrees_main_checkout_count(play, cli):
    cli.write(".git", f"gitdir: {cli.home}/main/.git/worktrees/w\n")
    cli.write(cli.home / "main/.codex/hooks.json", "{}")
    with pytest.raises(InputError, match=r"main/\.codex/hooks\.json"):
        play("codex", [THREAD], Settings(permission_mode="acceptEdits"))


def test_a_pipe_in_the_place_of_a_worktrees_link_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / ".git")
    assert main_checkout(tmp_path) == tmp_path


@pytest.mark.parametrize(
    ("asks", "granted", "gets"),
    [("read-only", "acceptEdits", "read-only"), ("danger-full-access", "plan", "read-only")],
)
def test_an_untrusted_project_can_only_narrow_the_sandbox(play, cli, asks, granted, gets):
    cli.write(".codex/config.toml", f'sandbox_mode = "{asks}"\nweb_search = "disabled"')
    asked = play("codex", [THREAD], Settings(permission_mode=granted))
    assert asked.arguments[asked.arguments.index("--sandbox") + 1] == gets
    assert 'web_search="disabled"' in asked.arguments
    assert bool(asked.notes) == (asks != gets)


def test_a_name_that_anthropic_refuses_is_left_to_the_description():
    properties = {"due date": {"type": "string"}, "n": {"type": "integer"}}
    schema = {"properties": properties, "required": ["due date"], "additionalProperties": False}
    shown = outline(schema)
    assert (list(shown["properties"]), "due date" in shown["description"]) == (["n"], True)
    jsonschema.validate({"due date": "today"}, shown)
    assert list(strict(schema)["properties"]) == ["due date", "n"]


def test_a_nullable_property_can_be_null():
    schema = {"properties": {"a": {"type": "string", "nullable": True}}, "required": ["a"]}
    for shown in (outline(schema), strict(schema)):
        jsonschema.validate({"a": None}, shown)
    assert without_filler_nulls({"a": None}, schema | {"required": []}) == {"a": None}


def test_an_outline_accepts_what_the_schema_does_and_still_shows_all_of_it():
    pair = {"type": "array", "prefixItems": [{"type": "string"}], "items": {"type": "integer"}}
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "properties": {"pattern": pair},
        "patternProperties": {"^x": {}},
        "additionalProperties": False,
    }
    shown = outline(schema)
    jsonschema.Draft7Validator(shown).validate({"pattern": ["a", 1], "x": 1})
    assert "$schema" not in shown
    assert "prefixItems" in shown["description"]


def test_nulls_that_stand_for_absent_properties_are_dropped_at_any_depth():
    parts = {
        "level": {"enum": ["low", "high"]},
        "owner": {"type": ["string", "null"]},
        "children": {"type": "array", "items": {"$ref": "#/$defs/node"}},
    }
    node = {"type": "object", "properties": parts}
    schema = {"properties": {"root": {"$ref": "#/$defs/node"}}, "$defs": {"node": node}}
    leaf = {"level": None, "owner": None, "children": None}
    answer = {"root": {"level": "low", "owner": "me", "children": [leaf]}}
    jsonschema.validate(answer, strict(schema))
    assert without_filler_nulls(answer, schema)["root"]["children"] == [{"owner": None}]


@pytest.mark.parametrize(
    "part",
    [
        {},
        {"type": "object"},
        {"type": "array"},
        {"enum": ['say "a"']},
        {"const": "two\nlines"},
        {"enum": [f"m{n}" for n in range(1001)]},
        reduce(lambda part, _: {"type": "array", "items": part}, range(10), {"type": "string"}),
    ],
)
def test_a_schema_that_strict_mode_cannot_express_goes_in_the_prompt(play, cli, part):
    asked = play("codex", [THREAD], schema={"type": "object", "properties": {"a": part}})
    assert "--output-schema" not in asked.arguments
    assert '"properties":{"a":' in (cli.project / "stdin").read_text()
