"""What a method is given, and what it hands to the engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from evograft.core.protocols import Operator, Search, Strategy
from evograft.core.task import Task
from evograft.search.population.members import Archive
from evograft.strategies.program import Program


@dataclass(frozen=True)
class Problem:
    strategy: Strategy
    tasks: Sequence[Task]  # the unsealed ones
    propose: Callable[..., Any]
    policies: Mapping[str, Any]
    seed: int


@dataclass(frozen=True)
class ProgramProblem:
    """`writers` gives each model's role and weight. `settings` are the method's own."""

    program: Program
    writers: Mapping[str, float]
    goal: str
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class ProgramParts:
    archive: Archive
    operators: Mapping[str, Operator]


@dataclass(frozen=True)
class Parts:
    search: Search
    operators: Mapping[str, Operator]
    models: Mapping[str, Any]  # by role
