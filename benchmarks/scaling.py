"""How evograft scales on the simulated world `rules`: with workers, and with tasks.

The world has as many slots as there are workers, and its calls take time. Wall time is a ratio to
that of one worker under the same scheduling. The CPU figures are from runs without latency.
"""

from functools import partial
from multiprocessing import Pool

from benchmarks.quality import (
    LATENCY,
    count,
    header,
    mean,
    measure,
    parser_for,
    quality_of,
    row,
    seeds_of,
)

SCHEDULING = {"lockstep": False, "asynchronous": True}
TASKS = 300, 10_000


def by_tasks(runs_of):
    header("Tasks", "CPU ms per call", f"Ratio to {TASKS[0]} tasks", "True quality")
    costs = []
    for tasks in TASKS:
        runs = runs_of(changes={"tasks": tasks})
        costs.append(mean(runs, "cpu_ms"))
        row(f"{tasks:,}", f"{costs[-1]:.2f}", f"{costs[-1] / costs[0]:.2f}", quality_of(runs))


def by_workers(runs_of, counts):
    header("Workers", "Scheduling", "Wall time, ratio to one worker", "Slots busy", "True quality")
    alone = {}
    for workers in sorted({1, *counts}):
        for name, asynchronous in SCHEDULING.items():
            changes = LATENCY | {"slots": workers}
            runs = runs_of(changes=changes, n_workers=workers, asynchronous=asynchronous)
            seconds = mean(runs, "seconds")
            ratio = seconds / alone.setdefault(name, seconds)
            row(workers, name, f"{ratio:.3f}", f"{mean(runs, 'busy'):.0%}", quality_of(runs))


def main():
    parser = parser_for(__doc__, seeds=3, jobs=1)
    parser.add_argument("--calls", type=count, default=3000)
    parser.add_argument("--workers", nargs="+", type=count, default=[2**n for n in range(8)])
    options = parser.parse_args()
    with Pool(options.jobs) as pool:

        def runs_of(**settings):
            play = partial(measure, "rules", options.calls, **settings)
            return pool.map(play, seeds_of(options), 1)

        by_tasks(runs_of)
        by_workers(runs_of, options.workers)


if __name__ == "__main__":
    main()
