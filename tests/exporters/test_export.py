import json
import shutil
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from flowtape._exporters.otel.config import export_config
from flowtape._recorder.platform.clock import SECOND, now
from tests.support.billed_runs import store_run
from tests.support.otlp import REQUESTS, Receiver, dead_end, spans_in, spans_of, total


@pytest.fixture(autouse=True)
def run(cli):
    """Three calls: seven spans and 3,000 input tokens."""
    return store_run(cli.store, "wf_a", 3)


@pytest.fixture
def export(flowtape, receiver, run):
    return lambda *more, **env: flowtape("export", run, "--otlp", receiver.url, *more, **env)


def rejecting(count):
    partial = {"rejected_spans": count, "error_message": "too old"}
    body = ExportTraceServiceResponse(partial_success=partial).SerializeToString()
    return lambda signal, _: (200, {}, body) if signal == "traces" else None


def test_only_force_sends_again_even_after_a_new_key_or_another_spelling(export, receiver):
    report = json.loads(export("--json", OTEL_EXPORTER_OTLP_HEADERS="authorization=one").stdout)
    assert report["ok"] and report["exports"][0]["sent"] == 7
    again = export("--otlp", f"{receiver.url}/", OTEL_EXPORTER_OTLP_HEADERS="authorization=two")
    assert "no new spans" in again.stderr and len(receiver.paths) == 2
    export("--force")
    assert (len(receiver.spans), receiver.counted()) == (14, 3000)
    export(OTEL_EXPORTER_OTLP_HEADERS="x-mlflow-experiment-id=2")
    assert len(receiver.spans) == 21


def test_exports_at_the_same_time_send_each_span_once(cli, receiver, run):
    receiver.delay = 0.2
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: cli("export", run, "--otlp", receiver.url), range(2)))
    assert len(receiver.spans) == 7


@pytest.mark.parametrize("temporality", ["cumulative", "delta"])
def test_copies_of_a_run_of_different_lengths_count_once(flowtape, receiver, run, temporality):
    lines = (run / "journal.jsonl").read_bytes().splitlines(keepends=True)
    older = Path("older.jsonl")
    older.write_bytes(b"".join(lines[:7]))
    env = {"OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": temporality}
    for each in (older, run, older):
        flowtape("export", each, "--otlp", receiver.url, **env)
    assert total(receiver.spans) == receiver.counted() == 3000


def test_a_rejection_fails_the_export_and_only_a_whole_one_is_sent_again(export, receiver):
    receiver.answer = rejecting(7)
    assert "rejected 7 (too old)" in export(exit=1).stderr
    receiver.answer = rejecting(2)
    assert "rejected 2 (too old)" in export(exit=1).stderr
    assert "no new spans" in export().stderr


def test_a_request_that_is_too_large_is_split(export, receiver):
    def limit(signal, request):
        return (413, {}, b"") if signal == "traces" and len(spans_of([request])) > 2 else None

    receiver.answer = limit
    export()
    assert len(receiver.spans) == 7


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ((503, {"retry-after": "3600"}, b""), "HTTP 503"),
        ((404, {}, b""), "HTTP 404"),
        ((307, {"location": "/elsewhere"}, b""), "HTTP 307"),
        ((400, {"content-type": "application/x-protobuf"}, b"\x08\x03\x12\x03bad"), "HTTP 400 bad"),
        ((200, {"content-type": "text/html"}, b"<html>Sign in"), "a web page"),
        (
            (200, {"content-type": "application/json"}, b'{"partialSuccess":{"rejectedSpans":7}}'),
            "rejected 7",
        ),
    ],
)
def test_a_failed_export_exits_1_and_loses_nothing(export, receiver, answer, said):
    receiver.answer = lambda *_: answer
    assert said in export(exit=1).stderr
    assert len(receiver.paths) == 2
    receiver.answer = lambda *_: None
    export()
    assert len(receiver.spans) == 7


def test_a_server_that_takes_only_traces_is_no_failure(export, receiver):
    receiver.answer = lambda signal, _: (404, {}, b"") if signal == "metrics" else None
    assert "takes no metrics" in export().stderr


