"""What a method is given, and what it hands to the engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from evograft.core.protocols import Operator, Search, Strategy
from evograft.core.task import Task


@dataclass(frozen=True)
class Problem:
    strategy: Strategy
    tasks: Sequence[Task]  # the unsealed ones
    propose: Callable[..., Any]
    policies: Mapping[str, Any]
    seed: int


@dataclass(frozen=True)
class Parts:
    search: Search
    operators: Mapping[str, Operator]
    models: Mapping[str, Any]  # by role
