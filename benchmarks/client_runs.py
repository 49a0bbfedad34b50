"""Makes a Claude Code folder of many runs from the recordings that the tests use.

Each copy has ids of its own, lies in one of several projects, and is moved to another day.
"""

import hashlib
import re
from datetime import date, timedelta
from pathlib import Path

RECORDINGS = Path(__file__).parents[1] / "tests/replay/claude/recordings"
PROJECTS = 20
DAYS = 90

_ID = re.compile(
    r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|(?<=wf_)[0-9a-f]{8}-[0-9a-f]{3}"
    r"|(?<=\bmsg_)\w+|(?<=\breq_)\w+"
)
_DAY = re.compile(r"\d{4}-\d\d-\d\d(?=T\d\d:)")
_MILLISECONDS = re.compile(r"(?<=:)\d{13}\b")


def build(home: Path, runs: int) -> None:
    recordings = [_texts(each) for each in sorted(RECORDINGS.glob("*/projects/*"))]
    for number in range(runs):
        project = home / "projects" / f"-home-dev-proj{number % PROJECTS}"
        for name, text in recordings[number % len(recordings)].items():
            path = project / _varied(name, number)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_varied(text, number).encode())


def _texts(project: Path) -> dict[str, str]:
    files = (path for path in sorted(project.rglob("*")) if path.is_file())
    return {str(path.relative_to(project)): path.read_bytes().decode() for path in files}


def _varied(text: str, number: int) -> str:
    days = number % DAYS

    def new_id(found: re.Match[str]) -> str:
        digits = iter(hashlib.sha512(f"{number} {found[0]}".encode()).hexdigest())
        return "".join(each if each == "-" else next(digits) for each in found[0])

    text = _ID.sub(new_id, text)
    text = _DAY.sub(lambda day: str(date.fromisoformat(day[0]) - timedelta(days)), text)
    return _MILLISECONDS.sub(lambda at: str(int(at[0]) - days * 86_400_000), text)
