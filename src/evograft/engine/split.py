"""Decides which tasks are sealed from the search. That never depends on their gold answers."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from random import Random

from evograft.core.artifact import Artifact
from evograft.core.errors import InputError
from evograft.core.task import Task
from evograft.core.text import format_count, one_line
from evograft.dataloader import roles
from evograft.engine.balance import (
    MIN_PER_SIDE,
    describe_one_sided_label,
    find_skewed_labels,
    has_weights,
    interleave_labels,
    oversample,
    repeat_by_weight,
    typical_weight,
    why_no_verdict,
)
from evograft.engine.earlier_splits import (
    SIDES,
    SPLITS,
    AncestorSplit,
    EarlierRuns,
    EarlierRunsOnData,
    count_scored_on,
)
from evograft.engine.grouping import TaskGroups
from evograft.engine.resume import read_identity
from evograft.storage.folder import read_fact

BALANCED_LABELS = "balanced labels"  # a key of the run's identity
MAX_EXTRA_GROUPS = 10  # that are sealed beyond the share, to allow a verdict
_NO_GROUPS = f"--group {roles.NO_COLUMN} (group={roles.NO_COLUMN!r} to tasks_from in Python)"


@dataclass(frozen=True)
class TaskSplit:
    """The tasks that the search learns from, and the sealed ones. Both sides are shuffled.

    `groups[i]` is shared by the sealed tasks related to sealed task i. Each of the `labels` has the
    same weight in the score, and `unsealed` may then repeat the tasks of a rare one. `findings` are
    sentences for the plan.
    """

    unsealed: list[Task]
    sealed: list[Task]
    groups: list[int]
    labels: Sequence[str] = ()
    findings: Sequence[str] = ()
    earlier: EarlierRuns | EarlierRunsOnData | None = None
    unseen_weight: float = 0.0  # of the whole data, for `paired_gain`


@dataclass(frozen=True)
class SearchInputs:
    """What the search starts from and can read, so that the split seals none of it.

    `frozen` are texts that the agent reads but no edit may change. `weights` names the model's
    earlier training. `reads_columns` says that the agent may read columns that the start has no
    placeholder for.
    """

    start: Artifact
    run_dir: Path
    frozen: Mapping[str, str] = field(default_factory=dict)
    weights: str = ""
    reads_columns: bool = True
    reads_gold: bool = True
    ancestors: Sequence[AncestorSplit] = ()  # of the runs that this one starts from


def split_tasks(
    tasks: Sequence[Task],
    held_out: Sequence[Task] | None,
    fraction: float,
    seed: int,
    inputs: SearchInputs,
) -> TaskSplit:
    """Seal `held_out`, or else about `fraction` of `tasks`. A resumed run keeps its split."""
    every = [*tasks, *(held_out or ())]
    grouping = TaskGroups(every, {**inputs.frozen, **inputs.start}, inputs.reads_columns)
    earlier = EarlierRuns(inputs.run_dir, grouping, inputs.start, inputs.weights, inputs.ancestors)
    findings, kept = [*grouping.findings], read_fact(inputs.run_dir, "split", dict)
    labels = _find_labels(tasks, held_out)
    if kept and all(row <= len(every) for side in kept.values() for row in side):
        unsealed, sealed = ([row - 1 for row in kept[side]] for side in ("unsealed", "sealed"))
        labels = labels if read_identity(inputs.run_dir).get(BALANCED_LABELS) else []
        findings = []
    else:
        splitter = _TaskSplitter(every, len(tasks), grouping, earlier, findings)
        random = Random(seed)
        unsealed, sealed = splitter.split_rows(None if held_out is not None else fraction, random)
        random.shuffle(unsealed)
        random.shuffle(sealed)
        if has_weights(every):
            random.shuffle(unsealed := repeat_by_weight(every, unsealed))
        elif inputs.reads_gold and (copies := oversample(every, unsealed)):
            random.shuffle(unsealed := [*unsealed, *copies])
        sealed = interleave_labels(every, sealed, labels)
    if labels:
        findings.append(
            f"The labels are skewed ({one_line(labels[0], 40)!r} is the commonest), so each of the "
            f"{len(labels)} has the same weight, and a score of its own."
        )
    to_learn, to_measure = ([every[i] for i in side] for side in (unsealed, sealed))
    groups = [grouping.group_ids[i] for i in sealed]
    unseen_weight = typical_weight(every, grouping.group_ids)
    return TaskSplit(to_learn, to_measure, groups, labels, findings, earlier, unseen_weight)


def _find_labels(tasks: Sequence[Task], held_out: Sequence[Task] | None) -> list[str]:
    """Return the labels if they are skewed. With `held_out`, a skew on either side counts."""
    if held_out is None:
        return find_skewed_labels(tasks)
    if not all(task.gold_text.strip() for task in held_out) or has_weights(held_out):
        return []
    return find_skewed_labels(held_out, MIN_PER_SIDE) or find_skewed_labels(tasks)


def _is_enough_for_verdict(count: int) -> bool:
    """Return whether so many unrelated tasks allow a verdict."""
    return why_no_verdict((), range(count), (), range(count)) is None


class _TaskSplitter:
    """Chooses whole groups to seal. Tasks after the first `learnable` were given as held out."""

    def __init__(
        self,
        tasks: Sequence[Task],
        learnable: int,
        grouping: TaskGroups,
        earlier: EarlierRuns,
        findings: list[str],
    ) -> None:
        self._tasks, self._learnable = tasks, learnable
        self._grouping, self._findings = grouping, findings
        self._group_ids, self._earlier = grouping.group_ids, earlier.splits()
        self._sizes = Counter(self._group_ids)
        self._quoted = set(compress(self._group_ids, grouping.find_quoted()))
        self._has_ancestors = bool(earlier.ancestors)
        self._was_trained, self._was_sealed = (
            {self._group_ids[i] for i in earlier.find_inherited(side)} for side in SIDES
        )

    def split_rows(self, fraction: float | None, random: Random) -> tuple[list[int], list[int]]:
        group_ids, everything = self._group_ids, range(len(self._tasks))
        candidates = everything[self._learnable :] if fraction is None else everything
        exposed = self._find_exposed(candidates)
        kept = self._keep_sealed(exposed)
        if fraction is None:
            chosen = {group_ids[i] for i in candidates} - exposed
            kept -= chosen
        elif self._has_ancestors:
            chosen = self._choose_new_groups(exposed, kept, fraction, random)
        else:
            chosen = self._choose_groups(exposed, round(fraction * len(group_ids)), random)
        sealed = sorted({*(i for i in candidates if group_ids[i] in chosen), *self._rows(kept)})
        chosen |= kept
        unsealed = [i for i in range(self._learnable) if group_ids[i] not in chosen]
        if overlap := fraction is None and self._learnable - len(unsealed) - len(self._rows(kept)):
            self._findings.append(
                f"Left out: {format_count(overlap, 'task')} that also appear among the held-out "
                "ones, or are related to one."
            )
        if runs := count_scored_on(self._earlier, sealed):
            self._findings.append(
                f"The seal is reused: {format_count(runs, 'earlier run')} in this project had a "
                "score on these sealed tasks, or on some of them."
            )
        usual = len(candidates) if fraction is None else round(fraction * len(group_ids))
        self._check(unsealed, sealed, usual, bool(exposed))
        return unsealed, sealed

    def _find_exposed(self, candidates: range) -> set[int]:
        """Return the groups that the start quotes, or that an earlier run learned from."""
        group_ids, quoted = self._group_ids, self._quoted
        trained = {group_ids[i] for split in self._earlier for i in split.unsealed}
        known = trained | quoted | self._was_trained
        if trained and not self._allows_verdict(i for i in candidates if group_ids[i] not in known):
            # As in cross-validation, a run that had this same start has added nothing to it.
            others = (split for split in self._earlier if not split.same_start)
            trained = {group_ids[i] for split in others for i in split.unsealed}
        trained -= self._was_trained
        for groups, cause in (
            (quoted, "the start quotes"),
            (self._was_trained - quoted, "the earlier run learned from"),
            (trained - quoted, "an earlier run in this project learned from"),
        ):
            if count := sum(group_ids[i] in groups for i in candidates):
                tasks = format_count(count, "task")
                self._findings.append(f"Never sealed: {tasks} that {cause}, or related to those.")
        return quoted | trained | self._was_trained

    def _keep_sealed(self, exposed: set[int]) -> set[int]:
        """Return the groups that the earlier run sealed, unless a search has since seen them."""
        if count := len(self._rows(self._was_sealed - exposed)):
            tasks = format_count(count, "task")
            self._findings.append(
                f"Still sealed: {tasks} that the earlier run sealed, or related to those."
            )
        if count := len(self._rows(self._was_sealed & exposed)):
            self._findings.append(
                f"No longer sealed: {format_count(count, 'task')} that the start quotes, or "
                "related to one that a run learned from."
            )
        return self._was_sealed - exposed

    def _choose_new_groups(
        self, exposed: set[int], kept: set[int], fraction: float, random: Random
    ) -> set[int]:
        """Seal the share of the groups that the earlier run did not have, beside those `kept`."""
        old = self._was_trained | self._was_sealed
        room = round(fraction * sum(size for g, size in self._sizes.items() if g not in old))
        chosen = kept | (self._choose_groups(exposed | old, room, random) if room else set())
        if not _is_enough_for_verdict(round(fraction * len(self._group_ids))):
            return chosen
        spare = sorted(self._sizes.keys() - exposed - chosen)
        return self._add_groups(chosen, random.sample(spare, len(spare)))

    def _choose_groups(self, exposed: set[int], room: int, random: Random) -> set[int]:
        """Choose groups of about `room` tasks in all: the latest if dated, or else at random."""
        sizes = self._sizes
        groups = [group for group in random.sample([*sizes], len(sizes)) if group not in exposed]
        if not groups:
            return set()
        if latest := self._choose_latest(groups, room):
            return latest
        # Prefer what was sealed before, or later runs would have nothing left to seal.
        before = {self._group_ids[i] for split in self._earlier for i in split.sealed}
        groups.sort(key=lambda group: group not in before)
        chosen: set[int] = set()
        wants_verdict = _is_enough_for_verdict(room)
        for group in groups:
            # A group under twice the room left brings the total nearer to the share.
            if sizes[group] < 2 * room and len(chosen) < len(sizes) - 1:
                chosen.add(group)
                room -= sizes[group]
        if wants_verdict:
            chosen = self._add_groups(chosen, [group for group in groups if group not in chosen])
        return chosen or {min(groups, key=sizes.__getitem__)}

    def _add_groups(self, chosen: set[int], spare: list[int]) -> set[int]:
        """Seal more groups if these are too few for a verdict, up to half of the tasks."""
        for extra in range(min(len(spare), MAX_EXTRA_GROUPS) + 1):
            wider = {*chosen, *spare[:extra]}
            rows = self._rows(wider)
            if extra and 2 * len(rows) > len(self._group_ids):
                break
            if self._allows_verdict(rows):
                if extra:
                    self._findings.append("More than the share is sealed, to allow a verdict.")
                return wider
        return chosen

    def _choose_latest(self, groups: list[int], room: int) -> set[int]:
        """Choose the groups that began last. Those that began at the same time stay together."""
        grouping, sizes = self._grouping, self._sizes
        if grouping.is_declared or not (dated := roles.find_date_column(grouping.columns)):
            return set()
        began: dict[int, float] = {}
        for group, time in zip(self._group_ids, dated[1], strict=True):
            began[group] = min(time, began.get(group, time))
        moments = defaultdict(list)
        for group in groups:
            moments[began[group]].append(group)
        chosen: set[int] = set()
        for time in sorted(moments, reverse=True):
            size = sum(sizes[group] for group in moments[time])
            if size >= 2 * room or len(chosen) + len(moments[time]) == len(sizes):
                break
            chosen.update(moments[time])
            room -= size
        sealed = self._rows(chosen)
        if not self._allows_verdict(sealed):
            return set()
        if cause := describe_one_sided_label(self._tasks, self._group_ids, sealed):
            raise InputError(
                f"The latest tasks by {dated[0]!r} are to be sealed, but then {cause}, and the "
                "score would not hold for the file. To seal at random, remove that column or give "
                f"{_NO_GROUPS}. To score on the latest tasks all the same, give them with "
                "--held-out."
            )
        which = "tasks" if len(sizes) == len(self._group_ids) else "groups"
        self._findings.append(f"The sealed tasks are the latest {which} by {dated[0]!r}.")
        return chosen

    def _rows(self, groups: set[int]) -> list[int]:
        return [i for i, group in enumerate(self._group_ids) if group in groups]

    def _allows_verdict(self, sealed: Iterable[int]) -> bool:
        return why_no_verdict(self._tasks, self._group_ids, (), sealed) is None

    def _check(self, unsealed: list[int], sealed: list[int], usual: int, exposed: bool) -> None:
        """Refuse a split that leaks, or that allows no verdict although so many tasks should.

        Too few tasks are not refused. The plan and the result then say that there is no verdict.
        """
        group_ids, found = self._group_ids, " ".join(self._findings)
        if {group_ids[i] for i in sealed} & ({group_ids[i] for i in unsealed} | self._quoted):
            raise AssertionError("a sealed task is related to one that the search can see")
        if self._learnable and not unsealed:
            cause = "No task is left to learn from once some are sealed, with their groups."
        elif self._tasks and not sealed:
            cause = "No task can be sealed, so there would be no score."
        elif not self._allows_verdict(sealed) and _is_enough_for_verdict(usual):
            cause = f"There would be no verdict: {why_no_verdict((), group_ids, (), sealed)}."
        else:
            return
        raise InputError(" ".join(filter(None, [cause, found, *self._suggest_fixes(exposed)])))

    def _suggest_fixes(self, exposed: bool) -> Iterator[str]:
        yield "Add tasks that differ from these, or seal more with --held-out-frac or --held-out."
        grouping = self._grouping
        if self._quoted:
            part, count = grouping.most_quoting_part()
            yield f"In the start, {part} holds at least {count:,} of the tasks. Take them out."
        if self._was_trained:
            yield "With --from, no row that the earlier run learned from can be sealed."
        elif exposed and self._earlier:
            yield f"If the start owes nothing to the earlier runs, delete {SPLITS}."
        for name in grouping.unsent_columns()[:1]:
            yield f"The model is not sent the column {name!r}. To send it, add --send {name}."
        if grouping.by_identifier:
            yield f"If tasks that share an identifier are independent, give {_NO_GROUPS}."


def seal_every_task(tasks: Sequence[Task], inputs: SearchInputs) -> TaskSplit:
    """Return every task on both sides, in order. Later runs are told nothing of it."""
    grouping = TaskGroups(tasks, {**inputs.frozen, **inputs.start}, inputs.reads_columns)
    earlier = EarlierRuns(inputs.run_dir, grouping, inputs.start, inputs.weights, ()).splits()
    learned = {row for split in earlier if not split.same_start for row in split.unsealed}
    findings = []
    if quoted := sum(grouping.find_quoted()):
        findings.append(f"It quotes {format_count(quoted, 'row')}, so its score is optimistic.")
    if learned:
        findings.append(
            f"An earlier run in this project learned from {len(learned):,} of these rows. If this "
            "is its result, the score is optimistic."
        )
    return TaskSplit([*tasks], [*tasks], grouping.group_ids, find_skewed_labels(tasks), findings)
