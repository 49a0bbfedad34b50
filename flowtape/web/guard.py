"""Lets a request through only if it has the token, and names this server as its host.

The token is the first part of every path. A cookie would not do: a browser sends one for 127.0.0.1
to every port, and so to any other user's server. The Host check stops a site whose name was made
to resolve to 127.0.0.1.
"""

from secrets import compare_digest

from starlette.datastructures import Headers, MutableHeaders, QueryParams
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

ADDRESS = "127.0.0.1"
HEADERS = {
    # Every address has the token, so none may be passed on or kept.
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
REFUSAL = "Open the address that `flowtape ui` printed. It changes with each start.\n"


def url_of(port: int, token: str) -> str:
    return f"http://{ADDRESS}:{port}/?token={token}"


def guarded(app: ASGIApp, port: int, token: str) -> ASGIApp:
    """Return an application that serves `app` below /TOKEN/, and its root also at `url_of`."""
    ports = (":80", "") if port == 80 else (f":{port}",)
    hosts = {name + each for name in (ADDRESS, "localhost") for each in ports}

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        path = scope["path"]
        if path == "/":
            path = f"/{QueryParams(scope['query_string']).get('token', '')}/"
        given = path.removeprefix("/").partition("/")[0]
        host = ",".join(Headers(scope=scope).getlist("host")).lower()
        if host in hosts and compare_digest(given.encode(), token.encode()):
            await app({**scope, "path": path, "root_path": f"/{token}"}, receive, with_headers)
        else:
            await PlainTextResponse(REFUSAL, 403)(scope, receive, with_headers)

    return guard
