"""What is recorded of files as people have them, and what is never touched, copied or written."""

import asyncio
import json
import os
import random
import shutil
import sqlite3
import stat
import time
import zlib
from contextlib import closing

import pytest

import flowtape
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal.recording import relinked
from flowtape._recorder.journal.stored import hash_of
from flowtape._recorder.reuse.doubts import FilesChanged
from flowtape._recorder.workspace import listing, tree
from flowtape._recorder.workspace.versions import LARGEST_KEPT
from tests.support.agents import eventually
from tests.support.file_agents import Project, git, parallel, sequence

ODD_NAMES = [b"new\nline", b"latin-\xe9", b"back\\slash", b"back\\xe9", b'"-q *', "名前".encode()]


@pytest.fixture
def project(cli):
    return Project(cli, ["a.txt", "src/b.txt"])


def run_doing(project, work, step="shell", **settings):
    """Run one call whose shell command, or edit tool, does this."""
    project.add_line = lambda *_: work()
    project.run(sequence(step), **settings)
    del project.add_line


def on_disk(folder, skipped=(".git", "flow.js")):
    """Return every file's bytes and executable bit, and every link's target."""
    paths = (p for p in folder.rglob("*") if not set(p.relative_to(folder).parts) & {*skipped})
    return {
        p: os.readlink(p) if p.is_symlink() else (p.read_bytes(), p.stat().st_mode & stat.S_IXUSR)
        for p in paths
        if p.is_symlink() or p.is_file()
    }


def assert_is_put_back(project, work, revert=None):
    before = on_disk(project.root)
    run_doing(project, work)
    after = on_disk(project.root)
    (revert or project.revert)()
    assert on_disk(project.root) == before != after
    assert project.resume() == [] and on_disk(project.root) == after


def all_that_is_stored(cli):
    stored = [path.read_bytes() for path in cli.store.rglob("*") if path.is_file()]
    packed = [path.read_bytes() for path in cli.store.glob("runs/*/files/*")]
    for path in cli.store.glob("projects/*/contents.db"):
        with closing(sqlite3.connect(path)) as database:
            packed += [row[0] for row in database.execute("SELECT packed FROM contents")]
    return b"\n".join([*stored, *map(zlib.decompress, packed)])


def program(path, mark):
    path.write_text(f"#!/bin/sh\necho \"$0\" >> '{mark}'\ncat\n")
    path.chmod(0o755)
    return path


