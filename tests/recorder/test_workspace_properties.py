"""The promises about files, over random programs, changes by the user, and kills.

Agents and the user add lines to real files. Every line says who wrote it, and every answer says
which conversation gave it. What must hold is worked out from those lines, from what each agent saw
and from the order of the program, never from the journal or the rule.
"""

import asyncio
import itertools
import json
import os
import random
from contextlib import suppress

import pytest

import flowtape
from flowtape._recorder.backends.contract import BackendError
from flowtape._recorder.reuse.doubts import FilesChanged
from flowtape._recorder.workspace import edits, listing
from tests.support.file_agents import Project, git, parallel, sequence

SEEDS = range(*map(int, os.environ.get("FLOWTAPE_TEST_SEEDS", "4").split("-")))
ROUNDS = 6
TRACKED = ["src/a", "src/b", "docs/c"]
# Agents may also create a file, and so may the user.
AGENTS_FILES, USERS_FILE = [*TRACKED, "src/new"], "docs/mine"
FILES = [*AGENTS_FILES, USERS_FILE]


class Program:
    """Calls in sequence, in parallel and in pipelines. `before` has those that each waits for."""

    def __init__(self, chance):
        self.chance, self.steps, self.before = chance, {}, {}
        self.verbs = chance.choice(
            [
                ["read", "edit"],
                ["read", "read", "edit", "edit", "list", "search", "unknown"],
                ["read", "edit", "edit", "shell", "shell", "unknown"],
            ]
        )
        self.code = self._sequence([], chance.randint(1, 3))

    @property
    def body(self):
        prompts = {name: ";".join([f"name {name}", *steps]) for name, steps in self.steps.items()}
        return f"(async p => {self.code})({json.dumps(prompts)})"

    def _sequence(self, before, length):
        parts, before = [], list(before)
        for _ in range(length):
            known = len(self.steps)
            parts.append(self.chance.choice([self._call, self._parallel, self._pipeline])(before))
            before += list(self.steps)[known:]
        return f"[{', '.join(f'await {each}' for each in parts)}]"

    def _call(self, before):
        name, steps = f"c{len(self.steps)}", []
        for path in self.chance.sample(AGENTS_FILES, self.chance.randint(1, 2)):
            verb = self.chance.choice(self.verbs)
            place = {"list": "docs", "search": path.partition("/")[0], "unknown": ""}
            steps += [f"{verb} {place.get(verb, path)}", *["wait"] * self.chance.randint(0, 1)]
        if self.chance.random() < 0.3:
            steps.insert(self.chance.choice([0, len(steps)]), f"read {USERS_FILE}")
        self.steps[name], self.before[name] = steps, list(before)
        return f"agent(p.{name})"

    def _parallel(self, before):
        return f"parallel([() => {self._call(before)}, () => {self._call(before)}])"

    def _pipeline(self, before):
        first = [self._call(before) for _ in range(2)]
        second = [self._call([*before, name]) for name in list(self.steps)[-2:]]
        return (
            f"pipeline([0, 1], (_, n) => n ? {first[1]} : {first[0]},"
            f" async (answer, n) => [answer, await (n ? {second[1]} : {second[0]})])"
        )


class Conversation:
    def __init__(self, call, line):
        self.call, self.line, self.edited = call, line, []
        # (path, its lines or None, whether only its name was seen)
        self.saw = []
        # The states of the folder in which the user answered `keep`.
        self.kept_in = []


