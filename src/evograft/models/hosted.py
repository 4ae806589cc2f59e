"""One attempt at a model behind an HTTP API, whichever SDK speaks to it."""

from __future__ import annotations

import json
import os
import re
import threading
import time
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, ClassVar
from urllib.parse import parse_qsl, urlsplit

from evograft.core.chat import Reply, ReplyUsage, Request
from evograft.core.errors import InputError, ProviderError
from evograft.core.secrets import (
    hide_keys_in_url,
    redact_error,
    remember_secret,
    remember_secrets_in,
)
from evograft.core.text import one_line
from evograft.core.threads import in_thread
from evograft.models.base import Model, check_timeout
from evograft.models.failures import Failure
from evograft.models.messages import LARGEST_REPLY, encodable, reply_too_large, tidied, too_slow
from evograft.models.prices import ListPrice, Price, Tokens, check_price, priced
from evograft.models.retries import Retries, Throttle

DEFAULT_TIMEOUT = 300.0
CONNECT_TIMEOUT = 5.0
# What a server's template may add to a request, in tokens: its own preamble, and one for tools.
TEMPLATE_TOKENS, TOOL_TEMPLATE_TOKENS = 256, 1024
_OURS_TO_SET = {"model", "messages", "max_tokens", "max_completion_tokens", "n", "stream"}
_connecting = threading.Lock()


@dataclass(frozen=True)
class Server:
    url: str
    key: str = field(repr=False)
    key_variable: str
    timeout: float
    headers: Mapping[str, str] = field(repr=False)

    @classmethod
    def find(
        cls,
        prefix: str,
        default_url: str,
        url: str | None,
        key: str | None,
        timeout: float,
        headers: Mapping[str, str] | None,
    ) -> Server:
        """Fill in what was not given from PREFIX_BASE_URL and PREFIX_API_KEY."""
        variable = f"{prefix}_API_KEY"
        url = (url or os.environ.get(f"{prefix}_BASE_URL") or default_url).strip()
        key = (key or os.environ.get(variable, "")).strip()
        server = cls(url, key, variable, check_timeout(timeout), dict(headers or {}))
        if not re.match(r"https?://([^/@\s]*@)?([\w.-]+|\[[\w:.]+\])(:\d+)?([/?]\S*)?$", url):
            raise InputError(f"base_url, or {prefix}_BASE_URL, must be like {default_url}.")
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"api_key, or {variable}, holds a character that no key has.")
        server.remember_secrets()
        return server

    def remember_secrets(self) -> None:
        remember_secret(self.key)
        hide_keys_in_url(self.url)
        for name, value in self.headers.items():
            name = name.upper().replace("-", "_").replace("AUTHORIZATION", "TOKEN")
            remember_secrets_in({name: value.rpartition(" ")[2]})

    def require_key(self) -> None:
        if not self.key:
            raise InputError(f"No API key was found. Set {self.key_variable}, or pass api_key.")