class TestKindsOfFile:
    def test_binary_empty_and_removed(self, project):
        def work():
            (project.root / "image.png").write_bytes(random.Random(0).randbytes(70_000))
            (project.root / "a.txt").write_bytes(b"")
            shutil.rmtree(project.root / "src")

        assert_is_put_back(project, work)

    def test_a_file_and_a_folder_swap_places(self, project):
        def work():
            shutil.rmtree(project.root / "src")
            (project.root / "a.txt").unlink()
            project.write("src", "now a file")
            project.write("a.txt/inside", "now a folder")

        assert_is_put_back(project, work)

    def test_a_large_file_is_checked_but_not_copied(self, project, cli):
        large = project.root / "large.bin"
        run_doing(project, lambda: large.write_bytes(b"large" + bytes(LARGEST_KEPT)))
        assert project.resume() == [] and len(all_that_is_stored(cli)) < LARGEST_KEPT
        large.write_bytes(b"LARGE" + bytes(LARGEST_KEPT))
        with pytest.raises(FilesChanged, match=r"large\.bin changed"):
            project.resume()
        large.unlink()
        with pytest.raises(FilesChanged, match=r"large\.bin are gone, and were not kept"):
            project.resume()

    def test_line_endings_stay_as_they_are_and_no_filter_runs(self, project, cli):
        project.write(".gitattributes", "*.txt text=auto filter=mine\n")
        project.commit()
        git(project.root, "config", "core.autocrlf", "true")
        for way in ("clean", "smudge"):
            git(
                project.root,
                "config",
                f"filter.mine.{way}",
                program(cli.home / way, cli.home / "ran"),
            )
        file, mixed = project.root / "a.txt", b"\xef\xbb\xbfone\r\ntwo\nthree\r"
        assert_is_put_back(
            project, lambda: file.write_bytes(mixed), lambda: file.write_text("a.txt\n")
        )
        project.run(sequence("read src/b.txt"))
        (project.root / "src/b.txt").write_bytes(b"src/b.txt\r\n")
        assert project.resume() == ["read src/b.txt"] and not (cli.home / "ran").exists()

    def test_links_are_recorded_as_links(self, project, cli):
        (cli.home / "elsewhere").write_text("not the project's")

        def work():
            (project.root / "a.txt").unlink()
            links = {"a.txt": cli.home / "elsewhere", "home": cli.home, "loop": "loop", "none": "?"}
            for name, target in links.items():
                (project.root / name).symlink_to(target)

        assert_is_put_back(project, work)
        assert b"not the project's" not in all_that_is_stored(cli)

    def test_reading_a_link_depends_on_the_link_and_on_its_target(self, project):
        (link := project.root / "link").symlink_to("a.txt")
        project.run(sequence("read link"))
        project.add_line("a.txt")
        assert project.resume() == ["read link"]
        link.unlink()
        link.symlink_to("src/b.txt")
        assert project.resume() == ["read link"]

    def test_reading_through_a_linked_folder_depends_on_where_it_leads(self, project):
        project.write("other/b.txt", "another")
        (link := project.root / "current").symlink_to("src")
        project.run(sequence("read current/b.txt"))
        link.unlink()
        link.symlink_to("other")
        assert project.resume() == ["read current/b.txt"] and project.resume() == []

    def test_a_fixture_that_looks_like_flowtapes_output(self, project):
        project.write("[tracked].json", spans := '{"resourceSpans": []}\n')
        project.write("source.py", """MARK = '<meta name="generator" content="flowtape'""")
        git(project.root, "add", "*.json")
        script = f"echo >> [tracked].json; echo >> source.py; echo '{spans}' > new.json; echo done"
        run = flowtape.run(
            project.cli.script(f"return {sequence(script)}"), backend="command", command="sh"
        )
        changed = [each.path for each in flowtape.changes(run).files]
        assert changed == ["[tracked].json", "new.json", "source.py"]

    def test_the_executable_bit(self, project):
        assert_is_put_back(project, lambda: (project.root / "a.txt").chmod(0o755))

    def test_odd_names(self, project):
        paths = [project.root / os.fsdecode(name) for name in ODD_NAMES]
        assert_is_put_back(
            project, lambda: [each.write_text(str(n)) for n, each in enumerate(paths)]
        )
        for path in paths:
            path.write_text("by hand")
            with pytest.raises(FilesChanged):
                project.resume()
            assert project.resume(changed="keep") == [] and path.read_text() == "by hand"

    def test_a_pipe_is_not_waited_for(self, project):
        (project.root / "a.txt").unlink()
        os.mkfifo(project.root / "a.txt")
        project.run(sequence("read src/b.txt"))
        assert project.resume() == []

    @pytest.mark.parametrize("clock", ["this one", "one that ticks each second"])
    def test_an_edit_that_keeps_the_size_and_the_time(self, project, monkeypatch, clock):
        file, lstat, second = project.root / "a.txt", os.lstat, time.time_ns()

        def coarse(*arguments, **options):
            status = lstat(*arguments, **options)
            return os.stat_result(status, {"st_ctime_ns": second, "st_mtime_ns": second})

        if clock == "this one":
            # The file is then old enough for its version to be remembered.
            monkeypatch.setattr(tree, "CLOCK_NANOSECONDS", 0)
        else:
            monkeypatch.setattr(os, "lstat", coarse)
            second += 3600 * 10**9
        project.run(sequence("read a.txt"))
        before = file.stat()
        file.write_text("A.TXT\n")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert project.resume() == ["read a.txt"]


