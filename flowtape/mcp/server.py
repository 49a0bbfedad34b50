"""The tools, as a model sees them. Their docstrings and signatures are what it reads."""

import asyncio
import inspect
import time
from collections.abc import Iterator
from datetime import UTC
from itertools import chain
from typing import Annotated, Any, Literal

import msgspec
from mcp.server import MCPServer
from mcp.server.mcpserver import Context as Request
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, InputRequiredResult, TextContent, ToolAnnotations
from msgspec import UNSET
from msgspec.structs import replace
from pydantic import Field

from flowtape._recorder import VERSION
from flowtape._recorder.context import Context
from flowtape._recorder.engine.errors import Paused
from flowtape._recorder.errors import FlowtapeError, InputError
from flowtape._recorder.journal.storage import files
from flowtape._recorder.journal.storage.reader import Reader
from flowtape._recorder.values import well_formed
from flowtape._replay.audit.report import audit
from flowtape.mcp import answers, references
from flowtape.mcp.answers import Part, clipped_fields
from flowtape.mcp.attempts import Attempts
from flowtape.mcp.pages import PAGE_BYTES, Answer, as_json, clipped, rows_page
from flowtape.mcp.policy import HOW_TO_READ_ALL, Policy, reads_all_projects
from flowtape.operations import lookup
from flowtape.operations.reports import runs
from flowtape.operations.reports.later_prices import open_priced
from flowtape.operations.reports.usage import Usage, sum_up
from flowtape.operations.scripts.check import check_scripts

INSTRUCTIONS = (
    "Runs JavaScript workflows that call many agents, and records them so that they can be"
    " resumed. The flowtape skill teaches the dialect. `check` a script, `run` it, then `wait`."
    " The budget, caps, backend and permissions are the user's, and no tool changes them."
)
# Each tool, with what a client may assume of it. Codex runs only a read-only one unasked.
_READS = ToolAnnotations(read_only_hint=True, open_world_hint=False)
_SPENDS = ToolAnnotations(read_only_hint=False, open_world_hint=True)
_STOPS = ToolAnnotations(read_only_hint=False, destructive_hint=False, open_world_hint=False)
TOOLS = {
    "check": _READS,
    "run": _SPENDS,
    "resume": _SPENDS,
    "wait": _READS,
    "stop": _STOPS,
    "list": _READS,
    "show": _READS,
    "audit": _READS,
    "usage": _READS,
}
# The name that a client gives itself -> the backend that runs it.
CLIENTS = {"claude-code": "claude", "codex-mcp-client": "codex"}
# They let a process speak for the session that started this server, which no agent may.
SESSION_VARIABLES = ("CLAUDE_CODE_MESSAGING_SOCKET", "CLAUDE_CODE_MESSAGING_TOKEN")
# Clients give up on a call after a minute or two.
LONGEST_WAIT, LOOK_SECONDS, PROGRESS_SECONDS = 100, 0.1, 5

_SCRIPT = "A script's text, the path of a .js file, or a saved workflow's name."
Script = Annotated[str, Field(description=_SCRIPT)]
Run = Annotated[str, Field(description="A run's id, or `last`.")]
Call = Annotated[int | str | None, Field(description="A call's number or label.")]
Args = Annotated[Any, Field(description="The script's `args`: any JSON value.")]
Page = Annotated[int, Field(ge=1, le=10**6, description="The `next_page` of the last answer.")]
Since = Annotated[str | None, Field(description="An age such as 2h or 7d, or a date.")]
Calls = list[int | str] | None


