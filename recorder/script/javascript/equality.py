"""Works around a fault of QuickJS, in which `==` takes two equal strings for different.

The engine keeps a long `a + b` as its two parts, and `==` and `!=` never look inside such a string
if the other one is in one piece. So their operands go through a function that joins the parts.
`engine.py` defines that function, and `errors.js` leaves these marks out of the columns it counts.
"""

import re
from collections.abc import Iterator

from tree_sitter import Node

from flowtape._recorder.script.javascript.syntax import Syntax, field

_BEFORE, _AFTER = b" __joined(", b")/*joined*/"
_OPERATOR = re.compile(rb"(?<![=!])[=!]=(?!=)")
_NO_STRINGS = {"null", "undefined", "number", "true", "false", "unary_expression"}
# The engine joins short strings at once.
_SHORT_BYTES = 100


def with_joined_operands(syntax: Syntax) -> Syntax:
    """Return the script with those calls added. Its lines stay where they are."""
    marks = sorted(
        mark
        for operand in _operands(syntax)
        for mark in ((operand.start_byte, _BEFORE), (operand.end_byte, _AFTER))
    )
    if not marks:
        return syntax
    pieces, done = list[bytes](), 0
    for at, mark in marks:
        pieces += syntax.source[done:at], mark
        done = at
    return Syntax(b"".join([*pieces, syntax.source[done:]]).decode(), syntax.path)


def _operands(syntax: Syntax) -> Iterator[Node]:
    waiting = [syntax.root] if _OPERATOR.search(syntax.source) else []
    while waiting:
        waiting += (node := waiting.pop()).named_children
        if node.type != "binary_expression" or node.has_error:
            continue
        if field(node, "operator").type in ("==", "!="):
            sides = field(node, "left"), field(node, "right")
            if not any(map(_is_no_long_string, sides)):
                yield from sides


def _is_no_long_string(node: Node) -> bool:
    is_short = node.type == "string" and node.end_byte - node.start_byte < _SHORT_BYTES
    return is_short or node.type in _NO_STRINGS
