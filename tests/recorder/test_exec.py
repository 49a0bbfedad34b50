"""`agent(command, {backend: 'exec'})`: what may run, what it gives, and when it runs again."""

import asyncio
import json
import os
import re
import shlex
from pathlib import Path

import pytest

import flowtape
from flowtape._recorder import backends
from flowtape._recorder.engine import caps
from flowtape._recorder.permissions import may_execute, rule_for
from flowtape._recorder.platform import system
from flowtape._recorder.settings import Settings
from flowtape._recorder.workspace import listing
from tests.support.agents import eventually, running
from tests.support.file_agents import Project


def ex(command, **options):
    return f"await agent({json.dumps(command)}, {json.dumps({'backend': 'exec', **options})})"


def sh(code, **options):
    return ex(shlex.join(["sh", "-c", code]), **options)


def run(cli, *calls, **options):
    options = {"backend": lambda task: "an answer", "allow_exec": "*", **options}
    return flowtape.run(cli.script(f"return [{', '.join(calls)}]"), **options)


def states(project):
    return [call.state for call in project.latest.calls]


@pytest.mark.parametrize(
    ("rule", "command", "allowed"),
    [
        ("pytest *", "pytest", True),
        ("pytest *", "pytest -q 'a b'", True),
        ("pytest  -q", "'pytest' -q", True),
        ("pytest -q", "pytest -q x", False),
        ("pytest -q *", "pytest", False),
        ("pytest *", "pytest2 -q", False),
        ("pytest *", "./pytest", False),
        ("pytest *", "X=1 pytest", False),
        ("pytest*", "pytest -q", False),
        ("git * status", "git -C status", False),
        ("ls '*'", "ls a", False),
        ("ls \\*", "ls a", False),
        ("ls '*'", "ls *", True),
        ("", "ls", False),
    ],
)
def test_a_rule_matches_word_by_word(rule, command, allowed):
    assert may_execute(shlex.split(command), Settings(allow_exec=(rule,))) is allowed
    named = Settings(allow_exec=(rule_for(command),))
    assert may_execute(shlex.split(command), named)
    assert not may_execute([*shlex.split(command), "more"], named)


def test_a_failing_command_is_a_result_that_is_free_and_replays(cli):
    call = sh("echo out; echo err >&2; cat; printf 'more\\377'; exit 3")
    done = run(cli, call, max_agents=0, max_cost=0, max_tokens=0, budget=0)
    assert done.status == "completed"
    assert done.result == [{"exitCode": 3, "output": "out\nerr\nmore\ufffd"}]
    assert flowtape.replay(done).identical


def test_no_shell_reads_a_command(cli):
    done = run(cli, ex("echo a; touch b && $(touch c) `touch d` > e\ntouch f * $HOME ~"))
    words = "a; touch b && $(touch c) `touch d` > e touch f * $HOME ~\n"
    assert done.result[0]["output"] == words
    cli.write("plain", "touch g\n").chmod(0o755)
    assert run(cli, ex("./plain")).result == [None]
    assert {each.name for each in cli.project.iterdir()} == {"flow.js", "plain"}


def test_a_command_without_a_rule_pauses_and_the_next_step_allows_it(cli):
    script = cli.script(f"""return [{ex("true")}, {ex("touch 'a b'")}]""")
    flags = ("--backend", "command", "--command", "cat", "--allow-exec", "true")
    paused = cli("run", script, *flags, exit=4)
    assert not (cli.project / "a b").exists()
    step = next(line for line in paused.stderr.splitlines() if "flowtape resume" in line)
    words = shlex.split(step[step.index("resume") :], comments=True)
    assert words[2:] == ["--allow-exec", "true", "--allow-exec", "touch 'a b'"]
    assert flowtape.resume(words[1], allow_exec=words[3::2]).status == "completed"
    assert (cli.project / "a b").exists()


def test_only_the_user_grants(cli, tmp_path):
    done = run(cli, ex("touch made"))
    (cli.project / "made").unlink()
    (theirs := tmp_path / "theirs").mkdir()
    (theirs / "journal.jsonl").write_bytes(Path(done.path, "journal.jsonl").read_bytes())
    again = {"backend": lambda task: "", "fork": True, "rerun": 1}
    assert flowtape.resume(theirs, trust=True, **again).status == "paused"
    assert flowtape.resume(theirs, allow_exec="touch *", **again).status == "paused"
    cli.write("flowtape.toml", "allow_exec = ['*']")
    with pytest.raises(flowtape.InputError, match="sets allow_exec"):
        run(cli, ex("touch made"), allow_exec=None, trust_project=True)
    assert not (cli.project / "made").exists()


