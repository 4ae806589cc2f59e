"""The parts of `evograft evolve` that --start FOLDER, --run-cmd and --score-cmd ask for."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evograft.cli.evolve.job import EvolveFlags
from evograft.cli.flags.config import NAME
from evograft.cli.output import say
from evograft.core.errors import InputError
from evograft.core.paths import matches_patterns
from evograft.core.protocols import Strategy
from evograft.core.task import Task
from evograft.core.text import one_line
from evograft.dataloader.attachments import find_attachments
from evograft.dataloader.copies import find_data_copies
from evograft.dataloader.files import read_text
from evograft.dataloader.source import is_too_broad
from evograft.engine.result import read_run
from evograft.evaluators.commands import CommandLine, CommandScorer, CommandSolver
from evograft.models.providers.coding_agents import confine_agents
from evograft.sandbox.settings import Sandbox
from evograft.strategies.tree import FileTree


def tree_of(job: EvolveFlags, tasks: Sequence[Task], run_dir: Path) -> FileTree:
    """What holds answers or does the scoring is no part of it, even if it lies in the folder."""
    folder, base = Path(job.start), Path(job.data).resolve().parent
    scoring = CommandLine(job.score_cmd, Path(job.score_base)).files if job.score_cmd else []
    apart = [*_answers(job, run_dir), *_attached(job, tasks), *scoring, folder / NAME]
    return FileTree(
        folder,
        frozen=job.frozen,
        exclude=[*apart, *_carried_copies(job, tasks, apart)],
        task_files=base,
        protect=job.protect,
        _recorded=read_run(run_dir).start if job.resumed else None,
    )


def runner_of(
    job: EvolveFlags, strategy: Strategy, tasks: Sequence[Task], run_dir: Path, propose: Any
) -> CommandSolver:
    folder, staged = (
        (Path(job.start), strategy.names) if isinstance(strategy, FileTree) else (None, set())
    )
    command = CommandLine(str(job.run_cmd), Path(job.run_base), folder, staged)
    base = Path(job.data).resolve().parent
    others = dict.fromkeys(
        path if path.parent == base else path.parent for path in _attached(job, tasks)
    )
    # With the original out of sight, nothing can read it in place of the copy by mistake.
    hidden = [*_answers(job, run_dir), *filter(None, [folder]), *others]
    sandbox = job.applied_to(Sandbox())
    cells = command.cells(sandbox, (), [*hidden, *_copies(job, tasks, command, sandbox, hidden)])
    return CommandSolver(command, cells, Path(job.start_file or "prompt.txt").name, propose)


def scorer_of(job: EvolveFlags, run_dir: Path) -> CommandScorer:
    command = CommandLine(str(job.score_cmd), base := Path(job.score_base))
    return CommandScorer(command, command.cells(job.applied_to(Sandbox()), [base], [run_dir]), base)


def confine_coding_agents(job: EvolveFlags, models: Sequence[object], run_dir: Path) -> list[str]:
    """Returns lines for the plan."""
    hidden = [*_answers(job, run_dir), *[Path(job.start)] * job.is_folder]
    return confine_agents(models, job.applied_to(Sandbox()), hidden)


def _carried_copies(job: EvolveFlags, tasks: Sequence[Task], apart: Sequence[Path]) -> list[Path]:
    """Find and name the copies that the split never reads, such as a workbook in the folder."""
    root = Path(job.start).resolve()
    copies = {
        name: file
        for file in find_data_copies((), tasks, [root], apart)
        if not matches_patterns(name := file.relative_to(root).as_posix(), job.frozen)
        and (matches_patterns(name, [".*"]) or not _is_text(file))
    }
    if copies:
        names = one_line(", ".join(copies), 2_000)
        say(f"Left out as copies of the data (--frozen FILE keeps one): {names}.")
    return [*copies.values()]


def _is_text(file: Path) -> bool:
    try:
        read_text(file)
    except InputError:
        return False
    return True


def _copies(
    job: EvolveFlags,
    tasks: Sequence[Task],
    command: CommandLine,
    sandbox: Sandbox,
    hidden: Sequence[Path],
) -> list[Path]:
    """Find and name the copies of the data in the folders that the command can read."""
    data = [Path(path).resolve() for path in (job.data, job.held_out) if path]
    allowed = [Path(path).resolve() for path in (*sandbox.read, *sandbox.write)]
    above = {folder for file in data for folder in file.parents}
    imported = [path for entry in sys.path if (path := Path(entry).resolve()) in above]
    folders = [home.resolve() for home in (*command.homes, *imported) if not is_too_broad(home)]
    folders += filter(Path.is_dir, allowed)
    copies = find_data_copies(data, tasks, folders, [*hidden, *command.files, *allowed])
    if copies and sandbox.chosen_level() != "process":
        names = one_line(", ".join(map(str, copies)), 2_000)
        say(f"Hidden from --run-cmd as copies of the data (--allow-read FILE opens one): {names}.")
    return copies


def _attached(job: EvolveFlags, tasks: Sequence[Task]) -> list[Path]:
    base = Path(job.data).resolve().parent
    return (
        [path for task in tasks for path in find_attachments(task, base).values()]
        if job.is_folder
        else []
    )


def _answers(job: EvolveFlags, run_dir: Path) -> list[Path]:
    return [Path(path).resolve() for path in (job.data, job.held_out, run_dir) if path]
