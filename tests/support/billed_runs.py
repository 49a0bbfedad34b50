"""Runs of any length and date with known usage, written without running anything."""

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.storage.writer import Writer
from flowtape._recorder.platform.clock import SECOND, now
from flowtape._recorder.settings import Settings

USAGE = ev.Usage(input_tokens=1000, output_tokens=50, cache_read_tokens=700, cost_usd=0.002)


def attempt(calls, *, at, name="flow", phase=None, model="m", usage=USAGE, imported=False):
    """Yield a first attempt that has not ended: a call each second, with one request each."""
    yield ev.SourceStored(id="s", text="")
    script = ev.ScriptRef(name=name, description="", path="flow.js", source="s")
    settings = Settings(backend="anthropic")
    yield ev.AttemptStarted(
        number=1,
        at=at,
        script=script,
        settings=settings,
        cwd="/",
        recorder="test",
        launch=ev.ClientLaunch() if imported else None,
    )
    for call in range(1, calls + 1):
        start, end = at + (call - 1) * SECOND, at + call * SECOND
        yield ev.CallMade(call=call, prompt=f"Task {call}", key=f"k{call}", phase=phase, at=start)
        yield ev.TryStarted(call=call, backend="anthropic", model=model, at=start)
        yield ev.RequestMade(
            call=call, provider="anthropic", model=model, usage=usage, started=start, at=end
        )
        yield ev.Answered(delivery=call, call=call, value="Done", at=end)


def store_run(home, run_id, calls=1, *, at=None, **more):
    """Write a completed run into the store at `home`, and return its folder."""
    at = at or now() - calls * SECOND
    folder = home / "runs" / run_id
    with Writer(folder) as journal:
        journal.append(ev.RunCreated(format=ev.FORMAT, run_id=run_id, at=at))
        for event in attempt(calls, at=at, **more):
            journal.append(event)
        journal.append(ev.AttemptEnded(status="completed", at=at + calls * SECOND))
        journal.save_summary()
    return folder
