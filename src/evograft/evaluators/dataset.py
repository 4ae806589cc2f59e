"""The base of evaluators that score a program on a data set with a sealed test split."""

from __future__ import annotations

import base64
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

from evograft.core.errors import Rejected
from evograft.core.evaluation import Evaluation, SealedTestResult
from evograft.dataloader.source import SourceSnapshot
from evograft.evaluators.job import BYTES, JOB_FILE, run_job_file
from evograft.evaluators.results import read_job_reply, stop_if_not_staged
from evograft.sandbox.pool import SandboxPool
from evograft.sandbox.settings import Sandbox

_BUNDLED_DATA = (  # hidden from candidates, since these data sets include their answers
    "sklearn/datasets/data",
    "sklearn/datasets/tests",
    "scipy/io/arff/tests",
    "skfolio/datasets/data",
    "plotly/package_data/datasets",
)


class SandboxJobRunner(Protocol):
    def __call__(self, job: Callable[..., bytes], /, *arguments: Any) -> bytes:
        """Run `job(path of the candidate, *arguments)` in its own sandboxed process.

        The candidate can read the arguments and forge the reply. Raises `Rejected` if it fails.
        """


class DatasetEvaluator(ABC):
    """Scores a program on data whose labels stay in this process, with a sealed test split.

    It may be called on any thread. It never imports a candidate, and only sends jobs to the
    sandbox.
    """

    start: str
    """A baseline program, for a user who gives none."""
    brief: str
    """The description of the task, the data and the interface for the model's prompt."""
    plan: str
    """How the data was read and split, for the user."""
    identity: str
    """Changes with the data and the settings. A run cannot be resumed under another identity."""
    data: str = ""
    """Identifies the data whatever the settings, so that earlier runs on it can be counted."""
    sealed: tuple[int, str]
    """The size of the sealed part, and its unit, such as `row`."""
    hidden: Sequence[Path] = ()
    """The data files, which the sandbox hides."""
    preload: Sequence[str] = ()
    """Modules that every job needs."""
    answer_mb: float = 0
    """The size of the largest reply of a job, to which the sandbox's output limit is raised."""
    outputs: Sequence[str] = ()
    """The texts of the result's sealed evaluation that become files in the run's folder."""

    @abstractmethod
    def evaluate(self, run_job: SandboxJobRunner, sealed: bool) -> Evaluation:
        """Score a candidate, on the sealed part only if `sealed`. Raise `Rejected` to fail it."""

    @abstractmethod
    def conclude(
        self, start: Evaluation | None, result: Evaluation, trials: Sequence[Evaluation]
    ) -> SealedTestResult:
        """Compare the sealed evaluations of the start and the result.

        `start` is None if it failed, and may be `result` itself. `trials` are the search's first
        evaluation of every program, with only its metrics or failure. The result's comes last.
        """

    def for_run(self, identity: str | None) -> DatasetEvaluator:
        """Return the evaluator for a new run, or for the old run that recorded `identity`."""
        return self

    def ensemble(self, programs: Sequence[str]) -> str | None:
        """Return a program that averages these, given best first, or None if it cannot."""
        return None


class SandboxedDatasetEvaluator:
    """Runs a `DatasetEvaluator`'s jobs in the sandbox. Call it inside `with self.pool`."""

    sandbox_hint = (
        "In the sandbox, a candidate has the installed libraries, and no network or data file."
    )

    def __init__(
        self,
        evaluator: DatasetEvaluator,
        source: SourceSnapshot,
        sandbox: Sandbox,
        private: Sequence[Path],
    ) -> None:
        self._evaluator, self._source = evaluator, source
        uncapped = replace(sandbox, output_mb=max(sandbox.output_mb, evaluator.answer_mb))
        self.pool = SandboxPool(uncapped, hidden=[*private, *evaluator.hidden, *_bundled_data()])
        self.pool.preload([run_job_file.__module__, *evaluator.preload])

    def __call__(
        self, texts: Mapping[str, str], seconds: float = math.inf, sealed: bool = False
    ) -> Evaluation:
        deadline = time.monotonic() + seconds
        try:
            return self._evaluator.evaluate(partial(self._run_job, texts, deadline), sealed)
        except Rejected as error:
            if time.monotonic() >= deadline:
                raise TimeoutError from None
            return Evaluation(failure=error.reason, error=error.detail)

    def _run_job(
        self, texts: Mapping[str, str], deadline: float, job: Callable[..., bytes], *arguments: Any
    ) -> bytes:
        name = self._source.name
        with self.pool.borrow() as process:
            work = partial(job, str(process.inside / name), *arguments)
            with stop_if_not_staged("A candidate"):
                self._source.stage(texts, process.scratch / name)
                # Use a file: data sent through the process would stay in memory for later jobs.
                (process.scratch / JOB_FILE).write_bytes(pickle.dumps(work))
            result = process.run(pickle.dumps(run_job_file), deadline)
        with read_job_reply(result, "it", process.inside) as reply:
            return base64.b64decode(reply["value"][BYTES])


def _bundled_data() -> list[Path]:
    found = [(find_spec(folder.partition("/")[0]), folder) for folder in _BUNDLED_DATA]
    return [Path(spec.origin).parents[1] / at for spec, at in found if spec and spec.origin]
