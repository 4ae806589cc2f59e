"""Reads a reply for the question's own items in a new order, as in a task of sorting."""

from __future__ import annotations

import re

from evograft.core.task import Task
from evograft.scoring.golds import ASKS_FOR_ORDER
from evograft.scoring.reading import Expected, Reading
from evograft.scoring.replies import ReplyText

_LIST_MARK = re.compile(r"(?m)^[ \t]*+(?:\d++[.)]|[-•*]) ")
_SEPARATORS = re.compile(r"[\s,;<>→]+")
_CLAUSE_END = re.compile(r"[:?\n]|\.(?!\S)")


def is_reordering(task: Task) -> bool:
    """Return whether a question asks for an order, and its gold is the items that it lists."""
    items = sorted(_list_items(task.gold)) if isinstance(task.gold, str) else []
    if len(items) < 2 or not ASKS_FOR_ORDER.search(task.question):
        return False
    return any(sorted(_list_items(part)) == items for part in _CLAUSE_END.split(task.question))


def expect_order(gold: str) -> Expected:
    """Expect the items in this order. The last list counts, as the first may be the question's."""
    wanted = _list_items(gold)
    known = {*wanted}

    def read(reply: ReplyText) -> Reading:
        runs: list[list[str]] = [[]]
        for line in _LIST_MARK.sub("", reply.original).splitlines():
            for number, clause in enumerate(_CLAUSE_END.split(line)):
                runs += [[]] if number and clause.strip(" *`") else []
                items = [each for each in _list_items(clause) if each != "and" or each in known]
                for place, item in enumerate(items):
                    if item in known:
                        runs[-1].append(item)
                        continue
                    if place and runs[-1] and place == len(items) - 1:  # one item too many
                        runs[-1].append(item)
                    runs.append([])
        lists = [run for run in runs if len(run) >= max(2, len(wanted) - 1)]
        return Reading([" ".join(lists[-1])], lists[-1] == wanted) if lists else Reading([])

    return Expected(gold, "the items in order", read, lambda text: {*_list_items(text)} <= known)


def _list_items(text: str) -> list[str]:
    items = (each.strip("*`\"'“”[]().") for each in _SEPARATORS.split(text.casefold()))
    return [*filter(None, items)]
