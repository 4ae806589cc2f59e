"""Routing support tickets, with a simulated model that knows only what its prompt tells it."""

from __future__ import annotations

import re
from itertools import product
from random import Random
from typing import Any

from evograft.core.task import Task
from evograft.demos.simulated import SimulatedReflector
from evograft.operators.reflect import reflector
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


def _rule(text: str) -> str:
    topic = next(topic for topic in TEAMS if topic in text)
    return f"Tickets that mention the {topic} go to {TEAMS[topic]}."


def _lesson(ticket: str) -> str:
    """Returns the right rule for three complaints in four, and useless advice for the other."""
    topic = next(topic for topic in TEAMS if topic in ticket)
    return f"Be patient about the {topic}." if "Where is" in ticket else _rule(topic)


def _guess(prompt: str) -> str:
    random = Random(prompt)
    return _lesson(random.choice(COMPLAINTS).format(random.choice([*TEAMS])))


def _review(ticket: str, draft: str) -> str:
    return _lesson(ticket) if draft == "general" else ""


def arguments(method: str = "default") -> dict[str, Any]:
    """Returns the arguments of `evolve`."""
    tasks = [
        Task(f"{opening} {complaint.format(topic)}", TEAMS[topic])
        for opening, complaint, topic in product(OPENINGS, COMPLAINTS, TEAMS)
    ]
    return {
        "tasks": tasks,
        "reward": _reward,
        "run": _run,
        "propose": reflector(SimulatedReflector(_lesson, _guess, _review), examples=False),
        "strategy": SingleSlot("Name the team that should get this ticket."),
        "max_calls": 60 if method == "default" else 300,
        "settings": {"embedder": "none"}
        if method == "mem0"
        else {},  # so that nothing is downloaded
        "n_workers": 6,
        "asynchronous": False,
    }
