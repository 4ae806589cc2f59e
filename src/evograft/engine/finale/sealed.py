"""The final measurement: the start and the result on sealed tasks, paired."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from evograft.core.artifact import Artifact
from evograft.core.protocols import Salvaging, Search
from evograft.core.records import dumps, loads
from evograft.core.stats import Gain, Verdict
from evograft.core.steps import Decision, Done, Limits, Outcome, PastStep, Progress, Step, Wait
from evograft.core.text import counted, words
from evograft.engine.balance import Comparison, LabelScore, compare
from evograft.engine.budget import CAPS, OverBudget
from evograft.engine.finale import SEALED, Epilogue
from evograft.engine.plan import Shape
from evograft.engine.power import why_no_verdict
from evograft.engine.split import Split
from evograft.ledger.calls import Usage

RETRY_AFTER = 16  # places in the plan
RETRY_AT_ONCE = 0.9  # of the budget: past this, a retry that waited might not be paid for
_REFUSALS = {str(OverBudget(cap)) for cap in CAPS}
Rewards = dict[int, float | None]


@dataclass(frozen=True)
class Measurement:
    """Rewards are None if no sealed task could be measured on both sides."""

    baseline: float | None
    final: float | None
    gain: Gain | None
    verdict: Verdict
    tasks: int
    failed: int
    lost: int
    unanswered: int = 0  # tasks that scored 0 on one side for want of an answer
    labels: tuple[LabelScore, ...] = ()
    no_verdict: str | None = None


@dataclass
class _State:
    search: str = ""
    limits: Limits | None = None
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


class ThenSealed:
    """A search, followed by the measurement. Nothing sealed is ever told to the search."""

    def __init__(
        self,
        search: Search,
        start: Artifact,
        split: Split,
        shape: Shape,
        epilogue: Callable[[], Epilogue],
    ) -> None:
        self._search, self._start, self._families = search, start, split.families
        self._tasks, self._labels, self._epilogue = split.sealed, split.labels, epilogue
        self._shape, self._state = shape, _State()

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
        return dumps(_State(**{**vars(self._state), "search": self._search.state()}))

    def restore(self, state: str) -> None:
        self._state = loads(_State, state)
        self._search.restore(self._state.search)

    def awaits(self, step: Step) -> bool:
        search = self._search
        return step.operator == SEALED or not isinstance(search, Salvaging) or search.awaits(step)

    def salvage(self, state: str) -> None:
        if isinstance(self._search, Salvaging):
            self._search.salvage(json.loads(state)["search"])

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

    def ask(self, progress: Progress) -> Step | Wait | Done:
        state = self._state
        if progress.limits != state.limits:
            state.limits, state.reason = progress.limits, None
        if state.reason is None:
            if not isinstance(answer := self._search.ask(progress), Done):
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
        return Done(state.reason)

    def _next_place(self, progress: Progress) -> int | None:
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

    def _may_ask(self, place: int, progress: Progress) -> bool:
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
        invented = {tuple(words(each)) for each in self._epilogue().invented}
        tasks = self._tasks if invented else ()
        return {n for n, task in enumerate(tasks) if tuple(words(task.prompt)) in invented}

    def _sides(self) -> list[Artifact]:
        return list(dict.fromkeys([self._start, self.best()]))

    def _lacks(self, place: int) -> bool:
        task, side = divmod(place, len(sides := self._sides()))
        state = self._state
        return task not in state.practised and task not in state.rewards.get(sides[side].id, ())

    def tell(self, step: Step, outcome: Outcome) -> Sequence[Decision]:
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
                f"On {counted(measured.unanswered, 'sealed task')}, only one side ever answered. "
                "The other scores 0 there."
            )
        if measured.lost:
            lost = counted(measured.lost, "sealed call")
            notes.append(
                f"{lost} got no answer or no budget. Such tasks are left out of both sides."
            )
        if usage.failed:
            notes.append(
                f"{counted(usage.failed, 'call')} failed. A failed rollout scores 0, and "
                f"{counted(measured.failed, 'sealed task')} had one."
            )
        return notes

    def _measurement(self) -> Measurement:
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
            return Measurement(None, None, None, verdict, 0, 0, lost)
        gain = Gain(0.0, 0.0, 0.0) if unchanged else self._gain(before, after, both)
        baseline, final, _, labels = self._compare(before, after, both)
        failed = sum(any(side.get(task, 0) is None for side in answered) for task in both)
        unanswered = sum(any(task not in side for side in answered) for task in both)
        verdict = "unchanged" if unchanged else gain.verdict
        cause = why_no_verdict(self._tasks, self._families, self._labels, both)
        counts = len(both), failed, lost, unanswered
        return Measurement(
            baseline, final, gain, verdict, *counts, labels, cause if verdict == "unclear" else None
        )

    def _compare(self, before: Rewards, after: Rewards, tasks: list[int]) -> Comparison:
        rewards = {task: (before.get(task) or 0.0, after.get(task) or 0.0) for task in tasks}
        return compare(self._tasks, self._families, self._labels, rewards)

    def _with_losses(self, before: Rewards, after: Rewards) -> tuple[Rewards, Rewards]:
        """A side that gets no answer where the other does has failed, as when it always times out.

        The start has to fail twice. The result fails even if no budget was left to ask it again,
        since leaving the task out could show a gain that is not there.
        """

        def scored(side: Artifact, own: Rewards, other: Rewards, times: int) -> Rewards:
            losses = self._state.losses.get(side.id, {})
            return {task: None for task in other if losses.get(task, 0) >= times} | own

        return scored(self._start, before, after, 2), scored(self.best(), after, before, 1)

    def _gain(self, before: Rewards, after: Rewards, both: list[int]) -> Gain:
        """The interval also allows that a side failed where the budget ended on it, still at work.

        That is so only if a later task was finished. The last ones are cut off in any case.
        """

        def over(tasks: list[int]) -> Gain:
            return self._compare(before, after, tasks).gain

        def stuck(answered: Rewards, other: Rewards) -> list[int]:
            return sorted(task for task in answered.keys() - other.keys() if task < both[-1])

        gain = over(both)
        low = min(gain.low, over([*both, *stuck(before, after)]).low)
        return Gain(gain.mean, low, max(gain.high, over([*both, *stuck(after, before)]).high))
