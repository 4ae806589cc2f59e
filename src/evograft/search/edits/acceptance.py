"""The default acceptance: every rollout carries a random subset of the edits."""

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
from evograft.search.edits.posterior import TaskPosterior

SURE = 0.9  # an edit this likely to pay is committed
HOPE = 1.5  # penalties that an edit must still have a fair chance of earning, to keep its place
FAIR_CHANCE = 0.5  # ... which is this many standard deviations above its value
RIVAL_CHANCE = 0.6  # rivals take turns, and an even chance tells most about each
RIVAL_CROWDING = 0.2  # of its value, given up for each trial of its own that is still out
RIVAL_ROLLOUTS = 4  # in flight for each rival: more would land after the race is decided
FIRST_WAVE = 64  # edits written before any can be tried: more would swamp the trials
FEWEST_TRIALS = 4  # with an edit on, and with it off, before it can be called useless
LONGEST_TRIAL = 2_000  # trials, after which an edit is ruled on as it stands
RARE_GAIN, RARE_HARM = 0.02, 0.4
CLEAR_LOSS = 2.5  # standard errors
TOLERANCE = 0.01  # the loss that noise may show for a tidy-up that is then kept
SLACK = 0.04  # of all steps: trials that may run ahead of their share while a reply is awaited
MOST_DEBT = 30  # probes past their share, which trials make up for before the next ones
LARGEST_SETTING = 1_000
WEAR = 0.2  # a task's worth falls with each observation: at temperature 0, a repeat is little news

PER_UNSOLVED = 1.3  # the share of steps that probe, for each share of tasks that is unsolved
WIDE_GAP = 0.7  # where a fix adds less than this, an unsolved task counts for less
POLISH = 0.2  # the worth of seeking broad edits, against that of edits that fix a task
BROAD_STEPS = 16_000  # that it takes to tell small broad effects apart, for each unit of noise
MOST_IF_ADDITIVE = 0.25
SHORTFALL = 3
SINGLE_YIELD = 0.7  # to a `propose` that reads one failure, unless there are many causes
PER_PART = 0.5  # a reply of many edits repays more probes
EXAMPLE_PARTS = 4
EARLY, EARLY_STEPS = 5, 100  # a reflector gets more at first: an early edit shares all the trials
PATIENCE = 10  # misses in a row that halve the share
STEPS_PER_PROPOSAL = 25  # the slowest pace, in a run that is counted in rounds
RIVAL_LOAD = 5  # rival edits take turns, so each one fills more of the pool
YOUNG = 600  # trials, after which an undecided edit no longer counts against the pool
YOUNG_AMONG_MANY = 12  # ... where there are many causes
QUIET = 0.02  # a variance
CLEAN_STREAK = 25  # passing probes, by when all slots go to learning that the run can stop


