"""Scorers that compare text: `exact`, `contains`, `f1` and `regex`."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass

from evograft.core.errors import InputError
from evograft.core.task import Score, Task
from evograft.scoring.base import CORRECT, Scorer, golds, shown, wrong
from evograft.scoring.matching import bare, folded, layers, tokens, whole

ARTICLES = {"a", "an", "the"}
SEARCHED_CHARACTERS = 10_000  # a user's pattern can take more than linear time


class _AgainstGold(Scorer):
    def _expected(self, task: Task) -> list[str]:
        return golds(task)


@dataclass(frozen=True)
class Exact(_AgainstGold):
    def _compare(self, expected: list[str], answer: str) -> Score:
        if _equals(expected, answer):
            return CORRECT
        if _contains(expected, answer):
            why = "The reply holds the right answer, but with extra words. Give the answer alone."
        elif tokens(answer) and any(tokens(gold) == tokens(answer) for gold in expected):
            why = "The words are right, but the punctuation or symbols differ."
        else:
            why = ""
        return wrong(expected, answer, why)


@dataclass(frozen=True)
class Contains(_AgainstGold):
    def _compare(self, expected: list[str], answer: str) -> Score:
        if _contains(expected, answer):
            return CORRECT
        return wrong(expected, answer, "The answer does not appear in the reply as whole words.")


@dataclass(frozen=True)
class F1(_AgainstGold):
    def _compare(self, expected: list[str], answer: str) -> Score:
        found = _bag(answer)
        reward, gold = max((_f1(_bag(gold), found), gold) for gold in expected)
        if reward == 1:
            return CORRECT
        differences = {"Missing": _bag(gold) - found, "Extra": found - _bag(gold)}
        why = [f"{name} words: {shown(' '.join(bag))}." for name, bag in differences.items() if bag]
        return wrong([gold], answer, " ".join(why), reward)


@dataclass(frozen=True)
class Regex(Scorer):
    """`pattern` extracts the answer. Without it, the gold answer is the pattern to find."""

    pattern: str | None = None

    def __post_init__(self) -> None:
        if self.pattern is not None:
            _compiled(self.pattern)

    def _expected(self, task: Task) -> list[str]:
        expected = golds(task)
        if self.pattern is None:
            for gold in expected:
                _compiled(gold)
        return expected

    def _compare(self, expected: list[str], answer: str) -> Score:
        start = max(0, len(answer) - SEARCHED_CHARACTERS)
        if self.pattern is None:
            if any(_compiled(gold).search(answer, start) for gold in expected):
                return CORRECT
            return wrong(expected, answer, "The reply does not match that pattern.")
        matches = [match for match in _compiled(self.pattern).finditer(answer, start) if match[0]]
        if not matches:
            return wrong(expected, answer, f"Nothing in the reply matches `{self.pattern}`.")
        found = next((group for group in matches[-1].groups() if group is not None), matches[-1][0])
        return CORRECT if _equals(expected, found) else wrong(expected, found)


def _equals(expected: list[str], answer: str) -> bool:
    return not set(layers(answer)).isdisjoint(map(bare, expected))


def _contains(expected: list[str], answer: str) -> bool:
    return whole(map(bare, expected)).search(folded(answer)) is not None


def _bag(text: str) -> Counter[str]:
    found = tokens(text)
    return Counter([token for token in found if token not in ARTICLES] or found or [folded(text)])


def _f1(expected: Counter[str], found: Counter[str]) -> float:
    return 2 * (expected & found).total() / (expected.total() + found.total())


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, TypeError, OverflowError, RecursionError) as error:
        raise InputError(
            f"{shown(str(pattern))} is not a valid regular expression: {error}. "
            "Put a backslash before each symbol that stands for itself."
        ) from None
