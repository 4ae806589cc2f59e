"""The final measurement under an evaluator that has a sealed part: each side sits it once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from evograft.core.artifact import Artifact
from evograft.core.evaluation import Evaluation
from evograft.core.exams import Conclusion
from evograft.core.steps import EVALUATE, Decision, Outcome, PastStep, Step
from evograft.core.text import counted, one_line
from evograft.engine.finale.afresh import ThenAfresh
from evograft.ledger.calls import Usage
from evograft.search.population.search import PopulationSearch

_UNWALLED = "With --sandbox process, candidates could have read the data file, sealed part and all."
_REUSED = "This run was extended after its sealed part had been scored, so that was used before."


class Exam(Protocol):
    sealed: tuple[int, str]
    outputs: Sequence[str]

    def conclude(
        self, start: Evaluation | None, result: Evaluation, trials: Sequence[Evaluation]
    ) -> Conclusion: ...


class ThenExamined(ThenAfresh):
    reserved = 12  # two evaluations, each with up to six times the work of the search's

    def __init__(
        self, search: PopulationSearch, render: Callable[[Artifact], Any], exam: Exam, sandbox: str
    ) -> None:
        super().__init__(search, render, 1, sandbox)
        self._exam = exam
        self._concluded: tuple[object, Conclusion] = (None, Conclusion())

    def _wanted(self) -> int:
        return 1

    def recover(self, past: Sequence[PastStep]) -> None:
        super().recover(past)
        for each in past:
            self._count(each.step, each.outcome or Outcome())

    def tell(self, step: Step, outcome: Outcome) -> Sequence[Decision]:
        self._count(step, outcome)
        return super().tell(step, outcome)

    def _count(self, step: Step, outcome: Outcome) -> None:
        if step.operator == EVALUATE and (found := outcome.evaluation):
            bare = Evaluation(found.metrics, found.objectives, failure=found.failure)
            self._state.trials.setdefault(step.note["n"], bare)

    def _sealed(self) -> tuple[Evaluation | None, Evaluation | None]:
        sides = [next(iter(self._worked(side)), None) for side in self._sides()]
        return sides[0], sides[-1]

    def _conclusion(self) -> Conclusion:
        (start, result), trials = self._sealed(), self._state.trials
        if result is None:
            return Conclusion()
        numbers = sorted(trials, key=lambda number: number == self._search.population.best)
        evidence = start, result, [trials[number] for number in numbers]
        if evidence != self._concluded[0]:  # resampling takes a while
            self._concluded = evidence, self._exam.conclude(*evidence)
        return self._concluded[1]

    def findings(self) -> dict[str, Any]:
        (start, result), conclusion = self._sealed(), self._conclusion()
        if result:
            result = replace(result, metrics={**result.metrics, **conclusion.metrics})
        size, unit = self._exam.sealed
        return super().findings() | {
            "baseline": start and self._without_files(start),
            "final": result and self._without_files(result),
            "gain_interval": conclusion.interval,
            "verdict": "unchanged" if len(self._sides()) == 1 else conclusion.verdict,
            "sealed_tasks": size,
            "sealed_part": counted(size, f"sealed {unit}"),
            "highlights": conclusion.highlights,
        }

    def _without_files(self, found: Evaluation) -> Evaluation:
        texts = {name: text for name, text in found.texts.items() if name not in self._exam.outputs}
        return replace(found, texts=texts)

    def files(self) -> dict[str, str]:
        texts = result.texts if (result := self._sealed()[1]) else {}
        return {name: texts[name] for name in self._exam.outputs if name in texts}

    def notes(self, usage: Usage) -> list[str]:
        notes = [*self._conclusion().notes]
        for name, side in zip(("The start", "The result"), self._sides(), strict=False):
            if failures := self._failures(side):
                why = one_line(failures[-1].error.rpartition("\n")[2], 300)
                notes.append(f"{name} failed on the sealed part: {why}")
            elif not self._worked(side):
                notes.append(f"{name} has no sealed score, since the time ran out.")
        notes += [_REUSED] * (self._state.measurements > 1)
        notes += [_UNWALLED] * (self._sandbox == "process")
        return notes + self._search.notes()
