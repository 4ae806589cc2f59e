"""Commands that answer a task, or score an answer. Each runs in the sandbox, with no shell."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from evograft.core.errors import InputError, Rejected, RunStopped
from evograft.core.task import Score, Task
from evograft.core.text import one_line, trimmed
from evograft.evaluators.kinds import command_words
from evograft.evaluators.reading import printed_result
from evograft.evaluators.watch import content_digest
from evograft.executors.sandbox.cells import Cells, Ended
from evograft.executors.sandbox.settings import Sandbox, search_path
from evograft.executors.sandbox.walls import is_broad
from evograft.scoring.base import Scorer
from evograft.strategies.tree import Tree

ERROR_CHARS = 1_500
_SCRIPT = re.compile(r"[\w./][\w./-]*\.(py|sh|js|mjs|ts|rb|pl)")


class Command:
    """A word that names a file in `folder` means its staged copy. Others are relative to `base`."""

    def __init__(self, line: str, base: Path, folder: Path | None = None) -> None:
        self.words: list[str] = []
        self.files: list[Path] = []
        for at, word in enumerate(command_words(line)):
            bare_program = not at and "/" not in word
            places = [] if bare_program else [root / word for root in (folder, base) if root]
            if (file := next(filter(os.path.isfile, places), None)) is None:
                if not at and not shutil.which(word, path=search_path()):
                    raise InputError(f"The command {word!r} is neither a file nor on the PATH.")
                if at == 1 and _SCRIPT.fullmatch(word):
                    raise InputError(f"There is no file {word}, which {line!r} names.")
            elif folder and (plain := file.parent.resolve() / file.name).is_relative_to(folder):
                word = f"./{plain.relative_to(folder)}"
            else:
                word = str(file.absolute())
                self.files.append(file.resolve())
            self.words.append(word)
        if not self.words:
            raise InputError('A command is empty. Give one such as "python answer.py".')
        self.identity = f"{line} ({', '.join(map(content_digest, self.files))})"

    def cells(self, sandbox: Sandbox, also: Sequence[Path], hidden: Sequence[Path]) -> Cells:
        homes = [home for home in (*(f.parent for f in self.files), *also) if not is_broad(home)]
        return Cells(sandbox, read=[*homes, *self.files], hidden=hidden)


class RunCommand:
    """Gets the task on standard input, in a copy of the artifact, and prints its answer.

    A single text is staged as the file `name`.
    """

    def __init__(self, command: Command, cells: Cells, name: str, propose: Any) -> None:
        self._words, self._name = command.words, name
        self.cells, self.propose, self.identity = cells, propose, command.identity

    def run(self, rendered: Tree | str, task: Task) -> str:
        with self.cells.borrow() as cell:
            try:
                if isinstance(rendered, Tree):
                    work = rendered.stage(cell.scratch, task, Path(self._words[0]).name)
                else:
                    ((work := cell.scratch) / self._name).write_text(rendered, "utf-8", "replace")
            except OSError as error:
                raise RunStopped(f"A copy could not be staged: {error}.") from error
            folder = cell.inside / work.relative_to(cell.scratch)
            ended = cell.run(self._words, folder=folder, stdin=task.prompt)
        if ended.failure:
            raise RuntimeError(_complaint(ended).replace(f"{folder}/", ""))
        return ended.stdout.strip()


class ScoreCommand(Scorer):
    """Gets the task and the answer as JSON on standard input, and prints the reward."""

    def __init__(self, command: Command, cells: Cells, folder: Path) -> None:
        self._command, self.cells = command, cells
        self._folder = None if is_broad(folder) else folder

    @property
    def identity(self) -> str:
        return self._command.identity

    def _expected(self, task: Task) -> Task:
        return task

    def _compare(self, expected: Task, answer: str) -> Score:
        case = {"prompt": expected.prompt, "gold": expected.gold, "fields": dict(expected.fields)}
        given = json.dumps(case | {"output": answer}, default=str)
        with self.cells.borrow() as cell:
            ended = cell.run(self._command.words, folder=self._folder, stdin=given)
        if ended.failure == "crashed":
            raise RuntimeError(f"{shlex.join(self._command.words)}: {_complaint(ended)}")
        if ended.failure:  # a scorer may run the answer, which is then the one at fault
            return Score(0.0, f"Scoring this answer failed. {ended.why}")
        with suppress(ValueError):
            return Score(float(ended.stdout))
        with suppress(Rejected, TypeError, ValueError):
            found = printed_result(ended.stdout)
            return Score(
                float(found.get("reward", found.get("score"))), found.get("feedback") or ""
            )
        wanted = '{"reward": 1, "feedback": "..."}'
        raise RuntimeError(f"it has to print one {wanted}, not {one_line(ended.stdout)!r}")


def _complaint(ended: Ended) -> str:
    return f"{trimmed(ended.stderr.strip(), ERROR_CHARS)}\n{ended.why}".strip()
