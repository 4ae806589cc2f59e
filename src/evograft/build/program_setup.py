"""Reads a program's start, and sets up its evaluator: a user's own, a benchmark or a data set."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evograft.build.common import as_recorded, make_proxy, names_a_client
from evograft.build.proposer import AGENT
from evograft.build.roles import make_role
from evograft.config import ProgramRunConfig
from evograft.core.errors import InputError
from evograft.core.evaluation import DEFAULT_THRESHOLDS
from evograft.core.paths import matches_patterns, user_path
from evograft.core.text import as_list, format_count, one_line
from evograft.dataloader.repository import (
    ARCHIVE,
    find_untracked,
    list_ignored,
    name_secret_files,
    read_repository,
)
from evograft.dataloader.source import SourceSnapshot, read_source, walk_all_files
from evograft.engine.final_eval import FinalEval
from evograft.engine.program_eval import BenchmarkEval, Reevaluation, TestSetEval
from evograft.engine.result import read_run
from evograft.engine.resume import read_identity
from evograft.evaluators.benchmark.commands import RepositoryCommand, list_default_frozen
from evograft.evaluators.benchmark.evaluator import BenchmarkEvaluator, BenchmarkSpec
from evograft.evaluators.benchmark.verdict import BenchmarkVerdict
from evograft.evaluators.cases import split_cases
from evograft.evaluators.dataset import DatasetEvaluator, SandboxedDatasetEvaluator
from evograft.evaluators.program import ProgramEvaluator, resolve_evaluator
from evograft.evaluators.results import MetricsConfig
from evograft.evaluators.shortcuts import InspectedEvaluator
from evograft.sandbox.settings import Sandbox
from evograft.search.population import PopulationSearch
from evograft.strategies.program import Program, RepositoryProgram

if TYPE_CHECKING:
    from evograft.models.proxy.server import ModelProxy

LONGEST_PATH = 1_000
_DATA = "data or settings"  # the name of a dataset evaluator's identity
_VARIABLES = "the evaluator's variables"  # older runs did not record them
_LIKE_A_PATH = re.compile(r"[\w~.:/\\-]*[./][\w/\\-]*")
_INSIDE = (
    "The evaluator lies in the program's folder, where its imports find your original files. "
    "It has to load each candidate from the path that it is given."
)


@dataclass(frozen=True)
class ProgramEvaluatorSetup:
    """The start of a program, with its evaluator and its final evaluation."""

    source: SourceSnapshot
    program: Program
    evaluator: InspectedEvaluator | SandboxedDatasetEvaluator | BenchmarkEvaluator
    identity: Mapping[str, Any]
    final_eval: Callable[[PopulationSearch], FinalEval]
    plan: Sequence[str]
    watched: Mapping[str, str] = field(default_factory=dict)  # a changed digest is noted
    dataset: DatasetEvaluator | None = None
    sealed: Sequence[Path] = ()  # files of the start's folder that no agent may read
    command: str = ""  # shows which Python runs the program
    brief: str = ""  # what the model is told of the evaluator, before the goal


def set_up_program(
    config: ProgramRunConfig, sandbox: Sandbox, metrics: MetricsConfig, models: Sequence[Any]
) -> ProgramEvaluatorSetup:
    """Choose the kind of evaluator, and refuse the options that do not go with it."""
    hidden = [config.folder.absolute(), *config.hidden]
    is_benchmark = _uses_benchmark(config)
    if not (is_benchmark or isinstance(config.evaluate, DatasetEvaluator)):
        return _set_up_own_evaluator(config, sandbox, hidden, metrics, models)
    if config.cases is not None:
        raise InputError("Cases need an evaluator of your own, with evaluate(path, case).")
    if is_benchmark:
        return _set_up_benchmark(config, sandbox, hidden)
    if metrics.objectives or metrics.private or metrics.thresholds != [*DEFAULT_THRESHOLDS]:
        raise InputError(
            "This evaluator has its own metrics. Leave out objectives, private and thresholds."
        )
    return _set_up_dataset(config, sandbox, hidden)


def find_start(start: Any) -> Path | None:
    """Return the start's path, if it has one. What looks like a path is one, even with a typo."""
    if isinstance(start, Program):
        return None
    if not isinstance(start, str | os.PathLike):
        raise InputError(f"start must be a text, a path or a Program, not {start!r:.60}.")
    if isinstance(start, str) and len(start) > LONGEST_PATH:
        return None
    like_one = not isinstance(start, str) or _LIKE_A_PATH.fullmatch(start)
    exists = os.path.isfile(start) or os.path.isdir(start)
    return user_path(start) if like_one or exists else None


