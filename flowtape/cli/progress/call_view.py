"""An opened call as rows of the terminal: its prompt, its tools so far, and its result or error."""

from collections.abc import Iterator

from rich.cells import chop_cells

from flowtape._exporters.text import as_text, safe
from flowtape._recorder.journal.model import Call
from flowtape.cli.progress.tree import Line
from flowtape.cli.text.terminal import one_line

MOST_CHARACTERS = 20_000
MOST_TOOLS = 200
_TOOL_STYLES = {"running": "cyan", "failed": "red", "denied": "yellow"}


def call_rows(call: Call, width: int) -> list[Line]:
    rows = [*_section("prompt", call.prompt, width)]
    if tools := [tool for try_ in call.all_tries for tool in try_.tools.values()]:
        earlier = f" (the last {MOST_TOOLS} of {len(tools):,})" if len(tools) > MOST_TOOLS else ""
        rows.append([(f"tools{earlier}", "bold")])
        rows += (
            [
                (f"  {tool.state:<8}", _TOOL_STYLES.get(tool.state, "dim")),
                (f"{one_line(tool.name, 40)} {one_line(tool.summary or '', 200)}", ""),
            ]
            for tool in tools[-MOST_TOOLS:]
        )
    if call.error:
        rows += _section("error", call.error.message, width)
    elif call.answer:
        rows += _section("result", as_text(call.value), width)
    elif call.tries and (failed := call.tries[-1].failed):
        rows += _section(f"try {len(call.tries)} failed", failed.error.message, width)
    return rows


def _section(title: str, text: str, width: int) -> Iterator[Line]:
    yield [(title, "bold")]
    for line in safe(text[:MOST_CHARACTERS]).expandtabs(4).split("\n"):
        yield from ([(f"  {row}", "")] for row in chop_cells(line, max(2, width - 3)) or [""])
    if len(text) > MOST_CHARACTERS:
        yield [("… (`flowtape show RUN CALL` has the rest)", "dim")]
