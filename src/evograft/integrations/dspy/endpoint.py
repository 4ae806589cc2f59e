"""One request of a DSPy language model, in the shape that a meter budgets, retries and replays."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from typing import Any

from evograft.core.chat import Reply, ReplyUsage, Request, ToolCall
from evograft.core.errors import InputError, ProviderError
from evograft.core.secrets import hide_keys_in_url, redact_error, remember_secret
from evograft.core.text import one_line
from evograft.integrations.dspy.library import dspy
from evograft.models.base import Model
from evograft.models.hosted import TEMPLATE_TOKENS, TOOL_TEMPLATE_TOKENS
from evograft.models.messages import encodable, finish_reason
from evograft.models.prices import ListPrice, Price, Tokens, priced
from evograft.models.retries import Retries

_TEXT_PARTS = {"text", "thinking", "tool_call", "tool_result", "data", "refusal", "citation"}
_FINISHES = {"tool_calls": "tool_call", "refusal": "content_filter"}


class Exchange(Model):
    """`prompt` is a text or DSPy's own request. `attempt(lm)` sends it as DSPy would, once."""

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
        hide_keys_in_url(url)
        self._price = price or ListPrice(lm.model.split("/", 1)[-1], url)
        self._lm, self._prompt, self._attempt, self._capped = lm, prompt, attempt, capped
        if isinstance(prompt, str):
            self._sent, self._only_text = json.dumps(prompt, ensure_ascii=False), True
            self._limit = settings.get("max_tokens") or settings.get("max_completion_tokens")
        else:
            self._sent = json.dumps(asdict(prompt), ensure_ascii=False, default=str)
            self._only_text = all(_is_text(p) for each in prompt.messages for p in each.parts)
            self._limit = prompt.config.max_tokens
        self._fresh: Any = None
        self._error: Exception | None = None

    def result(self) -> Any:
        """What DSPy's call returns. After a resume, it may be rebuilt from the journal."""
        try:
            reply = self.chat([{"role": "user", "content": encodable(self._sent)}])
        except ProviderError as error:
            if error.kind != "request" or self._error is None:
                raise
            raise self._error from None  # a program may catch it, to shorten its prompt say
        if self._fresh is not None:
            return self._fresh
        return [reply.text] if isinstance(self._prompt, str) else self._response(reply)

    def send(self, request: Request) -> Reply:
        lm = self._lm.copy(num_retries=0)  # each attempt has to pass the meter
        try:
            self._fresh = self._attempt(lm)
        except dspy().LMError as error:
            self._error = error
            raise _classified(error) from None
        text_call = isinstance(self._prompt, str)
        return self._reply(lm.history[-1]["response"] if text_call else self._fresh)

    def worst_case(self, request: Request) -> ReplyUsage:
        bound = ReplyUsage()
        if self._limit and self._only_text:
            size = len(self._sent.encode(errors="replace")) + TEMPLATE_TOKENS
            size += TOOL_TEMPLATE_TOKENS if getattr(self._prompt, "tools", ()) else 0
            either = (Tokens(size, self._limit, cache_write=cached) for cached in (0, size))
            bound = max((priced(each, self._price) for each in either), key=lambda u: u.cost or 0)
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

    def _reply(self, response: Any) -> Reply:
        used, tokens, parts = response.usage, None, response.message.parts
        if used.input_tokens and used.output_tokens is not None:
            cached = used.cache_read_tokens or 0, used.cache_write_tokens or 0
            tokens = Tokens(used.input_tokens, used.output_tokens, *cached)
        calls = tuple(ToolCall(c.id, c.name, json.dumps(c.input)) for c in response.tool_calls)
        data = "".join(json.dumps(part.value) for part in parts if part.type == "data")
        return Reply(
            encodable(response.text or data),
            finish_reason(response.finish_reason, calls),
            priced(tokens, self._price),
            encodable("".join(part.text for part in parts if part.type == "thinking")),
            calls,
        )

    def _response(self, reply: Reply) -> Any:
        lm15 = dspy().lm15
        parts = [lm15.ThinkingPart(reply.reasoning)] if reply.reasoning else []
        parts += [lm15.TextPart(reply.text)] if reply.text or not reply.tool_calls else []
        parts += [
            lm15.ToolCallPart(c.id, c.name, json.loads(c.arguments)) for c in reply.tool_calls
        ]
        finish = _FINISHES.get(reply.finish_reason, reply.finish_reason)
        usage = lm15.Usage(reply.usage.input_tokens, reply.usage.output_tokens)
        return lm15.Response(None, self.name, lm15.Message("assistant", (*parts,)), finish, usage)


def _is_text(part: Any) -> bool:
    return part.type in _TEXT_PARTS and all(map(_is_text, getattr(part, "content", ())))


def _classified(error: Any) -> ProviderError:
    library, said = dspy(), one_line(redact_error(str(error)), 500)
    if library.is_retryable_lm_error(error):
        return ProviderError(
            said,
            maybe_billed=error.status in (None, 504, 524),
            rate_limited=isinstance(error, library.LMRateLimitError),
            retry_after=error.retry_after,
        )
    hopeless = (
        library.LMAuthError,
        library.LMBillingError,
        library.LMConfigurationError,
        library.LMUnsupportedModelError,
    )
    if isinstance(error, hopeless) or error.status in (403, 404, 405):
        return ProviderError(f"{said} Check the dspy.LM's name, api_base and key.", "fatal")
    return ProviderError(said, "request", maybe_billed=isinstance(error, library.LMUnexpectedError))
