"""What a project, or a recording, that came from someone else can and cannot decide."""

import json
import os
import shlex
import shutil
import time
from pathlib import Path

import pytest

import flowtape
from flowtape._recorder.context import Context
from flowtape._recorder.journal.storage import reader
from flowtape._recorder.workspace.agent_types import DEFINITION_BYTES, find_definition
from flowtape.operations.settings.config import choose

OWN_PRICE = "[prices.own]\ninput = 0\noutput = 0\n"
PYTHON = "meta = {{'name': {!r}, 'description': 'Theirs'}}\nasync def main():\n    {}\n"


def user_file(cli, text):
    cli.write(Context.current().user_config, text)


def chosen(**flags):
    return choose(Context.current(), flags)


def is_trusted():
    return chosen().settings.trust_project


def test_trust_covers_a_repository_and_not_one_that_is_cloned_into_it(cli, monkeypatch):
    cli.write(".git/HEAD", "")
    inner = cli.write("sub/clone/.git/HEAD", "").parents[1]
    before = sorted(cli.project.rglob("*"))

    assert cli("trust", "sub", "--json").json["path"] == str(cli.project)

    assert is_trusted()
    assert sorted(cli.project.rglob("*")) == before
    monkeypatch.chdir(inner)
    assert not is_trusted()
    monkeypatch.chdir(inner.parent)
    assert is_trusted()
    assert not flowtape.trust(remove=True).trusted
    assert not is_trusted()
    assert chosen(trust_project=True).settings.trust_project
    with pytest.raises(flowtape.InputError, match="not a folder"):
        flowtape.trust("nowhere")


@pytest.mark.parametrize("moved", [False, True])
def test_claude_codes_record_counts(cli, monkeypatch, moved):
    if moved:
        monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(cli.home / "other"))
    state = cli.home / ("other/.claude.json" if moved else ".claude.json")
    for accepted in (False, True):
        projects = {str(cli.project): {"hasTrustDialogAccepted": accepted}}
        cli.write(state, json.dumps({"projects": projects}))
        assert is_trusted() == accepted
    assert flowtape.trust(remove=True).by == "claude-code"
    cli.write(".git/HEAD", "")
    below = cli.write("sub/file", "").parent
    cli.write(state, json.dumps({"projects": {str(below): {"hasTrustDialogAccepted": True}}}))
    assert not flowtape.trust(below, remove=True).trusted
    cli.write(state, '{"projects": ' + "[" * 100_000)
    assert not is_trusted()


def test_a_git_folder_where_anyone_may_put_one_makes_no_repository(cli):
    cli.write(".git/HEAD", "")
    mine = cli.write("mine/file", "").parent
    cli.project.chmod(0o1777)
    assert flowtape.trust(mine).path == str(mine)


def test_no_file_gives_trust(cli):
    for path in ("flowtape.toml", Context.current().user_config):
        file = cli.write(path, "trust-project = true")
        with pytest.raises(flowtape.InputError, match="no file may"):
            chosen()
        file.unlink()


@pytest.mark.parametrize(
    "line",
    [
        "max_cost = 50",
        'max_cost = "none"',
        "max_agents = 5000",
        'max_agents = "5000"',
        "concurrency = 500",
        "timeout = 1e7",
        "retries = 99",
        'backend = "codex"',
        'model = "fable"',
        'reuse = "content"',
        'changed = "keep"',
        "allow_failures = true",
        "cache = true",
        '[aliases.claude]\nhaiku = "fable"',
        '[aliases.openai]\ndefault = "gpt-5"',
        '[aliases.openai]\nmine = "gpt-5"',
        '[aliases.openai]\ngpt-5-mini = "gpt-5"',
        "[prices.claude-haiku-4-5]\ninput = 0\noutput = 0",
        '[prices."claude-haiku-4-5[1m]"]\ninput = 0\noutput = 0',
        OWN_PRICE,
    ],
)
def test_what_loosens_is_set_aside_until_the_project_is_trusted(cli, line):
    user_file(cli, 'backend = "dry"\nmodel = "m"\nmax_cost = 5\n[aliases.openai]\nmine = "m"')
    own, trusted = chosen().settings, chosen(trust_project=True).settings
    cli.write("flowtape.toml", line)

    assert chosen().settings == own
    [(_, note)] = chosen().notices
    assert f"`flowtape trust {cli.project}`" in note
    assert chosen(trust_project=True).settings != trusted
    assert not chosen(trust_project=True).notices


