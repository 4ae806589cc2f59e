"""Runs a user's evaluator of programs (a function, a file or a command) in the sandbox."""

from __future__ import annotations

import math
import os
import pickle
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from io import BytesIO
from itertools import chain
from pathlib import Path
from random import Random, SystemRandom
from typing import TYPE_CHECKING, Any

from evograft.core.artifact import digest
from evograft.core.errors import InputError, Rejected
from evograft.core.evaluation import Evaluation
from evograft.core.paths import user_path
from evograft.core.secrets import redact, redact_bytes
from evograft.dataloader import read_text
from evograft.dataloader.source import SourceSnapshot, is_too_broad, walk_files
from evograft.evaluators import job
from evograft.evaluators.diagnosis import FinishedJob, diagnose, list_warnings
from evograft.evaluators.job import SandboxJob
from evograft.evaluators.needs import EvaluatorFiles, EvaluatorNeeds, FolderOverlay
from evograft.evaluators.results import (
    CascadeResults,
    MetricsConfig,
    parse_printed_result,
    read_job_reply,
    require_finished,
    stop_if_not_staged,
)
from evograft.evaluators.tampering import (
    FileWatcher,
    JobOptions,
    TamperCheck,
    content_digest,
    file_stamp,
)
from evograft.sandbox.pool import START_SECONDS, SandboxPool, SandboxProcess, SandboxResult
from evograft.sandbox.settings import Sandbox, search_path

if TYPE_CHECKING:
    from evograft.models.proxy.server import ModelProxy

PLACEHOLDER = "{}"  # in a command, the path of the candidate
MAX_SOURCE_CHARS = 10_000_000
MAX_PICKLE_BYTES = 200_000_000
_SANDBOX_HINT = (
    "In the sandbox, the evaluator can read {visible} and write only to scratch, with no network "
    "and few environment variables. --allow-read, --allow-write, --allow-network and --pass-env "
    "open more, as does Sandbox(...) in Python."
)
Stage = Callable[[str], SandboxJob]
"""Returns the job that evaluates the program at a path."""


@dataclass(frozen=True)
class _CascadeRun:
    """One pass of a candidate through the stages. Each of its `jobs` is added when it ends."""

    texts: Mapping[str, str]
    deadline: float
    options: JobOptions
    is_diagnosed: bool = False
    jobs: list[FinishedJob] = field(default_factory=list)


