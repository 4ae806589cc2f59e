"""The `auto` scorer, which scores each gold answer by its own kind, and `math` and `date`."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass

from evograft.core.errors import InputError
from evograft.core.task import Task
from evograft.scoring.base import quote_text
from evograft.scoring.choice import expect_label, expect_letter, expect_text, read_letter
from evograft.scoring.dates import expect_date
from evograft.scoring.golds import list_gold_answers, list_spans, list_texts, strip_solution
from evograft.scoring.labels import label_key, list_options
from evograft.scoring.mathematics import expect_expression, is_expression
from evograft.scoring.number import expect_number
from evograft.scoring.numerals import parse_quantity
from evograft.scoring.orders import expect_order, is_reordering
from evograft.scoring.reading import Expected, Reading, ReadingScorer
from evograft.scoring.sets import expect_set
from evograft.scoring.text import JsonScorer


@dataclass(frozen=True)
class AutoScorer(ReadingScorer):
    """Scores each gold by its kind: a label, letter, number, expression, date, set or text."""

    def _expected(self, task: Task) -> list[Expected]:
        golds = list_gold_answers(task)
        if is_json(task):
            return [_expect_json(task)]
        if is_reordering(task):
            return [expect_order(task.gold_text)]
        if self.column.is_set or (
            re.fullmatch(r"[A-Z](?:, ?[A-Z])+", golds[0]) and list_options(task)
        ):
            return [expect_set(task, self.column)]
        expected = [self._expect(gold, golds, task) for gold in golds]
        in_words = (parse_quantity(gold) for gold in golds if gold.isalpha())
        digits = (expect_number(str(each.value), task, self.column) for each in in_words if each)
        return [*expected, *filter(None, digits)]

    def _expect(self, cell: str, golds: list[str], task: Task) -> Expected:
        column, gold = self.column, strip_solution(cell)
        gold = re.sub(r"^\\(?:text|mbox)\w*\{([^{}]*)\}$", r"\1", gold).strip()
        if not is_code(gold) and (number := expect_number(gold, task, column)):
            return number
        if date := expect_date(gold, task, column):
            return date
        letter = read_letter(gold)
        if letter and (letter in list_options(task) or gold.startswith("(")):
            return expect_letter(letter, task, column)
        if is_expression(gold) or (r"\boxed" in cell and not re.fullmatch(r"[A-Za-z ]{3,}", gold)):
            return expect_expression(gold)
        if column.is_labels and len(golds) == 1 and label_key(gold) in column.finder.labels:
            return expect_label(gold, task, column.finder)
        if letter and gold.isupper():
            return expect_letter(letter, task, column)
        return expect_text(gold, [gold, *golds], task, column)


@dataclass(frozen=True)
class MathScorer(ReadingScorer):
    """Gives 1 if the reply's expression is mathematically equal to the gold."""

    def _expected(self, task: Task) -> list[Expected]:
        golds = map(strip_solution, list_gold_answers(task))
        return [expect_number(g, task, self.column) or expect_expression(g) for g in golds]


@dataclass(frozen=True)
class DateScorer(ReadingScorer):
    """Gives 1 if the reply gives the gold's date, in any usual format."""

    def _expected(self, task: Task) -> list[Expected]:
        expected = []
        for gold in list_gold_answers(task):
            if not (date := expect_date(gold, task, self.column)):
                raise InputError(
                    f"Its gold answer, {quote_text(gold)}, is not one clear date. "
                    "Write it like 2024-01-31, or choose another scorer."
                )
            expected.append(date)
        return expected


def is_code(gold: str) -> bool:
    """Return whether digits are a code, such as 007 or +4420, whose every character counts."""
    return re.match(r"\+|0\d", gold) is not None


def is_json(task: Task) -> bool:
    """Return whether the gold is a JSON object or array, and not a list of right answers."""
    if task.gold_text.lstrip()[:1] in ("{", "[") and not (
        list_spans(task.gold) or list_texts(task.gold)
    ):
        with suppress(ValueError, RecursionError):
            return isinstance(json.loads(task.gold_text), dict | list)
    return False


def _expect_json(task: Task) -> Expected:
    return Expected(
        task.gold_text,
        "JSON",
        lambda reply: Reading([reply.original], JsonScorer()(task, reply.original).reward),
        lambda text: text[:1] in ("{", "["),
    )
