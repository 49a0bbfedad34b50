"""One call in full: what was asked, how each try went, and what the script was given."""

from collections.abc import Iterator, Sequence
from textwrap import indent

import msgspec
from msgspec import UNSET

from flowtape._exporters import figures
from flowtape._exporters.text import as_text
from flowtape._recorder.backends.programs.transcripts import Transcript
from flowtape._recorder.journal.model import Call, Tally
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.views.call_report import CallReport, TryReport, describe
from flowtape._recorder.platform.clock import SECOND, now
from flowtape._recorder.text import count
from flowtape.cli.text.files import NOT_CHECKED, file_sections
from flowtape.cli.text.terminal import inline, moment, one_line, section, table

# The most lines shown of each turn of a transcript. The prompt and the result are never cut.
MOST_LINES = 8
MOST_FILES = 20


def call_text(
    call: Call, recording: Recording, transcripts: Sequence[Transcript | None], everything: bool
) -> str:
    """`transcripts` has an entry for each try."""
    report = describe(call, recording)
    dry = " (dry: a placeholder, no model was asked)" if report.dry else ""
    facts = "\n".join(f"  {name:<9}{inline(fact)}" for name, fact in _facts(report) if fact)
    parts = [
        f"{report.state}{dry}: call {report.call} [{one_line(report.label)}]"
        f" of {one_line(recording.run.id)}, attempt {report.attempt}\n{facts}",
        section("prompt", report.prompt),
    ]
    if report.options:
        options = recording.run.options_of(call).items()
        lines = (f"{name}: {msgspec.json.encode(value).decode()}" for name, value in options)
        parts.append(section("options", "\n".join(lines)))
    if report.files:
        parts += file_sections(report.files, report.call, None if everything else MOST_FILES)
    for number, (each, transcript) in enumerate(zip(report.tries, transcripts, strict=True), 1):
        details = "\n".join(_try_details(each, transcript, None if everything else MOST_LINES))
        parts.append(section(f"try {number}: {_try_headline(each)}", details))
    if (order := (call.origin or call).order) and order.action == "answer":
        given = f"answer by {one_line(order.by)}, {moment(order.time)}"
        parts.append(section(given, as_text(order.value)))
    elif report.error:
        parts.append(section(f"error ({report.error.kind})", report.error.message))
    elif call.answer:
        parts.append(section("result", as_text(report.result)))
    return "\n\n".join(parts)


def _facts(report: CallReport) -> Iterator[tuple[str, str | None]]:
    yield "phase", report.phase and one_line(report.phase)
    yield "made at", f"{report.script}:{report.line}" if report.line else None
    if origin := report.reused_from:
        yield "reused", f"from call {origin.call} of attempt {origin.attempt}, whose tries follow"
    if cached := report.cached:
        where = f"call {cached.call} of {one_line(cached.run_id)}, attempt {cached.attempt}"
        yield "cached", f"from {where}, which spent {figures.spending(Tally.of([cached.usage]))}"
    if (check := report.check) and check.decision == "stale":
        yield "stale", f"the result of attempt {check.result.attempt} was not used: {check.message}"
    elif check:
        yield "kept", f"although {check.message}"
    used = f"; used {', '.join(report.models_used)}" if report.models_used else ""
    yield "model", f"asked for {report.model_asked or 'the default'}{used}"
    if report.started_at:
        queued = figures.duration((report.started_at - report.made_at) / SECOND)
        until = now() if report.state == "running" else report.ended_at
        ran = f", ran {figures.duration((until - report.started_at) / SECOND)}" if until else ""
        yield "time", f"{moment(report.made_at)}, queued {queued}{ran}"
        yield "spent", None if report.dry else figures.spending(report.usage)
    if report.tries:
        yield "files", _files(report)
    if tree := report.worktree:
        yield "worktree", f"{tree.state}: {tree.path} (branch {tree.branch}, from {tree.base[:10]})"
    yield "key", report.key


def _files(report: CallReport) -> str:
    if files := report.files:
        if files.changed:
            return f"it changed {count(len(files.changed), 'file')}"
        if report.state in ("done", "reused", "failed", "cancelled"):
            return "it changed no recorded files" if report.wrote else "it changed no files"
    guess = "it may have changed files" if report.wrote else "it changed no files"
    return guess if report.files_checked else f"{guess} ({NOT_CHECKED})"


def _try_headline(try_: TryReport) -> str:
    parts = [" ".join(filter(None, (try_.backend, try_.model)))]
    if try_.ended_at is None:
        parts.append("not ended")
    else:
        parts.append(figures.duration((try_.ended_at - try_.started_at) / SECOND))
    if try_.requests:
        usage = Tally.of(request.usage for request in try_.requests)
        parts += [count(len(try_.requests), "request"), f"{figures.tokens(usage)} tokens"]
    return ", ".join(parts)


def _try_details(try_: TryReport, transcript: Transcript | None, most: int | None) -> Iterator[str]:
    if try_.tools:
        rows = (
            [
                one_line(tool.name, 40),
                tool.state,
                "writes" if tool.writes else "reads",
                one_line(tool.summary or "", 100),
            ]
            for tool in try_.tools
        )
        yield section("tools", table(("TOOL", "STATUS", "FILES", "INPUT"), rows))
    if transcript:
        turns = (section(f"{turn.role}:", turn.text, most) for turn in transcript.turns)
        yield f"transcript {transcript.path}"
        yield from (indent(turn, "  ") for turn in turns)
    elif try_.transcript:
        yield f"transcript {one_line(try_.transcript, 200)} is not in the run's folder"
    if try_.rejected is not UNSET:
        yield section("rejected output", as_text(try_.rejected))
    if try_.error:
        message = as_text(try_.whole_error or try_.error.message)
        yield section(f"error ({try_.error.kind})", message)
