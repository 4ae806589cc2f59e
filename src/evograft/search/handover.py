"""What a routine takes from a run's history, where it cannot replay an earlier release's turns."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from evograft.core.artifact import Artifact
from evograft.core.steps import MEASURE, Decision, PastStep
from evograft.core.task import Rollout


class Heir(Protocol):
    """The part of a `Routine` that this needs. Its standing and proposals are of a layer above."""

    standing: Any
    start: Any

    @property
    def validation(self) -> range: ...

    async def run(self, artifact: Artifact, tasks: Sequence[int]) -> list[Rollout]: ...

    def admit(self, proposal: Any, scores: Mapping[int, float]) -> None: ...

    def reject(self, proposal: Any, evidence: str, reason: str) -> None: ...


@dataclass(frozen=True)
class Handover:
    proposals: int
    best: Artifact | None
    score: float | None

    def give_to(self, heir: Heir) -> None:
        standing = heir.standing
        standing.proposals = max(standing.proposals, self.proposals)
        if self.best is not None and self.best != standing.best:
            standing.best, standing.score = self.best, self.score


def handover_of(history: Sequence[Decision]) -> Handover:
    last = next((each for each in reversed(history) if each.kind == "committed"), None)
    proposals = max((each.edit or 0 for each in history), default=0)
    return Handover(proposals, last.artifact if last else None, last.score if last else None)


@dataclass(frozen=True)
class Orphan:
    """An undecided proposal whose turn is gone, with the rewards that were paid for."""

    proposed: Decision
    artifact: Artifact | None = None
    rewards: dict[int, float] = field(default_factory=dict)

    async def judge(self, heir: Heir) -> None:
        it, artifact = self.proposed, self.artifact
        named = {"number": it.edit, "author": it.author, "summary": it.summary, "parent": it.parent}
        proposal = replace(heir.start, **named)
        if artifact is None or heir.standing.score is None or not heir.validation:
            return heir.reject(proposal, "an upgrade ended its turn", "stale")
        scores = {task: self.rewards[task] for task in heir.validation if task in self.rewards}
        rollouts = await heir.run(artifact, [n for n in heir.validation if n not in scores])
        scores |= {each.task: each.reward for each in rollouts}
        return heir.admit(replace(proposal, artifact=artifact), scores)


def orphans_of(
    past: Sequence[PastStep], live: Container[int], redone: Container[int]
) -> list[Orphan]:
    """Turns that are `live` judge their own proposals, and those that are `redone` make them anew.

    A proposal's text is that of the first artifact that its turn then ran, and had not run before.
    """
    pending: dict[int, tuple[int, Decision]] = {}
    unrun: dict[int, int] = {}  # by turn
    texts: dict[int, Artifact] = {}
    seen: set[tuple[int, str]] = set()
    rewards: dict[str, dict[int, float]] = {}
    for each in past:
        turn, artifact = each.step.note["turn"], each.step.artifact
        if each.step.operator == MEASURE:
            if (turn, artifact.id) not in seen and turn in unrun:
                texts[unrun.pop(turn)] = artifact
            seen.add((turn, artifact.id))
            for rollout in each.outcome.rollouts if each.outcome else ():
                if rollout.status != "lost":
                    rewards.setdefault(artifact.id, {})[rollout.task] = rollout.reward
        for decision in each.decisions:
            if decision.kind == "proposed" and decision.edit:
                pending[decision.edit], unrun[turn] = (turn, decision), decision.edit
            elif decision.edit:
                pending.pop(decision.edit, None)
    orphans = []
    for number, (turn, decision) in pending.items():
        if turn not in live:
            text = None if turn in redone else texts.get(number)
            orphans.append(Orphan(decision, text, rewards.get(text.id, {}) if text else {}))
    return orphans
