"""Makes a run's tasks from rows, fits what they send to the start, and says what that is."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from evograft.build.placement import StartSlots
from evograft.config import TaskRunConfig
from evograft.core.attachments import message_text
from evograft.core.errors import EvograftError, InputError
from evograft.core.numbers import find_decimal_mark
from evograft.core.task import SYSTEM_ROLES, Task
from evograft.core.text import one_line
from evograft.dataloader.cells import FILES_COLUMN
from evograft.dataloader.columns import ColumnFinder
from evograft.dataloader.files import DataTable, read_table
from evograft.dataloader.roles import NO_COLUMN
from evograft.dataloader.task_format import TaskFormat, find_source
from evograft.engine.resume import read_identity
from evograft.storage.folder import open_journal, read_fact

SENT_COLUMNS = "sent columns"  # a key of the run's identity
FORMAT_OPTIONS = ("send", "withhold", "gold_is", "weight", "slices")


def keeps_plain_tasks(config: TaskRunConfig) -> bool:
    """Return whether this resumes a run of a release that sent the prompt column alone."""
    recorded = read_identity(config.folder)
    return bool(recorded) and SENT_COLUMNS not in recorded and not config.changed(*FORMAT_OPTIONS)


def read_tasks(
    path: Path, config: TaskRunConfig, is_data: bool, like: TaskFormat | None
) -> tuple[list[Task], TaskFormat, DataTable]:
    """Read a file of tasks. Held-out ones are sent `like` the others, if those have gold."""
    sheet, format_1 = config.sheet if is_data else None, _began_in_format_1(config.folder)
    for_app = bool(config.run_cmd or config.run or config.mcp or config.is_folder)
    read = read_table(path, sheet=sheet, held_out=not is_data, format_1=format_1, for_app=for_app)
    rows, for_scores = read.rows, [config.weight, *config.slices]
    user_column = config.user_scenario or config.user_turns
    try:
        table = ColumnFinder(rows, path if path.is_dir() else path.parent)
        is_plain = keeps_plain_tasks(config)
        for_scores.append(user_column := user_column and table.resolve(user_column))
        saved = read_fact(config.folder, "command", dict) if is_plain and is_data else {}
        if saved.get("prompt"):  # the release that began the run may have inferred other columns
            gold = config.gold or saved.get("gold")
            form = TaskFormat(
                table.resolve(config.prompt or saved["prompt"]), gold and table.resolve(gold)
            )
        else:
            form = TaskFormat(*table.find_prompt_and_gold(config.prompt, config.gold, for_scores))
        if like and like.gold and (like.prompt, like.gold) == (form.prompt, form.gold):
            form = like
            for name in like.sent:
                table.resolve(name)
        elif not is_plain:
            given = config.send, config.withhold, config.gold_is, for_scores
            form = table.infer_format(form.prompt, form.gold, *given)
        if form.is_chat and form.prompt == user_column:  # its turns are sent one at a time
            if form.gold == form.prompt:
                raise InputError(f"{user_column!r} has the user's turns. Name another as --gold.")
            form = replace(form, is_chat=False)
        if config.is_folder:  # they are copied into the folder, under the names that the row gives
            form = form.without(_attached_columns(form))
        group = config.group if is_data or config.group in (*rows[0], NO_COLUMN) else None
        if form.gold and read.separator == ";" and not format_1:  # where 1,125 is often a decimal
            find_decimal_mark((row.get(form.gold, "") for row in rows), form.gold)
        return table.make_tasks(form, group, config.weight, config.slices), form, read
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _began_in_format_1(run_dir: Path) -> bool:
    with suppress(EvograftError), open_journal(run_dir) as journal:
        return journal.format == 1 or journal.fact("format_1_calls") is not None
    return False


def _attached_columns(form: TaskFormat) -> list[str]:
    return [e for e in (*form.files, *form.images) if str(e).strip().casefold() == FILES_COLUMN]


def find_shared_system(tasks: Sequence[Task]) -> str | None:
    """Return the system message that every task's row has, if there is one."""
    texts = {
        message_text(task.messages[0])
        if task.messages and task.messages[0]["role"] in SYSTEM_ROLES and find_source(task)
        else None
        for task in tasks
    }
    return texts.pop() if len(texts) == 1 else None


