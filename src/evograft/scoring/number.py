"""The `number` and `near` scorers."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from evograft.core.errors import InputError
from evograft.core.numbers import DecimalMark
from evograft.core.task import Task
from evograft.scoring.base import quote_text
from evograft.scoring.golds import GoldColumn, list_gold_answers, strip_solution
from evograft.scoring.mathematics import are_equivalent
from evograft.scoring.numerals import Quantity, find_numbers, parse_quantity, read_result, unscale
from evograft.scoring.reading import Expected, Reading, ReadingScorer
from evograft.scoring.replies import ReplyText, plain_text

ROUNDING = Fraction(1, 10**12)  # a gold answer with decimals may have a float's rounding error
_TOLERANCE_WEIGHTS = {
    t: 1 / (1 + 20 * t) for t in map(Fraction, ("0", "0.01", "0.025", "0.05", "0.1"))
}


@dataclass(frozen=True)
class NumberScorer(ReadingScorer):
    """Gives 1 if the number that a reply answers with is within the absolute `tolerance`."""

    tolerance: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.tolerance, int | float) or not 0 <= self.tolerance < math.inf:
            raise InputError(f"tolerance must be a number, 0 or more, not {self.tolerance!r}.")

    def _expected(self, task: Task) -> list[Expected]:
        expected = []
        for gold in map(strip_solution, list_gold_answers(task)):
            if not (number := expect_number(gold, task, self.column, self._grade)):
                raise InputError(
                    f"Its gold answer, {quote_text(gold)}, is not a number. Write it like 1234.5, "
                    "with no unit, or choose another scorer."
                )
            expected.append(number)
        return expected

    def _grade(self, gold: Quantity, found: Quantity) -> float:
        return _is_close(gold, found, self.tolerance)


class NearScorer(NumberScorer):
    """Gives part marks: the weighted share of five relative tolerances that the number meets."""

    def __init__(self) -> None:
        super().__init__()

    def _grade(self, gold: Quantity, found: Quantity) -> float:
        error, size = abs(found.value - gold.value), abs(gold.value)
        held = sum(weight for share, weight in _TOLERANCE_WEIGHTS.items() if error <= share * size)
        return super()._grade(gold, found) or float(held / sum(_TOLERANCE_WEIGHTS.values()))


def _is_close(gold: Quantity, found: Quantity, tolerance: float = 0.0) -> float:
    """Compare two numbers. If only one has a percent sign, 50% equals both 50 and 0.5."""
    rescaled = found.value * 100**gold.percent / 100**found.percent
    noise = 0 if gold.value.denominator == 1 else abs(gold.value) * ROUNDING
    difference = min(abs(found.value - gold.value), abs(rescaled - gold.value))
    return float(difference <= Fraction(str(float(tolerance))) + noise)


def parse_gold_number(gold: str, mark: DecimalMark = ".") -> Quantity | None:
    """Parse a gold that is a number in digits, perhaps between LaTeX's dollar signs."""
    text = re.sub(r"^\$(.+)\$$", r"\1", plain_text(gold).strip().removesuffix("."))
    return parse_quantity(text, mark) if re.search(r"\d", text) else None


def expect_number(
    gold: str,
    task: Task,
    column: GoldColumn,
    grade: Callable[[Quantity, Quantity], float] = _is_close,
) -> Expected | None:
    """Expect a number, or return None if the gold is not one."""
    mark = column.decimal_mark
    if not (wanted := parse_gold_number(gold, mark)):
        return None

    def read(reply: ReplyText) -> Reading:
        chosen = read_result(reply, task.question, lambda text: find_numbers(text, mark))
        texts = [reply.text[each.start : each.end].strip() for each in chosen]
        if len(texts) != 1:
            return Reading(texts)
        if found := parse_quantity(_drop_rating_scale(texts[0], column), mark):
            if found.scale and re.search(rf"(?i)\bin {found.scale}s\b", task.question):
                found = unscale(found)
            # Under a decimal comma, a model may still write 1.125 for 1,125.
            other = parse_quantity(texts[0]) if mark == "," and "," not in texts[0] else None
            return Reading(texts, max(grade(wanted, each) for each in (found, other) if each))
        # A sum that is not stated as the answer is working that was left unfinished.
        is_answer = reply.is_stated(chosen[0]) or re.search(r"[\^²³√]|sqrt|frac", texts[0])
        return Reading(texts, bool(is_answer) and are_equivalent(_as_latex(wanted), texts[0]))

    return Expected(gold, "a number", read, lambda text: parse_gold_number(text, mark))


def _drop_rating_scale(text: str, column: GoldColumn) -> str:
    """Read `4/5` as 4, where the golds are ratings."""
    rating = re.fullmatch(r"(\d+)/(5|10)", text)
    is_scale = rating and column.top and int(rating[2]) == (5 if column.top <= 5 else 10)
    return rating[1] if rating and is_scale else text


def _as_latex(number: Quantity) -> str:
    top, bottom = number.value.as_integer_ratio()
    return str(top) if bottom == 1 else rf"\frac{{{top}}}{{{bottom}}}"
