"""What an evaluator with a sealed part makes of that part."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from evograft.core.stats import Verdict


@dataclass(frozen=True)
class Conclusion:
    """`interval` is the 95% interval of the result's score less the start's, in its own units.

    `highlights` are lines for the summary, by a title of one word. `metrics` join the result's.
    """

    verdict: Verdict = "unclear"
    interval: tuple[float, float] | None = None
    highlights: Mapping[str, str] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    notes: Sequence[str] = ()
