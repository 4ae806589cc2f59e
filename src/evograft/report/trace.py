"""The figures of every step and call, read without the texts that make a journal large."""

from __future__ import annotations

import json
from bisect import bisect_left
from typing import NamedTuple

from evograft.core.evaluation import Evaluation
from evograft.core.steps import EVALUATE, MEASURE
from evograft.engine.finale import SEALED
from evograft.engine.stored import Stored
from evograft.ledger.journal import Journal


class Attempt(NamedTuple):
    """A rollout that got an answer. `on` holds the edits that it ran with, if that was noted."""

    step: int
    sealed: bool
    artifact: str
    task: int
    reward: float
    on: frozenset[int] | None


class Origin(NamedTuple):
    """What a proposal was written for, and how many times `dev` had moved by then."""

    tasks: list[int]
    version: int


class Span(NamedTuple):
    operator: str
    started: float
    ended: float


class Spending:
    """How much had been spent at each point: in dollars if those are known, or else in calls."""

    def __init__(self, journal: Journal, in_dollars: bool) -> None:
        self.in_dollars, self._calls, self._spent = in_dollars, [0], [0.0]
        self._steps: dict[int, float] = {}
        sql = "SELECT step, calls, iif(status = 'answered', cost, 0) FROM calls ORDER BY id"
        for step, calls, cost in journal.rows(sql):
            self._calls.append(self._calls[-1] + calls)
            self._spent.append(self._spent[-1] + ((cost or 0) if in_dollars else calls))
            self._steps[step] = self._spent[-1]
        self.total = self._spent[-1]

    def at_step(self, step: int) -> float:
        return self._steps.get(step, 0.0)

    def at_call(self, calls: int) -> float:
        return self._spent[min(bisect_left(self._calls, calls), len(self._spent) - 1)]


def attempts(journal: Journal) -> list[Attempt]:
    rows = journal.rows(
        """SELECT id, json_extract(step, '$.operator') AS operator, artifact,
            json_extract(outcome, '$.rollouts[0].task'),
            json_extract(outcome, '$.rollouts[0].score.reward'), json_extract(step, '$.note.on')
        FROM steps WHERE operator IN (?, ?)
            AND json_extract(outcome, '$.rollouts[0].status') != 'lost' ORDER BY id""",
        MEASURE,
        SEALED,
    )
    edits = {on: frozenset(json.loads(on)) for on in {row[-1] for row in rows} if on}
    return [
        Attempt(step, operator == SEALED, artifact, task, reward or 0.0, edits.get(on))
        for step, operator, artifact, task, reward, on in rows
    ]


def origins(journal: Journal) -> dict[int, Origin]:
    rows = journal.rows(
        """SELECT json_extract(step, '$.note.edit') AS edit, json_extract(step, '$.note.dev'),
            json_extract(outcome, '$.diff.tasks'), json_extract(step, '$.tasks')
        FROM steps WHERE edit IS NOT NULL"""
    )
    return {
        edit: Origin(json.loads(named or "[]") or json.loads(given), version)
        for edit, version, named, given in rows
    }


def spans(journal: Journal, run: Stored) -> list[Span]:
    """From each step's first call to the end of its last. A call lost in a crash has no end."""
    ((latest,),) = journal.rows("SELECT max(ifnull(ended, started)) FROM calls")
    rows = journal.rows(
        """SELECT json_extract(steps.step, '$.operator'), min(started), max(ifnull(ended, ?))
        FROM calls JOIN steps ON steps.id = calls.step
        WHERE ended IS NOT NULL OR (status = 'open' AND ?) GROUP BY calls.step""",
        latest,
        run.state == "running",
    )
    return [Span(*row) for row in rows]


def first_score(journal: Journal) -> Evaluation | None:
    """The first evaluation that worked, which names the objective before there is a result."""
    for (number,) in journal.rows(
        """SELECT id FROM steps WHERE json_extract(step, '$.operator') = ?
            AND json_type(outcome, '$.evaluation.failure') = 'null' ORDER BY id LIMIT 1""",
        EVALUATE,
    ):
        outcome = journal.step(number)[1]
        return outcome.evaluation if outcome else None
    return None
