"""Replay against forgetting: a buffer of good examples, and scores on the tasks of earlier runs."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from random import Random
from statistics import fmean
from typing import TYPE_CHECKING, Any

from evograft.core.artifact import Artifact
from evograft.core.records import dumps
from evograft.core.steps import Step
from evograft.core.task import Task
from evograft.core.text import counted
from evograft.engine.finale import Epilogue
from evograft.methods.weights.earlier import RECORD, Earlier, Record
from evograft.methods.weights.pupil import RECHECK
from evograft.scoring.catalogue import arguments_of
from evograft.training.updates import Example

if TYPE_CHECKING:
    from evograft.methods.weights.learning import Learning

BUFFER, PROBES = 256, 40


@dataclass
class Retention:
    """`best` and `now` are the scores of earlier runs' tasks, by the run's number."""

    buffer: list[Example] = field(default_factory=list)
    offered: int = 0
    best: dict[int, float] = field(default_factory=dict)
    now: dict[int, float] = field(default_factory=dict)

    def offer(self, examples: Iterable[Example], random: Random) -> None:
        """A reservoir: every example is as likely as any other to be held at the end."""
        for example in examples:
            self.offered += 1
            if len(self.buffer) < BUFFER:
                self.buffer.append(example)
            elif (place := random.randrange(self.offered)) < BUFFER:
                self.buffer[place] = example

    async def measure(self, learning: Learning[Any], artifact: Artifact) -> list[str]:
        """It is for the record alone, and decides nothing."""
        said = []
        for number, run in enumerate(learning.pupil.earlier):
            asked = range(len(run.tasks) * (run.environment == learning.pupil.environment))
            steps = [Step(RECHECK, artifact, inputs={"run": number, "task": n}) for n in asked]
            if attempts := await learning.gather(steps):
                now = self.now[number] = fmean(each.reward for each in attempts)
                self.best[number] = max(now, self.best.get(number, run.best or 0.0))
                said.append(f"{now:.3f} on the tasks of {run.name}.")
        return said

    def epilogue(self, learning: Learning[Any]) -> Epilogue:
        pupil, problem = learning.pupil, learning.problem
        if not pupil.can_train:
            return Epilogue()
        runs = [replace(r, best=self.best.get(n, r.best)) for n, r in enumerate(pupil.earlier)]
        notes, forgetting = [], {}
        for number, run in enumerate(runs):
            if number in self.now:
                best, now = self.best[number], self.now[number]
                name = run.name + f" ({number + 1})" * (run.name in forgetting)
                forgetting[name] = best - now
                notes.append(
                    f"Forgetting on {name}: {best - now:.3f}, from {best:.3f} at best to "
                    f"{now:.3f} on {counted(len(run.tasks), 'task')}."
                )
            else:
                lacks = "had another environment" if run.tasks else "had no task with gold"
                notes.append(f"Forgetting on {run.name} is not measured: it {lacks}.")
        count = min(PROBES, len(learning.validation) or PROBES) * bool(pupil.reward)
        tasks = [*map(_storable, problem.tasks[:count])]
        instructions = problem.strategy.render(learning.standing.best.harness)
        own = Earlier(
            "", instructions, pupil.environment, arguments_of(pupil.reward),
            pupil.model.max_tokens, tasks, self.buffer,
        )  # fmt: skip
        began = getattr(pupil.model, "adapter", None)
        record = Record([*runs, own], began and str(began))
        return Epilogue(notes, {RECORD: dumps(record)}, forgetting)


def _storable(task: Task) -> Task:
    """Its columns may hold dates, or the NaN of an empty cell."""
    return Task(**json.loads(json.dumps(vars(task), default=str), parse_constant=str))
