"""`changes`, `apply`, `undo` and `checkout`, on real folders and with the real git."""

import os
import pty
import shutil
import subprocess
from random import Random

import pytest

import flowtape
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.storage.writer import Writer
from flowtape._recorder.workspace.contents import RunContents
from flowtape._recorder.workspace.versions import LARGEST_KEPT, version_of
from tests.support.file_agents import Project, git, parallel, sequence
from tests.support.journals import EPOCH, Journal

TEXT = "".join(f"line {number}\n" for number in range(1, 21))
ODD_NAMES = [
    "sp ace",
    'quo"te',
    "back\\slash",
    "new\nline",
    "tab\t",
    "日本語",
    "-dash",
    "caf\udce9",
]


def state(root):
    """Every file's kind and bytes."""
    paths = (p for p in root.rglob("*") if ".git" not in p.parts and p.name != "flow.js")
    return {
        str(p.relative_to(root)): os.readlink(p)
        if p.is_symlink()
        else (p.read_bytes(), os.access(p, os.X_OK))
        for p in paths
        if p.is_symlink() or p.is_file()
    }


def shell(*prompts, worktree=False):
    """Run calls one after another. Each prompt is a shell script, which its agent executes."""
    options = ", {isolation: 'worktree'}" * worktree
    script = os.path.abspath("flow.js")
    with open(script, "w") as file:
        file.write("export const meta = { name: 'test', description: 'A test' }\n")
        file.write(f"for (const each of args) await agent(each{options})")
    prompts = [f"set -e\n{each}\necho done" for each in prompts]
    return flowtape.run(script, prompts, backend="command", command="sh", retries=0)


def replace(name, old, new):
    return f"sed 's/^{old}$/{new}/' {name} > .new; cat .new > {name}; rm .new"


def by_hand(project, name, old, new):
    project.write(name, (project.root / name).read_text().replace(f"{old}\n", f"{new}\n"))


def git_apply(folder, patch, *options):
    subprocess.run(["git", "-C", folder, "apply", *options], input=patch, check=True)


def listed(files):
    return [(each.path, each.status, each.calls) for each in files]


@pytest.fixture
def project(cli):
    for name in ("a", "b"):
        cli.write(name, TEXT)
    return Project(cli)


@pytest.fixture
def awkward(cli):
    """A run that did to files all that people do to them, and the folder before and after it."""
    root = cli.project
    for name in [*ODD_NAMES, "gone", "becomes-folder", "becomes-link", "folder/only", "script"]:
        cli.write(name, "old\n")
    cli.write(".gitattributes", "*.txt -text\n")
    (root / "image").write_bytes(bytes(range(256)))
    (root / "dos.txt").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
    (root / "latin").write_bytes(b"caf\xe9")
    (root / "link").symlink_to("gone")
    project = Project(cli)
    cli.write("nested/inner", "old\n")
    git(root / "nested", "init", "-q")
    before = state(root)
    run = shell(
        r"""for name in sp* quo* back* new* tab* 日* ./-dash caf* nested/inner; do
              echo new >> "$name"; done
            printf '\0\1' >> image; printf 'three\r\n' >> dos.txt; printf '!' >> latin
            chmod +x script; rm gone link becomes-*; rm -r folder; echo file > folder; : > empty
            ln -s image link; ln -s /nowhere becomes-link
            mkdir becomes-folder; printf '\0' > becomes-folder/added"""
    )
    assert run.ok and len(run.calls[0].result) < 9
    return project, run, before, state(root)


def test_git_applies_the_patch_of_any_file(awkward, cli):
    project, run, before, after = awkward
    # Settings of the user's that change what git's own patches say.
    (cli.home / ".gitconfig").write_text(
        "[diff]\nnoprefix=true\nexternal=false\n[color]\nui=always"
    )
    with open(patch := cli.home / "patch", "wb") as file:
        cli("changes", run.run_id, stdout=file)
    assert patch.read_bytes() == flowtape.changes(run, 1).patch
    flowtape.undo(run)
    assert state(project.root) == before
    git_apply(project.root, patch.read_bytes())
    assert state(project.root) == after


