"""`evograft apply`: carries a run's result into the user's files, keeping their own changes."""

import shlex
from pathlib import Path

import click

from evograft.cli.output import (
    PATH,
    json_flag,
    put,
    put_diff,
    put_json,
    run_argument,
    say,
)
from evograft.cli.results.inspecting import read_best
from evograft.core.artifact import RECIPE
from evograft.core.errors import EvograftError, InputError
from evograft.core.merge import unified
from evograft.engine.result import write_with_adapter
from evograft.engine.stored import Stored
from evograft.ledger.weights import Weights


@click.command()
@run_argument
@click.option("--to", type=PATH, metavar="PATH", help="By default, where the start came from.")
@click.option("--dry-run", is_flag=True, help="Show the change only.")
@click.option("--force", is_flag=True, help="Apply a result that is worse.")
@json_flag
def apply(run_dir: Path, to: Path | None, dry_run: bool, force: bool, as_json: bool) -> None:
    """Merge the result into a file or folder, keeping your own changes."""
    from evograft.cli.results import merging

    run = read_best(run_dir)
    if adapter := Weights(run_dir).of(run.best):
        _mind_the_verdict(run, force or dry_run)
        return _export(run, adapter, to, dry_run, as_json)
    if RECIPE in run.best and to is None:
        raise InputError("This result is more than a prompt. Give it a file: --to agent.json.")
    target = to or _start_file(run)
    _mind_the_verdict(run, force or dry_run)
    before, after = merging.plan(run, target)
    if not dry_run:
        merging.carry_out(run, target, after)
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
    return None


def _export(run: Stored, adapter: Path, to: Path | None, dry_run: bool, as_json: bool) -> None:
    """Weights cannot be merged, so they go to a new folder."""
    from evograft.cli.results.merging import start_of

    if to is None:
        raise InputError("This result holds an adapter. Give it a new folder: --to adapter.")
    texts = run.best.harness
    if not dry_run:
        one = next(iter(texts.values())) if len(texts) == 1 else dict(texts)
        write_with_adapter(start_of(run).render(texts) if run.is_folder else one, adapter, to)
    if as_json:
        put_json({"path": str(to), "diff": unified(run.start, run.best), "written": not dry_run})
    else:
        use = shlex.quote(f"local:{to}")
        put(f"{'Would write' if dry_run else 'Wrote'} {to}. Load it with peft, or as --model {use}")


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
