"""What the user is asked when files have put results in doubt, in words for any interface."""

from collections.abc import Collection, Mapping
from itertools import islice

from msgspec import Struct

from flowtape._recorder.errors import InputError
from flowtape._recorder.journal.model import Call, CallRef, Run, Tally
from flowtape._recorder.journal.views.inputs import Use
from flowtape._recorder.text import count, dollars, listed, plural

MOST_NAMED = 3
MOST_DOUBTS = 8
_SINCE: dict[Use, str] = {
    "edited": "edited",
    "read": "read",
    "declared": "read",
    "instructions": "was given",
    "searched": "searched",
    "listed": "listed",
    "tree": "could have read",
}


class Doubt(Struct, frozen=True):
    message: str
    # The calls that `redo` runs again because of it.
    calls: frozenset[CallRef]
    # Whether `keep` writes files because of it.
    puts_back: bool = False


class Question(Struct, frozen=True):
    doubts: tuple[Doubt, ...]

    @property
    def calls(self) -> frozenset[CallRef]:
        return frozenset(call for doubt in self.doubts for call in doubt.calls)

    def text(self, run: Run) -> str:
        return "\n".join(self.lines(run))

    def lines(self, run: Run) -> list[str]:
        calls = [run.call(ref) for ref in sorted(self.calls, key=lambda r: (r.attempt, r.call))]
        results = [call for call in calls if call.answer and not call.error]
        messages = list(dict.fromkeys(each.message for each in self.doubts if each.message))
        lines = [f"  {message}" for message in messages[:MOST_DOUBTS]]
        if len(messages) > MOST_DOUBTS:
            lines.append(f"  and {len(messages) - MOST_DOUBTS:,} more")
        keep, redo = "goes on with the files as they are", "takes out those edits first"
        if results:
            numbers = listed((str(call.number) for call in results), 12)
            which = f"{plural('call', len(results))} {numbers}"
            cost = _cost(Tally.of(call.usage for call in results))
            keep = f"keeps the {count(len(results), 'result')} all the same"
            if any(each.puts_back for each in self.doubts):
                keep += ", and puts the missing edits back"
            redo = f"runs {which} again ({cost}), after taking out any edits of theirs"
            if later := _made_after_writers(run, results):
                cost = _cost(Tally.of(call.usage for call in later))
                redo += f". {count(len(later), 'later call')} may then run again too ({cost})"
        return [
            "flowtape does not decide this for you:",
            *lines,
            f"--changed keep {keep}.",
            f"--changed redo {redo}.",
        ]


class FilesChanged(InputError):
    """A resume needs to be told what to do: give it `changed`. Nothing ran, or was written."""


def changed_since(changed: Mapping[Use, Collection[str]], call: int, widened_by: str | None) -> str:
    """Say which files changed, as in "src/a.py changed since call 3 read it"."""
    paths = changed[use := min(changed, key=list(_SINCE).index)]
    names = ["git's HEAD" if path == ".git" else path for path in islice(paths, MOST_NAMED)]
    words = f"{listed(names, MOST_NAMED, count=len(paths))} changed since call {call} {_SINCE[use]}"
    if use in ("searched", "listed"):
        return f"{words} {'their' if len(paths) > 1 else 'its'} folder"
    cause = f" (through {widened_by})" if use == "tree" else ""
    return f"{words} {'them' if len(paths) > 1 else 'it'}{cause}"


def _made_after_writers(run: Run, redone: list[Call]) -> list[Call]:
    """Return the other results that go stale if these calls write again."""
    refs, later = {call.ref for call in redone}, {}
    writers = {call.ref for call in redone if call.wrote and not call.worktree}
    for attempt in reversed(run.attempts):
        results = [(c, c.origin or c) for c in attempt.calls if c.answer and not c.error]
        if ends := [call.answer_index or 0 for call, result in results if result.ref in writers]:
            first = min(ends)
            later = {each.ref: each for call, each in results if call.made_index > first}
            break
    return [each for ref, each in later.items() if ref not in refs and not each.sealed]


def _cost(usage: Tally) -> str:
    if not usage.tokens:
        return "their cost is unknown"
    price = "" if usage.cost_usd is None else f", {dollars(usage.cost_usd)}"
    return f"they took {usage.tokens:,} tokens{price}"
