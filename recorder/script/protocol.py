"""The step protocol: all that ever reaches a script, in any language.

A step is some inputs, one JSON line each, then an empty line. The host gives them to the script one
at a time, letting it run until it is quiet after each. It replies with a line: a JSON array of
the journal's own command events, each with the `after` of the input that woke it. A long reply is
several such lines, each but the last with a comma at its end. A schema is sent once, as a `schema`
event under any id, before the first call whose options name that id.

A host ignores an input that nothing waits for, and all inputs once the script has ended. When the
script waits but nothing is outstanding, the host ends it with a `throw` of kind `stalled`.
"""

from typing import Any

from msgspec import UNSET, Struct

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt, Run
from flowtape._recorder.script.source import Script, Span, recorded_script


class Tagged(Struct, kw_only=True, omit_defaults=True, gc=False, tag_field="input"):
    delivery: int


class Load(Tagged, tag="load", kw_only=True):
    """Compile the main script (child 0), or compile and start a child, or fail its workflow()."""

    child: int
    name: str = ""
    path: str = ""
    body: str = ""
    calls: tuple[Span, ...] = ()
    error: str | None = None


class Start(Tagged, tag="start", kw_only=True):
    """Run the main script."""

    args: Any = UNSET
    budget: int | None = None
    # The attempt's format. A stored attempt must replay under the dialect that it ran under.
    format: int = ev.FORMAT
    # Only the host's plug-in sees this.
    note: Any = None


class Result(Tagged, tag="result", kw_only=True):
    """Settle an agent(). `spent` is what it adds to budget.spent()."""

    call: int
    value: Any
    spent: int = 0
    error: str | None = None
    throws: bool = False
    # Only the host's plug-in sees this.
    note: str | None = None


class Fire(Tagged, tag="fire", kw_only=True):
    """Run a timer's callback."""

    timer: int


Input = Load | Start | Result | Fire
Output = ev.Command | ev.SchemaStored


def load(script: Script, child: int = 0, delivery: int = ev.START) -> Load:
    ref = script.ref
    return Load(
        delivery=delivery,
        child=child,
        name=ref.name,
        path=ref.path,
        body=script.body,
        calls=script.calls,
    )


def start(attempt: Attempt) -> Start:
    started = attempt.started
    return Start(
        delivery=ev.START, args=started.args, budget=started.settings.budget, format=started.format
    )


def input_for(event: ev.Delivery, attempt: Attempt, run: Run) -> Input:
    """Return what a journalled delivery gives the script. Run and replay both go through here."""
    if isinstance(event, (ev.Answered, ev.Reused)):
        call = attempt.calls[event.call - 1]
        result = Result(
            delivery=event.delivery, call=event.call, value=call.value, spent=call.output_tokens
        )
        if type(event) is ev.Answered and event.error:
            result.error, result.throws = event.error.message, event.throws
        return result
    if isinstance(event, ev.TimerFired):
        return Fire(delivery=event.delivery, timer=event.timer)
    if event.script:
        return load(recorded_script(event.script, run.sources), event.child, event.delivery)
    error = event.error.message if event.error else "its script was not recorded"
    return Load(delivery=event.delivery, child=event.child, error=error)
