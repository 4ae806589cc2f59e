"""Evaluates a candidate: stages it in a cell, and takes it through the evaluator's cascade."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from evograft.core.errors import InputError, Rejected, RunStopped
from evograft.core.evaluation import Evaluation
from evograft.core.paths import matches
from evograft.core.text import trimmed
from evograft.dataloader.source import Source, files_under, is_broad
from evograft.evaluators.program import inside
from evograft.evaluators.program.kinds import Kind, Stage
from evograft.evaluators.program.reading import Contract, Findings, printed_result
from evograft.evaluators.program.surroundings import Surroundings
from evograft.evaluators.program.tampering import TamperCheck
from evograft.evaluators.program.watch import Watch, stamp
from evograft.executors.sandbox.cells import START_SECONDS, Cells, Ended
from evograft.executors.sandbox.settings import Sandbox

ERROR_CHARS = 4_000
_WALLS = (
    "In the sandbox, the evaluator can read {visible} and write only to scratch, with no network "
    "and few environment variables. --allow-read, --allow-write, --allow-network and --pass-env "
    "open more, as does Sandbox(...) in Python."
)


class ProgramEvaluator:
    """Callable from any thread, inside `with evaluator.cells`. Making it loads the evaluator once.

    `private` are paths that candidates must not see, such as the run's folder.
    """

    def __init__(
        self,
        kind: Kind,
        source: Source,
        contract: Contract,
        sandbox: Sandbox,
        private: Sequence[Path],
    ) -> None:
        self._source, self._contract = source, contract
        readable, writable = (
            [Path(p).resolve() for p in each] for each in (sandbox.read, sandbox.write)
        )
        is_open = not is_broad(kind.home) or any(map(kind.home.is_relative_to, readable + writable))
        home = [kind.home] * is_open
        self.walls = _WALLS.format(visible="its own folder" if home else f"no more of {kind.home}")
        self._cells_of = partial(Cells, read=[*home, *kind.files], hidden=private)
        self.cells = self._cells_of(sandbox)
        self.cells.preload([inside.__name__])
        self._own = {Path(name).stem for name in (*source.texts, *map(str, kind.home.iterdir()))}

        unwatched = [*private, *writable, *filter(None, [source.path])]
        self.watch = Watch(_watched(kind, home + readable, unwatched))
        taken = [*(path.resolve() for path in private), kind.home / source.name]
        self._surroundings = Surroundings(kind.home if home else None, taken, writable)
        frozen = (f"{source.name}/{name}" for name in source.files if matches(name, source.frozen))
        self._fixed = [*frozen, *self._surroundings.names]  # in scratch, so they could be replaced
        self._outputs: set[str] | None = None
        folders = [*home, *kind.files, *readable]
        self._tampering = TamperCheck(
            source, folders, kind.files, self._surroundings.names, writable
        )

        stages = kind.stages(self._load(kind, sandbox), contract.cascade)
        self.stages = stages[: len(contract.thresholds) + 1]

    def _load(self, kind: Kind, sandbox: Sandbox) -> Any:
        """Its first imports may take longer than a candidate is allowed."""
        if kind.trial is None:
            return None
        patient = replace(sandbox, timeout=max(sandbox.timeout, START_SECONDS))
        try:
            with self._cells_of(patient) as cells, cells.borrow() as cell:
                self._surroundings.put(cell.scratch)
                ended = cell.run(kind.trial)
            return self._answer(ended, trusted=True)
        except Rejected as fault:
            raise InputError(
                f"The evaluator cannot be loaded.\n{fault.detail}\n{self.walls}"
            ) from None

    def __call__(
        self, texts: Mapping[str, str], seconds: float = math.inf, sealed: bool = False
    ) -> Evaluation:
        """After `seconds`, the job is killed and `TimeoutError` is raised: the run's time is up.

        A user's evaluator has no sealed part, so `sealed` changes nothing.
        """
        deadline = time.monotonic() + seconds
        walled = self.cells.level != "process"
        before = {} if walled else self.watch.intact()
        try:
            evaluation = self._cascade(texts, deadline)
            if evaluation.failure == "tampered" and self._outputs is None:  # just after a resume
                self._cascade(self._source.texts, deadline)
                evaluation = self._cascade(texts, deadline)
        except OSError as error:
            raise RunStopped(f"A candidate could not be staged: {error}.") from error
        if time.monotonic() >= deadline:
            raise TimeoutError
        if touched := next((file for file, old in before.items() if stamp(file) != old), None):
            return Evaluation(failure="tampered", error=f"{touched} was changed meanwhile.")
        return evaluation

    def _cascade(self, texts: Mapping[str, str], deadline: float) -> Evaluation:
        findings = Findings(self._contract, cascading=len(self.stages) > 1)
        evaluation = None
        for number, stage in enumerate(self.stages, 1):
            try:
                findings.add(self._attempts(stage, texts, deadline))
                evaluation = findings.scored(last=number == len(self.stages))
            except Rejected as fault:
                return _after(evaluation, findings.failed(fault), number)
            if number < len(self.stages):
                gate = self._contract.thresholds[number - 1]
                if evaluation.fitness < evaluation.sign * gate:
                    break
        assert evaluation is not None
        return evaluation

    def _attempts(self, stage: Stage, texts: Mapping[str, str], deadline: float) -> Any:
        for _ in range(self._contract.retries):
            try:
                return self._attempt(stage, texts, deadline)
            except Rejected as fault:
                if fault.reason != "failed":
                    raise
        return self._attempt(stage, texts, deadline)

    def _attempt(self, stage: Stage, texts: Mapping[str, str], deadline: float) -> Any:
        source = self._source
        with self.cells.borrow() as cell:
            source.stage(texts, cell.scratch / source.name)
            self._surroundings.put(cell.scratch)
            stamps = {name: stamp(cell.scratch / name, follow=False) for name in self._fixed}
            self._tampering.prepare(texts, cell.scratch, cell.inside)
            work = stage(str(cell.inside / source.name))
            ended = cell.run(self._tampering.audited(work, cell.inside), deadline)
            actions = self._tampering.actions(cell.scratch)
            touched = [n for n, old in stamps.items() if stamp(cell.scratch / n, False) != old]
        if texts == source.texts:  # the user's own program is trusted, so these are outputs
            self._outputs = {*touched, *(self._outputs or ())}
        if touched := [name for name in touched if name not in (self._outputs or ())]:
            raise Rejected(
                "tampered",
                f"{touched[0]} was changed, which the start does not do. If it is only an output "
                "of an earlier run, delete it.",
            )
        self._tampering.check(texts, actions)
        try:
            if isinstance(work, bytes):
                return self._answer(ended, trusted=texts == source.texts)
            return printed_result(finished(ended).stdout)
        except Rejected as fault:
            raise Rejected(fault.reason, fault.detail.replace(f"{cell.inside}/", "")) from None

    def _answer(self, ended: Ended, trusted: bool) -> Any:
        """What the user's own code had to import is imported ahead of later jobs."""
        try:
            answer = json.loads(finished(ended).reply)
            if "raised" in answer:
                raise Rejected("failed", trimmed(answer["raised"], ERROR_CHARS))
            if trusted:
                self.cells.preload(
                    n for n in answer["imported"] if n.split(".")[0] not in self._own
                )
            return answer["value"]
        except (ValueError, TypeError, LookupError, RecursionError):
            raise Rejected("crashed", "It exited before the evaluator had answered.") from None


def _watched(kind: Kind, paths: Sequence[Path], apart: Sequence[Path]) -> Iterator[Path]:
    yield from kind.files
    for path in paths:
        yield from files_under(path.resolve(), apart) if path.is_dir() else [path]


def finished(ended: Ended) -> Ended:
    if ended.failure == "crashed":
        raise Rejected("crashed", ended.complaint(ERROR_CHARS))
    if ended.failure:
        raise Rejected(ended.failure, ended.why)
    return ended


def _after(passed: Evaluation | None, failed: Evaluation, stage: int) -> Evaluation:
    """A program that fails a later stage keeps what it earned, and stands below any that passed."""
    if passed is None or failed.failure == "tampered":
        return failed
    return replace(
        passed,
        metrics={**passed.metrics, f"stage{stage}_passed": 0.0},
        error=failed.error,
        feedback=failed.feedback,
        texts=failed.texts,
        blobs=failed.blobs,
    )
