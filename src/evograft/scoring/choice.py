"""The `choice` scorer, and how a reply is read for a label, an option or a short text."""

from __future__ import annotations

import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from evograft.core.errors import InputError
from evograft.core.task import Task
from evograft.core.text import as_text, one_line
from evograft.scoring.base import normalise_text, quote_text, tokenise, unwrap_text
from evograft.scoring.golds import NO_ANSWER, GoldColumn, list_gold_answers, strip_solution
from evograft.scoring.labels import LabelFinder, find_letters, label_key, list_options
from evograft.scoring.reading import Expected, Reading, ReadingScorer
from evograft.scoring.replies import Mention, ReplyText

MAX_EXTRA_WORDS = 12  # beside a short answer in its sentence, not counting those of the question
_DETERMINER = re.compile(r"(?i)\b(?:the|your|my|our|their|his|her|any|no|to|can|will|please) \Z")
_CLASSIFIES = re.compile(
    r"(?i)\b(?:categor|classif|label|intent|topic|sentiment|customer|user|message|query|ticket"
    r"|review|text\b|request|falls?\b|answer|match)"
)
_SMALL_WORDS = {
    "a", "an", "the", "is", "are", "was", "were", "be", "it", "its", "s", "that", "this", "of",
    "in", "on", "at", "by", "to", "for", "from", "with", "as", "and", "i", "he", "she", "they",
    "has", "have", "had", "did", "does", "answer",
}  # fmt: skip
_PREFIX = re.compile(r"(?i)\b(?:new|north|south|east|west)(?:ern)? \Z|\b(?:non|anti|un)-\Z")
_DECLINES = re.compile(
    r"(?i)\b(?:unanswerable|no answer|(?:cannot|can't|can not) be (?:answered|determined)"
    r"|(?:not|n't) (?:\w+ )?(?:say|state|mention|specif|provide|contain|given|enough))"
)


@dataclass(frozen=True)
class ChoiceScorer(ReadingScorer):
    """Gives 1 if the reply picks the gold and no other of `choices`.

    By default they are the letters of the task's options, or else the labels of all the tasks.
    """

    choices: Sequence[str] | None = None

    def __post_init__(self) -> None:
        is_list = isinstance(self.choices, list | tuple)
        if self.choices is not None and not (is_list and len(self._finder.labels) > 1):
            raise InputError(
                "choices must be a list of two or more labels, such as ['yes', 'no'], "
                f"not {one_line(repr(self.choices))}."
            )

    @property
    def identity(self) -> str:
        # Stored runs name the default by these ten letters.
        return super().identity.replace("choices=None", f"choices={tuple('ABCDEFGHIJ')}")

    @cached_property
    def _finder(self) -> LabelFinder:
        return LabelFinder(as_text(choice).strip() for choice in self.choices or ())

    def _expected(self, task: Task) -> list[Expected]:
        return [self._expect(task, strip_solution(gold)) for gold in list_gold_answers(task)]

    def _expect(self, task: Task, gold: str) -> Expected:
        finder = self._finder if self.choices else self.column.finder
        letters = [*map(read_letter, self.choices or ())] if self._are_letters else []
        if (letter := read_letter(gold)) and (not self.choices or letter in letters):
            return expect_letter(letter, task, self.column, [*filter(None, letters)])
        if label_key(gold) not in finder.labels:
            shown = one_line(", ".join(finder.labels.values()), 200) or "A to Z"
            raise InputError(
                f"Its gold answer, {quote_text(gold)}, is not among the choices ({shown}). "
                "Correct it, or name every label with --choices (choices= in Python)."
            )
        return expect_label(gold, task, finder)

    @cached_property
    def _are_letters(self) -> bool:
        return all(read_letter(as_text(choice)) for choice in self.choices or ())


def read_letter(text: object) -> str | None:
    """Return the capital letter that a text such as `(b)` is, if it is one."""
    found = re.fullmatch(r"[(\[]?([a-z])[)\]]?", unwrap_text(as_text(text))[-1])
    return found[1].upper() if found else None


