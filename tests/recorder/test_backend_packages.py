"""Backends from other packages. `.ci/package.sh` installs the example with a real installer."""

import importlib.metadata
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

import flowtape
from flowtape._recorder import backends

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/backend-package"
HEAD = "import flowtape\nclass It(flowtape.BackendPlugin):\n"
ECHO = HEAD + "    async def ask(self, task, progress): return 'from the package'\n"


@pytest.fixture
def install(tmp_path, monkeypatch):
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)

    def install(code, names=("mine",), package="acme", folder=site):
        (info := folder / f"{package}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {package}\nVersion: 1.0\n")
        entries = "".join(f"{name} = acme:It\n" for name in names)
        (info / "entry_points.txt").write_text(f"[flowtape.backends]\n{entries}")
        (folder / "acme.py").write_text(code)

    yield install
    sys.modules.pop("acme", None)


@pytest.fixture
def flow(cli):
    def write(body="return await agent('hello')"):
        return cli.write("flow.js", f"export const meta = {{name: 'f', description: 'd'}}\n{body}")

    return write


def with_ask(body, promises="metered = True"):
    ask = "async def ask(self, task, progress):\n" + textwrap.indent(textwrap.dedent(body), "    ")
    return HEAD + textwrap.indent(f"{promises}\n{ask}\n", "    ")


def test_the_guide_shows_the_example_and_it_runs(install, flow, monkeypatch):
    guide = (ROOT / "docs/writing-a-backend.md").read_text()
    code = (EXAMPLE / "flowtape_canned.py").read_text()
    assert code in guide and (EXAMPLE / "pyproject.toml").read_text() in guide
    install(f"{code}\nIt = Canned")
    with pytest.raises(flowtape.InputError, match="mine backend cannot start: Set CANNED_ANSWERS"):
        flowtape.run(flow(), backend="mine")
    monkeypatch.setenv("CANNED_ANSWERS", str(EXAMPLE / "answers.json"))
    run = flowtape.run(flow(), backend="mine", max_tokens=10)
    assert (run.result, run.usage.output_tokens) == ("A canned answer.", 1)


def test_a_failed_try_is_counted_and_retried_and_the_backend_is_closed(install, flow):
    body = """
        self.log.append(self.options.permission_mode)
        progress.request(input_tokens=3, output_tokens=2)
        if len(self.log) == 1:
            raise flowtape.BackendError("server", "busy")
        return "done"
    """
    install(with_ask(body, "log = []\nasync def close(self): self.log.append('closed'); 1 / 0"))
    run = flowtape.run(flow(), backend="mine", retry_delay=0, permission_mode="acceptEdits")
    assert (run.result, run.usage.output_tokens) == ("done", 4)
    assert sys.modules["acme"].It.log == ["acceptEdits", "acceptEdits", "closed"]


def test_the_cache_serves_only_the_same_version_of_a_package(install, flow, tmp_path):
    install(with_ask("self.log.append(1); return str(len(self.log))", "sealed = True\nlog = []"))
    results = [flowtape.run(flow(), backend="mine", cache=True).result for _ in range(2)]
    (tmp_path / "site/acme-1.0.dist-info/METADATA").write_text("Name: acme\nVersion: 1.1\n")
    results += [flowtape.run(flow(), backend="mine", cache=True).result for _ in range(2)]
    assert results == ["1", "1", "2", "2"]


def test_a_vendors_model_is_priced_by_the_list(install, flow):
    install(with_ask("progress.request(input_tokens=1_000_000, output_tokens=0); return 'a'"))
    run = flowtape.run(flow(), backend="mine", model="gpt-4o", max_cost=9)
    assert (run.result, run.usage.cost_usd) == ("a", 2.5)


def test_a_cap_stops_a_try_between_requests(install, flow):
    body = """
        for _ in range(9):
            progress.request(input_tokens=5, output_tokens=5)
            progress.check_caps()
        return "done"
    """
    install(with_ask(body))
    run = flowtape.run(flow(), backend="mine", max_tokens=25)
    assert (run.status, run.usage.output_tokens) == ("paused", 15)


