"""The default promotion: `dev` has to beat `stable` in a paired duel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean

from evograft.search.edits.acceptance import SURE
from evograft.search.edits.board import Board

CLEAR = 2.0  # a lead of this many standard errors ends the duel early
GATE = 0.5  # the lead needed at the end: a useless dev passes about a third of the time
COMBINED_GATE = 1.0  # ... or the lead needed together with that on new tasks
POWER = 2  # pairs times the squared gain, for a dev that is as good as it seems to pass
PLAIN = 3.0  # a lead on tasks that were run for the first time, which needs no duel
FEWEST = 6  # pairs, under a budget
FEWEST_UNBOUNDED = 20  # with none: enough to meet the tasks of an edit that fixes one in seven
SHARE = 0.11  # of the search's steps, at most


class Duel:
    def pairs(self, board: Board) -> int:
        """The larger the gain seems, the fewer pairs it takes to confirm."""
        if _lead_on_new_tasks(board) > PLAIN:
            return 0
        gain = board.effects.mean - fmean(board.effects.opening or [0])
        steps = board.total
        fewest = min(FEWEST, 1 + steps // 10) if board.budgeted else FEWEST_UNBOUNDED
        return int(max(fewest, min(SHARE * steps / 2, POWER / max(gain, 0.01) ** 2)))

    def confirms(self, board: Board, gains: Sequence[float], final: bool) -> bool | None:
        earlier = _lead_on_new_tasks(board)
        if final and not any(gains):  # no pair told them apart, so the trials have the last word
            effects = board.effects.edits
            return earlier > CLEAR or any(effects[edit].pays > SURE for edit in board.head)
        # The small constant keeps graded rewards that hardly differ from looking decisive.
        lead = sum(gains) / math.sqrt(0.01 + sum(gain * gain for gain in gains))
        if lead > CLEAR:
            return True
        # The leads are combined by Stouffer's method. The earlier one is of versions that had
        # fewer edits, so it cannot overrule a duel that dev won.
        combined = (lead + earlier) / math.sqrt(2)
        return (lead > GATE or combined > COMBINED_GATE) if final else None


def _lead_on_new_tasks(board: Board) -> float:
    """Of the trials over the start, in standard errors, on tasks that ran for the first time.

    No edit was written or chosen for those, so they are a fair test, and one that is paid for.
    """
    sides = board.effects.opening, board.effects.fresh
    if board.promoted or min(map(len, sides)) < FEWEST:
        return 0.0
    before, after = map(fmean, sides)
    squares = sum((x - before) ** 2 for x in sides[0]) + sum((x - after) ** 2 for x in sides[1])
    variance = 0.001 + squares / (sum(map(len, sides)) - 2)
    return (after - before) / math.sqrt(variance * sum(1 / len(side) for side in sides))
