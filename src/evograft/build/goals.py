"""Adds the goals beyond the mean to a run on tasks: must-pass cases, and `minimize`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import Any

from evograft.config import TaskRunConfig
from evograft.core.errors import InputError, unknown_name
from evograft.core.protocols import Operator
from evograft.core.steps import MEASURE
from evograft.core.task import Task
from evograft.core.text import format_count
from evograft.dataloader.roles import find_date_column
from evograft.engine.budget import SEALED_SHARE
from evograft.engine.final_eval import SEALED
from evograft.engine.grouping import TaskGroups
from evograft.engine.must_pass import MUST_PASS, MustPassGate, count_check_steps
from evograft.engine.plan import MIN_CALLS, CostModel
from evograft.engine.result_parts import MUST_PASS_CASES
from evograft.engine.savings import NonInferiorityTest, measure_with_spend
from evograft.engine.split import SearchInputs, TaskSplit, split_tasks
from evograft.methods.base import MethodParts, TaskProblem
from evograft.methods.minimize import Minimizer
from evograft.operators import measure
from evograft.search.regression import START_RUNS
from evograft.storage.folder import read_fact
from evograft.storage.journal import Journal

MAX_CASES = 1_000
MINIMIZE_SHARE = 0.35  # of a cap, for the sealed tasks: it takes many to rule out a small loss
OBJECTIVES = ("length", "cost")


class TaskGoals:
    """Checks the options `must_pass` and `minimize`, and gives each part of a run what they add.

    `cases` are the must-pass cases, which are also among the run's tasks.
    """

    def __init__(self, config: TaskRunConfig, method: str, cases: Sequence[Task]) -> None:
        self._config, self._cases = config, cases
        self.amendments: list[Callable[[Mapping[str, Any], Journal], Mapping[str, Any]]] = []
        self.operators: dict[str, Operator] = {}
        self._check_minimize(method)
        self._check_cases()

    def _check_minimize(self, method: str) -> None:
        config = self._config
        if config.minimize is None:
            if config.changed("margin"):
                raise InputError("--margin is for --minimize. Add that, or leave it out.")
        elif config.minimize not in OBJECTIVES:
            raise unknown_name("value of --minimize called", config.minimize, OBJECTIVES)
        elif method != "default" or config.policies:
            raise InputError(
                "--minimize has a search of its own, so it takes no other method and no policies. "
                "Improve the prompt first, and minimize the result in a second run."
            )
        elif unused := config.changed("target_reward", "rounds", "patience"):
            raise InputError(f"{unused[0]} has no effect with --minimize. Give it a budget.")

    def _check_cases(self) -> None:
        config, count = self._config, len(self._cases)
        if count > MAX_CASES:
            raise InputError(
                f"{count:,} must-pass cases are past the limit of {MAX_CASES:,}. "
                "Keep the vital ones, and put the others with the tasks."
            )
        if count and not config.reward:
            raise InputError("Must-pass cases need a scorer. Give them gold answers, and --score.")
        least = round((self._check_steps + MIN_CALLS) / (1 - SEALED_SHARE))
        if count and config.max_calls is not None and config.max_calls < least:
            raise InputError(
                f"A budget of {config.max_calls:,} calls is too small to check "
                f"{format_count(count, 'must-pass case')}, which takes {self._check_steps:,}. "
                f"Raise --max-calls well above {least:,}, or give fewer cases."
            )

    @property
    def _check_steps(self) -> int:
        count = len(self._cases)
        return count and START_RUNS * count + count_check_steps(count)

    @property
    def identity(self) -> dict[str, Any]:
        config = self._config
        goal = config.minimize and f"{config.minimize}, with the margin {config.margin:g}"
        return {MUST_PASS_CASES: len(self._cases) or None, "--minimize": goal}

    def split(
        self, data: Sequence[Task], held_out: Sequence[Task] | None, seen: SearchInputs
    ) -> TaskSplit:
        """Split the tasks, and seal no case nor its group, since the cases steer the search."""
        config, cases = self._config, self._cases

        def split_with(more: Sequence[Task]) -> TaskSplit:
            return split_tasks([*data, *more], held_out, config.held_out_frac, config.seed, seen)

        if cases and not (data or held_out):  # the method makes up its own, and nothing is sealed
            return replace(split_with(()), unsealed=[*cases], earlier=None)
        split = split_with(cases)
        if not cases or read_fact(seen.run_dir, "split", dict):
            return split
        tasks = [*data, *cases, *(held_out or ())]
        grouping = TaskGroups(tasks, {**seen.frozen, **seen.start}, seen.reads_columns)
        columns = {name: cells[: len(data)] for name, cells in grouping.columns.items()}
        if held_out is None and find_date_column(columns):  # undated cases would hide the dates
            split = replace(split_with(()), earlier=split.earlier, labels=split.labels)
        group = dict(zip(map(id, tasks), grouping.group_ids, strict=True))
        related = {group[id(case)] for case in self._cases}
        kept = [n for n, task in enumerate(split.sealed) if group[id(task)] not in related]
        if not kept:
            raise InputError(
                "Every task that would be sealed is also a must-pass case, or is related to one, "
                "so there would be no score. Keep only the vital cases in --must-pass."
            )
        moved = {id(task): task for task in split.sealed if group[id(task)] in related}
        findings = [*split.findings]
        if others := len(moved.keys() - map(id, self._cases)):
            count = format_count(others, "task")
            findings.append(f"Not sealed: {count} that repeat a must-pass case, or are related.")
        present = {*map(id, split.unsealed)}
        added = moved | {id(case): case for case in self._cases if id(case) not in present}
        unsealed = [*split.unsealed, *added.values()]
        Random(self._config.seed).shuffle(unsealed)
        sealed, groups = [split.sealed[n] for n in kept], [group[id(split.sealed[n])] for n in kept]
        return replace(split, unsealed=unsealed, sealed=sealed, groups=groups, findings=findings)

    def _index_cases(self, split: TaskSplit) -> dict[int, Task]:
        places = {id(task): place for place, task in enumerate(split.unsealed)}
        return {places[id(case)]: case for case in self._cases}

    def minimizer(self, problem: TaskProblem, split: TaskSplit) -> MethodParts | None:
        if not (objective := self._config.minimize):
            return None
        if not problem.start.size:
            raise InputError("The start is empty, so there is nothing to minimize. Give --start.")
        required = [*self._index_cases(split)]
        return Minimizer(problem, objective, self._config.margin, required).parts()

    def wrap(self, parts: MethodParts, problem: TaskProblem, split: TaskSplit) -> MethodParts:
        """Put the gate around the search, and plan what the goals add to the result."""
        config = self._config
        if self._cases:
            gate = MustPassGate(parts.search, problem.start, self._index_cases(split))
            self.amendments.append(lambda *_: gate.findings())
            parts, self.operators[MUST_PASS] = replace(parts, search=gate), measure
        if config.minimize:
            self.operators |= dict.fromkeys((MEASURE, SEALED), measure_with_spend)
            goal = config.minimize, config.margin, problem.start
            test = NonInferiorityTest(*goal, parts.search, split.sealed, split.groups)
            self.amendments.append(test.amend)
        return parts

    def add_costs(self, costs: CostModel) -> CostModel:
        if self._config.minimize:
            costs = costs._replace(
                by_proposals=False, margin=self._config.margin, sealed_share=MINIMIZE_SHARE
            )
        return costs._replace(checks=self._check_steps)

    def describe(self) -> Iterator[str]:
        """Yield the plan's lines."""
        config = self._config
        if self._cases:
            yield (
                f"{format_count(len(self._cases), 'must-pass case')}: they are learned from too, "
                f"and at least {self._check_steps:,} rollouts go to checking them."
            )
        if config.minimize:
            yield (
                f"The {config.minimize} is minimized, with a loss under {config.margin:g} as no "
                "worse. Text that no task needs is removed: keep it with --protect or --must-pass."
            )
