"""The `set` scorer, and how a reply is read for several items: in any order, or in a given one."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from evograft.core.task import Task
from evograft.scoring.base import missing_gold
from evograft.scoring.choice import read_letter
from evograft.scoring.golds import ASKS_FOR_ORDER, GoldColumn, list_texts, read_column, split_items
from evograft.scoring.labels import find_letters, label_key, list_options
from evograft.scoring.reading import Expected, Reading, ReadingScorer
from evograft.scoring.replies import Mention, ReplyText

_SET_SEPARATOR = re.compile(r"[,;|、\n/&]|\b(?:and|und|et)\b")
_DECORATION = re.compile(r"""^\s*(?:[-•]|\d+[.)] )|[*`"'\[\]{}()]|\.\s*$""")


@dataclass(frozen=True)
class SetScorer(ReadingScorer):
    """Gives 1 if the reply gives every item of the gold and no other, in any order."""

    def _read_column(self, tasks: Iterable[Task]) -> GoldColumn:
        return read_column(tasks, is_set=True)

    def _expected(self, task: Task) -> list[Expected]:
        if not task.gold_text.strip():
            raise missing_gold()
        return [expect_set(task, self.column)]


def expect_set(task: Task, column: GoldColumn) -> Expected:
    items = split_items(task.gold)
    wanted = {*map(label_key, items)}

    def find(reply: ReplyText) -> list[Mention]:
        if all(map(read_letter, items)):
            options = list_options(task) or dict.fromkeys("ABCDEFGHIJ", "")
            return [
                each._replace(value=each.value.lower()) for each in find_letters(reply, options)
            ]
        return column.finder.find(reply, items)

    def read(reply: ReplyText) -> Reading:
        if listed := list_texts(reply.text):
            return Reading([", ".join(listed)], {*map(label_key, listed)} == wanted)
        found = reply.keep_affirmed(find(reply))
        for start, end in reply.list_statements():
            stated = [each for each in found if start <= each.start < end]
            if stated and "\n" not in reply.text[start : stated[0].start]:
                found = stated
                break
        if not found:
            return Reading([])
        text = reply.text[found[0].start : found[-1].end]
        given = {each.value for each in found} | _list_unknown_items(reply, found)
        is_hedged = re.search(r"\b(?:or|maybe)\b", text) and not re.search(
            r"\bor\b", " ".join(given)
        )
        return Reading([", ".join(sorted(given))], given == wanted and not is_hedged)

    def is_bare(text: str) -> bool:
        return {*map(label_key, split_items(text))} <= {*wanted, *column.finder.labels}

    return Expected(", ".join(items), "a set, in any order", read, is_bare)


def _list_unknown_items(reply: ReplyText, found: list[Mention]) -> set[str]:
    """Return the short items that stand in one list with the known ones."""
    start, end = reply.sentence_at(found[0].start)[0], reply.sentence_at(found[-1].end - 1)[1]
    bullets = re.match(r"(?:[ \t]*(?:[-*•]|\d+[.)]) .*\n?)*", reply.text[end:])
    text = [*reply.text[: end + (bullets.end() if bullets else 0)]]
    for each in found:
        text[each.start : each.end] = "\0" * (each.end - each.start)
    pieces = _SET_SEPARATOR.split("".join(text[start:]).rpartition(":")[2])
    items = (label_key(_DECORATION.sub("", piece)) for piece in pieces if "\0" not in piece)
    asides = r"not |no |sure|okay|ok$|yes|so$|well|however|therefore|too$|both"
    return {item for item in items if 0 < len(item.split()) <= 2 and not re.match(asides, item)}


# The question's own items in a new order, as in a task of sorting

_LIST_MARK = re.compile(r"(?m)^[ \t]*+(?:\d++[.)]|[-•*]) ")
_ORDER_SEPARATOR = re.compile(r"[\s,;<>→]+")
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
    items = (each.strip("*`\"'“”[]().") for each in _ORDER_SEPARATOR.split(text.casefold()))
    return [*filter(None, items)]
