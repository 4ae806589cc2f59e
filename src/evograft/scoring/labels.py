"""Finds where a reply mentions labels, or the letters and texts of a task's options."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

from evograft.core.task import Task
from evograft.scoring.base import LETTER, add_boundaries, normalise_gold
from evograft.scoring.replies import Mention, ReplyText, merge_repeats, plain_text

_SEPARATORS = re.compile(r"(?<=[^\W_])[\s_-]+(?=[^\W_])")
_YES = ("yes", "true", "ja", "oui", "sí", "sim", "да", "はい", "是的", "yep", "yeah")
_NO = ("no", "false", "nein", "non", "não", "nee", "нет", "いいえ", "不是", "nope")
_FUNCTION_WORDS = {"no", "other", "others", "none", "all", "both", "not", "one", "some", "it", "a"}
_RUNS_ON = re.compile(
    r" (?!(?:because|since|as|and|or|but|is|it|they|he|she|there|this|that|I|we|you|category|label"
    r"|class|intent|fits|would|seems)\b)[^\W\d]",
    re.IGNORECASE,
)
_OPTION_LINE = re.compile(r"(?m)(?:^[ \t]*\(?| \(| (?=[A-Z]\)))([A-Z])[).:][ \t]+")
_LETTER = re.compile(
    rf"(?<!{LETTER})(?<!\w[-.'°])(?<![°\\])[A-Za-z](?!{LETTER}|[-.+']\w|\+\+|_{LETTER})"
)
_AS_WORD = re.compile(r" (?!(?:is|or|and|because|fails|would be|seems|was the|fits)\b)[a-z\d\"]")
_NAMED = re.compile(r"(?i)\b(?:vitamin|type|plan|group|hepatitis|class|point|figure|grade) \Z")


def label_key(label: str) -> str:
    """Return what the spellings of one label share: `Card arrival` is `card_arrival`."""
    text = normalise_gold(plain_text(label))
    return _SEPARATORS.sub(" ", re.sub(r"(?<=[^\W\d]{2})[?!]+$", "", text))


@lru_cache(maxsize=4096)
def _compile_label(key: str) -> re.Pattern[str]:
    words = (
        re.escape(word) if word not in ("&", "and") else "(?:&|and)" for word in key.split(" ")
    )
    words = (re.sub(r"(?<=\w{3})i[sz](?=ed|ation|ing)", "i[sz]", word) for word in words)
    before, after = add_boundaries(key)
    pattern = before + r"(?:[ _-]{0,3}|\*\* \*\*)".join(words) + after
    if key.startswith("not "):  # `isn't spam` gives the label `not spam`
        pattern = pattern.replace(f"{before}not", f"(?:{before}not|n't)(?: an?)?", 1)
    return re.compile(pattern, re.IGNORECASE)


class LabelFinder:
    """Finds labels as whole words. Where two overlap, the longer one is meant."""

    def __init__(self, labels: Iterable[str]) -> None:
        self.labels = {key: label for label in labels if (key := label_key(label))}
        # A plain search for a label's longest word spares most labels their pattern.
        self._words = {key: max(key.replace("z", "s").split(" "), key=len) for key in self.labels}

    def find(self, reply: ReplyText, also: Iterable[str] = ()) -> list[Mention]:
        """Return the mentions of the labels, and of `also`. Each one's value is a `label_key`."""
        text, lowered = reply.text, reply.text.lower().replace("z", "s")
        keys = {key for key, word in self._words.items() if word in lowered}
        also = [*filter(None, map(label_key, also))]
        found = [
            Mention(*match.span(), key)
            for key in sorted({*keys, *also})
            for match in _compile_label(key).finditer(text)
        ]
        known = {*also, *(key for key in (*_YES[:2], *_NO[:2]) if key in self.labels)}
        found += _find_yes_or_no(text, known, self.labels)
        return [each for each in drop_overlaps(found) if not _is_function_word(reply, each)]


