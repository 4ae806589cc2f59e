"""Commands that answer a task, or score an answer. Each runs in the sandbox, with no shell."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from evograft.core.errors import InputError, Rejected, RunStopped
from evograft.core.task import Score, Task
from evograft.core.text import one_line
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
    """A word that names one of the `staged` files of `folder` means its copy.

    Other paths are relative to `base`. `files` are those that it names outside the copy.
    """

    def __init__(
        self, line: str, base: Path, folder: Path | None = None, staged: Collection[str] = ()
    ) -> None:
        self.line = line
        self._parts: list[str | Path] = []  # on a worker, a `Path` leads to its copy
        self.files: list[Path] = []
        for word in split_command(line):
            self._parts.append(self._placed(word, base, folder, staged))
        if not self.words:
            raise InputError('A command is empty. Give one such as "python answer.py".')

    @property
    def words(self) -> list[str]:
        return [*map(str, self._parts)]

    def _placed(
        self, word: str, base: Path, folder: Path | None, staged: Collection[str]
    ) -> str | Path:
        if not self.words and "/" not in word:
            if not shutil.which(word, path=search_path()):
                raise InputError(f"The command {word!r} is not on the PATH.")
            return word
        places = (
            Path(os.path.normpath((root / word).absolute())) for root in (folder, base) if root
        )
        if (file := next(filter(os.path.isfile, places), None)) is None:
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
        """A program in a `bin` needs the folder above it, such as its virtual environment."""
        return [file.parents[file.parent.name == "bin"] for file in self.files]

    def cells(self, sandbox: Sandbox, also: Sequence[Path], hidden: Sequence[Path]) -> SandboxPool:
        read = [home for home in (*self.homes, *also) if not is_too_broad(home)]
        return SandboxPool(sandbox, read=[*read, *self.files], hidden=hidden)


class CommandSolver:
    """Gets the task on standard input, in a copy of the artifact, and prints its answer.

    A single text is staged as the file `name`.
    """

    def __init__(self, command: CommandLine, cells: SandboxPool, name: str, propose: Any) -> None:
        self._name = name
        self.command, self.cells, self.propose = command, cells, propose

    def run(self, rendered: FolderVersion | str, task: Task) -> str:
        with self.cells.borrow() as cell:
            try:
                if isinstance(rendered, FolderVersion):
                    work = rendered.stage(cell.scratch, task, Path(self.command.words[0]).name)
                else:
                    ((work := cell.scratch) / self._name).write_text(rendered, "utf-8", "replace")
            except OSError as error:
                raise RunStopped(f"A copy could not be staged: {error}.") from error
            folder = cell.inside / work.relative_to(cell.scratch)
            ended = cell.run(self.command.words, folder=folder, stdin=task.prompt)
        if ended.failure:
            raise RuntimeError(ended.error_text(ERROR_CHARS).replace(f"{folder}/", ""))
        return ended.stdout.strip()


class CommandScorer(Scorer):
    """Gets the task and the answer as JSON on standard input, and prints the reward."""

    def __init__(self, command: CommandLine, cells: SandboxPool, folder: Path) -> None:
        self.command, self.cells = command, cells
        self._folder = None if is_too_broad(folder) else folder

    @property
    def identity(self) -> str:
        return self.command.line

    def _expected(self, task: Task) -> Task:
        return task

    def _compare(self, expected: Task, answer: str) -> Score:
        case = {"prompt": expected.prompt, "gold": expected.gold, "fields": dict(expected.fields)}
        given = json.dumps(case | {"output": answer}, default=str)
        with self.cells.borrow() as cell:
            ended = cell.run(self.command.words, folder=self._folder, stdin=given)
        if ended.failure == "crashed":
            raise RuntimeError(f"{shlex.join(self.command.words)}: {ended.error_text(ERROR_CHARS)}")
        if ended.failure:  # a scorer may run the answer, which is then the one at fault
            return Score(0.0, f"Scoring this answer failed. {ended.why}")
        with suppress(ValueError):
            return Score(float(ended.stdout))
        with suppress(Rejected, TypeError, ValueError):
            found = parse_printed_result(ended.stdout)
            return Score(
                float(found.get("reward", found.get("score"))), found.get("feedback") or ""
            )
        wanted = '{"reward": 1, "feedback": "..."}'
        raise RuntimeError(f"it has to print one {wanted}, not {one_line(ended.stdout)!r}")
