"""evograft beside its peers on four small programs, with one simulated coder and equal budgets.

By default this measures score against model calls, and reuses the peers' earlier results. With
--throughput the coder answers at once, the systems take turns, and nothing is reused. The
candidates counted are the distinct programs that the coder wrote: no merges, no re-evaluations.
Seeds 0 to 9 are for tuning.
"""

from functools import partial
from multiprocessing import Pool
from pathlib import Path

from benchmarks import peers
from benchmarks.programs.cache import play_or_recall
from benchmarks.programs.report import report_quality, report_throughput
from benchmarks.programs.runs import PROBLEMS, play
from benchmarks.programs.systems import PEERS, SYSTEMS
from benchmarks.quality import count, parser_for, seeds_of


def main():
    parser = parser_for(__doc__, seeds=10, jobs=1)
    parser.set_defaults(first_seed=100)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=[*PROBLEMS])
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=[*SYSTEMS])
    parser.add_argument("--calls", type=count, default=200)
    parser.add_argument("--throughput", action="store_true")
    parser.add_argument("--cache", type=Path, default=peers.HERE / "out" / "programs")
    options = parser.parse_args()
    if PEERS.keys() & options.systems:
        peers.install(peers.PROGRAM_VERSIONS)
    jobs = [
        (system, problem, seed, options.calls)
        for problem in options.problems
        for seed in seeds_of(options)
        for system in options.systems
    ]
    if options.throughput:
        report_throughput(_grouped(jobs, [play(*job, latency=(0, 0)) for job in jobs]))
    else:
        with Pool(options.jobs) as pool:
            runs = pool.starmap(partial(play_or_recall, options.cache), jobs, 1)
        report_quality(_grouped(jobs, runs), options.calls)


def _grouped(jobs, runs):
    results = {}
    for (system, problem, *_), run in zip(jobs, runs, strict=True):
        results.setdefault(problem, {}).setdefault(system, []).append(run)
    return results


if __name__ == "__main__":
    main()
