"""Runs a user's evaluator of programs (a function, a file or a command) in the sandbox."""

from __future__ import annotations

import json
import math
import os
import pickle
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from io import BytesIO
from itertools import islice
from pathlib import Path
from random import Random, SystemRandom
from typing import Any

from evograft.core.artifact import digest
from evograft.core.errors import InputError, Rejected, RunStopped
from evograft.core.evaluation import Evaluation
from evograft.core.paths import matches_patterns
from evograft.core.secrets import redact, redact_bytes
from evograft.core.text import truncate
from evograft.dataloader import read_text
from evograft.dataloader.source import HOUR, SourceSnapshot, is_too_broad, walk_files, write_file
from evograft.evaluators import job
from evograft.evaluators.job import SandboxJob
from evograft.evaluators.results import CascadeResults, MetricsConfig, parse_printed_result
from evograft.evaluators.tampering import FileWatcher, TamperCheck, content_digest, file_stamp
from evograft.sandbox.access import is_private
from evograft.sandbox.pool import START_SECONDS, SandboxPool, SandboxResult
from evograft.sandbox.settings import Sandbox, search_path

ERROR_CHARS = 4_000
_SANDBOX_HINT = (
    "In the sandbox, the evaluator can read {visible} and write only to scratch, with no network "
    "and few environment variables. --allow-read, --allow-write, --allow-network and --pass-env "
    "open more, as does Sandbox(...) in Python."
)

PLACEHOLDER = "{}"
MAX_SOURCE_CHARS = 10_000_000
Stage = Callable[[str], SandboxJob]
"""The job that evaluates the program at a path."""

MAX_PICKLE_BYTES = 200_000_000

MAX_ENTRIES = 200
MAX_COPIED_BYTES = 2**22


class ProgramEvaluator:
    """Callable from any thread, inside `with evaluator.cells`. Making it loads the evaluator once.

    `private` are paths that candidates must not see, such as the run's folder.
    """

    def __init__(
        self,
        kind: EvaluatorSpec,
        source: SourceSnapshot,
        contract: MetricsConfig,
        sandbox: Sandbox,
        private: Sequence[Path],
    ) -> None:
        self._source, self._contract = source, contract
        readable, writable = (
            [Path(p).resolve() for p in each] for each in (sandbox.read, sandbox.write)
        )
        is_open = not is_too_broad(kind.home) or any(
            map(kind.home.is_relative_to, readable + writable)
        )
        home = [kind.home] * is_open
        self.walls = _SANDBOX_HINT.format(
            visible="its own folder" if home else f"no more of {kind.home}"
        )
        self._cells_of = partial(SandboxPool, read=[*home, *kind.files], hidden=private)
        self.cells = self._cells_of(sandbox)
        self.cells.preload([job.__name__])
        self._own = {Path(name).stem for name in (*source.texts, *map(str, kind.home.iterdir()))}

        unwatched = [*private, *writable, *filter(None, [source.path])]
        self.watch = FileWatcher(_watched_files(kind, home + readable, unwatched))
        taken = [*(path.resolve() for path in private), kind.home / source.name]
        self._surroundings = EvaluatorFiles(kind.home if home else None, taken, writable)
        frozen = (
            f"{source.name}/{name}"
            for name in source.files
            if matches_patterns(name, source.frozen)
        )
        self._fixed = [*frozen, *self._surroundings.names]  # in scratch, so they could be replaced
        self._outputs: set[str] | None = None
        folders = [*home, *kind.files, *readable]
        self._tampering = TamperCheck(
            source, folders, kind.files, self._surroundings.names, writable
        )

        stages = kind.stages(self._load(kind, sandbox), contract.cascade)
        self.stages = stages[: len(contract.thresholds) + 1]

    def _load(self, kind: EvaluatorSpec, sandbox: Sandbox) -> Any:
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
        if touched := next((file for file, old in before.items() if file_stamp(file) != old), None):
            return Evaluation(failure="tampered", error=f"{touched} was changed meanwhile.")
        return evaluation

    def _cascade(self, texts: Mapping[str, str], deadline: float) -> Evaluation:
        findings = CascadeResults(self._contract, cascading=len(self.stages) > 1)
        evaluation = None
        for number, stage in enumerate(self.stages, 1):
            try:
                findings.add(self._attempts(stage, texts, deadline))
                evaluation = findings.scored(last=number == len(self.stages))
            except Rejected as fault:
                return _merge_failed_stage(evaluation, findings.failed(fault), number)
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
            stamps = {name: file_stamp(cell.scratch / name, follow=False) for name in self._fixed}
            self._tampering.prepare(texts, cell.scratch, cell.inside)
            work = stage(str(cell.inside / source.name))
            ended = cell.run(self._tampering.audited(work, cell.inside), deadline)
            actions = self._tampering.actions(cell.scratch)
            touched = [n for n, old in stamps.items() if file_stamp(cell.scratch / n, False) != old]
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
            return parse_printed_result(require_finished(ended).stdout)
        except Rejected as fault:
            raise Rejected(fault.reason, fault.detail.replace(f"{cell.inside}/", "")) from None

    def _answer(self, ended: SandboxResult, trusted: bool) -> Any:
        """What the user's own code had to import is imported ahead of later jobs."""
        try:
            answer = json.loads(require_finished(ended).reply)
            if "raised" in answer:
                raise Rejected("failed", truncate(answer["raised"], ERROR_CHARS))
            if trusted:
                self.cells.preload(
                    n for n in answer["imported"] if n.split(".")[0] not in self._own
                )
            return answer["value"]
        except (ValueError, TypeError, LookupError, RecursionError):
            raise Rejected("crashed", "It exited before the evaluator had answered.") from None


