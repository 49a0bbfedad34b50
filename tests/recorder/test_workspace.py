"""What a resume pays for, asks and writes after files have changed."""

import re
import shutil
import time
from pathlib import Path

import pytest

import flowtape
from flowtape._recorder.reuse.doubts import FilesChanged
from tests.support.file_agents import Project, git, parallel, sequence

FILES = [f"src/f{n}.py" for n in range(1, 13)]


@pytest.fixture
def project(cli):
    return Project(cli, [*FILES, "README.md"])


def question(project, *arguments, **options):
    """Return what a resume asks, having checked that it asks before it runs or writes anything."""
    journal, tree = (project.path / "journal.jsonl").read_bytes(), project.tree()
    with pytest.raises(FilesChanged) as asked:
        project.resume(*arguments, **options)
    assert not project.asked and project.tree() == tree
    assert (project.path / "journal.jsonl").read_bytes() == journal
    assert "--changed keep" in str(asked.value) and "--changed redo" in str(asked.value)
    return str(asked.value)


def stopped_after_7(project, verb):
    prompts = [f"{'stop;' * (n == 7)}{verb} {path}" for n, path in enumerate(FILES)]
    project.ending = "interrupt"
    assert len(project.run(sequence(*prompts))) == 8
    return prompts


class TestReaders:
    @pytest.mark.parametrize("how", ["resume", "cache"])
    def test_12_reviews_pay_for_the_one_file_that_was_edited(self, project, how):
        script = parallel(*(f"list src; read {path}" for path in FILES))
        project.run(script)
        project.add_line("src/f3.py", "a bug")
        live = project.resume() if how == "resume" else project.run(script, cache=True)
        assert live == ["list src; read src/f3.py"] and "a bug" in project.latest.result[2]
        assert flowtape.load(project.path).calls.reused == 11
        assert project.resume() == [] and flowtape.replay(project.path).identical

    def test_the_reason_names_the_file_in_the_plan_and_in_the_audit(self, project):
        project.run(parallel(*(f"read {path}" for path in FILES[:4])))
        project.add_line("src/f3.py")
        planned = flowtape.plan(project.path).decisions[2]
        project.resume()
        for decision in (planned, flowtape.audit(project.path).calls[6]):
            assert decision.why == "src/f3.py changed since call 3 read it"
            assert (decision.reason, decision.paid_twice) == ("file-changed", False)

    @pytest.mark.parametrize("look", ["search .", "unknown"])
    @pytest.mark.parametrize(("answer", "live"), [("keep", 0), ("redo", 12), ("cache", 12)])
    def test_12_that_saw_everything_are_asked_about(self, project, look, answer, live):
        script = parallel(*(f"{look}; read {path}" for path in FILES))
        project.run(script)
        project.add_line("README.md")
        assert re.search(r"README.md changed.*calls 1, 2, .*\$3.00\)", question(project), re.DOTALL)
        again = (
            project.run(script, cache=True) if answer == "cache" else project.resume(changed=answer)
        )
        assert len(again) == live
        assert project.resume() == []

    def test_the_cost_includes_stale_calls_that_come_later(self, project):
        project.run(sequence("unknown; say 1", "unknown; say 2", "unknown; say 3"))
        project.add_line("README.md")
        assert "calls 1, 2, 3 again" in question(project)

    def test_a_kept_result_is_asked_about_again_after_another_change(self, project):
        project.run(sequence("unknown"))
        for _ in range(2):
            project.add_line("README.md")
            question(project)
            assert project.resume(changed="keep") == []

    def test_a_listing_is_stale_only_when_names_change(self, project):
        project.run(sequence("list src"))
        project.add_line("src/f1.py")
        project.add_line("other.py")
        assert project.resume() == []
        project.add_line("src/new.py")
        assert "src/new.py changed since call 1 listed its folder" in question(project)

    def test_declared_inputs_replace_the_whole_tree(self, project):
        project.run("await agent('unknown', { inputs: ['src/f1?.py', 'docs'] })")
        project.add_line("src/f1.py")
        assert project.resume() == []
        for path in ("src/f12.py", "docs/a/b.md"):
            project.add_line(path)
            assert project.resume() == ["unknown"]

    def test_instruction_files_count_without_being_read(self, project):
        project.run(sequence("read src/f1.py"))
        project.add_line("docs/CLAUDE.md")
        assert project.resume() == []
        project.add_line("src/CLAUDE.md")
        assert "src/CLAUDE.md" in question(project)

    def test_a_change_while_the_call_ran_counts_though_it_ended_on_the_new_version(self, project):
        step = project._step

        async def with_the_user_typing(verb, *rest):
            if verb == "wait":
                project.add_line("README.md")
            return await step(verb, *rest)

        project._step = with_the_user_typing
        project.run(sequence("read README.md; wait"))
        project._step = step
        assert len(project.resume()) == 1 and project.resume() == []

    def test_a_file_that_is_absent_ignored_or_elsewhere_counts_once_it_is_named(self, project, cli):
        project.write(".gitignore", "*.log\n")
        project.add_line("old.log")
        project.add_line(outside := cli.home / "notes.txt")
        project.run(
            parallel("read new.py", "read old.log", "read new.log", f"read {outside}", "unknown")
        )
        for path in ("old.log", "new.log", outside):
            project.add_line(path)
            project.add_line("unnamed.log")
            assert project.resume() == [f"read {path}"]
        project.add_line("new.py")
        assert project.resume(changed="keep") == ["read new.py"]

    def test_flowtapes_own_files_are_no_part_of_the_tree(self, project):
        project.run(sequence("unknown"))
        flowtape.view(project.path, "page.html")
        flowtape.export(project.path, otlp_file="spans.jsonl")
        shutil.copy(project.path / "run.json", project.root)
        project.write("flowtape.toml", "concurrency = 2")
        assert project.resume(sequence("unknown", "say more")) == ["say more"]

    def test_reuse_content_checks_no_file(self, project):
        project.run(sequence("read README.md", "edit src/f1.py"))
        project.revert()
        project.add_line("README.md")
        assert project.resume(reuse="content") == [] and project.lines("src/f1.py") == ["src/f1.py"]


