"""AgentEvolver's three mechanisms, on the shop, with the demo's tiny policy and simulated teacher.

python -m benchmarks.weights.ablation [--seeds 0 1 2 3 4] [--updates 12]
"""

import argparse
from statistics import fmean, stdev

from evograft import evolve
from evograft.demos import tiny_shop

SWITCHES = {
    "Questioning": {"navigating": False, "attributing": False},
    "Questioning and navigating": {"attributing": False},
    "Questioning and attributing": {"navigating": False},
    "All three": {},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--updates", type=int, default=12)
    options = parser.parse_args()
    print("| Mechanisms | Start | Sealed score | By seed | Calls |")
    for name, switches in SWITCHES.items():
        results = []
        for seed in options.seeds:
            given = tiny_shop.arguments(seed)
            given["settings"] |= switches | {"updates": options.updates, "validation": None}
            results.append(evolve(**given, method="agentevolver", asynchronous=False))
        scores = [each.final_reward for each in results]
        error = stdev(scores) / len(scores) ** 0.5
        start, calls = results[0].baseline_reward, fmean(each.usage.calls for each in results)
        each = " ".join(f"{score:.2f}" for score in scores)
        row = f"{start:.2f} | {fmean(scores):.2f} ± {error:.2f} | {each} | {calls:,.0f}"
        print(f"| {name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
