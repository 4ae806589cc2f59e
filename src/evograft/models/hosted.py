"""The base class of models behind an API: deadlines, rate limits, errors and prices."""

from __future__ import annotations

import json
import math
import os
import re
import threading
import time
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from evograft.core.attachments import content_parts, image_urls
from evograft.core.chat import Message, Reply, ReplyUsage, Request
from evograft.core.errors import EvograftError, ProviderError
from evograft.core.retries import (
    DAILY_QUOTA,
    FLAGGED_INPUT,
    GATEWAY_TIMEOUTS,
    TRANSIENT_STATUSES,
    LimitedRetryError,
    Retries,
    classify_failure,
    list_class_names,
    read_retry_after,
    read_status,
    refuses_tools,
)
from evograft.core.secrets import quote_error, redact_error, remember_env_secrets
from evograft.core.threads import run_in_thread
from evograft.models.base import (
    Model,
    check_timeout,
    clean_reply,
    describe_exception,
    parse_finish_reason,
    timeout_error,
)
from evograft.models.caching import limit_cache_marks
from evograft.models.prices import (
    ListPrice,
    Price,
    TokenCounts,
    bound_usage,
    check_price,
    price_tokens,
    with_cache_rates,
)

DEFAULT_TIMEOUT = 600.0
SLOW_FAILURE_SECONDS = 10.0  # a server that fails later than this has probably worked on a reply
MAX_RATE_LIMIT_SECONDS = 3_600.0  # a longer wait means that a quota is used up
MAX_WORDING_CHARS = 4_000
_PRICE_VARIANTS = "service_tier", "speed"
# Class names in the standard library, httpx and requests: of errors for a reply that arrived
# broken, and of errors for a request that never left.
_BROKEN_REPLY = {"HTTPException", "JSONDecodeError", "RequestError", "RequestException"}
_NOT_SENT = {"ConnectError", "ConnectTimeout", "ConnectionRefusedError", "gaierror"}

# The word "quota" alone is not enough: Gemini uses it for limits that pass within a minute.
_NO_CREDIT_CODES = re.compile(r"insufficient_quota|enforced_spend_limit_reached")
_NO_CREDIT_WORDS = re.compile(r"credit balance is too low|specified (\w+ )?API usage limits", re.I)
_BAD_KEY = re.compile(r"API_KEY_INVALID|invalid_api_key|API key (not valid|expired)", re.I)
_NO_MODEL = re.compile(
    r"model_(not_found|decommissioned)|model not exist|not a valid model|(invalid|unknown) model\b"
    r"|model identifier is invalid|on-demand throughput isn.t supported"
    r"|\bmodel:?( \S{1,200})? (is |was |has been )?(deprecated|decommissioned|retired|shut down"
    r"|no longer (available|supported)|does not exist|not found)",
    re.I,
)
_NO_VISION = re.compile(
    r"not a multimodal|not support (image|vision|multimodal)|image_url is only supported"
    r"|(images?|vision|multimodal)( inputs?)? (is|are) (not |un)supported|variant .image_url",
    re.I,
)
_RETRY_DELAY = re.compile(r"retryDelay\W+(\d{1,9}(\.\d+)?)s")
_STATUS_BY_TYPE = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "insufficient_quota": 429,
    "context_length_exceeded": 400,
    "invalid_prompt": 400,
    "validationException": 400,
    "throttlingException": 429,
}

CHECK_THE_NAME = "Check the model's name and the base URL."