class TestCutOff:
    REVIEW, FIX, TEST = "read src/f1.py", "edit src/f1.py; stop; edit src/f2.py", "unknown"

    def test_killed_in_the_test(self, project):
        project.ending = "kill"
        project.run(sequence(self.REVIEW, "edit src/f1.py", "unknown; stop"))
        assert project.resume() == ["unknown; stop"]

    @pytest.mark.parametrize("sessions", [True, False])
    @pytest.mark.parametrize("ending", ["kill", "interrupt"])
    def test_cut_off_during_the_fix_each_edit_is_made_once(self, project, sessions, ending):
        project.ending, project.keeps_sessions = ending, sessions
        project.run(sequence(self.REVIEW, self.FIX, self.TEST))
        assert project.resume() == [self.FIX, self.TEST]
        assert project.lines("src/f1.py")[1:] == project.lines("src/f2.py")[1:] == [self.FIX]
        assert project.steps_taken["edit src/f1.py"] == (1 if sessions else 2)
        assert not project.sessions
        project.revert()
        assert project.resume() == [] and project.lines("src/f1.py")[1:] == [self.FIX]

    @pytest.mark.parametrize(("answer", "edits"), [("redo", 1), ("keep", 2)])
    def test_what_a_shell_had_half_done_is_asked_about(self, project, answer, edits):
        project.ending = "kill"
        project.run(sequence(self.REVIEW, "shell src/f1.py; stop", self.TEST))
        assert "src/f1.py may hold half-made edits of call 2" in question(project)
        assert len(project.resume(changed=answer)) == 2
        assert len(project.lines("src/f1.py")) == 1 + edits

    def test_with_no_sign_of_when_it_was_killed_the_edit_counts_as_outside(self, project):
        project.ending = "power cut"
        project.run(sequence(self.REVIEW, "shell src/f1.py; stop", self.TEST))
        assert len(project.resume()) == 3

    def test_an_edit_after_the_kill_is_the_users(self, project):
        project.ending = "kill"
        project.run(sequence("shell src/f1.py; stop"))
        project.add_line("README.md")
        project.resume(changed="redo")
        assert project.lines("README.md")[1:] == ["by hand"]

    @pytest.mark.parametrize(
        ("change", "why"),
        [
            ({"rerun": ["1"]}, "--rerun"),
            ({"model": "other"}, "model"),
            ({"permission_mode": "bypassPermissions"}, "permissions"),
            ({}, "README.md changed"),
        ],
    )
    def test_a_conversation_goes_on_only_if_nothing_has_changed(self, project, change, why):
        project.ending, project.keeps_sessions = "interrupt", True
        project.run(sequence(prompt := f"read README.md; {self.FIX}"))
        if not change:
            project.add_line("README.md")
        project.resume(**change)
        assert re.search(f"starts afresh: .*{why}", project.notices)
        assert project.steps_taken["edit src/f1.py"] == 2 and project.lines("src/f1.py")[1:] == [
            prompt
        ]
        assert not project.sessions

    def test_a_conversation_that_is_gone_starts_afresh_without_its_edits(self, project):
        project.ending, project.keeps_sessions = "kill", True
        project.run(sequence(self.FIX))
        project.sessions.clear()
        project.resume()
        assert "conversation is gone" in project.notices and project.lines("src/f1.py")[1:] == [
            self.FIX
        ]

    def test_a_fork_branches_the_conversation_and_leaves_the_parents(self, project):
        project.ending, project.keeps_sessions = "kill", True
        project.run(sequence(self.FIX))
        before = {id: list(steps) for id, steps in project.sessions.items()}
        project.resume(fork=True)
        assert project.sessions == before and project.steps_taken["edit src/f1.py"] == 1

    @pytest.mark.parametrize("sessions", [True, False])
    def test_a_retry_never_doubles_an_edit(self, project, sessions):
        project.keeps_sessions, project.failing = sessions, 2
        assert len(project.run(sequence(prompt := "edit src/f1.py; outage"))) == 3
        assert project.lines("src/f1.py")[1:] == [prompt]

    def test_a_failed_call_runs_again_without_its_edits(self, project):
        project.failing = 1
        project.run(sequence(prompt := "edit src/f1.py; fail"))
        assert project.resume() == [prompt] and project.lines("src/f1.py")[1:] == [prompt]

    def test_a_cap_stops_an_agent_between_requests_and_a_resume_goes_on(self, project):
        project.keeps_sessions = True
        project.run(sequence(prompt := "edit src/f1.py; say 1; say 2; say 3; say 4"), max_cost=0.4)
        run = flowtape.load(project.path)
        assert (run.status, run.usage.cost_usd, run.calls.failed) == ("paused", 0.5, 0)
        project.resume(max_cost=9)
        assert flowtape.load(project.path).usage.cost_usd == 1.25
        assert project.lines("src/f1.py")[1:] == [prompt]


