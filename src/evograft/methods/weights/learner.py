"""Defines `Learner`, the base class of methods that train an adapter, and the usual updates.

Each update is a proposal, and the next one starts from it. The gate measures the latest on the
validation tasks every few updates, and then commits it, keeps it or reverts it.
"""

from __future__ import annotations

import json
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, mean, stdev
from typing import Any, ClassVar, Literal, TypeVar

from evograft.agents import LLMAgent
from evograft.core.artifact import ADAPTER_KEY, Artifact, Diff
from evograft.core.chat import Message
from evograft.core.errors import InputError, Rejected
from evograft.core.protocols import Operator
from evograft.core.serialization import dumps
from evograft.core.settings import real, whole
from evograft.core.stats import paired_gain
from evograft.core.steps import Step
from evograft.core.text import format_count
from evograft.engine.final_eval import ResultExtras
from evograft.methods.base import MethodParts, TaskProblem
from evograft.methods.routine import EpochSampler, Proposal, Routine, mean_score
from evograft.methods.weights.policy import (
    MODEL_ROLE,
    SAMPLE_ANSWER,
    SAMPLE_REPLY,
    SCORE_EARLIER,
    TRAIN,
    PolicySample,
)
from evograft.methods.weights.replay import MAX_SAVED_TASKS, EarlierRun, ReplayState
from evograft.models import Model, model_from_spec
from evograft.scoring import get_scorer_arguments
from evograft.training.policy import PolicyModel
from evograft.training.updates import Loss, TrainExample, UpdateConfig, pack_examples

SUCCESS = 0.5  # a sample has succeeded if its reward is above this
RECENT_ADAPTERS = 2  # these are never deleted, in case a power cut loses the journal's last records
BUDGET_MARGIN = 1.5  # with fewer turns' worth of budget left, every update is measured

Advantages = Callable[[Sequence[float]], Sequence[float]]
"""Turns the rewards of one task's samples into their advantages."""


@dataclass(frozen=True)
class LearnerSettings:
    """The settings that every learner has. docs/guides/weights.md describes them."""

    updates: int | None = whole(None)
    batch: int = whole(4)
    learning_rate: float = real(3e-4, low=1e-9)
    rank: int = whole(8, high=1_024)
    measure_every: int = whole(4)
    validation: int | None = whole(None)
    earlier: str = ""
    replay: float = real(0.25, high=0.9)


@dataclass(frozen=True)
class SftSettings(LearnerSettings):
    """The settings that `sft_update` needs. The optimiser steps after each `step_batch`."""

    batch: int = whole(64)
    step_batch: int = whole(8, high=4_096)
    measure_every: int = whole(1)


@dataclass(frozen=True)
class PolicyGradientSettings(LearnerSettings):
    """The settings that `grpo_update` and `policy_gradient_update` need."""

    group: int = whole(8, low=2, high=1_024)
    temperature: float = real(1.0, low=0.01, high=2)
    epochs: int = whole(1, high=100)
    clip: float = real(0.2)
    kl: float = real(0.001, high=100)
    refresh: int = whole(400)

    def loss_options(self) -> dict[str, Any]:
        return {
            "beta": self.kl,
            "epochs": self.epochs,
            "clip": self.clip,
            "temperature": self.temperature,
        }


@dataclass
class TrainState:
    """The state that every learner saves between turns."""

    head: Proposal | None = None  # the latest update, or None to go on from the last commit
    judged: bool = True  # whether the gate has seen `head`
    updates: int = 0
    scores: dict[int, float] = field(default_factory=dict)  # the last commit's, on validation
    deck: EpochSampler = field(default_factory=EpochSampler)
    made: list[str] = field(default_factory=list)  # the adapters whose optimiser state is stored
    committed: list[str] = field(default_factory=list)
    practised: list[str] = field(default_factory=list)  # the prompts of generated tasks
    retention: ReplayState = field(default_factory=ReplayState)

    def other_adapters(self) -> list[str | None]:
        """Returns the adapters that must not be deleted, apart from the head and the commits."""
        return []


@dataclass
class PolicyGradientState(TrainState):
    """The state of a learner that has `PolicyGradientSettings`."""

    reference: str | None = None  # the adapter that the KL penalty compares with

    def other_adapters(self) -> list[str | None]:
        return [self.reference]


