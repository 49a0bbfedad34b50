import asyncio
import shutil
import subprocess
from pathlib import Path

import pytest

from flowtape._recorder.journal.storage.reader import read
from flowtape._recorder.workspace.worktrees import WorktreeError, recreate, remove, worktree

COMMIT = "git -c user.name=t -c user.email=t@example.com commit -q --allow-empty -m c"
STASH = "git -c user.name=t -c user.email=t@example.com stash -q"


def sh(folder, command):
    return subprocess.check_output(command, shell=True, cwd=folder, text=True).strip()


@pytest.fixture
def repo(cli):
    cli.write("sub/file", "old")
    cli.write(".gitignore", "*.out")
    sh(cli.project, f"git init -q && git add . && {COMMIT}")
    return cli.project


async def work(repo, command, name="tree", start=""):
    events = []
    async with worktree(
        repo / start, repo.with_name(name.split("/")[-1]), name, 1, events.append
    ) as cwd:
        output = sh(cwd, command)
    return output, events


def branches(repo):
    return len(sh(repo, "git branch").splitlines())


def test_a_worktree_starts_at_head_and_is_removed_if_unchanged(repo):
    sh(repo, f"git checkout -q -b feature && {COMMIT} && echo uncommitted > sub/file")
    output, events = asyncio.run(work(repo, "cat file", start="sub"))
    assert output == "old"
    assert [event.state for event in events] == ["created", "removed"]
    assert events[0].base == sh(repo, "git rev-parse HEAD")
    assert not repo.with_name("tree").exists()
    assert branches(repo) == 2


@pytest.mark.parametrize(
    "change",
    [
        "echo new > sub/file",
        "git config status.showUntrackedFiles no && touch new",
        "touch ignored.out",
        COMMIT,
        f"git checkout -q --detach && {COMMIT} && git checkout -q tree",
        "rm .git",
        "git update-index --assume-unchanged sub/file && echo new > sub/file",
        "git update-index --skip-worktree sub/file && echo new > sub/file",
        "echo new > sub/file && git add . && echo old | tr -d '\\n' > sub/file",
        "git init -q sub",
        f"echo new > sub/file && {STASH}",
        f"git checkout -q -b other && touch new && {STASH} -u -m later",
    ],
)
def test_a_changed_worktree_is_kept_and_the_checkout_untouched(repo, change):
    before = sh(repo, "git rev-parse HEAD; git status --porcelain --ignored -uall")
    _, events = asyncio.run(work(repo, change))
    assert [event.state for event in events] == ["created", "kept"]
    assert (repo.with_name("tree") / "sub/file").exists()
    assert sh(repo, "git rev-parse HEAD; git status --porcelain --ignored -uall") == before


def test_sixteen_at_once(repo):
    async def all_at_once():
        calls = (work(repo, "touch x" if n % 2 else "true", f"tree{n}") for n in range(16))
        return await asyncio.gather(*calls)

    endings = [events[-1].state for _, events in asyncio.run(all_at_once())]
    assert endings == ["removed", "kept"] * 8
    assert branches(repo) == 9


@pytest.mark.parametrize("delay", [0, 0.01, 0.3])
def test_cancellation_at_any_point_leaves_nothing(repo, delay):
    events = []

    async def wait():
        async with worktree(repo, repo.with_name("tree"), "tree", 1, events.append):
            await asyncio.sleep(60)

    async def cancel_again_and_again():
        task = asyncio.create_task(wait())
        await asyncio.sleep(delay)
        while task.cancel():
            await asyncio.sleep(0.002)
        assert task.cancelled()

    asyncio.run(cancel_again_and_again())
    assert [event.state for event in events] in ([], ["created", "removed"])
    assert not repo.with_name("tree").exists()
    assert branches(repo) == 1


@pytest.mark.parametrize("setup", ["true", "git init -q"])
def test_without_a_commit_there_is_no_worktree(cli, setup):
    sh(cli.project, setup)
    with pytest.raises(WorktreeError, match="needs a git repository with a commit"):
        asyncio.run(work(cli.project, "true"))


def test_a_script_gets_a_worktree_for_each_isolated_call(cli, repo):
    body = "return await agent('echo new > sub/file; pwd', {isolation: 'worktree'})"
    run = cli.run(body, "--backend", "command", "--command", "sh")
    kept = [event for event in cli.events(run) if event["event"] == "worktree"][-1]
    assert (kept["state"], kept["path"]) == ("kept", run["result"])
    assert (repo / "sub/file").read_text() == "old"


def ending(repo, command, name="tree"):
    return asyncio.run(work(repo, command, name))[1][-1]


