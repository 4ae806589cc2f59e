"""The `auto` scorer, which scores each gold answer by its own kind, and `math` and `date`."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, time

from evograft.core.dates import parse_date
from evograft.core.errors import InputError
from evograft.core.task import Task
from evograft.scoring.base import quote_text
from evograft.scoring.choice import expect_label, expect_letter, expect_text, read_letter
from evograft.scoring.golds import (
    GoldColumn,
    list_gold_answers,
    list_spans,
    list_texts,
    strip_solution,
)
from evograft.scoring.labels import label_key, list_options
from evograft.scoring.lists import expect_order, expect_set, is_reordering
from evograft.scoring.mathematics import expect_expression, is_expression
from evograft.scoring.number import expect_number, parse_quantity, read_result
from evograft.scoring.reading import Expected, Reading, ReadingScorer
from evograft.scoring.replies import Mention, ReplyText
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
        if date := _expect_date(gold, task, column):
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
            if not (date := _expect_date(gold, task, self.column)):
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


# Dates

_DAY = r"\d\d?(?:st|nd|rd|th|er|\.)?"
_MONTH = r"[^\W\d]{3,10}\.?"
_FORMS = (
    r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}",
    r"\d{4} ?[年년] ?\d\d? ?[月월] ?\d\d? ?[日일]",
    rf"{_DAY}[ -](?:of |de )?{_MONTH},?[ -](?:de )?\d{{4}}",
    rf"{_MONTH} (?:the )?{_DAY},? \d{{4}}",
)
_CLOCK = r"\d\d?(?::\d\d(?::\d\d)?(?: ?[AaPp][Mm])?| ?[AaPp][Mm])(?:Z|[-+]\d\d:\d\d)?"
# The lookahead tries every start, since any word passes for a month until it is parsed.
_DATE = re.compile(rf"(?<![A-Za-z\d])(?=({'|'.join(_FORMS)})(?!\d)((?:T|,? (?:at )?){_CLOCK})?)")


def _expect_date(gold: str, task: Task, column: GoldColumn) -> Expected | None:
    """Expect a date, or return None if the gold is not one. A gold with a time needs that too."""
    if re.fullmatch(r"\d+\.\d+\.\d\d?", gold):  # a version number
        return None
    order = column.day_first
    if not (wanted := parse_date(gold, order)):
        return None
    has_time = wanted.time() != time()

    def key(moment: datetime) -> str:
        return str(moment.timestamp() if has_time else moment.date())

    def find(text: str) -> list[Mention]:
        found: list[Mention] = []
        for match in _DATE.finditer(text):
            written = match[1] + ((has_time and match[2]) or "")
            if not found or match.start() >= found[-1].end:
                if moment := parse_date(written, order):
                    found.append(
                        Mention(match.start(), max(match.end(1), match.end(2)), key(moment))
                    )
                elif parse_date(written, True):  # either the day or the month could be first
                    found.append(Mention(match.start(), match.end(1), written))
        return found

    def read(reply: ReplyText) -> Reading:
        if moment := parse_date(reply.text, order):
            return Reading([reply.text], key(moment) == key(wanted))
        chosen = read_result(reply, task.question, find)
        texts = [reply.text[each.start : each.end] for each in chosen]
        return Reading(texts, [each.value for each in chosen] == [key(wanted)])

    return Expected(gold, "a date", read, lambda text: parse_date(text, order))
