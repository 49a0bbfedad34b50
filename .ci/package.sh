#!/usr/bin/env bash
# Builds the wheel from the sdist and uses it as a user would, beside modules that share the names
# of this repository's top-level folders. An editable install would hide any fault in either.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'echo "$0: line $LINENO failed" >&2' ERR
cd "$work"

uv build --quiet --python python3 --sdist --out-dir dist "$root"
uv build --quiet --python python3 --wheel --out-dir dist dist/*.tar.gz

python3 - "$root" dist/*.whl <<'PYTHON'
import sys
import zipfile
from pathlib import Path

root, wheel = map(Path, sys.argv[1:])
packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
homes = {name: f"flowtape/_{name}" for name in ("recorder", "replay", "exporters")}
# rglob does not follow the links in flowtape/, so each file is met once.
expected = {
    f"{home}/{path.relative_to(root / folder)}"
    for folder, home in {"flowtape": "flowtape", **homes}.items()
    for path in (root / folder).rglob("*")
    if path.suffix in (".py", ".pyi", ".js", ".css", ".html", ".ts", ".typed")
    or (path.is_file() and path.is_relative_to(root / "flowtape/plugin"))
}
faults = [f"The wheel lacks {name}" for name in sorted(expected - packed)]
faults += [f"The wheel should not hold {name}" for name in sorted(packed - expected)]
sys.exit("\n".join(faults) or None)
PYTHON

python3 -m venv --without-pip venv
uv pip install --quiet --python venv --constraints "$root/requirements.lock" dist/*.whl

mkdir -p home project/exporters
cd project
echo 'OWNER = "my replay"' >replay.py
echo 'OWNER = "my recorder"' >recorder.py
echo 'OWNER = "my exporters"' >exporters/__init__.py
cat >flow.py <<'PYTHON'
import exporters
import recorder
import replay
from flowtape import agent

meta = {"name": "python-flow", "description": "Imports its neighbours"}


async def main():
    return await agent(f"{replay.OWNER}, {recorder.OWNER}, {exporters.OWNER}")
PYTHON
cat >flow.js <<'JAVASCRIPT'
export const meta = { name: 'javascript-flow', description: 'Makes one call' }
return await agent('from JavaScript')
JAVASCRIPT

as_user() {
    env -i HOME="$work/home" PATH="$work/venv/bin:/usr/bin:/bin" "$@"
}

use() {
    rm -f run.html spans.jsonl live.jsonl
    local echo=(--quiet --backend command --command cat)
    as_user "$@" run flow.py "${echo[@]}" | diff - <(echo 'my replay, my recorder, my exporters')
    as_user "$@" run flow.js "${echo[@]}" --otlp-file live.jsonl | diff - <(echo 'from JavaScript')
    grep -q javascript-flow live.jsonl
    as_user "$@" replay last >/dev/null
    as_user "$@" view last --output run.html >/dev/null
    grep -q 'from JavaScript' run.html
    as_user "$@" export last --otlp-file spans.jsonl
    grep -q javascript-flow spans.jsonl
}

use flowtape
# This puts the folder, and so its modules, first on the path.
use python -m flowtape

# The example of docs/writing-a-backend.md, from a copy so that its build leaves nothing behind.
cp -r "$root/examples/backend-package" "$work"
uv pip install --quiet --python "$work/venv" "$work/backend-package"
as_user CANNED_ANSWERS="$work/backend-package/answers.json" \
    flowtape run flow.js --quiet --backend canned --max-tokens 9 | diff - <(echo 'A canned answer.')
echo "The wheel works."
