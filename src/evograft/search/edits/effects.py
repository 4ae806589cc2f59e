"""Estimates each edit's effect with one Bayesian model, refitted to the recent rollouts.

    E[reward] = (low + (high - low) * [the task's fix is on]) * (1 + broad effects) + task's offset

A task's *fix* is what solves it: the start, one edit, or nothing. An edit *generalises* if it
fixes tasks other than its *source tasks*, which it was written for. It also has a *broad effect*,
which scales the reward of every task. `docs/reference/measurement.md` gives the reasoning.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from statistics import fmean

from evograft.core.steps import EXAMPLE
from evograft.search.edits.inference import (
    LIKELY_FIX,
    FixAttributionModel,
    Tasks,
    fit_additive,
    fit_broad_effects,
)
from evograft.search.edits.posterior import (
    MIN_LEVEL,
    ODDS_MULTIPLIERS,
    EarlierEvidence,
    EditPosterior,
    FixProbabilities,
    OperatorPrior,
    RewardLevels,
    RolloutObservation,
    TaskPosterior,
)

SUBSAMPLE_SIZE = 300  # tasks whose rollouts are kept, so that a fit's cost is bounded
UNSEEN_TASKS = 64  # further tasks, with no rollout yet, that policies may choose from
MAX_ROLLOUTS = 4_000  # that are kept, shared equally among the tasks
MAX_FIRST_REWARDS = 40  # that are kept of tasks' first rollouts, with edits and without
MIN_FIT_INTERVAL = 8  # rollouts
FIT_INTERVAL_DIVISOR = 4  # the interval is sqrt(rollouts * edits) over this, to bound late fits
INTERACTION_HARM = 0.25  # an edit that fixes tasks and does this much harm may be undoing another
LENGTH_PENALTY = 0.004  # the gain that an edit must exceed: a longer prompt costs and distracts
PENALTY_DOUBLES_AT = 2_000  # characters, so that the shorter of two equal edits wins
MAX_PENALTY_SHARE = 0.25  # of a typical edit's gain, if edits are narrow
MANY_EDITS = 40
SURVIVAL_RATE = 0.6  # a share of all the edits that were ever added
NARROW_ODDS, NARROW_MIN_GAP = 0.12, 0.55  # a typical edit's odds of fixing a task, and its gain
# A minibatch holds all the known failures of a rare kind, and with few tasks or failures there may
# be only one. No other task could show that such an edit generalises, so each source task that it
# fixes counts as several tasks.
FEW_TASKS, FEW_FAILURES, SOURCE_TASK_WEIGHT = 20, 8, 3.5

FIX_INFORMATION_WEIGHT = 40  # the value of learning a task's fix, relative to broad effects
KNOWN_SUBSET_WEIGHT = 1 / 3  # offsets that a known subset's information is not an average
# One rollout of a source task says little about each edit of a reply, but several decide them
# all. So it counts once for each task of the minibatch, up to this.
MAX_MINIBATCH_WEIGHT = 12


@dataclass
class EditEffectModel:
    """Holds the posterior of every live edit and of a subsample of the tasks, and refits them."""

    tasks: int
    edits: dict[int, EditPosterior] = field(default_factory=dict)
    priors: dict[str, OperatorPrior] = field(default_factory=dict)  # by operator
    panel: dict[int, TaskPosterior] = field(default_factory=dict)  # the subsample, oldest use first
    levels: RewardLevels = field(default_factory=RewardLevels)
    fixes: FixAttributionModel = field(default_factory=FixAttributionModel)
    added: int = 0  # edits so far
    untried: int = 0  # those of them that were removed before any trial
    enrolled: int = 0  # the next task to join the subsample
    count: int = 0  # rollouts so far
    due: int = 0  # the count at which to fit again
    opening: list[float] = field(default_factory=list)  # tasks' first rewards, with no edit on
    fresh: list[float] = field(default_factory=list)  # and with some edit on
    unsolved: float = 1.0  # the share of tasks that nothing fixes
    usual: float = 0.0  # the mean over the rollouts of their summed broad effects
    wants_pairs: bool = False  # paired rollouts are chosen, not the most informative ones
    mean: float = 0.5  # the expected reward of a trial

    def __post_init__(self) -> None:
        if not self.panel:
            for _ in range(min(self.tasks, UNSEEN_TASKS)):
                self._add_unseen_task()

    @property
    def are_narrow(self) -> bool:
        """Whether edits fix tasks outright, but each so few that trials can hardly show it.

        Edits would also look narrow if most failed screening, so that case is excluded.
        """
        is_narrow = self.fixes.odds < NARROW_ODDS or len(self.edits) > MANY_EDITS
        pass_screening = self.untried < (1 - SURVIVAL_RATE) * self.added
        return is_narrow and pass_screening and self.levels.gap > NARROW_MIN_GAP

    @property
    def has_many_causes(self) -> bool:
        """Whether narrow edits mostly survive their trials, so that further ones probably will."""
        return self.are_narrow and len(self.edits) > SURVIVAL_RATE * self.added

    def add(self, number: int, author: str, tasks: Sequence[int], size: int) -> None:
        prior = self.priors.setdefault(author, OperatorPrior.initial(author))
        edit = EditPosterior(author, size)
        sources = {index: self.panel.get(index) or TaskPosterior() for index in tasks}
        self.fixes.add_edit(edit, prior, sources, self.edits)
        edit.fit_broad(prior, 0.0, 0.0, self.levels)
        self.edits[number] = edit
        self.added += 1
        self._update_edit_values([number])
        for index in sources.keys() & self.panel.keys():
            self._update_task(index)

    def inherit(self, number: int, evidence: EarlierEvidence | None) -> None:
        """Mark a new edit as an earlier run's, and take what was learned there as its prior."""
        edit = self.edits[number]
        edit.is_inherited, edit.earlier, prior = True, evidence, self.priors[edit.author]
        edit.fit_kinds(prior, self.fixes.odds, [0.0] * len(ODDS_MULTIPLIERS))
        edit.fit_broad(prior, 0.0, 0.0, self.levels)
        self._update_edit_values([number])

    def remove(self, number: int) -> set[int]:
        """Remove an edit, and return the tasks that it may have fixed.

        Those tasks' rollouts with the edit on are discarded.
        """
        likely = (index for index, task in self.panel.items() if task.edits.get(number, 1) > 2)
        fixes = {index: self._fix_probabilities(index) for index in likely}
        fixed = {i for i, fix in fixes.items() if fix.edits[number] > LIKELY_FIX * (1 - fix.start)}
        edit = self.edits.pop(number)
        self.priors[edit.author].count_removed(edit)
        self.untried += not edit.trials
        for index, task in self.panel.items():
            if index in fixed:
                task.observations = [each for each in task.observations if number not in each.on]
            for observation in task.observations:
                if number in observation.on:
                    observation.on -= {number}
                    observation.dropped += edit.shift
                observation.chances.pop(number, None)
            task.edits.pop(number, None)
        for index in fixed:
            self.panel[index].update_likelihoods(self.levels)
            self._update_task(index)
        return fixed

    def observe(
        self, index: int, on: Set[int], chances: Mapping[int, float], reward: float
    ) -> None:
        """Record a rollout. Only the randomised edits, in `chances`, learn of broad effects."""
        task = self.panel.pop(index, None) or TaskPosterior()
        self.panel[index] = task
        drawn = {number: p for number, p in chances.items() if number in self.edits}
        live = frozenset(on & self.edits.keys())
        shift = math.fsum(self.edits[number].shift for number in live) - self.usual
        task.observations.append(RolloutObservation(live, drawn, reward, self.mean, shift))
        del task.observations[: -MAX_ROLLOUTS // min(self.tasks, SUBSAMPLE_SIZE)]
        if not task.seen:
            task.seen = True
            first_rewards = self.fresh if on else self.opening
            first_rewards[:] = [*first_rewards, reward][-MAX_FIRST_REWARDS:]
            self._add_unseen_task()
        for number in drawn:
            if index not in (edit := self.edits[number]).origins:
                arm = edit.on if number in on else edit.off
                arm.count, arm.total = arm.count + 1, arm.total + reward
            edit.trials, edit.trials_on = edit.trials + 1, edit.trials_on + (number in on)
        self.count += 1
        task.update_likelihoods(self.levels)
        self._update_task(index)

    def _add_unseen_task(self) -> None:
        """Add a task to the subsample and, if that is full, evict the least recently run one."""
        if len(self.panel) < self.tasks:
            while (index := self.enrolled % self.tasks) in self.panel:
                self.enrolled += 1
            self.enrolled += 1
            self.panel[index] = TaskPosterior()
            self._update_task(index)
        if len(self.panel) > SUBSAMPLE_SIZE + UNSEEN_TASKS:
            del self.panel[next(index for index, task in self.panel.items() if task.seen)]

    def fit(self) -> None:
        """Run one pass of coordinate ascent over every parameter, from its present value."""
        seen = {index: task for index, task in self.panel.items() if task.observations}
        observations = [each for task in seen.values() for each in task.observations]
        interval = math.isqrt(len(observations) * len(self.edits)) // FIT_INTERVAL_DIVISOR
        self.due = self.count + max(MIN_FIT_INTERVAL, interval)
        if not seen:
            return
        self._centre_shifts(observations)
        sums = {index: task.update_likelihoods(self.levels) for index, task in seen.items()}
        self.fixes.fit(seen, self.edits, self.priors)
        fixes = {index: self._fix_probabilities(index) for index in seen}
        self._fit_broad(seen, fixes, is_graded=any(0 < each.reward < 1 for each in observations))
        self.levels.refit([task.moments(sums[i], fixes[i]) for i, task in seen.items()])
        # Without the cap, the start would be credited with what the edits fix.
        baseline = (sum(self.opening) + 1) / (len(self.opening) + 2)
        cap = min(0.95, max(0.03, 0.05 + (baseline - self.levels.low) / self.levels.gap))
        easy = (sum([each.start for each in fixes.values()]) + 0.2) / (len(seen) + 1)
        # With inherited edits, a rollout seldom has none on, so there may be no baseline.
        self.fixes.easy = min(cap if self.opening else 0.95, easy)
        for author, prior in self.priors.items():
            prior.refit([edit for edit in self.edits.values() if edit.author == author])
        interact = any(e.shift < -INTERACTION_HARM and e.general > 0.9 for e in self.edits.values())
        self.wants_pairs = self.levels.is_additive or interact
        self._update_edit_values(self.edits)
        self._update_tasks(fixes)

    def _centre_shifts(self, observations: Sequence[RolloutObservation]) -> None:
        """Measure broad effects from their mean, so that they do not move the reward levels."""
        shift = {number: edit.shift for number, edit in self.edits.items()}.__getitem__
        sums = [each.dropped + math.fsum(map(shift, each.on)) for each in observations]
        self.usual = sum(sums) / len(sums)
        for observation, total in zip(observations, sums, strict=True):
            observation.shift = total - self.usual

    def _fit_broad(
        self, seen: Tasks, fixes: Mapping[int, FixProbabilities], is_graded: bool
    ) -> None:
        additive = fit_additive(seen, self.edits, max(self.mean, MIN_LEVEL)) if is_graded else None
        if additive:
            self.levels.select_model(additive.noise)
        if additive and self.levels.is_additive:
            for index, task in seen.items():
                task.predict(self.levels, fixes[index])
            for number, edit in self.edits.items():
                edit.fit_broad(self.priors[edit.author], *additive.edits[number], self.levels)
        else:
            fit_broad_effects(seen, fixes, self.edits, self.priors, self.levels, self.are_narrow)

    def _update_edit_values(self, numbers: Iterable[int]) -> None:
        levels, edits, fixes = self.levels, self.edits.values(), self.fixes
        total, headroom = 1 + sum([each.odds for each in edits]), levels.gap * (1 - fixes.easy)
        included = sum([each.odds * each.chance for each in edits])
        self.mean = levels.low + levels.gap * fixes.easy + headroom * included / total
        typical_gain = headroom * (1 - 1 / total) / max(1.0, sum([each.general for each in edits]))
        penalty = LENGTH_PENALTY
        if self.are_narrow:
            penalty = min(penalty, MAX_PENALTY_SHARE * typical_gain)
        seen = min(self.tasks, max(FEW_TASKS, sum([task.seen for task in self.panel.values()])))
        for number in numbers:
            edit, own = self.edits[number], 0.0
            is_rare = self.tasks * (1 - fixes.easy) < FEW_FAILURES and edit.author != EXAMPLE
            if len(edit.origins) > 1 or self.tasks < FEW_TASKS or is_rare:
                sources = (index for index in edit.origins if index in self.panel)
                own = sum(self._fix_probabilities(index).edits[number] for index in sources)
                own *= SOURCE_TASK_WEIGHT * levels.gap / seen / max(0.05, edit.works)
            rest = (total - edit.odds) / fixes.odds
            gains = [0.0, *(max(own, headroom * m / (rest + m)) for m in ODDS_MULTIPLIERS[1:])]
            if levels.is_additive and self.tasks >= FEW_TASKS:  # the broad effect includes them
                gains = [0.0] * len(gains)
            length = 1 + max(edit.size, 0) / PENALTY_DOUBLES_AT
            edit.update_value(max(self.mean, MIN_LEVEL), gains, penalty * length)
            if self.wants_pairs:  # a trial is then equally informative whatever it scores
                edit.chance = 0.5

    def _update_tasks(self, fixes: Mapping[int, FixProbabilities]) -> None:
        """Update every task. Those not in `fixes` have no rollouts, so they share one result."""
        unsolved = [self._update_task(index, fix).unsolved for index, fix in fixes.items()]
        if others := [index for index in self.panel if index not in fixes]:
            first = self._update_task(others[0])
            for task in map(self.panel.__getitem__, others):
                task.unsolved, task.interest = first.unsolved, first.interest
            unsolved += [first.unsolved] * min(len(others), 8)
        self.unsolved = sum(unsolved) / len(unsolved)

    def _update_task(self, index: int, known: FixProbabilities | None = None) -> TaskPosterior:
        task, fix = self.panel[index], known or self._fix_probabilities(index)
        # P(harm) is squared, so that a small one costs little.
        harmless = [fix.edits[n] * (1 - each.harm**2) for n, each in self.edits.items()]
        task.unsolved = 1 - fix.start - sum(harmless)
        if self.wants_pairs:  # only a difference from another rollout is informative
            task.interest = 1.0 if task.observations else 0.01
        else:
            task.interest = self._average_information(index, fix) + 1e-4
        return task

    def _fix_probabilities(self, index: int) -> FixProbabilities:
        return self.fixes.probabilities(index, self.panel[index], self.edits)

    def paired_differences(self, head: Set[int]) -> dict[int, list[float]]:
        """Return what each edit of `head` adds on each task that ran with all the others on.

        This does not use the model, which has no term for interactions between edits.
        """
        differences: dict[int, list[float]] = {}
        for task in self.panel.values():
            rewards: dict[int | None, list[float]] = {}  # by the one edit that was off, if any
            for observation in task.observations:
                if len(off := head - observation.on) <= 1:
                    rewards.setdefault(min(off, default=None), []).append(observation.reward)
            for number, without in rewards.items():
                if number is not None and None in rewards:
                    differences.setdefault(number, []).append(fmean(rewards[None]) - fmean(without))
        return differences

    def within_task_differences(self, number: int) -> list[float]:
        """Return what an edit adds on each task that had trials with it and without it."""
        differences = []
        for task in self.panel.values():
            trials = [each for each in task.observations if number in each.chances]
            on = [each.reward for each in trials if number in each.on]
            off = [each.reward for each in trials if number not in each.on]
            if on and off:
                differences.append(fmean(on) - fmean(off))
        return differences

    def information(self, index: int, on: Set[int], chances: Mapping[int, float]) -> float:
        """Return the expected information, up to a constant, from running a task with `on`."""
        task = self.panel[index]
        if self.wants_pairs:
            return task.interest * all(each.on != on for each in task.observations)
        fix = self._fix_probabilities(index)
        fixed = fix.start + sum([p for number, p in fix.edits.items() if number in on])
        about_fix = about_broad = 0.0
        for number, inclusion in chances.items():
            if number in self.edits:
                p, weight, variance = _uncertainty(index, self.edits[number])
                about_broad += variance * inclusion * (1 - inclusion)
                rest = 1 + 1e-9 - (p_fix := fix.edits[number])
                change = 1 - (fixed - p_fix) / rest if number in on else fixed / rest
                change *= p_fix / (p_fix + p * rest + 1e-12)
                about_fix += weight * p * (1 - p) * change * change
        return self._signal_to_noise(task, fixed, about_fix * KNOWN_SUBSET_WEIGHT, about_broad)

    def _average_information(self, index: int, fix: FixProbabilities) -> float:
        """Return `information` for a subset that is yet to be drawn."""
        fixed, about_fix, about_broad = fix.start, 0.0, 0.0
        for number, edit in self.edits.items():
            p_fix, inclusion = fix.edits[number], edit.chance
            fixed += p_fix * inclusion
            p, weight, variance = _uncertainty(index, edit)
            about_broad += variance * inclusion * (1 - inclusion)
            credit = p_fix / (p_fix + p * (1 - p_fix) + 1e-12)
            about_fix += weight * p * (1 - p) * credit * credit * (1 - credit)
        return self._signal_to_noise(self.panel[index], fixed, about_fix, about_broad)

    def _signal_to_noise(
        self, task: TaskPosterior, fixed: float, about_fix: float, about_broad: float
    ) -> float:
        """Divide by the reward's variance, which is lower once the task's offset is known."""
        levels = self.levels
        gap, level = levels.gap, levels.low + levels.gap * fixed
        variance = levels.noise + gap * gap * fixed * max(0.0, 1 - fixed) + 1e-3
        variance *= 1 + levels.shrinkage(len(task.observations), variance)
        signal = FIX_INFORMATION_WEIGHT * about_fix * gap * gap + about_broad * level * level
        return signal / variance


def _uncertainty(index: int, edit: EditPosterior) -> tuple[float, int, float]:
    """Return P(the edit can fix this task), the task's weight, and the broad effect's variance.

    The variance is 0 for a source task, whose rollouts cannot reduce it.
    """
    if index in edit.origins:
        return edit.works, min(MAX_MINIBATCH_WEIGHT, len(edit.origins)), 0.0
    return edit.general, 1, edit.variance
