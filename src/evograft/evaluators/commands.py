"""Commands that answer a task, or score an answer. Each runs in the sandbox, with no shell."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from evograft.core.errors import InputError, Rejected, RunStopped
from evograft.core.parsing import split_reasoning
from evograft.core.task import Output, Score, Task
from evograft.core.text import as_text, one_line
from evograft.core.workspace import OutputFiles
from evograft.dataloader.source import is_too_broad
from evograft.evaluators.program import split_command
from evograft.evaluators.results import parse_printed_result
from evograft.evaluators.tampering import content_digest
from evograft.sandbox.pool import SandboxPool
from evograft.sandbox.settings import Sandbox, search_path
from evograft.scoring.base import Scorer
from evograft.strategies.tree import FolderVersion

ERROR_CHARS = 1_500
_SCRIPT = re.compile(r"[\w./][\w./-]*\.(py|sh|js|mjs|ts|rb|pl)")


class CommandLine:
    """A user's command, split into words and with its file names resolved.

    A word that names one of the `staged` files of `folder` refers to the staged copy. Other paths
    are relative to `base`. `files` lists the files that it names outside the copy.
    """

    def __init__(
        self, line: str, base: Path, folder: Path | None = None, staged: Collection[str] = ()
    ) -> None:
        self.line = line
        self._parts: list[str | Path] = []  # on a remote worker, a `Path` points to the local copy
        self.files: list[Path] = []
        for word in split_command(line):
            self._parts.append(self._resolve_word(word, base, folder, staged))
        if not self.words:
            raise InputError('A command is empty. Give one such as "python answer.py".')

    @property
    def words(self) -> list[str]:
        return [*map(str, self._parts)]

    def _resolve_word(
        self, word: str, base: Path, folder: Path | None, staged: Collection[str]
    ) -> str | Path:
        if not self.words and "/" not in word:
            if not shutil.which(word, path=search_path()):
                raise InputError(f"The command {word!r} is not on the PATH.")
            return word
        candidates = (
            Path(os.path.normpath((root / word).absolute())) for root in (folder, base) if root
        )
        if (file := next(filter(os.path.isfile, candidates), None)) is None:
            only_options = all(each.startswith("-") for each in self.words[1:])
            if not self.words or (only_options and _SCRIPT.fullmatch(word)):
                raise InputError(f"There is no file {word}, which {self.line!r} names.")
            if self.words[-1] == "-m" and os.path.isfile(module := base / f"{word}.py"):
                self.files.append(module.absolute())
            return word
        if folder and file.is_relative_to(folder) and str(file.relative_to(folder)) in staged:
            return f"./{file.relative_to(folder)}"
        self.files.append(file)
        return file

    def digests(self) -> dict[str, str]:
        return {str(file): content_digest(file) for file in self.files}

    @property
    def homes(self) -> list[Path]:
        """The folder of each file or, for one in a `bin`, the folder above, such as a venv."""
        return [file.parents[file.parent.name == "bin"] for file in self.files]

    def make_pool(
        self, sandbox: Sandbox, also: Sequence[Path], hidden: Sequence[Path]
    ) -> SandboxPool:
        read = [home for home in (*self.homes, *also) if not is_too_broad(home)]
        return SandboxPool(sandbox, read=[*read, *self.files], hidden=hidden)


class CommandSolver:
    """Answers a task by running a command in a copy of the artifact.

    The command reads the task on standard input, and prints its answer. An artifact that is a
    single text is staged as the file `name`.
    """

    def __init__(self, command: CommandLine, pool: SandboxPool, name: str, propose: Any) -> None:
        self._name = name
        self.command, self.pool, self.propose = command, pool, propose

    def run(self, rendered: FolderVersion | str, task: Task) -> str:
        if not isinstance(rendered, FolderVersion):
            rendered = FolderVersion.from_texts({self._name: rendered})
        agent = Path(self.command.words[0]).name
        with self.pool.borrow() as process:
            try:
                workspace = rendered.make_workspace(process.scratch, task, agent)
            except OSError as error:
                raise RunStopped(f"A copy could not be staged: {error}.") from error
            folder = process.inside / workspace.folder.relative_to(process.scratch)
            result = process.run(self.command.words, folder=folder, stdin=task.prompt)
            files = None if result.failure else workspace.collect()
        if result.failure:
            raise RuntimeError(result.error_text(ERROR_CHARS).replace(f"{folder}/", ""))
        return Output(result.stdout.strip(), files=files)


class CommandScorer(Scorer):
    """Scores an answer by a command that reads the task and answer as JSON, and prints a reward.

    The JSON names a `folder` with the files that the agent left. The command does not start there,
    or a file of the agent's could stand in for a module or a script of the scorer's.
    """

    def __init__(self, command: CommandLine, pool: SandboxPool, folder: Path) -> None:
        self.command, self.pool = command, pool
        self._folder = None if is_too_broad(folder) else folder

    @property
    def identity(self) -> str:
        return self.command.line

    def __call__(self, task: Task, output: str) -> Score:
        files = output.files if isinstance(output, Output) else OutputFiles()
        answer = split_reasoning("" if output is None else as_text(output))[0].strip()
        if not answer and not files.has_changes:
            return super().__call__(task, output)
        score = self._compare(task, answer, files)
        lost = "; ".join(f"{name} ({reason})" for name, reason in files.left_out.items())
        note = f"\nChanges that were not kept for scoring: {lost}." if lost else ""
        return replace(score, feedback=f"{score.feedback}{note}".strip())

    def _expected(self, task: Task) -> Task:
        return task

    def _compare(self, expected: Task, answer: str, files: OutputFiles | None = None) -> Score:
        case = {"prompt": expected.prompt, "gold": expected.gold, "fields": dict(expected.fields)}
        with self.pool.borrow() as process:
            # The command may have to start in scratch itself, so the agent's files go deeper.
            work = (OutputFiles() if files is None else files).restore(process.scratch / "answer")
            folder = process.inside / work.relative_to(process.scratch)
            stdin = json.dumps(case | {"output": answer, "folder": folder}, default=str)
            result = process.run(self.command.words, folder=self._folder, stdin=stdin)
        if result.failure == "crashed":
            raise RuntimeError(
                f"{shlex.join(self.command.words)}: {result.error_text(ERROR_CHARS)}"
            )
        if result.failure:  # the scorer may run the answer, so a passed limit fails the answer
            return Score(0.0, f"Scoring this answer failed. {result.why}")
        with suppress(ValueError):
            return Score(float(result.stdout))
        with suppress(Rejected, TypeError, ValueError):
            printed = parse_printed_result(result.stdout)
            return Score(
                float(printed.get("reward", printed.get("score"))), printed.get("feedback") or ""
            )
        wanted = '{"reward": 1, "feedback": "..."}'
        raise RuntimeError(f"it has to print one {wanted}, not {one_line(result.stdout)!r}")
