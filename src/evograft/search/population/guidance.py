"""The texts that may guide a child's writer, the record of each, and the bandit over them."""

from __future__ import annotations

from dataclasses import dataclass, field
from random import Random
from typing import Literal

from evograft.core.text import words

NONE = 0
"""The number of the empty guidance, which is never replaced."""
KEPT = 4  # texts, with the empty one
FADE = 0.99  # with each child, since gains grow rarer and an old record would flatter
DOUBT = 5  # children that are taken to have gained nothing, lest one lucky child rank first

Fate = Literal["better", "no better", "failed"]


@dataclass
class Guidance:
    """`gains` and `misses` are what has not yet faded of its record."""

    number: int
    text: str = ""
    children: int = 0
    better: int = 0
    failed: int = 0
    gains: float = 0.0
    misses: float = 0.0

    @property
    def name(self) -> str:
        return "no guidance" if self.number == NONE else f"guidance {self.number}"

    @property
    def record(self) -> str:
        return (
            f"{self.better:,} of {self.children:,} children beat their parent, "
            f"and {self.failed:,} failed or were unusable"
        )


@dataclass
class Repertoire:
    kept: dict[int, Guidance] = field(default_factory=lambda: {NONE: Guidance(NONE)})

    def draw(self, random: Random) -> Guidance:
        """By Thompson sampling."""
        return max(self.kept.values(), key=lambda g: random.betavariate(g.gains + 1, g.misses + 1))

    def credit(self, number: int, fate: Fate) -> None:
        for each in self.kept.values():
            each.gains, each.misses = FADE * each.gains, FADE * each.misses
        if guidance := self.kept.get(number):  # it may have been replaced since
            guidance.children += 1
            guidance.better += fate == "better"
            guidance.failed += fate == "failed"
            guidance.gains += fate == "better"
            guidance.misses += fate != "better"

    def has(self, text: str) -> bool:
        return any(words(each.text) == words(text) for each in self.kept.values())

    def add(self, text: str) -> tuple[Guidance, Guidance | None]:
        """The new guidance, and the one that it replaced."""
        new = Guidance(max(self.kept) + 1, text)
        old = self.kept.pop(self._worst().number) if len(self.kept) >= KEPT else None
        self.kept[new.number] = new
        return new, old

    def _worst(self) -> Guidance:
        written = (each for each in self.kept.values() if each.number != NONE)
        return min(written, key=lambda g: (g.gains / (g.gains + g.misses + DOUBT), -g.misses))

    def best(self) -> Guidance:
        """Over the whole run. The empty one wins a tie."""
        return max(self.kept.values(), key=lambda g: g.better / (g.children + DOUBT))
