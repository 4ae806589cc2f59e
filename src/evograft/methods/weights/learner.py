"""The base class of the methods that train an adapter."""

from __future__ import annotations

import json
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from statistics import fmean
from typing import Any, ClassVar, Literal, TypeVar

from evograft.agents import LLMAgent
from evograft.core.artifact import ADAPTER_KEY, Artifact, Diff
from evograft.core.chat import Message
from evograft.core.errors import InputError
from evograft.core.protocols import Operator
from evograft.core.serialization import dumps
from evograft.core.settings import real, whole
from evograft.core.stats import paired_gain
from evograft.core.steps import Step
from evograft.core.task import Task
from evograft.core.text import format_count
from evograft.engine.final_eval import ResultExtras
from evograft.methods.base import TaskProblem
from evograft.methods.routine import EpochSampler, Proposal, Routine, mean_score
from evograft.methods.weights.policy import ATTEMPT, RECHECK, SPEAK, TRAIN, PolicySample
from evograft.methods.weights.replay import RECORD, EarlierRun, ReplayFile
from evograft.models import Model, model_from_spec
from evograft.scoring.registry import get_scorer_arguments
from evograft.training.updates import TrainExample, UpdateConfig, pack_examples

BUFFER, PROBES = 256, 40

SPARE = 2  # of the latest adapters, in case a power cut takes the journal's last records
MARGIN = 1.5  # on what a turn needs, so that the budget ends on an update that was measured


@dataclass
class ReplayState:
    """`best` and `now` are the scores of earlier runs' tasks, by the run's number."""

    buffer: list[TrainExample] = field(default_factory=list)
    offered: int = 0
    best: dict[int, float] = field(default_factory=dict)
    now: dict[int, float] = field(default_factory=dict)

    def offer(self, examples: Iterable[TrainExample], random: Random) -> None:
        """A reservoir: every example is as likely as any other to be held at the end."""
        for example in examples:
            self.offered += 1
            if len(self.buffer) < BUFFER:
                self.buffer.append(example)
            elif (place := random.randrange(self.offered)) < BUFFER:
                self.buffer[place] = example

    async def measure(self, learning: Learner[Any], artifact: Artifact) -> list[str]:
        """It is for the record alone, and decides nothing."""
        said = []
        for number, run in enumerate(learning.trainable.earlier):
            asked = range(len(run.tasks) * (run.environment == learning.trainable.environment))
            steps = [Step(RECHECK, artifact, inputs={"run": number, "task": n}) for n in asked]
            if attempts := await learning.gather(steps):
                now = self.now[number] = fmean(each.reward for each in attempts)
                self.best[number] = max(now, self.best.get(number, run.best or 0.0))
                said.append(f"{now:.3f} on the tasks of {run.name}.")
        return said

    def epilogue(self, learning: Learner[Any]) -> ResultExtras:
        trainable, problem = learning.trainable, learning.problem
        if not trainable.can_train:
            return ResultExtras()
        runs = [replace(r, best=self.best.get(n, r.best)) for n, r in enumerate(trainable.earlier)]
        notes, forgetting = [], {}
        for number, run in enumerate(runs):
            if number in self.now:
                best, now = self.best[number], self.now[number]
                name = run.name + f" ({number + 1})" * (run.name in forgetting)
                forgetting[name] = best - now
                notes.append(
                    f"Forgetting on {name}: {best - now:.3f}, from {best:.3f} at best to "
                    f"{now:.3f} on {format_count(len(run.tasks), 'task')}."
                )
            else:
                lacks = "had another environment" if run.tasks else "had no task with gold"
                notes.append(f"Forgetting on {run.name} is not measured: it {lacks}.")
        count = min(PROBES, len(learning.validation) or PROBES) * bool(trainable.reward)
        tasks = [*map(_storable, problem.tasks[:count])]
        instructions = problem.strategy.render(learning.standing.best.harness)
        own = EarlierRun(
            "", instructions, trainable.environment, get_scorer_arguments(trainable.reward),
            trainable.model.max_tokens, tasks, self.buffer,
        )  # fmt: skip
        began = getattr(trainable.model, "adapter", None)
        record = ReplayFile([*runs, own], began and str(began))
        return ResultExtras(notes, {RECORD: dumps(record)}, forgetting)


def _storable(task: Task) -> Task:
    """Its columns may hold dates, or the NaN of an empty cell."""
    return Task(**json.loads(json.dumps(vars(task), default=str), parse_constant=str))


