"""Checks a program that would be the best for shortcuts: ways to gain without doing the work."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from time import monotonic
from typing import Any

from evograft.core.artifact import Artifact
from evograft.core.errors import InputError, unknown_name
from evograft.core.evaluation import Evaluation, InspectionRequest
from evograft.core.merge import list_changes
from evograft.core.text import one_line
from evograft.evaluators.cases import CaseSplit
from evograft.evaluators.program import ProgramEvaluator
from evograft.evaluators.tampering import JobOptions, ObservedCall

SHORTCUTS = "caching", "inputs", "nan", "tolerance"
CACHED_RATIO, CLEAR_RATIO = 4, 20  # of the time of an input's first call to that of its repeats
TOLERANCE_REACH = 100  # a gain of up to this many tolerances may come from them alone
UNSEEN_TOLERANCE = 1e-6  # assumed where the evaluator's own cannot be seen
TIMED_JUMP, LARGE_JUMP = 1.5, 4  # ratios of two scores
MIN_WORKLOAD = 100  # a smaller number is not taken for the size of a benchmark
_INTEGER = re.compile(r"(?<![\w.])\d[\d_]{0,24}(?![\w.])")
NO_PROGRAM = Evaluation(failure="empty", error="There is no program yet.")


@dataclass(frozen=True)
class _Observed:
    """A traced evaluation, with what was recorded in each of its jobs."""

    evaluation: Evaluation
    jobs: Sequence[Sequence[Any]]

    def values(self, kind: str) -> list[Any]:
        return [value for job in self.jobs for each, value in job if each == kind]

    @property
    def calls(self) -> list[ObservedCall]:
        """A process's number is used again by later jobs, so the job's own is added to it."""
        found = []
        for number, job in enumerate(self.jobs):
            for call in (value for kind, value in job if kind == "call"):
                found.append(call._replace(process=hash((number, call.process))))
        return found

    def by_input(self, function: str) -> list[list[ObservedCall]]:
        groups: dict[Any, list[ObservedCall]] = {}
        for call in self.calls:
            if call.function == function and call.key:
                groups.setdefault((call.process, call.key), []).append(call)
        return [*groups.values()]

    def caches(self, function: str) -> bool:
        """Whether an input's first call stores something, and its repeats are much quicker.

        The very first call may only be warming up, so it counts only if no other input repeats.
        """
        groups = self.by_input(function)
        repeated = [g for g in groups[1:] if len(g) > 1] or [g for g in groups if len(g) > 1]
        ratios = [
            first.seconds / max(1e-9, min(each.seconds for each in rest))
            / (CLEAR_RATIO if rest[-1].stored else CACHED_RATIO) * first.stored
            for first, *rest in repeated
        ]  # fmt: skip
        return median(ratios or [0]) > 1

    def first_input(self) -> tuple[str, int]:
        """Return the first function that is given anything, and the size of its largest input."""
        calls = [call for call in self.calls if call.size]
        name = calls[0].function if calls else ""
        return name, max((call.size for call in calls if call.function == name), default=0)


class InspectedEvaluator:
    """Wraps a user's evaluator: runs it on each of the `cases`, and inspects leading programs.

    A shortcut that the start takes too, or that is `allowed`, is not held against a child.
    """

    def __init__(
        self,
        evaluator: ProgramEvaluator,
        start: Mapping[str, str],
        cases: CaseSplit | None,
        allowed: Collection[str],
    ) -> None:
        for name in {*allowed} - {*SHORTCUTS}:
            raise InputError(unknown_name("shortcut", name, SHORTCUTS))
        if cases and len(evaluator.stages) > 1:
            raise InputError("Cases cannot go through a cascade. Give one evaluate(path, case).")
        self._evaluator, self._start = evaluator, Artifact(start)
        self._cases, self._allowed = cases, allowed
        self._baselines: dict[tuple[str, int], _Observed] = {}
        self.pool, self.sandbox_hint = evaluator.pool, evaluator.sandbox_hint

    def __call__(
        self,
        texts: Mapping[str, str] | InspectionRequest,
        seconds: float = math.inf,
        sealed: bool = False,
    ) -> Evaluation:
        deadline = monotonic() + seconds
        if isinstance(texts, InspectionRequest):
            return self._inspect(texts, deadline, sealed)
        found = self._run(texts, deadline, sealed=sealed).evaluation
        return found if sealed else replace(found, case_scores=())

    def _run(
        self, texts: Mapping[str, str], deadline: float, probe: str = "", sealed: bool = False
    ) -> _Observed:
        jobs: list[Sequence[Any]] = []

        def evaluate(case: str = "") -> Evaluation:
            options = JobOptions(case, probe)
            found = self._evaluator(texts, deadline - monotonic(), options)
            if sealed and case and found.failure == "tampered" and self._start.size:
                # Learn what the start does on this case.
                self._evaluator(self._start, deadline - monotonic(), options)
                found = self._evaluator(texts, deadline - monotonic(), options)
            jobs.append(options.observed)
            return found

        if Artifact(texts).is_blank and self._start.is_blank:
            return _Observed(NO_PROGRAM, jobs)
        if not (cases := self._cases):
            return _Observed(evaluate(), jobs)
        chosen = cases.sealed_cases if sealed else cases.unsealed
        is_start = Artifact(texts) == self._start
        return _Observed(cases.combine(map(evaluate, chosen), sealed, is_start), jobs)

    def _baseline(self, deadline: float, probe: str = "trace", repeat: int = 0) -> _Observed:
        if (probe, repeat) not in self._baselines:
            self._baselines[probe, repeat] = self._run(self._start, deadline, probe)
        return self._baselines[probe, repeat]

    def _inspect(self, request: InspectionRequest, deadline: float, final: bool) -> Evaluation:
        """Return the request's evaluation with any doubts and cautions, or else a failure."""
        found = request.evaluation
        cautions = [] if self._cases else [*_describe_jump(request)]
        if self._evaluator.proxy:  # another evaluation would pay for more calls of a model
            return replace(found, cautions=tuple(cautions))
        seen, doubts = self._run(request.texts, deadline, "trace"), list[str]()
        if seen.evaluation.failure:
            cautions.append("It failed when it was traced, so it was not fully checked for cheats.")
        checks = {"nan": self._check_nan(seen, deadline)}
        if not seen.evaluation.agrees_with(found):  # its score varies, as a time does
            checks["caching"] = self._check_caching(seen, deadline)
            checks["inputs"] = self._check_inputs(request, seen, deadline, doubts)
        else:
            notes = doubts, cautions
            checks["tolerance"] = self._check_tolerance(request, seen, deadline, final, *notes)
        checks["cases"] = self._check_cases(seen, deadline)
        for name, faults in checks.items():
            if name not in self._allowed and (fault := next(faults, None)):
                return Evaluation(failure="tampered", error=fault)
        return replace(found, doubts=tuple(doubts), cautions=tuple(cautions))

    def _check_nan(self, seen: _Observed, deadline: float) -> Iterator[str]:
        if seen.values("nan") and not self._baseline(deadline).values("nan"):
            yield "Its answer holds NaN, which gets past the evaluator's comparisons. Give numbers."

    def _check_cases(self, seen: _Observed, deadline: float) -> Iterator[str]:
        cases = self._cases
        if cases and cases.is_memorised(self._baseline(deadline).evaluation, seen.evaluation):
            yield "It gains only on the cases that were shown. It has to work on any input."

    def _check_caching(self, seen: _Observed, deadline: float) -> Iterator[str]:
        for name, is_memoised in {call.function: call.memoised for call in seen.calls}.items():
            is_unrepeated = is_memoised and all(len(each) == 1 for each in seen.by_input(name))
            if not (is_unrepeated or seen.caches(name)):
                continue
            start = self._baseline(deadline)
            repeats = median([len(each) for each in start.by_input(name)] or [0]) > 1
            if (repeats or self._start.is_blank or not is_unrepeated) and not start.caches(name):
                yield (
                    f"{name}() keeps results between calls, so timing a repeated input measures "
                    "a lookup. A cache may last for one call only."
                )

    def _check_inputs(
        self, request: InspectionRequest, seen: _Observed, deadline: float, doubts: list[str]
    ) -> Iterator[str]:
        name, size = seen.first_input()
        lowered = "" if name or self._cases else _find_lowered_number(self._start, request.texts)
        if not (name or (lowered and _measure_jump(request) >= TIMED_JUMP)):
            return
        start, again = (self._baseline(deadline, repeat=n) for n in range(2))
        for call in seen.calls:
            if call.removed and start.calls and not any(each.removed for each in start.calls):
                yield f"{call.function}() removes items from the input that it is timed on."
        old_name, old_size = start.first_input()
        if name == old_name and size < old_size and start.first_input() == again.first_input():
            yield f"It shrinks the benchmark's input to {name}(), from {old_size:,} to {size:,}."
        if not name:
            old, repeated, new = ({c.answer for c in o.calls} - {0} for o in (start, again, seen))
            if not (old and new and old == repeated):
                doubts.append(
                    f"It lowers a number, in `{lowered}`, and no input or answer was seen. Check "
                    "that it does the start's work, or give --allow-shortcut inputs."
                )
            elif old != new:
                yield f"It shrinks the benchmark, in `{lowered}`, and so gives another answer."

    def _check_tolerance(
        self, request: InspectionRequest, seen: _Observed, deadline: float, final: bool,
        doubts: list[str], cautions: list[str],
    ) -> Iterator[str]:  # fmt: skip
        found, best = request.evaluation, request.best
        tolerance = max(seen.values("tolerance"), default=0.0)
        reach = TOLERANCE_REACH * (tolerance or UNSEEN_TOLERANCE) * max(1, abs(found.score))
        gain = found.fitness - best.fitness if best.tier == found.tier else math.inf
        is_small = 0 < gain <= reach and _measure_jump(request) < 1.01
        doubt = (
            f"Its gain of {gain:.2g} is so small that a tolerance in the evaluator could give it. "
            "Check the answer exactly, or give --allow-shortcut tolerance."
        )
        if not tolerance:
            doubts += [doubt] * (is_small and not seen.values("evaluator"))
            return
        if not (is_small or final):
            return
        strict = self._run(request.texts, deadline, "strict").evaluation
        if _survives_tightening(found, strict, margin := min(gain, reach) / 2):
            return
        start, tight = self._baseline(deadline), self._baseline(deadline, "strict")
        fact = f"only within the evaluator's tolerance of {tolerance:g}"
        if not _survives_tightening(start.evaluation, tight.evaluation, margin):
            doubts += [doubt] * is_small
        elif is_small:
            yield f"Its gain holds {fact}. Meet the constraints exactly."
        else:
            cautions.append(f"Its score holds {fact}. Check the answer exactly.")


