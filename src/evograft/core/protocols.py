"""The seams that carry every method."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

from evograft.core.artifact import Artifact, Diff
from evograft.core.chat import Message, Reply
from evograft.core.steps import Decision, PastStep, RunProgress, SearchDone, Step, StepOutcome, Wait
from evograft.core.task import Rollout, Score, Task

Reward = Callable[[Task, str], Any]


@runtime_checkable
class Strategy(Protocol):
    """The shape of an artifact.

    A strategy may also have `check(artifact) -> None`, which raises `Rejected` for an artifact
    that must never be tried. It is asked about every proposal and every merge of proposals.
    """

    def initial(self) -> Mapping[str, str]:
        """The start. Text that no key is named for goes to its last key."""

    def render(self, artifact: Artifact) -> Any:
        """What `run` and `propose` receive."""

    def to_diff(self, artifact: Artifact, reply: Any) -> Diff:
        """The change that a reply of `propose` asks for. Raises `Rejected` if it is unusable."""


class Search(Protocol):
    """Decides what to try and what to keep, with no I/O, clock or unseeded randomness.

    The same asks and tells must always lead to the same state: that is how a run is resumed.
    """

    def ask(self, progress: RunProgress) -> Step | Wait | SearchDone: ...

    def tell(self, step: Step, outcome: StepOutcome) -> Sequence[Decision]: ...

    def best(self) -> Artifact:
        """The result, were the run to end now."""

    def state(self) -> str:
        """Everything that it has learned, as JSON."""

    def restore(self, state: str) -> None: ...

    def recover(self, past: Sequence[PastStep]) -> None:
        """Take over from an earlier release, whose state or choices it cannot repeat.

        The search is as it was built. `past` is in the order of telling, with the open steps last.
        Those are run and told next, with the notes that the earlier release gave them.
        """


@runtime_checkable
class RecoverableSearch(Protocol):
    """A search that rebuilds work in progress from its state, and needs that to recover."""

    def is_waiting_for(self, step: Step) -> bool:
        """Whether this open step is one that it is waiting for."""

    def prepare_recovery(self, state: str) -> None:
        """Called before `recover`, with the latest state that was reached, which may not load."""


class SolverContext(Protocol):
    """What a solver may call, within a run or outside one."""

    async def model(self, role: str, messages: Sequence[Message]) -> Reply: ...

    async def effect(self, name: str, *arguments: Any) -> Any:
        """Call the user's function of this name, such as `run`."""

    async def score(self, task: Task, output: str, reward: Reward | None = None) -> Score:
        """By the run's reward, unless another is given."""


class OperatorContext(SolverContext, Protocol):
    """The door: an operator's only way to the world. All that passes is budgeted and recorded."""

    @property
    def tasks(self) -> Sequence[Task]:
        """The tasks that this step may see. A search's steps never see the sealed ones."""

    @property
    def seed(self) -> int: ...

    async def evaluate(
        self, artifact: Artifact, cases: Sequence[int], tidy: Callable[[str], str] | None = None
    ) -> tuple[Rollout, ...]:
        """`tidy` is given each output before it is scored."""

    async def solve(self, artifact: Artifact, task: Task) -> str:
        """An output, unscored. A resume runs the solver again, and replays its model requests."""

    async def work(self, role: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """A call that costs only the model requests inside it, which a resume replays."""


Operator = Callable[[Step, OperatorContext], Awaitable[StepOutcome]]
"""Does one step's work: proposes, repairs, measures or trains. Many run at once."""

Solver = Callable[[Artifact, Task, SolverContext], Awaitable[str]]
"""Puts an artifact to use on a task."""

ArtifactCheck = Callable[[Artifact], None]
"""Raises `Rejected` for an artifact that breaks the frozen layer."""


PoolName = Literal["rollouts", "evaluations", "training"]


@dataclass(frozen=True)
class Need:
    """Up to `slots` calls run in a pool at once. Most use some of `cargo`, which is by name."""

    slots: int
    cargo: Mapping[str, Any]


@runtime_checkable
class Executor(Protocol):
    """Where functions run. `evograft.testing.ExecutorContract` checks one."""

    async def open(self, needs: Mapping[PoolName, Need]) -> None:
        """Called before anything is spent. Raises `InputError` if the cargo cannot be run."""

    async def call(self, pool: PoolName, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run a plain or `async` function, whose model requests reach the caller's meter.

        Raises `WorkerLost` to have the call made again.
        """

    async def close(self) -> None:
        """Called last, even if `open` failed. It stops what work it can."""
