"""Reads the terminal without ever waiting for it, and leaves it as it was found.

Whose the terminal is can change at any time, through Ctrl-Z, `bg`, `fg` or a pager. So every read
first looks at who has it, and in which mode.
"""

import codecs
import os
import re
import signal
import sys
import termios
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_SEQUENCES = {
    **dict.fromkeys(("[A", "OA"), "up"),
    **dict.fromkeys(("[B", "OB"), "down"),
    **dict.fromkeys(("[C", "OC"), "right"),
    **dict.fromkeys(("[D", "OD"), "left"),
    **dict.fromkeys(("[H", "OH", "[1~", "[7~"), "home"),
    **dict.fromkeys(("[F", "OF", "[4~", "[8~"), "end"),
    "[3~": "delete",
    "[5~": "page-up",
    "[6~": "page-down",
}
_NAMES = {f"\x1b{sequence}": name for sequence, name in _SEQUENCES.items()} | {
    **dict.fromkeys(("\r", "\n", "\r\n"), "enter"),
    **dict.fromkeys(("\x7f", "\b"), "backspace"),
    **dict.fromkeys(("\x1b", "\x04"), "escape"),
    "\x01": "home",
    "\x05": "end",
    "\x15": "erase-line",
    "\x17": "erase-word",
}
_KEY = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1bO.|\r\n|.", re.DOTALL)
_UNFINISHED = re.compile(r"\x1b(\[[0-?]*[ -/]*|O)?\Z")
# Unless they are handled, these end or suspend the process with no clean-up.
_SIGNALS = (signal.SIGTSTP, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_LOCAL_FLAGS, _CHARACTERS = 3, 6
_LINE_MODE = termios.ICANON | termios.ECHO


def _foreground_group(descriptor: int) -> int | None:
    """None unless the descriptor is this process's own terminal."""
    with suppress(OSError):
        return os.tcgetpgrp(descriptor)
    return None


def in_background() -> bool:
    return _foreground_group(2) not in (None, os.getpgrp())


def is_attended() -> bool:
    """Whether stdin and stderr are a terminal that has this process in its foreground."""
    is_open = bool(sys.stdin and sys.stderr)
    return is_open and _foreground_group(0) == _foreground_group(2) == os.getpgrp()


def go_on_in_background() -> None:
    """Agents spend money while their run is stopped, so using the terminal must never stop it.

    Agents inherit what is ignored, so nothing is until the job is in the background.
    """
    if in_background():
        for number in (signal.SIGTTIN, signal.SIGTTOU):
            signal.signal(number, signal.SIG_IGN)


class Keyboard:
    """`on_leave` is called when something else may write to the screen next, such as the shell."""

    def __init__(self, on_leave: Callable[[], None]) -> None:
        self._on_leave = on_leave
        self._file: int | None = None
        # The terminal's mode as it was found, and as it was set for keys.
        self._found: list[Any] = []
        self._ours: list[Any] = []
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unfinished = ""
        self._handled = [each for each in _SIGNALS if signal.getsignal(each) is signal.SIG_DFL]
        for number in self._handled:
            signal.signal(number, self._on_signal)

    def take(self) -> bool:
        """Have the terminal send each key at once, if it is free. Return whether it does."""
        with suppress(OSError, termios.error):
            if not is_attended():
                return False
            mode = termios.tcgetattr(0)
            # In any other mode, a pager or a password prompt in the same pipeline is reading it.
            if mode[_LOCAL_FLAGS] & _LINE_MODE == _LINE_MODE:
                self._on_leave()
                self._found, mode = mode, termios.tcgetattr(0)
                mode[_LOCAL_FLAGS] &= ~_LINE_MODE
                mode[_CHARACTERS][termios.VMIN], mode[_CHARACTERS][termios.VTIME] = 1, 0
                self._ours = mode
                termios.tcsetattr(0, termios.TCSANOW, mode)
                self.discard()
            return self._is_ours(mode)
        return False

    def pressed(self) -> list[str]:
        """Return what was pressed: a character as it is, and any other key by its name."""
        fresh = self.read() or ""
        text, self._unfinished = self._unfinished + fresh, ""
        # Esc begins the codes of other keys, so it is known to be itself only when nothing follows.
        if fresh and (unfinished := _UNFINISHED.search(text)):
            text, self._unfinished = text[: unfinished.start()], unfinished[0]
        keys = _KEY.findall(text)
        return [_NAMES.get(key, key) for key in keys if key in _NAMES or key >= " " or key == "\t"]

    def read(self) -> str | None:
        """Return what was typed, or None at the end of input."""
        typed = b""
        try:
            if self._file is None:
                # Not stdin, which the shell shares, and which must therefore stay blocking.
                self._file = os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK)
            while chunk := os.read(self._file, 65536):
                typed += chunk
        except OSError:
            return self._decoder.decode(typed)
        return self._decoder.decode(typed) or None

    def discard(self) -> None:
        """Drop what was typed ahead, which was meant for something else."""
        with suppress(termios.error):
            termios.tcflush(0, termios.TCIFLUSH)

    def close(self) -> None:
        self._give_back()
        for number in self._handled:
            signal.signal(number, signal.SIG_DFL)
        if self._file is not None:
            os.close(self._file)

    def _is_ours(self, mode: list[Any]) -> bool:
        # BSD sets this flag by itself.
        flags = mode[_LOCAL_FLAGS] | termios.PENDIN
        return bool(self._ours) and flags == self._ours[_LOCAL_FLAGS] | termios.PENDIN

    def _give_back(self) -> None:
        with suppress(termios.error):
            # In the background the mode is the shell's, however much it looks like ours.
            if is_attended() and self._is_ours(termios.tcgetattr(0)):
                # Half an answer must not reach the shell as a command.
                self.discard()
                termios.tcsetattr(0, termios.TCSANOW, self._found)

    def _on_signal(self, number: int, _: object) -> None:
        self._give_back()
        self._on_leave()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        # Only a suspended process gets here, once it is continued.
        signal.signal(number, self._on_signal)
        go_on_in_background()
