"""Sends each request of a DSPy language model through the run's meter."""

from __future__ import annotations

import asyncio
import contextvars
import json
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache, partial, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from evograft.core.chat import Reply, ReplyUsage, Request, ToolCall
from evograft.core.errors import InputError, ProviderError, missing_extra
from evograft.core.metering import Meter, current_meter
from evograft.core.retries import GATEWAY_TIMEOUTS, Retries
from evograft.core.secrets import quote_error, redact_url, remember_secret
from evograft.core.text import replace_surrogates
from evograft.models.base import Model, parse_finish_reason
from evograft.models.prices import (
    ListPrice,
    Price,
    TokenCounts,
    bound_usage,
    choose_price,
    price_tokens,
)

_TEXT_PARTS = {"text", "thinking", "tool_call", "tool_result", "data", "refusal", "citation"}
_DSPY_FINISH_REASONS = {"tool_calls": "tool_call", "refusal": "content_filter"}

# The meter is a DSPy setting, since context variables do not reach the threads of `dspy.Parallel`.
_SEND_SETTING = "evograft_send"


@cache
def dspy() -> Any:
    """Import DSPy on first use."""
    if not find_spec("dspy"):
        raise missing_extra("The DSPy optimiser", "dspy")
    if not hasattr(module := import_module("dspy"), "lm15"):
        raise missing_extra("This DSPy is older than 3.5. The optimiser", "dspy")
    return module


class DspyMeter:
    """Routes DSPy's requests to the run's meter. `capped` names the caps on tokens and cost.

    `unlisted` is the price of a model that has neither one in `prices` nor a listed one.
    """

    def __init__(
        self,
        prices: Mapping[str, Price] | None,
        capped: Collection[str],
        unlisted: Price | None = None,
    ) -> None:
        self._unlisted = unlisted
        prices = prices or {}
        if not isinstance(prices, Mapping) or not all(type(p) is Price for p in prices.values()):
            raise InputError(
                f'prices must be like {{"openai/NAME": Price(0.5, 2.0)}}, not {prices!r:.60}.'
            )
        self._prices, self._capped = prices, capped
        self._caller_settings = dict(dspy().settings.copy())

    @contextmanager
    def context(self) -> Iterator[None]:
        """Apply the caller's DSPy settings to one call of a run, with its own meter and trace."""
        send = partial(self._send, current_meter.get())
        ours = {_SEND_SETTING: send, "trace": [], "max_trace_size": 10_000}
        with _lm_patch.active(), dspy().context(**self._caller_settings | ours):
            yield

    def as_function(self, lm: Any) -> Callable[[str], str]:
        """Return a DSPy LM as a metered function from text to text."""

        def ask(prompt: str) -> str:
            with self.context():
                output = lm(prompt, n=1)[0]
            return str((output.get("text") if isinstance(output, dict) else output) or "")

        return ask

    def _send(
        self, meter: Meter | None, call: Callable[..., Any], lm: Any, prompt: Any, options: Any
    ) -> Any:
        def unmetered(copy: Any, **chosen: Any) -> Any:
            """Send without DSPy's cache, whose reply would make one sample count as two."""
            current_meter.set(None)
            with dspy().context(**{_SEND_SETTING: None}, disable_history=False, max_history_size=1):
                return call(copy, prompt, **options | chosen | {"cache": False})

        def once(**chosen: Any) -> Any:
            def attempt(copy: Any) -> Any:
                return contextvars.copy_context().run(unmetered, copy, **chosen)

            listed = ListPrice(lm.model.split("/", 1)[-1])
            is_unlisted = choose_price(listed, self._unlisted) is not listed
            price = self._prices.get(lm.model, self._unlisted if is_unlisted else None)
            token = current_meter.set(meter)
            try:
                return DspyRequestAdapter(
                    lm, prompt, options, attempt, price, self._capped
                ).result()
            finally:
                current_meter.reset(token)

        if not isinstance(prompt, str):
            return once()
        samples = (lm.kwargs | options).get("n") or 1
        return [output for _ in range(samples) for output in once(n=1)]


class _DspyLMPatch:
    """Wraps `BaseLM.__call__` and `acall` for as long as any call of a run is under way.

    Replacing a program's own LMs would not be enough, since `forward` or a metric may use any LM.
    DSPy's callbacks can watch a request, but cannot refuse it.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._methods: list[tuple[str, Any, Any]] = []  # the name, DSPy's method and its wrapper

    @contextmanager
    def active(self) -> Iterator[None]:
        base = dspy().BaseLM
        with self._lock:
            if not self._users:
                plain = base.__call__, base.acall
                self._methods = [
                    *zip(("__call__", "acall"), plain, _wrap_lm_methods(*plain), strict=True)
                ]
                for name, _, wrapper in self._methods:
                    setattr(base, name, wrapper)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                for name, method, wrapper in () if self._users else self._methods:
                    if getattr(base, name) is wrapper:  # else another library has wrapped it since
                        setattr(base, name, method)


_lm_patch = _DspyLMPatch()


def _wrap_lm_methods(plain_call: Any, plain_acall: Any) -> tuple[Any, Any]:
    """Return wrappers that meter a run's requests, and pass all others straight through."""

    @wraps(plain_call)
    def call(lm: Any, prompt: Any = None, **options: Any) -> Any:
        if send := dspy().settings.get(_SEND_SETTING):
            return send(plain_call, lm, prompt, options)
        return plain_call(lm, prompt, **options)

    @wraps(plain_acall)
    async def acall(lm: Any, prompt: Any = None, **options: Any) -> Any:
        if dspy().settings.get(_SEND_SETTING):
            return await asyncio.to_thread(call, lm, prompt, **options)
        return await plain_acall(lm, prompt, **options)

    return call, acall


