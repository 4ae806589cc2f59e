"""Reads a reply's final answer, for the `number` and `near` scorers and for majority votes."""

from __future__ import annotations

import math
import re
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from evograft.core.errors import InputError
from evograft.core.task import Score, Task
from evograft.scoring.base import (
    CORRECT,
    Scorer,
    list_gold_answers,
    quote_text,
    score_mismatch,
    unwrap_text,
)

MAX_NUMBER_CHARS = 400
ROUNDING = Fraction(1, 10**12)  # a gold answer with decimals may have a float's rounding error
_NUMBER = re.compile(
    r"""(?<![A-Za-z\d^])
    (?P<minus>(?<![)%])-)? (?:[$€£¥₹]\ ?(?P<inner_minus>-)?)?
    (?: (?:(?P<whole>\d++)\ )? (?P<top>\d++)/(?P<bottom>\d++)(?![.,]\d)
      | (?P<digits>\d++(?:[.,]\d++)*+ | (?<!\.)\.\d++) (?P<exponent>[eE][-+]?\d{1,3}(?!\d))? )
    (?P<percent>\ ?%)?""",
    re.VERBOSE,
)
_GROUPED = re.compile(r"(?:\d*|[1-9]\d{0,2}(?:,\d{2,3})*,\d{3})(?:\.\d+)?")
_DECIMAL_COMMA = re.compile(r"(?:\d+|[1-9]\d{0,2}(?:\.\d{3})+),\d+")
_TYPESET = (
    (re.compile(r"\u2212|(?<!\w)\u2013"), "-"),
    (re.compile(r"(?<=\d)(?:\{,\}|,?\\[,!]|[\u00a0\u2009\u202f])(?=\d{3})"), ","),
    (re.compile(r"(?<=\d)(?=\\[dt]?frac)"), " "),
    (re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}"), r"\1/\2"),
    (re.compile(r"\^\{\d+\}|\\(?=[$%])|\*\*"), ""),
)
_AFTER_HASHES = re.compile(r"####(?!#) *+(?!\d++[.)] )(.*)")  # not a numbered Markdown heading
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]{0,200}+\}){0,200}+)\}")
_DECLARED = re.compile(r"(?i)\banswer(?: is\b:?|\**:)[ *]*+(\S.*)")
_TOLERANCE_WEIGHTS = {
    t: 1 / (1 + 20 * t) for t in map(Fraction, ("0", "0.01", "0.025", "0.05", "0.1"))
}


class ParsedNumber(NamedTuple):
    """A number as written, its exact value, and whether a percent sign follows it."""

    text: str
    value: Fraction
    percent: bool


@dataclass(frozen=True)
class NumberScorer(Scorer):
    """Gives 1 if the reply's final number is within the absolute `tolerance` of the gold."""

    tolerance: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.tolerance, int | float) or not 0 <= self.tolerance < math.inf:
            raise InputError(f"tolerance must be a number, 0 or more, not {self.tolerance!r}.")

    def _expected(self, task: Task) -> list[ParsedNumber]:
        expected = []
        for gold in list_gold_answers(task):
            if (quantity := _parse_gold(gold)) is None:
                raise InputError(
                    f"Its gold answer, {quote_text(gold)}, is not a number. Write it like 1234.5, "
                    "with no unit, or choose another scorer."
                )
            expected.append(quantity)
        return expected

    def _compare(self, expected: list[ParsedNumber], answer: str) -> Score:
        texts = [gold.text for gold in expected]
        match, where = _find_final_number(_remove_typesetting(answer))
        found = _parse_number(match) if match else None
        if found is None:
            return score_mismatch(
                texts, match[0] if match else answer, f"No number can be read {where}."
            )
        if any(self._is_close(gold, found) for gold in expected):
            return CORRECT
        return score_mismatch(texts, found.text, f"The answer was read {where}.")

    def _is_close(self, gold: ParsedNumber, found: ParsedNumber) -> bool:
        """Compare two numbers. If only one has a percent sign, 50% equals both 50 and 0.5."""
        rescaled = found.value * 100**gold.percent / 100**found.percent
        noise = 0 if gold.value.denominator == 1 else abs(gold.value) * ROUNDING
        difference = min(abs(found.value - gold.value), abs(rescaled - gold.value))
        return difference <= Fraction(str(float(self.tolerance))) + noise


