"""What a run hands back."""

from __future__ import annotations

import html
import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from evograft.core.artifact import INSTRUCTIONS, Artifact
from evograft.core.errors import EvograftError, InputError
from evograft.core.evaluation import Evaluation
from evograft.core.layout import Layout
from evograft.core.merge import unified
from evograft.core.paths import user_path
from evograft.core.stats import Verdict
from evograft.core.steps import Decision
from evograft.core.text import trimmed
from evograft.engine.balance import LabelScore
from evograft.engine.labels import SuspectLabel
from evograft.engine.wording import harmless, summary
from evograft.ledger.calls import Usage
from evograft.ledger.weights import Weights, copy_adapter

NOTEBOOK_CHARS = 10_000  # of any one text
PARTS = "agent.json"  # beside an adapter, a result that is neither one text nor a folder


def as_json(rendered: Any) -> str:
    return json.dumps(rendered, indent=2, ensure_ascii=False) + "\n"


def write_with_adapter(rendered: Any, adapter: Path, target: Path) -> None:
    """A PEFT folder, which also holds the instructions that the adapter was trained under."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} is not an empty folder. Name a new one for the adapter.")
    try:
        target.mkdir(parents=True, exist_ok=True)
        if hasattr(rendered, "write_to"):
            rendered.write_to(target)
        elif isinstance(rendered, str):
            (target / INSTRUCTIONS).write_text(rendered, encoding="utf-8", newline="")
        else:
            (target / PARTS).write_text(as_json(rendered), encoding="utf-8")
        copy_adapter(adapter, target)
    except OSError as error:
        where = error.filename or target
        raise EvograftError(f"The adapter was not written. {where}: {error.strerror}.") from error


def count_outcomes(history: Iterable[Decision]) -> dict[str, int]:
    fates = {decision.edit: decision.reason for decision in history if decision.edit is not None}
    return dict(Counter(fates.values()).most_common())


@dataclass(frozen=True)
class Candidate:
    """A program on the Pareto front. `number` is that of its proposal in the history."""

    number: int
    rendered: Any
    metrics: Mapping[str, float]


@dataclass(frozen=True)
class Result:
    """`baseline_reward` and `final_reward` are means over the same `sealed_tasks` sealed tasks.

    `gain_interval` is the 95% interval of their difference. All three are None if no sealed task
    could be measured. `notes` holds what a reader of these figures should know. `forgetting`
    is, for each earlier run that a learner went on from, its best score less its present one.
    With no gold, `measure` is "agreement": the rewards are how often two samples agree.

    `request_tokens` is the mean input tokens of a request with the start and with the result, on
    the sealed tasks, or None if the calls are unmetered. `quoted_rows` counts the rows whose whole
    input the result holds and the start did not. `suspect_labels` are the rows whose gold the
    reflector believes to be wrong.

    With skewed labels, the rewards are means over the labels, which `label_scores` lists.
    `earlier_runs` counts the project's other runs that were scored on any of the sealed tasks.
    `no_verdict` says why the tasks that were measured could not have shown any gain.

    For a program, the rewards are the first objective in its own units, and the fields from
    `baseline` on are set: `baseline` and `final` are the means of the `fresh_evaluations` or, if
    the evaluator has a `sealed_part`, the scores on that. `files` are in `run_dir`.
    """

    rendered: Any
    baseline_reward: float | None
    final_reward: float | None
    gain_interval: tuple[float, float] | None
    verdict: Verdict
    sealed_tasks: int
    usage: Usage
    stop_reason: str
    notes: tuple[str, ...]
    run_dir: Path
    start: Artifact = field(repr=False)
    artifact: Artifact = field(repr=False)
    history: tuple[Decision, ...] = field(repr=False)
    baseline: Evaluation | None = field(default=None, repr=False)
    final: Evaluation | None = field(default=None, repr=False)
    fresh_evaluations: int = field(default=0, repr=False)
    pareto_front: tuple[Candidate, ...] = field(default=(), repr=False)
    iterations: int | None = field(default=None, repr=False)
    sandbox: str | None = field(default=None, repr=False)
    sealed_part: str | None = field(default=None, repr=False)
    highlights: Mapping[str, str] = field(default_factory=dict, repr=False)
    files: tuple[str, ...] = field(default=(), repr=False)
    measure: Literal["reward", "agreement"] = field(default="reward", repr=False)
    forgetting: Mapping[str, float] = field(default_factory=dict, repr=False)
    request_tokens: tuple[int, int] | None = field(default=None, repr=False)
    quoted_rows: int = field(default=0, repr=False)
    suspect_labels: tuple[SuspectLabel, ...] = field(default=(), repr=False)
    layout: Layout | None = field(default=None, repr=False)
    label_scores: tuple[LabelScore, ...] = field(default=(), repr=False)
    earlier_runs: int = field(default=0, repr=False)
    no_verdict: str | None = field(default=None, repr=False)

    @property
    def adapter(self) -> Path | None:
        """The PEFT folder of the weights that were learned, if any were."""
        return Weights(self.run_dir).of(self.artifact)

    @property
    def metrics(self) -> dict[str, float]:
        """All the result's metrics, private ones included."""
        return dict(self.final.metrics) if self.final else {}

    @property
    def artifacts(self) -> dict[str, str | bytes]:
        """What the evaluator attached to its last evaluation of the result."""
        return self.final.artifacts if self.final else {}

    def outcomes(self) -> dict[str, int]:
        """How many proposals met each fate, such as `committed` or `no_gain`."""
        return count_outcomes(self.history)

    def write_to(self, path: str | os.PathLike[str]) -> Path:
        """Write `rendered` to a file: a text as it is, a folder as one, and the rest as JSON.

        With an adapter, both go into one folder. A result that was measured as a chat of several
        turns is written as that chat, in JSON.
        """
        target = user_path(path)
        if self.adapter:
            write_with_adapter(self.rendered, self.adapter, target)
            return target
        shipped = self.layout.messages if self.layout and self.layout.has_turns else self.rendered
        if hasattr(shipped, "write_to"):
            shipped.write_to(target)
            return target
        target.parent.mkdir(parents=True, exist_ok=True)
        text = shipped if isinstance(shipped, str) else as_json(shipped)
        target.write_text(text, encoding="utf-8", newline="")
        return target

    def _repr_html_(self) -> str:
        """The summary and the diff, as a notebook shows them."""

        def shown(text: str) -> str:
            return html.escape(trimmed(harmless(text), NOTEBOOK_CHARS))

        # The classes keep a notebook from typesetting what lies between two dollar signs.
        opening, left = '<div class="tex2jax_ignore mathjax_ignore">', 'style="text-align:left"'
        rows = "".join(
            f"<tr><th {left}>{name}</th><td {left}>{shown(value)}</td></tr>"
            for name, value in [*summary(self), ("Run", str(self.run_dir))]
        )
        patch = shown(unified(self.start, self.artifact))
        diff = f'<pre style="white-space:pre-wrap">{patch}</pre>' if patch else ""
        return f"{opening}<table>{rows}</table>{diff}</div>"
