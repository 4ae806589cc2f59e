"""The population of programs, and the `Archive` interface that selects parents from it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, Generic, NamedTuple, TypeVar

from evograft.core.artifact import Artifact
from evograft.core.evaluation import Evaluation
from evograft.core.steps import Note
from evograft.core.text import one_line

START = 0
"""The number of the user's initial program."""
NOT_EVALUATED = "waiting"
"""The `failure` of a member that has not been evaluated yet."""
EDIT, REWRITE, REPAIR = "edit", "rewrite", "repair"
"""The operators that have a model write a program."""
GRAFT = "graft"
"""The author of a `MergedChild`."""

REWRITE_CHARS = 8_000  # a rewrite of this length is assumed to cost twice as much as an edit
MAX_REWRITE_CHARS = 12_000
# The assumed usable replies for each unusable one. An edit has to quote exactly, which is harder.
_PRIOR_USABLE = {EDIT: 4, REWRITE: 12}

State = TypeVar("State")


@dataclass(frozen=True)
class ChildAttempt:
    """One line for later prompts about a child of a program, and whether the child got a score."""

    text: str
    scored: bool


@dataclass
class PopulationMember:
    """A program with its parent and its evaluations.

    `evaluation` is the mean of the `rechecks` once there are any. It leaves out the first
    evaluation, whose luck is why the program was rechecked. `home` comes from the `Choice` that
    asked for it, and `notes` holds what models wrote about it. `displaced` lists the members that
    it pushed off the Pareto front, which return if its score does not hold. `seconds` is how
    long its first evaluation took, and 0 in lockstep. If that failed, `patch` is its diff from its
    parent, who may be dropped before the repair.
    """

    number: int
    artifact: Artifact
    parent: int | None = None
    author: str = ""
    summary: str = "the start"
    home: int = 0
    evaluation: Evaluation = field(default_factory=lambda: Evaluation(failure=NOT_EVALUATED))
    rechecks: list[Evaluation] = field(default_factory=list)
    displaced: list[int] = field(default_factory=list)
    attempts: list[ChildAttempt] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0
    patch: str = ""

    @property
    def code(self) -> str:
        return "".join(self.artifact.values())

    @property
    def result(self) -> str:
        """Its public metrics or the last line of its error, for a prompt."""
        if self.evaluation.failure:
            return one_line(self.evaluation.error.rpartition("\n")[2], 200)
        return self.evaluation.format_public_metrics()


@dataclass
class Population:
    """The programs that a search still holds, by number, with the `best` and the Pareto `front`.

    `usable` counts, for edits and for rewrites, the first replies that could be used and those that
    could not. `spent` is the share of the run that is over, and `room` is how many more children
    may be requested.
    """

    members: dict[int, PopulationMember]
    best: int = START
    front: list[int] = field(default_factory=list)
    usable: dict[str, list[int]] = field(default_factory=dict)
    spent: float = 0.0
    room: int | None = None

    def __getitem__(self, number: int) -> PopulationMember:
        return self.members[number]

    def ranked(self, numbers: Iterable[int]) -> list[int]:
        """Sort best first. Among equals the newest is first, so a search can cross a plateau."""
        return sorted(numbers, key=lambda n: (self[n].evaluation.rank, n), reverse=True)

    def working(self, numbers: Iterable[int]) -> list[int]:
        """Return the members whose evaluation did not fail."""
        return [number for number in numbers if not self[number].evaluation.failure]

    def beats(self, number: int, other: int, margin: float = 0.0) -> bool:
        evaluation, rank = self[number].evaluation, self[other].evaluation.rank
        return not evaluation.failure and (*evaluation.tier, evaluation.fitness - margin) > rank

    def scaled(self, numbers: Iterable[int]) -> dict[int, float]:
        """Scale fitness from 0 (worst) to 1 (best). A failure or a lower tier is 0 too."""
        results = {number: self[number].evaluation for number in numbers}
        top = max((each.tier for each in results.values() if not each.failure), default=None)
        fitness = {number: each.fitness for number, each in results.items() if each.tier == top}
        return dict.fromkeys(results, 0.0) | min_max_scale(fitness)

    def is_rewritable(self, number: int) -> bool:
        """Whether a program fits in a reply. If not, even a method that rewrites asks for edits."""
        return self[number].artifact.size <= MAX_REWRITE_CHARS

    def prefers_rewrite(self, number: int, random: Random) -> bool:
        """Choose a rewrite or an edit, by Thompson sampling on usable replies per unit of cost."""

        def draw(operator: str) -> float:
            usable, unusable = self.usable.get(operator, (0, 0))
            return random.betavariate(usable + _PRIOR_USABLE[operator], unusable + 1)

        cost = 1 + self[number].artifact.size / REWRITE_CHARS
        return self.is_rewritable(number) and draw(EDIT) < draw(REWRITE) / cost

    def update_front(self, number: int) -> None:
        displaced, self[number].displaced = self[number].displaced, []
        for each in (number, *displaced, self.best):
            if each in self.members:
                self._offer_to_front(each)

    def _offer_to_front(self, number: int) -> None:
        evaluation = self[number].evaluation
        others = {n: self[n].evaluation for n in self.front if n != number}
        matched = (
            each.dominates(evaluation) or each.agrees_with(evaluation) for each in others.values()
        )
        if len(evaluation.objectives) > 1 and not any(matched):
            for beaten in [n for n, each in others.items() if evaluation.dominates(each)]:
                self[number].displaced.append(beaten)
                del others[beaten]
            others[number] = evaluation
        self.front = [*others]


