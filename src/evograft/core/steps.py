"""The steps, outcomes and decisions that pass between a search and the engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from evograft.core.artifact import Artifact, Diff
from evograft.core.evaluation import Evaluation
from evograft.core.task import Rollout

# The names of operators
MEASURE = "measure"  # runs a step's artifact on its tasks
EVALUATE = "evaluate"  # gives a step's artifact to the evaluator
REFLECT = "reflect"  # asks the reflector for edits that fix a batch of failures
EXAMPLE = "example"  # turns one failure into a worked example
TIDY = "tidy"  # shortens a prompt
FUSE = "fuse"  # combines two overlapping diffs into one
DECIDE = "decide"  # does nothing, at no cost, so that the search is told an outcome and can decide

# The names of effects that cost nothing
RECALL = "recall"  # searches the run's memory
ADVICE = "advice"  # reads the user's advice
NEAREST = "nearest"  # ranks the lines of a text by their similarity to a query

# The kinds of note on a program
IDEA = "idea"  # what the model wrote before the code
PLAN = "plan"  # the plan that the program was written from
RATING = "rating"  # a judge's rating, from 0 to 1

SUSPECT_LABEL = "suspect_label"
"""The reason of a `noted` decision that a gold answer is wrong. Its `task` tag is an index into
the unsealed tasks."""

BROKE_MUST_PASS = "broke_must_pass"
"""The reason of a decision to leave out a change with which a must-pass case fails."""

DecisionKind = Literal[
    "proposed", "rejected", "kept", "committed", "reverted", "promoted", "declined", "noted"
]

AGENT_ROLE = "agent"
"""The purpose of an agent's requests while it makes one proposal."""


@dataclass(frozen=True)
class RunLimits:
    """The limits that end a run or bound its concurrency. A resume may change them.

    Concurrency and the timeout are left out of comparisons, because changing them is no reason to
    reopen a finished search.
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
    call_timeout: float | None = field(default=None, compare=False)
    iterations: int | None = None
    target_score: float | None = None

    @property
    def evaluators(self) -> int:
        """How many steps of a program run may evaluate at once, beside those that write."""
        return self.max_concurrency - self.n_workers


@dataclass(frozen=True)
class RunProgress:
    """The engine's report to a search on each `ask`.

    Args:
        left: How many more steps the tightest budget is likely to pay for. None with no budget.
        reserve: How many steps the final evaluation may take after those.
        spent: The largest share of any budget that has been used.
    """

    limits: RunLimits
    in_flight: int = 0
    left: int | None = None
    reserve: int | None = None
    spent: float = 0.0


@dataclass(frozen=True)
class Step:
    """One unit of work for the named operator, which receives `evidence` and `inputs`.

    The search gets `note` back with the outcome. `inputs` and `note` hold only JSON values.
    """

    operator: str
    artifact: Artifact
    tasks: tuple[int, ...] = ()
    evidence: tuple[Rollout, ...] = ()
    inputs: Mapping[str, Any] = field(default_factory=dict)
    note: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Wait:
    """Tells the engine to start nothing until a step in flight ends."""


@dataclass(frozen=True)
class SearchDone:
    """Tells the engine that the search has ended, and why."""

    reason: str


@dataclass(frozen=True)
class StepOutcome:
    """What a step produced.

    Args:
        rejection: The reason, if a proposal could not be used. `detail` explains it.
        notes: What the model wrote beside a diff or in place of one, such as a plan.
        seconds: The step's duration. The engine leaves it at 0 in lockstep, which uses no clock.
        price: The step's cost as a multiple of a typical rollout's, filled in by the engine.
        refused: The lines of the diff that may not be used, each with a reason and a detail.
        suspects: The tasks whose gold answer the model says is wrong, each with its explanation.
        trace: What an agent did to make the proposal.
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
    trace: str = field(default="", metadata={"omit_if_empty": True})


@dataclass(frozen=True)
class Decision:
    """One entry in a run's history.

    Args:
        reason: The name under which `outcomes()` counts the proposal numbered `edit`.
        evidence: Why it was decided. If both `kind` and `reason` are `noted`, this text is stored
            in the run's memory, with `tags`.
        artifact: The new `dev` after a commit or a revert, or the new `stable` after a promotion.
        parent: In a population, the proposal that this one was made from. The start is 0.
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
    """A step that an earlier release ran, with its decisions. An open step has no `outcome`."""

    step: Step
    outcome: StepOutcome | None
    decisions: tuple[Decision, ...] = ()


def latest_artifact(
    decisions: Sequence[Decision], kinds: tuple[DecisionKind, ...], start: Artifact
) -> Artifact:
    """Return the artifact of the last decision of these kinds, or `start` if there is none."""
    found = (each.artifact for each in reversed(decisions) if each.kind in kinds)
    return next((artifact for artifact in found if artifact is not None), start)


@dataclass(frozen=True)
class Note:
    """A text in a memory. A search sees only the notes that have all the `tags` that it names."""

    text: str
    tags: Mapping[str, str] = field(default_factory=dict)


def make_unrated_note(number: int) -> Note:
    """Return the note for a program that the judge did not rate, even when asked again."""
    return Note(f"The judge gave no usable rating of program {number}.", {"kind": RATING})
