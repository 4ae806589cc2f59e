"""The `exact`, `contains`, `f1`, `regex`, `choice` and `json` scorers."""

from __future__ import annotations

import json
import re
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from evograft.core.errors import InputError
from evograft.core.parsing import find_json_values
from evograft.core.task import Score, Task
from evograft.core.text import as_text, one_line
from evograft.scoring.base import (
    CORRECT,
    LETTER,
    Scorer,
    folded,
    layers,
    list_gold_answers,
    no_gold,
    normalise_gold,
    shown,
    tokens,
    whole,
    wrong,
)

ARTICLES = {"a", "an", "the"}
SEARCHED_CHARACTERS = 10_000  # a user's pattern can take more than linear time

LETTERS = tuple("ABCDEFGHIJ")
_VERDICT = re.compile(
    r"\b(?:answer|choice|label|category)[*\"]*+(?: is\b:?|:)[\s*]*+|\\boxed\{", re.IGNORECASE
)
_LETTER = re.compile(
    rf"""(?<!{LETTER})(?<!\w[-.'\u2019])
    (?! I(?:['\u2019]|\ (?!(?:is|or|and)\b)[a-z])                   # the pronoun
      | (?:^|(?<=[.!?]\ ))A\ (?!(?:is|or|and|because)\b)[a-z] )     # the article
    (?:[A-Z] | (?<=\()[a-z](?=\)) | ^[a-z](?=[).]|$))
    (?!{LETTER}|[-.+]\w|\+\+)""",
    re.VERBOSE | re.MULTILINE,
)
_NEGATION = re.compile(r"(?:\bnot|n't) [(*\"'`]*\Z", re.IGNORECASE)
_ALTERNATIVE = re.compile(
    r"\A\W*(?:and\W*)?\Z|\b(?:or|maybe|perhaps|possibly|also)\b|\n\W*\Z|\(\Z", re.IGNORECASE
)

LISTED_FIELDS = 8


class _GoldTextScorer(Scorer):
    def _expected(self, task: Task) -> list[str]:
        return list_gold_answers(task)


@dataclass(frozen=True)
class Exact(_GoldTextScorer):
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
class Contains(_GoldTextScorer):
    def _compare(self, expected: list[str], answer: str) -> Score:
        if _contains(expected, answer):
            return CORRECT
        return wrong(expected, answer, "The answer does not appear in the reply as whole words.")


@dataclass(frozen=True)
class F1(_GoldTextScorer):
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
        expected = list_gold_answers(task)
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
    return not set(layers(answer)).isdisjoint(map(normalise_gold, expected))


def _contains(expected: list[str], answer: str) -> bool:
    return whole(map(normalise_gold, expected)).search(folded(answer)) is not None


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


