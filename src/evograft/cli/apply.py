"""`evograft apply`: merges a run's result into the user's files, keeping their own changes."""

from __future__ import annotations

import json
import os
import shlex
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import click

from evograft.cli.branch import GainCommit, UserRepository, list_gains
from evograft.cli.inspect import as_text_flag, read_best
from evograft.cli.output import (
    PATH,
    command_line,
    json_flag,
    measured_above_start,
    measured_chat,
    put,
    put_diff,
    put_either,
    put_json,
    run_argument,
    say,
)
from evograft.core.artifact import INSTRUCTIONS_FILE, METHOD_KEY, Artifact, digest
from evograft.core.errors import EvograftError, InputError
from evograft.core.merge import diff_lines, format_diff, split_lines, three_way_merge
from evograft.core.prompts import chat_to_prompt
from evograft.core.text import format_count, one_line
from evograft.core.tool_descriptions import DESCRIPTIONS_FILE
from evograft.dataloader.files import read_text
from evograft.dataloader.repository import ARCHIVE, read_repository
from evograft.dataloader.source import SourceSnapshot, choose_file_mode, read_source, rewrite_bytes
from evograft.dataloader.task_format import TaskFormat
from evograft.engine.inheritance import read_inheritance
from evograft.engine.result import SavedRun, write_with_adapter
from evograft.engine.result import as_json as json_text
from evograft.engine.result_parts import MUST_PASS_CASES
from evograft.engine.resume import read_circumstances, read_identity
from evograft.storage.folder import AdapterStore, open_journal, write_atomically

_IS_A_CHAT = (
    "This result was measured as a chat, with each worked example as a turn of its own, and may "
    "score far lower as one text. Write the chat with --to chat.json. To merge the text, which "
    "was not measured, add --as-text."
)

APPLIED = "applied.json"
"""In the run's folder: the id of the version that each path was last given.

Under "PATH DIGEST", it has the version that the path held when its texts had that digest, so that
an `apply` that was undone is known to be.
"""
Texts = dict[Path, str | None]
"""None stands for no file."""


@click.command()
@run_argument
@click.option("--to", type=PATH, metavar="PATH", help="Where to write. Default: the start's path.")
@click.option("--branch", metavar="NAME", help="Commit each gain to a new git branch instead.")
@click.option("--dry-run", is_flag=True, help="Show the change, and write nothing.")
@click.option("--force", is_flag=True, help="Apply a result that did not measure above the start.")
@as_text_flag
@json_flag
def apply(
    run_dir: Path,
    to: Path | None,
    branch: str | None,
    dry_run: bool,
    force: bool,
    as_text: bool,
    as_json: bool,
) -> None:
    """Merge a run's result into your files, keeping your own changes."""
    run = read_best(run_dir)
    if run.is_eval:
        raise InputError(f"{run_dir} is an eval, which changes nothing. Name a run of `evolve`.")
    if adapter := AdapterStore(run_dir).of(run.best):
        if branch is not None:
            raise InputError("This result holds an adapter, which is no text. Use --to alone.")
        _check_verdict(run, force or dry_run)
        return _write_adapter(run, adapter, to, dry_run, as_json)
    whole = _whole_text(run, to, as_text)
    target = to or _start_file(run)
    if to is None and is_missing_or_empty(target) and not run.start.is_blank:
        raise InputError(
            f"The start, {target}, has been deleted or moved, so nothing was written. "
            "Name a place for the result with --to."
        )
    _check_verdict(run, force or dry_run)
    run = _with_target_start(run, target)
    if branch is not None:
        return _make_branch(run, target, whole, branch, dry_run, as_json)
    plan = plan_merge(run, target) if whole is None else plan_whole(run, target, whole)
    if not dry_run:
        write_plan(run, target, plan)
    is_merged = whole is None and not {*plan.after.values()} <= {*run.best.values(), None}
    if is_merged and run.result and run.result.must_pass:
        say("Warning: the must-pass cases were checked without your own changes.")
    root = target if run.is_folder and whole is None else target.parent
    sides = plan.before, plan.after
    patch = format_diff(*({str(f.relative_to(root)): t or "" for f, t in s.items()} for s in sides))
    template = _input_template(run)
    if as_json:
        facts = {"path": str(target), "diff": patch, "written": bool(plan.after) and not dry_run}
        put_json(facts | ({"input": template} if template else {}))
    elif not plan.after and run.best == run.start:
        resume = f" To go on with it: evograft resume {run_dir}" * (run.state == "stopped")
        put(f"The run has kept no edit, so there is nothing to apply.{resume}")
    elif not plan.after:
        kept = ", with your own changes, which stay" * plan.differs
        put(f"{target} already holds the result{kept}.")
    else:
        put_diff(patch)
        put(f"{'Would write' if dry_run else 'Wrote'} {target}.")
    if template and not as_json:
        put(f"It was measured with each input written like this:\n\n{template}")
    return None


