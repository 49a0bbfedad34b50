"""Real backends read a run back: MLflow its tree and VictoriaMetrics its counters.

Both answer 200 to data that they drop, so only what they give back counts. They are installed by
.ci/install/mlflow.sh and victoria-metrics.sh.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import httpx2
import pytest

import flowtape
from flowtape._recorder.journal import events as ev
from flowtape._recorder.platform.clock import SECOND, now
from tests.support.agents import eventually
from tests.support.billed_runs import store_run
from tests.support.otlp import dead_end

pytestmark = pytest.mark.real

TOOLS = Path(os.environ.get("FLOWTAPE_TEST_TOOLS") or Path.home() / ".cache/flowtape-test-tools")
DOCS = Path(__file__).parents[2] / "docs/telemetry.md"
DASHBOARD = Path(__file__).parents[2] / "examples/grafana-dashboard.json"
SCRIPT = """
phase('Find')
await parallel(['one', 'two', 'three [[fail1=400]]'].map(prompt => () => agent(prompt)))
phase('Sum up')
return await agent('sum up ' + args, { label: 'summary' })
"""
OFFLINE_MLFLOW = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}


@contextlib.contextmanager
def server(program, arguments, folder, env=None):
    """Start a program on a free port, and yield a client once it is healthy."""
    with dead_end() as url:
        port = url.rpartition(":")[2]
    log = folder / f"{program.name}.log"
    command = [program, *arguments.format(port=port).split()]
    options = {"cwd": folder, "env": os.environ | (env or {}), "start_new_session": True}
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, **options) as process,
        httpx2.Client(base_url=url, timeout=60) as client,
    ):
        try:
            deadline = time.monotonic() + 240
            while True:
                with contextlib.suppress(httpx2.TransportError):
                    if client.get("/health").is_success:
                        break
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            yield client
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def mlflow(tmp_path):
    arguments = "server --host 127.0.0.1 --port {port} --workers 1"
    arguments += " --backend-store-uri sqlite:///mlflow.db"
    with server(TOOLS / "mlflow/env/bin/mlflow", arguments, tmp_path, OFFLINE_MLFLOW) as client:
        yield client


@pytest.fixture
def victoria(tmp_path):
    arguments = "-httpListenAddr 127.0.0.1:{port} -opentelemetry.usePrometheusNaming"
    arguments += " -search.latencyOffset 0s -search.disableCache -storage.minFreeDiskSpaceBytes 1"
    with server(TOOLS / "victoria-metrics/usr/bin/victoria-metrics", arguments, tmp_path) as client:
        yield client


def trace_of(mlflow):
    """Return the totals and the spans of the one trace that there is."""
    places = [{"type": "MLFLOW_EXPERIMENT", "mlflow_experiment": {"experiment_id": "0"}}]
    found = mlflow.post("/api/3.0/mlflow/traces/search", json={"locations": places}).json()
    (info,) = found["traces"]
    trace = mlflow.get("/api/3.0/mlflow/traces/get", params={"trace_id": info["trace_id"]}).json()
    return json.loads(info["trace_metadata"]["mlflow.trace.tokenUsage"]), trace["trace"]["spans"]


def documented_totals(victoria):
    """Return what the documentation's queries give, in their order there."""
    victoria.get("/internal/force_flush")
    block = re.search(r"```promql\n(.*?)```", DOCS.read_text(), re.DOTALL)[1]
    queries = [line for line in block.splitlines() if line and not line.startswith("#")]
    answers = (
        victoria.get("/api/v1/query", params={"query": query, "time": time.time() + 1}).json()
        for query in queries
    )
    return [sum(float(row["value"][1]) for row in answer["data"]["result"]) for answer in answers]


def test_totals_equal_the_journals_after_run_resume_and_repeated_export(cli, api, mlflow, victoria):
    cli.env |= {
        "OTEL_EXPORTER_OTLP_ENDPOINT": str(mlflow.base_url),
        "OTEL_EXPORTER_OTLP_TRACES_HEADERS": "x-mlflow-experiment-id=0",
        "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": f"{victoria.base_url}/opentelemetry/v1/metrics",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "60000",
    }

    def check(run, calls):
        usage = run["usage"]
        tokens, spans = trace_of(mlflow)
        assert tokens["input_tokens"] == usage["input_tokens"] > 0
        assert tokens["output_tokens"] == usage["output_tokens"]
        expected = [usage["input_tokens"], usage["output_tokens"], usage["cost_usd"], calls]
        eventually(lambda: documented_totals(victoria)[:4] == pytest.approx(expected))
        names = {span["span_id"]: span["name"] for span in spans}
        return Counter((span["name"], names.get(span.get("parent_span_id"))) for span in spans)

    tree = check(cli.run(SCRIPT, "--args", "this", exit=3), calls=4)
    assert tree == {
        ("invoke_workflow test", None): 1,
        ("phase Find", "invoke_workflow test"): 1,
        ("phase Sum up", "invoke_workflow test"): 1,
        ("invoke_agent", "phase Find"): 3,
        ("invoke_agent", "phase Sum up"): 1,
        ("chat claude-haiku-4-5", "invoke_agent"): 4,
    }

    api.launch += 1
    resumed = cli("resume", "last", "--args", "that", "--json").json
    assert resumed["calls"]["reused"] == 2
    both = check(resumed, calls=8)
    assert both == tree + tree - Counter({("chat claude-haiku-4-5", "invoke_agent"): 2})
    assert documented_totals(victoria)[4] > 0

    for flags in ((), ("--force",)):
        cli("export", "last", *flags)
        assert check(resumed, calls=8) == both


