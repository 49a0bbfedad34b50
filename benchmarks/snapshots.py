"""What it costs to record files, and to check them on a resume.

    python benchmarks/snapshots.py [snapshot] [overhead] [check] [--rounds 3]

snapshot  A snapshot against `git add -A`, each after one edit. Cpu seconds, children included.
overhead  200 calls of 5 s, 16 at a time, on 5,000 files: with snapshots, and with none.
check     A resume of 300 and of 3,000 calls, after as many files have changed. Cpu seconds.

Contenders take turns, and each figure is the least of its rounds.
"""

import argparse
import asyncio
import os
import random
import resource
import shutil
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

from processes import scrubbed_environment

from flowtape._recorder.backends.contract import Backend, Reporter, Task
from flowtape._recorder.context import Context
from flowtape._recorder.engine.files.snapshots import Snapshots
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage.store import Store
from flowtape._recorder.platform.clock import now
from flowtape._recorder.workspace.contents import ProjectContents, RunContents
from flowtape._recorder.workspace.listing import Repository
from flowtape._recorder.workspace.privacy import private_files
from flowtape._recorder.workspace.tree import Tree
from flowtape.operations.running import start
from flowtape.operations.running.resume import ResumeOptions, resume

SCRIPT = """export const meta = { name: 'files', description: 'One call for each file' }
await parallel(Array.from({ length: args }, (_, n) => () => agent(`${n}`)))
"""


def name_of(number: int) -> str:
    return f"src/package{number // 500}/module{number // 20}/file{number}.py"


def git(*arguments: str) -> None:
    options = ("-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "gc.auto=0")
    subprocess.run(["git", *options, *arguments], check=True, capture_output=True)


def edit(number: int) -> None:
    with open(name_of(number), "a") as file:
        file.write("# edited\n")


@contextmanager
def project(files: int) -> Iterator[Path]:
    """Work in a new repository with files of 4 KB, and yield the home folder beside it."""
    with tempfile.TemporaryDirectory() as folder:
        home, chance = Path(folder).resolve(), random.Random(0)
        os.environ.clear()
        os.environ.update(scrubbed_environment(home))
        (home / "files.js").write_text(SCRIPT)
        for number in range(files):
            (path := home / "project" / name_of(number)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(chance.randbytes(2048).hex())
        with chdir(home / "project"):
            git("init", "-q")
            # Files that have only just been written are read at every snapshot, by git too.
            time.sleep(2.1)
            yield home


def cpu(work: Callable[[], object]) -> float:
    def used() -> float:
        both = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return sum(each.ru_utime + each.ru_stime for each in both)

    before = used()
    work()
    return used() - before


def report(what: str, ours: float, other: float, against: str) -> None:
    print(f"{what}: {ours:.4f} s against {other:.4f} s {against} = {ours / other:.3f}x", flush=True)


def snapshot_of(files: int, rounds: int) -> None:
    with project(files) as home:
        first_add = cpu(lambda: git("add", "-A"))
        git("commit", "-qm", "All")
        root = Path.cwd()
        contents = ProjectContents(Store(home / "flowtape"), str(root))
        tree = Tree(root, "content", contents, private_files(root, os.environ))
        # The index that `git add` writes is a copy, as an edit does not change the user's.
        index = shutil.copy(".git/index", home)
        snapshots = Snapshots(
            tree, RunContents(home / "run", contents), Repository(root, ev.GitState()), print
        )

        def take() -> None:
            snapshots.keep_content(found := snapshots.scan()[0])
            assert len(found.changes) == 1

        def add() -> None:
            environment = {**os.environ, "GIT_INDEX_FILE": index}
            subprocess.run(["git", "add", "-A"], env=environment, check=True)

        report(f"first of {files:,}", cpu(snapshots.scan), first_add, "for git add -A")
        later = []
        for number in range(rounds * 5):
            edit(number)
            later.append((cpu(take), cpu(add)))
        report(f"later of {files:,}", *map(min, zip(*later, strict=True)), "for git add -A")


def options(calls: int, does: str, seconds: float = 0, **settings: object) -> start.RunOptions:
    """Agents that each work on their own file. Those that do "nothing" take no snapshots."""

    async def ask(task: Task, reporter: Reporter) -> str:
        path = os.path.abspath(name_of(number := int(task.prompt)))
        # Uneven, so that calls do not end together and share their snapshots.
        await asyncio.sleep(seconds * random.Random(number).uniform(0.8, 1.2))
        access = {
            "read": ev.Access(read=(path,), listed=(task.cwd,)),
            "search": ev.Access(searched=(os.path.dirname(path),)),
            "anything": ev.Access(everything=True),
            "edit": ev.Access(edited=(path,)),
        }.get(does)
        if does != "nothing":
            tool = {"call": task.call, "id": "t", "name": does, "started": now(), "at": now()}
            writes = does in ("edit", "shell")
            reporter.record(ev.ToolUsed(**tool, state="done", access=access, writes=writes))
            if writes:
                edit(number)
        return "done"

    tools = "none" if does == "nothing" else "reported"
    backend = Backend(name="files", ask=ask, tools=tools, concurrency=16)
    settings |= {"backend": "files", "permission_mode": "acceptEdits", "max_agents": calls}
    return start.RunOptions(settings=settings, args=calls, connect=lambda *_: backend, warn=print)


def run(home: Path, how: start.RunOptions) -> Recording:
    recording = asyncio.run(start.run(Context.current(), home / "files.js", how))
    assert recording.status == "completed"
    return recording


def overhead(rounds: int) -> None:
    with project(5000) as home:
        git("add", "-A")
        git("commit", "-qm", "All")
        seconds = defaultdict(list)
        for does in ["nothing", "edit"] * rounds:
            # Every run pays for a first snapshot.
            shutil.rmtree(home / "flowtape", ignore_errors=True)
            began = time.perf_counter()
            run(home, options(200, does, 5))
            seconds[does].append(time.perf_counter() - began)
        report("200 calls", min(seconds["edit"]), min(seconds["nothing"]), "without snapshots")


def check_of(calls: int, rounds: int) -> Iterator[tuple[str, float]]:
    with project(calls) as home:
        git("add", "-A")
        git("commit", "-qm", "All")

        def plan(recording: Recording, does: str) -> float:
            how = ResumeOptions(plan=True), options(calls, does)
            path = recording.path
            return min(
                cpu(lambda: asyncio.run(resume(Context.current(), path, *how)))
                for _ in range(rounds)
            )

        for does in ("read", "search", "anything", "edit", "shell"):
            recording = run(home, options(calls, does))
            if does in ("edit", "shell"):
                git("stash")
                yield f"{does}, all reverted", plan(recording, does)
                git("stash", "pop")
            for number in range(calls):
                edit(number)
            yield f"{does}, all changed", plan(recording, does)
            git("reset", "--hard")
            shutil.rmtree(home / "flowtape")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", default=["snapshot", "overhead", "check"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--calls", type=int, default=3000, help="the larger run of `check`")
    chosen = parser.parse_args()
    for files in (1000, 50_000) if "snapshot" in chosen.parts else ():
        snapshot_of(files, chosen.rounds)
    if "overhead" in chosen.parts:
        overhead(chosen.rounds)
    if "check" in chosen.parts:
        small = dict(check_of(chosen.calls // 10, chosen.rounds))
        for what, seconds in check_of(chosen.calls, chosen.rounds):
            report(f"{chosen.calls:,} that {what}", seconds, small[what], "for a tenth of them")


if __name__ == "__main__":
    main()
