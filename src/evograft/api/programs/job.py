"""What is asked of the run of a program, from whichever interface."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evograft.api.checks import MAX_WORKERS
from evograft.core.artifact import Artifact
from evograft.core.errors import InputError, check_number
from evograft.core.protocols import Executor
from evograft.core.steps import Limits
from evograft.core.text import listed
from evograft.engine.events import Event
from evograft.evaluators.program.reading import LARGEST, Contract
from evograft.executors import Threads
from evograft.executors.sandbox.settings import Sandbox
from evograft.methods.parts import Method
from evograft.operators.evaluate import Review
from evograft.search.population.search import Tuning

WORKERS = 4
DEFAULT_ITERATIONS = 100


@dataclass(frozen=True)
class ProgramJob:
    """Paths in `evaluate` are relative to `base`. `private` are files that may hold keys."""

    start: Any
    evaluate: Any
    model: Any
    limits: Limits = field(default_factory=lambda: Limits(WORKERS, slots(WORKERS, None)))
    contract: Contract = field(default_factory=Contract)
    tuning: Tuning = field(default_factory=Tuning)
    sandbox: Sandbox = field(default_factory=Sandbox)
    goal: str = ""
    frozen: Iterable[str] = ()
    repair_start: bool = False
    method: str | Method = "default"
    settings: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[str | os.PathLike[str]] = ()
    embedder: Any = "auto"
    evolve_prompts: bool = False
    lockstep: bool = False
    run_dir: str | os.PathLike[str] | None = None
    executor: str | Executor = "threads"
    seed: int = 0
    on_event: Callable[[Event], None] | None = None
    base: Path = Path()
    private: Sequence[Path] = ()
    program_options: Mapping[str, Any] = field(default_factory=dict)
    recorded_start: Artifact | None = None  # on a resume, the result may have been applied since
    judges: Any = None
    review: Review = field(default_factory=Review)


def slots(n_workers: int, evaluators: int | None, executor: object = "threads") -> int:
    check_number("n_workers", n_workers, 1, MAX_WORKERS // 2, whole=True)
    if evaluators is None:
        is_here = executor == "threads" or isinstance(executor, Threads)
        evaluators = min(n_workers, os.cpu_count() or 1) if is_here else n_workers
    check_number("evaluators", evaluators, 1, MAX_WORKERS // 2, whole=True)
    return n_workers + evaluators


def contract_of(objectives: Any, private: Iterable[str], thresholds: Sequence[float]) -> Contract:
    objectives = objectives or {}
    if not isinstance(objectives, Mapping) or not {*map(str, objectives.values())} <= {
        "max",
        "min",
    }:
        raise InputError(
            f'objectives must be like {{"accuracy": "max", "seconds": "min"}}, not {objectives!r}.'
        )
    for each in (gates := listed(thresholds)):
        check_number("A threshold", each, -LARGEST, LARGEST)
    return Contract(dict(objectives), listed(private), gates)
