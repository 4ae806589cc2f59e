"""What every scorer does around its own comparison."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from evograft.core.errors import InputError
from evograft.core.reasoning import split_reasoning
from evograft.core.task import Score, Task
from evograft.core.text import as_text, one_line

CORRECT = Score(1.0, "Correct.")


class Scorer(ABC):
    """A reward: call it with a task and an output."""

    def __call__(self, task: Task, output: str) -> Score:
        expected = self._expected(task)
        answer, reasoning = split_reasoning("" if output is None else as_text(output))
        if not answer.strip():
            cause = "holds only reasoning, with no answer after it" if reasoning else "is empty"
            wanted = f" Expected {shown(task.gold_text)}." if task.gold_text else ""
            return Score(0.0, f"The reply {cause}.{wanted}")
        return self._compare(expected, answer.strip())

    @property
    def identity(self) -> str:
        """Its kind and options, which a resumed run has to keep."""
        options = [f"{name}={value!r}" for name, value in vars(self).items() if not callable(value)]
        return f"{type(self).__name__.lower()}({', '.join(options)})"

    def check(self, tasks: Iterable[Task]) -> None:
        """Refuse, before anything is spent, a task that cannot be scored."""
        for number, task in enumerate(tasks, 1):
            try:
                self._expected(task)
            except InputError as error:
                raise InputError(
                    f"Task {number} ({shown(task.prompt, 50)}) cannot be scored. {error}"
                ) from None

    @abstractmethod
    def _expected(self, task: Task) -> Any:
        """What `_compare` needs from the task, or an `InputError`."""

    @abstractmethod
    def _compare(self, expected: Any, answer: str) -> Score: ...


def golds(task: Task) -> list[str]:
    """The answers that are right. A list means any of its items."""
    items = task.gold if isinstance(task.gold, list | tuple) else [task.gold]
    texts = [as_text(item).strip() for item in items if item is not None]
    if not any(texts):
        raise no_gold()
    return [text for text in texts if text]


def no_gold() -> InputError:
    return InputError(
        "It has no gold answer. Name the gold column with --gold (gold= in Python), "
        "or use the 'judge' scorer, which needs none."
    )


def shown(text: str, limit: int = 120) -> str:
    return repr(one_line(text, limit))


def wrong(expected: list[str], found: str | None, why: str = "", reward: float = 0.0) -> Score:
    wanted = " or ".join(map(shown, expected[:5]))
    seen = "" if found is None else f", found {shown(found)}"
    return Score(reward, f"Expected {wanted}{seen}. {why}".strip())
