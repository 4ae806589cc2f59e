"""Values as percentages of a chart's width or height, so that it fits any screen."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

MOST_TICKS = 5


@dataclass(frozen=True)
class Axis:
    """`form` places a tick's number in its label. A `whole` axis has no tick between integers."""

    low: float
    high: float
    form: str = "{}"
    whole: bool = False

    @classmethod
    def around(cls, values: Iterable[float]) -> Axis:
        low, high = min(found := [*values]), max(found)
        margin = max((high - low) / 12, abs(high) * 1e-12) if high > low else abs(high) / 10 or 1
        return cls(low - margin, high + margin)

    def at(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low or 1), 2)

    def holds(self, value: float) -> bool:
        return self.low <= value <= self.high

    def ticks(self) -> list[tuple[float, str]]:
        least = max((self.high - self.low) / MOST_TICKS, self.whole, 1e-300)
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * n for n in (1, 2, 5, 10) if power * n >= least * (1 - 1e-9))
        places = max(0, -math.floor(math.log10(step)))
        style = ".4g" if places > 8 or step > 1e6 else f",.{places}f"
        steps = range(math.ceil(self.low / step), math.floor(self.high / step + 1e-9) + 1)
        return [(self.at(n * step), self.form.format(f"{n * step:{style}}")) for n in steps]


@dataclass(frozen=True)
class Labelled(Axis):
    """With ticks of its own choosing, by their values."""

    labels: tuple[tuple[float, str], ...] = ()

    def ticks(self) -> list[tuple[float, str]]:
        inside = [(self.at(value), text) for value, text in self.labels if self.holds(value)]
        return inside[:: math.ceil(len(inside) / (MOST_TICKS + 2)) or 1]
