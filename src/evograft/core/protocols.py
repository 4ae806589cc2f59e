"""The interfaces between the engine and its parts: strategies, searches, operators, executors."""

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
    """Defines what evolves: the initial artifact, how it is rendered and how it is changed.

    A strategy may also define `check(artifact) -> None`, which raises `Rejected` for an artifact
    that must never be tried. It is called for every proposal and every merge of proposals.
    """

    def initial(self) -> Mapping[str, str]:
        """Return the initial texts. An edit that names no key goes to the last key."""

    def render(self, artifact: Artifact) -> Any:
        """Return the value that `run` and `propose` receive."""

    def to_diff(self, artifact: Artifact, reply: Any) -> Diff:
        """Convert a reply of `propose` to a diff, or raise `Rejected` if it is unusable."""


class Search(Protocol):
    """Decides what to try and what to keep, with no I/O, clock or unseeded randomness.

    The same asks and tells must always lead to the same state, because a resume replays them.
    """

    def ask(self, progress: RunProgress) -> Step | Wait | SearchDone: ...

    def tell(self, step: Step, outcome: StepOutcome) -> Sequence[Decision]: ...

    def best(self) -> Artifact:
        """Return the artifact that would be the result if the run ended now."""

    def state(self) -> str:
        """Return everything that the search has learned, as JSON for `restore`."""

    def restore(self, state: str) -> None: ...

    def recover(self, past: Sequence[PastStep]) -> None:
        """Continue a run of an earlier release, whose state or choices this one cannot reproduce.

        It is called on a new search. `past` is in the order of `tell`, with the open steps last.
        The engine runs and tells those next, with the notes that the earlier release gave them.
        """


@runtime_checkable
class RecoverableSearch(Protocol):
    """A search that rebuilds its work in progress from its state, and needs that for `recover`."""

    def is_waiting_for(self, step: Step) -> bool:
        """Return whether the search expects the outcome of this open step."""

    def prepare_recovery(self, state: str) -> None:
        """Receive the latest saved state, which may not load. It is called before `recover`."""


class SolverContext(Protocol):
    """Gives a solver the models, the user's functions and the reward, inside or outside a run."""

    async def model(self, role: str, messages: Sequence[Message]) -> Reply: ...

    async def effect(self, name: str, *arguments: Any) -> Any:
        """Call the user's function of this name, such as `run`."""

    async def score(self, task: Task, output: str, reward: Reward | None = None) -> Score:
        """Score an output with `reward`, or by default with the run's reward."""


class OperatorContext(SolverContext, Protocol):
    """An operator's only access to models and user code. Every call is budgeted and recorded."""

    @property
    def tasks(self) -> Sequence[Task]:
        """The tasks that this step may see. A search's steps never see the sealed ones."""

    @property
    def seed(self) -> int: ...

    async def evaluate(
        self, artifact: Artifact, cases: Sequence[int], tidy: Callable[[str], str] | None = None
    ) -> tuple[Rollout, ...]:
        """Run and score the artifact on these tasks. `tidy` transforms each output first."""

    async def solve(self, artifact: Artifact, task: Task) -> str:
        """Return an unscored output. A resume reruns the solver and replays its model requests."""

    async def work(self, role: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function whose only cost is its model requests, which a resume replays."""


Operator = Callable[[Step, OperatorContext], Awaitable[StepOutcome]]
"""Does one step's work, such as proposing, measuring or training. Many run at once."""

Solver = Callable[[Artifact, Task, SolverContext], Awaitable[str]]
"""Produces the output for a task, using an artifact."""

ArtifactCheck = Callable[[Artifact], None]
"""Raises `Rejected` for an artifact that changes protected text or is too large."""


PoolName = Literal["rollouts", "evaluations", "training"]


@dataclass(frozen=True)
class Need:
    """What a run needs from one pool: `slots` concurrent calls, and the named objects in `cargo`.

    Most calls use some of those objects, so an executor can send them to each worker once.
    """

    slots: int
    cargo: Mapping[str, Any]


@runtime_checkable
class Executor(Protocol):
    """Runs functions, in threads or on other machines. `testing.ExecutorContract` checks one."""

    async def open(self, needs: Mapping[PoolName, Need]) -> None:
        """Start the pools before anything is spent. Raise `InputError` if the cargo cannot run."""

    async def call(self, pool: PoolName, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run a plain or `async` function, charging its model requests to the caller's meter.

        Raise `WorkerLost` to have the call made again.
        """

    async def close(self) -> None:
        """Stop whatever work can be stopped. It is called last, even if `open` failed."""
