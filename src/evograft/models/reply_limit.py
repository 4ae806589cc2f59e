"""Chooses the limit on a model's replies, and adapts it to cut-offs and to a server's refusals."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from evograft.core.attachments import message_text
from evograft.core.chat import Reply, Request
from evograft.core.errors import ProviderError

DEFAULT_MAX_TOKENS = 4096  # enough for an answer without reasoning, and taken by most servers
FIRST_TOKENS = 32_768  # OpenAI advises at least 25,000 for a model that reasons
MOST_TOKENS = 128_000
LEAST_TOKENS = 256
NEAR_LIMIT = 0.9  # a server may count a few tokens fewer than the limit at which it stopped
BYTES_PER_TOKEN = 3  # fewer than in English, so that a prompt's tokens are rarely underestimated

_NUMBER = r"(\d[\d,]{0,11})"
_NAMES_LIMIT = re.compile(
    r"max(imum)?[_ ]?(number of )?(completion|output|new)?[_ ]?tokens|(completion|output) tokens"
    r"|(in|for) the (completion|output)",
    re.I,
)
_TOO_LARGE = re.compile(
    r"too (large|high|big|many)|exceed|at most|less than|<=|\d > \d|range|between|greater than"
    r"|larger than|above|maximum|fewer",
    re.I,
)
_TOO_SMALL = re.compile(r"max_tokens\W* must be greater than", re.I)
_WORDING_BY_KIND = {"request": "", "transient": "request too large", "fatal": "fewer max_tokens"}
_STATED_LIMIT = re.compile(
    r"(?:at most|less than(?: or equal to)?|<=|\d >|limit(?: of| is)?|afford|\[1,|\) to|\d and"
    rf"|maximum(?: \w+){{0,3}} (?:of|is))\W{{1,3}}{_NUMBER}( \(exclusive)?",
    re.I,
)
_WINDOW = re.compile(
    r"(?:context (?:length|window|size)(?: is| of)?|max_model_len(?:=max_total_tokens)?"
    r"|context limit: \d+ \+ \d+ >|\+ .max_new_tokens. must be <=|\(TPM\): Limit)"
    rf"\W{{1,2}}{_NUMBER}",
    re.I,
)
_PROMPT = re.compile(
    rf"(?<!at least )(?<![\d,]){_NUMBER} (?:in the messages|in your prompt"
    r"|.?inputs?.? tokens|of text input|tokens from the input|\+)",
    re.I,
)
_TOTAL = re.compile(rf"requested (?:about )?{_NUMBER}(?![\d,]| output)", re.I)


class LimitRefusal(NamedTuple):
    """What a server said when it refused a limit as too large. None means that it did not say.

    `most` is the model's own limit on a reply. `window` is one on the `prompt` and the reply.
    """

    most: int | None = None
    window: int | None = None
    prompt: int | None = None


def read_limit_refusal(error: ProviderError, sent: int) -> LimitRefusal | None:
    """Read an error that a lower limit than `sent` may fix, or return None for any other."""
    text = str(error)

    def find(pattern: re.Pattern[str]) -> int | None:
        return int(found[1].replace(",", "")) if (found := pattern.search(text)) else None

    if _WORDING_BY_KIND[error.kind] not in text.lower() or _TOO_SMALL.search(text):
        return None
    is_named = _NAMES_LIMIT.search(text) and _TOO_LARGE.search(text)
    if window := find(_WINDOW):
        total = find(_TOTAL) or 0
        prompt = find(_PROMPT) or (total - sent if total > sent else None)
        has_room = window - (prompt or 0) >= LEAST_TOKENS
        return LimitRefusal(None, window, prompt) if has_room and (is_named or prompt) else None
    stated = (int(n.replace(",", "")) - bool(open_) for n, open_ in _STATED_LIMIT.findall(text))
    most = min((each for each in stated if 1 < each < sent), default=None)
    return LimitRefusal(most) if is_named and (most or sent) >= LEAST_TOKENS else None


def reached_limit(reply: Reply, limit: int) -> bool:
    """Return whether `limit` cut the reply off, rather than a lower one of the server's own."""
    used = reply.usage.output_tokens
    return reply.finish_reason == "length" and (not used or used >= NEAR_LIMIT * limit)


