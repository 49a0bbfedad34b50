"""The files of a call or of a run, as sections of `show`."""

from collections.abc import Iterator

from flowtape._recorder.journal.views.authored import ChangedFile
from flowtape._recorder.journal.views.call_files import CallFiles, Dependencies
from flowtape.cli.text.terminal import inline, one_line, section

NOT_CHECKED = "files not checked"


def file_sections(files: CallFiles, own: int, most: int | None) -> Iterator[str]:
    """`own` is the call's number."""
    parts = {
        "read": [*map(inline, files.read)],
        "depends on": [*map(inline, _dependencies(files.depends_on, set(files.read)))],
        "changed": [changed_line(each, own) for each in files.changed],
    }
    return (section(title, "\n".join(lines), most) for title, lines in parts.items() if lines)


def changed_line(file: ChangedFile, own: int | None = None) -> str:
    others = [str(call) for call in file.calls if call != own]
    calls = f"call{'s' * (len(others) > 1)} {', '.join(others[:20])}{', …' * (len(others) > 20)}"
    authors = "" if not others else f"  (or by {calls})" if own else f"  ({calls})"
    return f"{file.status:<8} {inline(file.path)}{authors}"


def _dependencies(inputs: Dependencies, read: set[str]) -> Iterator[str]:
    if inputs.whole_tree:
        yield f"the whole tree, because of {one_line(inputs.whole_tree, 200)}"
    else:
        yield from (f"{glob} (declared)" for glob in inputs.declared)
        yield from (f"everything below {folder}" for folder in inputs.searched)
        yield from (f"the names below {folder}" for folder in inputs.listed)
        if has_all_read := bool(read) and read.issubset(inputs.files):
            yield "the files that it read"
        yield from (path for path in inputs.files if not (has_all_read and path in read))
    if inputs.network:
        yield "the network or files elsewhere, which are not checked"