class HostedModel(Model):
    """The base class of a provider. A subclass implements `generate`.

    This class adds the deadline, retries, the reaction to rate limits, prices, and the worst case
    that a budget reserves.

    Args:
        name: The model's name, as in `--model PROVIDER:NAME`.
        max_tokens: The limit on a reply.
        temperature: None leaves it to the server.
        timeout: Seconds for one whole attempt.
        price: By default, the list price of a model of this name, if there is one.
        retries: How transient failures are retried.

    Example:
        class Echo(HostedModel):
            def generate(self, request):
                return Reply(request.messages[-1]["content"], usage=self.usage(1, 1))
    """

    calls_tools, is_remote = False, True
    takes_cache_marks = False
    """Whether `generate` is given text parts with `"cache": True`, in place of plain text."""

    def __init__(
        self,
        name: str,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        price: Price | None = None,
        retries: Retries | None = None,
    ) -> None:
        super().__init__(name, max_tokens=max_tokens, temperature=temperature, retries=retries)
        self.timeout = check_timeout(timeout)
        self._price = check_price(price) or ListPrice(name)
        self._limiter = ConcurrencyLimiter()
        self._extra_body: dict[str, Any] = {}
        self._notices: dict[str, None] = {}  # every reply repeats them, since runs share a model

    @abstractmethod
    def generate(self, request: Request) -> Reply:
        """Make one attempt. `request.max_tokens` is always set, and has to limit the reply."""

    def usage(
        self, input_tokens: int, output_tokens: int, *, cache_read: int = 0, cache_write: int = 0
    ) -> ReplyUsage:
        """Price a reply's tokens. `input_tokens` includes the cached ones."""
        tokens = TokenCounts(input_tokens, output_tokens, cache_read, cache_write)
        return price_tokens(tokens, self._select_price({}))

    def send(self, request: Request) -> Reply:
        if request.tools and not self.calls_tools:
            raise ProviderError(f"{self.name} cannot be given tools. Use another model.", "request")
        limit, temperature = self._token_limit(request), self._temperature(request)
        request = replace(request, max_tokens=limit, temperature=temperature)
        if not self.takes_cache_marks:
            request = replace(request, messages=tuple(limit_cache_marks(request.messages, 0)))
        with self._limiter.slot():
            started = time.monotonic()
            try:
                # A client's own timeout restarts at every byte, so the deadline is kept out here.
                work = run_in_thread(lambda: self.generate(request))
                reply = work.result(self._attempt_seconds())
            except Exception as error:
                raise self._describe_failure(error, request, time.monotonic() - started) from None
        if not (isinstance(reply, Reply) and isinstance(reply.text, str)):
            shown = quote_error(repr(reply), 60)
            raise self._provider_bug(f"returned {shown}, which is not a Reply that holds text")
        calls = tuple(reply.tool_calls)
        finish_reason = parse_finish_reason(reply.finish_reason, calls)
        reply = replace(reply, finish_reason=finish_reason, tool_calls=calls)
        return clean_reply(replace(reply, notices=(*reply.notices, *self._notices.copy())))

    def worst_case(self, request: Request) -> ReplyUsage:
        images = len(image_urls(request.messages))
        messages = [*map(_without_images, request.messages)] if images else request.messages
        sent = to_json([messages, request.tools, self._extra_body])
        limit, has_tools = self._token_limit(request), bool(request.tools)
        return bound_usage(sent, limit, self._select_price({}), has_tools=has_tools, images=images)

    def _select_price(self, answer: Mapping[str, Any]) -> Price | ListPrice | None:
        """Return the price at the tier and the speed that an answer names, or else the request."""
        if not isinstance(self._price, ListPrice):
            own = self._price
            return with_cache_rates(own, ListPrice(self.name)) if own and own.input else own
        named = {key: answer.get(key) or self._extra_body.get(key) for key in _PRICE_VARIANTS}
        return replace(self._price, context=tuple((k, str(v)) for k, v in named.items() if v))

    def _attempt_seconds(self) -> float:
        return self.timeout

    def _describe_failure(self, error: Exception, request: Request, seconds: float) -> Exception:
        """Translate the error of an attempt that lasted so many seconds."""
        if not isinstance(failure := self._translate_error(error), ProviderError):
            return failure
        # Otherwise every task with an image would score 0, and nothing would say why.
        if image_urls(request.messages) and _NO_VISION.search(str(failure)):
            message = f"{self.name} cannot take images. Use a model that can. {failure}"
            return ProviderError(message, "fatal")
        if request.tools and refuses_tools(failure):
            self._notices[
                f"{self.name} refused a request's tools. An agent then describes its tools in the "
                "prompt, and reads the calls from the text of each reply."
            ] = None
        is_slow = isinstance(error, TimeoutError) or seconds > SLOW_FAILURE_SECONDS
        if is_slow and failure.kind == "transient" and failure.maybe_billed:
            wait = failure.retry_after
            return LimitedRetryError(str(failure), maybe_billed=True, retry_after=wait)
        return failure

    def _translate_error(self, error: Exception) -> Exception:
        """Turn whatever `generate` raised into one of our errors, with no key in its message."""
        remember_env_secrets(os.environ)
        if isinstance(error, EvograftError):
            error.args = (redact_error(str(error)),)
            return error
        if isinstance(error, TimeoutError):
            return timeout_error(self.name, self.timeout)
        if status := read_status(error):
            return ErrorResponse.from_exception(status, error).to_error(self.name, "its API key")
        if classify_failure(error) != "transient" and not list_class_names(error) & _BROKEN_REPLY:
            return self._provider_bug(f"raised {describe_exception(error)}")
        cause = quote_error(error)
        message = f"The connection for {self.name} failed: {cause}"
        return ProviderError(message, maybe_billed=may_have_been_sent(error))

    def _provider_bug(self, problem: str) -> ProviderError:
        """Return a fatal error, so that a fault in the provider is not scored as a candidate's."""
        message = f"{type(self).__name__}.generate {problem}. Fix the provider."
        return ProviderError(message, "fatal", maybe_billed=True)


def may_have_been_sent(error: BaseException | None) -> bool:
    for _ in range(8):  # a chain of causes may be a cycle
        if error is not None and list_class_names(error) & _NOT_SENT:
            return False
        error = error and (error.__cause__ or error.__context__)
    return True


