"""The base classes of models behind an HTTP API."""

from __future__ import annotations

import json
import math
import os
import re
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from importlib import import_module
from typing import Any, ClassVar
from urllib.parse import parse_qsl, urlsplit

from evograft.core.chat import Reply, ReplyUsage, Request
from evograft.core.errors import InputError, ProviderError
from evograft.core.retries import Retries
from evograft.core.secrets import redact_error, redact_url, remember_env_secrets, remember_secret
from evograft.core.text import one_line
from evograft.core.threads import run_in_thread
from evograft.models.base import (
    LARGEST_REPLY,
    Model,
    check_timeout,
    clean_reply,
    replace_surrogates,
    reply_size_error,
    timeout_error,
)
from evograft.models.prices import ListPrice, Price, TokenCounts, check_price, price_tokens

# Never the word "quota" alone: Gemini uses it for limits that pass within a minute.
_NO_CREDIT_CODES = re.compile(r"insufficient_quota|enforced_spend_limit_reached")
_NO_CREDIT_WORDS = re.compile(r"credit balance is too low|specified (\w+ )?API usage limits", re.I)
_BAD_KEY = re.compile(r"API_KEY_INVALID|invalid_api_key|API key (not valid|expired)", re.I)
_NO_MODEL = re.compile(r"model_not_found|model not exist|not a valid model|invalid model", re.I)
_RETRY_DELAY = re.compile(r"retryDelay\W+([\d.]+)s")
_STATUS_OF_TYPE = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "insufficient_quota": 429,
}

DEFAULT_TIMEOUT = 300.0
CONNECT_TIMEOUT = 5.0
# What a server's template may add to a request, in tokens: its own preamble, and one for tools.
TEMPLATE_TOKENS, TOOL_TEMPLATE_TOKENS = 256, 1024
_OURS_TO_SET = {"model", "messages", "max_tokens", "max_completion_tokens", "n", "stream"}
_connecting = threading.Lock()


@dataclass(frozen=True)
class ErrorResponse:
    """`detail` is the error object in the body, and `headers` have lower-case names."""

    status: int
    detail: Mapping[str, Any]
    headers: Mapping[str, str]
    inside_200: bool = False

    @classmethod
    def read(cls, status: int, body: Any, headers: Mapping[str, str]) -> ErrorResponse:
        if isinstance(body, list) and body:
            body = body[0]
        if isinstance(body, dict):
            body = body.get("error") or body
        detail = body if isinstance(body, dict) else {"message": body or ""}
        if status != 200:
            return cls(status, detail, headers)
        code = str(detail.get("code"))
        named = _STATUS_OF_TYPE.get(code) or _STATUS_OF_TYPE.get(str(detail.get("type")), 502)
        return cls(int(code) if re.fullmatch(r"[45]\d\d", code) else named, detail, headers, True)

    @property
    def message(self) -> str:
        return str(self.detail.get("message", self.detail))

    def names(self, parameter: str) -> bool:
        named = self.detail.get("param") == parameter or parameter in self.message
        return self.status in (400, 422) and named

    def error(self, model: str, key_variable: str) -> ProviderError:
        said = f"{model} answered {self.status}: {one_line(redact_error(self.message), 500)}"
        if remedy := self._remedy(key_variable):
            return ProviderError(f"{said.rstrip('. ')}. {remedy}", "fatal")
        passing = self.status in (402, 408, 409, 429) or self.status >= 500
        if not {"true": True, "false": False}.get(self.headers.get("x-should-retry", ""), passing):
            return ProviderError(said, "request")
        limited = self.status in (402, 429)
        return ProviderError(
            said,
            maybe_billed=not limited and (self.inside_200 or self.status in (504, 524)),
            rate_limited=limited,
            retry_after=self._retry_after(),
        )

    def _remedy(self, key_variable: str) -> str | None:
        """What the user must do, if no request can succeed until they have."""
        # Wording is trusted only where the status leaves the cause open.
        wording = str(self.detail) if self.status == 400 else ""
        unpaid = self.status == 402 and "retry-after" not in self.headers
        if unpaid or _NO_CREDIT_CODES.search(str(self.detail)) or _NO_CREDIT_WORDS.search(wording):
            return "The account's quota or credit is used up: add credit, or raise its limit."
        if self.status == 401 or _BAD_KEY.search(wording):
            return f"The key was refused: check {key_variable}."
        if self.status == 403:
            return f"Access was refused: check that {key_variable} may use this model."
        if self.status in (404, 405) or _NO_MODEL.search(wording):
            return "Check the model's name and the base URL."
        return None

    def _retry_after(self) -> float | None:
        header = self.headers.get("retry-after", "")
        in_body = _RETRY_DELAY.search(str(self.detail))
        readings: tuple[Callable[[], float], ...] = (
            lambda: float(self.headers.get("retry-after-ms", "")) / 1000,
            lambda: float(header),
            lambda: parsedate_to_datetime(header).timestamp() - time.time(),
            lambda: float(in_body[1] if in_body else ""),
        )
        for reading in readings:
            with suppress(ValueError):
                if 0 <= (seconds := reading()) < math.inf:
                    return seconds
        return None