@dataclass
class ReplyLimit:
    """One model's limit, which `adapts` unless the user set it.

    Threads share it without a lock, since a lost update costs only one more attempt.
    """

    tokens: int
    adapts: bool
    least: int = LEAST_TOKENS  # to which a budget may lower it
    most: int = MOST_TOKENS
    window: int | None = None
    longest: int = 0  # of the complete replies

    @classmethod
    def create(cls, max_tokens: int | None) -> ReplyLimit:
        if max_tokens is None:
            return cls(FIRST_TOKENS, True)
        return cls(max_tokens, False, DEFAULT_MAX_TOKENS, max_tokens)

    @property
    def current(self) -> int:
        return min(self.tokens, self.most)

    def apply(self, request: Request) -> Request:
        """Set the request's limit, as one that a budget may lower. A small fixed one stays out."""
        limit = self.current
        if self.window:
            prompt = "".join(map(message_text, request.messages)) + str(request.tools)
            room = self.window - len(prompt.encode(errors="replace")) // BYTES_PER_TOKEN
            limit = min(limit, max(room - LEAST_TOKENS, self.window // 8))
        is_flexible = self.adapts or limit > DEFAULT_MAX_TOKENS
        return self.with_limit(request, limit) if is_flexible else request

    def with_limit(self, request: Request, limit: int) -> Request:
        return replace(request, max_tokens=limit, min_tokens=min(limit, self.least))


class LimitedRequest:
    """The attempts at one request. `request` has the limit for the next one."""

    def __init__(self, limit: ReplyLimit, request: Request) -> None:
        self._limit, self.request = limit, request
        self._is_own = request.max_tokens is None or bool(request.min_tokens)  # not the caller's
        self._was_refused = False
        self._cut_at = 0
        self.cut_off: Reply | None = None  # the latest reply that ran out of tokens

    @property
    def tokens(self) -> int:
        return self.request.max_tokens or self._limit.current

    @property
    def is_futile(self) -> bool:
        """Whether the server takes hardly more tokens than a reply was already cut off at."""
        return NEAR_LIMIT * self.tokens <= self._cut_at

    def raise_after(self, reply: Reply) -> bool:
        """Double the limit if it cut the reply off, and return whether to ask again."""
        limit, used = self._limit, reply.usage.output_tokens or 0
        if reply.finish_reason != "length":
            limit.longest = max(limit.longest, used)
        if not (self._is_own and limit.adapts and reached_limit(reply, self.tokens)):
            return False
        self.cut_off, self._cut_at = reply, max(self.tokens, used)
        if self._cut_at >= MOST_TOKENS:  # such a reply never ends, so later ones get less
            limit.most = min(limit.most, max(FIRST_TOKENS, 2 * limit.longest, 2 * limit.least))
        raised = min(2 * self._cut_at, limit.most)
        limit.tokens = max(limit.tokens, raised)
        if self._was_refused or raised <= self._cut_at:
            return False
        self.request = limit.with_limit(self.request, raised)
        return True

    def adjust_after(self, error: ProviderError) -> bool:
        """Change the limit if the server refused it, and return whether to ask again.

        Raises a fatal error if the user set a limit that no request can have.
        """
        limit, sent = self._limit, self.tokens
        if not self._is_own:
            return False
        if error.rate_limited and limit.adapts and limit.longest:
            # Some servers count the whole limit against the tokens per minute.
            limit.tokens = min(limit.tokens, max(DEFAULT_MAX_TOKENS, 4 * limit.longest))
        if _TOO_SMALL.search(str(error)) and 0 < self.request.min_tokens < limit.most:
            # Claude's limit has to be above a thinking budget that the user gave it.
            limit.least = max(limit.least, min(2 * self.request.min_tokens, limit.most))
            limit.tokens = max(limit.tokens, limit.least)
            self.request = limit.with_limit(self.request, max(sent, limit.least))
            return not self._was_refused
        if (refusal := read_limit_refusal(error, sent)) is None:
            return False
        if not limit.adapts:
            if error.kind != "fatal" and sent >= (refusal.window or 0):
                fix = "Lower the model's max_tokens (--reply-tokens), or leave it unset."
                raise ProviderError(f"{str(error).rstrip('. ')}. {fix}", "fatal") from None
            return False
        lower = self._learn(refusal, is_per_minute := error.kind == "transient")
        if lower >= sent or self._was_refused:  # halving ends, whatever the server says
            lower = min(lower, sent // 2)
        if lower < LEAST_TOKENS:
            return False
        # A limit per minute leaves room to raise this one again, if the reply is cut off.
        self._was_refused, self.request = not is_per_minute, limit.with_limit(self.request, lower)
        return True

    def _learn(self, refusal: LimitRefusal, is_per_minute: bool) -> int:
        """Remember what a refusal says of all requests, and return the limit for this one."""
        limit, (most, window, prompt) = self._limit, refusal
        if most:
            limit.most = min(limit.most, most)
            return most
        if not window:  # this one prompt may be at fault, so later requests keep a usable limit
            limit.tokens = min(limit.tokens, max(self.tokens // 2, DEFAULT_MAX_TOKENS))
            return self.tokens // 2
        limit.window = window
        if is_per_minute:  # one request must not take the whole minute's tokens
            limit.tokens = min(limit.tokens, max(window // 8, LEAST_TOKENS))
            return min(max(limit.tokens, 2 * self._cut_at), window - (prompt or 0))
        return window - prompt if prompt else limit.apply(self.request).max_tokens or 0