def test_apply_undo_and_checkout_give_any_file_exactly(awkward, tmp_path):
    project, run, before, after = awkward
    repository = {p: p.read_bytes() for p in (project.root / ".git").rglob("*") if p.is_file()}
    for action, expected in [(flowtape.undo, before), (flowtape.apply, after)] * 2:
        assert action(run).files and state(project.root) == expected
        assert not action(run).files and state(project.root) == expected
    assert flowtape.checkout(run, 1, tmp_path / "new/copy").missing == []
    assert state(tmp_path / "new/copy") == after
    assert {p: p.read_bytes() for p in repository} == repository


def test_each_call_has_its_own_files(project, cli):
    project.run(sequence("edit a; edit new", "read a", "edit a"))
    assert cli("changes", "last", "--json").json == {
        "files": [
            {"path": "a", "status": "changed", "calls": [1, 3]},
            {"path": "new", "status": "added", "calls": [1]},
        ]
    }
    assert cli("changes", "last", 3, "--stat").stdout.split()[4:] == [
        "changed",
        "a",
        "+1",
        "-0",
        "3",
    ]
    nothing = cli("changes", "last", 2)
    assert (nothing.stdout, nothing.stderr) == ("", "No file was changed.\n")


def test_a_terminal_gets_no_control_codes(project, cli):
    shell(r"printf '\033]0;title\007\n' > a; printf '\0' > binary")
    ours, theirs = pty.openpty()
    cli("changes", "last", stdout=theirs)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        shown = terminal.read(9999)
    assert rb"+\x1b]0;title\x07" in shown and b"\x1b" not in shown and b"Binary file" in shown
    assert "+\x1b]0;title\x07" in cli("changes", "last").stdout


def test_overlapping_shell_writers_are_named_together(project, cli):
    project.run(parallel("shell a; wait", "shell b; wait"))
    assert "one of calls 1, 2, which overlapped: a, b" in cli("changes", "last", 1).stderr
    assert "one of calls 1, 2" in flowtape.undo("last", 2).warnings[0]


def test_your_changes_to_other_lines_are_kept(project, cli):
    run = shell(replace("a", "line 3", "first"), replace("a", "first", "second"))
    by_hand(project, "a", "line 18", "mine")
    yours = TEXT.replace("line 18", "mine")
    assert "merged with other changes" in cli("undo", run.run_id, 2).stdout
    assert project.lines("a")[2] == "first"
    for action, line in [("apply", "second"), ("undo", "line 3"), ("apply", "second")]:
        for _ in range(2):
            getattr(flowtape, action)(run)
            assert (project.root / "a").read_text() == yours.replace("line 3", line)


def test_applying_twice_among_repeated_lines_adds_the_edit_once(cli):
    cli.write("a", "x\n" * 3 + "y\n" + "x\n" * 3)
    project = Project(cli)
    run = shell("echo x >> a", worktree=True)
    project.write("a", "x\n" * 6)
    flowtape.apply(run)
    assert not flowtape.apply(run).files and project.lines("a") == ["x"] * 7


def test_a_conflict_writes_nothing_and_names_the_files(project, cli):
    run = shell(f"{replace('a', 'line 3', 'theirs')}; echo more >> b; echo new > c")
    by_hand(project, "a", "theirs", "mine")
    project.add_line("c")
    before = state(project.root)
    done = cli("undo", run.run_id, "--json", exit=1)
    assert "by you or by another call: a, c." in done.stderr
    assert done.json["conflicts"][0] == {"path": "a", "reason": "changed"}
    with pytest.raises(flowtape.EditConflict):
        flowtape.apply(run)
    assert state(project.root) == before and flowtape.load(run).head == run.head