TrainStateT = TypeVar("TrainStateT", bound=TrainState)


class Learner(Routine[TrainStateT]):
    """A method that trains an adapter. A subclass defines `learn` and `rollouts_per_update`.

    Example:
        class Grpo(Learner):
            @property
            def rollouts_per_update(self):
                return self.settings.batch * self.settings.group

            async def learn(self):
                groups = (self.sample_answers(t, self.settings.group) for t in self.next_batch())
                await grpo_update(self, await together(groups))
    """

    gate: ClassVar[Literal["revert", "select", "off"]] = "revert"
    """Whether validation may undo updates, only selects the result, or does not take place."""

    def __init__(self, problem: TaskProblem, state: TrainStateT) -> None:
        super().__init__(problem, state)
        if not (problem.trainable and isinstance(self.settings, LearnerSettings)):
            raise InputError(
                f'{type(self).__name__} is a Learner, so its Method needs trains="always", and '
                "settings that extend LearnerSettings."
            )
        if not isinstance(state, needed := _state_class(self.settings)):
            raise InputError(f"The state of {type(self).__name__} must extend {needed.__name__}.")
        self.trainable = problem.trainable
        self.check_problem()

    @classmethod
    def assembler(
        cls, state: Callable[[], Any] | None = None
    ) -> Callable[[TaskProblem], MethodParts]:
        """Returns the function for `Method(on_tasks=...)`. The default state suits the settings."""

        def assemble(problem: TaskProblem) -> MethodParts:
            make_state: Callable[[], Any] = state or _state_class(problem.settings)
            return cls(problem, make_state()).parts()

        return assemble

    @property
    @abstractmethod
    def rollouts_per_update(self) -> int:
        """About how many rollouts one `learn` costs. With less budget left, the run ends."""

    @abstractmethod
    async def learn(self) -> None:
        """Collects one batch of examples, and trains on them."""

    # The hooks of `Routine`

    def operators(self) -> dict[str, Operator]:
        return self.trainable.operators()

    def models(self) -> dict[str, Any]:
        return super().models() | {MODEL_ROLE: PolicyModel(self.trainable.model)}

    @property
    def max_turns(self) -> int | None:
        return self.settings.updates  # type: ignore[no-any-return]

    @property
    def min_steps(self) -> int:
        if not self.status.begun:
            return 0
        earlier_tasks = sum(len(run.tasks) for run in self.trainable.earlier)
        return self.rollouts_per_update + len(self.state.scores) + earlier_tasks

    async def begin(self) -> None:
        if self.is_gated:
            self.set_aside(self.settings.validation)
        await self.measure_start()

    async def turn(self) -> None:
        await self.catch_rejection(self.learn())
        is_due = self.status.ended or not self.turns % self.settings.measure_every
        is_short = self.steps_left is not None and self.steps_left < BUDGET_MARGIN * self.min_steps
        if not self.state.judged and (is_due or is_short):
            await self.run_gate()

    def result_extras(self) -> ResultExtras:
        extras = replace(self._report_replay(), invented=self.state.practised)
        if self.turns or self.status.ended:
            return extras
        cost = f", which takes about {self.min_steps:,} rollouts" if self.status.begun else ""
        note = f"The budget ended before the first update{cost}. Resume with a larger one."
        return replace(extras, notes=[note, *extras.notes])

    # Setup

    def check_problem(self) -> None:
        """Raises `InputError`, before any call, if the method cannot run on this problem."""

    def get_model(self, setting: str) -> Model:
        """Returns the model that this setting names, or else the reflector."""
        given = getattr(self.settings, setting) or self.problem.model
        model = model_from_spec(given) if isinstance(given, str) else given
        if not isinstance(model, Model):
            raise InputError(f"The {setting} must be a model, such as openai_compatible(...).")
        return model

    @property
    def has_tools(self) -> bool:
        return bool(self.problem.agent and self.problem.agent.has_tools)

    def refuse_tools(self) -> None:
        if self.has_tools:
            raise InputError(
                f"{self.problem.method} trains on single answers. For an agent with tools, use "
                "grpo, agentevolver or early-experience."
            )

    # Sampling

    @property
    def head(self) -> Proposal:
        """The version that training goes on from."""
        return self.state.head or Proposal(self.latest)

    @property
    def adapter(self) -> str | None:
        """The name of the head's adapter, or None before the first update."""
        return self.head.artifact.get(ADAPTER_KEY)

    def next_batch(self) -> list[int]:
        """Returns the numbers of the next `batch` training tasks. Each epoch is shuffled."""
        return self.state.deck.next_batch(self.settings.batch, self.training, self.random)

    def build_chat(self, task: int) -> tuple[Message, ...]:
        """Returns the messages that an agent with no tools sends for this task."""
        instructions = self.problem.strategy.render(self.start.artifact.harness)
        formatted = self.problem.prompt_format.attach(self.problem.tasks[task])
        return (*LLMAgent.messages(instructions, formatted),)

    @property
    def temperature(self) -> float:
        """The temperature of training samples: the setting of that name, or else 1."""
        return getattr(self.settings, "temperature", 1.0)

    async def sample_answers(
        self, task: int | str, count: int, scored: bool = True
    ) -> list[PolicySample]:
        """Runs the agent `count` times with the latest adapter.

        Args:
            task: A task's number, or a prompt of the learner's own, which is never scored.
            count: The number of samples. Those that got no answer are left out.
            scored: Whether to compute rewards, which reads the task's gold.
        """
        if isinstance(task, str):
            inputs = {"temperature": self.temperature, "scored": False, "prompt": task}
            step = Step(SAMPLE_ANSWER, self.head.artifact, inputs=inputs)
        else:
            inputs = {"temperature": self.temperature, "scored": scored}
            step = Step(SAMPLE_ANSWER, self.head.artifact, (task,), inputs=inputs)
        return await self.run_samples([step] * count)

    async def sample_replies(
        self, chat: Sequence[Message], count: int, adapter: str | None
    ) -> list[PolicySample]:
        """Sends `chat` to the model `count` times, with this adapter and with no instructions."""
        artifact = Artifact({ADAPTER_KEY: adapter} if adapter else {})
        step = Step(SAMPLE_REPLY, artifact, inputs={"chat": chat, "temperature": self.temperature})
        return await self.run_samples([step] * count)

    async def run_samples(self, steps: Sequence[Step]) -> list[PolicySample]:
        """Runs steps that each return a sample, and leaves out those that got no answer."""
        outcomes = await self.run_steps(steps)
        return [PolicySample.from_outcome(each) for each in outcomes if not each.rejection]

    # Training

    async def update(
        self, loss: Loss, examples: Sequence[TrainExample], summary: str, **options: Any
    ) -> None:
        """Trains the latest adapter, and makes the result the head.

        Args:
            loss: "supervised", "preference" (DPO) or "policy" (a clipped policy gradient).
            examples: What to train on.
            summary: The update's line in the log.
            options: Those of `train_adapter`.
        """
        name, value = await self.train_adapter(self.adapter, loss, examples, **options)
        self.state.updates += 1
        if loss != "policy":  # a policy loss is always about 0
            summary += f", loss {value}"
        self.move_head({ADAPTER_KEY: name}, f"Update {self.state.updates}: {summary}")

    async def train_adapter(
        self,
        parent: str | None,
        loss: Loss,
        examples: Sequence[TrainExample],
        reference: str | None = None,
        **options: Any,
    ) -> tuple[str, str]:
        """Trains a copy of the adapter `parent`, and returns its name and its formatted loss.

        `options` are fields of `UpdateConfig`. Adapters that are no longer in use are deleted.
        """
        if not examples:
            raise Rejected("no_signal", "there was nothing to train on")
        state, settings = self.state, self.settings
        replay = settings.replay if self.trainable.earlier else 0.0
        config = UpdateConfig(loss, settings.learning_rate, settings.rank, replay=replay, **options)
        in_use = {self.adapter, self.latest.get(ADAPTER_KEY), parent, reference}
        in_use |= {*state.other_adapters(), *state.made[-RECENT_ADAPTERS:]}
        unused = [name for name in state.made if name not in in_use]
        inputs = {
            "parent": parent,
            "reference": reference,
            "update": json.loads(dumps(config)),
            "examples": pack_examples(examples),
            "discard": [name for name in unused if name not in state.committed],
            "retire": unused,
        }
        notes = (await self.run_step(Step(TRAIN, Artifact({}), inputs=inputs))).notes
        state.made = [*(name for name in state.made if name in in_use), notes["name"]]
        return notes["name"], notes["loss"]

    def move_head(self, changes: Mapping[str, str | None], summary: str) -> None:
        """Proposes the head with these parts changed, and makes that the head."""
        state, parent = self.state, self.head
        if not state.judged:
            self.keep(parent, "It is measured with the updates that follow it.")
        child = parent.artifact.apply(Diff(changes))
        state.head, state.judged = self.propose(parent, child, self.problem.method, summary), False

    # The gate

    @property
    def is_gated(self) -> bool:
        return bool(self.trainable.reward and self.problem.tasks) and self.gate != "off"

    @property
    def validation(self) -> range:
        return self.trainable.validation or super().validation

    @property
    def training(self) -> range:
        shared = self.trainable.validation
        return range(shared.start or len(self.problem.tasks)) if shared else super().training

    async def measure_start(self) -> None:
        known = dict(self.trainable.start_scores)
        if self.is_gated and (scores := known or await self.validate(self.start.artifact)):
            self.state.scores, self.status.score = scores, mean_score(scores)
        await self._score_earlier_runs(self.start.artifact)

    async def run_gate(self) -> None:
        """Compares the head with the last commit, and commits, reverts or keeps it."""
        state, head = self.state, self.head
        if not self.is_gated:
            await self._commit_head("No gold is read, so there is no gate.", {})
        elif scores := await self.validate(head.artifact):
            gaps = [[scores[task] - old] for task, old in state.scores.items() if task in scores]
            gain = paired_gain(gaps) if gaps else None
            tasks = format_count(len(scores), "validation task")
            evidence = f"{mean_score(scores):.3f} on {tasks}."
            # After the first commit, a tie goes to the adapter that has been trained for longer.
            if not gain or gain.mean > 0 or (gain.mean == 0 and state.committed):
                await self._commit_head(evidence, scores)
            elif gain.verdict == "worse" and self.gate == "revert":
                self.reject(head, f"{evidence} Training goes back to the last commit.", "worse")
                state.head = None
            else:
                self.keep(head, f"{evidence} Training goes on from it.")
        state.judged = True

    async def _commit_head(self, evidence: str, scores: dict[int, float]) -> None:
        earlier = await self._score_earlier_runs(self.head.artifact)
        score = mean_score(scores) if scores else None
        self.commit(self.head, " ".join([evidence, *earlier]), score)
        self.state.scores = scores
        if self.adapter:
            self.state.committed.append(self.adapter)

    # Replay

    def add_to_replay(self, examples: Iterable[TrainExample]) -> None:
        """Adds good examples to the buffer that a later run replays."""
        self.state.retention.add((replace(each, log_probs=()) for each in examples), self.random)

    async def _score_earlier_runs(self, artifact: Artifact) -> list[str]:
        """Returns a sentence on each score. The scores are reported, and decide nothing."""
        sentences = []
        for number, run in enumerate(self.trainable.earlier):
            if run.environment != self.trainable.environment:
                continue
            inputs = ({"run": number, "task": task} for task in range(len(run.tasks)))
            steps = [Step(SCORE_EARLIER, artifact, inputs=each) for each in inputs]
            if samples := await self.run_samples(steps):
                score = fmean(each.reward for each in samples)
                self.state.retention.record_score(number, run, score)
                sentences.append(f"{score:.3f} on the tasks of {run.name}.")
        return sentences

    def _report_replay(self) -> ResultExtras:
        policy, replay = self.trainable, self.state.retention
        if not policy.can_train:
            return ResultExtras()
        saved = (self.validation or range(len(self.problem.tasks)))[:MAX_SAVED_TASKS]
        this_run = EarlierRun(
            name="",
            instructions=self.problem.strategy.render(self.latest.harness),
            environment=policy.environment,
            scorer=get_scorer_arguments(policy.reward),
            max_tokens=policy.model.max_tokens,
            tasks=[self.problem.tasks[number] for number in saved] if policy.reward else [],
            examples=replay.buffer,
        )
        return replay.report(policy.earlier, this_run, getattr(policy.model, "adapter", None))


