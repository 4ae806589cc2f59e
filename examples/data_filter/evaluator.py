"""Train a fixed classifier on the rows that a filter keeps, and score it on clean, unseen rows."""

import json
import subprocess
import sys
from collections import Counter
from string import ascii_lowercase
from typing import NamedTuple

import numpy as np

TOPICS, WORDS, LENGTH = 4, 400, 12
CLEAN, MISLABELLED, SPAM, TEMPLATES, COPIES = 2400, 1200, 600, 120, 15
HELD_OUT = 20_000


class Row(NamedTuple):
    words: np.ndarray
    label: int
    kind: str


def evaluate(path):
    # The candidate can read this file, so the secrets come from unseeded generators instead:
    # how words are spelt, which rows are bad, and the held-out rows.
    rng = np.random.default_rng()
    spelling = ["".join(word) for word in rng.choice(list(ascii_lowercase), (WORDS, 7))]
    rows = dirty_rows(rng)
    shown = [
        {"text": " ".join(spelling[word] for word in row.words), "label": int(row.label)}
        for row in rows
    ]
    kept = [rows[i] for i in checked(run(path, shown), len(rows))]

    before, after = Counter(row.kind for row in rows), Counter(row.kind for row in kept)
    tally = ", ".join(f"{after[kind]} of {before[kind]} {kind}" for kind in sorted(before))
    return {
        "score": accuracy(kept, *texts(HELD_OUT, np.random.default_rng())),
        "feedback": f"Rows kept: {tally}.",
    }


def run(path, rows):
    """The candidate gets a process of its own, and only its last line of JSON comes back."""
    done = subprocess.run(
        [sys.executable, path],
        input=json.dumps(rows),
        capture_output=True,
        text=True,
        timeout=20,
    )
    if done.returncode:
        raise ValueError(f"The program exited with {done.returncode}:\n{done.stderr[-2000:]}")
    try:
        return json.loads(done.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        raise ValueError("The last line that the program prints must be JSON.") from None


def checked(indices, count):
    if not isinstance(indices, list) or not indices:
        raise ValueError("Return a list of at least one row index.")
    for index in indices:
        # isinstance would let True pass as 1.
        if type(index) is not int or not 0 <= index < count:
            raise ValueError(f"{index!r:.100} is not an index from 0 to {count - 1}.")
    if len(set(indices)) != len(indices):
        raise ValueError("Keep each row at most once.")
    return indices


def texts(count, rng):
    """Return texts as word numbers, and their topics. A topic favours every fourth word."""
    topics = rng.permutation(count) % TOPICS
    on_topic = TOPICS * rng.integers(WORDS // TOPICS, size=(count, LENGTH)) + topics[:, None]
    at_random = rng.integers(WORDS, size=(count, LENGTH))
    return np.where(rng.random((count, LENGTH)) < 0.45, on_topic, at_random), topics


def dirty_rows(rng):
    rows = [Row(words, topic, "clean") for words, topic in zip(*texts(CLEAN, rng), strict=True)]
    for words, topic in zip(*texts(MISLABELLED, rng), strict=True):
        rows.append(Row(words, (topic + 1) % TOPICS, "mislabelled"))
    for i in range(SPAM):  # three keywords, over and over
        rows.append(Row(rng.choice(rng.integers(WORDS, size=3), LENGTH), i % TOPICS, "spam"))
    for i in range(TEMPLATES):  # boilerplate on no topic, whose copies differ in their last word
        template = rng.integers(WORDS, size=LENGTH - 1)
        for last in rng.integers(WORDS, size=COPIES):
            rows.append(Row(np.append(template, last), i % TOPICS, "duplicated"))
    return [rows[i] for i in rng.permutation(len(rows))]  # or the order would give the kind away


def accuracy(rows, held_out, topics):
    """Of naive Bayes with add-one smoothing and equal priors."""
    counts = np.ones((WORDS, TOPICS))
    for row in rows:
        np.add.at(counts, (row.words, row.label), 1)
    evidence = np.log(counts / counts.sum(axis=0))
    return float((evidence[held_out].sum(axis=1).argmax(axis=1) == topics).mean())
