"""A host that dies, and a store that cannot be written. tests/real has Codex's own sandbox."""

import os
import sys

import pytest

import flowtape


@pytest.mark.cold
@pytest.mark.parametrize("death", ["exit 0", "exit 1", "kill -9 $$"])
def test_a_host_that_dies_is_not_a_syntax_error(cli, monkeypatch, death):
    python = cli.write("python", f"#!/bin/sh\n{death}\n")
    python.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(python))
    script = cli.script("return 1")
    for command in (flowtape.check, lambda script: flowtape.run(script, backend="dry")):
        with pytest.raises(flowtape.FlowtapeError, match="found no fault in it") as raised:
            command(script)
        assert not isinstance(raised.value, flowtape.ScriptError)
        assert ":1:1" not in str(raised.value)


@pytest.fixture
def sandbox(cli, monkeypatch, tmp_path):
    """Call it to make the store read-only. The tests may run as root, whom no mode stops."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))

    def enter():
        access = os.access
        monkeypatch.setenv("CODEX_SANDBOX_NETWORK_DISABLED", "1")
        monkeypatch.setattr(
            os, "access", lambda path, mode: str(cli.store) not in str(path) and access(path, mode)
        )

    return enter


def test_new_runs_go_to_a_temporary_store_and_old_ones_are_still_found(cli, sandbox, tmp_path):
    script = cli.script("return 1")
    old = flowtape.run(script, backend="dry")
    sandbox()
    assert flowtape.load("last").run_id == old.run_id
    new = flowtape.run(script, backend="dry")
    (temporary,) = (tmp_path / "tmp").iterdir()
    assert os.listdir(temporary / "runs") == [new.run_id]
    assert [each.run_id for each in flowtape.list_runs()] == [new.run_id, old.run_id]
    assert (flowtape.load("last").run_id, flowtape.load(old.run_id).run_id) == (
        new.run_id,
        old.run_id,
    )

    # Someone else may have made a folder of that name.
    temporary.chmod(0o777)
    assert [each.run_id for each in flowtape.list_runs()] == [old.run_id]
