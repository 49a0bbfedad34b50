"""What is sent to a model API, to whom, and what is sent when the server objects."""

import json
import shutil
import ssl
import subprocess

import httpx2
import pytest
from msgspec.structs import replace

from flowtape._recorder.backends.apis import openai
from flowtape._recorder.backends.apis.endpoint import Endpoint, find_endpoint
from flowtape._recorder.backends.contract import Rejection
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.platform.network import proxy_for
from flowtape._recorder.prices import cost
from flowtape._recorder.settings import Settings
from tests.support import mock_api, responses_api
from tests.support.scripted_api import (
    KEY,
    SCHEMA,
    Tried,
    both,
    connect,
    events,
    failure,
    reply,
    sse,
    stream,
)


@pytest.mark.parametrize(
    ("name", "variables", "headers"),
    [
        ("anthropic", {}, {"x-api-key": KEY, "authorization": f"Bearer {KEY}"}),
        (
            "anthropic",
            {"AUTH_TOKEN": "token-one", "WORKSPACE_ID": "wrkspc_1", "API_KEY": ""},
            {"authorization": "Bearer token-one", "anthropic-workspace-id": "wrkspc_1"},
        ),
        (
            "openai",
            {"ORG_ID": "org-one", "PROJECT_ID": "proj_one"},
            {"openai-organization": "org-one", "openai-project": "proj_one"},
        ),
        (
            "openai",
            {"CUSTOM_HEADERS": "X-Route: left:right\r\n\nAuthorization:Token own-token\n"},
            {"x-route": "left:right", "authorization": "Token own-token"},
        ),
    ],
)
def test_the_vendors_variables_become_headers_and_stay_secret(server, name, variables, headers):
    secrets = [value.split()[-1] for value in headers.values()]
    server.responses = [failure(401, " ".join(secrets))]
    variables = {f"{name.upper()}_{suffix}": value for suffix, value in variables.items()}
    message = str(Tried(connect(name, server.url, variables=variables)).error)
    assert {header: server.seen[0]["headers"][header] for header in headers} == headers
    assert not any(secret in message for secret in secrets)
    assert all(variable in message for variable, value in variables.items() if value)


def test_a_gateways_token_does_not_go_to_the_vendor_beside_a_key():
    def sent(**variables):
        return find_endpoint("anthropic", "https://vendor.invalid", Settings(), variables).headers

    assert sent(ANTHROPIC_API_KEY="k", ANTHROPIC_AUTH_TOKEN="t") == {"x-api-key": "k"}
    assert sent(ANTHROPIC_AUTH_TOKEN="t") == {"authorization": "Bearer t"}


@pytest.mark.parametrize("line", [KEY, f"a b: {KEY}", f"a: é{KEY}", "Content-Length: 1"])
def test_a_header_that_cannot_be_sent_is_refused_without_being_shown(line):
    with pytest.raises(InputError, match="Line 2 of OPENAI_CUSTOM_HEADERS") as refused:
        connect("openai", variables={"OPENAI_CUSTOM_HEADERS": f"a: b\n{line}"})
    assert KEY not in str(refused.value)


def test_a_key_that_needs_a_workspace_names_the_variable(server):
    server.responses = [failure(400, "anthropic-workspace-id is required for this key")]
    error = Tried(connect("anthropic", server.url)).error
    assert error.kind == "setup" and "set ANTHROPIC_WORKSPACE_ID" in str(error)


def test_a_resume_sends_no_credential_to_a_server_that_only_the_journal_names(cli, api):
    script = cli.script("for (const p of 'abcd') await agent(p)")
    paused = cli("run", script, "--max-agents", "1", exit=4).stderr
    assert "has started 1 agent, and --max-agents is 1." in paused
    del cli.env["ANTHROPIC_BASE_URL"], cli.env["ANTHROPIC_API_KEY"]
    # The server is still remembered after a resume that had nothing to give away.
    cli("resume", "last", "--max-agents", "2", exit=4)
    resume = ("resume", "last", "--max-agents", "9")
    for variable, value in (("API_KEY", "other"), ("CUSTOM_HEADERS", "x-key: other")):
        refused = cli(*resume, env={f"ANTHROPIC_{variable}": value}, exit=2).stderr
        assert api.url in refused and f"ANTHROPIC_{variable}" in refused
    assert len(api.requests) == 2
    cli(*resume, env={"ANTHROPIC_API_KEY": "other", "ANTHROPIC_BASE_URL": api.url})