def _make_branch(
    run: SavedRun, target: Path, whole: str | None, name: str, dry_run: bool, as_json: bool
) -> None:
    if run.best == run.start:
        raise EvograftError("The result is the start, so there is no gain to commit.")
    repository = UserRepository(target)
    repository.require_new_branch(name)
    start: Mapping[str, str] = run.start
    gains = list_gains(run)
    if whole is None:
        _files(run, target)  # refuses a target of the wrong kind
    else:  # the versions on the way were not measured in this form
        start = {"": held} if (held := plan_whole(run, target, whole).before.get(target)) else {}
        gains = [GainCommit(gains[-1].message, {"": whole})]
    keys = {k for _, after in gains for k in {*start, *after} if start.get(k) != after.get(k)}
    repository.require_start({key: start.get(key) for key in sorted(keys)})
    is_known = (run.command or {}).get("start_file") or (run.run_dir / ARCHIVE).exists()
    if run.is_folder and is_known:
        _warn_of_uncommitted(run, repository)
    if not dry_run:
        repository.write_branch(name, start, gains)
    if as_json:
        facts = {"path": str(repository.root), "diff": format_diff(start, gains[-1].texts)}
        subjects = [each.subject for each in gains]
        put_json(facts | {"written": not dry_run, "branch": name, "commits": subjects})
    else:
        made, commits = "Would make" if dry_run else "Made", format_count(len(gains), "commit")
        put(f"{made} the branch {name} in {repository.root}, with {commits} after HEAD:")
        put("\n".join(f"  {each.subject}" for each in gains))


def _warn_of_uncommitted(run: SavedRun, repository: UserRepository) -> None:
    """Name the files that the run had and the branch will not."""
    files, digests = read_start_folder(run).files, read_circumstances(run.run_dir)
    if not (run.run_dir / ARCHIVE).exists():  # the folder may have gained files since
        files = {name: file for name, file in files.items() if name in run.start or name in digests}
    found = repository.find_changed(files, digests)
    changed, absent = (one_line(", ".join(names), 300) for names in found)
    parts = [f"with another version of {changed} than HEAD has"] if changed else []
    parts += [f"with {absent}, which HEAD lacks"] if absent else []
    if parts:
        say(
            f"Warning: the run was measured {', and '.join(parts)}, so the branch may not work as "
            "measured. Commit what it needs."
        )


def _with_target_start(run: SavedRun, target: Path) -> SavedRun:
    """Return the run with the start that `target` is a version of.

    A run that starts from an earlier result may have left the file with that run's start. The
    old edits are then missing from it, and must not be taken for lines that the user deleted.
    """
    with open_journal(run.run_dir) as journal:
        inheritance = read_inheritance(journal)
    if not inheritance or inheritance.given == run.start or is_missing_or_empty(target):
        return run
    older = replace(run, start=inheritance.given)
    files = {**_files(run, target), **_files(older, target)}
    held = {key: read_text(file) for file, key in files.items() if file.is_file()}
    return min(
        (run, older),
        key=lambda each: len(format_diff({k: each.start.get(k, "") for k in files.values()}, held)),
    )


