"""The base class of the scorers that find the answer in a reply, however it is worded."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from evograft.core.task import Score, Task
from evograft.core.text import one_line
from evograft.scoring.base import CORRECT, Scorer, quote_text, score_mismatch
from evograft.scoring.golds import GoldColumn, read_column
from evograft.scoring.replies import ReplyText


class Reading(NamedTuple):
    """The answers that a reply gives, and the reward that it gets if it gives just one."""

    answers: Sequence[str]
    reward: float = 0.0


@dataclass(frozen=True)
class Expected:
    """One right answer to a task, and how to read a reply for an answer of its kind.

    `kind` completes "Read as...", and `is_bare` says whether a text is such an answer alone.
    """

    gold: str
    kind: str
    read: Callable[[ReplyText], Reading]
    is_bare: Callable[[str], object]


class ReadingScorer(Scorer):
    """Scores the one answer that a reply commits to, against each right answer in turn."""

    @cached_property
    def column(self) -> GoldColumn:
        """What the gold answers show. Until `for_tasks` has seen them, that is nothing."""
        return GoldColumn()

    def for_tasks(self, tasks: Iterable[Task]) -> Self:
        fitted = copy(self)
        vars(fitted)["column"] = self._read_column(tasks)
        return fitted

    def check(self, tasks: Iterable[Task]) -> None:
        tasks = [*tasks]
        Scorer.check(self if self.column != GoldColumn() else self.for_tasks(tasks), tasks)

    def describe(self, task: Task) -> str:
        expected = self._expected(task)
        golds = " or ".join(quote_text(each.gold, 60) for each in expected[:5])
        return f"The reply is read for {expected[0].kind}, which must be {golds}."

    def is_bare(self, task: Task, output: str) -> bool:
        """Return whether an output is an answer and nothing else, be it right or wrong."""
        return any(each.is_bare(output.strip().removesuffix(".")) for each in self._expected(task))

    def _read_column(self, tasks: Iterable[Task]) -> GoldColumn:
        return read_column(tasks)

    @abstractmethod
    def _expected(self, task: Task) -> list[Expected]: ...

    def _compare(self, expected: list[Expected], answer: str) -> Score:
        reply, golds = ReplyText(answer), [each.gold for each in expected]
        readings = [each.read(reply) for each in expected]
        answers, reward = max(
            readings, key=lambda each: (len(each.answers) == 1) * (1 + each.reward)
        )
        if not answers:
            return score_mismatch(golds, answer, f"It does not give {expected[0].kind}.")
        if len(answers) > 1:
            found = one_line(", ".join(answers), 200)
            return score_mismatch(golds, found, "It gives several answers. Give only one.")
        return CORRECT if reward == 1 else score_mismatch(golds, answers[0], reward=float(reward))