def _read_start(
    config: ProgramRunConfig, excluded: Sequence[Path], commands: Sequence[RepositoryCommand] = ()
) -> tuple[SourceSnapshot, Program]:
    """Read the start. `commands` are those of a repository, whose files are frozen by default."""
    start: Any = config.start
    editable, options = as_list(config.editable), config.program_options or {}
    by_default = list_default_frozen(commands, editable) if commands else []
    frozen, path = [*as_list(config.frozen), *by_default], find_start(start)
    named = [*editable, *(name for each in commands for name in each.inside)]
    if not read_identity(config.folder):  # the user may have committed a file since
        _check_editable(editable, path, list_default_frozen(commands, ()) if commands else [])
    if path and path.is_dir() and config.proposer == AGENT:
        run_dir = config.folder if config.resumed else None
        source = read_repository(path, frozen, excluded, run_dir, named)
        if not run_dir and (config.folder / ARCHIVE).exists():  # the same Python call again
            source = replace(
                source, untracked=read_repository(path, (), (), config.folder).untracked
            )
        return source, RepositoryProgram(source, **options)
    if path:
        ignored = list_ignored(path.resolve(), [*frozen, *named]) if commands else []
        is_untracked = as_recorded(find_untracked(path, named), config.folder, frozen)
        source = _read_new_file(path, config) or read_source(
            path, frozen, [*excluded, *ignored], by_default, is_untracked
        )
        secret_files = [*source.secret_files, *name_secret_files(path.resolve(), ignored)]
        source = replace(source, secret_files=secret_files)
        if config.resumed:
            source = source.with_texts(read_run(config.folder).start)
        texts = source.texts if source.is_folder else source.texts[source.name]
        options = {"_untracked": source.untracked, **options}
        return source, Program(texts, name=source.name, frozen=frozen, **options)
    if frozen:
        raise InputError("frozen= is for the files of a folder. In a text, use evolve blocks.")
    program = start if isinstance(start, Program) else Program(start, **options)
    name = "program" if program.is_folder else next(iter(program.initial()))
    return SourceSnapshot(name, program.is_folder, program.initial()), program


def _check_editable(editable: Sequence[str], root: Path | None, by_default: Sequence[str]) -> None:
    """Refuse an --editable that would change nothing, since it is probably a typo."""
    for name in (each for each in editable if not matches_patterns(each, by_default)):
        if root and root.is_dir():
            files = (file.relative_to(root).as_posix() for file in walk_all_files(root, ()))
            if any(matches_patterns(f, [name]) for f in filter(find_untracked(root), files)):
                continue
        raise InputError(
            f"--editable names {name!r}, which is not frozen by default, and is no file that git "
            "leaves untracked. Leave it out."
        )


def _read_new_file(path: Path, config: ProgramRunConfig) -> SourceSnapshot | None:
    """Return an empty start for a file that the goal asks for, unless its name may be a typo."""
    if not (config.goal and path.suffix and path.parent.is_dir()) or os.path.lexists(path):
        return None
    names = [each.name for each in path.parent.iterdir()]
    if not config.resumed and (close := get_close_matches(path.name, names, n=1, cutoff=0.85)):
        raise InputError(
            f"There is no {path}. Did you mean {close[0]}? To start from nothing, create it empty."
        )
    return SourceSnapshot(path.name, False, {path.name: ""}, path=path.resolve())


