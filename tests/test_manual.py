"""The manual says what the product does."""

import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.cli import PROGRAM

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_the_commands_of_the_readme_work_in_their_order(cli, api):
    """All but the installing, which CI does, against the mock API and one of Claude Code's runs."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    lines = [line.rpartition("&& .venv/bin/")[2] for block in blocks for line in block.splitlines()]
    commands = [line for line in lines if line.startswith("flowtape ")]
    shutil.copytree(ROOT / "examples", cli.project / "examples")
    shutil.copytree(ROOT / "tests/replay/claude/recordings/parallel", cli.home / ".claude")
    kept = {
        name: value
        for name, value in cli.env.items()
        if name not in ("FLOWTAPE_BACKEND", "FLOWTAPE_MODEL")
    }
    env = {**kept, "PATH": f"{Path(PROGRAM).parent}:{cli.env['PATH']}"}
    for command in commands:
        done = subprocess.run(command, shell=True, env=env, capture_output=True, text=True)
        assert done.returncode == 0, f"{command}\n{done.stderr}"
    assert len(commands) == len(lines) - 1 and len(api.requests) == 4
    assert len(cli("ls", "--json").json) == 3
    assert (cli.project / "run.html").exists() and (cli.project / "spans.jsonl").exists()


def test_generated_pages_are_up_to_date():
    for path, text in runpy.run_path(ROOT / "docs/generate.py")["generated"]().items():
        assert path.read_text(encoding="utf-8") == text, "Run: python docs/generate.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_help_names_every_command_on_one_screen(cli):
    lines = cli("--help").stdout.splitlines()
    # The shell's next prompt takes the last of 24 lines.
    assert len(lines) < 24 and max(map(len, lines)) < 80
    modules = {each.stem.strip("_") for each in ROOT.glob("flowtape/cli/commands/*.py")}
    columns = {line[start : start + 10].strip() for line in lines for start in (9, 45)}
    assert modules - columns == {"init", "hook"}
