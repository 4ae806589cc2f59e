"""The default promotion: `dev` has to beat `stable` in a paired duel."""

from __future__ import annotations

import math
from collections.abc import Sequence

from evograft.search.board import Board

CLEAR = 2.0
GATE = 0.5
FEWEST = 8
SHARE = 0.13


class Duel:
    def pairs(self, board: Board) -> int:
        gain = sum(max(0.0, f.value - f.rent) for f in board.effects.edits.values())
        most = SHARE * (board.steps + (board.left or 0)) / 2
        return int(max(FEWEST, min(most, 3 / max(gain, 0.01) ** 2)))

    def confirms(self, board: Board, gains: Sequence[float], final: bool) -> bool | None:
        lead = sum(gains) / math.sqrt(0.5 + sum(gain * gain for gain in gains))
        if lead > CLEAR:
            return True
        return lead > GATE if final else None
