"""What an endpoint has acknowledged of a run, so that no export sends it again.

Ledgers are kept by run id under `exports/` in the store, apart from the runs: a run's folder may be
someone else's, and its copy, or the run imported again after `rm`, is still the same spend.
"""

import fcntl
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from flowtape._exporters.otel.config import OtlpEndpoint
from flowtape._exporters.otel.ids import SPAN_ID_BYTES
from flowtape._exporters.otel.metrics import Parts, Series, Values, own_part
from flowtape._exporters.otlp.errors import Undelivered
from flowtape._recorder.journal.storage import files

# Headers that choose a place within a server. The rest may be credentials, and a new key for the
# same server must not make everything count again.
_ROUTING = re.compile("experiment|project|dataset|orgid|tenant|workspace")
_SECRET = re.compile("key|token|secret|auth")


def ledger_path(home: Path, endpoint: OtlpEndpoint, run_id: str) -> Path:
    parts = urlsplit(endpoint.url)
    host = "localhost" if parts.hostname in ("127.0.0.1", "::1") else parts.hostname
    port = parts.port or (443 if parts.scheme == "https" else 80)
    routes = sorted(
        header
        for header in endpoint.headers.items()
        if _ROUTING.search(header[0]) and not _SECRET.search(header[0])
    )
    place = _name([host, port, parts.path.rstrip("/"), routes])
    # An id may come from someone else's journal, so it is no file name.
    return home / "exports" / place / f"{_name(run_id)}.{endpoint.signal}"


def _name(value: object) -> str:
    return sha256(msgspec.json.encode(value)).hexdigest()[:24]


@contextmanager
def locked_for_append(path: Path) -> Iterator[BinaryIO]:
    """Open a private file for appending, and keep other exports waiting meanwhile."""
    try:
        files.make_folder(path.parent)
        with open(path, "ab", opener=files.private) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file
    except OSError as error:
        raise Undelivered("refused", f"cannot write {path} ({error.strerror})") from None


class SpanLedger:
    """The ids of a run's acknowledged spans, one after another in a file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.ids: set[bytes] = set()
        self._size = 0

    def catch_up(self, file: BinaryIO) -> None:
        with self.path.open("rb") as reader:
            reader.seek(self._size)
            news = reader.read()
        whole = len(news) - len(news) % SPAN_ID_BYTES
        self.ids.update(news[at : at + SPAN_ID_BYTES] for at in range(0, whole, SPAN_ID_BYTES))
        self._size += whole
        if whole < len(news):
            file.truncate(self._size)

    def add(self, file: BinaryIO, ids: Iterable[bytes]) -> None:
        file.write(b"".join(ids))
        file.flush()


class MetricLedger(Struct):
    """A run's totals as an endpoint last acknowledged them."""

    at: int = 0
    totals: dict[str, Values] = {}
    # Only of totals of which something was sent with a user or a project.
    parts: dict[str, Parts] = {}

    def parts_of(self, series: Series) -> Parts:
        key = series.key
        return self.parts.get(key) or ({"": self.totals[key]} if key in self.totals else {})

    def add(self, series: Series) -> None:
        if series.choice or series.key in self.parts:
            parts = self.parts_of(series)
            self.parts[series.key] = parts | {series.choice: own_part(series, parts).values}
        self.totals[series.key] = series.values

    @classmethod
    def load(cls, path: Path) -> "MetricLedger":
        if not path.exists():
            return cls()
        try:
            return msgspec.json.decode(path.read_bytes(), type=cls)
        except msgspec.DecodeError:
            raise Undelivered("refused", f"{path} is damaged; remove it to send again") from None

    def save(self, path: Path) -> None:
        files.replace(path, msgspec.json.encode(self))
