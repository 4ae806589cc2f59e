"""How much a rollout of a task would teach about the edits' values, up to a constant."""

from __future__ import annotations

from collections.abc import Mapping, Set

from evograft.search.edits.cases import Case, Shares
from evograft.search.edits.effect import Effect
from evograft.search.edits.levels import Levels

FIX_WEIGHT = 40  # the worth of learning which edit fixes a task, against learning broad effects
KNOWN_SUBSET = 1 / 3  # once the subset is known, a task's swing counts in full, not on average
# One rollout of a task that a batch of edits was written for says little about each, but several
# settle all of them. So it counts as many times as the batch has tasks, up to this.
LARGEST_BATCH = 12


def usual_information(
    task: int, case: Case, shares: Shares, edits: Mapping[int, Effect], levels: Levels
) -> float:
    """With each edit on by its usual chance."""
    fixed, local, broad = shares.start, 0.0, 0.0
    for number, effect in edits.items():
        share, chance = shares.edits[number], effect.chance
        fixed += share * chance
        p, weight, variance = _at_stake(task, effect)
        broad += variance * chance * (1 - chance)
        credit = share / (share + p * (1 - share) + 1e-12)
        local += weight * p * (1 - p) * credit * credit * (1 - credit)
    return _over_noise(case, levels, fixed, local, broad)


def information(
    task: int,
    case: Case,
    shares: Shares,
    drawn: Mapping[int, tuple[Effect, float]],
    on: Set[int],
    levels: Levels,
) -> float:
    """With just these edits on. `drawn` holds those that chance decided, each with its chance."""
    fixed = shares.start + sum([share for number, share in shares.edits.items() if number in on])
    local = broad = 0.0
    for number, (effect, chance) in drawn.items():
        p, weight, variance = _at_stake(task, effect)
        broad += variance * chance * (1 - chance)
        rest = 1 + 1e-9 - (share := shares.edits[number])
        swing = 1 - (fixed - share) / rest if number in on else fixed / rest
        swing *= share / (share + p * rest + 1e-12)
        local += weight * p * (1 - p) * swing * swing
    return _over_noise(case, levels, fixed, local * KNOWN_SUBSET, broad)


def _at_stake(task: int, effect: Effect) -> tuple[float, int, float]:
    """The doubt that this task can settle: P(the edit can fix it), its weight, and the variance of
    the broad effect, of which an edit's own task says nothing.
    """
    if task in effect.origins:
        return effect.works, min(LARGEST_BATCH, len(effect.origins)), 0.0
    return effect.general, 1, effect.variance


def _over_noise(case: Case, levels: Levels, fixed: float, local: float, broad: float) -> float:
    """A task that has been run has a known offset, so another rollout of it says more."""
    gap, level = levels.gap, levels.low + levels.gap * fixed
    variance = levels.noise + gap * gap * fixed * max(0.0, 1 - fixed) + 1e-3
    variance *= 1 + levels.shrinkage(len(case.observations), variance)
    return (FIX_WEIGHT * local * gap * gap + broad * level * level) / variance
