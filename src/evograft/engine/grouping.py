"""Groups the tasks that are not independent of each other, so that no group is split."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from math import comb
from statistics import fmean
from typing import Any
from unicodedata import normalize

from evograft.core.prompts import find_column_slots
from evograft.core.task import Task
from evograft.core.text import format_count, one_line
from evograft.dataloader import roles
from evograft.engine.duplicates import (
    find_near_duplicates,
    first_tokens,
    index_texts,
    max_copies,
    normalize_text,
)

ATTACHED = "images and files"  # a column of each task's `attachments_id`
ALWAYS_INPUT = ("files", "seed", "demonstrations", ATTACHED)  # evograft itself passes these on
TEXT_WORDS = 4  # a column with longer cells holds input text, not an attribute of the row
PREDICTIVE_SHARE = 0.2  # of the gap between chance and certainty, for a column to predict the gold
IN_PROMPT = "the customer or account that the prompt names"
_OWNER = re.compile(
    r"(?i)\b(?:customer|client|patient|account|member|user)[ _]?(?:id|no\.?|number)?[ :=#]{0,3}"
    r"([a-z]{0,4}-?\d{2}[\w-]{0,40})"
)


class TaskGroups:
    """Groups tasks by duplicate input, by their `group` and by repeated identifiers (union-find).

    `group_ids[i]` is shared by all tasks that are related to task i. `inputs` are the columns that,
    with the prompt, make up a task. `reads_columns` says that the agent may read any column, and
    not only those that the start has placeholders for. `findings` are sentences for the plan.
    """

    def __init__(
        self, tasks: Sequence[Task], start: Mapping[str, str], reads_columns: bool
    ) -> None:
        self._tasks, self._start = tasks, start
        self._parent, self._size = [*range(len(tasks))], [1] * len(tasks)
        self.columns = _collect_columns(tasks)
        self._normalized_columns: dict[str | None, list[str]] = {
            None: _normalize_all([t.prompt for t in tasks])
        }
        self.inputs = self._find_inputs(reads_columns)
        self.is_declared = any(task.group is not None for task in tasks)
        self.by_identifier = False
        self.findings: list[str] = []
        if self.inputs:
            self.findings.append(
                f"A task is its prompt together with {_format_names(self.inputs)}."
            )
        self._join_duplicates()
        if self.is_declared:
            self._join(None if task.group is None else str(task.group) for task in tasks)
        else:
            self._join_identifiers()
        self.group_ids = self._roots()

    def keys(self, columns: Sequence[str]) -> list[str]:
        """Return the text that identifies each task, if these columns are its input."""
        return [*map("\n".join, zip(*map(self._normalized, (None, *columns)), strict=True))]

    def find_quoted(self) -> list[bool]:
        """Return whether the start quotes each task: all its input, or a distinctive part."""
        quotations, cap = index_texts(self._start.values()), max_copies(len(self._tasks))
        whole, distinctive = [True] * len(self._tasks), [False] * len(self._tasks)
        for column in (None, *self.inputs):
            texts = self._normalized(column)
            heads = {text: first_tokens(text) for text in texts}
            uses = Counter(map(heads.__getitem__, texts))
            held = {text for text in heads if text in quotations}
            begun = {
                text
                for text, first in heads.items()
                if uses[first] <= cap
                and (column is None or first.count(" ") >= TEXT_WORDS - 1)
                and first in quotations
            }
            for i, text in enumerate(texts):
                whole[i] &= text in held or (not text and column is not None)
                distinctive[i] |= text in begun
        return [a or b for a, b in zip(whole, distinctive, strict=True)]

    def most_quoting_part(self) -> tuple[str, int]:
        """Return the key of the start that quotes the most prompts, and how many it quotes."""
        prompts = {*self._normalized(None)}
        parts = ((name, index_texts([text])) for name, text in self._start.items())
        return max(((n, sum(p in q for p in prompts)) for n, q in parts), key=lambda each: each[1])

    def unsent_columns(self) -> list[str]:
        """Return the columns that would tell the tasks apart, if the agent read them."""
        return [name for name in self._find_inputs(reads_columns=True) if name not in self.inputs]

    def _normalized(self, column: str | None) -> list[str]:
        if column not in self._normalized_columns:
            cells = self.columns.get(column or "", [""] * len(self._tasks))
            self._normalized_columns[column] = _normalize_all([*map(str, cells)])
        return self._normalized_columns[column]

    def _find_inputs(self, reads_columns: bool) -> list[str]:
        placed = {
            n
            for text in self._start.values()
            for n in find_column_slots(text, self.columns).values()
        }
        found = [n for n in self.columns if n in placed or n.strip().casefold() in ALWAYS_INPUT]
        others = [n for n in self.columns if n not in found and reads_columns]
        # Where prompts seldom repeat, a repeat is a duplicate row whatever its other columns say.
        if 2 * len({*self.keys(found)}) <= len(self._tasks):
            found += [name for name in others if _is_text(self.columns[name])]
        if len({*self.keys(found)}) < min(roles.FEW_VALUES, len(self._tasks) / 2):
            shared = roles.find_identifier_columns({name: self.columns[name] for name in others})
            found += [n for n in others if n in shared or not roles.is_bookkeeping_column(n)]
        found = [name for name in dict.fromkeys(found) if len({*self._normalized(name)}) > 1]
        # A row's number or date may be sent too, but does not make it another task.
        plain = [name for name in found if not roles.is_bookkeeping_column(name)]
        return plain if len({*self.keys(plain)}) >= roles.FEW_VALUES else found

    def _join_duplicates(self) -> None:
        self._join(keys := self.keys(self.inputs))
        places = dict(zip(keys, range(len(keys)), strict=True))
        rows, cap = [*places.values()], max_copies(len(places))
        versions = dict.fromkeys(map(self._root, rows), 1)
        for pair in find_near_duplicates([*places]):
            a, b = (self._root(rows[each]) for each in pair)
            # Small steps can chain the instances of a template together, so a group is bounded.
            if a != b and (together := versions[a] + versions[b]) <= cap:
                versions[self._union(a, b)] = together
        if copies := len(keys) - len({*self._roots()}):
            self.findings.append(
                f"Duplicates and near-duplicates ({format_count(copies, 'task')}) stay on one side "
                "with their originals."
            )

    def _join_identifiers(self) -> None:
        found = {
            repr(name): self.columns[name] for name in roles.find_identifier_columns(self.columns)
        }
        for column in (*self.inputs, None):
            texts = self._normalized(column)
            repeats = roles.MANY_VALUES <= len({*texts}) < len(texts)
            if repeats and (column == ATTACHED or _is_text(texts)):
                found[repr(column) if column else "their prompt"] = texts
        named = [each[1] if (each := _OWNER.search(task.prompt)) else "" for task in self._tasks]
        if roles.find_identifier_columns({"customer": named}):
            found[IN_PROMPT] = named
        for name, cells in [*found.items()]:
            if cause := _why_no_group(name, cells, self._tasks):
                self.findings.append(f"Tasks are not grouped by {name}, {cause}.")
                del found[name]
        for number, (name, cells) in enumerate(found.items()):
            before, groups = (self._parent[:], self._size[:]), len({*self._roots()})
            self._join(roles.normalise_identifier(cell) or None for cell in cells)
            sizes = Counter(self._roots())
            if number and len(sizes) < groups and 2 * max(sizes.values()) > len(cells):
                # Customers and the agents who serve them, say, link every row to every other.
                self._parent, self._size = before
                self.findings.append(f"Tasks are not grouped by {name}, which would join most.")
            elif len(sizes) < groups:
                self.by_identifier = True
                self.findings.append(f"Tasks that share {name} stay on one side.")

    def _join(self, keys: Iterable[Hashable | None]) -> None:
        first: dict[Hashable, int] = {}
        for i, key in enumerate(keys):
            if key is not None and (other := first.setdefault(key, i)) != i:
                self._union(self._root(other), self._root(i))

    def _union(self, a: int, b: int) -> int:
        if a != b:
            a, b = (a, b) if self._size[a] >= self._size[b] else (b, a)
            self._parent[b] = a
            self._size[a] += self._size[b]
        return a

    def _root(self, i: int) -> int:
        while self._parent[i] != i:
            i = self._parent[i]
        return i

    def _roots(self) -> list[int]:
        return [*map(self._root, range(len(self._parent)))]


def _why_no_group(name: str, cells: Sequence[Any], tasks: Sequence[Task]) -> str | None:
    """Return why an identifier column should not group tasks, or None if it should.

    A column with few values still groups if it predicts the gold. That allows no verdict, so the
    run is refused.
    """
    if roles.is_handler_column(name):
        return "which says who handled them"
    if roles.has_few_values(cells) and not _predicts_gold(cells, tasks):
        return "which has so few values that it is a category"
    return None


def _predicts_gold(cells: Sequence[Any], tasks: Sequence[Task]) -> bool:
    """Return whether two tasks with one value share their gold far more often than any two do."""

    def pairs(keys: Iterable[Hashable]) -> int:
        return sum(comb(count, 2) for count in Counter(keys).values())

    values, golds = [*map(roles.normalise_identifier, cells)], [task.gold_text for task in tasks]
    usual = pairs(golds) / comb(len(golds), 2)
    return pairs(zip(values, golds, strict=True)) > pairs(values) * (
        usual + PREDICTIVE_SHARE * (1 - usual)
    )


def _collect_columns(tasks: Sequence[Task]) -> dict[str, list[Any]]:
    """Return all columns but the prompt's, with nested keys such as `meta.user` as columns too."""
    columns: dict[str, list[Any]] = {}
    for i, task in enumerate(tasks):
        for name, value in task.fields.items():
            inner = value.items() if isinstance(value, Mapping) else ()
            nested = [
                (f"{name}.{key}", each) for key, each in inner if roles.is_bookkeeping_column(key)
            ]
            for column, each in [(str(name), value), *nested[: roles.FEW_VALUES]]:
                if column not in columns and (each is value or i < roles.FEW_VALUES):
                    columns[column] = [""] * len(tasks)
                if column in columns and each is not None:
                    columns[column][i] = each
    if any(attached := [task.attachments_id for task in tasks]):
        columns[ATTACHED] = attached
    return {
        name: cells for name, cells in columns.items() if not all(map(_is_prompt, cells, tasks))
    }


def _is_prompt(cell: Any, task: Task) -> bool:
    if isinstance(cell, dict | list):  # the prompt is then its JSON
        return task.prompt[:1] in "{[" and normalize_text(str(cell)) == normalize_text(task.prompt)
    return normalize("NFC", str(cell)) in ("", normalize("NFC", task.prompt))


def _normalize_all(texts: Sequence[str]) -> list[str]:
    """Normalize texts, but keep the punctuation if it alone tells most of them apart."""
    found = {text: normalize_text(text) for text in dict.fromkeys(texts)}
    for common, uses in Counter(found.values()).most_common(1):
        if uses > max(roles.MANY_VALUES, len(found) / 2):
            found |= {t: " ".join(t.casefold().split()) for t, e in found.items() if e == common}
    return [found[text] for text in texts]


def _is_text(cells: Sequence[Any]) -> bool:
    sample = cells[:: max(1, len(cells) // 100)]
    return fmean(normalize_text(str(cell)[:200]).count(" ") + 1 for cell in sample) > TEXT_WORDS


def _format_names(names: Iterable[str]) -> str:
    return one_line(", ".join(map(repr, names)), 200)
