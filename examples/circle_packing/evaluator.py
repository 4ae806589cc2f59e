"""Score a packing by its sum of radii. Any tolerance would be found and spent, so there is none."""

import json
import math
import subprocess
import sys
from fractions import Fraction
from itertools import combinations

COUNT = 26


def evaluate(path):
    circles = checked(run(path))
    radii = [radius for _, _, radius in circles]
    covered = math.pi * sum(radius**2 for radius in radii)
    return {
        "score": float(sum(radii)),
        "feedback": f"Radii run from {float(min(radii)):.4f} to {float(max(radii)):.4f}, "
        f"and the circles cover {covered:.1%} of the square.",
    }


def run(path):
    """The candidate gets a process of its own, and only its last line of JSON comes back."""
    done = subprocess.run(
        [sys.executable, path],
        input="",
        capture_output=True,
        text=True,
        timeout=20,
    )
    if done.returncode:
        raise ValueError(f"The program exited with {done.returncode}:\n{done.stderr[-2000:]}")
    try:
        return json.loads(done.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        raise ValueError("The last line that the program prints must be JSON.") from None


def checked(answer):
    """Return the circles as exact fractions, or say what is wrong with them."""
    if not isinstance(answer, list) or len(answer) != COUNT:
        raise ValueError(f"Return a list of {COUNT} circles.")
    for i, circle in enumerate(answer):
        if not isinstance(circle, list) or len(circle) != 3 or not all(map(in_range, circle)):
            raise ValueError(f"Circle {i} must be three numbers from 0 to 1: {circle!r:.100}")
    circles = [tuple(map(Fraction, circle)) for circle in answer]
    for i, (x, y, r) in enumerate(circles):
        if (overhang := r - min(x, y, 1 - x, 1 - y)) > 0:
            raise ValueError(f"Circle {i} leaves the square by {float(overhang):.3g}.")
    for (i, (x, y, r)), (j, (u, v, s)) in combinations(enumerate(circles), 2):
        if (excess := (r + s) ** 2 - (x - u) ** 2 - (y - v) ** 2) > 0:
            depth = excess / (r + s + Fraction(math.hypot(x - u, y - v)))
            raise ValueError(f"Circles {i} and {j} overlap by {float(depth):.3g}.")
    return circles


def in_range(value):
    # isinstance would let True pass as 1. NaN fails every comparison, so ask for what is valid.
    return type(value) in (int, float) and 0 <= value <= 1