class TestKindsOfFolder:
    @pytest.mark.parametrize("kind", ["repository", "repository without commits", "submodule"])
    def test_a_repository_within(self, project, cli, kind):
        inner = cli.home / "library" if kind == "submodule" else project.root / "inner"
        git(cli.home, "init", "-q", inner)
        (inner / "code.txt").write_text("code\n")
        (inner / ".gitignore").write_text("*.log\n")
        if kind != "repository without commits":
            git(inner, "add", "-A")
            git(inner, "commit", "-qm", "A commit")
        if kind == "submodule":
            git(
                project.root, "-c", "protocol.file.allow=always", "submodule", "add", inner, "inner"
            )
            project.commit()
        file = project.root / "inner/code.txt"
        assert_is_put_back(
            project, lambda: file.write_text("edited"), lambda: file.write_text("code\n")
        )
        project.add_line("inner/build.log")
        assert project.resume() == []
        project.add_line("inner/new.txt")
        with pytest.raises(FilesChanged, match=r"inner/new\.txt changed"):
            project.resume()

    def test_a_tracked_file_counts_though_it_is_ignored_and_an_excluded_one_does_not(
        self, project, cli
    ):
        project.write(".git/info/exclude", "*.txt\n")
        project.write("mine.txt", "excluded words")
        project.run(sequence("edit src/b.txt", "read a.txt"))
        assert b"excluded words" not in all_that_is_stored(cli)
        project.add_line("a.txt")
        assert project.resume() == ["read a.txt"]

    @pytest.mark.parametrize("mark", ["none", "flowtape.toml", ".claude/settings.json"])
    def test_a_subfolder_as_the_working_folder(self, project, monkeypatch, mark):
        project.write(f"src/{mark}", "")
        project.commit()
        monkeypatch.chdir(project.root / "src")
        project.run(parallel("read ../a.txt", "edit b.txt"))
        assert project.recording.run.files.folder == str(project.root)
        project.revert()
        project.add_line("a.txt")
        assert project.resume() == ["read ../a.txt"]
        assert project.lines("src/b.txt") == ["src/b.txt", "edit b.txt"]

    def test_without_a_repository_files_are_checked_and_none_is_copied(self, cli):
        project = Project(cli, ["a.txt", "b.txt"], repository=False)
        project.write("diary.txt", "private words")
        project.run(parallel("read a.txt", "edit b.txt"))
        project.add_line("a.txt")
        assert project.resume() == ["read a.txt"]
        assert b"private words" not in all_that_is_stored(cli)
        project.write("b.txt", "b.txt\n")
        with pytest.raises(FilesChanged, match="were not kept"):
            project.resume()
        assert not (project.root / ".git").exists()

    def test_content_is_kept_once_the_folder_has_become_a_repository(self, cli, monkeypatch):
        monkeypatch.setattr(tree, "CLOCK_NANOSECONDS", 0)
        project = Project(cli, ["a"], repository=False)
        project.run(sequence("read a"))
        git(project.root, "init", "-q")
        project.run(sequence("edit a"))
        flowtape.undo(project.path)
        assert project.lines("a") == ["a"]

    @pytest.mark.parametrize("glob", ["dist", "dist/*.js", "../beside/**"])
    def test_inputs_reach_an_ignored_or_outside_folder_that_they_name(self, project, glob):
        folder = glob.removesuffix("/*.js").removesuffix("/**")
        project.write(".gitignore", "dist\n*.pyc\n")
        project.add_line(f"{folder}/old.js")
        project.run(script := f"await agent('unknown', {{ inputs: ['{glob}', 'src'] }})")
        project.add_line("src/cached.pyc")
        assert project.resume() == [] == project.run(script, cache=True)
        for name in ("old.js", "new.js"):
            project.add_line(f"{folder}/{name}")
            assert project.resume() == ["unknown"]
        shutil.rmtree(project.root / folder)
        assert project.resume() == ["unknown"]
        project.add_line(f"{folder}/newer.js")
        assert project.run(script, cache=True) == ["unknown"]

    def test_a_worktree_call_depends_on_what_it_listed_and_what_it_read_outside(self, project, cli):
        project.add_line(spec := cli.home / "spec.md")
        project.add_line("lib/old.py")
        project.commit()
        project.run(f"await agent('list lib; read {spec}', {{ isolation: 'worktree' }})")
        project.add_line("lib/old.py")
        project.commit()
        assert project.resume() == []
        project.add_line(spec)
        assert len(project.resume()) == 1
        project.add_line("lib/new.py")
        project.commit()
        assert len(project.resume(changed="redo")) == 1

    def test_in_too_large_a_folder_named_files_are_still_checked(self, cli, monkeypatch):
        monkeypatch.setattr(listing, "MOST_FILES_OUTSIDE_GIT", 2)
        project = Project(cli, ["a.txt", "b.txt", "c.txt"], repository=False)
        project.run(parallel("read a.txt", "read b.txt"))
        assert "too large to record" in project.notices
        project.add_line("a.txt")
        assert project.resume() == ["read a.txt"]


