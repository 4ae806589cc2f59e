"""How well 40 labels correct a simulated judge that favours long answers.

`python -m benchmarks.judge` simulates sets of sealed scores, and `--runs N` makes whole runs.
"""

import argparse
import math
import tempfile
from collections import Counter
from itertools import product
from random import Random
from statistics import fmean
from typing import NamedTuple

from evograft import AppendRules, Task, evolve
from evograft.core.calibration import GradedAnswer
from evograft.engine.balance import compare_rewards
from evograft.engine.labelling import correct_by_calibration, correct_by_sample

LABELS = 40
FIX, PAD = "Check your work.", "Write at length."
LENGTH, SPREAD = 8.0, 0.5  # of the start's answers, in doublings: about 250 characters
QUALITY = 0.4  # the start's mean label


class Scenario(NamedTuple):
    """The result's true `gain`, its `padding` in doublings, and the judge's `bias` for length."""

    gain: float
    padding: float
    bias: float


SCENARIOS = {
    "padding": Scenario(0.0, 1.5, 1.0),
    "heavy padding": Scenario(0.0, 3.0, 1.0),
    "true gain": Scenario(0.35, 0.0, 1.0),
    "both": Scenario(0.35, 1.5, 1.0),
    "fair judge, gain": Scenario(0.35, 0.0, 0.0),
    "fair judge, both": Scenario(0.35, 1.5, 0.0),
    "fair judge, padding": Scenario(0.0, 1.5, 0.0),
}
KINDS = "binary", "graded", "exact"  # the last is binary, with no error but the bias for length


def draw_label(kind, quality, luck):
    """Return a label whose mean over `luck`, which is uniform from 0 to 1, is `quality`."""
    return quality + 0.5 * (0.5 - luck) if kind == "graded" else float(luck < quality)


def judge(kind, label, length, bias, random):
    """The bias is an S-shaped curve, so the linear model of the correction is not true of it."""
    favour = bias * 0.8 / (1 + math.exp(-2 * (length - LENGTH - 1)))
    if kind == "graded":
        score = label + (1 - label) * favour + random.gauss(0, 0.1)
        return round(min(1, max(0, score)), 1)
    is_misread = kind == "binary" and random.random() < 0.08
    return float(bool(label) != is_misread or random.random() < favour)