class NearScorer(NumberScorer):
    """Gives part marks: the weighted share of five relative tolerances that the number meets."""

    def __init__(self) -> None:
        super().__init__()

    def _compare(self, expected: list[ParsedNumber], answer: str) -> Score:
        exact, match = (
            super()._compare(expected, answer),
            _find_final_number(_remove_typesetting(answer))[0],
        )
        if exact.reward or not (found := match and _parse_number(match)):
            return exact
        held = (
            weight
            for share, weight in _TOLERANCE_WEIGHTS.items()
            if any(abs(found.value - gold.value) <= share * abs(gold.value) for gold in expected)
        )
        return Score(float(sum(held) / sum(_TOLERANCE_WEIGHTS.values())), exact.feedback)


def _parse_gold(gold: str) -> ParsedNumber | None:
    """Parse a gold answer that is only a number, or a worked solution that ends `#### 18`."""
    text = _remove_typesetting(gold.rpartition("####")[2]).strip().removesuffix(".").strip("+ €")
    match = _NUMBER.fullmatch(text)
    # Where 3,5 has a decimal comma, 1,234 may have one too, so neither could be trusted.
    return _parse_number(match) if match and _GROUPED.fullmatch(match["digits"] or "") else None


def _remove_typesetting(text: str) -> str:
    for pattern, replacement in _TYPESET:
        text = pattern.sub(replacement, text)
    return text


def _find_final_number(text: str) -> tuple[re.Match[str] | None, str]:
    """Return the match of the reply's final number, and a phrase for where it was looked for."""
    for line in reversed(_AFTER_HASHES.findall(text)):
        if match := _NUMBER.match(line):
            return match, "after ####"
    if boxes := _BOXED.findall(text):
        content = boxes[-1].rpartition("=")[2]
        matches = list(_NUMBER.finditer(content))
        is_number = len(matches) == 1 and not re.search(r"\\(?:sqrt|pi)|\d\^\d", content)
        return matches[0] if is_number else None, r"from \boxed{}"
    last = deque(_NUMBER.finditer(text), maxlen=1)
    return (last[0], "from the last number in the reply") if last else (None, "in the reply")


def _parse_number(match: re.Match[str]) -> ParsedNumber | None:
    if len(match[0]) > MAX_NUMBER_CHARS:
        return None
    digits, exponent = match["digits"], match["exponent"] or ""
    if digits is None:
        if not int(match["bottom"]):
            return None
        value = int(match["whole"] or 0) + Fraction(int(match["top"]), int(match["bottom"]))
    elif _GROUPED.fullmatch(digits):
        value = Fraction(digits.replace(",", "") + exponent)
    elif _DECIMAL_COMMA.fullmatch(digits):
        value = Fraction(digits.replace(".", "").replace(",", ".") + exponent)
    else:
        return None
    negative = match["minus"] or match["inner_minus"]
    return ParsedNumber(match[0], -value if negative else value, bool(match["percent"]))


# Majority votes, for tasks with no gold answer


def majority_vote(replies: Sequence[str]) -> tuple[str, float]:
    """Return the commonest answer and its share of all the replies. Empty replies do not vote."""
    votes = Counter(filter(None, map(extract_answer, replies)))
    answer, count = votes.most_common(1)[0] if votes else ("", 0)
    return answer, count / max(1, len(replies))


def extract_answer(reply: str) -> str:
    """Return the normalised answer: the marked part or the whole, or the number that ends it."""
    text = unwrap_text(_find_marked_answer(reply).strip())[-1]
    return text if (number := _read_closing_number(text)) is None else str(number)


def _find_marked_answer(reply: str) -> str:
    """Return the part of the reply that is marked as its answer, or else the whole reply."""
    for pattern in (_AFTER_HASHES, _BOXED, _DECLARED):
        if marked := pattern.findall(reply):
            return str(marked[-1])
    return reply


def _read_closing_number(text: str) -> Fraction | None:
    last = deque(_NUMBER.finditer(plain := _remove_typesetting(text)), maxlen=1)
    found = _parse_number(last[0]) if last and not plain[last[0].end() :].strip(" $") else None
    return found.value if found else None
