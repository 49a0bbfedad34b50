"""Whether a call may take the result of a call in another run. Pure, like the rule for a resume.

Everything that could have shaped the answer must be equal: the key, the backend, the model, the
permissions, and every input as it was when that call started.
"""

from collections.abc import Mapping

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Call, Run
from flowtape._recorder.journal.views.inputs import Inputs
from flowtape._recorder.journal.views.proof import is_proven
from flowtape._recorder.permissions import grants_more
from flowtape._recorder.reuse.compare import during

# A result's key, the time at which it was given, and its call's number. Copies share all three.
Identity = tuple[str, int, int]


def identity_of(result: Call) -> Identity:
    if cached := result.cached:
        return result.made.key, cached.answered_at, cached.call
    return result.made.key, result.ended_at or 0, result.number


def has_same_setup(
    run: Run, result: Call, now: ev.AttemptStarted, backend: str, model: str | None
) -> bool:
    attempt, first = run.attempts[result.attempt - 1], result.tries[0].started
    old, new = attempt.started.settings, now.settings
    if result.attempt < run.first_local_attempt or attempt.started.format < 2 or attempt.dry:
        return False
    if (first.backend, first.model, old.endpoints.get(backend)) != (
        backend,
        model,
        new.endpoints.get(backend),
    ):
        return False
    # Workers have their own endpoints and commands, which only their queue stands for.
    if (old.temporal, old.queue) != (new.temporal, new.queue):
        return False
    if backend == old.backend and attempt.started.function != now.function:
        return False
    is_same_place = (attempt.started.cwd, old.command) == (now.cwd, new.command)
    same_grants = not (grants_more(old, new) or grants_more(new, old))
    return result.sealed or (
        is_same_place and same_grants and old.trust_project == new.trust_project
    )


def is_repeatable(run: Run, result: Call, inputs: Inputs) -> bool:
    """Return whether a result follows from its files alone, and all that it did is in its edits."""
    history, refs = run.files, set(result.refs)
    if result.worktree or result.continued or result.denied or inputs.network:
        return False
    if not history.covers(result.tries[0].start_index) or (
        inputs.is_broad and history.scope == "named"
    ):
        return False
    if any(tool.writes and not (tool.access and tool.access.edited) for tool in result.tools):
        return False
    for path, steps in history.steps.items():
        for step in steps:
            if refs.intersection(step.authors):
                if len(step.authors) > 1 or path in history.unlisted:
                    return False
                if not is_proven(run, path, step):
                    return False
            elif during(result, step) and inputs.use_of(path, unlisted=path in history.unlisted):
                return False
    return True


def differences(then: Mapping[str, str], now: Mapping[str, str]) -> dict[str, bool]:
    """Return the files that differ between two trees, and whether each is in both."""
    paths = (path for path in then.keys() | now.keys() if then.get(path) != now.get(path))
    return {path: path in then and path in now for path in paths}


def has_same_inputs(inputs: Inputs, differing: dict[str, bool], unlisted: set[str]) -> bool:
    uses = (
        (inputs.use_of(path, unlisted=path in unlisted), both) for path, both in differing.items()
    )
    return all(use is None or (use == "listed" and in_both) for use, in_both in uses)