@dataclass(frozen=True)
class Pooled:
    """`pool` caps the undecided edits. Each subset is run on `reuse` tasks, which suits servers
    that cache prompts, and a larger `shortlist` chooses those from more candidates.
    """

    pool: int = 24
    reuse: int = 4
    shortlist: int = 4

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_number(name, value, 1, LARGEST_SETTING, whole=True)

    def trial(self, board: Board) -> Trial | Wait | None:
        memory = _memory(board)
        ready = []
        for edit in board.edits.values():
            if edit.crashed or (edit.needs_screen and edit.reply not in memory["passed"]):
                waiting = (board.edits.get(number) for number in memory["screening"])
                if edit.id not in memory["screening"] and (
                    edit.crashed or all(not each or each.reply != edit.reply for each in waiting)
                ):
                    memory["screening"].append(edit.id)
                    return _screen(board, edit)
            else:
                ready.append(edit)
        if not ready and len(board.edits) + board.drafts >= max(FIRST_WAVE, self.pool):
            return Wait()
        if not ready or (board.collecting and board.may_propose):
            return None
        share, slack = probe_share(board, self.pool), board.total * SLACK + 2
        owed = memory["owed"] = min(slack, memory["owed"] - (board.probes - memory["probes"]))
        memory["probes"] = board.probes
        if board.may_propose and share and (owed >= 1 or share >= 1):
            return None
        # A reply can take as long as many trials, which would leave no budget for the next one.
        if board.reflecting and not board.timed and (owed >= slack or board.spare <= 0):
            return Wait()
        needed = _needed(board, ready)
        if _saturated(board, [edit for edit in ready if edit.id not in needed]):
            return Wait()
        memory["owed"] = max(owed, -MOST_DEBT) + min(9, share / max(0.1, 1 - share))
        if not memory["uses"]:
            memory["on"], memory["chances"] = _draw(board, ready, needed)
        memory["uses"] = (memory["uses"] + 1) % self.reuse
        usable = {edit.id for edit in ready}
        on = frozenset(usable.intersection(memory["on"]))
        chances = {edit: chance for edit, chance in memory["chances"] if edit in usable}
        return Trial(self._task(board, on, chances), on, chances)

    def _task(self, board: Board, on: frozenset[int], chances: dict[int, float]) -> int:
        effects, memory = board.effects, _memory(board)
        drawn: list[int] = [task for task in memory["drawn"] if task in effects.panel]
        if not drawn or memory["uses"] == 1 % self.reuse:  # the subset is new
            weights = {task: case.interest / _wear(case) for task, case in effects.panel.items()}
            board.make_way(weights)
            many = self.shortlist * self.reuse
            tasks = board.random.choices([*weights], [*weights.values()], k=2 * many - self.reuse)
            board.make_way(fresh := {task: 1 / _wear(effects.panel[task]) for task in tasks})
            drawn = sorted(fresh, key=lambda t: -effects.insight(t, on, chances) * fresh[t])
        memory["drawn"] = drawn[1 : self.reuse]
        return drawn[0]

    def observe(self, board: Board, trial: Trial, rollout: Rollout) -> Sequence[Ruling]:
        """An edit has to raise the task that it was written for. That earns it no credit."""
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
        memory, effects = _memory(board), board.effects
        if not final and effects.due == memory["due"]:
            return []
        memory["due"] = effects.due
        replies = {edit.reply for edit in board.edits.values()}
        memory["passed"] = [number for number in memory["passed"] if number in replies]
        if (conflict := _conflict(board)) and not final:
            return [conflict]
        rulings = [conflict] if conflict else []
        for edit in sorted(board.edits.values(), key=lambda edit: -effects.edits[edit.id].value):
            if edit.crashed or (edit.needs_screen and edit.reply not in memory["passed"]):
                continue
            keep = _keeps(board, edit, final)
            if keep is not None and not (keep and edit.accepted):
                rulings.append(Ruling(edit.id, keep, evidence=effects.edits[edit.id].evidence()))
        return rulings


def _memory(board: Board) -> dict[str, Any]:
    if "pooled" not in board.memory:
        counts = dict.fromkeys(("uses", "due", "owed", "probes"), 0)
        board.memory["pooled"] = {"screening": [], "passed": [], "drawn": [], **counts}
    memory: dict[str, Any] = board.memory["pooled"]
    return memory


def _wear(case: TaskPosterior) -> float:
    return 1 + WEAR * len(case.observations)


def _screen(board: Board, edit: Edit) -> Trial:
    """A reply is screened whole, unless it crashed: then each part is run without the others."""
    parts = {each.id for each in board.edits.values() if each.reply == edit.reply}
    base = {number for number in edit.base & board.edits.keys() if board.edits[number].ran}
    on = base | edit.needs | ({edit.id} if edit.crashed else parts)
    tasks = (task for task in (*edit.tasks, *board.effects.panel) if task not in board.crashing)
    task = next(tasks, 0) if edit.crashed else edit.tasks[0]
    return Trial(task, frozenset(on), screens=edit.id)


def _needed(board: Board, ready: list[Edit]) -> set[int]:
    """Accepted edits that others build on. They stay on, or a chain would never be tried whole."""
    return {
        number
        for edit in ready
        for number in edit.needs
        if board.edits[number].accepted or edit.author == TIDY
    }


def _saturated(board: Board, contested: list[Edit]) -> bool:
    """Additions share every trial, but replacements advance one at a time and can use only few."""
    if not all(edit.takes_turns for edit in contested):
        return False
    return sum(board.busy.values()) >= RIVAL_ROLLOUTS * (1 + len(contested))


def _draw(
    board: Board, ready: list[Edit], needed: set[int]
) -> tuple[list[int], list[tuple[int, float]]]:
    """Each edit that is not needed is on by chance. Of rivals, only the most promising may be."""
    effects = board.effects.edits
    on: set[int] = set()
    chances: dict[int, float] = {}

    def turn(edit: Edit) -> tuple[int, float]:
        out = board.on_trial.get(edit.id, 0)
        return len(edit.needs), -effects[edit.id].value / (1 + RIVAL_CROWDING * out)

    for edit in sorted(ready, key=turn):
        if edit.id in needed:
            on.add(edit.id)
        elif edit.needs <= on and edit.rivals.isdisjoint(chances):
            chances[edit.id] = RIVAL_CHANCE if edit.takes_turns else effects[edit.id].chance
            if board.random.random() < chances[edit.id]:
                on.add(edit.id)
    return sorted(on), list(chances.items())


