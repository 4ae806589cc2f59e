"""Infers what each column is for, and turns rows into tasks."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, cast

from evograft.core.artifact import digest
from evograft.core.errors import InputError, refuse_faults, unknown_name
from evograft.core.numbers import find_decimal_mark, parse_number
from evograft.core.paths import user_path
from evograft.core.task import MAX_WEIGHT, Task
from evograft.core.text import as_list, one_line
from evograft.dataloader import cells, options
from evograft.dataloader.cells import cell_to_text, get_cell, is_empty, parse_cell
from evograft.dataloader.limits import MAX_COLUMNS, TableRows, check_cells, name_row
from evograft.dataloader.roles import NO_COLUMN, is_bookkeeping_column
from evograft.dataloader.task_format import ASSERTIONS, PROMPTFOO_VARS, Row, TaskFormat


def _names(text: str) -> set[str]:
    return {name.replace("_", " ") for name in text.split()}


QUESTION_NAMES = _names("question prompt instruction problem")
PROMPT_NAMES = QUESTION_NAMES | _names("input text query sentence utterance message")
OTHER_PROMPT_NAMES = _names(
    "question_text question_stem stem user_input user_message user_query user_prompt "
    "input_text inputs hypothesis claim sentence2 question2 ctx goal body content review"
)
"""Names of the prompt column if none is in `PROMPT_NAMES`."""
ANSWER_NAMES = _names(
    "answer gold output target expected reference completion correct_answer expected_answer "
    "expected_output gold_answer ground_truth ideal"
)
LABEL_NAMES = _names("label label_text category intent class sentiment solution response")
"""Names of the gold column only if none is in `ANSWER_NAMES`, which these would only describe."""
OTHER_GOLD_NAMES = _names(
    "answers answer_key answer_index answer_idx correct correct_option correct_choice cop targets "
    "gold_label final_answer reference_answer expected_response preferred_output"
)
"""Names of the gold column if none is in `ANSWER_NAMES`."""
SYSTEM_NAMES = _names("system system_prompt system_message system_instruction")
_CONTEXT_WORDS = _names(
    "context contexts passage passages paragraph paragraphs document documents doc docs article "
    "story background premise evidence excerpt snippet snippets chunks transcript history table "
    "schema abstract scenario knowledge facts text input sentence question instruction query body "
    "kontext contexte contexto contesto dokument documento контекст 上下文"
)
_TITLE_NAMES = _names("title subject headline")
_ANSWER_WORDS = _names(
    "answer answers solution solutions explanation explanations rationale reason reasoning cot "
    "justification label labels gold golden target correct truth expected ideal output response "
    "completion reference prediction predicted supporting feedback chosen rejected resolution"
)
_REMARK_WORDS = _names(
    "note notes comment comments remark remarks hint hints rubric criteria analysis thinking "
    "thought thoughts steps work working workings proof derivation reply draft canary license"
)
_ATTRIBUTE_WORDS = _names("type length len count url link language lang category source name title")
_IMAGE_WORDS = _names("image images img photo picture screenshot figure scan")
_FILE_NAMES = _names("files file attachment attachments file_name filename file_path filepath")
_INPUT_OBJECTS = (PROMPTFOO_VARS, "inputs", "input")
_CODE = re.compile(r"(?=\D*\d{3})#?[A-Za-z]{0,6}[-_ /#]?\d[\w/-]*")
_IDENTIFIER = re.compile(r"(?a)(?=\S*\d)[\w#./-]{1,64}")
_STATES_ANSWER = r"(?i)(?:answer(?: is:?|:)|####|\\boxed\{)\W{0,3}"
SAMPLE = 200  # rows, spread over the data, whose cells show what a column holds
PASSAGE_BYTES = 100  # the mean length of cells that are passages, and not titles or tags
LABEL_WORDS = 3  # a column of longer cells is a text, and not a name for the gold
EMPTY_SLICE = "(empty)"

Rows = Iterable[Row]


def infer_columns(
    rows: Rows, prompt: str | None = None, gold: str | None = None
) -> tuple[str, str | None]:
    """Return the names of the prompt and gold columns. Raise `InputError` if either is unclear.

    A name that is given is matched whatever its case. The gold is None if no column looks like one.

    >>> infer_columns([{"Question": "2 + 2?", "Answer": "4"}])
    ('Question', 'Answer')
    """
    return ColumnFinder(rows).find_prompt_and_gold(prompt, gold)


def tasks_from(
    rows: Rows,
    *,
    prompt: str | None = None,
    gold: str | None = None,
    group: str | None = None,
    send: Iterable[str] = (),
    withhold: Iterable[str] = (),
    gold_is: str | None = None,
    folder: str | os.PathLike[str] = ".",
    weight: str | None = None,
    slices: Iterable[str] = (),
) -> list[Task]:
    """Make one task from each row, with the context, options, images and files that it needs.

    Args:
        rows: Mappings of column name to value, such as those from `read_rows`.
        prompt: The column of inputs, or a nested field such as `inputs.question`. By default it is
            inferred.
        gold: The column of right answers. By default it is inferred. If no column is clearly the
            gold one, the tasks have no gold answers.
        group: The column whose equal values keep rows on one side of the split. "none" puts each
            row in its own group, so that the run does not split by identifiers or by date.
        send: Columns to send with the prompt, beside those that are inferred.
        withhold: Columns not to send.
        gold_is: How a gold names its option, if that is ambiguous: `label`, `text`, `index0` or
            `index1`.
        folder: What the paths of images and files are relative to.
        weight: The column that says how much each row counts in a score.
        slices: Columns each of whose values gets a score of its own. Like the weight, they are
            sent only if `send` or a slot of the start names them.

    >>> tasks_from([{"question": "2 + 2?", "answer": "4"}])[0].gold
    '4'
    >>> [task] = tasks_from([{"question": "2 + 2?", "choices": ["4", "5"], "answer": 0}])
    >>> task.prompt, task.gold
    ('2 + 2?\\n\\nA. 4\\nB. 5', 'A')
    """
    table = ColumnFinder(rows, user_path(folder))
    slices = as_list(slices)
    prompt, golds = table.find_prompt_and_golds(prompt, gold, [weight, *slices])
    gold = golds[0] if len(golds) == 1 else None
    form = table.infer_format(prompt, gold, send, withhold, gold_is, [weight, *slices])
    return table.make_tasks(form, group, weight, slices)


def is_header(cells: Sequence[str]) -> bool:
    """Return whether the cells include the usual names of a prompt column and a gold column."""
    names = set(map(_normalise_name, cells))
    return bool(names & PROMPT_NAMES and names & (ANSWER_NAMES | LABEL_NAMES))


class ColumnFinder:
    """Works out, from the names and the cells of some rows, what each column is for."""

    def __init__(self, rows: Rows, folder: Path = Path()) -> None:
        self.rows, self.folder = _check_rows(rows), folder
        self.columns = list(dict.fromkeys(column for row in self.rows for column in row))
        self._sample = self.rows[:: len(self.rows) // SAMPLE + 1]
        nested = (name for row in self._sample for name in cells.list_nested(row))
        first = islice(dict.fromkeys(nested), MAX_COLUMNS)
        self._nested = [name for name in first if name not in self.columns]
        self._fields = [*self.columns, *self._nested]

    def resolve(self, name: str) -> str:
        """Return the column or nested field that a user means, whatever its case."""
        if name in self._fields:
            return name
        matches = [e for e in self._fields if _normalise_name(e) == _normalise_name(name)]
        matches = matches or [e for e in self._nested if e == f"{PROMPTFOO_VARS}.{name}"]
        if len(matches) != 1:
            raise unknown_name("column", name, map(str, self._fields[:1_000]))
        return matches[0]

    def unclear(self, role: str) -> InputError:
        listed = one_line(", ".join(map(repr, self._fields)), 600)
        return InputError(
            f"It is not clear which column is the {role}. The columns are: {listed}. "
            "Name them with --prompt and --gold (prompt= and gold= in Python)."
        )

    def find_prompt_and_golds(
        self, prompt: str | None, gold: str | None, for_scores: Iterable[str | None] = ()
    ) -> tuple[str, list[str]]:
        """Return the prompt column, and every column that may be the gold one.

        A column `for_scores` holds weights or slices, and is the gold only if no other may be.
        """
        gold = None if gold is None else self.resolve(gold)
        prompt = self._find_prompt(gold) if prompt is None else self.resolve(prompt)
        if prompt == gold and not self._holds_chats(prompt):
            raise InputError(
                f"The column {gold!r} cannot be both prompt and gold. Name two columns."
            )
        golds = self._find_golds(prompt) if gold is None else [gold]
        named = {*map(self.resolve, filter(None, for_scores))}
        return prompt, [name for name in golds if name not in named] or golds

    def find_prompt_and_gold(
        self, prompt: str | None, gold: str | None, for_scores: Iterable[str | None] = ()
    ) -> tuple[str, str | None]:
        prompt, golds = self.find_prompt_and_golds(prompt, gold, for_scores)
        if len(golds) > 1:
            raise self.unclear("gold")
        return prompt, golds[0] if golds else None

    def _find_prompt(self, gold: str | None) -> str:
        for columns in (self.columns, self._nested):
            columns = [name for name in columns if name != gold and not self._wraps_input(name)]
            found = _select_named(PROMPT_NAMES, columns)
            chats = [e for e in columns if self._holds_chats(e) and not _may_reveal_answer(e)]
            found = [name for name in found if name in chats] or found or chats
            found = found or _select_named(OTHER_PROMPT_NAMES, columns)
            if len(found) > 1:
                # An instruction that every row shares is a system message, and not the input.
                found = [name for name in found if not self._is_constant(name)] or found
                found = _select_named(QUESTION_NAMES | {"query"}, found) or found
            if len(found) == 1:
                return found[0]
            if found:
                raise self.unclear("prompt")
        if any(ASSERTIONS.fullmatch(str(name)) for name in self.columns):
            variables = self._list_inputs(f"{PROMPTFOO_VARS}.") or self.columns
            found = [e for e in variables if not (_may_reveal_answer(e) or _is_setting(e))]
            if found:
                return max(found, key=lambda name: sum(map(len, {*self._texts(name)})))
        if len(found := [name for name in self.columns if self._holds_images(name)]) == 1:
            return found[0]
        raise self.unclear("prompt")

    def _wraps_input(self, column: str) -> bool:
        """Return whether a column is an object with the prompt or a chat inside it."""
        inside = [name for name in self._nested if name.startswith(f"{column}.")]
        names = {"inputs": PROMPT_NAMES, "question": {"stem"}}.get(_leaf_name(column), set())
        has_prompt = _select_named(names, inside)
        return bool(has_prompt) or any(map(self._holds_chats, _select_named({"messages"}, inside)))

    def _find_golds(self, prompt: str) -> list[str]:
        if found := [name for name in self.columns if ASSERTIONS.fullmatch(str(name))]:
            return found[:1]
        # A question's category is its topic, not its answer.
        labels = LABEL_NAMES - ({"category"} if _leaf_name(prompt) in QUESTION_NAMES else set())
        if self._holds_chats(prompt):
            chats = [parse_cell(cell) for cell in self._cells(prompt) if cells.is_chat(cell)]
            if 2 * sum(map(cells.ends_with_reply, chats)) > len(chats):
                labels = set()  # they describe the conversation
                if not _select_named(ANSWER_NAMES - {"reference"}, self.columns):
                    return [prompt]
        for columns in (self.columns, self._nested if prompt in self._nested else ()):
            columns = [e for e in columns if e != prompt and not prompt.startswith(f"{e}.")]
            answers, named = _select_named(ANSWER_NAMES, columns), _select_named(labels, columns)
            for name in _select_named({"reference"}, answers):
                if self._holds_references(name, prompt, bool(named or answers[1:])):
                    answers.remove(name)
                    if not (answers or named):
                        return [name, *columns]  # it may still be the gold, so ask
                elif _select_named(labels - {"solution", "response"}, named):
                    answers += named * (len(answers) == 1)
            if {*map(_leaf_name, named)} == {"label", "label text"}:
                named = _select_named({"label text"}, named)
            others = _select_named(OTHER_GOLD_NAMES, columns)
            if others and _select_named(labels - {"solution", "response"}, named):
                # Beside a label, `correct` is as often a reviewer's mark.
                others = [] if _leaf_name(prompt) in PROMPT_NAMES else [*others, *named]
            if found := answers or others or named:
                return found
        return []

    def _holds_references(self, column: str, prompt: str, has_other_gold: bool) -> bool:
        """Return whether a column numbers the rows, as a ticket's reference does."""
        texts = self._texts(column)
        if all(map(str.isdecimal, texts)):
            is_first = self._fields.index(column) < self._fields.index(prompt)
            is_unique = len({*texts}) == len(texts)
            return (has_other_gold and is_first) or (
                is_unique and (has_other_gold or (is_first and min(map(len, texts), default=0) > 3))
            )
        return 2 * sum(bool(_CODE.fullmatch(text[:100])) for text in texts) > len(texts)

    def infer_format(
        self,
        prompt: str,
        gold: str | None,
        send: Iterable[str] = (),
        withhold: Iterable[str] = (),
        gold_is: str | None = None,
        for_scores: Iterable[str | None] = (),
    ) -> TaskFormat:
        """Decide which other columns are sent with the prompt, and as what.

        The columns `for_scores` hold weights or slices, and are sent only if `send` names them.
        """
        is_chat = self._holds_chats(prompt)
        withhold = as_list(withhold)
        drops_system = "system" in withhold
        send = [*map(self.resolve, as_list(send))]
        withhold = [self.resolve(e) for e in withhold if e in self.columns or e != "system"]
        for name in send:
            if name == gold or name in withhold or str(gold).startswith(f"{name}."):
                raise InputError(f"{name!r} is the gold or is withheld, so it cannot be sent.")
        if gold_is not in (None, *options.GOLD_KINDS):
            raise unknown_name("gold_is", gold_is, options.GOLD_KINDS)
        withhold += {*map(self.resolve, filter(None, for_scores))}.difference(send)
        others = [e for e in self.list_others(prompt, gold) if e not in withhold]
        others += [name for name in send if name not in (*others, prompt)]
        form = TaskFormat(
            prompt, gold, is_chat=is_chat,
            is_nested=prompt in self._nested or gold in self._nested,
        )  # fmt: skip
        if gold == prompt:
            form = replace(form, gold_is="reply")
        elif ASSERTIONS.fullmatch(str(gold)):
            form = replace(form, gold_is="assertions")
        else:
            form = self._with_options(form, others, gold_is)
        if gold_is and not form.options:
            raise InputError("--gold-is is for rows with options, and these have none. Drop it.")

        roles: dict[str | None, list[str]] = {"context": [], "images": [], "files": []}
        roles["images"] += [prompt] * self._holds_images(prompt)
        for name in others:
            if name not in form.sent and (name in send or not self.why_withheld(name, form)):
                role = self._find_role(name, form) or ("context" if name in send else None)
                roles.setdefault(role, []).append(name)
        system, *more = roles.get("system", [None])
        context = (*filter(None, more), *roles["context"])
        is_usual = is_chat or _leaf_name(prompt) in PROMPT_NAMES or prompt in roles["images"]
        return replace(
            form, context=context, images=(*roles["images"],), files=(*roles["files"],),
            drops_system=drops_system and bool(is_chat or system),
            system=system, labels_prompt=bool(context) and not is_usual,
        )  # fmt: skip

    def list_others(self, prompt: str, gold: str | None) -> list[str]:
        """List all but the prompt and the gold. An object that holds either gives its fields."""

        def expand(names: Iterable[str]) -> Iterable[str]:
            for name in names:
                if any(str(each).startswith(f"{name}.") for each in {prompt, gold} & nested):
                    yield from expand(self._list_inputs(f"{name}."))
                elif name not in (prompt, gold) and not ASSERTIONS.fullmatch(str(name)):
                    yield name

        nested = {*self._nested}
        return [*expand(self.columns)]

    def _list_inputs(self, prefix: str) -> list[str]:
        return [e for e in self._nested if e.startswith(prefix) and "." not in e[len(prefix) :]]

    def _with_options(
        self, form: TaskFormat, others: Sequence[str], gold_is: str | None
    ) -> TaskFormat:
        names = _leaf_names(others)
        if not (columns := options.find_option_columns(names)):
            wrong = options.find_distractor_columns(names)
            if wrong and form.gold:
                return replace(form, distractors=(*wrong,), gold_is="text")
            return form
        listed = [options.read_options(row, columns) for row in self.rows]
        golds = [get_cell(row, form.gold or "") for row in self.rows]
        usable = [pair for pair in zip(golds, listed, strict=True) if options.are_usable(pair[1])]
        if 2 * len(usable) < sum(map(bool, listed)) or not usable:
            return form
        if form.gold and not (gold_is := gold_is or options.infer_gold_kind(usable)):
            return form
        return replace(form, options=(*columns,), gold_is=gold_is)

    def _find_role(self, column: str, form: TaskFormat) -> str | None:
        """Return what a column is sent as, or None if nothing shows that the answer needs it."""
        name, words, texts = _leaf_name(column), _split_name(column), self._texts(column)
        if self._holds_images(column):
            return "images"
        if not texts:
            return None
        is_variable = str(column).startswith(tuple(f"{each}." for each in _INPUT_OBJECTS)) or (
            form.gold_is == "assertions" and not form.is_nested
        )
        is_input = not _CONTEXT_WORDS.isdisjoint(words) and words[-1] not in _ATTRIBUTE_WORDS
        may_be_files = name in _FILE_NAMES or is_variable or not _CONTEXT_WORDS.isdisjoint(words)
        if may_be_files and self._holds_files(column):
            return "files"
        if name in SYSTEM_NAMES and (name != "system" or form.is_chat or _is_text(texts)):
            return "system"
        if name in ("instruction", "instructions", "prompt") and self._is_constant(column):
            return "system"
        if texts == self._texts(form.prompt) or _is_setting(column):
            return None
        choices = options.find_option_columns(_leaf_names([*self.columns, column]))
        if is_variable or column in choices:
            return "context"
        if name != "input" and all(map(_IDENTIFIER.fullmatch, texts)):
            return None  # it names a document, and does not hold it
        if name in _TITLE_NAMES:
            is_input = _leaf_name(form.prompt) not in QUESTION_NAMES and _is_text(texts, 1)
        if name in ("code", "source code", "starter code", "email", "description"):
            is_input = _leaf_name(form.prompt) in QUESTION_NAMES and _is_text(texts)
        is_input = is_input or self._holds_passages(column, form)
        return "context" if is_input and not is_bookkeeping_column(column) else None

    def _holds_passages(self, column: str, form: TaskFormat) -> bool:
        """Return whether a column of any name holds the long texts that questions are asked about.

        Remarks on an answer stand after the question, and are not shared by different answers.
        """
        is_question = _leaf_name(form.prompt) in QUESTION_NAMES | {"query"}
        if not (is_question and _REMARK_WORDS.isdisjoint(_split_name(column))):
            return False
        texts = self._texts(column)
        # A script without spaces has no words to count, but takes more bytes.
        if sum(len(text[:1_000].encode(errors="ignore")) for text in texts) < (
            PASSAGE_BYTES * len(texts)
        ) or any(text[0] in "[{" or text.startswith("http") for text in texts):
            return False
        first = min(map(self._fields.index, (form.prompt, form.gold or form.prompt)))
        if column in self._fields[:first]:
            return True
        rows = [row for row in self.rows[:SAMPLE] if not is_empty(get_cell(row, column))]
        pairs = {(_fold(get_cell(e, column)), _fold(get_cell(e, form.gold or ""))) for e in rows}
        return 1 < len({text for text, _ in pairs}) <= 2 * len(pairs) / 3

    def why_withheld(self, column: str, form: TaskFormat) -> str | None:
        """Return why a column is not sent even if it looks like an input, or None."""
        if _may_reveal_answer(column) or (
            form.gold and self._reveals_gold(column, form.prompt, form.gold)
        ):
            return "may give the answer away"
        sources = self._image_sources(column)
        if sources and all(str(each)[:8].startswith(("http://", "https://")) for each in sources):
            return "holds addresses: download the images, and give their paths"
        return None

    def _reveals_gold(self, column: str, prompt: str, gold: str) -> bool:
        """Return whether a column repeats the gold, states it, or is another name for it."""
        if self._image_sources(column):
            return False
        rows = [
            [_fold(get_cell(row, name)) for name in (column, gold, prompt)]
            for row in self._sample
            if not is_empty(get_cell(row, column))
        ]
        pairs = [(text, answer) for text, answer, _ in rows]
        repeats = sum(
            text == answer
            or (text.endswith(answer) and question in text)  # the whole example, for training
            or any(text.startswith(answer, at.end()) for at in re.finditer(_STATES_ANSWER, text))
            for text, answer, question in rows
        )
        if 2 * repeats > len(pairs):
            return True
        values, golds = {text for text, _ in pairs}, {answer for _, answer in pairs}
        is_one_to_one = 1 < len(golds) == len(values) == len({*pairs}) <= len(pairs) / 3
        return is_one_to_one and not _is_text([*values])

    def _holds_chats(self, column: str) -> bool:
        return any(map(cells.is_chat, self._cells(column)))

    def _image_sources(self, column: str) -> list[Any]:
        """Return the images in a column's first cells, or nothing if it holds anything else."""
        items = [each for cell in self._cells(column)[:10] for each in cells.list_items(cell)]
        sources = [*map(cells.image_source, items)]
        return sources if all(sources) else []

    def _holds_images(self, column: str) -> bool:
        """Paths count if one exists, or if the column is named for images."""
        is_named = not _IMAGE_WORDS.isdisjoint(_split_name(column))
        return any(
            os.path.isfile(cells.locate(each, self.folder))
            or (is_named and _split_name(column)[-1] not in ("id", "name"))
            if cells.is_path(each)
            else is_named or not str(each).startswith("http")
            for each in self._image_sources(column)
        )

    def _holds_files(self, column: str) -> bool:
        """One cell decides if the column is named for files, so that a wrong path is refused."""
        found = [cells.names_a_file_in(cell, self.folder) for cell in self._cells(column)]
        return any(found) if _leaf_name(column) in _FILE_NAMES else 2 * sum(found) > len(found)

    def _is_constant(self, column: str) -> bool:
        return len(texts := self._texts(column)) > 1 and len({*texts}) == 1

    def _cells(self, column: str) -> list[Any]:
        found = [cell for row in self._sample if not is_empty(cell := get_cell(row, column))]
        if not found and len(self._sample) < len(self.rows) and column in self.columns:
            return [row[column] for row in self.rows if not is_empty(row.get(column))][:SAMPLE]
        return found

    def _texts(self, column: str) -> list[str]:
        return [cell_to_text(cell).strip() for cell in self._cells(column)]

    def make_tasks(
        self,
        form: TaskFormat,
        group: str | None = None,
        weight: str | None = None,
        slices: Sequence[str] = (),
    ) -> list[Task]:
        weights = _read_weights(self.rows, self.resolve(weight)) if weight else None
        slices = [*map(self.resolve, slices)]
        is_ungrouped = group == NO_COLUMN and NO_COLUMN not in self.columns
        group = None if group is None or is_ungrouped else self.resolve(group)
        tasks, faults = [], []
        for number, row in enumerate(self.rows, 1):
            check_cells(row.items(), where := name_row(self.rows, number))
            cell = None if group is None else get_cell(row, group)
            try:
                task = form.make_task(
                    row, self.folder, None if is_empty(cell) else cell_to_text(cell).strip()
                )
            except InputError as error:
                cause = str(error)
                cause = cause[2:] if cause.startswith("It ") else f": {cause}"
                faults.append((where, f" of the data{cause}"))
                continue
            if is_ungrouped:
                question = getattr(task.fields, "question", "")
                task = replace(task, group=digest([number - 1, question]))
            if weights or slices:
                named = [*_read_slices(row, slices)]
                task = replace(task, weight=weights[number - 1] if weights else None, slices=named)
            tasks.append(task)
        refuse_faults(faults)
        return tasks


