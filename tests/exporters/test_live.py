import itertools
import json
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest

from tests.support.agents import eventually, running
from tests.support.otlp import Receiver, dead_end, spans_in, total

TRACE, OUTER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
REVIEW = """
phase('Find')
log('SECRET log')
const schema = { type: 'object', properties: { ok: { type: 'boolean' } }, required: ['ok'] }
await parallel([
  () => agent('SECRET prompt'),
  () => agent('repaired [[bad=1]]', { label: 'judge', schema }),
  () => agent('SECRET failure [[fail1=400]]'),
])
phase('Sum up')
return await agent('sum up ' + args)
"""


def by_id(spans):
    assert len({span.id for span in spans}) == len(spans)
    return {span.id: span for span in spans}


def test_a_run_its_resume_and_a_fork_arrive_as_the_journal_has_them(cli, api, receiver, flowtape):
    to = ("--otlp", receiver.url)
    first = cli.run(REVIEW, *to, "--otlp-file", "live.jsonl", "--args", "SECRET", exit=3)
    spans = by_id(receiver.spans)
    assert Counter((s.name, s.parent and spans[s.parent].name) for s in spans.values()) == {
        ("invoke_workflow test", ""): 1,
        ("phase Find", "invoke_workflow test"): 1,
        ("phase Sum up", "invoke_workflow test"): 1,
        ("invoke_agent", "phase Find"): 3,
        ("invoke_agent", "phase Sum up"): 1,
        ("chat claude-haiku-4-5", "invoke_agent"): 5,
    }
    for span in spans.values():
        assert span.attributes["workflow.run_id"] == first["run_id"]
        assert span.attributes["workflow.name"] == "test"
        assert ("gen_ai.usage.input_tokens" in span.attributes) == span.name.startswith("chat")
        outer = spans.get(span.parent, span)
        assert outer.times[0] <= span.times[0] <= span.times[1] <= outer.times[1]
    (root,) = (span for span in spans.values() if not span.parent)
    assert root.attributes["workflow.journal.head"] == first["head"]
    assert (root.attributes["error.type"], root.status) == ("degraded", (2, ""))
    (judge,) = (s for s in spans.values() if s.attributes.get("workflow.agent.label") == "judge")
    assert judge.attributes["workflow.agent.tries"] == 2
    assert judge.attributes["workflow.agent.key"] in json.dumps(cli.events(first))
    assert [attributes["error.type"] for _, attributes in judge.events] == ["schema"]
    assert "SECRET" not in str(receiver.taken) + (cli.project / "live.jsonl").read_text()

    api.launch += 1
    resumed = cli("resume", "last", *to, "--otlp-file", "live.jsonl", "--json").json
    reused = [span for span in receiver.spans if span.attributes.get("workflow.agent.reused")]
    assert len(reused) == resumed["calls"]["reused"] > 0
    assert all(span.links[0] in spans for span in reused)
    assert not {span.id for span in reused} & {span.parent for span in receiver.spans}

    flowtape("export", "last", "--otlp-file", "later.jsonl")
    assert by_id(spans_in("later.jsonl")) == by_id(spans_in("live.jsonl")) == by_id(receiver.spans)

    fork = cli("resume", "last", "--fork", "--rerun", "4", *to, "--json").json
    requests = len(receiver.paths)
    copy = shutil.copytree(first["path"], cli.project / "copy")
    flowtape("export", first["run_id"], fork["run_id"], copy, *to)
    assert len(receiver.paths) == requests
    served = [request["usage"] for request in api.requests if request["usage"]]
    tokens = sum(sum(usage.values()) - usage["output_tokens"] for usage in served)
    assert tokens == resumed["usage"]["input_tokens"] + fork["usage"]["input_tokens"]
    assert total(receiver.spans) == receiver.counted(**{"workflow.name": "test"}) == tokens
    cost = pytest.approx(resumed["usage"]["cost_usd"] + fork["usage"]["cost_usd"])
    assert total(receiver.spans, "workflow.cost_usd") == cost
    assert receiver.counted("workflow.cost_usd") == cost
    assert receiver.counted("workflow.calls") == 12

    usage = json.loads(flowtape("usage", "--json", first["run_id"], copy, "last", "last").stdout)
    assert (usage["total"]["input_tokens"], usage["total"]["cost_usd"]) == (tokens, cost)
    assert usage["total"]["saved_tokens"] == receiver.counted("workflow.reuse.saved_tokens") > 0
    alone = json.loads(flowtape("usage", "--json", fork["run_id"]).stdout)
    assert alone["total"]["input_tokens"] == fork["usage"]["input_tokens"] > 0

    capture = {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_CONTENT": "span_only"}
    flowtape("export", first["run_id"], "--otlp-file", "content.jsonl", **capture)
    content = (cli.project / "content.jsonl").read_text()
    assert all(text in content for text in ("SECRET prompt", "SECRET log", "R:sum up SECRET"))


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_spans_arrive_during_a_run_and_a_stopped_run_is_whole(cli, api, receiver, flowtape, stop):
    script = cli.script("await agent('one'); await agent('two [[hang]]')")
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, "OTEL_BSP_SCHEDULE_DELAY": "50"}
    with cli.start("run", script, env=env) as process:
        eventually(lambda: len(receiver.spans) == 2 and len(api.requests) == 2)
        process.send_signal(stop)
    (root,) = eventually(lambda: [span for span in receiver.spans if not span.parent])
    assert root.attributes["workflow.status"] == "interrupted"
    eventually(lambda: receiver.counted("workflow.calls", **{"workflow.agent.state": "cancelled"}))
    flowtape("export", "last", "--otlp-file", "later.jsonl")
    assert by_id(spans_in("later.jsonl")) == by_id(receiver.spans)


