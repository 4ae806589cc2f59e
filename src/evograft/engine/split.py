"""The one place that decides which tasks are sealed away from the search.

Which side a task is on never depends on a gold answer.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from evograft.core.artifact import Artifact
from evograft.core.errors import InputError
from evograft.core.task import Task
from evograft.core.text import format_count, one_line
from evograft.dataloader import roles
from evograft.engine.balance import (
    FEWEST_ON_A_SIDE,
    interleaved,
    one_sided_label,
    oversampled,
    skewed_labels,
    why_no_verdict,
)
from evograft.engine.earlier_runs import SPLITS, EarlierRuns, EarlierRunsOnData, scored_on
from evograft.engine.grouping import TaskGroups

BALANCED_LABELS = "balanced labels"  # in a run's identity
MOST_EXTRA_GROUPS = 10


@dataclass(frozen=True)
class TaskSplit:
    """Both sides are shuffled. `families[i]` is shared by the sealed tasks related to task i.

    With `labels`, each has the same weight in the score, and `unsealed` may hold a task of a rare
    label several times. `findings` are sentences for the plan.
    """

    unsealed: list[Task]
    sealed: list[Task]
    groups: list[int]
    labels: Sequence[str] = ()
    findings: Sequence[str] = ()
    earlier: EarlierRuns | EarlierRunsOnData | None = None


@dataclass(frozen=True)
class SearchInputs:
    """What the search begins with, and what it reads.

    `frozen` are texts that the agent reads but that no edit may change. `weights` names the
    training that the model has had. `reads_columns` says that the agent may read columns that the
    start does not place.
    """

    start: Artifact
    run_dir: Path
    frozen: Mapping[str, str] = field(default_factory=dict)
    weights: str = ""
    reads_columns: bool = True
    reads_gold: bool = True


def split_tasks(
    tasks: Sequence[Task],
    held_out: Sequence[Task] | None,
    fraction: float,
    seed: int,
    exposure: SearchInputs,
) -> TaskSplit:
    """A run that is resumed keeps the split that it has, since its evidence rests on that."""
    every = [*tasks, *(held_out or ())]
    grouping = TaskGroups(every, {**exposure.frozen, **exposure.start}, exposure.reads_columns)
    earlier = EarlierRuns(exposure.run_dir, grouping, exposure.start, exposure.weights)
    findings, kept = [*grouping.findings], earlier.rows
    labels = skewed_labels(every) if held_out is None else _skewed_on_a_side(tasks, held_out)
    if kept and all(row <= len(every) for side in kept.values() for row in side):
        unsealed, sealed = ([row - 1 for row in kept[side]] for side in ("unsealed", "sealed"))
        labels = labels if earlier.identity.get(BALANCED_LABELS) else []
        findings = []
    else:
        draw = _TaskSplitter(every, len(tasks), grouping, earlier, findings)
        random = Random(seed)
        unsealed, sealed = draw.sides(None if held_out is not None else fraction, random)
        random.shuffle(unsealed)
        random.shuffle(sealed)
        if exposure.reads_gold and (copies := oversampled(every, unsealed)):
            random.shuffle(unsealed := [*unsealed, *copies])
        sealed = interleaved(every, sealed, labels)
    if labels:
        findings.append(
            f"The labels are skewed ({one_line(labels[0], 40)!r} is the commonest), so each of the "
            f"{len(labels)} has the same weight, and a score of its own."
        )
    sides = ([every[i] for i in side] for side in (unsealed, sealed))
    groups = [grouping.family[i] for i in sealed]
    return TaskSplit(next(sides), next(sides), groups, labels, findings, earlier)


def _skewed_on_a_side(tasks: Sequence[Task], held_out: Sequence[Task]) -> list[str]:
    if not all(task.gold_text.strip() for task in held_out):
        return []
    return skewed_labels(held_out, FEWEST_ON_A_SIDE) or skewed_labels(tasks)


def _would_suffice(count: int) -> bool:
    """Whether so many unrelated tasks allow a verdict."""
    return why_no_verdict((), range(count), (), range(count)) is None


class _TaskSplitter:
    """The first `own` of the tasks may be learned from, and any others are held out."""

    def __init__(
        self,
        tasks: Sequence[Task],
        own: int,
        grouping: TaskGroups,
        earlier: EarlierRuns,
        findings: list[str],
    ) -> None:
        self._tasks, self._own, self._grouping, self._findings = tasks, own, grouping, findings
        self._family, self._uses = grouping.family, earlier.uses()
        self._quoted = {self._family[i] for i, found in enumerate(grouping.quoted()) if found}

    def sides(self, fraction: float | None, random: Random) -> tuple[list[int], list[int]]:
        family, everything = self._family, range(len(self._tasks))
        candidates = everything[self._own :] if fraction is None else everything
        barred = self._barred(candidates)
        if fraction is None:
            closed = {family[i] for i in candidates} - barred
        else:
            closed = self._chosen(barred, round(fraction * len(family)), random)
        sealed = [i for i in candidates if family[i] in closed]
        unsealed = [i for i in range(self._own) if family[i] not in closed]
        if overlap := fraction is None and self._own - len(unsealed):
            self._findings.append(
                f"Left out: {format_count(overlap, 'task')} that also appear among the held-out ones, "
                "or are related to one."
            )
        if runs := scored_on(self._uses, sealed):
            self._findings.append(
                f"The seal is reused: {format_count(runs, 'earlier run')} in this project had a score "
                "on these sealed tasks, or on some of them."
            )
        usual = len(candidates) if fraction is None else round(fraction * len(family))
        self._check(unsealed, sealed, usual, bool(barred))
        return unsealed, sealed

    def _barred(self, candidates: range) -> set[int]:
        """The groups that the start may know: those it quotes, and those a run learned from."""
        family, quoted = self._family, self._quoted
        trained = {family[i] for use in self._uses for i in use.unsealed}
        known = trained | quoted
        if trained and not self._suffice([i for i in candidates if family[i] not in known]):
            # As in cross-validation: a run that began with this very start has added nothing to it.
            trained = {family[i] for use in self._uses if not use.same_start for i in use.unsealed}
        for groups, cause in (
            (quoted, "the start quotes"),
            (trained - quoted, "an earlier run in this project learned from"),
        ):
            if count := sum(family[i] in groups for i in candidates):
                self._findings.append(
                    f"Never sealed: {format_count(count, 'task')} that {cause}, or related to those."
                )
        return quoted | trained

    def _chosen(self, barred: set[int], room: int, random: Random) -> set[int]:
        sizes = Counter(self._family)
        names = [name for name in random.sample([*sizes], len(sizes)) if name not in barred]
        if not names:
            return set()
        if latest := self._latest(names, sizes, room):
            return latest
        # What was sealed before stays so, or the next run would have nothing left to seal.
        before = {self._family[i] for use in self._uses for i in use.sealed}
        names.sort(key=lambda name: name not in before)
        closed: set[int] = set()
        wants_verdict = _would_suffice(room)
        for name in names:
            if sizes[name] < 2 * room and len(closed) < len(sizes) - 1:  # nearer the share with it
                closed.add(name)
                room -= sizes[name]
        if wants_verdict:
            closed = self._widened(closed, [name for name in names if name not in closed], sizes)
        return closed or {min(names, key=sizes.__getitem__)}

    def _widened(self, closed: set[int], spare: list[int], sizes: Counter[int]) -> set[int]:
        """If the share holds too few groups for a verdict, seals up to half of the tasks."""
        for extra in range(min(len(spare), MOST_EXTRA_GROUPS) + 1):
            wider = {*closed, *spare[:extra]}
            if extra and 2 * sum(sizes[name] for name in wider) > len(self._family):
                break
            if self._suffice([i for i, name in enumerate(self._family) if name in wider]):
                self._findings += ["More than the share is sealed, to allow a verdict."] * bool(
                    extra
                )
                return wider
        return closed

    def _latest(self, names: list[int], sizes: Counter[int], room: int) -> set[int]:
        """The groups that began last, if the tasks are dated. Those of one moment stay together."""
        if self._grouping.is_declared or not (
            dated := roles.find_date_column(self._grouping.columns)
        ):
            return set()
        began: dict[int, float] = {}
        for name, time in zip(self._family, dated[1], strict=True):
            began[name] = min(time, began.get(name, time))
        moments = defaultdict(list)
        for name in names:
            moments[began[name]].append(name)
        closed: set[int] = set()
        for time in sorted(moments, reverse=True):
            size = sum(sizes[name] for name in moments[time])
            if size >= 2 * room or len(closed) + len(moments[time]) == len(sizes):
                break
            closed.update(moments[time])
            room -= size
        sealed = [i for i, name in enumerate(self._family) if name in closed]
        if not self._suffice(sealed):
            return set()
        if cause := one_sided_label(self._tasks, self._family, sealed):
            raise InputError(
                f"The latest tasks by {dated[0]!r} are to be sealed, but then {cause}, and the "
                "score would not hold for the file. To seal at random, remove that column or give "
                f"--group {roles.NO_COLUMN} (group={roles.NO_COLUMN!r} to tasks_from in Python). To score on "
                "the latest tasks all the same, give them with --held-out."
            )
        which = "tasks" if len(sizes) == len(self._family) else "groups"
        self._findings.append(f"The sealed tasks are the latest {which} by {dated[0]!r}.")
        return closed

    def _suffice(self, sealed: Sequence[int]) -> bool:
        return why_no_verdict(self._tasks, self._family, (), sealed) is None

    def _check(self, unsealed: list[int], sealed: list[int], usual: int, barred: bool) -> None:
        """Refuses a split that leaks, or that cannot give the verdict that so many tasks should.

        Too few tasks are no fault of the split. The plan and the result then say that there is no
        verdict.
        """
        family, found = self._family, " ".join(self._findings)
        if {family[i] for i in sealed} & ({family[i] for i in unsealed} | self._quoted):
            raise AssertionError("a sealed task is related to one that the search can see")
        if self._own and not unsealed:
            cause = "No task is left to learn from once some are sealed, with their groups."
        elif self._tasks and not sealed:
            cause = "No task can be sealed, so there would be no score."
        elif not self._suffice(sealed) and _would_suffice(usual):
            cause = f"There would be no verdict: {why_no_verdict((), family, (), sealed)}."
        else:
            return
        raise InputError(" ".join(filter(None, [cause, found, *self._fixes(barred)])))

    def _fixes(self, barred: bool) -> Iterator[str]:
        yield "Add tasks that differ from these, or seal more with --held-out-frac or --held-out."
        grouping = self._grouping
        if self._quoted:
            part, count = grouping.most_quoting()
            yield f"In the start, {part} holds at least {count:,} of the tasks. Take them out."
        if barred and self._uses:
            yield f"If the start owes nothing to the earlier runs, delete {SPLITS}."
        for name in grouping.unsent()[:1]:
            yield f"The model is not sent the column {name!r}, unless the start holds {{{name}}}."
        if grouping.by_identifier:
            yield (
                f"If tasks that share an identifier are independent, give --group {roles.NO_COLUMN} "
                f"(group={roles.NO_COLUMN!r} to tasks_from in Python)."
            )
