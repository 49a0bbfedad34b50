"""One OTLP request over HTTP. A redirect is never followed: it would take the headers along."""

import gzip
import time
from concurrent.futures import Future
from contextlib import suppress
from threading import Thread

import httpx2
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from flowtape._exporters.otel.config import OtlpEndpoint
from flowtape._exporters.otlp.encode_protobuf import ExportResponse, read_response
from flowtape._exporters.otlp.errors import Cause, Undelivered
from flowtape._recorder import VERSION
from flowtape._recorder.platform.network import client_options, retry_after

# As much as gRPC takes.
_MAX_ANSWER_BYTES = 4 << 20
_CAUSES: dict[int, Cause] = {
    **dict.fromkeys((429, 502, 503, 504), "busy"),
    **dict.fromkeys((404, 405, 501), "unsupported"),
    400: "malformed",
    413: "too_large",
}


class HttpChannel:
    def __init__(self, endpoint: OtlpEndpoint) -> None:
        self._endpoint = endpoint
        self._as_json = endpoint.protocol == "http/json"
        headers = {
            "user-agent": f"flowtape/{VERSION}",
            **endpoint.headers,
            "content-type": "application/json" if self._as_json else "application/x-protobuf",
            **({"content-encoding": "gzip"} if endpoint.gzip else {}),
        }
        try:
            self._client = httpx2.Client(
                headers=headers,
                timeout=endpoint.timeout,
                **client_options(
                    endpoint.url,
                    endpoint.certificate,
                    endpoint.client_certificate,
                    endpoint.client_key,
                ),
            )
        except OSError as error:
            raise Undelivered("refused", f"its certificates cannot be loaded ({error})") from None
        except (ValueError, ImportError, httpx2.InvalidURL):
            raise Undelivered("refused", "the proxy in the environment is unusable") from None

    def send(self, body: bytes) -> ExportResponse:
        endpoint = self._endpoint
        content = gzip.compress(body, compresslevel=3) if endpoint.gzip else body
        # httpx2 times each read and not their sum, so a server that drips would never time out.
        posted: Future[tuple[httpx2.Response, bytes]] = Future()
        Thread(target=self._post, args=(content, posted), daemon=True).start()
        try:
            response, answer = posted.result(endpoint.timeout)
        except (httpx2.TimeoutException, TimeoutError):
            # It may still be working on the request, which a second would then repeat.
            raise Undelivered("refused", f"no answer within {endpoint.timeout:g} s") from None
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise Undelivered("unreachable", str(error) or type(error).__name__) from None
        kind = response.headers.get("content-type", "")
        if not response.is_success:
            problem = f"HTTP {response.status_code} {_reason(answer, kind)}"
            cause = _CAUSES.get(response.status_code, "refused")
            raise Undelivered(cause, problem, retry_after(response.headers, time.time()) or 0)
        if "html" in kind and answer.lstrip().startswith(b"<"):
            raise Undelivered("unsupported", "it answers with a web page, not with OTLP")
        if len(answer) > _MAX_ANSWER_BYTES:
            raise Undelivered("refused", "its answer is far too long to be OTLP's")
        return read_response(endpoint.signal, answer, "json" in kind)

    def _post(self, content: bytes, posted: "Future[tuple[httpx2.Response, bytes]]") -> None:
        deadline, answer = time.monotonic() + self._endpoint.timeout, bytearray()
        try:
            with self._client.stream("POST", self._endpoint.url, content=content) as response:
                for chunk in response.iter_bytes():
                    if time.monotonic() > deadline:
                        raise TimeoutError
                    answer += chunk
                    if len(answer) > _MAX_ANSWER_BYTES:
                        break
            posted.set_result((response, bytes(answer)))
        except Exception as error:
            posted.set_exception(error)

    def close(self) -> None:
        self._client.close()


def _reason(body: bytes, kind: str) -> str:
    if "protobuf" in kind:
        # A google.rpc.Status, whose second field is the message.
        with suppress(DecodeError):
            fields = UnknownFieldSet(Empty.FromString(body))
            found = {fields[at].field_number: fields[at].data for at in range(len(fields))}
            body = message if isinstance(message := found.get(2), bytes) else b""
    return "" if "html" in kind else body[:65536].decode(errors="replace")
