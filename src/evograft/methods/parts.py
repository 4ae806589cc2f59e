"""What a method is, what it is given, and what it hands to the engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from evograft.core.protocols import Operator, Search, Strategy
from evograft.core.task import Task

if TYPE_CHECKING:
    from evograft.operators.write import Coder
    from evograft.search.population.archive import Archive


@dataclass(frozen=True)
class Problem:
    strategy: Strategy
    tasks: Sequence[Task]  # the unsealed ones
    propose: Callable[..., Any]
    policies: Mapping[str, Any]
    seed: int


@dataclass(frozen=True)
class ProgramProblem:
    """`settings` is an instance of the method's own. `ensemble` pools programs, if it can."""

    coder: Coder
    settings: Any
    has_notes: bool = False
    ensemble: Callable[[Sequence[str]], str | None] | None = None


@dataclass(frozen=True)
class ProgramParts:
    """`operators` join `edit`, `rewrite` and `repair`. With `recalls`, they read its lessons."""

    archive: Archive[Any]
    operators: Mapping[str, Operator] = field(default_factory=dict)
    recalls: bool = False


@dataclass(frozen=True)
class Parts:
    search: Search
    operators: Mapping[str, Operator]
    models: Mapping[str, Any]  # by role


@dataclass(frozen=True)
class NoSettings:
    pass


@dataclass(frozen=True)
class Method:
    """An entry of `evograft methods`, with the functions that assemble it."""

    evolves: str
    feedback: str
    pick_when: str
    departures: Sequence[str]
    fidelity: Literal["mechanism", "reconstruction", "analogue"] = "mechanism"
    kind: Literal["search", "solver", "memory", "learner"] = "search"
    settings: type[Any] = NoSettings
    takes_notes: bool = False
    on_tasks: Callable[[Problem], Parts] | None = None
    on_programs: Callable[[ProgramProblem], ProgramParts] | None = None
