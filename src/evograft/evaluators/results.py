"""Parses what an evaluator returned or printed into an `Evaluation`."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from evograft.core.errors import Rejected
from evograft.core.evaluation import (
    DEFAULT_OBJECTIVES,
    DEFAULT_THRESHOLDS,
    MEAN_OBJECTIVE,
    Direction,
    Evaluation,
)
from evograft.core.secrets import redact_bytes
from evograft.core.text import one_line, truncate
from evograft.evaluators.job import BYTES

MAX_METRIC_VALUE = 1e150  # past this, a variance overflows
MAX_METRICS = 1_000
KEPT_CHARS = 20_000  # of feedback and of an error
MAX_FALSE_STARTS = 1_000  # each costs a pass over the output
_OBJECT = re.compile(r'\{\s*"')
_SPECIAL = {
    "private": dict,
    "artifacts": dict,
    "objectives": dict,
    "feedback": str,
}


@dataclass(frozen=True)
class MetricsConfig:
    """How an evaluator's answers are read.

    Where neither the user nor the evaluator names `objectives`, the first of `conventional` that is
    there is maximised, or else the mean of the metrics that are not `features`. Only with
    `averages` may a run rest on such a mean. A stage follows one whose score reaches its
    threshold. `retries` are for an evaluator that raises.
    """

    objectives: Mapping[str, Direction] = field(default_factory=dict)
    private: Sequence[str] = ()
    thresholds: Sequence[float] = DEFAULT_THRESHOLDS
    cascade: bool = True
    retries: int = 0
    conventional: Sequence[str] = DEFAULT_OBJECTIVES
    features: Sequence[str] = ()
    artifacts: bool = True
    averages: bool = False


@dataclass
class CascadeResults:
    """What the stages of one evaluation have said so far. Later values win."""

    contract: MetricsConfig
    cascading: bool
    stages: int = 0
    values: dict[str, Any] = field(default_factory=dict)
    artifacts: dict[str, Any] = field(default_factory=dict)
    private: list[str] = field(default_factory=list)
    feedback: list[str] = field(default_factory=list)
    declared: dict[str, Any] = field(default_factory=dict)

    def add(self, answer: Any) -> None:
        if isinstance(answer, int | float):
            answer = {self.contract.conventional[-1]: answer + 0}
        if not isinstance(answer, dict):
            raise Rejected(
                "no_score", f"The evaluator gave {answer!r:.60}, not a number or a dict of metrics."
            )
        if isinstance(answer.get("metrics"), dict):
            answer = answer.pop("metrics") | answer
        special = {k: answer.pop(k) for k, t in _SPECIAL.items() if isinstance(answer.get(k), t)}
        values = answer | special.get("private", {})
        self.artifacts |= special.get("artifacts", {})
        self.feedback.append(special.get("feedback", ""))
        self.private += special.get("private", ["private"] * ("private" in values))
        # OpenEvolve's evaluators pair `error` with the `combined_score` that they want it to get.
        error = values.get("error")
        if error and isinstance(error, str) and DEFAULT_OBJECTIVES[0] not in values:
            raise Rejected("failed", error)
        if len(self.values) + len(values) > MAX_METRICS:
            raise Rejected("no_score", f"The evaluator gave more than {MAX_METRICS:,} metrics.")
        self.declared = special.get("objectives") or self.declared
        if self.cascading:
            values = {k: float(v) if isinstance(v, bool) else v for k, v in values.items()}
            if "error" not in self._named() and not isinstance(error, str):
                values.pop("error", None)
        self.values |= values
        self.stages += 1

    def scored(self, last: bool) -> Evaluation:
        """Before the `last` stage, an objective may be yet to come."""
        named, metrics = self._named(), self._numbers()
        if not {*map(str, named.values())} <= {"max", "min"}:
            raise Rejected("no_score", f'An objective must be "max" or "min", not as in {named}.')
        objectives = named
        if not named or not (last or named.keys() <= self.values.keys()):
            usual = [name for name in self.contract.conventional if name in self.values]
            objectives = {usual[0] if usual else MEAN_OBJECTIVE: "max"}
        if MEAN_OBJECTIVE in objectives and metrics:
            shown = {k: v for k, v in metrics.items() if k not in self._private()} or metrics
            counted = [v for k, v in shown.items() if k not in self.contract.features]
            metrics[MEAN_OBJECTIVE] = fmean(counted or shown.values())
        for name in objectives:
            if name not in metrics:
                raise Rejected("no_score", self._lacking(name))
        return self._evaluation(
            metrics, objectives=objectives, stages=self.stages, partial=not last
        )

    def failed(self, fault: Rejected) -> Evaluation:
        return self._evaluation({}, failure=fault.reason, error=truncate(fault.detail, KEPT_CHARS))

    def _named(self) -> Mapping[str, Any]:
        return self.contract.objectives or self.declared

    def _private(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.contract.private, *self.private]))

    def _numbers(self) -> dict[str, float]:
        return {
            name: float(value)
            for name, value in self.values.items()
            if isinstance(value, int | float) and abs(value) < MAX_METRIC_VALUE
            if not isinstance(value, bool) or name in (*self._named(), *self.contract.conventional)
        }

    def _lacking(self, name: str) -> str:
        if name in self.values:
            return f"The metric {name} is {self.values[name]!r:.60}, not a finite number."
        given = one_line(", ".join(k for k in self.values if k not in self._private()), 300)
        wanted = "finite number" if name == MEAN_OBJECTIVE else f"metric {name!r}"
        return f"The evaluator gave no {wanted}. It gave: {given or 'nothing'}."

    def _evaluation(self, metrics: dict[str, float], **facts: Any) -> Evaluation:
        artifacts = self.artifacts if self.contract.artifacts else {}
        blobs = {k: _bytes(v) for k, v in artifacts.items() if isinstance(v, dict) and BYTES in v}
        return Evaluation(
            metrics,
            feedback=truncate("\n".join(filter(None, self.feedback)), KEPT_CHARS),
            private=self._private(),
            remarks={
                name: value if isinstance(value, bool) else truncate(_text(value), KEPT_CHARS)
                for name, value in self.values.items()
                if name not in metrics and value is not None
            },
            texts={name: _text(value) for name, value in artifacts.items() if name not in blobs},
            blobs=blobs,
            **facts,
        )


def parse_printed_result(output: str) -> Any:
    """The one JSON object in a command's output. A second one may be a candidate's forgery."""
    found: list[Any] = []
    position = false_starts = 0
    while len(found) < 2 and (start := _OBJECT.search(output, position)):
        try:
            value, position = json.JSONDecoder().raw_decode(output, start.start())
            found.append(value)
        except (ValueError, RecursionError):
            position, false_starts = start.end(), false_starts + 1
            if false_starts > MAX_FALSE_STARTS:
                raise Rejected("no_score", "The command printed too much broken JSON.") from None
    if len(found) > 1:
        raise Rejected(
            "no_score", "The command printed more than one JSON object, so none is believed."
        )
    if not found:
        raise Rejected(
            "no_score",
            f'The command printed no JSON object such as {{"score": 1}}, but {one_line(output)!r}.',
        )
    return found[0]


def _text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="replace").decode()


def _bytes(value: Mapping[str, Any]) -> bytes:
    return redact_bytes(base64.b64decode(value[BYTES]))