def _set_up_own_evaluator(
    config: ProgramRunConfig, sandbox: Sandbox, hidden: Sequence[Path], metrics: MetricsConfig,
    models: Sequence[Any],
) -> ProgramEvaluatorSetup:  # fmt: skip
    """Load a user's evaluator once, in the sandbox, so that its faults are found at no cost."""
    given = config.cases
    sealed = [user_path(given).resolve()] if isinstance(given, str | os.PathLike) else []
    hidden, path = [*hidden, *sealed], find_start(config.start)
    spec = resolve_evaluator(config.evaluate, path and path.resolve(), Path(config.base))
    source, program = _read_start(config, [*hidden, *spec.files])
    if source.path in spec.files and spec.identity != "function":
        raise InputError("The start and the evaluator are the same file. Keep them apart.")

    def connect(code: Iterable[bytes]) -> ModelProxy | None:
        if not names_a_client(code):
            return None
        has_own_model = isinstance(config.model, str) and config.reflector
        own = [make_role(config, "model")] if has_own_model else []
        return make_proxy(config, [*own, *models], source.texts.values())

    evaluator = ProgramEvaluator(
        spec, source, metrics, sandbox, hidden, connect, config.file_suffix
    )
    gates, plan = metrics.thresholds[: len(evaluator.stages) - 1], evaluator.needs.describe()
    if evaluator.proxy:
        plan.append(f"The evaluator's model requests {evaluator.proxy.router.describe()}.")
    if gates:
        stages, listing = len(gates) + 1, ", ".join(f"{gate:g}" for gate in gates)
        plan.append(f"The evaluator is a cascade of {stages} stages, with thresholds {listing}.")
    if source.is_folder and source.path is not None and spec.home.is_relative_to(source.path):
        plan.append(_INSIDE)
    identity: dict[str, Any] = {
        "evaluator": spec.identity,
        "objectives": [*metrics.objectives.items()],
        "cascade": gates,
        "private metrics": metrics.private,
    }
    if not (recorded := read_identity(config.folder)) or _VARIABLES in recorded:
        identity[_VARIABLES] = evaluator.needs.variables
    watched = {str(file): digest for file, digest in evaluator.watcher.digests.items()}

    cases = None if given is None else split_cases(given, config.seed)
    identity["cases"] = cases and cases.identity
    if cases:
        plan.append(cases.describe())
    allowed = as_list(config.allow_shortcuts)
    inspected = InspectedEvaluator(evaluator, program.initial(), cases, allowed)

    def final_eval(search: PopulationSearch) -> FinalEval:
        if cases:
            return TestSetEval(search, source.render, cases, evaluator.pool.level)
        return Reevaluation(search, source.render, config.repeats, evaluator.pool.level)

    return ProgramEvaluatorSetup(
        source, program, inspected, identity, final_eval, plan, watched,
        sealed=sealed, command=spec.identity,
    )  # fmt: skip


def _set_up_dataset(
    config: ProgramRunConfig, sandbox: Sandbox, hidden: Sequence[Path]
) -> ProgramEvaluatorSetup:
    dataset = config.evaluate.for_run(read_identity(config.folder).get(_DATA))
    source, program = _read_start(config, hidden)
    if source.is_folder:
        raise InputError("This evaluator takes one Python file as the start, not a folder.")
    evaluator = SandboxedDatasetEvaluator(dataset, source, sandbox, hidden)

    def final_eval(search: PopulationSearch) -> FinalEval:
        return TestSetEval(search, source.render, dataset, evaluator.pool.level)

    identity, plan = {_DATA: dataset.identity}, [dataset.plan]
    return ProgramEvaluatorSetup(
        source, program, evaluator, identity, final_eval, plan, dataset=dataset, brief=dataset.brief
    )


def _uses_benchmark(config: ProgramRunConfig) -> bool:
    """Return whether the run is scored by a benchmark. Refuse options that do not go together."""
    if config.bench is None:
        if config.changed("test", "check_cmd", "held_out_bench"):
            raise InputError("--test, --check and --held-out-bench go with --bench. Add that.")
        if config.evaluate in (None, ()):
            raise InputError("Give an evaluator, or a repository's --test and --bench commands.")
        return False
    if config.evaluate not in (None, ()):
        raise InputError("Give either an evaluator, or --test and --bench.")
    if config.test is None:
        raise InputError("--bench needs --test, since a faster program has to be right too.")
    if names := config.changed("private", "thresholds", "repair_start"):
        raise InputError(f"{names[0]} does not apply to --bench. Leave it out.")
    return True


