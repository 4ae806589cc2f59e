"""Commands that answer a task, or score an answer. Each runs in the sandbox, with no shell."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from evograft.core.errors import InputError, ProviderError, Rejected
from evograft.core.metering import notify_run
from evograft.core.parsing import split_reasoning
from evograft.core.task import Output, Score, Task
from evograft.core.text import as_text, one_line
from evograft.core.workspace import OutputFiles, Workspace
from evograft.dataloader.source import find_packages, is_too_broad
from evograft.evaluators.benchmark.commands import VENVS
from evograft.evaluators.program import split_command
from evograft.evaluators.results import parse_printed_result, stop_if_not_staged
from evograft.evaluators.tampering import content_digest
from evograft.models.proxy.trace import format_trace
from evograft.sandbox.access import list_installation
from evograft.sandbox.pool import SandboxPool, SandboxProcess, SandboxResult
from evograft.sandbox.settings import Sandbox, search_path
from evograft.scoring.base import Scorer
from evograft.strategies.tree import FolderVersion

if TYPE_CHECKING:
    from evograft.models import Model
    from evograft.models.proxy.forwarding import AppRequest, AppResponse
    from evograft.models.proxy.server import ModelProxy, ProxySession, Send

ERROR_CHARS = 1_500
_LOG_LINE = re.compile(r"^[\d\W TZ]{0,40}(DEBUG|INFO|WARN|WARNING)\b", re.MULTILINE)
_SCRIPT = re.compile(r"[\w./][\w./-]*\.(py|sh|js|mjs|ts|rb|pl)")


class CommandLine:
    """A user's command, split into words and with its file names resolved.

    A word that names one of the `staged` files of `folder` refers to the staged copy. Other paths
    are relative to `base`. `files` lists the files that it names outside the copy. `packages`
    are the `node_modules` that a script in `folder` would load, by their paths from there.
    """

    def __init__(
        self, line: str, base: Path, folder: Path | None = None, staged: Collection[str] = ()
    ) -> None:
        self.line = line
        self._parts: list[str | Path] = []  # on a remote worker, a `Path` points to the local copy
        self.files: list[Path] = []
        self.packages = find_packages(folder, staged) if folder else {}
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
            for own in (folder / name / "bin" / word for name in VENVS if folder):
                if own.is_file() and (own.parents[1] / "pyvenv.cfg").is_file():
                    self.files.append(own)
                    return own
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

    @property
    def environment(self) -> dict[str, str]:
        """A PATH that starts in the command's own venv, so that an agent's shell finds it too."""
        folder = Path(self.words[0]).parent
        in_venv = folder.is_absolute() and (folder.parent / "pyvenv.cfg").is_file()
        return {"PATH": f"{folder}{os.pathsep}{search_path()}"} if in_venv else {}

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
        read += [*self.files, *self.packages.values()]
        program = shutil.which(self.words[0], path=search_path())
        tools = [*list_installation(Path(program))] if program else []
        return SandboxPool(sandbox, read=read, tools=tools, hidden=hidden, listens=True)


class StagedCopy(NamedTuple):
    """A copy of a version of the user's folder, in the sandbox process that is to run it."""

    version: FolderVersion
    process: SandboxProcess
    workspace: Workspace


