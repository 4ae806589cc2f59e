"""Which of several replies agree, with no gold answer to compare them with."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from evograft.scoring.matching import layers
from evograft.scoring.number import closing_number, final_part


def answer_of(reply: str) -> str:
    """What it comes to: its marked answer, or the number that it ends with, or else all of it."""
    text = layers(final_part(reply).strip())[-1]
    return text if (number := closing_number(text)) is None else str(number)


def majority(replies: Sequence[str]) -> tuple[str, float]:
    """The commonest answer and its share. An empty reply is a vote for nothing."""
    votes = Counter(filter(None, map(answer_of, replies)))
    answer, count = votes.most_common(1)[0] if votes else ("", 0)
    return answer, count / max(1, len(replies))