class Tools:
    def __init__(self, context: Context, policy: Policy) -> None:
        self._context, self._policy = context, policy
        self._attempts = Attempts(context, self._policy)

    def check(self, script: Script, page: Page = 1) -> CallToolResult:
        """Find a workflow script's mistakes without running it."""
        path = references.script_file(self._context, script, trusted=self._policy.trusts_project())
        checked = check_scripts(self._context, [path])
        if checked.unreadable:
            raise FlowtapeError(checked.unreadable[0].message)
        findings = map(msgspec.to_builtins, checked.findings)
        rows = (clipped_fields({k: v for k, v in f.items() if k != "file"}, 500) for f in findings)
        return _result({"ok": checked.ok} | rows_page("findings", rows, page))

    async def run(
        self,
        request: Request,
        script: Script,
        args: Args = None,
        dry: Annotated[bool, Field(description="Use placeholders, at no cost.")] = False,
    ) -> CallToolResult:
        """Start a workflow in the background, and return its run_id. Its agents cost money."""
        started = await self._attempts.run(_client(request), script, _given(args), dry)
        return _result(answers.run_part(started, "result", 1))

    async def resume(
        self,
        request: Request,
        run: Run,
        script: Annotated[str | None, Field(description=f"A new version. {_SCRIPT}")] = None,
        args: Args = None,
        rerun: Annotated[Calls, Field(description="Finished calls to run again.")] = None,
        changed: Annotated[
            Literal["keep", "redo"] | None,
            Field(description="What to do with results whose files have changed since."),
        ] = None,
    ) -> CallToolResult:
        """Go on with a run in the background. Calls whose results still hold are not paid again."""
        started = await self._attempts.resume(
            _client(request), run, script, _given(args), [*map(str, rerun or ())], changed
        )
        return _result(await asyncio.to_thread(answers.run_part, started, "result", 1))

    async def wait(
        self,
        request: Request,
        run: Run,
        seconds: Annotated[float, Field(ge=0, description=f"At most {LONGEST_WAIT}.")] = 50,
    ) -> CallToolResult:
        """Wait for a run to end, and return its result. If it is still running, call this again."""
        reader = Reader(references.run_folder(self._context, run) / files.JOURNAL)
        began = told = time.monotonic()
        while (recording := await asyncio.to_thread(reader.catch_up)).held:
            if (moment := time.monotonic()) - began >= min(seconds, LONGEST_WAIT):
                break
            if moment - told >= PROGRESS_SECONDS and recording.run.attempts:
                told, calls = moment, recording.run.latest.calls
                ended = sum(call.ended_at is not None for call in calls)
                message = f"{ended} of {len(calls)} calls have ended"
                await request.report_progress(moment - began, message=message)
            await asyncio.sleep(LOOK_SECONDS)
        answer = await asyncio.to_thread(answers.run_part, recording, "result", 1)
        if "next_page" in answer:
            answer["more"] = "`show` has the result's other pages."
        return _result(answer)

    def stop(
        self,
        run: Run,
        call: Call = None,
        now: Annotated[bool, Field(description="Cut off the calls in flight.")] = False,
        retry: Annotated[bool, Field(description="Start `call` afresh.")] = False,
    ) -> CallToolResult:
        """Pause a run once its calls in flight have finished. With `call`, fail only that call."""
        recording = self._attempts.stop(run, None if call is None else str(call), now, retry)
        return _result(answers.outline(recording))

    def list(
        self,
        status: str | None = None,
        name: Annotated[str | None, Field(description="Part of the workflow's name.")] = None,
        since: Since = None,
        all_projects: Annotated[bool, Field(description="If the user allows it.")] = False,
        page: Page = 1,
    ) -> CallToolResult:
        """List this project's runs, the latest first, with those recorded from Claude Code."""
        if all_projects and not reads_all_projects(self._context):
            raise InputError(HOW_TO_READ_ALL)
        statuses, after = [status] if status else [], lookup.parse_since(since) if since else None
        wanted = runs.filter_of(self._context, statuses, name, None, after, not all_projects)
        rows = map(answers.entry_row, runs.entries(self._context, wanted))
        return _result(rows_page("runs", rows, page))

    def show(
        self,
        run: Run,
        call: Call = None,
        part: Annotated[Part, Field(description="prompt and tools are a call's.")] = "result",
        page: Page = 1,
    ) -> CallToolResult:
        """Show a run's status and result, another part of it, or one call. It does not wait."""
        recording = open_priced(self._context, references.run_folder(self._context, run))
        if call is None:
            return _result(answers.run_part(recording, part, page))
        found = lookup.find_call(recording.run.attempt(None), str(call))
        return _result(answers.call_part(recording, found, part, page))

    def audit(self, run: Run, page: Page = 1) -> CallToolResult:
        """Check that a recording is intact, and say why each call of a resume was not reused."""
        folder = references.run_folder(self._context, run)
        report = audit(lookup.open_run(self._context, folder, damaged=True), self._context)
        findings: Iterator[Answer] = (
            {"severity": each.severity, "code": each.code, "message": each.message}
            for each in report.findings
        )
        calls: Iterator[Answer] = (
            {"attempt": each.attempt, "call": each.call, "label": each.label, "why": each.why}
            for each in report.calls
            if each.attempt > 1 and each.decision != "reused"
        )
        rows = (clipped_fields(row, 600) for row in chain(findings, calls))
        head = {name: getattr(report, name) for name in ("run_id", "ok", "head", "paid_twice")}
        return _result(head | rows_page("findings", rows, page))

    def usage(
        self,
        run: Annotated[str | None, Field(description="By default, all that you can list.")] = None,
        by: Annotated[str, Field(description="Or run, phase, label, model or day.")] = "workflow",
        since: Since = None,
        page: Page = 1,
    ) -> CallToolResult:
        """Sum up tokens and cost, and say how much of the budget for these tools is spent."""
        chosen = [references.run_folder(self._context, run)] if run else []
        after = lookup.parse_since(since, UTC) if since else None
        here = not reads_all_projects(self._context)
        usage = Usage.of(sum_up(self._context, chosen, by, after, here=here))
        budget = self._policy.budget()
        head: Answer = {
            "budget": {"limits": budget.limits, "spent": budget.spent()},
            "total": usage.total,
        }
        if usage.unreadable:
            head["unreadable_runs"] = len(usage.unreadable)
        rows = (clipped_fields(row, 100) for row in usage.rows)
        return _result(head | rows_page("rows", rows, page))


