"""Listens on loopback, and opens a browser without showing the token to other users."""

import errno
import secrets
import socket
import tempfile
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import uvicorn

from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape.web.guard import ADDRESS, guarded, url_of
from flowtape.web.routes import application


class Server:
    """It takes connections from the moment it is made, and answers them in `serve`."""

    def __init__(self, context: Context, port: int) -> None:
        try:
            self._socket = socket.create_server((ADDRESS, port))
        except OSError as error:
            why = "it is in use" if error.errno == errno.EADDRINUSE else error.strerror
            raise InputError(
                f"Cannot listen on port {port}: {why}. Name another, or leave --port out."
            ) from None
        port, token = self._socket.getsockname()[1], secrets.token_hex(20)
        self.url = url_of(port, token)
        config = uvicorn.Config(
            guarded(application(context), port, token),
            lifespan="off",
            ws="none",
            # The default would read $WEB_CONCURRENCY.
            workers=1,
            proxy_headers=False,
            server_header=False,
            # A log of requests would hold the token.
            access_log=False,
            log_level="error",
            timeout_graceful_shutdown=2,
        )
        config.load()
        self._server = uvicorn.Server(config)

    def serve(self) -> None:
        """Answer requests until a signal comes, or `stop` is called."""
        with self._socket:
            self._server.run([self._socket])

    def stop(self) -> None:
        self._server.should_exit = True


@contextmanager
def in_browser(url: str) -> Iterator[None]:
    """Open a private file that leads to the URL: every user can read a browser's command line."""
    with tempfile.TemporaryDirectory(prefix="flowtape-ui-") as folder:
        page = Path(folder, "open.html")
        page.write_text(
            '<!doctype html><meta name="referrer" content="no-referrer"><title>flowtape</title>'
            f'<meta http-equiv="refresh" content="0;url={url}"><a href="{url}">Open flowtape</a>'
        )
        # Some browsers' commands return only when their window is closed.
        threading.Thread(target=webbrowser.open, args=[page.as_uri()], daemon=True).start()
        yield
