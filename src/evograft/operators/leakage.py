"""Finds the lines of a proposal that copy a row's answer or its private data."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from evograft.core.artifact import Artifact, Diff
from evograft.core.errors import Rejected
from evograft.core.merge import list_changes
from evograft.core.privacy import (
    find_private_values,
    normalise_private_value,
    scan_for_private_values,
)
from evograft.core.prompts import distinctive_text, split_examples
from evograft.core.task import Task
from evograft.core.text import as_text, one_line, split_words

_EXAMPLES_TITLE = re.compile(r"(?i)\W{0,8}(?:\w{1,20} ){0,3}examples?(?: [^.:]{0,60})?[:*\s]{0,8}")
_EXAMPLE_MARKS = (" example ", " e g ", " input ")
_SHARED_BY = 3  # a term in this many rows is not an identifier, whatever their answers are
_CONTEXT = 40  # characters before a number that are read to tell what kind it is

_TOKEN = re.compile(r"[a-z\d]+(?:[-_/.,:][a-z\d]+)*")
_DATE = re.compile(r"\d{1,4}([-/.])(?:\d\d?|[a-z]{3})\1\d{1,4}(?:t[\d:.z]*)?")
_MEASURE = re.compile(r"\d+(?:[.,:]\d+)+[a-z]{0,3}|\d+(?:st|nd|rd|th|[kmg]b?|[kmc][gm]|ms?|s)")
_ROUND_OR_YEAR = re.compile(r"\d+00|(?:19|20)\d\d")
_LIST_NUMBER = re.compile(r"^\s*\d+[.)]\s")
_IDENTIFIER_PREFIX = re.compile(
    r"(?:#|\b(?:ticket|order|invoice|case|id|account|customer|user|row|task|question|problem"
    r"|ref|reference|booking|claim|transaction)(?: number| no\.?)?:? )$"
)
_THRESHOLD_PREFIX = re.compile(
    r"(?:[$€£¥<>≤≥]=?|\b(?:over|under|above|below|than|least|most|exceeds?|exceeding|within"
    r"|up to|between|beyond|before|after|since|until|usd|eur|gbp)|\bbetween \S+ and|\d to) ?$"
)
_UNIT = re.compile(
    r" ?(?:[%€£+]|(?:or|and) (?:more|less|fewer|above|below|over|under|up|higher|lower|later)\b"
    r"|to \d|(?:dollar|euro|pound|cent|usd|eur|gbp|percent|second|minute|hour|day|week|month|year"
    r"|word|character|token|gram|kg|km|mile|met(?:er|re)|feet|degree|[kmg]b)s?\b)"
)
_ILLUSTRATION = re.compile(r"\b(?:example|e\.g|such as|for instance)\b")


def reject_copied_answers(
    artifact: Artifact, diff: Diff, shown: Iterable[Task], tasks: Sequence[Task] = ()
) -> None:
    """Raise `Rejected` for the first line that `find_leaking_lines` finds."""
    for rejection in find_leaking_lines(artifact, diff, shown, tasks).values():
        raise rejection


def find_leaking_lines(
    artifact: Artifact, diff: Diff, shown: Iterable[Task], tasks: Sequence[Task] = ()
) -> dict[str, Rejected]:
    """Map each added line that leaks data to the reason for rejecting it.

    A line is `private_data` if it quotes a private value of a `shown` row, or the whole input of a
    row that holds one. It is a `copied_answer` if it ties a row's answer to the row's whole input
    or to its identifier, unless it is marked as an example. `tasks`, all the unsealed tasks, serve
    to tell an identifier, which one row has, from a term that rows share. Without them, only the
    shown rows are compared.
    """
    rows, after = [*map(_TaskLeakMatcher, shown)], artifact.apply(diff)
    before = _instructions(artifact)
    public, instructions = normalise_private_value(before), {*_instructions(after).split("\n")}
    terms = _SharedTermIndex(tasks or [row.task for row in rows], before)
    found: dict[str, Rejected] = {}
    illustrations = {line for text in after.values() for line in _example_lines(text)}
    added = (line for change in list_changes(artifact, after) for line in change.added)
    for line in dict.fromkeys(added):
        words, value = _pad_words(line), normalise_private_value(line)
        kinds = (row.find_private_kind(words, value, public) for row in rows)
        if kind := next(filter(None, kinds), None):
            found[line] = _private_data_error(kind)
        elif line not in illustrations and any(row.is_copied_by(words) for row in rows):
            found[line] = Rejected("copied_answer", f"{one_line(line)!r} only copies one answer")
        elif line in instructions and (name := _find_answered_identifier(line, rows, terms)):
            detail = f"{one_line(line)!r} only gives the answer of the one row with {name}"
            found[line] = Rejected("copied_answer", detail)
    return found


def reject_private_data(start: Artifact, artifact: Artifact, tasks: Iterable[Task]) -> None:
    """Raise `Rejected` if `artifact` holds a private value of any task that `start` does not."""
    public = normalise_private_value("\n".join(start.values()))
    found = (each for text in artifact.values() for each in scan_for_private_values(text))
    if new := {value: kind for value, kind in found if value not in public}:
        for text in (normalise_private_value(_task_text(task)) for task in tasks):
            if kind := next((kind for value, kind in new.items() if value in text), None):
                raise _private_data_error(kind)


def _private_data_error(kind: str) -> Rejected:
    return Rejected("private_data", f"it quotes a row that holds {kind}")


class _TaskLeakMatcher:
    """Tests whether a line repeats one task's private values or its answer."""

    def __init__(self, task: Task) -> None:
        self.task, self._private = task, find_private_values(task)
        prompt = distinctive_text(task)
        self._gold, self._prompt = _pad_words(task.gold_text), _pad_words(prompt)
        # A real rule could well name a prompt that is one word or one date.
        is_date = _DATE.fullmatch(prompt.strip())
        self._is_distinctive = " " in self._prompt.strip() and not is_date

    @cached_property
    def tokens(self) -> set[str]:
        return _input_tokens(self.task)

    def find_private_kind(self, words: str, text: str, public: str) -> str | None:
        """Return the kind of private value in a line, unless the text `public` had it already."""
        whole = self._private and self._is_distinctive and self._prompt in words
        quoted = (k for v, k in self._private.items() if whole or (v in text and v not in public))
        return next(quoted, None)

    def is_copied_by(self, words: str) -> bool:
        if not self._is_distinctive or not self._gold.strip() or self._prompt not in words:
            return False
        rest = words.replace(self._prompt, " ", 1)
        return self._gold in rest and not any(mark in rest for mark in _EXAMPLE_MARKS)

    def is_answered(self, rest: str, identifier: str) -> bool:
        """Whether `rest` gives the answer. The identifier in another format does not count."""
        number = _nonzero_digits(identifier)
        return any(
            answer.strip() and answer in rest and _nonzero_digits(answer) != number
            for answer in map(_pad_words, _leaf_values(self.task.gold))
        )


