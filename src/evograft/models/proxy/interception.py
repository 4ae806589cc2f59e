"""Meters the requests that a user's Python function makes with OpenAI's or Anthropic's SDK.

Its client may have been made before the run, so variables cannot redirect it. Both SDKs send
through `httpx2`, whose `send` is wrapped instead. The request keeps its own address and key.
"""

from __future__ import annotations

import asyncio
import inspect
import json
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from typing import Any

from evograft.core.errors import EvograftError
from evograft.core.metering import is_metered
from evograft.core.secrets import remember_header_secrets
from evograft.core.task import Output, Task
from evograft.core.threads import run_in_thread
from evograft.models.prices import ListPrice, Price, choose_price
from evograft.models.providers.wire_format import Fields
from evograft.models.proxy.apis import encode_event, find_api
from evograft.models.proxy.dspy import DspyMeter
from evograft.models.proxy.forwarding import AppRequest, AppResponse, ForwardingModel, Post
from evograft.models.proxy.trace import format_trace

_current: ContextVar[tuple[SdkMeter, list[Any]] | None] = ContextVar("evograft_sdk", default=None)


@dataclass(eq=False)
class SdkMeter:
    """How one run meters SDKs. `caps` names its caps on tokens and cost.

    `price` is for the models that have no listed one.
    """

    caps: Sequence[str] = ()
    price: Price | None = None
    _models: dict[tuple[str, str], ForwardingModel] = field(default_factory=dict)

    def send(self, request: AppRequest, url: Any, post: Post) -> AppResponse:
        if (key := (origin := f"{url.scheme}://{url.host}", request.model)) not in self._models:
            price = choose_price(ListPrice(request.model, origin + url.path), self.price)
            model = ForwardingModel(request.model, origin, bool(self.caps), price)
            self._models.setdefault(key, model)
        try:
            return self._models[key].forward(request, post)
        except EvograftError as error:  # the meter raises its own errors again after the call
            return AppResponse.from_error(error)


def call_metered(meter: SdkMeter, run: Callable[..., Any], rendered: Any, task: Task) -> Any:
    """Call a user's `run`, and make its SDK requests the trace of its output."""
    _watch_for_sdks()  # here, since this may be a worker's process
    _latest[:] = [meter]
    exchanges: list[Any] = []

    @contextmanager
    def recording() -> Iterator[None]:
        token = _current.set((meter, exchanges))
        has_dspy = hasattr(sys.modules.get("dspy"), "lm15")  # which has an HTTP client of its own
        try:
            with DspyMeter(None, meter.caps, meter.price).context() if has_dspy else nullcontext():
                yield
        finally:
            _current.reset(token)

    async def finish(value: Awaitable[Any]) -> Any:
        with recording():
            return _add_trace(await value, exchanges, rendered)

    with recording():
        value = run(rendered, task)
    return finish(value) if inspect.isawaitable(value) else _add_trace(value, exchanges, rendered)


def _add_trace(value: Any, exchanges: list[Any], rendered: Any) -> Any:
    if not (exchanges[1:] and isinstance(value, str)):
        return value  # the trace of one request would only repeat the case
    output = value.with_text(value) if isinstance(value, Output) else Output(value)
    texts = rendered if isinstance(rendered, Mapping) else {"the instructions": rendered}
    files = {str(name): text for name, text in texts.items() if isinstance(text, str)}
    output.trace = output.trace or format_trace(exchanges, files)
    return output


_latest = [SdkMeter()]  # for the other functions, and for threads that `run` starts


class _SdkImportHook:
    """Wraps `httpx2` when an SDK is first imported, so that other runs need not import it."""

    def find_spec(self, name: str, *_: Any) -> None:
        if name in ("openai", "anthropic"):
            _wrap_httpx()


@cache
def _watch_for_sdks() -> None:
    if "httpx2" in sys.modules:
        _wrap_httpx()
    else:
        sys.meta_path.insert(0, _SdkImportHook())


@cache
def _wrap_httpx() -> None:
    """Wrap the clients' `send`, once. A request outside every run passes straight through."""
    import httpx2

    clients: Any = httpx2.Client, httpx2.AsyncClient
    plain_send, plain_async_send = (each.send for each in clients)

    @wraps(plain_send)
    def send(client: Any, request: Any, **options: Any) -> Any:
        if not (for_model := _read_request(request)):
            return plain_send(client, request, **options)
        post = partial(plain_send, client, **options | {"stream": False})
        return _respond(for_model, request, post)

    @wraps(plain_async_send)
    async def async_send(client: Any, request: Any, **options: Any) -> Any:
        if not (for_model := _read_request(request)):
            return await plain_async_send(client, request, **options)
        loop = asyncio.get_running_loop()

        def post(changed: Any) -> Any:
            sending = plain_async_send(client, changed, **options | {"stream": False})
            return asyncio.run_coroutine_threadsafe(sending, loop).result()

        work: Future[Any] = run_in_thread(partial(_respond, for_model, request, post))
        return await asyncio.wrap_future(work)

    clients[0].send, clients[1].send = send, async_send


def _read_request(sent: Any) -> AppRequest | None:
    """Return the request if it is for a model and a run pays for it. A signed one cannot change."""
    is_signed = "x-amz-date" in sent.headers
    api = find_api(sent.url.path) if sent.method == "POST" else None
    if api and is_metered() and not is_signed:
        with suppress(EvograftError, RuntimeError):  # its body is another service's, or a stream
            request = AppRequest.parse(api, sent.content, {})
            return request if "model" in request.body else None
    return None


def _respond(request: AppRequest, sent: Any, send: Callable[[Any], Any]) -> Any:
    import httpx2

    def post(body: Fields) -> Any:
        headers = [pair for pair in sent.headers.multi_items() if pair[0] != "content-length"]
        fields = {"headers": headers, "content": json.dumps(body), "extensions": sent.extensions}
        return send(httpx2.Request("POST", sent.url, **fields))

    remember_header_secrets(dict(sent.headers))
    meter, exchanges = _current.get() or (_latest[0], [])
    status, body, *_ = response = meter.send(request, sent.url, post)
    exchanges.append((request, response))
    headers = {"content-type": "application/json", "x-should-retry": "false"}
    content = json.dumps(body).encode()
    if request.streams and status == 200:
        headers["content-type"] = "text/event-stream"
        content = b"".join(map(encode_event, request.api.split_answer(request.body, body)))
    return httpx2.Response(status, headers=headers, content=content, request=sent)