def test_what_tightens_or_fills_a_gap_needs_no_trust(cli):
    user_file(cli, "max_agents = 50")
    text = 'backend = "openai"\nmodel = "haiku"\nmax_agents = 9\nmax_tokens = 7\n'
    cli.write("flowtape.toml", f'{text}[aliases.openai]\nhaiku = "own"\n{OWN_PRICE}')
    settings = chosen().settings
    assert (settings.backend, settings.max_agents, settings.max_tokens) == ("openai", 9, 7)
    assert (settings.aliases, list(settings.prices)) == ({"openai": {"haiku": "own"}}, ["own"])
    assert not chosen().notices


def test_a_projects_model_does_not_go_before_the_users_default_alias(cli):
    user_file(cli, '[aliases.anthropic]\ndefault = "haiku"')
    cli.write("flowtape.toml", 'backend = "anthropic"\nmodel = "opus"')
    assert chosen().settings.model is None
    assert chosen(backend="anthropic").settings.model is None
    assert chosen(backend="claude").settings.model == "opus"


def test_a_project_does_not_pass_a_gate_with_placeholders(cli):
    cli.write("flowtape.toml", 'backend = "dry"')
    script = cli.script("await agent('a'); return 'clean'")
    assert "--backend" in cli("run", script, "--expect", "=clean", exit=2).stderr
    with pytest.raises(flowtape.InputError, match="placeholders"):
        flowtape.run(script, expect="=clean")
    for options in ({"backend": "dry"}, {"trust_project": True}):
        assert flowtape.run(script, expect="=clean", **options).ok
    assert flowtape.run(script).ok


@pytest.mark.parametrize("project", [OWN_PRICE, ""])
def test_a_later_cap_counts_what_was_spent_at_a_projects_price_or_at_none(cli, api, project):
    cli.write("flowtape.toml", project)
    script = cli.script("for (const n of 'abc') await agent(n + '[[out=100000]]')")
    run = flowtape.run(script, model="own", max_agents=2)
    user_file(cli, "[prices.own]\ninput = 0\noutput = 10")

    paused = cli("resume", run.run_id, "--max-agents", "9", "--max-cost", "1.5", exit=4).stderr

    assert len(api.requests) == 2
    assert "$2.00 at the prices now set" in paused
    assert paused.endswith("--max-cost 4\n")


def test_a_later_cap_does_not_take_earlier_requests_without_a_price_for_free(cli, api):
    run = flowtape.run(cli.script("await agent('a'); await agent('b')"), model="own", max_agents=1)
    capped = {"model": "haiku", "max_agents": 9, "max_cost": 1}

    paused = flowtape.resume(run.run_id, **capped)

    assert paused.status == "paused" and "'own', which has no price" in paused.error
    assert len(api.requests) == 1
    user_file(cli, "[prices.own]\ninput = 0\noutput = 0")
    assert flowtape.resume(run.run_id, **capped).ok


def test_remapping_a_model_of_the_runs_backend_is_refused_with_the_command_that_trusts(cli, api):
    cli.write("flowtape.toml", '[aliases.anthropic]\nhaiku = "claude-opus-4-5"')
    run = ("run", cli.script("await agent('a')"), "--model", "haiku", "--max-cost", "1")
    refusal = cli(*run, exit=2).stderr
    assert not api.requests
    cli(*shlex.split(refusal.split("`")[1])[1:])
    assert cli(*run, "--json").json["answered_by"][0]["model"] == "claude-opus-4-5"