class TestWriters:
    def test_a_hand_fix_in_a_file_that_none_read_costs_nothing(self, project):
        stopped_after_7(project, "edit")
        project.add_line("README.md")
        assert len(project.resume()) == 5

    @pytest.mark.parametrize(("answer", "live"), [("keep", 5), ("redo", 9)])
    def test_a_hand_fix_in_step_4s_file(self, project, answer, live):
        prompts = stopped_after_7(project, "edit")
        project.add_line("src/f4.py")
        assert "src/f4.py changed since call 4 edited it" in question(project)
        assert len(project.resume(changed=answer)) == live
        assert "by hand" in project.lines("src/f4.py")
        for path, prompt in zip(FILES, prompts, strict=True):
            assert path == "src/f4.py" or project.lines(path)[1:] == [prompt]
        assert project.resume() == []

    @pytest.mark.parametrize(("answer", "live"), [("keep", 5), ("redo", 12)])
    def test_any_hand_fix_when_steps_run_unknown_commands(self, project, answer, live):
        prompts = stopped_after_7(project, "shell")
        project.add_line("README.md")
        question(project)
        assert len(project.resume(changed=answer)) == live
        assert [project.lines(path)[1:] for path in FILES] == [[each] for each in prompts]

    @pytest.mark.parametrize("verb", ["edit", "shell"])
    @pytest.mark.parametrize("shape", [parallel, sequence])
    def test_reverted_edits_are_put_back(self, project, verb, shape):
        project.run(shape(*(f"wait; {verb} {path}" for path in [*FILES[:5], FILES[0], "new/file"])))
        edited = project.tree()
        project.revert()
        reverted = project.tree()
        assert project.resume(plan=True) == [] and "new/file" in project.notices
        assert project.tree() == reverted
        assert project.resume() == [] and project.tree() == edited

    def test_they_are_put_back_in_a_fresh_checkout_without_the_projects_store(self, project, cli):
        project.run(sequence("read README.md", "edit src/f1.py"))
        git(project.root, "clone", "-q", ".", clone := cli.home / "clone")
        shutil.rmtree(cli.store / "projects")
        assert project.resume(cwd=clone) == []
        assert (clone / "src/f1.py").read_text() == (project.root / "src/f1.py").read_text()

    @pytest.mark.parametrize(
        ("verb", "answer", "live"), [("edit", None, 1), ("shell", "keep", 1), ("shell", "redo", 12)]
    )
    def test_reverted_and_one_of_12_prompts_edited(self, project, verb, answer, live):
        prompts = [f"wait; {verb} {path}; wait" for path in FILES]
        project.run(parallel(*prompts))
        project.revert()
        prompts[3] += "; say more"
        if answer:
            assert "an edit of call 4" in question(project, parallel(*prompts))
        assert len(project.resume(parallel(*prompts), changed=answer)) == live
        if answer != "keep":
            assert [project.lines(path)[1:] for path in FILES] == [[each] for each in prompts]

    def test_committing_the_edits_costs_a_resume_nothing(self, project):
        project.run(script := sequence("unknown", "edit src/f1.py", "unknown; say 2"))
        project.commit()
        assert project.resume() == []
        assert "unknown; say 2" in project.run(script, cache=True)

    def test_another_history_is_a_change_to_the_whole_tree(self, project):
        project.run(parallel("unknown", "read README.md"))
        git(project.root, "commit", "-q", "--amend", "-m", "Another")
        assert "git's HEAD changed" in question(project)
        assert project.resume(changed="redo") == ["unknown"]

    @pytest.mark.parametrize("why", ["another branch", "narrower"])
    def test_putting_back_is_asked_about_where_it_may_surprise(self, project, why):
        project.run(sequence("edit src/f1.py"))
        project.revert()
        options = {"permission_mode": "plan"} if why == "narrower" else {}
        if not options:
            git(project.root, "checkout", "-q", "-b", "other")
        assert why in question(project, **options)
        assert (
            project.resume(changed="keep", **options) == [] and len(project.lines("src/f1.py")) == 2
        )

    def test_a_question_that_arises_later_pauses_the_run(self, project):
        project.run(sequence("say first", "unknown"))
        project.add_line("README.md")
        assert project.resume(sequence("say changed", "unknown")) == ["say changed"]
        assert (
            project.recording.status == "paused"
            and "--changed" in project.latest.ended.error.message
        )
        question(project)
        assert project.resume(changed="keep") == [] and project.recording.status == "completed"


