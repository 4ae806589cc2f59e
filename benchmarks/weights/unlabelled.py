"""Self-training on CLINC's domains with no labels, beside the start's own likeliest label.

python -m benchmarks.weights.unlabelled DATA [--seeds 0 1 2]
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

from benchmarks.weights import clinc
from evograft import LLMAgent, Task, evolve
from evograft.methods.weights.self_training import LabelLikelihoodModel, select_confident

LABELS = [*clinc.DOMAINS.values()]


def by_likelihood(given):
    """The start, made to choose a label: as it is, and with each label's prior divided out."""
    likelihood, tasks = LabelLikelihoodModel(given["agent"].model, LABELS), given["held_out"]
    chats = [LLMAgent.messages(given["strategy"].initial(), task) for task in tasks]
    with ThreadPoolExecutor(32) as pool:
        rows = [*map(json.loads, pool.map(likelihood.answer, chats))]
    plain = [(number, row.index(max(row))) for number, row in enumerate(rows)]
    sides = plain, select_confident(rows, keep=len(LABELS))
    scores = (fmean(LABELS[label] == tasks[n].gold for n, label in side) for side in sides)
    return " | ".join(f"{score:.2f}" for score in scores)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    print("| Seed | Start | Result | Gain | Calls | Minutes | Likeliest | Corrected |")
    for seed in options.seeds:
        given = clinc.arguments(options.data, clinc.by_domain(options.data), seed, training=128)
        given["tasks"] = [Task(task.prompt) for task in given["tasks"]]
        result = evolve(**given, method="self-training", settings={"labels": LABELS})
        print(f"| {seed} | {clinc.figures(result)} | {by_likelihood(given)} |", flush=True)


if __name__ == "__main__":
    main()
