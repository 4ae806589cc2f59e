"""The agent that a learner trains, and the operators that sample it and update it."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from evograft.agents import LLMAgent
from evograft.agents.harness import Harness
from evograft.agents.tool_agent import ToolAgent
from evograft.core.errors import Rejected
from evograft.core.protocols import Executor, Operator, OperatorContext, Reward
from evograft.core.secrets import redact
from evograft.core.serialization import dumps, from_json_data
from evograft.core.steps import MEASURE, Step, StepOutcome
from evograft.core.task import Action, Output, Rollout, Score, Task, Trajectory
from evograft.core.text import truncate
from evograft.dataloader.source import SourceSnapshot
from evograft.engine.final_eval import SEALED
from evograft.engine.gateway import KEPT_CHARS, CallFailed
from evograft.evaluators.commands import CommandSolver
from evograft.executors.threads import call_locally
from evograft.methods.weights.replay import EarlierRun
from evograft.models import Model
from evograft.scoring import scorer
from evograft.scoring.votes import majority_vote
from evograft.storage.folder import AdapterStore, hash_adapter
from evograft.training.policy import PolicyModel, record_calls, use_sampling
from evograft.training.trainer import TrainBatch, Trainer
from evograft.training.updates import (
    TrainedAdapter,
    TrainExample,
    UpdateConfig,
    pack_examples,
    unpack_examples,
)

SAMPLE_ANSWER, SAMPLE_REPLY, TRAIN, SCORE_EARLIER = "attempt", "speak", "train", "recheck"
AGENT_ROLE, MODEL_ROLE = "run", "policy"  # the trained model's calls, inside the agent and alone


@dataclass(frozen=True)
class PolicySample:
    """One sampled answer or episode.

    Attributes:
        output: The final answer. It is empty if the agent failed.
        examples: The model calls that led to it, in order. One that failed may have none.
        reward: Its score, or 0 if it was not scored.
        trajectory: The episode, for an agent with tools.
        feedback: What the scorer or the environment said of it.
        observation: What the environment showed at the start, if the learner has asked for that.
    """

    output: str
    examples: Sequence[TrainExample]
    reward: float = 0.0
    trajectory: Trajectory | None = None
    feedback: str = ""
    observation: str = ""

    @property
    def actions(self) -> tuple[Action, ...]:
        return self.trajectory.actions if self.trajectory else ()

    @classmethod
    def from_outcome(cls, outcome: StepOutcome) -> PolicySample:
        sample = from_json_data(cls, json.loads(outcome.notes["attempt"]))
        return replace(sample, examples=unpack_examples(json.loads(outcome.notes["examples"])))

    def to_outcome(self, *rollouts: Rollout) -> StepOutcome:
        parts = {"attempt": replace(self, examples=()), "examples": pack_examples(self.examples)}
        return StepOutcome(rollouts, notes={name: redact(dumps(it)) for name, it in parts.items()})


@dataclass(frozen=True)
class TrainablePolicy:
    """The agent under training, with its model, its adapters and the executor that trains them."""

    agent: LLMAgent | ToolAgent | CommandSolver  # it calls a `PolicyModel` of `model`
    model: Model
    adapters: AdapterStore
    earlier: Sequence[EarlierRun]
    environment: str
    reward: Reward | None  # None if the tasks have no gold
    executor: Executor
    trainer: Trainer | None  # None if the model's weights are not here
    validation: range | None = None  # the tasks that SIA validates on, for a learner inside it
    start_scores: Mapping[int, float] = field(default_factory=dict)  # on those, if it has them

    @property
    def can_train(self) -> bool:
        return self.trainer is not None

    @property
    def first_adapter(self) -> str | None:
        adapter = getattr(self.model, "adapter", None)
        return adapter and hash_adapter(adapter)

    async def train(self, batch: TrainBatch) -> TrainedAdapter:
        assert self.trainer
        trained: TrainedAdapter = await self.executor.call("training", self.trainer, batch)
        return trained

    @property
    def lookups(self) -> dict[str, Callable[..., Awaitable[Any]]]:
        return {TRAIN: self._train_and_store}

    def operators(self) -> dict[str, Operator]:
        return {
            SAMPLE_ANSWER: _sample_answer,
            SAMPLE_REPLY: _sample_reply,
            TRAIN: _train,
            SCORE_EARLIER: self._score_earlier_task,
        }

    def wrap_operators(
        self, operators: Mapping[str, Operator], scores_sealed: bool
    ) -> dict[str, Operator]:
        """Makes each operator run with the adapter that its step's artifact names.

        Tasks that cannot be scored are measured by agreement instead.
        """

        async def run(operator: Operator, step: Step, context: OperatorContext) -> StepOutcome:
            with use_sampling(adapter=self.adapters.of(step.artifact)):
                return await operator(replace(step, artifact=step.artifact.harness), context)

        operators = dict(operators)
        if not self.reward:
            operators[MEASURE] = _measure_agreement
        if not scores_sealed:
            operators[SEALED] = _measure_agreement
        return {name: partial(run, operator) for name, operator in operators.items()}

    async def _train_and_store(self, inputs: Mapping[str, Any], seed: int) -> tuple[str, float]:
        """Deletes the files that are no longer needed, and returns the new adapter and its loss."""
        self.adapters.forget(inputs["discard"], inputs["retire"])
        parent, reference = map(self.adapters.named, (inputs["parent"], inputs["reference"]))
        config = from_json_data(UpdateConfig, inputs["update"])
        examples = unpack_examples(inputs["examples"])
        trained = await self.train(TrainBatch(config, examples, seed, parent, reference))
        return await call_locally(self.adapters.add, trained.save), trained.loss

    async def _score_earlier_task(self, step: Step, context: OperatorContext) -> StepOutcome:
        """Runs one task of an earlier run, with that run's instructions, reply limit and scorer."""
        run = self.earlier[step.inputs["run"]]
        task, saved = run.tasks[step.inputs["task"]], run.instructions
        harness = saved if isinstance(saved, str) else SourceSnapshot("", True, saved).render(saved)
        try:
            with use_sampling(max_tokens=run.max_tokens):
                answer = await context.work(AGENT_ROLE, self.agent.run, harness, task)
        except CallFailed:
            return PolicySample("", ()).to_outcome()
        output = answer if isinstance(answer, str) else Output.from_trajectory(answer)
        reward = scorer(**run.scorer).for_tasks(run.tasks) if run.scorer else None
        score = await context.score(task, output, reward)
        return PolicySample("", (), score.reward).to_outcome()