def test_credentials_are_sent_but_never_printed_or_stored(cli, flowtape, export, receiver, run):
    headers = {"OTEL_EXPORTER_OTLP_HEADERS": "Authorization=Bearer%20hunter2-token, x-team = a"}
    receiver.answer = lambda *_: (401, {}, b"bad token hunter2-token")
    said = export("--json", exit=1, **headers).output
    assert receiver.headers[0]["authorization"] == "Bearer hunter2-token"
    said += export(exit=2, OTEL_EXPORTER_OTLP_HEADERS="Bearer hunter2").output
    said += export(exit=2, OTEL_EXPORTER_OTLP_HEADERS="a=hunter2%0Ab: c").output
    with dead_end() as url:
        secret_url = url.replace("//", "//me:hunter2@") + "?key=hunter2"
        said += flowtape("export", run, "--otlp", secret_url, exit=1).output
    receiver.answer = lambda *_: None
    export(**headers)
    stored = b"".join(path.read_bytes() for path in cli.store.rglob("*") if path.is_file())
    assert "bad token [hidden]" in said and "hunter2" not in said and b"hunter2" not in stored


def test_the_standard_variables_are_followed(flowtape, receiver, run):
    flowtape(
        "export",
        run,
        OTEL_EXPORTER_OTLP_ENDPOINT=f"{receiver.url}/base/",
        OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=f"{receiver.url}/exactly",
        OTEL_EXPORTER_OTLP_PROTOCOL="http/json",
        OTEL_EXPORTER_OTLP_COMPRESSION="gzip",
        OTEL_SERVICE_NAME="reviews",
        OTEL_RESOURCE_ATTRIBUTES="service.name=other,team=a%2Cb,service.instance.id=pod",
        OTEL_SEMCONV_STABILITY_OPT_IN="gen_ai_latest_experimental",
        OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT="true",
        OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT="5",
    )
    assert receiver.paths == ["/exactly", "/base/v1/metrics"]
    assert receiver.headers[0]["content-encoding"] == "gzip"
    call = receiver.spans[1]
    assert call.resource == {
        "service.name": "reviews",
        "team": "a,b",
        "service.instance.id": "wf_a",
    }
    assert call.attributes["gen_ai.input.messages"][0]["parts"][0]["content"] == "Task…"
    assert receiver.counted() == 3000


def test_the_config_files_headers_go_only_to_its_endpoint(flowtape, receiver, run, user_config):
    assert "nowhere to export" in flowtape("export", run, exit=2).stderr
    table = f'[telemetry]\nendpoint = "{receiver.url}"\nheaders = {{ key = "mine" }}\n'
    user_config.write_text(table + "histograms = true\n")
    flowtape("export", run)
    assert receiver.headers[0]["key"] == "mine"
    ((labels, point, _),) = receiver.points("gen_ai.invoke_workflow.duration")
    assert (labels["gen_ai.workflow.name"], point.count) == ("flow", 1)
    for name in ("gen_ai.client.inference.duration", "gen_ai.invoke_agent.duration"):
        ((labels, point, _),) = receiver.points(name)
        assert (labels["workflow.name"], point.count, point.sum) == ("flow", 3, 3.0)
        assert sum(point.bucket_counts) == 3 == max(point.bucket_counts)
    with Receiver() as other:
        flowtape("export", run, "--otlp", other.url)
    assert other.headers[0]["key"] is None
    user_config.write_text(table + "endpiont = 1\n")
    assert "unknown field endpiont" in flowtape("export", run, exit=2).stderr


def test_a_file_gets_the_spans_it_lacks_whatever_happened_to_it(cli, flowtape, run):
    file = cli.project / "new/spans.jsonl"
    export = ("export", run, "wf_a", "--otlp-file", file)
    flowtape(*export, OTEL_BSP_MAX_EXPORT_BATCH_SIZE="4")
    first, second = file.read_bytes().splitlines()
    assert file.stat().st_mode & 0o777 == 0o600
    assert "no new spans" in flowtape(*export).stderr
    file.write_bytes(b"\xef\xbb\xbf" + first + b"\r\n\r\n" + second[:100])
    assert "sent 3 spans" in flowtape(*export).stderr
    assert file.read_bytes().splitlines()[-1] == second
    file.unlink()
    flowtape(*export)
    assert len(spans_in(file)) == 7
    assert "Cannot write" in flowtape("export", run, "--otlp-file", file.parent, exit=2).stderr
    assert cli("export", run, "--otlp-file", "/dev/stdout").stdout == file.read_text()


def test_an_old_run_keeps_its_times_and_a_damaged_one_holds_back_no_other(cli, export, receiver):
    old = store_run(cli.store, "wf_old", at=1_700_000_000 * SECOND)
    damaged = shutil.copytree(old, cli.project / "damaged") / "journal.jsonl"
    damaged.write_bytes(damaged.read_bytes().replace(b"Task", b"Tusk"))
    said = export(damaged, old, exit=1).stderr
    assert "wf_old began over 18 hours ago" in said and "was changed" in said
    assert min(span.times[0] for span in receiver.spans) == 1_700_000_000 * 10**9


