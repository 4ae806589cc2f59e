"""Searches the run's memory, through the door."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from evograft.core.protocols import Context
from evograft.core.steps import RECALL

GIVEN = {"origin": "given"}
"""The tag of every note that the user brought, from files or from an earlier run."""
QUERY_CHARS = 4_000


async def recall(
    context: Context, queries: Iterable[str], k: int, where: Mapping[str, str], **how: Any
) -> str:
    """The `k` nearest notes to each query, as part of a prompt."""
    found: list[str] = []
    for query in dict.fromkeys(filter(None, queries)):
        found += await context.effect(RECALL, query[-QUERY_CHARS:], k, {"where": {**where}, **how})
    return "\n\n".join(dict.fromkeys(found))
