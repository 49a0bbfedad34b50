"""A run records its user, project and tags."""

import json
import shutil
from pathlib import Path

import pytest

import flowtape

RECORDING = Path(__file__).parents[1] / "replay/claude/recordings/parallel"


def test_a_run_records_its_user_project_and_tags_and_ls_finds_it(cli):
    cli.write("flowtape.toml", "")
    below = cli.write("src/a.txt", "").parent
    tags = ("--tag", "team=検索", "--tag", "query=a=b")
    run = cli.run("return 1", *tags, cwd=below, env={"USER": "ada"})
    stored = json.loads(Path(run["path"], "run.json").read_text())
    assert (stored["user"], stored["project"]) == ("ada", str(cli.project))
    assert stored["tags"] == {"team": "検索", "query": "a=b"}
    assert "tags team=検索, query=a=b" in cli("show", "last").stdout

    other = flowtape.run("flow.js", backend="dry", tags={"team": "ads"})
    assert [each["run_id"] for each in cli("ls", "--json", *tags).json] == [run["run_id"]]
    assert flowtape.list_runs(tags=["team=ads", "query=a=b"]) == []
    assert [each.run_id for each in flowtape.list_runs(tags="query=")] == [other.run_id]


def test_a_resume_keeps_tags_and_can_change_them(cli, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", "planted-secret-1")
    tags = {"a": "1", "b": "2", "c": "planted-secret-1"}
    run = flowtape.run(cli.script("return 1"), backend="dry", tags=tags)
    monkeypatch.setenv("FLOWTAPE_USER", "bob")
    fork = flowtape.resume(run, fork=True, tags=["b=", "d=4"])
    assert (fork.user, fork.tags) == ("bob", {"a": "1", "c": "[hidden]", "d": "4"})
    assert flowtape.load(run).user != "bob"


@pytest.mark.parametrize(
    "tags", ["team", "=x", "a b=c", {"a": 1}, {"a": "x" * 300}, [f"k{n}=v" for n in range(17)]]
)
def test_a_bad_tag_is_refused_before_anything_is_stored(cli, tags):
    with pytest.raises(flowtape.InputError, match="tag"):
        flowtape.run(cli.script("return 1"), backend="dry", tags=tags)
    assert not cli.store.exists()


def test_an_imported_run_is_the_users_only_if_it_is_in_their_own_folder(cli, monkeypatch):
    monkeypatch.setenv("USER", "ada")
    foreign = flowtape.load(RECORDING)
    assert (foreign.user, foreign.project) == (None, foreign.cwd)
    shutil.copytree(RECORDING, cli.home / ".claude")
    flowtape.import_runs()
    assert [(each.user, each.project) for each in flowtape.list_runs()] == [("ada", foreign.cwd)]


def test_usage_keeps_to_the_attempts_with_a_tag(cli, api):
    run = flowtape.run(cli.script("return agent(args)"), "a", tags="team=x")
    flowtape.resume(run, args="b", tags="team=y")
    flowtape.run("flow.js", "c")
    totals = [flowtape.usage(tags=tag).total for tag in ("team=x", "team=y", "team=")]
    assert [each["runs"] for each in totals] == [1, 1, 1]
    assert sum(each["input_tokens"] for each in totals) == flowtape.usage().total["input_tokens"]
    rows = cli("usage", "--tag", "team=y", "--requests", "--json").json["rows"]
    assert [(row["run_id"], row["attempt"]) for row in rows] == [(run.run_id, 2)]
    remarks = cli("usage", "--by", "tag:team,tag:teem").stderr
    assert "has the tag teem." in remarks and "has the tag team." not in remarks
