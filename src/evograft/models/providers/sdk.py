"""The base class of models that are called through OpenAI's or Anthropic's SDK."""

from __future__ import annotations

import json
import math
import os
import re
import threading
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass, field, replace
from importlib import import_module
from operator import attrgetter
from typing import Any, ClassVar, Self
from urllib.parse import parse_qsl, urlsplit

from evograft.core.chat import Reply, ReplyUsage, Request
from evograft.core.errors import EvograftError, InputError, ProviderError
from evograft.core.retries import LimitedRetryError
from evograft.core.secrets import (
    parse_header_lines,
    quote_error,
    redact_url,
    remember_header_secrets,
    remember_secret,
)
from evograft.core.text import replace_surrogates
from evograft.core.threads import run_in_thread
from evograft.models.caching import MAX_CACHE_MARKS, PromptCache, limit_cache_marks
from evograft.models.hosted import ErrorResponse, HostedModel, may_have_been_sent, to_json
from evograft.models.prices import ListPrice, Price, TokenCounts, choose_price, price_tokens
from evograft.models.providers import refusals
from evograft.models.providers.streaming import MAX_STREAM_SECONDS, ResponseReader
from evograft.models.providers.wire_format import (
    Fields,
    WireFormat,
    ask_for_json,
    parse_response_format,
    remove_state,
    rewrite_calls_as_text,
)

CONNECT_TIMEOUT = 5.0
_RESERVED_PARAMETERS = {
    "input", "max_completion_tokens", "max_output_tokens", "max_tokens", "messages", "model", "n",
    "stream",
}  # fmt: skip
MALFORMED = AttributeError, LookupError, RecursionError, TypeError, ValueError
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
        remember_header_secrets(self.headers)

    def require_key(self) -> None:
        if not self.key:
            raise InputError(f"No API key was found. Set {self.key_variable}, or pass api_key.")


