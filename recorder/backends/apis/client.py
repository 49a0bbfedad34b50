"""What the model APIs share: one pooled client, a request, and its record.

Every request is reported exactly once, however it ends. An answer is returned only if the server
said that it was finished.
"""

import re
import ssl
from contextlib import suppress

import httpx2
import msgspec
from msgspec.structs import replace

from flowtape._recorder.backends.apis.caching import Marks, SharedPrefixes
from flowtape._recorder.backends.apis.endpoint import Endpoint
from flowtape._recorder.backends.apis.request import ApiSpec, Form, Forms, Request
from flowtape._recorder.backends.apis.response import NotBilled, read
from flowtape._recorder.backends.contract import (
    ALIASES,
    Backend,
    BackendError,
    Reporter,
    Task,
    no_such_alias,
)
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.platform import clock
from flowtape._recorder.platform.network import client_options
from flowtape._recorder.prices import own_price, without_context_suffix
from flowtape._recorder.settings import Settings

# Only connecting is timed here: the engine owns the timeouts of a call.
_EXTENSIONS = {"timeout": httpx2.Timeout(None, connect=30).as_dict()}
_MAX_MESSAGE = 600
_MAX_NAME = 300
_UNTRUSTED = "its certificate is not trusted"


def model_api(endpoint: Endpoint, spec: ApiSpec, settings: Settings) -> Backend:
    """Return the backend that speaks this API to this endpoint."""
    api = _ModelApi(endpoint, spec, settings)
    return Backend(
        name=endpoint.backend,
        ask=api.ask,
        tools="none",
        concurrency=16,
        provider=endpoint.provider,
        resolve_model=api.resolve_model,
        close=api.client.aclose,
    )


