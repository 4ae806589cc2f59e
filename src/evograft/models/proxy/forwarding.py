"""Sends on an app's request as the request of a `Model`, so that the run's meter sees it."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from evograft.core.artifact import digest
from evograft.core.attachments import image_urls, message_text
from evograft.core.chat import Message, Reply, ReplyUsage, Request
from evograft.core.errors import EvograftError, InputError, ProviderError
from evograft.core.metering import is_metered, notify_run
from evograft.core.retries import read_status
from evograft.core.secrets import quote_error, redact, redact_error
from evograft.core.text import replace_surrogates
from evograft.models.base import Model, reply_size_error
from evograft.models.hosted import CHECK_THE_NAME, ErrorResponse, HostedModel, to_json
from evograft.models.prices import bound_usage, price_tokens
from evograft.models.providers.openai import takes_newer_limit
from evograft.models.providers.sdk import MALFORMED, SdkModel, apply_reported_cost
from evograft.models.providers.wire_format import Fields, ask_for_json, parse_response_format
from evograft.models.proxy.apis import Api, ChatApi
from evograft.models.proxy.placeholders import write_placeholder

MAX_BODY_BYTES = 64 * 2**20  # of a request, and of its answer
MAX_MODELS = 100  # that one run's app may name
_BASE64 = re.compile(r"[A-Za-z0-9+/]{2000,}")
_STREAM_FIELDS = "stream", "stream_options"
# These may differ each time that an app runs, and change no reply.
_LABEL_FIELDS = "user", "metadata", "safety_identifier", "prompt_cache_key"

Post = Callable[[Fields], Any]
"""Sends a body once, and returns the `httpx2.Response`, which has been read."""


@dataclass(frozen=True)
class AppRequest:
    """A request as an app sent it, with its messages and tools in OpenAI's shape."""

    api: Api
    body: Fields
    messages: Sequence[Message]
    tools: Sequence[Fields]
    headers: Mapping[str, str] = field(default_factory=dict)  # those that choose an API's features

    @classmethod
    def parse(cls, api: Api, content: bytes, headers: Mapping[str, str]) -> AppRequest:
        """Read a body, or raise a `ProviderError` that the app is to blame for."""
        try:
            body = json.loads(content)
            if api.wire_format and not (isinstance(body["model"], str) and body["model"].strip()):
                raise KeyError("model")
            betas = {name: value for name, value in headers.items() if name.endswith("-beta")}
            request = cls(api, {**body}, api.read_messages(body), api.read_tools(body), betas)
            if min(request.limit or 1, request.choices) < 1:
                raise ValueError("a limit is below 1")
        except MALFORMED as error:
            raise refuse(f"This is no request for {api.path}: {error!r:.200}.") from None
        if body.get("background"):
            raise refuse("A response in the background cannot be metered. Leave `background` out.")
        return request

    @property
    def model(self) -> str:
        return str(self.body.get("model") or self.api.path)

    @property
    def limit(self) -> int | None:
        given = (self.body.get(name) for name in self.api.limit_fields)
        return next((int(each) for each in given if each is not None), None)

    @property
    def choices(self) -> int:
        return int(self.body.get("n") or 1)

    @property
    def streams(self) -> bool:
        return bool(self.body.get("stream") and self.api.wire_format)

    @property
    def placeholder(self) -> str:
        return write_placeholder(self.messages, self.api.read_response_format(self.body))

    @property
    def id(self) -> str:
        """A digest of all that decides the reply."""
        left_out = *_STREAM_FIELDS, *_LABEL_FIELDS
        deciding = {key: value for key, value in self.body.items() if key not in left_out}
        return digest([self.api.path, json.dumps(deciding, sort_keys=True)])


class AppResponse(NamedTuple):
    """What the app is sent. `reply` is the model's, or None for an error."""

    status: int
    body: Fields
    reply: Reply | None = None
    unknown_model: str = ""  # the error, if that was its cause

    @classmethod
    def from_error(cls, error: EvograftError) -> AppResponse:
        """Pass on the provider's own refusal, which an app may act on. Describe any other error."""
        detail: Mapping[str, Any] = {"type": "api_error", "message": redact_error(str(error))}
        status = 400 if isinstance(error, ProviderError) and error.kind == "request" else 503
        if status == 400 and (original := getattr(error, "response", None)):
            status, detail = original.status, json.loads(redact(to_json(original.detail)))
        unknown_model = str(error) * isinstance(error, UnknownModel)
        return cls(status, {"type": "error", "error": detail}, None, unknown_model)

    @property
    def error(self) -> str:
        return "" if self.reply else str(self.body["error"].get("message", self.body["error"]))


