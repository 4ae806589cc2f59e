"""Seals some of the tasks away from the search."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from evograft.core.errors import InputError
from evograft.core.task import Task


@dataclass(frozen=True)
class Split:
    """Both sides are shuffled. `families[i]` is shared by the sealed tasks related to task i."""

    unsealed: list[Task]
    sealed: list[Task]
    families: list[int]
    left_out: int = 0


def split_tasks(
    tasks: Sequence[Task], held_out: Sequence[Task] | None, fraction: float, seed: int
) -> Split:
    """Looks at prompts and groups only, so the split cannot depend on an answer."""
    everything = [*tasks, *(held_out or ())]
    family = _families(everything)
    random = Random(seed)
    if held_out is None:
        closed = _draw(family, fraction, random) if tasks else set()
        sealed = [i for i in range(len(tasks)) if family[i] in closed]
    else:
        closed = set(family[len(tasks) :])
        sealed = list(range(len(tasks), len(everything)))
    unsealed = [task for i, task in enumerate(tasks) if family[i] not in closed]
    if tasks and not unsealed:
        raise InputError(
            "No task is left to learn from once some are sealed: tasks with the same prompt or "
            "group stay on one side. Add tasks that differ from the held-out ones."
        )
    random.shuffle(unsealed)
    random.shuffle(sealed)
    left_out = len(everything) - len(unsealed) - len(sealed)
    return Split(unsealed, [everything[i] for i in sealed], [family[i] for i in sealed], left_out)


def _families(tasks: Sequence[Task]) -> list[int]:
    """Union-find over shared prompts and shared groups."""
    parent = list(range(len(tasks)))

    def root(i: int) -> int:
        while parent[i] != i:
            parent[i] = parent[parent[i]]
            i = parent[i]
        return i

    first: dict[tuple[str, str], int] = {}
    for i, task in enumerate(tasks):
        marks = [("prompt", " ".join(task.prompt.casefold().split()))]
        marks += [] if task.group is None else [("group", str(task.group))]
        for mark in marks:
            parent[root(i)] = root(first.setdefault(mark, i))
    return [root(i) for i in range(len(tasks))]


def _draw(family: list[int], fraction: float, random: Random) -> set[int]:
    sizes: dict[int, int] = {}
    for name in family:
        sizes[name] = sizes.get(name, 0) + 1
    names = random.sample(list(sizes), len(sizes))
    room = round(fraction * len(family))
    closed: set[int] = set()
    for name in names:
        if sizes[name] < 2 * room and len(closed) < len(names) - 1:  # nearer the share with it
            closed.add(name)
            room -= sizes[name]
    return closed or {min(names, key=sizes.__getitem__)}
