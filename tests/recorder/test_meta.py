"""The meta parser, against the engine's own evaluation and against text of any kind."""

import json
from contextlib import suppress

import pytest
from _quickjs import Context, JSException
from hypothesis import given, settings
from hypothesis import strategies as st

from flowtape._recorder import values
from flowtape._recorder.check.javascript import rules as lint
from flowtape._recorder.errors import ScriptError
from flowtape._recorder.script.javascript.syntax import Syntax
from flowtape._recorder.script.source import InvalidScript, parse_script

META = "export const meta = { name: 'a', description: 'b' }\n"

ESCAPES = r"""\n \t \r \b \f \v \0 \\ \' \" \` \$ \q \é \x41 \u00e9 \ud83d \ude00 \u{1F600}"""
FAULTY_ESCAPES = r"""\1 \01 \08 \8 \x4 \u12 \u{} \u{110000} ${1} \ ' " ` 7"""
PIECES = [
    *"aé漢😀 \t$/*{}<",
    *("\u2028", "\xa0", "\ufeff", "//", "/*", "*/", "<!--", "import x", "\\\n", "\\\u2028"),
    *ESCAPES.split(),
]
FAULTY_PIECES = [*FAULTY_ESCAPES.split(), "\n"]
NUMBERS = [
    "0",
    "7",
    "1_000",
    ".5",
    "5.",
    "1e3",
    "1E-2",
    "1e21",
    "1e999",
    "0x1F",
    "0XfF",
    "0o17",
    "0b11",
    "9007199254740993",
]
FAULTY_NUMBERS = ["017", "08", "1n", "0_1", "1__0", "1_", "0x", "1e", "+1", "--1", "NaN"]
KEYS = ["a", "é", "$_1", "import", "async", "get", "constructor", "0", "12"]
FAULTY_KEYS = ["1.0", "0x10", "1e21", "__proto__", "'__proto__'", "['a']", "\\u0061", "“a”", "`a`"]
GAPS = st.sampled_from(["", " ", "\n", "/* } */", "// ]\n"])


def literals(faulty):
    def either(sound, unsound):
        return st.sampled_from(sound * 3 + unsound if faulty else sound)

    def quoted(quotes):
        inner = st.lists(either(PIECES, FAULTY_PIECES), max_size=5).map("".join)
        inner = inner if faulty else inner.filter(lambda text: "${" not in text)
        return st.builds(lambda quote, text: quote + text + quote, st.sampled_from(quotes), inner)

    def bracketed(pair, items):
        return st.builds(
            lambda parts, comma, gap: pair[0] + gap + (comma + gap).join(parts) + gap + pair[1],
            st.lists(items, max_size=3),
            either([","], [",,", ""]),
            GAPS,
        )

    def containers(inner):
        keys = either(KEYS, FAULTY_KEYS) | quoted("'\"")
        return bracketed("[]", inner) | bracketed("{}", st.builds("{}: {}".format, keys, inner))

    numbers = st.builds(str.__add__, st.sampled_from(["", "-"]), either(NUMBERS, FAULTY_NUMBERS))
    leaves = numbers | quoted("'\"`") | st.sampled_from(["true", "false", "null"])
    return st.recursive(leaves, containers, max_leaves=6)


def parse(text):
    return parse_script(text, "flow.js", "javascript")


def as_json(value):
    """With one kind of number, as in JavaScript."""
    return json.loads(json.dumps(values.plain(value)), parse_int=float)


def read_and_evaluated(literal):
    source = f"{{ name: 'a', description: 'b', value: {literal} }}"
    read = parse(f"export const meta = {source}\nreturn 1").meta
    evaluated = Context().eval(f"'use strict'; JSON.stringify({source})")
    return as_json(read), as_json(json.loads(evaluated))


@settings(max_examples=100)
@given(literals(faulty=False))
def test_a_literal_has_the_value_that_the_engine_gives_it(literal):
    read, evaluated = read_and_evaluated(literal)
    assert read == evaluated


@settings(max_examples=100)
@given(literals(faulty=True))
def test_a_doubtful_literal_is_refused_or_read_as_the_engine_reads_it(literal):
    with suppress(InvalidScript):
        read, evaluated = read_and_evaluated(literal)
        assert read == evaluated


