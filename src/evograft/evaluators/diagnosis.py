"""Explains an evaluation of the start that the sandbox or a missing file has changed."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from evograft.core.evaluation import Evaluation
from evograft.core.text import truncate
from evograft.dataloader.source import SourceSnapshot
from evograft.evaluators.job import OVERLAY
from evograft.sandbox.access import find_mode, is_private
from evograft.sandbox.pool import SandboxPool, SandboxResult

WARNING_CHARS, SHOWN_PATHS = 4_000, 3
PENALTY = 1e6  # a score of this size, like one of 0, is how evaluators report a caught exception
_WARNING = re.compile(
    r"(?i)warn|error\b(?! ?[:=] ?[-\d])|exception|failed|missing|not (found|set)|cannot|could not"
    r"|fall(ing )?back|deprecat"
)
_JSON_FIELD = re.compile(r'"\s*:')
_MISSING = re.compile(r"No such file or directory: '([^'\n]+)'|FileNotFoundError: (\S+) not found")
_DENIED = re.compile(r"(?i)no such file|not found|permission denied|read-only file system")
_ABSOLUTE = re.compile(r"""(?<=['"])/[^'"\n]+|(?<![\w.'"])/[^\s:'"]+""")
_SYSTEM = ("proc", "sys", "dev", "etc", "run")  # libraries probe these, and manage without
_TEMPORARY = re.compile(r"tmp|temp(?![a-z])")
_BUILT = ("", ".out", ".exe", ".so", ".o", ".class", ".jar")


@dataclass(frozen=True)
class FinishedJob:
    """A job's result, with its scratch and temporary folders as the job saw them."""

    result: SandboxResult
    scratch: Path
    tmp: Path

    @property
    def accesses(self) -> list[tuple[str, str, bool]]:
        """What `AccessLog` recorded, if the job had one."""
        with suppress(ValueError, LookupError, TypeError):
            return [(p, kind, own) for p, kind, own in json.loads(self.result.reply)["accesses"]]
        return []


def list_warnings(jobs: Sequence[FinishedJob]) -> str:
    """Return the jobs' standard error, after the lines of their output that read as warnings."""
    lines: list[str] = []
    for result in (each.result for each in jobs):
        printed = (line for line in result.stdout.splitlines() if _WARNING.search(line))
        lines += (line for line in printed if not _JSON_FIELD.search(line))
        lines += result.stderr.splitlines() * (result.failure != "crashed")  # that is its error
    return truncate("\n".join(dict.fromkeys(filter(str.strip, lines))), WARNING_CHARS)


def diagnose(
    found: Evaluation, jobs: Sequence[FinishedJob], pool: SandboxPool, source: SourceSnapshot
) -> Evaluation:
    """Give the start's evaluation a `setup_error`, or a warning if its score may be unaffected.

    Evaluators often catch every exception and return 0, which would be blamed on the program.
    """
    has_failed = bool(found.failure or found.error) or not 0 < abs(found.score) < PENALTY
    said = "\n".join([found.error, *map(str, found.remarks.values()), *found.texts.values()])
    said += f"\n{found.warnings}" * bool(found.failure)
    denials: dict[str, bool] = {}
    for job in jobs if pool.level != "process" else ():
        accesses = [*job.accesses, *_find_denied_paths(f"{said}\n{found.warnings}")]
        denials |= _find_denials(accesses, job, pool)
    listed = "\n".join([*denials][:SHOWN_PATHS])
    if denials and (has_failed or any(denials.values())):
        return replace(found, setup_error=f"The sandbox changes the start's score.\n{listed}")
    if has_failed and jobs and (file := _find_missing_file(said, jobs[-1], source)):
        error = (
            f"The evaluator needs {file}, which is not there, and no change to the program can "
            "mend that. Put it there. A relative path starts in the evaluator's folder."
        )
        return replace(found, setup_error=error)
    return replace(found, warnings=f"{listed}\n{found.warnings}".strip())


def _find_denied_paths(text: str) -> Iterator[tuple[str, str, bool]]:
    """Read paths from error messages, which is all that a command or a subprocess leaves."""
    for line in filter(_DENIED.search, text.splitlines()):
        is_write = re.search("(?i)read-only|mkdir|cannot (create|touch)", line)
        for path in _ABSOLUTE.findall(line):
            yield path, "write" if is_write else "unknown", False


def _find_denials(
    accesses: Sequence[tuple[str, str, bool]], job: FinishedJob, pool: SandboxPool
) -> Iterator[tuple[str, bool]]:
    """Yield each denied access with its flag, and whether the user's own code had to have it."""
    rules = pool.plan_access().rules if accesses else {}
    written = {path for path, kind, _ in accesses if kind == "write"}
    for name, kind, is_own in accesses:
        path, flags = Path(os.path.normpath(name)), ""
        if path.is_relative_to(overlay := job.scratch / OVERLAY) and name not in written:
            path = "/" / path.relative_to(overlay)
        if path.is_relative_to(job.scratch) or path.parts[1:2] in [(), *zip(_SYSTEM)]:
            continue
        if path.is_relative_to(job.tmp) and not _is_mounted(path, job.tmp, [*rules]):
            if name in written or path == job.tmp:
                continue
            if is_own and not os.path.exists(path):  # the job's home is its temporary folder
                path, flags = Path.home() / path.relative_to(job.tmp), " --pass-env HOME"
        mode, exists = find_mode(Path(os.path.realpath(path)), rules), os.path.exists(path)
        if exists and any(
            is_private(each) or each in pool.hidden for each in _list_ruled(path, rules)
        ):
            continue  # hidden on purpose
        if kind == "write" or (kind == "unknown" and mode == "read" and not exists):
            nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
            is_denied = kind == "write" or "denied" in job.result.stderr
            if is_denied and mode != "write":
                yield f"It may not write {path}. Add --allow-write {_quote(nearest)}", False
        elif exists and (mode == "hidden" or flags) and name not in written:
            if kind == "import":
                path = path.parent
            elif kind != "read" and any(each.is_relative_to(path) for each in rules):
                continue
            advice = f"It may not read {path}. Add --allow-read {_quote(path)}{flags}"
            yield advice, is_own and kind in ("read", "import")


def _list_ruled(path: Path, rules: Container[Path]) -> list[Path]:
    """Return a path, with the folders above it that the sandbox has a rule for."""
    return [path, *(each for each in path.parents if each in rules)]


def _is_mounted(path: Path, tmp: Path, opened: Sequence[Path]) -> bool:
    """Whether a path in a job's own /tmp lies in a folder of the host's that is mounted there."""
    top = tmp.joinpath(*path.relative_to(tmp).parts[:1])
    return path != tmp and any(each.is_relative_to(top) for each in opened)


def _quote(path: Path) -> str:
    return shlex.quote(str(path))


def _find_missing_file(said: str, job: FinishedJob, source: SourceSnapshot) -> str | None:
    """Return a missing file that an error names, unless the program may be meant to make it."""
    code = "\n".join(source.texts.values())
    for name in (a or b for a, b in _MISSING.findall(said) if code.strip()):
        path = Path(os.path.normpath(job.scratch / name))
        if path.is_relative_to(overlay := job.scratch / OVERLAY):
            name = str(path := "/" / path.relative_to(overlay))
        is_temporary = path.parent == job.tmp or any(map(_TEMPORARY.match, path.parts[-2:]))
        is_built = "/" in name and path.suffix in _BUILT
        is_programs = path.name in code or path.is_relative_to(job.scratch / source.name)
        if not (is_temporary or is_built or is_programs):
            return str(name)
    return None
