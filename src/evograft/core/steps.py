"""The steps, outcomes and decisions that pass between a search and the engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from evograft.core.artifact import Artifact, Diff
from evograft.core.evaluation import Evaluation
from evograft.core.task import Rollout

MEASURE = "measure"
"""The operator that runs a step's artifact on its tasks."""
EVALUATE = "evaluate"
"""The operator that gives a step's artifact to the evaluator."""
RECALL, ADVICE = "recall", "advice"
"""The effects that search the run's memory, and read what a person has advised. Both are free."""
NEAREST = "nearest"
"""The free effect that ranks the lines of a text by how near they are to a query."""
FUSE = "fuse"
"""The operator that makes one diff of two that overlap."""
REFLECT, EXAMPLE, TIDY = "reflect", "example", "tidy"
"""The operators that ask a reflector about many failures, quote one, and shorten a prompt."""
DECIDE = "decide"
"""The operator that does nothing and costs nothing. It gives a search a turn to decide."""
SUSPECT_LABEL = "suspect_label"
"""The reason of a `noted` decision that a gold answer is wrong. Its tag `task` is an index into
the unsealed tasks."""

DecisionKind = Literal[
    "proposed", "rejected", "kept", "committed", "reverted", "promoted", "declined", "noted"
]

IDEA, PLAN, RATING = "idea", "plan", "rating"
"""Notes on a program: what a model said before its code, planned for it, and rated it, 0 to 1."""


@dataclass(frozen=True)
class RunLimits:
    """Everything that ends a run or bounds its pace. These may change when a run is resumed.

    Limits that differ only in pace are equal: a change of pace is no reason to search again.
    """

    n_workers: int = field(default=8, compare=False)
    max_concurrency: int = field(default=8, compare=False)
    rounds: int | None = None
    patience: int | None = None
    target_reward: float | None = None
    max_calls: int | None = None
    max_tokens: int | None = None
    max_cost: float | None = None
    max_seconds: float | None = None
    call_timeout: float = field(default=600.0, compare=False)
    iterations: int | None = None
    target_score: float | None = None

    @property
    def evaluators(self) -> int:
        """In the run of a program, the steps in flight that are not for writing."""
        return self.max_concurrency - self.n_workers


@dataclass(frozen=True)
class RunProgress:
    """`left` is how many more steps the tightest budget is likely to buy: None with no budget.

    `reserve` is how many the final measurement may take after that. `spent` is the largest share of
    any budget that is gone.
    """

    limits: RunLimits
    in_flight: int = 0
    left: int | None = None
    reserve: int | None = None
    spent: float = 0.0


@dataclass(frozen=True)
class Step:
    """Work for the operator of this name. `evidence` and `inputs` are for the operator.

    `note` is for the search, which gets it back with the outcome. Both maps hold JSON values.
    """

    operator: str
    artifact: Artifact
    tasks: tuple[int, ...] = ()
    evidence: tuple[Rollout, ...] = ()
    inputs: Mapping[str, Any] = field(default_factory=dict)
    note: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Wait:
    """Nothing to start until a step in flight ends."""


@dataclass(frozen=True)
class SearchDone:
    reason: str


@dataclass(frozen=True)
class StepOutcome:
    """What a step produced. `rejection` names the reason if a proposal came to nothing.

    `notes` holds what a model said beside a diff or in place of one, such as a plan. The engine
    fills in `seconds`, except in lockstep, where nothing may depend on the clock, and `price`: what
    the step cost, in usual rollouts. `refused` holds lines of the diff that may not be used, each
    with a reason and its detail. `suspects` holds tasks whose gold is said to be wrong, with why.
    """

    rollouts: tuple[Rollout, ...] = ()
    diff: Diff | None = None
    rejection: str | None = None
    detail: str = ""
    evaluation: Evaluation | None = None
    notes: Mapping[str, str] = field(default_factory=dict)
    seconds: float = 0.0
    price: float = 1.0
    refused: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    suspects: Mapping[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Decision:
    """One entry in a run's history.

    `reason` is the name under which `outcomes()` counts the proposal numbered `edit`. `artifact`
    is the new `dev` after a commit or a revert, and the new `stable` after a promotion. In a
    population, `parent` is the proposal that this one was made from, where the start is 0. What is
    `noted`, with that as its `reason` too, goes into the run's memory: its `evidence`, under its
    `tags`.
    """

    kind: DecisionKind
    reason: str
    summary: str = ""
    evidence: str = ""
    edit: int | None = None
    author: str = ""
    effect: float | None = None
    artifact: Artifact | None = None
    patch: str = ""
    parent: int | None = None
    score: float | None = None
    tags: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class PastStep:
    """A step of an earlier release, with what telling it decided. An open one has no `outcome`."""

    step: Step
    outcome: StepOutcome | None
    decisions: tuple[Decision, ...] = ()


def latest_artifact(
    decisions: Sequence[Decision], kinds: tuple[DecisionKind, ...], start: Artifact
) -> Artifact:
    """The artifact of the last decision of these kinds, or `start` if there is none."""
    found = (each.artifact for each in reversed(decisions) if each.kind in kinds)
    return next((artifact for artifact in found if artifact is not None), start)


@dataclass(frozen=True)
class Note:
    """`tags` scope a note: a search sees only the notes that have all the tags it names."""

    text: str
    tags: Mapping[str, str] = field(default_factory=dict)


def make_unrated_note(number: int) -> Note:
    """The history's line for a program whose judge gave no rating, even when asked again."""
    return Note(f"The judge gave no usable rating of program {number}.", {"kind": RATING})
