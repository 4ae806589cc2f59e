"""Five learners on a real small model. `self_play` has the others.

python -m benchmarks.weights.every DATA [--methods ttrl spin]
"""

import argparse
from itertools import product
from pathlib import Path

from benchmarks.weights import clinc
from evograft import evolve

SETTINGS = {
    "supervised": {"updates": 1, "validation": 20},
    "ttrl": {"updates": 8},
    "spin": {"updates": 2, "batch": 32, "validation": 20},
    "ttt": {"neighbours": 4, "epochs": 1, "embedder": "none"},
    "sia": {"validation": 20, "round": 180, "learner": "grpo"},
}


def problem(method, data, seed):
    intents = {each: each for each in clinc.INTENTS}
    given = clinc.arguments(data, intents, seed, sealed=20 if method == "ttt" else 60)
    return given | ({"max_calls": 700} if method == "sia" else {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--methods", nargs="+", choices=SETTINGS, default=[*SETTINGS])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    options = parser.parse_args()
    print("| Method | Sealed | Start | Result | Gain | Calls | Minutes | Updates |")
    for method, seed in product(options.methods, options.seeds):
        given = {"n_workers": 16, "max_calls": 3_000} | problem(method, options.data, seed)
        result = evolve(**given, method=method, settings=SETTINGS[method])
        row = f"{result.sealed_tasks} | {clinc.figures(result)} | {result.outcomes()}"
        print(f"| `{method}` | {row} |", flush=True)


if __name__ == "__main__":
    main()
