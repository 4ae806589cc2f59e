"""Built-in rewards, chosen by name or from the gold answers. Each gives feedback to learn from."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from evograft.core.dates import parse_date
from evograft.core.errors import InputError, unknown_name
from evograft.core.task import Task
from evograft.scoring.assertions import AssertScorer, has_assertions
from evograft.scoring.auto import AutoScorer, DateScorer, MathScorer, is_code, is_json
from evograft.scoring.base import Scorer, tokenise
from evograft.scoring.choice import ChoiceScorer, read_letter
from evograft.scoring.golds import (
    MAX_LABEL_CHARS,
    list_spans,
    list_texts,
    read_column,
    strip_solution,
)
from evograft.scoring.judge import JudgeScorer
from evograft.scoring.lists import SetScorer, is_reordering
from evograft.scoring.mathematics import is_expression
from evograft.scoring.number import NearScorer, NumberScorer, parse_gold_number
from evograft.scoring.reading import ReadingScorer
from evograft.scoring.text import ContainsScorer, ExactScorer, F1Scorer, JsonScorer, RegexScorer

__all__ = ["SCORER_NAMES", "Scorer", "infer_scorer", "scorer"]

_SCORERS: dict[str, type[Scorer]] = {
    "auto": AutoScorer,
    "exact": ExactScorer,
    "contains": ContainsScorer,
    "number": NumberScorer,
    "near": NearScorer,
    "f1": F1Scorer,
    "choice": ChoiceScorer,
    "math": MathScorer,
    "date": DateScorer,
    "set": SetScorer,
    "assert": AssertScorer,
    "regex": RegexScorer,
    "json": JsonScorer,
    "judge": JudgeScorer,
}
SCORER_NAMES = tuple(_SCORERS)
SHORT_ANSWER_WORDS = 5


def scorer(name: str, **options: Any) -> Scorer:
    """Return a built-in reward, which gives a `Score` for a task and an output.

    Args:
        name: `auto`, `exact`, `contains`, `number`, `near`, `f1`, `choice`, `math`, `date`, `set`,
            `assert`, `regex`, `json` or `judge`.
        options: `tolerance` for `number`, `choices` for `choice`, `pattern` for `regex`, and
            `model` and `rubric` for `judge`.

    >>> scorer("number", tolerance=0.01)(Task("What is pi?", "3.14"), "About 3.1416.").reward
    1.0
    """
    if name not in SCORER_NAMES:
        raise unknown_name("scorer", name, SCORER_NAMES)
    known = inspect.signature(_SCORERS[name]).parameters
    for option in options:
        if not known:
            raise InputError(f"The {name!r} scorer takes no options. Leave {option}= out.")
        if option not in known:
            raise unknown_name(f"{name} scorer option", option, known)
    return _SCORERS[name](**options)


def get_scorer_arguments(reward: object) -> dict[str, Any] | None:
    """Return the arguments that `scorer` makes this reward from, if it is built in and no judge."""
    for name, kind in _SCORERS.items():
        if type(reward) is kind and kind is not JudgeScorer:
            options = inspect.signature(kind).parameters
            return {"name": name, **{option: getattr(reward, option) for option in options}}
    return None


def infer_scorer(tasks: Iterable[Task]) -> str:
    """Return the name of the scorer that suits the gold answers. Raise `InputError` if unclear.

    >>> infer_scorer([Task("How many eggs are left?", "18")])
    'number'
    """
    tasks = list(tasks)
    texts = [task.gold_text.strip() for task in tasks]
    if not texts or not all(texts):
        raise _unclear_scorer("Not every task has a gold answer (--gold names their column)")
    if any(map(has_assertions, tasks)):
        return "assert"
    if all(map(is_json, tasks)):
        return "json"
    answers = {text: strip_solution(text) for text in texts}
    if all(parse_gold_number(each) and not is_code(each) for each in answers.values()):
        return "number"
    if all(map(read_letter, answers)):
        return "choice"
    written = (text for text, task in zip(texts, tasks, strict=True) if not is_reordering(task))
    free = [text for text in written if answers[text] == text and _is_free_text(text)]
    is_repeated = 3 * len({*free}) <= len(free)
    are_labels = is_repeated and max(map(len, free), default=0) <= MAX_LABEL_CHARS
    if len(free) <= 0.1 * len(texts) or are_labels or read_column(tasks).is_set:
        return "auto"
    raise _unclear_scorer("The gold answers are free text")


def make_bare_check(reward: object, tasks: Iterable[Task]) -> Callable[[Task, str], bool] | None:
    """Return a test of whether an output is an answer alone, if that has meaning for a reward."""
    if isinstance(reward, ExactScorer):
        with suppress(InputError):
            reward = AutoScorer().for_tasks(tasks)
    return reward.is_bare if isinstance(reward, ReadingScorer) else None


def is_for_labels(reward: object) -> bool:
    """Return whether a reward reads replies for one of the labels of its tasks."""
    return isinstance(reward, AutoScorer) and reward.column.is_labels and not reward.column.is_set


def _is_free_text(gold: str) -> bool:
    if len(tokenise(gold)) <= SHORT_ANSWER_WORDS or is_json(Task(gold=gold)):
        return False
    return not (list_spans(gold) or list_texts(gold) or is_expression(gold) or parse_date(gold))


def _unclear_scorer(cause: str) -> InputError:
    return InputError(
        f"{cause}, so it is not clear how to score them. "
        f"Choose with --score: {', '.join(SCORER_NAMES)}."
    )
