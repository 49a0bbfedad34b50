import random
import shlex
import shutil
import subprocess

import pytest

from flowtape._recorder.journal.events import Access
from flowtape._recorder.workspace.shell import analyse


def paths(names):
    return tuple(sorted("/p" if name == "." else f"/p/{name}" for name in shlex.split(names)))


@pytest.mark.parametrize(
    ("command", "read", "listed", "searched"),
    [
        ("", "", "", ""),
        ("pwd; echo 'a > b' === && true # cat x", "", "", ""),
        ("cat -n a ./b /p/c - /dev/null", "a b c", "", ""),
        ("cat 'a b' \"c\\$\\d\" e\\ f é '*' -- -n", "'a b' 'c$\\d' 'e f' é * -n", "", ""),
        ("head -n 5 a; tail -20 b\nwc -l c || nl -ba d", "a b c d", "", ""),
        ("cat a \\\n  b |\n sort -k2 | uniq -c | cut -d: -f1 | tr a b | head", "a b", "", ""),
        ("sed -n '1,20p;40,$p' a; sed -n -e '/^def [a-z]/,+3p' b", "a b", "", ""),
        ("cat a 2>/dev/null b 2>&1 | wc < c >/dev/null", "a b c", "", ""),
        ("ls; ls -a src", "", ". src", ""),
        ("find src \\( -name '*.py' -o -name -delete \\) ! -type d", "", "src", ""),
        ('grep -n "x$" a; grep -e x -f b c', "a b c", "", ""),
        ("grep -rn --include=*.py x src docs", "", "", "src docs"),
        ("grep -r x", "", "", "."),
        ("cat a | rg x | grep -v y", "a", "", ""),
        ("rg -u -g '*.py' x", "", "", "."),
        ("rg --files --no-ignore src", "", "src", ""),
        ("cat src/*.py; wc -l docs/a*/b", "", "", "src docs"),
        ("echo src/*", "", "src", ""),
        ("cd src && cat a", "src/a", "", ""),
        ("cd /p; cat a", "a", "", ""),
        ("cd src; cat a", "a src/a", "src", ""),
        ("cd src && echo there", "", "src", ""),
        ("cd src && cat a | cat 2>&1 | cat && cat b", "src/a src/b", "", ""),
        ("/bin/bash -lc 'cd src && cat a' && cat b", "src/a b", "", ""),
        (shlex.join(["zsh", "-lc", "sh -c \"sed -n '1p' a\""]), "a", "", ""),
    ],
)
def test_what_a_command_saw(command, read, listed, searched):
    use = analyse(command, "/p")
    assert use.access == Access(read=paths(read), listed=paths(listed), searched=paths(searched))
    assert not use.writes


@pytest.mark.parametrize("command", ["rg -n x src", "rg --files src", "echo | rg x src"])
def test_rg_also_reads_the_ignore_files_above(command):
    access = analyse(command, "/p").access
    assert access.searched == ("/p/src",)
    assert {"/.gitignore", "/p/.gitignore", "/p/.ignore", "/p/.rgignore"} <= set(access.read)


@pytest.mark.parametrize(
    "command",
    r"""
    git status --short && git diff --stat HEAD~1 -- '*.py' | head
    git --no-pager -C src log -5 --format='%h %s' @{u}..HEAD^
    git show HEAD:a; git blame -L1,5 a; git ls-files -co; git rev-parse HEAD; git grep -n x
    git diff -- *.py
    git branch -a; git remote -v; git stash list
    ls -la
    stat a; du -sh *
    find . -mtime -1
    grep -R x
    rg -L x
    rg --sort modified x
    cat .git/HEAD
    cat link/../a
    cd link && cat ../a
    cat src/.*/a
    cat /proc/self/cwd/a
    """.strip().splitlines(),
)
def test_a_command_that_only_reads_but_may_see_anything(command):
    assert analyse(command, "/p")[:2] == (Access(everything=True), False)


@pytest.mark.parametrize(
    "command",
    [
        *r"""
        make
        ./cat a
        cat a > b
        cat a >& b
        cat a <> b
        cat a 0<b
        cat a & touch b
        cat a | xargs cat
        cat $A
        cat "$(touch b)"
        cat "`touch b`"
        cat <(touch b)
        cat {a,b}
        cat ~/a
        cat 'a
        cat a &&
        cat --unknown a
        PATH=. cat a
        (cat a)
        cd -
        echo | cd src
        printf -v PATH .
        printf %n PATH
        sort -ob a
        sort --compress-program=x a
        sort *
        uniq a b
        uniq a -c
        uniq src/*
        sed -i 1p a
        sed -n '1w b' a
        sed -n '1p;e touch b' a
        sed 's/a/b/w b' a
        sed 'w b' -e 1p a
        find . -delete
        find . -name a -exec touch b \;
        find . -fprint b
        find *
        rg --pre=./x a
        rg -z a
        rg a *
        grep a* b
        git -c core.pager=x log
        git diff --output=b
        git log -S -- --output=b
        git log -S -- *
        git diff --ext-diff
        git grep -nOtouch a
        git grep --open=touch a
        git branch b
        git stash
        git commit -m 'use curl'
        bash script
        bash -c 'cat a; touch b'
        sh -c 'cat a &>/dev/null touch b'
        """.strip().splitlines(),
        "echo a\n\\touch b",
        "echo a # \\\ntouch b",
        "cat a\\\nb",
        "cat a\r\n",
        "cat <<E\n$(touch b)\nE",
        "cat '\0' \ud800",
        pytest.param("cat " + "a " * 1_000_000, id="huge"),
        pytest.param("$(" * 4000, id="deep"),
        pytest.param("cat|" * 2000, id="long pipeline"),
    ],
)
def test_anything_else_may_have_done_anything(command):
    assert analyse(command, "/p") == (Access(everything=True), True, None)