def _watched_files(
    kind: EvaluatorSpec, paths: Sequence[Path], apart: Sequence[Path]
) -> Iterator[Path]:
    yield from kind.files
    for path in paths:
        yield from walk_files(path.resolve(), apart) if path.is_dir() else [path]


def require_finished(ended: SandboxResult) -> SandboxResult:
    if ended.failure == "crashed":
        raise Rejected("crashed", ended.error_text(ERROR_CHARS))
    if ended.failure:
        raise Rejected(ended.failure, ended.why)
    return ended


def _merge_failed_stage(passed: Evaluation | None, failed: Evaluation, stage: int) -> Evaluation:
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


@dataclass(frozen=True)
class EvaluatorSpec:
    """`home` is the evaluator's folder, and `files` are the evaluator itself.

    `trial` is a job that loads it and calls nothing. `stages` takes that job's answer, and whether
    a cascade is wanted.
    """

    identity: str
    home: Path
    files: Sequence[Path]
    trial: bytes | None
    stages: Callable[[Any, bool], list[Stage]]


def resolve_evaluator(evaluator: Any, start: Path | None, base: Path) -> EvaluatorSpec:
    """Paths in a command are relative to `base`."""
    if isinstance(evaluator, os.PathLike):
        evaluator = [os.fspath(evaluator)]
    elif isinstance(evaluator, str):
        evaluator = [evaluator] if os.path.isfile(base / evaluator) else split_command(evaluator)
    parts = [*evaluator] if isinstance(evaluator, list | tuple) else [evaluator]
    if parts and all(map(callable, parts)):
        return _function_spec(parts)
    if not parts or not all(isinstance(part, str | os.PathLike) for part in parts):
        raise InputError(
            "The evaluator must be a function of a path, a Python file with evaluate(path), or a "
            f"command that prints JSON, not {evaluator!r:.60}."
        )
    words = [*map(os.fspath, parts)]
    if len(words) == 1 and words[0].lower().endswith(".py"):
        return _file_spec(base / Path(words[0]).expanduser())
    return _command_spec(words, start, base)


def _pickle_job(work: Callable[..., Any], *arguments: Any) -> bytes:
    return pickle.dumps(partial(job.run_job, work, *arguments))


def _file_job(file: Path, source: str, name: str, path: str) -> bytes:
    """Until now the file is a `Path`, which on a worker leads to its copy."""
    return _pickle_job(job.call_file, str(file), source, name, path)


def _file_spec(path: Path) -> EvaluatorSpec:
    source, file = read_text(path), path.resolve()
    if len(source) > MAX_SOURCE_CHARS:
        raise InputError(f"{path} is past the limit of {MAX_SOURCE_CHARS:,} characters.")
    _refuse_secret(redact(source) != source, str(path))

    def stages(names: list[str], cascade: bool) -> list[Stage]:
        staged = [name for name in names if name != "evaluate"] if cascade else []
        if not staged and "evaluate" not in names:
            raise InputError(
                f"{path} has no function evaluate(path). Add one or, if it is a script that "
                f'prints JSON, give the command: "python {path}".'
            )
        return [partial(_file_job, file, source, name) for name in staged or names[:1]]

    trial = _pickle_job(job.list_functions, str(file), source)
    return EvaluatorSpec(f"file {digest(source)}", file.parent, [file], trial, stages)


def _function_spec(functions: list[Callable[..., Any]]) -> EvaluatorSpec:
    copies = [*map(_pickle_by_value, functions)]
    _refuse_secret(any(redact_bytes(each) != each for each in copies), "The evaluator")
    module = sys.modules.get(getattr(functions[0], "__module__", ""))
    file = Path(getattr(module, "__file__", None) or "notebook").resolve()
    stages: list[Stage] = [partial(_pickle_job, job.call_function, each) for each in copies]
    trial = _pickle_job(job.load_function, copies[0])
    files = [file] if file.exists() else []
    return EvaluatorSpec("function", file.parent, files, trial, lambda *_: stages)


def split_command(command: str) -> list[str]:
    _refuse_secret(redact(command) != command, "The command")
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"The command cannot be read: {error}.") from None
    if operator := next((word for word in words if word in ("|", "&&", "||", ">", "<", ";")), ""):
        raise InputError(
            f"The command has a {operator}, but runs with no shell. Put it in a script."
        )
    return words


