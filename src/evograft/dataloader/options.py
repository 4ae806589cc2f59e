"""Finds the options of multiple-choice rows, and turns a gold answer into its option's letter."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from string import ascii_uppercase as LETTERS
from typing import Any
from unicodedata import normalize

from evograft.core.artifact import digest
from evograft.core.errors import InputError
from evograft.dataloader.cells import cell_to_text, get_cell, is_empty, parse_cell

GOLD_KINDS = ("label", "text", "index0", "index1")
"""What a gold cell may hold: an option's own label, its text, or its place from 0 or from 1."""
SHOWN_LABELS = ("label", "letter", "index0", "index1")
"""What a start may write before each option: its own label, a letter, or its place."""
Options = list[tuple[str, str]]
"""The label that each option has in the data, and its text."""

_WORD = r"(?:option|choice|opt|op|answer|ans|ending|sol|alternative)"
_NUMBERED = re.compile(rf"(?:({_WORD})[ -]?)?\(?([a-z]|\d\d?)\)?")
_LISTED = re.compile(
    r"(?:(?:answer|mc|multiple choice|possible) )?(?:choices|options|endings|alternatives)"
    r"|(?:possible|candidate) answers|candidates"
)
_DISTRACTOR = re.compile(r"(?:distractor|(?:incorrect|wrong) answer)s? ?\d?")
_PREFIX = re.compile(r"\(?([A-Za-z]) ?[.):]\s*")
_INLINE_PREFIX = re.compile(r"(?:^|[\s,;])\(?([A-Za-z]) ?[.):]\s*")


def find_option_columns(names: Mapping[str, str]) -> list[str]:
    """Return the columns that hold options, given the normalised name of each column."""
    if listed := [column for column, name in names.items() if _LISTED.fullmatch(name)]:
        return listed[:1]
    series: dict[str, dict[str, str]] = {}
    for column, name in names.items():
        if found := _NUMBERED.fullmatch(name):
            series.setdefault(found[1] or "", {})[found[2]] = column
    for word, columns in series.items():
        for labels in (LETTERS.lower(), range(26), range(1, 27))[: 3 if word else 1]:
            present = [*map(str, labels), ""]
            present = present[: next(n for n, each in enumerate(present) if each not in columns)]
            if len(present) > 1:
                return [columns[label] for label in present]
    return []


def find_distractor_columns(names: Mapping[str, str]) -> list[str]:
    """Return the columns of wrong answers, which make options together with the right one."""
    return [column for column, name in names.items() if _DISTRACTOR.fullmatch(name)]


def read_options(row: Mapping[str, Any], columns: Sequence[str]) -> Options:
    """Return a row's options, from one column that lists them or from a column for each."""
    if len(columns) == 1:
        return _parse_options(get_cell(row, columns[0]))
    labels = (re.findall(r"(\d+|[^\W_])\W*\Z", column)[0] for column in columns)
    cells = zip(labels, (get_cell(row, column) for column in columns), strict=True)
    return [(label, cell_to_text(cell)) for label, cell in cells if not is_empty(cell)]


def shuffle_options(row: Mapping[str, Any], columns: Sequence[str], gold: str) -> Options:
    """Mix the right answer with the wrong ones, in a fixed order that does not reveal it."""
    cells = [parse_cell(get_cell(row, column)) for column in columns]
    wrong = (each for cell in cells for each in (cell if isinstance(cell, list) else [cell]))
    texts = sorted(
        {cell_to_text(e).strip() for e in (get_cell(row, gold), *wrong) if not is_empty(e)}
    )
    return [("", text) for text in sorted(texts, key=lambda text: digest([text, texts]))]


def _parse_options(cell: Any) -> Options:
    value = parse_cell(cell)
    if isinstance(value, Mapping):
        texts, labels = parse_cell(value.get("text")), parse_cell(value.get("label"))
        if isinstance(texts, list):
            pairs = zip(labels if isinstance(labels, list) else LETTERS, texts, strict=False)
            return [(str(label), cell_to_text(text)) for label, text in pairs]
        return [(str(key), cell_to_text(text)) for key, text in value.items() if not is_empty(text)]
    if isinstance(value, str):
        value = _split_options(value.strip())
    if not isinstance(value, list | tuple):
        return []
    if all(isinstance(each, Mapping) for each in value):
        # Only the text is sent, since another key may mark the right option.
        return [
            (_first(each, "label", "key", "id"), _first(each, "text", "value", "content", "option"))
            for each in value
        ]
    texts = [cell_to_text(each).strip() for each in value]
    prefixes = [found for text in texts if (found := _PREFIX.match(text))]
    if "".join(found[1] for found in prefixes).upper() == LETTERS[: len(texts)]:
        return [(found[1], found.string[found.end() :]) for found in prefixes]
    return [*zip(LETTERS + " " * len(texts), texts, strict=False)]


