"""Finds which side each task was on in the runs that a run started from."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from evograft.core.artifact import digest
from evograft.core.serialization import from_json_data
from evograft.engine.grouping import TaskGroups, find_near_duplicates, normalize_text
from evograft.storage.journal import Journal

SIDES = "unsealed", "sealed"


@dataclass(frozen=True)
class SplitSide:
    """One side of a run's split, in a form that finds its tasks and their relatives in any file.

    `tasks` are digests of the prompts with the columns `inputs`, `identifiers` are digests of the
    values by which tasks were grouped, and `prompts` are normalized texts.
    """

    inputs: Sequence[str] = ()
    tasks: Sequence[str] = ()
    identifiers: Mapping[str, Sequence[str]] = field(default_factory=dict)
    prompts: Sequence[str] = ()


@dataclass(frozen=True)
class AncestorSplit:
    """The split of the run that was `created` then. `measured` says that it reported a score."""

    created: float
    measured: bool
    unsealed: SplitSide
    sealed: SplitSide


def describe_side(groups: TaskGroups, digests: Sequence[str], rows: Sequence[int]) -> SplitSide:
    """Describe the tasks in these rows, from 1, but for their prompts, which the journal has."""
    identifiers = {}
    for name in groups.grouped_by:
        values = groups.identifiers(name)
        identifiers[name] = sorted({digest(values[row - 1]) for row in rows if values[row - 1]})
    return SplitSide(groups.inputs, sorted({digests[row - 1] for row in rows}), identifiers)


def read_splits(journal: Journal, ancestors: Sequence[AncestorSplit]) -> list[AncestorSplit]:
    """Return the splits of a run's ancestors and its own. Each prompt is kept once for a side."""
    rows, saved = journal.fact("split") or {}, journal.fact("sides") or {}
    sides = []
    for name in SIDES:
        side, numbers = from_json_data(SplitSide, saved.get(name, {})), {*rows.get(name, ())}
        prompts = {normalize_text(journal.task(number)["prompt"]) for number in numbers}
        if side.inputs and 2 * len(prompts) <= len(side.tasks):
            prompts = set()  # the other columns tell the tasks apart
        prompts.difference_update(*(getattr(each, name).prompts for each in ancestors))
        sides.append(replace(side, prompts=sorted(prompts)))
    measured = journal.fact("result") is not None
    return [*ancestors, AncestorSplit(journal.fact("created"), measured, *sides)]


def find_related(sides: Iterable[SplitSide], groups: TaskGroups) -> set[int]:
    """Return the indices of the tasks that were on these sides, or are related to one that was.

    The earlier task need not be among them, as when a file holds only this week's rows.
    """
    found: set[int] = set()
    prompts: set[str] = set()
    for side in sides:
        prompts.update(side.prompts)
        known = [(groups.keys(side.inputs), {*side.tasks})]
        known += [(groups.identifiers(name), {*each}) for name, each in side.identifiers.items()]
        for values, digests in known:
            found.update(i for i, value in enumerate(values) if digest(value) in digests)
    if not prompts:
        return found
    now = [normalize_text(task.prompt) for task in groups.tasks]
    texts = sorted({*prompts, *now})
    pairs = [(texts[a], texts[b]) for a, b in find_near_duplicates(texts)]
    prompts |= {text for pair in pairs if not prompts.isdisjoint(pair) for text in pair}
    both = zip(now, groups.keys(()), strict=True)  # format 1 sent the prompt's column alone
    return found | {i for i, forms in enumerate(both) if not prompts.isdisjoint(forms)}