class _ModelApi:
    def __init__(self, endpoint: Endpoint, spec: ApiSpec, settings: Settings) -> None:
        self._endpoint, self._spec, self._prices = endpoint, spec, settings.prices
        self._provider, self._address = endpoint.provider, endpoint.address
        self._host = endpoint.redact(endpoint.url.host)
        self._urls: dict[str, httpx2.URL] = {}
        self._headers = httpx2.Headers(
            {"content-type": "application/json", "user-agent": "flowtape"}
            | spec.headers
            | endpoint.headers
        )
        self._forms, self._prefixes = Forms(spec), SharedPrefixes()
        self.client = _client(endpoint)

    def resolve_model(self, model: str | None) -> str:
        backend = self._endpoint.backend
        if not model:
            raise BackendError("setup", f"The {backend} backend needs a model. Pass --model MODEL.")
        name = without_context_suffix(model)
        if name in ALIASES and name not in self._spec.aliases:
            raise no_such_alias(backend, model)
        return self._spec.aliases.get(name, name)

    async def ask(self, task: Task, reporter: Reporter) -> str:
        form = self._forms.first(task)
        if not form.cache:
            return await self._ask_until_accepted(task, form, Marks(), reporter)
        async with self._prefixes.marks(task, reporter) as marks:
            return await self._ask_until_accepted(task, form, marks, reporter)

    async def _ask_until_accepted(
        self, task: Task, first: Form, marks: Marks, reporter: Reporter
    ) -> str:
        """Ask, and ask again in another form while the server objects to this one."""
        form = first
        while True:
            try:
                answer = await self._request(task, form, marks, reporter)
                break
            except BackendError as error:
                if not (changed := self._forms.after(task, form, error)):
                    raise self._explained(error) from None
                form = changed
            if reporter.must_stop():
                raise BackendError("stopped", "A cap was reached before the next request.")
        self._forms.remember(task, first, form)
        if task.effort and form.effort != task.effort:
            used = repr(form.effort) if form.effort else "its default"
            message = f"{task.model} does not take effort {task.effort!r}, so it ran with {used}."
            reporter.note("effort-changed", message)
        return answer

    async def _request(self, task: Task, form: Form, marks: Marks, reporter: Reporter) -> str:
        request = self._spec.request(task, form, marks.ends if form.cache else ())
        parser, started = request.parser, clock.now()
        failure: str | None = "cancelled"
        not_billed = False
        try:
            answer = await self._answer(request, marks, reporter)
            failure = None
            return answer
        except BackendError as error:
            failure, not_billed = error.kind, isinstance(error, NotBilled)
            raise
        finally:
            model = task.model or ""
            made = ev.RequestMade(
                call=task.call,
                provider=self._provider,
                model=model,
                response_model=_name(parser.model) if parser.model != model else None,
                id=_name(parser.id),
                usage=ev.Usage(),
                stop=_name(parser.stop),
                error=failure,
                server=self._host,
                region=self._endpoint.region,
                streamed=form.stream,
                started=started,
                at=clock.now(),
            )
            for each in [made] if not_billed else parser.billed(made):
                # The user's own price goes before a cost that the server reports.
                if each.usage.cost_usd is not None and own_price(each, self._prices):
                    each.usage = replace(each.usage, cost_usd=None)
                reporter.record(each)

    async def _answer(self, request: Request, marks: Marks, reporter: Reporter) -> str:
        address = self._address
        if request.path not in self._urls:
            self._urls[request.path] = self._endpoint.url_of(request.path)
        sent = httpx2.Request(
            "POST",
            self._urls[request.path],
            headers=self._headers,
            content=msgspec.json.encode(request.body),
            extensions=_EXTENSIONS,
        )
        try:
            response = await self.client.send(sent, stream=True)
            try:
                await read(response, request.parser, reporter, marks.began)
            finally:
                with suppress(httpx2.RequestError, OSError):
                    await response.aclose()
            if request.parser.stop is None:
                raise BackendError("connection", f"The reply from {address} ended unfinished.")
            return request.parser.answer()
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            raise _not_connected(address, error) from None
        except (httpx2.SSEError, httpx2.DecodingError, msgspec.DecodeError, UnicodeError) as error:
            raise BackendError("server", f"{address} sent an unreadable reply: {error}") from None
        except RecursionError:
            raise BackendError("server", f"{address} sent a reply nested too deeply.") from None
        except (httpx2.RequestError, OSError) as error:
            message = f"The connection to {address} broke: {_cause(error)}"
            raise BackendError("connection", message) from None

    def _explained(self, error: BackendError) -> BackendError:
        """Return the error fit for the journal: no credential, bounded, with the next step."""
        message = self._endpoint.redact(str(error))
        if len(message) > _MAX_MESSAGE:
            message = message[:_MAX_MESSAGE] + "…"
        if advice := self._advice(error):
            message += f" ({advice})"
        return error.with_message(message)

    def _advice(self, error: BackendError) -> str | None:
        endpoint, message = self._endpoint, str(error)
        if error.status == 407:
            return "check the user and the password in HTTPS_PROXY or HTTP_PROXY"
        if "anthropic-workspace-id" in message:
            return "set ANTHROPIC_WORKSPACE_ID to the workspace that is to be billed"
        if error.kind == "auth":
            variables = " and ".join(endpoint.variables)
            return f"check {variables}" if variables else f"set {endpoint.backend.upper()}_API_KEY"
        if error.kind == "setup" and _UNTRUSTED in message:
            return "set SSL_CERT_FILE to a file that holds its authority's certificate"
        if error.kind == "setup":
            variable = f"{endpoint.backend.upper()}_BASE_URL"
            return f"check the model's name, and {variable}: {endpoint.address}"
        if error.kind == "invalid_request" and re.search(r"max_\w{0,30}tokens", message):
            return "the max_output_tokens setting changes that limit"
        return None


def _not_connected(address: str, error: Exception) -> NotBilled:
    message = f"Cannot connect to {address}: {_cause(error)}"
    if isinstance(error, httpx2.ProxyError) and str(error).startswith("407"):
        return NotBilled("auth", f"The proxy for {address} answered {error}", status=407)
    cause: BaseException | None = error
    # By its type, because macOS words this error in its own way.
    while cause and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    if cause:
        return NotBilled("setup", f"Cannot connect to {address}, {_UNTRUSTED}: {cause}")
    return NotBilled("setup" if "WRONG_VERSION_NUMBER" in message else "unreachable", message)


def _name(text: str | None) -> str | None:
    return text[:_MAX_NAME] if text else None


def _cause(error: Exception) -> str:
    return str(error) or type(error).__name__


def _client(endpoint: Endpoint) -> httpx2.AsyncClient:
    try:
        return httpx2.AsyncClient(
            **client_options(str(endpoint.url)),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None),
        )
    except OSError as error:
        raise InputError(f"Cannot load certificates: {error}. Check SSL_CERT_FILE.") from None
    except (ValueError, ImportError, httpx2.InvalidURL):
        raise InputError(
            "The proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY is unusable. "
            "Give an http(s) URL; a SOCKS proxy needs the socksio package."
        ) from None
