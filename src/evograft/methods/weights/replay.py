"""Replay against forgetting: what a learner's run saves for the next, and how that is read."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random
from typing import Any

from evograft.core.errors import InputError
from evograft.core.paths import user_path
from evograft.core.serialization import dumps, loads
from evograft.core.task import Task
from evograft.core.text import format_count
from evograft.dataloader import read_text
from evograft.engine.final_eval import ResultExtras
from evograft.engine.result import read_run
from evograft.storage.folder import ADAPTERS
from evograft.training.updates import TrainExample

REPLAY_FILE = f"{ADAPTERS}/replay.json"
BUFFER_SIZE = 256
MAX_SAVED_TASKS = 40


@dataclass(frozen=True)
class EarlierRun:
    """A finished run's examples to replay, and the tasks on which forgetting is measured."""

    name: str
    instructions: Any  # a text, or a folder's texts
    environment: str
    scorer: Mapping[str, Any] | None  # a built-in scorer's name and options
    max_tokens: int
    tasks: Sequence[Task]
    examples: Sequence[TrainExample]
    best: float | None = None  # the highest score on `tasks` so far


@dataclass(frozen=True)
class ReplayFile:
    """The contents of `replay.json`. The last of `runs` is the run that wrote it."""

    runs: Sequence[EarlierRun] = ()
    began_with: str | None = None  # the adapter that that run started from


@dataclass
class ReplayState:
    """This run's replay buffer, and its scores on earlier runs' tasks, by the run's number."""

    buffer: list[TrainExample] = field(default_factory=list)
    offered: int = 0
    best: dict[int, float] = field(default_factory=dict)
    now: dict[int, float] = field(default_factory=dict)

    def add(self, examples: Iterable[TrainExample], random: Random) -> None:
        """Uses reservoir sampling, so that each example is equally likely to stay."""
        for example in examples:
            self.offered += 1
            if len(self.buffer) < BUFFER_SIZE:
                self.buffer.append(example)
            elif (index := random.randrange(self.offered)) < BUFFER_SIZE:
                self.buffer[index] = example

    def record_score(self, number: int, run: EarlierRun, score: float) -> None:
        self.now[number] = score
        self.best[number] = max(score, self.best.get(number, run.best or 0.0))

    def report(
        self, earlier: Sequence[EarlierRun], this_run: EarlierRun, first_adapter: Path | None
    ) -> ResultExtras:
        """Returns the forgetting on each earlier run, and the replay file for the next run."""
        runs = [replace(run, best=self.best.get(n, run.best)) for n, run in enumerate(earlier)]
        notes, forgetting = [], {}
        for number, run in enumerate(runs):
            if number in self.now:
                best, now = self.best[number], self.now[number]
                name = f"{run.name} ({number + 1})" if run.name in forgetting else run.name
                forgetting[name] = best - now
                notes.append(
                    f"Forgetting on {name}: {best - now:.3f}, from {best:.3f} at best to "
                    f"{now:.3f} on {format_count(len(run.tasks), 'task')}."
                )
            else:
                cause = "had another environment" if run.tasks else "had no task with gold"
                notes.append(f"Forgetting on {run.name} is not measured: it {cause}.")
        runs.append(replace(this_run, tasks=[*map(_make_storable, this_run.tasks)]))
        saved = ReplayFile(runs, str(first_adapter) if first_adapter else None)
        return ResultExtras(notes, {REPLAY_FILE: dumps(saved)}, forgetting)


def _make_storable(task: Task) -> Task:
    """Turns the values that JSON lacks into text, such as a date or an empty cell's NaN."""
    values = {"gold": task.gold, "group": task.group, "fields": task.fields}
    return replace(task, **json.loads(json.dumps(values, default=str), parse_constant=str))


def read_earlier_runs(name: str) -> tuple[Sequence[EarlierRun], Path | None]:
    """Returns the run in this folder with all those before it, and its final adapter."""
    folder = user_path(name)
    result, file = read_run(folder).result, folder / REPLAY_FILE
    if result is None or not file.exists():
        raise InputError(f"earlier must be the folder of a finished learner's run, not {folder}.")
    try:
        saved = loads(ReplayFile, read_text(file))
        runs = [*saved.runs[:-1], replace(saved.runs[-1], name=folder.resolve().name)]
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise InputError(f"{file} is not as its run wrote it. Restore it.") from None
    return runs, result.adapter or (Path(saved.began_with) if saved.began_with else None)
