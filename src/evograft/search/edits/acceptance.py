"""The default acceptance: every rollout carries a random subset of the edits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from evograft.core.errors import check_number
from evograft.core.steps import Wait
from evograft.core.task import Rollout
from evograft.search.edits.board import Board, Edit, Ruling, Trial
from evograft.search.edits.effects import Case

SURE = 0.9  # an edit this likely to pay is committed
HOPE = 1.5  # rents that an edit must still have a fair chance of earning, to keep its place
FAIR_CHANCE = 0.5  # ... which is this many standard deviations above its value
RIVAL_LOAD = 5  # rival edits take turns, so each one fills more of the pool
RIVAL_CHANCE = 0.6  # ... and an even coin tells most about the one whose turn it is
RIVAL_CROWDING = 0.2  # of its value, given up for each trial of its own that is still out
RIVAL_ROLLOUTS = 4  # in flight for each rival: more would land after the race is decided
FIRST_WAVE = 64  # edits written before any can be tried: more would swamp the trials
REVIEW_EVERY = 8  # rollouts
LONGEST_TRIAL = 2_000  # rollouts, after which an edit is ruled on as it stands
LAST_CALL = 0.03  # of the steps so far: with less left, a new edit could not be tested
BROAD_STEPS = 2_500  # pass-or-fail rollouts that it takes to tell small broad effects apart
STEPS_PER_PROPOSAL = 25  # the slowest pace, in a run that is counted in rounds
FEW_TASKS = 20  # below this, an edit often has no other task to show itself on, so its own counts
APPETITE = 1.3  # on the share of unsolved tasks, which counts on pending edits and so runs low
POLISH = 0.2  # the appetite for broad edits, against that for edits that fix a task
PATIENCE = 10  # misses in a row that halve the appetite
LARGEST_SETTING = 1_000
CLEAN_STREAK = 25  # passing probes, by when all slots go to learning that the run can stop
WEAR = 0.4  # a task's worth falls with each visit: at temperature 0, a repeat is little news


@dataclass(frozen=True)
class Pooled:
    """`pool` caps the undecided edits. Each subset is run on `reuse` tasks, which suits servers
    that cache prompts, and each of those is the most telling of `shortlist` tasks.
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
            if edit.id in memory["passed"]:
                ready.append(edit)
            elif not edit.needs_screen:
                memory["passed"].append(edit.id)
                ready.append(edit)
            elif edit.id not in memory["screening"]:
                memory["screening"].append(edit.id)
                return Trial(edit.tasks[0], edit.base | edit.needs | {edit.id}, screens=edit.id)
        if not ready and len(board.edits) + board.drafts >= max(FIRST_WAVE, self.pool):
            return Wait()
        if not ready or self._gives_way(board):
            return None
        needed = _needed(board, ready)
        if _saturated(board, [edit for edit in ready if edit.id not in needed]):
            return Wait()
        if not memory["uses"]:
            memory["on"], memory["chances"] = _draw(board, ready, needed)
        memory["uses"] = (memory["uses"] + 1) % self.reuse
        on, chances = frozenset(memory["on"]), dict(memory["chances"])
        return Trial(self._task(board, on, chances), on, chances)

    def _gives_way(self, board: Board) -> bool:
        """Whether this slot is better spent looking for a failure to write a new edit for."""
        if not board.may_propose or _late(board):
            return False
        if board.counts_rounds and board.steps > STEPS_PER_PROPOSAL * (board.proposed + 1):
            return True
        loads = [1 if edit.adds_only else RIVAL_LOAD for edit in board.pending]
        if sum(loads) + board.drafts * fmean(loads or [1]) >= self.pool:
            return False
        if not loads and board.random.random() < (len(board.passed) / CLEAN_STREAK) ** 2:
            return True
        effects, levels = board.effects, board.effects.levels
        time = 1 if board.left is None else min(1, board.left / levels.noise / BROAD_STEPS)
        headroom = APPETITE * (effects.unsolved + POLISH * time * (1 - levels.high))
        return board.random.random() < headroom / (1 + board.misses / PATIENCE)

    def _task(self, board: Board, on: frozenset[int], chances: dict[int, float]) -> int:
        effects, memory = board.effects, _memory(board)
        drawn: list[int] = [task for task in memory["drawn"] if task in effects.panel]
        if len(drawn) < self.shortlist:
            weights = {t: case.interest / _wear(case) for t, case in effects.panel.items()}
            board.make_way(weights)
            many = self.shortlist * board.stride
            drawn = board.random.choices([*weights], [*weights.values()], k=many)
        tasks, memory["drawn"] = drawn[: self.shortlist], drawn[self.shortlist :]
        board.make_way(fresh := {task: 1 / _wear(effects.panel[task]) for task in tasks})
        return max(fresh, key=lambda task: effects.insight(task, on, chances) * fresh[task])

    def observe(self, board: Board, trial: Trial, rollout: Rollout) -> Sequence[Ruling]:
        """An edit has to pass the task that it was written for. That earns it no credit."""
        if trial.screens is None:
            return []
        if rollout.status != "lost" and board.failing(rollout):
            return [Ruling(trial.screens, False, "failed_own_task")]
        _memory(board)["passed"].append(trial.screens)
        return []

    def review(self, board: Board, final: bool) -> Sequence[Ruling]:
        memory, effects = _memory(board), board.effects
        if not final and effects.levels.count < memory["due"]:
            return []
        memory["due"] = effects.levels.count + REVIEW_EVERY * board.stride
        for stage in ("screening", "passed"):
            memory[stage] = [number for number in memory[stage] if number in board.edits]
        effects.refresh()
        rulings = []
        for number in sorted(memory["passed"], key=lambda number: -effects.edits[number].value):
            edit = board.edits[number]
            keep = _keeps(board, edit, final)
            if keep is not None and not (keep and edit.accepted):
                rulings.append(Ruling(number, keep, evidence=effects.edits[number].evidence()))
        return rulings


