"""A script's syntax tree. The grammar only approximates the language: the engine has the last word.

Whatever the text, parsing it takes time in proportion to its length, or is refused.
"""

from typing import NoReturn

import tree_sitter_javascript
from tree_sitter import Language, Node, Parser

from flowtape._recorder.journal import events as ev
from flowtape._recorder.script.source import InvalidScript

GRAMMAR = Language(tree_sitter_javascript.language())

_NOT_CODE = {"comment", "hash_bang_line"}
_CHUNK = 1024
# The parser looks ahead and backs up, so sound code is read a few times over, and a long run of
# comments inside an expression many times. The spare chunks are for that.
_MOST_READINGS = 20
_SPARE_CHUNKS = 100_000


class Syntax:
    """The tree of a text, with positions as an editor counts them."""

    def __init__(self, text: str, path: str) -> None:
        self.text, self.path, self.source = text, path, text.encode()
        self.root = self._parse()

    def code(self, node: Node) -> str:
        return self.source[node.start_byte : node.end_byte].decode()

    def position(self, node: Node) -> ev.Position:
        row, bytes_before = node.start_point
        before = self.source[node.start_byte - bytes_before : node.start_byte].decode()
        return ev.Position(file=self.path, line=row + 1, column=len(before) + 1)

    def refuse(self, message: str, node: Node) -> NoReturn:
        raise InvalidScript(message, self.position(node), self.text)

    def _parse(self) -> Node:
        # The grammar takes a NUL for the end of the file.
        source = self.source.replace(b"\0", b" ")
        reads_left = _MOST_READINGS * len(source) // _CHUNK + _SPARE_CHUNKS

        # Each `/*` that is never closed makes the parser read all the rest again.
        def read(offset: int, _point: object) -> bytes:
            nonlocal reads_left
            reads_left -= 1
            return source[offset : offset + _CHUNK] if reads_left > 0 else b""

        root = Parser(GRAMMAR).parse(read).root_node
        if reads_left <= 0:
            message = "this cannot be parsed; look for a comment or a string that is never closed"
            raise InvalidScript(message, ev.Position(file=self.path, line=1, column=1), self.text)
        return root


def children(node: Node) -> list[Node]:
    """Return a node's parts, less punctuation and comments."""
    return [child for child in node.named_children if child.type not in _NOT_CODE]


def field(node: Node, name: str) -> Node:
    """Return a part that the grammar requires of this kind of node."""
    part = node.child_by_field_name(name)
    assert part is not None, (node.type, name)
    return part
