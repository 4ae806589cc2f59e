"""Reads gold answers: the right answers in one cell, and what their whole column shows."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from evograft.core.dates import parse_date
from evograft.core.errors import InputError
from evograft.core.numbers import DecimalMark, find_decimal_mark, parse_number
from evograft.core.task import Action, Task
from evograft.core.text import as_text
from evograft.dataloader.cells import parse_cell
from evograft.scoring.base import missing_gold
from evograft.scoring.labels import LabelFinder, label_key
from evograft.scoring.replies import find_boxed

NO_ANSWER = "unanswerable"  # stands for SQuAD's empty list of answers
MAX_LABELS = 10_000
MAX_LABEL_CHARS = 100
_ITEM_SEPARATOR = re.compile(r"\s*(?:[;|、]|(?<!\d),|,(?!\d))\s*")
ASKS_FOR_ORDER = re.compile(r"(?i)\b(?:sort|rank|arrange|sequence|in (?:\w+ )?order)")
_ASKS_FOR_ALL = re.compile(r"(?i)^(?:list|extract)\b|\b(?:list|name|select|find) (?:all|every)\b")


def _parse_gold(gold: Any) -> Any:
    return parse_cell(gold.strip() if isinstance(gold, str) else gold)


def list_spans(gold: Any) -> list[str] | None:
    """Return the answers in SQuAD's or TriviaQA's object, or None for any other gold."""
    match _parse_gold(gold):
        case {"text": [*texts], **rest} if rest.keys() <= {"answer_start", "answer_end"}:
            return [*map(as_text, texts)] or [NO_ANSWER]
        case {"value": str(value), "aliases": [*aliases]}:
            return [value, *map(as_text, aliases)]
        case [{"text": _, "answer_start": _}, *_] as spans:
            return [as_text(each.get("text", "")) for each in spans if isinstance(each, Mapping)]
    return None


def list_texts(gold: Any) -> list[str] | None:
    """Return the texts of a list, also one that a cell spells, or None for any other gold."""
    cell = _parse_gold(gold)
    is_list = isinstance(cell, list | tuple) and all(isinstance(each, str) for each in cell)
    return [*cell] if is_list and cell else None


def list_gold_answers(task: Task) -> list[str]:
    """List a task's right answers. A gold that is a list means any of its items."""
    items = task.gold if isinstance(task.gold, list | tuple) else [task.gold]
    items = list_spans(task.gold) or list_texts(task.gold) or items
    texts = [as_text(item).strip() for item in items if item is not None]
    if not any(texts):
        raise missing_gold()
    return [*dict.fromkeys(filter(None, texts))]


def parse_gold_calls(task: Task) -> list[Action]:
    """Return the task's calls, if its gold is a list of `[tool, arguments]`."""
    pairs = task.gold if isinstance(task.gold, list) else []
    if all(isinstance(p, list | tuple) and [*map(type, p)] == [str, dict] for p in pairs):
        return [Action(*pair) for pair in pairs]
    return []


def strip_solution(gold: str) -> str:
    r"""Return the answer of a worked solution, which follows `####` or is in `\boxed{}`."""
    if "####" in gold:
        return gold.rpartition("####")[2].strip()
    if boxes := find_boxed(gold):
        return gold[slice(*boxes[-1])].strip()
    return found[1] if (found := re.search(r"\\boxed (\w+)", gold)) else gold


def split_items(gold: Any) -> list[str]:
    """Split a gold into the items of a set."""
    return list_texts(gold) or [*filter(None, _ITEM_SEPARATOR.split(as_text(gold).strip()))]


@dataclass(frozen=True)
class GoldColumn:
    """What all of a file's gold answers show about each of them.

    Attributes:
        texts: The distinct golds that are words, or with `is_set` their distinct items. Each has
            its commonest spelling.
        is_labels: Whether the texts recur, and so are the labels to choose among.
        top: The greatest gold, if they are all whole numbers that could be a rating.
    """

    texts: Sequence[str] = ()
    is_labels: bool = False
    is_set: bool = False
    decimal_mark: DecimalMark = "."
    day_first: bool | None = None
    top: int | None = None

    @cached_property
    def finder(self) -> LabelFinder:
        return LabelFinder(self.texts)


