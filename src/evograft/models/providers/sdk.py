"""The base class of models that are called through OpenAI's or Anthropic's SDK."""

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

from evograft.core.chat import Reply, Request
from evograft.core.errors import EvograftError, InputError, ProviderError
from evograft.core.secrets import redact_error, redact_url, remember_env_secrets, remember_secret
from evograft.core.text import one_line
from evograft.core.threads import run_in_thread
from evograft.models.base import (
    MAX_REPLY_BYTES,
    replace_surrogates,
    reply_size_error,
)
from evograft.models.hosted import ErrorResponse, HostedModel, may_have_been_sent, to_json
from evograft.models.prices import (
    ListPrice,
)

CONNECT_TIMEOUT = 5.0
_RESERVED_PARAMETERS = {"model", "messages", "max_tokens", "max_completion_tokens", "n", "stream"}
_client_lock = threading.Lock()


@dataclass(frozen=True)
class ServerConfig:
    """A server's address, and the key and headers that are sent to it."""

    url: str
    key: str = field(repr=False)
    key_variable: str
    headers: Mapping[str, str] = field(repr=False)

    @classmethod
    def resolve(
        cls,
        prefix: str,
        default_url: str,
        url: str | None,
        key: str | None,
        headers: Mapping[str, str] | None,
    ) -> ServerConfig:
        """Fill in what was not given from the variables PREFIX_BASE_URL and PREFIX_API_KEY."""
        variable = f"{prefix}_API_KEY"
        url = (url or os.environ.get(f"{prefix}_BASE_URL") or default_url).strip()
        key = (key or os.environ.get(variable, "")).strip()
        if not re.match(r"https?://([^/@\s]*@)?([\w.-]+|\[[\w:.]+\])(:\d+)?([/?]\S*)?$", url):
            raise InputError(f"base_url, or {prefix}_BASE_URL, must be like {default_url}.")
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"api_key, or {variable}, holds a character that no key has.")
        server = cls(url, key, variable, dict(headers or {}))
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


