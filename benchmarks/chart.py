"""Draws the comparison: quality against calls and against time, and the size of the prompts."""

from statistics import pstdev

from matplotlib.figure import Figure

from benchmarks.quality import mean

# Ours, then two settings of each peer. The colours are Okabe and Ito's, for colour-blind readers.
STYLES = [
    ("#0072B2", "o-"),
    ("#D55E00", "s-"),
    ("#D55E00", "^--"),
    ("#009E73", "D-"),
    ("#009E73", "v--"),
]


def draw(world, untimed, timed, path):
    """Both sets of runs map a system to a budget to its records."""
    figure = Figure(figsize=(14, 5), layout="constrained")
    calls, clock, size = figure.subplots(1, 3)
    for system, style in zip(untimed, STYLES, strict=True):
        busy = mean([*timed[system].values()][-1], "busy")
        curve(calls, untimed[system], "budget", "quality", style)
        curve(clock, timed[system], "seconds", "quality", style, f"{system} ({busy:.0%} busy)")
        curve(size, untimed[system], "budget", "chars", style)
    calls.set(title="Quality per call", xlabel="Budget, in calls", ylabel="True quality")
    clock.set(title="Quality per second", xlabel="Wall time, in seconds", ylabel="True quality")
    size.set(title="Prompt size", xlabel="Budget, in calls", ylabel="Mean characters per rollout")
    for axes in figure.axes:
        axes.set(xlim=0, ylim=(0, None if axes is size else 1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=len(STYLES), frameon=False, fontsize="small")
    figure.suptitle(
        f"The simulated world '{world}'. Bands are one standard error. "
        "Busy is the share of the call slots in use during the timed runs."
    )
    figure.savefig(path, dpi=130)


def curve(axes, by_budget, x, y, style, label=None):
    colour, line = style
    points = by_budget.values()
    xs, ys = [mean(runs, x) for runs in points], [mean(runs, y) for runs in points]
    errors = [pstdev(run[y] for run in runs) / max(1, len(runs) - 1) ** 0.5 for runs in points]
    low, high = ([y + sign * e for y, e in zip(ys, errors, strict=True)] for sign in (-1, 1))
    axes.plot(xs, ys, line, color=colour, markersize=4, label=label)
    axes.fill_between(xs, low, high, color=colour, alpha=0.12, linewidth=0)
