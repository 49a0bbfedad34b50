"""What the reports know of a call's files, and what `rm` removes along with a run."""

import json
import os
import pty
import shutil
from functools import partial
from pathlib import Path

import pytest

import flowtape
from flowtape._recorder import backends
from flowtape._recorder.journal import events as ev
from tests.support.file_agents import Project, git, sequence
from tests.support.journals import EPOCH, Journal

GOLDEN = Path(__file__).parents[1] / "golden/format-1"
IN_WORKTREES = (
    "await parallel(['edit a', 'edit b; fail'].map(p => () => agent(p, {isolation: 'worktree'})))"
)


@pytest.fixture
def project(cli):
    return Project(cli, ["a", "b", "src/c"])


def attributes_of_spans(cli):
    flowtape.export("last", otlp_file=(file := cli.home / "spans"), force=True)
    text = file.read_text()
    file.unlink()
    batches = (
        each for line in text.splitlines() for each in json.loads(line).get("resourceSpans", ())
    )
    spans = (span for each in batches for scope in each["scopeSpans"] for span in scope["spans"])
    return text, [{a["key"]: a["value"].popitem()[1] for a in span["attributes"]} for span in spans]


def test_a_call_says_what_it_read_depends_on_and_changed(project, cli):
    declared = "await agent('read a', {inputs: ['src/*']})"
    project.run(f"[{sequence('read a; list src; edit b', 'unknown; fetch')}, {declared}]")
    first, second, third = (call.files for call in flowtape.load("last").calls)
    assert (first.read, first.depends_on.files, first.depends_on.listed) == (
        ["a"],
        ["a", "b"],
        ["src"],
    )
    assert first.changed == [flowtape.ChangedFile("b", "changed", [1])]
    assert second.depends_on.whole_tree == "unknown" and second.depends_on.network
    assert (third.read, third.depends_on.files, third.depends_on.declared) == (["a"], [], ["src/*"])

    text = cli("show", "last", 1).stdout
    assert "read\n  a\n\ndepends on\n  the names below src\n  the files that it read\n  b\n" in text
    assert "changed\n  changed  b\n" in text
    text = cli("show", "last").stdout
    assert "1 file changed: flowtape changes wf_" in text and "changed  b  (call 1)" in text
    assert "not checked" not in text
    assert cli("show", "last", 1, "--json").json["files"]["read"] == ["a"]
    assert (
        '"changed":[{"path":"b"'
        in Path(flowtape.view("last", cli.home / "p.html").path).read_text()
    )


def test_a_call_says_why_its_earlier_result_was_stale_or_kept(project, cli):
    project.run(sequence("read a", "search src"))
    project.add_line("a")
    project.add_line("src/c")
    project.resume(changed="keep")
    stale, kept = (call.check for call in flowtape.load("last").calls)
    assert (stale.decision, stale.paths, kept.decision) == ("stale", ("a",), "kept")
    assert "was not used: a changed" in cli("show", "last", 1).stdout


def test_the_cache_says_what_it_would_save_and_where_a_result_came_from(project, cli):
    project.run(sequence("read a"))
    first = project.path.name
    project.run(sequence("read a"))
    assert (
        "--cache could have saved up to 1 call (100 tokens, $0.2500)" in cli("show", "last").stdout
    )
    assert json.loads((project.path / "run.json").read_text())["cacheable"]["calls"] == 1
    project.run(sequence("read a"), cache=True)
    run = flowtape.load("last")
    assert run.cacheable is None and run.calls[0].cached.run_id != run.run_id != first
    assert f"from call 1 of {run.calls[0].cached.run_id}" in cli("show", "last", 1).stdout


def test_older_runs_and_imports_are_marked(cli):
    assert "files not checked" in cli("show", GOLDEN).stdout
    assert "files not checked" in cli("diff", GOLDEN, GOLDEN).stdout
    assert "Files not checked" in Path(flowtape.view(GOLDEN).path).read_text()
    shutil.copytree(
        Path(__file__).parents[1] / "replay/claude/recordings/parallel", cli.home / ".claude"
    )
    run = flowtape.load(flowtape.import_runs().runs[0].run_id)
    assert not run.files_checked and not run.calls[0].files_checked and run.calls[0].files is None


def test_diff_names_what_was_read_and_edited_differently(project, cli):
    def run():
        project.run(sequence("read a", "edit b"))
        return project.path

    first = run()
    project.revert()
    assert flowtape.diff(first, run()).identical
    # The second edit of b gives other content, though the call's result is the same.
    assert flowtape.diff(first, run()).files == ["b"]
    project.add_line("a")
    text = cli("diff", first, run(), exit=1).stdout
    assert "[read a] read other content of a;" in text and "[edit b] edited differently: b" in text


