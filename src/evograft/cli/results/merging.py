"""Merges a run's result three-way into the user's file or folder: every file, or none."""

from __future__ import annotations

import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from evograft.cli.output import command_line, say
from evograft.core.artifact import INSTRUCTIONS, RECIPE, Artifact
from evograft.core.errors import EvograftError, InputError
from evograft.core.merge import changes, merge
from evograft.dataloader.files import encoded_like, read_text
from evograft.dataloader.source import Source, mode_for, read_source
from evograft.engine.result import as_json
from evograft.engine.stored import Stored

APPLIED = "applied.json"  # in the run's folder: the id of what each path was last given
Texts = dict[Path, str | None]
"""None stands for no file."""


def plan(run: Stored, target: Path) -> tuple[Texts, Texts]:
    """What each file that has to change holds now, and what it is to hold."""
    if RECIPE in run.best:
        return _plan_recipe(run, target)
    bases, fresh = _bases(run, target), _is_fresh(target)
    before: Texts = {}
    after: Texts = {}
    for file, key in _files(run, target, bases).items():
        if blocker := next((p for p in file.parents if p.exists() and not p.is_dir()), None):
            raise _conflict(blocker)
        current = read_text(file) if file.exists() else None
        best = run.best.get(key)
        merged = best if fresh else _merged(file, [each.get(key) for each in bases], current, best)
        if merged != current:
            before[file], after[file] = current, merged
    return before, after


def _plan_recipe(run: Stored, target: Path) -> tuple[Texts, Texts]:
    """It is written whole, and only over a version of itself."""
    current = read_text(target) if target.exists() else None
    versions = (entry.decision.artifact for entry in run.history)
    if current is not None and not any(
        each and as_json(dict(each)) == current for each in versions
    ):
        raise InputError(f"{target} holds something else, which would be lost. Name a new file.")
    new = as_json(dict(run.best))
    return ({}, {}) if new == current else ({target: current}, {target: new})


def carry_out(run: Stored, target: Path, texts: Texts) -> None:
    """Every draft is written before any file is replaced, so a failure leaves them as they were."""
    drafts: dict[Path, Path] = {}
    try:
        if run.is_folder and _is_fresh(target):
            start_of(run).stage(run.best, target)
            texts = {}
        for file, text in texts.items():
            if text is not None:
                real = file.resolve()
                drafts[real] = real.with_name(f".{real.name}.evograft")
                _draft(real, drafts[real], text)
        for file, draft in drafts.items():
            draft.replace(file)
        for file in (file for file, text in texts.items() if text is None):
            file.unlink()
    except OSError as error:
        for draft in drafts.values():
            with suppress(OSError):
                draft.unlink()
        where = error.filename or target
        raise EvograftError(f"{where} could not be written: {error.strerror}.") from error
    with suppress(OSError):  # the run may be somebody else's
        record = _applied(run) | {str(target.resolve()): run.best.id}
        (run.run_dir / APPLIED).write_text(json.dumps(record))


def _is_fresh(target: Path) -> bool:
    return not target.exists() or (target.is_dir() and not any(target.iterdir()))


def _applied(run: Stored) -> dict[str, str]:
    with suppress(OSError, ValueError):
        return dict(json.loads((run.run_dir / APPLIED).read_text()))
    return {}


def _bases(run: Stored, target: Path) -> list[Artifact]:
    """What the target may have come from: the start, or what was applied to it before."""
    last = _applied(run).get(str(target.resolve()))
    versions = (entry.decision.artifact for entry in run.history)
    return [run.start, *{each for each in versions if each and each.id == last}]


def _files(run: Stored, target: Path, bases: Sequence[Artifact]) -> Mapping[Path, str]:
    """Each file to merge, with its key in the artifact."""
    if not run.is_folder:
        if len(run.start) != 1 or run.best.keys() != run.start.keys():
            shown = command_line("show", run.run_dir)
            raise InputError(f"This result has several parts, not one file. See {shown}")
        return {target: next(iter(run.start))}
    if target.exists() and not target.is_dir():
        raise InputError(f"The result is a folder, and {target} is not. Name one with --to.")
    names = sorted({name for each in (run.best, *bases) for name in each})
    if not _is_fresh(target):
        names = [name for name in names if any(b.get(name) != run.best.get(name) for b in bases)]
    for name in names:
        if not (target / name).resolve().is_relative_to(target.resolve()):
            raise EvograftError(f"{target / name} leads out of {target}, so nothing was written.")
    return {target / name: name for name in names}


def _merged(
    file: Path, bases: Sequence[str | None], current: str | None, best: str | None
) -> str | None:
    def distance(text: str | None) -> int:
        sides = ({} if each is None else {"": each} for each in (text, current))
        return (text != current) + sum(len(c.removed + c.added) for c in changes(*sides))

    base = min(bases, key=distance)  # an earlier apply may have been undone since
    if current in (base, best):
        return best
    if base == best:
        return current
    if base is not None and current is not None and best is not None:
        # Editors add and drop a file's last line break, which is no change to its last line.
        merged = merge(*(text.removesuffix("\n") for text in (base, current, best)))
        if merged is not None:
            return merged + "\n" * current.endswith("\n")
    raise _conflict(file)


def _conflict(file: Path) -> EvograftError:
    return EvograftError(
        f"{file} has changed where the run changed it, so nothing was written. "
        "Write the result to a new place with --to, and merge the two."
    )


def start_of(run: Stored) -> Source:
    """The journal has only the editable files, so the others come from where the start lies."""
    command = run.command or {}
    if not ((origin := command.get("start_file")) and Path(origin).is_dir()):
        if [*run.start] != [INSTRUCTIONS]:  # as when it was made from a text
            say("The start's folder is not known, so its frozen and binary files are left out.")
        return Source("", True, run.start)
    data = [Path(path) for name in ("data", "held_out") if (path := command.get(name))]
    source = read_source(Path(origin), (), [run.run_dir, *data])
    evolved = {*run.start, *run.best}
    source = replace(source, texts={n: text for n, text in source.texts.items() if n in evolved})
    return source.as_it_was(run.start)


def _draft(file: Path, draft: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    draft.write_bytes(encoded_like(file.read_bytes() if file.exists() else b"", text))
    if file.exists():
        shutil.copymode(file, draft)
    else:
        draft.chmod(mode_for(text))
