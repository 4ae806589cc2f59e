"""A model for tests, whose replies are given in advance."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from evograft.core.chat import Reply, ReplyUsage, Request
from evograft.core.errors import InputError, ProviderError
from evograft.core.retries import Retries
from evograft.core.text import format_count
from evograft.models.base import Model, clean_reply, join_messages
from evograft.models.prices import (
    CHARACTERS_PER_TOKEN,
    Price,
    TokenCounts,
    check_price,
    price_tokens,
)
from evograft.models.reply_limit import DEFAULT_MAX_TOKENS

ScriptedReply = str | Reply | BaseException
Script = str | Sequence[ScriptedReply] | Callable[[str], str | Reply]

_requests_lock = threading.Lock()  # not an attribute, since the model has to be picklable


def scripted(
    replies: Script,
    *,
    name: str = "scripted",
    max_tokens: int = DEFAULT_MAX_TOKENS,
    price: Price | None = None,
) -> ScriptedModel:
    """Create a model for tests. Its `requests` attribute holds what it was sent.

    Args:
        replies: One fixed reply, a list that is used in order, or a function of the prompt.
            An exception in the list is raised.
        name: The name under which a run records the model.
        max_tokens: The limit on a reply. Four characters count as a token.
        price: By default, tokens are free.

    Example:
        model = scripted(["Paris", "Rome"])
        assert model("France?") == "Paris"
    """
    return ScriptedModel(replies, name, max_tokens, check_price(price) or Price(0, 0))


class ScriptedModel(Model):
    reads_images = True

    def __init__(self, replies: Script, name: str, max_tokens: int, price: Price) -> None:
        super().__init__(name, max_tokens=max_tokens, retries=Retries(longest_wait=0))
        if not (isinstance(replies, Sequence) or callable(replies)):
            raise InputError(f"scripted takes a string, a list or a function, not {replies!r}.")
        self.requests: list[Request] = []
        self._replies = replies
        self._price = price

    def send(self, request: Request) -> Reply:
        with _requests_lock:
            turn = len(self.requests)
            self.requests.append(request)
        prompt = join_messages(request)
        given = self._get_reply(turn, prompt)
        if isinstance(given, BaseException):
            raise given
        if not isinstance(given, str | Reply):
            raise InputError(f"A scripted reply must be text or a Reply, not {given!r}.")
        reply = Reply(given) if isinstance(given, str) else given
        max_characters = self._token_limit(request) * CHARACTERS_PER_TOKEN
        if len(reply.text) > max_characters:
            reply = replace(reply, text=reply.text[:max_characters], finish_reason="length")
        tokens = TokenCounts(_count_tokens(prompt), _count_tokens(reply.text))
        return clean_reply(replace(reply, usage=price_tokens(tokens, self._price)))

    def worst_case(self, request: Request) -> ReplyUsage:
        output = self._token_limit(request)
        if isinstance(self._replies, str):
            output = min(output, _count_tokens(self._replies))
        return price_tokens(TokenCounts(_count_tokens(join_messages(request)), output), self._price)

    def _get_reply(self, turn: int, prompt: str) -> ScriptedReply:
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


def _count_tokens(text: str) -> int:
    return -(-len(text) // CHARACTERS_PER_TOKEN)