class TestCache:
    @pytest.mark.parametrize("step", ["fetch", "shell"])
    def test_the_network_and_shell_writers_are_never_cached_but_are_resumed(self, project, step):
        script = parallel(*(f"{step} {path}" for path in FILES))
        project.run(script)
        assert project.resume() == []
        project.revert()
        assert len(project.run(script, cache=True)) == 12

    def test_each_result_serves_once(self, project):
        project.run(parallel(*["read README.md"] * 3))
        assert len(project.run(parallel(*["read README.md"] * 5), cache=True)) == 2
        assert len(project.run(parallel(*["read README.md"] * 6), cache=True)) == 1

    def test_edits_are_applied_and_the_new_journal_stands_alone(self, project, cli):
        project.run(script := sequence("edit src/f1.py", "read src/f1.py"))
        first, edited, result = project.path, project.tree(), project.latest.result
        for _ in range(2):
            project.revert()
            assert project.run(script, cache=True) == []
            assert (project.tree(), project.latest.result) == (edited, result)
            flowtape.remove(first)
            first = project.path
        run = flowtape.load(first)
        assert (run.calls.reused, run.calls.live, run.usage.cost_usd) == (2, 0, 0)
        assert flowtape.audit(run).ok and flowtape.replay(run).identical
        assert cli("usage", run.run_id, "--json").json["total"]["saved_cost_usd"] == 0.5
        project.revert()
        assert project.resume() == [] and project.tree() == edited

    @pytest.mark.parametrize("change", [{"model": "other"}, {"permission_mode": "plan"}])
    def test_another_setup_takes_nothing(self, project, change):
        project.run(script := sequence("read README.md"))
        assert len(project.run(script, cache=True, **change)) == 1

    def test_rerun_asks_again(self, project):
        project.run(script := sequence("read README.md"))
        project.run(script)
        assert len(project.resume(cache=True, rerun=["1"])) == 1

    def test_without_the_flag_the_summary_says_what_it_could_have_saved(
        self, project, cli, monkeypatch
    ):
        project.run(script := parallel("read README.md", "read src/f1.py", "fetch"))
        # No other run's journal is read for that.
        monkeypatch.delattr("flowtape._recorder.engine.files.cache.read")
        project.run(script, model="other")
        assert project.latest.ended.cacheable is None
        assert len(project.run(script)) == 3
        assert re.search(
            r"--cache could have saved up to 2 calls.*\$0.50", cli("show", project.path).stdout
        )