def expect_letter(
    letter: str, task: Task, column: GoldColumn, letters: Sequence[str] = ()
) -> Expected:
    """Expect an option's letter. With no options to go by, the letters run at least to J."""

    def read(reply: ReplyText) -> Reading:
        options = list_options(task)
        if letters or letter not in options:
            last = max("J", letter, *filter(None, map(read_letter, column.texts[:52])))
            known = letters or string.ascii_uppercase[: ord(last) - ord("A") + 1]
            options = {each: options.get(each, "") for each in known}
        answers = read_option(reply, options)
        return Reading(answers, answers == [letter])

    return Expected(letter, "an option, by its letter or its text", read, read_letter)


def read_option(reply: ReplyText, options: Mapping[str, str]) -> list[str]:
    """Return the letters of the options that a reply picks."""
    if (letter := read_letter(reply.text)) and letter in options:
        return [letter]
    chosen = reply.read_choice(find_letters(reply, options))
    return [letter for each in chosen for letter in each.value.split(", ")]


def expect_label(gold: str, task: Task, finder: LabelFinder) -> Expected:
    """Expect one of a known list of labels."""

    def read(reply: ReplyText) -> Reading:
        keys = read_label(reply, finder, task.question)
        return Reading([finder.labels.get(key, key) for key in keys], keys == [label_key(gold)])

    def is_bare(text: str) -> bool:
        label = finder.labels.get(label_key(text), "")
        return bool(label) and label.lower().removesuffix(".") == text.lower()

    shown = finder.labels.get(label_key(gold), gold)
    return Expected(shown, f"one of {len(finder.labels):,} labels", read, is_bare)


def read_label(reply: ReplyText, finder: LabelFinder, question: str = "") -> list[str]:
    """Return the keys of the labels that a reply picks, or of an unknown one that it states."""
    if whole := [key for key in map(label_key, unwrap_text(reply.text)) if key in finder.labels]:
        return whole[:1]
    asked = normalise_text(question)

    def drop_echo(quoted: re.Match[str]) -> str:
        is_echo = normalise_text(quoted[1]).rstrip(".,") in asked
        is_label = label_key(quoted[1].rstrip(",")) in finder.labels
        return "..." if is_echo and not is_label else quoted[0]

    reply = ReplyText(re.sub(r'"([^"\n]{12,1000})"', drop_echo, reply.text))
    found = [each for each in finder.find(reply) if not _is_incidental(reply, each, asked)]
    return [each.value for each in reply.read_choice(_add_unknown_answers(reply, found))]


def _is_incidental(reply: ReplyText, mention: Mention, asked: str) -> bool:
    """Return whether a label's words are used in passing, or in an echo of the question."""
    start, end = reply.sentence_at(mention.start)
    text, sentence = reply.text, reply.text[start:end]
    if reply.is_stated(mention) or reply.is_marked(mention) or "_" in text[slice(*mention[:2])]:
        return False
    if len(sentence) > 20 + len(mention.value) and normalise_text(sentence).strip('"') in asked:
        return True
    if reply.is_predicate(mention) or _CLASSIFIES.search(
        text[start : mention.start] + text[mention.end : end]
    ):
        return False
    is_advice = re.search(r"(?i)\b(?:you|your|we|our)\b", sentence)
    return bool(is_advice or _DETERMINER.search(text, max(0, mention.start - 8), mention.start))


