"""evograft beside agentdescent and gepa on the simulated worlds, at equal call budgets.

The best peer is picked on the seeds that it is scored on, which flatters it. Timed runs go one at a
time, and every system may use all the world's slots. The peers' results are kept and reused, so the
command can be stopped and continued: delete peers.jsonl if a world or the machine has changed.
"""

import json
from multiprocessing import Pool
from pathlib import Path

from benchmarks import peers
from benchmarks.chart import draw
from benchmarks.quality import (
    LATENCY,
    ROWS,
    bias_of,
    count,
    errors_apart,
    header,
    mean,
    measure,
    parser_for,
    quality_of,
    row,
    seeds_of,
)
from benchmarks.worlds import WORLDS

OURS = "evograft"
SYSTEMS = [OURS, *peers.SETTINGS]
CHARTED = "rules"
CURVE = [400, 700, 1000, 1500, 2000, 3000]


def play(job):
    """One record for each budget. Ours plans for its budget, so it runs afresh for each."""
    system, world, timed, seed, budgets = job
    changes = LATENCY if timed else {}
    if system == OURS:
        workers = WORLDS[world].slots if timed else 8
        runs = [measure(world, budget, seed, changes, n_workers=workers) for budget in budgets]
    else:
        runs = peers.run_peer(system, world=world, changes=changes, budgets=budgets, seed=seed)
    if None in runs:
        raise RuntimeError(f"{system} finished no iteration on {world} in {budgets[0]} calls.")
    key = {"system": system, "world": world, "timed": timed, "seed": seed}
    return [key | {"budget": budget} | run for budget, run in zip(budgets, runs, strict=True)]


def gather(world, timed, budgets, seeds, pool, out):
    """Each system's runs at each budget, playing only those that the files lack."""
    files = {
        system: out / ("ours.jsonl" if system == OURS else "peers.jsonl") for system in SYSTEMS
    }
    known = {}

    def learn(records):
        for each in records:
            if (each["world"], each["timed"]) == (world, timed):
                known[each["system"], each["seed"], each["budget"]] = each

    learn(map(json.loads, (out / "peers.jsonl").read_text().splitlines()))
    jobs = [
        (system, world, timed, seed, budgets)
        for system in reversed(SYSTEMS)  # the peers first, since their results are kept
        for seed in seeds
        if any((system, seed, budget) not in known for budget in budgets)
    ]
    for records in map(play, jobs) if timed else pool.imap_unordered(play, jobs):
        learn(records)
        with files[records[0]["system"]].open("a") as file:
            file.write("".join(json.dumps(record) + "\n" for record in records))
    return {s: {b: [known[s, seed, b] for seed in seeds] for b in budgets} for s in SYSTEMS}


def best_peer(runs, budget):
    return max(peers.SETTINGS, key=lambda system: mean(runs[system][budget], "quality"))


def report_calls(world, budget, runs):
    ours, best = runs[OURS][budget], runs[best_peer(runs, budget)][budget]
    each = [
        f"{max(mean(runs[system][budget], 'quality') for system in systems):.3f}"
        for systems in map(peers.settings_of, peers.VERSIONS)
    ]
    sizes = f"{mean(ours, 'chars'):.0f} / {mean(best, 'chars'):.0f}"
    biases = f"{bias_of(ours)} / {bias_of(best)}"
    lead, covered = errors_apart(ours, best), f"{mean(ours, 'covered'):.0%}"
    row(world, f"{budget:,}", quality_of(ours), *each, lead, sizes, biases, covered)


def report_time(runs):
    header(f"On `{CHARTED}`, with latency", "True quality", "Wall time, ratio", "Slots busy")
    unit = mean(runs[OURS][CURVE[-1]], "seconds")
    for system in SYSTEMS:
        last = runs[system][CURVE[-1]]
        ratio = mean(last, "seconds") / unit
        row(system, quality_of(last), f"{ratio:.1f}", f"{mean(last, 'busy'):.0%}")
    best = runs[best_peer(runs, CURVE[-1])][CURVE[-1]]
    for budget, ours in runs[OURS].items():
        if mean(ours, "quality") >= mean(best, "quality"):
            share = mean(ours, "seconds") / mean(best, "seconds")
            print(
                f"\nWith {budget:,} calls, {OURS} matches the best peer in {share:.0%} of its time."
            )
            return
    print(f"\n{OURS} does not reach the best peer's quality.")


def main():
    parser = parser_for(__doc__, seeds=30, jobs=2)
    parser.add_argument("--worlds", nargs="+", choices=dict(ROWS), default=[*dict(ROWS)])
    parser.add_argument("--timed-seeds", type=count, default=3)
    parser.add_argument("--out", type=Path, default=peers.HERE / "out" / "compare")
    options = parser.parse_args()
    out, seeds = options.out, seeds_of(options)
    peers.install()
    out.mkdir(parents=True, exist_ok=True)
    (out / "ours.jsonl").write_text("")
    (out / "peers.jsonl").touch()
    both = "Prompt characters, ours / best", "Reported less true, ours / best"
    header("World", "Calls", OURS, *peers.VERSIONS, "Lead", *both, "Covered")
    runs = {}
    with Pool(options.jobs) as pool:
        for world in options.worlds:
            budgets = [calls for name, calls in ROWS if name == world]
            played = sorted({*budgets, *CURVE}) if world == CHARTED else budgets
            runs[world] = gather(world, False, played, seeds, pool, out)
            for budget in budgets:
                report_calls(world, budget, runs[world])
    if CHARTED in runs:
        seeds = range(seeds.start, seeds.start + options.timed_seeds)
        timed = gather(CHARTED, True, CURVE, seeds, None, out)
        report_time(timed)
        draw(CHARTED, runs[CHARTED], timed, out / "compare.png")
        print(f"The chart is {out / 'compare.png'}")


if __name__ == "__main__":
    main()
