"""Files travel to a worker's clone and back, with real git and no transport."""

import asyncio
import os
import subprocess
import zlib

import pytest
from msgspec.structs import replace

import flowtape
from flowtape._recorder.journal import events as ev
from flowtape._recorder.workspace.transfer import Checkouts, Packer, PathMap, Refused, wire


def sh(folder, script):
    who = {
        f"GIT_{role}_{part}": "a" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")
    }
    done = subprocess.run(
        ["sh", "-ec", script], cwd=folder, env=os.environ | who, capture_output=True, timeout=60
    )
    assert not done.returncode, done.stderr
    return done.stdout.decode(errors="replace")


def files_in(root):
    paths = (path for path in root.rglob("*") if ".git" not in path.relative_to(root).parts)
    return {
        str(path.relative_to(root)): os.readlink(path)
        if path.is_symlink()
        else (path.read_bytes(), os.access(path, os.X_OK))
        for path in paths
        if path.is_symlink() or path.is_file()
    }


class Machines:
    def __init__(self, folder):
        self.folder, self.here, self.clone = folder, folder / "here", folder / "clone"
        sh(
            folder,
            """git init -q --bare -b main remote; git init -q -b main here; cd here
            mkdir src; echo a > src/a; echo b > b; echo c > c; echo old > test.pem
            echo build > .gitignore; ln -s src to-src; ln -s /nowhere pushed-link
            git add .; git commit -qm first; git remote add origin ../remote
            git push -q origin main; git clone -q ../remote ../clone""",
        )
        self.packer = Packer(self.here, os.environ)
        self.checkouts = Checkouts(self.clone, folder / "trees", os.environ)

    def on_worker(self, work=lambda checkout: None, data=None, shared=False):
        async def call():
            async with self.checkouts.open(data or self.packer.pack().data, shared=shared) as tree:
                return work(tree)

        return asyncio.run(call())

    def assert_clean(self):
        assert len(sh(self.clone, "git worktree list").splitlines()) == 1
        assert not list(self.folder.glob("trees/*/*/*"))


@pytest.fixture
def two(tmp_path):
    machines = Machines(tmp_path.resolve())
    yield machines
    machines.checkouts.close()


EDIT = r"""echo more >> src/a; rm b; chmod +x c; printf '\0\377\r\n' > "$(printf 'n\303\251w\n\\ x')"
rm to-src; mkdir to-src; echo d > to-src/d; ln -s ../c src/link; : > empty"""


def test_a_worker_sees_the_files_commits_and_index(two):
    sh(
        two.here,
        f"""echo p > p; git add p; git commit -qm pushed; git push -q origin main
        git checkout -qb side; echo s > s; git add s; git commit -qm side; git checkout -q main
        git rm -q p; git commit -qm gone; git commit -q --allow-empty -m empty
        git merge -q --no-edit side; echo 1 > staged; git add staged; echo 2 >> staged
        {EDIT}; mkdir build; echo x > build/out; echo y > build/wanted
        echo build/wanted > .worktreeinclude""",
    )
    ask = "git log --format='%H %s'; git status --porcelain; git diff --cached"
    own = "git status --porcelain -b --no-ahead-behind; git rev-parse --branches"
    before = files_in(two.clone), sh(two.clone, own).split()[-1]
    data = Packer(two.here / "src", os.environ).pack().data
    seen = two.on_worker(lambda t: (files_in(t.root), sh(t.root, ask), t.cwd.name), data)
    expected = files_in(two.here)
    del expected["build/out"]
    assert seen == (expected, sh(two.here, ask), "src")
    assert (files_in(two.clone), sh(two.clone, own).split()[-1]) == before
    two.assert_clean()


def test_a_large_file_or_a_link_that_leads_out_does_not_cost_the_edits(two):
    sh(two.here, "truncate -s 11M large gone")
    before = files_in(two.here)

    def work(tree):
        sh(tree.root, "echo more >> large; rm gone; ln -s /bin/sh python; echo new > b")
        return tree.edits(), tree.links_out

    edits, links_out = two.on_worker(work)
    assert links_out == ["python"]
    unwritable = {b"to-src/x": wire.Edit(None, wire.FILE, b"x")}
    with pytest.raises(Refused):
        files = wire.decode(edits, wire.Edits).files | unwritable
        two.packer.put_edits(two.here, wire.encode(wire.Edits(files, [])))
    assert files_in(two.here) == before
    two.packer.put_edits(two.here, edits)
    after = files_in(two.here)
    assert after.keys() == before.keys() - {"gone"}
    assert after["large"][0].endswith(b"\0more\n") and after["b"][0] == b"new\n"


