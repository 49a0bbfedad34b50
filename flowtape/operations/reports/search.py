"""Searches the store's runs. There is no index to go stale: it reads the journals as they are."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from flowtape._recorder.backends.messages import ANSWER_TOOL
from flowtape._recorder.journal.storage.files import JOURNAL, TRANSCRIPTS
from flowtape._recorder.journal.storage.needle import Needle
from flowtape._recorder.journal.storage.search import Match, matches_in, transcripts_in
from flowtape._recorder.journal.storage.store import Store
from flowtape.operations.reports.runs import Filter, entry_of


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
            if _has_transcripts(f"{runs}/{run_id}"):
                found += _in_transcripts(store.runs / run_id, needle, found, unreadable)
        except OSError as error:
            unreadable(f"Cannot read {journal}: {error.strerror}.")
            continue
        # Reading run.json takes longer than searching a journal of the usual size.
        if found and (not is_filtered or wanted.fits(entry_of(store, run_id))):
            yield from found


def _in_transcripts(
    folder: Path, needle: Needle, known: list[Match], unreadable: Callable[[str], object]
) -> list[Match]:
    """Return the first match in each call's tools, of which the journal has only a line each."""
    from flowtape._recorder.backends.programs.transcripts import read_transcript, without_arrows

    found: list[Match] = []
    places = {(each.attempt, each.call) for each in known if each.field == "tool"}
    for name, place in transcripts_in(str(folder / JOURNAL)).items():
        if place in places:
            continue
        transcript = read_transcript(folder, name, lambda line: needle.lines_in(line.encode()))
        for turn in transcript.turns if transcript else ():
            if turn.role == "error":
                unreadable(turn.text)
            # That tool only hands in the result, which the journal has.
            if turn.role not in ("tool", "output") or turn.text.startswith(f"{ANSWER_TOOL} "):
                continue
            if needle.split(turn.text) and (excerpt := needle.excerpt(without_arrows(turn.text))):
                found.append(Match(folder.name, *place, "tool", excerpt))
                places.add(place)
                break
    return found


def _has_transcripts(folder: str) -> bool:
    """Those of a run that was imported from Claude Code lie beside its journal."""
    names = os.listdir(folder)
    return TRANSCRIPTS in names or "/".join(names).count(".jsonl") > 1