class World(Project):
    def __init__(self, cli, seed):
        self.chance = chance = random.Random(seed)
        super().__init__(cli, TRACKED, sessions=chance.random() < 0.4)
        self.program = Program(chance)
        # An agent that writes the same every time makes a file's versions recur.
        self.repeats_itself = chance.random() < 0.4
        self.conversations, self.current, self.count = [], {}, itertools.count()
        # Lines that the manual allows to stay although their call runs again.
        self.standing = set()
        self.mishap, self.steps_left, self.story = None, 0, []

    def state(self):
        return {p: self.lines(p) if (self.root / p).exists() else None for p in FILES}

    def leave_standing(self, paths=FILES, only=None):
        for path, lines in self.state().items():
            lines = (lines or []) if path in paths else []
            # Lines cannot be taken out from under one that stays.
            last = max((n for n, each in enumerate(lines) if not only or each in only), default=-1)
            self.standing.update((path, each) for each in lines[: last + 1])

    # The agents

    async def _ask(self, task, reporter):
        if task.session and (steps := self.sessions.get(task.session.id)):
            self.current[task.call] = self.conversations[steps[0]]
        return await super()._ask(task, reporter)

    async def _step(self, verb, name, task, reporter):
        self.steps_left -= 1
        if self._stopped:
            await asyncio.Event().wait()
        if self.steps_left == 0:
            await self._have_mishap(task)
        if verb == "name":
            line = name if self.repeats_itself else f"{name} #{len(self.conversations)}"
            self.current[task.call] = conversation = Conversation(name, line)
            self.conversations.append(conversation)
            return len(self.conversations) - 1
        self._speaker = conversation = self.current[task.call]
        for path, lines in self.state().items() if verb != "wait" else ():
            if verb in ("shell", "unknown") or path.startswith(name):
                conversation.saw.append((path, lines, verb == "list"))
        await super()._step(verb, name, task, reporter)
        return None

    def add_line(self, name, line="by hand", root=None):
        if root:
            self._speaker.edited.append(name)
            self.story.append(f"    {self._speaker.line} writes {name}")
        super().add_line(name, self._speaker.line if root else line, root)

    async def _have_mishap(self, task):
        self.story.append(f"    {self.mishap} in call {task.call}")
        if self.mishap == "outage":
            raise BackendError("server", "It went wrong.")
        if self.mishap == "typing":
            self.add_line(USERS_FILE, f"user {next(self.count)}")
            self.typed = self.lines(USERS_FILE)
        else:
            await self._stop(task)

    # The user

    def edit(self):
        self.add_line(
            path := self.chance.choice([*FILES, *[USERS_FILE] * 3]), f"user {next(self.count)}"
        )
        self.leave_standing([path])
        return path

    def revert_all(self):
        before = self.state()
        self.revert()
        self.leave_standing([path for path, lines in self.state().items() if lines != before[path]])

    def revert_one(self):
        git(self.root, "checkout", "-q", "HEAD", "--", path := self.chance.choice(TRACKED))
        self.leave_standing([path])
        return path

    def edit_script(self):
        self.program.steps[name := self.chance.choice([*self.program.steps])].append("wait")
        return name

    def act(self):
        choices = [self.edit, self.revert_all, self.revert_one, self.commit, self.edit_script]
        for action in self.chance.choices(choices, [9, 6, 4, 2, 1], k=self.chance.randint(0, 2)):
            self.story.append(f"{action.__name__} {action() or ''}")

    def attempt(self, start, **settings):
        """Answer what it asks, and return whether it then ran undisturbed to its end."""
        mishaps = [None, None, None, "kill", "kill", "interrupt", "outage"]
        # What the user types while a shell command runs is taken for that command's work.
        mishaps += [] if "shell" in self.program.verbs else ["typing"]
        self.mishap, self.typed = self.chance.choice(mishaps), None
        self.steps_left = self.chance.randint(2, 12) if self.mishap else -1
        self.ending = self.mishap if self.mishap in ("kill", "interrupt") else None
        self.story.append(f"{start.__name__} {settings} on {self.state()}")
        before = self.state()
        if settings.get("changed") == "keep":
            self.leave_standing()
            for conversation in self.conversations:
                conversation.kept_in.append(before)
        try:
            start(self.program.body, **settings)
        except FilesChanged as question:
            self.story.append(str(question))
            assert self.state() == before, "files were written before a question"
            is_asking = True
        else:
            is_asking = not self._stopped and self.recording.status == "paused"
            self.story.append(f"  {self.recording.status}, ran {[p[5:8] for p in self.asked]}")
            self.story += [f"  {each.message}" for each in self.latest.notices]
            if any(each.code == "old-edits" for each in self.latest.notices):
                self.leave_standing()
        if settings.get("changed") == "keep":
            self.leave_standing()
        before[USERS_FILE] = self.typed or before[USERS_FILE]
        for path, lines in self.state().items():
            assert users(lines) == users(before[path]), f"overwritten: the user's {path}"
        if is_asking:
            assert "changed" not in settings or self.mishap == "outage", "asked again"
            return self.attempt(self.resume, changed=self.chance.choice(["keep", "redo", "redo"]))
        return not (self._stopped or self.typed)

    # What must hold once the script has returned

    def check(self):
        answers = [self.conversations[json.loads(each)[0]] for each in leaves(self.latest.result)]
        used, state = {each.call: each for each in answers}, self.state()
        self.story.append(f"  uses {[each.line for each in answers]} on {state}")
        assert len(used) == len(self.program.steps)
        for conversation in answers:
            self.check_is_fresh(conversation, used, state)
            self.check_edits(conversation, state)
        self.mishap, self.steps_left = None, -1
        if not self.standing and state[USERS_FILE] is None and self.chance.random() < 0.5:
            self.story.append("revert_all, and an unchanged resume")
            self.revert()
        try:
            assert self.resume() == [], "paid again: an unchanged resume made calls"
        except FilesChanged as question:
            raise AssertionError(f"paid again: an unchanged resume asks. {question}") from None
        assert self.state() == state, "lost: an unchanged resume left other files"

    def check_is_fresh(self, conversation, used, state):
        for path, lines, only_name in conversation.saw:
            if only_name and path != USERS_FILE:
                continue
            view = bool if only_name else users
            accepted = [lines, *(each[path] for each in conversation.kept_in)]
            assert view(state[path]) in map(view, accepted), (
                f"stale: {conversation.line} saw {path} as {lines}"
            )
            for earlier in (used[name] for name in self.program.before[conversation.call]):
                if path in earlier.edited and not earlier.kept_in:
                    assert earlier.line in (lines or []), (
                        f"stale: {conversation.line} saw {path} without {earlier.line}"
                    )

    def check_edits(self, conversation, state):
        for path, lines in state.items():
            own = [each for each in lines or [] if each.split()[0] == conversation.call]
            is_made = path in conversation.edited
            if is_made and all(conversation.line in (s[path] or []) for s in conversation.kept_in):
                assert conversation.line in own, f"lost: {conversation.line} in {path}"
            surplus = [each for each in own if (path, each) not in self.standing]
            assert surplus in ([], [conversation.line] * is_made), f"doubled: {own} in {path}"