async def _record_sample(
    step: Step, context: OperatorContext, solve: Callable[[], Awaitable[str]]
) -> PolicySample:
    """Calls `solve` at the step's temperature, and records the policy's calls."""
    with record_calls(temperature=step.inputs.get("temperature"), seed=context.seed) as calls:
        try:
            output = await solve()
        except CallFailed:
            output = ""
    trajectory = output.trajectory if isinstance(output, Output) else None
    feedback = trajectory.score.feedback if trajectory and trajectory.score else ""
    return PolicySample(str(output), calls, trajectory=trajectory, feedback=str(feedback or ""))


async def record_episode(
    step: Step,
    context: OperatorContext,
    task: Task,
    agent: ToolAgent,
    harness: Harness,
    role: str,
    model: Model | None,
    scored: bool = True,
) -> PolicySample:
    """Runs an episode with `model`, or else with the policy."""
    actor = PolicyModel(model) if model else None

    def run_episode() -> Output:
        with agent.episode(task, harness, model=actor) as episode:
            return Output.from_trajectory(episode.trajectory(episode.solve(), scored=scored))

    with use_sampling(adapter=None) if model else use_sampling():
        return await _record_sample(step, context, lambda: context.work(role, run_episode))


async def _sample_answer(step: Step, context: OperatorContext) -> StepOutcome:
    """Runs the agent on the step's task, or else on its `prompt`."""
    (number,) = step.tasks or (-1,)
    task = context.tasks[number] if step.tasks else Task(step.inputs["prompt"])
    outputs = []  # an `Output` holds more than a sample keeps, such as a command's files

    async def solve() -> str:
        outputs.append(await context.solve(step.artifact, task))
        return outputs[0]

    sample, score = await _record_sample(step, context, solve), None
    if step.inputs["scored"] and outputs and (outputs[0] or isinstance(outputs[0], Output)):
        score = await context.score(task, outputs[0])
        sample = replace(sample, reward=score.reward, feedback=score.feedback)
    return sample.to_outcome(Rollout(number, "ok", score=score))


async def _sample_reply(step: Step, context: OperatorContext) -> StepOutcome:
    """Sends the step's `chat` to the model alone, with no instructions and no tools."""

    async def reply() -> str:
        return (await context.model(MODEL_ROLE, step.inputs["chat"])).text

    return (await _record_sample(step, context, reply)).to_outcome()


async def _measure_agreement(step: Step, context: OperatorContext) -> StepOutcome:
    """Scores a task that has no gold: 1 if two samples give the same answer, and otherwise 0."""
    (number,) = step.tasks
    outputs = []
    try:
        for repeat in range(2):
            # Recording gives each call within an episode a seed of its own.
            with record_calls(temperature=1.0, seed=context.seed + 1_000 * repeat):
                outputs.append(await context.solve(step.artifact, context.tasks[number]))
    except Rejected as error:
        status: Any = "failed" if isinstance(error, CallFailed) else "lost"
        return StepOutcome((Rollout(number, status, error=str(error)),))
    output = truncate("\n---\n".join(outputs), KEPT_CHARS)
    score = Score(float(majority_vote(outputs, context.tasks[number])[1] == 1))
    return StepOutcome((Rollout(number, "ok", output, score),))


async def _train(step: Step, context: OperatorContext) -> StepOutcome:
    name, loss = await context.effect(TRAIN, step.inputs, context.seed)
    return StepOutcome(notes={"name": name, "loss": f"{loss:.4g}"})