def test_ctrl_c_between_two_files_leaves_all_as_they_were(project, monkeypatch):
    run = shell("echo more | tee -a a b; echo new > c")
    edited, move = state(project.root), os.replace

    def interrupted(draft, place):
        move(draft, place)
        if os.fsdecode(place).endswith("/b"):
            monkeypatch.setattr(os, "replace", move)
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        flowtape.undo(run)
    assert state(project.root) == edited


def test_one_call_is_taken_out_from_under_a_later_one(project):
    run = shell(replace("a", "line 3", "first"), replace("a", "line 15", "second"))
    flowtape.undo(run, 1)
    assert (project.root / "a").read_text() == TEXT.replace("line 15", "second")


def test_the_patch_leaves_out_what_you_changed_between_two_calls(project):
    by_hand(project, "a", "line 20", "line 20\n\n\n\n")
    project.commit()
    project.run(sequence("edit a"))
    by_hand(project, "a", "line 2", "mine")
    project.resume(sequence("edit a", "edit a; say again"), changed="keep")
    patch = flowtape.changes("last").patch
    assert b"mine" not in patch and b"+edit a\n+edit a; say again\n" in patch
    flowtape.undo("last")
    assert "mine" in project.lines("a") and "edit a" not in project.lines("a")


def test_it_is_journalled_and_a_resume_asks_before_putting_back(project, cli):
    project.run(sequence("edit a"))
    cli.write("sub/keep", "")
    cli("undo", "last", cwd=cli.project / "sub")
    assert project.lines("a") == TEXT.splitlines()
    summary = cli("show", "last", "--json").json
    assert cli.events(summary)[-1]["action"] == "undo"
    assert flowtape.audit("last").ok and flowtape.replay("last").identical
    with pytest.raises(flowtape.InputError, match="`flowtape undo` took them out"):
        project.resume()
    flowtape.apply("last")
    assert project.resume() == []


def test_a_killed_run_can_be_undone_and_a_live_one_cannot(project, cli):
    project.ending = "kill"
    project.run(sequence("edit a", "stop"))
    with Writer(project.path):
        assert "still running" in cli("undo", "last", exit=2).stderr
    done = flowtape.undo("last")
    assert (
        listed(done.files) == [("a", "changed", [1])] and "Call 2 is running or" in done.warnings[0]
    )
    assert '"interrupted"' in (project.path / "run.json").read_text()


@pytest.mark.parametrize("then", ["undo", "resume"])
def test_a_killed_calls_last_edits_are_found_without_a_resume(project, then):
    project.ending = "kill"
    project.run(sequence(prompt := "shell a; stop"))
    # All that a kill leaves is older than the watchdog's mark, and your own change is newer.
    project.add_line("b")
    assert listed(flowtape.changes("last").files) == [("a", "changed", [1])]
    assert flowtape.audit("last").ok and flowtape.load("last").status == "interrupted"
    if then == "undo":
        flowtape.undo("last")
        assert project.lines("a") == TEXT.splitlines()
    project.resume(changed="redo")
    assert project.lines("a")[20:] == [prompt] and project.lines("b")[20:] == ["by hand"]


def test_the_question_after_an_undo_covers_every_call_that_the_answer_does(project):
    project.run(sequence("edit a", "edit b", "read c"))
    flowtape.undo("last")
    with pytest.raises(flowtape.FilesChanged) as asked:
        project.resume()
    for words in ("b no longer has", "puts the missing edits back", "calls 1, 2 again", "1 later"):
        assert words in str(asked.value)
    assert len(project.resume(changed="redo")) == 3


def test_an_undo_that_was_taken_back_is_not_asked_about(project):
    project.run(sequence("edit a"))
    flowtape.undo("last")
    flowtape.apply("last")
    project.revert()
    assert project.resume() == [] and project.lines("a")[20:] == ["edit a"]