def test_secret_looking_files_never_travel(two):
    sh(
        two.here,
        """echo SECRET1 > .env; echo kept > kept; git add .; git commit -qm one
        git rm -q .env; echo SECRET2 > test.pem; git commit -qam two
        echo SECRET3 > id_rsa; git add id_rsa; echo SECRET4 > src/.env.local
        mkdir .claude; echo SECRET5 > denied
        echo '{"permissions": {"deny": ["Read(denied)"]}}' > .claude/settings.local.json""",
    )
    parcel = two.packer.pack()
    assert b"SECRET" not in zlib.decompress(parcel.data)
    assert parcel.withheld == (".env", "denied", "id_rsa", "src/.env.local", "test.pem")

    def work(tree):
        assert files_in(tree.root).keys() == files_in(two.here).keys() - set(parcel.withheld)
        assert sh(tree.root, "git log --format=%s").split() == ["two", "one", "first"]
        sh(tree.root, "echo SECRET6 > new.key; echo theirs > denied")
        return tree.edits()

    edits = two.on_worker(work)
    assert b"SECRET" not in zlib.decompress(edits)
    assert two.packer.put_edits(two.here, edits) == ("denied", "new.key")
    assert (two.here / "denied").read_text() == "SECRET5\n"


def test_readers_of_one_state_share_a_worktree_until_one_writes(two):
    sh(two.here, "echo new > new")
    parcel = two.packer.pack()
    assert Packer(two.here, os.environ).pack() == parcel

    async def read():
        async with two.checkouts.open(parcel.data, shared=True) as tree:
            return tree.root

    async def readers():
        return {*await asyncio.gather(read(), read(), read()), await read()}

    (root,) = asyncio.run(readers())
    two.on_worker(lambda tree: sh(root, "echo spoilt > new"), shared=True)
    assert two.on_worker(lambda tree: (tree.root / "new").read_text(), shared=True) == "new\n"
    sh(two.here, "echo wen > new")
    assert two.packer.pack().id != parcel.id
    two.checkouts.close()
    two.assert_clean()


def test_a_killed_workers_worktrees_are_removed_and_a_live_ones_stay(two):
    root = two.on_worker(lambda tree: tree.root, shared=True)
    first, two.checkouts = two.checkouts, Checkouts(two.clone, two.folder / "trees", os.environ)
    two.on_worker()
    assert root.exists()
    two.checkouts.close()
    os.close(first._place[2])
    two.on_worker()
    two.assert_clean()


def test_a_worktree_calls_edits_arrive_through_apply(two, monkeypatch):
    left = {}

    def agent(task):
        def work(tree):
            sh(tree.cwd, f"{EDIT}; git add -A; git commit -qm work; echo late > late")
            left.update(files_in(tree.root))
            return tree.edits()

        parcel = two.packer.pack(task.cwd)
        edits = two.on_worker(work, parcel.data)
        for _ in range(2):
            two.packer.put_edits(parcel.root, edits)
        assert files_in(parcel.root) == left
        sh(parcel.root, "rm -r to-src; ln -s src to-src")
        return "done"

    script = two.folder / "edit.js"
    script.write_text(
        "export const meta = {name: 'edit', description: 'd'}\n"
        "return await agent('edit', {isolation: 'worktree'})"
    )
    monkeypatch.chdir(two.here)
    run = flowtape.run(script, backend=flowtape.Function(agent, worktrees=True))
    assert run.result == "done"
    flowtape.apply(run)
    del left["to-src/d"]
    assert files_in(two.here) == left | {"to-src": "src"}


def test_the_worker_runs_no_hook_or_filter(two):
    ran = two.folder / "ran"
    sh(
        two.clone,
        f"""git config filter.x.smudge 'touch {ran}'; git config filter.x.clean 'touch {ran}'
        git config core.autocrlf true; git config core.hooksPath hooks""",
    )
    sh(
        two.here,
        f"""mkdir hooks; for h in post-checkout post-index-change reference-transaction; do
        printf '#!/bin/sh\ntouch {ran}' > hooks/$h; done; chmod +x hooks/*
        echo '* filter=x' > .gitattributes; git add .; git commit -qm filters""",
    )
    assert two.on_worker(lambda t: (files_in(t.root), t.changed())) == (files_in(two.here), [])
    assert not ran.exists()