def _input_template(run: SavedRun) -> str | None:
    """Return how an input was joined from several columns, which the user's app has to repeat."""
    if not (run.result and run.result.layout and run.result.layout.task_format):
        return None
    form = TaskFormat.from_record(run.result.layout.task_format)
    return form.template() if form.is_joined else None


def _whole_text(run: SavedRun, to: Path | None, as_text: bool) -> str | None:
    """Return the file to write for a result that cannot be merged as text, or else None."""
    if METHOD_KEY in run.best:
        if to is None:
            raise InputError("This result is more than a prompt. Give it a file: --to agent.json.")
        return json_text(dict(run.best))
    if run.result is None:
        return None
    target, layout = to or Path((run.command or {}).get("start_file") or "."), run.result.layout
    if not as_text and (chat := measured_chat(run.result, run.command)):
        if not (target.suffix.lower() == ".json" or _holds_a_chat(target)):
            raise InputError(_IS_A_CHAT)
        return json_text(chat)
    if not as_text and layout and layout.syntax != "plain" and _holds_a_chat(target):
        return json_text(layout.messages or [{"role": "system", "content": run.result.rendered}])
    rendered = run.result.rendered
    return rendered if isinstance(rendered, str) and [rendered] != [*run.best.values()] else None


def _holds_a_chat(path: Path) -> bool:
    return path.is_file() and chat_to_prompt(read_text(path)) is not None


def _write_adapter(
    run: SavedRun, adapter: Path, to: Path | None, dry_run: bool, as_json: bool
) -> None:
    """Write a result that has an adapter to a new folder, since weights cannot be merged."""
    if to is None:
        raise InputError("This result holds an adapter. Give it a new folder: --to adapter.")
    texts = run.best.harness
    if not dry_run:
        one = next(iter(texts.values())) if len(texts) == 1 else dict(texts)
        write_with_adapter(
            read_start_folder(run).render(texts) if run.is_folder else one, adapter, to
        )
    fields = {"path": str(to), "diff": format_diff(run.start, run.best), "written": not dry_run}
    done, use = "Would write" if dry_run else "Wrote", shlex.quote(f"local:{to}")
    put_either(as_json, fields, f"{done} {to}. Load it with peft, or as --model {use}")


def _start_file(run: SavedRun) -> Path:
    if not (name := (run.command or {}).get("start_file")):
        raise InputError("This run did not start from a file. Name one with --to.")
    return Path(name)


def _check_verdict(run: SavedRun, force: bool) -> None:
    result = run.result
    if run.best == run.start:
        return
    if result and measured_above_start(result):
        if result.verdict == "unclear":
            doubt = "It may be worse" if result.saving else "The gain may be chance"
            say(f"Warning: the verdict is unclear. {doubt}.")
        return
    if result is None:
        fact = "has not been measured against the start"
        if read_identity(run.run_dir).get(MUST_PASS_CASES):
            fact += ", nor checked on the must-pass cases"
    elif result.verdict == "worse":
        fact = "was measured as worse than the start"
    elif result.saving:
        fact = "was not shown to save anything at no loss"
    else:
        fact = "did not measure above the start"
    if not force:
        raise EvograftError(
            f"The result {fact}, so it was not applied. To apply it all the same, add --force."
        )
    say(f"Warning: the result {fact}.")


@dataclass(frozen=True)
class MergePlan:
    """The present and the new text of each file that `apply` has to change."""

    before: Texts
    after: Texts
    record: Mapping[str, str] = field(default_factory=dict)  # what to add to `APPLIED`
    differs: bool = False  # the user has changed the result since it was applied


