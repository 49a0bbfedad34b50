"""Without --cache, counts the calls that it might have saved. The run must not pay for that.

So this happens once, when an attempt ends, and reads no journal and no file of the project. Each
run's folder has an `asked` file with a short hash of how each result was asked for.
"""

from collections import Counter
from contextlib import suppress
from functools import cache
from hashlib import sha256

from flowtape._recorder.journal.model import Call, Run
from flowtape._recorder.journal.storage import files
from flowtape._recorder.journal.storage.store import Store
from flowtape._recorder.journal.views.inputs import inputs_of

FILE = "asked"
_HASH_BYTES = 8
_LATEST_RUNS = 30


Asked = list[tuple[bytes, Call]]


def asked_in(run: Run) -> Asked:
    """Return the latest attempt's live results, each with its hash."""
    started = run.latest.started

    @cache
    def setup(backend: str, model: str | None, is_sealed: bool) -> bytes:
        where = None if is_sealed else (started.cwd, started.settings.command)
        return ascii((backend, model, started.function, where)).encode()

    asked = []
    for call in run.latest.calls:
        if call.state == "done" and call.tries and call.is_agent:
            first = call.tries[0].started
            how = setup(first.backend, first.model, call.sealed) + call.made.key.encode()
            asked.append((sha256(how).digest()[:_HASH_BYTES], call))
    return asked


def remember(store: Store, run: Run, asked: Asked) -> None:
    """Let later runs count these results."""
    if hashes := b"".join(each for each, _ in asked):
        with (
            suppress(OSError),
            open(store.runs / run.id / FILE, "ab", opener=files.private) as file,
        ):
            file.write(hashes)


def made_before(store: Store, run: Run, asked: Asked) -> list[Call]:
    """Return those of these calls that other runs made too, and that may be cached."""
    if run.latest.started.discards or not asked:
        return []
    wanted, found = {each for each, _ in asked}, Counter[bytes]()
    for run_id in [each for each in store.ids() if each != run.id][:_LATEST_RUNS]:
        with suppress(OSError):
            theirs = (store.runs / run_id / FILE).read_bytes()
            pieces = (theirs[at : at + _HASH_BYTES] for at in range(0, len(theirs), _HASH_BYTES))
            found.update(filter(wanted.__contains__, pieces))
        if len(found) == len(wanted) == len(asked):
            break
    repeats = []
    for each, call in asked:
        # Each result serves once a run.
        if found.get(each) and _may_be_cached(run, call):
            found[each] -= 1
            repeats.append(call)
    return repeats


def _may_be_cached(run: Run, call: Call) -> bool:
    """Judge the other run's call by what this one did."""
    if call.sealed:
        return True
    if call.worktree or call.continued or call.denied or inputs_of(call, "").network:
        return False
    if call.tries[0].started.tools == "unknown":
        return call.ref not in run.files.written_by
    return not any(tool.writes and not (tool.access and tool.access.edited) for tool in call.tools)