def test_caps_are_refused_unless_tokens_are_reported(install, flow):
    install(ECHO)
    with pytest.raises(flowtape.InputError, match="reports no tokens"):
        flowtape.run(flow(), backend="mine", max_tokens=10)
    sys.modules["acme"].It.metered = True
    assert flowtape.run(flow(), backend="mine", max_tokens=10).status == "paused"


@pytest.mark.parametrize(
    ("code", "problem"),
    [
        ("import missing_thing", "No module named 'missing_thing'"),
        ("raise SystemExit(0)", "cannot be imported .SystemExit"),
        ("It = print", "not a subclass"),
        (HEAD + "    def ask(self, task, progress): pass", "needs `async def ask"),
        (ECHO + "    concurrency = 0", "concurrency must be"),
        (ECHO + "    sealed = 'no'", "sealed must be"),
        (ECHO + "    def __init__(s, o): raise OSError(o.environment['ACME_API_KEY'])", "OSError"),
    ],
)
def test_a_broken_package_is_named_with_its_fault(install, flow, monkeypatch, code, problem):
    monkeypatch.setenv("ACME_API_KEY", "hunter2hunter2")
    install(code)
    with pytest.raises(flowtape.InputError, match=f"acme 1.0, is broken: .*{problem}") as error:
        flowtape.run(flow(), backend="mine")
    assert "hunter2" not in str(error.value)


def test_unknown_and_contested_names_import_nothing(install, flow):
    install(ECHO, ("mine", "function", "dry"))
    install(ECHO, package="other")
    with pytest.raises(flowtape.InputError, match=r"acme 1\.0 and other 1\.0 each have"):
        flowtape.run(flow(), backend="mine")
    with pytest.raises(flowtape.InputError, match=r"no backend 'function'(?s:.*)mine +from acme"):
        flowtape.run(flow(), backend="function")
    assert "acme" not in sys.modules


def test_a_built_in_name_searches_no_packages(install, flow, monkeypatch):
    install(ECHO, ("command",))
    searches = []
    monkeypatch.setattr(importlib.metadata.Distribution, "discover", lambda **k: searches.append(k))
    assert flowtape.run(flow(), backend="command", command="cat").result == "hello"
    assert not searches


def test_only_a_trusted_project_chooses_one(install, flow, cli):
    install(ECHO)
    cli.write("flowtape.toml", 'backend = "mine"')
    with pytest.raises(flowtape.InputError, match=r"not trusted.*backend 'mine'"):
        flowtape.run(flow())
    assert "acme" not in sys.modules
    run = flowtape.run(flow(), trust_project=True)
    assert run.result == "from the package"
    with pytest.raises(flowtape.InputError, match="not trusted"):
        flowtape.resume(run, rerun="1")


def test_a_projects_own_files_are_no_package(install, flow, cli, monkeypatch):
    install(ECHO, folder=cli.project)
    monkeypatch.syspath_prepend(cli.project)
    with pytest.raises(flowtape.InputError, match="no backend 'mine'"):
        flowtape.run(flow(), backend="mine")


def test_a_strangers_recording_imports_nothing(install, flow, tmp_path):
    install(ECHO)
    run = flowtape.run(flow("return await agent('hello', {backend: 'mine'})"), backend="mine")
    theirs = shutil.copytree(run.path, tmp_path / "theirs")
    flowtape.remove(run)
    del sys.modules["acme"]
    flowtape.replay(theirs), flowtape.audit(theirs), flowtape.plan(theirs)
    with pytest.raises(flowtape.InputError, match="No backend is chosen"):
        flowtape.resume(theirs, rerun="1")
    resumed = flowtape.resume(theirs, rerun="1", backend="command", command="cat")
    assert resumed.status == "paused"
    flowtape.remove(resumed)
    backends.remove_session("mine", "a-session-that-it-names", {})
    assert "acme" not in sys.modules
