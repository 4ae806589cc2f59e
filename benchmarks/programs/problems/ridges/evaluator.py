"""Rugged and deceptive: the better a design can become, the worse it looks until it is tuned."""

from math import cos, dist, tau
from runpy import run_path
from statistics import fmean

PEAKS = {  # each design's highest score, and the settings that give it
    "flat": (0.5, (0.53, 0.47, 0.53)),
    "layered": (0.7, (0.32, 0.68, 0.68)),
    "interleaved": (0.85, (0.73, 0.73, 0.27)),
    "doubly_recursive": (1.0, (0.22, 0.22, 0.22)),
}


def evaluate(path):
    design, settings = run_path(path)["configure"]()
    height, peak = PEAKS[design]
    fit = 1 / (1 + (dist(settings, peak) / 0.35) ** 2)
    ripple = fmean(1 - cos(tau * (a - b) / 0.15) for a, b in zip(settings, peak, strict=True))
    return {"combined_score": height * fit * (1 - 0.1 * ripple), "ripple": ripple}