def read_column(tasks: Iterable[Task], is_set: bool = False) -> GoldColumn:
    """Describe the tasks' golds. `is_set` is inferred unless it is given as true."""
    tasks = [task for task in tasks if task.gold_text.strip() and task.gold != []]
    rows = Counter(task.gold_text.strip() for task in tasks)
    cells = [strip_solution(text) for text in rows]
    worded = [task for task in {t.gold_text.strip(): t for t in tasks}.values() if _is_worded(task)]
    is_set = is_set or _are_sets(worded)
    counts: Counter[str] = Counter()
    for task in worded:
        for text in split_items(task.gold) if is_set else list_texts(task.gold) or [task.gold_text]:
            counts[text.strip()] += rows[task.gold_text.strip()]
    texts = [text for text in counts if 0 < len(text) <= MAX_LABEL_CHARS]
    recur = 2 * len({*map(label_key, texts)}) <= counts.total()
    is_labels = len(texts) > 1 and (recur or 2 * sum("_" in text for text in texts) > len(texts))
    is_rating = len(tasks) > len(cells) and all(re.fullmatch(r"\d|10", cell) for cell in cells)
    return GoldColumn(
        _choose_spellings(texts, counts) if len(texts) <= MAX_LABELS else (),
        is_labels and len(texts) <= MAX_LABELS,
        is_set,
        find_decimal_mark(cells, "gold", default="."),
        _find_day_first(cells),
        max(map(int, cells)) if is_rating else None,
    )


def _choose_spellings(texts: Iterable[str], counts: Mapping[str, int]) -> list[str]:
    """Keep one spelling of each label: the commonest, and of equally common ones the shortest."""
    spellings: dict[str, list[str]] = {}
    for text in texts:
        spellings.setdefault(label_key(text), []).append(text)
    return [max(each, key=lambda text: (counts[text], -len(text))) for each in spellings.values()]


def _is_worded(task: Task) -> bool:
    text = task.gold_text.strip()
    if list_texts(task.gold):
        return True
    is_other = text[0] in "[{" or strip_solution(text) != text or parse_date(text, True)
    return not (is_other or parse_date(text, False) or parse_number(text))


def _are_sets(tasks: Sequence[Task]) -> bool:
    """Tell sets such as `red, blue` from names such as `Oslo, Norway`, and from alternatives."""
    several = [task for task in tasks if len(split_items(task.gold)) > 1]
    if not several or any(ASKS_FOR_ORDER.search(task.question) for task in several):
        return False
    sets = {frozenset(map(label_key, split_items(task.gold))) for task in tasks}
    counts = Counter(item for each in sets for item in each)
    shared = [counts[item] > 1 for each in sets if len(each) > 1 for item in each]
    if sum(shared) > 0.6 * len(shared):
        return True
    if any(list_texts(task.gold) for task in several):
        return all(_ASKS_FOR_ALL.search(task.question) for task in several)
    items = [item for task in several for item in split_items(task.gold)]
    are_tags = all(re.fullmatch(r"[^\W\d][\w-]*", item) and not item.istitle() for item in items)
    return are_tags and 4 * len(several) >= len(tasks)


def _find_day_first(cells: Sequence[str]) -> bool | None:
    """Return the order of day and month that some date proves, as `31/01/2024` does."""
    proved = {
        order
        for cell in cells
        if re.match(r"\d\d?[-/.]\d", cell)
        for order in (True, False)
        if parse_date(cell, order) and not parse_date(cell, not order)
    }
    if len(proved) > 1:
        raise InputError(
            "Some gold dates have the day first, and others the month. Write them like 2024-01-31."
        )
    return next(iter(proved), None)
