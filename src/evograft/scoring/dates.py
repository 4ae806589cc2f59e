"""Reads a reply for a date."""

from __future__ import annotations

import re
from datetime import datetime, time

from evograft.core.dates import parse_date
from evograft.core.task import Task
from evograft.scoring.golds import GoldColumn
from evograft.scoring.numerals import read_result
from evograft.scoring.reading import Expected, Reading
from evograft.scoring.replies import Mention, ReplyText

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


def expect_date(gold: str, task: Task, column: GoldColumn) -> Expected | None:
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