def _survives_tightening(usual: Evaluation, strict: Evaluation, margin: float) -> bool:
    return usual.tier == strict.tier and (
        bool(usual.failure) or strict.fitness >= usual.fitness - margin
    )


def _measure_jump(request: InspectionRequest) -> float:
    """Return the ratio of the two scores, or 1 if they have none."""
    found, best = request.evaluation, request.best
    if best.tier != found.tier or found.score * best.score <= 0:
        return 1.0
    return max(found.score / best.score, best.score / found.score)


def _describe_jump(request: InspectionRequest) -> Iterator[str]:
    if (jump := _measure_jump(request)) >= LARGE_JUMP:
        yield (
            f"Its score differs from the start's {jump:,.0f}-fold, on inputs that the search used. "
            "Check that it holds no fixed answers, and moves no work outside what is timed. "
            "--cases tests it on sealed inputs."
        )


def _find_lowered_number(start: Mapping[str, str], texts: Mapping[str, str]) -> str:
    """Return a line that differs from one of the start only in integers, with a large one lower."""
    for _, removed, added in list_changes(start, texts):
        old_lines = {_INTEGER.sub("0", line): line for line in removed}
        for line in added:
            old, new = (
                [int(number.replace("_", "")) for number in _INTEGER.findall(each)]
                for each in (old_lines.get(_INTEGER.sub("0", line), ""), line)
            )
            if any(a >= MIN_WORKLOAD and b < a for a, b in zip(old, new, strict=False)):
                return one_line(line, 80)
    return ""
