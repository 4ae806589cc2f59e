"""Decides what to try next and what to keep. The names here are for choosing and writing policies.

`edits/` is the default search on tasks, `routine.py` runs the published methods, `population.py`
searches over programs, and `stopping.py` holds the stopping rules of all three.
"""

from evograft.core.steps import Wait
from evograft.search.edits.acceptance import Pooled
from evograft.search.edits.board import Board, Edit, Ruling, Trial
from evograft.search.edits.policies import (
    Bandit,
    Duel,
    Head,
    MaxLag,
    OnOverlap,
    Optimistic,
    Unsolved,
)

__all__ = [
    "Bandit",
    "Board",
    "Duel",
    "Edit",
    "Head",
    "MaxLag",
    "OnOverlap",
    "Optimistic",
    "Pooled",
    "Ruling",
    "Trial",
    "Unsolved",
    "Wait",
]
