"""Our `gepa` beside the `gepa` package, at the same settings, on the simulated worlds.

Both validate on 30% of the tasks, use the world's own proposer and a minibatch of 3, and may fill
the world's slots. Latency is on. Ours seals only one task, so that its budget is for the search.
"""

import time
from functools import partial
from multiprocessing import Pool
from tempfile import TemporaryDirectory

from benchmarks import peers
from benchmarks.drivers import world_named
from benchmarks.quality import (
    LATENCY,
    count,
    errors_apart,
    header,
    mean,
    parser_for,
    quality_of,
    row,
    seeds_of,
)
from evograft import AppendRules, SingleSlot, evolve, tasks_from

CALLS = 3000


def ours(name, changes, settings, seed):
    world = world_named(name, seed, **changes)
    tasks = tasks_from(world.rows, prompt="question", gold="answer")
    with TemporaryDirectory() as folder:
        world.began = time.monotonic()
        result = evolve(
            tasks[1:],
            world.reward,
            run=world.run,
            propose=world.propose,
            strategy=(AppendRules if world.appends else SingleSlot)(world.start),
            held_out=tasks[:1],
            method="gepa",
            settings=settings,
            n_workers=world.slots,
            max_calls=CALLS,
            seed=seed,
            run_dir=folder,
        )
        return world.spend() | {"quality": world.quality(result.rendered)}


def theirs(name, changes, seed):
    job = {"world": name, "changes": changes, "budgets": [CALLS], "seed": seed}
    return peers.run_peer("gepa, default search", **job)[0]


def main():
    parser = parser_for(__doc__, seeds=30, jobs=4)
    parser.add_argument("--in-flight", type=count)
    options = parser.parse_args()
    settings = {"in_flight": options.in_flight} if options.in_flight else {}
    peers.install({"gepa": peers.VERSIONS["gepa"]})
    header("World", "Ours", "The package", "Standard errors apart", "Wall time, ours / theirs")
    with Pool(options.jobs) as pool:
        for name in ("rules", "edits"):
            plays = partial(ours, name, LATENCY, settings), partial(theirs, name, LATENCY)
            sides = [pool.map(play, seeds_of(options), 1) for play in plays]
            ratio = mean(sides[0], "seconds") / mean(sides[1], "seconds")
            row(name, *map(quality_of, sides), errors_apart(*sides), f"{ratio:.2f}")


if __name__ == "__main__":
    main()
