"""Simulated models for the goals. `python -m tests.goals.worlds` prints the manual's figures."""

import argparse
import re
import tempfile
import zlib
from contextlib import chdir
from random import Random
from statistics import fmean

from evograft import SingleSlot, Task, evolve, reflector, scripted
from evograft.models import Price

COLOURS = ("red", "green", "blue", "pink")
GOOD, BROAD, NARROW = ["Handle red.", "Handle green."], "Approve anything blue.", "Handle blue."
START = "Be safe."


def tickets(count=90):
    return [Task(f"{COLOURS[i % 3]} item {i}", "yes") for i in range(count)]


def vital():
    return [Task(f"blue fraud {i}", "no") for i in range(3)]


def approve(prompt, task):
    """The broad rule fixes a third of the tasks, and also approves fraud."""
    colour, kind, *_ = task.prompt.split()
    has_rule = f"Handle {colour}." in prompt and (kind != "fraud")
    return "yes" if has_rule or (colour == "blue" and BROAD in prompt) else "no"


def reflect(prompt, learns=True):
    """Write the broad rule for blue, and the narrow one only once told what the broad one broke."""
    if "already tidy" in prompt:
        return "<no_edit/>"
    failed = set(re.findall(r"Input: (\w+) (?!fraud).*\nAnswer given: no", prompt))
    is_told = learns and re.search(r"broke must-pass case \d, 'blue fraud", prompt)
    rules = [BROAD if c == "blue" and not is_told else f"Handle {c}." for c in sorted(failed)]
    return "".join(f"<add>{rule}</add>" for rule in rules) or "<no_edit/>"


class WordyWorld:
    """A prompt of 40 sentences. Each of eight rules is needed by its own share of the tasks.

    With `noise`, that share of the replies is wrong, and a ninth sentence spares a further 15%.
    The reflector can shorten a rule, but one time in four it loses what the rule says.
    """

    SHARES = (0.3, 0.25, 0.15, 0.12, 0.08, 0.05, 0.03, 0.02)
    CARE, BRIEF = "Check your work before you reply.", "Be brief."

    def __init__(self, seed=0, noise=0.0, count=400):
        self.noise, self.dice = noise, Random(seed)
        self.rules = [
            f"Whenever you come across kind{n}, it is important that you reply with code{n}."
            for n in range(len(self.SHARES))
        ]
        filler = [f"Remember that value {n} guides all that this company does." for n in range(30)]
        lines = self.dice.sample([*self.rules, *filler, self.CARE, self.BRIEF], 40)
        self.start = "\n".join(" ".join(lines[n : n + 2]) for n in range(0, 40, 2))
        kinds = self.dice.choices(range(len(self.SHARES)), self.SHARES, k=count)
        self.tasks = [Task(f"item {i} of kind{n}", f"code{n} {i}") for i, n in enumerate(kinds)]
        self.seed, self.price = seed, Price(1, 5)

    def chance(self, prompt, kind):
        knows = re.search(rf"kind{kind}\b[^.\n]*code{kind}", prompt)
        return bool(knows) * (1 - self.noise - 0.15 * (self.noise and self.CARE not in prompt))

    def true_score(self, prompt):
        return sum(share * self.chance(prompt, n) for n, share in enumerate(self.SHARES))

    def answer(self, prompt):
        item, kind = re.findall(r"item (\d+) of kind(\d)", prompt)[-1]
        code = f"code{kind} {item}" if self.dice.random() < self.chance(prompt, kind) else "unsure"
        return code if self.BRIEF in prompt else "Let me think about it. " * 8 + code

    def compress(self, prompt):
        shown, edits = prompt.split("</instructions>")[0], []
        for n, rule in enumerate(self.rules):
            loses = zlib.crc32(f"{self.seed} {n} {len(prompt)}".encode()) % 4 == 0
            if rule in shown:
                new = f"Mind kind{n}." if loses else f"For kind{n}: code{n}."
                edits.append(f"<replace><old>{rule}</old><new>{new}</new></replace>")
        return "".join(edits) or "<no_edit/>"

    def arguments(self, **changes):
        return {
            "tasks": self.tasks,
            "reward": lambda task, output: float(output.endswith(task.gold)),
            "start": self.start,
            "model": scripted(self.answer, name="solver", price=self.price, max_tokens=200),
            "reflector": scripted(self.compress, name="reflector"),
            "minimize": "length",
            "max_calls": 1200,
            "asynchronous": False,
            "seed": self.seed,
        } | changes


def measure(seeds, noise, **changes):
    rows = []
    for seed in range(seeds):
        world = WordyWorld(seed, noise)
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            result = evolve(**world.arguments(**changes))
        loss = world.true_score(world.start) - world.true_score(result.rendered)
        saved = 1 - result.saving.final / result.saving.baseline
        is_claimed = result.verdict in ("no_worse", "improved")
        rows.append(
            (saved, loss > 1e-9, is_claimed, is_claimed and loss >= 0.05, result.usage.calls)
        )
    saved, harmed, claimed, false, calls = zip(*rows, strict=True)
    print(
        f"noise {noise}, {changes}: saved {fmean(saved):.0%}, a harmful cut in {sum(harmed)}, "
        f"no worse in {sum(claimed)}, wrongly in {sum(false)} of {seeds}; {fmean(calls):.0f} calls"
    )


def measure_must_pass(seeds, noise):
    def once(seed):
        dice = Random(seed)

        def run(prompt, task):
            is_yes = (approve(prompt, task) == "yes") != (dice.random() < noise)
            return "yes" if is_yes else "no"

        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            return evolve(
                tickets(), "exact", run=run, propose=reflector(reflect, examples=False),
                strategy=SingleSlot(START), must_pass=vital(), seed=seed, max_concurrency=1,
            ).rendered  # fmt: skip

    results = [*map(once, range(seeds))]
    broken, narrowed = (sum(rule in each for each in results) for rule in (BROAD, NARROW))
    good = sum(all(rule in each for rule in GOOD) for each in results)
    print(f"noise {noise}: of {seeds}, broken {broken}, good edits {good}, narrowed {narrowed}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    count = parser.parse_args().seeds
    measure_must_pass(count, 0.0)
    measure_must_pass(count, 0.1)
    measure(count, 0.0, max_calls=600)
    measure(count, 0.0, max_calls=600, minimize="cost")
    measure(count, 0.05, max_calls=600)
    measure(count, 0.05)
