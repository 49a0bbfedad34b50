"""The reuse rule's promises, over random programs, edits, reverts, failures and crashes.

A program is a tree of calls in sequence and in parallel, which one script interprets. What must
hold is worked out from that tree and from the agents' own clock, never from the rule.
"""

import copy
import itertools
import os
import random
from collections import Counter

import pytest

from flowtape._recorder import backends
from flowtape._recorder.journal.storage.reader import read
from tests.support.recordings import audit
from tests.support.staged import Stage

SEEDS = range(int(os.environ.get("FLOWTAPE_TEST_SEEDS", 8)))
ATTEMPTS = 6
INTERPRETER = """
const order = []
async function walk(node, before) {
  if (node.together) return (await parallel(node.together.map(n => () => walk(n, before)))).join()
  if (node.steps) {
    for (const step of node.steps) before = await walk(step, before)
    return before
  }
  if (node.ms) await new Promise(wake => setTimeout(wake, node.ms))
  const prompt = `${node.kind} ${node.topic}` + (node.quotes ? ` given ${before}` : '')
  const options = node.kind === 'think' ? { backend: 'sealed' } : {}
  const answer = await agent(prompt, { label: node.id, ...options })
  order.push(node.id)
  return answer
}
return { answer: await walk(args, ''), order }
"""


def leaves(node):
    children = node.get("together", node.get("steps"))
    return [node] if children is None else [leaf for child in children for leaf in leaves(child)]


def wants(leaf):
    return {(leaf["kind"], leaf["topic"]), leaf["ms"]} - {0}


def groups(node):
    children = node.get("together", node.get("steps"))
    return [] if children is None else [children, *(g for child in children for g in groups(child))]


def predecessors(node, before=frozenset()):
    """For each leaf's id, the ids of those that must have ended before it starts."""
    if "id" in node:
        return {node["id"]: before}
    found = {}
    for child in node.get("together", node.get("steps")):
        found |= predecessors(child, before | found.keys() if "steps" in node else before)
    return found


