"""An edit is the agent's alone only if its tool's own account explains the whole change."""

import subprocess
import sys
from pathlib import Path

import pytest

import flowtape
from flowtape._recorder.backends.programs.claude.tools import claims_in
from flowtape._recorder.backends.programs.rewrites import Patched, Replaced, Rewrites, Written
from flowtape._recorder.workspace.versions import version_of
from tests.support.file_agents import Project, sequence

MOMENTS = {
    "before its read": "user a; read a; edit a",
    "between its read and its edit": "read a; user a; edit a",
    "between two edits": "edit a; wait; user a; edit a",
    "just after its edit": "race a",
}
at_any_moment = pytest.mark.parametrize("prompt", MOMENTS.values(), ids=MOMENTS)


@pytest.fixture
def project(cli):
    return Project(cli, ["a", "b"])


class TestAnEditByTheUserDuringTheCall:
    @at_any_moment
    def test_it_outlasts_a_rerun(self, project, prompt):
        project.run(sequence(prompt))
        project.is_typing = False
        assert project.resume() == []
        assert project.resume(rerun=["1"]) == [prompt]
        assert "by hand" in project.lines("a") and "while the agent worked" in project.notices

    @pytest.mark.parametrize("ending", ["kill", "interrupt", "outage"])
    def test_it_outlasts_a_restart_which_asks_nothing(self, project, ending):
        project.ending, project.failing = (None, 1) if ending == "outage" else (ending, 0)
        project.run(sequence(prompt := "user a; edit a; edit b; stop; outage"))
        project.resume()
        assert project.recording.status == "completed"
        assert project.lines("a").count("by hand") == 2 and project.lines("b") == ["b", prompt]

    def test_undo_refuses_changes_warns_and_the_cache_has_nothing(self, project):
        project.run(script := sequence(prompt := "user a; edit a"))
        with pytest.raises(flowtape.EditConflict) as refusal:
            flowtape.undo(project.path)
        assert refusal.value.conflicts == {"a": "mixed"} and "by hand" in project.lines("a")
        assert "while the agent worked: a." in flowtape.changes(project.path).warnings[0]
        project.revert()
        assert project.run(script, cache=True) == [prompt]


def test_the_command_that_a_refused_undo_names_works_from_a_subfolder(cli, project):
    project.run(sequence("edit b", "user a; edit a"))
    with pytest.raises(flowtape.EditConflict) as refusal:
        flowtape.undo("last", 2)
    (folder := project.root / "sub").mkdir()
    env = cli.env | {"PATH": f"{Path(sys.executable).parent}:{cli.env['PATH']}"}
    command = str(refusal.value).rpartition("agents': ")[2]
    subprocess.run(command, shell=True, cwd=folder, env=env, check=True)
    assert (project.lines("a"), project.lines("b")) == (["a"], ["b", "edit b"])


def test_undo_names_the_files_that_a_command_changed_and_apply_brings_them_back(project):
    project.run(sequence("edit b", "shell a; user a"))
    (warning,) = flowtape.undo(project.path).warnings
    assert warning.endswith("taken out too: a.") and "by hand" not in project.lines("a")
    assert not flowtape.apply(project.path).warnings and "by hand" in project.lines("a")


def test_an_earlier_releases_edits_are_not_proven_and_can_still_be_undone(project, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Rewrites, "add", lambda *_: None)
        project.run(sequence("edit a"))
    project.resume(rerun=["1"])
    assert project.lines("a") == ["a", "edit a", "edit a"] and "--changed redo" in project.notices
    flowtape.undo(project.path)
    assert project.lines("a") == ["a"]


def test_an_edit_is_proven_although_the_agent_also_ran_a_command(project):
    project.write(".gitignore", "build")
    project.run(sequence(prompt := "shell build; edit a"))
    project.resume(rerun=["1"])
    assert project.lines("a") == ["a", prompt]


def test_a_snapshot_of_a_half_written_file_costs_no_proof(project):
    async def in_two_parts(verb, name, task, reporter):
        def record(tool):
            if tool.state == "done":
                (path := project.root / name).write_text((whole := path.read_text())[:1])
                snapshots = reporter._files._snapshots
                found = snapshots.tree.scan_only([name])
                snapshots.keep_content(found)
                snapshots.journal(found, snapshots.authors.attribute(found.changes))
                path.write_text(whole)
            reporter.record(tool)

        return await step(verb, name, task, type("Reporter", (), {"record": staticmethod(record)}))

    step, project._step = project._step, in_two_parts
    project.run(sequence("edit a"))
    assert len(project.recording.run.files.steps["a"]) == 2
    project.resume(rerun=["1"])
    assert project.lines("a") == ["a", "edit a"]


