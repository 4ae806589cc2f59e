"""A simulated teacher for the apprentice. It knows the shop's rules, and half of its records."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from random import Random
from typing import Any

from evograft.agents.tools.agent import ToolAgent
from evograft.core.task import Task
from evograft.demos.acting import Plan, next_move, task_in
from evograft.demos.author import last
from evograft.demos.tiny import apprentice
from evograft.environments.shop import PRODUCTS, STREETS, Shop
from evograft.models import local_model, scripted
from evograft.operators.reflector import reflector
from evograft.strategies import SingleSlot

CUSTOMERS, KNOWN_PRODUCTS = 15, PRODUCTS[:3]
_CHANGE = re.compile(r"(?m)^((?!find_|get_)\w+\(.*?\)) -> (?!Error)")


class Foreman:
    def __init__(self, seed: int) -> None:
        self._random = Random(seed)

    def __call__(self, prompt: str) -> str:
        if "Find out what can be done" in prompt:
            return next_move(self._explore(), prompt)
        if "<others>" in prompt:
            return apprentice.LESSONS[task_in(prompt).split()[0]]
        if "You have these tools" in prompt:
            with suppress(ValueError):  # a call failed
                return next_move(apprentice.serve(task_in(prompt)), prompt)
            return "Answer: It cannot be done."
        if seen := last("exploration", prompt):
            return self._tasks(seen)
        if "<verdict>" in prompt:
            return f"<verdict>{'no' if 'Error' in prompt else 'yes'}</verdict>"
        if reference := last("reference", prompt):
            attempt = last("attempt", prompt) or ""
            done = _CHANGE.findall(attempt) == _CHANGE.findall(reference)
            score = (100 if done else 20) - 10 * attempt.count("Error")
            return f"<done>{'yes' if done else 'no'}</done><score>{max(0, score)}</score>"
        if "Label every step" in prompt:
            return _labels(prompt)
        if "<sound>" in prompt:
            return "<sound>1</sound>"
        kind = (last("request", prompt) or "").split()[0]
        saw_it_done = re.search(r"Reward (1|0\.[6-9])", prompt)
        return f"<lesson>{apprentice.LESSONS[kind]}</lesson>" if saw_it_done else "I see no lesson."

    def _explore(self) -> Plan:
        yield f"find_orders('C{self._random.randint(1, CUSTOMERS)}')"
        yield f"get_stock('{self._random.choice(KNOWN_PRODUCTS)}')"
        return "Orders and stock."

    def _tasks(self, seen: str) -> str:
        """The last cannot be done."""
        pending, delivered = json.loads(seen.splitlines()[0].partition(" -> ")[2])
        number, product = pending["id"], re.findall(r"product='(\w+)'", seen)[0]
        requests = (
            f"Cancel order {number}.",
            f"Refund the delivered order of {delivered['customer']}.",
            f"Send order {number} to {number - 50} {STREETS[number % 3]} instead.",
            f"Bring the {product} stock up to {self._random.randrange(10, 35, 5)}.",
            f"Cancel order {delivered['id']}.",
        )
        return "".join(
            f"<task><query>{request}</query><confidence>0.9</confidence>"
            f"<calls>{next(apprentice.serve(request))}</calls></task>"
            for request in requests
        )


def _labels(prompt: str) -> str:
    """In a failure, looking things up was progress, and so was a cancellation that was wanted."""
    fine = "find_|get_|receive" + "|cancel" * ("<request>\nCancel" in prompt)
    labels = []
    for number, step in re.findall(r'(?s)<step n="(\d+)">(.*?)</step>', prompt):
        good = "Error" not in step and ("attempt succeeded." in prompt or re.search(fine, step))
        labels.append(f'<label n="{number}">{"GOOD" if good else "BAD"}</label>')
    return "".join(labels)


def unexplored() -> list[Task]:
    """The shop's tasks that are about records which the foreman never looks at."""

    def is_known(arguments: dict[str, Any]) -> bool:
        if "order_id" in arguments:
            return bool(arguments["order_id"] <= 100 + 2 * CUSTOMERS)
        return arguments["product"] in KNOWN_PRODUCTS

    return [task for task in Shop().tasks() if not is_known(task.gold[0][1])]


def arguments(seed: int = 0) -> dict[str, Any]:
    teacher = scripted(Foreman(seed), name="foreman")
    pupil = local_model(apprentice.folder(), max_tokens=24)
    settings = {"updates": 12, "measure_every": 2, "learning_rate": 2e-3, "embedder": "none"}
    # The default holds back about six tasks. They may all be of the kinds that are learned last,
    # and then no update is committed.
    settings |= {"validation": 12}
    return {
        "tasks": [],
        "held_out": unexplored(),
        "agent": ToolAgent(
            pupil, "shop", tool_calls="text", max_steps=5, propose=reflector(teacher)
        ),
        "strategy": SingleSlot("Do what is asked."),
        "settings": settings | {"explorations": 12, "per_exploration": 5},
        "max_calls": 10_000,
        "n_workers": 32,
        "seed": seed,
    }


def with_demonstrations() -> dict[str, Any]:
    given = arguments()
    expert, sealed = given["agent"].propose.model, given["held_out"]
    settings = {"expert": expert, "updates": 4, "batch": 16, "step_batch": 4, "learning_rate": 3e-3}
    return given | {"tasks": [t for t in Shop().tasks() if t not in sealed], "settings": settings}
