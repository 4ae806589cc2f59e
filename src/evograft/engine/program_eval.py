"""The final evaluations of a program: afresh, on its evaluator's test set, or on a benchmark."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import mode
from typing import Any, Protocol

from evograft.core.artifact import Artifact
from evograft.core.evaluation import (
    MEAN_OBJECTIVE,
    Evaluation,
    SealedTestResult,
    average_evaluations,
)
from evograft.core.stats import GainEstimate, Verdict, unpaired_gain
from evograft.core.steps import (
    EVALUATE,
    Decision,
    PastStep,
    RunProgress,
    SearchDone,
    Step,
    StepOutcome,
    Wait,
)
from evograft.core.text import format_count, one_line
from evograft.engine.final_eval import (
    SEALED,
    FinalEval,
    FinalEvalState,
)
from evograft.engine.result import Candidate
from evograft.search.archive import START, PopulationMember
from evograft.search.population import PopulationSearch

NOISY_REPEATS = 10  # evaluations of each side, once the evaluator has shown noise
_SIDE_NAMES = "The start", "The result"

_REPORTED = "speedup", "speedup_low", "speedup_high", "wall_seconds"  # beside the objectives


@dataclass
class _ReevaluationState(FinalEvalState):
    """The dictionaries are keyed by the number of the program."""

    asked: int = 0
    open: int = 0
    noisy: bool = False
    fresh: dict[int, list[Evaluation]] = field(default_factory=dict)
    kept: dict[int, int] = field(default_factory=dict)  # evaluations made by an earlier finish
    measurements: int = 0  # how many different results have been measured
    trials: dict[int, Evaluation] = field(default_factory=dict)  # the search's, for `TestSetEval`


class _FreshEvaluations:
    """One side's evaluations. `typical` holds the working ones of the most common tier."""

    def __init__(self, evaluations: Sequence[Evaluation]) -> None:
        self.count = len(evaluations)
        self.failed = [each for each in evaluations if each.failure]
        self.worked = [each for each in evaluations if not each.failure]
        # Scores at different stages of a cascade, or for different objectives, have no mean.
        tier = mode([each.tier for each in self.worked] or [None])
        self.typical = [each for each in self.worked if each.tier == tier]

    @property
    def last_error(self) -> str:
        return self.failed[-1].error.rpartition("\n")[2]


