"""Routing support tickets, with a simulated model that knows only what its prompt tells it."""

from __future__ import annotations

import re
from itertools import product
from typing import Any

from evograft.core.task import Task
from evograft.operators.reflector import reflector
from evograft.strategies import SingleSlot

TEAMS = {"invoice": "billing", "password": "security", "parcel": "shipping"}
OPENINGS = ("Hello.", "Urgent:", "Quick question.", "Me again.")
COMPLAINTS = ("My {} is wrong.", "I lost my {}.", "Where is my {}?", "Please change my {}.")
_RULE = re.compile(r"mention the (\w+) go to (\w+)")


async def _run(prompt: str, task: Task) -> str:
    known = [team for topic, team in _RULE.findall(prompt) if topic in task.prompt]
    return known[-1] if known else "general"


async def _reward(task: Task, output: str) -> float:
    return float(output == task.gold)


async def _reflect(prompt: str) -> str:
    """Finds the right rule for three complaints in four, and writes filler for the other."""
    case = prompt[prompt.index("<case>") : prompt.index("</case>")]
    topic = next(topic for topic in TEAMS if topic in case)
    if "Where is" in case:
        return f"<add>Be patient about the {topic}.</add>"
    rule = f"Tickets that mention the {topic} go to {TEAMS[topic]}."
    return f"<why>Nothing says who handles the {topic}.</why><add>{rule}</add>"


def arguments() -> dict[str, Any]:
    """For `evolve`."""
    tasks = [
        Task(f"{opening} {complaint.format(topic)}", TEAMS[topic])
        for opening, complaint, topic in product(OPENINGS, COMPLAINTS, TEAMS)
    ]
    return {
        "tasks": tasks,
        "reward": _reward,
        "run": _run,
        "propose": reflector(_reflect, examples=False),
        "strategy": SingleSlot("Name the team that should get this ticket."),
        "max_calls": 60,
        "n_workers": 6,
        "asynchronous": False,
    }
