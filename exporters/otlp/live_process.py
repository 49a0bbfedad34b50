"""The process that exports a live run. Each line that it prints is a warning for the user.

Once the attempt is over it goes on only while a backend keeps taking requests, and within a limit.
"""

import gc
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from threading import Event, Lock

import msgspec

from flowtape._exporters.otlp.destinations import Destination, SendResult, destinations_of
from flowtape._exporters.otlp.live_request import ExportRequest
from flowtape._recorder.journal.storage.reader import Reader

# Seconds: for which a request is tried again, for which a backend that keeps answering is waited
# for after the attempt, and of the longest pause after a failure.
RETRY_SECONDS = 6
FINISH_SECONDS = 60
LONGEST_PAUSE = 30


def main() -> None:
    # The run goes first when cores are few.
    os.nice(5)
    gc.set_threshold(100_000, 50, 100)
    request = msgspec.json.decode(sys.stdin.buffer.readline(), type=ExportRequest)
    config, over = request.config, Event()
    destinations = destinations_of(config, Path(os.fsdecode(request.home)), RETRY_SECONDS)
    has_traces = any(each.signal == "traces" for each in destinations)
    reader, reading = Reader(Path(os.fsdecode(request.journal)), content=has_traces), Lock()
    for destination in destinations:
        destination.reading = reading
    exporters = [_Exporter(each, request, reader, over) for each in destinations]
    # A thread each, so that a backend that is down holds up no other.
    with ThreadPoolExecutor(len(destinations)) as pool:
        threads = [pool.submit(exporter.run) for exporter in exporters]
        sys.stdin.buffer.read()
        over.set()
        deadline = time.monotonic() + FINISH_SECONDS
        # The last resort against a server that answers a byte at a time, or a lock that is kept.
        timeout = max((endpoint.timeout for endpoint in config.endpoints), default=0)
        signal.alarm(FINISH_SECONDS + RETRY_SECONDS + 2 * round(timeout))
        for thread in threads:
            with suppress(TimeoutError):
                thread.result(max(deadline - time.monotonic(), 0))
        for destination in destinations:
            destination.stop.set()
    # Exit without cleaning up: freeing the recordings is slow, and the run is waiting.
    os._exit(0)


class _Exporter:
    """Keeps one destination up to date. All share one reader, so the run is in memory once."""

    _printing = Lock()

    def __init__(
        self, destination: Destination, request: ExportRequest, reader: Reader, over: Event
    ) -> None:
        self._destination, self._attempt, self._over = destination, request.attempt, over
        config = request.config
        is_traces = destination.signal == "traces"
        self._reader = reader
        self._interval = config.span_interval if is_traces else config.metric_interval

    def run(self) -> None:
        pause, since, warned = self._interval, 0, set[bool]()
        with closing(self._destination) as destination:
            while True:
                self._over.wait(pause)
                with destination.reading:
                    last = self._over.is_set()
                    recording = self._reader.catch_up()
                    if last and len(recording.run.attempts) == self._attempt:
                        # A killed run's lock can outlast its pipe for a moment.
                        recording.held = False
                    known = len(recording.events)
                outcome = destination.send(recording, since=0 if last else since)
                if last or outcome.skipped or (destination.down and self._over.is_set()):
                    return self._conclude(outcome)
                if outcome.error and (destination.down is None) not in warned:
                    # Once for an outage and once for rejections, however long they last.
                    warned.add(destination.down is None)
                    self._warn(outcome, "The run goes on.")
                if destination.down:
                    pause = max(self._interval, min(2 * pause, LONGEST_PAUSE))
                else:
                    pause, since = self._interval, known

    def _conclude(self, outcome: SendResult) -> None:
        if outcome.error:
            again = f"`flowtape export {outcome.run_id}` with the same destination"
            advice = "and --force sends all again" if outcome.rejected else "sends what is missing"
            self._warn(outcome, f"{again} {advice}.")

    def _warn(self, outcome: SendResult, advice: str) -> None:
        line = f"{outcome.complaint} {advice}\n"
        with self._printing, suppress(BrokenPipeError):
            os.write(sys.stdout.fileno(), line.encode(errors="replace"))


if __name__ == "__main__":
    main()
