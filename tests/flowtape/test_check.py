"""`flowtape check`. In the scripts here, each ^ stands just before a place that must be reported."""

import re
from pathlib import Path

import pytest

from flowtape._recorder.check.javascript.rules import ABSENT, lint
from flowtape._recorder.journal.keys import OPTIONS
from flowtape._recorder.script.javascript.syntax import Syntax
from tests.support.cli import META

ROOT = Path(__file__).resolve().parents[2]

ERRORS = {
    "banned-call": [
        "^Date.now(); ^Math.random(); ^new Date(); ^new Date; ^Date(); ^Date(1)",
        "^eval('1'); ^new Function('a'); ^Function('a')",
        "log(`漢😀 ${^Date.now()}`); ^Date['now'](); ^globalThis.Math.random(); ^Date?.now()",
        "function f(Date) { Date.now() } ^Date.now()",
        "try { log(1) } catch { ^Date.now() } try { ^Date.now() } finally { log(1) }",
    ],
    "absent-global": [
        "^fetch('a'); ^process.env.A; ^require('fs'); ^setInterval(f); new ^Intl.Collator()",
        "^Temporal.Now; log({ ^process }); log(^meta.name)",
        "{ const fetch = 1 } ^fetch(); const { URL: a, b = ^Buffer } = args; ^URL",
    ],
    "invalid-schema": [
        "agent('a', { schema: ^{ type: 'array' } }); agent('a', { 'schema': ^'object' })",
        "const S = ^{ type: 'object', requird: [] }; agent('a', { schema: S }); agent(1, {schema: S})",
        "const T = { type: 'text' }, schema = ^{ type: 'object', properties: { T } }\n"
        "agent('a', { schema })",
        "const B = { required: 'a' }, O = { schema: ^{ type: 'object', ...B } }; agent('a', {...O})",
        "agent('a', { schema: ^{ type: 'object', properties: { a: { type: 'int', enum: args } } } })",
    ],
    "promise-in-parallel": [
        "parallel([^agent('a'), () => agent('b'), ^workflow('c'), ^agent('d').then(f)])",
        "parallel(args.map(^x => agent(x))); parallel(args.map(^async x => x))",
        "parallel([...args.map(^function (x) { log(x); return agent(x) })])",
        "const ask = x => agent(x), all = args.map(^x => ask(x)); parallel(all)",
        "async function ask() {} parallel(args.map(^ask)); parallel(Array.from(args, ^ask))",
    ],
}
WARNINGS = {
    "banned-call": ["try { ^Date.now() } catch {}"],
    "absent-global": [
        "try { new ^URL(args) } catch {}",
        "if (typeof ^process !== 'undefined') log(^process.env)",
    ],
    "unknown-option": ["const O = { ^tools: [] }; agent('a', { ^lable: 1, ...O }); agent('b', O)"],
    "undeclared-phase": ["phase('Plan'); phase(^'Ship'); phase('Ship'); agent('a', {phase: ^`X`})"],
    "unguarded-budget-loop": [
        "log(`${budget.total}`); ^while (budget.remaining() > 1000) await agent('a')",
        "^do { await agent('a') } while (5 < budget.remaining())",
        "^for (;;) { if (budget.remaining() < 9) break; args.map(() => { return 1 }) }",
        "while (budget.total && budget.remaining() > 1) {} ^while (budget.remaining() > 1) {}",
    ],
}
SOUND = [
    "agent('Date.now() and fetch(x)'); log(`new Date() ${1}`); /eval(x)/ // Math.random()",
    "new Date(0); new Date(...args); Date.parse(args); Math.max(1); args.Date.now(); f instanceof Function",
    "args.process(); log({ fetch: 1, require() {} }); process: for (;;) break process",
    "process(); function process() {} class URL {} new URL(); const { a: [fetch] } = args; fetch()",
    "args.map(document => document); for (const module of args) log(module); if (1) { var crypto } crypto",
    "try {} catch (process) { process }; (function window({ global = 1 }, ...Intl) { window(global, Intl) })",
    "globalThis.structuredClone ??= x => x; structuredClone(1); Math.random = () => 0.5; Math.random()",
    "const agent = () => 1, parallel = agent; parallel([agent('a', { lable: 1, schema: 1 })])",
    "const S = {}; S.type = 'object'; agent('a', { schema: S })",
    "const S = {}; Object.assign(S, args); agent('a', { schema: S })",
    "let S = {}; S = args; agent('a', { schema: S }); agent('a', { schema: null, [args]: 1 })",
    "const S = 1; function f(S) { agent('a', { schema: S }) }",
    "const A = []; A.push({}); agent('a', { schema: { type: 'object', anyOf: A } })",
    "agent('a', { schema: { type: args } }); agent('a', { schema: { ...args } })",
    "agent('a', { schema: { type: 'object', $defs: args, properties: { a: { $ref: '#/$defs/a' } } } })",
    "const A = B, B = A, C = { C }; agent('a', { schema: A }); agent('a', { ...C.C }); parallel(A)",
    "parallel(args.map(x => () => agent(x))); parallel([async () => agent('a')]); parallel()",
    "parallel(args.map(x => agent(x)).map(p => () => p)); Promise.all(args.map(x => agent(x)))",
    "const job = x => () => agent(x); parallel(args.map(job)); parallel([job(1)])",
    "phase(args); phase(`Round ${1}`); agent('a', { phase: 'Plan' })",
    "while (budget.total && budget.remaining() > 1) await agent('a')",
    "if (!budget.total) return; while (budget.remaining() > 1) await agent('a')",
    "for (let n = 0; n < 5 && budget.remaining() > 1; n++) await agent('a')",
    "while (budget.remaining() > 1) { if (++n > 5) break }",
    "while (true) { if (budget.remaining() < 1 || ++n > 5) break }",
    "const [fetch, = 1; 2\nfetch()",
]


