"""The agent that is being trained, and the work that a learner's steps do with it."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from evograft.agents import LLMAgent
from evograft.agents.tools.agent import ToolAgent
from evograft.core.errors import EvograftError, RunStopped
from evograft.core.protocols import Context, Operator, Reward
from evograft.core.records import dumps, rebuild
from evograft.core.secrets import redact
from evograft.core.steps import Outcome, Step
from evograft.core.task import Rollout, Task
from evograft.core.text import one_line
from evograft.core.trajectory import Answer, Trajectory
from evograft.dataloader.source import Source
from evograft.engine.faults import Failed, describe
from evograft.ledger.weights import Weights
from evograft.methods.weights.earlier import Earlier
from evograft.models import Model
from evograft.models.local import LocalModel
from evograft.scoring import scorer
from evograft.training.policy import steered
from evograft.training.updates import Example, Update, packed, unpacked

ATTEMPT, SPEAK, TRAIN, RECHECK = "attempt", "speak", "train", "recheck"
POLICY = "run"  # the role of the model that is trained


@dataclass(frozen=True)
class Attempt:
    """`examples` are its model calls, in order. One that failed may have none."""

    output: str
    examples: Sequence[Example]
    reward: float = 0.0
    trajectory: Trajectory | None = None

    @classmethod
    def of(cls, outcome: Outcome) -> Attempt:
        found = rebuild(Attempt, json.loads(outcome.notes[ATTEMPT]))
        return replace(found, examples=unpacked(json.loads(outcome.notes["examples"])))

    def as_outcome(self, rollouts: tuple[Rollout, ...] = ()) -> Outcome:
        parts = {ATTEMPT: replace(self, examples=()), "examples": packed(self.examples)}
        return Outcome(rollouts, notes={name: redact(dumps(it)) for name, it in parts.items()})


@dataclass(frozen=True)
class Pupil:
    """`agent` speaks through a `Policy` of `model`. With no `reward`, there is no gold to go by."""

    agent: LLMAgent | ToolAgent
    model: Model
    weights: Weights
    earlier: Sequence[Earlier]
    environment: str
    reward: Reward | None

    @property
    def can_train(self) -> bool:
        return isinstance(self.model, LocalModel)

    def under_its_weights(self, operator: Operator) -> Operator:
        """No operator, solver or strategy then needs to know of an artifact's adapter."""

        async def work(step: Step, context: Context) -> Outcome:
            with steered(adapter=self.weights.of(step.artifact)):
                return await operator(replace(step, artifact=step.artifact.harness), context)

        return work

    def operators(self) -> dict[str, Operator]:
        return {ATTEMPT: _attempt, SPEAK: _speak, TRAIN: _train, RECHECK: self._recheck}

    async def train(self, order: Mapping[str, Any], seed: int) -> tuple[str, float]:
        """The effect. It gives the new adapter's name, and the loss."""
        model, weights = self.model, self.weights
        assert isinstance(model, LocalModel)

        def work() -> tuple[str, float]:
            from evograft.training.learner import Learner

            weights.forget(order["discard"], order["retire"])
            parent, reference = map(weights.named, (order["parent"], order["reference"]))
            learner = Learner(model, parent, rebuild(Update, order["update"]), seed)
            earlier = (example for each in self.earlier for example in each.examples)
            loss = learner.learn(unpacked(order["examples"]), earlier, reference)
            return weights.add(learner.save), loss

        try:
            return await asyncio.wrap_future(model.loaded().worker.submit(work))
        except EvograftError:
            raise
        except Exception as error:  # torch's, such as for lack of memory, share no class
            raise RunStopped(f"An update failed. {one_line(describe(error), 600)}") from error

    async def _recheck(self, step: Step, context: Context) -> Outcome:
        """One task of an earlier run, asked and scored as it was then."""
        run = self.earlier[step.inputs["run"]]
        task, given = run.tasks[step.inputs["task"]], run.instructions
        harness = given if isinstance(given, str) else Source("", True, given).render(given)
        try:
            with steered(max_tokens=run.max_tokens):
                said = await context.work(POLICY, self.agent.run, harness, task)
        except Failed:
            return Attempt("", ()).as_outcome()
        output = said if isinstance(said, str) else Answer.of(said)
        score = await context.score(task, output, scorer(**run.scorer) if run.scorer else None)
        return Attempt("", (), score.reward).as_outcome()


async def listening(step: Step, context: Context, work: Callable[[], Awaitable[str]]) -> Attempt:
    """Samples the policy at the step's temperature, and keeps what it was asked and said."""
    heard: list[Example] = []
    with steered(temperature=step.inputs.get("temperature"), seed=context.seed, heard=heard):
        try:
            output = await work()
        except Failed:
            output = ""
    trajectory = output.trajectory if isinstance(output, Answer) else None
    return Attempt(str(output), heard, trajectory=trajectory)


async def _attempt(step: Step, context: Context) -> Outcome:
    """At one of the run's tasks, or else at a `prompt`."""
    (case,) = step.tasks or (-1,)
    task = context.tasks[case] if step.tasks else Task(step.inputs["prompt"])
    made = await listening(step, context, partial(context.solve, step.artifact, task))
    score = None
    if step.inputs["scored"] and (made.output or made.trajectory):
        output = Answer.of(made.trajectory, made.output) if made.trajectory else made.output
        score = await context.score(task, output)
        made = replace(made, reward=score.reward)
    return made.as_outcome((Rollout(case, "ok", score=score),))


async def _speak(step: Step, context: Context) -> Outcome:
    """A reply of the policy alone, with no instructions."""

    async def reply() -> str:
        with steered(max_tokens=step.inputs.get("max_tokens")):
            return (await context.model("policy", step.inputs["chat"])).text

    return (await listening(step, context, reply)).as_outcome()


async def _train(step: Step, context: Context) -> Outcome:
    name, loss = await context.effect(TRAIN, step.inputs, context.seed)
    return Outcome(notes={"name": name, "loss": f"{loss:.4g}"})
