"""What each address gives. All of them only read, and all data passes through the redactor."""

import threading
from collections.abc import Callable

import msgspec
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from flowtape._recorder.context import Context
from flowtape._recorder.errors import FlowtapeError
from flowtape.operations.reports import page
from flowtape.operations.settings import config
from flowtape.web import comparison, listing
from flowtape.web.document import list_page
from flowtape.web.store_cache import NoSuchRun, StoreCache

JSON = "application/json"


def application(context: Context) -> Starlette:
    store = StoreCache(context.store)
    redact = config.redactor(context)
    of_all, of_one = list_page(), page.served_page("../../")
    # The browser takes longer to start than this does.
    threading.Thread(target=store.entries, daemon=True).start()

    def data(path: str, answer: Callable[..., object]) -> Route:
        def endpoint(request: Request) -> Response:
            found = answer(context, store, request.query_params)
            return Response(redact(msgspec.json.encode(found).decode()), media_type=JSON)

        return Route(path, endpoint)

    def part_of_run(request: Request) -> Response:
        run, name = request.path_params["run"], request.path_params["name"]
        with store.recording(run) as recording:
            body = page.served_json(context, recording, name, request.query_params)
        return Response(body, media_type=JSON)

    def refused(_: Request, error: Exception) -> Response:
        text = redact(str(error)).encode(errors="replace")
        return PlainTextResponse(text, 404 if isinstance(error, NoSuchRun) else 400)

    routes = [
        Route("/", lambda _: HTMLResponse(of_all)),
        data("/runs.json", listing.runs),
        data("/search.json", listing.matches),
        data("/diff.json", comparison.runs),
        data("/calls.json", comparison.calls),
        Route("/runs/{run}/", lambda _: HTMLResponse(of_one)),
        Route("/runs/{run}/{name}", part_of_run),
    ]
    return Starlette(routes=routes, exception_handlers={FlowtapeError: refused, OSError: refused})
