"""The default acceptance: every rollout carries a random subset of the edits."""

from __future__ import annotations

from collections.abc import Sequence

from evograft.core.task import Rollout
from evograft.search.board import Board, Edit, Ruling, Trial

POOL = 24
STEPS_PER_EDIT = 0
RIVAL_WEIGHT = 4
AUDIT = 0.2
SURE = 0.9
SURE_RIVAL = 0.9
HOPE = 3
REVIEW_EVERY = 8
REUSE = 4
PACE = 10_000
LAST_CALL = 0.1
CANDIDATES = 4


class Pooled:
    def trial(self, board: Board) -> Trial | None:
        memory = board.memory.setdefault("pooled", {"screened": {}, "variant": None, "due": 0})
        for edit in board.pending:
            if str(edit.id) not in memory["screened"]:
                memory["screened"][str(edit.id)] = None
                on, _ = board.together([*sorted(edit.needs), edit.id, *sorted(edit.base)])
                return Trial(edit.tasks[0], on, screens=edit.id)
        ready = [e for e in board.edits.values() if memory["screened"].get(str(e.id))]
        if not ready or self._wants_proposal(board):
            return None
        if not memory["variant"] or memory["variant"]["uses"] >= REUSE:
            on, chances = self._draw(board, ready)
            memory["variant"] = {"on": sorted(on), "chances": list(chances.items()), "uses": 0}
        variant = memory["variant"]
        variant["uses"] += 1
        panel = board.effects.panel
        weights = [
            c.interest / (1 + board.busy.get(t, 0)) ** 2 / (1 + WEAR * c.visits)
            for t, c in panel.items()
        ]
        on, chances = frozenset(variant["on"]), dict(variant["chances"])
        tasks = board.random.choices(list(panel), weights, k=CANDIDATES)
        if CANDIDATES == 1:
            return Trial(tasks[0], on, chances)
        task = max(
            tasks,
            key=lambda t: (
                board.effects.insight(t, on, chances)
                / (1 + board.busy.get(t, 0))
                / (1 + WEAR * panel[t].visits)
            ),
        )
        return Trial(task, on, chances)

    def _wants_proposal(self, board: Board) -> bool:
        if not board.may_propose:
            return False
        if board.left is not None and board.left < LAST_CALL * board.steps:
            return False
        pending = board.pending
        weight = [1 if e.adds_only else RIVAL_WEIGHT for e in pending]
        load = sum(weight) + board.drafts * (sum(weight) / len(weight) if weight else 1)
        pool = POOL
        if STEPS_PER_EDIT and board.left is not None:
            pool = min(POOL, 4 + board.left // STEPS_PER_EDIT)
        e = board.effects
        noise = min(1, max(0.2, e.error / e.expected_error))
        reach = 1 if board.left is None else min(1, board.left / noise / BROAD_STEPS)
        appetite = APPETITE * e.unsolved + (1 - e.high) * reach
        return load < pool and board.random.random() < appetite / (1 + MISS * board.misses)

    def _draw(self, board: Board, ready: list[Edit]) -> tuple[set[int], dict[int, float]]:
        effects = board.effects.edits
        needed = {n for edit in ready for n in edit.needs if board.edits[n].accepted}
        on: set[int] = set()
        chances: dict[int, float] = {}
        for edit in sorted(ready, key=lambda e: (len(e.needs), -effects[e.id].value)):
            if edit.id in needed:
                on.add(edit.id)
            elif edit.needs <= on and edit.rivals.isdisjoint(chances):
                chance = min(1 - AUDIT, max(AUDIT, effects[edit.id].pays))
                if not edit.adds_only:
                    chance = max(0.5, chance) if RIVAL_RATE is None else RIVAL_RATE
                chances[edit.id] = chance
                if board.random.random() < chance:
                    on.add(edit.id)
        return on, chances

    def observe(self, board: Board, trial: Trial, rollout: Rollout) -> Sequence[Ruling]:
        memory = board.memory["pooled"]
        if trial.screens is not None:
            if (
                rollout.status == "lost"
                or rollout.reward > board.effects.mean
                or memory.get("fails", 0) >= SCREEN_RUN
            ):
                memory["fails"] = (
                    0
                    if rollout.reward > board.effects.mean
                    else max(0, memory.get("fails", 0) - RELIEF)
                )
                memory["screened"][str(trial.screens)] = True
                return []
            memory["fails"] = memory.get("fails", 0) + 1
            return [Ruling(trial.screens, False, "failed_own_task")]
        return []

    def review(self, board: Board, final: bool) -> Sequence[Ruling]:
        memory = board.memory.get("pooled")
        if not memory or (not final and board.effects.observed < memory["due"]):
            return []
        memory["due"] = board.effects.observed + REVIEW_EVERY
        board.effects.refresh()
        late = board.left is not None and board.left < LAST_CALL * board.steps
        rulings = []
        for edit in sorted(board.edits.values(), key=lambda e: -board.effects.edits[e.id].value):
            if not memory["screened"].get(str(edit.id)):
                continue
            f = board.effects.edits[edit.id]
            value = f.value + sum(
                max(0, board.effects.edits[d.id].value) for d in board.dependants(edit.id)
            )
            if (
                not final
                and not late
                and REPLACE
                and f.harm > SURE_HARM
                and value < REPLACE * f.general * f.local
                and (board.left is None or board.left > RETRY * board.steps)
            ):
                rulings.append(Ruling(edit.id, False))
            elif final:
                if (value > FINAL * f.rent) != edit.accepted:
                    rulings.append(Ruling(edit.id, not edit.accepted))
            elif f.pays > (SURE if edit.adds_only else SURE_RIVAL):
                if not edit.accepted:
                    rulings.append(Ruling(edit.id, True))
            elif value - f.rent + f.spread < (0 if late else HOPE * f.rent * (2 - edit.adds_only)):
                rulings.append(Ruling(edit.id, False))
        return rulings


RIVAL_RATE = 0.8
APPETITE = 1
REPLACE = 0
SURE_HARM = 0.8
RETRY = 0.25
FINAL = 1
SCREEN_RUN = 1000
RELIEF = 0
BROAD_STEPS = 1500
MISS = 1
WEAR = 0.15