def plan_merge(run: SavedRun, target: Path) -> MergePlan:
    files, path = _files(run, target), str(target.resolve())
    held = {key: read_text(file) for file, key in files.items() if file.is_file()}
    state, applied = f"{path} {digest(held)}", _applied(run)
    versions = {each.id: each for each in _versions(run)}
    undone = all(held.get(key) == run.start.get(key) for key in files.values())
    base = run.start if undone else versions.get(applied.get(state) or applied.get(path, ""))
    base, fresh = run.start if base is None else base, is_missing_or_empty(target)
    before: Texts = {}
    after: Texts = {}
    for file, key in files.items():
        current, best = held.get(key), run.best.get(key)
        is_new = fresh or (key == DESCRIPTIONS_FILE and current is None)  # the run wrote the first
        merged = best if is_new else _merged(file, base.get(key), current, best)
        if merged != current:
            _check_place(file, target)
            before[file], after[file] = current, merged
    record = {path: run.best.id} | ({state: base.id} if after and not fresh else {})
    differs = base == run.best and any(held.get(k) != run.best.get(k) for k in files.values())
    return MergePlan(before, after, record, differs)


def plan_whole(run: SavedRun, target: Path, text: str) -> MergePlan:
    """Plan to write a whole file. It may replace only an earlier version of this result."""
    current = read_text(target) if target.exists() else None
    if current == text:
        return MergePlan({}, {})
    state = f"{target.resolve()} {digest(current)}"
    if current and state not in _applied(run) and not _is_a_version(run, current):
        raise InputError(f"{target} holds something else, which would be lost. Name a new file.")
    _check_place(target, target)
    record = {f"{target.resolve()} {digest(text)}": run.best.id}
    return MergePlan({target: current}, {target: text}, record)


def write_plan(run: SavedRun, target: Path, plan: MergePlan) -> None:
    try:
        if target not in plan.after and is_missing_or_empty(target):
            read_start_folder(run).stage(run.best, target)
        else:
            write_all(plan.after)
    except OSError as error:
        where = error.filename or target
        raise EvograftError(f"{where} could not be written: {error.strerror}.") from error
    with suppress(EvograftError):  # the folder may be read-only: see `_holds_edited_insertion`
        write_atomically(run.run_dir / APPLIED, json.dumps({**_applied(run), **plan.record}))


def is_missing_or_empty(target: Path) -> bool:
    return not target.exists() or (target.is_dir() and not any(target.iterdir()))


def _applied(run: SavedRun) -> dict[str, str]:
    with suppress(OSError, TypeError, ValueError):
        return dict(json.loads((run.run_dir / APPLIED).read_text()))
    return {}


def _versions(run: SavedRun) -> list[Artifact]:
    found = (entry.decision.artifact for entry in run.history)
    return [run.start, run.best, *(each for each in found if each is not None)]


def _is_a_version(run: SavedRun, text: str) -> bool:
    if (prompt := chat_to_prompt(text)) is not None:
        return [prompt] == [*run.start.values()]
    with suppress(ValueError, RecursionError):
        return json.loads(text) in [dict(each) for each in _versions(run)]
    return False


def _files(run: SavedRun, target: Path) -> Mapping[Path, str]:
    """Map each file that this result or an earlier applied one changes to its artifact key."""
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
        if is_missing_or_empty(target) or version.get(name) != run.start.get(name)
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
        merged = None if _holds_edited_insertion(*texts) else three_way_merge(*texts)
        if merged is not None:
            return merged + "\n" * current.endswith("\n")
    raise _conflict(file)


def _holds_edited_insertion(base: str, current: str, best: str) -> bool:
    """Detect a file that already holds an edited copy of lines that the result inserts."""
    old = split_lines(base)
    mine = {hunk[:2]: hunk.lines for hunk in diff_lines(old, split_lines(current))}
    for start, end, theirs in diff_lines(old, split_lines(best)):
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


