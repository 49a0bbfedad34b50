"""Writes journals by hand, for runs whose exact times, or whose oddities, matter."""

from pathlib import Path

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage.writer import Writer
from flowtape._recorder.settings import Settings

SECOND = 1_000_000
EPOCH = 1_750_000_000 * SECOND


class Journal:
    """One attempt. Times are seconds from its start."""

    def __init__(self, run_id="wf_hand", *, name="hand", cwd="/", imported=None, **settings):
        script = ev.ScriptRef(name=name, description="By hand", path="hand.js", source="s")
        settings = Settings(**{"backend": "claude", **settings})
        self.recording = Recording.empty(Path(run_id))
        self.recording.held = True
        self.add(
            ev.RunCreated(format=ev.FORMAT, run_id=run_id, at=EPOCH, imported=imported),
            ev.SourceStored(id="s", text=""),
            ev.AttemptStarted(
                number=1, at=EPOCH, script=script, settings=settings, cwd=str(cwd), recorder="test"
            ),
        )
        self.attempt = self.recording.run.latest

    def add(self, *events):
        for event in events:
            self.recording.append(event)

    def call(self, label, *, phase=None, start=True, **try_):
        """Make a call in answer to the latest delivery, and return its number."""
        number, at = len(self.attempt.calls) + 1, self.attempt.last_at
        after = self.recording.run.last_delivery
        self.add(
            ev.CallMade(call=number, prompt="Do it", label=label, phase=phase, after=after, at=at)
        )
        if start:
            self.add(ev.TryStarted(call=number, backend="claude", at=at, **try_))
        return number

    def answer(self, number, seconds=1, *, error=None):
        failure = error and ev.Failure(kind="agent", message=error)
        delivery, at = self.recording.run.last_delivery + 1, EPOCH + seconds * SECOND
        self.add(ev.Answered(call=number, delivery=delivery, at=at, error=failure, value="done"))

    def end(self, status="completed"):
        at, after = self.attempt.last_at, self.recording.run.last_delivery
        self.add(ev.Returned(value="fine", after=after, at=at))
        self.add(ev.AttemptEnded(status=status, at=at))
        return self

    def save(self, cli, folder=None):
        folder = folder or cli.store / "runs" / self.recording.run.id
        with Writer(folder) as writer:
            for event in self.recording.events:
                writer.append(event)
            writer.save_summary()
        return folder
