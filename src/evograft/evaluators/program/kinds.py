"""The three kinds of evaluator, each as jobs for the sandbox: a function, a file and a command."""

from __future__ import annotations

import os
import pickle
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from evograft.core.artifact import digest
from evograft.core.errors import InputError
from evograft.core.secrets import redact, redact_bytes
from evograft.dataloader import read_text
from evograft.evaluators.program import inside
from evograft.evaluators.program.shipping import shipped
from evograft.evaluators.program.watch import content_digest
from evograft.executors.sandbox.settings import search_path

PLACEHOLDER = "{}"
MAX_SOURCE_CHARS = 10_000_000
Work = Sequence[str] | bytes
Stage = Callable[[str], Work]
"""The job that evaluates the program at a path."""


@dataclass(frozen=True)
class Kind:
    """`home` is the evaluator's folder, and `files` are the evaluator itself.

    `trial` is a job that loads it and calls nothing. `stages` takes that job's answer, and whether
    a cascade is wanted.
    """

    identity: str
    home: Path
    files: Sequence[Path]
    trial: bytes | None
    stages: Callable[[Any, bool], list[Stage]]


def kind_of(evaluator: Any, start: Path | None, base: Path) -> Kind:
    """Paths in a command are relative to `base`."""
    if isinstance(evaluator, os.PathLike):
        evaluator = [os.fspath(evaluator)]
    elif isinstance(evaluator, str):
        evaluator = [evaluator] if os.path.isfile(base / evaluator) else command_words(evaluator)
    parts = [*evaluator] if isinstance(evaluator, list | tuple) else [evaluator]
    if parts and all(map(callable, parts)):
        return _functions(parts)
    if not parts or not all(isinstance(part, str | os.PathLike) for part in parts):
        raise InputError(
            "The evaluator must be a function of a path, a Python file with evaluate(path), or a "
            f"command that prints JSON, not {evaluator!r:.60}."
        )
    words = [*map(os.fspath, parts)]
    if len(words) == 1 and words[0].lower().endswith(".py"):
        return _file(base / Path(words[0]).expanduser())
    return _command(words, start, base)


def _job(work: Callable[..., Any], *arguments: Any) -> bytes:
    return pickle.dumps(partial(inside.answering, work, *arguments))


def _file_job(file: Path, source: str, name: str, path: str) -> bytes:
    """Until now the file is a `Path`, which on a worker leads to its copy."""
    return _job(inside.call_file, str(file), source, name, path)


def _file(path: Path) -> Kind:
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

    trial = _job(inside.functions_of, str(file), source)
    return Kind(f"file {digest(source)}", file.parent, [file], trial, stages)


def _functions(functions: list[Callable[..., Any]]) -> Kind:
    copies = [*map(shipped, functions)]
    _refuse_secret(any(redact_bytes(each) != each for each in copies), "The evaluator")
    module = sys.modules.get(getattr(functions[0], "__module__", ""))
    file = Path(getattr(module, "__file__", None) or "notebook").resolve()
    stages: list[Stage] = [partial(_job, inside.call_function, each) for each in copies]
    trial = _job(inside.unpickles, copies[0])
    files = [file] if file.exists() else []
    return Kind("function", file.parent, files, trial, lambda *_: stages)


def command_words(command: str) -> list[str]:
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


def _command(words: list[str], start: Path | None, base: Path) -> Kind:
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

    def stage(path: str) -> Work:
        return [str(part).replace(PLACEHOLDER, path) for part in parts]

    home = files[0].parent if files else base.resolve()
    contents = digest([content_digest(file) for file in files])
    return Kind(f"command {line} ({contents})", home, files, None, lambda *_: [stage])


def _refuse_secret(found: bool, what: str) -> None:
    if found:
        raise InputError(f"{what} holds a secret key, which candidates could read. Take it out.")
