"""What each real client reports of its edits proves them, and proves no change of the user's."""

import json

import pytest

from flowtape._recorder.journal.storage.reader import read
from flowtape._recorder.journal.views.proof import is_proven
from tests.real.test_acp import agent  # noqa: F401
from tests.support import mock_api
from tests.support.file_agents import git
from tests.support.real_clients import both, loopback_only

pytestmark = pytest.mark.real

EDITED = {
    "tabs": b"\ta\n\tb\n\tc\n",
    "crlf": b"a\r\nb\r\nc\r\n",
    "bom": "\ufeffa\nb\nç".encode(),
    "quotes": "“a”\nb\nc\n".encode(),
    "mine-edited": b"a\nb\nc\n",
}
WRITTEN = {"over": b"x\r\ny\r\n", "mine-written": b"x\n"}
EXPECTED = {*EDITED, *WRITTEN, "new"}
PATCHED = {*EXPECTED, "gone", "from", "to"}


@pytest.fixture
def folder(cli):
    for name, content in (EDITED | WRITTEN).items():
        (cli.project / name).write_bytes(content)
    cli.write("gone", "g\n")
    cli.write("from", "f\n")
    git(cli.project, "init", "-q")
    return cli.project


def type_in(folder):
    for path in folder.glob("mine-*"):
        path.write_bytes(path.read_bytes() + b"by hand\n")


def assert_proven_but_for_the_users(cli, expected, *options):
    cli.run("return agent('go')", "--permission-mode", "acceptEdits", *options)
    run = read(next(cli.store.glob("runs/*/journal.jsonl"))).run
    steps = {path: each for path, each in run.files.steps.items() if each}
    proven = {path: all(is_proven(run, path, each) for each in steps[path]) for path in expected}
    assert proven == {path: not path.startswith("mine") for path in expected}
    assert all(steps[path][-1].by_edit_tool for path in expected)


def claudes_steps(folder):
    steps = [("Read", {"file_path": str(folder / name)}) for name in EDITED | WRITTEN]
    for name in EDITED:
        steps.append(
            ("Edit", {"file_path": str(folder / name), "old_string": "b\n", "new_string": "B\nC\n"})
        )
    steps.append(
        ("Edit", {"file_path": str(folder / "tabs"), "old_string": "\ta", "new_string": ""})
    )
    steps.append(
        ("Edit", {"file_path": str(folder / "quotes"), "old_string": '"a"', "new_string": '"A"'})
    )
    return steps + [
        ("Write", {"file_path": str(folder / name), "content": "n\nby hand\n"})
        for name in (*WRITTEN, "new")
    ]


def patches():
    patches = [f"*** Update File: {name}\n@@\n-b\n+\tB\n+\tC\n" for name in EDITED]
    patches += [f"*** Add File: {name}\n+n\n+by hand\n" for name in (*WRITTEN, "new")]
    patches += ["*** Delete File: gone\n*** Update File: from\n*** Move to: to\n@@\n-f\n+t\n"]
    return [f"*** Begin Patch\n{each}*** End Patch\n" for each in patches]


def codexs_steps():
    return [("exec", f"await tools.apply_patch({json.dumps(each)})") for each in patches()]


@both
@loopback_only
def test_claude_and_codex(cli, client, folder):
    is_codex, respond = client.name == "codex", client.respond
    steps = codexs_steps() if is_codex else claudes_steps(folder)

    def step_by_step(request, serial):
        reply = respond(request, serial)
        done = request.turn if is_codex else json.dumps(request.body).count('"type": "tool_result"')
        if done == 0:
            type_in(folder)
        if done < len(steps):
            reply.blocks = [mock_api.tool_block(serial, *steps[done])]
        return reply

    client.respond = step_by_step
    assert_proven_but_for_the_users(cli, PATCHED if is_codex else EXPECTED)


@pytest.mark.parametrize("agent", ["gemini", "opencode"], indirect=True)
@loopback_only
def test_acp_agents(cli, agent, folder):  # noqa: F811
    cli.env["GOOGLE_GEMINI_BASE_URL"] = agent.url
    if agent.name == "gemini":
        key, look, edit, write = "file_path", "read_file", "replace", "write_file"
        texts = {"old_string": "b", "new_string": "B\nC", "instruction": "i"}
    else:
        key, look, edit, write = "filePath", "read", "edit", "write"
        texts = {"oldString": "b", "newString": "B\nC"}
    agent.replies = [
        lambda _: type_in(folder) or [(look, {key: name}) for name in EDITED | WRITTEN],
        [(edit, {key: name, **texts}) for name in EDITED],
        [(write, {key: name, "content": "n\nby hand\n"}) for name in (*WRITTEN, "new")],
        "Done.",
    ]
    assert_proven_but_for_the_users(cli, EXPECTED, "--trust-project")


@pytest.mark.parametrize("agent", ["opencode"], indirect=True)
@loopback_only
def test_opencodes_patch_tool_which_openais_models_get(cli, agent, folder):  # noqa: F811
    config = cli.home / ".config/opencode/opencode.jsonc"
    config.write_text(config.read_text().replace('"usual": {}', '"usual": {}, "gpt-5": {}'))
    first, *rest = ([("apply_patch", {"patchText": each})] for each in patches())
    agent.replies = [lambda _: type_in(folder) or first, *rest, "Done."]
    assert_proven_but_for_the_users(cli, PATCHED, "--trust-project", "--model", "mock/gpt-5")
