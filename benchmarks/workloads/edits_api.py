"""Makes a project in this folder, and a run of edits.js that has edited each of its files.

Files and answers are the standard library's source, which nothing here was tuned to.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

import flowtape

agents = int(sys.argv[1])
sources = [each.read_text() for each in sorted(Path(os.__file__).parent.glob("*.py"))]
text = "".join(sources)
SIZE = 4000


def piece(number):
    start = number * SIZE % (len(text) - SIZE)
    return text[start : start + SIZE]


async def review(task):
    with Path(task.prompt.removeprefix("Review ")).open("a") as file:
        file.write(f"# Reviewed in call {task.call}\n")
    return flowtape.Reply(piece(task.call), 5000, 1000, model="claude-haiku-4-5")


for number in range(agents):
    path = Path(f"{number % 30}/{number}.py")
    path.parent.mkdir(exist_ok=True)
    path.write_text(piece(number))
script, args = Path(__file__).with_name("edits.js"), {"agents": agents, "asks": True}
with suppress(flowtape.RunIncomplete):
    flowtape.run(script, args, backend=review, max_agents=agents)
assert flowtape.load("last").status == "paused"