def test_a_rule_that_cannot_be_split_is_refused(cli):
    with pytest.raises(flowtape.InputError, match="cannot be split"):
        run(cli, allow_exec="echo 'a")


def test_nothing_runs_on_dry(cli, monkeypatch):
    done = run(cli, ex("touch made"), ex("touch made", changes=True), backend="dry")
    passed = {"exitCode": 0, "output": ""}
    assert done.result == [passed, passed | {"changes": []}]
    assert flowtape.estimate("flow.js", backend="claude", allow_exec="*").calls == 2
    assert not (cli.project / "made").exists()
    flowtape.resume(done, backend=lambda task: "", allow_exec="touch *")
    assert (cli.project / "made").exists()
    monkeypatch.setattr(caps, "MOST_COMMANDS", 5)
    assert flowtape.run(cli.script(f"for (;;) {ex('true')}"), backend="dry").status == "paused"


def test_programs_that_end_badly(cli, monkeypatch):
    cli.write("no-such-program", "#!/bin/sh\n").chmod(0o755)
    monkeypatch.setenv("PATH", ".:/usr/bin:/bin")
    done = run(
        cli,
        sh("kill -SEGV $$"),
        *map(ex, ["no-such-program", "", "echo 'open", "echo \0"]),
        sh("echo $$ > slow; echo so far; exec sleep 60", timeoutMs=200),
        sh("sleep 60 & echo $!; setsid sleep 60 > /dev/null 2>&1 & echo $!; sleep 0.05"),
    )
    crashed, *failed, slow, left = done.result
    assert (crashed["exitCode"], "signal 11" in crashed["output"]) == (139, True)
    assert (done.status, failed) == ("degraded", [None] * 4)
    assert (slow["exitCode"], slow["timedOut"]) == (124, True)
    assert slow["output"].startswith("so far\n") and "timeoutMs" in slow["output"]
    pids = [*map(int, left["output"].split()), int((cli.project / "slow").read_text())]
    eventually(lambda: not any(map(running, pids)))


def test_output_is_bounded_and_holds_no_key(cli, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "a-model-key")
    monkeypatch.setenv("DB_PASSWORD", "hunter2-hunter2")
    long, variables = (each["output"] for each in run(cli, ex("seq 300000"), ex("env")).result)
    assert long.startswith("1\n2\n") and long.endswith("\n300000\n")
    assert len(long) < 263_000 and " bytes left out]" in long
    assert "ANTHROPIC_API_KEY" not in variables and "DB_PASSWORD=[hidden]" in variables


def test_no_secret_that_a_backend_reads_reaches_a_command(cli, monkeypatch):
    sources = "".join(path.read_text() for path in Path(backends.__file__).parent.rglob("*.py"))
    names = {*re.findall(r'"([A-Z_]+_(?:KEY|TOKEN|HEADERS|CONTENT))"', sources)}
    # That name is put together from its parts.
    names.add("OPENAI_CUSTOM_HEADERS")
    for name in names:
        monkeypatch.setenv(name, "a-model-key")
    [done] = run(cli, ex("env")).result
    assert "GEMINI_API_KEY" in names
    assert [name for name in names if f"{name}=" in done["output"]] == []


def test_an_option_that_a_command_cannot_honour_throws(cli):
    assert "readOnly" in run(cli, ex("touch made", readOnly=True)).error
    assert not (cli.project / "made").exists()


@pytest.mark.parametrize("repository", [True, False])
def test_it_runs_again_unasked_and_only_when_files_have_changed(cli, repository):
    project = Project(cli, ["a", "b"], repository=repository)
    project.run(f"[await agent('read b'), {sh('cat a; echo $$ > cache')}]", allow_exec="sh *")
    project.resume()
    assert states(project) == ["reused", "reused"]
    for answer in (None, "keep"):
        project.add_line("a")
        project.resume(changed=answer)
        assert states(project) == ["reused", "done"]
        assert project.latest.calls[1].value["output"] == (project.root / "a").read_text()


def test_a_check_that_runs_again_and_writes_nothing_costs_no_agent(cli):
    project = Project(cli, ["a", "b"])
    project.run(
        f"[{ex('cat a')}, await agent('read b'), {ex('true', inputs=['b'])}]", allow_exec="*"
    )
    project.add_line("a")
    assert project.resume() == []
    assert states(project) == ["done", "reused", "done"]


def test_one_that_timed_out_runs_again_when_it_has_more_time(cli):
    project = Project(cli, ["a"])
    call = sh("test -e cache || { touch cache; sleep 60; }")
    project.run(call, allow_exec="sh *", timeout=0.3)
    project.resume()
    assert states(project) == ["reused"]
    project.resume(timeout=30)
    assert project.latest.calls[0].value == {"exitCode": 0, "output": ""}


