"""Prices tokens, and bounds what a request can cost."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING

from evograft.core.chat import ReplyUsage
from evograft.core.errors import InputError

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

CHARACTERS_PER_TOKEN = 4  # roughly, in English
# The tokens that a server's chat template may add to a request: a preamble, and one for tools.
TEMPLATE_TOKENS, TOOL_TEMPLATE_TOKENS = 256, 1024
IMAGE_TOKENS = 16_384  # reserved for each image, since servers scale large ones down


@dataclass(frozen=True)
class TokenCounts:
    """The tokens of one request. `input` includes those read from, or written to, a cache."""

    input: int
    output: int
    cache_read: int = 0
    cache_write: int = 0


@dataclass(frozen=True)
class Price:
    """A model's price in US dollars per million tokens.

    Unless `cache_read` or `cache_write` is given, cached tokens cost the same share of `input` as
    in the model's list price or, if it has none, all of `input`.

    Example:
        model = openai_compatible("deepseek-v4-flash", price=Price(input=0.3, output=1.2))
    """

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        rates = (self.input, self.output, self.cache_read or 0, self.cache_write or 0)
        if not all(isinstance(rate, int | float) and 0 <= rate < math.inf for rate in rates):
            raise InputError(f"{self} must hold US dollars per million tokens, from 0 upwards.")

    def cost(self, tokens: TokenCounts) -> float:
        read = self.input if self.cache_read is None else self.cache_read
        write = self.input if self.cache_write is None else self.cache_write
        return (
            (tokens.input - tokens.cache_read - tokens.cache_write) * self.input
            + tokens.cache_read * read
            + tokens.cache_write * write
            + tokens.output * self.output
        ) / 1e6


@dataclass(frozen=True)
class ListPrice:
    """A model's price in the data bundled with `genai-prices`.

    It is the price of the provider at `url` or, if that is not listed, of the model's maker.
    `context` selects a variant of the price, such as that of a service tier.
    """

    model: str
    url: str = ""
    context: tuple[tuple[str, str], ...] = ()

    def cost(self, tokens: TokenCounts) -> float | None:
        from genai_prices import Usage

        if (listing := self._find_listing()) is None:
            return None
        provider, model = listing
        usage = Usage(
            input_tokens=tokens.input,
            output_tokens=tokens.output,
            cache_read_tokens=tokens.cache_read,
            cache_write_tokens=tokens.cache_write,
        )
        priced = model.calc_price(usage, provider, price_context=dict(self.context))
        cost = float(priced.total_price)
        # The data also gives zero for models that it lists without a price for tokens.
        return cost if cost or self.model.endswith(":free") else None

    def _find_listing(self) -> tuple[Provider, ModelInfo] | None:
        from genai_prices.data_snapshot import get_snapshot

        prices, provider = get_snapshot(), None
        with suppress(LookupError):
            provider = prices.find_provider(None, None, self.url)
        maker = "openai" if self.model.startswith("text-embedding-3") and not provider else None
        with suppress(LookupError):  # the data does not know the maker of those by their names
            return prices.find_provider_model(self.model, provider, maker, None)
        return None


@lru_cache(maxsize=256)
def with_cache_rates(price: Price, listed: ListPrice) -> Price:
    """Fill in a price's missing cache rates, in the proportion to input that the list gives."""
    tokens = 1_000  # few enough for the lowest tier
    if not (plain := listed.cost(TokenCounts(tokens, 0))):
        return price
    rates = {
        name: price.input * (listed.cost(TokenCounts(tokens, 0, **{name: tokens})) or plain) / plain
        for name in ("cache_read", "cache_write")
        if getattr(price, name) is None
    }
    return replace(price, **rates)


def choose_price(listed: ListPrice, given: Price | None) -> Price | ListPrice:
    """Return a model's list price or, if it has none, the one that the user gave."""
    return given if given and listed.cost(TokenCounts(1_000, 0)) is None else listed


def check_price(price: Price | None) -> Price | None:
    if price is not None and not isinstance(price, Price):
        raise InputError(f"price must be like Price(input=0.5, output=2.0), not {price!r}.")
    return price


def price_tokens(tokens: TokenCounts | None, price: Price | ListPrice | None) -> ReplyUsage:
    """Return the usage of these tokens, with their cost and caching's saving if they are known."""
    if tokens is None:
        return ReplyUsage()
    cost, saved = price.cost(tokens) if price else None, 0.0
    if price and cost is not None and (tokens.cache_read or tokens.cache_write):
        saved = (price.cost(TokenCounts(tokens.input, tokens.output)) or cost) - cost
    return ReplyUsage(
        tokens.input,
        tokens.output,
        cost,
        cached_tokens=tokens.cache_read,
        written_tokens=tokens.cache_write,
        saved=saved,
    )


def bound_usage(
    sent: str, max_tokens: int, price: Price | ListPrice | None, *, has_tools: bool, images: int = 0
) -> ReplyUsage:
    """Return the most that a request can use, given `sent`, its text and tools as JSON."""
    # No token is shorter than a byte, and the JSON around a message outweighs its role markers.
    size = len(sent.encode(errors="replace")) + TEMPLATE_TOKENS + images * IMAGE_TOKENS
    size += TOOL_TEMPLATE_TOKENS if has_tools else 0
    cases = (TokenCounts(size, max_tokens, cache_write=written) for written in (0, size))
    costs = (price.cost(each) if price else None for each in cases)
    return ReplyUsage(size, max_tokens, max(costs, key=lambda cost: cost or 0))