def _memory(board: Board) -> dict[str, Any]:
    if "pooled" not in board.memory:
        board.memory["pooled"] = {"screening": [], "passed": [], "drawn": [], "uses": 0, "due": 0}
    memory: dict[str, Any] = board.memory["pooled"]
    return memory


def _wear(case: Case) -> float:
    return 1 + WEAR * case.visits


def _late(board: Board) -> bool:
    return board.left is not None and board.left < LAST_CALL * board.steps


def _needed(board: Board, ready: list[Edit]) -> set[int]:
    """Accepted edits that others build on. They stay on, or a chain would never be tried whole."""
    return {number for edit in ready for number in edit.needs if board.edits[number].accepted}


def _saturated(board: Board, contested: list[Edit]) -> bool:
    """Additions share every trial, but replacements advance one at a time and can use only few."""
    if any(edit.adds_only for edit in contested):
        return False
    return sum(board.busy.values()) >= RIVAL_ROLLOUTS * (1 + len(contested))


def _draw(
    board: Board, ready: list[Edit], needed: set[int]
) -> tuple[list[int], list[tuple[int, float]]]:
    """A coin for each edit that is not needed. Of rivals, only the most promising gets one."""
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
            chances[edit.id] = effects[edit.id].chance if edit.adds_only else RIVAL_CHANCE
            if board.random.random() < chances[edit.id]:
                on.add(edit.id)
    return sorted(on), list(chances.items())


def _keeps(board: Board, edit: Edit, final: bool) -> bool | None:
    """None while it is too early to say."""
    effects = board.effects.edits
    effect = effects[edit.id]
    above = sum(max(0.0, effects[other.id].value) for other in board.dependants(edit.id))
    profit = effect.value + above - effect.rent
    if board.tasks < FEW_TASKS:
        profit += board.effects.levels.gap / board.tasks
    # A deletion passed no screen, and the line may serve a purpose that the tasks do not show.
    worthy = profit > 0 and (edit.accepted or not edit.removes_only or effect.pays > SURE)
    if final:  # one that falls short stays pending, in case the run is extended
        return worthy if worthy or edit.accepted else None
    if not edit.accepted and effect.on.count + effect.off.count > LONGEST_TRIAL:
        return worthy
    if effect.pays > SURE:
        return True
    bar = 0 if _late(board) else HOPE * effect.rent * (1 if edit.adds_only else 2)
    return False if profit + FAIR_CHANCE * effect.spread < bar else None
