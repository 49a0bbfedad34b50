"""Opens a session without loading the SDK, by repeating what the SDK answered in an earlier one.

A client starts the server for every session and waits for its list of tools, and most sessions
never call one. The SDK takes a second to load, so that is put off until a request comes whose
answer is not kept. The SDK is then given the whole session, and does all the rest.

The plugin's serve.sh gives the same answers before Python has started, from a copy made here.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO, Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType

from flowtape._recorder import VERSION
from flowtape._recorder.context import Context
from flowtape._recorder.journal.storage import files
from flowtape.mcp.policy import Policy

# Their results depend only on the installed code and on the protocol's version.
KEPT = ("server/discover", "initialize", "tools/list", "prompts/list", "resources/list")
_PROTOCOL = "io.modelcontextprotocol/protocolVersion"
_CAPABILITIES = "io.modelcontextprotocol/clientCapabilities"
# What both clients ask for. One that asks for another has a slow first session, and no more.
_CLIENTS_PROTOCOL = "2026-07-28"
_CLIENTS_OPENING = [each for each in KEPT if each != "initialize"]
# Set by serve.sh: where it looks for its copy.
COPY_VARIABLE = "FLOWTAPE_MCP_OPENING"
# The SDK never closes its end of the pipe, and never writes an empty line.
_END = b"\n"
# The SDK cannot read what is nested 200 deep.
_MOST_BRACKETS = 100


class _Request(Struct, forbid_unknown_fields=True):
    """One that the SDK is sure to read. Its reply to a repeated request is waited for."""

    jsonrpc: Literal["2.0"]
    method: str
    id: int | str | UnsetType = UNSET
    params: dict[str, Any] = {}


def serve(context: Context) -> None:
    """Serve on stdin and stdout, until stdin ends."""
    # Runs are detached, so nothing needs closing, and the SDK would wait for stdin to end.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Now, since it notes the project's limits before a model can have changed them.
    policy = Policy(context)
    copy = context.environment.get(COPY_VARIABLE)
    session = _Session(context.store.home / "mcp/opening.json", Path(copy) if copy else None)
    if not session.open():
        return
    from flowtape.mcp.server import Server

    (requests, to_sdk), (from_sdk, replies) = os.pipe(), os.pipe()
    for end, standard in ((requests, 0), (replies, 1)):
        os.dup2(end, standard)
        os.close(end)
    threading.Thread(target=session.pass_requests, args=[to_sdk], daemon=True).start()
    passing = threading.Thread(target=session.pass_replies, args=[from_sdk], daemon=True)
    passing.start()
    Server(context, policy).run()
    with suppress(BrokenPipeError):
        os.write(1, _END)
    passing.join()


def prepare(context: Context, copy: Path | None = None) -> None:
    """Open a session as Claude Code and Codex do, so that their first one starts quickly too."""
    environment = {**context.environment, COPY_VARIABLE: str(copy or "")}
    meta = {_PROTOCOL: _CLIENTS_PROTOCOL, _CAPABILITIES: {}}
    command, pipe = [sys.executable, "-P", "-m", "flowtape", "mcp"], subprocess.PIPE
    with (
        suppress(OSError),
        subprocess.Popen(
            command, env=environment, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
        ) as server,
    ):
        assert server.stdin and server.stdout
        for number, method in enumerate(_CLIENTS_OPENING):
            request = {"jsonrpc": "2.0", "id": number, "method": method, "params": {"_meta": meta}}
            server.stdin.write(json.dumps(request).encode() + b"\n")
            server.stdin.flush()
            server.stdout.readline()


class _Session:
    def __init__(self, kept_in: Path, copy: Path | None) -> None:
        self._in: BinaryIO = os.fdopen(os.dup(0), "rb")
        self._out: BinaryIO = os.fdopen(os.dup(1), "wb")
        self._kept_in, self._code = kept_in, _installed_code()
        self._results: dict[str, Any] = {}
        with suppress(OSError):
            if (kept := _parsed(kept_in.read_bytes())).get("code") == self._code:
                self._results = _object(kept.get("results"))
        self._copy = copy
        self._write_copy()
        self._protocol: tuple[str, Any] | None = None
        # What came before the SDK, each with its key and whether it was answered.
        self._heard: list[tuple[bytes, str | None, bool]] = []
        self._repeats, self._repeated = 0, threading.Semaphore(0)
        # The id of a request, as JSON -> the key to keep its result under.
        self._awaited: dict[str, str] = {}

    def open(self) -> bool:
        """Answer what is kept. Return whether a message came that needs the SDK."""
        for line in self._in:
            request = _request(line)
            result = self._results.get((key := self._key(request)) or "")
            self._heard.append((line, key, bool(result)))
            if request and result:
                self._repeats += 1
                reply = {"jsonrpc": "2.0", "id": request.id, "result": result}
                self._send(json.dumps(reply).encode() + b"\n")
            elif not request or (request.method, request.id) != (
                "notifications/initialized",
                UNSET,
            ):
                return True
        return False

    def pass_requests(self, pipe: int) -> None:
        with suppress(OSError), open(pipe, "wb") as sdk:

            def give(line: bytes, key: str | None) -> None:
                if key:
                    self._awaited[json.dumps(_parsed(line)["id"])] = key
                sdk.write(line)
                sdk.flush()

            for line, key, was_answered in self._heard:
                give(line, key)
                if was_answered:
                    self._repeated.acquire()
            for line in self._in:
                give(line, self._key(_request(line)))

    def pass_replies(self, pipe: int) -> None:
        with suppress(OSError), open(pipe, "rb") as sdk:
            while (line := sdk.readline()) not in (_END, b""):
                message = _parsed(line)
                is_reply = "method" not in message
                if is_reply and (key := self._awaited.pop(json.dumps(message.get("id")), None)):
                    self._keep(key, message.get("result"))
                if is_reply and self._repeats:
                    self._repeats -= 1
                    self._repeated.release()
                else:
                    self._send(line)

    def _key(self, request: _Request | None) -> str | None:
        if not request or request.id is UNSET:
            return None
        method, params = request.method, request.params
        if method not in KEPT or params.get("cursor"):
            return None
        is_handshake = method == "initialize"
        named = params.get("protocolVersion") if is_handshake else None
        named = named or _object(params.get("_meta")).get(_PROTOCOL)
        # The first request settles the protocol. The SDK may refuse a later one that differs.
        if self._protocol is None:
            self._protocol = f"{method} {named}", named
        elif is_handshake or named not in (None, self._protocol[1]):
            return None
        return f"{self._protocol[0]}, {method} {named}"

    def _keep(self, key: str, result: Any) -> None:
        if result and result != self._results.get(key):
            self._results[key] = result
            kept = {"code": self._code, "results": self._results}
            # Without the file, the next session only starts more slowly.
            with suppress(OSError):
                files.make_folder(self._kept_in.parent)
                files.replace(self._kept_in, json.dumps(kept).encode())
            self._write_copy()

    def _write_copy(self) -> None:
        """Write all of the clients' opening or nothing. No other code's answers may stay."""
        if not self._copy:
            return
        version, header = _CLIENTS_PROTOCOL, self._code.replace(" ", "") + "\n"
        keys = {each: f"server/discover {version}, {each} {version}" for each in _CLIENTS_OPENING}
        with suppress(OSError):
            if all(key in self._results for key in keys.values()):
                lines = (f"{version} {m} {json.dumps(self._results[k])}\n" for m, k in keys.items())
                files.make_folder(self._copy.parent)
                files.replace(self._copy, "".join([header, *lines]).encode())
            elif not self._copy.read_bytes().startswith(header.encode()):
                self._copy.unlink()

    def _send(self, line: bytes) -> None:
        self._out.write(line)
        self._out.flush()


def _installed_code() -> str:
    """Return a text that changes with an upgrade of flowtape or the SDK, or an edit to a tool."""
    sdk = find_spec("mcp")
    assert sdk and sdk.origin
    paths = [*sorted(Path(__file__).parent.glob("*.py")), Path(sdk.origin)]
    return f"{VERSION} {[each.stat().st_mtime_ns for each in paths]}"


def _request(line: bytes) -> _Request | None:
    if line.count(b"[") + line.count(b"{") <= _MOST_BRACKETS:
        with suppress(ValueError, msgspec.DecodeError):
            return msgspec.json.decode(line, type=_Request)
    return None


def _parsed(text: bytes) -> dict[str, Any]:
    try:
        return _object(json.loads(text))
    except (ValueError, RecursionError):
        return {}


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
