"""Scores a program by its worst error. It runs in the sandbox."""

import math
import runpy
from typing import Any


def evaluate(path: str) -> dict[str, Any]:
    sine = runpy.run_path(path)["sine"]
    worst = max(abs(sine(step / 20) - math.sin(step / 20)) for step in range(31))
    return {"worst_error": worst, "objectives": {"worst_error": "min"}}
