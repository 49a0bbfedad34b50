"""What holds of `--temporal` without a server. tests/real/test_temporal.py has the rest."""

import shutil
import socket
import subprocess
import sys

import pytest

import flowtape


@pytest.fixture
def closed_port():
    """An address of our own at which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def python(cli, program):
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, env=cli.env
    )
    return done.stdout + done.stderr


def test_without_the_option_nothing_of_temporal_is_imported_or_needed(cli, api, closed_port):
    cli.script("return await agent('hello')")
    said = python(
        cli,
        "import sys, flowtape\n"
        "flowtape.worker, flowtape.WorkerEvent\n"
        "print(flowtape.resume(flowtape.run('flow.js'), rerun='all').result)\n"
        "print([name for name in sys.modules if 'temporal' in name or 'remote_call' in name])\n"
        "sys.modules['temporalio'] = None\n"
        f"flowtape.run('flow.js', temporal='{closed_port}')",
    )
    assert said.startswith("R:hello\n[]\n")
    assert said.endswith("pip install 'flowtape[temporal]'\n")


@pytest.mark.parametrize("line", ['temporal = "127.0.0.1:1"', 'queue = "theirs"'])
def test_a_project_cannot_say_where_calls_go(cli, line):
    cli.write("flowtape.toml", line)
    with pytest.raises(flowtape.InputError, match="may not, trusted or not"):
        flowtape.run(cli.script("return 1"), backend="dry", trust_project=True)


def test_a_strangers_recording_cannot_either(cli, api, closed_port, tmp_path):
    run = flowtape.run(
        cli.script("return await agent('hello')"), backend="dry", temporal=closed_port
    )
    theirs = shutil.copytree(run.path, tmp_path / "theirs")
    assert flowtape.resume(theirs, fork=True, trust=True).result == "R:hello"
    assert flowtape.resume(run, backend="anthropic", temporal="none").result == "R:hello"


@pytest.mark.parametrize("address", ["localhost", "https://me:secret@localhost:7233", "a b:1"])
def test_an_address_is_a_host_and_a_port(cli, address):
    with pytest.raises(flowtape.InputError, match="must be HOST:PORT") as refused:
        flowtape.run(cli.script("return 1"), backend="dry", temporal=address)
    assert "secret" not in str(refused.value)