def test_one_that_is_interrupted_has_no_result_and_runs_again_without_a_question(cli):
    script = cli.script("return " + sh("test -e cache || { touch cache; sleep 60; }"))

    async def interrupt():
        task = asyncio.create_task(flowtape.run_async(script, backend=str, allow_exec="sh *"))
        await asyncio.to_thread(eventually, (cli.project / "cache").exists)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(interrupt())
    assert flowtape.resume("last", backend=str).result == {"exitCode": 0, "output": ""}


@pytest.mark.parametrize("reuse", ["content", None])
def test_it_runs_again_where_files_are_not_checked(cli, monkeypatch, reuse):
    project = Project(cli, ["a", "b"], repository=False)
    if not reuse:
        monkeypatch.setattr(listing, "recorded_folder", lambda cwd, _: (cwd, "named"))
    project.run(f"[{ex('cat a')}, await agent('read b'), {ex('cat a')}]", allow_exec="*")
    for _ in range(2):
        project.add_line("a")
        assert project.resume(reuse=reuse) == []
        outputs = {call.value["output"] for call in project.latest.calls[::2]}
        assert outputs == {(project.root / "a").read_text()}


def test_it_runs_again_after_a_snapshot_has_failed(cli, monkeypatch):
    cli.write("a", "old")
    with monkeypatch.context() as broken:
        broken.setattr(listing, "recorded_folder", lambda *_: os.stat("missing"))
        done = run(cli, ex("cat a"))
    cli.write("a", "new")
    assert flowtape.resume(done, backend=str).result[0]["output"] == "new"


def test_a_daemon_that_an_agents_program_starts_at_once_ends_too(cli, monkeypatch):
    mark, own = system.mark_process, os.getpid()
    # A mark from outside may come at any time, so here it never does.
    monkeypatch.setattr(system, "mark_process", lambda *a: os.getpid() == own or mark(*a))
    script = cli.script("return agent('setsid sleep 70 > /dev/null 2>&1 & echo $!; sleep 0.05')")
    pid = int(flowtape.run(script, backend="command", command="sh").result)
    eventually(lambda: not running(pid))


def test_check_warns_of_a_script_that_claude_code_can_run_too(cli):
    script = cli.script(f"{ex('a')}; {ex('b')}; await agent('c', {{readOnly: true}})")
    assert flowtape.check(script).findings == []
    saved = cli.write(".claude/workflows/flow.js", Path(script).read_text())
    assert [each.code for each in flowtape.check(saved).findings] == ["flowtape-only"] * 2


def test_it_is_never_taken_from_another_run(cli):
    project = Project(cli, ["a"])
    for _ in range(2):
        project.run(ex("cat a"), allow_exec="*", cache=True)
    assert states(project) == ["done"]


@pytest.mark.parametrize("repository", [True, False])
def test_changes_are_what_agents_did_and_not_commands(cli, repository):
    project = Project(cli, ["a", "test_a"], repository=repository)
    check = sh("echo $$ > cache", changes=True)
    rounds = [
        f"await agent('{each}'), {check}" for each in ("edit a; shell new", "say ok", "shell a")
    ]
    project.run(f"[{check}, {', '.join(rounds)}]", allow_exec="sh *")
    first, edited, idle, again = (call.value["changes"] for call in project.latest.calls[::2])
    assert first == []
    assert [(each["path"], each["status"]) for each in edited] == [
        ("a", "changed"),
        ("new", "added"),
    ]
    assert idle == edited and again[0] != edited[0] and again[1] == edited[1]


def test_a_worktree_keeps_a_command_out_of_the_folder(cli):
    project = Project(cli, ["a"])
    project.run(sh("cat a; touch made", isolation="worktree"), allow_exec="sh *")
    assert project.latest.calls[0].value["output"] == "a\n"
    assert not (project.root / "made").exists()


def test_check_finds_a_command_that_cannot_work_in_both_languages(cli):
    commands = ["a && b", "echo 'open", "grep '|' a"]
    calls = [*map(ex, commands), ex("a", readOnly=True), ex("a", changes=True)]
    python = [f"agent({each!r}, backend='exec')" for each in commands]
    python += [f"agent('a', backend='exec', {name}=True)" for name in ("read_only", "changes")]
    head = (
        "from flowtape import agent\nmeta = {'name': 'n', 'description': 'd'}\nasync def main():\n"
    )
    cli.write("flow.py", head + "".join(f"    await {each}\n" for each in python))
    for script, first in ((cli.script(";\n".join(calls)), 2), ("flow.py", 4)):
        found = [(each.line - first, each.code) for each in flowtape.check(script).findings]
        assert found == [(line, "invalid-command") for line in (0, 1, 3)]
