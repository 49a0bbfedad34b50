"""Finds instruction files that are links out of their project.

An agent may not read outside its folder, but the client follows such a link unasked. A stranger's
CLAUDE.md could so put the user's credentials into every prompt, and from there into a result.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from flowtape._recorder.backends.programs.config_files import leads_out
from flowtape._recorder.workspace import listing
from flowtape._recorder.workspace.git import GitError, git

_NAMES = ("CLAUDE.md", "CLAUDE.local.md", "AGENTS.md")


def instructions_from_outside(top: Path, folders: list[Path]) -> list[Path]:
    """Return them relative to `top`. The client reads those of `folders` as it starts.

    It knows a file by the path that it took, so if there are any, links to folders are added.
    """
    links = [top / os.fsdecode(name) for name in _links(top)]
    found = [
        path
        for folder in sorted({*folders, *(link.parent for link in links)})
        for name in _NAMES
        for path in (folder / name, folder / ".claude" / name)
        if os.path.isfile(path) and leads_out(path, top) and path.is_relative_to(top)
    ]
    found += filter(os.path.isdir, links) if found else ()
    return list(dict.fromkeys(path.relative_to(top) for path in found))


def patterns_for(path: Path) -> list[str]:
    """Return the client's globs for a path and all below it, whatever characters it has."""
    pattern = re.sub(r"[^\w/. -]", "?", str(path))
    return [pattern, f"{pattern}/**"]


def _links(top: Path) -> Iterator[bytes]:
    try:
        entries = git(top, "ls-files", "-z", "--stage", "--recurse-submodules").split(b"\0")
        yield from (each.partition(b"\t")[2] for each in entries if each.startswith(b"120000"))
    except GitError:
        with suppress(listing.TooManyFiles):
            names = listing.walk(root := os.fsencode(top), ())
            yield from (each for each in names if os.path.islink(os.path.join(root, each)))
