"""The `choice` scorer."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from evograft.core.errors import InputError
from evograft.core.task import Score, Task
from evograft.core.text import as_text, one_line
from evograft.scoring.base import CORRECT, Scorer, golds, shown, wrong
from evograft.scoring.matching import LETTER, bare, folded, layers, whole

LETTERS = tuple("ABCDEFGHIJ")
_VERDICT = re.compile(
    r"\b(?:answer|choice|label|category)[*\"]*+(?: is\b:?|:)[\s*]*+|\\boxed\{", re.IGNORECASE
)
_LETTER = re.compile(
    rf"""(?<!{LETTER})(?<!\w[-.'\u2019])
    (?! I(?:['\u2019]|\ (?!(?:is|or|and)\b)[a-z])                   # the pronoun
      | (?:^|(?<=[.!?]\ ))A\ (?!(?:is|or|and|because)\b)[a-z] )     # the article
    (?:[A-Z] | (?<=\()[a-z](?=\)) | ^[a-z](?=[).]|$))
    (?!{LETTER}|[-.+]\w|\+\+)""",
    re.VERBOSE | re.MULTILINE,
)
_NEGATION = re.compile(r"(?:\bnot|n't) [(*\"'`]*\Z", re.IGNORECASE)
_ALTERNATIVE = re.compile(
    r"\A\W*(?:and\W*)?\Z|\b(?:or|maybe|perhaps|possibly|also)\b|\n\W*\Z|\(\Z", re.IGNORECASE
)


@dataclass(frozen=True)
class Choice(Scorer):
    """`choices` are the labels to choose from: by default, the letters A to J."""

    choices: Sequence[str] = LETTERS

    def __post_init__(self) -> None:
        if not isinstance(self.choices, list | tuple) or len(self._labels) < 2:
            raise InputError(
                "choices must be a list of two or more labels, such as ['yes', 'no'], "
                f"not {one_line(repr(self.choices))}."
            )

    @cached_property
    def _labels(self) -> dict[str, str]:
        labels = (as_text(choice).strip() for choice in self.choices)
        return {bare(label): label for label in labels if label}

    @cached_property
    def _are_letters(self) -> bool:
        return all(re.fullmatch("[a-z]", label) for label in self._labels)

    @cached_property
    def _mention(self) -> re.Pattern[str]:
        return _LETTER if self._are_letters else whole(self._labels)

    def _expected(self, task: Task) -> list[str]:
        expected = []
        for gold in golds(task):
            if (label := self._alone(gold)) is None:
                raise InputError(
                    f"Its gold answer, {shown(gold)}, is not among the choices "
                    f"({self._listed()}). Correct it, or pass every label in choices=."
                )
            expected.append(label)
        return expected

    def _compare(self, expected: list[str], answer: str) -> Score:
        chosen = self._chosen(answer)
        if not chosen:
            return wrong(expected, answer, f"It names none of the choices: {self._listed()}.")
        if len(chosen) > 1:
            return wrong(expected, ", ".join(chosen), "It names several choices. Give only one.")
        return CORRECT if chosen[0] in expected else wrong(expected, chosen[0])

    def _listed(self) -> str:
        return one_line(", ".join(self._labels.values()), 200)

    def _alone(self, text: str) -> str | None:
        """The choice that is the whole text."""
        for layer in layers(text):
            if label := self._labels.get(layer) or self._labels.get(layer.strip("()[]")):
                return label
        return None

    def _chosen(self, answer: str) -> list[str]:
        """A stated verdict outranks the options that were weighed on the way to it."""
        if label := self._alone(answer):
            return [label]
        for verdict in deque(_VERDICT.finditer(answer), maxlen=1):
            if chosen := self._named(answer[verdict.end() :].partition("\n")[0], stated=True):
                return chosen
        return self._named(answer, stated=False)

    def _named(self, text: str, *, stated: bool) -> list[str]:
        text = text if self._are_letters else "\n".join(map(folded, text.split("\n")))
        mentions = [
            match
            for match in self._mention.finditer(text)
            if match[0].lower() in self._labels
            and not _NEGATION.search(text, max(0, match.start() - 8), match.start())
        ]
        named = list(dict.fromkeys(self._labels[match[0].lower()] for match in mentions))
        return named[:1] if len(named) > 1 and _commits(text, mentions, stated) else named


def _commits(text: str, mentions: list[re.Match[str]], stated: bool) -> bool:
    """Whether the text opens with its choice, and offers no other as an alternative."""
    first = mentions[0]
    if re.search(r"\w", text[: first.start()]):
        return False
    if not stated and not re.match(r"\**[).:\n]", text[first.end() :]):
        return False
    end = first.end()
    for mention in mentions[1:]:
        between, end = text[end : mention.start()], mention.end()
        listed = text.startswith((")", ":"), end)
        if mention[0] != first[0] and (listed or _ALTERNATIVE.search(between[-40:])):
            return False
    return True
