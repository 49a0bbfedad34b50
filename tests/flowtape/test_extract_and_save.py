"""`extract` and `save`: a run as plain files, and its script as a named workflow."""

import json
import shutil
from pathlib import Path

import pytest

import flowtape

RECORDED = Path(__file__).parents[1] / "replay/claude/recordings/parallel"


def tree(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes().decode() for path in paths}


def named(cli, name):
    text = f"export const meta = {{description: 'é', 'name': {json.dumps(name)}}}\nreturn 'name'"
    return flowtape.run(cli.write("flow.js", text), backend="dry")


def test_extract_writes_each_call_whatever_its_label(cli):
    script = cli.script(
        """await agent('a\\r\\n', {label: '../../up'})
        await agent('{"n": 1}', {label: '../../up', schema: {type: 'object'}})
        await agent('fail', {label: '界'.repeat(300)})
        await agent('b', {label: '/\\0'})
        return args"""
    )
    run = flowtape.run(script, [1], backend=lambda task: task.prompt.replace("fail", "") or None)
    flowtape.resume(run, backend=lambda task: None)
    listed = cli("extract", "last", "out", "--json").json["files"]
    files = tree(cli.project / "out")
    assert sorted(listed) == sorted(files)
    assert files["script.js"] == script.read_text()
    assert json.loads(files["args.json"]) == json.loads(files["result.json"]) == [1]
    assert files["calls/001-up/prompt.txt"] == files["calls/001-up/result.txt"] == "a\r\n"
    assert json.loads(files["calls/002-up/result.json"]) == {"n": 1}
    assert "returned None" in files[f"calls/003-{'界' * 48}/error.txt"]
    assert json.loads(files["calls/004/call.json"])["label"] == "/\0"
    for taken in ("out", "flow.js", "flow.js/x", cli.store / "runs/new"):
        with pytest.raises(flowtape.InputError):
            flowtape.extract(run, taken)
    assert tree(cli.project / "out") == files


def test_a_saved_script_runs_by_its_new_name_and_is_never_overwritten(cli):
    run = named(cli, "old")
    path = Path(cli("save", "last", "--name", "new", "--json").json["path"])
    assert path == cli.project / ".claude/workflows/new.js"
    assert path.read_text() == (cli.project / "flow.js").read_text().replace("old", "new")
    assert flowtape.run("new", backend="dry").result == "name"
    path.rename(path.with_name("old.js"))
    for name in ("new", None):
        with pytest.raises(flowtape.InputError, match="--name"):
            flowtape.save(run, name=name)
    assert flowtape.save(run, user=True).path == str(cli.home / ".claude/workflows/old.js")


def test_a_strangers_name_reaches_no_other_place_and_hides_no_workflow(cli):
    saved = flowtape.save(named(cli, "../../up"))
    assert (saved.name, Path(saved.path).parent) == ("up", cli.project / ".claude/workflows")
    run = named(cli, "bughunt")
    for name in (None, "../x", "", "a.js"):
        with pytest.raises(flowtape.InputError, match="--name"):
            flowtape.save(run, name=name, user=True)
    assert "still runs" in flowtape.save(run, name="bughunt").notes[0]
    shutil.rmtree(cli.project / ".claude")
    (cli.project / ".claude").symlink_to(cli.home)
    with pytest.raises(flowtape.InputError, match="link"):
        flowtape.save(run, name="x")


def test_python_from_outside_is_saved_only_with_trust(cli, tmp_path):
    text = "meta = {'description': 'é', 'name': 'old'}\nasync def main():\n    return 1\n"
    run = flowtape.run(cli.write("flow.py", text), backend="dry")
    theirs = shutil.copytree(run.path, tmp_path / "theirs")
    with pytest.raises(flowtape.InputError, match="--trust"):
        flowtape.save(theirs, user=True)
    flowtape.save(theirs, name="new", user=True, trust=True)
    assert flowtape.run("new", backend="dry").result == 1


def test_both_take_a_run_of_claude_codes(cli, tmp_path):
    (run,) = shutil.copytree(RECORDED, tmp_path / "theirs").rglob("subagents/workflows/wf_*")
    done, saved = flowtape.extract(run, "out"), flowtape.save(run)
    files = tree(cli.project / "out")
    assert Path(saved.path).read_text() == files["script.js"]
    assert done.calls == sum(name.endswith("/result.txt") for name in files) > 0
    assert flowtape.run(saved.name, backend="dry").status == "completed"
