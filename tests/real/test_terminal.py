"""The keys and the questions, in tmux, under a shell with job control."""

import json
import os
import re
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.agents import eventually, running
from tests.support.cli import PROGRAM

pytestmark = pytest.mark.real

TOOLS = Path(os.environ.get("FLOWTAPE_TEST_TOOLS") or Path.home() / ".cache/flowtape-test-tools")
# Answers at once, fails, or waits for the file `go`, as its prompt says.
AGENT = """
case "$(cat)" in
  quick*) printf 'fast \\033]0;title\\007 [bold]result' ;;
  broken*) echo 'it broke' >&2; exit 1 ;;
  *) n=0; until [ -e "$HOME/go" ]; do [ $((n += 1)) -lt 1200 ] || exit 1; sleep 0.1; done; echo late ;;
esac
"""
WORK = r"""
return await parallel(['quick \x1b[2J', 'broken', 'slow-a', 'slow-b'].map(
  prompt => () => agent(prompt, { label: prompt.split(' ')[0] })))
"""
QUESTIONS = r"""
const schema = { type: 'object', properties: { ship: { type: 'boolean' } }, required: ['ship'] }
return await parallel([
  async () => [
    await agent('Ship it?\n\x1b[2JReally?', { backend: 'human', schema }),
    await agent('Why?', { backend: 'human' }),
  ],
  () => agent('slow').then(text => log(`went on: ${text}`)),
])
"""
ASK = "return await agent('Name?', { backend: 'human' })"


class Terminal:
    def __init__(self, cli, socket):
        self.cli, self._socket = cli, socket

    def tmux(self, *arguments):
        command = [TOOLS / "tmux/tmux", "-u", "-f", "/dev/null", "-S", self._socket, *arguments]
        options = {"env": self.cli.env, "cwd": self.cli.project, "encoding": "utf-8"}
        return subprocess.check_output(command, timeout=60, **options)

    def open(self, *shell):
        self.tmux("new-session", "-d", "-x", "100", "-y", "30", "env", "PS1=$ ", *shell)
        self.see(r"^\$")
        self._device = self.tmux("display", "-p", "#{pane_tty}").strip()
        self.shell = int(self.tmux("display", "-p", "#{pane_pid}"))

    @property
    def mode(self):
        return subprocess.check_output(["stty", "-g", "-F", self._device])

    @property
    def screen(self):
        return self.tmux("capture-pane", "-p", "-S", "-")

    def see(self, pattern):
        with suppress(AssertionError):
            return eventually(lambda: re.search(pattern, self.screen, re.MULTILINE), 30)
        pytest.fail(f"No {pattern!r} in\n{self.screen}")

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def enter(self, text):
        self.press("-l", text)
        self.press("Enter")

    def run(self, body, options=""):
        self.cli.script(body)
        self.enter(f"flowtape run flow.js {options}")

    def follow(self, body, command):
        if command == "watch":
            self.cli.start("run", self.cli.script(body))
            eventually(lambda: self.cli("ls", "--json").json)
            self.enter("flowtape watch last")
        else:
            self.run(body)

    def exit_code(self):
        eventually(lambda: not self.jobs)
        self.enter("echo exit=$?")
        return int(self.see(r"exit=(\d+)")[1])

    @property
    def jobs(self):
        children = Path(f"/proc/{self.shell}/task/{self.shell}/children").read_text()
        return [pid for pid in map(int, children.split()) if running(pid)]

    @property
    def summary(self):
        return self.cli("show", "last", "--json").json

    @property
    def orders(self):
        events = self.cli.events(self.summary)
        return [(each["action"], each.get("call")) for each in events if each["event"] == "order"]

    def let_agents_finish(self):
        (self.cli.home / "go").touch()


