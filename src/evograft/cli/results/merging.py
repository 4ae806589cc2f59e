"""Merges a run's result three-way into the user's file or folder."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from evograft.cli.output import command_line, say
from evograft.cli.results.writing import write_all
from evograft.core.artifact import INSTRUCTIONS, Artifact, digest
from evograft.core.errors import EvograftError, InputError
from evograft.core.layout import prompt_in_chat
from evograft.core.merge import hunks, lines_of, merge
from evograft.dataloader.files import read_text
from evograft.dataloader.source import Source, read_source
from evograft.engine.stored import Stored
from evograft.ledger.folder import put_file

APPLIED = "applied.json"
"""In the run's folder: the id of the version that each path was last given.

Under "PATH DIGEST", it has the version that the path held when its texts had that digest, so that
an `apply` that was undone is known to be.
"""
Texts = dict[Path, str | None]
"""None stands for no file."""


@dataclass(frozen=True)
class Plan:
    """What each file that has to change holds now, and what it is to hold."""

    before: Texts
    after: Texts
    record: Mapping[str, str] = field(default_factory=dict)  # what to add to `APPLIED`
    differs: bool = False  # the user has changed the result since it was applied


def plan_merge(run: Stored, target: Path) -> Plan:
    files, path = _files(run, target), str(target.resolve())
    held = {key: read_text(file) for file, key in files.items() if file.is_file()}
    state, applied = f"{path} {digest(held)}", _applied(run)
    versions = {each.id: each for each in _versions(run)}
    undone = all(held.get(key) == run.start.get(key) for key in files.values())
    base = run.start if undone else versions.get(applied.get(state) or applied.get(path, ""))
    base, fresh = run.start if base is None else base, is_fresh(target)
    before: Texts = {}
    after: Texts = {}
    for file, key in files.items():
        current, best = held.get(key), run.best.get(key)
        merged = best if fresh else _merged(file, base.get(key), current, best)
        if merged != current:
            _check_place(file, target)
            before[file], after[file] = current, merged
    record = {path: run.best.id} | ({state: base.id} if after and not fresh else {})
    differs = base == run.best and any(held.get(k) != run.best.get(k) for k in files.values())
    return Plan(before, after, record, differs)


def plan_whole(run: Stored, target: Path, text: str) -> Plan:
    """For a result that cannot be merged. It is written only over a version of itself."""
    current = read_text(target) if target.exists() else None
    if current == text:
        return Plan({}, {})
    state = f"{target.resolve()} {digest(current)}"
    if current and state not in _applied(run) and not _is_a_version(run, current):
        raise InputError(f"{target} holds something else, which would be lost. Name a new file.")
    _check_place(target, target)
    record = {f"{target.resolve()} {digest(text)}": run.best.id}
    return Plan({target: current}, {target: text}, record)


def carry_out(run: Stored, target: Path, plan: Plan) -> None:
    try:
        if target not in plan.after and is_fresh(target):
            start_of(run).stage(run.best, target)
        else:
            write_all(plan.after)
    except OSError as error:
        where = error.filename or target
        raise EvograftError(f"{where} could not be written: {error.strerror}.") from error
    with suppress(EvograftError):  # the run may be somebody else's, and `_repeats` stands in
        put_file(run.run_dir / APPLIED, json.dumps({**_applied(run), **plan.record}))


def is_fresh(target: Path) -> bool:
    return not target.exists() or (target.is_dir() and not any(target.iterdir()))


def _applied(run: Stored) -> dict[str, str]:
    with suppress(OSError, TypeError, ValueError):
        return dict(json.loads((run.run_dir / APPLIED).read_text()))
    return {}


def _versions(run: Stored) -> list[Artifact]:
    found = (entry.decision.artifact for entry in run.history)
    return [run.start, run.best, *(each for each in found if each is not None)]


def _is_a_version(run: Stored, text: str) -> bool:
    if (prompt := prompt_in_chat(text)) is not None:
        return [prompt] == [*run.start.values()]
    with suppress(ValueError, RecursionError):
        return json.loads(text) in [dict(each) for each in _versions(run)]
    return False


def _files(run: Stored, target: Path) -> Mapping[Path, str]:
    """Each file that the result, or one that was applied before, changes, with its key."""
    if not run.is_folder:
        if len(run.start) != 1 or run.best.keys() != run.start.keys():
            shown = command_line("show", run.run_dir)
            raise InputError(f"This result has several parts, not one file. See {shown}")
        if target.is_dir():
            raise InputError(f"The result is a file, and {target} is a folder. Name a file.")
        return {target: next(iter(run.start))}
    if target.exists() and not target.is_dir():
        raise InputError(f"The result is a folder, and {target} is not. Name one with --to.")
    ids = {*_applied(run).values(), run.best.id}
    names = {
        name
        for version in _versions(run)
        if version.id in ids
        for name in {*version, *run.start}
        if is_fresh(target) or version.get(name) != run.start.get(name)
    }
    return {target / name: name for name in sorted(names)}


def _check_place(file: Path, target: Path) -> None:
    if not file.resolve().is_relative_to(target.resolve()):
        raise EvograftError(f"{file} leads out of {target}, so nothing was written.")
    if file.is_dir() and file != target:
        raise _conflict(file)
    if blocker := next((p for p in file.parents if p.exists() and not p.is_dir()), None):
        raise _conflict(blocker)


def _merged(file: Path, base: str | None, current: str | None, best: str | None) -> str | None:
    if current in (base, best):
        return best
    if base == best:
        return current
    if base is not None and current is not None and best is not None:
        # Editors add and drop a file's last line break, which is no change to its last line.
        texts = [text.removesuffix("\n") for text in (base, current, best)]
        if not _repeats(*texts) and (merged := merge(*texts)) is not None:
            return merged + "\n" * current.endswith("\n")
    raise _conflict(file)


def _repeats(base: str, current: str, best: str) -> bool:
    """Whether the file has a part of what the result inserts, as an edited copy of it would."""
    old = lines_of(base)
    mine = {hunk[:2]: hunk.lines for hunk in hunks(old, lines_of(current))}
    for start, end, theirs in hunks(old, lines_of(best)):
        ours = mine.get((start, end), ())
        shared = any(line and any(map(str.isalpha, line)) for line in {*ours} & {*theirs})
        if shared and f"\n{_joined(theirs)}\n" not in f"\n{_joined(ours)}\n":
            return True
    return False


def _joined(lines: tuple[str | None, ...]) -> str:
    return "\n".join(line or "" for line in lines)


def _conflict(file: Path) -> EvograftError:
    return EvograftError(
        f"{file} has changed where the run changed it, so nothing was written. "
        "Write the result to a new place with --to, and merge the two."
    )


def start_of(run: Stored) -> Source:
    """The journal has only the editable files, so the others come from where the start lies."""
    command = run.command or {}
    if (
        not (origin := command.get("start_file"))
        or is_fresh(Path(origin))
        or not Path(origin).is_dir()
    ):
        if [*run.start] != [INSTRUCTIONS]:  # as when it was made from a text
            say("The start's folder is not known, so its frozen and binary files are left out.")
        return Source("", True, run.start)
    data = [Path(path) for name in ("data", "held_out") if (path := command.get(name))]
    source = read_source(Path(origin), (), [run.run_dir, *data])
    for note in source.notes:
        say(note)
    evolved = {*run.start, *run.best}
    source = replace(source, texts={n: text for n, text in source.texts.items() if n in evolved})
    return source.as_it_was(run.start)
