"""The final measurement of a program: the start and the winner, evaluated afresh and in turn."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import mode
from typing import Any

from evograft.core.artifact import Artifact
from evograft.core.evaluation import MEAN, Evaluation, averaged
from evograft.core.records import dumps, loads
from evograft.core.stats import Gain, Verdict, unpaired_gain
from evograft.core.steps import Decision, Done, Limits, Outcome, PastStep, Progress, Step, Wait
from evograft.core.text import counted, one_line
from evograft.engine.finale import SEALED
from evograft.engine.result import Candidate
from evograft.ledger.calls import Usage
from evograft.search.population.members import START, Member
from evograft.search.population.search import PopulationSearch

NOISY_REPEATS = 10  # of each side


@dataclass
class _State:
    search: str = ""
    limits: Limits | None = None
    reason: str | None = None
    asked: int = 0
    open: int = 0
    noisy: bool = False
    fresh: dict[int, list[Evaluation]] = field(default_factory=dict)
    kept: dict[int, int] = field(default_factory=dict)  # how many an earlier finish had made
    measurements: int = 0
    trials: dict[int, Evaluation] = field(default_factory=dict)  # kept only for an examiner


class ThenAfresh:
    """Each side is evaluated `repeats` times, and more often once two scores have differed."""

    reserved = 2 * NOISY_REPEATS

    def __init__(
        self,
        search: PopulationSearch,
        render: Callable[[Artifact], Any],
        repeats: int,
        sandbox: str,
    ) -> None:
        self._search, self._render, self._repeats, self._sandbox = search, render, repeats, sandbox
        self._state = _State()

    @property
    def sealing(self) -> bool:
        return self._state.reason is not None

    def live_score(self) -> float | None:
        best = self._sides()[-1].evaluation
        return None if best.failure else best.score

    def best(self) -> Artifact:
        return self._search.best()

    def state(self) -> str:
        return dumps(replace(self._state, search=self._search.state()))

    def restore(self, state: str) -> None:
        self._state = loads(_State, state)
        self._search.restore(self._state.search)

    def recover(self, past: Sequence[PastStep]) -> None:
        self._search.recover([each for each in past if each.step.operator != SEALED])
        state, result, promoted = self._state, START, START
        for each in past:
            for decision in each.decisions:
                if decision.kind == "committed":
                    result = decision.edit or START
                elif decision.kind == "promoted":
                    promoted = result
            if each.step.operator == SEALED:
                self._measure({START, promoted})
                state.open += 1
                if each.outcome is not None:
                    self.tell(each.step, each.outcome)

    def _measure(self, sides: set[int]) -> None:
        """The evaluations so far stand if the sides are the same."""
        state = self._state
        if sides != state.fresh.keys():
            state.fresh, state.noisy = {number: [] for number in sorted(sides)}, False
            state.measurements += 1

    def _sides(self) -> list[Member]:
        population = self._search.population
        return [population[number] for number in dict.fromkeys([START, population.best])]

    def _wanted(self) -> int:
        if self._state.noisy:
            return NOISY_REPEATS
        # Scores that take few values can agree by chance, so a claim of a gain takes several.
        return min(max(1, self._repeats), NOISY_REPEATS) if len(self._sides()) > 1 else 1

    def ask(self, progress: Progress) -> Step | Wait | Done:
        state, limits = self._state, progress.limits
        if limits != state.limits:
            if state.open:
                return Wait()
            state.limits, state.reason = limits, None
        if state.reason is None:
            if not isinstance(answer := self._search.ask(progress), Done):
                return answer
            self._measure({side.number for side in self._sides()})
            state.reason, state.noisy = answer.reason, state.noisy or self._search.noisy
            state.asked, state.kept = 0, {n: len(found) for n, found in state.fresh.items()}
        sides = self._sides()
        while state.asked < len(sides) * self._wanted() and progress.reserve != 0:
            if state.open >= limits.evaluators:
                return Wait()
            repeat, place = divmod(state.asked, len(sides))
            state.asked += 1
            if repeat >= state.kept.get(sides[place].number, 0):
                state.open += 1
                return Step(SEALED, sides[place].artifact, note={"n": sides[place].number})
        return Wait() if state.open else Done(state.reason)

    def tell(self, step: Step, outcome: Outcome) -> Sequence[Decision]:
        if step.operator != SEALED:
            return self._search.tell(step, outcome)
        state, number = self._state, step.note["n"]
        state.open -= 1
        if (found := outcome.evaluation) is not None:
            if side := self._search.population.members.get(number):
                state.noisy |= not found.repeats(side.evaluation)
            earlier = [replace(each, texts={}, blobs={}) for each in state.fresh.get(number, ())]
            state.fresh[number] = [*earlier, found]
        return []

    def _worked(self, side: Member) -> list[Evaluation]:
        return [each for each in self._state.fresh.get(side.number, ()) if not each.failure]

    def _usual(self, side: Member) -> list[Evaluation]:
        """Those of the commonest standing, since no mean can be taken across standings."""
        standing = mode([each.standing for each in self._worked(side)] or [None])
        return [each for each in self._worked(side) if each.standing == standing]

    def _failures(self, side: Member) -> list[Evaluation]:
        return [each for each in self._state.fresh.get(side.number, ()) if each.failure]

    def findings(self) -> dict[str, Any]:
        population, sides = self._search.population, self._sides()
        after = self._usual(sides[-1])
        winner = averaged(after) if after else None
        # Scores from different stages of a cascade, or of different objectives, do not compare.
        alike = [e for e in self._worked(sides[0]) if not winner or e.standing == winner.standing]
        before = alike or self._usual(sides[0])
        start = averaged(before) if before else None
        gain, verdict = self._compare(self._worked(sides[0]), self._worked(sides[-1]))
        if len(sides) == 1:
            verdict = "unchanged"
        elif verdict == "improved" and self._failures(sides[-1]):
            verdict = "unclear"
        front = map(population.__getitem__, population.ranked(population.front))
        return {
            "baseline_reward": start.score if start and alike else None,
            "final_reward": winner and winner.score,
            "gain_interval": gain and gain[1:],
            "verdict": verdict,
            "sealed_tasks": 0,
            "baseline": start,
            "final": winner,
            "fresh_evaluations": len(after),
            "pareto_front": [
                Candidate(each.number, self._render(each.artifact), each.evaluation.metrics)
                for each in front
            ],
            "iterations": self._search.iterations,
            "sandbox": self._sandbox,
        }

    def _compare(
        self, before: list[Evaluation], after: list[Evaluation]
    ) -> tuple[Gain | None, Verdict]:
        if not after or not before:
            repaired = after and self._failures(self._sides()[0])
            return None, "improved" if repaired else "unclear"
        start, winner = averaged(before), averaged(after)
        if len(self._sides()) == 1:
            return Gain(0.0, 0.0, 0.0), "unchanged"
        old, new = ({each.standing for each in side} for side in (before, after))
        if len(old | new) > 1:
            return None, "improved" if min(new) > max(old) else "unclear"
        if winner.partial and not winner.has_direction:
            return None, "unclear"
        if not self._state.noisy:
            exact = winner.score - start.score
            better = winner.rank > start.rank or winner.dominates(start)
            return Gain(exact, exact, exact), "improved" if better else "unclear"
        if min(len(before), len(after)) < 2:
            return None, "unclear"
        gain = unpaired_gain(*([each.score for each in side] for side in (before, after)))
        return gain, (gain if winner.sign > 0 else Gain(-gain.mean, -gain.high, -gain.low)).verdict

    def files(self) -> dict[str, str]:
        return {}

    def notes(self, usage: Usage) -> list[str]:
        return [*self._notes(), *self._search.notes()]

    def _notes(self) -> Iterator[str]:
        sides = self._sides()
        for name, side in zip(("The start", "The result"), sides, strict=False):
            if failures := self._failures(side):
                tried = counted(len(self._state.fresh[side.number]), "fresh evaluation")
                last = failures[-1].error.rpartition("\n")[2]
                yield f"{name} failed {len(failures)} of {tried}: {last}"
            if odd := len(self._worked(side)) - len(self._usual(side)):
                yield (
                    f"{name} ended at another stage, or with another objective, in "
                    f"{counted(odd, 'fresh evaluation')}. Only those that ended alike are compared."
                )
        before, after = self._worked(sides[0]), self._usual(sides[-1])
        if before and after and all(each.stages != after[0].stages for each in before):
            start = averaged(self._usual(sides[0]))
            yield (
                f"The start ended at stage {start.stages} of the cascade, with {start.score:.6g}, "
                f"and the result at stage {after[0].stages}. Their scores do not compare."
            )
        done = min(len(self._state.fresh.get(side.number, ())) for side in sides)
        if done < self._wanted():
            yield f"The budget left room for {done} of {self._wanted()} fresh evaluations a side."
        if worked := self._usual(sides[-1]):
            if error := worked[-1].error or worked[-1].remarks.get("error"):
                yield f"The evaluator's error for the result: {one_line(str(error), 300)}"
            if worked[-1].partial:
                yield f"The result did not get past stage {worked[-1].stages} of the cascade."
            if worked[-1].objective == MEAN and len(worked[-1].metrics) > 2:
                yield (
                    "No objective was named, so the mean of the metrics was maximised. "
                    "Name one with --objective, or objectives= in Python."
                )
        if self._search.is_flat:
            yield (
                "Every child that worked scored exactly as the start. Check that the evaluator "
                "loads the program from the path that it is given."
            )
        if self._state.noisy and self._search.population.front:
            yield "The Pareto front has the search's own noisy scores, which are optimistic."