@pytest.fixture
def terminal(cli, request):
    """Dash, unless a test names another shell: it never mends a terminal that a job left askew."""
    agent = cli.write(cli.home / "agent.sh", AGENT)
    (cli.home / "flowtape").symlink_to(PROGRAM)
    cli.env.update(PATH=f"{cli.home}:/usr/bin:/bin", LANG="C.UTF-8", FLOWTAPE_BACKEND="command")
    cli.env.update(FLOWTAPE_COMMAND=f"sh {agent}", FLOWTAPE_RETRIES="0", FLOWTAPE_CONCURRENCY="4")
    # A socket's path must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        terminal = Terminal(cli, f"{folder}/socket")
        terminal.open(*getattr(request, "param", ["dash", "-i"]))
        yield terminal
        for pid in terminal.jobs:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        terminal.let_agents_finish()
        terminal.tmux("kill-server")


def test_keys_open_filter_retry_stop_and_pause(terminal):
    before = terminal.mode
    terminal.run(WORK)
    terminal.see("2 running · 1 done · 1 failed")
    terminal.press("Down")
    terminal.see(r"^> . 3 slow-a")
    terminal.press("Home", "Enter")
    terminal.see(r"^prompt\n  quick \\x1b\[2J\nresult\n  fast \\x1b\]0;title\\x07 \[bold\]result")
    terminal.press("s")
    terminal.see("Call 1 has already ended")
    terminal.press("Left", "j", "Enter")
    terminal.see(r"^error\n.*it broke")
    terminal.press("Escape")
    terminal.see(r"^> ✗ 2 broken")
    terminal.press("f")
    terminal.see("only running")
    assert "quick" not in terminal.screen

    terminal.press("s")
    terminal.see(r"Stop call 3 \[slow-a\]\?")
    terminal.press("Enter", "r", "y")
    terminal.see("3 slow-a .* try 2")
    terminal.press("j", "s", "y")
    terminal.see(r"^> ✗ 4 slow-b")
    terminal.press("p", "y")
    terminal.see("^pausing")
    assert terminal.orders == [("retry", 3), ("stop", 4), ("pause", None)]
    terminal.press("C-c")
    assert terminal.exit_code() == 130
    assert terminal.mode == before
    assert terminal.screen.count("1,000 agents") == 1 and "p pause" not in terminal.screen


@pytest.mark.parametrize("command", ["run", "watch"])
@pytest.mark.parametrize("ending", ["finish", "C-c", "C-\\", signal.SIGTERM, signal.SIGHUP])
def test_every_ending_leaves_the_terminal_as_it_was(terminal, command, ending):
    terminal.enter("ulimit -c 0; stty erase ^H -echoctl; echo ready")
    terminal.see("^ready")
    before = terminal.mode
    terminal.follow(WORK, command)
    terminal.see("p pause")
    assert terminal.mode != before
    if ending == "finish":
        terminal.let_agents_finish()
    elif isinstance(ending, str):
        terminal.press(ending)
    else:
        os.kill(terminal.jobs[0], ending)
    terminal.exit_code()
    assert terminal.mode == before
    assert terminal.tmux("display", "-p", "#{cursor_flag}#{alternate_on}") == "10\n"


@pytest.mark.parametrize("terminal", [["dash", "-i"], ["bash", "--norc"]], indirect=True)
def test_ctrl_z_bg_and_fg(terminal):
    before = terminal.mode
    terminal.run(WORK)
    terminal.see("p pause")
    terminal.press("C-z")
    terminal.see("Stopped")
    eventually(lambda: terminal.mode == before)
    terminal.enter("fg")
    eventually(lambda: terminal.screen.count("p pause") == 2)
    terminal.press("j")
    terminal.see("^> ")
    assert "Stopped" in terminal.screen, "the shell's lines were drawn over"

    terminal.press("C-z")
    eventually(lambda: terminal.screen.count("Stopped") == 2)
    terminal.enter("bg")
    terminal.enter("echo the shell has $((1 + 1))")
    terminal.see("the shell has 2")
    terminal.let_agents_finish()
    terminal.see("done 3 slow-a")
    eventually(lambda: not terminal.jobs)
    assert terminal.mode == before


@pytest.mark.parametrize("command", ["run", "watch"])
def test_a_silent_command_is_marked(terminal, command):
    terminal.follow(WORK, command)
    terminal.see(r"3 slow-a .* silent 1\d\.\ds")


