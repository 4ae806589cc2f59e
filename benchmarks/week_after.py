"""Compares `from_run=` with a plain run from the earlier result, after a simulated change.

Both get the same rows, the same number of calls and the same reflector. The figures are true
quality, which the simulated world knows.
"""

from __future__ import annotations

import argparse
import copy
import random
import tempfile
from contextlib import chdir
from shutil import copytree
from statistics import fmean, stdev

from benchmarks.capable import SKILLED, Capable
from benchmarks.worlds import START, TOKEN, Spec
from evograft import SingleSlot, evolve, reflector, tasks_from

SPEC = Spec(conventions=8, mix=SKILLED, repeatable=True)
FIRST_CALLS = 600
HARM = 0.2  # the share of the reward that the old edit destroys under the new model
NEW_CAUSES = (0,)  # conventions that only the new rows need
CHANGES = {
    "model": "A new model, which one old edit harms",
    "model-seen": "The same, and every other reply of the reflector deletes that edit",
    "rows": "New rows with a new cause",
}


class Changing(Capable):
    """A world whose model may come to know one convention, and be harmed by its lesson."""

    culprit = ""
    suspects = 0.0  # the chance that a reply deletes the culprit

    def change_model(self, rendered):
        taught = [each for each in self.lessons(rendered) if each.kind == "convention"]
        lesson = self._random.choice(sorted(taught))
        self.culprit, self._known = lesson.token, self._need[lesson.origin]

    def first_rows(self):
        return [row for row in self.rows if self._need[row["question"]] not in NEW_CAUSES]

    def model(self, request):
        reply = super().model(request)
        if self.culprit and self._random.random() < self.suspects:
            return reply.replace(f"\nFollow {self.culprit}.", "")
        return reply

    def _taught(self, lessons):
        return super()._taught(lessons) | ({self._known} if self.culprit else set())

    def _chance(self, covered, lessons):
        is_harmed = any(each.token == self.culprit for each in lessons)
        return super()._chance(covered, lessons) * (1 - HARM * is_harmed)


def run(world, rows, start, calls, seed, **more):
    return evolve(
        tasks_from(rows), world.reward, run=world.run, strategy=SingleSlot(start),
        propose=reflector(world.model, examples=False), max_calls=calls, seed=seed,
        asynchronous=False, **more,
    )  # fmt: skip


def compare(change, calls, seed):
    """Return the quality before the second run, and each kind's quality, lines and culprit."""
    world = Changing(SPEC, seed)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        rows = world.first_rows() if change == "rows" else world.rows
        with chdir(tempfile.mkdtemp(dir=".")):
            first = run(world, rows, START, FIRST_CALLS, seed, run_dir=".evograft/first")
            for kind in ("plain", "from"):
                copytree(".", f"../{kind}")
        if change.startswith("model"):
            world.change_model(first.rendered)
            world.suspects = 0.5 * (change == "model-seen")
        found = {}
        for kind, more in (("plain", {}), ("from", {"from_run": ".evograft/first"})):
            same = copy.copy(world)
            same._random, same._meaning = random.Random(seed), dict(world._meaning)
            same._failed = set()
            with chdir(kind):
                text = run(same, world.rows, first.rendered, calls, seed, **more).rendered
            is_gone = bool(world.culprit) and world.culprit not in text
            found[kind] = same.quality(text), len(TOKEN.findall(text)), is_gone
        return world.quality(first.rendered), found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--calls", type=int, nargs="+", default=[400])
    parser.add_argument("--changes", nargs="+", default=[*CHANGES], choices=CHANGES)
    options = parser.parse_args()
    print("| Change | Calls | Before | Plain | `--from` | Difference | Lines | Edit removed |")
    print("|---|---|---|---|---|---|---|---|")
    for change in options.changes:
        for calls in options.calls:
            seeds = range(options.first_seed, options.first_seed + options.seeds)
            before, runs = zip(*(compare(change, calls, seed) for seed in seeds), strict=True)
            plain, ours = ([*zip(*(each[kind] for each in runs), strict=True)] for kind in runs[0])
            gains = [b - a for a, b in zip(plain[0], ours[0], strict=True)]
            cells = [
                CHANGES[change],
                calls,
                *(f"{fmean(each):.3f}" for each in (before, plain[0], ours[0])),
                f"{fmean(gains):+.3f} ± {stdev(gains) / len(gains) ** 0.5:.3f}",
                f"{fmean(plain[1]):.1f}, {fmean(ours[1]):.1f}",
                f"{sum(plain[2])}, {sum(ours[2])}" if change.startswith("model") else "",
            ]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