def cases(severity, scripts):
    return [(severity, code, script) for code, some in scripts.items() for script in some]


def marked_places(marked):
    return [
        (number, mark.start() - earlier + 1)
        for number, line in enumerate(marked.split("\n"), 1)
        for earlier, mark in enumerate(re.finditer(r"\^", line))
    ]


def linted(text):
    return sorted(lint(Syntax(text, "flow.js"), ("Plan",)))


@pytest.mark.parametrize(
    ("severity", "code", "marked"), cases("error", ERRORS) + cases("warning", WARNINGS)
)
def test_each_mistake_is_found_at_its_place(severity, code, marked):
    found = linted(marked.replace("^", ""))
    assert [(each.line, each.column) for each in found] == marked_places(marked)
    assert {(each.severity, each.code) for each in found} == {(severity, code)}


@pytest.mark.parametrize("text", SOUND)
def test_what_only_looks_like_a_mistake_is_not_reported(text):
    assert linted(text) == []


def test_constants_that_unfold_without_end_do_not_hide_other_findings():
    doubled = "".join(f"const c{n + 1} = {{ allOf: [c{n}, c{n}] }}\n" for n in range(60))
    text = f"const c0 = {{}}\n{doubled}agent('a', {{ schema: {{ type: 'object', ...c60 }}, x: 1 }})"
    assert [each.code for each in linted(text)] == ["unknown-option"]


def test_every_problem_of_a_file_is_printed_however_the_file_was_saved(cli):
    text = (
        "export const meta = { name: 'a', phases: [] }\n"
        "log('漢字😀', Date.now())\n"
        "await agent('a', { timeout: 5 })\n"
        "import fs from 'fs'\n"
        "export function f() { break }\n"
    )
    cli.write("unix.js", text)
    cli.write("from windows.js", "\ufeff" + text.replace("\n", "\r\n"))

    done = cli("check", "unix.js", "from windows.js", exit=1)

    lines = done.stdout.splitlines()
    assert [re.sub(r"(error|warning): .* \[", r"\1 [", line) for line in lines[:6]] == [
        "unix.js:1:1: error [meta]",
        "unix.js:2:12: error [banned-call]",
        "unix.js:3:20: warning [unknown-option]",
        "unix.js:4:1: error [banned-syntax]",
        "unix.js:5:1: error [banned-syntax]",
        "unix.js:5:29: error [syntax]",
    ]
    assert "did you mean `timeoutMs`?" in lines[2]
    assert lines[6:] == [line.replace("unix", "from windows") for line in lines[:6]]
    assert done.stderr == "2 scripts: 10 errors, 2 warnings\n"


