"""How the start of each example scores, and how long that takes. It runs outside the sandbox."""

import runpy
import time
from pathlib import Path
from statistics import fmean, stdev

from benchmarks.quality import header, row

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
CALLS = 30


def main():
    header("Folder", "Metrics: mean and standard deviation", "Seconds")
    for evaluator in sorted(EXAMPLES.glob("*/evaluator.py")):
        (start,) = evaluator.parent.glob("program.*")
        defined, began = runpy.run_path(str(evaluator)), time.monotonic()
        evaluate = defined.get("evaluate") or defined["evaluate_stage2"]
        found = [evaluate(str(start)) for _ in range(CALLS)]
        seconds = (time.monotonic() - began) / CALLS
        columns = {name: [each[name] for each in found] for name in found[0]}
        metrics = [
            f"{name} {fmean(values):.4f} ± {stdev(values):.4f}"
            for name, values in columns.items()
            if isinstance(values[0], int | float)
        ]
        row(evaluator.parent.name, ", ".join(metrics), f"{seconds:.2f}")


if __name__ == "__main__":
    main()
