"""The base class of every model, and helpers for messages and replies."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal

from evograft.core.chat import Message, Reply, ReplyUsage, Request, ToolCall
from evograft.core.errors import CutOff, InputError, ProviderError
from evograft.core.metering import Meter, current_meter, is_unattributed, select_meter
from evograft.core.parsing import split_reasoning
from evograft.core.retries import Retries
from evograft.core.threads import run_in_thread
from evograft.models.prices import ListPrice, Price, TokenCounts

LARGEST_REPLY = 16 * 2**20  # bytes

DEFAULT_MAX_TOKENS = 4096


def content_text(content: Any) -> str:
    """A message's content may be text, a list of parts, or null."""
    if isinstance(content, list | tuple):
        return "".join(part["text"] for part in content if part.get("type") == "text")
    return "" if content is None else str(content)


def join_messages(request: Request) -> str:
    return "\n\n".join(content_text(message.get("content")) for message in request.messages)


def parse_finish_reason(
    reported: object, calls: tuple[ToolCall, ...]
) -> Literal["stop", "length", "tool_calls", "refusal"]:
    """Ours for OpenAI's or Anthropic's. One that we do not know counts as a normal stop."""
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


def replace_surrogates(text: str) -> str:
    """JSON can carry half of a surrogate pair, which UTF-8 cannot."""
    return text.encode(errors="replace").decode()


def reply_size_error(name: str) -> ProviderError:
    return ProviderError(
        f"The reply from {name} is over the limit of {LARGEST_REPLY // 2**20} MiB. "
        "Ask for a shorter one.",
        "request",
        maybe_billed=True,
    )


def timeout_error(name: str, timeout: float) -> ProviderError:
    return ProviderError(
        f"{name} did not answer within {timeout:g} s. "
        "If it is only slow, raise the model's `timeout`.",
        maybe_billed=True,
    )


class Model(ABC):
    """A model, callable as `str -> str`. Inside a run, its requests reach the run's budget.

    A new kind of model implements `send`, and `worst_case` if it can tell.
    """

    calls_tools = True
    _price: Price | ListPrice | None = None

    def __init__(
        self,
        name: str,
        *,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        temperature: float | None = None,
        retries: Retries | None = None,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"A model's name must be text that is not empty, not {name!r}.")
        if retries is not None and not isinstance(retries, Retries):
            raise InputError(f"retries must be like Retries(attempts=3), not {retries!r}.")
        _check_sampling(max_tokens, temperature)
        self.name = name
        self.max_tokens = max_tokens
        self.temperature = temperature
        self.retries = retries or Retries()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def __call__(self, prompt: str) -> str:
        if not isinstance(prompt, str):
            raise InputError(
                f"A model is called with text, not {type(prompt).__name__}. "
                "For a task, pass task.prompt; for a list of messages, use model.chat(messages)."
            )
        return self.answer([{"role": "user", "content": prompt}])

    def answer(self, messages: Iterable[Message]) -> str:
        """The text of the reply to a chat."""
        reply = self.chat(messages)
        if reply.finish_reason == "length" and not reply.text.strip():
            raise CutOff(
                f"{self.name} reached its limit of {self.max_tokens:,} tokens before it "
                "answered. Raise the model's max_tokens (--reply-tokens)."
            )
        return reply.text

    async def acall(self, prompt: str) -> str:
        import asyncio

        attributed = not is_unattributed()

        def call() -> str:
            if attributed:  # a request of the main thread stays outside the runs on this one too
                current_meter.set(current_meter.get())
            return self(prompt)

        return await asyncio.wrap_future(run_in_thread(call))

    def chat(
        self,
        messages: Iterable[Message],
        *,
        tools: Iterable[Mapping[str, Any]] = (),
        max_tokens: int | None = None,
        temperature: float | None = None,
    ) -> Reply:
        """Send messages and tools in OpenAI's shape, retrying failures that may pass."""
        request = Request(tuple(messages), tuple(tools), max_tokens, temperature)
        _check_messages(request.messages)
        _check_sampling(self._token_limit(request), temperature)
        with select_meter(self, request) as meter:
            return self._with_retries(request, meter)

    def _with_retries(self, request: Request, meter: Meter | None) -> Reply:
        attempt = 0
        while True:
            try:
                if meter is None:
                    return self.send(request)
                return meter.send(self, request, retry=attempt > 0)
            except ProviderError as error:
                attempt += 1
                if error.kind != "transient" or attempt >= self.retries.attempts:
                    raise
                wait = self.retries.wait_after(attempt, error)
            if wait:
                time.sleep(wait)

    @abstractmethod
    def send(self, request: Request) -> Reply:
        """Make exactly one attempt, or raise `ProviderError`."""

    def get_ready(self) -> None:  # noqa: B027 (most models have nothing to do)
        """Begin, in the background and with no request, what would delay the first one."""

    def worst_case(self, request: Request) -> ReplyUsage:
        """The most that one attempt at this request can use."""
        return ReplyUsage()

    def cost(self, input_tokens: int, output_tokens: int) -> float | None:
        """The US dollars that so many tokens cost, or None if the price is unknown."""
        return self._price.cost(TokenCounts(input_tokens, output_tokens)) if self._price else None

    def _token_limit(self, request: Request) -> int:
        return self.max_tokens if request.max_tokens is None else request.max_tokens

    def _temperature(self, request: Request) -> float | None:
        return self.temperature if request.temperature is None else request.temperature


def check_timeout(timeout: float) -> float:
    if not isinstance(timeout, int | float) or not 0 < timeout <= 86_400:
        raise InputError(f"timeout must be in seconds, above 0 and up to a day, not {timeout!r}.")
    return timeout


def _check_sampling(max_tokens: int, temperature: float | None) -> None:
    if not isinstance(max_tokens, int) or max_tokens < 1:
        raise InputError(f"max_tokens must be a whole number above 0, not {max_tokens!r}.")
    if temperature is not None and not (
        isinstance(temperature, int | float) and 0 <= temperature < math.inf
    ):
        raise InputError(f"temperature must be a number from 0 upwards, not {temperature!r}.")


def _check_messages(messages: tuple[Message, ...]) -> None:
    if not messages or not all(isinstance(each, Mapping) and "role" in each for each in messages):
        raise InputError(
            'chat takes a list of messages such as {"role": "user", "content": "Hello"}. '
            "For a plain prompt, call model(prompt)."
        )
    for content in (message.get("content") for message in messages):
        # Other parts, such as images, have no bound on their tokens that a budget could rely on.
        parts = content if isinstance(content, list | tuple) else ()
        if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in parts):
            raise InputError("A message's content must be text, or a list of text parts.")
