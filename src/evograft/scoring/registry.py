"""Chooses a scorer, by name or from the gold answers."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable
from typing import Any

from evograft.core.errors import InputError, unknown_name
from evograft.core.task import Task
from evograft.scoring.base import Scorer, tokens
from evograft.scoring.judge import JudgeScorer
from evograft.scoring.number import Near, Number
from evograft.scoring.text import F1, ChoiceScorer, Contains, Exact, JsonScorer, Regex

_SCORERS: dict[str, type[Scorer]] = {
    "exact": Exact,
    "contains": Contains,
    "number": Number,
    "near": Near,
    "f1": F1,
    "choice": ChoiceScorer,
    "regex": Regex,
    "json": JsonScorer,
    "judge": JudgeScorer,
}
SCORER_NAMES = tuple(_SCORERS)
SHORT_ANSWER = 5  # words
LONGEST_LABEL = 100  # characters


def scorer(name: str, **options: Any) -> Scorer:
    """A built-in reward, by name.

    The names, with their options: `exact`, `contains`, `number` (`tolerance`), `near`, `f1`,
    `choice` (`choices`), `regex` (`pattern`), `json` and `judge` (`model`, `rubric`).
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
    """What `scorer` would make this reward from, if it is built in and needs no model."""
    for name, kind in _SCORERS.items():
        if type(reward) is kind and kind is not JudgeScorer:
            options = inspect.signature(kind).parameters
            return {"name": name, **{option: getattr(reward, option) for option in options}}
    return None


def infer_scorer(tasks: Iterable[Task]) -> str:
    """The name of the scorer that the gold answers call for. Refuses if they leave doubt."""
    tasks = list(tasks)
    texts = [task.gold_text.strip() for task in tasks]
    if not texts or not all(texts):
        raise _in_doubt("Not every task has a gold answer (--gold names their column)")
    if any(_may_be_alternatives(task.gold) for task in tasks):
        raise _in_doubt("A list of texts may be alternative answers or one JSON array")
    if all(text[0] in "{[" for text in texts) and _suits(JsonScorer(), tasks):
        return "json"
    if not any(re.match(r"\+|0\d", text) for text in texts) and _suits(Number(), tasks):
        return "number"  # 007 and +4420 are codes
    if _suits(ChoiceScorer(), tasks):
        return "choice"
    distinct = set(texts)
    short = sum(len(tokens(text)) <= SHORT_ANSWER for text in texts) >= 0.9 * len(texts)
    repeated = 3 * len(distinct) <= len(texts)
    if (short or repeated) and max(map(len, distinct)) <= LONGEST_LABEL:
        return "exact"
    raise _in_doubt("The gold answers are free text")


def _may_be_alternatives(gold: object) -> bool:
    return isinstance(gold, list) and bool(gold) and all(isinstance(item, str) for item in gold)


def _suits(candidate: Scorer, tasks: list[Task]) -> bool:
    try:
        candidate.check(tasks)
    except InputError:
        return False
    return True


def _in_doubt(cause: str) -> InputError:
    return InputError(
        f"{cause}, so it is not clear how to score them. "
        f"Choose with --score: {', '.join(SCORER_NAMES)}."
    )
