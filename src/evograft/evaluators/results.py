"""Parses what an evaluator returned or printed into an `Evaluation`."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from evograft.core.errors import Rejected, RunStopped
from evograft.core.evaluation import (
    DEFAULT_OBJECTIVES,
    DEFAULT_THRESHOLDS,
    MEAN_OBJECTIVE,
    Direction,
    Evaluation,
)
from evograft.core.secrets import redact_bytes
from evograft.core.text import as_text, one_line, replace_surrogates, truncate
from evograft.evaluators.job import BYTES
from evograft.sandbox.pool import SandboxResult

MAX_METRIC_VALUE = 1e150  # past this, a variance overflows
MAX_METRICS = 1_000
KEPT_CHARS = 20_000  # of feedback and of an error
ERROR_CHARS = 4_000  # of a traceback or of standard error
MAX_FALSE_STARTS = 1_000  # broken JSON objects, each of which costs a pass over the output
_OBJECT = re.compile(r'\{\s*"')
_SPECIAL_KEYS = {"private": dict, "artifacts": dict, "objectives": dict, "feedback": str}


@dataclass(frozen=True)
class MetricsConfig:
    """Says how an evaluator's answers are scored.

    If neither the user nor the evaluator names `objectives`, the first metric of `conventional`
    that is present is maximised, or else the mean of the metrics that are not `features`. A run may
    optimise such a mean only with `averages`. The next stage of a cascade runs if the score reaches
    its entry in `thresholds`. An evaluator that raises is called up to `retries` more times.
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
    """Collects the answers of the stages of one evaluation. A later value replaces an earlier."""

    config: MetricsConfig
    cascading: bool
    stages: int = 0
    values: dict[str, Any] = field(default_factory=dict)
    artifacts: dict[str, Any] = field(default_factory=dict)
    private: list[str] = field(default_factory=list)
    feedback: list[str] = field(default_factory=list)
    declared: dict[str, Any] = field(default_factory=dict)

    def add(self, answer: Any) -> None:
        if isinstance(answer, int | float):
            answer = {self.config.conventional[-1]: answer + 0}
        if not isinstance(answer, dict):
            raise Rejected(
                "no_score", f"The evaluator gave {answer!r:.60}, not a number or a dict of metrics."
            )
        if isinstance(answer.get("metrics"), dict):
            answer = answer.pop("metrics") | answer
        special = {
            k: answer.pop(k) for k, t in _SPECIAL_KEYS.items() if isinstance(answer.get(k), t)
        }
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
            if "error" not in self._objectives() and not isinstance(error, str):
                values.pop("error", None)
        self.values |= values
        self.stages += 1

    def to_evaluation(self, last: bool) -> Evaluation:
        """Return the evaluation so far. Before the `last` stage, an objective may be missing."""
        named, metrics = self._objectives(), self._numeric_metrics()
        if not {*map(str, named.values())} <= {"max", "min"}:
            raise Rejected("no_score", f'An objective must be "max" or "min", not as in {named}.')
        objectives = named
        if not named or not (last or named.keys() <= self.values.keys()):
            defaults = [name for name in self.config.conventional if name in self.values]
            objectives = {defaults[0] if defaults else MEAN_OBJECTIVE: "max"}
        if MEAN_OBJECTIVE in objectives and metrics:
            shown = {k: v for k, v in metrics.items() if k not in self._private_names()} or metrics
            counted = [v for k, v in shown.items() if k not in self.config.features]
            metrics[MEAN_OBJECTIVE] = fmean(counted or shown.values())
        for name in objectives:
            if name not in metrics:
                raise Rejected("no_score", self._describe_missing(name))
        return self._build_evaluation(
            metrics, objectives=objectives, stages=self.stages, partial=not last
        )

    def to_failure(self, rejection: Rejected) -> Evaluation:
        return self._build_evaluation(
            {}, failure=rejection.reason, error=truncate(rejection.detail, KEPT_CHARS)
        )

    def _objectives(self) -> Mapping[str, Any]:
        return self.config.objectives or self.declared

    def _private_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.config.private, *self.private]))

    def _numeric_metrics(self) -> dict[str, float]:
        return {
            name: float(value)
            for name, value in self.values.items()
            if isinstance(value, int | float) and abs(value) < MAX_METRIC_VALUE
            if not isinstance(value, bool)
            or name in (*self._objectives(), *self.config.conventional)
        }

    def _describe_missing(self, name: str) -> str:
        if name in self.values:
            return f"The metric {name} is {self.values[name]!r:.60}, not a finite number."
        given = one_line(", ".join(k for k in self.values if k not in self._private_names()), 300)
        wanted = "finite number" if name == MEAN_OBJECTIVE else f"metric {name!r}"
        return f"The evaluator gave no {wanted}. It gave: {given or 'nothing'}."

    def _build_evaluation(self, metrics: dict[str, float], **fields: Any) -> Evaluation:
        artifacts = self.artifacts if self.config.artifacts else {}
        blobs = {
            name: redact_bytes(base64.b64decode(value[BYTES]))
            for name, value in artifacts.items()
            if isinstance(value, dict) and BYTES in value
        }
        return Evaluation(
            metrics,
            feedback=truncate("\n".join(filter(None, self.feedback)), KEPT_CHARS),
            private=self._private_names(),
            remarks={
                name: value if isinstance(value, bool) else truncate(_to_text(value), KEPT_CHARS)
                for name, value in self.values.items()
                if name not in metrics and value is not None
            },
            texts={name: _to_text(value) for name, value in artifacts.items() if name not in blobs},
            blobs=blobs,
            **fields,
        )


@contextmanager
def stop_if_not_staged(subject: str) -> Iterator[None]:
    """Stop the run on an `OSError`, such as a full disk, which is no fault of the candidate."""
    try:
        yield
    except OSError as error:
        raise RunStopped(f"{subject} could not be staged: {error}.") from error


def require_finished(result: SandboxResult) -> SandboxResult:
    """Return `result`, or raise `Rejected` if the job crashed or passed a limit of the sandbox."""
    if result.failure == "crashed":
        raise Rejected("crashed", result.error_text(ERROR_CHARS))
    if result.failure:
        raise Rejected(result.failure, result.why)
    return result


@contextmanager
def read_job_reply(result: SandboxResult, subject: str, scratch: Path) -> Iterator[dict[str, Any]]:
    """Yield the reply of `job.run_job`, or raise `Rejected` if the job failed.

    A candidate can forge the reply, so a wrong shape that the `with` block meets is a crash too.
    `subject` names, for that message, who should have answered. Tracebacks omit `scratch`.
    """
    try:
        reply = json.loads(require_finished(result).reply)
        if "raised" in reply:
            raise Rejected(
                "failed", truncate(reply["raised"].replace(f"{scratch}/", ""), ERROR_CHARS)
            )
        yield reply
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise Rejected("crashed", f"It exited before {subject} had answered.") from None


def parse_printed_result(output: str) -> Any:
    """Return the only JSON object in a command's output. Refuse two: one may be forged."""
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


def _to_text(value: Any) -> str:
    return replace_surrogates(as_text(value))
