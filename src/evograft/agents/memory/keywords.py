"""Prepares text for SQLite's FTS5, which stems it, folds its diacritics and scores it by BM25."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from itertools import pairwise

TOKENIZER = "porter unicode61 remove_diacritics 2 categories 'L* N* M*'"
MAX_TERMS = 512
# Thai and Lao, Burmese, Khmer, kana, Han, and Hangul, whose particles cling to its words.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_RUN = re.compile(rf"([{_UNSPACED}]+)|([^\W{_UNSPACED}][^\s{_UNSPACED}]*)")
_COMMON = """
    a about after again all also am an and any are as at be because been before being both but by
    can could d did didn do does doesn doing don each for from had has have having he her here hers
    him his how i if in into is isn it its just ll m me more most my no nor not of on once only or
    other our ours own re s same she should so some such t than that the their theirs them then
    there these they this those through to too until ve very was wasn we were what when where which
    while who whom whose why will with would you your yours
"""
_STOP_WORDS = frozenset(_COMMON.split())


def indexed(text: str) -> str:
    """A text as the index takes it. Lone characters of unspaced scripts can be words too."""
    return " ".join([*_terms(text), *re.findall(f"[{_UNSPACED}]", text)])


def expression(query: str) -> str:
    """Matches any telling word of `query`, or all of it as a phrase if it has none."""
    terms = list(_terms(query))
    telling = [term for term in dict.fromkeys(terms) if term not in _STOP_WORDS]
    if len(telling) > MAX_TERMS:  # a traceback or a log says most at its ends
        del telling[MAX_TERMS // 2 : -MAX_TERMS // 2]
    return " OR ".join(f'"{term}"' for term in telling or [" ".join(terms[:MAX_TERMS])])


def _terms(text: str) -> Iterator[str]:
    """Words, with overlapping pairs of characters for the scripts that have no spaces."""
    plain = re.sub(r"[^\w\s]|_", _space_unless_mark, unicodedata.normalize("NFKC", text).casefold())
    for run, word in _RUN.findall(plain):
        yield from map("".join, pairwise(run)) if len(run) > 1 else [run or word]


def _space_unless_mark(match: re.Match[str]) -> str:
    """Python's `\\w` leaves out the vowel signs of scripts such as Hindi's."""
    return match[0] if unicodedata.category(match[0]).startswith("M") else " "