def users(lines):
    return [each for each in lines or [] if not each.startswith("c")]


def leaves(value):
    return [leaf for each in value for leaf in leaves(each)] if type(value) is list else [value]


@pytest.mark.parametrize("seed", SEEDS)
def test_no_result_is_stale_or_paid_for_again_and_no_edit_is_lost_or_doubled(
    cli, seed, monkeypatch
):
    world, write_all = World(cli, seed), edits.write_all
    # A process that has been killed does not go on to apply a cached result's edits.
    monkeypatch.setattr(edits, "write_all", lambda *all: world._journal or write_all(*all))
    try:
        for round in range(ROUNDS):
            if not round:
                has_returned = world.attempt(world.run)
            elif world.chance.random() < 0.2:
                world.revert_all()
                world.leave_standing()
                has_returned = world.attempt(world.run, cache=True)
            else:
                has_returned = world.attempt(world.resume)
            if has_returned:
                world.check()
            world.act()
    finally:
        print(world.program.code, *world.program.steps.items(), *world.story, sep="\n")


class Typist(Project):
    """A user who types into the agents' files while they work, and never answers `redo`."""

    def __init__(self, cli, seed):
        self.chance = chance = random.Random(seed)
        super().__init__(cli, TRACKED, sessions=chance.random() < 0.4)
        self.program, self.typed, self.story = Program(chance), set(), []

    async def _step(self, verb, name, task, reporter):
        if self._stopped:
            await asyncio.Event().wait()
        if self.ending and self.chance.random() < 0.1:
            await self._stop(task)
        if verb in ("read", "edit") and self.chance.random() < 0.2:
            if verb == "edit" and self.chance.random() < 0.3:
                verb = "race"
            else:
                self.add_line(name)
        return await super()._step(verb, name, task, reporter)

    def add_line(self, name, line=None, root=None):
        if not root:
            self.typed.add((name, line := f"user {len(self.typed)}"))
        self.story.append(f"    {name}: {line}")
        super().add_line(name, line, root)

    def attempt(self, start, **settings):
        self.ending = self.chance.choice([None, None, None, "kill", "interrupt"])
        self.story.append(f"{start.__name__} {settings}, {self.ending}")
        try:
            start(self.program.body, **settings)
        except FilesChanged:
            self.resume(**settings, changed="keep")
        self.story.append(self.notices)
        self.check()

    def check(self):
        lines = {(path, each) for path, text in self.tree().items() for each in text.split(b"\n")}
        lost = {(path, line) for path, line in self.typed if (path, line.encode()) not in lines}
        assert not lost, f"lost: the user's {lost}"


@pytest.mark.parametrize("seed", SEEDS)
def test_no_resume_under_default_settings_loses_a_byte_that_the_user_wrote(cli, seed):
    world = Typist(cli, seed)
    chance, steps = world.chance, world.program.steps
    try:
        world.attempt(world.run)
        for _ in range(3):
            rerun = []
            if (change := chance.choice(["script", "rerun", None])) == "script":
                steps[chance.choice([*steps])].append("wait")
            elif change and (done := [each for each in world.latest.calls if each.answer]):
                rerun = [chance.choice(["all", str(chance.choice(done).number)])]
            world.attempt(world.resume, rerun=rerun)
        # What the user types while a shell command runs is taken for that command's work.
        if "shell" not in world.program.verbs:
            with suppress(flowtape.EditConflict):
                flowtape.undo(world.path)
            world.check()
    finally:
        print(world.program.code, *steps.items(), *world.story, sep="\n")