def test_spans_count_files_and_never_name_them(project, cli):
    project.run(sequence("read src/c; edit src/new; edit b"))
    text, spans = attributes_of_spans(cli)
    call = next(each for each in spans if "workflow.files.read" in each)
    assert (call["workflow.files.read"], call["workflow.files.changed"]) == ("1", "2")
    assert "src/" not in text
    flowtape.undo("last")
    assert attributes_of_spans(cli)[1] == spans


def test_a_very_long_log_line_is_clipped_only_in_the_display(cli):
    script = cli.script("log('x'.repeat(1e6) + '\\nend'); log('y\\n'.repeat(1e6))")
    done = cli("run", script, "--backend", "dry", "--json")
    assert len(done.stderr) < 100_000 and done.stderr.count("has the rest") == 2
    assert done.json["logs"][0].endswith("x\nend")


class TestRemoving:
    @pytest.fixture
    def trees(self, project):
        project.failing = 1
        project.run(IN_WORKTREES)
        return [Path(each.path) for each in flowtape.load("last").worktrees]

    def test_kept_worktrees_are_listed_and_an_abandoned_one_is_marked(self, project, trees, cli):
        saved = json.loads((project.path / "run.json").read_text())["worktrees"]
        assert [(each["call"], each["abandoned"]) for each in saved] == [(1, False), (2, True)]
        assert "worktree kept, abandoned [edit b; fail]" in cli("show", "last").stdout
        project.resume(rerun=["1"])
        assert [each.abandoned for each in flowtape.load("last").worktrees] == [
            True,
            True,
            False,
            False,
        ]

    def test_worktrees_stay_without_a_terminal(self, trees, cli):
        assert f"kept worktree {trees[0]}" in cli("rm", "last", input="y\ny\n").stderr
        assert all(each.is_dir() for each in trees)

    def test_a_terminal_is_asked_about_them(self, project, trees, cli):
        ours, theirs = pty.openpty()
        os.write(ours, b"y\ny\n")
        assert "Also remove 2 kept worktrees" in cli("rm", "last", stdin=theirs).stderr
        os.close(ours)
        os.close(theirs)
        assert not any(each.exists() for each in trees)
        assert git(project.root, "branch").split() == ["*", "main"]

    def test_a_fork_leaves_its_parents_worktrees_and_snapshots(self, project, trees, cli):
        parent = project.path
        project.resume(fork=True)
        flowtape.remove(project.path, worktrees=True)
        assert sorted((cli.store / "worktrees").iterdir()) == trees
        project.revert()
        (project.root / "b").unlink()
        assert flowtape.checkout(parent, 1, cli.home / "copy").missing == []
        flowtape.remove(parent, worktrees=True)
        assert not [*(cli.store / "worktrees").iterdir(), *(cli.store / "projects").iterdir()]

    def test_a_journal_does_not_choose_what_is_removed(self, project, cli):
        yours = cli.store / "worktrees/wf_hand-1-2"
        git(project.root, "worktree", "add", "-q", "-b", "feature", yours)
        git(project.root, "worktree", "add", "-q", "-b", "flowtape/wf_hand-1-1", cli.home / "other")
        journal = Journal(cwd=project.root)
        for path, branch in [(cli.home / "other", "flowtape/wf_hand-1-1"), (yours, "feature")]:
            tree = {"path": str(path), "branch": branch, "base": "0", "at": EPOCH}
            journal.add(ev.WorktreeChanged(call=journal.call("w"), state="kept", **tree))
        journal.end().save(cli)
        cli("rm", "--yes", "--worktrees", "wf_hand")
        assert yours.is_dir() and (cli.home / "other").is_dir()
        assert len(git(project.root, "branch").splitlines()) == 3

    def test_only_the_runs_own_sessions_are_removed(self, cli, monkeypatch):
        removed = []
        module = f"{backends.__name__}.programs.claude.remove_session"
        monkeypatch.setattr(module, lambda id, _: removed.append(id))
        for name in ("own", "copied"):
            journal = Journal(f"wf_{name}")
            journal.add(ev.SessionStarted(call=journal.call("cut off"), id=name, at=EPOCH))
            if name == "copied":
                journal.add(ev.Noted(code="copied-in", message="", at=EPOCH))
            journal.save(cli)
        flowtape.remove("wf_own", "wf_copied")
        assert removed == ["own"]


def test_the_cache_takes_only_the_same_functions_results(cli):
    def run(function):
        backend = flowtape.Function(function, sealed=True)
        return flowtape.run(cli.script("return agent('Hello')"), backend=backend, cache=True)

    assert run(lambda task: "one").calls.live == 1
    assert run(lambda task: "two").result == "two"
    assert run(lambda task: "one").calls.reused == 1
    assert [run(partial(lambda word, task: word, each)).result for each in "ab"] == ["a", "b"]


def test_a_plan_prints_its_question_line_by_line(project, cli):
    project.run(sequence("unknown"))
    project.add_line("a")
    assert "\n--changed keep keeps" in cli("resume", "last", "--plan").stdout
