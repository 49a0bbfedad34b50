"""Types a page's `console` blocks into a shell, and compares what they show with what is printed.

A line of `...` stands for any lines. A command must exit 0, unless `echo $?` follows it or the page
shows it being killed.
"""

import re
import subprocess
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

from tests.support.cli import PROGRAM

FOLDER = "/home/you/demo"
CALLS = ("  done ", "  reused ")
# What differs from one time to the next, or from one shell to another.
VARYING = {
    r"\d+\.\ds\b": "TIME",
    r"\d{4}-\d\d-\d\d \d\d:\d\d": "DATE",
    r"(?m)^.*\bKilled\b.*$": "Killed",
    r"(?<=\S) +": " ",
}


class Step(NamedTuple):
    command: str
    shown: str


def steps_of(text):
    blocks = "".join(re.findall(r"```console\n(.*?)```", text, re.DOTALL))
    return [Step(*each.split("\n", 1)) for each in re.split(r"(?m)^\$ ", blocks)[1:]]


def follow(cli, steps):
    # After each command comes its exit code between NULs. The next one still finds that in `$?`.
    mark = r"code=$?; printf '\0%s\0' $code; (exit $code)"
    script = "".join(f"{step.command}\n{mark}\n" for step in steps)
    env = {**cli.env, "PATH": f"{Path(PROGRAM).parent}:{cli.env['PATH']}"}
    output = subprocess.run(
        ["sh", "-c", script],
        cwd=cli.project,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    ).stdout
    parts = _numbering_runs(output.replace(str(cli.project), FOLDER)).split("\0")
    shown = _numbering_runs("\0".join(step.shown for step in steps)).split("\0")
    commands = pairwise([*(step.command for step in steps), None])
    for (command, following), expected, printed, code in zip(
        commands, shown, parts[:-1:2], parts[1::2], strict=True
    ):
        lines = (
            r"(.*\n)*" if line == "..." else f"{re.escape(line)}\n" for line in _lines(expected)
        )
        is_same = re.fullmatch("".join(lines), "".join(f"{line}\n" for line in _lines(printed)))
        assert is_same, f"$ {command}\nThe page shows:\n{expected}\nIt printed:\n{printed}"
        assert code == "0" or following == "echo $?" or expected == "Killed\n", (command, printed)


def _numbering_runs(text):
    """Ids are random, but the page must still name the right run each time."""
    numbers = {}
    return re.sub(r"wf_\w{12}", lambda id: f"RUN{numbers.setdefault(id[0], len(numbers))}", text)


def _lines(text):
    for pattern, name in VARYING.items():
        text = re.sub(pattern, name, text)
    # Calls that run side by side end, and are reused, in any order.
    for is_call, lines in groupby(text.splitlines(), lambda line: line.startswith(CALLS)):
        yield from (sorted if is_call else list)(lines)
