# `X as X` tells a type checker that X is public. Sorting would give each its own statement.
# ruff: noqa: I001

from flowtape._recorder.backends.contract import Task as Task, BackendError as BackendError
from flowtape._recorder.backends.function import Function as Function
from flowtape._recorder.backends.plugin import (
    BackendPlugin as BackendPlugin,
    BackendOptions as BackendOptions,
    Progress as Progress,
)
from flowtape._recorder.backends.user_code import Reply as Reply
from flowtape._recorder.errors import (
    FlowtapeError as FlowtapeError,
    InputError as InputError,
    ScriptError as ScriptError,
    JournalError as JournalError,
)
from flowtape._recorder.journal.views.authored import ChangedFile as ChangedFile
from flowtape._recorder.journal.storage.search import Match as Match
from flowtape._recorder.journal.views.summary import Overview as Overview
from flowtape._recorder.reuse.doubts import FilesChanged as FilesChanged
from flowtape._recorder.script.python.primitives import (
    agent as agent,
    parallel as parallel,
    pipeline as pipeline,
    workflow as workflow,
    phase as phase,
    log as log,
    budget as budget,
)
from flowtape._recorder.script.python.session import (
    AgentError as AgentError,
    NotInWorkflow as NotInWorkflow,
)
from flowtape._recorder.worker_event import WorkerEvent as WorkerEvent
from flowtape._replay.audit.report import Audit as Audit
from flowtape._replay.compare.diff import Diff as Diff
from flowtape._replay.compare.divergence import Divergence as Divergence
from flowtape._replay.replayer import Replay as Replay
from flowtape.api.edits import (
    changes as changes,
    apply as apply,
    undo as undo,
    checkout as checkout,
)
from flowtape.api.project import (
    check as check,
    list_workflows as list_workflows,
    trust as trust,
    setup as setup,
    save as save,
    write as write,
    write_async as write_async,
)
from flowtape.api.reports import (
    markdown as markdown,
    replay as replay,
    audit as audit,
    load as load,
    diff as diff,
    list_runs as list_runs,
    usage as usage,
    view as view,
    replay_async as replay_async,
    search as search,
)
from flowtape.api.running import (
    estimate as estimate,
    estimate_async as estimate_async,
    run as run,
    resume as resume,
    plan as plan,
    stop as stop,
    answer as answer,
    run_async as run_async,
    resume_async as resume_async,
    plan_async as plan_async,
    worker as worker,
    worker_async as worker_async,
)
from flowtape.api.store import (
    export as export,
    import_runs as import_runs,
    remove as remove,
    extract as extract,
    share as share,
)
from flowtape.operations.edits.apply import Applied as Applied, EditConflict as EditConflict
from flowtape.operations.edits.changes import Changes as Changes
from flowtape.operations.scripts.check import Checked as Checked
from flowtape.operations.edits.checkout import Checkout as Checkout
from flowtape.operations.running.estimate import Estimate as Estimate
from flowtape.operations.store.export import Exported as Exported
from flowtape.operations.store.extract import Extracted as Extracted
from flowtape.operations.store.import_runs import Imported as Imported
from flowtape.operations.reports.page import Page as Page
from flowtape.operations.running.plan import Plan as Plan
from flowtape.operations.reports.runs import Damaged as Damaged
from flowtape.operations.scripts.save import SavedScript as SavedScript
from flowtape.operations.setup import Setup as Setup
from flowtape.operations.store.share import Shared as Shared
from flowtape.operations.running.steer import Steered as Steered
from flowtape.operations.settings.trust import Trust as Trust
from flowtape.operations.reports.usage import Usage as Usage
from flowtape.operations.scripts.workflows import Workflows as Workflows
from flowtape.operations.scripts.write import Written as Written
from flowtape.results import (
    Run as Run,
    Call as Call,
    Calls as Calls,
    RunIncomplete as RunIncomplete,
)
