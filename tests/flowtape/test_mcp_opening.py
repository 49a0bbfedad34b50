"""A session's first answers come from a file, and the SDK takes over without a seam."""

import json
import os
import random
import subprocess

import msgspec

from flowtape._recorder.context import Context
from flowtape.mcp.opening import COPY_VARIABLE, _request, prepare
from flowtape.operations.setup.common import PLUGIN
from tests.support.cli import PROGRAM
from tests.support.damage import ODD_VALUES, damaged_json

PREFIX = "io.modelcontextprotocol/"
CLIENT = {"name": "claude-code", "version": "1"}
HANDSHAKE = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": CLIENT}
OPENING = [("initialize", HANDSHAKE), ("notifications/initialized", None), ("tools/list", {})]
META = {f"{PREFIX}protocolVersion": "2026-07-28", f"{PREFIX}clientCapabilities": {}}
LISTING = {"method": "tools/list", "params": {"_meta": META}, "jsonrpc": "2.0", "id": 7}


def talk(cli, messages):
    """Return the replies, and whether the SDK was loaded."""
    replies, pipe = [], subprocess.PIPE
    environment = cli.env | {"PYTHONPROFILEIMPORTTIME": "1"}
    with (
        open(cli.home / "imports", "w") as imports,
        subprocess.Popen(
            [PROGRAM, "mcp"], env=environment, stdin=pipe, stdout=pipe, stderr=imports, text=True
        ) as server,
    ):
        for number, (method, params) in enumerate(messages):
            rest = {} if params is None else {"id": number, "params": params}
            print(json.dumps({"jsonrpc": "2.0", "method": method, **rest}), file=server.stdin)
            server.stdin.flush()
            if rest:
                replies.append(json.loads(server.stdout.readline()))
                assert replies[-1]["id"] == number
        assert (server.communicate(timeout=60)[0], server.returncode) == ("", 0)
    return replies, "mcp_types" in (cli.home / "imports").read_text()


def test_the_sdk_is_loaded_only_for_what_it_has_not_answered_before(cli):
    # What other code answered does not count.
    stale = {"code": "older", "results": {"initialize 2025-11-25, initialize 2025-11-25": {"a": 1}}}
    cli.write(cli.store / "mcp/opening.json", json.dumps(stale))
    first, loaded = talk(cli, OPENING)
    assert loaded and first[0]["result"]["serverInfo"]["name"] == "flowtape"
    assert talk(cli, OPENING) == (first, False)

    replies, _ = talk(cli, [*OPENING, ("tools/call", {"name": "list", "arguments": {}})])
    assert replies[:2] == first and replies[2]["result"]["structuredContent"] == {"runs": []}


def test_a_session_keeps_the_protocol_that_it_began_with(cli):
    prepare(Context.current())
    opening = [(method, {"_meta": META}) for method in ("server/discover", "tools/list")]
    replies, loaded = talk(cli, opening)
    assert len(replies[1]["result"]["tools"]) == 9 and not loaded
    # Claude Code does this when the first answer is late.
    replies, _ = talk(cli, [opening[0], OPENING[0], opening[1]])
    assert ["error" in each for each in replies] == [False, True, False]


def test_the_plugin_opens_a_session_before_it_starts_flowtape(cli):
    program = cli.write("program", "#!/bin/sh\necho '\"started\"'; exec cat")
    program.chmod(0o755)
    os.utime(program, (1, 1))
    prepare(Context.current(), copy := cli.home / f"opening{program}")
    methods = ("server/discover", "prompts/list", "resources/list", "tools/list")
    opening = [(method, {"_meta": META}) for method in methods]
    call = ("tools/call", {"name": "list", "arguments": {}, "_meta": META})

    def through_plugin(messages):
        requests = [{"method": m, "id": n, "params": p} for n, (m, p) in enumerate(messages)]
        output = subprocess.check_output(
            ["sh", PLUGIN / "hooks/serve.sh", program],
            env=cli.env | {"CLAUDE_PLUGIN_DATA": str(cli.home)},
            input=b"".join(msgspec.json.encode(each) + b"\n" for each in requests),
        )
        return [json.loads(line) for line in output.splitlines()], requests

    replies = talk(cli, opening)[0]
    heard, requests = through_plugin([*opening, call])
    assert heard == [*replies, "started", requests[4]]
    heard, requests = through_plugin([opening[0], OPENING[0], call])
    assert heard == [replies[0], "started", *requests[1:]]
    # As after an upgrade.
    os.utime(copy, (0, 0))
    assert through_plugin(opening)[0][0] == "started"

    # A store that keeps nothing does not cost the copy. Other code does.
    (cli.store / "mcp/opening.json").unlink()
    cli.env[COPY_VARIABLE] = str(copy)
    talk(cli, [])
    copy.write_text(f"older{copy.read_text()}")
    talk(cli, [])
    assert not copy.exists()


def test_only_what_the_sdk_can_read_is_answered_for_it():
    from mcp.types import jsonrpc_message_adapter

    chance, whole = random.Random(0), json.dumps(LISTING).encode()
    lines = [whole, b"\xef\xbb\xbf" + whole, *(damaged_json(LISTING, chance) for _ in range(500))]
    read = {line: request for line in lines if (request := _request(line))}
    assert whole in read
    for line, request in read.items():
        message = jsonrpc_message_adapter.validate_json(line)
        assert getattr(message, "id", msgspec.UNSET) == request.id


def serving(cli, program):
    """Start the plugin's server, with one answer kept, for a program that is this shell code."""
    program = cli.write("program", f"#!/bin/sh\n{program}")
    program.chmod(0o755)
    os.utime(program, (1, 1))
    cli.write(cli.home / f"opening{program}", 'code\n2026-07-28 tools/list {"tools":[]}\n')
    command, pipe = ["sh", PLUGIN / "hooks/serve.sh", program], subprocess.PIPE
    environment = cli.env | {"CLAUDE_PLUGIN_DATA": str(cli.home)}
    return subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, bufsize=0)


def test_the_plugin_answers_a_request_rightly_or_passes_it_on_whole(cli):
    def is_answered(request):
        line = json.dumps(request, separators=(",", ":")).encode() + b"\n"
        with serving(cli, "exec cat") as server:
            server.stdin.write(line)
            reply = server.stdout.readline()
            server.stdin.close()
            server.kill()
        if reply != line:
            expected = {"jsonrpc": "2.0", "id": request["id"], "result": {"tools": []}}
            assert json.loads(reply) == expected and type(request["id"]) in (int, str)
        return reply != line

    assert is_answered(LISTING) and is_answered(LISTING | {"id": "probe-1"})
    for odd in (*ODD_VALUES, "a,b", '"}', "%s\\n", "$(true)", "*", 1.5):
        is_answered(LISTING | {"id": odd})
    for params in ({"id": 1}, {"cursor": "next"}, {"_meta": {f"{PREFIX}protocolVersion": "2026"}}):
        assert not is_answered(LISTING | {"params": {"_meta": META} | params})
    assert not is_answered({"params": LISTING, "method": "tools/call"})


def test_the_client_learns_that_a_server_has_died(cli):
    with serving(cli, "read -r request; exit 1") as server:
        server.stdin.write(b"{}\n")
        assert server.wait(60) != 0
