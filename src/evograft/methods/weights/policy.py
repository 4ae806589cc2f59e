"""The agent that is being trained, and the work that a learner's steps do with it."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from evograft.agents import LLMAgent
from evograft.agents.tool_agent import ToolAgent
from evograft.core.errors import Rejected
from evograft.core.protocols import Executor, Operator, OperatorContext, Reward
from evograft.core.secrets import redact
from evograft.core.serialization import dumps, from_json_data
from evograft.core.steps import MEASURE, Step, StepOutcome
from evograft.core.task import Action, Output, Rollout, Score, Task, Trajectory
from evograft.core.text import truncate
from evograft.dataloader.source import SourceSnapshot
from evograft.engine.context import KEPT_CHARS
from evograft.engine.final_eval import SEALED
from evograft.engine.gateway import CallFailed
from evograft.executors.threads import call_locally
from evograft.methods.weights.replay import EarlierRun
from evograft.models import Model
from evograft.models.providers.local import LocalModel
from evograft.scoring import scorer
from evograft.scoring.number import majority_vote
from evograft.storage.folder import AdapterStore, hash_adapter
from evograft.training.policy import use_sampling
from evograft.training.trainer import TrainBatch, TrainedAdapter, Trainer
from evograft.training.updates import TrainExample, UpdateConfig, pack_examples, unpack_examples

ATTEMPT, SPEAK, TRAIN, RECHECK = "attempt", "speak", "train", "recheck"
POLICY = "run"  # the role of the model that is trained


@dataclass(frozen=True)
class PolicySample:
    """`examples` are its model calls, in order. One that failed may have none."""

    output: str
    examples: Sequence[TrainExample]
    reward: float = 0.0
    trajectory: Trajectory | None = None

    @property
    def actions(self) -> tuple[Action, ...]:
        return self.trajectory.actions if self.trajectory else ()

    @classmethod
    def of(cls, outcome: StepOutcome) -> PolicySample:
        found = from_json_data(PolicySample, json.loads(outcome.notes[ATTEMPT]))
        return replace(found, examples=unpack_examples(json.loads(outcome.notes["examples"])))

    def as_outcome(self, rollouts: tuple[Rollout, ...] = ()) -> StepOutcome:
        parts = {ATTEMPT: replace(self, examples=()), "examples": pack_examples(self.examples)}
        return StepOutcome(rollouts, notes={name: redact(dumps(it)) for name, it in parts.items()})


@dataclass(frozen=True)
class TrainablePolicy:
    """`agent` speaks through a `PolicyModel` of `model`. With no `reward`, there is no gold to go by."""

    agent: LLMAgent | ToolAgent
    model: Model
    weights: AdapterStore
    earlier: Sequence[EarlierRun]
    environment: str
    reward: Reward | None
    executor: Executor

    @property
    def can_train(self) -> bool:
        return isinstance(self.model, LocalModel)

    @cached_property
    def trainer(self) -> Trainer | None:
        earlier = [example for each in self.earlier for example in each.examples]
        return Trainer(self.model, earlier) if isinstance(self.model, LocalModel) else None

    async def train(self, lesson: TrainBatch) -> TrainedAdapter:
        assert self.trainer
        made: TrainedAdapter = await self.executor.call("training", self.trainer, lesson)
        return made

    @property
    def first_adapter(self) -> str | None:
        adapter = getattr(self.model, "adapter", None)
        return adapter and hash_adapter(adapter)

    @property
    def lookups(self) -> dict[str, Callable[..., Awaitable[Any]]]:
        return {TRAIN: self._train}

    def enrolled(self, operators: Mapping[str, Operator], seals: bool) -> dict[str, Operator]:
        """Each works under the adapter of its step's artifact, and need know nothing of it.

        `seals` is whether the sealed tasks can be scored.
        """

        async def work(operator: Operator, step: Step, context: OperatorContext) -> StepOutcome:
            with use_sampling(adapter=self.weights.of(step.artifact)):
                return await operator(replace(step, artifact=step.artifact.harness), context)

        unscored = [MEASURE] * (not self.reward) + [SEALED] * (not seals)
        every = {**operators, **dict.fromkeys(unscored, _agreement)}
        return {name: partial(work, operator) for name, operator in every.items()}

    def operators(self) -> dict[str, Operator]:
        return {ATTEMPT: _attempt, SPEAK: _speak, TRAIN: _train, RECHECK: self._recheck}

    async def _train(self, order: Mapping[str, Any], seed: int) -> tuple[str, float]:
        """The effect. It gives the new adapter's name, and the loss."""
        weights = self.weights
        weights.forget(order["discard"], order["retire"])
        parent, reference = map(weights.named, (order["parent"], order["reference"]))
        update, examples = (
            from_json_data(UpdateConfig, order["update"]),
            unpack_examples(order["examples"]),
        )
        made = await self.train(TrainBatch(update, examples, seed, parent, reference))
        return await call_locally(weights.add, made.save), made.loss

    async def _recheck(self, step: Step, context: OperatorContext) -> StepOutcome:
        """One task of an earlier run, asked and scored as it was then."""
        run = self.earlier[step.inputs["run"]]
        task, given = run.tasks[step.inputs["task"]], run.instructions
        harness = given if isinstance(given, str) else SourceSnapshot("", True, given).render(given)
        try:
            with use_sampling(max_tokens=run.max_tokens):
                said = await context.work(POLICY, self.agent.run, harness, task)
        except CallFailed:
            return PolicySample("", ()).as_outcome()
        output = said if isinstance(said, str) else Output.of(said)
        score = await context.score(task, output, scorer(**run.scorer) if run.scorer else None)
        return PolicySample("", (), score.reward).as_outcome()


