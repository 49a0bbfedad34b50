"""Cuts a recorded attempt's deliveries into steps that fit in memory."""

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt


def next_deliveries(attempt: Attempt, start: int, most: int) -> list[ev.Delivery]:
    """Return a batch of at most so many, and fewer if their results are large."""
    batch = attempt.deliveries[start : start + most]
    for count, event in enumerate(batch, 1):
        if isinstance(event, ev.Answered | ev.Reused):
            most -= attempt.calls[event.call - 1].weight
        if most <= 0:
            return batch[:count]
    return batch