def test_warnings_alone_pass_and_nothing_runs(cli):
    meta = "export const meta = { name: 'a', description: 'b', phases: [{ title: 'Plan' }] }\n"
    cli.write("flow.js", meta + "phase('Plan\\x1b'); agent('a', {'\\x1b[2J': 1}); for (;;) {}")

    done = cli("check", "flow.js")

    assert "did you mean 'Plan'? [undeclared-phase]" in done.stdout
    assert "[unknown-option]" in done.stdout
    assert "\x1b" not in done.stdout
    assert not cli.store.exists()


def test_an_unreadable_file_exits_2_and_the_others_are_still_checked(cli):
    cli.write("one-line.js", META.replace("A test", "漢字")[:-1] + "; let a b")
    cli.write("empty.js", "")
    (cli.project / "binary.js").write_bytes(b"\xff\xfe")

    report = cli("check", "gone.js", "binary.js", "one-line.js", "empty.js", "--json", exit=2).json

    assert report["ok"] is False
    assert [each["file"] for each in report["unreadable"]] == ["gone.js", "binary.js"]
    assert [(f["file"], f["line"], f["column"], f["code"]) for f in report["findings"]] == [
        ("one-line.js", 1, 64, "syntax"),
        ("empty.js", 1, 1, "meta"),
    ]


def test_python_is_checked_without_being_run(cli):
    cli.write("broken.py", "def main(:")
    cli.write(
        "flow.py",
        "from flowtape import agent, parallel\n"
        "meta = {'name': 'a', 'description': 'b'}\n"
        "open('ran', 'w')\n"
        "async def main(args):\n"
        "    await parallel([agent('a')])\n"
        "return 1\n",
    )
    cli.write("sound.py", (cli.project / "flow.py").read_text().removesuffix("return 1\n"))

    findings = cli("check", "broken.py", "flow.py", "sound.py", "--json", exit=1).json["findings"]

    assert [(f["file"], f["line"], f["severity"], f["code"]) for f in findings[:4]] == [
        ("broken.py", 1, "error", "syntax"),
        ("flow.py", 3, "warning", "io"),
        ("flow.py", 5, "error", "coroutine-in-parallel"),
        ("flow.py", 6, "error", "syntax"),
    ]
    assert not (cli.project / "ran").exists()


def test_the_examples_and_a_saved_name_have_no_finding(cli):
    report = cli("check", "bughunt-lite", *(ROOT / "examples").glob("*.js"), "--json").json
    assert report == {"ok": True, "findings": [], "unreadable": []}


def test_the_rules_and_the_types_agree_with_the_engine(cli):
    types = cli("check", "--types").stdout
    declared = set(re.findall(r"^declare (?:function|const) (\w+)", types, re.MULTILINE))
    options = types.partition("interface AgentOptions")[2].partition("\n  }")[0]
    probes = ", ".join(f"{name}: typeof {name}" for name in [*ABSENT, *declared])

    kinds = cli.run(f"return {{ {probes} }}", "--args", "1")["result"]

    assert {name for name, kind in kinds.items() if kind == "undefined"} == set(ABSENT)
    assert declared >= {"agent", "parallel", "pipeline", "workflow", "phase", "budget"}
    assert set(re.findall(r"^    (\w+)\?:", options, re.MULTILINE)) == OPTIONS


def test_meta_is_absent_from_the_body_unless_a_scope_declares_its_own(cli):
    script = cli.script("log(meta.name)\nconst named = meta => meta.name")
    findings = cli("check", script, "--json", exit=1).json["findings"]
    assert [(each["code"], each["line"]) for each in findings] == [("absent-global", 2)]