class SdkModel(HostedModel):
    """A hosted model that is called through OpenAI's or Anthropic's SDK, which share a design.

    A provider for another service subclasses `OpenAIModel` or `ClaudeModel`, and may override
    `_create_client` and `_check_reply`. The settings are those of `openai_compatible`.
    """

    calls_tools = reads_images = True
    sdk: ClassVar[str]
    client_class: ClassVar[str]
    route: ClassVar[str]
    """A pattern for the end of a base URL that the SDK would add a second time."""

    def __init__(
        self,
        name: str,
        server: ServerConfig,
        extra_body: Mapping[str, Any] | None = None,
        *,
        reasoning_effort: str | None = None,
        response_format: str | Mapping[str, Any] | None = None,
        cache: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__(name, **settings)
        self.reasoning_effort, self.response_format = reasoning_effort, response_format
        self.cache = cache
        self._extra_body = dict(extra_body or {})
        if clash := sorted(_RESERVED_PARAMETERS & self._extra_body.keys()):
            raise InputError(f"extra_body cannot set {clash[0]}: budgets rely on it. Remove it.")
        self._server = server
        self._price = settings.get("price") or ListPrice(name, server.url)
        self._refused: set[str] = set()  # parameters that this server does not take
        self._client: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_client": None}

    @abstractmethod
    def _get_resource(self, client: Any) -> Any:
        """Return the part of the SDK's client whose `create` makes a request."""

    @abstractmethod
    def _build_body(self, request: Request) -> dict[str, Any]:
        """Return the parameters that a request cannot do without."""

    @abstractmethod
    def _parse_reply(self, answer: dict[str, Any]) -> Reply: ...

    def _create_client(self, sdk: Any, **options: Any) -> Any:
        """Return the SDK's client. `options` are keyword arguments for its constructor."""
        return getattr(sdk, self.client_class)(**options)

    def _check_reply(self, request: Request, reply: Reply) -> Reply:
        """Return the reply, or raise `ProviderError` if it shows a fault in the set-up."""
        return reply

    def _find_refused(self, error: ErrorResponse, sent: Mapping[str, Any]) -> str | None:
        """Return a parameter that the server refused, and that later requests can do without."""
        return "temperature" if "temperature" in sent and error.rejects("temperature") else None

    def get_ready(self) -> None:
        run_in_thread(self._connect)

    def send(self, request: Request) -> Reply:
        self._connect()  # importing the SDK takes a second, which must not count towards `timeout`
        return super().send(request)

    def generate(self, request: Request) -> Reply:
        body = json.loads(replace_surrogates(to_json(self._build_body(request))))
        optional = {"temperature": request.temperature} | self._extra_body
        optional = {k: v for k, v in optional.items() if v is not None and k not in self._refused}
        answer = self._post(body, optional)
        if isinstance(answer, ErrorResponse):
            error = answer.to_error(self.name, self._server.key_variable)
            if error.kind == "request" and (refused := self._find_refused(answer, body | optional)):
                self._refused.add(refused)
                raise ProviderError(str(error), retry_after=0)
            raise error
        try:
            reply = self._parse_reply(answer)
        except (AttributeError, LookupError, TypeError, ValueError):
            raise self._unreadable_error(json.dumps(answer)) from None
        return self._check_reply(request, reply)

    def _translate_error(self, error: Exception) -> Exception:
        """Leave alone the errors that `_post` does not know: they come from a malformed chat."""
        is_known = isinstance(error, EvograftError | TimeoutError)
        return super()._translate_error(error) if is_known else error

    def _post(
        self, body: dict[str, Any], optional: dict[str, Any]
    ) -> dict[str, Any] | ErrorResponse:
        """Stream the response, so that one that is too large or too slow can be dropped."""
        import httpx2

        sdk, create = import_module(self.sdk), self._connect().with_streaming_response.create
        deadline, received = time.monotonic() + self.timeout, bytearray()
        try:
            with create(**body, extra_body=optional) as response:
                for chunk in response.iter_bytes():
                    received += chunk
                    if len(received) > MAX_REPLY_BYTES:
                        raise reply_size_error(self.name)
                    if time.monotonic() > deadline:
                        raise TimeoutError
        except sdk.APIStatusError as error:
            return ErrorResponse.parse(error.status_code, error.body, error.response.headers)
        except (sdk.APIConnectionError, httpx2.RequestError) as error:
            cause = error.__cause__ if isinstance(error, sdk.APIConnectionError) else error
            if isinstance(cause, httpx2.ReadTimeout):
                raise TimeoutError from None
            host = urlsplit(self._server.url).netloc.rpartition("@")[2]
            message = f"The connection to {host} for {self.name} failed: {cause or error}"
            raise ProviderError(message, maybe_billed=may_have_been_sent(error)) from None
        text = received.decode(errors="replace")
        try:
            answer: dict[str, Any] = json.loads(text)
            failure = answer.get("error") or (answer.get("choices") or [{}])[0].get("error")
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            raise self._unreadable_error(text) from None
        return ErrorResponse.parse(200, failure, response.headers) if failure else answer

    def _unreadable_error(self, text: str) -> ProviderError:
        return ProviderError(
            f"The server for {self.name} sent something that is not a reply. Check the base URL. "
            f"It sent: {one_line(redact_error(text), 200)!r}",
            maybe_billed=True,
        )

    def _connect(self) -> Any:
        """Create the SDK's client if need be, and return its resource."""
        with _client_lock:
            if self._client is None:
                sdk, server = import_module(self.sdk), self._server
                server.remember_secrets()  # again, since this may be another process
                url, _, query = server.url.partition("?")
                self._client = self._create_client(
                    sdk,
                    base_url=re.sub(f"{self.route}/?$", "", url),
                    api_key=server.key or "none",
                    default_headers=server.headers,
                    default_query=dict(parse_qsl(query)),
                    timeout=sdk.Timeout(self.timeout, connect=CONNECT_TIMEOUT),
                    max_retries=0,
                )
            return self._get_resource(self._client)
