"""The manual says what the product does."""

import re
import runpy
import shutil
from itertools import takewhile
from pathlib import Path

import pytest
from msgspec.structs import replace

from flowtape import FilesChanged
from tests.support.console import Step, follow, steps_of
from tests.support.file_agents import Project

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
TUTORIAL = "docs/tutorial.md"


def read(name):
    return (ROOT / name).read_text(encoding="utf-8")


def table_rows(text):
    return [line[2:-2].split(" | ") for line in text.splitlines() if line.startswith("| ")]


@pytest.fixture
def tutorial_files(cli):
    for name, text in re.findall(r" as `(\S+)`:\n\n```\w+\n(.*?)```", read(TUTORIAL), re.DOTALL):
        cli.write(name, text)


def test_the_tutorial_shows_what_is_printed(cli, tutorial_files):
    follow(cli, steps_of(read(TUTORIAL)))


def test_the_readme_shows_what_is_printed(cli, tutorial_files):
    assert f"```js\n{(cli.project / 'review.js').read_text()}```" in read("README.md")
    making_the_project = takewhile(lambda step: not step.shown, steps_of(read(TUTORIAL)))
    follow(cli, [*making_the_project, *steps_of(read("README.md"))])


def test_the_other_commands_of_the_readme_work(cli):
    """All but the installing, which CI does, with one of Claude Code's runs to import."""
    blocks = re.findall(r"```sh\n(.*?)```", read("README.md"), re.DOTALL)
    lines = [line.rpartition("&& .venv/bin/")[2] for block in blocks for line in block.splitlines()]
    shutil.copytree(ROOT / "examples", cli.project / "examples")
    shutil.copytree(ROOT / "tests/replay/claude/recordings/parallel", cli.home / ".claude")
    lines.remove("pytest -q")
    follow(cli, [Step(line, "...") for line in lines])
    assert len(list((cli.store / "runs").iterdir())) == 2


class ExampleProject(Project):
    """Its agents do what the comments in the example of reuse say."""

    STEPS = {
        "Review auth": "read auth.py",
        "Review billing": "read billing.py",
        "Fix": "edit auth.py",
        "Run the tests": "unknown",
    }

    async def _ask(self, task, reporter):
        (step,) = (step for start, step in self.STEPS.items() if task.prompt.startswith(start))
        return await super()._ask(replace(task, prompt=step), reporter)


@pytest.mark.parametrize(
    "row",
    [row for row in table_rows(read("docs/concepts.md")) if len(row) == 6][1:],
    ids=lambda row: row[0],
)
def test_the_example_of_reuse_has_the_outcome_shown(cli, row):
    script = re.search(r"```js\n(.*?)```", read("docs/concepts.md"), re.DOTALL)[1]
    body, options = f"(async () => {{ {script} }})()", {}
    project = ExampleProject(cli, ["auth.py", "billing.py"])
    project.run(body)
    match row[0]:
        case "add `--model opus`":
            options = {"model": "opus"}
        case "reword the billing prompt":
            body = body.replace("Review billing.py", "Review billing.py closely")
        case "reword the fix prompt":
            body = body.replace("Fix auth.py", "Fix all of auth.py")
        case "edit billing.py, and answer `redo`" | "edit billing.py, and answer `keep`":
            project.add_line("billing.py")
            with pytest.raises(FilesChanged, match="changed since call 2 read it"):
                project.resume()
            options = {"changed": row[0].split("`")[1]}
        case "revert the fix with git":
            project.revert()
        case "add `--rerun 4`":
            options = {"rerun": ["4"]}
        case other:
            assert other == "change nothing"
    project.resume(body, **options)
    assert ["**live**" if call.live else "reused" for call in project.latest.calls] == row[1:5]
    assert "edit auth.py" in project.lines("auth.py")


def test_the_messages_that_troubleshooting_quotes_are_in_the_source():
    folders = ("flowtape/cli", "flowtape/operations", "recorder", "replay")
    paths = (path for each in folders for path in (ROOT / each).rglob("*.[pj][ys]"))
    source = "".join(path.read_text(encoding="utf-8") for path in paths)
    # A long message is written as several adjacent strings.
    source = re.sub(r'"\n +f?"', "", source)
    cells = [row[0] for row in table_rows(read("docs/troubleshooting.md")) if row[0][0] == "`"]
    quoted = [message for cell in cells for message in re.findall("`(.*?)`", cell)]
    assert len(quoted) > 30
    assert [part for each in quoted for part in each.split(" ... ") if part not in source] == []


def test_the_path_of_a_call_names_code_that_exists():
    places = re.findall(r"`(\w+)` in\s+\[.*?\]\((.*?)\)", read("docs/call-path.md"))
    assert len(places) > 10
    for name, file in places:
        assert re.search(rf"(def|class|function) {name}\b|\b{name}\(.*{{", read(f"docs/{file}")), (
            name
        )


def test_the_readme_lists_every_page():
    listed = re.findall(r"\(docs/([\w-]+\.md)\)", read("README.md").partition("## Manual")[2])
    assert {each.name for each in ROOT.glob("docs/*.md")} == set(listed)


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