def test_applying_a_worktrees_edits_costs_a_resume_nothing(project):
    project.run("await agent('read b; edit a', { isolation: 'worktree' })")
    flowtape.apply("last")
    assert project.resume() == []
    project.commit()
    assert project.resume() == [] and project.lines("a")[20:] == ["read b; edit a"]


def test_an_agents_commit_stays_and_a_note_says_so(project):
    run = shell("echo more >> a; git -c user.name=A -c user.email=a@example.com commit -qam Agent")
    assert "Call 1 may have moved HEAD" in flowtape.undo(run).warnings[0]
    assert project.lines("a") == TEXT.splitlines() and "Agent" in git(project.root, "log")


@pytest.mark.parametrize("seed", range(4))
def test_after_any_attempts_the_edits_span_the_commit_and_the_folder(project, seed):
    random = Random(seed)

    def body():
        steps = [f"{verb} {name}" for verb in ("edit", "shell") for name in ("a", "b", "new")]
        prompts = [f"{each}; outage; stop" for each in random.sample(steps, 3)]
        project.ending = random.choice([None, None, "interrupt"])
        project.failing, project.keeps_sessions = random.randrange(2), seed % 2
        return random.choice([sequence, parallel])(*prompts)

    before = state(project.root)
    project.run(body(), changed="redo")
    for _ in range(3):
        if random.randrange(2):
            project.revert()
        project.resume(body(), changed=random.choice(["keep", "redo"]))
    after, patch = state(project.root), flowtape.changes("last").patch
    flowtape.undo("last")
    assert state(project.root) == before
    git_apply(project.root, patch, "--allow-empty")
    assert state(project.root) == after and not flowtape.apply("last").files


class TestSeveralAttempts:
    def check(self, project, *added):
        """The patch and `undo` both span just these lines, from the commit to the folder."""
        found = flowtape.changes("last")
        assert project.lines("a")[20:] == list(added)
        assert (
            found.patch.decode().partition("@@")[2] == git(project.root, "diff").partition("@@")[2]
        )
        flowtape.undo("last")
        assert not git(project.root, "diff")
        return found

    def test_edits_that_were_put_back_count_once(self, project):
        project.run(sequence("edit a"))
        project.revert()
        project.resume(sequence("read b", "edit a"), changed="keep")
        assert listed(self.check(project, "edit a").files) == [("a", "changed", [2])]

    def test_edits_that_you_reverted_before_another_call_did_the_work_do_not_count(self, project):
        project.run(sequence("edit a; edit b"))
        project.revert()
        project.resume(sequence("edit a; say better"))
        assert len(self.check(project, "edit a; say better").files) == 1
        assert b"+edit a; edit b" in flowtape.changes("last", attempt=1).patch

    def test_nor_do_they_if_you_changed_other_lines_too(self, project):
        project.run(sequence("edit a"))
        project.revert()
        by_hand(project, "a", "line 2", "mine")
        project.commit()
        project.resume(sequence("edit a; say better"))
        self.check(project, "edit a; say better")

    def test_edits_that_a_replaced_call_left_on_disk_count(self, project):
        project.run(sequence("edit a"))
        project.resume(sequence("edit a; say better"), reuse="content")
        found = self.check(project, "edit a", "edit a; say better")
        assert "call 1 of attempt 1" in found.warnings[0]

    def test_a_try_that_started_afresh_does_not_count(self, project):
        project.failing = 1
        project.run(sequence("edit a; outage"))
        assert flowtape.changes("last", 1).patch == flowtape.changes("last").patch
        self.check(project, "edit a; outage")

    def test_a_continued_call_has_the_edits_of_both_its_parts(self, project):
        project.keeps_sessions, project.ending = True, "interrupt"
        project.run(sequence("edit a; stop; edit b"))
        project.resume()
        assert [each.path for each in flowtape.changes("last", 1).files] == ["a", "b"]