class UnknownModel(ProviderError):
    """The provider lacks the model that was named. An app may have another to fall back on."""


def refuse(message: str) -> ProviderError:
    return ProviderError(message, "request")


class ForwardingModel(HostedModel):
    """Stands for one model on the server at `url`, and sends an app's requests to it unchanged.

    Two things do change. A reply is asked for whole, so that it is recorded before the app sees any
    of it. And in a run that `is_capped` in tokens or cost, a reply with no limit is given one.
    """

    _request: AppRequest
    _post: Post

    def __init__(self, name: str, url: str, is_capped: bool, price: Any, **settings: Any) -> None:
        super().__init__(name, max_tokens=None if is_capped else 1, **settings)
        self._url, self._is_capped, self._price = url, is_capped, price

    def forward(self, request: AppRequest, post: Post) -> AppResponse:
        bound = copy(self)  # it shares this one's limits
        bound._request, bound._post = request, post
        # The text lets a meter see which task a request from another thread belongs to.
        text = "\n".join([*map(message_text, request.messages), request.id])
        limit = request.limit if request.api.limit_fields else 1
        reply = bound.chat(
            [{"role": "user", "content": replace_surrogates(text)}], max_tokens=limit
        )
        answer = reply.provider_state["answer"]
        return AppResponse(200, answer, request.api.read_reply(answer)[0])

    def generate(self, request: Request) -> Reply:
        app, limit_fields = self._request, self._request.api.limit_fields
        body = {key: value for key, value in app.body.items() if key not in _STREAM_FIELDS}
        if self._is_capped and limit_fields and app.limit is None:
            is_older = isinstance(app.api, ChatApi) and not takes_newer_limit(self._url)
            body[limit_fields[-1 if is_older else 0]] = request.max_tokens
        response = self._post(body)
        if len(response.content) > MAX_BODY_BYTES:
            raise reply_size_error(self.name, MAX_BODY_BYTES)
        if response.status_code != 200:
            raise self._explain(ErrorResponse.from_exception(response.status_code, response))
        try:
            if (answer := json.loads(response.content)).get("error"):
                raise self._explain(ErrorResponse.parse(200, answer, response.headers))
            reply, tokens = app.api.read_reply(answer)
            reported = answer.get("usage") or {}
            usage = price_tokens(tokens, self._select_price(reported | answer))
        except MALFORMED:
            sent = quote_error(response.text[:1_000], 200)
            message = f"The server for {self.name} sent {sent!r}, which is not a reply."
            raise ProviderError(message, maybe_billed=True) from None
        usage = ReplyUsage(0, 0, 0.0) if usage.tokens == 0 else apply_reported_cost(usage, reported)
        # A cut at the app's own limit is how the app works, and no fault in the run's set-up.
        reason = "stop" if app.limit and reply.finish_reason == "length" else reply.finish_reason
        return replace(reply, finish_reason=reason, usage=usage, provider_state={"answer": answer})

    def worst_case(self, request: Request) -> ReplyUsage:
        app = self._request
        if not app.api.wire_format and "embeddings" not in app.api.path:
            return ReplyUsage(0, 0, 0.0)
        sent, files = _BASE64.subn("", to_json(app.body))
        limit = self._token_limit(request) * app.choices if app.api.wire_format else 0
        images = max(files, len(image_urls(app.messages)))
        price = self._select_price(app.body)
        return bound_usage(sent, limit, price, has_tools=bool(app.tools), images=images)

    def _explain(self, response: ErrorResponse) -> ProviderError:
        error = response.to_error(self.name, "the API key")
        if error.kind == "fatal" and str(error).endswith(CHECK_THE_NAME):
            error = UnknownModel(f"{error} It is the model that the app named.", "request")
        vars(error)["response"] = response if error.kind == "request" else None
        return error

    def _translate_error(self, error: Exception) -> Exception:
        if not isinstance(error, EvograftError) and (status := read_status(error)):
            return self._explain(ErrorResponse.from_exception(status, error))
        return super()._translate_error(error)


