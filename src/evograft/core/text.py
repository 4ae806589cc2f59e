"""Shortens, splits and formats text."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any


def truncate(text: str, limit: int) -> str:
    """Cut a text to `limit` characters and a mark in the middle, if that makes it shorter."""
    half = limit // 2
    mark = f"\n[... {len(text) - 2 * half:,} characters cut ...]\n"
    return (
        text if len(text) <= limit + len(mark) else f"{text[:half]}{mark}{text[len(text) - half :]}"
    )


def fit_texts(texts: Sequence[str], limit: int, least: int = 80) -> list[str]:
    """Truncate the longest texts to one length, of `least` or more, so that all fit in `limit`."""
    sizes = sorted(map(len, texts))
    for done, size in enumerate(sizes):
        if size > (share := limit // (len(sizes) - done)):
            return [truncate(text, max(share, least)) for text in texts]
        limit -= size
    return [*texts]


def tag_block(tag: str, text: str, limit: int = 12_000) -> str:
    """Wrap a text in a tag for a prompt, truncated to `limit`. Return "" for a blank text."""
    return text.strip() and f"<{tag}>\n{truncate(text.strip(), limit)}\n</{tag}>"


def as_text(value: object) -> str:
    """Return a string unchanged, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def one_line(text: str, limit: int = 72) -> str:
    """Collapse whitespace, and shorten the text to `limit` characters."""
    flat = " ".join(text.split())
    return flat if len(flat) <= limit else flat[: limit - 3] + "..."


def format_list(items: Iterable[object], limit: int = 10) -> str:
    """Join the first `limit` items with commas, and count the rest."""
    texts = [*map(str, items)]
    return ", ".join(texts[:limit]) + f" and {len(texts) - limit:,} more" * (len(texts) > limit)


def replace_surrogates(text: str) -> str:
    """Replace each unpaired surrogate, which JSON can carry but UTF-8 cannot, with `?`."""
    return text.encode(errors="replace").decode()


def split_words(text: str) -> list[str]:
    """Split a text into words, dropping letter case, spacing and punctuation."""
    return re.findall(r"\w+", text.casefold())


def format_count(number: int, noun: str) -> str:
    """Format a number with its noun, as in "1 task" or "1,200 tasks"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def append_lines(text: str, addition: str) -> str:
    """Add lines to the end of a text, keeping its final line break if it has one."""
    if not text:
        return addition
    return f"{text}{addition}\n" if text.endswith("\n") else f"{text}\n{addition}"


def as_list(given: Any) -> list[Any]:
    """Convert an iterable to a list. A string or any other single value becomes a list of one."""
    return [*given] if isinstance(given, Iterable) and not isinstance(given, str) else [given]
