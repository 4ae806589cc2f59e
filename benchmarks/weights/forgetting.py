"""A real model learns four intents, and then four others, with replay and without.

python -m benchmarks.weights.forgetting DATA [--seeds 0 1 2]
"""

import argparse
from pathlib import Path

from benchmarks.weights import clinc
from evograft import SingleSlot, evolve

LATER = "alarm", "calories", "translate", "traffic"


def learn(data, intents, seed, **settings):
    given = clinc.arguments(data, {each: each for each in intents}, seed, training=104, sealed=40)
    given["strategy"] = SingleSlot("Name the intent.")
    usual = {"updates": 1, "epochs": 1, "validation": 40, "step_batch": 4, "learning_rate": 1e-3}
    return evolve(**given, method="supervised", settings=usual | settings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    print("| Seed | A | Replay | B | Forgetting of A |")
    for seed in options.seeds:
        first = learn(options.data, clinc.INTENTS, seed)
        for replay in (0.0, 0.25):
            then = learn(options.data, LATER, seed, earlier=str(first.run_dir), replay=replay)
            (lost,) = then.forgetting.values()
            scores = f"{first.final_reward:.2f} | {replay} | {then.final_reward:.2f} | {lost:.2f}"
            print(f"| {seed} | {scores} |", flush=True)


if __name__ == "__main__":
    main()
