"""Searches the store's runs. There is no index to go stale: it reads the journals as they are."""

from collections.abc import Callable, Iterable, Iterator

from flowtape._recorder.journal.files import JOURNAL
from flowtape._recorder.journal.search import Match, matches_in
from flowtape._recorder.journal.store import Store
from flowtape._recorder.needle import Needle
from flowtape.operations.runs import Filter, entry_of


def search(
    store: Store,
    needle: Needle,
    wanted: Filter,
    unreadable: Callable[[str], object],
    *,
    among: Iterable[str] | None = None,
) -> Iterator[Match]:
    """Yield the matches of the run written to last first. `unreadable` hears of skipped runs."""
    runs, is_filtered = str(store.runs), wanted != Filter()
    for run_id in store.ids() if among is None else among:
        journal = f"{runs}/{run_id}/{JOURNAL}"
        try:
            found = matches_in(journal, run_id, needle)
        except OSError as error:
            unreadable(f"Cannot read {journal}: {error.strerror}.")
            continue
        # Reading run.json takes longer than searching a journal of the usual size.
        if found and (not is_filtered or wanted.fits(entry_of(store, run_id))):
            yield from found
