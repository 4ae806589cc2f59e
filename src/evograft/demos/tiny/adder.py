"""A tiny model that can add, but whose likeliest way of answering is to guess."""

from __future__ import annotations

from pathlib import Path
from random import Random
from typing import Any

from evograft.agents import LLMAgent
from evograft.core.task import Task
from evograft.demos.tiny.network import built
from evograft.models import local_model
from evograft.scoring import scorer
from evograft.strategies import SingleSlot

DIGITS = range(10)
WAYS = {"guessing": 0.34, "adding": 0.22, "counting": 0.22, "checking": 0.22}
_UNREAD = "Input:|Output:|Answer briefly."
_SETTINGS: dict[str, dict[str, Any]] = {"supervised": {"epochs": 8}, "grpo": {"updates": 12}}


def tasks() -> list[Task]:
    return [Task(f"What is {a} plus {b}?", a + b) for a in DIGITS for b in DIGITS]


def _answer(total: int, random: Random) -> str:
    (way,) = random.choices([*WAYS], [*WAYS.values()])
    return f"{way} {random.randrange(19, 24) if way == 'guessing' else total}"


def folder() -> Path:
    every = tasks()

    def draw(random: Random) -> list[str]:
        task = random.choice(every)
        return [task.prompt, _answer(task.gold, random)]

    return built("adder", draw, 500, _UNREAD)


def arguments(method: str) -> dict[str, Any]:
    return {
        "tasks": tasks(),
        "reward": scorer("number"),
        "agent": LLMAgent(local_model(folder(), max_tokens=8)),
        "strategy": SingleSlot("Answer briefly."),
        "settings": {"learning_rate": 2e-3} | _SETTINGS[method],
        "max_calls": 2_000,
        "n_workers": 32,
    }