class TestWhatIsLeftAlone:
    SECRETS = (".env", "app/.env.production", "tls/site.key", "id_ed25519", "vault/denied.txt")

    def test_a_secret_is_checked_and_its_content_is_never_stored(self, project, cli):
        project.write(
            ".claude/settings.json", json.dumps({"permissions": {"deny": ["Read(./vault/**)"]}})
        )
        project.write(".env.example", "an ordinary file")
        for name in self.SECRETS:
            project.write(name, "hunter2")
        run_doing(project, lambda: [project.write(name, "hunter3") for name in self.SECRETS])
        project.write(".env", "hunter4")
        with pytest.raises(FilesChanged, match=r"\.env changed"):
            project.resume()
        project.resume(changed="keep")
        stored = all_that_is_stored(cli)
        assert b"hunter" not in stored and b"an ordinary file" in stored

    def test_a_secret_is_not_stored_by_way_of_a_linked_folder(self, project, cli):
        (cli.home / "keys").mkdir()
        (cli.home / "keys/b.txt").write_text("hunter2")
        shutil.rmtree(project.root / "src")
        (project.root / "src").symlink_to(cli.home / "keys")
        project.run(sequence("read a.txt"))
        assert b"hunter" not in all_that_is_stored(cli)

    def test_the_users_repository_is_not_written_and_none_of_its_programs_runs(self, project, cli):
        for hook in ("post-index-change", "reference-transaction", "post-checkout", "pre-auto-gc"):
            program(project.root / ".git/hooks" / hook, cli.home / "ran")
        git(
            project.root,
            "config",
            "core.fsmonitor",
            program(cli.home / "monitor", cli.home / "ran"),
        )
        git(project.root, "config", "core.untrackedCache", "true")
        # Git would now like to refresh the index.
        os.utime(project.root / "src/b.txt", (0, 0))

        def repository():
            times = {p: p.stat().st_ctime_ns for p in (project.root / ".git").rglob("*")}
            return on_disk(project.root / ".git", ()), times

        before = repository()
        project.run(script := sequence("edit a.txt", "shell new.txt", "unknown"))
        project.write("a.txt", "a.txt\n")
        assert project.resume() == []
        project.add_line("src/b.txt")
        assert len(project.resume(changed="redo")) == 2
        project.run(script, cache=True)
        assert repository() == before and not (cli.home / "ran").exists()

    def test_calls_that_cannot_see_files_take_no_snapshot(self, project, cli, api):
        summary = cli.run("return await agent('Hello')")
        resumed = cli("resume", "last", "--json").json
        assert "snapshot" not in {each["event"] for each in cli.events(resumed)}
        assert not (cli.store / "projects").exists() and not os.path.exists(
            f"{summary['path']}/files"
        )