def _add_unknown_answers(reply: ReplyText, found: list[Mention]) -> list[Mention]:
    """Add what a reply states as its answer that is no label, so that no lesser mention counts."""
    if any(map(reply.is_stated, found)):
        return found
    unknown = {}
    for start, end in reply.list_statements():
        stated = re.match(
            r"""[\s*:]*+(?:["'`]([^"'`\n]{1,60})["'`]|(\w+(?: \w+)?)\**"""
            r"(?:[.\n]|$|, (?:because|since|as|not|although|but)\b))",
            reply.text[start:end],
        )
        if stated and stated.lastindex:
            first, last = (start + place for place in stated.span(stated.lastindex))
            is_known = any(each.start < last and first < each.end for each in found)
            is_aside = re.match(r"(?i)not |as follows|\w+ly$|clear|simple", reply.text[first:last])
            is_passive = re.fullmatch(r"be [a-z]+ed", reply.text[max(0, first - 3) : last])
            if not (is_known or is_aside or is_passive):
                unknown[first] = Mention(first, last, reply.text[first:last].lower())
    return sorted([*found, *unknown.values()])


def expect_text(gold: str, golds: Sequence[str], task: Task, column: GoldColumn) -> Expected:
    """Expect a short text, where the other possible answers are not known."""

    def read(reply: ReplyText) -> Reading:
        if gold == NO_ANSWER:
            return Reading([reply.text], bool(_DECLINES.search(reply.text)))
        right = {key for each in golds for key in (label_key(each), _drop_article(each))}
        if not right.isdisjoint(map(label_key, unwrap_text(reply.text))):
            return Reading([gold], 1)
        asked = normalise_text(task.question)
        found = [
            each._replace(value=gold) if each.value in right else each
            for each in column.finder.find(reply, right)
            if each.value in right or each.value not in asked
        ]
        chosen = reply.read_choice(_add_unknown_answers(reply, found))
        if [each.value for each in chosen] != [gold]:
            return Reading([each.value for each in chosen] or [reply.text])
        mentions = (each for each in found if each.value == gold)
        is_given = any(_is_given_as_answer(reply, each, task.question) for each in mentions)
        return Reading([gold], 1) if is_given else Reading([reply.text])

    def is_bare(text: str) -> bool:
        words = tokenise(text)
        is_short = len(words) <= len(tokenise(gold)) + 1 and not re.search(r"[\n*:]", text)
        return text.lower() == gold.lower() or (is_short and not {"is", "s"} & {*words})

    return Expected(gold, "a short answer", read, is_bare)


def _drop_article(text: str) -> str:
    return re.sub(r"^(?:an?|the) (?=\w\w)", "", label_key(text))


def _is_given_as_answer(reply: ReplyText, mention: Mention, question: str) -> bool:
    """Return whether a text is the reply's answer, and not a part of a list or of a passage."""
    start, end = reply.sentence_at(mention.start)[0], reply.sentence_at(mention.end - 1)[1]
    before, after = reply.text[start : mention.start], reply.text[mention.end : end]
    is_hedged = re.match(r"""[*"']*,? \(?(?:or\b|and (?:[A-Z\d]|\w+\W*$))|/|\?""", after)
    if not re.search(r"\w", mention.value):  # symbols, such as the brackets that close a sequence
        is_hedged = re.search(r"[^\w\s.:*`]", before[-3:] + after[:3])
    is_listed = re.match(r"(?:, [^,]{1,25}){2}", after) and not re.match(r", [a-z]+ ", after)
    if (
        is_hedged
        or is_listed
        or _PREFIX.search(before)
        or re.search(r"\b(?:or|and) \W*$|/$", before)
    ):
        return False
    if reply.is_stated(mention) and not re.match(r" (?!because|since|as |which|who|in )\w", after):
        return True
    beside = tokenise(f"{before} {re.split(r'[,;(]| because ', after)[0]}")
    extra = [word for word in beside if word not in {*_SMALL_WORDS, *tokenise(question)}]
    is_sentence = not _SMALL_WORDS.isdisjoint(word for word in beside if len(word) > 1)
    if reply.is_marked(mention) or (extra and not "".join(extra).isascii()):
        is_sentence = True
    is_prominent = start == 0 or end == len(reply.text) or reply.is_marked(mention)
    return is_prominent and len(extra) <= (MAX_EXTRA_WORDS if is_sentence else 0)
