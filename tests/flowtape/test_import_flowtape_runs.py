"""`import` of a run that flowtape recorded on someone else's machine."""

import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

import flowtape
from flowtape._recorder.journal.storage.reader import read
from flowtape._recorder.journal.storage.rewrite import copied_lines
from flowtape.cli.main import group

GOLDEN = Path(__file__).parents[1] / "golden"


@pytest.fixture
def theirs(tmp_path):
    return shutil.copytree(GOLDEN / "format-2", tmp_path / "inbox/run")


@pytest.fixture
def colleague(cli, tmp_path, monkeypatch):
    """Calls one of the library's functions with another store."""

    def call(function, *arguments, **options):
        with monkeypatch.context() as patch:
            patch.setenv("FLOWTAPE_HOME", str(tmp_path / "their-store"))
            return function(*arguments, **options)

    return call


def set_id(folder, run_id):
    lines = list(copied_lines(read(folder / "journal.jsonl"), {"run_id": run_id}))
    (folder / "journal.jsonl").write_bytes(b"\n".join([*lines, b""]))


def test_runs_arrive_whole_and_once_with_progress(cli, theirs):
    shutil.copytree(GOLDEN / "format-1", theirs.with_name("older"))
    (theirs / "files/.DS_Store").touch()
    (theirs / "orders").mkdir()
    done = CliRunner().invoke(group, ["import", str(theirs.parent)])
    assert done.exit_code == 0, done.output
    assert "Importing run 1 of 2" in done.stderr
    original = flowtape.load(theirs)
    assert flowtape.audit(original.run_id).ok
    assert flowtape.changes(original.run_id).patch == flowtape.changes(theirs).patch != ""
    stored = {path.name for path in (cli.store / "runs" / original.run_id).iterdir()}
    assert stored == {"journal.jsonl", "run.json", "files"}
    assert flowtape.import_runs(theirs.parent).unchanged == 2
    with pytest.raises(flowtape.InputError, match="--trust"):
        flowtape.apply(original.run_id)


def test_a_copy_runs_none_of_their_code_and_keeps_none_of_their_settings(cli, colleague):
    source = "meta = {'name': 'p', 'description': 'd'}\nasync def main(args):\n    return 1\n"
    python = colleague(flowtape.run, cli.write("p.py", source), backend="dry")
    script = cli.script("return await agent('a')")
    command = colleague(flowtape.run, script, backend="command", command="cat")
    assert flowtape.import_runs(Path(python.path).parent).new == 2
    for function in (flowtape.replay, flowtape.resume, flowtape.plan):
        with pytest.raises(flowtape.InputError, match="--trust"):
            function(python.run_id)
    assert flowtape.resume(python.run_id, trust=True, backend="dry").result == 1
    assert flowtape.replay(python.run_id).identical
    with pytest.raises(flowtape.InputError, match="No backend is chosen"):
        flowtape.resume(command.run_id, rerun=1)


def test_a_copy_grows_with_its_original_until_the_two_part(cli, colleague):
    run = colleague(flowtape.run, cli.script("return 1"), backend="dry")
    flowtape.import_runs(Path(run.path, "run.json"))
    colleague(flowtape.resume, run.run_id)
    assert flowtape.import_runs(run.path).updated == 1
    mine = flowtape.resume(run.run_id, backend="dry")
    assert flowtape.import_runs(run.path).unchanged == 1
    colleague(flowtape.resume, run.run_id)
    assert "It stays" in flowtape.import_runs(run.path).errors[0].error
    assert (mine.attempts, flowtape.load(run.run_id).head) == (3, mine.head)


def test_your_own_run_stays_when_it_comes_back_resumed(cli, colleague):
    mine = flowtape.run(cli.script("return 1"), backend="dry")
    colleague(flowtape.import_runs, mine.path)
    theirs = colleague(flowtape.resume, mine.run_id, backend="dry")
    assert "is your own" in flowtape.import_runs(theirs.path).errors[0].error
    assert flowtape.load(mine.run_id).head == mine.head


def test_another_run_with_the_same_id_is_refused(cli, theirs):
    mine = flowtape.run(cli.script("return 1"), backend="dry")
    set_id(theirs, mine.run_id)
    assert "It stays" in flowtape.import_runs(theirs).errors[0].error
    assert flowtape.load(mine.run_id).head == mine.head


def edited(run, old, new):
    before, _, after = (run / "journal.jsonl").read_bytes().rpartition(old)
    (run / "journal.jsonl").write_bytes(before + new + after)


def linked(path):
    path.symlink_to(path.rename(path.with_name(".moved")))


@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (lambda run: linked(run / "journal.jsonl"), "is a link"),
        (lambda run: linked(run / "files"), "is a link"),
        (lambda run: linked(min((run / "files").iterdir())), "is a link"),
        (lambda run: (run / "files/odd name").touch(), "no file that flowtape writes"),
        (lambda run: set_id(run, "wf_a/../../b"), "no id that flowtape gives"),
        (lambda run: set_id(run, "wf_é"), "no id that flowtape gives"),
        (lambda run: edited(run, b'"format":2', b'"format":1'), "line was changed"),
        (lambda run: edited(run, b":1", b":2"), "end was changed"),
    ],
)
def test_links_odd_names_and_changed_lines_are_refused(cli, theirs, spoil, error):
    spoil(theirs)
    (refused,) = flowtape.import_runs(theirs).errors
    assert error in refused.error
    assert not cli.store.exists()