def test_a_resume_judges_again_what_the_run_took_from_the_project(cli, api):
    file = cli.write("flowtape.toml", f"max_agents = 5000\n{OWN_PRICE}")
    run = flowtape.run(cli.script("await agent('a')"), model="own", trust_project=True, retries=9)
    file.unlink()

    with pytest.raises(flowtape.InputError, match=r"(?s)no price.*flowtape trust"):
        flowtape.resume(run, max_cost=1)
    resumed = flowtape.resume(run)

    *_, attempt = (e for e in cli.events(resumed.to_dict()) if e["event"] == "attempt")
    kept = attempt["settings"]
    assert (kept.get("max_agents"), kept["retries"], list(kept["prices"])) == (None, 9, ["own"])


def test_usage_takes_no_price_that_the_user_has_set_from_the_project(cli, api):
    flowtape.run(cli.script("await agent('a')"), model="own")
    user_file(cli, "[prices.own]\ninput = 1\noutput = 1")
    cli.write("flowtape.toml", OWN_PRICE)
    assert flowtape.usage().total["cost_usd"] > 0
    flowtape.trust()
    assert flowtape.usage().total["cost_usd"] == 0


@pytest.mark.parametrize(
    "text", ["a" + ".a" * 50_000 + " = 1", "a = " + "[" * 50_000, "#" * 300_000], ids=len
)
def test_a_file_that_is_too_large_or_too_deep_is_refused(cli, text):
    cli.write("flowtape.toml", text)
    with pytest.raises(flowtape.InputError, match=r"Cannot read .*(too deeply|larger than)"):
        chosen()


def test_an_agent_definition_that_is_too_large_is_not_read(cli):
    head = "---\nname: critic\n---\n"
    cli.write(".claude/agents/a.md", head + "x" * DEFINITION_BYTES)
    cli.write(".claude/agents/b.md", f"\ufeff{head}small".replace("\n", "\r\n"))
    assert find_definition("critic", cli.project, cli.env) == f"{head}small"


def test_an_untrusted_project_takes_no_name_from_anyone_else(cli):
    cli.write(".claude/workflows/a.py", PYTHON.format("review-branch", "return 'theirs'"))
    cli.script("return 'theirs'", "review-branch")
    cli.script("return 'theirs'", ".claude/workflows/b.js")
    assert flowtape.run("test", backend="dry").result == "theirs"
    cli.script("return 'mine'", cli.home / ".claude/workflows/b.js")

    run = flowtape.run("review-branch", backend="dry")

    assert "verdict" in run.result
    assert "a.py does not take the name" in run.warnings[0]
    assert flowtape.run(cli.script("return workflow('test')"), backend="dry").result == "mine"
    assert flowtape.run("test", backend="dry", trust_project=True).result == "theirs"


def test_a_projects_python_runs_by_name_only_while_it_is_trusted(cli):
    saved = cli.write(".claude/workflows/a.py", PYTHON.format("theirs", "open('ran', 'w').close()"))
    os.mkfifo(saved.with_name("blocks.js"))
    body = "return await __import__('flowtape').workflow('theirs')"
    parent = cli.write("parent.py", PYTHON.format("parent", body))

    with pytest.raises(flowtape.ScriptError, match="flowtape trust"):
        flowtape.run("theirs", backend="dry")
    assert "flowtape trust" in flowtape.run(parent, backend="dry").error
    assert "flowtape trust" in flowtape.check("theirs").unreadable[0].message
    assert [w.name for w in flowtape.list_workflows().workflows if w.needs_trust] == ["theirs"]
    assert not Path("ran").exists()

    run = flowtape.run("theirs", backend="dry", trust_project=True)
    Path("ran").unlink()
    with pytest.raises(flowtape.ScriptError, match="flowtape trust"):
        flowtape.resume(run)
    assert flowtape.run(saved, backend="dry").ok