@pytest.mark.parametrize(
    ("name", "asked", "sent"),
    [
        ("openai", "max", ["max", "xhigh"]),
        ("openai", "max", ["max", "xhigh", "high", None]),
        ("openai", "minimal", ["minimal", "low"]),
        ("anthropic", "xhigh", ["xhigh", "high"]),
        ("anthropic", "minimal", ["low"]),
        ("anthropic", "heroic", [None]),
    ],
)
def test_an_effort_steps_to_the_nearest_level_and_says_so(server, name, asked, sent):
    server.responses = [failure(400, "Unsupported effort")] * len(sent[1:]) + [stream(events(name))]
    tried = Tried(connect(name, server.url), times=2, effort=asked)
    efforts = [
        b.get("reasoning_effort", b.get("output_config", {}).get("effort")) for b in server.seen
    ]
    assert efforts == [*sent, sent[-1]]
    (note,) = set(tried.notes)
    assert repr(asked) in note and (sent[-1] or "default") in note.partition("ran with")[2]


def test_a_cap_forbids_the_second_request_of_a_try(server):
    server.responses = [failure(400, "Unsupported effort"), stream(events("openai"))]
    tried = Tried(connect("openai", server.url), effort="max", capped=True)
    assert (tried.error.kind, len(server.seen)) == ("stopped", 1)


def test_the_output_limit_is_the_models_own_unless_the_user_set_one(server):
    def limits(model, *responses, **settings):
        server.seen.clear()
        server.responses = [*responses, stream(events("anthropic"))]
        Tried(connect("anthropic", server.url, **settings), model=model, times=2)
        return [body["max_tokens"] for body in server.seen]

    assert limits("claude-haiku-5-5") == limits("us.anthropic.claude-opus-4-6-v1") == [128_000] * 2
    assert limits("claude-haiku-4-5-20251001") == [64_000] * 2
    too_many = failure(400, "max_tokens: 64000 > 32000, which is the maximum allowed")
    assert limits("claude-opus-4-1", too_many) == [64_000, 32_000, 32_000]
    assert limits("claude-opus-4-1", too_many, max_output_tokens=64_000) == [64_000]


@both
def test_an_empty_prompt_is_not_sent_as_an_empty_turn(server, name):
    server.responses = [stream(events(name))]
    Tried(connect(name, server.url), " \n")
    assert server.seen[0]["messages"][0]["content"].strip()


def whole(document):
    return 200, {"content-type": "application/json"}, json.dumps(document)


def test_an_organisation_that_may_not_stream_is_answered_in_one_piece(server):
    refused = failure(400, "Your organization must be verified to stream.", param="stream")
    server.responses = [refused, whole(mock_api.openai_completion(reply("whole"), "m", "1"))]
    tried = Tried(connect("openai", server.url), times=2)
    assert [request.streamed for request in tried.requests] == [True, False, False]
    assert (tried.answer, tried.requests[0].server) == ("whole", "127.0.0.1")
    assert not server.seen[-1]["stream"] and "stream_options" not in server.seen[-1]


@pytest.mark.parametrize(("model", "factor"), [("gpt-5.5", 1.1), ("gpt-5-mini", 1), ("o3", 1)])
def test_openais_regional_host_costs_more_for_newer_models(server, monkeypatch, model, factor):
    monkeypatch.setattr(Endpoint, "url_of", lambda _, path: httpx2.URL(server.url + path))
    server.responses = [whole(mock_api.openai_completion(reply("whole"), model, "1"))]
    (made,) = Tried(connect("openai", "https://eu.api.openai.com/v1"), model=model).requests
    assert made.region == "eu"
    assert cost(made, {}) == pytest.approx(factor * cost(replace(made, region=None), {}))


