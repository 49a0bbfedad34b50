"""Reads `export const meta = {...}` without running it, and refuses what the dialect bans."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from tree_sitter import Node

from flowtape._recorder.journal import events as ev
from flowtape._recorder.script.javascript.equality import with_joined_operands
from flowtape._recorder.script.javascript.literals import Literals, NotLiteral
from flowtape._recorder.script.javascript.syntax import Syntax, children, field
from flowtape._recorder.script.source import Span

_EXAMPLE = "export const meta = { name: '...', description: '...' }"
_BANNED = {
    "import": "a workflow cannot import anything",
    "export": "`meta` is the only thing that a workflow may export",
    "using": "`await using` is not part of the dialect",
}
_AGENT = re.compile(rb"(?<![\w$.])agent\s*\(")
# In deeply nested code, finding each takes time in proportion to the script's length.
_MOST_CALL_SITES = 2000
_BANNED_WORD = re.compile(rb"\b(?:import|export|await\s+(using))\b")


def split(text: str, path: str) -> tuple[dict[str, Any], str, ev.Position, tuple[Span, ...]]:
    """Return a script's meta, its body, where the meta stands and where its calls do."""
    syntax = Syntax(text, path)
    meta, statement = read_meta(syntax)
    for node, message in banned(syntax):
        syntax.refuse(message, node)
    runnable = with_joined_operands(syntax)
    return meta, body_of(runnable), syntax.position(statement), call_spans(runnable)


def call_spans(syntax: Syntax) -> tuple[Span, ...]:
    """Return where each agent(...) starts and ends, the outer ones first."""
    spans = []
    for found in islice(_AGENT.finditer(syntax.source), _MOST_CALL_SITES):
        node = syntax.root.descendant_for_byte_range(*found.span())
        if node and node.type == "call_expression":
            (row, column), (last_row, end) = node.start_point, node.end_point
            spans.append((row + 1, column + 1, last_row + 1, end + 1))
    return tuple(spans)


def read_meta(syntax: Syntax) -> tuple[dict[str, Any], Node]:
    """Return the meta and its statement."""
    first = next(iter(children(syntax.root)), syntax.root)
    statement = meta_statement(syntax)
    if statement is None or statement.start_byte != first.start_byte:
        if first.is_error and re.match(r"export\s+const\s+meta\s*=", syntax.code(first)):
            syntax.refuse("there is a syntax error in meta, or a bracket is never closed", first)
        syntax.refuse(f"a workflow's first statement must be `{_EXAMPLE}`", first)
    if statement.has_error:
        syntax.refuse("there is a syntax error in meta", _first_error(statement))
    declaration = field(statement, "declaration")
    literal = children(declaration)[0].child_by_field_name("value")
    if literal is None or field(declaration, "kind").type != "const":
        syntax.refuse(f"meta must be declared as `{_EXAMPLE}`", statement)
    try:
        meta = Literals(syntax).value(literal)
    except NotLiteral as error:
        runs_on = error.node == literal and syntax.code(literal).startswith("{")
        why = "the code after its `}` continues it, so put a `;` there" if runs_on else error
        syntax.refuse(f"meta must be a pure literal: {why}", error.node)
    if not isinstance(meta, dict):
        syntax.refuse("meta must be an object", literal)
    return meta, statement


def name_span(text: str, path: str) -> tuple[int, int]:
    """Return the bytes at which the value of a valid script's meta.name starts and ends."""
    syntax = Syntax(text, path)
    literal = field(children(field(read_meta(syntax)[1], "declaration"))[0], "value")
    while literal.type != "object":
        literal = children(literal)[0]
    pairs = (each for each in reversed(children(literal)) if each.type == "pair")
    pair = next(each for each in pairs if Literals(syntax).key(field(each, "key")) == "name")
    return field(pair, "value").byte_range


def body_of(syntax: Syntax, also_without: Iterable[Node] = ()) -> str:
    """Return the text for the engine. The meta is blanked, so lines and columns are the file's."""
    shebang = (node for node in syntax.root.children[:1] if node.type == "hash_bang_line")
    hidden = {*shebang, meta_statement(syntax), *also_without}
    pieces: list[str] = []
    done = 0
    for node in sorted(filter(None, hidden), key=lambda node: node.start_byte):
        *lines, last = syntax.code(node).split("\n")
        before = syntax.source[done : node.start_byte].decode()
        pieces += (before, "\n" * len(lines), " " * len(last))
        done = node.end_byte
    body = "".join(pieces) + syntax.source[done:].decode()
    if "\0" in body:
        # The engine takes no NUL. With a backslash before it or without, it means itself.
        body = re.sub(r"(\\\\)|\\?\0", lambda found: found[1] or "\\u0000", body)
    return body


def module_syntax(syntax: Syntax) -> Iterator[Node]:
    """Yield the imports and the `export` words that would hide later errors from the engine."""
    own = meta_statement(syntax)
    for statement in children(syntax.root):
        if statement.type == "import_statement":
            yield statement
        elif statement.type == "export_statement" and statement != own:
            words = [part for part in statement.children if part.type in ("export", "default")]
            yield from words if statement.child_by_field_name("declaration") else [statement]


def banned(syntax: Syntax) -> Iterator[tuple[Node, str]]:
    """Yield each place where the body does what the dialect refuses before launch."""
    own = meta_statement(syntax)
    # The word is a token of its own only in code: not in a string, a comment or a property name.
    for word in _BANNED_WORD.finditer(syntax.source):
        node = syntax.root.descendant_for_byte_range(*word.span(word.lastindex or 0))
        if node is None or node.type not in _BANNED or not (parent := node.parent):
            continue
        # Where the grammar lost its way, the word may be anything.
        if not parent.is_error and not (own and node.start_byte == own.start_byte):
            yield node, _BANNED[node.type]
    for statement in children(syntax.root) if own else ():
        if "meta" in _declared_names(statement, syntax):
            yield statement, "`meta` is already declared"


def meta_statement(syntax: Syntax) -> Node | None:
    """Return the first statement that exports `meta` alone, wherever it stands."""
    for statement in children(syntax.root):
        declaration = statement.child_by_field_name("declaration")
        is_lexical = declaration is not None and declaration.type == "lexical_declaration"
        if declaration and is_lexical and _declared_names(declaration, syntax) == ["meta"]:
            return statement
    return None


def _first_error(node: Node) -> Node:
    while not node.is_error and (faulty := [child for child in node.children if child.has_error]):
        node = faulty[0]
    return node


def _declared_names(statement: Node, syntax: Syntax) -> list[str]:
    if not statement.type.endswith("_declaration"):
        return []
    declarators = [part for part in children(statement) if part.type == "variable_declarator"]
    names = (each.child_by_field_name("name") for each in declarators or [statement])
    return [syntax.code(name) for name in names if name]