class TestWorktrees:
    def test_their_edits_are_merged_into_the_folder_and_into_one_patch(self, project, tmp_path):
        run = shell(replace("a", "line 3", "one"), replace("a", "line 15", "two"), worktree=True)
        both = TEXT.replace("line 3", "one").replace("line 15", "two")
        git_apply(project.root, flowtape.changes(run).patch)
        assert (project.root / "a").read_text() == both
        project.revert()
        assert listed(flowtape.apply(run).files) == [("a", "changed", [1, 2])]
        assert (project.root / "a").read_text() == both
        flowtape.checkout(run, 2, tmp_path / "two")
        assert (tmp_path / "two/a").read_text() == TEXT.replace("line 15", "two")

    def test_of_rivals_one_must_be_chosen(self, project):
        run = shell(replace("a", "line 3", "one"), replace("a", "line 3", "two"), worktree=True)
        found = flowtape.changes(run)
        assert b"+one" in found.patch and b"+two" in found.patch
        assert "calls 1, 2 conflict" in found.warnings[0]
        with pytest.raises(flowtape.EditConflict):
            flowtape.apply(run)
        flowtape.apply(run, 1)
        flowtape.undo(run)
        assert not git(project.root, "diff")

    def test_an_abandoned_one_counts_only_by_name(self, project):
        run = shell("echo good >> a", "echo half >> b; exit 1", worktree=True)
        done = flowtape.apply(run)
        assert listed(done.files) == [("a", "changed", [1])] and "call 2" in done.warnings[0]
        assert listed(flowtape.apply(run, 2).files) == [("b", "changed", [2])]


class TestContentThatIsNotKept:
    def test_large_and_secret_files_are_named_and_never_overwritten(self, project, cli, tmp_path):
        run = shell(f"head -c {LARGEST_KEPT + 1} /dev/zero > large; echo KEY=1 > .env; echo >> a")
        found = flowtape.changes(run)
        assert len(found.files) == 3 and list(found.lines) == ["a"]
        assert "is not kept: .env, large" in found.warnings[0]
        assert flowtape.checkout(run, 1, tmp_path / "copy").missing == [".env", "large"]
        assert ".env, large" in cli("checkout", run.run_id, 1, tmp_path / "part", exit=1).stderr
        assert (tmp_path / "part/a").exists()
        assert "--skip-unkept" in cli("undo", run.run_id, exit=1).stderr
        assert flowtape.undo(run, skip_unkept=True).skipped == [".env", "large"]
        assert not git(project.root, "diff") and (project.root / "large").exists()

    def test_ignored_and_outside_files_stand_in_the_way_of_nothing(self, project, tmp_path):
        project.write(".gitignore", "build\n")
        edit_both = f"edit build; edit {tmp_path}/outside"
        project.run(sequence(f"{edit_both}; edit a", edit_both))
        assert "outside, build" in flowtape.changes("last", 1).warnings[0]
        assert len(flowtape.changes("last").warnings) == 2
        done = flowtape.undo("last")
        assert done.skipped == [f"{tmp_path}/outside", "build"] and len(done.files) == 1

    def test_outside_a_repository_there_are_only_names(self, cli, tmp_path):
        Project(cli, ["a", "b"], repository=False).run(sequence("edit a"))
        found = flowtape.changes("last")
        assert listed(found.files) == [("a", "changed", [1])] and not found.patch
        assert "outside a git repository" in found.warnings[0]
        with pytest.raises(flowtape.EditConflict):
            flowtape.undo("last")
        assert flowtape.checkout("last", 1, tmp_path / "copy").missing == []

    def test_a_run_without_snapshots_does_not_pass_for_one_that_changed_nothing(self, cli):
        journal = Journal()
        journal.answer(journal.call("writer", tools="unknown"))
        journal.end().save(cli)
        for command in (["changes"], ["undo"], ["checkout", 1, "new"]):
            assert "files not checked" in cli(command[0], "wf_hand", *command[1:], exit=2).stderr


