"""A flight recorder for multi-agent workflows.

A workflow imports `agent`, `parallel`, `pipeline`, `workflow`, `phase`, `log` and `budget`.
A program or a test calls `run`, `resume`, `replay`, `audit` and the other commands.

This package is the public surface, and the only one that knows `_recorder`, `_replay` and
`_exporters` together. Each name is imported on first use, so that a workflow does not load the
library, nor a program the workflow host. No submodule may have one of these names: importing it
would replace the function.
"""

from importlib import import_module

# `typing` alone would take longer to import than all of this.
TYPE_CHECKING = False

_HOMES = {
    "flowtape._recorder.script.python.primitives": (
        "agent parallel pipeline workflow phase log budget"
    ),
    "flowtape._recorder.script.python.session": ("AgentError NotInWorkflow"),
    "flowtape.api": (
        "estimate estimate_async markdown "
        "run resume plan replay audit load diff list_runs usage export import_runs remove view"
        " stop answer check list_workflows trust run_async resume_async plan_async replay_async"
        " setup changes apply undo checkout extract save write write_async share search"
        " worker worker_async"
    ),
    "flowtape.results": ("Run Call Calls RunIncomplete"),
    "flowtape._recorder.backends.function": "Function",
    "flowtape._recorder.backends.user_code": "Reply",
    "flowtape._recorder.backends.contract": ("Task BackendError"),
    "flowtape._recorder.backends.plugin": ("BackendPlugin BackendOptions Progress"),
    "flowtape._recorder.errors": ("FlowtapeError InputError ScriptError JournalError"),
    "flowtape._recorder.reuse.question": ("FilesChanged"),
    "flowtape._recorder.journal.summary": ("Overview"),
    "flowtape._recorder.journal.search": ("Match"),
    "flowtape._recorder.worker_event": ("WorkerEvent"),
    "flowtape._replay.replayer": ("Replay"),
    "flowtape._replay.compare.divergence": ("Divergence"),
    "flowtape._replay.compare.diff": ("Diff"),
    "flowtape._replay.audit.report": ("Audit"),
    "flowtape._recorder.journal.authored": ("ChangedFile"),
    "flowtape.operations.apply": ("Applied EditConflict"),
    "flowtape.operations.changes": ("Changes"),
    "flowtape.operations.check": ("Checked"),
    "flowtape.operations.checkout": ("Checkout"),
    "flowtape.operations.estimate": ("Estimate"),
    "flowtape.operations.export": ("Exported"),
    "flowtape.operations.extract": ("Extracted"),
    "flowtape.operations.import_runs": ("Imported"),
    "flowtape.operations.page": ("Page"),
    "flowtape.operations.plan": ("Plan"),
    "flowtape.operations.runs": ("Damaged"),
    "flowtape.operations.save": ("SavedScript"),
    "flowtape.operations.share": ("Shared"),
    "flowtape.operations.setup": ("Setup"),
    "flowtape.operations.steer": ("Steered"),
    "flowtape.operations.trust": ("Trust"),
    "flowtape.operations.usage": ("Usage"),
    "flowtape.operations.workflows": ("Workflows"),
    "flowtape.operations.write": ("Written"),
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}

if TYPE_CHECKING:
    from flowtape._recorder.backends.contract import BackendError, Task
    from flowtape._recorder.backends.function import Function
    from flowtape._recorder.backends.plugin import BackendOptions, BackendPlugin, Progress
    from flowtape._recorder.backends.user_code import Reply
    from flowtape._recorder.errors import FlowtapeError, InputError, JournalError, ScriptError
    from flowtape._recorder.journal.authored import ChangedFile
    from flowtape._recorder.journal.search import Match
    from flowtape._recorder.journal.summary import Overview
    from flowtape._recorder.reuse.question import FilesChanged
    from flowtape._recorder.script.python.primitives import (
        agent,
        budget,
        log,
        parallel,
        phase,
        pipeline,
        workflow,
    )
    from flowtape._recorder.script.python.session import AgentError, NotInWorkflow
    from flowtape._recorder.worker_event import WorkerEvent
    from flowtape._replay.audit.report import Audit
    from flowtape._replay.compare.diff import Diff
    from flowtape._replay.compare.divergence import Divergence
    from flowtape._replay.replayer import Replay
    from flowtape.api import (
        answer,
        apply,
        audit,
        changes,
        check,
        checkout,
        diff,
        estimate,
        estimate_async,
        export,
        extract,
        import_runs,
        list_runs,
        list_workflows,
        load,
        markdown,
        plan,
        plan_async,
        remove,
        replay,
        replay_async,
        resume,
        resume_async,
        run,
        run_async,
        save,
        search,
        setup,
        share,
        stop,
        trust,
        undo,
        usage,
        view,
        worker,
        worker_async,
        write,
        write_async,
    )
    from flowtape.operations.apply import Applied, EditConflict
    from flowtape.operations.changes import Changes
    from flowtape.operations.check import Checked
    from flowtape.operations.checkout import Checkout
    from flowtape.operations.estimate import Estimate
    from flowtape.operations.export import Exported
    from flowtape.operations.extract import Extracted
    from flowtape.operations.import_runs import Imported
    from flowtape.operations.page import Page
    from flowtape.operations.plan import Plan
    from flowtape.operations.runs import Damaged
    from flowtape.operations.save import SavedScript
    from flowtape.operations.setup import Setup
    from flowtape.operations.share import Shared
    from flowtape.operations.steer import Steered
    from flowtape.operations.trust import Trust
    from flowtape.operations.usage import Usage
    from flowtape.operations.workflows import Workflows
    from flowtape.operations.write import Written
    from flowtape.results import Call, Calls, Run, RunIncomplete
else:

    def __getattr__(name):
        if name not in _HOME_OF:
            raise AttributeError(f"module 'flowtape' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(_HOME_OF[name]), name)
        return value

    def __dir__():
        return list(__all__)


__all__ = [
    "AgentError",
    "Applied",
    "Audit",
    "BackendError",
    "BackendOptions",
    "BackendPlugin",
    "Call",
    "Calls",
    "ChangedFile",
    "Changes",
    "Checked",
    "Checkout",
    "Damaged",
    "Diff",
    "Divergence",
    "EditConflict",
    "Estimate",
    "Exported",
    "Extracted",
    "FilesChanged",
    "FlowtapeError",
    "Function",
    "Imported",
    "InputError",
    "JournalError",
    "Match",
    "NotInWorkflow",
    "Overview",
    "Page",
    "Plan",
    "Progress",
    "Replay",
    "Reply",
    "Run",
    "RunIncomplete",
    "SavedScript",
    "ScriptError",
    "Setup",
    "Shared",
    "Steered",
    "Task",
    "Trust",
    "Usage",
    "WorkerEvent",
    "Workflows",
    "Written",
    "agent",
    "answer",
    "apply",
    "audit",
    "budget",
    "changes",
    "check",
    "checkout",
    "diff",
    "estimate",
    "estimate_async",
    "export",
    "extract",
    "import_runs",
    "list_runs",
    "list_workflows",
    "load",
    "log",
    "markdown",
    "parallel",
    "phase",
    "pipeline",
    "plan",
    "plan_async",
    "remove",
    "replay",
    "replay_async",
    "resume",
    "resume_async",
    "run",
    "run_async",
    "save",
    "search",
    "setup",
    "share",
    "stop",
    "trust",
    "undo",
    "usage",
    "view",
    "worker",
    "worker_async",
    "workflow",
    "write",
    "write_async",
]
