"""Compares the start with the result after the search, on data that the search never saw."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from evograft.core.protocols import RecoverableSearch, Search
from evograft.core.serialization import dumps, loads
from evograft.core.stats import GainEstimate, Verdict, unpaired_gain
from evograft.core.steps import (
    EVALUATE,
    Decision,
    PastStep,
    RunLimits,
    RunProgress,
    SearchDone,
    Step,
    StepOutcome,
    Wait,
)
from evograft.core.text import format_count, one_line, split_words
from evograft.engine.balance import LabelScore, PairedScores, compare_rewards, why_no_verdict
from evograft.engine.budget import CAPS, OverBudget
from evograft.engine.plan import CostModel
from evograft.engine.result import Candidate
from evograft.engine.split import TaskSplit
from evograft.search.archive import START, PopulationMember
from evograft.search.population import PopulationSearch
from evograft.storage.calls import Usage

SEALED = "sealed"
"""The operator of the final measurement. It alone may spend what the budget reserves."""

RETRY_AFTER = 16  # places in the plan
RETRY_AT_ONCE = 0.9  # of the budget: past this, a retry that waited might not be paid for
_REFUSALS = {str(OverBudget(cap)) for cap in CAPS}
Rewards = dict[int, float | None]

NOISY_REPEATS = 10  # of each side

_UNWALLED = "With --sandbox process, candidates could have read the data file, sealed part and all."
_REUSED = "This run was extended after its sealed part had been scored, so that was used before."


@dataclass(frozen=True)
class ResultExtras:
    """What a method adds to its result. `invented` are the prompts of tasks that it made up."""

    notes: Sequence[str] = ()
    files: Mapping[str, str] = field(default_factory=dict)
    forgetting: Mapping[str, float] = field(default_factory=dict)
    invented: Sequence[str] = ()


class FinalEval(Search, Protocol):
    @property
    def sealing(self) -> bool:
        """Whether the search is over and the measurement has begun."""

    @property
    def reserved(self) -> int:
        """The most steps that the measurement can take."""

    def live_score(self) -> float | None:
        """The score to show while it runs, if the search has a better one than recent rewards."""

    def findings(self) -> dict[str, Any]:
        """The fields of the result that the measurement decides."""

    def files(self) -> Mapping[str, str]:
        """Texts to put in the run's folder beside the result, by name."""

    def notes(self, usage: Usage) -> list[str]:
        """What a reader of those fields should know."""


@dataclass(frozen=True)
class HeldOutScores:
    """Rewards are None if no sealed task could be measured on both sides."""

    baseline: float | None
    final: float | None
    gain: GainEstimate | None
    verdict: Verdict
    tasks: int
    failed: int
    lost: int
    unanswered: int = 0  # tasks that scored 0 on one side for want of an answer
    labels: tuple[LabelScore, ...] = ()
    no_verdict: str | None = None


@dataclass
class _HeldOutState:
    search: str = ""
    limits: RunLimits | None = None
    reason: str | None = None
    planned: int = 0
    asked: int = 0
    retried: int = 0
    lost: list[int] = field(default_factory=list)  # places in the plan, each asked once more
    out: set[int] = field(default_factory=set)  # the places in flight
    practised: set[int] = field(default_factory=set)  # sealed tasks that the run also made up
    reused: bool = False  # the seal had been broken for another result
    rewards: dict[str, dict[int, float | None]] = field(default_factory=dict)  # None: it failed
    losses: dict[str, dict[int, int]] = field(default_factory=dict)  # not for want of budget


