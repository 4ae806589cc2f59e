"""The base class of every model, and the helpers that providers share."""

from __future__ import annotations

import logging
import math
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from evograft.core.attachments import check_content, image_urls, message_text
from evograft.core.chat import Message, Reply, ReplyUsage, Request, ToolCall
from evograft.core.errors import CutOff, InputError, ProviderError
from evograft.core.metering import Meter, current_meter, is_unattributed, select_meter, sending
from evograft.core.parsing import split_reasoning
from evograft.core.retries import Retries
from evograft.core.secrets import quote_error, redact_error
from evograft.core.text import replace_surrogates
from evograft.core.threads import run_in_thread
from evograft.models.prices import ListPrice, Price, TokenCounts
from evograft.models.reply_limit import DEFAULT_MAX_TOKENS, LimitedRequest, ReplyLimit

MAX_REPLY_BYTES = 16 * 2**20


class Model(ABC):
    """A language model, callable as `str -> str`.

    Inside a run, every request is budgeted, recorded, and replayed on a resume. To add a provider,
    subclass `HostedModel`.

    Example:
        model = openai_compatible("gpt-6.1-terra")
        text = model("Name a colour.")
    """

    calls_tools = True
    """Whether `chat` takes `tools`. If not, an agent describes its tools in the prompt."""
    reads_images = False
    """Whether a message may hold `image_url` parts."""
    is_remote = False
    """Whether a server answers. A run then checks the name early, and may lower a large limit."""
    _price: Price | ListPrice | None = None

    def __init__(
        self,
        name: str,
        *,
        max_tokens: int | None = DEFAULT_MAX_TOKENS,
        temperature: float | None = None,
        retries: Retries | None = None,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"A model's name must be text that is not empty, not {name!r}.")
        if retries is not None and not isinstance(retries, Retries):
            raise InputError(f"retries must be like Retries(attempts=3), not {retries!r}.")
        _check_sampling(max_tokens, temperature)
        self.name = name
        self._reply_limit = ReplyLimit.create(max_tokens)
        self.temperature = temperature
        self.retries = retries or Retries()

    @property
    def max_tokens(self) -> int:
        """The present limit on a reply. If none was given, it adapts to the model's needs."""
        return self._reply_limit.current

    @max_tokens.setter
    def max_tokens(self, tokens: int | None) -> None:
        _check_sampling(tokens, None)
        self._reply_limit = ReplyLimit.create(tokens)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def __call__(self, prompt: str) -> str:
        """Return the text of the reply to a prompt."""
        if not isinstance(prompt, str):
            raise InputError(
                f"A model is called with text, not {type(prompt).__name__}. "
                "For a task, pass task.prompt; for a list of messages, use model.chat(messages)."
            )
        return self.answer([{"role": "user", "content": prompt}])

    async def acall(self, prompt: str) -> str:
        """Call the model on a thread, so that the event loop is not blocked."""
        import asyncio

        attributed = not is_unattributed()

        def call() -> str:
            # A request that the main thread makes outside every run must stay outside them here.
            if attributed:
                current_meter.set(current_meter.get())
            return self(prompt)

        return await asyncio.wrap_future(run_in_thread(call))

    def answer(self, messages: Iterable[Message]) -> str:
        """Return the text of the reply to a chat. Raise `CutOff` if it ended before any answer."""
        reply = self.chat(messages)
        if reply.finish_reason == "length" and not reply.text.strip():
            tokens = reply.usage.output_tokens or self.max_tokens
            raise CutOff(
                f"{self.name} reached its limit of {tokens:,} tokens before it answered. Raise the "
                "model's max_tokens (--reply-tokens), or lower its reasoning effort."
            )
        return reply.text

    def chat(
        self,
        messages: Iterable[Message],
        *,
        tools: Iterable[Mapping[str, Any]] = (),
        max_tokens: int | None = None,
        temperature: float | None = None,
    ) -> Reply:
        """Send messages and tools in OpenAI's shape, and retry transient failures.

        `max_tokens` and `temperature` replace the model's own for this request. If neither has a
        `max_tokens`, a reply that is cut off is asked for again with a higher limit.
        """
        request = Request(tuple(messages), tuple(tools), max_tokens, temperature)
        self._check_messages(request.messages)
        _check_sampling(max_tokens, temperature)
        limited, retry = LimitedRequest(self._reply_limit, self._with_own_limit(request)), False
        errors: list[ProviderError] = []
        with select_meter(self, request) as meter:
            while True:
                try:
                    reply = self._attempt_with(meter, limited.request, retry)
                except ProviderError as error:
                    retry = True
                    if not limited.adjust_after(error):
                        errors.append(error)
                        if error.is_final or not self.retries.allows(errors):
                            raise
                        time.sleep(self.retries.wait_after(len(errors), error))
                    elif limited.cut_off and limited.is_futile:
                        return limited.cut_off
                else:
                    if not limited.raise_after(reply):
                        return reply
                    retry = False  # the reply was paid for, so the next attempt is another call

    @abstractmethod
    def send(self, request: Request) -> Reply:
        """Make exactly one attempt, or raise `ProviderError`."""

    def get_ready(self) -> None:  # noqa: B027 (most models have nothing to do)
        """Start slow set-up in the background, so that the first request need not wait for it."""

    def worst_case(self, request: Request) -> ReplyUsage:
        """Return the most that one attempt at this request can use. Budgets reserve that much."""
        return ReplyUsage()

    def smallest_hold(self, request: Request) -> ReplyUsage:
        """Return the worst case of a request once a budget has lowered its limit all it may."""
        least = self._with_own_limit(request).min_tokens
        return self.worst_case(replace(request, max_tokens=least or request.max_tokens))

    def cost(self, input_tokens: int, output_tokens: int) -> float | None:
        """Return the US dollars that so many tokens cost, or None if the price is unknown."""
        return self._price.cost(TokenCounts(input_tokens, output_tokens)) if self._price else None

    def _with_own_limit(self, request: Request) -> Request:
        is_flexible = request.max_tokens is None and (self.is_remote or self._reply_limit.adapts)
        return self._reply_limit.apply(request) if is_flexible else request

    def _attempt_with(self, meter: Meter | None, request: Request, retry: bool) -> Reply:
        with sending():
            if meter is not None:
                return meter.send(self, request, retry=retry)
            reply = self.send(request)
        for notice in reply.notices:
            _log_once(notice)
        return reply

    def _token_limit(self, request: Request) -> int:
        return self.max_tokens if request.max_tokens is None else request.max_tokens

    def _temperature(self, request: Request) -> float | None:
        return self.temperature if request.temperature is None else request.temperature

    def _check_messages(self, messages: tuple[Message, ...]) -> None:
        if not messages or not all(isinstance(m, Mapping) and "role" in m for m in messages):
            raise InputError(
                'chat takes a list of messages such as {"role": "user", "content": "Hello"}. '
                "For a plain prompt, call model(prompt)."
            )
        for message in messages:
            check_content(message)
        if image_urls(messages) and not self.reads_images:
            raise InputError(f"{self.name} cannot take images. Use a model that can.")