def test_grpc_carries_spans_metrics_and_headers(flowtape, run):
    taken = {"traces": [], "metrics": []}
    tries = []

    class Services(grpc.GenericRpcHandler):
        def service(self, details):
            signal = "metrics" if "MetricsService/Export" in details.method else "traces"

            def take(body, context):
                tries.append(dict(context.invocation_metadata())["key"])
                if len(tries) == 1:
                    context.abort(grpc.StatusCode.UNAVAILABLE, "starting")
                taken[signal].append(REQUESTS[signal].FromString(body))
                return b""

            return grpc.unary_unary_rpc_method_handler(take)

    server = grpc.server(ThreadPoolExecutor(1), [Services()])
    url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        env = {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc", "OTEL_EXPORTER_OTLP_HEADERS": "Key=k"}
        flowtape("export", run, "--otlp", url, **env)
    finally:
        server.stop(None).wait()
    assert tries == ["k"] * 3 and total(spans_of(taken["traces"])) == 3000 and taken["metrics"]


def test_tls_is_checked_and_takes_certificates_on_both_sides(flowtape, run):
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    make += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(make.split(), check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile="cert.pem")
    tls.load_cert_chain("cert.pem", "key.pem")
    tls.verify_mode = ssl.CERT_REQUIRED
    with Receiver(tls=tls) as receiver:
        export = ("export", run, "--otlp", receiver.url)
        assert "certificate" in flowtape(*export, exit=1).stderr.lower()
        flowtape(
            *export,
            OTEL_EXPORTER_OTLP_CERTIFICATE="cert.pem",
            OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE="cert.pem",
            OTEL_EXPORTER_OTLP_CLIENT_KEY="key.pem",
        )
    assert len(receiver.spans) == 7


def test_metrics_are_called_old_long_before_spans(cli, export):
    said = export(store_run(cli.store, "wf_noon", at=now() - 3 * 3600 * SECOND)).stderr
    assert "wf_noon was last active over an hour ago" in said and "wf_noon began" not in said
    fresh = export(store_run(cli.store, "wf_fresh", at=now())).stderr
    assert "wf_fresh: sent" in fresh and "wf_fresh was last" not in fresh


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("2500", 2.5), ("10", 10), ("2.5", 2.5), ("3s", 3), ("50ms", 0.05), ("soon", 10)],
)
def test_a_timeout_is_read_as_it_was_meant(text, seconds):
    config = export_config("http://127.0.0.1:1", None, {"OTEL_EXPORTER_OTLP_TIMEOUT": text}, {})
    assert config.endpoints[0].timeout == pytest.approx(seconds)
    assert bool(config.warnings) == (text == "soon")


def test_an_unreadable_number_warns_and_the_export_goes_on(cli, export, receiver):
    assert "BATCH_SIZE is ignored" in export(OTEL_BSP_MAX_EXPORT_BATCH_SIZE="many").stderr
    assert len(receiver.spans) == 7
    env = {"OTEL_EXPORTER_OTLP_TIMEOUT": "soon"}
    ran = cli("run", cli.script("return 1"), "--backend", "dry", "--otlp", receiver.url, env=env)
    assert "TIMEOUT is ignored" in ran.stderr and len(receiver.spans) == 8


@pytest.mark.parametrize(
    ("start", "piece", "pause", "problem"),
    [
        (b"HTTP/1.1 200 OK\r\nx-slow: ", b"a", 0.02, "no answer within 0.3 s"),
        (b"HTTP/1.1 200 OK\r\n\r\n", b" ", 0.02, "no answer within 0.3 s"),
        (b"HTTP/1.1 200 OK\r\n\r\n", b" " * 100_000, 0, "far too long"),
    ],
    ids=["head", "body", "flood"],
)
def test_an_answer_that_never_ends_is_given_up(flowtape, run, start, piece, pause, problem):
    def serve():
        with suppress(OSError), listener.accept()[0] as connection:
            connection.recv(1 << 20)
            connection.sendall(start)
            for _ in range(300):
                connection.sendall(piece)
                time.sleep(pause)
            outlasted.set()

    outlasted = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        env = {"OTEL_EXPORTER_OTLP_TIMEOUT": "300" if pause else "10s"}
        env["OTEL_METRICS_EXPORTER"] = "none"
        assert problem in flowtape("export", run, "--otlp", url, exit=1, **env).stderr
    assert not outlasted.is_set()