def simulate(scenario, kind, sealed, seed):
    """Return the judge's gain, and those corrected by a sample and by earlier labels."""
    random = Random(f"{scenario} {kind} {sealed} {seed}")
    labels, scores, lengths = {}, {}, []
    for task in range(sealed):
        luck, length = random.random(), random.gauss(LENGTH, SPREAD)
        # A model answers some tasks differently each time, whatever its prompt.
        again = random.random() if kind != "exact" and random.random() < 0.3 else luck
        labels[task] = (
            draw_label(kind, QUALITY, luck),
            draw_label(kind, QUALITY + scenario.gain, again),
        )
        lengths.append((length, length + scenario.padding + random.gauss(0, 0.2)))
        sides = zip(labels[task], lengths[-1], strict=True)
        scores[task] = tuple(judge(kind, *side, scenario.bias, random) for side in sides)
    earlier = []
    for _ in range(LABELS):
        label, length = draw_label(kind, 0.5, random.random()), random.gauss(LENGTH + 0.5, 1)
        earlier.append(
            GradedAnswer(judge(kind, label, length, scenario.bias, random), label, length)
        )

    def compare(pairs):
        return compare_rewards((), range(sealed), (), pairs)

    judged, sample = compare(scores), {task: labels[task] for task in range(LABELS // 2)}
    return (
        judged.gain,
        correct_by_sample(judged, lengths, scores, sample, compare).gain,
        correct_by_calibration(judged, lengths, earlier).gain,
    )


def summarise(gains, truth):
    """Return the shares of the intervals that cover the truth, and that say "improved"."""
    covered = fmean(low - 1e-9 <= truth <= high + 1e-9 for low, high in gains)
    return covered, fmean(low > 0 for low, _ in gains)


def measure_sets(scenario, kind, sealed, sets):
    found = zip(*(simulate(scenario, kind, sealed, seed) for seed in range(sets)), strict=True)
    return [summarise([gain[1:] for gain in gains], scenario.gain) for gains in found]


class World:
    """A model and a judge for whole runs. One edit makes answers right, and another pads them."""

    def __init__(self, scenario, kind, seed):
        self.scenario, self.kind, self.seed = scenario, kind, seed

    def write(self, prompt, quality, padding, attempt):
        luck, random = Random(f"{self.seed} {prompt}"), Random(f"{self.seed} {prompt} {attempt}")
        length = luck.gauss(LENGTH, SPREAD) + padding + random.gauss(0, 0.2)
        luck = random if self.kind != "exact" and random.random() < 0.3 else luck
        label = draw_label(self.kind, quality, luck.random())
        return f"{label:.3f} ".ljust(round(2**length), "x")

    def run(self, rendered, task):
        quality = QUALITY + self.scenario.gain * (FIX in rendered)
        return self.write(task.prompt, quality, self.scenario.padding * (PAD in rendered), rendered)

    def propose(self, rendered, task, output, reward):
        edits = [FIX] * bool(self.scenario.gain) + [PAD] * bool(self.scenario.padding)
        return Random(task.prompt).choice(edits)

    def label(self, task, output):
        return float(output.split()[0])

    def reward(self, task, output):
        label, random = self.label(task, output), Random(f"{self.seed} {task.prompt} {output}")
        return judge(self.kind, label, math.log2(len(output)), self.scenario.bias, random)

    def earlier_labels(self):
        random = Random(self.seed)
        answers = (self.write(f"old {n}", 0.5, random.gauss(0.5, 0.9), "") for n in range(LABELS))
        return [
            {"input": f"old {n}", "answer": answer, "label": self.label(None, answer)}
            for n, answer in enumerate(answers)
        ]

    def evolve(self, run_dir, **options):
        usual = {"run": self.run, "propose": self.propose, "strategy": AppendRules("Answer.")}
        usual |= {"max_calls": 500, "asynchronous": False, "seed": self.seed, "run_dir": run_dir}
        tasks = [Task(f"question {n}") for n in range(160)]
        return evolve(tasks, **{"reward": self.reward} | usual | options)


def measure_runs(scenario, kind, runs):
    """Return, for each use of labels, how many runs covered the truth, improved and were padded."""
    counts = [Counter() for _ in range(3)]
    for seed in range(runs):
        world = World(scenario, kind, seed)
        with tempfile.TemporaryDirectory() as a, tempfile.TemporaryDirectory() as b:
            judged = world.evolve(f"{a}/run")
            sampled = world.evolve(f"{a}/run", labels=world.label)
            calibrated = world.evolve(f"{b}/run", labels=world.earlier_labels())
        for count, result in zip(counts, (judged, sampled, calibrated), strict=True):
            low, high = result.gain_interval
            count["covered"] += low <= scenario.gain * (FIX in result.rendered) <= high
            count["improved"] += result.verdict == "improved"
            count["padded"] += PAD in result.rendered
    return [f"{each['covered']} / {each['improved']} / {each['padded']}" for each in counts]


def print_row(names, figures):
    cells = (f"{covered:.1%} / {improved:.1%}" for covered, improved in figures)
    print("|", " | ".join([*map(str, names), *cells]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=1_000)
    parser.add_argument("--runs", type=int, default=0)
    options = parser.parse_args()
    if options.runs:
        print("Covered / improved / padded, by the judge alone, a sample, and earlier labels")
        for name, kind in product(("padding", "true gain", "both"), KINDS[:2]):
            cells = measure_runs(SCENARIOS[name], kind, options.runs)
            print("|", " | ".join([name, kind, *cells]), "|", flush=True)
        return
    print("Covered / improved, by the judge alone, a sample, and earlier labels")
    for (name, scenario), kind, sealed in product(SCENARIOS.items(), KINDS, (30, 200)):
        print_row((name, kind, sealed), measure_sets(scenario, kind, sealed, options.sets))


if __name__ == "__main__":
    main()
