"""AgentEvolver's three mechanisms, on the shop, with the demo's tiny policy and simulated teacher.

python -m benchmarks.weights.ablation [--seeds 0 1 2] [--updates 12] [--temperature 0.9] [--arms Q]

At a low temperature the policy seldom finds the careful way by itself.
"""

import argparse
from dataclasses import replace
from itertools import chain
from statistics import correlation, fmean, stdev

from evograft import evolve
from evograft.demos import tiny_shop
from evograft.methods.weights import agentevolver

ARMS = {
    "Q": ("Questioning", {"navigating": False, "attributing": False}),
    "QN": ("Questioning and navigating", {"attributing": False}),
    "QA": ("Questioning and attributing", {"navigating": False}),
    "QNA": ("All three", {}),
}


def run(seed, settings):
    given = tiny_shop.arguments(seed)
    given["settings"] |= settings | {"validation": None}
    given["held_out"] = [
        replace(task, slices=["stock" if task.fields["category"] == "stock" else "orders"])
        for task in given["held_out"]
    ]
    return evolve(**given, method="agentevolver", asynchronous=False)


def record_advantages():
    """Returns a list that gets each step's advantage, with its labels and without them."""
    compute, pairs = agentevolver.step_advantages, []

    def recording(rewards, labels, alpha):
        found = compute(rewards, labels, alpha)
        pairs.extend(zip(chain(*found), chain(*compute(rewards, labels, 0)), strict=True))
        return found

    agentevolver.step_advantages = recording
    return pairs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(3))
    parser.add_argument("--updates", type=int, default=12)
    parser.add_argument("--temperature", type=float, default=0.9)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=[*ARMS])
    options = parser.parse_args()
    shared = {"updates": options.updates, "temperature": options.temperature}
    pairs = record_advantages()
    print("| Mechanisms | Start | Sealed score | By seed | Orders | Stock | Calls |")
    for name, switches in map(ARMS.get, options.arms):
        results = [run(seed, switches | shared) for seed in options.seeds]
        scores = [each.final_reward for each in results]
        error = stdev(scores) / len(scores) ** 0.5
        start, calls = results[0].baseline_reward, fmean(each.usage.calls for each in results)
        each = " ".join(f"{score:.2f}" for score in scores)
        orders, stock = (
            fmean(part.final for result in results for part in result.slices if part.name == kind)
            for kind in ("orders", "stock")
        )
        row = f"{start:.2f} | {fmean(scores):.2f} ± {error:.2f} | {each}"
        print(f"| {name} | {row} | {orders:.2f} | {stock:.2f} | {calls:,.0f} |", flush=True)
    if pairs:
        flips, alike = sum(a * b < 0 for a, b in pairs), correlation(*zip(*pairs, strict=True))
        print(f"Labels flip {flips} of {len(pairs):,} advantages. The correlation is {alike:.3f}.")


if __name__ == "__main__":
    main()
