"""A program that sets `x`, an evaluator that reads it, and models that write it."""

import re
import runpy
from itertools import count
from pathlib import Path

import evograft  # by its lazy names, since every evaluation imports this file

START = "x = 0\n"
EVALUATOR = """\
import runpy

def evaluate(path):
    return {"combined_score": runpy.run_path(path)["x"]}
"""


def score(path):
    return runpy.run_path(path)["x"]


def fenced(program):
    return f"```python\n{program}\n```"


def current(prompt):
    return prompt.rpartition("# The current program\n")[2].split("```")[1].partition("\n")[2]


def add_one(prompt):
    return fenced(re.sub(r"x = (\d+)", lambda found: f"x = {int(found[1]) + 1}", current(prompt)))


def counting():
    numbers = count(1)
    return lambda prompt: fenced(f"x = {next(numbers)}")


def go(programs, evaluate=score, start=START, **options):
    """Has a model write these programs, one after another. Returns the result and the model."""
    model = evograft.scripted([fenced(program) for program in programs])
    options = {"iterations": len(programs), "n_workers": 1, "asynchronous": False} | options
    return evograft.evolve_program(start, evaluate, model=model, **options), model


def prompts(model):
    return ["\n".join(each["content"] for each in request.messages) for request in model.requests]


def project(**files):
    """Writes files into a folder of their own, with `_` for the dot in their names."""
    for name, text in files.items():
        (path := Path("project", ".".join(name.rsplit("_", 1)))).parent.mkdir(exist_ok=True)
        path.write_text(text)
    return Path("project").resolve()