def test_a_burst_of_calls_reaches_a_slow_and_failing_receiver_once(cli):
    """There are more spans than the 2,048 past which the SDK's queue would drop them."""
    troubles = [(503, {}, b""), (429, {"retry-after": "0"}, b""), (None, {}, b"")]
    answers = itertools.cycle([each for trouble in troubles for each in (None, None, trouble)])
    body = "await parallel(Array.from({ length: 3000 }, (_, i) => () => agent('task ' + i)))"
    with Receiver(delay=0.05) as receiver:
        receiver.answer = lambda *_: next(answers)
        cli.run(body, "--max-agents", 3000, "--otlp", receiver.url)
    batches = (request.resource_spans[0].scope_spans[0] for request in receiver.taken["traces"])
    ids = [span.span_id for batch in batches for span in batch.spans]
    assert len(ids) == len(set(ids)) == 3001
    assert receiver.counted("workflow.calls", **{"workflow.dry": True}) == 3000
    assert not receiver.counted()


def test_a_backend_that_breaks_costs_a_warning_and_export_sends_the_rest(cli, receiver, flowtape):
    receiver.answer = lambda *_: (500, {}, b"down") if receiver.taken["traces"] else None
    script = cli.script("for (const n of 'abcde') await agent(n)")
    env = {"OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "2", "OTEL_METRICS_EXPORTER": "none"}
    done = cli("run", script, "--backend", "dry", "--otlp", receiver.url, env=env)
    assert "HTTP 500 down" in done.stderr and "flowtape export wf_" in done.stderr
    receiver.answer = lambda *_: None
    assert "sent 4 spans" in flowtape("export", "last", "--otlp", receiver.url).stderr
    assert len(by_id(receiver.spans)) == 6


@pytest.mark.parametrize("listening", [False, True])
def test_an_unreachable_backend_costs_a_bounded_wait(cli, listening):
    script, env = cli.script("return 1"), {"OTEL_EXPORTER_OTLP_TIMEOUT": "300"}
    with dead_end(listening) as url:
        began = time.monotonic()
        done = cli("run", script, "--backend", "dry", "--otlp", url, env=env)
    assert time.monotonic() - began < 20
    assert done.stdout == "1\n" and f"Not all traces reached {url}" in done.stderr


def test_the_script_is_gone_while_the_run_waits_for_the_exporter(cli, receiver):
    meta = "meta = {'name': 'test', 'description': 'A test'}"
    script = cli.write("flow.py", f"import os\n{meta}\nasync def main(args): return os.getpid()")
    alive = []

    def answer(*_):
        (summary,) = cli.store.glob("runs/*/run.json")
        alive.append(running(json.loads(summary.read_bytes())["result"]))

    receiver.answer = answer
    cli("run", script, "--backend", "dry", "--otlp", receiver.url)
    assert alive and not any(alive)


def test_an_inbound_trace_is_adopted_and_agents_get_their_calls_span(cli, flowtape):
    agent = ("--backend", "command", "--command", "printenv TRACEPARENT")
    env = {"TRACEPARENT": f"00-{TRACE}-{OUTER}-01"}
    run = cli.run("return await agent('x')", *agent, "--otlp-file", "live.jsonl", env=env)
    root, call = sorted(spans_in("live.jsonl"), key=lambda span: span.name, reverse=True)
    assert (root.trace, root.parent) == (TRACE, OUTER)
    assert run["result"] == f"00-{TRACE}-{call.id}-01"

    assert cli.run("return await agent('x')", *agent, env=env)["result"] == env["TRACEPARENT"]
    flowtape("export", "last", "--otlp-file", "later.jsonl")
    assert {span.trace for span in spans_in("later.jsonl")} == {TRACE}


def test_bad_flags_stop_a_run_and_bad_variables_do_not(cli, receiver):
    run = ("run", cli.script("return 1"), "--backend", "dry")
    assert "not an http(s) URL" in cli(*run, "--otlp", "collector", exit=2).stderr
    assert "other than spans" in cli(*run, "--otlp-file", "flow.js", exit=2).stderr
    assert not cli.store.exists()
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}
    done = cli(*run, env=env | {"OTEL_EXPORTER_OTLP_PROTOCOL": "thrift"})
    assert "Nothing is exported. There is no OTLP protocol 'thrift'" in done.stderr
    cli(*run, env=env | {"OTEL_SDK_DISABLED": "true"})
    assert not receiver.paths


def test_a_run_without_a_destination_loads_no_exporter(cli):
    command = [sys.executable, "-X", "importtime", "-m", "flowtape", "run", cli.script("return 1")]
    done = subprocess.run([*command, "--backend", "dry"], capture_output=True, text=True)
    assert done.stdout == "1\n" and "_exporters.otel.ids" in done.stderr
    assert "opentelemetry" not in done.stderr and "_exporters.otel.config" not in done.stderr