def _state_class(settings: Any) -> type[TrainState]:
    return PolicyGradientState if isinstance(settings, PolicyGradientSettings) else TrainState


def _require_settings(learner: Learner[Any], kind: type[LearnerSettings]) -> None:
    if not isinstance(learner.settings, kind):
        name = type(learner).__name__
        raise InputError(f"For this update, the settings of {name} must extend {kind.__name__}.")


async def sft_update(
    learner: Learner[Any],
    examples: Sequence[TrainExample],
    noun: str = "example",
    replay: bool = True,
) -> None:
    """Makes one supervised update.

    Args:
        learner: A learner with `SftSettings`.
        examples: The chats and the replies to imitate.
        noun: What the log calls one of them.
        replay: Whether to add them to the buffer that a later run replays.
    """
    _require_settings(learner, SftSettings)
    if replay:
        learner.add_to_replay(examples)
    summary = format_count(len(examples), noun)
    await learner.update("supervised", examples, summary, batch=learner.settings.step_batch)


def group_advantages(rewards: Sequence[float]) -> list[float]:
    """Returns GRPO's advantages: each reward less the mean, over the sample deviation."""
    if len(rewards) < 2:
        return [0.0] * len(rewards)
    centre, spread = mean(rewards), stdev(rewards)
    return [(each - centre) / (spread + 1e-6) for each in rewards]