class HeldOutEval:
    """A search, followed by the measurement. Nothing sealed is ever told to the search."""

    def __init__(
        self,
        search: Search,
        start: Artifact,
        split: TaskSplit,
        shape: CostModel,
        epilogue: Callable[[], ResultExtras],
    ) -> None:
        self._search, self._start, self._families = search, start, split.families
        self._tasks, self._labels, self._epilogue = split.sealed, split.labels, epilogue
        self._shape, self._state = shape, _HeldOutState()

    @property
    def reserved(self) -> int:
        """What an agent learns may make its episodes longer than those seen so far."""
        return (1 + self._shape.result) * len(self._families) * min(2, self._shape.episode)

    @property
    def sealing(self) -> bool:
        return self._state.reason is not None

    def live_score(self) -> None:
        return None

    def best(self) -> Artifact:
        return self._search.best()

    def state(self) -> str:
        return dumps(_HeldOutState(**{**vars(self._state), "search": self._search.state()}))

    def restore(self, state: str) -> None:
        self._state = loads(_HeldOutState, state)
        self._search.restore(self._state.search)

    def is_waiting_for(self, step: Step) -> bool:
        search = self._search
        return (
            step.operator == SEALED
            or not isinstance(search, RecoverableSearch)
            or search.is_waiting_for(step)
        )

    def prepare_recovery(self, state: str) -> None:
        if isinstance(self._search, RecoverableSearch):
            self._search.prepare_recovery(json.loads(state)["search"])

    def recover(self, past: Sequence[PastStep]) -> None:
        self._search.recover([each for each in past if each.step.operator != SEALED])
        state, result = self._state, self._start
        for each in past:
            for decision in each.decisions:
                if decision.kind == "promoted" and decision.artifact is not None:
                    state.reused |= bool(state.rewards) and decision.artifact != result
                    result = decision.artifact
            if each.step.operator == SEALED:
                state.rewards.setdefault(result.id, {})
                state.out.add(each.step.note["place"])
                if each.outcome is not None:
                    self.tell(each.step, each.outcome)

    def ask(self, progress: RunProgress) -> Step | Wait | SearchDone:
        state = self._state
        if progress.limits != state.limits:
            state.limits, state.reason = progress.limits, None
        if state.reason is None:
            if not isinstance(answer := self._search.ask(progress), SearchDone):
                return answer
            if state.out:  # of an earlier measurement, which this one would pay for again
                return Wait()
            state.reason, state.asked, state.retried, state.lost = answer.reason, 0, 0, []
            measured = {self._start.id, *state.rewards}
            state.reused |= bool(state.rewards) and measured != {s.id for s in self._sides()}
            state.planned, state.practised = len(self._families), self._practised()
            if progress.reserve is not None and self._shape.searches:
                pair = 1 + self._shape.result * (len(self._sides()) - 1)
                steps = progress.reserve + (progress.left or 0)  # the search may have ended early
                state.planned = min(state.planned, steps // pair + len(state.practised))
        while (progress.reserve != 0 or progress.left) and (
            place := self._next_place(progress)
        ) is not None:
            if self._lacks(place):
                state.out.add(place)
                task, side = divmod(place, len(sides := self._sides()))
                return Step(SEALED, sides[side], (task,), note={"place": place})
        return SearchDone(state.reason)

    def _next_place(self, progress: RunProgress) -> int | None:
        """A retry waits a little, so that a short outage does not take both attempts.

        It does not wait for the end, where many that fail in a row would look like an outage.
        """
        state = self._state
        has_new = self._may_ask(state.asked, progress)
        if state.retried < len(state.lost):
            due = state.asked >= (place := state.lost[state.retried]) + RETRY_AFTER
            if due or not has_new or progress.spent >= RETRY_AT_ONCE:
                state.retried += 1
                return place
        state.asked += has_new
        return state.asked - 1 if has_new else None

    def _may_ask(self, place: int, progress: RunProgress) -> bool:
        """Tasks that the budget cut short would be the hard ones, so few may be at risk.

        Episodes vary so much in length that the plan may be too small. One beyond it is run if its
        worst case fits.
        """
        shape, busy = self._shape, progress.in_flight
        task, side = divmod(place, len(self._sides()))
        planned, cap = task < self._state.planned, progress.limits.max_calls
        if task >= len(self._families):
            return False
        if side or not self._lacks(place) or cap is None:
            return True
        room = (1 - progress.spent) * cap
        if shape.episode > 1:
            return (planned and not busy) or room > (busy + 2) * shape.episode * shape.result
        return planned and (shape.searches or room > (busy + 1) * shape.result)

    def _practised(self) -> set[int]:
        invented = {tuple(split_words(each)) for each in self._epilogue().invented}
        tasks = self._tasks if invented else ()
        return {n for n, task in enumerate(tasks) if tuple(split_words(task.prompt)) in invented}

    def _sides(self) -> list[Artifact]:
        return list(dict.fromkeys([self._start, self.best()]))

    def _lacks(self, place: int) -> bool:
        task, side = divmod(place, len(sides := self._sides()))
        state = self._state
        return task not in state.practised and task not in state.rewards.get(sides[side].id, ())

    def tell(self, step: Step, outcome: StepOutcome) -> Sequence[Decision]:
        if step.operator != SEALED:
            return self._search.tell(step, outcome)
        (rollout,) = outcome.rollouts
        self._state.out.discard(step.note["place"])
        if rollout.status == "lost":
            if step.note["place"] not in self._state.lost:
                self._state.lost.append(step.note["place"])
            if rollout.error not in _REFUSALS:
                losses = self._state.losses.setdefault(step.artifact.id, {})
                losses[rollout.task] = losses.get(rollout.task, 0) + 1
        else:
            rewards = self._state.rewards.setdefault(step.artifact.id, {})
            rewards[rollout.task] = rollout.reward if rollout.status == "ok" else None
        return []

    def findings(self) -> dict[str, Any]:
        measured = self._measurement()
        return {
            "baseline_reward": measured.baseline,
            "final_reward": measured.final,
            "gain_interval": measured.gain and measured.gain[1:],
            "verdict": measured.verdict,
            "sealed_tasks": measured.tasks,
            "label_scores": measured.labels,
            "no_verdict": measured.no_verdict,
            "measure": self._shape.measure,
            "forgetting": self._epilogue().forgetting,
        }

    def files(self) -> dict[str, str]:
        return dict(self._epilogue().files)

    def notes(self, usage: Usage) -> list[str]:
        measured, notes = self._measurement(), [*self._epilogue().notes]
        if met := len(self._state.practised):
            notes.append(
                f"{met:,} of the {len(self._tasks):,} sealed tasks happen to be among those that "
                "the run made up and practised. They are left out of the score."
            )
        if self._state.reused:
            notes.append(
                "The sealed tasks were used before, by an earlier finish of this run. If that "
                "score is why it was extended, this one is a little optimistic."
            )
        if not self._tasks:
            notes.append("No task was given, so there is no score. Give some with --held-out.")
        elif not measured.tasks and met < len(self._tasks):
            notes.append("No sealed task could be measured, so there is no score.")
        if measured.unanswered:
            notes.append(
                f"On {format_count(measured.unanswered, 'sealed task')}, only one side ever answered. "
                "The other scores 0 there."
            )
        if measured.lost:
            lost = format_count(measured.lost, "sealed call")
            notes.append(
                f"{lost} got no answer or no budget. Such tasks are left out of both sides."
            )
        if usage.failed:
            notes.append(
                f"{format_count(usage.failed, 'call')} failed. A failed rollout scores 0, and "
                f"{format_count(measured.failed, 'sealed task')} had one."
            )
        return notes

    def _measurement(self) -> HeldOutScores:
        state, unchanged = self._state, self.best() == self._start
        answered = [
            {n: r for n, r in state.rewards.get(side.id, {}).items() if n not in state.practised}
            for side in (self._start, self.best())
        ]
        before, after = self._with_losses(*answered)
        both, sides = sorted(paired := before.keys() & after.keys()), len(self._sides())
        lost = sum(self._lacks(place) and place // sides not in paired for place in state.lost)
        if not both:
            verdict: Verdict = "unchanged" if unchanged else "unclear"
            return HeldOutScores(None, None, None, verdict, 0, 0, lost)
        gain = GainEstimate(0.0, 0.0, 0.0) if unchanged else self._gain(before, after, both)
        baseline, final, _, labels = self._compare(before, after, both)
        failed = sum(any(side.get(task, 0) is None for side in answered) for task in both)
        unanswered = sum(any(task not in side for side in answered) for task in both)
        verdict = "unchanged" if unchanged else gain.verdict
        cause = why_no_verdict(self._tasks, self._families, self._labels, both)
        counts = len(both), failed, lost, unanswered
        return HeldOutScores(
            baseline, final, gain, verdict, *counts, labels, cause if verdict == "unclear" else None
        )

    def _compare(self, before: Rewards, after: Rewards, tasks: list[int]) -> PairedScores:
        rewards = {task: (before.get(task) or 0.0, after.get(task) or 0.0) for task in tasks}
        return compare_rewards(self._tasks, self._families, self._labels, rewards)

    def _with_losses(self, before: Rewards, after: Rewards) -> tuple[Rewards, Rewards]:
        """A side that gets no answer where the other does has failed, as when it always times out.

        The start has to fail twice. The result fails even if no budget was left to ask it again,
        since leaving the task out could show a gain that is not there.
        """

        def scored(side: Artifact, own: Rewards, other: Rewards, times: int) -> Rewards:
            losses = self._state.losses.get(side.id, {})
            return {task: None for task in other if losses.get(task, 0) >= times} | own

        return scored(self._start, before, after, 2), scored(self.best(), after, before, 1)

    def _gain(self, before: Rewards, after: Rewards, both: list[int]) -> GainEstimate:
        """The interval also allows that a side failed where the budget ended on it, still at work.

        That is so only if a later task was finished. The last ones are cut off in any case.
        """

        def over(tasks: list[int]) -> GainEstimate:
            return self._compare(before, after, tasks).gain

        def stuck(answered: Rewards, other: Rewards) -> list[int]:
            return sorted(task for task in answered.keys() - other.keys() if task < both[-1])

        gain = over(both)
        low = min(gain.low, over([*both, *stuck(before, after)]).low)
        return GainEstimate(
            gain.mean, low, max(gain.high, over([*both, *stuck(after, before)]).high)
        )


@dataclass
class _ReevaluationState:
    search: str = ""
    limits: RunLimits | None = None
    reason: str | None = None
    asked: int = 0
    open: int = 0
    noisy: bool = False
    fresh: dict[int, list[Evaluation]] = field(default_factory=dict)
    kept: dict[int, int] = field(default_factory=dict)  # how many an earlier finish had made
    measurements: int = 0
    trials: dict[int, Evaluation] = field(default_factory=dict)  # kept only for an examiner


class Reevaluation:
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
        self._state = _ReevaluationState()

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
        self._state = loads(_ReevaluationState, state)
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

    def _sides(self) -> list[PopulationMember]:
        population = self._search.population
        return [population[number] for number in dict.fromkeys([START, population.best])]

    def _wanted(self) -> int:
        if self._state.noisy:
            return NOISY_REPEATS
        # Scores that take few values can agree by chance, so a claim of a gain takes several.
        return min(max(1, self._repeats), NOISY_REPEATS) if len(self._sides()) > 1 else 1

    def ask(self, progress: RunProgress) -> Step | Wait | SearchDone:
        state, limits = self._state, progress.limits
        if limits != state.limits:
            if state.open:
                return Wait()
            state.limits, state.reason = limits, None
        if state.reason is None:
            if not isinstance(answer := self._search.ask(progress), SearchDone):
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
        return Wait() if state.open else SearchDone(state.reason)

    def tell(self, step: Step, outcome: StepOutcome) -> Sequence[Decision]:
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

    def _worked(self, side: PopulationMember) -> list[Evaluation]:
        return [each for each in self._state.fresh.get(side.number, ()) if not each.failure]

    def _usual(self, side: PopulationMember) -> list[Evaluation]:
        """Those of the commonest standing, since no mean can be taken across standings."""
        standing = mode([each.standing for each in self._worked(side)] or [None])
        return [each for each in self._worked(side) if each.standing == standing]

    def _failures(self, side: PopulationMember) -> list[Evaluation]:
        return [each for each in self._state.fresh.get(side.number, ()) if each.failure]

    def findings(self) -> dict[str, Any]:
        population, sides = self._search.population, self._sides()
        after = self._usual(sides[-1])
        winner = average_evaluations(after) if after else None
        # Scores from different stages of a cascade, or of different objectives, do not compare.
        alike = [e for e in self._worked(sides[0]) if not winner or e.standing == winner.standing]
        before = alike or self._usual(sides[0])
        start = average_evaluations(before) if before else None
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
    ) -> tuple[GainEstimate | None, Verdict]:
        if not after or not before:
            repaired = after and self._failures(self._sides()[0])
            return None, "improved" if repaired else "unclear"
        start, winner = average_evaluations(before), average_evaluations(after)
        if len(self._sides()) == 1:
            return GainEstimate(0.0, 0.0, 0.0), "unchanged"
        old, new = ({each.standing for each in side} for side in (before, after))
        if len(old | new) > 1:
            return None, "improved" if min(new) > max(old) else "unclear"
        if winner.partial and not winner.has_direction:
            return None, "unclear"
        if not self._state.noisy:
            exact = winner.score - start.score
            better = winner.rank > start.rank or winner.dominates(start)
            return GainEstimate(exact, exact, exact), "improved" if better else "unclear"
        if min(len(before), len(after)) < 2:
            return None, "unclear"
        gain = unpaired_gain(*([each.score for each in side] for side in (before, after)))
        return gain, (
            gain if winner.sign > 0 else GainEstimate(-gain.mean, -gain.high, -gain.low)
        ).verdict

    def files(self) -> dict[str, str]:
        return {}

    def notes(self, usage: Usage) -> list[str]:
        return [*self._notes(), *self._search.notes()]

    def _notes(self) -> Iterator[str]:
        sides = self._sides()
        for name, side in zip(("The start", "The result"), sides, strict=False):
            if failures := self._failures(side):
                tried = format_count(len(self._state.fresh[side.number]), "fresh evaluation")
                last = failures[-1].error.rpartition("\n")[2]
                yield f"{name} failed {len(failures)} of {tried}: {last}"
            if odd := len(self._worked(side)) - len(self._usual(side)):
                yield (
                    f"{name} ended at another stage, or with another objective, in "
                    f"{format_count(odd, 'fresh evaluation')}. Only those that ended alike are compared."
                )
        before, after = self._worked(sides[0]), self._usual(sides[-1])
        if before and after and all(each.stages != after[0].stages for each in before):
            start = average_evaluations(self._usual(sides[0]))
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
            if worked[-1].objective == MEAN_OBJECTIVE and len(worked[-1].metrics) > 2:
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
    sealed: tuple[int, str]
    outputs: Sequence[str]

    def conclude(
        self, start: Evaluation | None, result: Evaluation, trials: Sequence[Evaluation]
    ) -> SealedTestResult: ...


class TestSetEval(Reevaluation):
    reserved = 12  # two evaluations, each with up to six times the work of the search's

    def __init__(
        self,
        search: PopulationSearch,
        render: Callable[[Artifact], Any],
        exam: TestSetScorer,
        sandbox: str,
    ) -> None:
        super().__init__(search, render, 1, sandbox)
        self._exam = exam
        self._concluded: tuple[object, SealedTestResult] = (None, SealedTestResult())

    def _wanted(self) -> int:
        return 1

    def recover(self, past: Sequence[PastStep]) -> None:
        super().recover(past)
        for each in past:
            self._count(each.step, each.outcome or StepOutcome())

    def tell(self, step: Step, outcome: StepOutcome) -> Sequence[Decision]:
        self._count(step, outcome)
        return super().tell(step, outcome)

    def _count(self, step: Step, outcome: StepOutcome) -> None:
        if step.operator == EVALUATE and (found := outcome.evaluation):
            bare = Evaluation(found.metrics, found.objectives, failure=found.failure)
            self._state.trials.setdefault(step.note["n"], bare)

    def _sealed(self) -> tuple[Evaluation | None, Evaluation | None]:
        sides = [next(iter(self._worked(side)), None) for side in self._sides()]
        return sides[0], sides[-1]

    def _conclusion(self) -> SealedTestResult:
        (start, result), trials = self._sealed(), self._state.trials
        if result is None:
            return SealedTestResult()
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
            "sealed_part": format_count(size, f"sealed {unit}"),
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
