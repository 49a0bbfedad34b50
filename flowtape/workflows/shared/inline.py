"""Copies to the end of each bundled workflow the helpers that it uses. A test fails if stale."""

import re
from pathlib import Path

HERE = Path(__file__).parent
MARKER = (
    "// ---- Generated from flowtape's workflows/shared/helpers.js, so that this file runs alone.\n"
)
FUNCTION = re.compile(r"^(?://.*\n)*(?:async )?function (\w+)\(.*\n(?:.*\n)*?}\n", re.MULTILINE)


def generated() -> dict[Path, str]:
    source = (HERE / "helpers.js").read_text(encoding="utf-8")
    helpers = {found[1]: found[0] for found in FUNCTION.finditer(source)}
    return {path: _with_helpers(path, helpers) for path in sorted(HERE.parent.glob("*.js"))}


def _with_helpers(path: Path, helpers: dict[str, str]) -> str:
    own = path.read_text(encoding="utf-8").partition(MARKER)[0].rstrip() + "\n"
    used: set[str] = set()
    unread = [own]
    while unread:
        called = (helpers.keys() & re.findall(r"\b(\w+)\(", unread.pop())) - used
        used |= called
        unread += [helpers[name] for name in called]
    return "\n".join([own, MARKER, *(code for name, code in helpers.items() if name in used)])


if __name__ == "__main__":
    for workflow, code in generated().items():
        workflow.write_text(code, encoding="utf-8")