class Reevaluation(FinalEval):
    """Evaluates the starting and the best program again, alternating between the two.

    Each is evaluated `repeats` times, or `NOISY_REPEATS` times once two scores have differed.
    """

    _search: PopulationSearch
    _state: _ReevaluationState

    def __init__(
        self,
        search: PopulationSearch,
        render: Callable[[Artifact], Any],
        repeats: int,
        sandbox: str,
    ) -> None:
        super().__init__(search, _ReevaluationState(), 2 * NOISY_REPEATS)
        self._render, self._repeats, self._sandbox = render, repeats, sandbox

    def live_score(self) -> float | None:
        best = self._sides()[-1].evaluation
        return None if best.failure else best.score

    def ask(self, progress: RunProgress) -> Step | Wait | SearchDone:
        if progress.limits != self._state.limits and self._has_open_steps():
            return Wait()  # the search continues only after the measurement in flight has ended
        return super().ask(progress)

    def recover(self, past: Sequence[PastStep]) -> None:
        super().recover(past)
        committed = promoted = START
        for each in past:
            for decision in each.decisions:
                if decision.kind == "committed":
                    committed = decision.edit or START
                elif decision.kind == "promoted":
                    promoted = committed
            if each.step.operator == SEALED:
                self._set_sides({START, promoted})
                self._state.open += 1
                if each.outcome is not None:
                    self._record(each.step, each.outcome)

    def _sides(self) -> list[PopulationMember]:
        population = self._search.population
        return [population[number] for number in dict.fromkeys([START, population.best])]

    def _set_sides(self, numbers: set[int]) -> None:
        """Discard the evaluations so far, unless they are of these same programs."""
        state = self._state
        if numbers != state.fresh.keys():
            state.fresh, state.noisy = {number: [] for number in sorted(numbers)}, False
            state.measurements += 1

    def _has_open_steps(self) -> bool:
        return bool(self._state.open)

    def _begin(self, progress: RunProgress) -> None:
        state = self._state
        self._set_sides({side.number for side in self._sides()})
        state.noisy = state.noisy or self._search.noisy
        state.asked, state.kept = 0, {n: len(found) for n, found in state.fresh.items()}

    def _repeats_wanted(self) -> int:
        if self._state.noisy:
            return NOISY_REPEATS
        # Scores that take few values can agree by chance, so claiming a gain takes several.
        return min(max(1, self._repeats), NOISY_REPEATS) if len(self._sides()) > 1 else 1

    def _next_step(self, progress: RunProgress) -> Step | Wait | None:
        state, sides = self._state, self._sides()
        while state.asked < len(sides) * self._repeats_wanted() and progress.reserve != 0:
            if state.open >= progress.limits.evaluators:
                return Wait()
            repeat, side = divmod(state.asked, len(sides))
            state.asked += 1
            if repeat >= state.kept.get(sides[side].number, 0):
                state.open += 1
                inputs, note = self._inspection() if side and not repeat else {}, sides[side].number
                return Step(SEALED, sides[side].artifact, inputs=inputs, note={"n": note})
        return Wait() if state.open else None

    def _inspection(self) -> dict[str, Any]:
        """Return the inputs that have the result checked for shortcuts, against the start."""
        return {"best": self._search.population[START].evaluation.to_input()}

    def _record(self, step: Step, outcome: StepOutcome) -> None:
        state, number = self._state, step.note["n"]
        state.open -= 1
        if (found := outcome.evaluation) is not None:
            if side := self._search.population.members.get(number):
                state.noisy |= not found.agrees_with(side.evaluation)
            earlier = [replace(each, texts={}, blobs={}) for each in state.fresh.get(number, ())]
            state.fresh[number] = [*earlier, found]

    def _evaluations(self) -> list[_FreshEvaluations]:
        return [_FreshEvaluations(self._state.fresh.get(s.number, ())) for s in self._sides()]

    def findings(self, failed_calls: int = 0) -> dict[str, Any]:
        population, sides = self._search.population, self._evaluations()
        start, result = sides[0], sides[-1]
        final = average_evaluations(result.typical) if result.typical else None
        comparable = [each for each in start.worked if not final or each.tier == final.tier]
        baseline = average_evaluations(comparable or start.typical) if start.worked else None
        gain, verdict = self._compare(start, result)
        if final:
            final = replace(final, doubts=tuple(x for each in result.worked for x in each.doubts))
        if start is result:
            verdict = "unchanged"
        elif verdict == "improved" and (result.failed or (final and final.doubts)):
            verdict = "unclear"
        elif verdict == "improved" and self._has_no_start:
            verdict = "no_baseline"
        front = map(population.__getitem__, population.ranked(population.front))
        return {
            "baseline_reward": baseline.score if baseline and comparable else None,
            "final_reward": final and final.score,
            "gain_interval": gain and gain[1:],
            "verdict": verdict,
            "sealed_tasks": 0,
            "baseline": baseline,
            "final": final,
            "fresh_evaluations": len(result.typical),
            "pareto_front": [
                Candidate(each.number, self._render(each.artifact), each.evaluation.metrics)
                for each in front
            ],
            "iterations": self._search.iterations,
            "sandbox": self._sandbox,
            "files": {},
            "notes": [*self._notes(sides), *self._search.notes()],
        }

    @property
    def _has_no_start(self) -> bool:
        return self._search.population[START].artifact.is_blank

    def _compare(
        self, start: _FreshEvaluations, result: _FreshEvaluations
    ) -> tuple[GainEstimate | None, Verdict]:
        sides = start.worked, result.worked
        if not all(sides):
            return None, "improved" if result.worked and start.failed else "unclear"
        if start is result:
            return GainEstimate(0.0, 0.0, 0.0), "unchanged"
        old, new = ({each.tier for each in side} for side in sides)
        if len(old | new) > 1:
            return None, "improved" if min(new) > max(old) else "unclear"
        before, after = map(average_evaluations, sides)
        if after.partial and not after.has_direction:
            return None, "unclear"
        if not self._state.noisy:
            exact = after.score - before.score
            better = after.rank > before.rank or after.dominates(before)
            return GainEstimate(exact, exact, exact), "improved" if better else "unclear"
        if min(map(len, sides)) < 2:
            return None, "unclear"
        gain = unpaired_gain(*([each.score for each in side] for side in sides))
        maximised = gain if after.sign > 0 else GainEstimate(-gain.mean, -gain.high, -gain.low)
        return gain, maximised.verdict

    def _notes(self, sides: list[_FreshEvaluations]) -> Iterator[str]:
        yield from (f"About the result: {x}" for each in sides[-1].worked for x in each.cautions)
        for name, side in [*zip(_SIDE_NAMES, sides, strict=False)][self._has_no_start :]:
            if side.failed:
                tried = format_count(side.count, "fresh evaluation")
                yield f"{name} failed {len(side.failed)} of {tried}: {side.last_error}"
            if others := len(side.worked) - len(side.typical):
                yield (
                    f"{name} ended at another stage, or with another objective, in "
                    f"{format_count(others, 'fresh evaluation')}. "
                    "Only those that ended alike are compared."
                )
        before, after = sides[0].worked, sides[-1].typical
        if before and after and all(each.stages != after[0].stages for each in before):
            start = average_evaluations(sides[0].typical)
            yield (
                f"The start ended at stage {start.stages} of the cascade, with {start.score:.6g}, "
                f"and the result at stage {after[0].stages}. Their scores do not compare."
            )
        if (done := min(side.count for side in sides)) < (wanted := self._repeats_wanted()):
            yield f"The budget left room for {done} of {wanted} fresh evaluations a side."
        if after:
            last = after[-1]
            if error := last.error or last.remarks.get("error"):
                yield f"The evaluator's error for the result: {one_line(str(error), 300)}"
            if last.partial:
                yield f"The result did not get past stage {last.stages} of the cascade."
            if last.objective == MEAN_OBJECTIVE and len(last.metrics) > 2:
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