@pytest.mark.parametrize(
    "command",
    [
        "curl -s example.com | head",
        "bash -lc 'gh pr view 1'",
        "make && git -C src fetch",
        'echo "$(A=1 timeout 5 /usr/bin/wget x)"',
        "cat < /dev/tcp/example.com/80",
    ],
)
def test_visible_use_of_the_network(command):
    assert analyse(command, "/p")[:2] == (Access(everything=True, network=True), True)


@pytest.mark.parametrize(
    ("command", "before", "after"),
    [
        ("git status", "/p", "/p"),
        ("cd src && cd lib && ls", "/p", "/p/src/lib"),
        ("cd ..; ls", "/p/src", "/p"),
        ("bash -c 'cd src'", "/p", "/p"),
        ("cd src; ls", "/p", None),
        ("grep x a || cd src", "/p", None),
        ("".join(f"cd d{n};" for n in range(200)), "/p", None),
        ("cd src", None, None),
        ("cd /p", None, "/p"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_folder_afterwards(command, before, after):
    assert analyse(command, before).cwd == after


def test_relative_paths_need_a_folder():
    assert analyse("cat ../a", "/p/src").access == Access(read=("/p/a",))
    assert analyse("cat /p/a", None).access == Access(read=("/p/a",))
    assert analyse("cat a", None)[:2] == (Access(everything=True), False)


FILES = ["a", "b", "c d", "s/a", "s/b", "s/t/a", "u/a", "u/b"]
ABSENT = ["new", "s/new", "s/t/new", "u/new"]
PROGRAMS = [
    *("uniq b", "sort b -o", "sed -i 1d", "find s -delete"),
    *("cat", "head -n 2", "tail -1", "wc -l", "nl", "sed -n 1,2p", "sort", "uniq", "cut -c1-9"),
    *("ls", "ls -R", "find", "grep x", "grep -r x", "grep -c -e x", "grep -f", "echo", "cd", "cd"),
]
OPERANDS = ["a", "b", "'c d'", "c\\ d", '"s"/a', "s", "s", "u", "t", "../a", "s/*", "?", "new", "-"]
ODD = [
    *("-o", "-i", "-r", "--", "-delete", "-name", "> new", ">>a", "< b", "2>&1", "2>/dev/null"),
    *("0<a", "#", "\\\n", "\n\\rm", "$(rm a)", "{a,b}", "'", '"', "\\", "&>/dev/null", "'w new'"),
]


def random_command(rng):
    text = ""
    for n in range(rng.randint(1, 3)):
        words = rng.choices(OPERANDS, k=rng.choice([0, 1, 1, 1, 2]))
        if rng.random() < 0.3:
            words.insert(rng.randint(0, len(words)), rng.choice(ODD))
        text += rng.choice([" | ", "|", " && ", " && ", " || ", "; ", "\n"]) if n else ""
        text += " ".join([rng.choice(PROGRAMS), *words])
    return shlex.join(["bash", "-c", text]) if rng.random() < 0.15 else text


def test_bash_agrees(tmp_path):
    rng, root = random.Random(0), tmp_path.resolve() / "top"
    project = root / "project"
    for name in FILES:
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(f"x {name}\nx\n")

    def tree():
        return {path: path.is_file() and path.read_text() for path in root.rglob("*")}

    def bash(command):
        done = subprocess.run(
            [shutil.which("bash"), "-c", f'{command}\n\necho "status $? in $PWD"'],
            cwd=project,
            env={"PATH": "/usr/bin:/bin", "HOME": str(root), "LC_ALL": "C"},
            input="",
            capture_output=True,
            text=True,
        )
        # Folders list in no fixed order.
        return sorted(done.stdout.splitlines())

    def below(path, folders):
        return any(path.is_relative_to(folder) for folder in folders)

    original, narrow = tree(), 0
    for command in (random_command(rng) for _ in range(200)):
        access, writes, cwd = analyse(command, str(project))
        if writes:
            continue
        output = bash(command)
        assert tree() == original, command
        if cwd and any(line.startswith("status 0 in ") for line in output):
            assert f"status 0 in {cwd}" in output, command
        if access.everything:
            continue
        narrow += 1
        others = [
            path
            for path in (project / name for name in FILES + ABSENT)
            if str(path) not in access.read and not below(path, access.searched)
            if path in original or not below(path, access.listed)
        ]
        for path in others:
            path.write_text("changed x\n" * 3)
        assert bash(command) == output, command
        for path in others:
            path.write_text(original[path]) if path in original else path.unlink()
    assert narrow > 50