def _check_rows(rows: Rows) -> list[Row]:
    if isinstance(rows, TableRows) and rows:
        return cast(list[Row], rows)
    listed = list(rows) if isinstance(rows, Iterable) else [rows]
    if not listed:
        raise InputError("There are no rows to make tasks from.")
    for number, row in enumerate(listed, 1):
        if not isinstance(row, Mapping):
            raise InputError(
                f"Row {number} is of type {type(row).__name__}. Pass a list of dicts, such as "
                "read_rows(path) or a data frame's to_dict('records')."
            )
    return listed


def _normalise_name(name: object) -> str:
    text = unicodedata.normalize("NFC", str(name))
    return " ".join(text.replace("_", " ").casefold().split())


def _leaf_name(column: object) -> str:
    """Normalise the last part of a name, the same for `inputs.answerKey` and `Answer key`."""
    leaf = str(column).rstrip(".").rpartition(".")[2]
    return _normalise_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", leaf))


def _leaf_names(columns: Iterable[str]) -> dict[str, str]:
    return {column: _leaf_name(column) for column in columns}


def _select_named(names: set[str], columns: Iterable[str]) -> list[str]:
    return [column for column in columns if _leaf_name(column) in names]


def _split_name(column: object) -> list[str]:
    return re.findall(r"[^\W\d_]+", _leaf_name(column)) or [""]