@dataclass(frozen=True)
class ChoiceScorer(Scorer):
    """`choices` are the labels to choose from: by default, the letters A to J."""

    choices: Sequence[str] = LETTERS

    def __post_init__(self) -> None:
        if not isinstance(self.choices, list | tuple) or len(self._labels) < 2:
            raise InputError(
                "choices must be a list of two or more labels, such as ['yes', 'no'], "
                f"not {one_line(repr(self.choices))}."
            )

    @cached_property
    def _labels(self) -> dict[str, str]:
        labels = (as_text(choice).strip() for choice in self.choices)
        return {normalise_gold(label): label for label in labels if label}

    @cached_property
    def _are_letters(self) -> bool:
        return all(re.fullmatch("[a-z]", label) for label in self._labels)

    @cached_property
    def _mention(self) -> re.Pattern[str]:
        return _LETTER if self._are_letters else whole(self._labels)

    def _expected(self, task: Task) -> list[str]:
        expected = []
        for gold in list_gold_answers(task):
            if (label := self._alone(gold)) is None:
                raise InputError(
                    f"Its gold answer, {shown(gold)}, is not among the choices "
                    f"({self._listed()}). Correct it, or pass every label in choices=."
                )
            expected.append(label)
        return expected

    def _compare(self, expected: list[str], answer: str) -> Score:
        chosen = self._chosen(answer)
        if not chosen:
            return wrong(expected, answer, f"It names none of the choices: {self._listed()}.")
        if len(chosen) > 1:
            return wrong(expected, ", ".join(chosen), "It names several choices. Give only one.")
        return CORRECT if chosen[0] in expected else wrong(expected, chosen[0])

    def _listed(self) -> str:
        return one_line(", ".join(self._labels.values()), 200)

    def _alone(self, text: str) -> str | None:
        """The choice that is the whole text."""
        for layer in layers(text):
            if label := self._labels.get(layer) or self._labels.get(layer.strip("()[]")):
                return label
        return None

    def _chosen(self, answer: str) -> list[str]:
        """A stated verdict outranks the options that were weighed on the way to it."""
        if label := self._alone(answer):
            return [label]
        for verdict in deque(_VERDICT.finditer(answer), maxlen=1):
            if chosen := self._named(answer[verdict.end() :].partition("\n")[0], stated=True):
                return chosen
        return self._named(answer, stated=False)

    def _named(self, text: str, *, stated: bool) -> list[str]:
        text = text if self._are_letters else "\n".join(map(folded, text.split("\n")))
        mentions = [
            match
            for match in self._mention.finditer(text)
            if match[0].lower() in self._labels
            and not _NEGATION.search(text, max(0, match.start() - 8), match.start())
        ]
        named = list(dict.fromkeys(self._labels[match[0].lower()] for match in mentions))
        return named[:1] if len(named) > 1 and _commits(text, mentions, stated) else named


def _commits(text: str, mentions: list[re.Match[str]], stated: bool) -> bool:
    """Whether the text opens with its choice, and offers no other as an alternative."""
    first = mentions[0]
    if re.search(r"\w", text[: first.start()]):
        return False
    if not stated and not re.match(r"\**[).:\n]", text[first.end() :]):
        return False
    end = first.end()
    for mention in mentions[1:]:
        between, end = text[end : mention.start()], mention.end()
        listed = text.startswith((")", ":"), end)
        if mention[0] != first[0] and (listed or _ALTERNATIVE.search(between[-40:])):
            return False
    return True


@dataclass(frozen=True)
class JsonScorer(Scorer):
    def _expected(self, task: Task) -> Any:
        if task.gold is None:
            raise no_gold()
        try:
            return json.loads(task.gold_text)
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(
                f"Its gold answer, {shown(str(task.gold))}, is not JSON ({error}). "
                "Correct it, or choose another scorer."
            ) from None

    def _compare(self, expected: Any, answer: str) -> Score:
        values = find_json_values(answer)
        if not values:
            return wrong([_written(expected)], answer, "The reply holds no valid JSON.")
        found = next((v for v in reversed(values) if type(v) is type(expected)), values[-1])
        if _same(expected, found):
            return CORRECT
        if not (isinstance(expected, dict) and isinstance(found, dict)):
            return wrong([_written(expected)], _written(found))
        keys = list(expected | found)
        faults = [fault for key in keys if (fault := _fault(key, expected, found))]
        right = len(keys) - len(faults)
        summary = f"{right} of {len(keys)} fields are right."
        return Score(right / len(keys), " ".join([summary, *faults[:LISTED_FIELDS]]))


def _same(expected: Any, found: Any) -> bool:
    """Equality, except that true is not 1."""
    if isinstance(expected, dict) and isinstance(found, dict):
        return expected.keys() == found.keys() and all(_same(expected[k], found[k]) for k in found)
    if isinstance(expected, list) and isinstance(found, list):
        return len(expected) == len(found) and all(map(_same, expected, found))
    return isinstance(expected, bool) == isinstance(found, bool) and bool(expected == found)


def _fault(key: str, expected: dict[str, Any], found: dict[str, Any]) -> str:
    if key not in expected:
        return f"{shown(key)} should not be there."
    if key in found and _same(expected[key], found[key]):
        return ""
    seen = f"found {shown(_written(found[key]))}" if key in found else "but it is missing"
    return f"{shown(key)}: expected {shown(_written(expected[key]))}, {seen}."


def _written(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except RecursionError:
        return "(deeply nested JSON)"