def _conflict(board: Board) -> Ruling | None:
    """The accepted edit, if any, that `dev` clearly does better without."""
    found = board.effects.differences(board.head)
    leads = {n: sum(ds) / math.sqrt(0.01 + sum(d * d for d in ds)) for n, ds in found.items()}
    worst = min(leads, key=leads.__getitem__, default=None)
    if worst is None or leads[worst] > -CLEAR_LOSS:
        return None
    change, tasks = fmean(found[worst]), format_count(len(found[worst]), "task")
    return Ruling(
        worst, False, evidence=f"With the other edits on, it adds {change:+.3f} on {tasks}."
    )


def _keeps(board: Board, edit: Edit, final: bool) -> bool | None:
    """None while it is too early to say."""
    effects = board.effects.edits
    effect = effects[edit.id]
    above = sum(max(0.0, effects[other.id].value) for other in board.dependants(edit.id))
    profit = effect.value + above - effect.penalty
    if edit.author == TIDY:  # it is not meant to gain, so it only has to lose nothing
        if final:
            return bool(effect.on.count and effect.off.count) and effect.value > -TOLERANCE
        return False if effect.harm > SURE else None
    # A deletion passed no screen, and the line may serve a purpose that the tasks do not show.
    worthy = profit > 0 and (edit.accepted or not edit.removes_only or effect.pays > SURE)
    # With partial credit, a rule for a rare case adds too little to the mean to be told from
    # nothing, while harm is plain to see. So a reflector's rule stays until it is ruled out.
    is_rule = edit.author == REFLECT and not edit.removes_only and board.effects.levels.is_additive
    unrefuted = is_rule and effect.ceiling > RARE_GAIN and effect.harm < RARE_HARM
    if board.effects.has_many_causes and not (edit.removes_only or edit.is_example):  # likewise
        unrefuted |= effect.works > 0.5 and effect.harm < 0.6
    worthy |= unrefuted
    if final:  # one that falls short stays pending, in case the run is extended
        return worthy if edit.accepted or (worthy and edit.ran) else None
    untried = min(effect.trials_on, effect.trials - effect.trials_on) < FEWEST_TRIALS
    if effect.trials < FEWEST_TRIALS or ((unrefuted or untried) and effect.pays <= SURE):
        return None
    if not edit.accepted and effect.trials > LONGEST_TRIAL:
        return worthy
    if effect.pays > SURE:
        return True
    bar = 0 if board.spare <= 0 else HOPE * effect.penalty * (2 if edit.takes_turns else 1)
    return False if profit + FAIR_CHANCE * effect.spread < bar else None


def probe_share(board: Board, pool: int) -> float:
    """The share of steps that should look for failures. It may be over 1."""
    if board.spare <= 0:
        return 0.0
    if board.counts_rounds and board.steps > STEPS_PER_PROPOSAL * (board.proposed + 1):
        return 1.0
    effects, levels = board.effects, board.effects.levels
    age = YOUNG_AMONG_MANY if effects.has_many_causes else YOUNG
    young = [edit for edit in board.pending if effects.edits[edit.id].trials < age]
    loads = [RIVAL_LOAD if edit.takes_turns else 1 for edit in young]
    if sum(loads) + board.drafts * fmean(loads or [1]) >= pool:
        return 0.0
    time = 1 if board.left is None else min(1, board.left / levels.noise / BROAD_STEPS)
    worth = 1 if REFLECT in board.records else min(1, levels.gap / WIDE_GAP)
    headroom = _yield(board) * (effects.unsolved * worth + POLISH * time * max(0, 1 - levels.high))
    if levels.is_additive:
        headroom = min(MOST_IF_ADDITIVE, _shortfall(board))
    streak = 0 if loads else (len(board.passed) / CLEAN_STREAK) ** 2
    if not loads and levels.noise < QUIET:  # more trials could not change a ruling
        streak = max(streak, 0.5)
    return max(streak, PER_UNSOLVED * headroom / (1 + board.misses / PATIENCE))


def _shortfall(board: Board) -> float:
    """With partial credit, a task that an edit has raised may lack more. That is worth seeking
    for as long as edits pay.
    """
    accepted = sum(record.accepted for record in board.records.values())
    paying = accepted + sum(board.effects.edits[edit.id].pays for edit in board.pending)
    tried = sum(record.tried for record in board.records.values())
    return SHORTFALL * (1 - fmean(board.recent or [0])) * ((1 + paying) / (1 + tried)) ** 2


def _yield(board: Board) -> float:
    """What a probe is worth, which grows with the edits that come of one request."""
    if REFLECT not in board.records:
        return 1.0 if board.effects.are_narrow else SINGLE_YIELD
    quotes = EXAMPLE in board.records and board.records[EXAMPLE].proposed
    parts = max(board.records[REFLECT].parts or 0, EXAMPLE_PARTS if quotes else 0)
    return max(0.8, PER_PART * parts, EARLY / (1 + (board.steps / EARLY_STEPS) ** 2))