def _first(option: Mapping[str, Any], *keys: str) -> str:
    return next((cell_to_text(option[key]) for key in keys if not is_empty(option.get(key))), "")


def _split_options(text: str) -> list[str]:
    """Split options that were typed in one cell, as `A) x B) y`, or on lines, or with `|`."""
    starts: list[int] = []
    for found in _INLINE_PREFIX.finditer(text):
        if found[1].upper() == LETTERS[len(starts) : len(starts) + 1]:
            starts.append(found.start())
    if len(starts) > 1 and starts[0] == 0:
        return [
            text[a:b].strip(" ,;\t\n") for a, b in zip(starts, [*starts[1:], None], strict=True)
        ]
    separator = next((each for each in "\n|;," if each in text), "\n")
    return [each for each in text.split(separator) if each.strip()]


def are_usable(options: Options) -> bool:
    return 2 <= len(options) <= len(LETTERS) and all(text for _, text in options)


def letter_options(options: Options) -> dict[str, str]:
    return dict(zip(LETTERS, (text for _, text in options), strict=False))


def list_keys(options: Options, kind: str) -> list[str]:
    """List what names each option, for one of `GOLD_KINDS` or `SHOWN_LABELS`."""
    if kind == "text":
        return [text for _, text in options]
    if kind == "label":
        return [label or letter for (label, _), letter in zip(options, LETTERS, strict=False)]
    if kind == "letter":
        return [*LETTERS[: len(options)]]
    return [str(int(kind[-1]) + place) for place in range(len(options))]


def gold_letters(gold: Any, options: Options, kind: str) -> str | None:
    """Return the letter of the option that a gold names, several as `A, C`, or else None."""
    if isinstance(gold, float) and gold.is_integer():
        gold = int(gold)
    keys = list_keys(options, kind)

    def find(answer: Any) -> str | None:
        text = cell_to_text(answer).strip()
        if kind != "text":
            text = normalize("NFKC", text)
            text = re.sub(rf"(?i)\A{_WORD}[ _]?(?=.)|\.0\Z", "", text).strip("().: ")
            if kind == "label" and (found := _PREFIX.match(cell_to_text(answer))):
                text = found[1] if found.string[found.end() :] in dict(options).values() else text
        for fold in (str.strip, lambda each: " ".join(each.casefold().split())):
            if fold(text) in (folded := [*map(fold, keys)]):
                return LETTERS[folded.index(fold(text))]
        return None

    if letter := find(gold):
        return letter
    if not isinstance(several := parse_cell(gold), list | tuple):
        text = cell_to_text(gold).strip()
        is_run = kind == "label" and text.isupper() and [*text] == sorted({*text})
        several = [*text] if is_run else re.split(r"[,;|]", text)
    letters = {*map(find, several)}
    return None if None in letters or not letters else ", ".join(sorted(map(str, letters)))


def infer_gold_kind(rows: Sequence[tuple[Any, Options]]) -> str | None:
    """Return how golds name their options, or None if most do not. Raise if that is ambiguous."""
    readings = {kind: [gold_letters(*row, kind) for row in rows] for kind in GOLD_KINDS}
    missed = {kind: letters.count(None) for kind, letters in readings.items()}
    best = [kind for kind in GOLD_KINDS if missed[kind] == min(missed.values())]
    if 2 * missed[best[0]] > len(rows):
        return None
    if best[0] == "label" or all(readings[kind] == readings[best[0]] for kind in best):
        return best[0]
    meanings = {
        "text": "an option's text",
        "index0": "its place, counted from 0",
        "index1": "its place, counted from 1",
    }
    flags = " or ".join(f"--gold-is {kind}" for kind in best)
    raise InputError(
        f"A gold answer such as {rows[0][0]!r:.40} may be "
        f"{' or '.join(meanings[kind] for kind in best)}. "
        f"Say which with {flags} (gold_is= in Python)."
    )
