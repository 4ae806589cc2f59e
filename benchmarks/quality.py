"""True quality of the default optimiser on the simulated worlds, and how honest its report is.

Every run goes through `evolve()`, with the sealed measurement inside the budget. CPU time covers
the whole process and git, and so includes the world's own small share.
"""

import argparse
import os
import time
from functools import partial
from multiprocessing import Pool
from statistics import fmean, stdev, variance
from tempfile import TemporaryDirectory

from benchmarks.drivers import world_named
from evograft import AppendRules, SingleSlot, evolve, reflector, tasks_from

FIRST_SEED = 3000  # lower seeds were seen while tuning
LATENCY = {"run_s": 0.05, "propose_s": 0.2}
ROWS = [
    ("rules", 3000),
    ("rules", 1000),
    ("edits", 3000),
    ("rewrites", 3000),
    ("diffuse", 3000),
    ("subtle", 2000),
    ("judged", 2000),
    ("ceiling", 2000),
    ("polished", 2000),
    ("easy", 800),
    ("small", 400),
    ("null", 1000),
    ("tainted", 2000),
    ("pairs", 2000),
    ("mislabelled", 2000),
]


def measure(name, budget, seed, changes=None, **settings):
    """One run. `changes` are to the world's `Spec`, and `settings` go to `evolve`."""
    world = world_named(name, seed, **changes or {})
    strategy = AppendRules() if world.appends else SingleSlot(world.start)
    tasks = tasks_from(world.rows, prompt="question", gold="answer")
    propose = reflector(world.model) if hasattr(world, "model") else world.propose
    settings |= {"run": world.run, "propose": propose, "max_calls": budget, "seed": seed}
    with TemporaryDirectory() as folder:
        cpu, world.began = sum(os.times()[:4]), time.monotonic()
        result = evolve(tasks, world.reward, strategy=strategy, run_dir=folder, **settings)
        cpu, spend = sum(os.times()[:4]) - cpu, world.spend()
    if world.calls > budget:
        raise RuntimeError(f"{name}, seed {seed}: {world.calls} calls on a budget of {budget}.")
    quality = world.quality(result.rendered)
    gain = quality - world.quality(strategy.render(result.start))
    low, high = result.gain_interval
    return spend | {
        "quality": quality,
        "reported": result.final_reward,
        "covered": low <= gain <= high,
        "verdict": result.verdict,
        "cpu_ms": 1000 * cpu / world.calls,
    }


def mean(runs, field):
    return fmean(run[field] for run in runs)


def quality_of(runs):
    """The mean, and its standard error where there is one."""
    values = [run["quality"] for run in runs]
    error = f" ± {stdev(values) / len(values) ** 0.5:.3f}" if len(values) > 1 else ""
    return f"{fmean(values):.3f}{error}"


def errors_apart(ours, theirs):
    """Blank with one seed, which has no standard error."""
    if len(ours) < 2:
        return ""
    spread = sum(variance(run["quality"] for run in side) / len(side) for side in (ours, theirs))
    return f"{(mean(ours, 'quality') - mean(theirs, 'quality')) / spread**0.5:+.1f}"


def bias_of(runs):
    return f"{mean(runs, 'reported') - mean(runs, 'quality'):+.3f}"


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*names):
    print()
    row(*names)
    print("|---" * len(names) + "|", flush=True)


def count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parser_for(description, seeds, jobs):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seeds", type=count, default=seeds, help="how many")
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--jobs", type=count, default=jobs, help="runs at once")
    return parser


def seeds_of(options):
    return range(options.first_seed, options.first_seed + options.seeds)


def main():
    parser = parser_for(__doc__, seeds=30, jobs=2)
    parser.add_argument("--worlds", nargs="+", choices=dict(ROWS), default=[*dict(ROWS)])
    parser.add_argument("--workers", type=count, default=8)
    parser.add_argument("--budget-factor", type=float, default=1)
    options = parser.parse_args()
    names = "World", "Calls", "True quality", "Prompt characters", "Reported less true"
    header(*names, "Covered", "Unchanged", "Improved", "CPU ms per call")
    with Pool(options.jobs) as pool:
        for name, calls in (each for each in ROWS if each[0] in options.worlds):
            budget = round(calls * options.budget_factor)
            play = partial(measure, name, budget, n_workers=options.workers)
            runs = pool.map(play, seeds_of(options), 1)
            shares = [mean(runs, "covered")]
            shares += [
                fmean(run["verdict"] == v for run in runs) for v in ("unchanged", "improved")
            ]
            cells = name, f"{budget:,}", quality_of(runs), f"{mean(runs, 'chars'):.0f}"
            row(*cells, bias_of(runs), *map("{:.0%}".format, shares), f"{mean(runs, 'cpu_ms'):.2f}")


if __name__ == "__main__":
    main()
