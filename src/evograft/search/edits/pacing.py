"""How to divide steps between finding failures for new edits and trying the edits that exist."""

from __future__ import annotations

from statistics import fmean

from evograft.core.steps import EXAMPLE, REFLECT
from evograft.search.edits.board import Board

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
