"""How programs are put on trial: the start, its evaluator and the final measurement."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evograft.api.programs.job import ProgramJob
from evograft.core.errors import InputError
from evograft.core.paths import user_path
from evograft.core.text import listed
from evograft.dataloader.source import Source, read_source
from evograft.engine.finale import Finale
from evograft.engine.finale.afresh import ThenAfresh
from evograft.engine.finale.examined import ThenExamined
from evograft.engine.identity import recorded_identity
from evograft.evaluators.examiner import Examination, Examiner
from evograft.evaluators.program.evaluator import ProgramEvaluator
from evograft.evaluators.program.kinds import kind_of
from evograft.evaluators.program.reading import Contract
from evograft.search.population.search import PopulationSearch
from evograft.strategies.program import Program

LONGEST_PATH = 1_000
_DATA = "data or settings"
_LIKE_A_PATH = re.compile(r"[\w~.:/\\-]*[./][\w/\\-]*")
_INSIDE = (
    "The evaluator lies in the program's folder, where its imports find your original files. "
    "It has to load each candidate from the path that it is given."
)


@dataclass(frozen=True)
class Trial:
    """`brief` is for the model, and `plan` for the user. A change in `watched` is noted."""

    source: Source
    program: Program
    evaluator: ProgramEvaluator | Examination
    identity: Mapping[str, Any]
    finale: Callable[[PopulationSearch], Finale]
    plan: Sequence[str]
    watched: Mapping[str, str] = field(default_factory=dict)
    brief: str = ""
    ensemble: Callable[[Sequence[str]], str | None] | None = None
    data: str = ""  # names the data of which an examiner seals a part


def trial_of(job: ProgramJob, private: Sequence[Path]) -> Trial:
    """Loads a user's evaluator once, in the sandbox, so that its faults are found at no cost."""
    if isinstance(job.evaluate, Examiner):
        recorded = {} if job.run_dir is None else recorded_identity(user_path(job.run_dir))
        return _examined(job, job.evaluate.for_run(recorded.get(_DATA)), private)
    path = path_of(job.start)
    kind = kind_of(job.evaluate, path and path.resolve(), job.base)
    source, program = _start(job, path, [*private, *kind.files])
    if source.path in kind.files and kind.identity != "function":
        raise InputError("The start and the evaluator are the same file. Keep them apart.")
    evaluator = ProgramEvaluator(kind, source, job.contract, job.sandbox, private)
    gates, plan = job.contract.thresholds[: len(evaluator.stages) - 1], []
    if gates:
        stages, listing = len(gates) + 1, ", ".join(f"{gate:g}" for gate in gates)
        plan.append(f"The evaluator is a cascade of {stages} stages, with thresholds {listing}.")
    if source.is_folder and source.path is not None and kind.home.is_relative_to(source.path):
        plan.append(_INSIDE)
    identity = {
        "evaluator": kind.identity,
        "objectives": [*job.contract.objectives.items()],
        "cascade": gates,
        "private metrics": job.contract.private,
    }
    watched = {str(file): held for file, held in evaluator.watch.digests.items()}

    def finale(search: PopulationSearch) -> Finale:
        return ThenAfresh(search, source.render, job.tuning.repeats, evaluator.cells.level)

    return Trial(source, program, evaluator, identity, finale, plan, watched)


def _examined(job: ProgramJob, examiner: Examiner, private: Sequence[Path]) -> Trial:
    plain = Contract()
    if (
        job.contract.objectives
        or job.contract.private
        or [*job.contract.thresholds] != [*plain.thresholds]
    ):
        raise InputError(
            "This evaluator has its own metrics. Leave out objectives, private and thresholds."
        )
    source, program = _start(job, path_of(job.start), private)
    if source.is_folder:
        raise InputError("This evaluator takes one Python file as the start, not a folder.")
    examination = Examination(examiner, source, job.sandbox, private)

    def finale(search: PopulationSearch) -> Finale:
        return ThenExamined(search, source.render, examiner, examination.cells.level)

    identity, plan = {_DATA: examiner.identity}, [examiner.plan]
    ensemble = None if program.enforced else examiner.ensemble
    more = examiner.brief, ensemble, examiner.data
    return Trial(source, program, examination, identity, finale, plan, {}, *more)


def path_of(start: Any) -> Path | None:
    """A text that only looks like a path is one too, lest a typo be evolved as the program."""
    if isinstance(start, Program):
        return None
    if not isinstance(start, str | os.PathLike):
        raise InputError(f"start must be a text, a path or a Program, not {start!r:.60}.")
    if isinstance(start, str) and len(start) > LONGEST_PATH:
        return None
    like_one = not isinstance(start, str) or _LIKE_A_PATH.fullmatch(start)
    exists = os.path.isfile(start) or os.path.isdir(start)
    return Path(start).expanduser() if like_one or exists else None


def _start(job: ProgramJob, path: Path | None, apart: Sequence[Path]) -> tuple[Source, Program]:
    frozen = listed(job.frozen)
    if path is not None:
        source = read_source(path, frozen, apart)
        if job.recorded_start is not None:
            source = source.as_it_was(job.recorded_start)
        texts = source.texts if source.is_folder else source.texts[source.name]
        return source, Program(texts, name=source.name, frozen=frozen, **job.program_options)
    if frozen:
        raise InputError("frozen= is for the files of a folder. In a text, use evolve blocks.")
    program = (
        job.start if isinstance(job.start, Program) else Program(job.start, **job.program_options)
    )
    name = "program" if program.is_folder else next(iter(program.initial()))
    return Source(name, program.is_folder, program.initial()), program