def _set_up_benchmark(
    config: ProgramRunConfig, sandbox: Sandbox, hidden: Sequence[Path]
) -> ProgramEvaluatorSetup:
    if (path := find_start(config.start)) is None or not path.is_dir():
        raise InputError(f"--bench runs in a repository, and {path or 'the start'} is no folder.")
    root, base = path.resolve(), Path(config.base).resolve()
    lines = {"--test": config.test, "--bench": config.bench, "--check": config.check_cmd}
    lines["--held-out-bench"] = config.held_out_bench
    test, bench, check, held_out = (
        None if line is None else RepositoryCommand(flag, line, root, base)
        for flag, line in lines.items()
    )
    assert test
    assert bench
    public = [*filter(None, [test, bench, check])]
    named = {name for each in public for name in each.inside}
    sealed = [root / name for name in held_out.inside if name not in named] if held_out else []
    files = {str(f.relative_to(root)): (f.read_bytes(), f.stat().st_mode) for f in sealed}
    spec = BenchmarkSpec(test, bench, check, held_out, config.objectives or {}, files)

    hidden = [*hidden, *sealed]
    source, program = _read_start(config, hidden, public)
    evaluator = BenchmarkEvaluator(spec, source, sandbox, hidden)
    verdict = BenchmarkVerdict(held_out is not None)

    def final_eval(search: PopulationSearch) -> FinalEval:
        return BenchmarkEval(search, source.render, verdict, evaluator.pool.level)

    identity = {"commands": lines, "objectives": [*spec.objectives.items()]}
    plan = _describe_benchmark(spec, source.frozen, evaluator.frozen)
    command = " ".join([bench.line, *(f"{venv}/python" for venv in evaluator.layout.venvs)])
    return ProgramEvaluatorSetup(
        source, program, evaluator, identity, final_eval, plan,
        sealed=sealed, command=command, brief=_write_benchmark_brief(spec),
    )  # fmt: skip


def _write_benchmark_brief(spec: BenchmarkSpec) -> str:
    """Return what the model is told. It says nothing of the held-out benchmark's inputs."""
    aim = f"Make `{spec.bench.line}` run faster. It is timed from outside, in fresh processes."
    if spec.objectives:
        aim = f"Improve the {' and '.join(spec.objectives)} that `{spec.bench.line}` prints."
    output = "Whatever else the benchmark prints has to stay exactly as it is."
    if spec.check:
        output = f"`{spec.check.line}` has to accept the benchmark's output."
    return (
        f"{aim} `{spec.test.line}` has to pass. {output} The commands run at the repository's "
        "root. Tests and benchmarks are frozen. A gain has to hold for other inputs, "
        "and on the first call with each: a program that keeps results for the benchmark's "
        "repeated calls, or changes its inputs or its clock, is rejected."
    )


def _describe_benchmark(
    spec: BenchmarkSpec, patterns: Sequence[str], frozen: Sequence[str]
) -> list[str]:
    """Return the lines of the plan. `frozen` are the files that the `patterns` matched."""
    shown, left = [], [*frozen]
    for pattern in patterns:
        rest = [name for name in left if not matches_patterns(name, [pattern])]
        if (count := len(left) - len(rest)) > 1:
            shown.append(f"{pattern} ({format_count(count, 'file')})")
        elif count:
            shown += {*left} - {*rest}
        left = rest
    output = f"`{spec.check.line}`" if spec.check else "comparing its output with the start's"
    plan = [
        f"`{spec.test.line}` has to pass. `{spec.bench.line}` runs in turns with the start's, "
        f"and is checked by {output}.",
        f"Frozen: {one_line(', '.join(shown), 1_000) or 'nothing'}.",
    ]
    if spec.objectives:
        plan.append(f"The score is the {next(iter(spec.objectives))} that it prints.")
    if spec.held_out:
        plan.append("The verdict comes from --held-out-bench, which no candidate sees earlier.")
    return plan