def drop_overlaps(mentions: Iterable[Mention]) -> list[Mention]:
    """Return the mentions in order, without those that overlap a longer one."""
    kept: list[Mention] = []
    for each in sorted(mentions, key=lambda each: (each.start, -each.end)):
        if not kept or each.start >= kept[-1].end:
            kept.append(each)
        elif each.end - each.start > kept[-1].end - kept[-1].start:
            kept[-1] = each
    return kept


def _find_yes_or_no(text: str, known: set[str], labels: Mapping[str, str]) -> list[Mention]:
    """Read an opening `Yes` as the label `true`, and likewise in other languages."""
    if opening := re.match(r"\W*(\w+)(?=\W*$|\**[,.!、。])", text):
        for words in (_YES, _NO):
            meant = [word for word in words[:2] if word in known]
            if meant and opening[1].lower() in words and opening[1].lower() not in labels:
                return [Mention(*opening.span(1), meant[0])]
    return []


def _is_function_word(reply: ReplyText, mention: Mention) -> bool:
    """Return whether a label is only a word of a sentence, as in `no idea` or `the other card`."""
    if mention.value not in _FUNCTION_WORDS:
        return False
    before = reply.text[max(0, mention.start - 6) : mention.start].lower()
    return bool(_RUNS_ON.match(reply.text, mention.end)) or before.endswith(("each ", "any "))


def list_options(task: Task) -> dict[str, str]:
    """Return a task's options by letter: its own, or else those that its question lists."""
    if task.options:
        return dict(task.options)
    pieces = _OPTION_LINE.split(task.question)
    found: dict[str, str] = {}
    for letter, text in zip(pieces[1::2], pieces[2::2], strict=True):
        if letter == "A":
            found = {}
        if letter == chr(ord("A") + len(found)):
            found[letter] = text.partition("\n")[0].strip()
    return found if len(found) > 1 else {}


def find_letters(reply: ReplyText, options: Mapping[str, str]) -> list[Mention]:
    """Return the mentions of options, by letter or by text. An option's text may be empty."""
    text = reply.text
    letters = {
        Mention(*match.span(), match[0].upper())
        for match in _LETTER.finditer(text)
        if match[0].upper() in options and _is_letter(reply, Mention(*match.span(), match[0]))
    }
    by_key = {_option_key(option): letter for letter, option in options.items()}
    texts = [
        each._replace(value=by_key[each.value])
        for each in LabelFinder(key for key in by_key if not re.fullmatch("[a-z]", key)).find(reply)
        if each.value in by_key
    ]
    found: list[Mention] = []
    for each in merge_repeats(text, drop_overlaps([*letters, *texts])):
        if found and found[-1] in letters and each not in letters:
            gap = text[found[-1].end : each.start]
            ends = re.match(r"\W*(?:\n|$)|\**\.", text[each.end : each.end + 20])
            if ends and re.fullmatch(r"\**[).:][* ]+", gap):  # one option's letter, another's text
                found[-1] = Mention(found[-1].start, each.end, f"{found[-1].value}, {each.value}")
                continue
        found.append(each)
    return found


def _option_key(option: str) -> str:
    return label_key(re.sub(r"(?i)^(?:an?|the) (?=\w\w)", "", option.strip().strip("$")))


def _is_letter(reply: ReplyText, mention: Mention) -> bool:
    """Tell an option's letter from an article, the pronoun `I`, a variable or part of a name."""
    text, (start, end, letter) = reply.text, mention
    before = text[max(0, start - 12) : start]
    if _NAMED.search(before) or re.match(r" ?[=^]|\(\w", text[end : end + 2]):
        return False
    opens_line = not before.rpartition("\n")[2].strip(" *-")
    if letter.islower():
        is_closed = re.match(r"\**(?:[).]|$|\n)", text[end : end + 4])
        is_bracketed = re.search(r"(?<!\w)\($", before) and text.startswith(")", end)
        return bool(is_bracketed or (is_closed and (opens_line or reply.is_stated(mention))))
    opens_sentence = opens_line or re.search(r"""[.!?:)]\W* \W*$|"$""", before)
    return not (_AS_WORD.match(text, end) and (letter == "I" or (letter == "A" and opens_sentence)))
