"""The default acceptance policy, which runs each trial with a random subset of the edits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from evograft.core.errors import check_number
from evograft.core.steps import EXAMPLE, REFLECT, TIDY, Wait
from evograft.core.task import Rollout
from evograft.core.text import format_count
from evograft.search.edits.board import Board, Edit, Ruling, Trial

MAX_SETTING = 1_000

# Accepting and dropping edits.
CONFIDENCE = 0.9  # commit an edit once P(net gain) exceeds this
DROP_SDS, DROP_PENALTIES = 0.5, 1.5  # drop it if net gain + 0.5 SD is below 1.5 length penalties
MIN_TRIALS = 4  # with an edit on, and with it off, before it can be dropped as useless
MAX_TRIALS = 2_000  # after which its present estimate decides
RARE_GAIN, RARE_HARM = 0.02, 0.4  # a gain that is worth keeping a rule for, at this P(harm)
# Keep an earlier run's edit above these P(net gain), or if tasks do better with it by this z-score.
OLD_EDIT_EARLY, OLD_EDIT_FINAL, OLD_EDIT_Z = 0.2, 0.35, 1.5
REVERT_Z = 2.5  # revert an edit if `dev` does better without it by this many standard errors
TIDY_TOLERANCE = 0.01  # the largest estimated loss with which a tidy edit is kept

# Choosing trials.
EXCLUSIVE_INCLUSION = 0.6  # only one of conflicting edits can be on, and near 0.5 informs most
IN_FLIGHT_DISCOUNT = 0.2  # lowers an edit's priority, for each of its trials in flight
ROLLOUTS_PER_EXCLUSIVE = 4  # in flight: more would end after the conflict is decided
MAX_UNSCREENED = 64  # edits written before any can be tried: more would swamp the trials
REPEAT_DISCOUNT = 0.2  # lowers a task's weight for each rollout: a repeat may give the same answer

# Dividing the steps between trials and minibatch rollouts, which collect failures for new edits.
MAX_TRIAL_LEAD = 0.04  # of all steps: how far trials may exceed their share during a reflection
MAX_MINIBATCH_LEAD = 30  # rollouts over their share, which trials make up before the next ones
SHARE_PER_UNSOLVED = 1.3  # the minibatch share, as a multiple of the share of unsolved tasks
FULL_GAP = 0.7  # if a fix adds less than this, an unsolved task counts for less
BROAD_WEIGHT = 0.2  # the value of seeking broad effects, relative to fixes
BROAD_STEPS = 16_000  # needed to tell small broad effects apart, for each unit of noise
ADDITIVE_WEIGHT, MAX_ADDITIVE_HEADROOM = 3, 0.25
PROPOSE_YIELD = 0.7  # the value of a failure to a plain `propose`, unless edits are narrow
YIELD_PER_EDIT = 0.5  # and to a reflector, for each edit in its typical reply
EXAMPLE_EDITS = 4  # the edits that a minibatch of worked examples counts as
EARLY_YIELD, EARLY_STEPS = 5, 100  # a reflector gets more at first: an early edit is in more trials
HALVING_MISSES = 10  # this many misses in a row halve the share
MAX_STEPS_PER_PROPOSAL = 25  # in a run that is limited by `rounds`
EXCLUSIVE_LOAD = 5  # an exclusive edit shares no trials, so it fills this many places in the pool
POOL_TRIALS = 600  # after this many, a pending edit no longer counts against the pool
MANY_CAUSES_POOL_TRIALS = 12
LOW_NOISE = 0.02  # a variance
PASS_STREAK = 25  # after this many passes in a row, every step checks whether the run can stop
KEPT_IN_DOUBT = "Its trials ended before they were conclusive, and keeping it is the better bet."


@dataclass(frozen=True)
class Pooled:
    """The default acceptance policy. Every trial is evidence about all the pending edits.

    `pool` caps the pending edits. Each random subset of them is run on `reuse` tasks, which suits
    servers that cache prompts. A larger `shortlist` picks those tasks from more candidates.

        evolve(..., policies={"acceptance": Pooled(pool=8)})
    """

    pool: int = 24
    reuse: int = 4
    shortlist: int = 4

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_number(name, value, 1, MAX_SETTING, whole=True)

    def trial(self, board: Board) -> Trial | Wait | None:
        """Screen a new edit, leave the step to a minibatch, or draw a randomised trial."""
        memory = _memory(board)
        ready = []
        for edit in board.edits.values():
            if not _awaits_screening(board, edit):
                ready.append(edit)
            elif edit.id not in memory["screening"]:
                replies = {board.edits[n].reply for n in memory["screening"] if n in board.edits}
                if edit.crashed or edit.reply not in replies:
                    memory["screening"].append(edit.id)
                    return _screening_trial(board, edit)
        if not ready and len(board.edits) + board.drafts >= max(MAX_UNSCREENED, self.pool):
            return Wait()
        if not ready or (board.collecting and board.may_propose):
            return None
        share, slack = _minibatch_share(board, self.pool), board.total_steps * MAX_TRIAL_LEAD + 2
        owed = memory["owed"] = min(slack, memory["owed"] - (board.probes - memory["probes"]))
        memory["probes"] = board.probes
        if board.may_propose and share and (owed >= 1 or share >= 1):
            return None
        # A reply can take as long as many trials, which would leave no budget for the next one.
        if board.reflecting and not board.timed and (owed >= slack or board.spare_steps <= 0):
            return Wait()
        required = _required_edits(board, ready)
        if _is_saturated(board, [edit for edit in ready if edit.id not in required]):
            return Wait()
        memory["owed"] = max(owed, -MAX_MINIBATCH_LEAD) + min(9, share / max(0.1, 1 - share))
        if not memory["uses"]:
            memory["on"], memory["chances"] = _draw_subset(board, ready, required)
        memory["uses"] = (memory["uses"] + 1) % self.reuse
        usable = {edit.id for edit in ready}
        on = frozenset(usable.intersection(memory["on"]))
        chances = {edit: chance for edit, chance in memory["chances"] if edit in usable}
        return Trial(self._choose_task(board, on, chances), on, chances)

    def _choose_task(self, board: Board, on: frozenset[int], chances: dict[int, float]) -> int:
        """Sample a shortlist for each new subset, and use its most informative tasks in turn."""
        effects, memory = board.effects, _memory(board)

        def repeats(task: int) -> float:
            return 1 + REPEAT_DISCOUNT * len(effects.panel[task].observations)

        drawn: list[int] = [task for task in memory["drawn"] if task in effects.panel]
        if not drawn or memory["uses"] == 1 % self.reuse:  # the subset is new
            weights = {task: each.interest / repeats(task) for task, each in effects.panel.items()}
            board.downweight_busy(weights)
            count = (2 * self.shortlist - 1) * self.reuse
            tasks = board.random.choices([*weights], [*weights.values()], k=count)
            novelty = board.downweight_busy({task: 1 / repeats(task) for task in tasks})
            drawn = sorted(novelty, key=lambda t: -effects.information(t, on, chances) * novelty[t])
        memory["drawn"] = drawn[1 : self.reuse]
        return drawn[0]

    def observe(self, board: Board, trial: Trial, rollout: Rollout) -> Sequence[Ruling]:
        """Drop a screened edit if it crashes or does not raise its source task's reward."""
        memory = _memory(board)
        memory["screening"] = [number for number in memory["screening"] if number != trial.screens]
        if (edit := board.edits.get(trial.screens or 0)) is None:
            return []
        tested = [each for each in board.edits.values() if each.id in trial.edits - edit.base]
        tested = [each for each in tested if each.reply == edit.reply]
        if edit.crashed and rollout.status == "failed":
            return [Ruling(edit.id, False, "crashed", rollout.error)] if len(tested) == 1 else []
        if edit.needs_screen and rollout.status != "lost" and rollout.reward <= edit.before:
            scores = f"Its task scored {edit.before:.2f} without it, and {rollout.reward:.2f} with."
            return [Ruling(each.id, False, "failed_own_task", scores) for each in tested]
        memory["passed"].append(edit.reply)
        return []

    def review(self, board: Board, final: bool) -> Sequence[Ruling]:
        """Accept or drop each edit whose estimate is clear, once for each fit of the model."""
        memory, effects = _memory(board), board.effects
        if not final and effects.due == memory["due"]:
            return []
        memory["due"] = effects.due
        replies = {edit.reply for edit in board.edits.values()}
        memory["passed"] = [number for number in memory["passed"] if number in replies]
        rulings = _revert_harmful(board)
        if rulings and not final:
            return rulings
        for edit in sorted(board.edits.values(), key=lambda edit: -effects.edits[edit.id].value):
            keep = None if _awaits_screening(board, edit) else _should_keep(board, edit, final)
            if keep is not None and not (keep and edit.accepted):
                effect = effects.edits[edit.id]
                is_doubtful = keep and edit.author != TIDY and effect.pays <= CONFIDENCE
                evidence = effect.evidence() + f"\n{KEPT_IN_DOUBT}" * is_doubtful
                rulings.append(Ruling(edit.id, keep, evidence=evidence))
        return rulings