def _without_images(message: Message) -> Message:
    parts = content_parts(message.get("content"))
    return {**message, "content": [part for part in parts if part["type"] == "text"]}


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=dict)


class ConcurrencyLimiter:
    """Caps the requests in flight, from the first rate limit onwards.

    A rate limit cuts the cap by a quarter. It rises by one for every `cap` successes.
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
class ErrorResponse:
    """An error that a model's server sent. `detail` is the error object in its body."""

    status: int
    detail: Mapping[str, Any]
    headers: Mapping[str, str]
    inside_200: bool = False
    after_reply_began: bool = False

    @classmethod
    def parse(cls, status: int, body: Any, headers: Mapping[str, str]) -> ErrorResponse:
        """Read a decoded body. An error inside a 200 gets the status of its code or type."""
        if isinstance(body, list) and body:
            body = body[0]
        if isinstance(body, dict):
            body = body.get("error") or body
        detail = body if isinstance(body, dict) else {"message": body or ""}
        if status != 200:
            return cls(status, detail, headers)
        code = str(detail.get("code"))
        named = _STATUS_BY_TYPE.get(code) or _STATUS_BY_TYPE.get(str(detail.get("type")), 502)
        named = 400 if re.search(r"policy|image", code) else named
        return cls(int(code) if re.fullmatch(r"[45]\d\d", code) else named, detail, headers, True)

    @classmethod
    def from_exception(cls, status: int, error: Any) -> ErrorResponse:
        """Read the error that urllib, httpx, requests or an SDK raised for a response."""
        response, body = getattr(error, "response", error), str(error)
        with suppress(Exception):  # the body may be missing, unreadable or not JSON
            body = response.text if hasattr(response, "text") else response.read(100_000).decode()
            body = json.loads(body)
        return cls.parse(status, body, getattr(response, "headers", None) or {})

    @property
    def message(self) -> str:
        """The server's words, followed by those of a provider that a gateway passes on."""
        metadata = self.detail.get("metadata")
        upstream = metadata.get("raw") if isinstance(metadata, dict) else None
        return str(self.detail.get("message", self.detail)) + (f": {upstream}" if upstream else "")

    @property
    def wording(self) -> str:
        """The parameter that the server blames, if any, and its message."""
        return f"{self.detail.get('param') or ''} {self.message}"[:MAX_WORDING_CHARS]

    def to_error(self, model: str, key_name: str) -> ProviderError:
        """Classify the response. `key_name` tells the user where the key came from."""
        message = f"{model} answered {self.status}: {quote_error(self.message)}"
        if self.status == 403 and FLAGGED_INPUT.search(str(self.detail)):
            return ProviderError(message, "request")
        if fix := self._find_fix(key_name):
            return ProviderError(f"{message.rstrip('. ')}. {fix}", "fatal")
        # Model servers also send 409 for a lock timeout, and 402 with Retry-After for a rate limit.
        is_transient = self.status in TRANSIENT_STATUSES or self.status in (402, 409)
        advice = self.headers.get("x-should-retry", "")
        if not {"true": True, "false": False}.get(advice, is_transient):
            return ProviderError(message, "request", maybe_billed=self.after_reply_began)
        wait = read_retry_after(self.headers)
        if wait is None and (in_body := _RETRY_DELAY.search(str(self.detail))):
            wait = float(in_body[1])
        limited = self.status in (402, 429)
        billed = not limited and (self.inside_200 or self.status in GATEWAY_TIMEOUTS)
        billed |= self.after_reply_began
        kind = LimitedRetryError if self.after_reply_began else ProviderError
        return kind(message, maybe_billed=billed, rate_limited=limited, retry_after=wait)

    def _find_fix(self, key_name: str) -> str | None:
        """Return what the user must do, if no request can succeed until they have done it."""
        # The wording is trusted only where the status leaves the cause open.
        wording = str(self.detail) if self.status in (400, 422) else ""
        unpaid = self.status == 402 and "retry-after" not in self.headers
        if unpaid or _NO_CREDIT_CODES.search(str(self.detail)) or _NO_CREDIT_WORDS.search(wording):
            return "The account's quota or credit is used up: add credit, or raise its limit."
        is_long = (read_retry_after(self.headers) or 0) > MAX_RATE_LIMIT_SECONDS
        if self.status == 429 and (is_long or DAILY_QUOTA.search(str(self.detail))):
            return "A daily quota is used up: resume when it is renewed, or raise it."
        if self.status == 401 or _BAD_KEY.search(wording):
            return f"The key was refused: check {key_name}."
        if self.status == 403:
            return f"Access was refused: check that {key_name} may use this model."
        if self.status in (404, 405, 410) or _NO_MODEL.search(wording):
            return CHECK_THE_NAME
        return None
