"""Whether to ask for edits or for a rewrite: whichever this model gets right, for its tokens."""

from __future__ import annotations

from random import Random

from evograft.search.population.members import EDIT, REWRITE, Population

REWRITE_CHARS = 8_000  # a rewrite this long is taken to cost twice as much as an edit
LONGEST_REWRITE = 12_000
_ASSUMED = {EDIT: 4, REWRITE: 12}  # usable replies for each unusable one: quoting is harder


def is_rewritable(population: Population, parent: int) -> bool:
    """A longer program may not fit in a reply, so it is edited even by a method that rewrites."""
    return population[parent].artifact.size <= LONGEST_REWRITE


def form_for(population: Population, parent: int, random: Random) -> str:
    size = population[parent].artifact.size

    def worth(form: str) -> float:
        usable, unusable = population.usable.get(form, (0, 0))
        cost = 1 + size / REWRITE_CHARS if form == REWRITE else 1
        return random.betavariate(usable + _ASSUMED[form], unusable + 1) / cost

    return max(_ASSUMED, key=worth) if is_rewritable(population, parent) else EDIT
