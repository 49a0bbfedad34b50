"""A flight recorder for multi-agent workflows.

A workflow imports `agent`, `parallel`, `pipeline`, `workflow`, `phase`, `log` and `budget`.
A program or a test calls `run`, `resume`, `replay`, `audit` and the other commands.

This package is the public surface, and the only one that knows `_recorder`, `_replay` and
`_exporters` together. Each name is imported on first use, so that a workflow does not load the
library, nor a program the workflow host. No submodule may have one of these names: importing it
would replace the function.
"""

from importlib import import_module

# Type checkers read `__init__.pyi`, which has the same names.
_HOMES = {
    "flowtape._recorder.backends.contract": "Task BackendError",
    "flowtape._recorder.backends.function": "Function",
    "flowtape._recorder.backends.plugin": "BackendPlugin BackendOptions Progress",
    "flowtape._recorder.backends.user_code": "Reply",
    "flowtape._recorder.errors": "FlowtapeError InputError ScriptError JournalError",
    "flowtape._recorder.journal.views.authored": "ChangedFile",
    "flowtape._recorder.journal.storage.search": "Match",
    "flowtape._recorder.journal.views.summary": "Overview",
    "flowtape._recorder.reuse.doubts": "FilesChanged",
    "flowtape._recorder.script.python.primitives": (
        "agent parallel pipeline workflow phase log budget"
    ),
    "flowtape._recorder.script.python.session": "AgentError NotInWorkflow",
    "flowtape._recorder.worker_event": "WorkerEvent",
    "flowtape._replay.audit.report": "Audit",
    "flowtape._replay.compare.diff": "Diff",
    "flowtape._replay.compare.divergence": "Divergence",
    "flowtape._replay.replayer": "Replay",
    "flowtape.api.edits": "changes apply undo checkout",
    "flowtape.api.project": "check list_workflows trust setup save write write_async",
    "flowtape.api.reports": (
        "markdown replay audit load diff list_runs usage view replay_async search"
    ),
    "flowtape.api.running": (
        "estimate estimate_async run resume plan stop answer run_async resume_async plan_async"
        " worker worker_async"
    ),
    "flowtape.api.store": "export import_runs remove extract share",
    "flowtape.operations.edits.apply": "Applied EditConflict",
    "flowtape.operations.edits.changes": "Changes",
    "flowtape.operations.scripts.check": "Checked",
    "flowtape.operations.edits.checkout": "Checkout",
    "flowtape.operations.running.estimate": "Estimate",
    "flowtape.operations.store.export": "Exported",
    "flowtape.operations.store.extract": "Extracted",
    "flowtape.operations.store.import_runs": "Imported",
    "flowtape.operations.reports.page": "Page",
    "flowtape.operations.running.plan": "Plan",
    "flowtape.operations.reports.runs": "Damaged",
    "flowtape.operations.scripts.save": "SavedScript",
    "flowtape.operations.setup": "Setup",
    "flowtape.operations.store.share": "Shared",
    "flowtape.operations.running.steer": "Steered",
    "flowtape.operations.settings.trust": "Trust",
    "flowtape.operations.reports.usage": "Usage",
    "flowtape.operations.scripts.workflows": "Workflows",
    "flowtape.operations.scripts.write": "Written",
    "flowtape.results": "Run Call Calls RunIncomplete",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}
__all__ = sorted(_HOME_OF)


def __getattr__(name):
    if name not in _HOME_OF:
        raise AttributeError(f"module 'flowtape' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOME_OF[name]), name)
    return value


def __dir__():
    return list(__all__)
