"""What to try next and what to keep. These names are for choosing and writing policies."""

from evograft.core.steps import Wait
from evograft.search.acceptance import Pooled
from evograft.search.board import Board, Edit, Ruling, Trial
from evograft.search.policies import Bandit, Head, MaxLag, OnOverlap, Optimistic, Unsolved
from evograft.search.promotion import Duel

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
