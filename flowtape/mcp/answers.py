"""What a model is told of a run: enough to choose its next step, with the rest a page away."""

import re
import time
from typing import Literal

from flowtape._recorder.engine.delegation import SHARED_CALLS, SHARED_SPEND
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal.model import Attempt, Call
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.views.call_report import describe, is_live, state_of
from flowtape._recorder.journal.views.summary import FailedCall, Summary, Totals, summarise
from flowtape._recorder.permissions import NOT_ALLOWED
from flowtape._recorder.platform.clock import SECOND
from flowtape.mcp.pages import Answer, clipped, rows_page, value_page
from flowtape.mcp.policy import DELEGATED, HOW_TO_TRUST
from flowtape.operations.reports.runs import Damaged, Entry
from flowtape.operations.running.resume_flags import CAP_KINDS

Part = Literal["result", "calls", "failures", "logs", "script", "prompt", "tools"]

MOST_FAILURES, MOST_NOTES = 3, 3


def outline(recording: Recording) -> Answer:
    summary = summarise(recording)
    answer: Answer = {
        "run_id": summary.run_id,
        "name": clipped(summary.name),
        "status": summary.status,
        "calls": summary.calls,
        **_spending(summary.usage),
    }
    if not recording.run.attempts:
        return answer
    attempt = recording.run.latest
    notes = [for_a_model(each.message) for each in attempt.notices if each.code != DELEGATED]
    extras = {
        "dry": summary.dry,
        "error": summary.error and clipped(summary.error, 700),
        "failures": [_failure(each, 150) for each in summary.failures[:MOST_FAILURES]],
        "more_failures": max(len(summary.failures) - MOST_FAILURES, 0),
        "notes": [clipped(each, 400) for each in notes[:MOST_NOTES]],
        "next": _next_step(summary, attempt),
    }
    return answer | {name: value for name, value in extras.items() if value}


def run_part(recording: Recording, part: Part, page: int) -> Answer:
    summary, run = summarise(recording), recording.run
    head = outline(recording) if part == "result" and page == 1 else {"run_id": run.id}
    if not run.attempts:
        return head
    match part:
        case "result":
            has_returned = summary.status in ("completed", "degraded")
            return head | value_page(part, summary.result, page) if has_returned else head
        case "calls":
            rows = (_call_row(call, recording) for call in run.latest.calls)
            return head | rows_page(part, rows, page)
        case "failures":
            return head | rows_page(part, (_failure(each, 2000) for each in summary.failures), page)
        case "logs":
            return head | value_page(part, "\n".join(summary.logs), page)
        case "script":
            return head | value_page(part, run.sources[run.latest.started.script.source], page)
    raise InputError(f"Only a call has the part {part!r}. Give `call` too.")


def call_part(recording: Recording, call: Call, part: Part, page: int) -> Answer:
    report = describe(call, recording)
    head = {"run_id": recording.run.id, **_call_row(call, recording)}
    match part:
        case "result":
            head["prompt_start"] = clipped(report.prompt, 1000)
            if report.error:
                head["error"] = clipped(report.error.message, 1000)
            return head | value_page(part, report.result, page)
        case "prompt":
            return head | value_page(part, report.prompt, page)
        case "tools":
            rows = (
                {"name": clipped(t.name), "state": t.state, "input": clipped(t.summary or "", 300)}
                for each in report.tries
                for t in each.tools
            )
            return head | rows_page(part, rows, page)
    raise InputError(f"Only a run has the part {part!r}. Leave `call` out.")


def entry_row(entry: Entry) -> Answer:
    if isinstance(entry, Damaged):
        return {"run_id": entry.run_id, "status": entry.status, "error": clipped(entry.error, 300)}
    return {
        "run_id": entry.run_id,
        "name": clipped(entry.name),
        "status": entry.status,
        "backend": entry.backend and clipped(entry.backend),
        "updated": time.strftime("%Y-%m-%dT%H:%MZ", time.gmtime(entry.updated_at // SECOND)),
        "calls": entry.calls.total,
        **_spending(entry.usage),
    }


def for_a_model(message: str) -> str:
    """Replace the command line's advice on trust, which would not help here."""
    return re.sub(r"If you trust it, run .*--trust-project\.", HOW_TO_TRUST, message)


def clipped_fields(record: Answer, most: int) -> Answer:
    return {k: clipped(v, most) if isinstance(v, str) else v for k, v in record.items()}


def _spending(usage: Totals) -> Answer:
    return {"tokens": usage.input_tokens + usage.output_tokens, "cost_usd": usage.cost_usd}


def _failure(failed: FailedCall, most: int) -> Answer:
    return {
        "call": failed.call,
        "label": clipped(failed.label, 60),
        "kind": clipped(failed.kind, 30),
        "message": clipped(failed.message, most),
    }


def _call_row(call: Call, recording: Recording) -> Answer:
    return {
        "call": call.number,
        "label": clipped(call.label),
        "phase": call.made.phase and clipped(call.made.phase),
        "state": state_of(call, live=is_live(recording, recording.run.latest)),
        **_spending(Totals.of(call.usage)),
    }


def _next_step(summary: Summary, attempt: Attempt) -> str | None:
    """The command line's advice would have a model raise a cap or grant a tool."""
    run = summary.run_id
    kind = attempt.ended.error.kind if attempt.ended and attempt.ended.error else None
    asking = [c.number for c in attempt.calls if c.asks_a_person and not (c.answer or c.order)]
    if asking and (kind == "waiting" or summary.status == "running"):
        return (
            f"Call {asking[0]} asks a person; `show` has its prompt. Only the user may answer, with"
            f" `flowtape answer {run} {asking[0]} VALUE`. Then"
            f" `{'wait' if summary.status == 'running' else 'resume'}`."
        )
    if kind in (SHARED_SPEND, SHARED_CALLS, *CAP_KINDS):
        return (
            "The run is unfinished, and only the user can lift this limit. Tell them. They can"
            f" change their flowtape.toml, or go on themselves with `flowtape resume {run}`."
        )
    if kind == NOT_ALLOWED:
        return (
            "Only the user can allow a command, with allow_exec in their own flowtape.toml. Tell"
            " them which. Then `resume`."
        )
    if kind == "changed":
        return '`resume` with `changed`: "redo" pays for those calls again, "keep" does not.'
    if summary.status == "degraded" and any(each.kind == "denied" for each in summary.failures):
        return "The result is incomplete. Only the user can grant agents the tools that they lack."
    if summary.status == "completed" and summary.dry:
        return "These answers are placeholders. `run` it without `dry` for real ones."
    return {
        "running": "`wait` for it.",
        "degraded": "The result is incomplete. `resume` runs the failed calls again.",
        "failed": "Mend the script, and `resume` with it. Finished calls are reused.",
        "paused": "`resume` once the cause is gone. Finished calls are reused.",
        "interrupted": "`resume` goes on. Finished calls are reused.",
    }.get(summary.status)
