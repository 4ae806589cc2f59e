"""Checks the arguments of `evolve_program`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from evograft.core.evaluation import DEFAULT_THRESHOLDS, Direction
from evograft.core.protocols import Executor
from evograft.core.steps import RunLimits
from evograft.core.text import as_list
from evograft.engine.run import Event, Run
from evograft.methods.base import Method
from evograft.strategies.program import Program

if TYPE_CHECKING:
    from evograft.sandbox.settings import Sandbox


def prepare_program(
    start: str | os.PathLike[str] | Program,
    evaluate: Any,
    *,
    model: Any,
    goal: str = "",
    objectives: Mapping[str, Direction] | None = None,
    private: Iterable[str] = (),
    frozen: Iterable[str] = (),
    thresholds: Sequence[float] = DEFAULT_THRESHOLDS,
    repeats: int = 3,
    repair_start: bool = False,
    sandbox: Sandbox | None = None,
    method: str | Method = "default",
    settings: Mapping[str, Any] | None = None,
    notes: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = (),
    embedder: str | Callable[[list[str]], Any] | None = "auto",
    evolve_prompts: bool = False,
    asynchronous: bool = True,
    iterations: int | None = None,
    n_workers: int = 4,
    evaluators: int | None = None,
    patience: int | None = None,
    target_score: float | None = None,
    max_calls: int | None = None,
    max_tokens: int | None = None,
    max_cost: float | None = None,
    max_seconds: float | None = None,
    call_timeout: float = 600.0,
    run_dir: str | os.PathLike[str] | None = None,
    executor: str | Executor = "threads",
    seed: int = 0,
    on_event: Callable[[Event], None] | None = None,
) -> Run:
    """Improve a text, file or folder against an evaluator, which runs in the sandbox.

    `evaluate` is a function of a path, a Python file with `evaluate(path)`, or a command that
    prints JSON. `model` may map several models to their weights. The start and the winner are
    evaluated afresh at the end. Naming an existing `run_dir` resumes it. `docs/programs.md`
    describes every argument.
    """
    # Late, since a run on tasks needs none of it.
    from evograft.build.programs import ProgramJob, assemble, contract_of, slots
    from evograft.sandbox.settings import Sandbox
    from evograft.search.population import PopulationConfig

    limits = RunLimits(
        n_workers,
        slots(n_workers, evaluators, executor),
        iterations=iterations,
        patience=patience,
        target_score=target_score,
        max_calls=max_calls,
        max_tokens=max_tokens,
        max_cost=max_cost,
        max_seconds=max_seconds,
        call_timeout=call_timeout,
    )
    job = ProgramJob(
        start,
        evaluate,
        model,
        limits,
        contract_of(objectives, private, thresholds),
        PopulationConfig(repeats),
        sandbox or Sandbox(),
        goal=goal,
        frozen=frozen,
        repair_start=repair_start,
        method=method,
        settings=settings or {},
        notes=as_list(notes),
        embedder=embedder,
        evolve_prompts=evolve_prompts,
        lockstep=not asynchronous,
        run_dir=run_dir,
        executor=executor,
        seed=seed,
        on_event=on_event,
    )
    return assemble(job)
