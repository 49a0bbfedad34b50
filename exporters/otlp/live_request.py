"""What a run tells its exporting process. Apart from `live`, which would make that load asyncio."""

from msgspec import Struct

from flowtape._exporters.otel.config import ExportConfig


class ExportRequest(Struct, frozen=True):
    """The process's one line of input: arguments would show the headers to other users."""

    config: ExportConfig
    home: bytes
    journal: bytes
    attempt: int
