"""Runs OpenEvolve projects unchanged, without OpenEvolve."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evograft.api.blocking import block_on
from evograft.api.programs.assembly import assemble
from evograft.api.programs.trial import path_of
from evograft.core.errors import InputError
from evograft.core.paths import user_path
from evograft.engine.result import Result
from evograft.engine.run import execute
from evograft.integrations.openevolve import output
from evograft.integrations.openevolve.config import Config
from evograft.integrations.openevolve.project import job_of, models_of

__all__ = ["EvolutionResult", "run_evolution"]


@dataclass(frozen=True)
class EvolutionResult:
    """`best_score` is None if no program worked. `result` is evograft's own, with the verdict."""

    best_code: str
    best_score: float | None
    metrics: dict[str, float]
    output_dir: str
    result: Result


def run_evolution(
    initial_program: str | os.PathLike[str] | list[str],
    evaluator: Any,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    iterations: int | None = None,
    output_dir: str | os.PathLike[str] | None = None,
) -> EvolutionResult:
    """The program is a path, code or lines. The evaluator is a path, code or a function."""
    if not isinstance(config, str | os.PathLike | Mapping | None):
        raise InputError(f"config must be the path of a YAML file, or a dict, not {config!r:.60}.")
    settings = (
        Config.read(user_path(config))
        if isinstance(config, str | os.PathLike)
        else Config(config or {})
    )
    given = "\n".join(initial_program) if isinstance(initial_program, list) else initial_program
    path = path_of(given)
    folder = user_path(output_dir or output.beside(path or Path("program")))
    run_dir, models = output.new_run_in(folder), models_of(settings)
    if isinstance(evaluator, str) and "def evaluate" in evaluator:
        (file := folder / f"evaluator-{run_dir.name}" / "evaluator.py").parent.mkdir(parents=True)
        file.write_text(evaluator, encoding="utf-8")
        evaluator = file
    job = job_of(settings, path or given, evaluator, models, None)
    limits = job.limits if iterations is None else replace(job.limits, iterations=iterations)
    run = assemble(replace(job, limits=limits, run_dir=run_dir, private=[*job.private, folder]))
    if warning := settings.warning():
        warnings.warn(warning.removeprefix("Warning: "), stacklevel=2)
    result = block_on(execute(run))
    output.write_best(folder, settings, result)
    return EvolutionResult(
        result.rendered, result.final_reward, result.metrics, str(folder), result
    )
