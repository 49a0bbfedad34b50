"""The allow-list: what a shared copy keeps of each event, and of each value inside one.

An event or a field that is not named here is left out of every copy. So one that is added to the
format stays private until someone has decided which of these it is.
"""

from typing import Literal

from flowtape._recorder.journal import events as ev
from flowtape._recorder.settings import Price, Settings

Rule = Literal[
    # A number, a flag, one of flowtape's own words, or a value that has rules of its own.
    "structure",
    "time",
    # Of a model, a backend or a tool. It is scrubbed, and stays in a copy without content.
    "name",
    # Scrubbed, or without content, removed.
    "content",
    # Content that tells things apart. Without content it is numbered, and equal ones stay equal.
    "distinct",
    # A hash or an id. It is always numbered, since a hash of short text can be guessed.
    "opaque",
    # Stands for a user, and is always replaced.
    "person",
    # These refer to something else in the copy, and are made to fit it.
    "source",
    "options",
    "version",
    "transcript",
]

_NAMED: dict[type, dict[Rule, str]] = {
    ev.CallRef: {"structure": "attempt call"},
    ev.Position: {"structure": "line column", "distinct": "file"},
    ev.Failure: {"structure": "kind position", "time": "resets_at", "content": "message stack"},
    ev.Usage: {
        "structure": "input_tokens output_tokens cache_read_tokens cache_write_tokens"
        " cache_write_1h_tokens reasoning_tokens web_searches cost_usd complete"
    },
    ev.Access: {
        "structure": "everything network",
        "distinct": "read listed searched edited instructions",
    },
    ev.Change: {"structure": "calls proven", "distinct": "path", "version": "old new"},
    ev.GitState: {"structure": "descends", "distinct": "head branch", "opaque": "rest"},
    ev.Cached: {"structure": "attempt call usage", "time": "answered_at", "name": "run_id"},
    ev.Cacheable: {"structure": "calls usage"},
    ev.ScriptRef: {
        "structure": "language",
        "content": "description",
        "distinct": "name path phases",
        "source": "source",
    },
    ev.Parent: {"structure": "attempts", "name": "run_id", "opaque": "head"},
    ev.Imported: {"name": "client version", "content": "missing", "opaque": "session path"},
    ev.ClientLaunch: {"structure": "args logs followed reproduced", "opaque": "task"},
    Price: {"structure": "input output cache_read cache_write"},
    Settings: {
        "structure": "max_output_tokens permission_mode concurrency max_agents max_tokens max_cost"
        " budget timeout idle_timeout retries retry_delay script_timeout script_memory_mb"
        " worker_timeout trust_project wait_for_quota changed cache reuse allow_failures",
        "name": "backend model prices",
        "content": "temporal queue command endpoints aliases allow_tools allow_exec",
    },
    ev.RunCreated: {"structure": "format parent imported", "name": "run_id"},
    ev.AttemptStarted: {
        "structure": "number format script settings discards restarts launch",
        "name": "recorder",
        "content": "args cwd git_commit project tags",
        "opaque": "function",
        "person": "user",
    },
    ev.AttemptEnded: {"structure": "status error cacheable"},
    ev.Noted: {"structure": "code call", "content": "message"},
    ev.CallMade: {
        "structure": "call child line",
        "distinct": "prompt label phase",
        "opaque": "key client_key",
        "options": "options",
        "source": "definition",
    },
    ev.PhaseEntered: {"distinct": "title"},
    ev.Logged: {"structure": "swallowed", "content": "text"},
    ev.TimerSet: {"structure": "timer ms"},
    ev.TimerCleared: {"structure": "timer"},
    ev.ChildAsked: {"structure": "child", "distinct": "name path"},
    ev.Returned: {"content": "value"},
    ev.Threw: {"structure": "error"},
    ev.Answered: {"structure": "call error throws", "content": "value"},
    ev.Reused: {"structure": "call from_attempt from_call"},
    ev.TimerFired: {"structure": "timer"},
    ev.ChildLoaded: {"structure": "child script error"},
    ev.TryStarted: {
        "structure": "call tools continues cached",
        "name": "backend model",
        "opaque": "agent activity",
        "transcript": "transcript",
    },
    ev.RequestMade: {
        "structure": "call attempt usage stop error streamed aggregated",
        "time": "started",
        "name": "provider model response_model service_tier speed region",
        "content": "server",
        "opaque": "id",
    },
    ev.ToolUsed: {
        "structure": "call state writes access",
        "time": "started",
        "name": "name",
        "content": "summary",
        "distinct": "id",
        "version": "rewrites",
    },
    ev.FilesRead: {"structure": "call access"},
    ev.SessionStarted: {"structure": "call", "opaque": "id"},
    ev.TryFailed: {"structure": "call error not_started", "content": "output"},
    ev.WorktreeChanged: {"structure": "call state", "distinct": "path branch base"},
    ev.CallCancelled: {"structure": "call reason"},
    ev.OrderGiven: {
        "structure": "action attempt call",
        "time": "time",
        "content": "value",
        "opaque": "id",
        "person": "by",
    },
    ev.SnapshotTaken: {
        "structure": "scope worktree cause attempt changes git",
        "content": "folder",
        "distinct": "unlisted",
        "opaque": "tree",
    },
    ev.ResultChecked: {
        "structure": "call result decision reason",
        "content": "message",
        "distinct": "paths",
    },
    ev.FilesApplied: {"structure": "action calls changes", "time": "time", "content": "folder"},
}
_OF_ALL: dict[str, Rule] = {"at": "time", "after": "structure", "delivery": "structure"}

RULES: dict[type, dict[str, Rule]] = {
    kind: _OF_ALL | {field: rule for rule, fields in named.items() for field in fields.split()}
    for kind, named in _NAMED.items()
}
# A call's options that stay in a copy without content.
STRUCTURAL_OPTIONS = ("backend", "model")
