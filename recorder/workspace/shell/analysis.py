"""Which files a shell command saw, and whether it may have written, from its text alone.

It may report too much, never too little: what is not understood may have done anything. It takes
programs to be the usual ones, not changed by an alias, a variable or a configuration file. No file
is opened, so following symbolic links is left to the caller.
"""

import posixpath
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import NamedTuple

from flowtape._recorder.journal.events import Access
from flowtape._recorder.workspace.paths import is_within
from flowtape._recorder.workspace.shell.network import uses_network
from flowtape._recorder.workspace.shell.programs import Seen, seen_by
from flowtape._recorder.workspace.shell.syntax import Command, NotUnderstood, Word, parse

_SYSTEM_FOLDER = re.compile(r"^(?:/usr|/usr/local|/opt/homebrew)?/bin/")
_IGNORE_FILES = (".gitignore", ".ignore", ".rgignore")
_MAX_NESTING = 3
_MAX_FOLDERS = 8
_MAX_PATH = 1024
_MAX_PATHS = 2000

# The folders that the shell may be in, since a `cd` can fail or be skipped. None is any folder.
_Folders = set[str | None]


class ShellUse(NamedTuple):
    access: Access
    writes: bool
    # The shell's folder afterwards if the command succeeded, or None if that is unknown.
    cwd: str | None


def analyse(command: str, cwd: str | None) -> ShellUse:
    """Say what `command` did when it ran in `cwd`, an absolute path or None if that is unknown."""
    start = _normal(cwd) if cwd and cwd.startswith("/") else None
    inputs = _Inputs(start)
    try:
        folders = inputs.script(command, {start}, depth=0)
    except NotUnderstood:
        return ShellUse(Access(everything=True, network=uses_network(command)), True, None)
    return ShellUse(inputs.access(), False, folders.pop() if len(folders) == 1 else None)


class _Inputs:
    """Follows a script and gathers what it sees."""

    def __init__(self, start: str | None) -> None:
        self._start = start
        self._read: set[str] = set()
        self._listed: set[str] = set()
        self._searched: set[str] = set()
        self._entered: set[str] = set()
        self._everything = False
        self._goes_on_after_failed_cd = False

    def access(self) -> Access:
        if self._everything:
            return Access(everything=True)
        # A `cd` shows whether a folder exists. So does any input below it, unless the script
        # would have gone on without it.
        paths = () if self._goes_on_after_failed_cd else self._read | self._listed | self._searched
        entered = {f for f in self._entered if not any(is_within(path, f) for path in paths)}
        return Access(
            read=tuple(sorted(self._read)),
            listed=tuple(sorted(self._listed | entered)),
            searched=tuple(sorted(self._searched)),
        )

    def script(self, text: str, folders: _Folders, depth: int) -> _Folders:
        """Return where the shell may be if the script succeeds."""
        succeeded: _Folders = folders
        failed: _Folders = set()
        for operator, commands in parse(text):
            here = {"&&": succeeded, "||": failed, ";": succeeded | failed}[operator]
            if operator != "&&" and self._entered:
                self._goes_on_after_failed_cd = True
            if len(here) > _MAX_FOLDERS:
                here = {None}
            first, *others = commands
            if first.words[:1] == [Word("cd")] and not others and not first.inputs:
                after = {self._cd(first.words[1:], folder) for folder in here}
                on_failure = set() if all(map(self._exists, after)) else here
            else:
                for n, command in enumerate(commands):
                    self._command(command, here, n > 0, depth)
                after = on_failure = here
            succeeded = after | succeeded if operator == "||" else after
            failed = on_failure | failed if operator == "&&" else on_failure
        return succeeded

    def _exists(self, folder: str | None) -> bool:
        return bool(folder and self._start and is_within(self._start, folder))

    def _cd(self, words: list[Word], folder: str | None) -> str | None:
        if len(words) != 1 or words[0].literal()[:1] in ("", "-", "+"):
            raise NotUnderstood
        target = self._absolute(words[0].text, folder)
        if target and not self._exists(target):
            self._entered.add(target)
        return target

    def _command(self, command: Command, folders: _Folders, piped: bool, depth: int) -> None:
        if not command.words or any(re.match("/dev/(tcp|udp)/", w.text) for w in command.inputs):
            raise NotUnderstood
        self._add(Seen(read=command.inputs), folders)
        name, arguments = _SYSTEM_FOLDER.sub("", command.words[0].literal()), command.words[1:]
        if name not in ("bash", "sh", "zsh"):
            self._add(seen_by(name, arguments, piped and not command.inputs), folders)
            return
        if len(arguments) != 2 or arguments[0].text not in ("-c", "-lc") or depth == _MAX_NESTING:
            raise NotUnderstood
        script = arguments[1].literal()
        # To dash, `&>` ends a command, and the words after it start another.
        if name == "sh" and "&>" in script:
            raise NotUnderstood
        self.script(script, folders, depth + 1)

    def _add(self, seen: Seen, folders: _Folders) -> None:
        self._everything |= seen.everything
        self._read |= self._paths((w for w in seen.read if w.wildcard is None), folders)
        globs = [word for word in seen.read if word.wildcard is not None]
        self._searched |= self._paths([*globs, *seen.searched, *seen.filtered], folders)
        self._listed |= self._paths(seen.listed, folders)
        for path in self._paths(seen.filtered, folders):
            if len(self._read) > _MAX_PATHS:
                self._everything = True
                return
            for above in PurePosixPath(path).parents:
                self._read.update(str(above / name) for name in _IGNORE_FILES)

    def _paths(self, words: Iterable[Word], folders: _Folders) -> set[str]:
        """Return each word's path, or for a glob the folder that holds all of its matches."""
        paths = set()
        for text, wildcard in words:
            if wildcard is not None:
                cut = text.rfind("/", 0, wildcard) + 1
                text, pattern = text[:cut], text[cut:]
                self._everything |= any(map(_may_leave_the_tree, pattern.split("/")))
            if text != "/dev/null":
                paths |= {self._absolute(text, folder) for folder in folders}
        return {path for path in paths if path}

    def _absolute(self, text: str, folder: str | None) -> str | None:
        """Return None, and depend on everything, if the text does not tell which file it is."""
        base = "/" if text.startswith("/") else folder
        # After a name that may be a link, `..` may lead anywhere.
        named = re.sub(r"^(?:\.\.?(?:/+|$))*", "", text) if base == self._start else text
        if base and ".." not in named.split("/"):
            path = _normal(posixpath.join(base, text))
            # These stand for other files, or for git's state.
            if len(path) <= _MAX_PATH and not re.search(r"^/(dev|proc)(/|$)|/\.git(/|$)", path):
                return path
        self._everything = True
        return None


def _may_leave_the_tree(pattern: str) -> bool:
    """Say whether one name of a glob can match `..` or `.git`. A wildcard matches no first dot."""
    return pattern.startswith(".") and (
        "[" in pattern or any(fnmatchcase(name, pattern) for name in ("..", ".git"))
    )


def _normal(path: str) -> str:
    # normpath keeps two slashes at the start.
    return posixpath.normpath("/" + path.lstrip("/"))
