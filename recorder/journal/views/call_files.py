"""A call's files as people look at them: what it read, what it depends on and what it changed."""

from msgspec import Struct

from flowtape._recorder.journal.model import Attempt, Call, Run
from flowtape._recorder.journal.views.authored import ChangedFile, changed_files, edits_of_calls
from flowtape._recorder.journal.views.inputs import inputs_of


class Dependencies(Struct, frozen=True, kw_only=True, gc=False):
    """What makes a result stale when it changes. The recorded folder itself is "."."""

    # By their content: those that it read or edited, and its client's instruction files.
    files: list[str]
    # Folders by the names below them, and by all content below them.
    listed: list[str]
    searched: list[str]
    # The globs of its `inputs` option.
    declared: list[str]
    # What made it depend on every file and on git's state, such as a command.
    whole_tree: str | None
    # It also used the network, which nothing checks.
    network: bool


class CallFiles(Struct, frozen=True, kw_only=True, gc=False):
    # The files that its tools were seen to read.
    read: list[str]
    depends_on: Dependencies
    changed: list[ChangedFile]


def is_unchecked(run: Run, call: Call) -> bool:
    """Return whether a call may have used files of which the run has no record."""
    return not call.sealed and not run.files.covers(call.all_tries[0].start_index)


def files_checked(run: Run, attempt: Attempt) -> bool:
    """Return whether a resume compares the files of all of an attempt's results with the disk."""
    older = {each.number for each in run.attempts if each.imported or each.started.format == 1}
    if older and any((call.origin or call).attempt in older for call in attempt.calls):
        return False
    return not any(is_unchecked(run, call) for call in attempt.calls if not call.sealed)


def files_of(run: Run, call: Call) -> CallFiles | None:
    """None for a call that could see no files, or whose files were not recorded."""
    if call.sealed or is_unchecked(run, call):
        return None
    folder = run.folder_of(call.origin or call)
    inputs = inputs_of(call, folder)
    # The option replaces what was seen, which is still worth knowing.
    seen = inputs if inputs.declared is None else inputs_of(call, folder, declared=False)
    return CallFiles(
        read=sorted(seen.read),
        depends_on=Dependencies(
            files=sorted(inputs.named.difference(inputs.declared or ())),
            listed=sorted(each or "." for each in inputs.listed),
            searched=sorted(each or "." for each in inputs.searched),
            declared=[each or "." for each in inputs.declared or ()],
            whole_tree=inputs.widened_by,
            network=inputs.network,
        ),
        changed=changed_files(edits_of_calls(run, [call]), run.attempts[call.attempt - 1]),
    )
