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
from evograft.core.errors import EvograftError, InputError
from evograft.core.merge import merge, unified
from evograft.engine.stored import Stored


@click.command()
@run_argument
@click.option("--to", type=PATH, metavar="FILE", help="By default, the file that was --start.")
@click.option("--dry-run", is_flag=True, help="Show the change only.")
@click.option("--force", is_flag=True, help="Apply a result that is worse.")
@json_flag
def apply(run_dir: Path, to: Path | None, dry_run: bool, force: bool, as_json: bool) -> None:
    """Merge the result into a file, keeping your own changes."""
    from evograft.dataloader import read_text

    run = read_best(run_dir)
    target = to or _start_file(run)
    _mind_the_verdict(run, force or dry_run)
    if len(run.start) != 1 or run.best.keys() != run.start.keys():
        raise InputError(
            f"This result has several parts, not one file. See {command_line('show', run_dir)}"
        )
    (start,), (best,) = run.start.values(), run.best.values()
    current = read_text(target) if target.exists() else None
    merged = best if current is None else _merged(start, current, best)
    if merged is None:
        raise EvograftError(
            f"{target} has changed on the lines that the run changed, and was left as it is. "
            "Write the result to a new file with --to, and merge the two."
        )
    changed = merged != current
    if changed and not dry_run:
        _write(target, merged)
    patch = unified({target.name: current or ""}, {target.name: merged})
    if as_json:
        put_json({"path": str(target), "diff": patch, "written": changed and not dry_run})
    elif not changed:
        put(f"{target} already holds the result.")
    else:
        put_diff(patch)
        put(f"{'Would write' if dry_run else 'Wrote'} {target}.")


def _start_file(run: Stored) -> Path:
    if not (name := (run.command or {}).get("start_file")):
        raise InputError("This run did not start from a file. Name one with --to.")
    return Path(name)


def _mind_the_verdict(run: Stored, force: bool) -> None:
    verdict = run.result and run.result.verdict
    if verdict == "worse" and not force:
        raise EvograftError(
            "The result scored worse than the start on the sealed tasks, so it was not applied. "
            "To apply it all the same, add --force."
        )
    if verdict == "worse":
        say("Warning: the result scored worse than the start on the sealed tasks.")
    if verdict == "unclear":
        say("Warning: the verdict is unclear. The sealed tasks do not show that this is better.")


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