@lru_cache(maxsize=256)
def _log_once(notice: str) -> None:
    logging.getLogger("evograft").warning("%r", redact_error(notice))


def _check_sampling(max_tokens: int | None, temperature: float | None) -> None:
    if max_tokens is not None and (not isinstance(max_tokens, int) or max_tokens < 1):
        raise InputError(f"max_tokens must be a whole number above 0, not {max_tokens!r}.")
    if temperature is not None and not (
        isinstance(temperature, int | float) and 0 <= temperature < math.inf
    ):
        raise InputError(f"temperature must be a number from 0 upwards, not {temperature!r}.")


def check_timeout(timeout: float) -> float:
    if not isinstance(timeout, int | float) or not 0 < timeout <= 86_400:
        raise InputError(f"timeout must be in seconds, above 0 and up to a day, not {timeout!r}.")
    return timeout


def join_messages(request: Request) -> str:
    """Return the text of all of a request's messages as one prompt."""
    return "\n\n".join(map(message_text, request.messages))


def parse_finish_reason(
    reported: object, calls: tuple[ToolCall, ...]
) -> Literal["stop", "length", "tool_calls", "refusal"]:
    """Translate OpenAI's or Anthropic's finish reason. An unknown one counts as a normal stop."""
    if reported in ("length", "max_tokens", "model_context_window_exceeded"):
        return "length"
    if reported in ("content_filter", "refusal", "schema_enforcement_failed"):
        return "refusal"
    return "tool_calls" if calls else "stop"


def clean_reply(reply: Reply) -> Reply:
    """Move inline reasoning out of the answer, and make both safe to save as UTF-8."""
    answer, thought = split_reasoning(reply.text)
    reasoning = "\n".join(part for part in (reply.reasoning, thought) if part)
    return replace(reply, text=replace_surrogates(answer), reasoning=replace_surrogates(reasoning))


def describe_exception(error: Exception) -> str:
    """Describe an error in a provider's code on one line, with its place and without keys."""
    text = quote_error(f"{type(error).__name__}: {error}").rstrip(".")
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{text} ({Path(frame.filename).name}, line {frame.lineno})"


def reply_size_error(name: str, limit: int = MAX_REPLY_BYTES) -> ProviderError:
    return ProviderError(
        f"The reply from {name} is over the limit of {limit // 2**20} MiB. Ask for a shorter one.",
        "request",
        maybe_billed=True,
    )


def timeout_error(name: str, timeout: float) -> ProviderError:
    return ProviderError(
        f"{name} did not answer within {timeout:g} s. "
        "If it is only slow, raise the model's `timeout`.",
        maybe_billed=True,
    )
