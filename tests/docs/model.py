"""The simulated model of the manual. It does only what its prompt says, on `examples/`."""

import csv

from tests import toy
from tests.apps import shop
from tests.docs.pages import ROOT

with (ROOT / "examples/messages.csv").open() as file:
    LABELS = {row["message"]: row["label"] for row in csv.DictReader(file)}
MISTAKES = {
    "noise": ("repair", "Anything that disturbs a tenant by its sound is noise, not a repair."),
    "parking": ("payment", "Anything about cars, bays or permits is parking, even if it costs."),
}
"""For a label, what the model says in its place until its prompt holds the rule."""


def reflect_on_messages(prompt):
    failures = prompt.partition("<case>")[2].partition("\nPassed (")[0]
    labels = {label for message, label in LABELS.items() if message in failures}
    rules = [rule for label, (_, rule) in MISTAKES.items() if label in labels]
    return "".join(f"<add>{rule}</add>" for rule in rules if rule not in prompt) or "<no_edit/>"


def sort_message(prompt):
    label = LABELS[max(LABELS, key=prompt.rfind)]
    mistake, rule = MISTAKES.get(label, (label, ""))
    return label if rule in prompt else mistake


def answer(prompt):
    if "Score: N" in prompt:
        return "Score: 7"
    if "already tidy" in prompt:
        return "<no_edit/>"
    if any(message in prompt for message in LABELS):
        return reflect_on_messages(prompt) if "<case>" in prompt else sort_message(prompt)
    if "price list" in prompt:
        return shop.answer(prompt)
    return toy.answer(f"a b c {prompt}")
