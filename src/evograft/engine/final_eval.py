"""The final evaluation: compares the start with the result, on data that the search never saw."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, mode
from typing import Any, Protocol

from evograft.core.artifact import Artifact
from evograft.core.evaluation import (
    MEAN_OBJECTIVE,
    Evaluation,
    SealedTestResult,
    average_evaluations,
)
from evograft.core.protocols import Search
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
from evograft.core.task import Task
from evograft.core.text import format_count, one_line, split_words
from evograft.engine.balance import PairedScores, compare_rewards, has_weights, why_no_verdict
from evograft.engine.budget import CAPS, OverBudget
from evograft.engine.plan import CostModel
from evograft.engine.result import Candidate
from evograft.engine.slices import score_slices
from evograft.engine.split import TaskSplit
from evograft.engine.wrapping import SearchWrapper
from evograft.search.archive import START, PopulationMember
from evograft.search.population import PopulationSearch

SEALED = "sealed"
"""The operator of the final evaluation. Only its steps may spend the budget's reserve."""

RETRY_AFTER = 16  # rollouts between a lost one and its retry
RETRY_AT_ONCE = 0.9  # share of the budget past which a delayed retry might not be affordable
NOISY_REPEATS = 10  # evaluations of each side, once the evaluator has shown noise
BUDGET_ERRORS = {str(OverBudget(cap)) for cap in CAPS}
_SIDE_NAMES = "The start", "The result"

Rewards = dict[int, float | None]
"""Rewards by the index of the sealed task. None means that the rollout failed."""


@dataclass
class FinalEvalState:
    search: str = ""  # the wrapped search's own state
    limits: RunLimits | None = None
    reason: str | None = None  # why the search stopped, or None while it runs


class FinalEval(SearchWrapper, ABC):
    """Wraps a search and, once that stops, measures the two sides: the start and the result.

    The wrapper is itself a `Search`, and never tells the wrapped one about a sealed step.
    `reserved` is the most steps that the measurement can take.
    """

    _operator = SEALED
    _search: Search

    def __init__(self, search: Search, state: FinalEvalState, reserved: int) -> None:
        self._search, self._state, self.reserved = search, state, reserved

    @property
    def has_begun(self) -> bool:
        return self._state.reason is not None

    @property
    def stop_reason(self) -> str | None:
        """Why the wrapped search stopped, or None while it runs."""
        return self._state.reason

    def live_score(self) -> float | None:
        """Return the score to show during the run, or None to show the recent rewards."""
        return None

    def best(self) -> Artifact:
        return self._search.best()

    def ask(self, progress: RunProgress) -> Step | Wait | SearchDone:
        state = self._state
        if progress.limits != state.limits:  # new limits may let the search continue
            state.limits, state.reason = progress.limits, None
        if state.reason is None:
            if not isinstance(answer := self._search.ask(progress), SearchDone):
                return answer
            if self._has_open_steps():  # of an earlier measurement, which would be paid for twice
                return Wait()
            state.reason = answer.reason
            self._begin(progress)
        return self._next_step(progress) or SearchDone(state.reason)

    def tell(self, step: Step, outcome: StepOutcome) -> Sequence[Decision]:
        if step.operator != SEALED:
            return self._search.tell(step, outcome)
        self._record(step, outcome)
        return []

    def state(self) -> str:
        return dumps(replace(self._state, search=self._search.state()))

    def restore(self, state: str) -> None:
        self._state = loads(type(self._state), state)
        self._search.restore(self._state.search)

    def recover(self, past: Sequence[PastStep]) -> None:
        """Recover the wrapped search. A subclass extends this to recover its measurement."""
        self._search.recover([each for each in past if each.step.operator != SEALED])

    @abstractmethod
    def findings(self, failed_calls: int = 0) -> dict[str, Any]:
        """Return the fields of `Result` that the measurement decides. `files` has their texts."""

    @abstractmethod
    def _has_open_steps(self) -> bool: ...

    @abstractmethod
    def _begin(self, progress: RunProgress) -> None:
        """Plan the measurement. This is called again whenever an extended search stops."""

    @abstractmethod
    def _next_step(self, progress: RunProgress) -> Step | Wait | None:
        """Return the next sealed step, or None if there is no more to ask for."""

    @abstractmethod
    def _record(self, step: Step, outcome: StepOutcome) -> None: ...


@dataclass(frozen=True)
class ResultExtras:
    """What a method adds to its result. `invented` holds the prompts of tasks that it generated."""

    notes: Sequence[str] = ()
    files: Mapping[str, str] = field(default_factory=dict)
    forgetting: Mapping[str, float] = field(default_factory=dict)
    invented: Sequence[str] = ()


