import fcntl
import gc
import os
import signal
from contextlib import closing

import pytest
from hypothesis import settings

from tests.support.cli import Cli
from tests.support.mock_api import MockApi
from tests.support.warm import Warm

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Only a hang takes this long, even on a machine that is busy with other work.
TEST_SECONDS, REAL_TEST_SECONDS = 300, 1800


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="start every command and host anew")


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    # One more than there are cores, because tests spend about a third of their time waiting.
    return (yield) + 1


def pytest_configure():
    # A shell starts a background job with SIGINT ignored, and every command that a test starts
    # would inherit that. A handler is not inherited.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Let one worker compile a test module's assertions. The others then find them cached."""
    if not isinstance(collector, pytest.Module):
        return (yield)
    with collector.path.open("rb") as module:
        fcntl.flock(module, fcntl.LOCK_EX)
        return (yield)


def pytest_collection_finish():
    # The collected tests stay to the end, and every full garbage collection would visit them.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def deadline(request):
    """Fail a test that hangs, whatever it waits for, with a traceback that shows where."""
    seconds = REAL_TEST_SECONDS if request.node.get_closest_marker("real") else TEST_SECONDS
    before = signal.signal(signal.SIGALRM, lambda *_: pytest.fail(f"No end after {seconds} s."))
    # It repeats, because the clean-up after the failure may hang too.
    signal.setitimer(signal.ITIMER_REAL, seconds, 10)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)


@pytest.fixture(scope="session")
def warm():
    with closing(Warm()) as warm:
        yield warm


@pytest.fixture(autouse=True)
def cli(request, tmp_path, monkeypatch):
    """The command. Tests of the Python API get the same scrubbed environment and folder."""
    cli = Cli(tmp_path)
    marks = {mark.name for mark in request.node.iter_markers()}
    if not request.config.getoption("cold") and marks.isdisjoint({"real", "cold"}):
        cli.warm = request.getfixturevalue("warm")
        for shortcut in cli.warm.shortcuts:
            monkeypatch.setattr(*shortcut)
    for name in [name for name in os.environ if not name.startswith("PYTEST_")]:
        monkeypatch.delenv(name)
    for name, value in cli.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(cli.project)
    yield cli
    cli.kill_all()


@pytest.fixture
def api(cli, monkeypatch):
    """A mock model API, which `cli` and the Python API then use through `anthropic`."""
    with MockApi() as api:
        cli.env.update(
            FLOWTAPE_BACKEND="anthropic",
            FLOWTAPE_MODEL="claude-haiku-4-5",
            FLOWTAPE_RETRY_DELAY="0.01",
            ANTHROPIC_BASE_URL=api.url,
            ANTHROPIC_API_KEY="dummy-key",
            OPENAI_BASE_URL=f"{api.url}/v1",
            OPENAI_API_KEY="dummy-key",
        )
        for name, value in cli.env.items():
            monkeypatch.setenv(name, value)
        yield api