def panels(victoria, workflow=".*"):
    """Return what each panel shows, by its title and its series' names, as Grafana asks for it."""
    victoria.get("/internal/force_flush")
    variables = {"$__range": "7d", "$__interval": "1h", "$workflow": workflow, "$tag": "team"}
    shown, end = {}, int(time.time()) + 2
    for panel in json.loads(DASHBOARD.read_text())["panels"]:
        (target,) = panel["targets"]
        query, legend = (
            re.sub(r"\$\w+", lambda found: variables[found[0]], target.get(field, ""))
            for field in ("expr", "legendFormat")
        )
        times = {"start": end - 7 * 86_400, "end": end, "step": "1h"}
        path, when = ("query", {"time": end}) if target["instant"] else ("query_range", times)
        answer = victoria.get(f"/api/v1/{path}", params={"query": query, **when}).json()
        shown[panel["title"]] = {
            "".join(
                row["metric"].get(label, "") for label in re.findall(r"{{(\w+)}}", legend)
            ): sum(float(value) for _, value in row.get("values") or [row["value"]])
            for row in answer["data"]["result"]
        }
    return shown


def test_every_panel_of_the_dashboard_equals_usage(cli, api, victoria, monkeypatch):
    url = f"{victoria.base_url}/opentelemetry/v1/metrics"
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", url)
    monkeypatch.setenv("FLOWTAPE_TELEMETRY_USER", "true")
    monkeypatch.setenv("FLOWTAPE_TELEMETRY_PROJECT", "true")
    monkeypatch.setenv("FLOWTAPE_USER", "ada")
    script = cli.script(SCRIPT)
    # It began a day ago, so that its series have samples in two bars of the cost over time.
    with monkeypatch.context() as earlier:
        earlier.setattr(time, "time_ns", lambda real=time.time_ns: real() - 86_400 * 10**9)
        first = flowtape.run(script, "this", tags="team=search")
    assert first.updated_at < now() - 3600 * SECOND
    api.launch += 1
    flowtape.resume(first, args="that")
    monkeypatch.setenv("FLOWTAPE_USER", "bob")
    flowtape.resume(first, args="other", fork=True, tags="team=ads", model="claude-opus-4-5")
    flowtape.run(script, backend="dry")
    store_run(cli.store, "wf_cached", 3, name="old", at=now() - 3 * 86_400 * SECOND)
    store_run(cli.store, "wf_local", 2, name="old", usage=ev.Usage(input_tokens=500))
    assert flowtape.export(all=True).ok and flowtape.export(all=True, force=True).ok

    def cost_by(what, name=lambda text: text):
        rows = flowtape.usage(by=what).rows
        return {
            name(next(iter(row.values())) or ""): row["priced_usd"]
            for row in rows
            if row["priced_usd"]
        }

    total, requests = flowtape.usage().total, flowtape.usage(requests=True).rows
    expected = {
        "Cost": {"": total["priced_usd"]},
        "Requests without a price": {"": 2},
        "Saved by reuse": {"": total["saved_cost_usd"]},
        "Failed calls": {"": 1},
        "Runs": {"": 4},
        "Input tokens": {"": total["input_tokens"]},
        "Output tokens": {"": total["output_tokens"]},
        "Input read from a cache": {"": total["cache_read_tokens"] / total["input_tokens"]},
        "Cost over time": cost_by("workflow"),
        "Cost by workflow": cost_by("workflow"),
        "Cost by model": cost_by("model"),
        "Dearest runs": cost_by("run"),
        "Cost by tag $tag": cost_by("tag:team"),
        "Cost by user": cost_by("user"),
        "Cost by project": cost_by("project", os.path.basename),
        "Attempts by status": {"degraded": 1, "completed": 4},
        "Calls by state": {"done": 11, "failed": 1, "reused": 5},
        "Requests by model": Counter(row["model"] for row in requests),
    }
    expected = {title: pytest.approx(dict(values)) for title, values in expected.items()}
    with contextlib.suppress(AssertionError):
        eventually(lambda: panels(victoria) == expected)
    assert panels(victoria) == expected
    assert panels(victoria, "old")["Cost"] == {"": pytest.approx(0.006)}
    choices = victoria.get("/api/v1/label/workflow_name/values?match[]=workflow_calls_total")
    assert choices.json()["data"] == ["old", "test"]
