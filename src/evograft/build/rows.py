"""Makes a run's tasks from rows, fits what they send to the start, and says what that is."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from evograft.config import TaskRunConfig
from evograft.core.attachments import message_text
from evograft.core.errors import EvograftError, InputError
from evograft.core.numbers import find_decimal_mark
from evograft.core.prompts import find_column_slots, read_template
from evograft.core.task import SYSTEM_ROLES, Task
from evograft.core.text import one_line
from evograft.dataloader.cells import FILES_COLUMN, get_cell, is_empty, parse_cell, replace_cell
from evograft.dataloader.columns import ColumnFinder
from evograft.dataloader.files import DataTable, read_table
from evograft.dataloader.options import SHOWN_LABELS, list_keys, read_options
from evograft.dataloader.roles import NO_COLUMN
from evograft.dataloader.task_format import PROMPTFOO_VARS, TaskFormat, find_source
from evograft.engine.resume import read_identity
from evograft.storage.folder import open_journal, read_fact

SENT_COLUMNS = "sent columns"  # a key of the run's identity
FORMAT_OPTIONS = ("send", "withhold", "gold_is", "weight", "slices")

SAMPLE = 20  # rows that the start is filled with
_ASKS_FOR_PLACE = re.compile(r"(?i)\b(?:index|indices|number|position|integer|digit)\b")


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
    return [e for e in (*form.files, *form.images) if _is_files_column(e)]


def _is_files_column(name: str) -> bool:
    return str(name).strip().casefold() == FILES_COLUMN


def find_shared_system(tasks: Sequence[Task]) -> str | None:
    """Return the system message that every task's row has, if there is one."""
    texts = {
        message_text(task.messages[0])
        if task.messages and task.messages[0]["role"] in SYSTEM_ROLES and find_source(task)
        else None
        for task in tasks
    }
    return texts.pop() if len(texts) == 1 else None


class StartSlots:
    """The slots of a start. To name a column is not to send it, as `{% if context %}` shows.

    Args:
        syntax: The start's template syntax, unless that is to be detected.
        is_filled_here: False if the user's own code fills the start. Every slot is then trusted.
    """

    def __init__(self, start: str, syntax: str | None, is_filled_here: bool) -> None:
        self._start, self._is_filled_here = start, is_filled_here
        self._template = read_template(start, syntax)

    def find_named(self, columns: Iterable[str], prompt: str) -> set[str]:
        """Return those that the start names, of the prompt column and some others.

        `{input}` is the task. It is a column only beside the prompt's own slot, as in Alpaca.
        """
        names = {_slot_name(name): name for name in (prompt, *columns)}
        slots = {*find_column_slots(self._start, names).values()}
        if prompt == "input" or not (self._is_filled_here and _slot_name(prompt) in slots):
            slots.discard("input")
        return {names[slot] for slot in slots}

    def find_placed(self, form: TaskFormat, tasks: Sequence[Task]) -> set[str]:
        """Return the columns of a format whose cells the start writes out. Options go together."""
        columns = [*form.context, *form.options, *filter(None, [form.system])]
        named = self.find_named(columns, form.prompt)
        placed = {name for name in named if self._writes(name, tasks)}
        return placed if placed >= {*form.options} else placed - {*form.options}

    def find_gold_form(self, form: TaskFormat, tasks: Sequence[Task]) -> str | None:
        """Return how a reply will name one of the placed options, or None for as the gold does."""
        shown: Counter[str] = Counter()
        for task in tasks[:SAMPLE]:
            source, text = find_source(task), self._fill(task, task.fields) or ""
            if source and (options := read_options(source.row, form.options)):
                for kind in SHOWN_LABELS:
                    pairs = zip(list_keys(options, kind), options, strict=False)
                    shown[kind] += all(_is_labelled(text, key, each) for key, (_, each) in pairs)
        if shown.total():
            kind = max(SHOWN_LABELS, key=shown.__getitem__)
            return None if form.gold_is == "text" and kind.startswith("index") else kind
        is_index = form.gold_is in ("index0", "index1")
        is_asked = not self._is_filled_here or _ASKS_FOR_PLACE.search(self._start)
        return "text" if is_index and not is_asked else None

    def _writes(self, column: str, tasks: Sequence[Task]) -> bool:
        """Return whether the filled start changes with the text of a column's cells."""
        name = column if get_cell(tasks[0].fields, column) is not None else _slot_name(column)
        having = (task for task in tasks if not is_empty(get_cell(task.fields, name)))
        sample = [*islice(having, SAMPLE)]
        for task in sample:
            other = replace_cell(task.fields, name, _alter(get_cell(task.fields, name)))
            if (text := self._fill(task, task.fields)) is None or text != self._fill(task, other):
                return True
        return not sample

    def _fill(self, task: Task, fields: Mapping[str, Any]) -> str | None:
        if not self._is_filled_here:
            return None
        try:
            return self._template.fill(self._start, {"input": task.question, **fields})
        except InputError:  # `check_slots` reports it
            return None


def _slot_name(column: str) -> str:
    return str(column).removeprefix(f"{PROMPTFOO_VARS}.")


def _is_labelled(text: str, label: str, option: str) -> bool:
    before = re.compile(rf"(?i)(?<!\w){re.escape(label)}(?:[^\w\n]{{1,6}}|\W{{1,3}}\n)\Z")
    places = islice(re.finditer(re.escape(option[:100]), text), 1_000)
    return any(before.search(text, max(0, at.start() - 20), at.start()) for at in places)


def _alter(cell: Any) -> Any:
    """Return a cell of the same shape and length, with other letters and digits."""
    if isinstance(cell, Mapping):
        return {key: _alter(each) for key, each in cell.items()}
    if isinstance(cell, list | tuple):
        return [*map(_alter, cell)]
    if isinstance(cell, int | float):
        return cell + 1
    if isinstance(parsed := parse_cell(cell), list | dict):
        return json.dumps(_alter(parsed), default=str)
    return re.sub(r"\S", lambda found: "2" if found[0] == "1" else "1", str(cell))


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
    sent |= {e for e in others if is_folder and _is_files_column(e)}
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