def _memory(board: Board) -> dict[str, Any]:
    if "pooled" not in board.memory:
        counts = dict.fromkeys(("uses", "due", "owed", "probes"), 0)
        board.memory["pooled"] = {"screening": [], "passed": [], "drawn": [], **counts}
    memory: dict[str, Any] = board.memory["pooled"]
    return memory


def _awaits_screening(board: Board, edit: Edit) -> bool:
    return edit.crashed or (edit.needs_screen and edit.reply not in _memory(board)["passed"])


def _screening_trial(board: Board, edit: Edit) -> Trial:
    """Screen the whole of a reply or, if it crashed, this edit without the reply's others."""
    parts = {each.id for each in board.edits.values() if each.reply == edit.reply}
    base = {number for number in edit.base & board.edits.keys() if board.edits[number].ran}
    on = base | edit.needs | ({edit.id} if edit.crashed else parts)
    tasks = (task for task in (*edit.tasks, *board.effects.panel) if task not in board.crashing)
    task = next(tasks, 0) if edit.crashed else edit.tasks[0]
    return Trial(task, frozenset(on), screens=edit.id)


def _required_edits(board: Board, ready: list[Edit]) -> set[int]:
    """Return the accepted edits that others build on. They stay on, so that chains get tried."""
    return {
        number
        for edit in ready
        for number in edit.needs
        if board.edits[number].accepted or edit.author == TIDY
    }