class SdkModel(HostedModel):
    """A hosted model that is called through OpenAI's or Anthropic's SDK, which share a design.

    A provider for another service subclasses `OpenAIModel` or `ClaudeModel`, and may override
    `_create_client`. The settings are those of `openai_compatible`.
    """

    calls_tools = reads_images = takes_cache_marks = True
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
        extra = {key: value for key, value in (extra_body or {}).items() if value is not None}
        if clash := sorted(_RESERVED_PARAMETERS & extra.keys()):
            raise InputError(f"extra_body cannot set {clash[0]}: budgets rely on it. Remove it.")
        # Each API spells these two in its own way.
        extra_effort = extra.pop("reasoning_effort", None)
        extra_format = extra.pop("response_format", None)
        self.reasoning_effort = extra_effort if reasoning_effort is None else reasoning_effort
        if not re.fullmatch(r"[a-z]{1,20}", str(self.reasoning_effort or "none")):
            raise InputError(
                f'reasoning_effort must be like "low" or "high", not {self.reasoning_effort!r:.60}.'
            )
        wanted = extra_format if response_format is None else response_format
        self.response_format, self.cache = parse_response_format(wanted), cache
        self._extra_body, self._server = extra, server
        self._price = settings.get("price") or ListPrice(name, server.url)
        self._prompt_cache = PromptCache()
        self._refused: dict[str, set[str]] = {}  # what this server does not take, for each API
        self._client: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_client": None}

    @abstractmethod
    def _choose_format(self, request: Request, refused: Mapping[str, set[str]]) -> WireFormat:
        """Return the API for a request, given what the server has refused on each."""

    def _create_client(self, sdk: Any, **options: Any) -> Any:
        """Return the SDK's client. `options` are keyword arguments for its constructor."""
        return getattr(sdk, self.client_class)(**options)

    def _is_usual_account(self) -> bool:
        """Return whether the key or the address is the one that the SDK's own variables name."""
        prefix, server = self.sdk.upper(), self._server
        url = os.environ.get(f"{prefix}_BASE_URL", "").strip() or f"https://api.{self.sdk}.com"
        is_usual_key = server.key == os.environ.get(f"{prefix}_API_KEY", "").strip()
        return is_usual_key or server.url.split("/")[2:3] == url.split("/")[2:3]

    def _choose_headers(self, sdk: Any) -> dict[str, Any]:
        """Withhold from another account the environment's headers, since they may hold a key."""
        ambient = parse_header_lines(os.environ.get(f"{self.sdk.upper()}_CUSTOM_HEADERS", ""))
        remember_header_secrets(ambient)
        if self._is_usual_account():
            return {**self._server.headers}
        withheld = dict.fromkeys(["OpenAI-Organization", "OpenAI-Project", *ambient], sdk.omit)
        return {**withheld, **self._auth_headers(), **self._server.headers}

    def _auth_headers(self) -> Mapping[str, str]:
        """Return the headers that carry the key, whose names may have been withheld."""
        return {"Authorization": f"Bearer {self._server.key or 'none'}"}

    @property
    def url(self) -> str:
        return self._server.url

    @property
    def host(self) -> str:
        return urlsplit(self.url).netloc.rpartition("@")[2]

    def find_price(self, name: str) -> Price | ListPrice | None:
        """Return the price of a model on this one's server. Where this is free, so are all."""
        price = self._price
        if name == self.name or price is None or price == Price(0, 0):
            return price
        if isinstance(price, ListPrice):
            return replace(price, model=name)
        return choose_price(ListPrice(name, self.url), price)

    def renamed(self, name: str) -> Self:
        """Return another model on the same server, with this one's settings."""
        other = copy(self)
        other.name, other._price = name, self.find_price(name)
        other._refused, other._notices = {}, {}
        other._reply_limit, other._prompt_cache = copy(self._reply_limit), PromptCache()
        return other

    def post(self, path: str, body: Fields, headers: Mapping[str, str]) -> Any:
        """Send a body as it is, with this model's key. Return the response, or raise its error."""
        import httpx2

        content = json.loads(replace_surrogates(to_json(body)))
        options = {"headers": headers}
        return self._connect().post(path, body=content, cast_to=httpx2.Response, options=options)

    def get_ready(self) -> None:
        run_in_thread(self._connect)

    def send(self, request: Request) -> Reply:
        self._connect()  # importing the SDK takes a second, which must not count towards `timeout`
        send = super().send
        return self._prompt_cache.send(request, send) if self.cache else send(request)

    def generate(self, request: Request) -> Reply:
        """Make one attempt. A refusal is free, so the request is changed and sent again at once.

        A change is kept for later requests only once it has led to a reply.
        """
        refused = defaultdict(set, {name: {*each} for name, each in self._refused.copy().items()})
        tried: dict[tuple[str, str], str] = {}  # each change, with the error that it was to fix
        while True:
            api = self._choose_format(request, refused)
            required, settings = self._build_fields(api, request, refused[api.name])
            answer, is_stream = self._post(api, required, settings)
            if not isinstance(answer, ErrorResponse):
                break
            for (name, change), wording in [*tried.items()][-1:]:
                is_demanded = change == refusals.NO_REASONING
                if name == api.name and wording == answer.wording and not is_demanded:
                    refused[name].discard(change)  # it made no difference
            proposed = refusals.propose_changes(answer, request, required, settings)
            spent = refused[api.name] | {change for name, change in tried if name == api.name}
            change = next((each for each in proposed if each not in spent), "")
            if not change or answer.after_reply_began:
                raise self._explain(answer, request, api)
            tried[api.name, change] = answer.wording
            refused[api.name].add(change)
        for name, changes in refused.items():
            made = {change for change in changes if (name, change) in tried}
            self._refused.setdefault(name, set()).update(made - refusals.OF_ONE_REQUEST)
            self._notices |= dict.fromkeys(refusals.describe_changes(self.name, made))
        try:
            reply = self._read_reply(api, request, answer)
        except MALFORMED:
            raise self._unreadable_error(json.dumps(answer)) from None
        if is_stream and reply.usage.tokens is None:
            reply = replace(reply, usage=self._bound_uncounted(api, request, answer))
        return reply

    def worst_case(self, request: Request) -> ReplyUsage:
        if self.response_format:
            asked = ask_for_json(request.messages, self.response_format, is_enforced=False)
            request = replace(request, messages=tuple(asked))
        return super().worst_case(request)

    def _build_fields(
        self, api: WireFormat, request: Request, refused: set[str]
    ) -> tuple[Fields, dict[str, Fields]]:
        """Return a request's required fields, and those of each setting that is not refused."""
        settings = api.build_settings(self.name, self.reasoning_effort, self.response_format)
        given = {"temperature": request.temperature} | self._extra_body
        settings |= {name: {name: value} for name, value in given.items() if value is not None}
        settings = {"stream": api.stream_fields} | settings
        settings = {name: fields for name, fields in settings.items() if name not in refused}
        marks = MAX_CACHE_MARKS if self.cache and "cache" in settings else 0
        messages = limit_cache_marks(request.messages, marks)
        if refusals.TOOL_TURNS in refused:
            messages = rewrite_calls_as_text(messages)
        elif refusals.STATE in refused:
            messages = [*map(remove_state, messages)]
        if self.response_format:
            messages = ask_for_json(messages, self.response_format, "response_format" in settings)
        body = api.build_body(self.name, replace(request, messages=tuple(messages)), refused)
        return json.loads(replace_surrogates(to_json(body))), settings

    def _explain(self, error: ErrorResponse, request: Request, api: WireFormat) -> ProviderError:
        failure = error.to_error(self.name, self._server.key_variable)
        return refusals.explain_refusal(failure, error, request)

    def _read_reply(self, api: WireFormat, request: Request, answer: dict[str, Any]) -> Reply:
        reply, reported = api.parse_reply(answer), answer.get("usage") or {}
        price = self._select_price(reported | answer)
        usage = apply_reported_cost(price_tokens(api.parse_tokens(reported), price), reported)
        state = {"api": api.name, "turn": reply.provider_state, "tokens": usage.output_tokens}
        is_needed = reply.provider_state and request.tools
        return replace(reply, usage=usage, provider_state=state if is_needed else None)

    def _bound_uncounted(
        self, api: WireFormat, request: Request, answer: dict[str, Any]
    ) -> ReplyUsage:
        """Charge a stream that had no usage a token for each byte, and do not stream again."""
        self._refused.setdefault(api.name, set()).add("stream")
        self._notices[
            f"{self.name} streams no token counts, so its first replies were charged at their "
            "upper bound. Replies are no longer streamed."
        ] = None
        read = self.worst_case(request).input_tokens or 0
        written = min(len(to_json(answer).encode(errors="replace")), self._token_limit(request))
        return price_tokens(TokenCounts(read, written), self._select_price(answer))

    def _attempt_seconds(self) -> float:
        """`ResponseReader` keeps the limits. This one is for a hang before the first byte."""
        return max(self.timeout, MAX_STREAM_SECONDS) + self.timeout

    def _translate_error(self, error: Exception) -> Exception:
        """Leave alone the errors that `_post` does not know: they come from a malformed chat."""
        is_known = isinstance(error, EvograftError | TimeoutError)
        return super()._translate_error(error) if is_known else error

    def _post(
        self, api: WireFormat, required: Fields, settings: Mapping[str, Fields]
    ) -> tuple[dict[str, Any] | ErrorResponse, bool]:
        """Return the server's answer or its error, and whether it was streamed."""
        import httpx2

        sdk, client = import_module(self.sdk), self._connect()
        optional: Fields = {}
        for fields in settings.values():
            for key, value in fields.items():
                is_shared = isinstance(optional.get(key), dict) and isinstance(value, dict)
                optional[key] = optional[key] | value if is_shared else value
        # The SDK has to know of `stream`: on Bedrock and Vertex, it selects the route.
        required = required | ({"stream": True} if optional.pop("stream", False) else {})
        # Unless a call names its timeout, Anthropic's SDK refuses a high limit without streaming.
        required["timeout"] = client.timeout
        create = attrgetter(api.resource)(client).with_streaming_response.create
        reader = ResponseReader(self.name, self.timeout)
        try:
            with ExitStack() as held:
                response = held.enter_context(create(**required, extra_body=optional))
                answer = self._read_answer(api, client, response, reader)
                if not response.is_closed:
                    held.callback(reader.drain)
                    run_in_thread(held.pop_all().close)
                return answer, reader.is_stream
        except sdk.APIStatusError as error:
            return ErrorResponse.parse(error.status_code, error.body, error.response.headers), False
        except (sdk.APIConnectionError, httpx2.RequestError, EOFError) as error:
            cause = error.__cause__ if isinstance(error, sdk.APIConnectionError) else error
            if isinstance(cause, httpx2.ReadTimeout):
                raise TimeoutError from None
            problem = "it ended early" if isinstance(error, EOFError) else cause or error
            kind = LimitedRetryError if reader.has_begun else ProviderError
            message = f"The connection to {self.host} for {self.name} failed: {problem}"
            raise kind(message, maybe_billed=may_have_been_sent(error)) from None

    def _read_answer(
        self, api: WireFormat, client: Any, response: Any, reader: ResponseReader
    ) -> dict[str, Any] | ErrorResponse:
        # The SDK's decoder also reads Bedrock's binary events. Its own stream class is not used,
        # since that hides the bytes, and finds no reply where a server ignores `stream`.
        decoder = client._make_sse_decoder()
        try:
            answer: dict[str, Any] = reader.read(response.iter_bytes(), decoder, api.join_events)
            failure = answer.get("error") or (answer.get("choices") or [{}])[0].get("error")
        except (*MALFORMED, EOFError) as error:
            if isinstance(error, EOFError) and reader.has_begun:
                raise
            raise self._unreadable_error(reader.start.decode(errors="replace")) from None
        if not failure:
            return answer
        parsed = ErrorResponse.parse(200, failure, response.headers)
        return replace(parsed, after_reply_began=reader.has_begun)

    def _unreadable_error(self, text: str) -> ProviderError:
        return ProviderError(
            f"The server for {self.name} sent something that is not a reply. Check the base URL. "
            f"It sent: {quote_error(text, 200)!r}",
            maybe_billed=True,
        )

    def _connect(self) -> Any:
        """Create the SDK's client if need be, and return it."""
        with _client_lock:
            if self._client is None:
                sdk, server = import_module(self.sdk), self._server
                server.remember_secrets()  # again, since this may be another process
                url, _, query = server.url.partition("?")
                self._client = self._create_client(
                    sdk,
                    base_url=re.sub(f"{self.route}/?$", "", url),
                    api_key=server.key or "none",
                    default_headers=self._choose_headers(sdk),
                    default_query=dict(parse_qsl(query)),
                    timeout=sdk.Timeout(self.timeout, connect=CONNECT_TIMEOUT),
                    max_retries=0,
                )
            return self._client


def apply_reported_cost(usage: ReplyUsage, reported: Mapping[str, Any]) -> ReplyUsage:
    """Prefer a gateway's own bill. A cost of 0 may only mean that the gateway lacks the price."""
    cost = reported.get("cost")
    cost = cost.get("total_cost") if isinstance(cost, Mapping) else cost
    if not isinstance(cost, int | float):
        return usage
    if reported.get("is_byok"):  # OpenRouter's fee, on top of what the user's own key is billed
        cost += (reported.get("cost_details") or {}).get("upstream_inference_cost") or 0
    if not 0 <= cost < math.inf or (usage.cost and not cost):
        return usage
    saved = usage.saved * cost / usage.cost if usage.cost else 0.0
    return replace(usage, cost=float(cost), saved=saved)