@dataclass(frozen=True)
class LearnerSettings:
    updates: int | None = whole(None)
    batch: int = whole(4)
    learning_rate: float = real(3e-4, low=1e-9)
    rank: int = whole(8, high=1_024)
    measure_every: int = whole(4)
    validation: int | None = whole(None)
    earlier: str = ""
    replay: float = real(0.25, high=0.9)


@dataclass
class TrainState:
    """Training goes on from `head`, which is None while that is the result so far."""

    head: Proposal | None = None
    judged: bool = True
    updates: int = 0
    scores: dict[int, float] = field(default_factory=dict)  # the result's, on validation
    deck: EpochSampler = field(default_factory=EpochSampler)
    made: list[str] = field(default_factory=list)  # the adapters that have an optimiser's state
    committed: list[str] = field(default_factory=list)
    practised: list[str] = field(default_factory=list)  # the tasks that it made up
    retention: ReplayState = field(default_factory=ReplayState)


C = TypeVar("C", bound=TrainState)


class Learner(Routine[C]):
    """A subclass gathers examples in `learn`, and passes them to `update`."""

    gold: ClassVar[Literal["steers", "chooses", "unread"]] = "steers"
    """What validation may do: undo an update, only choose among them, or not take place."""

    def __init__(self, problem: TaskProblem, state: C) -> None:
        super().__init__(problem, state)
        assert problem.trainable
        self.trainable = problem.trainable

    def operators(self) -> dict[str, Operator]:
        return self.trainable.operators()

    def models(self) -> dict[str, Any]:
        return super().models() | {"policy": self.trainable.agent.model}

    def model_for(self, role: str) -> Model:
        """That of the setting with this name."""
        given = getattr(self.settings, role) or self.problem.model
        model = model_from_spec(given) if isinstance(given, str) else given
        if not isinstance(model, Model):
            raise InputError(f"The {role} must be a model, such as openai_compatible(...).")
        return model

    @abstractmethod
    async def learn(self) -> None: ...

    @property
    @abstractmethod
    def appetite(self) -> int:
        """About how many rollouts one `learn` costs."""

    @property
    def length(self) -> int | None:
        return self.settings.updates  # type: ignore[no-any-return]

    @property
    def needs(self) -> int:
        return self.standing.begun * (self.appetite + self._gate_cost)

    @property
    def head(self) -> Proposal:
        return self.state.head or Proposal(self.standing.best)

    async def begin(self) -> None:
        if self.gated:
            self.set_aside(self.settings.validation)
        await self.settle_in()

    async def settle_in(self) -> None:
        """Measures the start."""
        if self.gated and (scores := await self.examine(self.start.artifact)):
            self.state.scores, self.standing.score = scores, mean_score(scores)
        await self.state.retention.measure(self, self.start.artifact)

    async def turn(self) -> None:
        await self.catch_rejection(self.learn())
        last = self.standing.ended or (self.left is not None and self.left < MARGIN * self.needs)
        if not self.state.judged and (
            last or not self.standing.turns % self.settings.measure_every
        ):
            await self.gate()

    # Sampling

    def chat_for(self, number: int) -> tuple[Message, ...]:
        """What an agent with no tools sends for one of the run's tasks."""
        instructions = self.problem.strategy.render(self.start.artifact.harness)
        return (*LLMAgent.messages(instructions, self.problem.tasks[number]),)

    def refuse_tools(self) -> None:
        if self.problem.agent and self.problem.agent.has_tools:
            raise InputError(
                f"{self.problem.method} trains on single answers. For an agent with tools, use "
                "grpo, agentevolver or early-experience."
            )

    def next_batch(self) -> list[int]:
        return self.state.deck.next_batch(self.settings.batch, self.training, self.random)

    async def attempts(
        self, task: int | str, count: int, temperature: float | None, scored: bool = False
    ) -> list[PolicySample]:
        """By the head, at one of the run's tasks or at a prompt."""
        inputs = {"temperature": temperature, "scored": scored}
        if isinstance(task, str):
            step = Step(ATTEMPT, self.head.artifact, inputs=inputs | {"prompt": task})
        else:
            step = Step(ATTEMPT, self.head.artifact, (task,), inputs=inputs)
        return await self.gather([step] * count)

    async def replies(
        self, chat: Sequence[Message], count: int, adapter: str | None
    ) -> list[PolicySample]:
        """From the bare model, with that adapter."""
        weights = Artifact({ADAPTER_KEY: adapter} if adapter else {})
        inputs = {"chat": chat, "temperature": self.settings.temperature}
        return await self.gather([Step(SPEAK, weights, inputs=inputs)] * count)

    async def gather(self, steps: Sequence[Step]) -> list[PolicySample]:
        """Those that got no answer are left out."""
        return [PolicySample.of(each) for each in await self.perform(steps) if not each.rejection]

    # Updates

    def recipe(self, loss: Any, **options: Any) -> UpdateConfig:
        settings = self.settings
        replay = settings.replay if self.trainable.earlier else 0.0
        return UpdateConfig(loss, settings.learning_rate, settings.rank, replay=replay, **options)

    @property
    def in_use(self) -> list[str | None]:
        """The adapters that training may yet start from."""
        return [self.head.artifact.get(ADAPTER_KEY), self.standing.best.get(ADAPTER_KEY)]

    async def fit(
        self,
        parent: str | None,
        update: UpdateConfig,
        examples: Iterable[TrainExample],
        reference: Any = None,
    ) -> Mapping[str, str]:
        """The `name` and the `loss` of a new adapter."""
        state, kept = self.state, {*self.in_use, reference, *self.state.made[-SPARE:]}
        spent = [name for name in state.made if name not in kept]
        order = {
            "parent": parent,
            "reference": reference,
            "update": json.loads(dumps(update)),
            "examples": pack_examples(examples),
            "discard": [name for name in spent if name not in state.committed],
            "retire": spent,
        }
        notes = (await self.do(Step(TRAIN, Artifact({}), inputs=order))).notes
        state.made = [*(name for name in state.made if name in kept), notes["name"]]
        return notes

    async def update(
        self,
        update: UpdateConfig,
        examples: Sequence[TrainExample],
        about: str,
        reference: Any = None,
    ) -> None:
        """Moves the head on."""
        made = await self.fit(self.head.artifact.get(ADAPTER_KEY), update, examples, reference)
        self.state.updates += 1
        loss = "" if update.loss == "policy" else f", loss {made['loss']}"  # a policy's is about 0
        self.advance({ADAPTER_KEY: made["name"]}, f"Update {self.state.updates}: {about}{loss}")

    def advance(self, changes: Mapping[str, str | None], summary: str) -> None:
        state, parent = self.state, self.head
        if not state.judged:
            self.keep(parent, "It is measured with the updates that follow it.")
        child = parent.artifact.apply(Diff(changes))
        state.head, state.judged = self.propose(parent, child, self.problem.method, summary), False

    def remember(self, examples: Iterable[TrainExample]) -> None:
        """Offers good examples to the buffer that a later run replays."""
        self.state.retention.offer(examples, self.random)

    # The gate

    @property
    def gated(self) -> bool:
        return bool(self.trainable.reward and self.problem.tasks) and self.gold != "unread"

    @property
    def _gate_cost(self) -> int:
        return len(self.state.scores) + sum(len(each.tasks) for each in self.trainable.earlier)

    async def examine(self, artifact: Artifact) -> dict[int, float]:
        return await self.validate(artifact)

    async def gate(self) -> None:
        state, head = self.state, self.head
        if not self.gated:
            await self._accept(head, "No gold is read, so there is no gate.", {})
        elif scores := await self.examine(head.artifact):
            gaps = [[scores[task] - old] for task, old in state.scores.items() if task in scores]
            gain = paired_gain(gaps) if gaps else None
            evidence = (
                f"{mean_score(scores):.3f} on {format_count(len(scores), 'validation task')}."
            )
            # Once something has been learned, a tie goes to the one that has learned for longer.
            if not gain or gain.mean > 0 or (gain.mean == 0 and state.committed):
                await self._accept(head, evidence, scores)
            elif gain.verdict == "worse" and self.gold == "steers":
                self.reject(head, f"{evidence} Training goes back to the last commit.", "worse")
                state.head = None
            else:
                self.keep(head, f"{evidence} Training goes on from it.")
        state.judged = True

    async def _accept(self, head: Proposal, evidence: str, scores: dict[int, float]) -> None:
        state = self.state
        earlier = await state.retention.measure(self, head.artifact)
        self.commit(head, " ".join([evidence, *earlier]), mean_score(scores) if scores else None)
        state.scores, name = scores, head.artifact.get(ADAPTER_KEY)
        state.committed += [name] if name else []

    def epilogue(self) -> ResultExtras:
        found = replace(self.state.retention.epilogue(self), invented=self.state.practised)
        if self.standing.turns or self.standing.ended:
            return found
        needs = f", which takes about {self.needs:,} rollouts" * self.standing.begun
        short = f"The budget ended before the first update{needs}. Resume with a larger one."
        return replace(found, notes=[short, *found.notes])
