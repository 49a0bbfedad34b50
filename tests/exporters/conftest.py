import pytest
from click.testing import CliRunner

from flowtape._recorder.context import Context
from flowtape.cli.main import group
from tests.support.otlp import Receiver


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def flowtape(monkeypatch):
    """A command that runs no script, in this process, where it starts at once and waits little."""
    monkeypatch.setattr("flowtape.operations.store.export.RETRY_SECONDS", 0.5)

    def invoke(*arguments, exit=0, **env):
        result = CliRunner().invoke(group, map(str, arguments), env=env, catch_exceptions=False)
        assert result.exit_code == exit, result.output
        return result

    return invoke


@pytest.fixture
def user_config():
    path = Context.current().user_config
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