class StartFitter:
    """Changes a format to leave out what the start supplies itself, so that nothing is sent twice.

    That is a column which it has a slot for, the system message if it holds that, and the `files`
    that are copied into a folder.
    """

    def __init__(
        self, slots: StartSlots, tasks: Sequence[Task], *, drops_system: bool, is_folder: bool
    ) -> None:
        self._slots, self._tasks = slots, tasks
        self._drops_system, self._is_folder = drops_system, is_folder

    def __call__(self, form: TaskFormat) -> TaskFormat:
        tasks = [e for e in self._tasks if (source := find_source(e)) and source.format == form]
        placed = self._slots.find_placed(form, tasks)
        fitted = form.without({*placed, *(_attached_columns(form) if self._is_folder else ())})
        is_relabelled = form.gold_is and form.options and not fitted.options
        if is_relabelled and (gold_as := self._slots.find_gold_form(form, tasks)):
            fitted = replace(
                fitted, placed_options=form.options, gold_is=form.gold_is, gold_as=gold_as
            )
        return replace(
            fitted,
            drops_system=form.drops_system or self._drops_system,
            prompt_is_slot=fitted.is_joined and form.prompt in placed,
        )


def reformat(tasks: Sequence[Task], change: Callable[[TaskFormat], TaskFormat]) -> list[Task]:
    """Make the tasks that came from rows again, wherever `change` gives another format."""
    change, made = cache(change), []
    for task in tasks:
        source = find_source(task)
        if source and (form := change(source.format)) != source.format:
            remade = form.make_task(source.row, source.folder, task.group)
            made.append(source.keep_additions(task, remade))
        else:
            made.append(task)
    return made


def as_first_sent(tasks: Sequence[Task], first: int, run_dir: Path) -> list[Task]:
    """Return the plain tasks that a run began with, which it recorded from the number `first`."""
    had_gold = True
    with suppress(EvograftError), open_journal(run_dir) as journal:
        if first <= len(journal.task_digests()):
            had_gold = journal.task(first)["gold"] is not None
    return reformat(tasks, lambda form: TaskFormat(form.prompt, form.gold if had_gold else None))


def find_format(tasks: Sequence[Task]) -> TaskFormat | None:
    """Return the format of the first task that is more than the text of one column."""
    sources = filter(None, map(find_source, tasks))
    return next((each.format for each in sources if not each.format.is_plain), None)


def describe_columns(tasks: Sequence[Task], slots: StartSlots, is_folder: bool) -> dict[str, Any]:
    """Return the columns that are `sent`, and those that are `not_sent`, each with any reason."""
    sources = [*filter(None, map(find_source, tasks))]
    if not sources:
        return {"sent": [], "not_sent": {}}
    form, table = sources[0].format, ColumnFinder([each.row for each in sources], sources[0].folder)
    others = table.list_others(form.prompt, form.gold)
    sent = {*form.sent, *slots.find_named(others, form.prompt), *filter(None, [form.system])}
    sent |= {e for e in others if is_folder and str(e).strip().casefold() == FILES_COLUMN}
    return {
        "sent": [form.prompt, *dict.fromkeys([*(e for e in others if e in sent), *form.sent])],
        "not_sent": {e: table.why_withheld(e, form) for e in others if e not in sent},
    }


def format_columns(columns: Mapping[str, Any]) -> Iterator[str]:
    """Yield the plan's lines on the columns, if the rows have any but the prompt and the gold."""

    def join(names: Iterable[str]) -> str:
        return one_line(", ".join(map(repr, names)), 600)

    if columns["sent"][1:] or columns["not_sent"]:
        yield f"Sent: {join(columns['sent'])} (--withhold COL leaves one out)."
    if unsent := columns["not_sent"]:
        groups = (
            join(e for e in unsent if unsent[e] == reason) + (f", which {reason}" if reason else "")
            for reason in dict.fromkeys(unsent.values())
        )
        yield f"Not sent: {'; '.join(groups)} (--send COL adds one)."