class Story:
    """One random run and its resumes, checked after each attempt."""

    def __init__(self, seed, script, monkeypatch):
        self.random = random.Random(seed)
        self.ids = map(str, itertools.count())
        self.script = script
        self.stage = Stage("reported")
        self.stage.seconds = lambda prompt: self.random.choice([0, 0, 0.001, 0.003])
        monkeypatch.setattr(backends, "connect", lambda *_: self.stage.backend("sealed", "none"))
        self.program = {"together": [self.tree(2) for _ in range(self.random.randint(1, 3))]}
        self.versions = [self.program]
        # By label, the results that nothing has given a reason to run again.
        self.standing = {}
        self.checked = Counter()

    def leaf(self):
        kind = self.random.choice(["write", "write", "read", "read", "think"])
        # Few topics, so that equal calls are common.
        topic = self.random.choice(["tests", "tests", f"topic {self.random.randrange(99)}"])
        quotes = self.random.random() < 0.2
        ms = self.random.choice([0, 0, 0, 0, 1, 2])
        return {"id": next(self.ids), "kind": kind, "topic": topic, "quotes": quotes, "ms": ms}

    def tree(self, depth):
        if not depth or self.random.random() < 0.2:
            return self.leaf()
        shape = self.random.choice(["steps", "steps", "together"])
        return {shape: [self.tree(depth - 1) for _ in range(self.random.randint(2, 3))]}

    def tell(self):
        self.attempt(lambda: self.stage.run(self.script, self.program), edited=True)
        for _ in range(ATTEMPTS - 1):
            edited = self.random.random() < 0.5
            if edited:
                self.edit()
            self.attempt(lambda: self.stage.resume(self.program), edited)
        report = audit(self.stage.recording)
        assert report.ok, report.findings
        assert "unmatched" not in {each.reason for each in report.calls}

    def edit(self):
        old, new = self.program, copy.deepcopy(self.program)
        group = self.random.choice(groups(new))
        match self.random.choice(["reword", "reword", "insert", "remove", "revert"]):
            case "reword" if leaves(new):
                self.random.choice(leaves(new))["topic"] = f"reworded {next(self.ids)}"
            case "remove" if len(group) > 1:
                group.pop(self.random.randrange(len(group)))
            case "revert":
                new = self.random.choice(self.versions)
            case _:
                group.insert(self.random.randint(0, len(group)), self.leaf())
        self.program = new
        self.versions.append(new)
        was, now = ({leaf["id"]: leaf for leaf in leaves(each)} for each in (old, new))
        changed = {name for name in was | now if was.get(name) != now.get(name)}
        touched = self.followers(changed, old) | self.followers(changed, new)
        # The known limit: equal calls can trade results when one of them comes or goes.
        every = [*was.values(), *now.values()]
        moved = {want for leaf in every if leaf["id"] in touched for want in wants(leaf)}
        twins = {leaf["id"] for leaf in every if wants(leaf) & moved}
        self.forget(self.followers(twins, old) | self.followers(twins, new))

    def followers(self, names, program):
        return names | {name for name, before in predecessors(program).items() if before & names}

    def forget(self, names):
        self.standing = {name: value for name, value in self.standing.items() if name not in names}

    def attempt(self, make, edited):
        stage = self.stage
        before = stage.recording
        failing = self.random.choice([0, 0, 0.2])
        stage.fails = lambda prompt: self.random.random() < failing
        live = make()
        if before and before.status == "completed" and not edited:
            assert live == [], "an unchanged resume made a live call"
            assert stage.latest.result == before.run.latest.result, "the result changed"
            self.checked["unchanged"] += 1
        self.check_fresh()
        self.check_kept("crash" if before and before.status == "interrupted" else "sibling")
        if self.random.random() < 0.3:
            self.crash(before.size if before else 0)
        calls = stage.latest.calls
        self.standing |= {c.label: c.value for c in calls if c.state in ("done", "reused")}
        self.forget(self.followers({call.label for call in calls if call.error}, self.program))

    def check_fresh(self):
        work = {(each.attempt, each.call): each for each in self.stage.work}
        calls = {call.label: call for call in self.stage.latest.calls}
        gave = {
            name: work[(c.origin or c).attempt, (c.origin or c).number] for name, c in calls.items()
        }
        before = predecessors(self.program)
        for name, call in calls.items():
            assert gave[name].prompt == call.made.prompt
            assert call.error or call.value == f"answer {gave[name].began}"
            if call.origin and not call.prompt.startswith("think"):
                for writer in (gave[each] for each in before[name] if each in gave):
                    if writer.prompt.startswith("write"):
                        assert gave[name].began > writer.ended, f"call {name} got a stale result"
                        self.checked["fresh"] += 1
                self.check_not_overwritten(call)
        assert len({id(each) for each in gave.values()}) == len(gave), "a result was used twice"

    def check_not_overwritten(self, call):
        """After a revert, the files are still as the attempt in between left them."""
        for between in self.stage.recording.run.attempts[call.origin.attempt : -1]:
            if any(each.tries and each.made.prompt.startswith("write") for each in between.calls):
                carried = any(each.origin is call.origin for each in between.calls)
                assert carried, f"call {call.label} got a result that a writer had overtaken"

    def check_kept(self, kind):
        for call in self.stage.latest.calls:
            if call.label in self.standing:
                kept = call.origin and call.value == self.standing[call.label]
                assert kept, f"finished call {call.label} ran again ({kind})"
                self.checked[kind] += 1

    def crash(self, start):
        """A killed process leaves some prefix of what it would have written."""
        journal = self.stage.recording.path / "journal.jsonl"
        whole = journal.read_bytes()
        began = whole.index(b"\n", whole.index(b'{"event":"attempt"', start)) + 1
        journal.write_bytes(whole[: self.random.randrange(began, len(whole) - 1)])
        journal.with_name("run.json").unlink()
        self.stage.recording = read(journal)


@pytest.mark.parametrize("seed", SEEDS)
def test_resumes_keep_finished_work_and_never_go_stale(cli, monkeypatch, seed):
    story = Story(seed, cli.script(INTERPRETER), monkeypatch)
    story.tell()