NOT_FOR_CHAT = failure(404, "This model is only supported in v1/responses and not in v1/chat.")


def test_a_model_that_needs_the_responses_api_gets_it(server):
    server.responses = [NOT_FOR_CHAT, stream(responses_api.stream(reply("{}"), "1"))]
    options = {"effort": "high", "schema": SCHEMA, "rejections": (Rejection("no", "again"),)}
    tried = Tried(connect("openai", server.url, max_output_tokens=99), times=2, **options)
    assert [body["path"] for body in server.seen] == ["/chat/completions", *["/responses"] * 2]
    body = server.seen[-1]
    assert (body["store"], body["max_output_tokens"]) == (False, 99)
    assert (body["reasoning"], body["text"]["format"]["schema"]) == ({"effort": "high"}, SCHEMA)
    assert [turn["content"] for turn in body["input"][1:]] == ["hi", "no", "again"]
    usage = ev.Usage(input_tokens=5, output_tokens=3)
    assert (tried.answer, tried.requests[-1].usage) == ("{}", usage)


def test_openais_own_host_is_asked_through_the_right_api_at_once():
    models = ["gpt-5.5-pro-2026-04-23", "gpt-5.3-codex", "gpt-6-cyber", "o3-pro", "gpt-6-luna"]
    assert [openai._form(True, None, m).responses for m in models] == [True] * 4 + [False]


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"output": [{"type": "message", "content": [{"refusal": "No."}]}]}, "refusal"),
        ({"output": [{"type": "function_call", "name": "ls"}]}, "agent"),
        ({"incomplete_details": {"reason": "max_output_tokens"}}, "output_limit"),
        ({"status": "failed", "error": {"code": "server_error", "message": "no"}}, "server"),
        ({"status": "failed", "error": {"code": "insufficient_quota", "message": "no"}}, "quota"),
        ({"status": "in_progress"}, "connection"),
    ],
)
def test_a_response_that_is_no_answer_is_an_error(server, fields, kind):
    state = {"status": "completed", **fields}
    event = {"type": f"response.{state['status']}", "response": state}
    for response in (stream(sse(event)), whole(state)):
        server.responses = [NOT_FOR_CHAT, response]
        assert Tried(connect("openai", server.url)).error.kind == kind


@pytest.mark.parametrize(
    ("exempt", "direct"),
    [
        *((entry, True) for entry in ("*", "a,*", "b.invalid", ".b.invalid", "A.b.invalid:443")),
        *((entry, False) for entry in ("", "a.b.invalid:80", "valid", "192.0.2.0/24", "::1")),
    ],
)
def test_only_the_proxy_that_applies_is_used(monkeypatch, exempt, direct):
    monkeypatch.setenv("HTTPS_PROXY", "127.0.0.1:1")
    monkeypatch.setenv("ALL_PROXY", "socks5://127.0.0.1:2")
    monkeypatch.setenv("NO_PROXY", exempt)
    assert proxy_for("https://a.b.invalid") == (None if direct else "http://127.0.0.1:1")
    assert connect("openai", "https://a.b.invalid").name == "openai"
    if "/" in exempt:
        assert proxy_for("https://192.0.2.7") is None


def test_a_proxy_that_wants_a_login_is_not_tried_again(server, monkeypatch):
    handler = server.RequestHandlerClass
    monkeypatch.setattr(handler, "do_CONNECT", lambda self: self.send_error(407), raising=False)
    monkeypatch.setenv("HTTPS_PROXY", server.url)
    error = Tried(connect("openai", "https://a.invalid")).error
    assert (error.kind, error.status) == ("auth", 407) and "HTTPS_PROXY" in str(error)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_an_untrusted_certificate_names_the_variable_that_trusts_it(server, monkeypatch):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1"
    command += " -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(command.split(), check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("cert.pem", "key.pem")
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.responses, url = [stream(events("openai"))], server.url.replace("http", "https")
    error = Tried(connect("openai", url)).error
    assert error.kind == "setup" and "SSL_CERT_FILE" in str(error)
    monkeypatch.setenv("SSL_CERT_FILE", "cert.pem")
    assert Tried(connect("openai", url)).answer == "fine"
