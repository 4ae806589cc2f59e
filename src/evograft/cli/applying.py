"""`evograft apply`: carries a run's result into the user's file, keeping their own changes."""

import shutil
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
    before, after = {}, {}
    for file, key in _files(run, target).items():
        current, best = read_text(file) if file.exists() else None, run.best[key]
        merged = best if current is None else _merged(_base(run, key, current), current, best)
        if merged is None:
            raise EvograftError(
                f"{file} has changed on the lines that the run changed, and was left as it is. "
                "Write the result to a new place with --to, and merge the two."
            )
        if merged != current:
            before[file], after[file] = current or "", merged
    if not dry_run:
        for file, text in after.items():
            _write(file, text)
    root = target if run.is_folder else target.parent
    patch = unified(
        *({str(f.relative_to(root)): t for f, t in side.items()} for side in (before, after))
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
        changed = (k for k in run.best if any(old.get(k) != run.best[k] for old in _earlier(run)))
        return {target / key: key for key in (changed if target.exists() else run.best)}
    if len(run.start) != 1 or run.best.keys() != run.start.keys():
        raise InputError(
            f"This result has several parts, not one file. See {command_line('show', run.run_dir)}"
        )
    return {target: next(iter(run.start))}


def _earlier(run: Stored) -> list[Artifact]:
    """What a file may have come from: the start, or a result from before the run was extended."""
    promoted = (e.decision.artifact for e in run.history if e.decision.kind == "promoted")
    return [run.start, *(each for each in promoted if each and each != run.best)]


def _base(run: Stored, key: str, current: str) -> str:
    def distance(text: str) -> int:
        return sum(len(c.removed + c.added) for c in changes({key: text}, {key: current}))

    return min((each.get(key, "") for each in _earlier(run)), key=distance)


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


def _merged(start: str, current: str, best: str) -> str | None:
    """Editors add and drop a file's last line break, which is no change to its last line."""
    merged = merge(*(text.removesuffix("\n") for text in (start, current, best)))
    return merged + "\n" if merged is not None and current.endswith("\n") else merged


def _write(target: Path, text: str) -> None:
    """Replaces the file in one move, so that a crash cannot leave half of it."""
    target = target.resolve()
    draft = target.with_name(f".{target.name}.evograft")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        windows = target.exists() and b"\r\n" in target.read_bytes()
        draft.write_text(text, "utf-8", "replace", newline="\r\n" if windows else "\n")
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise EvograftError(f"{target} could not be written: {error.strerror}.") from error