class TestWhatRandomProgramsFound:
    @pytest.fixture
    def project(self, cli):
        return Project(cli, ["a", "b"])

    def test_edits_that_were_put_back_are_taken_out_by_a_redo(self, project):
        project.run(sequence(first := "read b; edit a", second := "edit a"))
        project.revert()
        project.resume()
        project.add_line("b")
        project.resume(changed="redo")
        assert project.lines("a") == ["a", first, second]

    @pytest.mark.parametrize("ending", ["kill", "power cut"])
    @pytest.mark.parametrize("step", ["shell a", "shell new", "edit new"])
    def test_a_killed_call_does_not_go_on_as_if_reverted_edits_were_there(
        self, project, step, ending
    ):
        project.ending, project.keeps_sessions = ending, True
        project.run(sequence(prompt := f"{step}; stop"))
        project.revert()
        project.resume()
        assert project.lines(step.split()[1]).count(prompt) == 1

    def test_a_redo_includes_a_continued_call_whose_earlier_edit_lies_on_top(self, project):
        project.ending, project.keeps_sessions = "interrupt", True
        project.run(parallel(first := "edit a", second := "wait; " * 20 + "edit a; stop"))
        project.resume()
        project.resume(rerun=["1"], changed="redo")
        assert sorted(project.lines("a")) == ["a", first, second]

    def test_a_result_outlasts_the_taking_out_of_a_neighbours_edit_to_its_file(self, project):
        async def in_turn(verb, name, *rest):
            while verb == "after" and not is_recorded(int(name)):
                await asyncio.sleep(0.002)
            return await step(verb, name, *rest)

        def is_recorded(edits):
            return (project.path / "journal.jsonl").read_text().count('"proven":true') >= edits

        step, project._step = project._step, in_turn
        project.run(parallel(first := "edit a; after 2", "after 1; edit a"))
        assert project.resume(parallel(first, second := "wait; edit a")) == [second]
        assert project.lines("a") == ["a", first, second] and project.resume() == []

    def test_a_killed_shell_writer_goes_on_if_nothing_was_touched(self, project):
        project.ending, project.keeps_sessions = "kill", True
        project.run(sequence("shell a; stop"))
        project.resume()
        assert project.steps_taken["shell a"] == 1 and len(project.lines("a")) == 2

    def test_an_interrupt_during_a_calls_last_snapshot_leaves_the_edits_its_own(self, project):
        project.ending = "interrupt"
        project.run(parallel("shell a", "stop"))
        assert all(step.authors for step in project.recording.run.files.steps["a"])

    @pytest.mark.parametrize("ending", ["kill", "interrupt"])
    def test_cut_off_while_a_cached_edit_is_applied(self, project, monkeypatch, ending):
        project.run(script := sequence("edit a"))
        project.revert()
        write_all = edits.write_all

        def cut_off(*arguments):
            write_all(*arguments)
            project.path = max(project.path.parent.iterdir(), key=project.path.__ne__)
            if ending == "kill":
                project._journal = (project.path / "journal.jsonl").read_bytes()
            project._task.get_loop().call_soon_threadsafe(project._task.cancel)

        with monkeypatch.context() as patch:
            patch.setattr(edits, "write_all", cut_off)
            project.run(script, cache=True)
        project.resume()
        assert project.lines("a") == ["a", "edit a"]

    def test_an_ignored_file_that_changes_between_its_reading_and_the_next_snapshot(self, project):
        project.write(".gitignore", "local")
        project.write("local", "")
        step = project._step

        async def with_the_user_typing(*arguments):
            shown = await step(*arguments)
            # Files' times move in ticks.
            await asyncio.sleep(0.012)
            project.add_line("local")
            return shown

        project._step = with_the_user_typing
        project.run(sequence("read local"))
        project._step = step
        assert project.resume() == ["read local"] and project.resume() == []

    def test_a_file_made_just_after_git_listed_the_folder_is_not_taken_for_ignored(
        self, project, monkeypatch
    ):
        list_repository = listing.list_repository

        def with_the_user_typing(folder):
            listed = list_repository(folder)
            if project.steps_taken["read new"]:
                project.write("new", "by hand")
            return listed

        with monkeypatch.context() as patch:
            patch.setattr(listing, "list_repository", with_the_user_typing)
            project.run(sequence("read new"))
        assert "new" not in project.recording.run.files.unlisted
        assert project.resume() == ["read new"]

    def test_a_retry_under_another_calls_edit_pauses_even_with_redo(self, project):
        project.run(sequence("say first"))
        project.failing = 1
        project.resume(parallel(*(prompts := ["edit a; outage", "edit a"])), changed="redo")
        assert project.recording.status == "paused"
        project.resume(changed="redo")
        assert sorted(project.lines("a")) == ["a", *sorted(prompts)]
