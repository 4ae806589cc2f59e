"""Finds a model that is set up wrongly in a run's first calls, before the budget is spent.

A reply that is cut off or empty says nothing of a candidate if most replies are like that. Scored
as wrong, it would make "be brief" look like a gain.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from evograft.core.chat import Reply
from evograft.core.errors import RunStopped
from evograft.core.task import Task
from evograft.core.text import format_count
from evograft.models.base import Model
from evograft.models.open_weights import OpenWeightsModel
from evograft.scoring import get_scorer_arguments, is_for_labels

# By this lead, complete answers show that a solver works, or faulty ones that it does not. If a
# quarter of its answers are faulty, about one run in 700 is stopped.
DECISIVE = 6
PROBE = ({"role": "user", "content": "Reply with the word OK."},)
PROBE_TOKENS = 16  # the least that OpenAI takes
_FLAGS = {"run": "--reply-tokens", "solver": "--reply-tokens", "reward": "--judge-setting"}


class ReplyFault(NamedTuple):
    """How the replies of one call were unusable. `cut_at` is None if they were empty.

    `replies` counts the faulty ones, and `by_budget` says that the budget set the limit.
    """

    model: str
    cut_at: int | None
    has_text: bool
    is_local: bool
    by_budget: bool
    replies: int = 1

    def explain(self, purpose: str) -> str:
        """Return the cause and the fix, as the end of a sentence about replies."""
        if self.cut_at is None:
            return (
                "were empty. Check that the server has this model, with its chat template, and "
                "that no content filter blocks the requests."
            )
        where = f" at {format_count(self.cut_at, 'token')}" if self.cut_at else ""
        if self.by_budget:
            return (
                f"were cut off{where}, the most that the budget could pay for. "
                "Raise max_cost or max_tokens, or lower the model's reasoning effort."
            )
        flag = _FLAGS.get(purpose, "--reflector-setting").replace("setting", "setting max_tokens=N")
        return (
            f"were cut off{where}. Raise the model's max_tokens ({flag}), or leave it unset. If it "
            "is unset, lower the model's reasoning effort, or raise the server's own limit."
        )


def find_fault(
    model: str, reply: Reply, earlier: ReplyFault | None, *, is_first: bool, by_budget: bool
) -> ReplyFault | None:
    """Return a call's fault after one more reply. An agent may end on an empty one after work."""
    state = reply.provider_state if isinstance(reply.provider_state, Mapping) else {}
    has_worked = reply.tool_calls or state.get("trace")  # a coding agent has only its trace
    has_text = bool(reply.text.strip() or has_worked)
    is_cut = reply.finish_reason == "length"
    if not is_cut and (has_text or not (is_first or earlier)):
        return None
    cut_at = (reply.usage.output_tokens or 0) if is_cut else None
    replies = earlier.replies + 1 if earlier and is_cut and cut_at != earlier.cut_at else 1
    return ReplyFault(model, cut_at, has_text, bool(reply.tokens), by_budget, replies)


@dataclass
class AnswerTally:
    """`lead` is the solver's complete answers less its faulty ones, until that is `DECISIVE`.

    `scored` counts the faulty answers after that, which are the candidate's own failures.
    """

    lead: int = 0
    scored: dict[str, int] = field(default_factory=dict)


class SetupCheck:
    """Stops a run whose solver's first answers, or another role's first replies, are unusable.

    `solver` is the model that answers, if it is known. A model that `is_trained` may start badly.
    """

    def __init__(self, tally: AnswerTally, solver: Any, reward: Any, is_trained: bool) -> None:
        self._tally, self._solver = tally, solver
        tally.lead = DECISIVE if is_trained else max(0, tally.lead)  # a resume may have fixed it
        is_exact = (get_scorer_arguments(reward) or {}).get("name") == "exact"
        self._is_short = is_exact or is_for_labels(reward)
        self._last: ReplyFault | None = None
        self._working: set[str] = set()
        self._faults: Counter[str] = Counter()

    @property
    def trusts_solver(self) -> bool:
        """Whether a faulty answer is scored. Until then it is left out, as a lost one is."""
        return self._tally.lead >= DECISIVE

    def is_complete(
        self, fault: ReplyFault, output: str, task: Task, tasks: Sequence[Task]
    ) -> bool:
        """Return whether a wrong answer would be no better with more tokens."""
        if not fault.has_text:
            return False
        solver = self._solver
        if self._is_short and isinstance(solver, OpenWeightsModel):  # it is cut short to save time
            return solver.max_tokens >= solver.count_tokens(task.gold_text)
        label = output.strip().casefold()
        return not self.trusts_solver and any(label == t.gold_text.casefold() for t in tasks)

    def record_answer(self, fault: ReplyFault | None, was_scored: bool) -> None:
        tally = self._tally
        if fault and was_scored:
            kind = "empty" if fault.cut_at is None else "cut off"
            tally.scored = {**tally.scored, kind: tally.scored.get(kind, 0) + 1}
        if abs(tally.lead) < DECISIVE:
            tally.lead += -fault.replies if fault else 1
            self._last = fault or self._last

    def check_solver(self, is_over: bool = False) -> None:
        """Stop the run if faulty answers lead decisively, or at all once the run `is_over`."""
        if self._last and self._tally.lead <= (-1 if is_over else -DECISIVE):
            raise RunStopped(
                f"Most of the first answers of {self._last.model} {self._last.explain('run')} "
                "They were not scored."
            )

    def check_call(self, purpose: str, fault: ReplyFault | None, is_usable: bool) -> None:
        """Stop the run if no call for this purpose has had a usable reply, after several."""
        # A small local model is free, and the search has other proposals than its.
        if fault is None or is_usable or fault.is_local:
            self._working.add(purpose)
        elif purpose not in self._working:
            self._faults[purpose] += fault.replies
            if self._faults[purpose] >= DECISIVE:
                replies = f"The first {self._faults[purpose]} replies of {fault.model}"
                raise RunStopped(f"{replies}, for `{purpose}`, {fault.explain(purpose)}")

    def notes(self) -> Iterator[str]:
        for kind, count in self._tally.scored.items():
            note = f"{format_count(count, 'wrong answer')} had been {kind}, and counted as wrong."
            yield note + (
                " A gain may come from shorter answers alone. If your own app allows longer ones, "
                "raise the model's max_tokens (--reply-tokens)."
            ) * (kind == "cut off")


def is_remote(model: Any) -> bool:
    return isinstance(model, Model) and model.is_remote


def list_probes(
    models: Mapping[str, Any], first: Any, has_answered: Callable[[str], bool]
) -> dict[str, Model]:
    """Return, by role, the remote models that a run may use long after it has begun to spend.

    `first` is the model that gets the run's first requests anyway.
    """

    def address(model: Any) -> tuple[Any, ...]:
        return type(model), getattr(model, "name", None), getattr(model, "_server", None)

    probes: dict[str, Model] = {}
    for role, model in models.items():
        is_new = address(model) not in map(address, (first, *probes.values()))
        if is_remote(model) and is_new and not has_answered(model.name):
            probes[role] = model
    return probes


def probe(model: Model) -> None:
    model.chat(PROBE, max_tokens=PROBE_TOKENS)
