"""Built-in rewards, chosen by name or from the gold answers. Each gives feedback to learn from."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable
from typing import Any

from evograft.core.errors import InputError, unknown_name
from evograft.core.task import Task
from evograft.scoring.base import Scorer, tokenise
from evograft.scoring.judge import JudgeScorer
from evograft.scoring.number import NearScorer, NumberScorer
from evograft.scoring.text import (
    ChoiceScorer,
    ContainsScorer,
    ExactScorer,
    F1Scorer,
    JsonScorer,
    RegexScorer,
)

__all__ = ["SCORER_NAMES", "Scorer", "infer_scorer", "scorer"]

_SCORERS: dict[str, type[Scorer]] = {
    "exact": ExactScorer,
    "contains": ContainsScorer,
    "number": NumberScorer,
    "near": NearScorer,
    "f1": F1Scorer,
    "choice": ChoiceScorer,
    "regex": RegexScorer,
    "json": JsonScorer,
    "judge": JudgeScorer,
}
SCORER_NAMES = tuple(_SCORERS)
SHORT_ANSWER_WORDS = 5
MAX_LABEL_CHARS = 100


def scorer(name: str, **options: Any) -> Scorer:
    """Return a built-in reward, which gives a `Score` for a task and an output.

    Args:
        name: `exact`, `contains`, `number`, `near`, `f1`, `choice`, `regex`, `json` or `judge`.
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
    if any(_may_be_alternatives(task.gold) for task in tasks):
        raise _unclear_scorer("A list of texts may be alternative answers or one JSON array")
    if all(text[0] in "{[" for text in texts) and _can_score(JsonScorer(), tasks):
        return "json"
    if not any(re.match(r"\+|0\d", text) for text in texts) and _can_score(NumberScorer(), tasks):
        return "number"  # 007 and +4420 are codes
    if _can_score(ChoiceScorer(), tasks):
        return "choice"
    distinct = set(texts)
    short = sum(len(tokenise(text)) <= SHORT_ANSWER_WORDS for text in texts) >= 0.9 * len(texts)
    repeated = 3 * len(distinct) <= len(texts)
    if (short or repeated) and max(map(len, distinct)) <= MAX_LABEL_CHARS:
        return "exact"
    raise _unclear_scorer("The gold answers are free text")


def _may_be_alternatives(gold: object) -> bool:
    return isinstance(gold, list) and bool(gold) and all(isinstance(item, str) for item in gold)


def _can_score(candidate: Scorer, tasks: list[Task]) -> bool:
    try:
        candidate.check(tasks)
    except InputError:
        return False
    return True


def _unclear_scorer(cause: str) -> InputError:
    return InputError(
        f"{cause}, so it is not clear how to score them. "
        f"Choose with --score: {', '.join(SCORER_NAMES)}."
    )
