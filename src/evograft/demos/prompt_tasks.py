"""The prompt methods' demos: routing tickets, and formatting dates for offices that disagree.

The simulated model follows only the last format in its prompt, so no one prompt suits two offices.
"""

from __future__ import annotations

import re
from datetime import date, timedelta
from itertools import product
from random import Random
from typing import Any

from evograft.agents import LLMAgent
from evograft.core.task import Task
from evograft.demos.simulated import SimulatedReflector
from evograft.models import scripted
from evograft.operators.reflect import reflector
from evograft.scoring import scorer
from evograft.strategies import SingleSlot

TEAMS = {"invoice": "billing", "password": "security", "parcel": "shipping"}
OPENINGS = ("Hello.", "Urgent:", "Quick question.", "Me again.")
COMPLAINTS = ("My {} is wrong.", "I lost my {}.", "Where is my {}?", "Please change my {}.")
_RULE = re.compile(r"mention the (\w+) go to (\w+)")

DATE_FORMATS = {"archive": "%Y%m%d", "London": "%d/%m/%Y", "Boston": "%m-%d-%Y"}
_DESK = "|".join(DATE_FORMATS)


async def _route_ticket(prompt: str, task: Task) -> str:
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


def _guess_ticket_lesson(prompt: str) -> str:
    random = Random(prompt)
    return _lesson(random.choice(COMPLAINTS).format(random.choice([*TEAMS])))


def _review(ticket: str, draft: str) -> str:
    return _lesson(ticket) if draft == "general" else ""


def ticket_arguments(method: str = "default") -> dict[str, Any]:
    """Returns the arguments of `evolve`."""
    tasks = [
        Task(f"{opening} {complaint.format(topic)}", TEAMS[topic])
        for opening, complaint, topic in product(OPENINGS, COMPLAINTS, TEAMS)
    ]
    return {
        "tasks": tasks,
        "reward": _reward,
        "run": _route_ticket,
        "propose": reflector(
            SimulatedReflector(_lesson, _guess_ticket_lesson, _review), examples=False
        ),
        "strategy": SingleSlot("Name the team that should get this ticket."),
        "max_calls": 60 if method == "default" else 300,
        "settings": {"embedder": "none"} if method == "mem0" else {},  # to download nothing
        "n_workers": 6,
        "asynchronous": False,
    }


def find_date_rule(text: str) -> str:
    return f"Write dates as {next(form for desk, form in DATE_FORMATS.items() if desk in text)}."


def _guess_date_rule(prompt: str) -> str:
    return Random(prompt).choice(["Be brief.", "Be exact.", *map(find_date_rule, DATE_FORMATS)])


def date_reply(prompt: str) -> str:
    """Answers a task, routes one or reflects, as the prompt asks."""
    if asked := re.search(r": (\d{4}-\d\d-\d\d)(?:\nOutput:)?\Z", prompt):
        form = ["%B %d", *re.findall(r"Write dates as (\S+)\.", prompt)][-1]
        return date.fromisoformat(asked[1]).strftime(form)
    if asked := re.search(rf"<input>\nFor the ({_DESK})", prompt):
        return str(["1", *re.findall(rf"{asked[1]} desk goes to expert (\d+)", prompt)][-1])
    if wrong := re.search(rf"For the ({_DESK}).*\nSent to: \d+\nRight expert: (\d+)", prompt):
        router = prompt.partition("<instructions>\n")[2].partition("\n</instructions>")[0]
        return f"<new>{router}\nWork for the {wrong[1]} desk goes to expert {wrong[2]}.</new>"
    return SimulatedReflector(find_date_rule, _guess_date_rule)(prompt)


def date_arguments() -> dict[str, Any]:
    """Returns the arguments of `evolve`."""
    days = (date(2024, 1, 1) + timedelta(7 * week) for week in range(40))
    tasks = [
        Task(f"For the {desk} desk: {day}", day.strftime(form))
        for day in days
        for desk, form in DATE_FORMATS.items()
    ]
    return {
        "tasks": tasks,
        "reward": scorer("exact"),
        "agent": LLMAgent(scripted(date_reply)),
        "strategy": SingleSlot("Write the date as the desk wants it."),
        "max_calls": 1_500,
        "asynchronous": False,
    }
