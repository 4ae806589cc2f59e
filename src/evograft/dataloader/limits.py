"""How much data is read, and the refusal past that."""

from __future__ import annotations

from typing import Any

from evograft.core.errors import InputError

Row = dict[str, Any]

MAX_BYTES = 100_000_000
MAX_UNPACKED_BYTES = 256_000_000
MAX_ROWS = 1_000_000
MAX_COLUMNS = 1_000
MAX_CELLS = 10_000_000
MAX_DEPTH = 100


def check_limit(count: int, limit: int, what: str, fix: str = "Use a part of the data.") -> None:
    if count > limit:
        raise InputError(f"It is past the limit of {limit:,} {what}. {fix}")


def check_columns(count: int) -> None:
    check_limit(count, MAX_COLUMNS, "columns", "Keep only the columns that you need.")
