"""What each edit is worth: one Bayesian model, fitted again and again to the recent rollouts.

E[reward] = (low + (high - low) * [the task's fix is on]) * (1 + broad effects) + task's offset

A task has at most one fix: the start or one edit. An edit may *generalise*, and so fix tasks that
it was not written for. It also has a *broad* effect on every task. `docs/measurement.md` gives the
reasoning.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from statistics import fmean

from evograft.core.steps import EXAMPLE
from evograft.search.edits.inference import LIKELY_FIX, FixAttributionModel, fit_additive, fit_broad
from evograft.search.edits.posterior import (
    REACHES,
    EditPosterior,
    FixProbabilities,
    OperatorPrior,
    RewardLevels,
    RolloutObservation,
    TaskPosterior,
)

PANEL = 300  # tasks whose rollouts are kept, so that a fit's cost does not grow with the data
UNSEEN = 64  # more tasks, with no rollout yet, that policies may choose from
KEPT = 4_000  # rollouts, of which each task has an equal share
FIRST_SEEN = 40  # rewards kept of tasks' first rollouts, for the start and for the edits
FIT_EVERY = 8  # rollouts, at least
FIT_WORK = 4  # ... and the square root of a fit's work over this, so that late fits stay cheap
CONFLICT = 0.25  # an edit that fixes tasks and does this much harm may be undoing another
PENALTY = 0.004  # what an edit has to earn: a longer prompt costs money and distracts
PENALTY_DOUBLES_AT = 2_000  # characters, so that the shorter of two equal edits wins
PENALTY_SHARE = 0.25  # of a usual gain, at most, where there are many causes
MANY_EDITS = 40
SURVIVING = 0.6  # of the edits that were ever added
NARROW, CLEAR_GAP = 0.12, 0.55  # a usual edit's odds of fixing a task, and what that adds to it
# A batch holds all the failures of a rare kind that have been seen, and with few tasks or failures
# there may be only one. No other task could show that such an edit generalises, so each of its
# own stands for a few.
FEW_TASKS, FEW_FAILURES, TASKS_PER_OWN = 20, 8, 3.5

FIX_WEIGHT = 40  # the worth of learning which edit fixes a task, against learning broad effects
KNOWN_SUBSET = 1 / 3  # once the subset is known, a task's swing counts in full, not on average
# One rollout of a task that a batch of edits was written for says little about each, but several
# settle all of them. So it counts as many times as the batch has tasks, up to this.
LARGEST_BATCH = 12


@dataclass
class EditEffectModel:
    tasks: int
    edits: dict[int, EditPosterior] = field(default_factory=dict)
    priors: dict[str, OperatorPrior] = field(default_factory=dict)  # by operator
    panel: dict[int, TaskPosterior] = field(default_factory=dict)
    levels: RewardLevels = field(default_factory=RewardLevels)
    fixes: FixAttributionModel = field(default_factory=FixAttributionModel)
    added: int = 0  # edits so far
    untried: int = 0  # those of them that were dropped before any trial
    enrolled: int = 0
    count: int = 0  # rollouts so far
    due: int = 0  # the count at which to fit again
    opening: list[float] = field(default_factory=list)  # the start's reward on tasks first seen
    fresh: list[float] = field(default_factory=list)  # the latest rewards of edits on such tasks
    unsolved: float = 1.0  # the share of tasks that nothing fixes
    usual: float = 0.0  # the sum of the broad effects that a usual rollout had on
    wants_pairs: bool = False  # rather than the trials that the model expects most from
    mean: float = 0.5  # the reward of a usual trial

    def __post_init__(self) -> None:
        if not self.panel:
            for _ in range(min(self.tasks, UNSEEN)):
                self._enrol()

    @property
    def are_narrow(self) -> bool:
        """Whether edits fix tasks outright, but each so few that trials can hardly show it.

        Edits also look narrow where most of them fail their screen, and so fix nothing.
        """
        is_narrow = self.fixes.odds < NARROW or len(self.edits) > MANY_EDITS
        pass_screens = self.untried < (1 - SURVIVING) * self.added
        return is_narrow and pass_screens and self.levels.gap > CLEAR_GAP

    @property
    def has_many_causes(self) -> bool:
        """Whether narrow edits mostly survive their trials, so that more of them are likely to."""
        return self.are_narrow and len(self.edits) > SURVIVING * self.added

    def add(self, edit: int, author: str, tasks: Sequence[int], size: int) -> None:
        prior, effect = (
            self.priors.setdefault(author, OperatorPrior.of(author)),
            EditPosterior(author, size),
        )
        cases = {task: self.panel.get(task) or TaskPosterior() for task in tasks}
        self.fixes.introduce(effect, prior, cases, self.edits)
        effect.fit_broad(prior, 0.0, 0.0, self.levels)
        self.edits[edit], self.added = effect, self.added + 1
        self._appraise_edits([edit])
        for task in cases.keys() & self.panel.keys():
            self._appraise_task(task)

    def remove(self, edit: int) -> set[int]:
        """Returns the tasks that it may have fixed. Their rollouts with it on are forgotten."""
        likely = (task for task, case in self.panel.items() if case.edits.get(edit, 1) > 2)
        shares = {task: self._shares(task) for task in likely}
        fixed = {
            t for t, each in shares.items() if each.edits[edit] > LIKELY_FIX * (1 - each.start)
        }
        effect = self.edits.pop(edit)
        self.priors[effect.author].absorb(effect)
        self.untried += not effect.trials
        for task, case in self.panel.items():
            if task in fixed:
                case.observations = [
                    observation for observation in case.observations if edit not in observation.on
                ]
            for observation in case.observations:
                if edit in observation.on:
                    observation.on, observation.dropped = (
                        observation.on - {edit},
                        observation.dropped + effect.shift,
                    )
                observation.chances.pop(edit, None)
            case.edits.pop(edit, None)
        for task in fixed:
            self.panel[task].weigh(self.levels)
            self._appraise_task(task)
        return fixed

    def observe(self, task: int, on: Set[int], chances: Mapping[int, float], reward: float) -> None:
        """`chances` holds the edits that were drawn. Only they learn of broad effects."""
        case = self.panel.pop(task, None) or TaskPosterior()
        self.panel[task] = case  # the panel stays in order of use
        drawn = {edit: chance for edit, chance in chances.items() if edit in self.edits}
        observation = RolloutObservation(
            frozenset(on & self.edits.keys()), drawn, reward, self.mean
        )
        observation.shift = (
            math.fsum(self.edits[edit].shift for edit in observation.on) - self.usual
        )
        case.observations = [*case.observations, observation][-KEPT // min(self.tasks, PANEL) :]
        if not case.seen:
            case.seen, side = True, self.fresh if on else self.opening
            side[:] = [*side, reward][-FIRST_SEEN:]
            self._enrol()
        for edit in drawn:
            if task not in (effect := self.edits[edit]).origins:
                arm = effect.on if edit in on else effect.off
                arm.count, arm.total = arm.count + 1, arm.total + reward
            effect.trials, effect.trials_on = effect.trials + 1, effect.trials_on + (edit in on)
        self.count += 1
        case.weigh(self.levels)
        self._appraise_task(task)

    def _enrol(self) -> None:
        """Each task that gets its first rollout makes way for another that has had none."""
        if len(self.panel) < self.tasks:
            while (task := self.enrolled % self.tasks) in self.panel:
                self.enrolled += 1
            self.enrolled += 1
            self.panel[task] = TaskPosterior()
            self._appraise_task(task)
        if len(self.panel) > PANEL + UNSEEN:
            del self.panel[next(task for task, case in self.panel.items() if case.seen)]

    def fit(self) -> None:
        """One pass of coordinate ascent over every unknown, from where the last pass left them."""
        seen = {task: case for task, case in self.panel.items() if case.observations}
        observations = [observation for case in seen.values() for observation in case.observations]
        self.due = self.count + max(
            FIT_EVERY, math.isqrt(len(observations) * len(self.edits)) // FIT_WORK
        )
        if not seen:
            return
        self._centre(observations)
        sums = {task: case.weigh(self.levels) for task, case in seen.items()}
        self.fixes.fit(seen, self.edits, self.priors)
        shares = {task: self._shares(task) for task in seen}
        self._fit_broad(seen, shares)
        self.levels.refit([case.moments(sums[task], shares[task]) for task, case in seen.items()])
        # Without the cap, the start would be credited with what the edits fix.
        opening = (sum(self.opening) + 1) / (len(self.opening) + 2)
        most = min(0.95, max(0.03, 0.05 + (opening - self.levels.low) / self.levels.gap))
        easy = (sum([each.start for each in shares.values()]) + 0.2) / (len(seen) + 1)
        self.fixes.easy = min(most, easy)
        for author, prior in self.priors.items():
            prior.refit([effect for effect in self.edits.values() if effect.author == author])
        conflict = any(e.shift < -CONFLICT and e.general > 0.9 for e in self.edits.values())
        self.wants_pairs = self.levels.is_additive or conflict
        self._appraise_edits(self.edits)
        self._appraise_tasks(shares)

    def _centre(self, observations: Sequence[RolloutObservation]) -> None:
        """Broad effects count from the usual rollout, so that they leave the levels alone."""
        shift = {number: effect.shift for number, effect in self.edits.items()}.__getitem__
        sums = [
            observation.dropped + math.fsum(map(shift, observation.on))
            for observation in observations
        ]
        self.usual = sum(sums) / len(sums)
        for observation, total in zip(observations, sums, strict=True):
            observation.shift = total - self.usual

    def _fit_broad(
        self, seen: Mapping[int, TaskPosterior], shares: Mapping[int, FixProbabilities]
    ) -> None:
        graded = any(
            0 < observation.reward < 1
            for case in seen.values()
            for observation in case.observations
        )
        if additive := fit_additive(seen, self.edits, max(self.mean, 0.05)) if graded else None:
            self.levels.compare(additive.noise)
        if not (additive and self.levels.is_additive):
            return fit_broad(seen, shares, self.edits, self.priors, self.levels, self.are_narrow)
        for task, case in seen.items():
            case.predict(self.levels, shares[task])
        for number, effect in self.edits.items():
            effect.fit_broad(self.priors[effect.author], *additive.edits[number], self.levels)
        return None

    def _appraise_edits(self, numbers: Iterable[int]) -> None:
        levels, edits, fixes = self.levels, self.edits.values(), self.fixes
        total, room = 1 + sum([each.odds for each in edits]), levels.gap * (1 - fixes.easy)
        present = sum([each.odds * each.chance for each in edits])
        self.mean = levels.low + levels.gap * fixes.easy + room * present / total
        usual = room * (1 - 1 / total) / max(1.0, sum([each.general for each in edits]))
        penalty = min(PENALTY, PENALTY_SHARE * usual) if self.are_narrow else PENALTY
        seen = min(self.tasks, max(FEW_TASKS, sum([case.seen for case in self.panel.values()])))
        for number in numbers:
            effect, own = self.edits[number], 0.0
            is_rare = self.tasks * (1 - fixes.easy) < FEW_FAILURES and effect.author != EXAMPLE
            if len(effect.origins) > 1 or self.tasks < FEW_TASKS or is_rare:
                tasks = (task for task in effect.origins if task in self.panel)
                own = sum(self._shares(task).edits[number] for task in tasks)
                own *= TASKS_PER_OWN * levels.gap / seen / max(0.05, effect.works)
            rest = (total - effect.odds) / fixes.odds
            gains = [0.0, *(max(own, room * reach / (rest + reach)) for reach in REACHES[1:])]
            if levels.is_additive and self.tasks >= FEW_TASKS:  # its broad effect holds them
                gains = [0.0] * len(gains)
            length = 1 + max(effect.size, 0) / PENALTY_DOUBLES_AT
            effect.appraise(max(self.mean, 0.05), gains, penalty * length)
            if self.wants_pairs:  # a trial then tells as much whatever it scores
                effect.chance = 0.5

    def _appraise_tasks(self, shares: Mapping[int, FixProbabilities]) -> None:
        """`shares` are those of the tasks with rollouts. The others are all alike."""
        for task in shares:
            self._appraise_task(task, shares[task])
        unsolved = [self.panel[task].unsolved for task in shares]
        if others := [task for task in self.panel if task not in shares]:
            first = self._appraise_task(others[0])
            for case in map(self.panel.__getitem__, others):
                case.unsolved, case.interest = first.unsolved, first.interest
            unsolved += [first.unsolved] * min(len(others), 8)
        self.unsolved = sum(unsolved) / len(unsolved)

    def _appraise_task(self, task: int, known: FixProbabilities | None = None) -> TaskPosterior:
        case, shares = self.panel[task], known or self._shares(task)
        sound = [shares.edits[n] * (1 - each.harm**2) for n, each in self.edits.items()]
        case.unsolved = 1 - shares.start - sum(sound)  # a mere suspicion of harm costs little
        case.interest = usual_information(task, case, shares, self.edits, self.levels) + 1e-4
        if self.wants_pairs:  # only a difference from another rollout tells anything
            case.interest = 1.0 if case.observations else 0.01
        return case

    def _shares(self, task: int) -> FixProbabilities:
        return self.fixes.shares(task, self.panel[task], self.edits)

    def differences(self, head: Set[int]) -> dict[int, list[float]]:
        """For each of these edits, what it adds to each task that was run with all the others on.

        That owes nothing to the model, which has no term for edits that work against each other.
        """
        found: dict[int, list[float]] = {}
        for case in self.panel.values():
            rewards: dict[int | None, list[float]] = {}
            for observation in case.observations:
                if len(off := head - observation.on) <= 1:
                    rewards.setdefault(min(off, default=None), []).append(observation.reward)
            for edit, without in rewards.items():
                if edit is not None and None in rewards:
                    found.setdefault(edit, []).append(fmean(rewards[None]) - fmean(without))
        return found

    def insight(self, task: int, on: Set[int], chances: Mapping[int, float]) -> float:
        """How much a rollout of this task would teach, with just these edits on."""
        if self.wants_pairs:
            return self.panel[task].interest * all(
                v.on != on for v in self.panel[task].observations
            )
        drawn = {n: (self.edits[n], chance) for n, chance in chances.items() if n in self.edits}
        return information(task, self.panel[task], self._shares(task), drawn, on, self.levels)


def usual_information(
    task: int,
    case: TaskPosterior,
    shares: FixProbabilities,
    edits: Mapping[int, EditPosterior],
    levels: RewardLevels,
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
    case: TaskPosterior,
    shares: FixProbabilities,
    drawn: Mapping[int, tuple[EditPosterior, float]],
    on: Set[int],
    levels: RewardLevels,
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


def _at_stake(task: int, effect: EditPosterior) -> tuple[float, int, float]:
    """The doubt that this task can settle: P(the edit can fix it), its weight, and the variance of
    the broad effect, of which an edit's own task says nothing.
    """
    if task in effect.origins:
        return effect.works, min(LARGEST_BATCH, len(effect.origins)), 0.0
    return effect.general, 1, effect.variance


def _over_noise(
    case: TaskPosterior, levels: RewardLevels, fixed: float, local: float, broad: float
) -> float:
    """A task that has been run has a known offset, so another rollout of it says more."""
    gap, level = levels.gap, levels.low + levels.gap * fixed
    variance = levels.noise + gap * gap * fixed * max(0.0, 1 - fixed) + 1e-3
    variance *= 1 + levels.shrinkage(len(case.observations), variance)
    return (FIX_WEIGHT * local * gap * gap + broad * level * level) / variance
