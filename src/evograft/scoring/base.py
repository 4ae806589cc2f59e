"""The base class of scorers, and the text normalisation that they share."""

from __future__ import annotations

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Self

from evograft.core.errors import InputError, refuse_faults
from evograft.core.parsing import split_reasoning, strip_fence
from evograft.core.task import Score, Task
from evograft.core.text import as_text, one_line

CORRECT = Score(1.0, "Correct.")


class Scorer(ABC):
    """The base class of the built-in rewards. Call one with a task and an output to get a `Score`.

    It removes inline reasoning and scores an empty answer 0. A subclass does the comparison.
    """

    def __call__(self, task: Task, output: str) -> Score:
        expected = self._expected(task)
        answer, reasoning = split_reasoning("" if output is None else as_text(output))
        if not answer.strip():
            cause = "holds only reasoning, with no answer after it" if reasoning else "is empty"
            wanted = f" Expected {quote_text(task.gold_text)}." if task.gold_text else ""
            return Score(0.0, f"The reply {cause}.{wanted}")
        return self._compare(expected, answer.strip())

    @property
    def identity(self) -> str:
        """The scorer's name and options, which a run saves and a resume must match."""
        name = type(self).__name__
        if type(self).__module__.startswith("evograft.scoring."):
            name = name.removesuffix("Scorer")
        options = [
            f"{key}={value!r}"
            for key, value in vars(self).items()
            if not (callable(value) or isinstance(getattr(type(self), key, None), cached_property))
        ]
        return f"{name.lower()}({', '.join(options)})"

    def check(self, tasks: Iterable[Task]) -> None:
        """Raise `InputError`, before anything is spent, if any task cannot be scored."""
        faults = []
        for number, task in enumerate(tasks, 1):
            try:
                self._expected(task)
            except InputError as error:
                name = f"Task {number} ({quote_text(task.prompt, 50)})"
                faults.append((name, f" cannot be scored. {error}"))
        refuse_faults(faults, "task")

    def for_tasks(self, tasks: Iterable[Task]) -> Self:
        """Return a scorer that knows what all the gold answers show, such as their labels."""
        return self

    def describe(self, task: Task) -> str:
        """Say in one line how the task is scored, and against what."""
        gold = f", against {quote_text(task.gold_text)}" if task.gold_text else ""
        return f"By the {self.identity.partition('(')[0]!r} scorer{gold}."

    @abstractmethod
    def _expected(self, task: Task) -> Any:
        """Return what `_compare` needs from the task, or raise `InputError`."""

    @abstractmethod
    def _compare(self, expected: Any, answer: str) -> Score: ...


def missing_gold() -> InputError:
    return InputError(
        "It has no gold answer. Name the gold column with --gold (gold= in Python), "
        "or use the 'judge' scorer, which needs none."
    )


def quote_text(text: str, limit: int = 120) -> str:
    return repr(one_line(text, limit))


def score_mismatch(
    expected: list[str], found: str | None, why: str = "", reward: float = 0.0
) -> Score:
    """Return a score whose feedback says what was expected and what was found."""
    wanted = " or ".join(map(quote_text, expected[:5]))
    seen = "" if found is None else f", found {quote_text(found)}"
    return Score(reward, f"Expected {wanted}{seen}. {why}".strip())


# Normalising text

# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han, and Hangul, whose particles join the word.
_UNSPACED = (
    r"\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
)
_MARKS = r"\u0300-\u036f\u064b-\u065f\u0900-\u0963\u0966-\u0dff"  # `\w` leaves out vowel signs
LETTER = rf"(?:[^\W_{_UNSPACED}]|[{_MARKS}])"
"""A letter or digit of a script that puts spaces between words."""

_TOKEN = re.compile(
    rf"(?:(?<!\w)-)?\d++(?:[.,]\d++)*+{LETTER}*+|{LETTER}++(?:\+\+|#)?|[{_UNSPACED}]"
)
_TO_ASCII = str.maketrans("\u2018\u2019\u201c\u201d\u201e\u2212\u2013", '\'\'"""--')
QUOTES = ('""', "''", "«»", "「」")
EMPHASIS = ("**", "__", "``")
MAX_WRAPPERS = 8


def normalise_text(text: str) -> str:
    """Normalise letter case, spacing and typography."""
    return " ".join(unicodedata.normalize("NFC", text).translate(_TO_ASCII).lower().split())


def unwrap_text(text: str, wrappers: tuple[str, ...] = QUOTES + EMPHASIS) -> list[str]:
    """List the normalised text, then what remains as each wrapper or final full stop is removed."""
    found = [normalise_text(strip_fence(text))]
    while len(found) <= MAX_WRAPPERS and len(text := found[-1]) > 1:
        if text[-1] in ".。" and text[-2] != ".":
            found.append(text[:-1].strip())
        elif text[0] + text[-1] in wrappers and text[1:-1].strip():
            found.append(text[1:-1].strip())
        else:
            break
    return found


def normalise_gold(gold: str) -> str:
    """Normalise a gold answer, keeping its stars and underscores: `__init__` is not `init`."""
    return unwrap_text(gold, QUOTES)[-1]


def add_boundaries(phrase: str) -> tuple[str, str]:
    """Return the patterns that keep a phrase from matching inside a longer word or number."""
    before, after = [], []
    if re.match(LETTER, phrase[0]) or re.match(r"[-.]\d", phrase):
        before += [LETTER, f"{LETTER}_"]
    if phrase[0].isdecimal():
        before += [r"\d[.,/:]", r"(?<![\w.])[-.]"]
    if re.match(LETTER, phrase[-1]):
        after += [f"_?{LETTER}", r"\+\+|#|'t\b"]
    if phrase[-1].isdecimal():
        after += [r"[.,/:]\d"]
    return "".join(f"(?<!{each})" for each in before), "".join(f"(?!{each})" for each in after)


def tokenise(text: str) -> list[str]:
    """Split a text into words and numbers, or into characters where the script has no spaces."""
    return _TOKEN.findall(normalise_text(text))
