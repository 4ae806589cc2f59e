"""Markdown tables. `runs` maps each system to its runs on one problem, in the order of seeds."""

from math import inf
from statistics import fmean, median, stdev

from benchmarks.programs.systems import OURS, PEERS
from benchmarks.quality import header, mean, row

COUNTS = "calls", "candidates", "tokens_read", "tokens_written"


def score_at(run, calls):
    return max(score for spent, score in run["records"] if spent <= calls)


def calls_to_reach(target, runs, budget):
    """Where the mean curve of these runs first meets the target."""
    curve = (fmean(score_at(run, calls) for run in runs) for calls in range(budget + 1))
    return next((calls for calls, score in enumerate(curve) if score >= target), inf)


def report_quality(results, budget):
    marks = budget // 4, budget // 2
    header(
        "Problem",
        "System",
        "Start",
        *(f"{n} calls" for n in marks),
        "Final",
        "Calls made",
        "Programs",
        "Tokens read",
        "Tokens written",
    )
    for problem, runs in results.items():
        for system, each in runs.items():
            early = [f"{fmean(score_at(run, n) for run in each):.3f}" for n in (0, *marks)]
            final = _with_error([run["final"] for run in each], 3)
            row(
                problem,
                system,
                *early,
                final,
                *(f"{mean(each, k):.0f}" for k in COUNTS),
            )
    pairs = [
        (problem, ours, peer, runs)
        for problem, runs in results.items()
        for peer in PEERS
        for ours in OURS
        if ours in runs and peer in runs
    ]
    if pairs:
        names = "Problem", "System", "To reach the final score of"
        header(*names, "Calls, median of seeds", "Seeds that reach it", "Calls, mean curve")
    for problem, ours, peer, runs in pairs:
        needed = [
            calls_to_reach(theirs["final"], [run], budget)
            for run, theirs in zip(runs[ours], runs[peer], strict=True)
        ]
        reached = f"{sum(calls < inf for calls in needed)} of {len(needed)}"
        crossing = calls_to_reach(mean(runs[peer], "final"), runs[ours], budget)
        row(problem, ours, peer, _calls(median(needed)), reached, _calls(crossing))


def report_throughput(results):
    counts = "Distinct candidates", "Evaluations it reports", "Seconds", "Start-up"
    header("Problem", "System", *counts, "Candidates a second", "Without start-up")
    for problem, runs in results.items():
        for system, each in runs.items():
            whole = [run["candidates"] / run["seconds"] for run in each]
            warm = [run["candidates"] / (run["seconds"] - run["start_up"]) for run in each]
            cells = [f"{mean(each, field):.0f}" for field in ("candidates", "evaluations")]
            cells += [f"{mean(each, field):.2f}" for field in ("seconds", "start_up")]
            row(problem, system, *cells, _with_error(whole, 1), _with_error(warm, 1))


def _with_error(values, digits):
    error = f" ± {stdev(values) / len(values) ** 0.5:.{digits}f}" if len(values) > 1 else ""
    return f"{fmean(values):.{digits}f}{error}"


def _calls(calls):
    return "not reached" if calls == inf else f"{calls:g}"