class _SharedTermIndex:
    """Finds the numbers and codes that a rule may name. It reads the tasks on first use."""

    def __init__(self, tasks: Sequence[Task], instructions: str) -> None:
        self._tasks, self._instructions = tasks, instructions

    @cached_property
    def _texts(self) -> list[str]:
        return [_task_text(task).casefold() for task in self._tasks]

    @cached_property
    def _known(self) -> set[str]:
        labels = {task.gold_text.casefold() for task in self._tasks}
        return labels | {*_TOKEN.findall(self._instructions.casefold())}

    def is_shared(self, token: str, row: Task) -> bool:
        """Whether rows share a token. Two may by chance, so they must also share their answer."""
        if token in self._known:
            return True
        seen = {_group_key(row)}
        for task, text in zip(self._tasks, self._texts, strict=True):
            if token in text and _group_key(task) not in seen and token in _input_tokens(task):
                seen.add(_group_key(task))
                if task.gold == row.gold or len(seen) >= _SHARED_BY:
                    return True
        return False


def _find_answered_identifier(
    line: str, rows: Sequence[_TaskLeakMatcher], terms: _SharedTermIndex
) -> str | None:
    """Return an identifier of a single row, if the line gives that row's answer for it."""
    text = _LIST_NUMBER.sub("", line.casefold())
    illustration = _ILLUSTRATION.search(text)
    found = _TOKEN.finditer(text[: illustration.start()] if illustration else text)
    for token in dict.fromkeys(each[0] for each in found if _is_identifier(each)):
        for row in (row for row in rows if token in row.tokens):
            rest = _pad_words(text).replace(_pad_words(token), " ")
            if row.is_answered(rest, token) and not terms.is_shared(token, row.task):
                return token
    return None


def _is_identifier(found: re.Match[str]) -> bool:
    """Whether a word is a number or a code, and not a date, an amount or a threshold."""
    token, text = found[0], found.string
    digits = sum(map(str.isdigit, token))
    if not digits or _DATE.fullmatch(token) or _MEASURE.fullmatch(token):
        return False
    before = text[max(0, found.start() - _CONTEXT) : found.start()]
    if _THRESHOLD_PREFIX.search(before) or _UNIT.match(text, found.end()):
        return False
    is_long = digits >= 3 and not _ROUND_OR_YEAR.fullmatch(token)
    return is_long or bool(_IDENTIFIER_PREFIX.search(before))


def _example_lines(text: str) -> Iterator[str]:
    """Yield the lines of the paragraph or list that follows a heading such as "Examples:"."""
    headed = begun = False
    for line in text.split("\n"):
        if _EXAMPLES_TITLE.fullmatch(line):
            headed, begun = True, False
        elif line.strip() and headed and not line.startswith("#"):
            begun = True
            yield line
        elif begun or line.strip():
            headed = begun = False


def _instructions(artifact: Artifact) -> str:
    return "\n".join(split_examples(text)[0] for text in artifact.values())


def _input_text(task: Task) -> str:
    return "\n".join([task.prompt, *map(str, task.fields.values())])


def _task_text(task: Task) -> str:
    return f"{_input_text(task)}\n{task.gold_text}"


def _input_tokens(task: Task) -> set[str]:
    """Return the input's tokens and their parts, since a line may give "INV-5120" as "5120"."""
    text = _input_text(task).casefold()
    return {*_TOKEN.findall(text), *re.findall(r"[a-z\d]+", text)}


def _group_key(task: Task) -> tuple[str, str]:
    return ("prompt", task.prompt) if task.group is None else ("group", str(task.group))


def _leaf_values(gold: Any) -> Iterator[str]:
    pending = [gold]
    while pending:
        if isinstance(value := pending.pop(), Mapping):
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value
        elif value is not None:
            yield as_text(value)


def _nonzero_digits(text: str) -> list[str]:
    return sorted(re.findall("[1-9]", text))


def _pad_words(text: str) -> str:
    return f" {' '.join(split_words(text))} "
