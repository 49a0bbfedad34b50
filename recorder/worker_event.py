"""What a worker tells whoever runs it. It is apart from `temporal`, which needs an extra."""

from msgspec import Struct


class WorkerEvent(Struct, frozen=True, kw_only=True):
    """Something that a worker did. It holds nothing of a prompt or an answer."""

    # ready, started, answered, failed, cancelled, dropped or draining.
    event: str
    # The try's id in Temporal, which names its run and call.
    id: str | None = None
    message: str | None = None
