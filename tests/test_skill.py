"""The skill teaches models the dialect, so each script in it must be a good one."""

import re
from importlib.resources import files

import pytest

import flowtape

SKILL = (files("flowtape") / "plugin/skills/flowtape/SKILL.md").read_text()
FIND_BUGS, DRAFT = re.findall(r"```js\n(.*?)```", SKILL, re.DOTALL)


@pytest.mark.parametrize("source", [FIND_BUGS, DRAFT], ids=["find-bugs", "draft"])
def test_an_example_passes_check_and_a_dry_run(tmp_path, source):
    (script := tmp_path / "example.js").write_text(source)
    checked = flowtape.check(script)
    assert (checked.ok, checked.findings) == (True, [])
    assert flowtape.run(script, backend="dry").status == "completed"
