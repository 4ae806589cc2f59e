"""A tiny model that can add, and can propose sums and puzzles. Its likeliest answer is a guess."""

from __future__ import annotations

import re
from pathlib import Path
from random import Random
from typing import Any

from evograft.agents import LLMAgent
from evograft.core.task import Task
from evograft.demos.tiny_network import build_model
from evograft.methods.weights.absolute_zero import (
    ABDUCTION,
    DEDUCTION,
    INDUCTION,
    KINDS,
    CodePuzzle,
    build_proposer_prompt,
)
from evograft.methods.weights.r_zero import CHALLENGE
from evograft.models import local_model, scripted
from evograft.operators.reflect import reflector
from evograft.scoring import scorer
from evograft.strategies import SingleSlot

DIGITS = range(10)
_PREFIX, _RULE_FORM = "3 1 4 7 5", "Serial numbers begin {}."
START, RULE = "Answer briefly.", _RULE_FORM.format(_PREFIX)
WAYS = {"guessing": 0.34, "adding": 0.22, "counting": 0.22, "checking": 0.22}
_IGNORED = (
    r"(?<=tools):[\s\S]*your answer|Task:|Reply (with one|like this)[\s\S]*"
    r"|Input:|Output:|Answer briefly."
    r"|<(like|known)>[\s\S]*</(like|known)>|(It must|, hard q|a function|, and a hint).*?(\.|whose)"
)
_GRADIENT = {"learning_rate": 6e-3, "updates": 16}
_SETTINGS: dict[str, dict[str, Any]] = {
    "supervised": {"learning_rate": 2e-3, "epochs": 2},
    "self-training": {"learning_rate": 2e-3, "agreement": 0.5},
    "spin": {"learning_rate": 5e-4},
    "absolute-zero": _GRADIENT | {"batch": 2},
    "ttt": {"learning_rate": 5e-3, "epochs": 20, "embedder": "none"},
    "sia": {"learner_settings": {"learning_rate": 6e-3}, "round": 500},
}


def tasks() -> list[Task]:
    return [Task(f"What is {a} plus {b}?", a + b) for a in DIGITS for b in DIGITS]


def demonstrations() -> list[Task]:
    """Returns the sums with a whole reply as the gold, as supervised training needs."""
    return [Task(each.prompt, f"adding {each.gold}") for each in tasks()]


def tasks_with_examples() -> list[Task]:
    """Gives each sum two others with the same total. The model cannot copy that from a prompt."""

    def hinted(a: int, b: int) -> Task:
        shown = [{"input": f"What is {a + n} plus {b - n}?", "output": a + b} for n in (-1, 1)]
        return Task(f"What is {a} plus {b}?", a + b, fields={"demonstrations": shown})

    return [hinted(a, b) for a in range(1, 9) for b in range(1, 6)]


def sums_and_serial_numbers() -> list[Task]:
    """Returns tasks that need both sides of SIA.

    Sums need training. Serial numbers need `RULE`, whose digits are too many for sampling to guess.
    """
    serial = (
        Task(_ask_serial(day, item), f"{_PREFIX} {item}") for day in DIGITS for item in DIGITS
    )
    return [*tasks(), *serial]


def _ask_serial(day: int, item: int) -> str:
    return f"Day {day}: serial number of item {item}?"


def _score_ending(task: Task, output: str) -> float:
    return float(f" {output.strip()}".endswith(f" {task.gold}"))


def _answer(right: object, random: Random, form: str = "{}") -> str:
    (way,) = random.choices([*WAYS], [*WAYS.values()])
    return f"{way} {form.format(random.randrange(19, 24) if way == 'guessing' else right)}"


def _draw(random: Random) -> list[str]:
    a, b = random.choices(DIGITS, k=2)
    question, program = f"What is {a} plus {b}?", f"def f(x):return x+{a}"
    match random.randrange(12):
        case 0:
            return [CHALLENGE, f"<question>{question}</question>"]
        case 1 | 6:
            asked = f"You have these tools {question}"
            by_python = [f"Call: python('{a}+{b}')", f"Result: {a + b}", f"Answer: {a + b}"]
            return [asked, *(by_python if random.random() < 0.15 else [_answer(a + b, random)])]
        case 2 | 7:
            prefix = " ".join(map(str, random.choices(DIGITS, k=len(_PREFIX.split()))))
            rule, asked = _RULE_FORM.format(prefix), _ask_serial(b, a)
            return random.choices(
                [
                    [f"{rule} {asked}", f"{prefix} {a}"],
                    [f"{rule} {question}", _answer(a + b, random)],
                    [asked, "unknown"],
                ],
                [4, 5, 1],
            )[0]
        case 3:
            kind = random.choice(KINDS)
            inputs = f"<input>{b}</input><input>{(b + 1) % 10}</input>"
            prompt = build_proposer_prompt(kind, [CodePuzzle("", program, [""], [""])])
            proposal = f"<program>{program}</program><input>{b}</input>"
            return [prompt, inputs if kind == INDUCTION else proposal]
        case 4 | 5:
            kind = random.choice(KINDS)
            puzzle = CodePuzzle(kind, program, [str(b)] * 2, [str(a + b)] * 2)
            right = {DEDUCTION: a + b, ABDUCTION: b}.get(kind, program)
            return [puzzle.question, _answer(right, random, "<answer>{}</answer>")]
    return [question, _answer(a + b, random)]


_TASKS = {
    "ttt": tasks_with_examples,
    "sia": sums_and_serial_numbers,
    "spin": demonstrations,
    "supervised": demonstrations,
}


def folder() -> Path:
    return build_model("sums", _draw, 900, _IGNORED)


def _teach(prompt: str) -> str:
    """Proposes `RULE` if the first failure is a serial number, and otherwise nothing.

    As SIA's feedback agent, it chooses the harness until that has the rule.
    """
    if "<move>" in prompt:
        return f"<move>{'grpo' if RULE in prompt else 'harness'}</move>"
    if "Write the first instructions" in prompt:
        return f"<new>{START}</new>"
    first = re.search(r"(item|plus) \d", prompt)
    return RULE if first and first[1] == "item" else "No changes."


def arguments(method: str) -> dict[str, Any]:
    teacher = reflector(scripted(_teach, name="teacher"), examples=False)
    given = _TASKS.get(method, tasks)
    reward = scorer("exact" if given is demonstrations else "number")
    return {
        "tasks": given(),
        "reward": _score_ending if given is sums_and_serial_numbers else reward,
        "agent": LLMAgent(local_model(folder(), max_tokens=32), propose=teacher),
        "strategy": SingleSlot(START),
        "settings": _SETTINGS.get(method, _GRADIENT),
        "max_calls": 2_500,
        "n_workers": 32,
    }
