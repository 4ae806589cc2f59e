"""Turns `--test` and `--bench` into the commands, the frozen files and the plan of a run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from evograft.build.proposer import AGENT
from evograft.config import ProgramRunConfig
from evograft.core.errors import InputError
from evograft.core.paths import matches_patterns
from evograft.core.text import as_list, format_count, one_line
from evograft.dataloader.repository import list_ignored
from evograft.evaluators.benchmark.commands import RepositoryCommand, list_default_frozen
from evograft.evaluators.benchmark.evaluator import BenchmarkSpec

_NEEDS_BENCH = "test", "check_cmd", "held_out_bench", "editable"


def uses_benchmark(config: ProgramRunConfig) -> bool:
    """Return whether the run is scored by a benchmark. Refuse options that do not go together."""
    if config.bench is None:
        if config.changed(*_NEEDS_BENCH):
            raise InputError(
                "--test, --check, --held-out-bench and --editable go with --bench. Add that."
            )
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


class BenchmarkSetup:
    """The commands of a run on a repository, and what follows from them."""

    def __init__(self, config: ProgramRunConfig, path: Path | None) -> None:
        if path is None or not path.is_dir():
            raise InputError(
                f"--bench runs in a repository, and {path or 'the start'} is no folder."
            )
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
        own = [root / name for name in held_out.inside if name not in named] if held_out else []
        sealed = {str(f.relative_to(root)): (f.read_bytes(), f.stat().st_mode) for f in own}
        self.spec = BenchmarkSpec(test, bench, check, held_out, config.objectives or {}, sealed)
        self.sealed_paths = own
        self.default_frozen = list_default_frozen(public, config.editable)
        frozen = [*as_list(config.frozen), *self.default_frozen]
        self.ignored = [] if config.proposer == AGENT else list_ignored(root, frozen)
        self.config = replace(config, frozen=frozen)
        self.identity = {"commands": lines, "objectives": [*self.spec.objectives.items()]}

    def write_brief(self) -> str:
        """Return what the model is told. It says nothing of the held-out benchmark's inputs."""
        spec = self.spec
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

    def describe(self, frozen: Sequence[str]) -> list[str]:
        """Return the lines of the plan. `frozen` are the files that turned out to be frozen."""
        spec, shown, left = self.spec, [], [*frozen]
        for pattern in self.config.frozen:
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