def _is_saturated(board: Board, randomised: list[Edit]) -> bool:
    """Whether enough rollouts are in flight: exclusive edits are tried one at a time."""
    if not all(edit.is_exclusive for edit in randomised):
        return False
    return sum(board.busy.values()) >= ROLLOUTS_PER_EXCLUSIVE * (1 + len(randomised))


def _draw_subset(
    board: Board, ready: list[Edit], required: set[int]
) -> tuple[list[int], list[tuple[int, float]]]:
    """Include each edit at random. Of conflicting edits, only the most promising is eligible."""
    effects = board.effects.edits
    on: set[int] = set()
    chances: dict[int, float] = {}

    def priority(edit: Edit) -> tuple[int, float]:
        in_flight = board.on_trial.get(edit.id, 0)
        return len(edit.needs), -effects[edit.id].value / (1 + IN_FLIGHT_DISCOUNT * in_flight)

    for edit in sorted(ready, key=priority):
        if edit.id in required:
            on.add(edit.id)
        elif edit.needs <= on and edit.rivals.isdisjoint(chances):
            # An edit is tried only with those that it needs, however little they do alone.
            chance = max(effects[each.id].chance for each in (edit, *board.dependants(edit.id)))
            chances[edit.id] = EXCLUSIVE_INCLUSION if edit.is_exclusive else chance
            if board.random.random() < chances[edit.id]:
                on.add(edit.id)
    return sorted(on), list(chances.items())


def paired_z_score(differences: Sequence[float]) -> float:
    """Return the sum of paired differences in standard errors, if their true mean is 0.

    The small constant keeps graded rewards that hardly differ from looking decisive.
    """
    return sum(differences) / math.sqrt(0.01 + sum(each * each for each in differences))


def _revert_harmful(board: Board) -> list[Ruling]:
    """Revert the worst accepted edit, if `dev` clearly does better without it."""
    differences = board.effects.paired_differences(board.head)
    worst = min(differences, key=lambda edit: paired_z_score(differences[edit]), default=None)
    if worst is None or paired_z_score(differences[worst]) > -REVERT_Z:
        return []
    change, tasks = fmean(differences[worst]), format_count(len(differences[worst]), "task")
    evidence = f"With the other edits on, it adds {change:+.3f} on {tasks}."
    return [Ruling(worst, False, evidence=evidence)]