class TestFinishedCallsThatRunAgain:
    @pytest.fixture
    def project(self, cli):
        return Project(cli, ["a", "b"])

    @pytest.mark.parametrize("how", ["edit", "rerun"])
    def test_they_and_later_calls_start_without_their_old_edits(self, project, how):
        project.run(sequence("edit b", first := "edit a", last := "edit a; edit new"))
        if how == "edit":
            live = project.resume(sequence("edit b", first := "edit a; wait", last))
        else:
            live = project.resume(rerun=["2"])
        assert live == [first, last] and "takes out" in project.notices
        assert (project.lines("a"), project.lines("new")) == (["a", first, last], [last])
        assert project.lines("b") == ["b", "edit b"] and project.resume() == []

    def test_later_results_that_are_reused_get_their_edits_back(self, project):
        writers = parallel("edit a; wait; unknown", "edit b; wait; unknown")
        project.run(f"[await agent('read a'), {writers}]")
        tree = project.tree()
        assert project.resume(f"[await agent('read a; wait'), {writers}]") == ["read a; wait"]
        assert "edit a" not in project.latest.result[0]
        assert project.tree() == tree and project.resume() == []

    def test_a_result_that_saw_the_old_edits_is_not_reused_without_them(self, project):
        project.run(sequence("edit a", "read a"))
        assert project.resume(sequence("say no", "read a")) == ["say no", "read a"]
        assert project.lines("a") == ["a"]

    def test_a_removed_call_that_a_reused_one_built_on_keeps_its_edits(self, project):
        project.run(sequence("edit a", "read a"))
        assert project.resume(sequence("read a", "read b")) == ["read b"]
        assert project.lines("a") == ["a", "edit a"] and "built on it" in project.notices

    @pytest.mark.parametrize(("answer", "copies"), [(None, 2), ("redo", 1)])
    @pytest.mark.parametrize("doubt", ["a command", "committed", "mixed"])
    def test_where_that_is_not_certain_it_takes_redo(self, project, doubt, answer, copies):
        prompt = "shell a" if doubt == "a command" else "edit a"
        project.run(parallel(prompt, *["wait; " * 20 + "edit a"] * (doubt == "mixed")))
        if doubt == "committed":
            project.commit()
        project.resume(rerun=["1"], changed=answer)
        assert answer or (doubt in project.notices and "--changed redo" in project.notices)
        assert project.lines("a").count(prompt) == copies and project.resume() == []

    def test_edits_stay_if_the_backend_could_not_make_them_again(self, project):
        project.run(sequence("edit a"))
        no_tools = flowtape.Function(lambda _: "Done.", sealed=True)
        assert flowtape.resume(project.path, rerun=["1"], backend=no_tools).result == ["Done."]
        assert project.lines("a") == ["a", "edit a"]

    def test_a_file_that_the_user_changed_since_is_left_alone(self, project):
        project.run(sequence("edit a"))
        project.add_line("a")
        project.resume(sequence("edit a; wait"))
        assert project.lines("a")[:3] == ["a", "edit a", "by hand"]
        assert "a has old edits of call 1" in project.notices


