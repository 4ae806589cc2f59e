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
from evograft.core.prompts import split_examples
from evograft.core.task import Task
from evograft.core.text import as_text, one_line, split_words

_EXAMPLES = re.compile(r"(?i)\W{0,8}(?:\w{1,20} ){0,3}examples?(?: [^.:]{0,60})?[:*\s]{0,8}")
_MARKS = (" example ", " e g ", " input ")
_SHARED_BY = 3  # rows: a term in so many is no identifier, whatever their answers are
_CONTEXT = 40  # characters on each side of a number that say what kind it is

_TOKEN = re.compile(r"[a-z\d]+(?:[-_/.,:][a-z\d]+)*")
_DATE = re.compile(r"\d{1,4}([-/.])(?:\d\d?|[a-z]{3})\1\d{1,4}(?:t[\d:.z]*)?")
_MEASURE = re.compile(r"\d+(?:[.,:]\d+)+[a-z]{0,3}|\d+(?:st|nd|rd|th|[kmg]b?|[kmc][gm]|ms?|s)")
_ROUND_OR_YEAR = re.compile(r"\d+00|(?:19|20)\d\d")
_LIST_NUMBER = re.compile(r"^\s*\d+[.)]\s")
_NAMED = re.compile(
    r"(?:#|\b(?:ticket|order|invoice|case|id|account|customer|user|row|task|question|problem"
    r"|ref|reference|booking|claim|transaction)(?: number| no\.?)?:? )$"
)
_BOUND = re.compile(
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
    """Map each added line that may not stay to the reason.

    A line is `private_data` if it quotes a private value of a `shown` row, or the whole input of a
    row that holds one. It is a `copied_answer` if it ties a row's answer to the row's whole input
    or to its identifier, unless it is marked as an example. `tasks` are all the unsealed tasks.
    They tell an identifier, which one row has, from a term that rows share. Without them, only
    the shown rows are compared.
    """
    rows, after = [*map(_TaskLeakMatcher, shown)], artifact.apply(diff)
    before = _instructions(artifact)
    public, instructions = normalise_private_value(before), {*_instructions(after).split("\n")}
    terms = _SharedTermIndex(tasks or [row.task for row in rows], before)
    found: dict[str, Rejected] = {}
    illustrations = {line for text in after.values() for line in _under_examples(text)}
    for line in _added(artifact, after):
        said, bare = _spaced(line), normalise_private_value(line)
        if kind := next(filter(None, (row.leak(said, bare, public) for row in rows)), None):
            found[line] = _private(kind)
        elif line not in illustrations and any(row.is_copied(said) for row in rows):
            found[line] = Rejected("copied_answer", f"{one_line(line)!r} only copies one answer")
        elif line in instructions and (name := _tied_identifier(line, rows, terms)):
            detail = f"{one_line(line)!r} only gives the answer of the one row with {name}"
            found[line] = Rejected("copied_answer", detail)
    return found


def reject_private_data(start: Artifact, artifact: Artifact, tasks: Iterable[Task]) -> None:
    """Raise `Rejected` if `artifact` holds a private value of any task that `start` does not."""
    public = normalise_private_value("\n".join(start.values()))
    found = (each for text in artifact.values() for each in scan_for_private_values(text))
    if new := {value: kind for value, kind in found if value not in public}:
        for text in (normalise_private_value(_whole(task)) for task in tasks):
            if kind := next((kind for value, kind in new.items() if value in text), None):
                raise _private(kind)


def _private(kind: str) -> Rejected:
    return Rejected("private_data", f"it quotes a row that holds {kind}")


class _TaskLeakMatcher:
    def __init__(self, task: Task) -> None:
        self.task, self._private = task, find_private_values(task)
        self._gold, self._prompt = _spaced(task.gold_text), _spaced(task.prompt)
        # A prompt of one word or one date is as likely to be what a real rule would name.
        self._is_telling = " " in self._prompt.strip() and not _DATE.fullmatch(task.prompt.strip())

    @cached_property
    def tokens(self) -> set[str]:
        return _tokens(self.task)

    def leak(self, said: str, bare: str, public: str) -> str | None:
        """The kind of private value that a line gives away, unless the prompt held it before."""
        whole = self._private and self._is_telling and self._prompt in said
        quoted = (k for v, k in self._private.items() if whole or (v in bare and v not in public))
        return next(quoted, None)

    def is_copied(self, said: str) -> bool:
        if not self._is_telling or not self._gold.strip() or self._prompt not in said:
            return False
        rest = said.replace(self._prompt, " ", 1)
        return self._gold in rest and not any(mark in rest for mark in _MARKS)

    def is_answered(self, rest: str, identifier: str) -> bool:
        """An answer that is the identifier in another format only illustrates that format."""
        number = _number(identifier)
        return any(
            answer.strip() and answer in rest and _number(answer) != number
            for answer in map(_spaced, _leaves(self.task.gold))
        )


class _SharedTermIndex:
    """Tells the numbers and codes that rules may name. It reads the tasks only if it is asked."""

    def __init__(self, tasks: Sequence[Task], instructions: str) -> None:
        self._tasks, self._instructions = tasks, instructions

    @cached_property
    def _texts(self) -> list[str]:
        return [_whole(task).casefold() for task in self._tasks]

    @cached_property
    def _known(self) -> set[str]:
        labels = {task.gold_text.casefold() for task in self._tasks}
        return labels | {*_TOKEN.findall(self._instructions.casefold())}

    def is_shared(self, token: str, row: Task) -> bool:
        """Two rows may have one number by chance, so a pair must also have one answer."""
        if token in self._known:
            return True
        seen = {_family(row)}
        for task, text in zip(self._tasks, self._texts, strict=True):
            if token in text and _family(task) not in seen and token in _tokens(task):
                seen.add(_family(task))
                if task.gold == row.gold or len(seen) >= _SHARED_BY:
                    return True
        return False


def _tied_identifier(
    line: str, rows: Sequence[_TaskLeakMatcher], terms: _SharedTermIndex
) -> str | None:
    text = _LIST_NUMBER.sub("", line.casefold())
    illustration = _ILLUSTRATION.search(text)
    found = _TOKEN.finditer(text[: illustration.start()] if illustration else text)
    for token in dict.fromkeys(each[0] for each in found if _is_identifier(each)):
        for row in (row for row in rows if token in row.tokens):
            rest = _spaced(text).replace(_spaced(token), " ")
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
    if _BOUND.search(before) or _UNIT.match(text, found.end()):
        return False
    return bool(_NAMED.search(before)) or (digits >= 3 and not _ROUND_OR_YEAR.fullmatch(token))


def _under_examples(text: str) -> Iterator[str]:
    """The lines of the paragraph or list that follows a heading such as "Examples:"."""
    headed = begun = False
    for line in text.split("\n"):
        if _EXAMPLES.fullmatch(line):
            headed, begun = True, False
        elif line.strip() and headed and not line.startswith("#"):
            begun = True
            yield line
        elif begun or line.strip():
            headed = begun = False


def _added(before: Artifact, after: Artifact) -> Iterable[str]:
    return dict.fromkeys(line for change in list_changes(before, after) for line in change.added)


def _instructions(artifact: Artifact) -> str:
    return "\n".join(split_examples(text)[0] for text in artifact.values())


def _inputs(task: Task) -> str:
    return "\n".join([task.prompt, *map(str, task.fields.values())])


def _whole(task: Task) -> str:
    return f"{_inputs(task)}\n{task.gold_text}"


def _tokens(task: Task) -> set[str]:
    """With the parts of each, since a line may give "INV-5120" as "5120"."""
    text = _inputs(task).casefold()
    return {*_TOKEN.findall(text), *re.findall(r"[a-z\d]+", text)}


def _family(task: Task) -> tuple[str, str]:
    return ("prompt", task.prompt) if task.group is None else ("group", str(task.group))


def _leaves(gold: Any) -> Iterator[str]:
    pending = [gold]
    while pending:
        if isinstance(value := pending.pop(), Mapping):
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value
        elif value is not None:
            yield as_text(value)


def _number(text: str) -> list[str]:
    return sorted(re.findall("[1-9]", text))


def _spaced(text: str) -> str:
    return f" {' '.join(split_words(text))} "
