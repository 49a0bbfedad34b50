"""`readOnly` where no client enforces it. tests/real has it with Claude Code and Codex."""

import flowtape
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal import keys
from flowtape._recorder.journal.keys import Keys
from tests.support.file_agents import Project


def test_a_program_is_told_and_its_call_fails_if_it_writes(cli):
    script = cli.script(
        """const mode = 'echo $FLOWTAPE_CALL_PERMISSION_MODE $FLOWTAPE_CALL_ALLOW_TOOLS'
        const readOnly = true
        return [await agent(mode, {readOnly}), await agent(mode), await agent('touch a', {readOnly})]"""
    )
    grants = {"permission_mode": "acceptEdits", "allow_tools": "Edit"}
    run = flowtape.run(script, backend="command", command="sh", **grants)
    assert (run.status, run.result) == ("degraded", ["read-only", "acceptEdits Edit", None])


def test_a_backend_that_knows_nothing_of_it_is_not_asked(cli):
    project = Project(cli, ["a"])
    assert project.run("await agent('edit a', {readOnly: true})") == []
    assert "readOnly" in project.latest.ended.error.message


def test_python_has_it_and_a_value_that_is_no_boolean_is_refused(cli):
    script = cli.write(
        "flow.py",
        "from flowtape import agent\nmeta = {'name': 'n', 'description': 'd'}\n"
        "async def main(args):\n    return await agent('a', read_only=args)\n",
    )
    assert flowtape.run(script, True, backend=lambda task: str(task.read_only)).result == "True"
    assert "true or false" in flowtape.run(script, "yes", backend="dry").error


def test_it_is_in_the_key_and_a_key_from_before_it_was_known_is_still_right():
    keys = Keys(None)
    plain = keys.of(ev.CallMade(call=1, prompt="a"), "a")
    call = ev.CallMade(call=1, prompt="a", options={"readOnly": True}, key=plain)
    assert keys.of(call, "a") != plain and keys.is_right(call, "a", ev.FORMAT)


def test_a_run_from_before_it_was_known_resumes_without_paying(cli, monkeypatch):
    script, asked = cli.script("return [await agent('a', {readOnly: true}), await agent('b')]"), []
    with monkeypatch.context() as earlier:
        earlier.setattr(keys, "KEYED_OPTIONS", keys.KEYED_OPTIONS - {"readOnly"})
        run = flowtape.run(script, backend=lambda task: "paid")
    for _ in range(2):
        assert flowtape.resume(run, backend=asked.append).result == ["paid", "paid"]
    assert asked == []
    cli("audit", "last")
