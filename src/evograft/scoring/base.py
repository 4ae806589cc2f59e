"""The base class of scorers, and the text normalisation that they share."""

from __future__ import annotations

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from evograft.core.errors import InputError
from evograft.core.parsing import split_reasoning
from evograft.core.task import Score, Task
from evograft.core.text import as_text, one_line

CORRECT = Score(1.0, "Correct.")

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
_PLAIN = str.maketrans("\u2018\u2019\u201c\u201d\u201e\u2212\u2013", '\'\'"""--')
_FENCE = re.compile(r"```[\w+-]*\n(.*)\n```", re.DOTALL)
QUOTES = ('""', "''", "«»", "「」")
EMPHASIS = ("**", "__", "``")
DEEPEST_WRAPPING = 8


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
        return f"{type(self).__name__.removesuffix('Scorer').lower()}({', '.join(options)})"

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
        """What `_check_cut` needs from the task, or an `InputError`."""

    @abstractmethod
    def _compare(self, expected: Any, answer: str) -> Score: ...


def list_gold_answers(task: Task) -> list[str]:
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


def folded(text: str) -> str:
    """Sets aside letter case, spacing and typography."""
    return " ".join(unicodedata.normalize("NFC", text).translate(_PLAIN).lower().split())


def layers(text: str, wrappers: tuple[str, ...] = QUOTES + EMPHASIS) -> list[str]:
    """The folded text, then what is left as each wrapper or final full stop comes off."""
    fenced = _FENCE.fullmatch(text)
    found = [folded(fenced[1] if fenced else text)]
    while len(found) <= DEEPEST_WRAPPING and len(text := found[-1]) > 1:
        if text[-1] in ".。" and text[-2] != ".":
            found.append(text[:-1].strip())
        elif text[0] + text[-1] in wrappers and text[1:-1].strip():
            found.append(text[1:-1].strip())
        else:
            break
    return found


def normalise_gold(gold: str) -> str:
    """A gold answer keeps its stars and underscores: `__init__` is not `init`."""
    return layers(gold, QUOTES)[-1]


def whole(phrases: Iterable[str]) -> re.Pattern[str]:
    """Finds the folded phrases where they are not part of a longer word, number or phrase."""
    return re.compile("|".join(map(_bounded, sorted(phrases, key=len, reverse=True))))


def _bounded(phrase: str) -> str:
    # The guards on the left look back over the phrase, so that a search can skip to its text.
    text = re.escape(phrase)
    before, after = [], []
    if re.match(LETTER, phrase[0]) or re.match(r"[-.]\d", phrase):
        before += [LETTER, f"{LETTER}_"]
    if phrase[0].isdecimal():
        before += [r"\d[.,/:]", r"(?<![\w.])[-.]"]
    if re.match(LETTER, phrase[-1]):
        after += [f"_?{LETTER}", r"\+\+|#|'t\b"]
    if phrase[-1].isdecimal():
        after += [r"[.,/:]\d"]
    guards = [f"(?<!{guard}{text})" for guard in before] + [f"(?!{guard})" for guard in after]
    return text + "".join(guards)


def tokens(text: str) -> list[str]:
    """Words and numbers, and single characters where a script has no spaces."""
    return _TOKEN.findall(folded(text))
