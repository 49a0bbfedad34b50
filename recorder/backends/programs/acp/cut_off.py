"""Finds out whether a model stopped at its output limit. Both agents report an ordinary end.

Each keeps the reason in a file of its own. An answer counts as whole unless that file says not.
"""

import mmap
import re
import sqlite3
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path

from flowtape._recorder.backends.programs.acp import settings_files as files
from flowtape._recorder.backends.programs.config_files import table
from flowtape._recorder.errors import InputError
from flowtape._recorder.project import home_folder

# The log is indented JSON, so no string in it can hold these line breaks.
_GEMINI_REASON = re.compile(rb'\n +"finish_reasons": \[\s+"(\w+)"\s+\],\s+"role": "main"')
_GEMINI_MANAGED = (Path("/etc/gemini-cli"), Path("/Library/Application Support/GeminiCli"))
_LAST_REASON = """SELECT json_extract(data, '$.finish') FROM message WHERE session_id = ?
    ORDER BY time_created DESC, id DESC LIMIT 1"""


def gemini_logging(log: Path, folders: list[Path], variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that have Gemini CLI log its requests, unless it has telemetry set up.

    It sends telemetry to one place only, and the user's or an administrator's must still arrive.
    """
    paths = [folder / "settings.json" for folder in (*folders, *_GEMINI_MANAGED)]
    paths += [folder / "system-defaults.json" for folder in _GEMINI_MANAGED]
    paths += [Path(path) for name, path in variables.items() if "GEMINI_CLI_SYSTEM_" in name]
    try:
        is_set_up = any(table(files.read_settings(path), "telemetry") for path in paths)
    except InputError:
        return {}
    if is_set_up or any(name.startswith("GEMINI_TELEMETRY_") for name in variables):
        return {}
    wanted = {"ENABLED": "true", "TARGET": "local", "OUTFILE": str(log), "LOG_PROMPTS": "false"}
    return {f"GEMINI_TELEMETRY_{name}": value for name, value in wanted.items()}


def in_gemini(log: Path) -> bool:
    # An empty file cannot be mapped.
    with (
        suppress(OSError, ValueError),
        log.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return _GEMINI_REASON.findall(content)[-1:] == [b"length"]
    return False


def in_opencode(session: str, environment: Mapping[str, str]) -> bool:
    data = Path(environment.get("XDG_DATA_HOME") or home_folder(environment) / ".local/share")
    path = data / "opencode" / (environment.get("OPENCODE_DB") or "opencode.db")
    with (
        suppress(sqlite3.Error, ValueError),
        closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, timeout=1)) as database,
    ):
        return database.execute(_LAST_REASON, (session,)).fetchall() == [("length",)]
    return False
