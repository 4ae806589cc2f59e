"""evograft beside tuned gepa and pasting failures into a chat, with a capable simulated reflector.

evograft pays for its sealed measurement out of the budget, and the others measure nothing at the
end. gepa's better minibatch is picked on the seeds that it is scored on, which flatters it.
"""

from functools import partial
from multiprocessing import Pool
from random import Random
from types import SimpleNamespace

from benchmarks import peers
from benchmarks.capable import CAPABLE
from benchmarks.drivers import world_named
from benchmarks.quality import count, header, mean, measure, parser_for, quality_of, row, seeds_of

GEPA = [{"selection": "pareto", "validation": 20, "minibatch": size} for size in (10, 20)]
PASTES, PASTED_TASKS = 3, 30


def by_hand(name, seed):
    """Run 30 tasks, paste the failures into one request and take the answer, three times over."""
    world, random = world_named(name, seed), Random(seed)
    prompt = world.start
    for _ in range(PASTES):
        questions = [each["question"] for each in random.sample(world.rows, PASTED_TASKS)]
        failed = [q for q in questions if float(world.run(prompt, SimpleNamespace(prompt=q))) < 1]
        prompt = world.model("\n".join([prompt, "Fix these:", *failed])).strip("`\n")
    return {"quality": world.quality(prompt)}


def tuned_gepa(name, budgets, seeds):
    """The runs of the better setting at each budget."""
    job = {"peer": "gepa", "budgets": budgets, "world": name, "changes": {}}
    jobs = ([job | {"settings": each, "seed": seed} for seed in seeds] for each in GEPA)
    settings = [peers.run_module("gepa", "benchmarks.drivers", each) for each in jobs]
    at = ([[marks[i] for marks in runs] for runs in settings] for i in range(len(budgets)))
    return [max(each, key=partial(mean, field="quality")) for each in at]


def main():
    parser = parser_for(__doc__, seeds=30, jobs=2)
    parser.add_argument("--worlds", nargs="+", choices=CAPABLE, default=[*CAPABLE])
    parser.add_argument("--calls", nargs="+", type=count, default=[150, 600])
    parser.add_argument("--workers", type=count, default=8)
    options = parser.parse_args()
    seeds = seeds_of(options)
    peers.install({"gepa": peers.VERSIONS["gepa"]})
    header("World", "Calls", "evograft", "gepa, tuned", "By hand", "Covered")
    with Pool(options.jobs) as pool:
        for name in options.worlds:
            pasted = [by_hand(name, seed) for seed in seeds]
            for calls, peer in zip(
                options.calls, tuned_gepa(name, options.calls, seeds), strict=True
            ):
                ours = pool.map(partial(measure, name, calls, n_workers=options.workers), seeds, 1)
                cells = map(quality_of, (ours, peer, pasted))
                row(name, calls, *cells, f"{mean(ours, 'covered'):.0%}")


if __name__ == "__main__":
    main()