class HostedModel(Model):
    sdk: ClassVar[str]
    client_class: ClassVar[str]
    route: ClassVar[str]
    """A pattern for the end of a base URL that the SDK would add a second time."""

    def __init__(
        self,
        name: str,
        server: Server,
        *,
        max_tokens: int,
        temperature: float | None,
        price: Price | None,
        retries: Retries | None,
        extra_body: Mapping[str, Any] | None,
    ) -> None:
        super().__init__(name, max_tokens=max_tokens, temperature=temperature, retries=retries)
        self._extra_body = dict(extra_body or {})
        if clash := sorted(_OURS_TO_SET & self._extra_body.keys()):
            raise InputError(f"extra_body cannot set {clash[0]}: budgets rely on it. Remove it.")
        self._server = server
        self._price = check_price(price) or ListPrice(name, server.url)
        self._throttle = Throttle()
        self._refused: set[str] = set()  # parameters that this server does not take
        self._client: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_client": None}

    def send(self, request: Request) -> Reply:
        body = self._body(request)
        optional = {"temperature": self._temperature(request)} | self._extra_body
        optional = {k: v for k, v in optional.items() if v is not None and k not in self._refused}
        with self._throttle.slot():
            answer = self._exchange(_encodable(body), optional)
            if isinstance(answer, Failure):
                raise self._error(answer, body | optional)
        try:
            return tidied(self._reply(answer))
        except (AttributeError, LookupError, TypeError, ValueError):
            raise self._unreadable(json.dumps(answer)) from None

    def get_ready(self) -> None:
        in_thread(lambda: self._resource(self._connect()))  # importing the SDK takes a second

    def worst_case(self, request: Request) -> ReplyUsage:
        # No token is shorter than a byte, and the JSON around a message outweighs its markers.
        sent = [request.messages, request.tools, self._extra_body]
        size = len(json.dumps(sent, ensure_ascii=False, default=dict).encode(errors="replace"))
        size += TEMPLATE_TOKENS + (TOOL_TEMPLATE_TOKENS if request.tools else 0)
        limit = self._token_limit(request)
        plain = priced(Tokens(size, limit), self._price)
        cached = priced(Tokens(size, limit, cache_write=size), self._price)
        return max(plain, cached, key=lambda usage: usage.cost or 0)

    @abstractmethod
    def _body(self, request: Request) -> dict[str, Any]:
        """The parameters that a request cannot do without."""

    @abstractmethod
    def _resource(self, client: Any) -> Any:
        """The part of the SDK's client that creates a reply."""

    @abstractmethod
    def _reply(self, answer: dict[str, Any]) -> Reply: ...

    def _refused_parameter(self, failure: Failure, sent: Mapping[str, Any]) -> str | None:
        return "temperature" if "temperature" in sent and failure.names("temperature") else None

    def _error(self, failure: Failure, sent: Mapping[str, Any]) -> ProviderError:
        error = failure.error(self.name, self._server.key_variable)
        if error.kind == "request" and (parameter := self._refused_parameter(failure, sent)):
            self._refused.add(parameter)
            return ProviderError(str(error), retry_after=0)
        return error

    def _exchange(self, body: dict[str, Any], optional: dict[str, Any]) -> dict[str, Any] | Failure:
        """The SDK's timeout restarts at every byte, so the deadline is kept from outside."""
        resource = self._resource(self._connect())
        deadline = time.monotonic() + self._server.timeout
        try:
            posting = in_thread(lambda: self._post(resource, body, optional, deadline))
            return posting.result(self._server.timeout)
        except TimeoutError:
            raise too_slow(self.name, self._server.timeout) from None

    def _post(
        self, resource: Any, body: dict[str, Any], optional: dict[str, Any], deadline: float
    ) -> dict[str, Any] | Failure:
        import httpx2

        sdk, received = import_module(self.sdk), bytearray()
        try:
            with resource.with_streaming_response.create(**body, extra_body=optional) as response:
                for chunk in response.iter_bytes():
                    received += chunk
                    if len(received) > LARGEST_REPLY:
                        raise reply_too_large(self.name)
                    if time.monotonic() > deadline:
                        raise TimeoutError
        except sdk.APIStatusError as error:
            return Failure.read(error.status_code, error.body, error.response.headers)
        except (sdk.APIConnectionError, httpx2.RequestError) as error:
            cause = error.__cause__ if isinstance(error, sdk.APIConnectionError) else error
            if isinstance(cause, httpx2.ReadTimeout):
                raise TimeoutError from None
            host = urlsplit(self._server.url).netloc.rpartition("@")[2]
            raise ProviderError(
                redact_error(f"The connection to {host} for {self.name} failed: {cause or error}"),
                maybe_billed=not isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout),
            ) from None
        return self._parse(received.decode(errors="replace"), response.headers)

    def _parse(self, text: str, headers: Mapping[str, str]) -> dict[str, Any] | Failure:
        try:
            answer: dict[str, Any] = json.loads(text)
            error = answer.get("error") or (answer.get("choices") or [{}])[0].get("error")
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            raise self._unreadable(text) from None
        return Failure.read(200, error, headers) if error else answer

    def _unreadable(self, text: str) -> ProviderError:
        return ProviderError(
            f"The server for {self.name} sent something that is not a reply. Check the base URL. "
            f"It sent: {one_line(redact_error(text), 200)!r}",
            maybe_billed=True,
        )

    def _connect(self) -> Any:
        with _connecting:
            if self._client is None:
                sdk, server = import_module(self.sdk), self._server
                server.remember_secrets()  # again, since this may be another process
                url, _, query = server.url.partition("?")
                self._client = getattr(sdk, self.client_class)(
                    base_url=re.sub(f"{self.route}/?$", "", url),
                    api_key=server.key or "none",
                    default_headers=server.headers,
                    default_query=dict(parse_qsl(query)),
                    timeout=sdk.Timeout(server.timeout, connect=CONNECT_TIMEOUT),
                    max_retries=0,
                )
            return self._client


def _encodable(body: dict[str, Any]) -> dict[str, Any]:
    return dict(json.loads(encodable(json.dumps(body, ensure_ascii=False, default=dict))))
