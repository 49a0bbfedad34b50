"""Errors, sorted by whose fault they are. Each message says what, where and what to do next."""


class FlowtapeError(Exception):
    """An error that is meant for people to read, and needs no traceback."""


class InputError(FlowtapeError):
    """An argument, a setting or a file is unusable. Nothing ran."""


class ScriptError(InputError):
    """A workflow script cannot be launched."""


class JournalError(FlowtapeError):
    """A journal is damaged, too new, held by another process, or cannot be written."""


def no_answer_within(seconds: float) -> str:
    return f"No answer within {seconds:g} s (--timeout, or timeoutMs)."


def no_sign_of_life_for(seconds: float) -> str:
    return f"No sign of life for {seconds:g} s (--idle-timeout, or stallMs)."