def test_a_clean_submodule_comes_from_the_workers_own(two):
    git = "git -c protocol.file.allow=always"
    sh(
        two.here,
        f"{git} submodule -q add ../remote lib; git commit -qm lib; git push -q origin main",
    )
    with pytest.raises(Refused, match="git submodule update"):
        two.on_worker()
    sh(two.clone, f"git pull -q; {git} submodule -q update --init")
    assert two.on_worker(lambda t: (files_in(t.root), t.changed())) == (files_in(two.here), [])
    sh(two.here, "echo dirty >> lib/b")
    with pytest.raises(Refused, match="submodule 'lib' has changes"):
        two.packer.pack()


def test_a_repository_with_no_remote_travels_whole(two):
    sh(two.here, "git remote remove origin; echo n > n; git add n; git commit -qm n")
    seen = two.on_worker(lambda tree: sh(tree.root, "git log --format=%s; cat n src/a"))
    assert seen.split() == ["n", "first", "n", "a"]


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("rm -rf .git", "no git repository"),
        ("rm -rf .git; git init -q", "has no commit"),
        ("rm -rf .git; git init -q; git add .; git commit -qm other", "of another repository"),
        ("git commit -q --amend -m x; git update-ref refs/remotes/fork/x @", "cannot fetch it"),
        ("git init -q inner", "'inner/' is another repository"),
        ("echo '*.bin filter=lfs' > .gitattributes; echo x > x.bin", "Git LFS"),
        ("ln -s ../outside link", "may lead out"),
        ("ln -s .git link; git add link; git commit -qm link", "may lead out"),
        ("ln -s .. src/up; ln -s src/up/.. link", "may lead out"),
        ("rm -rf ../clone/.git", "Start it in a clone"),
        ("echo 1 > b; git stash -q; echo 2 > b; git commit -qam 2; ! git stash pop", "conflict"),
        ("head -c 2000000 /dev/zero > large", "The largest: 'large'"),
    ],
)
def test_what_cannot_be_faithful_is_refused(two, monkeypatch, script, reason):
    monkeypatch.setattr(wire, "MOST_BYTES", 1 << 20)
    sh(two.here, script)
    with pytest.raises(Refused, match=reason):
        two.on_worker()
    assert not list(two.folder.glob("trees/*/*/*"))


def test_malformed_bytes_write_nothing_on_either_side(two, monkeypatch):
    monkeypatch.setattr(wire, "MOST_BYTES", 1 << 20)
    sh(two.here, "echo new > new")
    good = two.packer.pack().data
    state, before = wire.decode(good, wire.State), files_in(two.here)
    paths = (b"../out", bytes(two.folder / "out"), b".git/config", b"src/.GIT/x", b"to-src/x", b"")
    paths += (b"a\0b", b"x/" * 1500 + b"x")
    noise = [b"noise", good[:-5], zlib.compress(bytes(2 << 20))]
    states = [replace(state, files={path: state.files[b"new"]}) for path in paths]
    states += [replace(state, folder=folder) for folder in (b"..", b"pushed-link", b"to-src/x")]
    states += [replace(state, bases=bases) for bases in ([], ["--all"])]
    states += [replace(state, contents=[]), replace(state, submodules=[(b"src", state.bases[0])])]
    states += [replace(state, commits=[wire.Commit(None, [0], b"author ", {})])]
    for data in [*noise, *map(wire.encode, states)]:
        with pytest.raises(Refused):
            two.on_worker(data=data)
    two.assert_clean()

    new = wire.Edit(None, wire.FILE, b"x")
    edits = [{path: new} for path in (*paths, b"b")]
    edits += [{b"link": wire.Edit(None, wire.LINK, target)} for target in (b"..", b"/x", b".git")]
    edits += [{b"link": wire.Edit(None, wire.LINK, b"src"), b"link/x": new}]
    for data in [*noise, good, *(wire.encode(wire.Edits({b"fine": new} | e, [])) for e in edits)]:
        with pytest.raises(Refused):
            two.packer.put_edits(two.here, data)
    assert files_in(two.here) == before
    assert not (two.folder / "out").exists()


def test_reported_paths_become_the_coordinators():
    paths = PathMap("/w/tree", "/me/repo")
    inside = ev.Access(read=("/w/tree/a",), listed=("/w/tree",), instructions=("/w/CLAUDE.md",))
    assert paths.access(inside) == ev.Access(read=("/me/repo/a",), listed=("/me/repo",))
    beyond = ev.Access(read=("/w/tree/../x", "/w/tree2/a", "/me/repo/a"), searched=("/w",))
    assert paths.access(beyond) == ev.Access(searched=("/me/repo",), network=True)
    assert paths.text("/w/tree/a, /w/tree2, /w/tree.") == "/me/repo/a, /w/tree2, /me/repo."