class ConcurrencyLimiter:
    """Caps the requests in flight, from the first rate limit onwards.

    A rate limit cuts the cap by a quarter, and each capful of successes raises it by one.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._cap = math.inf
        self._in_flight = 0
        self._cuts = 0

    def __reduce__(self) -> tuple[type[ConcurrencyLimiter], tuple[()]]:
        return ConcurrencyLimiter, ()

    @contextmanager
    def slot(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._in_flight + 1 <= self._cap)
            self._in_flight += 1
            cuts_at_start = self._cuts
        try:
            yield
        except ProviderError as error:
            with self._changed:
                # Requests sent before the last cut say nothing about the new cap.
                if error.rate_limited and cuts_at_start == self._cuts:
                    self._cap = max(1.0, 0.75 * min(self._cap, self._in_flight))
                    self._cuts += 1
            raise
        else:
            with self._changed:
                self._cap += 1 / self._cap
        finally:
            with self._changed:
                self._in_flight -= 1
                self._changed.notify_all()


@dataclass(frozen=True)
class ServerConfig:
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
    ) -> ServerConfig:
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
        redact_url(self.url)
        for name, value in self.headers.items():
            name = name.upper().replace("-", "_").replace("AUTHORIZATION", "TOKEN")
            remember_env_secrets({name: value.rpartition(" ")[2]})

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
        server: ServerConfig,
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
        self._throttle = ConcurrencyLimiter()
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
            if isinstance(answer, ErrorResponse):
                raise self._error(answer, body | optional)
        try:
            return clean_reply(self._reply(answer))
        except (AttributeError, LookupError, TypeError, ValueError):
            raise self._unreadable(json.dumps(answer)) from None

    def get_ready(self) -> None:
        run_in_thread(lambda: self._resource(self._connect()))  # importing the SDK takes a second

    def worst_case(self, request: Request) -> ReplyUsage:
        # No token is shorter than a byte, and the JSON around a message outweighs its markers.
        sent = [request.messages, request.tools, self._extra_body]
        size = len(json.dumps(sent, ensure_ascii=False, default=dict).encode(errors="replace"))
        size += TEMPLATE_TOKENS + (TOOL_TEMPLATE_TOKENS if request.tools else 0)
        limit = self._token_limit(request)
        plain = price_tokens(TokenCounts(size, limit), self._price)
        cached = price_tokens(TokenCounts(size, limit, cache_write=size), self._price)
        return max(plain, cached, key=lambda usage: usage.cost or 0)

    @abstractmethod
    def _body(self, request: Request) -> dict[str, Any]:
        """The parameters that a request cannot do without."""

    @abstractmethod
    def _resource(self, client: Any) -> Any:
        """The part of the SDK's client that creates a reply."""

    @abstractmethod
    def _reply(self, answer: dict[str, Any]) -> Reply: ...

    def _refused_parameter(self, failure: ErrorResponse, sent: Mapping[str, Any]) -> str | None:
        return "temperature" if "temperature" in sent and failure.names("temperature") else None

    def _error(self, failure: ErrorResponse, sent: Mapping[str, Any]) -> ProviderError:
        error = failure.error(self.name, self._server.key_variable)
        if error.kind == "request" and (parameter := self._refused_parameter(failure, sent)):
            self._refused.add(parameter)
            return ProviderError(str(error), retry_after=0)
        return error

    def _exchange(
        self, body: dict[str, Any], optional: dict[str, Any]
    ) -> dict[str, Any] | ErrorResponse:
        """The SDK's timeout restarts at every byte, so the deadline is kept from outside."""
        resource = self._resource(self._connect())
        deadline = time.monotonic() + self._server.timeout
        try:
            posting = run_in_thread(lambda: self._post(resource, body, optional, deadline))
            return posting.result(self._server.timeout)
        except TimeoutError:
            raise timeout_error(self.name, self._server.timeout) from None

    def _post(
        self, resource: Any, body: dict[str, Any], optional: dict[str, Any], deadline: float
    ) -> dict[str, Any] | ErrorResponse:
        import httpx2

        sdk, received = import_module(self.sdk), bytearray()
        try:
            with resource.with_streaming_response.create(**body, extra_body=optional) as response:
                for chunk in response.iter_bytes():
                    received += chunk
                    if len(received) > LARGEST_REPLY:
                        raise reply_size_error(self.name)
                    if time.monotonic() > deadline:
                        raise TimeoutError
        except sdk.APIStatusError as error:
            return ErrorResponse.read(error.status_code, error.body, error.response.headers)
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

    def _parse(self, text: str, headers: Mapping[str, str]) -> dict[str, Any] | ErrorResponse:
        try:
            answer: dict[str, Any] = json.loads(text)
            error = answer.get("error") or (answer.get("choices") or [{}])[0].get("error")
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            raise self._unreadable(text) from None
        return ErrorResponse.read(200, error, headers) if error else answer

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
    return dict(json.loads(replace_surrogates(json.dumps(body, ensure_ascii=False, default=dict))))
