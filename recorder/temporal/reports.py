"""A worker's Reporter. It collects what a backend reports, for the heartbeats and the result."""

import os
import time
from contextlib import suppress
from pathlib import Path

from flowtape._recorder.backends.validation import valid_report
from flowtape._recorder.journal import events as ev
from flowtape._recorder.platform.clock import now
from flowtape._recorder.prices import cost
from flowtape._recorder.temporal import parcels
from flowtape._recorder.temporal.messages import (
    Job,
    Note,
    Parcel,
    Progress,
    Report,
    Written,
    encode,
)
from flowtape._recorder.temporal.server import Server
from flowtape._recorder.values import well_formed

# Each heartbeat repeats the latest reports. Past this many bytes they are stored, and only named.
_REPEATED = 16_000
_MOST_LISTS = 4096
# In base64 it still fits one parcel.
_MOST_TRANSCRIPT = 128 * 2**20


def with_workers_advice(message: str) -> str:
    """Backends end some messages by advising `flowtape trust`, which a worker does not heed."""
    before, advises, _ = message.partition("flowtape trust ")
    if not advises:
        return message
    return (
        f"{before.rpartition('. ')[0] or before}. If you trust the project, and all who can send"
        " calls, give --trust-project to both the workers and the run."
    )


class Reports:
    def __init__(self, server: Server, worker: str) -> None:
        self._server, self.worker = server, worker
        self._earlier: list[Parcel] = []
        self._latest: list[Report] = []
        self._beats = self._signs = self._tokens = self._transcript_read = 0
        self._dollars = 0.0
        # The tokens and dollars that the try has spent and not yet recorded.
        self._estimate = (0, 0.0)
        self.job: Job | None = None
        # The root of the checkout, and where the backend writes its transcript.
        self.root = ""
        self.transcript: Path | None = None
        self.sessions: set[str] = set()
        # Whether the coordinator has said that the run as a whole has reached a cap.
        self.is_capped = False
        self.heard_at = time.monotonic()

    def record(self, event: ev.RequestMade | ev.ToolUsed) -> None:
        assert self.job
        if isinstance(event, ev.RequestMade):
            self._latest.append(request := valid_report(event, self.job.call))
            self._estimate = (0, 0.0)
            self._tokens += request.usage.input_tokens + request.usage.output_tokens
            if self.job.dollars_left is not None:
                self._dollars += request.usage.cost_usd or cost(request, self.job.prices) or 0
        else:
            self._latest.append(valid_report(event, self.job.call))
        self.alive()

    def estimate(self, so_far: ev.RequestMade) -> None:
        assert self.job
        dollars = self.job.dollars_left is not None and cost(so_far, self.job.prices)
        self._estimate = (so_far.usage.input_tokens + so_far.usage.output_tokens, dollars or 0.0)

    def read(self, access: ev.Access) -> None:
        read = ev.FilesRead(call=0, access=access, at=now())
        # A name that is not UTF-8 cannot travel, so the agent counts as having seen everything.
        try:
            encode(read)
        except UnicodeError:
            read.access = ev.Access(everything=True)
        self._latest.append(read)

    def session(self, id: str) -> None:
        self.sessions.add(id)

    def note(self, code: str, message: str) -> None:
        self._latest.append(Note(message=with_workers_advice(well_formed(message))))

    def must_stop(self) -> bool:
        assert self.job
        tokens, dollars = self.job.tokens_left, self.job.dollars_left
        return (
            self.is_capped
            or (tokens is not None and self._tokens + self._estimate[0] >= tokens)
            or (dollars is not None and self._dollars + self._estimate[1] >= dollars)
        )

    def alive(self) -> None:
        self._signs, self.heard_at = self._signs + 1, time.monotonic()

    async def progress(self, ending: Parcel | None = None) -> bytes:
        self.read_transcript()
        # The lists grow with their number, so that a long try does not run out of them.
        most = _REPEATED * (1 + len(self._earlier) // 64)
        if len(latest := encode(self._latest)) > most and len(self._earlier) < _MOST_LISTS:
            stored = len(self._latest)
            self._earlier.append(await parcels.send(self._server, latest, inline=0))
            del self._latest[:stored]
        self._beats += 1
        return encode(
            Progress(
                worker=self.worker,
                root=well_formed(self.root),
                beats=self._beats,
                signs_of_life=self._signs,
                earlier=tuple(self._earlier),
                latest=tuple(self._latest),
                ending=ending,
            )
        )

    def read_transcript(self) -> None:
        if not self.transcript:
            return
        with suppress(OSError), open(os.open(self.transcript, os.O_NOFOLLOW), "rb") as file:
            file.seek(self._transcript_read)
            if data := file.read(_MOST_TRANSCRIPT - self._transcript_read):
                self._transcript_read += len(data)
                self._latest.append(Written(data=data))
                if self._transcript_read == _MOST_TRANSCRIPT:
                    self.note("", f"A transcript is cut off at {_MOST_TRANSCRIPT >> 20} MB.")