class Server(MCPServer):
    def __init__(self, context: Context, policy: Policy) -> None:
        super().__init__(
            "flowtape",
            version=VERSION,
            instructions=INSTRUCTIONS,
            log_level="ERROR",
            # The tools never change, and a client that listened for that would load the SDK.
            subscriptions=False,
        )
        environment = {k: v for k, v in context.environment.items() if k not in SESSION_VARIABLES}
        tools = Tools(replace(context, environment=environment), policy)
        self._parameters: dict[str, list[str]] = {}
        for name, annotations in TOOLS.items():
            self.add_tool(tool := getattr(tools, name), annotations=annotations)
            self._parameters[name] = [
                p for p in inspect.signature(tool).parameters if p != "request"
            ]

    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: Request[Any, Any] | None = None
    ) -> CallToolResult | InputRequiredResult:
        # The SDK would drop them, and a model would believe that it had set a cap or a backend.
        known = self._parameters.get(name, list(arguments))
        if unknown := [each for each in arguments if each not in known]:
            return _error(
                f"`{name}` has no option {unknown[0]!r}. It takes {', '.join(known)}. Caps,"
                " backends, commands, permissions and trust are for the user to set."
            )
        try:
            return await super().call_tool(name, arguments, context)
        except ToolError as error:
            # The SDK hides the text of an error that is not its own.
            if isinstance(error.__cause__, FlowtapeError | Paused | OSError):
                return _error(answers.for_a_model(str(error.__cause__)))
            raise


def _client(request: Request) -> str | None:
    given = request.session.client_params
    return CLIENTS.get(given.client_info.name) if given else None


def _given(args: Any) -> Any:
    """Models send null for an option that they mean to leave out."""
    return UNSET if args is None else args


def _result(answer: Answer) -> CallToolResult:
    content = TextContent(type="text", text=as_json(answer))
    return CallToolResult(content=[content], structured_content=msgspec.to_builtins(answer))


def _error(message: str) -> CallToolResult:
    content = TextContent(type="text", text=clipped(well_formed(message), PAGE_BYTES))
    return CallToolResult(content=[content], is_error=True)
