"""Finds mistakes in a JavaScript workflow by reading it. A rule that is unsure says nothing."""

from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from itertools import chain, islice
from typing import Any

from tree_sitter import Node

from flowtape._recorder.check.diagnostics import MOST_DIAGNOSTICS, Diagnostic, Severity, diagnostic
from flowtape._recorder.check.javascript.scopes import FUNCTIONS, REFERENCES, UNKNOWN, Scopes
from flowtape._recorder.journal.keys import OPTIONS
from flowtape._recorder.script.javascript.literals import Literals, NotLiteral
from flowtape._recorder.script.javascript.meta import banned
from flowtape._recorder.script.javascript.syntax import Syntax, children, field
from flowtape._recorder.script.options import LISTS, SWITCHES, malformed, malformed_call
from flowtape._recorder.settings import EXEC, HUMAN

Problem = tuple[Node, Severity, str, str]

_PASS_TIME = "a run must be repeatable; pass the time in args"
_NO_CODE = "a workflow cannot make code from a string"
_BANNED = {
    "Date.now": _PASS_TIME,
    "Math.random": "a run must be repeatable; vary by index, or pass a seed in args",
}
_BANNED_CALLS = {"Date": _PASS_TIME, "eval": _NO_CODE, "Function": _NO_CODE}
_ADVICE = {
    "Intl Temporal": "it would leak the clock; toLocaleString() and new Date(value) work",
    "fetch XMLHttpRequest WebSocket": "ask an agent to use the network",
    "process Deno Bun __dirname __filename": "pass what you need in args, or ask an agent",
    "require module exports": "a workflow is one file; call another with workflow()",
    "setInterval clearInterval setImmediate": "use setTimeout()",
    "queueMicrotask": "use Promise.resolve().then()",
    "structuredClone": "use JSON.parse(JSON.stringify(value))",
    "performance crypto": "a run must be repeatable; pass times and ids in args",
    "meta": "the body cannot see it; repeat the value in a constant",
    "URL URLSearchParams TextEncoder TextDecoder atob btoa Buffer WebAssembly WeakRef"
    " FinalizationRegistry SharedArrayBuffer Atomics AbortController AbortSignal window"
    " document global": "only the language's own built-ins are there",
}
ABSENT = {name: advice for names, advice in _ADVICE.items() for name in names.split()}

_GIVE_PROMISES = {"agent", "parallel", "pipeline", "workflow", "Promise.all", "Promise.resolve"}
_LOOPS = ("while_statement", "do_statement", "for_statement")
_EXITS = ("break_statement", "return_statement", "throw_statement")
# How many helpers, or objects spread into options, are followed one from the other.
_MOST_HOPS = 4


def lint(syntax: Syntax, phases: tuple[str, ...]) -> list[Diagnostic]:
    """`phases` are the titles that meta declares."""
    scopes = Scopes(syntax)
    options = list(_options(scopes))
    problems = chain(
        _banned_calls(scopes),
        _absent_globals(scopes),
        _invalid_schemas(scopes, options),
        _unknown_options(options),
        _malformed_options(scopes, options),
        _malformed_commands(scopes),
        _questions_for_people(scopes, options),
        _ignored_by_claude_code(scopes, options),
        _promises_in_parallel(scopes),
        _undeclared_phases(scopes, options, phases),
        _unguarded_budget_loops(scopes),
    )
    return [
        diagnostic(syntax.position(node), severity, code, message)
        for node, severity, code, message in islice(problems, MOST_DIAGNOSTICS)
    ]


def refused_syntax(syntax: Syntax) -> Iterator[Diagnostic]:
    """Yield all that would stop the launch, where reading a script stops at the first."""
    for node, message in islice(banned(syntax), MOST_DIAGNOSTICS):
        yield diagnostic(syntax.position(node), "error", "banned-syntax", message)


