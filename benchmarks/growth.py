"""How time and memory grow with rows and with calls, and how soon input past a limit is refused.

Each run is a process of its own, which reads a CSV file and is killed near the end of its budget.
To reopen it is to make the same call again, as far as its first event.
"""

import argparse
import csv
import os
import resource
import subprocess
import sys
import time
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.quality import header, row
from benchmarks.worlds import WORLDS, World
from evograft import AppendRules, evolve, tasks_from
from evograft.dataloader import limits, read_rows

SIZES = [(10_000, 10_000), (100_000, 10_000), (100_000, 100_000)]  # rows, calls
MEMORY_CAP = 1_000_000_000
OVER_THE_LIMIT = {
    "bytes.csv": lambda: "q,a\n" + "x" * limits.MAX_BYTES,
    "rows.csv": lambda: "q,a\n" + f"{'x' * 94},y\n" * (limits.MAX_ROWS + 1),
    "rows.jsonl": lambda: f'{{"q": "{"x" * 78}", "a": 1}}\n' * (limits.MAX_ROWS + 1),
    "rows.json": lambda: "[" + f'{{"q": "{"x" * 78}", "a": 1}},' * limits.MAX_ROWS + "{}]",
    "columns.csv": lambda: (",".join(map(str, range(limits.MAX_COLUMNS + 1))) + "\n") * 20_000,
    "cells.csv": lambda: (",".join(map(str, range(100))) + "\n") * (limits.MAX_CELLS // 99),
    "nesting.json": lambda: "[" * 10_000_000,
}


def run_until(calls_made, rows, calls, folder):
    def on_event(event):
        if event.usage.calls >= calls_made:
            os._exit(0)

    world = World(WORLDS["rules"], tasks=rows)
    tasks = tasks_from(read_rows(folder / "rows.csv"))
    functions = {"run": world.run, "propose": world.propose, "on_event": on_event}
    settings = {"strategy": AppendRules(), "max_calls": calls, "held_out_frac": 100 / rows}
    evolve(tasks, world.reward, run_dir=folder / "run", **functions, **settings)
    raise RuntimeError(f"The run ended before {calls_made:,} calls.")


def seconds_and_megabytes(*arguments):
    process, began = (
        get_context("spawn").Process(target=run_until, args=arguments),
        time.monotonic(),
    )
    process.start()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError("The run failed.")
    return time.monotonic() - began, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def growth():
    header("Rows", "Calls", "Time, ratio to the first", "Peak MB", "Seconds to reopen", "Folder MB")
    times = []
    for rows, calls in SIZES:
        with TemporaryDirectory() as name:
            folder = Path(name)
            with (folder / "rows.csv").open("w", newline="") as file:
                csv.writer(file).writerow(["question", "answer"])
                csv.writer(file).writerows([f"question {n}", 1] for n in range(rows))
            seconds, peak = seconds_and_megabytes(0.95 * calls, rows, calls, folder)
            reopening, peak_again = seconds_and_megabytes(0, rows, calls, folder)
            size = sum(path.stat().st_size for path in (folder / "run").rglob("*")) / 1e6
        times.append(seconds)
        figures = f"{seconds / times[0]:.1f}", f"{max(peak, peak_again):.0f}", f"{reopening:.1f}"
        row(f"{rows:,}", f"{calls:,}", *figures, f"{size:.0f}")


def refusals():
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))

    header("File", "MB", "Seconds", "Refusal")
    for name, text in OVER_THE_LIMIT.items():
        with TemporaryDirectory() as folder:
            size = Path(folder, name).write_text(text())
            command, began = [sys.executable, "-m", "evograft", "evolve", name], time.monotonic()
            done = subprocess.run(
                [*command, "--dry-run"], cwd=folder, preexec_fn=cap, capture_output=True, text=True
            )
            row(name, f"{size / 1e6:.0f}", f"{time.monotonic() - began:.1f}", done.stderr.strip())


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    growth()
    refusals()
