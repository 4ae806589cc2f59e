"""The final evaluation: compares the start with the result, on data that the search never saw.

It wraps the search. `SearchWrapper` is also the base of the must-pass check and of label grading.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from evograft.core.artifact import Artifact
from evograft.core.protocols import RecoverableSearch, Search
from evograft.core.serialization import dumps, loads
from evograft.core.stats import GainEstimate, Verdict
from evograft.core.steps import (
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
from evograft.core.text import format_count, split_words
from evograft.engine.balance import (
    PairedScores,
    compare_rewards,
    has_weights,
    score_slices,
    why_no_verdict,
)
from evograft.engine.budget import BUDGET_ERRORS
from evograft.engine.plan import CostModel
from evograft.engine.split import TaskSplit

SEALED = "sealed"
"""The operator of the final evaluation. Only its steps may spend the budget's reserve."""

RETRY_AFTER = 16  # rollouts between a lost one and its retry
RETRY_AT_ONCE = 0.9  # share of the budget past which a delayed retry might not be affordable

Rewards = dict[int, float | None]
"""Rewards by the index of the sealed task. None means that the rollout failed."""


@dataclass(frozen=True)
class NoSearch:
    """A `Search` that is done at once."""

    result: Artifact

    def ask(self, progress: RunProgress) -> SearchDone:
        return SearchDone("measured")

    def tell(self, step: Step, outcome: StepOutcome) -> Sequence[Decision]:
        return []

    def best(self) -> Artifact:
        return self.result

    def state(self) -> str:
        return ""

    def restore(self, state: str) -> None:
        pass

    def recover(self, past: Sequence[PastStep]) -> None:
        pass


class SearchWrapper:
    """The base of a `Search` that wraps another, and adds steps of its own, named `_operator`.

    `_state` is a dataclass, in whose field `search` the wrapped search's state is saved.
    """

    _operator: str
    _search: Search
    _state: Any

    def best(self) -> Artifact:
        return self._search.best()

    def state(self) -> str:
        return dumps(replace(self._state, search=self._search.state()))

    def restore(self, state: str) -> None:
        self._state = loads(type(self._state), state)
        self._search.restore(self._state.search)

    def is_waiting_for(self, step: Step) -> bool:
        if step.operator != self._operator and isinstance(self._search, RecoverableSearch):
            return self._search.is_waiting_for(step)
        return True

    def prepare_recovery(self, state: str) -> None:
        if isinstance(self._search, RecoverableSearch):
            self._search.prepare_recovery(json.loads(state)["search"])


@dataclass
class FinalEvalState:
    search: str = ""  # the wrapped search's own state
    limits: RunLimits | None = None
    reason: str | None = None  # why the search stopped, or None while it runs


class FinalEval(SearchWrapper):
    """Wraps a search and, once that stops, measures the two sides: the start and the result.

    The wrapper is itself a `Search`, and never tells the wrapped one about a sealed step.
    `reserved` is the most steps that the measurement can take. This base measures nothing.
    """

    _operator = SEALED
    _state: FinalEvalState

    def __init__(self, search: Search, state: FinalEvalState, reserved: int) -> None:
        self._search, self._state, self.reserved = search, state, reserved

    @property
    def stop_reason(self) -> str | None:
        """Why the wrapped search stopped, or None while it runs."""
        return self._state.reason

    def live_score(self) -> float | None:
        """Return the score to show during the run, or None to show the recent rewards."""
        return None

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

    def recover(self, past: Sequence[PastStep]) -> None:
        """Recover the wrapped search. A subclass extends this to recover its measurement."""
        self._search.recover([each for each in past if each.step.operator != SEALED])

    def findings(self, failed_calls: int = 0) -> dict[str, Any]:
        """Return the fields of `Result` that the measurement decides. `files` has their texts."""
        return {}

    def _has_open_steps(self) -> bool:
        return False

    def _begin(self, progress: RunProgress) -> None:
        """Plan the measurement. This is called again whenever an extended search stops."""

    def _next_step(self, progress: RunProgress) -> Step | Wait | None:
        """Return the next sealed step, or None if there is no more to ask for."""
        return None

    def _record(self, step: Step, outcome: StepOutcome) -> None:
        """Take the outcome of a sealed step."""


@dataclass(frozen=True)
class ResultExtras:
    """What a method adds to its result. `invented` holds the prompts of tasks that it generated."""

    notes: Sequence[str] = ()
    files: Mapping[str, str] = field(default_factory=dict)
    forgetting: Mapping[str, float] = field(default_factory=dict)
    invented: Sequence[str] = ()


@dataclass
class RolloutQueue(FinalEvalState):
    """Hands out a measurement's rollouts by their numbers, or places, and retries a lost one."""

    asked: int = 0  # places handed out
    retried: int = 0  # entries of `lost` handed out again
    lost: list[int] = field(default_factory=list)  # places that got no answer, each retried once
    out: set[int] = field(default_factory=set)  # places in flight

    def restart(self) -> None:
        self.asked, self.retried, self.lost = 0, 0, []

    def next_place(self, has_new: bool, retry_at_once: bool = False) -> int | None:
        """Return a retry that is due, or else the next place if it `has_new` ones.

        A retry is delayed, so that a short outage does not take both attempts. It is not left to
        the end, where many failures in a row would look like an outage.
        """
        if self.retried < len(self.lost):
            place = self.lost[self.retried]
            if self.asked >= place + RETRY_AFTER or not has_new or retry_at_once:
                self.retried += 1
                return place
        self.asked += has_new
        return self.asked - 1 if has_new else None


@dataclass
class _HeldOutState(RolloutQueue):
    """A rollout's place is `task * sides + side`."""

    planned: int = 0  # tasks that the budget is expected to cover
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
        state.restart()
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
        state, is_late = self._state, progress.spent >= RETRY_AT_ONCE
        while progress.reserve != 0 or progress.left:
            place = state.next_place(self._can_start(state.asked, progress), is_late)
            if place is None:
                break
            if self._needs_rollout(place):
                state.out.add(place)
                task, side = divmod(place, len(sides := self._sides()))
                return Step(SEALED, sides[side], (task,), note={"place": place})
        return None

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