def read_start_folder(run: SavedRun) -> SourceSnapshot:
    """Rebuild the start's folder: editable files from the journal, and the others from disk."""
    if (run.run_dir / ARCHIVE).exists():
        files = read_repository(Path(), (), (), run.run_dir).files
        return SourceSnapshot("", True, run.start, files)
    command = run.command or {}
    origin = command.get("start_file")
    if not origin or is_missing_or_empty(Path(origin)) or not Path(origin).is_dir():
        if {*run.start} - {DESCRIPTIONS_FILE} != {INSTRUCTIONS_FILE}:  # as when made from a text
            say("The start's folder is not known, so its frozen and binary files are left out.")
        return SourceSnapshot("", True, run.start)
    names = "data", "held_out", "must_pass", "labels"
    data = [Path(path) for name in names if (path := command.get(name))]
    source = read_source(Path(origin), (), [run.run_dir, *data])
    for note in source.notes:
        say(note)
    evolved = {*run.start, *run.best}
    source = replace(source, texts={n: text for n, text in source.texts.items() if n in evolved})
    return source.with_texts(run.start)


def encode_for_file(file: Path, text: str) -> bytes:
    """Return the bytes that make `file` read as `text`, with every other byte as it is now."""
    try:
        return rewrite_bytes(file.read_bytes() if file.exists() else b"", text)
    except UnicodeEncodeError as error:
        raise EvograftError(
            f"The result has the character {error.object[error.start]!r}, which the encoding of "
            f"{file} lacks, so nothing was written. Save the file as UTF-8, and apply again."
        ) from None


def write_all(texts: Mapping[Path, str | None]) -> None:
    """Write each text, or delete the file for None. After an error, the files are as they were.

    A file is written in place, since a replacement would lose its owner, its hard links and its
    access list. Until all are written, a copy of each lies beside it, in case of a crash.
    """
    contents = {
        file: encode_for_file(file, text) for file, text in texts.items() if text is not None
    }
    copies: list[Path] = []
    with ExitStack() as undo:
        for file, text in texts.items():
            if text is None:
                copies.append(copy := _name_for_copy(file, undo))
                file.replace(copy)
                undo.callback(copy.replace, file)
            elif file.exists():
                copies.append(copy := _name_for_copy(file, undo))
                _overwrite(copy, old := file.read_bytes())
                file.open("r+b").close()  # if that is refused, there is nothing to undo
                undo.push(partial(_restore, file, old, copy))
                _overwrite(file, contents[file])
            else:
                _create(file, contents[file], choose_file_mode(text), undo)
        undo.pop_all()
    for copy in copies:
        copy.unlink()


def _name_for_copy(file: Path, undo: ExitStack) -> Path:
    descriptor, name = tempfile.mkstemp(".orig", f".{file.name[:50]}.", file.parent)
    os.close(descriptor)
    undo.callback(Path(name).unlink, missing_ok=True)
    return Path(name)


def _overwrite(file: Path, data: bytes) -> None:
    with file.open("r+b") as stream:  # not truncated first, so the old bytes still fit a full disk
        stream.write(data)
        stream.truncate()
        os.fsync(stream.fileno())


def _restore(file: Path, old: bytes, copy: Path, *_: object) -> None:
    try:
        _overwrite(file, old)
    except OSError as error:
        kept = copy.rename(copy.with_suffix(".kept"))
        raise EvograftError(
            f"{file} could not be written: {error.strerror}. What it held is in {kept}."
        ) from error


def _create(file: Path, data: bytes, mode: int, undo: ExitStack) -> None:
    for folder in reversed([each for each in file.parents if not each.exists()]):
        folder.mkdir()
        undo.callback(folder.rmdir)
    real = file.resolve()  # a link may lead to a file that does not exist yet
    real.touch(mode, exist_ok=False)
    undo.callback(real.unlink)
    _overwrite(real, data)
