"""Counts the user's rows that a result quotes."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import pairwise

from evograft.core.examples import apart
from evograft.core.task import Task

_CJK = "\u2e80-\u9fff"  # these scripts have no spaces, so each character counts as a word
_TOKEN = re.compile(rf"[^\W{_CJK}]+|\S")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?')


def count_quoted_rows(
    start: Mapping[str, str], result: Mapping[str, str], tasks: Iterable[Task]
) -> int:
    """Count the inputs that `result` holds whole and `start` does not, ignoring case and spacing.

    Rows with one input count once. An input of one word counts only as a worked example, since a
    rule may well name it.
    """
    if start == result:
        return 0
    before, after = _Index(start), _Index(result)
    inputs = {_joined(task.prompt) for task in tasks}
    return sum(after.quotes(each) and not before.quotes(each) for each in inputs if each)


class _Index:
    def __init__(self, texts: Mapping[str, str]) -> None:
        self._examples = {_joined(given) for text in texts.values() for given, _ in apart(text)[1]}
        passages = [_joined(each) for text in texts.values() for each in (text, *_escaped(text))]
        self._text = " " + " \n ".join(passages) + " "
        self._ngrams = set(_ngrams(self._text.split()))

    def quotes(self, row: str) -> bool:
        """The n-grams rule out almost every row, so the text is seldom searched."""
        if row in self._examples:
            return True
        tokens = row.split()
        if len(tokens) < 3:
            return len(tokens) == 2 and (tokens[0], tokens[1]) in self._ngrams
        return self._ngrams.issuperset(_ngrams(tokens)) and f" {row} " in self._text


def _ngrams(tokens: list[str]) -> Iterable[tuple[str, ...]]:
    """Each run of three tokens, and of two."""
    yield from zip(tokens, tokens[1:], tokens[2:], strict=False)
    yield from pairwise(tokens)


def _joined(text: str) -> str:
    return " ".join(_TOKEN.findall(text.casefold().strip().rstrip(".?!")))


def _escaped(text: str) -> Iterable[str]:
    """The strings that a text holds as JSON, as a pool of demonstrations does."""
    for line in text.split("\n"):
        for found in _JSON_STRING.findall(line) if "\\" in line else ():
            with suppress(ValueError):
                yield json.loads(found)