def test_a_background_job_is_not_stopped_and_asks_nothing(terminal):
    terminal.enter("stty tostop; echo ready")
    terminal.see("^ready")
    before = terminal.mode
    terminal.run(QUESTIONS, "&")
    terminal.see(r"waiting 1: Ship it\?.*\n +flowtape answer wf_\S+ 1 VALUE")
    terminal.enter("echo typed")
    terminal.let_agents_finish()
    eventually(lambda: not terminal.jobs)
    assert terminal.summary["status"] == "paused"
    assert terminal.mode == before


def test_a_pager_keeps_the_keyboard(terminal):
    before = terminal.mode
    pager = 'stty -icanon -echo; key=$(head -c1); stty icanon echo; echo "got $key" >&2'
    terminal.run(WORK, f"| (exec 3<&0 </dev/tty; {pager}; cat <&3)")
    terminal.see("2 running")
    assert "p pause" not in terminal.screen
    terminal.press("x")
    terminal.see("p pause")
    terminal.let_agents_finish()
    terminal.exit_code()
    assert terminal.mode == before


@pytest.mark.parametrize("options", ["", "--quiet"])
def test_a_question_is_asked_until_the_answer_fits(terminal, options):
    terminal.run(QUESTIONS, f"{options} >$HOME/result")
    terminal.see(r'\| Ship it\?\n  \| \\x1b\[2JReally\?\n(.*\n)*.*"boolean"(.*\n)*answer 1>')
    terminal.let_agents_finish()
    eventually(lambda: terminal.summary["logs"])
    terminal.press("Enter")
    terminal.enter('{"ship": "yes"}')
    terminal.see("does not fit")
    terminal.enter('{"ship": true}')
    terminal.see(r"\| Why\?(.*\n)*answer 3>")
    terminal.press("-l", "日本語 spyx")
    terminal.press("BSpace", "Enter")
    assert terminal.exit_code() == 0
    result = json.loads((terminal.cli.home / "result").read_bytes())
    assert result[0] == [{"ship": True}, "日本語 spy"]
    assert options or "1/1,000 agents" in terminal.screen


@pytest.mark.parametrize("options", ["", "--quiet"])
def test_an_answer_from_another_shell_takes_the_question_away(terminal, options):
    terminal.run(QUESTIONS, options)
    terminal.see("answer 1>")
    terminal.press("-l", "half")
    terminal.see("answer 1> half")
    terminal.cli("answer", "last", "1", '{"ship": false}')
    terminal.see(r"Call 1 was answered elsewhere(.*\n)*answer 3>$")
    terminal.enter("whole")
    terminal.let_agents_finish()
    assert terminal.exit_code() == 0
    assert terminal.summary["result"][0] == [{"ship": False}, "whole"]


def test_watch_answers_and_a_question_can_wait(terminal):
    process = terminal.cli.start("run", terminal.cli.script(QUESTIONS))
    eventually(lambda: terminal.cli("ls", "--json").json)
    terminal.enter("flowtape watch last")
    terminal.see("answer 1>")
    terminal.press("Escape")
    terminal.see("^a answer")
    terminal.press("a")
    terminal.see("answer 1>")
    terminal.enter('{"ship": true}')
    terminal.see("answer 3>")
    terminal.tmux("set-buffer", "two\nlines\n", ";", "paste-buffer")
    eventually(lambda: len(terminal.orders) == 2)
    terminal.let_agents_finish()
    assert json.loads(process.communicate(timeout=60)[0])[0] == [{"ship": True}, "two\nlines"]


def test_the_end_of_input_pauses_a_quiet_run(terminal):
    terminal.run(ASK, "--quiet")
    terminal.see("answer 1>")
    terminal.press("C-d")
    assert terminal.exit_code() == 4


def test_a_run_that_waits_for_a_person_can_be_paused_and_resumed(terminal):
    terminal.run(ASK)
    terminal.see("answer 1>")
    terminal.press("Escape")
    terminal.see("^a answer")
    terminal.press("p", "y")
    assert terminal.exit_code() == 4
    terminal.enter("flowtape resume last")
    terminal.see(r"attempt 2(.*\n)*answer 1>")
    terminal.enter("Ada")
    terminal.see("^Ada$")
