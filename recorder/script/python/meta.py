"""Reads `meta = {...}` and finds `main`, without running any of the file."""

import ast
import warnings
from itertools import accumulate
from typing import Any, NoReturn

from flowtape._recorder.journal import events as ev
from flowtape._recorder.script.source import InvalidScript
from flowtape._recorder.values import well_formed


class Syntax:
    """A script's syntax tree, with positions as an editor counts them."""

    def __init__(self, text: str, path: str) -> None:
        self.text, self.path = text, path
        self._lines = text.encode().split(b"\n")
        try:
            with warnings.catch_warnings(action="ignore"):
                self.root = ast.parse(text)
        except SyntaxError as error:
            line, column = max(error.lineno or 1, 1), max(error.offset or 1, 1)
            at = ev.Position(file=path, line=line, column=column)
            raise InvalidScript(f"{type(error).__name__}: {error.msg}", at, text) from None
        except ValueError as error:
            self.refuse(f"SyntaxError: {error}")
        except (RecursionError, MemoryError):
            self.refuse("the script is nested too deeply for Python to read")

    def position(self, node: ast.stmt | ast.expr | ast.keyword | None) -> ev.Position:
        if node is None:
            return ev.Position(file=self.path, line=1, column=1)
        before = b"".join(self._lines[node.lineno - 1 : node.lineno])[: node.col_offset]
        column = len(before.decode(errors="replace")) + 1
        return ev.Position(file=self.path, line=node.lineno, column=column)

    def refuse(
        self, message: str, node: ast.stmt | ast.expr | None = None, *, in_meta: bool = False
    ) -> NoReturn:
        raise InvalidScript(message, self.position(node), self.text, in_meta=in_meta) from None

    def literal(self, node: ast.expr) -> Any:
        """Return the value of a pure literal, or refuse the first part that is not one."""
        match node:
            case ast.Dict(keys=keys, values=values) if all(keys):
                pairs = zip(filter(None, keys), values, strict=True)
                return {str(self.literal(key)): self.literal(value) for key, value in pairs}
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [self.literal(item) for item in items]
            case ast.Constant(value=str() as text):
                return well_formed(text)
            case ast.Constant(value=int() | float() | None as value):
                return value
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
                return -number
        return self.refuse(
            "meta must be a pure literal: no variables, calls, operators or f-strings",
            node,
            in_meta=True,
        )


def split(text: str, path: str) -> tuple[dict[str, Any], str, ev.Position, tuple[()]]:
    """Return a script's meta, its body and where the meta stands. Python places its own calls."""
    syntax = Syntax(text, path)
    literals = [value for statement in syntax.root.body if (value := _meta_of(statement))]
    if not literals:
        syntax.refuse(
            'a workflow needs `meta = {"name": "...", "description": "..."}`', in_meta=True
        )
    if len(literals) > 1:
        syntax.refuse("`meta` is already assigned", literals[1], in_meta=True)
    meta = syntax.literal(literals[0])
    if not isinstance(meta, dict):
        syntax.refuse("meta must be a dict", literals[0], in_meta=True)
    _check_main(syntax)
    return meta, text, syntax.position(literals[0]), ()


def name_span(text: str, path: str) -> tuple[int, int]:
    """Return the bytes at which the value of a valid script's meta["name"] starts and ends."""
    syntax = Syntax(text, path)
    meta = next(filter(None, map(_meta_of, syntax.root.body)))
    assert isinstance(meta, ast.Dict)
    pairs = zip(filter(None, meta.keys), meta.values, strict=True)
    node = [value for key, value in pairs if syntax.literal(key) == "name"][-1]
    starts = [0, *accumulate(map(len, text.encode().splitlines(keepends=True)))]
    end = starts[(node.end_lineno or 1) - 1] + (node.end_col_offset or 0)
    return starts[node.lineno - 1] + node.col_offset, end


def _meta_of(statement: ast.stmt) -> ast.expr | None:
    match statement:
        case ast.Assign(targets=[ast.Name(id="meta")]) | ast.AnnAssign(target=ast.Name(id="meta")):
            return statement.value
    return None


def _check_main(syntax: Syntax) -> None:
    functions = (ast.FunctionDef, ast.AsyncFunctionDef)
    named = [each for each in syntax.root.body if isinstance(each, functions)]
    main = next((each for each in reversed(named) if each.name == "main"), None)
    if not isinstance(main, ast.AsyncFunctionDef):
        syntax.refuse("a workflow needs `async def main(args)` at its top level", main)
    takes = main.args
    required = len(takes.posonlyargs) + len(takes.args) - len(takes.defaults)
    if (required > 1 or None in takes.kw_defaults) and not main.decorator_list:
        syntax.refuse("main() takes one argument, the run's args, or none", main)
