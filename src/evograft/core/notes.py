"""What a memory holds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

IDEA, PLAN, RATING = "idea", "plan", "rating"
"""Notes on a program: what a model said before its code, planned for it, and rated it, 0 to 1."""


@dataclass(frozen=True)
class Note:
    """`tags` scope a note: a search sees only the notes that have all the tags it names."""

    text: str
    tags: Mapping[str, str] = field(default_factory=dict)


def unrated(number: int) -> Note:
    """The history's line for a program whose judge gave no rating, even when asked again."""
    return Note(f"The judge gave no usable rating of program {number}.", {"kind": RATING})
