import asyncio
import os
import shlex
import signal
import sys

import pytest

import flowtape
from flowtape._recorder import backends
from flowtape._recorder.backends.contract import Rejection, Task
from flowtape._recorder.errors import InputError
from flowtape._recorder.settings import Settings
from tests.support.agents import Asked, eventually, running

# Leaves a child, one in its own session that ignores SIGTERM and, on Linux, an orphaned daemon.
FAMILY = """
import os, signal, sys, time
sys.stdin.read()
def stay():
    with open('pids', 'a') as pids:
        print(os.getpid(), file=pids)
    os.execve('/bin/sleep', ['sleep', '60'], {})
if not os.fork():
    stay()
if not os.fork():
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    stay()
if not os.fork():
    os.setsid()
    if sys.platform == 'linux' and os.fork():
        os._exit(0)
    stay()
stay()
"""


def ask(command, **task):
    return Asked("command", Settings(command=command), **task)


def family(cli):
    return shlex.join([sys.executable, "-S", str(cli.write("family.py", FAMILY))])


def pids(folder):
    path = folder / "pids"
    found = path.read_text().split() if path.exists() else []
    return found if len(found) == 4 else None


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ("a\n\n", "a\n"),
        ("\ufeffa\r\n", "a"),
        ("", ""),
        (" 日本語 $HOME `x` ", " 日本語 $HOME `x` "),
    ],
)
def test_the_answer_is_stdout_less_one_newline(prompt, answer):
    assert ask("cat", prompt=prompt).answer == answer


def test_the_command_is_split_into_words_but_meets_no_shell():
    assert ask("""printf '%s|' "a b" $HOME ';' *""").answer == "a b|$HOME|;|*|"


def test_large_input_and_output_never_deadlock():
    prompt = "é" * 3_000_000
    echoed = ask("tee /dev/stderr", prompt=prompt)
    assert echoed.answer == prompt
    assert echoed.signs_of_life > 1
    assert ask("echo unread", prompt=prompt).answer == "unread"


def test_endless_output_fails_the_call():
    assert ask("yes").error.kind == "output_limit"


def test_a_failure_gives_the_end_of_stderr_without_credentials():
    script = "echo partial; seq 9999 >&2; echo bad key $SOME_API_KEY >&2; exit 7"
    error = ask(f"sh -c '{script}'", env={"SOME_API_KEY": "hunter2hunter2"}).error
    assert error.kind == "agent"
    assert "exited with 7" in str(error)
    assert str(error).endswith("9999\nbad key [hidden]")
    assert len(str(error)) < 2100


@pytest.mark.parametrize("command", [None, " ", "no-such-program x", "cat 'open", "./"])
def test_an_unusable_command_is_refused_up_front(command):
    with pytest.raises(InputError, match="--command"):
        backends.connect("command", Settings(command=command), os.environ)


def test_options_reach_the_program_as_variables_or_are_refused(cli):
    cli.write("agent", "#!/bin/sh\nenv").chmod(0o755)
    stale = {"FLOWTAPE_CALL_REPAIR": "1"}
    asked = ask("./agent", model="m", effort="low", traceparent="t", cwd=str(cli.home), env=stale)
    wanted = {"FLOWTAPE_CALL_MODEL=m", "FLOWTAPE_CALL_EFFORT=low", "TRACEPARENT=t"}
    assert wanted | {f"PWD={cli.home}"} <= set(asked.answer.splitlines())
    assert "FLOWTAPE_CALL_REPAIR" not in asked.answer
    assert ask("cat", disallowed_tools=("Bash",)).error.kind == "setup"


def test_the_program_is_told_the_schema_and_what_to_repair():
    schema = {"type": "object", "required": ["n"]}
    first = ask("cat", schema=schema).answer
    assert first.startswith("hi\n")
    assert first.endswith('{"type":"object","required":["n"]}')
    rejections = (Rejection('{"m":1}', "n is missing"),)
    repair = ask("sh -c 'echo $FLOWTAPE_CALL_REPAIR; cat'", schema=schema, rejections=rejections)
    assert repair.answer.startswith("1\nThe task below is done.")
    assert all(part in repair.answer for part in ('{"m":1}', "n is missing", '"required"'))


def test_a_background_child_that_holds_the_pipes_neither_delays_nor_outlives_the_call():
    pid = ask("sh -c 'sleep 60 & echo $!'").answer
    eventually(lambda: not running(pid))


def test_cancelling_a_call_ends_its_whole_tree_and_no_other(cli):
    class Reporter:
        def alive(self):
            pass

    async def cancel_one():
        backend = backends.connect("command", Settings(command=family(cli)), os.environ)
        folders = (cli.project, cli.home)
        tasks = [Task(call=1, prompt="", cwd=str(folder)) for folder in folders]
        cancelled, spared = (asyncio.create_task(backend.ask(task, Reporter())) for task in tasks)
        try:
            ended = await asyncio.to_thread(eventually, lambda: pids(cli.project))
            others = await asyncio.to_thread(eventually, lambda: pids(cli.home))
            cancelled.cancel()
            await asyncio.wait([cancelled])
            eventually(lambda: not any(map(running, ended)))
            assert all(map(running, others))
        finally:
            spared.cancel()
            await asyncio.wait([spared])
            await backend.close()

    asyncio.run(cancel_one())


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.cold
def test_no_agent_process_outlives_flowtape(cli, number):
    script = cli.script("return await agent('go')")
    with cli.start("run", script, "--backend", "command", "--command", family(cli)) as process:
        started = eventually(lambda: pids(cli.project))
        process.send_signal(number)
        process.communicate(timeout=20)
    eventually(lambda: not any(map(running, started)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"#!/bin/sh\r\necho hi\r\n", "CRLF line ends"),
        (b"#! /no/such/shell -e\n", "interpreter '/no/such/shell', which does not exist"),
        (b"echo hi\n", "such as #!/bin/sh"),
    ],
)
def test_a_program_that_cannot_start_says_why_and_has_written_nothing(cli, content, cause):
    (program := cli.project / "d.sh").write_bytes(content)
    program.chmod(0o755)
    script = cli.script("return agent('a')")
    said = cli("run", script, "--backend", "command", "--command", "./d.sh", exit=4).stderr
    assert cause in said and "No such file" not in said
    assert "after writing" not in said + cli("show", "last").stdout


def test_nor_has_one_that_was_refused_its_options(cli):
    script = cli.script("return agent('a', {disallowedTools: ['Bash']})")
    said = cli("run", script, "--backend", "command", "--command", "cat", exit=4).stderr
    assert "Drop disallowedTools" in said and "after writing" not in said


def test_a_program_that_ran_before_it_could_not_start_may_have_written(cli):
    cli.write("d.sh", '#!/bin/sh\nrm "$0"; echo no JSON\n').chmod(0o755)
    script = cli.script("return agent('a', {schema: {type: 'object'}})")
    said = cli("run", script, "--backend", "command", "--command", "./d.sh", exit=4).stderr
    assert "cannot start" in said and "1 call stopped after writing" in said


def test_so_may_a_backend_that_began_and_then_met_a_setup_error(cli):
    def answer(task):
        raise flowtape.BackendError("setup", "cannot start its helper")

    flowtape.run(cli.script("return agent('a')"), backend=answer)
    assert "1 call stopped after writing" in cli("show", "last").stdout