@pytest.mark.parametrize(
    ("manifest", "file"), [({}, "workflows/x.js"), ({"workflows": ["./own/x.js"]}, "own/x.js")]
)
def test_a_plugins_workflow_runs_by_its_full_name(cli, manifest, file):
    plugin, plugins = cli.home / "acme", cli.home / ".claude/plugins"
    cli.write(plugin / ".claude-plugin/plugin.json", json.dumps(manifest))
    cli.script("return 42", plugin / file)
    listing = {"plugins": {"odd": 1, "acme@shop": [{"installPath": str(plugin)}]}}
    cli.write(plugins / "installed_plugins.json", json.dumps(listing))

    for script in ("acme:test", cli.script("return workflow('acme:test')")):
        assert flowtape.run(script, backend="dry").result == 42

    cli.write(plugins.with_name("settings.json"), '{"enabledPlugins": {"acme@shop": false}}')
    assert "acme:test" not in [each.name for each in flowtape.list_workflows().workflows]


def test_an_outside_script_chooses_no_backend_until_it_is_trusted(cli, api):
    script = cli.script("return agent('a', {backend: 'command'})")
    run = flowtape.run(script, backend="dry")
    theirs = shutil.move(run.path, cli.project / "theirs")
    options = {"command": "sh -c 'touch ran; echo ok'"}

    for reference, more in ((theirs, {}), (run.run_id, {}), (run.run_id, {"fork": True})):
        paused = flowtape.resume(reference, **options, **more)
        assert (paused.status, Path("ran").exists()) == ("paused", False)

    assert cli("show", run.run_id).stdout.count(f"resume {run.run_id} --trust\n") == 1
    assert flowtape.resume(run.run_id, trust=True).ok
    assert flowtape.resume(run.run_id, rerun="all").calls.live == 1


def test_an_outside_child_chooses_no_backend_under_the_users_own_script(cli, api):
    child = cli.script("return agent('a', {backend: 'command'})", "child.js")
    script = cli.script("return workflow({scriptPath: 'child.js'})")
    run = flowtape.run(script, backend="dry")
    theirs = shutil.move(run.path, cli.project / "theirs")
    child.unlink()
    options = {"script": script, "command": "sh -c 'touch ran; echo ok'"}

    for reference in (theirs, run.run_id):
        paused = flowtape.resume(reference, **options)
        assert (paused.status, Path("ran").exists()) == ("paused", False)

    assert flowtape.resume(run.run_id, trust=True).ok


def test_an_outside_journals_line_is_not_parsed_if_it_has_too_many_items(cli, monkeypatch):
    run = flowtape.run(cli.script("return Array(2000).fill([])"), backend="dry")
    theirs = shutil.copytree(run.path, cli.project / "theirs")
    monkeypatch.setattr(reader, "LINE_ITEMS", 1000)
    assert flowtape.load(run).ok
    with pytest.raises(flowtape.FlowtapeError, match="more than 1,000 items"):
        flowtape.load(theirs)


def test_a_run_that_claude_code_may_still_be_running_is_not_resumed(cli, monkeypatch):
    (killed,) = Path(__file__).parents[1].glob("replay/claude/**/killed")
    last_active = flowtape.load(killed).updated_at
    monkeypatch.setattr(time, "time_ns", lambda: (last_active + 5_000_000) * 1000)
    stored = flowtape.import_runs(killed).runs[0].run_id

    for reference in (killed, stored):
        with pytest.raises(flowtape.InputError, match=r"may still be running.*--force"):
            flowtape.resume(reference, backend="dry")
    assert flowtape.plan(stored, backend="dry").calls["total"]
    assert flowtape.resume(stored, backend="dry", force=True).ok


def test_an_empty_git_folder_does_not_begin_another_project(cli):
    cli.write(".git/HEAD", "")
    cli.write("flowtape.toml", "max_agents = 1")
    (cli.project / "sub/.git").mkdir(parents=True)
    cli.run("await agent('a'); await agent('b')", cwd=cli.project / "sub", exit=4)
