"""Formatting dates for three offices that want conflicting formats.

The simulated model follows only the last format in its prompt, so no one prompt suits two offices.
"""

from __future__ import annotations

import re
from datetime import date, timedelta
from random import Random
from typing import Any

from evograft.agents import LLMAgent
from evograft.core.task import Task
from evograft.demos.simulated import SimulatedReflector
from evograft.models import scripted
from evograft.scoring import scorer
from evograft.strategies import SingleSlot

FORMS = {"archive": "%Y%m%d", "London": "%d/%m/%Y", "Boston": "%m-%d-%Y"}
_DESK = "|".join(FORMS)


def rule_for(text: str) -> str:
    return f"Write dates as {next(form for desk, form in FORMS.items() if desk in text)}."


def _guess(prompt: str) -> str:
    return Random(prompt).choice(["Be brief.", "Be exact.", *map(rule_for, FORMS)])


def reply(prompt: str) -> str:
    """Answers a task, routes one or reflects, as the prompt asks."""
    if asked := re.search(r"Input: .*: (\d{4}-\d\d-\d\d)\nOutput:\Z", prompt):
        form = ["%B %d", *re.findall(r"Write dates as (\S+)\.", prompt)][-1]
        return date.fromisoformat(asked[1]).strftime(form)
    if asked := re.search(rf"<input>\nFor the ({_DESK})", prompt):
        return str(["1", *re.findall(rf"{asked[1]} desk goes to expert (\d+)", prompt)][-1])
    if wrong := re.search(rf"For the ({_DESK}).*\nSent to: \d+\nRight expert: (\d+)", prompt):
        router = prompt.partition("<instructions>\n")[2].partition("\n</instructions>")[0]
        return f"<new>{router}\nWork for the {wrong[1]} desk goes to expert {wrong[2]}.</new>"
    return SimulatedReflector(rule_for, _guess)(prompt)


def arguments() -> dict[str, Any]:
    """Returns the arguments of `evolve`."""
    days = (date(2024, 1, 1) + timedelta(7 * week) for week in range(40))
    tasks = [
        Task(f"For the {desk} desk: {day}", day.strftime(form))
        for day in days
        for desk, form in FORMS.items()
    ]
    return {
        "tasks": tasks,
        "reward": scorer("exact"),
        "agent": LLMAgent(scripted(reply)),
        "strategy": SingleSlot("Write the date as the desk wants it."),
        "max_calls": 1_500,
        "asynchronous": False,
    }
