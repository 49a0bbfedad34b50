"""Turns the paths that a backend reports into those of the recorded folder."""

import os
from collections.abc import Iterable

from flowtape._recorder.journal import events as ev
from flowtape._recorder.workspace.versions import as_text


def relative_access(access: ev.Access, root: str) -> ev.Access:
    """A path that leads through a link stands for the link's target too."""

    def places(paths: Iterable[str]) -> list[str]:
        plain = [os.path.normpath(os.path.join(root, each)) for each in paths if "\0" not in each]
        return [*dict.fromkeys([*plain, *map(os.path.realpath, plain)])]

    def relative(paths: Iterable[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(relative_path(each, root) for each in paths))

    def folders(paths: list[str]) -> tuple[str, ...]:
        inside = relative(root if is_within(root, each) else each for each in paths)
        return tuple(each for each in inside if not each.startswith("/"))

    searched, listed = places(access.searched), places(access.listed)
    files = [each for each in searched if os.path.isfile(each)]
    searched = [each for each in searched if each not in files]
    # What is below a folder elsewhere is not recorded, any more than what is on the network.
    elsewhere = any(not is_within(os.path.realpath(each), root) for each in (*searched, *listed))
    return ev.Access(
        read=relative([*places(access.read), *files]),
        listed=folders(listed),
        searched=folders(searched),
        edited=relative(places(access.edited)),
        instructions=relative(places(access.instructions)),
        everything=access.everything,
        network=access.network or elsewhere,
    )


def relative_path(path: str, root: str) -> str:
    """Return a path as the journal has it: relative if it is in the folder, else absolute."""
    inside = path[len(root) :].lstrip("/") if is_within(path, root) else path
    return as_text(os.fsencode(inside))


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")