@dataclass(frozen=True)
class Choice:
    """An archive's request for a child of `parent`, such as `Choice("edit", 3, others=[5])`.

    Args:
        operator: "edit", "rewrite", "repair", or one of the method's own.
        parent: The number of the program to change.
        others: Programs that the prompt shows beside the parent.
        home: A tag that comes back with the child, such as its island.
        recall: Whether the prompt shows how the parent's earlier children scored.
        whole: Whether to ask for whole files rather than edits.
        errand: Whether the step returns only notes about the parent, and no child.
        told: More inputs for the operator.
    """

    operator: str
    parent: int
    others: Sequence[int] = ()
    home: int = 0
    recall: bool = False
    whole: bool = False
    errand: bool = False
    told: Mapping[str, Any] = field(default_factory=dict)


class MergedChild(NamedTuple):
    """A child made with no model call: a merge or, if `pooled`, an ensemble."""

    artifact: Artifact
    parent: int
    summary: str
    pooled: bool = False


ArchiveOutput = Sequence[MergedChild | Note]
"""Children to evaluate, and notes for the run's memory."""


class Archive(ABC, Generic[State]):
    """Selects parents and decides which programs to keep. A program method subclasses it.

    It refers to programs by number, and keeps all that it learns in `state`, a dataclass of JSON
    values, which is saved for a resume. `docs/extending/methods.md` has an example.
    """

    state: State

    @abstractmethod
    def choose(self, population: Population, random: Random) -> Choice | None:
        """Return the next request, or None to wait. Called only while a held program works."""

    @abstractmethod
    def admit(
        self, population: Population, member: PopulationMember, random: Random
    ) -> ArchiveOutput:
        """Take in an evaluated program. It may have failed, or be a repair that was not chosen."""

    @abstractmethod
    def held(self) -> Collection[int]:
        """Return the programs that it may still use. The population drops the others."""

    def on_no_child(
        self, population: Population, choice: Choice, notes: Mapping[str, str]
    ) -> ArchiveOutput:
        """Handle a choice, its own or not, that gave no child. A failed step has no `notes`."""
        return ()

    def remove(self, number: int) -> None:
        """Drop a program that has failed a recheck."""
        return

    def conclude(self, population: Population) -> Sequence[MergedChild]:
        """Return final children once no more are requested, without changing the state."""
        return ()


def sample_by_rank(numbers: Sequence[int], random: Random) -> int:
    """Draw one of `numbers`, which are ranked best first, with a weight of 1 / rank."""
    return random.choices(numbers, [1 / place for place in range(1, len(numbers) + 1)])[0]


def sample_up_to(numbers: Sequence[int], size: int, random: Random) -> list[int]:
    return random.sample(numbers, min(size, len(numbers)))


def min_max_scale(values: Mapping[int, float]) -> dict[int, float]:
    low, high = min(values.values(), default=0), max(values.values(), default=0)
    return {n: (value - low) / (high - low) if high > low else 1.0 for n, value in values.items()}