def _banned_calls(scopes: Scopes) -> Iterator[Problem]:
    for node in scopes.of_type("member_expression", "subscript_expression"):
        if (name := scopes.global_name(node)) in _BANNED and not _is_typeof(scopes.parent(node)):
            yield (
                node,
                _unless_caught(scopes, node),
                "banned-call",
                f"{name}() throws: {_BANNED[name]}",
            )
    for node in scopes.of_type("call_expression", "new_expression"):
        is_new = node.type == "new_expression"
        name = scopes.global_name(field(node, "constructor" if is_new else "function"))
        given = node.child_by_field_name("arguments")
        if name in _BANNED_CALLS and not (is_new and name == "Date" and given and children(given)):
            message = f"{'new ' * is_new}{name}() throws: {_BANNED_CALLS[name]}"
            yield node, _unless_caught(scopes, node), "banned-call", message


def _absent_globals(scopes: Scopes) -> Iterator[Problem]:
    code = scopes.syntax.code
    uses = [n for n in scopes.of_type(*REFERENCES) if code(n) in ABSENT and scopes.global_name(n)]
    probed = {code(node) for node in uses if _is_typeof(scopes.parent(node))}
    for node in uses:
        name = code(node)
        severity = "warning" if name in probed else _unless_caught(scopes, node)
        yield node, severity, "absent-global", f"`{name}` is not defined: {ABSENT[name]}"


def _is_typeof(node: Node) -> bool:
    return node.type == "unary_expression" and node.children[0].type == "typeof"


def _unless_caught(scopes: Scopes, node: Node) -> Severity:
    for outer in scopes.ancestors(node):
        holder = scopes.parent(outer)
        if holder.child_by_field_name("handler") and outer == holder.child_by_field_name("body"):
            return "warning"
    return "error"


def _options(scopes: Scopes) -> Iterator[tuple[str, Node, Node]]:
    """Yield the name, key and value of each option that is written for an agent(), once each."""
    pending = [given[1] for given in scopes.calls("agent") if len(given) > 1]
    seen = set()
    while pending:
        node = scopes.resolve(pending.pop())
        if node.type != "object" or node in seen:
            continue
        seen.add(node)
        for member in children(node):
            if member.type == "spread_element":
                pending += children(member)
            elif member.type != "method_definition":
                key = member.child_by_field_name("key") or member
                value = member.child_by_field_name("value") or member
                with suppress(NotLiteral):
                    yield Literals(scopes.syntax).key(key), key, value


def _unknown_options(options: list[tuple[str, Node, Node]]) -> Iterator[Problem]:
    known = {option.lower(): option for option in sorted(OPTIONS)}
    for name, key, _ in options:
        if name not in OPTIONS:
            close = get_close_matches(name.lower(), known, 1, 0.7)
            listed = f"it takes {', '.join(known.values())}"
            advice = f"did you mean `{known[close[0]]}`?" if close else listed
            yield key, "warning", "unknown-option", f"agent() ignores `{name}`; {advice}"


def _questions_for_people(
    scopes: Scopes, options: list[tuple[str, Node, Node]]
) -> Iterator[Problem]:
    message = "only flowtape asks a person here; Claude Code would let a model answer"
    for name, _, node in options:
        if name == "backend" and scopes.value(node) == HUMAN:
            yield node, "warning", "human-backend", message


def _ignored_by_claude_code(
    scopes: Scopes, options: list[tuple[str, Node, Node]]
) -> Iterator[Problem]:
    """Only a script in Claude Code's own folder is likely to be run by it."""
    if "/.claude/workflows/" not in f"/{scopes.syntax.path}":
        return
    for option, value, instead in (
        ("backend", EXEC, "give this command to a model"),
        ("readOnly", True, "let this agent write"),
    ):
        uses = (n for name, _, n in options if name == option and scopes.value(n) == value)
        message = f"Claude Code also runs scripts in this folder, and would {instead}"
        yield from ((node, "warning", "flowtape-only", message) for node in islice(uses, 1))


