"""What every learner is written on: a chain of updates, and a gate that commits some."""

from __future__ import annotations

import json
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, TypeVar

from evograft.agents import LLMAgent
from evograft.core.artifact import WEIGHTS, Artifact, Diff
from evograft.core.chat import Message
from evograft.core.errors import InputError
from evograft.core.protocols import Operator
from evograft.core.records import dumps
from evograft.core.settings import real, whole
from evograft.core.stats import paired_gain
from evograft.core.steps import Step
from evograft.core.text import counted
from evograft.engine.finale import Epilogue
from evograft.methods.parts import Problem
from evograft.methods.routine import Deck, Proposal, Routine
from evograft.methods.weights.pupil import ATTEMPT, SPEAK, TRAIN, Attempt
from evograft.methods.weights.retention import Retention
from evograft.models import Model, model_from_spec
from evograft.search.frontier import mean
from evograft.training.updates import Example, Update, packed

SPARE = 2  # of the latest adapters, in case a power cut takes the journal's last records
MARGIN = 1.5  # on what a turn needs, so that the budget ends on an update that was measured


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
class Course:
    """Training goes on from `head`, which is None while that is the result so far."""

    head: Proposal | None = None
    judged: bool = True
    updates: int = 0
    scores: dict[int, float] = field(default_factory=dict)  # the result's, on validation
    deck: Deck = field(default_factory=Deck)
    made: list[str] = field(default_factory=list)  # the adapters that have an optimiser's state
    committed: list[str] = field(default_factory=list)
    practised: list[str] = field(default_factory=list)  # the tasks that it made up
    retention: Retention = field(default_factory=Retention)


C = TypeVar("C", bound=Course)


class Learning(Routine[C]):
    """A subclass gathers examples in `learn`, and passes them to `update`."""

    gold: ClassVar[Literal["steers", "chooses", "unread"]] = "steers"
    """What validation may do: undo an update, only choose among them, or not take place."""

    def __init__(self, problem: Problem, state: C) -> None:
        super().__init__(problem, state)
        assert problem.pupil
        self.pupil = problem.pupil

    def operators(self) -> dict[str, Operator]:
        return self.pupil.operators()

    def models(self) -> dict[str, Any]:
        return super().models() | {"policy": self.pupil.agent.model}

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
            self.state.scores, self.standing.score = scores, mean(scores)
        await self.state.retention.measure(self, self.start.artifact)

    async def turn(self) -> None:
        await self.trying(self.learn())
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

    def deal(self) -> list[int]:
        return self.state.deck.deal(self.settings.batch, self.training, self.random)

    async def attempts(
        self, task: int | str, count: int, temperature: float | None, scored: bool = False
    ) -> list[Attempt]:
        """By the head, at one of the run's tasks or at a prompt."""
        inputs = {"temperature": temperature, "scored": scored}
        if isinstance(task, str):
            step = Step(ATTEMPT, self.head.artifact, inputs=inputs | {"prompt": task})
        else:
            step = Step(ATTEMPT, self.head.artifact, (task,), inputs=inputs)
        return await self.gather([step] * count)

    async def replies(
        self, chat: Sequence[Message], count: int, adapter: str | None
    ) -> list[Attempt]:
        """From the bare model, with that adapter."""
        weights = Artifact({WEIGHTS: adapter} if adapter else {})
        inputs = {"chat": chat, "temperature": self.settings.temperature}
        return await self.gather([Step(SPEAK, weights, inputs=inputs)] * count)

    async def gather(self, steps: Sequence[Step]) -> list[Attempt]:
        """Those that got no answer are left out."""
        return [Attempt.of(each) for each in await self.perform(steps) if not each.rejection]

    # Updates

    def recipe(self, loss: Any, **options: Any) -> Update:
        settings = self.settings
        replay = settings.replay if self.pupil.earlier else 0.0
        return Update(loss, settings.learning_rate, settings.rank, replay=replay, **options)

    @property
    def in_use(self) -> list[str | None]:
        """The adapters that training may yet start from."""
        return [self.head.artifact.get(WEIGHTS), self.standing.best.get(WEIGHTS)]

    async def fit(
        self, parent: str | None, update: Update, examples: Iterable[Example], reference: Any = None
    ) -> Mapping[str, str]:
        """The `name` and the `loss` of a new adapter."""
        state, kept = self.state, {*self.in_use, reference, *self.state.made[-SPARE:]}
        spent = [name for name in state.made if name not in kept]
        order = {
            "parent": parent,
            "reference": reference,
            "update": json.loads(dumps(update)),
            "examples": packed(examples),
            "discard": [name for name in spent if name not in state.committed],
            "retire": spent,
        }
        notes = (await self.do(Step(TRAIN, Artifact({}), inputs=order))).notes
        state.made = [*(name for name in state.made if name in kept), notes["name"]]
        return notes

    async def update(
        self, update: Update, examples: Sequence[Example], about: str, reference: Any = None
    ) -> None:
        """Moves the head on."""
        made = await self.fit(self.head.artifact.get(WEIGHTS), update, examples, reference)
        self.state.updates += 1
        loss = "" if update.loss == "policy" else f", loss {made['loss']}"  # a policy's is about 0
        self.advance({WEIGHTS: made["name"]}, f"Update {self.state.updates}: {about}{loss}")

    def advance(self, changes: Mapping[str, str | None], summary: str) -> None:
        state, parent = self.state, self.head
        if not state.judged:
            self.keep(parent, "It is measured with the updates that follow it.")
        child = parent.artifact.apply(Diff(changes))
        state.head, state.judged = self.propose(parent, child, self.problem.method, summary), False

    def remember(self, examples: Iterable[Example]) -> None:
        """Offers good examples to the buffer that a later run replays."""
        self.state.retention.offer(examples, self.random)

    # The gate

    @property
    def gated(self) -> bool:
        return bool(self.pupil.reward and self.problem.tasks) and self.gold != "unread"

    @property
    def _gate_cost(self) -> int:
        return len(self.state.scores) + sum(len(each.tasks) for each in self.pupil.earlier)

    async def examine(self, artifact: Artifact) -> dict[int, float]:
        return await self.validate(artifact)

    async def gate(self) -> None:
        state, head = self.state, self.head
        if not self.gated:
            await self._accept(head, "No gold is read, so there is no gate.", {})
        elif scores := await self.examine(head.artifact):
            gaps = [[scores[task] - old] for task, old in state.scores.items() if task in scores]
            gain = paired_gain(gaps) if gaps else None
            evidence = f"{mean(scores):.3f} on {counted(len(scores), 'validation task')}."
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
        self.commit(head, " ".join([evidence, *earlier]), mean(scores) if scores else None)
        state.scores, name = scores, head.artifact.get(WEIGHTS)
        state.committed += [name] if name else []

    def epilogue(self) -> Epilogue:
        found = replace(self.state.retention.epilogue(self), invented=self.state.practised)
        if self.standing.turns or self.standing.ended:
            return found
        needs = f", which takes about {self.needs:,} rollouts" * self.standing.begun
        short = f"The budget ended before the first update{needs}. Resume with a larger one."
        return replace(found, notes=[short, *found.notes])