class CommandSolver:
    """Answers a task by running a command in a copy of the artifact.

    The command reads the task on standard input, and prints its answer. An artifact that is a
    single text is staged as the file `name`. Its model requests go through `proxy`.
    """

    def __init__(
        self, command: CommandLine, pool: SandboxPool, proxy: ModelProxy, name: str, propose: Any
    ) -> None:
        self._name, self.proxy = name, proxy
        self.command, self.pool, self.propose = command, pool, propose

    def run(self, rendered: FolderVersion | str, task: Task) -> str:
        result, files, session = self._execute(folder := self._as_folder(rendered), task)
        if result.failure:
            _check_waits(result.failure, session, self.pool)
            raise RuntimeError(result.error_text(ERROR_CHARS))
        if "\n" in result.stdout.strip() and (logged := _LOG_LINE.search(result.stdout)):
            notify_run(
                f"The command printed what looks like a log line, with {logged[1]}. All of its "
                "standard output is scored as the answer, so send logs to standard error."
            )
        trace = format_trace(session.exchanges, folder)
        # With no network, a command that asked no model is known to have spent nothing.
        usage = None if trace or self._is_open else {"tokens": 0, "cost": 0}
        return Output(result.stdout.strip(), trace=trace, usage=usage, files=files)

    def using(self, model: Model) -> CommandSolver:
        """Return a copy, in the same sandbox, whose requests are all answered by `model`."""
        proxy = copy(self.proxy)
        proxy.router = proxy.router.using(model)
        return CommandSolver(self.command, self.pool, proxy, self._name, self.propose)

    def list_requests(
        self, rendered: FolderVersion | str, task: Task
    ) -> tuple[list[AppRequest], str]:
        """Return the command's requests when its replies are placeholders, and its error if any.

        A command that could have an effect beyond its copy is not tried.
        """
        if self._is_open or self.pool.sandbox.write:
            return [], ""
        with self.pool:
            result, _, session = self._execute(self._as_folder(rendered), task)
        error = result.error_text(ERROR_CHARS) if result.failure else ""
        if result.failure and not session.exchanges:
            raise InputError(f"The command fails on {one_line(task.prompt)!r}.\n{error}")
        return [request for request, _ in session.exchanges], error

    @property
    def _is_open(self) -> bool:
        return self.pool.sandbox.network or self.pool.level == "process"

    def _as_folder(self, rendered: FolderVersion | str) -> FolderVersion:
        if isinstance(rendered, FolderVersion):
            return rendered
        return FolderVersion.from_texts({self._name: rendered})

    def _execute(
        self, rendered: FolderVersion, task: Task
    ) -> tuple[SandboxResult, OutputFiles | None, ProxySession]:
        with self.stage(rendered, task) as copy:
            result, session = self.run_in(copy, task.prompt)
            return result, None if result.failure else copy.workspace.collect(), session

    @contextmanager
    def stage(self, rendered: FolderVersion, task: Task) -> Iterator[StagedCopy]:
        """Yield a copy that has the task's files, for `run_in`. Leaving deletes it."""
        agent = Path(self.command.words[0]).name
        with self.pool.borrow() as process:
            with stop_if_not_staged("A copy"):
                workspace = rendered.make_workspace(process.scratch, task, agent)
                for name, target in self.command.packages.items():
                    (link := workspace.folder / name).parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(target)
            yield StagedCopy(rendered, process, workspace)

    def run_in(
        self,
        copy: StagedCopy,
        prompt: str,
        monitor: Callable[[Send, AppRequest], AppResponse] | None = None,
    ) -> tuple[SandboxResult, ProxySession]:
        """Run the command on `prompt`. A `monitor` sees its requests: see `ModelProxy.serve`."""
        process = copy.process
        folder = process.inside / copy.workspace.folder.relative_to(process.scratch)
        candidate = "\n".join(copy.version.values())
        with self.proxy.serve(process.listener, candidate, monitor) as session:
            result = process.run(
                self.command.words,
                folder=folder,
                stdin=prompt,
                environment=session.environment | self.command.environment,
            )
        return result._replace(stderr=result.stderr.replace(f"{folder}/", "")), session


def _check_waits(failure: str, session: ProxySession, pool: SandboxPool) -> None:
    """Leave a job unscored if it ran out of time while a provider kept it waiting."""
    if failure == "timeout" and session.longest_wait > pool.sandbox.timeout / 2:
        raise ProviderError(
            f"The command passed its limit of {pool.sandbox.timeout:g} s while it waited for a "
            "model. Raise --timeout."
        )


class CommandScorer(Scorer):
    """Scores an answer by a command that reads the task and answer as JSON, and prints a reward.

    The JSON names a `folder` with the files that the agent left. The command does not start there,
    or a file of the agent's could stand in for a module or a script of the scorer's.
    """

    def __init__(
        self, command: CommandLine, pool: SandboxPool, proxy: ModelProxy, folder: Path
    ) -> None:
        self.command, self.pool, self._proxy = command, pool, proxy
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
            with self._proxy.serve(process.listener) as session:
                result = process.run(
                    self.command.words,
                    folder=self._folder,
                    stdin=stdin,
                    environment=session.environment,
                )
        _check_waits(result.failure or "", session, self.pool)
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
