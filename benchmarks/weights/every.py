"""Each learner once on a real small model, for a few updates.

python -m benchmarks.weights.every DATA [--methods ttrl spin]
"""

import argparse
from pathlib import Path
from random import Random

from benchmarks.weights import clinc
from evograft import LLMAgent, SingleSlot, Task, ToolAgent, evolve, local_model, scorer
from evograft.environments.shop import Shop

SETTINGS = {
    "supervised": {"updates": 1, "validation": 20},
    "ttrl": {"updates": 8},
    "spin": {"updates": 2, "batch": 32, "validation": 20},
    "ttt": {"neighbours": 4, "epochs": 1, "embedder": "none"},
    "sia": {"validation": 20, "round": 180, "learner": "grpo"},
    "r-zero": {"updates": 4, "validation": 10},
    "agent0": {"updates": 4, "validation": 10},
    "absolute-zero": {"updates": 2, "validation": 10},
    "early-experience": {"updates": 1, "batch": 6, "step_batch": 2, "validation": 8},
    "agentevolver": {"updates": 1, "explorations": 4, "pool_tasks": 1, "embedder": "none"}
    | {"batch": 2, "validation": 8},
}


def sums():
    random = Random(0)
    pairs = [random.sample(range(11, 100), 2) for _ in range(100)]
    return [Task(f"What is {a} + {b}?", a + b) for a, b in pairs]


def problem(method, data):
    model = local_model(clinc.MODEL, max_tokens=40)
    if method in ("early-experience", "agentevolver"):
        agent = ToolAgent(model, "shop", max_steps=3)
        return {"tasks": Shop().tasks(), "agent": agent, "held_out_frac": 0.17}
    if method in ("r-zero", "agent0", "absolute-zero"):
        agent = ToolAgent(model, max_steps=2) if method == "agent0" else LLMAgent(model)
        start = SingleSlot("Answer the question.")
        return {"tasks": sums(), "reward": scorer("number"), "agent": agent, "strategy": start}
    intents = {each: each for each in clinc.INTENTS}
    given = clinc.arguments(data, intents, 0, sealed=20 if method == "ttt" else 60)
    return given | ({"max_calls": 700} if method == "sia" else {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--methods", nargs="+", choices=SETTINGS, default=[*SETTINGS])
    options = parser.parse_args()
    print("| Method | Sealed | Start | Result | Gain | Calls | Minutes | Updates |")
    for method in options.methods:
        given = {"n_workers": 16, "max_calls": 3_000} | problem(method, options.data)
        result = evolve(**given, method=method, settings=SETTINGS[method])
        row = f"{result.sealed_tasks} | {clinc.figures(result)} | {result.outcomes()}"
        print(f"| `{method}` | {row} |", flush=True)


if __name__ == "__main__":
    main()
