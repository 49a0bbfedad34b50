"""Splits a program's arguments into options and operands. An unknown option is not understood."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from flowtape._recorder.workspace.shell.syntax import NotUnderstood, Word


@dataclass
class Arguments:
    # Each option that was given, without its dashes, and its values.
    options: dict[str, list[Word]] = field(default_factory=dict)
    operands: list[Word] = field(default_factory=list)

    def has(self, names: str) -> bool:
        return any(name in self.options for name in names.split())

    def values(self, names: str) -> list[Word]:
        return [value for name in names.split() for value in self.options.get(name, ())]


def split(
    words: Sequence[Word], short: str, long: str = "", *, harmless: bool = False
) -> Arguments:
    """Read arguments as getopt does.

    A letter of `short` takes a value if ":" follows it. A name in `long` takes one if "=" follows
    it, and any other may have one attached. `harmless` says that the program has no option at all
    that writes or runs something.
    """
    found, names, rest = Arguments(), long.split(), iter(words)

    def next_value() -> list[Word]:
        word = next(rest, None)
        if word is None:
            raise NotUnderstood
        return [Word(word.literal())]

    for word in rest:
        if word.text == "--":
            found.operands += rest
        elif word.text.startswith("--"):
            name, attached, value = word.text[2:].partition("=")
            if len(name) < 2 or (name not in names and f"{name}=" not in names):
                raise NotUnderstood
            values = found.options.setdefault(name, [])
            if attached:
                # Whatever `--include=*.py` expands to is still that option.
                values.append(Word(value, None if word.wildcard is None else 0))
            elif name not in names:
                values += next_value()
        elif word.text.startswith("-") and word.text != "-":
            for end, letter in enumerate(word.literal()[1:], 2):
                if letter == ":" or letter not in short:
                    raise NotUnderstood
                values = found.options.setdefault(letter, [])
                if f"{letter}:" in short:
                    values += [Word(word.text[end:])] if word.text[end:] else next_value()
                    break
        elif word.wildcard == 0 and not harmless:
            # A file named like an option would become one.
            raise NotUnderstood
        else:
            found.operands.append(word)
    return found