class TestWorktrees:
    CALL = "await agent('read README.md; edit src/f1.py', { isolation: 'worktree' })"

    def test_its_base_is_compared_with_head_and_not_with_the_disk(self, project):
        project.run(self.CALL)
        project.add_line("src/f2.py")
        project.commit()
        project.add_line("README.md")
        assert project.resume() == []
        project.commit()
        assert len(project.resume()) == 1

    def test_merging_its_edits_costs_nothing(self, project):
        project.run(self.CALL)
        shutil.copy(f"{project.latest.calls[0].worktree.path}/src/f1.py", project.root / "src")
        project.commit()
        assert project.resume() == []

    def cut_off(self, project, ending, prompt):
        project.ending, project.keeps_sessions = ending, True
        project.run(f"await agent('{prompt}', {{ isolation: 'worktree' }})")
        return Path(project.latest.calls[0].worktree.path)

    @pytest.mark.parametrize("ending", ["kill", "interrupt"])
    def test_a_call_that_was_cut_off_goes_on_in_its_own(self, project, ending):
        prompt = "shell src/f1.py; edit new.py; stop; edit src/f1.py"
        folder = self.cut_off(project, ending, prompt)
        assert not flowtape.load(project.path).worktrees[0].abandoned
        project.ending = ending
        project.resume()
        project.resume()
        assert set(project.steps_taken.values()) == {1} and not project.sessions
        (kept,) = flowtape.load(project.path).worktrees
        assert (kept.path, kept.abandoned) == (str(folder), False)

        shutil.rmtree(folder)
        assert project.resume() == [] and (folder / "new.py").exists()
        changes = project.cli("changes", project.path)
        assert changes.stdout.count(f"+{prompt}") == 3 and "Left out" not in changes.stderr
        project.cli("apply", project.path)
        assert project.lines("src/f1.py")[1:] == [prompt] * 2
        assert project.lines("new.py") == [prompt]
        flowtape.remove(project.path, worktrees=True)
        assert not folder.exists()

    def test_one_that_had_only_read_goes_on_in_the_same_place(self, project):
        folder = self.cut_off(project, "interrupt", "read README.md; stop; edit new.py")
        assert not folder.exists()
        project.resume()
        assert project.steps_taken["read README.md"] == 1 and (folder / "new.py").exists()

    def test_a_lost_conversation_starts_there_without_its_edits(self, project):
        folder = self.cut_off(project, "kill", prompt := "shell new.py; stop")
        project.sessions.clear()
        project.resume()
        assert (folder / "new.py").read_text() == f"{prompt}\n"

    @pytest.mark.parametrize(
        ("ending", "change", "why"),
        [
            ("interrupt", "by hand", "its worktree has changed"),
            ("kill", "by hand", "its worktree has changed"),
            ("power cut", None, "its worktree has changed"),
            ("interrupt", "fork", "the run that was forked"),
            ("interrupt", "commit", "README.md changed"),
        ],
    )
    def test_one_that_is_not_as_it_was_left_is_not_touched(self, project, ending, change, why):
        folder = self.cut_off(project, ending, "read README.md; edit new.py; stop; edit last.py")
        time.sleep(0.02)  # Files' times move in ticks.
        if change == "by hand":
            project.add_line("src/f9.py", root=folder)
        elif change == "commit":
            project.add_line("README.md")
            project.commit()
        project.resume(fork=change == "fork")
        assert why in project.notices and not (folder / "last.py").exists()
        assert project.steps_taken["edit new.py"] == 2

    def test_a_lost_one_is_made_again(self, project):
        project.run(self.CALL)
        shutil.rmtree(folder := project.latest.calls[0].worktree.path)
        assert project.resume() == [] and "edit src/f1.py" in git(folder, "diff")
        assert project.lines("src/f1.py") == ["src/f1.py"]
