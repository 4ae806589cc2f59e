"""Wraps any search on tasks, so that its result breaks none of the cases that must pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median_low
from typing import Any, NamedTuple

from evograft.core.artifact import Artifact
from evograft.core.protocols import Search
from evograft.core.steps import (
    BROKE_MUST_PASS,
    DECIDE,
    Decision,
    PastStep,
    RunLimits,
    RunProgress,
    SearchDone,
    Step,
    StepOutcome,
    Wait,
    latest_artifact,
)
from evograft.core.task import Task
from evograft.core.text import one_line
from evograft.engine.budget import BUDGET_ERRORS
from evograft.engine.final_eval import SearchWrapper
from evograft.engine.result_parts import MustPassReport
from evograft.search.edits.search import EditSearch
from evograft.search.regression import (
    NOISY_START_RUNS,
    START_RUNS,
    is_noisy,
    reaches,
    required_reward,
)

MUST_PASS = "must_pass"
"""The operator that runs a must-pass case. A step noted as `final` may spend the reserve."""

BISECTION_STEPS = 12  # to confirm that a case broke, and find the edit that broke it
FEW_CASES = 20  # with fewer, two runs of the start can agree on all by luck, so noise is assumed
CHECK_SHARE = 0.15  # of the default search's steps, for checks while it can still respond
REOPEN_STEPS = 40  # with fewer left, an edit in place of a withdrawn one could not be tried
MAX_VERSIONS = 32  # the latest commits, which a method may fall back to
MAX_LOSSES = 3  # rollouts with no answer that count as one failure, as when it always times out
QUOTED_CHARS = 300
_OWN_NOTE = {"role": MUST_PASS}


def count_check_steps(cases: int, noisy: bool = False) -> int:
    """Return the rollouts that are kept for the check of the result."""
    return cases * (1 + (noisy or cases < FEW_CASES)) + BISECTION_STEPS


class _RunsNeeded(NamedTuple):
    artifact: Artifact
    cases: Sequence[int]


@dataclass
class _MustPassState:
    result: Artifact  # the start, or the latest best version that passed
    dev: Artifact  # as the history has it
    search: str = ""
    limits: RunLimits | None = None
    reason: str | None = None  # why the wrapped search stopped
    begun: bool = False
    concluded: bool = False
    unchecked: bool = False
    noisy: set[int] = field(default_factory=set)
    rewards: dict[str, dict[int, list[float]]] = field(default_factory=dict)  # by artifact id
    answers: dict[str, str] = field(default_factory=dict)  # the last failing one, by `_key`
    losses: dict[str, int] = field(default_factory=dict)
    out: set[str] = field(default_factory=set)
    broken: list[int] = field(default_factory=list)  # cases that a version broke, which go first
    commits: list[Decision] = field(default_factory=list)
    promotion: Decision | None = None  # the wrapped search's, held until its version has passed
    checking: list[int] | None = None  # the accepted edits under check, during the search
    checked: list[int] = field(default_factory=list)
    steps: int = 0  # of the wrapped search
    early_steps: int = 0  # of checks during the search
    borrowed: int = 0  # steps taken from the final evaluation's reserve
    withheld: int = 0
    unsaid: list[Decision] = field(default_factory=list)  # for the next `tell` to return


def _key(artifact: Artifact, case: int) -> str:
    return f"{artifact.id} {case}"


class MustPassGate(SearchWrapper):
    """A `Search` whose best is always the start, or a version that passed as it stands.

    It first runs the start on the `cases`, which are keyed by their index among the unsealed tasks.
    The default search has its accepted edits checked as it goes, and one that breaks a case is
    found by bisection and withdrawn. Any other search falls back to its latest commit that passes.
    """

    _operator = MUST_PASS
    _state: _MustPassState

    def __init__(self, search: Search, start: Artifact, cases: Mapping[int, Task]) -> None:
        self._search, self._start, self._cases = search, start, cases
        self._edits = search if isinstance(search, EditSearch) else None
        self._state = _MustPassState(start, start)

    def best(self) -> Artifact:
        return self._state.result

    def ask(self, progress: RunProgress) -> Step | Wait | SearchDone:
        state = self._state
        if progress.limits != state.limits:
            state.limits, state.reason, state.borrowed = progress.limits, None, 0
            state.concluded = state.unchecked = False
        if not state.begun:
            if cases := [case for case in self._cases if self._start_needs_run(case, False)]:
                if progress.left != 0 or state.out:
                    return self._run(_RunsNeeded(self._start, cases), progress.left != 0)
                state.unchecked = True
                return SearchDone("budget")
            self._begin()
        while not state.concluded:
            if state.reason is None:
                if not isinstance(answer := self._ask_search(progress), SearchDone):
                    return answer
                state.reason = answer.reason
            if step := self._check_result(progress):
                return step
        if state.unsaid or state.out:
            return Wait() if progress.in_flight else Step(DECIDE, state.result, note=_OWN_NOTE)
        return SearchDone(state.reason or "budget")

    def _begin(self) -> None:
        self._state.begun = True
        if self._edits:
            usual = {case: median_low(self._rewards(self._start, case)) for case in self._cases}
            self._edits.seek_fixes({case: reward for case, reward in usual.items() if reward < 1})

    @property
    def _reserve(self) -> int:
        return count_check_steps(len(self._cases), bool(self._state.noisy))

    def _ask_search(self, progress: RunProgress) -> Step | Wait | SearchDone:
        left = None if progress.left is None else max(0, progress.left - self._reserve)
        if step := self._check_early(left):
            return step
        answer = self._search.ask(replace(progress, left=left))
        self._state.steps += isinstance(answer, Step)
        return answer

    def _check_early(self, left: int | None) -> Step | None:
        """Check the accepted edits beside the search, so that it can try again in another way."""
        state, edits = self._state, self._edits
        if not edits or not edits.is_proposing or left == 0:
            return None
        accepted = edits.accepted()
        if state.checking is None:
            has_room = left is None or left > self._reserve + REOPEN_STEPS
            is_due = has_room and state.early_steps <= CHECK_SHARE * state.steps
            if not is_due or accepted == state.checked:
                return None
            state.checking = accepted
        on = [edit for edit in state.checking if edit in accepted]
        if isinstance(found := self._repair(edits, on), _RunsNeeded):
            step = self._run(found, True)
            state.early_steps += isinstance(step, Step)
            return step if isinstance(step, Step) else None
        state.checking, state.checked = None, state.checked if found else on
        return None

    def _check_result(self, progress: RunProgress) -> Step | Wait | None:
        """Return the next step of the last check, or None once it has concluded or changed."""
        state, edits, best = self._state, self._edits, self._search.best()
        found: _RunsNeeded | bool
        if edits and best not in (self._start, state.result) and best == edits.compose():
            if (found := self._repair(edits, edits.accepted())) is True:
                if progress.left is None or progress.left > self._reserve + REOPEN_STEPS:
                    edits.reopen()
                    state.reason = None
                return None
            found = found or self._fall_back(best)
        else:
            found = self._fall_back(best)
        if not isinstance(found, _RunsNeeded):
            return None
        may_borrow = progress.reserve != 0 and state.borrowed < self._reserve
        if progress.left != 0 or may_borrow or state.out:
            step = self._run(found, progress.left != 0 or may_borrow, final=True)
            state.borrowed += progress.left == 0 and isinstance(step, Step)
            return step
        state.concluded = state.unchecked = True
        why = "The budget ended before dev was checked on the must-pass cases."
        state.unsaid.append(Decision("declined", "unchecked", "stable stays", why))
        return None

    def _repair(self, edits: EditSearch, on: list[int]) -> _RunsNeeded | bool:
        """Withdraw the first edit with which a broken case fails. Return whether `dev` changed."""
        if not isinstance(case := self._find_broken(edits.compose(on), [*self._cases]), int):
            return case or False
        passing, failing = len(edits.old_edits.intersection(on)), len(on)  # old ones come first
        if (found := self._find_broken(edits.compose(on[:passing]), [case])) is not None:
            if isinstance(found, _RunsNeeded):
                return found
            return self._reinstate_old_edit(edits, edits.compose(on[:passing]), case)
        while failing - passing > 1:
            middle = (passing + failing) // 2
            found = self._find_broken(edits.compose(on[:middle]), [case])
            if isinstance(found, _RunsNeeded):
                return found
            passing, failing = (middle, failing) if found is None else (passing, middle)
        why = self._explain(edits.compose(on[:failing]), case)
        return self._announce(edits.withdraw(on[failing - 1], why))

    def _reinstate_old_edit(
        self, edits: EditSearch, version: Artifact, case: int
    ) -> _RunsNeeded | bool:
        """Put back the dropped old edit that the case needs or, if no one does, the first."""
        dropped = sorted(edits.old_edits.difference(edits.accepted()))
        for edit in dropped:
            found = self._find_broken(edits.with_old_edit(version, edit), [case])
            if isinstance(found, _RunsNeeded):
                return found
            if found is None:
                dropped = [edit]
                break
        why = self._explain(version, case)
        return any(self._announce(edits.reinstate(edit, why)) for edit in dropped)

    def _announce(self, decisions: Sequence[Decision]) -> bool:
        self._state.withheld += bool(decisions)
        self._state.unsaid += self._track(decisions)
        return bool(decisions)

    def _fall_back(self, best: Artifact) -> _RunsNeeded | bool:
        """Conclude with the latest commit that passes, and revert those after it."""
        state = self._state
        made = [each.artifact for each in state.commits]
        commits = state.commits[: len(made) - made[::-1].index(best)] if best in made else []
        skipped: list[Decision] = []
        for commit in commits[::-1] or [Decision("committed", "", "The result", artifact=best)]:
            version = self._start if commit.artifact is None else commit.artifact
            found = None if version == state.result else self._find_broken(version, [*self._cases])
            if found is None:
                break
            if isinstance(found, _RunsNeeded):
                return found
            why = f"It {self._explain(version, found)}."
            skipped.append(replace(commit, kind="reverted", reason=BROKE_MUST_PASS, evidence=why))
        else:
            version = state.result
        if skipped and state.dev != version:
            state.withheld += len(skipped)
            state.unsaid += self._track([replace(each, artifact=version) for each in skipped])
        return self._conclude(version)

    def _conclude(self, version: Artifact) -> bool:
        state, held = self._state, self._state.promotion
        if version != state.result:
            why = "It breaks no must-pass case."
            if held is None or held.artifact != version:
                held = Decision("promoted", "promoted", "The result", artifact=version)
            state.unsaid.append(replace(held, evidence=f"{held.evidence} {why}".strip()))
        state.result, state.concluded = version, True
        return True

    def _find_broken(self, version: Artifact, cases: Sequence[int]) -> _RunsNeeded | int | None:
        """Return a case that `version` breaks, or the runs that it takes to tell, or None."""
        if version == self._start:
            return None
        state, noisy = self._state, bool(self._state.noisy) or len(self._cases) < FEW_CASES
        undecided, doubtful = [], []
        for case in cases:
            rewards = self._rewards(version, case)
            required = required_reward(self._rewards(self._start, case))
            if (passes := reaches(rewards, required, noisy)) is False:
                if self._start_needs_run(case, noisy):  # its passes may have been luck
                    return _RunsNeeded(self._start, [case])
                state.broken += [case] * (case not in state.broken)
                return case
            if passes is None:
                undecided.append(case)
                if case in state.broken or (rewards and max(rewards) < required):
                    doubtful.append(case)
        return _RunsNeeded(version, doubtful or undecided) if undecided else None

    def _rewards(self, version: Artifact, case: int) -> list[float]:
        return self._state.rewards.get(version.id, {}).get(case, [])

    def _start_needs_run(self, case: int, is_doubted: bool) -> bool:
        rewards = self._rewards(self._start, case)
        is_doubted |= is_noisy(rewards) or (bool(self._state.noisy) and min(rewards, default=1) < 1)
        return len(rewards) < (NOISY_START_RUNS if is_doubted else START_RUNS)

    def _run(self, needed: _RunsNeeded, has_budget: bool, final: bool = False) -> Step | Wait:
        for case in needed.cases if has_budget else ():
            if (key := _key(needed.artifact, case)) not in self._state.out:
                self._state.out.add(key)
                return Step(MUST_PASS, needed.artifact, (case,), note={"final": final})
        return Wait()

    def _explain(self, version: Artifact, case: int) -> str:
        task, answer = self._cases[case], self._state.answers.get(_key(version, case), "")
        given, gold = (repr(one_line(each, QUOTED_CHARS)) for each in (task.prompt, task.gold_text))
        right = f", and the right one is {gold}" * bool(task.gold_text)
        number = [*self._cases].index(case) + 1
        return f"broke must-pass case {number}, {given}: the answer became {answer!r}{right}"

    def tell(self, step: Step, outcome: StepOutcome) -> Sequence[Decision]:
        state = self._state
        decisions, state.unsaid = state.unsaid, []
        if step.operator == MUST_PASS:
            self._record(step, outcome)
        elif step.note != _OWN_NOTE:
            decisions += self._track(self._search.tell(step, outcome))
        return decisions

    def _track(self, decisions: Sequence[Decision]) -> list[Decision]:
        """Follow `dev` through the decisions, and return them without any promotion."""
        state = self._state
        state.dev = latest_artifact(decisions, ("committed", "reverted"), state.dev)
        for decision in decisions:
            if decision.kind == "promoted":
                state.promotion = decision
            elif (decision.kind, decision.reason) == ("rejected", BROKE_MUST_PASS):
                state.withheld += 1  # by the search itself
            elif decision.kind == "committed" and not self._edits:
                state.commits = [*state.commits, replace(decision, patch="")][-MAX_VERSIONS:]
        return [decision for decision in decisions if decision.kind != "promoted"]

    def _record(self, step: Step, outcome: StepOutcome) -> None:
        state, (rollout,), (case,) = self._state, outcome.rollouts, step.tasks
        state.out.discard(key := _key(step.artifact, case))
        if rollout.status == "lost":
            if rollout.error in BUDGET_ERRORS:
                return
            state.losses[key] = state.losses.get(key, 0) + 1
            if state.losses[key] % MAX_LOSSES:
                return
        rewards = state.rewards.setdefault(step.artifact.id, {}).setdefault(case, [])
        rewards.append(rollout.reward)
        if is_noisy(rewards):
            state.noisy.add(case)
        if rollout.reward < 1:
            state.answers[key] = one_line(rollout.output or rollout.error, QUOTED_CHARS)

    def findings(self) -> dict[str, Any]:
        """Return the field `must_pass` of the `Result`."""
        state, numbers = self._state, {case: n for n, case in enumerate(self._cases, 1)}
        before, after = (
            {n for case, n in numbers.items() if median_low(self._rewards(side, case) or [1]) < 1}
            for side in (self._start, state.result)
        )
        noisy = {numbers[case] for case in state.noisy}
        failing, fixed, varying = (tuple(sorted(each)) for each in (after, before - after, noisy))
        found = MustPassReport(
            len(numbers), failing, fixed, varying, state.withheld, state.unchecked
        )
        return {"must_pass": found}

    def recover(self, past: Sequence[PastStep]) -> None:
        """Read the rewards again. The wrapped search gets every decision, and its own steps."""
        state, wrapped = self._state, []
        for each in past:
            self._track(each.decisions)
            state.result = latest_artifact(each.decisions, ("promoted",), state.result)
            state.withheld += sum(
                (d.kind, d.reason) == ("reverted", BROKE_MUST_PASS) for d in each.decisions
            )
            if each.step.operator != MUST_PASS:
                wrapped.append(each)
            elif each.outcome is None:
                state.out.add(_key(each.step.artifact, each.step.tasks[0]))
            else:
                self._record(each.step, each.outcome)
                if each.decisions:
                    step = Step(DECIDE, state.dev, note=_OWN_NOTE)
                    wrapped.append(PastStep(step, StepOutcome(), each.decisions))
        self._search.recover(wrapped)
