"""Builds an audit of a judge, and joins a run on tasks to its labels."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from evograft.build.common import Notify, make_executor, make_limits, with_bounds
from evograft.build.inputs import TaskInputs
from evograft.config import TaskRunConfig, check_function
from evograft.core.artifact import Artifact, digest
from evograft.core.errors import InputError, check_number
from evograft.core.protocols import Operator, Search
from evograft.core.task import Task
from evograft.core.text import one_line
from evograft.dataloader.labels import MAX_LABELLED, LabelledAnswer, read_labelled
from evograft.engine.gateway import Runtime
from evograft.engine.grouping import TaskGroups
from evograft.engine.labelling import GRADE, AuditEval, LabelGrading, ask_for_labels
from evograft.engine.plan import CostModel
from evograft.engine.run import Run
from evograft.engine.split import TaskSplit
from evograft.scoring import Scorer
from evograft.scoring.judge import JudgeScorer
from evograft.storage.journal import Journal

MIN_LABELS = 10  # fewer say nothing about a judge that a run could use
AUDIT_WORKERS = 8


def build_audit(config: TaskRunConfig, notify: Notify, load_models: bool) -> Run:
    """Build a run whose only steps grade `config.labels`, by the reward that a run would have."""
    labelled, how = read_labelled(
        config.labels, answer=config.answer_column, label=config.label_column,
        prompt=config.prompt, gold=config.gold, sheet=config.sheet,
    )  # fmt: skip
    notify(how)
    tasks = [each.task for each in labelled.values()]
    config = with_bounds(config)
    if not (config.reward or config.score_cmd):
        if not (config.judge or config.reflector or config.model):
            raise InputError("Name the judge to audit: --judge openai:NAME, or --score-cmd CMD.")
        config = config.with_inferred(reward="judge")
    if config.judge and config.reward != "judge":
        raise InputError("Nothing would use the judge. Add --score judge, or leave it out.")
    goal = config.goal if config.reward == "judge" or config.model else ""
    inputs = TaskInputs(
        replace(config, tasks=tasks, prompt=None, gold=None, sheet=None, goal=goal), notify
    )
    check_function("reward", reward := inputs.reward, "task", "output")
    if isinstance(reward, Scorer):
        reward.check(tasks)
    if load_models:
        inputs.load_models(tasks, None)
    model: Any = getattr(reward, "model", None)
    grading, workers = LabelGrading(labelled), config.n_workers or AUDIT_WORKERS
    identity = {
        "method": "audit",
        "scorer": reward.identity if isinstance(reward, Scorer) else "function",
        "labels": identify_labels(labelled),
        "held-out share": 0,
    }
    return Run(
        tasks=tasks,
        split=TaskSplit(tasks, [], []),
        start=Artifact({}),
        render=lambda _: "",
        search=AuditEval(grading),
        operators={GRADE: grading.grade},
        runtime=Runtime({}, {}, make_executor(config), reward=reward, resources=inputs.resources),
        limits=make_limits(config, workers, workers),
        seed=config.seed,
        lockstep=False,
        identity=identity,
        models={"reward": model} if hasattr(model, "worst_case") else {},
        run_dir=config.folder,
        plan="\n".join([*inputs.plan, f"The judge grades each of {len(tasks):,} answers once."]),
        on_event=config.on_event,
        command=config.command,
        circumstances=inputs.watched,
        cost_model=CostModel(searches=False),
        grading=grading,
    )


def identify_labels(labelled: Mapping[int, LabelledAnswer]) -> str:
    rows = [[e.task.prompt, e.task.gold_text, e.answer, e.label] for e in labelled.values()]
    return digest([[*labelled], rows])


class RunLabels:
    """A run's `labels`: labelled answers to grade first, or a function to ask last."""

    def __init__(self, config: TaskRunConfig, split: TaskSplit, search: Search) -> None:
        self.search = search
        self.operators: dict[str, Operator] = {}
        self.plan: list[str] = []
        self.ask: Callable[[Journal, Sequence[Task]], Awaitable[None]] | None = None
        self.grading: LabelGrading | None = None
        self.identity: str | None = None
        if config.labels is not None and config.reward is None:
            raise InputError("Labels correct a reward, and this run has none. Add --judge.")
        if callable(config.labels):
            check_function("labels", config.labels, "task", "output")
            check_number("label_count", config.label_count, 2, MAX_LABELLED, whole=True)
            self.ask = partial(ask_for_labels, config.labels, config.label_count)
        elif config.changed("label_count"):
            raise InputError("label_count= has no effect unless labels= is a function.")
        elif config.labels is not None:
            labelled, how = read_labelled(config.labels)
            labelled = _as_the_run_grades(labelled, [*split.unsealed, *split.sealed], config.reward)
            _check_labels(labelled, config.max_calls)
            self.search = self.grading = LabelGrading(
                labelled, search, _find_sealed(labelled, split.sealed)
            )
            self.operators, self.identity = {GRADE: self.grading.grade}, identify_labels(labelled)
            self.plan = [f"{how} The judge grades those first, out of the same budget."]


def _as_the_run_grades(
    labelled: Mapping[int, LabelledAnswer], tasks: Sequence[Task], reward: Any
) -> dict[int, LabelledAnswer]:
    """Give each row the run's task for its input, and a gold only if the run's tasks have one."""
    questions = {getattr(task.fields, "question", task.prompt): task for task in tasks}
    known = questions | {task.prompt: task for task in tasks}
    has_gold, found = any(task.gold_text for task in tasks), {}
    for row, each in labelled.items():
        task = each.task if has_gold else replace(each.task, gold=None)
        if not task.gold_text:
            task = known.get(task.prompt, task)
        if has_gold and not task.gold_text and isinstance(reward, JudgeScorer):
            raise InputError(
                f"Row {row} of the labels ({one_line(task.prompt, 50)!r}) is none of the run's "
                "tasks, and has no gold. The judge grades against one: add a column `gold`."
            )
        found[row] = replace(each, task=task)
    if isinstance(reward, Scorer):
        try:
            reward.check(each.task for each in found.values())
        except InputError as error:
            raise InputError(f"In the labels: {error}") from None
    return found


def _check_labels(labelled: Mapping[int, LabelledAnswer], max_calls: int | None) -> None:
    if len(labelled) < MIN_LABELS or len({each.label for each in labelled.values()}) < 2:
        raise InputError(
            f"To correct a judge, give at least {MIN_LABELS} labelled answers, and better 40: some "
            "good and some bad, some short and some long."
        )
    if max_calls is not None and 2 * len(labelled) > max_calls:
        raise InputError(
            f"Grading {len(labelled):,} labelled answers would take over half of the {max_calls:,} "
            "calls. Raise --max-calls, or give fewer."
        )


def _find_sealed(labelled: Mapping[int, LabelledAnswer], sealed: Sequence[Task]) -> set[int]:
    """Return the rows whose task is a sealed one, or is related to one."""
    tasks = [Task(task.prompt) for task in (*sealed, *(each.task for each in labelled.values()))]
    groups = TaskGroups(tasks, {}, False).group_ids
    closed = {*groups[: len(sealed)]}
    return {
        row for row, group in zip(labelled, groups[len(sealed) :], strict=True) if group in closed
    }