def _malformed_commands(scopes: Scopes) -> Iterator[Problem]:
    for given in scopes.calls("agent"):
        options = scopes.value(given[1]) if len(given) > 1 else None
        if isinstance(options, dict) and options.get("backend") == EXEC:
            known = {name: each for name, each in options.items() if each is not UNKNOWN}
            if problem := malformed_call(scopes.value(given[0]), known):
                yield given[0], "error", "invalid-command", problem


def _malformed_options(scopes: Scopes, options: list[tuple[str, Node, Node]]) -> Iterator[Problem]:
    for name, _, node in options:
        written = scopes.value(node) if name in (*LISTS, *SWITCHES) else None
        is_known = written not in (None, UNKNOWN) and _known_part(written) == written
        if is_known and (problem := malformed({name: written})):
            yield node, "error", "invalid-option", problem


def _invalid_schemas(scopes: Scopes, options: list[tuple[str, Node, Node]]) -> Iterator[Problem]:
    for node in dict.fromkeys(
        scopes.resolve(value) for name, _, value in options if name == "schema"
    ):
        written = scopes.value(node)
        # The dialect ignores a schema that is false or null.
        if written is UNKNOWN or written in (None, False, ""):
            continue
        schema = _known_part(written)
        if schema != written and _needs_the_rest(written):
            continue
        from flowtape._recorder.schemas import InvalidSchema, Schema

        try:
            Schema(schema)
        except InvalidSchema as error:
            yield node, "error", "invalid-schema", f"this schema is invalid: {error}"


def _known_part(value: Any) -> Any:
    """Leave out each keyword or property whose value is computed. The rest must still be valid."""
    if isinstance(value, dict):
        parts = {key: _known_part(part) for key, part in value.items()}
        return {key: part for key, part in parts.items() if part is not UNKNOWN}
    if isinstance(value, list):
        items = [_known_part(item) for item in value]
        return UNKNOWN if UNKNOWN in items else items
    return value


def _needs_the_rest(schema: Any) -> bool:
    """Whether a computed part might be the root's type, choose the draft or be referred to."""
    if not isinstance(schema, dict) or schema.get("type") is UNKNOWN:
        return True
    return any(word in repr(schema) for word in ("$ref", "$schema", "prefixItems"))


def _promises_in_parallel(scopes: Scopes) -> Iterator[Problem]:
    message = "parallel() takes functions, and this gives it a promise; write `() => agent(...)`"
    for given in scopes.calls("parallel"):
        for node in _promises_among(scopes, given[0], _MOST_HOPS) if given else ():
            yield node, "error", "promise-in-parallel", message


def _promises_among(scopes: Scopes, items: Node, hops: int) -> Iterator[Node]:
    items = scopes.resolve(items)
    if items.type == "array":
        for item in children(items):
            if item.type == "spread_element" and hops:
                yield from _promises_among(scopes, children(item)[0], hops - 1)
            elif _promise(scopes, item, hops):
                yield item
    elif items.type == "call_expression":
        callee, given = field(items, "function"), children(field(items, "arguments"))
        if (
            _method(scopes, callee) in ("map", "flatMap")
            or scopes.global_name(callee) == "Array.from"
        ):
            if given and _gives_promise(scopes, given[-1], hops):
                yield given[-1]
        elif _promise(scopes, items, hops):
            yield items


def _promise(scopes: Scopes, node: Node, hops: int) -> bool:
    node = scopes.resolve(node)
    if node.type != "call_expression" or not hops:
        return False
    callee = field(node, "function")
    if _method(scopes, callee) in ("then", "catch", "finally"):
        return _promise(scopes, field(callee, "object"), hops - 1)
    return _gives_promise(scopes, callee, hops - 1)


