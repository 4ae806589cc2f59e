"""`evograft apply`: carries a run's result into the user's file, keeping their own changes."""

import shutil
from dataclasses import replace
from pathlib import Path

import click

from evograft.cli.inspecting import read_best
from evograft.cli.output import (
    PATH,
    command_line,
    json_flag,
    put,
    put_diff,
    put_json,
    run_argument,
    say,
)
from evograft.core.artifact import Artifact
from evograft.core.errors import EvograftError, InputError
from evograft.core.merge import changes, merge, unified
from evograft.engine.stored import Stored


@click.command()
@run_argument
@click.option("--to", type=PATH, metavar="PATH", help="By default, where the start came from.")
@click.option("--dry-run", is_flag=True, help="Show the change only.")
@click.option("--force", is_flag=True, help="Apply a result that is worse.")
@json_flag
def apply(run_dir: Path, to: Path | None, dry_run: bool, force: bool, as_json: bool) -> None:
    """Merge the result into a file or folder, keeping your own changes."""
    from evograft.dataloader import read_text

    run = read_best(run_dir)
    target = to or _start_file(run)
    _mind_the_verdict(run, force or dry_run)
    if run.is_folder and not target.exists() and not dry_run:
        _copy_start(run, target)
    before, after = {}, {}
    for file, key in _files(run, target).items():
        current = read_text(file) if file.exists() else None
        if (merged := _outcome(run, key, file, current, target.exists())) != current:
            before[file], after[file] = current, merged
    if not dry_run:
        for file, text in after.items():
            _write(file, text)
    root = target if run.is_folder else target.parent
    patch = unified(
        *({str(f.relative_to(root)): t or "" for f, t in side.items()} for side in (before, after))
    )
    if as_json:
        put_json({"path": str(target), "diff": patch, "written": bool(after) and not dry_run})
    elif not after:
        put(f"{target} already holds the result.")
    else:
        put_diff(patch)
        put(f"{'Would write' if dry_run else 'Wrote'} {target}.")


def _files(run: Stored, target: Path) -> dict[Path, str]:
    """Each file to merge, with its key in the artifact."""
    if run.is_folder:
        if target.exists() and not target.is_dir():
            raise InputError(f"The result is a folder, and {target} is not.")
        names = sorted({name for each in (run.best, *_earlier(run)) for name in each})
        changed = [n for n in names if any(old.get(n) != run.best.get(n) for old in _earlier(run))]
        for name in changed:
            if not (target / name).resolve().is_relative_to(target.resolve()):
                raise EvograftError(f"{target / name} leads out of {target}. Nothing was written.")
        return {target / name: name for name in changed}
    if len(run.start) != 1 or run.best.keys() != run.start.keys():
        raise InputError(
            f"This result has several parts, not one file. See {command_line('show', run.run_dir)}"
        )
    return {target: next(iter(run.start))}


def _earlier(run: Stored) -> list[Artifact]:
    """What a file may have come from: the start, or a result from before the run was extended."""
    promoted = (e.decision.artifact for e in run.history if e.decision.kind == "promoted")
    return [run.start, *(each for each in promoted if each and each != run.best)]


def _outcome(run: Stored, key: str, file: Path, current: str | None, exists: bool) -> str | None:
    """What the file should hold, where None is no file."""

    def distance(text: str | None) -> int:
        found = changes(
            {} if text is None else {key: text}, {} if current is None else {key: current}
        )
        return (text != current) + sum(len(each.removed + each.added) for each in found)

    base, best = min((each.get(key) for each in _earlier(run)), key=distance), run.best.get(key)
    if current in (base, best) or not exists:
        return best
    if base == best:
        return current
    if base is not None and current is not None and best is not None:
        # Editors add and drop a file's last line break, which is no change to its last line.
        merged = merge(*(text.removesuffix("\n") for text in (base, current, best)))
        if merged is not None:
            return merged + "\n" * current.endswith("\n")
    raise EvograftError(
        f"{file} has changed where the run changed it, so nothing was written. "
        "Write the result to a new place with --to, and merge the two."
    )


def _copy_start(run: Stored, target: Path) -> None:
    """The journal has only the editable files, so the others come from where the start lies."""
    from evograft.dataloader.source import Source, read_source

    source = Source(target.name, True, run.start)
    if (origin := (run.command or {}).get("start_file")) and Path(origin).is_dir():
        source = read_source(Path(origin), (), [run.run_dir])
        later = {name for each in (run.best, *_earlier(run)) for name in each}
        source = replace(source, texts={n: t for n, t in source.texts.items() if n in later})
    else:
        say("The start's folder is not known, so its frozen and binary files are left out.")
    source.as_it_was(run.start).stage(run.start, target)


def _start_file(run: Stored) -> Path:
    if not (name := (run.command or {}).get("start_file")):
        raise InputError("This run did not start from a file. Name one with --to.")
    return Path(name)


def _mind_the_verdict(run: Stored, force: bool) -> None:
    verdict = run.result and run.result.verdict
    if verdict == "worse" and not force:
        raise EvograftError(
            "The result was measured as worse than the start, so it was not applied. "
            "To apply it all the same, add --force."
        )
    if verdict == "worse":
        say("Warning: the result was measured as worse than the start.")
    if verdict == "unclear":
        say("Warning: the verdict is unclear. Nothing shows that this is better.")


def _write(target: Path, text: str | None) -> None:
    """Replaces the file in one move, so that a crash cannot leave half of it."""
    from evograft.dataloader.source import mode_for

    try:
        if text is None:
            target.unlink()
            return
        target = target.resolve()
        draft = target.with_name(f".{target.name}.evograft")
        target.parent.mkdir(parents=True, exist_ok=True)
        windows = target.exists() and b"\r\n" in target.read_bytes()
        draft.write_text(text, "utf-8", "replace", newline="\r\n" if windows else "\n")
        if target.exists():
            shutil.copymode(target, draft)
        else:
            draft.chmod(mode_for(text))
        draft.replace(target)
    except OSError as error:
        raise EvograftError(f"{target} could not be written: {error.strerror}.") from error
