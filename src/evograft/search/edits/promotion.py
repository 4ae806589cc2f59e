"""The default promotion: `dev` has to beat `stable` in a paired duel."""

from __future__ import annotations

import math
from collections.abc import Sequence

from evograft.search.edits.acceptance import SURE
from evograft.search.edits.board import Board

CLEAR = 2.0  # a lead of this many standard errors ends the duel early
GATE = 0.5  # the lead needed at the end: a useless dev passes under a third of the time
POWER = 2  # pairs times the squared gain, for a dev that is as good as it seems to pass
FEWEST = 6  # pairs, under a budget
FEWEST_UNBOUNDED = 20  # with none: enough to meet the tasks of an edit that fixes one in seven
SHARE = 0.11  # of the search's steps, at most


class Duel:
    def pairs(self, board: Board) -> int:
        """The larger the gain seems, the fewer pairs it takes to confirm."""
        gain = board.effects.levels.recent - board.effects.levels.opening
        steps = board.steps + (board.left or 0)
        fewest = min(FEWEST, 1 + steps // 10) if board.budgeted else FEWEST_UNBOUNDED
        return int(max(fewest, min(SHARE * steps / 2, POWER / max(gain, 0.01) ** 2)))

    def confirms(self, board: Board, gains: Sequence[float], final: bool) -> bool | None:
        if final and not any(gains):  # no pair told them apart, so the trials have the last word
            return any(board.effects.edits[edit].pays > SURE for edit in board.head)
        # The small constant keeps graded rewards that hardly differ from looking decisive.
        lead = sum(gains) / math.sqrt(0.01 + sum(gain * gain for gain in gains))
        if lead > CLEAR:
            return True
        return lead > GATE if final else None