class TestSetScorer(Protocol):
    """An evaluator that keeps a test set of its own, as the ML and quant evaluators do."""

    @property
    def sealed(self) -> tuple[int, str]:
        """The size of the test set, and its unit."""

    @property
    def outputs(self) -> Sequence[str]:
        """The evaluation's texts that are written to the run folder."""

    def conclude(
        self, start: Evaluation | None, result: Evaluation, trials: Sequence[Evaluation]
    ) -> SealedTestResult: ...


class TestSetEval(Reevaluation):
    """Evaluates each side once on the evaluator's own test set, and takes its verdict."""

    def __init__(
        self,
        search: PopulationSearch,
        render: Callable[[Artifact], Any],
        scorer: TestSetScorer,
        sandbox: str,
    ) -> None:
        super().__init__(search, render, 1, sandbox)
        self._scorer = scorer
        self.reserved = 12  # two evaluations, each up to six times the work of one in the search

    def _repeats_wanted(self) -> int:
        return 1

    def _inspection(self) -> dict[str, Any]:
        return {}  # the start's score in the search is not on the test set

    def tell(self, step: Step, outcome: StepOutcome) -> Sequence[Decision]:
        self._record_trial(step, outcome)
        return super().tell(step, outcome)

    def recover(self, past: Sequence[PastStep]) -> None:
        super().recover(past)
        for each in past:
            self._record_trial(each.step, each.outcome)

    def _record_trial(self, step: Step, outcome: StepOutcome | None) -> None:
        if step.operator == EVALUATE and outcome and (found := outcome.evaluation):
            scores = Evaluation(found.metrics, found.objectives, failure=found.failure)
            self._state.trials.setdefault(step.note["n"], scores)

    def findings(self, failed_calls: int = 0) -> dict[str, Any]:
        sides, trials, scorer = self._evaluations(), self._state.trials, self._scorer
        start, result = (next(iter(side.worked), None) for side in (sides[0], sides[-1]))
        test, texts = SealedTestResult(), result.texts if result else {}
        if result:
            best_last = sorted(trials, key=lambda number: number == self._search.population.best)
            test = scorer.conclude(start, result, [trials[number] for number in best_last])
            result = replace(result, metrics={**result.metrics, **test.metrics})
            if self._has_no_start:
                test = replace(test, verdict="no_baseline")
        size, unit = scorer.sealed
        return super().findings() | {
            "baseline": start and self._without_files(start),
            "final": result and self._without_files(result),
            "gain_interval": test.interval,
            "verdict": "unchanged" if len(sides) == 1 else test.verdict,
            "sealed_tasks": size,
            "sealed_part": format_count(size, f"sealed {unit}"),
            "highlights": test.highlights,
            "files": {name: texts[name] for name in scorer.outputs if name in texts},
            "notes": [*test.notes, *self._notes(sides), *self._search.notes()],
        }

    def _without_files(self, found: Evaluation) -> Evaluation:
        outputs = self._scorer.outputs
        return replace(found, texts={k: v for k, v in found.texts.items() if k not in outputs})

    def _notes(self, sides: list[_FreshEvaluations]) -> Iterator[str]:
        for name, side in [*zip(_SIDE_NAMES, sides, strict=False)][self._has_no_start :]:
            if side.failed:
                yield f"{name} failed on the sealed part: {one_line(side.last_error, 300)}"
            elif not side.worked:
                yield f"{name} has no sealed score, since the time ran out."
        if self._state.measurements > 1:
            yield (
                "This run was extended after its sealed part had been scored, so that was used "
                "before."
            )
        if self._sandbox == "process":
            yield (
                "With --sandbox process, candidates could have read the data file, sealed part "
                "and all."
            )


class BenchmarkEval(TestSetEval):
    """Reports the start's score from the same pairs of runs as the result's."""

    def findings(self, failed_calls: int = 0) -> dict[str, Any]:
        found = super().findings()
        found |= {"sealed_tasks": 0, "sealed_part": self._scorer.sealed[1]}
        if (final := found["final"]) and "gain" in final.metrics:
            before = final.score - final.metrics["gain"]
            scores = {final.objective: before, "wall_seconds": final.metrics["start_wall_seconds"]}
            metrics = {
                k: v for k, v in final.metrics.items() if k in (*final.objectives, *_REPORTED)
            }
            found |= {"baseline_reward": before, "final": replace(final, metrics=metrics)}
            if start := found["baseline"]:
                found["baseline"] = replace(start, metrics={**start.metrics, **scores})
        return found