class ProgramEvaluator:
    """Scores candidates with a user's evaluator in the sandbox, stage by stage if it is a cascade.

    Constructing it loads the evaluator once. Call it from any thread, inside `with self.pool`.
    `private` are paths that candidates must not see, such as the run's folder. `make_proxy` is
    given the code of the evaluator and the start, and returns a proxy if that may call a model.
    With `suffix`, the evaluator is given a single file under that extension.
    """

    def __init__(
        self,
        spec: EvaluatorSpec,
        source: SourceSnapshot,
        config: MetricsConfig,
        sandbox: Sandbox,
        private: Sequence[Path],
        make_proxy: Callable[[Iterable[bytes]], ModelProxy | None],
        suffix: str,
    ) -> None:
        self._source, self._config, self._suffix = source, config, suffix
        self.needs = EvaluatorNeeds(spec.home, spec.files, spec.inline, source.texts.values())
        self._environment = self.needs.variables | self.needs.toolchain_variables
        self._is_first = True
        readable = [*(Path(path).resolve() for path in sandbox.read), *self.needs.folders]
        writable = [Path(path).resolve() for path in sandbox.write]
        is_opened = any(map(spec.home.is_relative_to, readable + writable))
        home = [spec.home] if is_opened or not is_too_broad(spec.home) else []
        visible = "its own folder" if home else f"no more of {spec.home}"
        self.sandbox_hint = _SANDBOX_HINT.format(visible=visible)
        excluded = [*(path.resolve() for path in private), spec.home / source.name]
        beside = EvaluatorFiles(spec.home if home else None, excluded, writable)
        scripts = (file.read_bytes() for file in spec.files if file.suffix and file.is_file())
        start = (text.encode(errors="replace") for text in source.texts.values())
        self.proxy = make_proxy(chain([spec.load_job or b""], scripts, start, beside.modules))
        self._make_pool = partial(
            SandboxPool,
            read=[*home, *spec.files, *self.needs.folders],
            tools=self.needs.tools,
            hidden=private,
            listens=bool(self.proxy),
        )
        self.pool = self._make_pool(sandbox)
        self.pool.preload([job.__name__])
        self._own_modules = {
            Path(name).stem for name in (*source.texts, *map(str, spec.home.iterdir()))
        }

        unwatched = [*private, *writable, *filter(None, [source.path])]
        self.watcher = FileWatcher(chain(spec.files, _list_files(home + readable, unwatched)))
        folders = [*home, *spec.files, *readable]
        self._staged: list[EvaluatorFiles | FolderOverlay] = [beside]
        if home and spec.identity != "function" and self.needs.may_write_beside_itself:
            opened = [*readable, *writable, *(Path(entry).resolve() for entry in sys.path)]
            overlay = FolderOverlay(spec.home, excluded[:-1], writable, opened)
            if self.pool.level != "process" and not overlay.is_too_large:
                self._staged.append(overlay)
                self._environment[job.HOME_VARIABLE] = overlay.folder
        staged = [name for each in self._staged for name in each.names]
        self._tampering = TamperCheck(source, folders, spec.files, staged, writable)

        stages = spec.make_stages(self._load(spec, sandbox), config.cascade)
        self.stages = stages[: len(config.thresholds) + 1]

    def _load(self, spec: EvaluatorSpec, sandbox: Sandbox) -> Any:
        """Load the evaluator with a longer time limit, since its first imports may be slow."""
        if spec.load_job is None:
            return None
        sandbox = replace(sandbox, timeout=max(sandbox.timeout, START_SECONDS))
        try:
            with self._make_pool(sandbox) as pool, pool.borrow() as process:
                for files in self._staged:
                    files.stage(process.scratch)
                with self._serve(process, {}) as environment:
                    result = process.run(spec.load_job, environment=environment)
            return self._read_value(result, process.inside, trusted=True)
        except Rejected as error:
            message = f"The evaluator cannot be loaded.\n{error.detail}\n{self.sandbox_hint}"
            raise InputError(message) from None

    def __call__(
        self, texts: Mapping[str, str], seconds: float = math.inf, options: JobOptions | None = None
    ) -> Evaluation:
        """Evaluate a candidate. After `seconds`, the run's time left, raise `TimeoutError`.

        Only the first evaluation is diagnosed, and only if it is that of the start.
        """
        deadline, options = time.monotonic() + seconds, options or JobOptions()
        is_diagnosed, self._is_first = self._is_first and texts == self._source.texts, False
        before = self.watcher.require_unchanged() if self.pool.level == "process" else {}
        with stop_if_not_staged("A candidate"):
            evaluation = self._run_cascade(_CascadeRun(texts, deadline, options, is_diagnosed))
            if evaluation.failure == "tampered" and not self._tampering.has_seen_start:
                # The run was just resumed, so learn again what the start does.
                self._run_cascade(_CascadeRun(self._source.texts, deadline, options))
                evaluation = self._run_cascade(_CascadeRun(texts, deadline, options))
        if time.monotonic() >= deadline:
            raise TimeoutError
        if changed := next((file for file, old in before.items() if file_stamp(file) != old), None):
            return Evaluation(failure="tampered", error=f"{changed} was changed meanwhile.")
        return evaluation

    def _run_cascade(self, run: _CascadeRun) -> Evaluation:
        found = replace(self._run_stages(run), warnings=list_warnings(run.jobs))
        return diagnose(found, run.jobs, self.pool, self._source) if run.is_diagnosed else found

    def _run_stages(self, run: _CascadeRun) -> Evaluation:
        results = CascadeResults(self._config, cascading=len(self.stages) > 1)
        evaluation = None
        for number, stage in enumerate(self.stages, 1):
            is_last = number == len(self.stages)
            try:
                results.add(self._run_with_retries(stage, run))
                evaluation = results.to_evaluation(is_last)
            except Rejected as error:
                return _merge_failed_stage(evaluation, results.to_failure(error), number)
            thresholds = self._config.thresholds
            if not is_last and evaluation.fitness < evaluation.sign * thresholds[number - 1]:
                break
        assert evaluation is not None
        return evaluation

    def _run_with_retries(self, stage: Stage, run: _CascadeRun) -> Any:
        for _ in range(self._config.retries):
            try:
                return self._run_stage(stage, run)
            except Rejected as error:
                if error.reason != "failed":
                    raise
        return self._run_stage(stage, run)

    def _run_stage(self, stage: Stage, run: _CascadeRun) -> Any:
        source, texts = self._source, run.texts
        with self.pool.borrow() as process:
            source.stage(texts, process.scratch / source.name)
            for files in self._staged:
                files.stage(process.scratch)
            work = stage(str(process.inside / self._name_candidate(process.scratch)))
            if not isinstance(work, bytes) and isinstance(last := self._staged[-1], FolderOverlay):
                work = [last.locate(word, process.inside) for word in work]
            with self._serve(process, texts) as environment:
                if run.is_diagnosed and isinstance(work, bytes):
                    environment[job.LOG_VARIABLE] = "1"
                result, actions = self._tampering.run(
                    process, texts, work, run.deadline, environment, run.options
                )
        run.jobs.append(FinishedJob(result, process.inside, process.tmp_inside))
        self._tampering.check(texts, actions)
        try:
            if isinstance(work, bytes):
                return self._read_value(result, process.inside, trusted=texts == source.texts)
            return parse_printed_result(require_finished(result).stdout)
        except Rejected as error:
            raise Rejected(error.reason, error.detail.replace(f"{process.inside}/", "")) from None

    def _name_candidate(self, scratch: Path) -> str:
        """Return the staged candidate's name, or that of a link to it with the wanted suffix."""
        name = self._source.name
        if self._source.is_folder or name.endswith(self._suffix):
            return name
        (link := scratch / f"{Path(name).stem}{self._suffix}").unlink(missing_ok=True)
        link.symlink_to(name)
        return link.name

    @contextmanager
    def _serve(self, process: SandboxProcess, texts: Mapping[str, str]) -> Iterator[dict[str, str]]:
        """Yield a job's variables, with those by which it reaches a model, if it may."""
        if self.proxy is None:
            yield {**self._environment}
            return
        with self.proxy.serve(process.listener, "\n".join(texts.values())) as session:
            yield self._environment | session.environment

    def _read_value(self, result: SandboxResult, scratch: Path, trusted: bool) -> Any:
        """Return a job's value. If only the user's code ran, preload its libraries from now on."""
        with read_job_reply(result, "the evaluator", scratch) as reply:
            imported = reply["imported"] if trusted else ()
            self.pool.preload(n for n in imported if n.split(".")[0] not in self._own_modules)
            return reply["value"]