def _may_reveal_answer(column: object) -> bool:
    words = [*_split_name(column)]
    if words[0] == "reference" and _CONTEXT_WORDS.intersection(words[1:]) - {"text"}:
        del words[0]  # a reference document is one to answer from
    return not _ANSWER_WORDS.isdisjoint(words)


def _is_setting(column: object) -> bool:
    """Return whether a column is one of promptfoo's own, such as `__description`."""
    return str(column).startswith("__")


def _is_text(texts: Sequence[str], words: int = LABEL_WORDS) -> bool:
    return sum(len(text[:200].split()) for text in texts) > words * len(texts)


def _fold(cell: object) -> str:
    return " ".join(cell_to_text(cell).casefold().replace("_", " ").split()).strip(".")


def _read_weights(rows: Sequence[Row], column: str) -> list[float]:
    """Return the column's numbers, or raise `InputError` for the first that is no weight."""
    column_cells = [get_cell(row, column) for row in rows]
    mark = find_decimal_mark((cell for cell in column_cells if isinstance(cell, str)), column)
    weights, faults = [], []
    for number, cell in enumerate(column_cells, 1):
        weight = -1.0
        with suppress(TypeError, ValueError, ArithmeticError):
            written: Any = parse_number(cell, mark) if isinstance(cell, str) else cell
            weight = float(written)
        if isinstance(cell, bool) or not 0 <= weight <= MAX_WEIGHT:
            found = "no weight" if is_empty(cell) else f"the weight {one_line(repr(cell), 40)}"
            cause = (
                f" of the data has {found} in the column {column!r}. "
                f"Give it a number from 0 to {MAX_WEIGHT:g}, or delete the row."
            )
            faults.append((name_row(rows, number), cause))
        weights.append(weight)
    refuse_faults(faults)
    return weights


def _read_slices(row: Row, columns: Sequence[str]) -> Iterator[str]:
    """Yield names such as `language=de`. A cell that is a list puts its row in several slices."""
    for column in columns:
        cell = parse_cell(get_cell(row, column))
        for value in (cell or [None]) if isinstance(cell, list | tuple) else [cell]:
            if isinstance(value, float) and value.is_integer():
                value = int(value)  # a data frame turns whole numbers into floats beside a gap
            text = EMPTY_SLICE if is_empty(value) else " ".join(cell_to_text(value).split())
            yield f"{column}={text}"
