"""What the names in a script stand for, as far as that is certain without running it.

When in doubt a name is the script's own and its value is unknown, so no rule fires on it.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tree_sitter import Node

from flowtape._recorder.script.javascript.literals import Literals, NotLiteral
from flowtape._recorder.script.javascript.meta import meta_statement
from flowtape._recorder.script.javascript.syntax import Syntax, children, field

UNKNOWN = object()
FUNCTIONS = {
    "arrow_function",
    "function_expression",
    "function_declaration",
    "generator_function",
    "generator_function_declaration",
    "method_definition",
}
REFERENCES = ("identifier", "shorthand_property_identifier")

_SCOPES = FUNCTIONS | {
    *("statement_block", "switch_body", "catch_clause", "class"),
    *("for_statement", "for_in_statement"),
}
_MEMBERS = ("member_expression", "subscript_expression")
_ASSIGNMENTS = ("assignment_expression", "augmented_assignment_expression")
_CHANGING_METHODS = {"push", "pop", "shift", "unshift", "splice", "fill"}
_ONLY_READ_ARGUMENTS = {"agent", "parallel", "log", "JSON.stringify", "Object.keys"}
# Deeper code is left unread, which keeps every walk towards the root short.
_MOST_DEPTH = 500
# Constants that each use the last one twice would otherwise unfold without end.
_MOST_PARTS = 10_000


class Scopes:
    """An index of the statements that the grammar could read."""

    def __init__(self, syntax: Syntax) -> None:
        self.syntax = syntax
        self.nodes: list[Node] = []
        # Node.parent searches down from the root each time.
        self._parents: dict[Node, Node] = {}
        # Name -> scope -> what it was given, if that can never change.
        self._declared: dict[str, dict[Node, Node | None]] = {}
        self._assigned: set[str] = set()
        self._changed: set[str] = set()
        self._index()

    def of_type(self, *types: str) -> Iterator[Node]:
        return (node for node in self.nodes if node.type in types)

    def parent(self, node: Node) -> Node:
        return self._parents.get(node, self.syntax.root)

    def ancestors(self, node: Node) -> Iterator[Node]:
        while node in self._parents:
            yield (node := self._parents[node])

    def global_name(self, node: Node) -> str | None:
        """Return a name such as `agent` or `Date.now`, if the script has not made it its own."""
        path = self._path(node)
        if path is None or self._scope_of(path[0], node):
            return None
        name = ".".join(path).removeprefix("globalThis.")
        return None if {name, name.partition(".")[0]} & self._assigned else name

    def calls(self, name: str) -> Iterator[list[Node]]:
        """Yield the arguments of each call of this global."""
        for call in self.of_type("call_expression"):
            given = field(call, "arguments")
            if given.type == "arguments" and self.global_name(field(call, "function")) == name:
                yield children(given)

    def resolve(self, node: Node) -> Node:
        """Return the expression that a constant stands for, else the node less its parentheses."""
        for _ in range(_MOST_DEPTH):
            if node.type == "parenthesized_expression":
                node = children(node)[0]
            elif node.type in REFERENCES and (given := self._constant(node)):
                node = given
            else:
                break
        return node

    def value(self, node: Node) -> Any:
        """Return an expression's value, with UNKNOWN for each part that only a run can tell."""
        try:
            return _Constants(self).value(node)
        except RecursionError:
            return UNKNOWN

    def _constant(self, node: Node) -> Node | None:
        name = self.syntax.code(node)
        scope = self._scope_of(name, node)
        given = self._declared[name][scope] if scope and name not in self._assigned else None
        if given is None or given.type in FUNCTIONS or given.type.endswith("string"):
            return given
        return None if name in self._changed else given

    def _scope_of(self, name: str, node: Node) -> Node | None:
        if scopes := self._declared.get(name):
            return next((each for each in self.ancestors(node) if each in scopes), None)
        return None

    def _path(self, node: Node) -> list[str] | None:
        """Return ['a', 'b', 'c'] for `a.b['c']`. A step that is computed is '?'."""
        steps: list[str] = []
        while node.type in _MEMBERS and len(steps) < 10:
            step = node.child_by_field_name("property") or field(node, "index")
            is_plain = step.type in ("property_identifier", "string")
            steps.append(self.syntax.code(step).strip("'\"") if is_plain else "?")
            node = field(node, "object")
        return [self.syntax.code(node), *reversed(steps)] if node.type in REFERENCES else None

    def _index(self) -> None:
        root = self.syntax.root
        # The engine is never given the meta, so it declares nothing for the body.
        meta = meta_statement(self.syntax)
        pending = [(each, root, 0) for each in reversed(children(root)) if each != meta]
        while pending:
            node, parent, depth = pending.pop()
            if node.has_error or root.is_error:
                # What it declares is anyone's guess.
                self._assigned.update(self._names_among_errors(node))
            elif depth < _MOST_DEPTH:
                self._parents[node] = parent
                self.nodes.append(node)
                self._note_declarations(node)
                self._note_changes(node)
                pending += ((part, node, depth + 1) for part in reversed(children(node)))

    def _names_among_errors(self, statement: Node) -> Iterator[str]:
        pending = [statement]
        while pending:
            node = pending.pop()
            if node.type in ("identifier", "shorthand_property_identifier_pattern"):
                yield self.syntax.code(node)
            elif (
                node.type not in ("call_expression", "new_expression", *_MEMBERS) or node.has_error
            ):
                pending += node.named_children

    def _note_declarations(self, node: Node) -> None:
        part = node.child_by_field_name
        match node.type:
            case "variable_declarator":
                kind = self.parent(node).children[0].type
                is_constant = kind == "const" and field(node, "name").type == "identifier"
                scope = self._enclosing(node, FUNCTIONS if kind == "var" else _SCOPES)
                self._declare(part("name"), scope, part("value") if is_constant else None)
            case "for_in_statement" if declares := part("kind"):
                is_var = declares.type == "var"
                self._declare(part("left"), self._enclosing(node, FUNCTIONS) if is_var else node)
            case "function_declaration" | "generator_function_declaration" | "class_declaration":
                self._declare(part("name"), self._enclosing(node, _SCOPES), node)
            case "function_expression" | "generator_function" | "class":
                self._declare(part("name"), node)
            case "arrow_function" | "catch_clause":
                self._declare(part("parameter"), node)
            case "formal_parameters":
                self._declare(node, self.parent(node))
            case "import_clause":
                self._declare(node, self.syntax.root)

    def _enclosing(self, node: Node, types: set[str]) -> Node:
        return next((each for each in self.ancestors(node) if each.type in types), self.syntax.root)

    def _declare(self, pattern: Node | None, scope: Node, given: Node | None = None) -> None:
        pending = [pattern] if pattern else []
        while pending:
            node = pending.pop()
            if node.type in ("identifier", "shorthand_property_identifier_pattern"):
                scopes = self._declared.setdefault(self.syntax.code(node), {})
                scopes[scope] = None if scope in scopes else given
            else:
                # Neither a default value nor a key declares anything.
                target = node.child_by_field_name("left") or node.child_by_field_name("value")
                pending += [target] if target else children(node)

    def _note_changes(self, node: Node) -> None:
        touched: list[Node] = []
        if node.type in _ASSIGNMENTS:
            touched = [field(node, "left")]
            self._assigned.add(".".join(self._path(touched[0]) or ()).removeprefix("globalThis."))
        elif node.type == "unary_expression" and node.children[0].type == "delete":
            touched = [field(node, "argument")]
        elif node.type == "call_expression":
            callee = self._path(field(node, "function")) or ["?"]
            if callee[-1] in _CHANGING_METHODS:
                touched = [field(node, "function")]
            if ".".join(callee) not in _ONLY_READ_ARGUMENTS:
                touched += children(field(node, "arguments"))
        self._changed.update(path[0] for each in touched if (path := self._path(each)))


class _Constants(Literals):
    """Reads literals that are built from constants."""

    def __init__(self, scopes: Scopes) -> None:
        super().__init__(scopes.syntax)
        self._scopes, self._parts_left = scopes, _MOST_PARTS

    def value(self, node: Node, depth: int = 0) -> Any:
        self._parts_left -= 1
        if self._parts_left > 0:
            with suppress(NotLiteral):
                return super().value(self._scopes.resolve(node), depth)
        return UNKNOWN

    def entries(self, member: Node, depth: int) -> list[tuple[str, Any]]:
        if member.type == "shorthand_property_identifier":
            return [(self.syntax.code(member), self.value(member, depth))]
        if member.type == "spread_element":
            spread = self.value(children(member)[0], depth)
            if isinstance(spread, dict):
                return list(spread.items())
        return super().entries(member, depth)
