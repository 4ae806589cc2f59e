"""Intent labelling on a real local model, beside the control of ten balanced examples.

    python -m benchmarks.intents DATA [--tasks banking clinc] [--seeds 0 1 2]

DATA holds `banking77/train.csv` and `clinc150/data_full.json`; `docs/benchmarks.md` says where
to get them. Each run is the real command line, in a process of its own.
"""

import argparse
import csv
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from random import Random

from evograft import LLMAgent, local_model, scorer, tasks_from
from evograft.engine.split import split_tasks
from evograft.operators.placing import with_example

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
START = "You are a helpful assistant."
CALLS = 600
INTENTS = {
    "banking": (
        "card_arrival",
        "exchange_rate",
        "change_pin",
        "terminate_account",
        "lost_or_stolen_phone",
    ),
    "clinc": ("balance", "book_flight", "recipe", "weather"),
}


def rows_of(task, data):
    if task == "banking":
        with (data / "banking77/train.csv").open(newline="", encoding="utf-8") as file:
            pairs = [(row["text"].strip(), row["category"]) for row in csv.DictReader(file)]
    else:
        splits = json.loads((data / "clinc150/data_full.json").read_text(encoding="utf-8"))
        pairs = [pair for split in splits.values() for pair in split]
    return [{"text": text, "label": label} for text, label in pairs if label in INTENTS[task]]


def split_of(rows, seed):
    """The unsealed tasks and the measured sealed ones, as the command line splits them."""
    split = split_tasks(tasks_from(rows), None, 0.3, seed)
    return split.unsealed, split.sealed[: CALLS // 10]


def balanced_prompt(tasks, seed):
    labels = sorted({task.gold for task in tasks})
    piles = {label: [task for task in tasks if task.gold == label] for label in labels}
    chosen = [piles[label].pop() for label in islice(cycle(labels), 10)]
    Random(seed).shuffle(chosen)
    prompt = START
    for task in chosen:
        prompt = with_example(prompt, task.prompt, task.gold)
    return prompt


def answering_model(tasks):
    model = local_model(MODEL)
    model.max_tokens = max(model.count_tokens(task.gold) for task in tasks) + 3
    return model


def accuracy(prompt, tasks, model):
    agent, exact = LLMAgent(model), scorer("exact")
    with ThreadPoolExecutor(16) as pool:
        scores = pool.map(lambda task: exact(task, agent.run(prompt, task)).reward, tasks)
        return sum(scores) / len(tasks)


def evolved(rows, seed, folder):
    folder.mkdir(parents=True)
    (folder / "rows.json").write_text(json.dumps(rows), encoding="utf-8")
    command = [sys.executable, "-m", "evograft", "evolve", str(folder / "rows.json"), "--json"]
    command += ["--model", f"local:{MODEL}", "--start", START, "--max-calls", str(CALLS)]
    command += ["--seed", str(seed), "--run-dir", str(folder / "run")]
    began = time.monotonic()
    with (folder / "progress.txt").open("w") as progress:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=progress, check=True)
    return json.loads(done.stdout), time.monotonic() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=INTENTS, default=[*INTENTS])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument(
        "--out", type=Path, default=Path("benchmarks/out", time.strftime("%F-%H%M"))
    )
    options = parser.parse_args()
    print("| Task | Seed | Start | evograft | Ten examples | Calls | Minutes | Examples kept |")
    print("|---|---|---|---|---|---|---|---|")
    for seed in options.seeds:
        for task in options.tasks:
            rows = rows_of(task, options.data)
            result, seconds = evolved(rows, seed, options.out / f"{task}-{seed}")
            unsealed, sealed = split_of(rows, seed)
            control = accuracy(balanced_prompt(unsealed, seed), sealed, answering_model(unsealed))
            print(
                f"| {task} | {seed} | {result['baseline_reward']:.2f} "
                f"| {result['final_reward']:.2f} | {control:.2f} "
                f"| {result['usage']['calls']} | {seconds / 60:.1f} "
                f"| {result['rendered'].count('Output:')} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
