"""Removes one part of the default search at a time, and measures the change in true quality."""

from contextlib import ExitStack
from functools import partial
from multiprocessing import Pool
from statistics import fmean, variance
from unittest.mock import patch

from benchmarks.capable import CAPABLE
from benchmarks.quality import ROWS, count, header, mean, measure, parser_for, row, seeds_of
from evograft.core.merge import diff_as_one_edit
from evograft.search import Head, MaxLag, OnOverlap, Pooled

CALLS = dict(ROWS) | dict.fromkeys(CAPABLE, 300)
CHEAP = ["capable", "fields", "few", "imitating", "small"]


class UniformTasks:
    def sample(self, board, candidates):
        return board.random.choice(candidates)


class UniformOperators:
    def choose(self, board, operators):
        return board.random.choice(operators)


class AlwaysConfirm:
    def pairs(self, board):
        return 0

    def confirms(self, board, gains, final):
        return True


# A key is a policy slot, or with a dot, a name in `evograft.search.edits` to replace.
ABLATIONS = {
    "minibatches": {"proposals.MAX_BATCH_SIZE": 1},
    "splitting": {"aggregator.split_diff": diff_as_one_edit},
    "additive-model": {"posterior.ADDITIVE_NOISE_RATIO": 0},
    "leading-reflection": {"proposal": UniformOperators()},
    "source-tasks": {"effects.SOURCE_TASK_WEIGHT": 0},
    "pooling": {"acceptance": Pooled(pool=1)},
    "screen": {"board.Edit.needs_screen": False},
    "weighted-inclusion": {"posterior.MIN_INCLUSION": 0.5, "posterior.MAX_INCLUSION": 0.5},
    "early-drops": {"acceptance.DROP_SDS": 1e6},
    "informative-tasks": {"acceptance": Pooled(shortlist=1)},
    "unsolved-tasks": {"task_sampler": UniformTasks()},
    "optimism": {"selection": Head()},
    "stale-diffs": {"staleness": MaxLag(0)},
    "races": {"conflict": OnOverlap("drop")},
    "promotion-test": {"promotion": AlwaysConfirm()},
}


def without(part, world, calls, seed, workers=8):
    policies = {}
    with ExitStack() as patches:
        for name, value in ABLATIONS.get(part, {}).items():
            if "." in name:
                patches.enter_context(patch(f"evograft.search.edits.{name}", value))
            else:
                policies[name] = value
        return measure(world, calls, seed, n_workers=workers, policies=policies)


def main():
    parser = parser_for(__doc__, seeds=20, jobs=2)
    parser.add_argument("--worlds", nargs="+", choices=CALLS, default=CHEAP)
    parser.add_argument("--parts", nargs="+", choices=ABLATIONS, default=[*ABLATIONS])
    parser.add_argument("--workers", type=count, default=8)
    options = parser.parse_args()
    header("Without", *options.worlds, "Mean")
    with Pool(options.jobs) as pool:

        def runs_of(part):
            play = partial(without, part, workers=options.workers)
            plays = [partial(play, world, CALLS[world]) for world in options.worlds]
            return [pool.map(each, seeds_of(options), 1) for each in plays]

        whole = runs_of(None)
        for part in options.parts:
            ablated = runs_of(part)
            changes = [
                mean(a, "quality") - mean(b, "quality") for a, b in zip(ablated, whole, strict=True)
            ]
            noise = sum(variance(run["quality"] for run in runs) for runs in ablated + whole)
            error = (noise / options.seeds) ** 0.5 / len(changes)
            row(part, *map("{:+.2f}".format, changes), f"{fmean(changes):+.3f} ± {error:.3f}")


if __name__ == "__main__":
    main()