def test_work_under_a_submodules_path_is_kept(repo):
    sh(repo, f"git update-index --add --cacheinfo 160000,{'1' * 40},lib && {COMMIT}")
    assert ending(repo, "true").state == "removed"
    assert ending(repo, "echo paid > lib/new").state == "kept"


def test_an_edit_is_seen_where_git_is_set_to_overlook_it(repo):
    sh(repo, "git config core.ignoreStat true")
    assert ending(repo, "echo new > sub/file").state == "kept"


def test_the_users_own_stash_keeps_no_worktree(repo):
    assert ending(repo, f"cd '{repo}' && echo new > sub/file && {STASH}").state == "removed"


def test_worktreeinclude_copies_the_ignored_files_that_it_names(cli, repo):
    cli.write(".gitignore", "*.out\n.env\nvendor/\nkeys/\nconfig/\n")
    cli.write(".worktreeinclude", "\ufeff.env\r\nlink.out\r\nkeys\r\nconfig/*.é\r\nfile\r\nnew\r\n")
    copied = [".env", "config/a.é", "keys/deep/a", "sub/.env"]
    for name in [*copied, "a.out", "config/b", "vendor/.env", "vendor/b", "new", "sub/file"]:
        cli.write(name, "local")
    (repo / "link.out").symlink_to("a.out")
    output, events = asyncio.run(work(repo, "grep -Rl local ."))
    assert sorted(output.splitlines()) == [f"./{name}" for name in copied]
    assert events[-1].state == "removed"
    assert ending(repo, "echo other > .env").state == "kept"
    assert (repo / ".env").read_text() == "local"


def test_worktreeinclude_never_writes_through_a_link(cli, repo):
    outside = repo.with_name("outside")
    outside.mkdir()
    sh(repo, f"ln -s '{outside}' link && git add link && {COMMIT} && git rm -q link")
    cli.write("link/a.out", "local")
    cli.write(".worktreeinclude", "link/a.out")
    assert ending(repo, "true").state == "removed"
    assert not list(outside.iterdir())


def test_a_failed_checkout_leaves_nothing_and_says_what_to_do(repo):
    sh(repo, f"echo 'file filter=lfs' > .gitattributes && git add .gitattributes && {COMMIT}")
    sh(repo, "git config filter.lfs.smudge false && git config filter.lfs.required true")
    with pytest.raises(WorktreeError, match="Install the filter's program"):
        ending(repo, "true")
    assert branches(repo) == 1
    assert not repo.with_name("tree").exists()


def test_branches_of_the_user_are_no_obstacle_and_stay(repo):
    sh(repo, "git branch flowtape && git branch taken")
    assert ending(repo, "true", "flowtape/a").state == "removed"
    assert ending(repo, "touch new", "flowtape/b").branch == "flowtape-b"
    with pytest.raises(WorktreeError, match="already exists"):
        ending(repo, "true", "taken")
    assert branches(repo) == 4


@pytest.mark.parametrize("branch_lost", [False, True])
def test_a_lost_worktree_is_made_again(repo, branch_lost):
    kept = ending(repo, f"echo new > sub/file && git add . && {COMMIT}")
    ending(repo, "touch new", "other")
    folder = repo.with_name("tree")
    shutil.rmtree(folder)
    shutil.rmtree(repo.with_name("other"))
    if branch_lost:
        sh(repo, f"git update-ref -d refs/heads/tree && {COMMIT}")
    for _ in range(2):
        assert recreate(repo, folder, kept.branch, kept.base) == "tree"
    assert sh(folder, "cat sub/file") == ("old" if branch_lost else "new")
    assert sh(folder, "git branch --show-current") == "tree"
    assert "[other]" in sh(repo, "git worktree list")


@pytest.mark.parametrize("change", [f"touch new && {COMMIT}", "rm .git", 'rm -r "$PWD"'])
def test_a_kept_worktree_is_removed_for_good(repo, change):
    ending(repo, change)
    for _ in range(2):
        remove(repo, repo.with_name("tree"), "tree")
    assert not repo.with_name("tree").exists()
    assert branches(repo) == len(sh(repo, "git worktree list").splitlines()) == 1


@pytest.mark.parametrize("folder", ["", "sub"])
def test_only_a_worktree_is_removed(repo, folder):
    with pytest.raises(WorktreeError, match="is not a worktree"):
        remove(repo, repo / folder, "tree")
    assert (repo / "sub/file").exists()


def test_a_run_started_by_another_repositorys_hook_records_its_own_commit(cli, repo):
    sh(cli.home, f"git init -q && {COMMIT}")
    run = cli.run("return 1", env={"GIT_DIR": str(cli.home / ".git")})
    started = read(Path(run["path"]) / "journal.jsonl").run.latest.started
    assert started.git_commit == sh(repo, "git rev-parse HEAD")