def _list_files(paths: Sequence[Path], excluded: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        yield from walk_files(path.resolve(), excluded) if path.is_dir() else [path]


def _merge_failed_stage(passed: Evaluation | None, failed: Evaluation, stage: int) -> Evaluation:
    """Keep the scores of the stages that passed. The program ranks below one that passed more."""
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
    """Describes how to run a user's function, file or command as jobs in the sandbox.

    `home` is the evaluator's folder, and `files` are its code. `load_job` loads it without calling
    it. `make_stages` takes that job's value, and whether a cascade is wanted. `inline` is the
    code that no file holds: a pickled function, or the words of a command.
    """

    identity: str
    home: Path
    files: Sequence[Path]
    load_job: bytes | None
    make_stages: Callable[[Any, bool], list[Stage]]
    inline: bytes = b""


def resolve_evaluator(evaluator: Any, start: Path | None, base: Path) -> EvaluatorSpec:
    """Return the spec of whatever the user gave as the evaluator. Paths are relative to `base`."""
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
        return _file_spec(base / user_path(words[0]))
    return _command_spec(words, start, base)


def split_command(command: str) -> list[str]:
    """Split a command into words. Refuse secrets, and operators that would need a shell."""
    refuse_secret(redact(command) != command, "The command")
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"The command cannot be read: {error}.") from None
    if operator := next((word for word in words if word in ("|", "&&", "||", ">", "<", ";")), ""):
        raise InputError(
            f"The command has a {operator}, but runs with no shell. Put it in a script."
        )
    return words


def _file_spec(path: Path) -> EvaluatorSpec:
    source, file = read_text(path), path.resolve()
    if len(source) > MAX_SOURCE_CHARS:
        raise InputError(f"{path} is past the limit of {MAX_SOURCE_CHARS:,} characters.")
    refuse_secret(redact(source) != source, str(path))

    def stages(names: list[str], cascade: bool) -> list[Stage]:
        staged = [name for name in names if name != "evaluate"] if cascade else []
        if not staged and "evaluate" not in names:
            raise InputError(
                f"{path} has no function evaluate(path). Add one or, if it is a script that "
                f'prints JSON, give the command: "python {path}".'
            )
        return [partial(_file_job, file, source, name) for name in staged or names[:1]]

    load_job = _pickle_job(job.list_functions, str(file), source)
    return EvaluatorSpec(f"file {digest(source)}", file.parent, [file], load_job, stages)


def _function_spec(functions: list[Callable[..., Any]]) -> EvaluatorSpec:
    copies = [*map(_pickle_by_value, functions)]
    refuse_secret(any(redact_bytes(each) != each for each in copies), "The evaluator")
    module = sys.modules.get(getattr(functions[0], "__module__", ""))
    file = Path(getattr(module, "__file__", None) or "notebook").resolve()
    stages: list[Stage] = [partial(_pickle_job, job.call_function, each) for each in copies]
    load_job = _pickle_job(job.load_function, copies[0])
    files = [file] if file.exists() else []
    return EvaluatorSpec(
        "function", file.parent, files, load_job, lambda *_: stages, b"".join(copies)
    )


def _pickle_by_value(function: Callable[..., Any]) -> bytes:
    """Pickle a function by value, since importing its module would run the user's script."""
    import cloudpickle

    class _ReseedingPickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            """Reseed generators: a copy would repeat its draws, and noise would look exact."""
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
        _ReseedingPickler(stream := BytesIO()).dump(function)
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


def _command_spec(words: list[str], start: Path | None, base: Path) -> EvaluatorSpec:
    refuse_secret(redact(line := shlex.join(words)) != line, "The evaluator's command")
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
    identity, inline = f"command {line} ({contents})", repr(words).encode()
    return EvaluatorSpec(identity, home, files, None, lambda *_: [stage], inline)


def _file_job(file: Path, source: str, name: str, path: str) -> bytes:
    """Convert `file` to text only now: on a remote worker, a `Path` points to the local copy."""
    return _pickle_job(job.call_file, str(file), source, name, path)


def _pickle_job(work: Callable[..., Any], *arguments: Any) -> bytes:
    return pickle.dumps(partial(job.run_job, work, *arguments))


def refuse_secret(found: bool, what: str) -> None:
    if found:
        raise InputError(f"{what} holds a secret key, which candidates could read. Take it out.")