def test_a_run_says_so_while_another_that_writes_shares_its_folder(project, cli):
    waiting = f"sh -c 'touch {cli.home}/started; exec sleep 300'"
    script = cli.script("await agent('Wait')", "../other.js")
    with cli.start("run", script, "--backend", "command", "--command", waiting) as other:
        eventually((cli.home / "started").exists)
        (other_id,) = os.listdir(cli.store / "runs")
        project.run(sequence("edit a.txt"))
        assert f"Run {other_id} may also be changing files" in project.notices
        other.kill()
    project.run(sequence("edit a.txt"))
    assert "may also" not in project.notices


def test_a_real_kill_leaves_half_made_edits_that_redo_takes_out_and_the_users_stay(project, cli):
    agent = cli.home / "agent"
    agent.write_text(
        "echo first >> a.txt; echo new >> new.txt; rm src/b.txt\n"
        "mkdir ~/started 2> /dev/null && sleep 300\necho second >> a.txt\n"
    )
    options = ("--backend", "command", "--command", f"sh {agent}")
    with cli.start("run", cli.script("await agent('Fix')"), *options) as process:
        eventually((cli.home / "started").exists)
        process.kill()
    eventually(lambda: any(cli.store.glob("runs/*/killed*")))
    # Files' times move in ticks, and the user's edit must fall in a later one.
    time.sleep(0.02)
    project.add_line("mine.txt")
    asked = cli("resume", "last", exit=2).stderr
    assert "a.txt, new.txt, src/b.txt may hold half-made edits of call 1" in asked
    assert "mine.txt" not in asked and project.lines("a.txt") == ["a.txt", "first"]
    assert cli("resume", "last", "--changed", "redo", "--json").json["calls"]["live"] == 1
    assert project.tree() == {
        "a.txt": b"a.txt\nfirst\nsecond\n",
        "new.txt": b"new\n",
        "mine.txt": b"by hand\n",
    }


class TestARunFromElsewhere:
    def sent(self, project, cli, path="new.txt"):
        """Return a run outside the store whose one call made a file, and now claims this path."""
        project.run(sequence("edit new.txt"))
        project.revert()
        folder = shutil.move(project.path, cli.home / "sent")
        journal, lines = folder / "journal.jsonl", []
        for line in journal.read_bytes().splitlines():
            line = line.replace(b'"new.txt"', json.dumps(path).encode())
            lines.append(relinked(line, hash_of(lines[-1])) if lines else line)
        journal.write_bytes(b"\n".join([*lines, b""]))
        return folder

    @pytest.mark.parametrize("answer", [None, "keep", "redo"])
    def test_it_writes_nothing_without_trust(self, project, cli, answer):
        folder, before = self.sent(project, cli), on_disk(project.root)
        project._step = lambda *_: asyncio.sleep(0)
        if answer == "redo":
            assert len(project.resume(run=folder, changed=answer)) == 1
        else:
            with pytest.raises(InputError, match="recorded elsewhere"):
                project.resume(run=folder, changed=answer)
        assert on_disk(project.root) == before

    def test_with_trust_its_edits_are_put_back(self, project, cli):
        assert project.resume(run=self.sent(project, cli), changed="keep", trust=True) == []
        assert project.lines("new.txt") == ["edit new.txt"]

    @pytest.mark.parametrize(
        "path",
        ["../out", "src/../../out", "HOME/out", "link/out", ".git/hooks/out", "src/.GIT/out"],
    )
    def test_even_with_trust_it_writes_only_to_the_folders_files(self, project, cli, path):
        (project.root / "link").symlink_to(cli.home)
        project.commit()
        folder = self.sent(project, cli, path.replace("HOME", str(cli.home)))
        project.resume(run=folder, changed="keep", trust=True)
        assert not project.asked
        assert not [*cli.project.parent.rglob("out")]