class DspyRequestAdapter(Model):
    """Presents one DSPy request as a `Model`, so that a meter can budget, retry and replay it.

    `prompt` is a text or DSPy's own request. `attempt(lm)` sends it once, as DSPy would.
    """

    def __init__(
        self,
        lm: Any,
        prompt: Any,
        options: Mapping[str, Any],
        attempt: Callable[[Any], Any],
        price: Price | None,
        capped: Collection[str],
    ) -> None:
        retries = Retries(attempts=lm.num_retries + 1)
        super().__init__(lm.model, temperature=lm.kwargs.get("temperature"), retries=retries)
        settings = {**lm.kwargs, **options}
        remember_secret(key if isinstance(key := settings.get("api_key"), str) else None)
        url = settings.get("api_base") or settings.get("base_url") or ""
        redact_url(url)
        self._price = price or ListPrice(lm.model.split("/", 1)[-1], url)
        self._lm, self._prompt, self._attempt, self._capped = lm, prompt, attempt, capped
        if isinstance(prompt, str):
            self._sent, self._only_text = json.dumps(prompt, ensure_ascii=False), True
            self._limit = settings.get("max_tokens") or settings.get("max_completion_tokens")
        else:
            self._sent = json.dumps(asdict(prompt), ensure_ascii=False, default=str)
            self._only_text = all(_is_text(p) for each in prompt.messages for p in each.parts)
            self._limit = prompt.config.max_tokens
        self._live_result: Any = None
        self._error: Exception | None = None

    def result(self) -> Any:
        """Return what DSPy's call returns. After a resume, that may be rebuilt from the journal."""
        try:
            reply = self.chat([{"role": "user", "content": replace_surrogates(self._sent)}])
        except ProviderError as error:
            if error.kind != "request" or self._error is None:
                raise
            raise self._error from None  # DSPy's own, which a program may catch and act on
        if self._live_result is not None:
            return self._live_result
        return [reply.text] if isinstance(self._prompt, str) else self._to_dspy_response(reply)

    def send(self, request: Request) -> Reply:
        lm = self._lm.copy(num_retries=0)  # every attempt has to go through the meter
        try:
            self._live_result = self._attempt(lm)
        except dspy().LMError as error:
            self._error = error
            raise _to_provider_error(error) from None
        text_call = isinstance(self._prompt, str)
        return self._to_reply(lm.history[-1]["response"] if text_call else self._live_result)

    def worst_case(self, request: Request) -> ReplyUsage:
        bound = ReplyUsage()
        if self._limit and self._only_text:
            has_tools = bool(getattr(self._prompt, "tools", ()))
            bound = bound_usage(self._sent, self._limit, self._price, has_tools=has_tools)
        if self._capped and bound.tokens is None:
            fix = "Give its dspy.LM a max_tokens." if self._only_text else "Cap max_calls alone."
            why = "its replies have no limit" if self._only_text else "it is sent more than text"
            raise InputError(f"{min(self._capped)} cannot be kept for {self.name}: {why}. {fix}")
        if "max_cost" in self._capped and bound.cost is None:
            raise InputError(
                f"max_cost cannot be kept: {self.name} has no listed price. "
                f"Pass prices={{{self.name!r}: Price(input=..., output=...)}}."
            )
        return bound

    def _to_reply(self, response: Any) -> Reply:
        used, tokens, parts = response.usage, None, response.message.parts
        if used.input_tokens and used.output_tokens is not None:
            cached = used.cache_read_tokens or 0, used.cache_write_tokens or 0
            tokens = TokenCounts(used.input_tokens, used.output_tokens, *cached)
        calls = tuple(ToolCall(c.id, c.name, json.dumps(c.input)) for c in response.tool_calls)
        data = "".join(json.dumps(part.value) for part in parts if part.type == "data")
        return Reply(
            replace_surrogates(response.text or data),
            parse_finish_reason(response.finish_reason, calls),
            price_tokens(tokens, self._price),
            replace_surrogates("".join(part.text for part in parts if part.type == "thinking")),
            calls,
        )

    def _to_dspy_response(self, reply: Reply) -> Any:
        lm15 = dspy().lm15
        parts = [lm15.ThinkingPart(reply.reasoning)] if reply.reasoning else []
        parts += [lm15.TextPart(reply.text)] if reply.text or not reply.tool_calls else []
        parts += [
            lm15.ToolCallPart(c.id, c.name, json.loads(c.arguments)) for c in reply.tool_calls
        ]
        finish = _DSPY_FINISH_REASONS.get(reply.finish_reason, reply.finish_reason)
        usage = lm15.Usage(reply.usage.input_tokens, reply.usage.output_tokens)
        return lm15.Response(None, self.name, lm15.Message("assistant", (*parts,)), finish, usage)


def _is_text(part: Any) -> bool:
    return part.type in _TEXT_PARTS and all(map(_is_text, getattr(part, "content", ())))


def _to_provider_error(error: Any) -> ProviderError:
    library, said = dspy(), quote_error(error)
    if library.is_retryable_lm_error(error):
        return ProviderError(
            said,
            maybe_billed=error.status is None or error.status in GATEWAY_TIMEOUTS,
            rate_limited=isinstance(error, library.LMRateLimitError),
            retry_after=error.retry_after,
        )
    fatal = (
        library.LMAuthError,
        library.LMBillingError,
        library.LMConfigurationError,
        library.LMUnsupportedModelError,
    )
    if isinstance(error, fatal) or error.status in (403, 404, 405):
        return ProviderError(f"{said} Check the dspy.LM's name, api_base and key.", "fatal")
    return ProviderError(said, "request", maybe_billed=isinstance(error, library.LMUnexpectedError))
