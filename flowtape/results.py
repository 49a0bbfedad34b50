"""What the Python API gives back for a run: run.json's fields, and its calls."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from flowtape._recorder.errors import FlowtapeError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal import model
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.views.call_files import CallFiles
from flowtape._recorder.journal.views.call_report import Check, State, describe
from flowtape._recorder.journal.views.summary import Counts, Summary, Totals, summarise
from flowtape.operations.running.expect import Expectation, unmet


class Call(Struct, frozen=True, kw_only=True):
    """One agent() call. `options` have the journal's names, and `usage` is nothing if reused."""

    number: int
    label: str
    phase: str | None
    prompt: str
    options: dict[str, Any]
    key: str
    state: State
    result: Any
    error: ev.Failure | None
    usage: Totals
    # None if it could see no files, or if they were not recorded: then `files_checked` is false.
    files: CallFiles | None
    files_checked: bool
    # Why an earlier result was stale, or was kept in spite of a doubt.
    check: Check | None
    # The other run that `cache` took its result from.
    cached: ev.Cached | None


class _LazyCalls(Sequence[Call]):
    """Makes each Call when it is asked for. Most programs want only a large run's result."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._calls = recording.run.latest.calls if recording.run.attempts else []

    def __len__(self) -> int:
        return len(self._calls)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(map(self._describe, self._calls[index]))
        return self._describe(self._calls[index])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and tuple(self) == tuple(other)

    def _describe(self, call: model.Call) -> Call:
        report = describe(call, self._recording)
        return Call(
            number=report.call,
            label=report.label,
            phase=report.phase,
            prompt=report.prompt,
            options=self._recording.run.options_of(call),
            key=report.key,
            state=report.state,
            result=report.result,
            error=report.error,
            usage=report.usage,
            files=report.files,
            files_checked=report.files_checked,
            check=report.check,
            cached=report.cached,
        )


class Calls(Counts, frozen=True):
    """run.json's counts, and also a sequence of the latest attempt's calls."""

    each: Sequence[Call] = ()

    def __len__(self) -> int:
        return len(self.each)

    def __iter__(self) -> Iterator[Call]:
        return iter(self.each)

    def __getitem__(self, index: int) -> Call:
        return self.each[index]

    def __repr__(self) -> str:
        return repr(self.counts())

    def counts(self) -> Counts:
        return Counts(*(getattr(self, name) for name in Counts.__struct_fields__))


class Run(Summary, frozen=True, kw_only=True):
    """A run as it stands. One that failed or paused is a Run too: `status` tells."""

    calls: Calls
    # Whether the command would have exited with 0: completed, or degraded with `allow_failures`.
    ok: bool
    # How the result differs from what `expect` asked for. With any of these, it is not `ok`.
    unmet: list[str]
    # The journalled error, with its position and traceback.
    failure: ev.Failure | None
    # What the command would have said on stderr: notices, and trouble with telemetry.
    warnings: list[str]

    def __repr__(self) -> str:
        return f"<Run {self.run_id} of {self.name!r}: {self.status}, {self.calls!r}>"

    def to_dict(self) -> dict[str, Any]:
        """Return run.json."""
        fields = {name: getattr(self, name) for name in Summary.__struct_fields__}
        return dict(msgspec.to_builtins(fields | {"calls": self.calls.counts()}))

    def raise_for_status(self) -> Self:
        """Return the run if it is `ok`, else raise RunIncomplete."""
        if not self.ok:
            raise RunIncomplete(self)
        return self


class RunIncomplete(FlowtapeError):
    """A run failed, is degraded, paused or interrupted, is still going, or is not as expected."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.run = run

    def __str__(self) -> str:
        run = self.run
        if run.unmet:
            return f"Run {run.run_id} is not as expected: {'; '.join(run.unmet)}."
        failed = (f"call {each.call} [{each.label}]: {each.message}" for each in run.failures)
        cause = run.error or next(failed, None)
        stack = f"\n{run.failure.stack}" if run.failure and run.failure.stack else ""
        return f"Run {run.run_id} is {run.status}" + (f": {cause}{stack}" if cause else ".")


def result_of(
    recording: Recording, warnings: Sequence[str] = (), expectations: Sequence[Expectation] = ()
) -> Run:
    summary, run = summarise(recording), recording.run
    latest = run.latest if run.attempts else None
    fields = asdict(summary)
    fields["calls"] = Calls(**asdict(summary.calls), each=_LazyCalls(recording))
    missed = unmet(recording, expectations)
    return Run(
        **fields,
        ok=recording.ok and not missed,
        unmet=missed,
        failure=latest.ended.error if latest and latest.ended else None,
        warnings=[*(notice.message for notice in (latest.notices if latest else ())), *warnings],
    )
