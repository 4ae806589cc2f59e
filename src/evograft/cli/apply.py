"""`evograft apply`: carries a run's result into the user's files, keeping their own changes."""

import shlex
from pathlib import Path

import click

from evograft.cli.inspect import as_text_flag, read_best
from evograft.cli.next_steps import chat_of_turns, measured_above_start
from evograft.cli.output import PATH, json_flag, put, put_diff, put_json, run_argument, say
from evograft.core.artifact import METHOD_KEY
from evograft.core.errors import EvograftError, InputError
from evograft.core.merge import format_diff
from evograft.core.prompts import chat_to_prompt
from evograft.engine.result import SavedRun, write_with_adapter
from evograft.engine.result import as_json as json_text
from evograft.storage.folder import AdapterStore

_IS_A_CHAT = (
    "This result was measured as a chat, with each worked example as a turn of its own, and may "
    "score far lower as one text. Write the chat with --to chat.json. To merge the text, which "
    "was not measured, add --as-text."
)


@click.command()
@run_argument
@click.option("--to", type=PATH, metavar="PATH", help="By default, where the start came from.")
@click.option("--dry-run", is_flag=True, help="Show the change only.")
@click.option("--force", is_flag=True, help="Apply a result that did not measure above the start.")
@as_text_flag
@json_flag
def apply(
    run_dir: Path, to: Path | None, dry_run: bool, force: bool, as_text: bool, as_json: bool
) -> None:
    """Merge the result into a file or folder, keeping your own changes."""
    from evograft.cli import apply_merge

    run = read_best(run_dir)
    if adapter := AdapterStore(run_dir).of(run.best):
        _check_verdict(run, force or dry_run)
        return _export(run, adapter, to, dry_run, as_json)
    whole = _whole_text(run, to, as_text)
    target = to or _start_file(run)
    if to is None and apply_merge.is_fresh(target):
        raise InputError(
            f"The start, {target}, has been deleted or moved, so nothing was written. "
            "Name a place for the result with --to."
        )
    _check_verdict(run, force or dry_run)
    plan = (
        apply_merge.plan_merge(run, target)
        if whole is None
        else apply_merge.plan_whole(run, target, whole)
    )
    if not dry_run:
        apply_merge.carry_out(run, target, plan)
    root = target if run.is_folder and whole is None else target.parent
    sides = plan.before, plan.after
    patch = format_diff(*({str(f.relative_to(root)): t or "" for f, t in s.items()} for s in sides))
    if as_json:
        put_json({"path": str(target), "diff": patch, "written": bool(plan.after) and not dry_run})
    elif not plan.after:
        kept = ", with your own changes, which stay" * plan.differs
        put(f"{target} already holds the result{kept}.")
    else:
        put_diff(patch)
        put(f"{'Would write' if dry_run else 'Wrote'} {target}.")
    return None


def _whole_text(run: SavedRun, to: Path | None, as_text: bool) -> str | None:
    """The whole file, for a result that was not measured as the plain text of its parts."""
    if METHOD_KEY in run.best:
        if to is None:
            raise InputError("This result is more than a prompt. Give it a file: --to agent.json.")
        return json_text(dict(run.best))
    if run.result is None:
        return None
    if not as_text and (chat := chat_of_turns(run.result, run.command)):
        if not _takes_a_chat(to or Path((run.command or {}).get("start_file") or ".")):
            raise InputError(_IS_A_CHAT)
        return json_text(chat)
    rendered = run.result.rendered
    return rendered if isinstance(rendered, str) and [rendered] != [*run.best.values()] else None


def _takes_a_chat(path: Path) -> bool:
    from evograft.dataloader import read_text

    if not path.is_file():
        return path.suffix.lower() == ".json"
    return path.suffix.lower() == ".json" or chat_to_prompt(read_text(path)) is not None


def _export(run: SavedRun, adapter: Path, to: Path | None, dry_run: bool, as_json: bool) -> None:
    """Weights cannot be merged, so they go to a new folder."""
    from evograft.cli.apply_merge import start_of

    if to is None:
        raise InputError("This result holds an adapter. Give it a new folder: --to adapter.")
    texts = run.best.harness
    if not dry_run:
        one = next(iter(texts.values())) if len(texts) == 1 else dict(texts)
        write_with_adapter(start_of(run).render(texts) if run.is_folder else one, adapter, to)
    if as_json:
        put_json(
            {"path": str(to), "diff": format_diff(run.start, run.best), "written": not dry_run}
        )
    else:
        use = shlex.quote(f"local:{to}")
        put(f"{'Would write' if dry_run else 'Wrote'} {to}. Load it with peft, or as --model {use}")


def _start_file(run: SavedRun) -> Path:
    if not (name := (run.command or {}).get("start_file")):
        raise InputError("This run did not start from a file. Name one with --to.")
    return Path(name)


def _check_verdict(run: SavedRun, force: bool) -> None:
    result = run.result
    if run.best == run.start:
        return
    if result and measured_above_start(result):
        if result.verdict != "improved":
            say("Warning: the verdict is unclear. The gain may be chance.")
        return
    if result is None:
        fact = "has not been measured against the start"
    elif result.verdict == "worse":
        fact = "was measured as worse than the start"
    else:
        fact = "did not measure above the start"
    if not force:
        raise EvograftError(
            f"The result {fact}, so it was not applied. To apply it all the same, add --force."
        )
    say(f"Warning: the result {fact}.")
