"""Small jobs on text that several rooms share."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any


def truncate(text: str, limit: int) -> str:
    """Both ends of a long text, with the cut marked."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[... {len(text) - 2 * half:,} characters cut ...]\n{text[-half:]}"


def tag_block(tag: str, text: str, limit: int = 12_000) -> str:
    """Material for a prompt, or nothing if there is none."""
    return text.strip() and f"<{tag}>\n{truncate(text.strip(), limit)}\n</{tag}>"


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def one_line(text: str, limit: int = 72) -> str:
    flat = " ".join(text.split())
    return flat if len(flat) <= limit else flat[: limit - 3] + "..."


def split_words(text: str) -> list[str]:
    """What is left to compare once letter case, spacing and punctuation are set aside."""
    return re.findall(r"\w+", text.casefold())


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def append_lines(text: str, addition: str) -> str:
    """`addition` on lines of its own after `text`, which keeps its final line break."""
    if not text:
        return addition
    return f"{text}{addition}\n" if text.endswith("\n") else f"{text}\n{addition}"


def as_list(given: Any) -> list[Any]:
    """One name where several may be given is a list of one, not a list of its letters."""
    return [*given] if isinstance(given, Iterable) and not isinstance(given, str) else [given]
