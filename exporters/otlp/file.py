"""Spans to a file of OTLP JSON Lines. The file is its own ledger: it gets the spans it lacks."""

from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from flowtape._exporters.otel.config import ExportConfig
from flowtape._exporters.otel.spans import finished_spans
from flowtape._exporters.otlp.destinations import Destination, SendResult
from flowtape._exporters.otlp.encode_json import encode_spans
from flowtape._exporters.otlp.ledger import locked_for_append
from flowtape._recorder.journal.recording import Recording


class _Span(Struct, rename="camel", gc=False):
    span_id: str


class _Scope(Struct):
    spans: list[_Span] = []


class _Resource(Struct, rename="camel"):
    scope_spans: list[_Scope] = []


class _Line(Struct, rename="camel"):
    resource_spans: list[_Resource] = []


_decode = msgspec.json.Decoder(_Line).decode


class SpanFile(Destination):
    def __init__(self, config: ExportConfig, path: Path) -> None:
        super().__init__(config, str(path))
        self._path = path
        self._ids: set[bytes] = set()
        self._size = self._inode = 0

    def close(self) -> None:
        """The file is open only while it is written, so it can be rotated."""

    def _send(self, recording: Recording, outcome: SendResult, force: bool, since: int) -> None:
        with locked_for_append(self._path) as file:
            # A pipe or a terminal keeps nothing to read back.
            if self._path.is_file() and not self._catch_up():
                file.write(b"\n")
            spans = finished_spans(
                recording, self.config.options, () if force else self._ids, since
            )
            for batch in self._batches(spans):
                self._size += file.write(encode_spans(batch, self._resource(recording)) + b"\n")
                file.flush()
                self._ids.update(span.id for span in batch)
                outcome.sent += len(batch)

    def _catch_up(self) -> bool:
        """Learn the spans that others added. Return whether the last line has its end."""
        status, line = self._path.stat(), b"\n"
        if status.st_ino != self._inode or status.st_size < self._size:
            self._size, self._inode = 0, status.st_ino
        with self._path.open("rb") as reader:
            reader.seek(self._size)
            for line in reader:
                # A torn line holds nothing that a reader of the file would get.
                with suppress(ValueError):
                    entries = _decode(line[line.find(b"{") :]).resource_spans
                    scopes = (scope for entry in entries for scope in entry.scope_spans)
                    self._ids.update(bytes.fromhex(s.span_id) for c in scopes for s in c.spans)
            self._size = reader.tell() + (not line.endswith(b"\n"))
        return line.endswith(b"\n")
