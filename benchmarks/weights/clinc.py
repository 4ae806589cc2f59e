"""CLINC150 as tasks for the learners, and the real model that they train."""

import json
from random import Random

from evograft import LLMAgent, SingleSlot, Task, local_model, scorer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INTENTS = "balance", "book_flight", "recipe", "weather"
DOMAINS = {
    "banking": "banking",
    "travel": "travel",
    "kitchen_and_dining": "food",
    "auto_and_commute": "car",
}


def tasks(data, labels, split, count, seed):
    """`labels` gives the answer for each intent that is wanted."""
    rows = json.loads((data / "clinc150/data_full.json").read_text(encoding="utf-8"))[split]
    found = [Task(text, labels[intent]) for text, intent in rows if intent in labels]
    return Random(seed).sample(found, min(count, len(found)))


def by_domain(data):
    intents = json.loads((data / "clinc150/domains.json").read_text(encoding="utf-8"))
    return {intent: label for domain, label in DOMAINS.items() for intent in intents[domain]}


def instruction(labels):
    return f"Classify the input. Reply with one of these labels: {', '.join(labels)}."


def arguments(data, labels, seed, training=400, sealed=120):
    """For `evolve`. The sealed tasks are from the test split."""
    return {
        "tasks": tasks(data, labels, "train", training, seed),
        "held_out": tasks(data, labels, "test", sealed, seed),
        "reward": scorer("exact"),
        "agent": LLMAgent(local_model(MODEL, max_tokens=5)),
        "strategy": SingleSlot(instruction(dict.fromkeys(labels.values()))),
        "n_workers": 32,
        "max_calls": 5_000,
        "seed": seed,
    }


def figures(result):
    low, high = result.gain_interval
    scores = f"{result.baseline_reward:.2f} | {result.final_reward:.2f}"
    spend = f"{result.usage.calls:,} | {result.usage.seconds / 60:.1f}"
    return f"{scores} | {low:+.2f} to {high:+.2f} | {spend}"