def _command_spec(words: list[str], start: Path | None, base: Path) -> EvaluatorSpec:
    _refuse_secret(redact(line := shlex.join(words)) != line, "The evaluator's command")
    named = {at: (base / w).absolute() for at, w in enumerate(words) if os.path.isfile(base / w)}
    if 0 not in named and not shutil.which(words[0], path=search_path()):
        raise InputError(f"The evaluator {words[0]!r} is neither a file nor a command on the PATH.")
    if 0 in named and not os.access(named[0], os.X_OK):
        raise InputError(
            f"The evaluator {words[0]} is not executable. Run `chmod +x` on it, or give it in "
            "quotes after its interpreter."
        )
    parts = [named.get(at, word) for at, word in enumerate(words)]
    if not any(PLACEHOLDER in word for word in words):
        if not named and start == base.resolve():
            raise InputError(
                f"The command {line!r} would run on your original files. Put {{}} where each "
                'candidate\'s folder goes, as in "make -C {} bench".'
            )
        parts.append(PLACEHOLDER)
    scripts = [file for at, file in named.items() if at] or [*named.values()]
    files = [file.resolve() for file in scripts if file.resolve() != start]

    def stage(path: str) -> SandboxJob:
        return [str(part).replace(PLACEHOLDER, path) for part in parts]

    home = files[0].parent if files else base.resolve()
    contents = digest([content_digest(file) for file in files])
    return EvaluatorSpec(f"command {line} ({contents})", home, files, None, lambda *_: [stage])


def _refuse_secret(found: bool, what: str) -> None:
    if found:
        raise InputError(f"{what} holds a secret key, which candidates could read. Take it out.")


def _pickle_by_value(function: Callable[..., Any]) -> bytes:
    """By value: to import the function's module in the sandbox would run the user's script."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            """A copied generator would repeat its draws, so that noise looked exact."""
            kind = type(value)
            if kind in (Random, SystemRandom):
                return kind, ()
            if kind.__module__.startswith("numpy.random") and hasattr(value, "random"):
                generator = getattr(value, "bit_generator", None)
                return (import_module("numpy.random").default_rng if generator else kind), ()
            return super().reducer_override(value)

    name = getattr(getattr(function, "func", function), "__module__", "")
    module = None if name in cloudpickle.list_registry_pickle_by_value() else sys.modules.get(name)
    if module:
        cloudpickle.register_pickle_by_value(module)
    try:
        Pickler(stream := BytesIO()).dump(function)
    except Exception as error:
        raise InputError(
            f"The evaluator has to be copied into the sandbox, but cannot be: {error}. Have it "
            "make such objects itself, or put it in a file with evaluate(path)."
        ) from None
    finally:
        if module:
            cloudpickle.unregister_pickle_by_value(module)
    if len(data := stream.getvalue()) > MAX_PICKLE_BYTES:
        raise InputError(
            f"The evaluator holds more than the limit of {MAX_PICKLE_BYTES:,} bytes. "
            "Have it read its data from a file."
        )
    return data


class EvaluatorFiles:
    """Small things are copies, which an evaluator may overwrite. Large ones are links."""

    def __init__(
        self, folder: Path | None, apart: Collection[Path], shared: Collection[Path]
    ) -> None:
        self._links: dict[str, Path] = {}
        self._folders: list[str] = []
        self._files: dict[str, tuple[bytes, int]] = {}
        self._room = MAX_COPIED_BYTES
        entries = sorted(folder.iterdir(), key=Path.is_dir) if folder else []
        wanted = (
            e for e in entries if e.name[0] != "." and e.name != "__pycache__" and e not in apart
        )
        for entry in islice(wanted, MAX_ENTRIES):
            special = any(path.is_relative_to(entry) for path in (*apart, *shared))
            if special or not self._copy(entry):
                self._links[entry.name] = entry

    def _copy(self, entry: Path) -> bool:
        with suppress(OSError):
            spare = MAX_ENTRIES - len(self._files) - len(self._folders)
            tree = [entry, *islice(entry.rglob("*"), spare)]
            named = {str(path.relative_to(entry.parent)): path for path in tree}
            files = {name: path for name, path in named.items() if path.is_file()}
            size = sum(path.stat().st_size for path in files.values())
            if len(tree) > spare or size > self._room or any(map(Path.is_symlink, tree)):
                return False
            if any(map(is_private, tree)):  # behind a link, the sandbox keeps it hidden
                return False
            self._files |= {
                n: (path.read_bytes(), path.stat().st_mode) for n, path in files.items()
            }
            self._folders += [name for name, path in named.items() if path.is_dir()]
            self._room -= size
            return True
        return False

    @property
    def names(self) -> list[str]:
        return [*self._links, *self._files]

    def put(self, scratch: Path) -> None:
        for name in self._folders:
            (scratch / name).mkdir(parents=True, exist_ok=True)
        for name, (data, mode) in self._files.items():
            write_file(scratch / name, data, mode, age=HOUR)
        for name, target in self._links.items():
            (scratch / name).symlink_to(target)