def test_checkout_has_each_calls_files_and_overwrites_nothing(project, cli, tmp_path):
    project.run(sequence("edit a", "edit a; edit new"))
    project.resume()
    project.revert()
    assert cli("checkout", "last", 1, tmp_path / "one", "--json").json["files"] == 2
    assert state(tmp_path / "one").keys() == {"a", "b"}
    assert (tmp_path / "one/a").read_text() == f"{TEXT}edit a\n"
    assert "exists already" in cli("checkout", "last", 2, tmp_path / "one", exit=2).stderr


class TestRunsFromElsewhere:
    def test_they_write_only_with_trust_even_once_copied_in(self, project, cli, tmp_path):
        project.run(sequence("edit a"))
        after, moved = state(project.root), shutil.move(project.path, tmp_path / "moved")
        shutil.rmtree(cli.store)
        journal = (moved / "journal.jsonl").read_bytes()
        project.revert()
        assert "--trust" in cli("apply", moved, exit=2).stderr
        assert "--trust" in cli("checkout", moved, 1, "new", exit=2).stderr
        assert not git(project.root, "diff") and not (project.root / "new").exists()
        flowtape.checkout(moved, 1, tmp_path / "copy", trust=True)
        flowtape.apply(moved, trust=True)
        assert state(project.root) == state(tmp_path / "copy") == after
        assert (moved / "journal.jsonl").read_bytes() == journal
        project.resume(run=moved)
        with pytest.raises(flowtape.InputError, match="--trust"):
            flowtape.undo("last")

    @pytest.mark.parametrize(
        "path",
        [
            *("../outside/x", "a/../../outside/x", r"\x2e\x2e/outside/x", "{outside}/x", "nul\0"),
            *(".git/hooks/x", ".GIT/hooks/x", "sub/.git/config", "", "yours/x", "theirs/x"),
        ],
    )
    def test_no_path_leads_beyond_the_folder(self, project, cli, tmp_path, path):
        (outside := tmp_path / "outside").mkdir()
        (project.root / "yours").symlink_to(outside)
        path, contents = path.format(outside=outside), RunContents(tmp_path / "theirs")
        files = {"theirs": ("l", bytes(outside)), path: ("x", b"text\n")}
        made = {name: version_of(*file) for name, file in files.items()}
        for _, content in files.values():
            contents.put(content)
        journal = Journal()
        journal.add(ev.SnapshotTaken(folder="/", scope="content", tree=contents.put(b"{}"), at=0))
        call = journal.call("writer", tools="unknown")
        changes = [ev.Change(path=name, new=new, calls=(call,)) for name, new in made.items()]
        journal.add(ev.SnapshotTaken(changes=tuple(changes), at=EPOCH))
        journal.answer(call)
        run = journal.end().save(cli, tmp_path / "theirs")
        before = set(project.root.rglob("*"))

        assert flowtape.changes(run).files
        assert flowtape.checkout(run, 1, tmp_path / "copy", trust=True).files <= 1 + (
            path == "yours/x"
        )
        if path.startswith("/"):
            assert flowtape.apply(run, trust=True).skipped == [path]
        else:
            with pytest.raises(flowtape.EditConflict, match="cannot be written"):
                flowtape.apply(run, trust=True)
            assert set(project.root.rglob("*")) == before
        assert not any(outside.iterdir())


def test_a_patch_that_is_made_in_groups_is_the_same(project, monkeypatch):
    run = shell("rm a; mkdir a; echo 1 > a/z; echo 2 > a.b; echo 3 > a0; echo 4 >> b; echo 5 > é")
    at_once = flowtape.changes(run)
    monkeypatch.setattr("flowtape.operations.edits.changes.GROUP_BYTES", 1)
    assert flowtape.changes(run) == at_once
    assert len(at_once.lines) == 6