class ProviderRouter:
    """Sends each request of an app to the provider of the first of `models` that offers its API.

    If none does, it is translated for the first model's provider. The model is the one that the app
    named, unless that provider has only one, or the first model `replaces` it.
    """

    def __init__(self, models: Sequence[Any], *, is_capped: bool, replaces: bool = False) -> None:
        self._models, self._is_capped, self._replaces = models, is_capped, replaces
        self._made: dict[tuple[str, str], Any] = {}

    @property
    def names(self) -> Collection[str]:
        return {each.name for each in self._models if isinstance(each, Model)}

    def using(self, model: Model) -> ProviderRouter:
        """Return a router that has `model` answer every request for a reply."""
        return ProviderRouter([model, *self._models], is_capped=self._is_capped, replaces=True)

    def describe(self) -> str:
        first = self._models[0]
        name = getattr(first, "name", "your function")
        if self._replaces or not isinstance(first, SdkModel):
            return f"are answered by {name}, whichever model they name"
        return f"go to {first.host}, with the model that they name"

    def send(self, request: AppRequest) -> AppResponse:
        if not is_metered():  # as in a dry run, which must spend nothing
            return _translate(request, lambda _: request.placeholder)
        model, provider = self.route(request)
        name = getattr(model, "name", "a function")
        if request.api.wire_format and name != request.model:
            if not self._replaces:
                notify_run(f"The app asked for {request.model}, and was answered by {name}.")
            request = replace(request, body=request.body | {"model": name})
        if provider is None:
            return _translate(request, model)
        post = partial(provider.post, request.api.path, headers=request.headers)
        response: AppResponse = model.forward(request, post)
        return response

    def route(self, request: AppRequest) -> tuple[Any, SdkModel | None]:
        """Return the model that answers a request, and the provider that takes it as it is."""
        if not self._models:
            raise refuse("This run has no model to send the request to. Give judge=.")
        api, first, name, candidates = request.api, self._models[0], request.model, self._models
        if api.wire_format and (self._replaces or not isinstance(first, SdkModel)):
            name, candidates = getattr(first, "name", ""), [first]
        hosted = (each for each in candidates if isinstance(each, SdkModel))
        if provider := next((each for each in hosted if each.sdk == api.sdk), None):
            return self._get(api.sdk, name, partial(self._make_forwarding, provider)), provider
        if not api.wire_format:
            raise refuse(
                f"The app uses {api.path}, which no model of this run offers. "
                f"Give --model {api.sdk}:NAME."
            )
        is_other = isinstance(first, SdkModel) and first.name != name
        return self._get("", name, first.renamed) if is_other else first, None

    def _get(self, sdk: str, name: str, make: Callable[[str], Any]) -> Any:
        if (sdk, name) not in self._made:
            if len(self._made) >= MAX_MODELS:
                raise refuse(f"The app is past the limit of {MAX_MODELS} different models.")
            self._made.setdefault((sdk, name), make(name))
        return self._made[sdk, name]

    def _make_forwarding(self, provider: SdkModel, name: str) -> ForwardingModel:
        same = (e for e in self._models if isinstance(e, SdkModel) and e.host == provider.host)
        priced = next((each for each in same if each.name == name), provider)
        return ForwardingModel(
            name, provider.url, self._is_capped, priced.find_price(name),
            timeout=provider.timeout, retries=provider.retries,
        )  # fmt: skip


def _translate(request: AppRequest, model: Any) -> AppResponse:
    """Answer with a model that has another API. Only messages, tools and formats carry over."""
    messages, api = request.messages, request.api
    if not api.wire_format:
        raise refuse(f"{api.path} has no placeholder reply.")
    try:
        if wanted := parse_response_format(api.read_response_format(request.body) or None):
            messages = ask_for_json(messages, wanted, is_enforced=False)
        if isinstance(model, Model):
            tools = [{"type": "function", "function": each} for each in request.tools]
            temperature = request.body.get("temperature")
            limit = request.limit and min(request.limit, model.max_tokens)
            reply = model.chat(messages, tools=tools, max_tokens=limit, temperature=temperature)
        else:
            reply = Reply(str(model("\n\n".join(map(message_text, messages)))))
    except (InputError, *MALFORMED) as error:  # a meter has stopped the run for any of its own
        raise refuse(str(error)) from None
    return AppResponse(200, api.write_answer(request.model, reply), reply)
