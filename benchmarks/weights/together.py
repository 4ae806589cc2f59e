"""SIA against each of its two sides, at equal calls, on the demo's task that needs both.

python -m benchmarks.weights.together [--seeds 5 6 7 8 9]
"""

import argparse
from statistics import fmean

from evograft import evolve
from evograft.demos import tiny_sums


def scores(seed):
    given = tiny_sums.arguments("sia") | {"seed": seed, "asynchronous": False}
    sides = {"default": {}, "grpo": given["settings"]["learner_settings"], "sia": given["settings"]}
    return {name: evolve(**given | {"settings": own}, method=name) for name, own in sides.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5, 10))  # lower ones tuned it
    runs = [*map(scores, parser.parse_args().seeds)]
    print("| Method | Sealed score | By seed | Calls used |")
    for name in runs[0]:
        results = [each[name] for each in runs]
        each = " ".join(f"{result.final_reward:.2f}" for result in results)
        score, calls = (
            fmean(r.final_reward for r in results),
            fmean(r.usage.calls for r in results),
        )
        print(f"| `{name}` | {score:.2f} | {each} | {calls:,.0f} |")


if __name__ == "__main__":
    main()
