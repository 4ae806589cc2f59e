"""The `exact`, `contains`, `f1`, `regex` and `json` scorers."""

from __future__ import annotations

import json
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from evograft.core.errors import InputError
from evograft.core.parsing import find_json_values
from evograft.core.task import Score, Task
from evograft.scoring.base import (
    CORRECT,
    Scorer,
    add_boundaries,
    missing_gold,
    normalise_gold,
    normalise_text,
    quote_text,
    score_mismatch,
    tokenise,
    unwrap_text,
)
from evograft.scoring.golds import list_gold_answers

# Free text

ARTICLES = {"a", "an", "the"}
SEARCHED_CHARACTERS = 10_000  # a user's pattern can take more than linear time


class _GoldTextScorer(Scorer):
    """A scorer that compares the answer with the task's gold texts."""

    def _expected(self, task: Task) -> list[str]:
        return list_gold_answers(task)


@dataclass(frozen=True)
class ExactScorer(_GoldTextScorer):
    """Gives 1 if the answer is the gold, ignoring case, spacing, quotes and emphasis."""

    def _compare(self, expected: list[str], answer: str) -> Score:
        if _equals(expected, answer):
            return CORRECT
        if _contains(expected, answer):
            why = "The reply holds the right answer, but with extra words. Give the answer alone."
        elif tokenise(answer) and any(tokenise(gold) == tokenise(answer) for gold in expected):
            why = "The words are right, but the punctuation or symbols differ."
        else:
            why = ""
        return score_mismatch(expected, answer, why)


@dataclass(frozen=True)
class ContainsScorer(_GoldTextScorer):
    """Gives 1 if the answer contains the gold as whole words."""

    def _compare(self, expected: list[str], answer: str) -> Score:
        if _contains(expected, answer):
            return CORRECT
        return score_mismatch(
            expected, answer, "The answer does not appear in the reply as whole words."
        )


@dataclass(frozen=True)
class F1Scorer(_GoldTextScorer):
    """Gives the token F1 of the answer and the gold, ignoring punctuation and English articles."""

    def _compare(self, expected: list[str], answer: str) -> Score:
        found = _count_tokens(answer)
        reward, gold = max((_compute_f1(_count_tokens(gold), found), gold) for gold in expected)
        if reward == 1:
            return CORRECT
        differences = {"Missing": _count_tokens(gold) - found, "Extra": found - _count_tokens(gold)}
        why = [
            f"{name} words: {quote_text(' '.join(bag))}."
            for name, bag in differences.items()
            if bag
        ]
        return score_mismatch([gold], answer, " ".join(why), reward)


@dataclass(frozen=True)
class RegexScorer(Scorer):
    """Extracts the answer with `pattern`. With no pattern, the gold is the pattern to find."""

    pattern: str | None = None

    def __post_init__(self) -> None:
        if self.pattern is not None:
            compile_pattern(self.pattern)

    def _expected(self, task: Task) -> list[str]:
        expected = list_gold_answers(task)
        if self.pattern is None:
            for gold in expected:
                compile_pattern(gold)
        return expected

    def _compare(self, expected: list[str], answer: str) -> Score:
        start = max(0, len(answer) - SEARCHED_CHARACTERS)
        if self.pattern is None:
            if any(compile_pattern(gold).search(answer, start) for gold in expected):
                return CORRECT
            return score_mismatch(expected, answer, "The reply does not match that pattern.")
        searched = compile_pattern(self.pattern).finditer(answer, start)
        if not (matches := [match for match in searched if match[0]]):
            why = f"Nothing in the reply matches `{self.pattern}`."
            return score_mismatch(expected, answer, why)
        found = next((group for group in matches[-1].groups() if group is not None), matches[-1][0])
        return CORRECT if _equals(expected, found) else score_mismatch(expected, found)


def _equals(expected: list[str], answer: str) -> bool:
    return not set(unwrap_text(answer)).isdisjoint(map(normalise_gold, expected))


def _contains(expected: list[str], answer: str) -> bool:
    text, phrases = normalise_text(answer), map(normalise_gold, expected)
    return any(
        re.search(re.escape(phrase).join(add_boundaries(phrase)), text)
        for phrase in phrases
        if phrase in text
    )


def _count_tokens(text: str) -> Counter[str]:
    found = tokenise(text)
    return Counter(
        [token for token in found if token not in ARTICLES] or found or [normalise_text(text)]
    )


def _compute_f1(expected: Counter[str], found: Counter[str]) -> float:
    return 2 * (expected & found).total() / (expected.total() + found.total())


def compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, TypeError, OverflowError, RecursionError) as error:
        raise InputError(
            f"{quote_text(str(pattern))} is not a valid regular expression: {error}. "
            "Put a backslash before each symbol that stands for itself."
        ) from None


# JSON

MAX_LISTED_FIELDS = 8


@dataclass(frozen=True)
class JsonScorer(Scorer):
    """Gives 1 if the answer's JSON equals the gold, or an object's share of right fields."""

    def _expected(self, task: Task) -> Any:
        if task.gold is None:
            raise missing_gold()
        try:
            return json.loads(task.gold_text)
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(
                f"Its gold answer, {quote_text(str(task.gold))}, is not JSON ({error}). "
                "Correct it, or choose another scorer."
            ) from None

    def _compare(self, expected: Any, answer: str) -> Score:
        values = find_json_values(answer)
        if not values:
            return score_mismatch(
                [_format_json(expected)], answer, "The reply holds no valid JSON."
            )
        found = next((v for v in reversed(values) if type(v) is type(expected)), values[-1])
        if json_equals(expected, found):
            return CORRECT
        if not (isinstance(expected, dict) and isinstance(found, dict)):
            return score_mismatch([_format_json(expected)], _format_json(found))
        keys = list(expected | found)
        errors = [*filter(None, (_describe_field_error(key, expected, found) for key in keys))]
        right = len(keys) - len(errors)
        summary = f"{right} of {len(keys)} fields are right."
        return Score(right / len(keys), " ".join([summary, *errors[:MAX_LISTED_FIELDS]]))


def json_equals(expected: Any, found: Any) -> bool:
    """Compare JSON values. Unlike with `==`, true does not equal 1."""
    if isinstance(expected, dict) and isinstance(found, dict):
        return expected.keys() == found.keys() and all(
            json_equals(expected[k], found[k]) for k in found
        )
    if isinstance(expected, list) and isinstance(found, list):
        return len(expected) == len(found) and all(map(json_equals, expected, found))
    return isinstance(expected, bool) == isinstance(found, bool) and bool(expected == found)


def _describe_field_error(key: str, expected: dict[str, Any], found: dict[str, Any]) -> str:
    if key not in expected:
        return f"{quote_text(key)} should not be there."
    if key in found and json_equals(expected[key], found[key]):
        return ""
    seen = f"found {quote_text(_format_json(found[key]))}" if key in found else "but it is missing"
    return f"{quote_text(key)}: expected {quote_text(_format_json(expected[key]))}, {seen}."


def _format_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except RecursionError:
        return "(deeply nested JSON)"