def _gives_promise(scopes: Scopes, function: Node, hops: int) -> bool:
    function = scopes.resolve(function)
    if function.type not in FUNCTIONS:
        return scopes.global_name(function) in _GIVE_PROMISES
    if function.children[0].type == "async":
        return True
    body = field(function, "body")
    if body.type != "statement_block":
        return _promise(scopes, body, hops)
    returned = [children(each) for each in children(body) if each.type == "return_statement"]
    return any(_promise(scopes, value, hops) for value in chain(*returned[:1]))


def _method(scopes: Scopes, callee: Node) -> str | None:
    name = callee.child_by_field_name("property")
    return scopes.syntax.code(name) if name else None


def _undeclared_phases(
    scopes: Scopes, options: list[tuple[str, Node, Node]], declared: tuple[str, ...]
) -> Iterator[Problem]:
    # meta.phases is optional. A script that leaves it out has nothing to disagree with.
    if not declared:
        return
    titles = [given[0] for given in scopes.calls("phase") if given]
    titles += [value for name, _, value in options if name == "phase"]
    reported = {*declared, ""}
    for node in sorted(titles, key=lambda node: node.start_byte):
        if isinstance(title := scopes.value(node), str) and title not in reported:
            reported.add(title)
            close = get_close_matches(title[:100], declared[:100], 1)
            advice = f"did you mean {close[0]!r}?" if close else "add it there"
            yield node, "warning", "undeclared-phase", f"{title!r} is not in meta.phases; {advice}"


def _unguarded_budget_loops(scopes: Scopes) -> Iterator[Problem]:
    message = (
        "without --budget, budget.remaining() is Infinity and this loop never ends;"
        " test budget.total too, or count the rounds"
    )
    guarded = set(_guarded_by_total(scopes))
    for loop, tests in _ways_out(scopes).items():
        on_budget = tests and all(_compares_remaining(scopes, test) for test in tests)
        if on_budget and guarded.isdisjoint((loop, *scopes.ancestors(loop))):
            yield loop, "warning", "unguarded-budget-loop", message


def _guarded_by_total(scopes: Scopes) -> Iterator[Node]:
    """Yield the loop in which each use of budget.total stands, or else the whole script."""
    for node in scopes.of_type("member_expression", "identifier"):
        name, parent = scopes.global_name(node), scopes.parent(node)
        passed_on = name == "budget" and parent.type not in (
            "member_expression",
            "unary_expression",
        )
        if passed_on or (name == "budget.total" and parent.type != "template_substitution"):
            loops = (outer for outer in scopes.ancestors(node) if outer.type in _LOOPS)
            yield next(loops, scopes.syntax.root)


def _ways_out(scopes: Scopes) -> dict[Node, list[Node]]:
    """Return, for each loop, the tests of which any one can end it."""
    ways = {loop: _operands(field(loop, "condition"), "&&") for loop in scopes.of_type(*_LOOPS)}
    for statement in scopes.of_type(*_EXITS):
        tests = []
        for outer in scopes.ancestors(statement):
            if outer.type in FUNCTIONS:
                break
            if outer.type == "if_statement":
                tests += _operands(field(outer, "condition"), "||")
            elif outer in ways:
                ways[outer] += tests or [statement]
    return ways


def _operands(test: Node, operator: str) -> list[Node]:
    operands, pending = [], [test]
    while pending:
        node = pending.pop()
        is_joint = node.type == "binary_expression" and field(node, "operator").type == operator
        if is_joint or node.type in ("parenthesized_expression", "expression_statement"):
            pending += children(node)
        elif node.type not in ("true", "empty_statement"):
            operands.append(node)
    return operands


def _compares_remaining(scopes: Scopes, test: Node) -> bool:
    if test.type != "binary_expression" or field(test, "operator").type[0] not in "<>":
        return False
    callees = (side.child_by_field_name("function") for side in children(test))
    return any(callee and scopes.global_name(callee) == "budget.remaining" for callee in callees)
