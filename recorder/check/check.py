"""Everything that can be said about a script without running it. The engine only compiles it."""

from collections.abc import Iterator
from pathlib import Path

from flowtape._recorder.check.diagnostics import Diagnostic, diagnostic
from flowtape._recorder.journal import events as ev
from flowtape._recorder.platform.blocking import wait_for
from flowtape._recorder.script.host import Host
from flowtape._recorder.script.source import (
    InvalidScript,
    Script,
    language_of,
    parse_script,
    source_line,
)
from flowtape._recorder.settings import Settings

# The Python findings that stop a run. The rest are warnings: at worst a replay diverges.
_PYTHON_ERRORS = {"coroutine-in-parallel", "invalid-schema", "invalid-option", "invalid-command"}


def check(script: Script | InvalidScript) -> list[Diagnostic]:
    """Return the findings, in the order of the file, for a script or for one that was refused."""
    if isinstance(script, Script):
        is_python = script.ref.language == "python"
        found = _python(script) if is_python else _javascript(script.text, script.ref.path)
        return sorted(set(found))
    refusal = _refusal(script, "meta" if script.in_meta else "syntax")
    if language_of(Path(refusal.file)) == "python":
        return [refusal]
    # A refusal names only the first fault, so look for all of them.
    return sorted(set(_javascript(script.text, refusal.file)))


def _python(script: Script) -> Iterator[Diagnostic]:
    from flowtape._recorder.check.python import lint

    yield from _compile(script)
    for position, code, message in lint(script):
        yield diagnostic(position, "error" if code in _PYTHON_ERRORS else "warning", code, message)


def _javascript(text: str, path: str) -> Iterator[Diagnostic]:
    from flowtape._recorder.check.javascript import rules
    from flowtape._recorder.script.javascript import meta
    from flowtape._recorder.script.javascript.syntax import Syntax

    try:
        syntax = Syntax(text, path)
    except InvalidScript as refused:
        yield _refusal(refused, "syntax")
        return
    ref = ev.ScriptRef(name="", description="", path=path, source="", language="javascript")
    refusals = list(rules.refused_syntax(syntax))
    try:
        _, statement = meta.read_meta(syntax)
        # The meta alone, so that no fault in the body hides one in it.
        ref = parse_script(syntax.source[: statement.end_byte].decode(), path, "javascript").ref
    except InvalidScript as refused:
        refusals.append(_refusal(refused, "meta"))
    yield from refusals
    body = meta.body_of(syntax, meta.module_syntax(syntax))
    for error in _compile(Script(ref, text, body, {})):
        # An `export` that is already reported would come again as the engine's vaguer error.
        explained = any(each.line == error.line for each in refusals)
        if not (explained and "export" in source_line(body, error.line)):
            yield error
    yield from rules.lint(syntax, ref.phases)


def _compile(script: Script) -> Iterator[Diagnostic]:
    async def load() -> None:
        async with Host(script, Settings()):
            pass

    try:
        wait_for(load())
    except InvalidScript as refused:
        yield _refusal(refused, "syntax")


def _refusal(refused: InvalidScript, code: str) -> Diagnostic:
    assert refused.failure.position
    return diagnostic(refused.failure.position, "error", code, refused.failure.message)
