"""The public tasks of `benchmarks.real`: their rows, starting prompts and scorers."""

import csv
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from difflib import SequenceMatcher
from random import Random

from evograft import Score, Task, scorer

TRAINING, TEST = 160, 96
INTENTS = (
    "card_arrival",
    "card_delivery_estimate",
    "get_physical_card",
    "order_physical_card",
    "pending_top_up",
    "top_up_failed",
    "top_up_reverted",
    "verify_top_up",
)
ANNOTATION = re.compile(r"<<([^<>]*)>>")
LONGEST_STEP = 60  # characters
LONGEST_WORD = 8  # letters


@dataclass(frozen=True)
class Benchmark:
    """`split` takes the data folder, and returns the training tasks and the test tasks."""

    start: str
    split: Callable
    reward: Callable


def banking77(data):
    """Balanced samples of the authors' own training and test files."""
    random, seen = Random(0), set()

    def sample(name, count):
        with (data / "banking77" / name).open(newline="", encoding="utf-8") as file:
            labels = {row["text"].strip(): row["category"] for row in csv.DictReader(file)}
        tasks = []
        for intent in INTENTS:
            texts = [text for text, label in labels.items() if label == intent and text not in seen]
            tasks += [Task(text, intent) for text in random.sample(texts, count // len(INTENTS))]
        seen.update(task.prompt for task in tasks)
        return random.sample(tasks, count)

    return sample("train.csv", TRAINING), sample("test.csv", TEST)


def cmudict(data):
    """Words that have one pronunciation. A second is listed as `word(2)`."""
    lines = (data / "cmudict/cmudict-en-us.dict").read_text(encoding="utf-8").splitlines()
    entries = dict(line.split(" ", 1) for line in lines)
    return split_of(
        Task(word, phonemes)
        for word, phonemes in entries.items()
        if word.isalpha() and len(word) <= LONGEST_WORD and f"{word}(2)" not in entries
    )


def gsm8k(data):
    """One short step of each solution, with its calculator annotation cut out as the answer."""
    random, annotations = Random(0), {}
    for line in (data / "gsm8k/test.jsonl").read_text(encoding="utf-8").splitlines():
        steps = [
            (ANNOTATION.sub("", step).strip(), found[0])
            for step in json.loads(line)["answer"].splitlines()
            if len(found := ANNOTATION.findall(step)) == 1
        ]
        if short := [step for step in steps if len(step[0]) <= LONGEST_STEP]:
            annotations.setdefault(*random.choice(short))
    return split_of(Task(step, annotation) for step, annotation in annotations.items())


def split_of(tasks):
    chosen = Random(0).sample([*tasks], TRAINING + TEST)
    return chosen[:TRAINING], chosen[TRAINING:]


def phonemes_matched(task, output):
    """The F1 score of the phonemes that match in order."""
    matcher = SequenceMatcher(None, task.gold.split(), output.upper().split(), autojunk=False)
    if matcher.ratio() == 1:
        return Score(1.0, "Correct.")
    return Score(matcher.ratio(), f"Expected {task.gold!r}, but got {output!r}.")


def same_but_for_spaces(task, output):
    return scorer("exact")(Task(task.prompt, task.gold.replace(" ", "")), output.replace(" ", ""))


BENCHMARKS = {
    "banking77": Benchmark(
        f"Label the customer's message with one of these intents: {', '.join(INTENTS)}. "
        "Reply with the intent alone.",
        banking77,
        scorer("exact"),
    ),
    "cmudict": Benchmark(
        "Write the American English pronunciation of the word in ARPAbet, as the CMU Pronouncing "
        "Dictionary does, without stress digits. For example, cat is K AE T. "
        "Reply with the phonemes alone, separated by spaces.",
        cmudict,
        phonemes_matched,
    ),
    "gsm8k": Benchmark(
        "Extract the calculation from this step of a solution, in the form expression=result, "
        "such as 2+3=5. Reply with the calculation alone.",
        gsm8k,
        same_but_for_spaces,
    ),
}
