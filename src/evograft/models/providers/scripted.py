"""A model that says what a test tells it to."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from evograft.core.chat import Reply, ReplyUsage, Request
from evograft.core.errors import InputError, ProviderError
from evograft.core.retries import Retries
from evograft.core.text import format_count
from evograft.models.base import DEFAULT_MAX_TOKENS, Model, clean_reply, join_messages
from evograft.models.prices import (
    CHARACTERS_PER_TOKEN,
    Price,
    TokenCounts,
    check_price,
    price_tokens,
)

ScriptedReply = str | Reply | BaseException
Script = str | Sequence[ScriptedReply] | Callable[[str], str | Reply]

_turns = threading.Lock()  # not on the model, which must pickle


class ScriptedModel(Model):
    def __init__(self, replies: Script, name: str, max_tokens: int, price: Price) -> None:
        super().__init__(name, max_tokens=max_tokens, retries=Retries(longest_wait=0))
        if not (isinstance(replies, Sequence) or callable(replies)):
            raise InputError(f"scripted takes a string, a list or a function, not {replies!r}.")
        self.requests: list[Request] = []
        self._replies = replies
        self._price = price

    def send(self, request: Request) -> Reply:
        with _turns:
            turn = len(self.requests)
            self.requests.append(request)
        prompt = join_messages(request)
        line = self._line(turn, prompt)
        if isinstance(line, BaseException):
            raise line
        if not isinstance(line, str | Reply):
            raise InputError(f"A scripted reply must be text or a Reply, not {line!r}.")
        reply = Reply(line) if isinstance(line, str) else line
        room = self._token_limit(request) * CHARACTERS_PER_TOKEN
        if len(reply.text) > room:
            reply = replace(reply, text=reply.text[:room], finish_reason="length")
        usage = price_tokens(TokenCounts(_count(prompt), _count(reply.text)), self._price)
        return clean_reply(replace(reply, usage=usage))

    def worst_case(self, request: Request) -> ReplyUsage:
        output = self._token_limit(request)
        if isinstance(self._replies, str):
            output = min(output, _count(self._replies))
        return price_tokens(TokenCounts(_count(join_messages(request)), output), self._price)

    def _line(self, turn: int, prompt: str) -> ScriptedReply:
        if isinstance(self._replies, str):
            return self._replies
        if callable(self._replies):
            return self._replies(prompt)
        if turn >= len(self._replies):
            raise ProviderError(
                f"The script ran out after {format_count(len(self._replies), 'request')}. "
                "Add replies, or pass a function.",
                "fatal",
            )
        return self._replies[turn]


def scripted(
    replies: Script,
    *,
    name: str = "scripted",
    max_tokens: int = DEFAULT_MAX_TOKENS,
    price: Price | None = None,
) -> ScriptedModel:
    """A model for tests: one fixed reply, a list used in order, or a function of the prompt.

    An exception in the list is raised. `.requests` holds what was sent. Four characters count
    as a token, and tokens are free unless `price` is given.
    """
    return ScriptedModel(replies, name, max_tokens, check_price(price) or Price(0, 0))


def _count(text: str) -> int:
    return -(-len(text) // CHARACTERS_PER_TOKEN)
