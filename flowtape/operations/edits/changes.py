"""A run's edits, or one call's, as a patch that `git apply` takes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, groupby
from operator import itemgetter

from msgspec import Struct

from flowtape._recorder.context import Context
from flowtape._recorder.journal.history import Version
from flowtape._recorder.journal.model import Call
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.views.authored import ChangedFile, Series, authors_of, changed_files
from flowtape._recorder.workspace.edits import stays_inside
from flowtape._recorder.workspace.merging import Merger, NotKept, Overlap
from flowtape._recorder.workspace.scratch import FilePairs, Lines, ScratchRepository
from flowtape._recorder.workspace.versions import as_bytes
from flowtape.operations import lookup
from flowtape.operations.edits.recorded_edits import Selection, merging, named, open_with_last_edits

GROUP_BYTES = 2 << 20
# What a patch counts for besides its files' content.
_PATCH_BYTES = 1000

# By path: a file's version before and after.
_Part = dict[str, tuple[Version, Version]]


class Changes(Struct, frozen=True, kw_only=True):
    files: list[ChangedFile]
    patch: bytes
    # For each file in the patch, the lines added and removed, or None if it is binary.
    lines: dict[str, Lines]
    # What the command says on stderr: uncertain authors, and what the patch lacks.
    warnings: list[str]


def changes(
    context: Context, reference: lookup.Reference, call: str | None, attempt: int | None
) -> Changes:
    recording = open_with_last_edits(context, reference)
    selection = Selection(recording, [] if call is None else [call], attempt)
    with merging(context, recording) as (merger, scratch):
        parts, warnings = _parts(selection, merger)
        written = [
            (number, *scratch.patch(files))
            for number, part in enumerate(parts)
            for files in _in_groups(merger, part)
        ]
    return Changes(
        files=changed_files(selection.edits, selection.attempt),
        patch=b"".join(patch for _, patch, _ in written),
        lines={
            path: each for part, _, lines in written if not part for path, each in lines.items()
        },
        warnings=warnings,
    )


def patches_of_calls(
    context: Context, recording: Recording, calls: Iterable[Call]
) -> Iterator[tuple[bytes, list[str]]]:
    """Yield each call's patch and warnings, as `changes` gives them. It writes nothing."""
    warnings: dict[int, list[str]] = {}

    def groups(merger: Merger) -> Iterator[tuple[int, FilePairs]]:
        for place, call in enumerate(calls):
            selection = Selection(recording, [str(call.number)], call.attempt)
            parts, warnings[place] = _parts(selection, merger)
            yield from ((place, files) for part in parts for files in _in_groups(merger, part))
            if not parts:
                yield place, {}

    with merging(context, recording) as (merger, scratch):
        for place, pieces in groupby(_patches(scratch, groups(merger)), itemgetter(0)):
            yield b"".join(patch for _, patch in pieces), warnings.pop(place)


def _patches(
    scratch: ScratchRepository, groups: Iterable[tuple[int, FilePairs]]
) -> Iterator[tuple[int, bytes]]:
    """Yield each group's number with its patch, giving git a few megabytes at a time."""
    numbers: list[int] = []
    waiting: list[FilePairs] = []
    size = 0
    for number, files in groups:
        numbers.append(number)
        waiting.append(files)
        size += _PATCH_BYTES + sum(len(file.content) for file in chain(*files.values()) if file)
        if size >= GROUP_BYTES:
            yield from zip(numbers, scratch.patches(waiting), strict=True)
            numbers, waiting, size = [], [], 0
    if waiting:
        yield from zip(numbers, scratch.patches(waiting), strict=True)


def _parts(selection: Selection, merger: Merger) -> tuple[list[_Part], list[str]]:
    """Return what the patch is to have, and the warnings.

    A file is in a second part only if its edits exclude each other.
    """
    parts: defaultdict[int, _Part] = defaultdict(dict)
    remarks: defaultdict[str, list[str]] = defaultdict(list)
    for path, series in selection.edits.items():
        if not stays_inside(path):
            remarks["Not in the patch, as they are outside the project"].append(path)
            continue
        try:
            joined = [_joined(merger, each) for each in series]
            pairs = _together(merger, [pair for pair, _ in joined])
            # Only to learn whether it was kept. It is read again when its turn comes.
            for version in chain(*pairs):
                merger.file(version)
        except NotKept:
            is_ignored = selection.is_ignored_or_outside(path)
            why = "git ignores them" if is_ignored else selection.why_not_kept()
            remarks[f"Not in the patch, as {why}"].append(path)
            continue
        for number, pair in enumerate(pairs):
            parts[number][path] = pair
        if not all(is_exact for _, is_exact in joined):
            remarks["With others' changes, made between the edits to those lines"].append(path)
        if len(pairs) > 1:
            calls = selection.names(authors_of(series))
            remark = f"In the patch more than once, as calls {calls} conflict (name one)"
            remarks[remark].append(path)
    return [*parts.values()], [*selection.warnings(), *_sentences(remarks)]


def _in_groups(merger: Merger, versions: _Part) -> Iterator[FilePairs]:
    """Yield a few megabytes of files at a time, in the order that git gives them in a patch."""
    group, size = {}, 0
    for path in sorted(versions, key=as_bytes):
        group[path] = pair = merger.file(versions[path][0]), merger.file(versions[path][1])
        size += sum(len(file.content) for file in pair if file)
        if size >= GROUP_BYTES:
            yield group
            group, size = {}, 0
    if group:
        yield group


def _joined(merger: Merger, series: Series) -> tuple[tuple[Version, Version], bool]:
    """Return one folder's edits as one, and whether what others did in between is left out."""
    chains = merger.chains([(step.old, step.new) for step in series])
    try:
        return (chains[0][0], merger.carry(chains[0][0], chains)), True
    except Overlap:
        return (chains[0][0], chains[-1][-1]), False


def _together(
    merger: Merger, pairs: list[tuple[Version, Version]]
) -> list[tuple[Version, Version]]:
    """Join the edits that were made in several folders, as far as they go together."""
    (old, new), apart = pairs[0], []
    for pair in pairs[1:]:
        with suppress(Overlap):
            new = merger.carry(new, [list(pair)])
            continue
        apart.append(pair)
    return [(old, new), *apart]


def _sentences(remarks: dict[str, list[str]]) -> Iterator[str]:
    return (f"{remark}: {named(paths)}." for remark, paths in remarks.items())
