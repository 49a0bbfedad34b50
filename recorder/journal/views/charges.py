"""The items of a run's bill. Every sum of usage by time, phase or model is a sum of these."""

from collections.abc import Container, Iterator

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Call, CallRef, Run

# A call, a time, the model that answered, and what was spent. A reused call's is what it saved.
Charge = tuple[Call, int, str | None, ev.Usage]

_UNREPORTED = ev.Usage(complete=False)


def charges_of(run: Run, saving: Container[CallRef]) -> Iterator[Charge]:
    """Yield those of the attempts that the run paid for. `saving` are the reuses that count."""
    for attempt in run.own_attempts:
        for call in [] if attempt.dry else attempt.calls:
            if call.origin and call.ref not in saving:
                continue
            if cached := call.cached:
                yield call, call.made.at, call.tries[0].started.model, cached.usage
            for try_ in (call.origin or call).tries:
                for request in try_.requests:
                    at = call.made.at if call.origin else request.at
                    yield call, at, request.response_model or request.model, request.usage
                if not try_.metered:
                    yield call, call.made.at, try_.started.model, _UNREPORTED
