"""The size of the report of a 20,000-call run, and how long it takes to write and to open.

The run is real and its model is simulated. Tasks and outputs are padded to a few thousand
characters, as real ones are. Each opening is in a new Chromium, which has to be on the PATH, and
is timed from the request for the file to the second frame after its load.
"""

import argparse
import shutil
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.quality import header, row
from benchmarks.worlds import WORLDS, World
from evograft import AppendRules, Task, evolve
from evograft.report import write_report

CALLS, TASKS, OPENINGS = 20_000, 2_000, 5
PADDING = "\nA line of the kind that a model writes, with <tags> & 'quotes' in it." * 40
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
DRAWN = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
UNFOLD = "document.querySelectorAll('details').forEach(each => each.open = true)"


def simulate(run_dir, calls=CALLS):
    world = World(WORLDS["rules"], tasks=TASKS, conventions=30)

    def bare(task):
        return Task(task.prompt.removesuffix(PADDING))

    return evolve(
        [Task(each["question"] + PADDING, each["answer"]) for each in world.rows],
        lambda task, output: float(output.removesuffix(PADDING)),
        run=lambda rendered, task: world.run(rendered, bare(task)) + PADDING,
        propose=lambda rendered, task, output, reward: world.propose(rendered, bare(task)),
        strategy=AppendRules(),
        max_calls=calls,
        run_dir=run_dir,
    )


def opening(playwright, path):
    """Seconds to open the page, and then to unfold all of it."""
    with playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE) as each:
        page, began = each.new_page(), time.monotonic()
        page.goto(path.as_uri())
        page.evaluate(DRAWN)
        opened = time.monotonic()
        page.evaluate(UNFOLD)
        page.evaluate(DRAWN)
        return opened - began, time.monotonic() - opened


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    from playwright.sync_api import sync_playwright

    if not shutil.which("chromium"):
        raise SystemExit("This needs chromium on the PATH.")
    with TemporaryDirectory() as folder, sync_playwright() as playwright:
        result, began = simulate(Path(folder, "run")), time.monotonic()
        path = write_report(result.run_dir)
        writing, size = time.monotonic() - began, path.stat().st_size
        opened, unfolded = zip(*(opening(playwright, path) for _ in range(OPENINGS)), strict=True)
    header("Calls", "Report MB", "Seconds to write", "To open: median", "Slowest", "To unfold all")
    figures = size / 1e6, writing, median(opened), max(opened), median(unfolded)
    row(f"{result.usage.calls:,}", *(f"{figure:.2f}" for figure in figures))
