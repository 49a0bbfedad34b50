import pytest
from msgspec.structs import replace

from flowtape._recorder.backends.apis.endpoint import find_endpoint
from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape.operations.settings.config import settings_for


def write_user_file(text):
    path = Context.current().user_config
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def settings_of(cli, run):
    return [event for event in cli.events(run) if event["event"] == "attempt"][-1]["settings"]


def test_flags_go_before_variables_before_the_project_before_the_user(cli):
    write_user_file('backend = "dry"\nmodel = "u"\nbudget = 1\nconcurrency = 1\nmax_agents = 1')
    project = '\ufeff# é\r\nmodel = "p"\r\nbudget = 2\r\n\r\nmax-agents = 2\r\n'
    (cli.project / "flowtape.toml").write_bytes(project.encode())
    cli("trust")
    variables = {"FLOWTAPE_MODEL": "v", "FLOWTAPE_BUDGET": "3", "FLOWTAPE_TIMEOUT": ""}
    run = cli("run", cli.script(""), "--model", "f", "--json", env=variables).json
    expected = {"backend": "dry", "model": "f", "budget": 3, "max_agents": 2, "concurrency": 1}
    expected |= {"trust_project": True, "from_project": ["max_agents"]}
    assert settings_of(cli, run) == expected

    resumed = cli("resume", "last", "--budget", "4", "--json", env={"FLOWTAPE_MODEL": "other"}).json
    assert settings_of(cli, resumed) == {**expected, "budget": 4}


@pytest.mark.parametrize(
    "line",
    [
        'command = "touch owned"',
        'permission_mode = "acceptEdits"',
        'allow-tools = ["Bash"]',
        '[endpoints]\nopenai = "URL/v1"',
        '[telemetry]\notlp = "URL"',
    ],
)
def test_a_project_cannot_set_commands_endpoints_or_permissions(cli, api, line):
    cli.write("flowtape.toml", line.replace("URL", api.url))
    done = cli("run", cli.script("await agent('a')"), "--backend", "dry", exit=2)
    assert "a project's file may not" in done.stderr


def test_a_bad_setting_names_itself_and_its_source(cli):
    command = ("run", cli.script(""), "--backend", "dry")
    assert "concurrency" in cli(*command, "--concurrency", "0", exit=2).stderr
    assert "max_cost" in cli(*command, "--max-cost", "nan", exit=2).stderr
    assert "FLOWTAPE_TIMEOUT" in cli(*command, env={"FLOWTAPE_TIMEOUT": "soon"}, exit=2).stderr
    cli.write("flowtape.toml", "max_agent = 3")
    assert "Did you mean max_agents?" in cli(*command, exit=2).stderr
    cli.write("flowtape.toml", "model = ")
    assert "flowtape.toml" in cli(*command, exit=2).stderr


def test_a_price_can_be_set(cli, api):
    cli.write("flowtape.toml", '[prices."own"]\ninput = 1.0\noutput = 10')
    run = cli.run("await agent('a')", "--model", "own", "--max-cost", "5", "--trust-project")
    assert run["usage"]["cost_usd"] == pytest.approx((1300 + 20 * 10) / 1e6)


@pytest.mark.parametrize("given", [{"retry_delay": "inf"}, {"model": "\udcff"}])
def test_a_setting_that_the_journal_could_not_hold_is_refused(cli, given):
    with pytest.raises(InputError, match=next(iter(given))):
        settings_for(Context.current(), given)


def test_a_base_url_is_kept_for_a_resume_unless_it_may_hold_a_secret(cli, api):
    def resumed_elsewhere(url):
        kept = settings_for(
            replace(Context.current(), environment={"OPENAI_BASE_URL": url}), {"backend": "openai"}
        )
        assert "secret" not in repr(kept)
        return find_endpoint("openai", "https://vendor.invalid", kept, {"OPENAI_API_KEY": "dummy"})

    assert resumed_elsewhere(f"{api.url}/api/v1").address == f"{api.url}/api/v1"
    with pytest.raises(InputError, match="Set it again"):
        resumed_elsewhere(f"{api.url}/secret/v1")


def test_a_misspelt_price_is_refused_and_not_taken_for_the_default(cli):
    cli.write("flowtape.toml", "[prices.own]\ninput = 1\noutput = 1\ncache_raed = 0.1")
    assert "cache_raed" in cli("run", cli.script("return 1"), "--backend", "dry", exit=2).stderr


def test_outside_git_a_parents_file_applies_unless_others_may_write_there(cli):
    cli.write("flowtape.toml", 'backend = "dry"')
    script = cli.script("return 1", "sub/flow.js")
    assert cli("run", script, cwd=script.parent).stdout == "1\n"
    cli.project.chmod(0o1777)
    assert "No backend is chosen" in cli("run", script, cwd=script.parent, exit=2).stderr


def test_allow_tools_may_be_repeated(cli):
    run = cli.run("return 1", "--allow-tools", "Edit,Write", "--allow-tools", "Bash(ls:*)")
    assert cli.events(run)[2]["settings"]["allow_tools"] == ["Edit", "Write", "Bash(ls:*)"]
