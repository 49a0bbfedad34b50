"""Writes a redacted copy of a run into a folder of its own: a journal and a page."""

from pathlib import Path

from msgspec import Struct

from flowtape._exporters.share.attachments import Attachments, attachments_of
from flowtape._exporters.share.copy import Copy, shared_copy
from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal.storage import files
from flowtape._recorder.journal.storage.reader import read
from flowtape._recorder.journal.storage.rewrite import new_lines
from flowtape._recorder.values import well_formed
from flowtape.operations import lookup
from flowtape.operations.new_files import draft_in
from flowtape.operations.reports.page import whole_page
from flowtape.operations.settings import config


class Shared(Struct, frozen=True, kw_only=True):
    run_id: str
    # The copy's folder, and its two files.
    path: str
    journal: str
    page: str
    head: str
    original_head: str
    content: bool
    # How many transcripts it has.
    transcripts: int
    # How many of each kind were taken out.
    removed: dict[str, int]

    def __fspath__(self) -> str:
        """So that the library's functions take it for the copy."""
        return self.path


def share(
    context: Context,
    reference: lookup.Reference,
    output: lookup.Reference,
    *,
    content: bool = True,
    transcripts: bool = False,
) -> Shared:
    if transcripts and not content:
        raise InputError("Transcripts are content. Leave out --transcripts or --no-content.")
    recording = lookup.open_run(context, reference)
    if not recording.run.attempts:
        raise InputError(f"Run {recording.run.id} has no attempt, so there is nothing to share.")
    folder, run_id = context.path(output), recording.run.id
    try:
        lookup.require_unused(context, folder, recording)
        attachments = attachments_of(recording) if transcripts else Attachments(recording.path)
        own = config.own_settings(context)
        with draft_in(folder) as draft:
            copy = shared_copy(
                recording, attachments, context.environment, own, draft, content=content
            )
            # The copy is about to be read back, and a large run should be in memory only once.
            del recording, attachments
            head = _write(context, copy, draft, transcripts)
    except OSError as error:
        raise InputError(
            f"Cannot write {folder}: {error.strerror}. Name another with -o."
        ) from None
    return Shared(
        run_id=run_id,
        path=well_formed(str(folder)),
        journal=well_formed(str(folder / files.JOURNAL)),
        page=well_formed(str(folder / files.PAGE)),
        head=head,
        original_head=copy.mark.head,
        content=copy.mark.content,
        transcripts=copy.transcripts,
        removed=copy.mark.removed,
    )


def _write(context: Context, copy: Copy, draft: Path, transcripts: bool) -> str:
    """Return the copy's head."""
    files.replace(draft / files.JOURNAL, (line + b"\n" for line in new_lines(copy.events)))
    copy.events.clear()
    # The page is made from what was written, so it can hold nothing else of the run.
    written = read(draft / files.JOURNAL)
    files.replace(draft / files.PAGE, whole_page(context, written, transcripts=transcripts))
    return written.head