async def record_sample(
    step: Step, context: OperatorContext, work: Callable[[], Awaitable[str]]
) -> PolicySample:
    """Samples the policy at the step's temperature, and keeps what it was asked and said."""
    heard: list[TrainExample] = []
    with use_sampling(temperature=step.inputs.get("temperature"), seed=context.seed, heard=heard):
        try:
            output = await work()
        except CallFailed:
            output = ""
    trajectory = output.trajectory if isinstance(output, Output) else None
    return PolicySample(str(output), heard, trajectory=trajectory)


async def _attempt(step: Step, context: OperatorContext) -> StepOutcome:
    """At one of the run's tasks, or else at a `prompt`."""
    (case,) = step.tasks or (-1,)
    task = context.tasks[case] if step.tasks else Task(step.inputs["prompt"])
    made = await record_sample(step, context, partial(context.solve, step.artifact, task))
    score = None
    if step.inputs["scored"] and (made.output or made.trajectory):
        output = Output.of(made.trajectory, made.output) if made.trajectory else made.output
        score = await context.score(task, output)
        made = replace(made, reward=score.reward)
    return made.as_outcome((Rollout(case, "ok", score=score),))


async def _agreement(step: Step, context: OperatorContext) -> StepOutcome:
    """Takes the place of a measurement where there is no gold: do two samples agree?"""
    (case,) = step.tasks
    said = []
    try:
        for number in range(2):
            with use_sampling(temperature=1.0, seed=context.seed + 1_000 * number, heard=[]):
                said.append(await context.solve(step.artifact, context.tasks[case]))
    except Rejected as fault:
        status: Any = "failed" if isinstance(fault, CallFailed) else "lost"
        return StepOutcome((Rollout(case, status, error=str(fault)),))
    output = truncate("\n---\n".join(said), KEPT_CHARS)
    return StepOutcome((Rollout(case, "ok", output, Score(float(majority_vote(said)[1] == 1))),))


async def _speak(step: Step, context: OperatorContext) -> StepOutcome:
    """A reply of the policy alone, with no instructions."""

    async def reply() -> str:
        return (await context.model("policy", step.inputs["chat"])).text

    return (await record_sample(step, context, reply)).as_outcome()


async def _train(step: Step, context: OperatorContext) -> StepOutcome:
    name, loss = await context.effect(TRAIN, step.inputs, context.seed)
    return StepOutcome(notes={"name": name, "loss": f"{loss:.4g}"})
