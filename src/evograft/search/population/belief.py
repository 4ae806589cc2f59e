"""Which program is believed to be best: one that has kept its lead when evaluated again."""

from __future__ import annotations

from dataclasses import dataclass

from evograft.core.evaluation import Evaluation, averaged
from evograft.search.population.members import START, Member, Population

FINALISTS = 3
RUN_OFF = 3  # finalists get this many times the usual rechecks


@dataclass
class Belief:
    """`noisy` is set once two evaluations of one program have differed."""

    noisy: bool = False

    def observe(self, member: Member, evaluation: Evaluation) -> None:
        self.noisy |= not evaluation.repeats(member.evaluation)
        member.rechecks.append(evaluation)
        # A candidate that fails at times is no result. The start is all that there is to beat.
        kept = [e for e in member.rechecks if not (e.failure and member.number == START)]
        member.evaluation = averaged(kept) if kept else member.evaluation

    def settled(self, member: Member, repeats: int) -> bool:
        wanted = repeats if self.noisy else min(1, repeats)
        return len(member.rechecks) >= wanted or bool(member.evaluation.failure)

    def challengers(self, population: Population) -> list[int]:
        best = population[population.best].evaluation
        floor = best.rank
        return population.ranked(
            number
            for number, member in population.members.items()
            if (rank := member.evaluation.rank) > floor
            or (rank == floor and not best.failure and member.evaluation.dominates(best))
        )

    def winner(self, population: Population, repeats: int) -> int | None:
        settled = (n for n in self.challengers(population) if self.settled(population[n], repeats))
        return next(settled, None)

    def doubtful(self, population: Population, repeats: int) -> list[int]:
        """Challengers behind the first can wait: they matter only if it falls."""
        leading = [population.best, *self.challengers(population)[:1]]
        return [number for number in leading if not self.settled(population[number], repeats)]

    def finalists(self, population: Population, repeats: int) -> list[int]:
        """The best of many noisy means is itself lucky, so the leaders run off before the end."""
        proven = [
            n for n, m in population.members.items() if m.rechecks and not m.evaluation.failure
        ]
        if not self.noisy or len(proven) < 2:
            return []
        leaders = population.ranked(proven)[:FINALISTS]
        return [n for n in leaders if len(population[n].rechecks) < RUN_OFF * repeats]