def assign_advantages(
    group: Sequence[PolicySample], clip: float, advantages: Advantages = group_advantages
) -> list[TrainExample]:
    """Returns the examples of one task's samples, each with the advantage of its sample."""
    values = advantages([each.reward for each in group]) if group else []
    return [
        replace(example, advantage=value, ceiling=clip)
        for sample, value in zip(group, values, strict=True)
        for example in sample.examples
    ]


def get_best_examples(group: Sequence[PolicySample]) -> Sequence[TrainExample]:
    """Returns the examples of the sample with the highest reward, if it succeeded."""
    best = max(group, key=lambda each: each.reward, default=None)
    return best.examples if best and best.reward > SUCCESS else ()


async def grpo_update(
    learner: Learner[Any],
    groups: Sequence[Sequence[PolicySample]],
    advantages: Advantages = group_advantages,
) -> None:
    """Makes one policy-gradient update, and adds the best sample of each group to the replay.

    Args:
        learner: A learner with `PolicyGradientSettings`.
        groups: The samples for each task, with their rewards.
        advantages: Turns the rewards of one group into advantages. The default is GRPO's.
    """
    _require_settings(learner, PolicyGradientSettings)
    examples = []
    for group in groups:
        learner.add_to_replay(get_best_examples(group))
        examples += assign_advantages(group, learner.settings.clip, advantages)
    await policy_gradient_update(learner, examples, [each for group in groups for each in group])


async def policy_gradient_update(
    learner: Learner[Any],
    examples: Sequence[TrainExample],
    samples: Sequence[PolicySample],
    **options: Any,
) -> None:
    """Makes one policy-gradient update from examples that have their advantages.

    Args:
        learner: A learner with `PolicyGradientSettings`.
        examples: If every advantage is 0, the batch is rejected as `no_signal`.
        samples: The samples that they come from. The log gives their mean reward.
        options: Further options of `Learner.update`, such as `cap`.
    """
    _require_settings(learner, PolicyGradientSettings)
    if not samples:
        raise Rejected("no_signal", "there was nothing to attempt")
    reward = fmean(each.reward for each in samples)
    summary = f"mean reward {reward:.3f} in {format_count(len(samples), 'sample')}"
    if not examples:
        raise Rejected("no_signal", f"{summary}, in which the model that is trained gave no reply")
    if not any(each.advantage for each in examples):
        raise Rejected("no_signal", f"{summary}, and none beat another for its task")
    state, options = learner.state, learner.settings.loss_options() | options
    await learner.update("policy", examples, summary, reference=state.reference, **options)
    if not state.updates % learner.settings.refresh:
        state.reference = learner.adapter
