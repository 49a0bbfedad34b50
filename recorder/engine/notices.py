"""What an attempt tells the user. Each message is journalled once, however many calls meet it."""

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.storage.writer import MemoryWriter
from flowtape._recorder.platform.clock import now
from flowtape._recorder.values import well_formed


class Notices:
    def __init__(self, journal: MemoryWriter) -> None:
        self._journal = journal
        self._noted: set[str] = set()

    def note(self, code: str, message: str, call: int | None = None) -> None:
        if (message := well_formed(message)) not in self._noted:
            self._noted.add(message)
            self._journal.append(ev.Noted(code=code, message=message, call=call, at=now()))
