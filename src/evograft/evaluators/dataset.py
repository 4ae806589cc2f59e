"""The base of evaluators that score a program on a data set with a sealed test split."""

from __future__ import annotations

import base64
import json
import math
import pickle
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from evograft.core.errors import Rejected, RunStopped
from evograft.core.evaluation import Evaluation, SealedTestResult
from evograft.core.text import truncate
from evograft.dataloader.source import SourceSnapshot
from evograft.evaluators import job as inside
from evograft.evaluators.program import ERROR_CHARS, require_finished
from evograft.sandbox.pool import SandboxPool
from evograft.sandbox.settings import Sandbox

_JOB = ".evograft-job"
_BUNDLED_DATA = (  # well-known data sets, with their answers
    "sklearn/datasets/data",
    "sklearn/datasets/tests",
    "scipy/io/arff/tests",
    "skfolio/datasets/data",
    "plotly/package_data/datasets",
)


class SandboxJobRunner(Protocol):
    def __call__(self, job: Callable[..., bytes], /, *arguments: Any) -> bytes:
        """Run `job(path of the candidate, *arguments)` in a sandboxed process of its own.

        The candidate can read the arguments and forge the answer. Raises `Rejected` if it fails.
        """


class DatasetEvaluator(ABC):
    """Runs in our process, on any thread. It never imports a candidate: it can only `ask` it."""

    start: str
    """A plain program, for a user who brings none."""
    brief: str
    """The task, the data and the interface, for the model."""
    plan: str
    """How the data was read and split, for the user."""
    identity: str
    """Differs if the data or a setting does, so that a resume is refused."""
    data: str = ""
    """The same for all runs on this data, whatever their settings, so that they can be counted."""
    sealed: tuple[int, str]
    """The size of the sealed part, and its unit, such as `row`."""
    hidden: Sequence[Path] = ()
    preload: Sequence[str] = ()
    """Modules that every job needs."""
    answer_mb: float = 0
    outputs: Sequence[str] = ()
    """The texts of the result's sealed evaluation that become files in the run's folder."""

    @abstractmethod
    def examine(self, ask: SandboxJobRunner, sealed: bool) -> Evaluation:
        """Unless `sealed`, nothing of the sealed part is used. `Rejected` fails the candidate."""

    @abstractmethod
    def conclude(
        self, start: Evaluation | None, result: Evaluation, trials: Sequence[Evaluation]
    ) -> SealedTestResult:
        """From the sealed evaluations: `start` is None if it failed, and may be `result` itself.

        `trials` are the search's first evaluation of every program, with only metrics or a failure.
        The result's comes last.
        """

    def for_run(self, identity: str | None) -> DatasetEvaluator:
        """The examiner for a new run or, given the `identity` that it recorded, for an old one."""
        return self

    def ensemble(self, programs: Sequence[str]) -> str | None:
        """One program that pools the answers of these, the best first, if answers can be pooled."""
        return None


class SandboxedDatasetEvaluator:
    """An examiner with its sandbox. Callable from any thread, inside `with examination.cells`."""

    walls = "In the sandbox, a candidate has the installed libraries, and no network or data file."

    def __init__(
        self,
        examiner: DatasetEvaluator,
        source: SourceSnapshot,
        sandbox: Sandbox,
        private: Sequence[Path],
    ) -> None:
        self._examiner, self._source = examiner, source
        uncapped = replace(sandbox, output_mb=max(sandbox.output_mb, examiner.answer_mb))
        self.cells = SandboxPool(uncapped, hidden=[*private, *examiner.hidden, *_bundled_data()])
        self.cells.preload([__name__, *examiner.preload])

    def __call__(
        self, texts: Mapping[str, str], seconds: float = math.inf, sealed: bool = False
    ) -> Evaluation:
        deadline = time.monotonic() + seconds
        try:
            return self._examiner.examine(partial(self._ask, texts, deadline), sealed)
        except Rejected as fault:
            if time.monotonic() >= deadline:
                raise TimeoutError from None
            return Evaluation(failure=fault.reason, error=fault.detail)

    def _ask(
        self, texts: Mapping[str, str], deadline: float, job: Callable[..., bytes], *arguments: Any
    ) -> bytes:
        name = self._source.name
        with self.cells.borrow() as cell:
            work = partial(job, str(cell.inside / name), *arguments)
            try:
                self._source.stage(texts, cell.scratch / name)
                # By file, since what passes through a cell stays in the memory of its later jobs.
                (cell.scratch / _JOB).write_bytes(pickle.dumps(work))
            except OSError as error:
                raise RunStopped(f"A candidate could not be staged: {error}.") from error
            ended = cell.run(pickle.dumps(_do_job), deadline)
        try:
            answer = json.loads(require_finished(ended).reply)
            if "raised" in answer:
                told = answer["raised"].replace(f"{cell.inside}/", "")
                raise Rejected("failed", truncate(told, ERROR_CHARS))
            return base64.b64decode(answer["value"][inside.BYTES])
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise Rejected("crashed", "It exited before it had answered.") from None


def _do_job() -> str:
    """Runs in the sandbox, before any code of the candidate."""
    work = pickle.loads(Path(_JOB).read_bytes())
    Path(_JOB).unlink()
    return inside.run_job(work)


def _bundled_data() -> list[Path]:
    found = [(find_spec(folder.partition("/")[0]), folder) for folder in _BUNDLED_DATA]
    return [Path(spec.origin).parents[1] / at for spec, at in found if spec and spec.origin]