def _should_keep(board: Board, edit: Edit, final: bool) -> bool | None:
    """Return whether to keep an edit, or None if it is too early to say."""
    effects = board.effects.edits
    effect = effects[edit.id]
    if edit.author == TIDY:  # it is not meant to gain, so it only has to lose nothing
        if final:
            return bool(effect.on.count and effect.off.count) and effect.value > -TIDY_TOLERANCE
        return False if effect.harm > CONFIDENCE else None
    dependent = sum(max(0.0, effects[other.id].value) for other in board.dependants(edit.id))
    net_gain = effect.value + dependent - effect.penalty
    # A deletion was not screened, and the line may serve a purpose that the tasks do not show.
    gains = net_gain > 0 and (edit.accepted or not edit.removes_only or effect.pays > CONFIDENCE)
    # With partial credit, a rule for a rare case adds too little to the mean to be detected,
    # while harm is easy to detect. So a reflector's rule stays until a gain is ruled out.
    is_rule = edit.author == REFLECT and not edit.removes_only and board.effects.levels.is_additive
    unrefuted = is_rule and effect.ceiling > RARE_GAIN and effect.harm < RARE_HARM
    if board.effects.has_many_causes and not (edit.removes_only or edit.is_example):  # likewise
        unrefuted |= effect.works > 0.5 and effect.harm < 0.6
    if effect.is_inherited and edit.accepted:  # it is in use, so a doubt is no reason to drop it
        # The model has no term for an edit that another cancels, and would find it useless.
        z = paired_z_score(board.effects.within_task_differences(edit.id))
        unrefuted |= z > OLD_EDIT_Z or effect.pays > (OLD_EDIT_FINAL if final else OLD_EDIT_EARLY)
        gains &= dependent > 0 or effect.pays > OLD_EDIT_EARLY
    keep = gains or unrefuted
    if final:  # one that falls short stays pending, in case the run is extended
        return keep if edit.accepted or (keep and edit.ran) else None
    untried = min(effect.trials_on, effect.trials - effect.trials_on) < MIN_TRIALS
    if effect.trials < MIN_TRIALS or ((unrefuted or untried) and effect.pays <= CONFIDENCE):
        return None
    if not edit.accepted and effect.trials > MAX_TRIALS:
        return keep
    if effect.pays > CONFIDENCE:
        return True
    threshold = DROP_PENALTIES * effect.penalty * (2 if edit.is_exclusive else 1)
    if board.spare_steps <= 0:  # no new edit could use its place in the pool
        threshold = 0
    return False if net_gain + DROP_SDS * effect.spread < threshold else None


def _minibatch_share(board: Board, pool: int) -> float:
    """Return the share of steps that should collect failures. It may exceed 1."""
    if board.spare_steps <= 0:
        return 0.0
    if board.counts_rounds and board.steps > MAX_STEPS_PER_PROPOSAL * (board.proposed + 1):
        return 1.0
    effects, levels = board.effects, board.effects.levels
    limit = MANY_CAUSES_POOL_TRIALS if effects.has_many_causes else POOL_TRIALS
    pooled = [edit for edit in board.pending if effects.edits[edit.id].trials < limit]
    loads = [EXCLUSIVE_LOAD if edit.is_exclusive else 1 for edit in pooled]
    if sum(loads) + board.drafts * fmean(loads or [1]) >= pool:
        return 0.0
    floor = 0 if loads else (len(board.passed) / PASS_STREAK) ** 2
    if not loads and levels.noise < LOW_NOISE:  # more trials could not change a decision
        floor = max(floor, 0.5)
    headroom = _additive_headroom(board) if levels.is_additive else _headroom(board)
    return max(floor, SHARE_PER_UNSOLVED * headroom / (1 + board.misses / HALVING_MISSES))


def _headroom(board: Board) -> float:
    """Estimate the gain from new edits, which grows with the edits that one request yields."""
    effects, levels, stats = board.effects, board.effects.levels, board.records
    if REFLECT in stats:
        uses_examples = EXAMPLE in stats and stats[EXAMPLE].proposed
        edits = max(stats[REFLECT].parts or 0, EXAMPLE_EDITS if uses_examples else 0)
        early = EARLY_YIELD / (1 + (board.steps / EARLY_STEPS) ** 2)
        edit_yield, unsolved = max(0.8, YIELD_PER_EDIT * edits, early), effects.unsolved
    else:
        edit_yield = 1.0 if effects.are_narrow else PROPOSE_YIELD
        unsolved = effects.unsolved * min(1, levels.gap / FULL_GAP)
    power = 1 if board.left is None else min(1, board.left / levels.noise / BROAD_STEPS)
    return edit_yield * (unsolved + BROAD_WEIGHT * power * max(0, 1 - levels.high))


def _additive_headroom(board: Board) -> float:
    """Estimate it with partial credit, where a task can gain again for as long as edits succeed."""
    accepted = sum(stats.accepted for stats in board.records.values())
    successes = accepted + sum(board.effects.edits[edit.id].pays for edit in board.pending)
    success_rate = (1 + successes) / (1 + sum(stats.tried for stats in board.records.values()))
    shortfall = 1 - fmean(board.recent or [0])
    return min(MAX_ADDITIVE_HEADROOM, ADDITIVE_WEIGHT * shortfall * success_rate**2)