@dataclass
class _HeldOutState(FinalEvalState):
    """A place numbers one rollout of the measurement: `task * sides + side`."""

    planned: int = 0  # tasks that the budget is expected to cover
    asked: int = 0  # places handed out
    retried: int = 0  # entries of `lost` handed out again
    lost: list[int] = field(default_factory=list)  # places that got no answer, each retried once
    out: set[int] = field(default_factory=set)  # places in flight
    practised: set[int] = field(default_factory=set)  # sealed tasks that the run also generated
    reused: bool = False  # another result was measured on the sealed tasks before
    rewards: dict[str, Rewards] = field(default_factory=dict)  # by artifact id
    losses: dict[str, dict[int, int]] = field(default_factory=dict)  # less the budget's refusals
    bare: dict[str, dict[int, bool]] = field(default_factory=dict)  # the answer stood alone


class HeldOutEval(FinalEval):
    """Runs the start and the result on the same sealed tasks, and compares them task by task."""

    _state: _HeldOutState

    def __init__(
        self,
        search: Search,
        start: Artifact,
        split: TaskSplit,
        cost: CostModel,
        extras: Callable[[], ResultExtras],
        is_bare: Callable[[Task, str], bool] | None = None,
    ) -> None:
        # An agent's reserve is doubled, because what it learns may lengthen its episodes.
        reserved = (1 + cost.result) * len(split.sealed) * min(2, cost.episode)
        super().__init__(search, _HeldOutState(), reserved)
        self._start, self._split, self._cost, self._extras = start, split, cost, extras
        self._is_bare = is_bare

    def recover(self, past: Sequence[PastStep]) -> None:
        super().recover(past)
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
                    self._record(each.step, each.outcome)

    def _sides(self) -> list[Artifact]:
        return list(dict.fromkeys([self._start, self.best()]))

    def _has_open_steps(self) -> bool:
        return bool(self._state.out)

    def _begin(self, progress: RunProgress) -> None:
        state, sides = self._state, self._sides()
        state.asked, state.retried, state.lost = 0, 0, []
        measured = {self._start.id, *state.rewards}
        state.reused |= bool(state.rewards) and measured != {side.id for side in sides}
        state.planned, state.practised = len(self._split.sealed), self._find_practised()
        if progress.reserve is not None and self._cost.searches:
            pair = 1 + self._cost.result * (len(sides) - 1)
            steps = progress.reserve + (progress.left or 0)  # the search may have ended early
            state.planned = min(state.planned, steps // pair + len(state.practised))

    def _find_practised(self) -> set[int]:
        invented = {tuple(split_words(each)) for each in self._extras().invented}
        tasks = self._split.sealed if invented else ()
        return {n for n, task in enumerate(tasks) if tuple(split_words(task.prompt)) in invented}

    def _next_step(self, progress: RunProgress) -> Step | None:
        has_budget = progress.reserve != 0 or progress.left
        while has_budget and (place := self._next_place(progress)) is not None:
            if self._needs_rollout(place):
                self._state.out.add(place)
                task, side = divmod(place, len(sides := self._sides()))
                return Step(SEALED, sides[side], (task,), note={"place": place})
        return None

    def _next_place(self, progress: RunProgress) -> int | None:
        """Return a retry that is due, or else the next new place.

        A retry is delayed, so that a short outage does not take both attempts. It is not left to
        the end, where many failures in a row would look like an outage.
        """
        state = self._state
        has_new = self._can_start(state.asked, progress)
        if state.retried < len(state.lost):
            due = state.asked >= (place := state.lost[state.retried]) + RETRY_AFTER
            if due or not has_new or progress.spent >= RETRY_AT_ONCE:
                state.retried += 1
                return place
        state.asked += has_new
        return state.asked - 1 if has_new else None

    def _can_start(self, place: int, progress: RunProgress) -> bool:
        """Start a task only if it is likely to finish, since the budget would cut off hard ones.

        Episodes vary so much in length that the plan may be too small, so an episode beyond the
        plan is started if its worst case fits.
        """
        cost, busy = self._cost, progress.in_flight
        task, side = divmod(place, len(self._sides()))
        planned, cap = task < self._state.planned, progress.limits.max_calls
        if task >= len(self._split.sealed):
            return False
        if side or not self._needs_rollout(place) or cap is None:
            return True
        room = (1 - progress.spent) * cap
        if cost.episode > 1:
            return (planned and not busy) or room > (busy + 2) * cost.episode * cost.result
        return planned and (cost.searches or room > (busy + 1) * cost.result)

    def _needs_rollout(self, place: int) -> bool:
        task, side = divmod(place, len(sides := self._sides()))
        state = self._state
        return task not in state.practised and task not in state.rewards.get(sides[side].id, ())

    def _record(self, step: Step, outcome: StepOutcome) -> None:
        state, place, (rollout,) = self._state, step.note["place"], outcome.rollouts
        state.out.discard(place)
        if rollout.status == "lost":
            if place not in state.lost:
                state.lost.append(place)
            if rollout.error not in BUDGET_ERRORS:
                losses = state.losses.setdefault(step.artifact.id, {})
                losses[rollout.task] = losses.get(rollout.task, 0) + 1
        else:
            rewards = state.rewards.setdefault(step.artifact.id, {})
            rewards[rollout.task] = rollout.reward if rollout.status == "ok" else None
            if self._is_bare:
                is_bare = self._is_bare(self._split.sealed[rollout.task], rollout.output)
                state.bare.setdefault(step.artifact.id, {})[rollout.task] = is_bare

    def findings(self, failed_calls: int = 0) -> dict[str, Any]:
        state, split, extras = self._state, self._split, self._extras()
        answered = [
            {n: r for n, r in state.rewards.get(side.id, {}).items() if n not in state.practised}
            for side in (self._start, self.best())
        ]
        # A side that gets no answer where the other side does has failed, as when it always times
        # out. The start must lose the task twice. The result fails even if there was no budget for
        # a retry, because leaving the task out could show a gain that is not real.
        before = self._add_losses(self._start, answered[0], answered[1], times=2)
        after = self._add_losses(self.best(), answered[1], answered[0], times=1)
        paired = before.keys() & after.keys()
        scores, cause = self._compare(before, after) if paired else None, None
        verdict: Verdict = scores.gain.verdict if scores else "unclear"
        interval = scores and scores.gain[1:]
        if self.best() == self._start:
            verdict, interval = "unchanged", scores and (0.0, 0.0)
        elif paired and verdict == "unclear":
            cause = why_no_verdict(
                split.sealed, split.groups, split.labels, sorted(paired), split.unseen_weight
            )
        rewards = {task: (before[task] or 0.0, after[task] or 0.0) for task in sorted(paired)}
        return {
            "baseline_reward": scores and scores.baseline,
            "final_reward": scores and scores.final,
            "gain_interval": interval,
            "verdict": verdict,
            "sealed_tasks": len(paired),
            "label_scores": scores.labels if scores else (),
            "weighted": has_weights(split.sealed),
            "slices": score_slices(split.sealed, split.groups, rewards, verdict != "unchanged"),
            "no_verdict": cause,
            "bare_format": self._share_bare(paired),
            "measure": self._cost.measure,
            "forgetting": extras.forgetting,
            "files": extras.files,
            "notes": [*extras.notes, *self._notes(answered, paired, failed_calls)],
        }

    def _share_bare(self, paired: set[int]) -> tuple[float, float] | None:
        before, after = (self._state.bare.get(side.id, {}) for side in (self._start, self.best()))
        if not (tasks := paired & before.keys() & after.keys()):
            return None
        return fmean(before[task] for task in tasks), fmean(after[task] for task in tasks)

    def _add_losses(self, side: Artifact, own: Rewards, other: Rewards, times: int) -> Rewards:
        losses = self._state.losses.get(side.id, {})
        return {task: None for task in other if losses.get(task, 0) >= times} | own

    def _compare(self, before: Rewards, after: Rewards) -> PairedScores:
        """Compare the tasks that both sides have, and widen the interval for unfinished ones.

        A side that was still working on a task when the budget ended may have failed it. That
        applies only if a later task finished, since the last tasks are cut off in any case.
        """
        split, paired = self._split, sorted(before.keys() & after.keys())

        def compare(tasks: list[int]) -> PairedScores:
            rewards = {task: (before.get(task) or 0.0, after.get(task) or 0.0) for task in tasks}
            return compare_rewards(
                split.sealed, split.groups, split.labels, rewards, split.unseen_weight
            )

        def gain_with_unfinished(finished: Rewards, other: Rewards) -> GainEstimate:
            unfinished = sorted(n for n in finished.keys() - other.keys() if n < paired[-1])
            return compare([*paired, *unfinished]).gain

        scores = compare(paired)
        low = min(scores.gain.low, gain_with_unfinished(before, after).low)
        high = max(scores.gain.high, gain_with_unfinished(after, before).high)
        return scores._replace(gain=GainEstimate(scores.gain.mean, low, high))

    def _notes(self, answered: list[Rewards], paired: set[int], failed_calls: int) -> Iterator[str]:
        state, total, sides = self._state, len(self._split.sealed), len(self._sides())
        if practised := len(state.practised):
            yield (
                f"{practised:,} of the {total:,} sealed tasks happen to be among those that "
                "the run made up and practised. They are left out of the score."
            )
        if state.reused:
            yield (
                "The sealed tasks were used before, by an earlier finish of this run. If that "
                "score is why it was extended, this one is a little optimistic."
            )
        if not total:
            yield "No task was given, so there is no score. Give some with --held-out."
        elif not paired and practised < total:
            yield "No sealed task could be measured, so there is no score."
        if unanswered := sum(any(task not in side for side in answered) for task in paired):
            tasks = format_count(unanswered, "sealed task")
            yield f"On {tasks}, only one side ever answered. The other scores 0 there."
        if lost := sum(self._needs_rollout(n) and n // sides not in paired for n in state.lost):
            calls = format_count(lost, "sealed call")
            yield f"{calls} got no answer or no budget. Such tasks are left out of both sides."
        if failed_calls:
            failed = sum(any(side.get(task, 0) is None for side in answered) for task in paired)
            yield (
                f"{format_count(failed_calls, 'call')} failed. A failed rollout scores 0, and "
                f"{format_count(failed, 'sealed task')} had one."
            )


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
