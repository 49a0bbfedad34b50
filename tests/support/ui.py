"""`flowtape ui` in this process, on a port of its own."""

import http.client
import json
import threading
from contextlib import closing, contextmanager
from urllib.parse import urlencode, urlsplit

from flowtape._recorder.context import Context
from flowtape.web.server import Server


class Ui:
    def __init__(self, url):
        self.url, self.port, self.token = url, urlsplit(url).port, url.partition("token=")[2]

    def request(self, path, method="GET", **headers):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method, path, headers=headers)
            response = connection.getresponse()
            response.text = response.read().decode()
            return response

    def get(self, path, /, **query):
        return self.request(f"/{self.token}/{path}?{urlencode(query, doseq=True)}")

    def json(self, path, /, **query):
        response = self.get(path, **query)
        assert response.status == 200, response.text
        return json.loads(response.text)


@contextmanager
def served():
    server = Server(Context.current(), 0)
    thread = threading.Thread(target=server.serve)
    thread.start()
    try:
        yield Ui(server.url)
    finally:
        server.stop()
        thread.join()
