"""How text looks on a terminal, and in a file's name."""

import re
import shlex


def text_width(text: str) -> int:
    """Return how many cells a text takes. A CJK character takes two, and a combining mark none."""
    if text.isascii():
        return len(text)
    # It is slow to import, and most text never needs it.
    from wcwidth import wcswidth

    return max(wcswidth(text), 0) or len(text)


def shell_word(text: str) -> str:
    """Quote a text for a command that is suggested to people. It stays one word, on one line."""
    if text.isprintable():
        return shlex.quote(text)
    escaped = (
        char
        if char.isprintable() and char not in "'\\"
        else "".join(f"\\{byte:03o}" for byte in char.encode(errors="surrogateescape"))
        for char in text
    )
    return f"$'{''.join(escaped)}'"


def file_word(text: str) -> str:
    """Return a text's letters and digits, in any script, as a short and harmless file name."""
    return "-".join(re.findall(r"\w+", text[:200]))[:48].rstrip("-")
