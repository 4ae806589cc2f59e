"""A program's cases: reads and splits them, averages their scores and compares sealed ones."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from evograft.core.artifact import digest
from evograft.core.errors import InputError
from evograft.core.evaluation import Evaluation, SealedTestResult, average_evaluations
from evograft.core.secrets import redact
from evograft.core.stats import GainEstimate, paired_gain
from evograft.core.text import format_count, one_line
from evograft.dataloader import read_rows
from evograft.evaluators.program import refuse_secret

MIN_CASES, MAX_CASES = 12, 100_000  # six sealed cases are the fewest that can show a gain
SHOWN_CASES, SHOWN_CHARS = 5, 350
MEMORISED_CHANCE = 0.01
_HELD_BACK = "It failed on a case that is not shown. It has to work on any input of this kind."


@dataclass(frozen=True)
class CaseSplit:
    """Cases as JSON. The search scores `shown` and `held_back`, but prompts quote only `shown`."""

    shown: Sequence[str]
    held_back: Sequence[str]
    sealed_cases: Sequence[str]
    duplicates: int = 0
    outputs: Sequence[str] = ()

    @property
    def unsealed(self) -> list[str]:
        return [*self.shown, *self.held_back]

    @property
    def sealed(self) -> tuple[int, str]:
        return len(self.sealed_cases), "case"

    @property
    def identity(self) -> str:
        return digest([self.unsealed, self.sealed_cases])

    def describe(self) -> str:
        duplicates = format_count(self.duplicates, "duplicate")
        dropped = f" Left out: {duplicates}." if self.duplicates else ""
        return (
            f"{len(self.unsealed):,} cases score the search, and the model may see "
            f"{len(self.shown):,} of them. {len(self.sealed_cases):,} more are sealed.{dropped}"
        )

    def combine(
        self, evaluations: Iterable[Evaluation], sealed: bool, is_start: bool
    ) -> Evaluation:
        """Average the cases' evaluations, given in order. Stop at the first that failed.

        If the start fails, its case is quoted even if it is held back, for the user to fix it.
        """
        found: list[Evaluation] = []
        for each in evaluations:
            if each.failure:
                return each if sealed else self._describe_failure(each, len(found), is_start)
            found.append(each)
        mean = average_evaluations(found)
        if any((each.tier, each.objectives) != (mean.tier, mean.objectives) for each in found):
            error = "The evaluator has to give the same objectives for every case."
            return Evaluation(failure="no_score", error=error)
        private = tuple(dict.fromkeys(name for each in found for name in each.private))
        mean = Evaluation(mean.metrics, mean.objectives, mean.stages, private=private)
        mean = replace(mean, warnings=found[0].warnings, setup_error=found[0].setup_error)
        feedback = "" if sealed else self._describe_worst(found, mean)
        return replace(mean, feedback=feedback, case_scores=tuple(each.score for each in found))

    def _describe_failure(self, failed: Evaluation, index: int, is_start: bool) -> Evaluation:
        if index >= len(self.shown) and not is_start:
            return Evaluation(failure=failed.failure, error=_HELD_BACK)
        case = one_line(self.unsealed[index], SHOWN_CHARS)
        return replace(failed, error=f"On the case {case}:\n{failed.error}")

    def _describe_worst(self, found: Sequence[Evaluation], mean: Evaluation) -> str:
        lines = [f"Metrics are means over {len(found):,} cases. Among the worst:"]
        pairs = sorted(zip(self.shown, found, strict=False), key=lambda pair: pair[1].fitness)
        for case, each in pairs[:SHOWN_CASES]:
            each = replace(each, private=mean.private)
            texts = {**each.remarks, **each.texts}
            public = (f"{name}: {text}" for name, text in texts.items() if name not in each.private)
            said = " ".join([each.format_public_metrics(), each.feedback, *public])
            lines.append(f"- {one_line(case, SHOWN_CHARS)} -> {one_line(said, SHOWN_CHARS)}")
        return "\n".join(lines)

    def is_memorised(self, start: Evaluation, found: Evaluation) -> bool:
        """Whether all large gains are on cases that prompts may quote, more than by chance."""
        pairs = zip(start.case_scores, found.case_scores, strict=False)
        gains = [found.sign * (new - old) for old, new in pairs]
        floor = max([0.0, *gains]) / 4
        large = [index for index, gain in enumerate(gains) if gain > floor]
        if not large or large[-1] >= len(self.shown):
            return False
        chance = math.prod((len(self.shown) - n) / (len(gains) - n) for n in range(len(large)))
        return chance < MEMORISED_CHANCE

    def conclude(
        self, start: Evaluation | None, result: Evaluation, trials: Sequence[Evaluation]
    ) -> SealedTestResult:
        """Compare case by case. An unseen case may lose as much as any seen one has changed."""
        if start is None or start.objectives != result.objectives:
            return SealedTestResult()
        changes = [
            new - old for old, new in zip(start.case_scores, result.case_scores, strict=True)
        ]
        unit = max(map(abs, changes))
        _, low, high = (unit * each for each in paired_gain([[c / (unit or 1)] for c in changes]))
        gain = GainEstimate(fmean(changes), *sorted([result.sign * low, result.sign * high]))
        better = sum(result.sign * change > 0 for change in changes)
        worse = sum(result.sign * change < 0 for change in changes)
        counts = f"{better:,} better, {worse:,} worse, {len(changes) - better - worse:,} the same"
        return SealedTestResult(gain.verdict, (low, high), notes=[f"Sealed cases: {counts}."])


def split_cases(cases: Any, seed: int) -> CaseSplit:
    """Split a file's rows, or a list, by their content, so that their order does not matter."""
    if isinstance(cases, Mapping) or not isinstance(cases, Iterable | os.PathLike):
        raise InputError(f"cases must be a file or a list, not {cases!r:.60}.")
    rows = read_rows(cases) if isinstance(cases, str | os.PathLike) else [*cases]
    try:
        unique = {
            json.dumps(row, sort_keys=True): json.dumps(row, ensure_ascii=False) for row in rows
        }
    except (TypeError, ValueError) as error:
        raise InputError(f"Each case is sent to the sandbox as JSON, but: {error}.") from None
    if not MIN_CASES <= len(unique) <= MAX_CASES:
        raise InputError(
            f"There are {len(unique):,} different cases. Give from {MIN_CASES}, which leaves "
            f"enough to seal, to {MAX_CASES:,}."
        )
    refuse_secret(any(redact(case) != case for case in unique.values()), "A case")
    order = [unique[key] for key in sorted(unique, key=lambda key: digest([seed, key]))]
    sealed = max(min(len(order) // 2, 15), len(order) // 3)
    hidden = sealed + (len(order) - sealed) // 2
    return CaseSplit(order[hidden:], order[sealed:hidden], order[:sealed], len(rows) - len(order))
