"""Estimates each edit's effect on every task, by regressing residuals on its random draws."""

from __future__ import annotations

from collections.abc import Mapping

from evograft.search.edits.cases import Case, Shares
from evograft.search.edits.effect import Effect, Prior
from evograft.search.edits.levels import Levels

LIKELY_FIX = 0.2  # an edit's share of a task, past which it may well be what fixes it
MODEL_ERROR = 0.03  # in a reward, even without noise: effects do not add up exactly
NARROW_MODEL_ERROR = 0.4
PRIOR_ROWS = 4


def fit_broad(
    cases: Mapping[int, Case],
    shares: Mapping[int, Shares],
    edits: Mapping[int, Effect],
    priors: Mapping[str, Prior],
    levels: Levels,
    are_narrow: bool,
) -> None:
    """Each edit in turn, on what the fixes and the other edits leave unexplained.

    Among many narrow edits, a task's fix is often mistaken. Those errors would pass for broad
    effects, and each good edit that was dropped for one would cause more.
    """
    model_error = NARROW_MODEL_ERROR if are_narrow else MODEL_ERROR
    rows = [
        (task, observation, *error)
        for task, case in cases.items()
        for observation, error in zip(
            case.observations, case.predict(levels, shares[task]), strict=True
        )
        if observation.chances
    ]
    residuals = [residual for _, _, residual, _ in rows]
    squares = sum([residual**2 / variance for _, _, residual, variance in rows])
    dispersion = (PRIOR_ROWS + squares) / (PRIOR_ROWS + len(rows))
    draws: dict[int, list[tuple[int, float, float, float]]] = {number: [] for number in edits}
    for row, (task, observation, _, variance) in enumerate(rows):
        weight, share = 1 / (variance * dispersion + model_error**2), shares[task].edits
        for number, chance in observation.chances.items():
            # A task that the edit fixes cannot tell its broad effect from the fix.
            if task not in edits[number].origins or share[number] < LIKELY_FIX:
                draw = (number in observation.on) - chance
                draws[number].append((row, observation.level, draw, weight * (1 - share[number])))
    for number, effect in edits.items():
        # Tasks are chosen to suit the draw, so draws are centred again. Otherwise an error in the
        # levels would pass for an effect, and the two would feed each other.
        total = sum([w * level * level for _, level, _, w in draws[number]]) + 1e-9
        mean = sum([w * level * level * draw for _, level, draw, w in draws[number]]) / total
        slopes = [(row, level * (draw - mean), w) for row, level, draw, w in draws[number]]
        curvature = sum([slope * slope * w for _, slope, w in slopes])
        score = sum([residuals[row] * slope * w for row, slope, w in slopes])
        before = effect.shift
        effect.fit_broad(priors[effect.author], score + before * curvature, curvature, levels)
        for row, slope, _ in slopes:
            residuals[row] -= (effect.shift - before) * slope