class TestAResumeThatStartsNoCall:
    @pytest.mark.parametrize(
        ("cap", "how"), [({"max_agents": 1}, "edit"), ({"max_cost": 0.1}, "rerun")]
    )
    def test_it_leaves_the_old_edits_for_the_resume_that_does(self, project, cap, how):
        project.run(sequence(prompt := "edit a"))
        prompt += "; wait" * (how == "edit")
        assert project.resume(sequence(prompt), rerun=["1"] * (how == "rerun"), **cap) == []
        assert project.recording.status == "paused" and project.lines("a") == ["a", "edit a"]
        assert project.resume(**dict.fromkeys(cap, 1000)) == [prompt]
        assert project.lines("a") == ["a", prompt]

    @pytest.mark.parametrize(
        "first",
        [
            "agent('Go?', {backend: 'human'})",
            "agent('true', {backend: 'exec'})",
            "agent('edit b', {agentType: 'Explore'})",
        ],
    )
    def test_nor_does_one_that_waits_for_the_user(self, project, first):
        project.run(sequence("edit a"))
        assert project.resume(f"[await {first}, await agent('edit a; wait')]") == []
        assert project.recording.status == "paused" and project.lines("a") == ["a", "edit a"]

    def test_nor_does_a_redo(self, project):
        project.run(sequence(prompt := "read b; edit a"))
        project.add_line("b")
        assert project.resume(changed="redo", max_agents=1) == []
        assert project.lines("a") == ["a", prompt]
        assert project.resume(changed="redo", max_agents=9) == [prompt]
        assert project.lines("a") == ["a", prompt]


BOM = "\ufeff"
(CLAUDES_EDIT,) = claims_in({"file_path": "f", "old_string": "b", "new_string": "B\nC"})
HUNK = {"oldStart": 1, "newStart": 1, "lines": [" a", "-“b”", "+“c”"]}
*_, CURLED = claims_in({"oldString": "“b”", "newString": '"c"', "structuredPatch": [HUNK]})
NO_END = "\\ No newline at end of file\n"


@pytest.mark.parametrize(
    ("old", "claim", "new"),
    [
        ("a\n\tb\n", CLAUDES_EDIT, "a\n\tB\nC\n"),
        ("a\r\nb\r\n", CLAUDES_EDIT, "a\r\nB\r\nC\r\n"),
        (f"{BOM}a\nb", CLAUDES_EDIT, f"{BOM}a\nB\nC"),
        ("a\n“b”\n", CURLED, "a\n“c”\n"),
        ("b b", Replaced("b", "c"), "c c"),
        ("a\r\nb\r\n", Replaced("a\nb\n", "a\nB\n"), "a\r\nB\r\n"),
        ("x\r\n", Replaced("x\r\n", "n\n"), "n\r\n"),
        (None, Replaced("", "n\n"), "n\n"),
        (None, Written("n\n"), "n\n"),
        ("g\n", Replaced("g\n", ""), None),
        ("a\r\nb\r\n", Patched("@@ -1,2 +1,2 @@\n a\r\n-b\r\n+B\r\n"), "a\r\nB\r\n"),
        ("\ta\n \n\tb\n", Patched("@@ -1,3 +1,3 @@\n a\n \n-b\n+B\n"), "\ta\n \n\tB\n"),
        ("a\nc", Patched(f"@@ -1,2 +1,2 @@\n a\n-c\n{NO_END}+c\n"), "a\nc\n"),
        ("a\nb\nc\n", Patched("@@ -0,0 +1 @@\n+0\n@@ -3 +4,2 @@\n-c\n+C\n+D\n"), "0\na\nb\nC\nD\n"),
    ],
)
@pytest.mark.parametrize("look", ["in time", "too late"])
def test_what_clients_report_leads_to_the_bytes_that_they_write(tmp_path, old, claim, new, look):
    path, text = tmp_path / "f", old if look == "in time" else new
    if text is not None:
        path.write_bytes(text.encode())
    versions = tuple(
        None if each is None else version_of("f", each.encode()) for each in (old, new)
    )
    assert versions in Rewrites().add([(str(path), claim)])


def test_a_file_that_is_written_whole_is_rewritten_only_from_what_it_held(tmp_path):
    (path := tmp_path / "f").write_text("a\nby hand\n")
    rewrites = Rewrites().add([(str(path), Written("A\nby hand\n"))])
    assert rewrites == ((version_of("f", b"a\nby hand\n"), version_of("f", b"A\nby hand\n")),)