TOKENS = [
    *"{}[]()`'\"/\\;,.=:?\n\0é😀\u2028",
    *("${", "/*", "*/", "//", "=>", "...", "x", "1", "meta", "agent(", "parallel(", "{schema:"),
    *("const x =", "export", "import", "await", "async", "function", "class", "while (", "for ("),
    *("try {", "catch", "typeof", "new", "Date", "budget.remaining() > 1", "return", "phase("),
]
SOUP = st.lists(st.sampled_from(TOKENS), max_size=25).map(" ".join)


@settings(max_examples=100)
@given(st.sampled_from(["", "export const meta = ", META[:-2], META]), SOUP)
def test_any_text_is_read_or_refused_at_a_place_within_it(start, rest):
    text = start + rest
    lint.lint(Syntax(text, "flow.js"), ("a",))
    try:
        assert parse(text).body.count("\n") == text.count("\n")
    except InvalidScript as refused:
        position = refused.failure.position
        assert position.column <= len(text.split("\n")[position.line - 1]) + 1


@settings(max_examples=100)
@given(st.sampled_from([META, META[:-1] + ";"]), SOUP)
def test_a_broken_body_is_never_blamed_on_a_sound_meta(meta, rest):
    text = f"{meta}let y = {rest}"
    try:
        assert parse(text).meta == {"name": "a", "description": "b"}
    except InvalidScript as refused:
        assert refused.failure.message.startswith(("a workflow cannot import", "`meta` is"))


@pytest.mark.parametrize(
    "body",
    [
        "const o = { import: 1, export() {} }; o.import; o?.export",
        "class A { static import = 1; export() {} #import }",
        "const text = `import ${'export'} x` + /import x/.source // export",
        "const using = 1; await using",
        "if (1) /import/.test('export')",
        "{ const meta = 1 }",
        "const o = { import\n: 1 }, { import: a, export: b } = o",
    ],
)
def test_banned_words_are_fine_where_they_are_not_syntax(body):
    assert parse(META + body).body == "\n".join([" " * (len(META) - 1), body])


@pytest.mark.parametrize(
    ("value", "column", "words"),
    [
        ("[1,,2]", 4, "gaps"),
        (r"'\101'", 1, "octal"),
        (r"'\u{110000}'", 1, "malformed"),
        ("'\n'", 1, "line breaks"),
        ("{,a: 1}", 2, "gaps"),
        ("017", 1, "leading zero"),
        ("1n", 1, "BigInt"),
        ("{ 1.0: 1 }", 3, "quotes"),
        ("{ __proto__: {} }", 3, "__proto__"),
        ("['😀', undefined]", 7, "no variables"),
        ("[" * 5000 + "]" * 5000, 201, "nested"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_json_or_strict_mode_would_read_otherwise_is_refused(value, column, words):
    with pytest.raises(InvalidScript, match=words) as refused:
        parse(f"export const meta = {{ name: 'a', description: 'b', value:\n{value} }}")
    position = refused.value.failure.position
    assert (position.line, position.column) == (2, column)


def test_a_line_that_javascript_joins_to_the_meta_asks_for_a_semicolon():
    with pytest.raises(InvalidScript, match="put a `;` there"):
        parse(META + "(async () => {})()")


def test_a_long_run_of_comments_inside_an_expression_is_read():
    assert parse(META + "args\n" + f"// {'-' * 80}\n" * 1000 + ".length").ref.name == "a"


def test_a_shebang_and_comments_may_come_first():
    body = parse(f"#!/usr/bin/env flowtape\n/* é */ {META}1 + 1").body
    assert Context().eval(f"\n{body}") == 2


def test_a_nul_in_a_string_reaches_the_engine_as_a_nul():
    body = parse(META + ";['\0', '\\\0', '\\\\\0'].map(text => escape(text)).join()").body
    assert Context().eval(body) == "%00,%00,%5C%00"
    with pytest.raises(JSException):
        Context().eval(parse(META + "1 \0 + 1").body)


def test_large_scripts_are_read_up_to_the_limit_and_refused_past_it():
    script = parse(f"export const meta = {{ name: 'a', description: '{'漢' * 345_000}' }}")
    assert script.ref.description == "漢" * 345_000
    with pytest.raises(ScriptError, match="larger than 1 MiB"):
        parse(META + " " * 2**20)


def test_text_that_would_take_hours_to_parse_is_refused():
    with pytest.raises(InvalidScript, match="never closed"):
        parse(META + "/* " * 30_000)
