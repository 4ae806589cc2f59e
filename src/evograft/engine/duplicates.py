"""Normalizes texts, finds near-duplicates, and finds which texts another one quotes."""

from __future__ import annotations

import html
import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import chain, pairwise
from unicodedata import normalize

from evograft.core.prompts import split_examples
from evograft.core.task import Task

_CJK = "\u2e80-\u2fdf\u3040-\u9fff"  # these scripts have no spaces, so a character is a word
_SYMBOLS = r"\-+*/^=<>%&|$~\\()\[\]{}"
_IGNORED = r"\s.,!?;:\"'`_#\xa1\xab\xbb\xbf\u060c\u061f\u0964\u2010-\u2027\u3001\u3002\u300c-\u300f"
_EMOJI = "\u2600-\u27bf\U0001f300-\U0001faff"
_TOKEN = re.compile(
    rf"[^{_IGNORED}{_SYMBOLS}{_CJK}{_EMOJI}\d]++|#?\d++(?:[.,:]\d++)*+|!=|[^{_IGNORED}]"
)
_INVISIBLE = re.compile(
    r"[\xad\u200b-\u200f\u2060\ufe0f\ufeff]|</?(?:p|br|div|span) ?/?>|(?<=[a-z])['\u2019](?=[a-z])"
)
_OPENING = re.compile(
    r"(?:[\s>*.,!_]|-+(?!\d)|(?:re|fwd?|aw|wg|sv|tr|res?|rv|subject|回复|转发) ?(?:\[\d+\] ?)?:"
    r"|\[(?:ext|external|spam|urgent|fwd?|re)\]"
    r"|(?:hi|hello|hey|dear|greetings)(?: (?:there|team|all|support))?\b|(?:please|pls)\b)++"
)
_CLOSINGS = [
    tuple(each.split())
    for each in (
        "thanks in advance", "many thanks", "thank you", "thanks", "thx", "please", "pls", "cheers",
        "best regards", "kind regards", "regards", "sent from my iphone", "( copy )", "-", "*",
    )
]  # fmt: skip
_LAST_WORDS = {closing[-1] for closing in _CLOSINGS}
_NAME = r"[^\W\d_a-z][^\W\d_]*+(?:['-][^\W\d_]++)*+"
_ADDRESSEE = re.compile(
    rf"\A\s*+(?i:hi|hello|hey|dear) (?:M[rs]s?\. |Dr\. )?{_NAME}(?: {_NAME})?(?= ?[,!\r\n])"
)
_SIGNATURE = re.compile(
    r"(?:\b(?i:(?:best |kind |warm )?regards|(?:yours )?sincerely)"
    r"|(?<=[.!?\n])\s*+(?:--|[\u2013\u2014]"
    r"|(?i:(?:many )?thanks(?: in advance)?|thank you|thx|cheers|best(?: wishes|(?=,))|yours(?=,)))"
    rf")[\s,.!-]++(?:{_NAME}[\s,.]*+){{1,6}}\Z"
)
_REFERENCE = re.compile(  # in normalized text; `order` can also be a verb before an amount
    r"(?<!\S)((?:ticket|case|ref|reference|invoice|inv|booking|confirmation|tracking|transaction"
    r"|receipt|claim|ord|(?:^|my |our |your |the |for |on |about )order"
    r"|order(?! (?:\d{4}|\d+0) [^\W\d]))"
    r"(?: (?:no|nr|number|id|code)(?: is)?)?(?:(?: [a-z]{1,4})? -)? )"
    r"(?=\d{4,}+(?!\S))"
)
_NUMBERED = re.compile(r"#\d{4,}+")
_OPERATORS = frozenset("+-*/^<>=\xd7\xf7\u2212")
_ROW_TOKEN = re.compile(r"[^\W\u2e80-\u9fff]+|\S")  # keeps punctuation, unlike `_TOKEN`
_COMMA_IN_NUMBER = re.compile(r"\d,\d")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?')

SHORT, LONG = 4, 16  # words that a short and a long pair of near-duplicates must share
MAX_COPIES = 100  # of one text: a word in more of them belongs to a template
SIGNATURE_CHARS = 200  # at the end of a text, searched for a signature
FIRST_TOKENS = 40  # of a long text, which stand for it, since a quotation may be cut short


def _fold(text: str) -> str:
    return _INVISIBLE.sub("", normalize("NFKC", html.unescape(text)).casefold())


def normalize_text(text: str) -> str:
    """Return a text's words, numbers and operators, without greetings, `Re:` or punctuation."""
    signature = _SIGNATURE.search(text, max(1, len(text) - SIGNATURE_CHARS))
    body = _ADDRESSEE.sub("", text[: signature.start()] if signature else text)
    plain = _fold(body if any(map(str.isalnum, body)) else text)
    opening = _OPENING.match(plain)
    tokens = _TOKEN.findall(plain[opening.end() :] if opening else plain)
    while len(tokens) > 1 and tokens[-1] in _LAST_WORDS:
        closing = next((c for c in _CLOSINGS if tuple(tokens[-len(c) :]) == c), None)
        if closing is None or len(closing) == len(tokens):
            break
        del tokens[-len(closing) :]
    return " ".join(tokens or _TOKEN.findall(plain) or plain.split())


def first_tokens(normalized: str) -> str:
    return " ".join(normalized.split(" ", FIRST_TOKENS)[:FIRST_TOKENS])


def max_copies(texts: int) -> int:
    """Return how many of so many texts may be copies of one. More are instances of a template."""
    return min(MAX_COPIES, max(4, texts // 10))


def find_near_duplicates(texts: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yield pairs of distinct normalized texts that differ by a typo, an addition or a reference.

    Each text is compared only with its neighbours in three sort orders, so this takes as long as
    sorting.
    """
    texts = [_REFERENCE.sub(r"\1#", text) for text in texts]
    counts = Counter(chain.from_iterable({*text.split()} for text in texts))
    cap = max_copies(len(texts))
    versions = defaultdict(list)
    for i, text in enumerate(texts):
        if "#" in text:
            versions[_NUMBERED.sub("#", text)].append(i)
    for text, places in versions.items():  # these need no rare word, as all else is the same
        if len(places) <= cap and text.count(" ") > SHORT:
            yield from pairwise(places)
    rare = {word: n for word, n in counts.items() if 1 < n <= cap and word[0].isalnum()}
    rarest = {
        i: " ".join(sorted(sorted(found), key=rare.__getitem__)[:SHORT])
        for i, text in enumerate(texts)
        if (found := rare.keys() & text.split())
    }
    orders = texts.__getitem__, lambda i: texts[i][::-1], rarest.__getitem__
    for a, b in dict.fromkeys(chain(*(pairwise(sorted(rarest, key=key)) for key in orders))):
        if _are_near_duplicates(texts[a].split(), texts[b].split(), rare):
            yield a, b


def _are_near_duplicates(a: list[str], b: list[str], rare: dict[str, int]) -> bool:
    """Compare two texts. Other numbers, or another word in one place, indicate a template."""
    first, second = {*a}, {*b}
    shared = first & second
    if len(shared) < SHORT or 3 * len(shared) < len(first) + len(second) - 2:
        return False
    own = len(rare.keys() & shared)
    words = sum(word[0].isalpha() for word in shared)
    if not own or words < SHORT or _signed_numbers(a) != _signed_numbers(b):
        return False
    ours, theirs = ([w for w in side if w not in shared and w[0] != "#"] for side in (a, b))
    if words >= LONG and own >= SHORT and 4 * (len(ours) + len(theirs)) <= len(shared):
        return True
    if [w for w in a if w in shared] != [w for w in b if w in shared] and not ours + theirs:
        return False  # the same words in another order
    if not ours or not theirs:
        return 2 * len(ours + theirs) <= len(shared) + 2
    spellings = "".join(ours), "".join(theirs)
    short = len(ours) + len(theirs) <= 3 and max(map(len, spellings)) < 40
    return short and SequenceMatcher(None, *spellings).ratio() >= 0.75


def _signed_numbers(tokens: list[str]) -> list[tuple[str, str]]:
    """Return the numbers, each with any sign or operator before it."""
    return [
        (before if before in _OPERATORS else "", token)
        for before, token in pairwise(["", *tokens])
        if token[0].isdecimal()
    ]


class QuotationIndex:
    """Finds whether any of some passages contains a phrase. Both are tokens joined by spaces."""

    def __init__(self, passages: Iterable[str]) -> None:
        passages = [*passages]
        self._text = " " + " \n ".join(passages) + " "
        self._ngrams = {
            gram for each in passages for size in (1, 2, 3) for gram in _ngrams(each.split(), size)
        }

    def __contains__(self, phrase: str) -> bool:
        # The n-grams rule out almost every phrase, so the text is seldom searched.
        tokens = phrase.split()
        if not tokens or not self._ngrams.issuperset(_ngrams(tokens, min(3, len(tokens)))):
            return False
        return f" {phrase} " in self._text


def _ngrams(tokens: list[str], size: int) -> Iterable[tuple[str, ...]]:
    return zip(*(tokens[skipped:] for skipped in range(size)), strict=False)


def index_texts(texts: Iterable[str]) -> QuotationIndex:
    """Index texts for normalized phrases, also reading them as CSV and for JSON strings."""
    readings = []
    for text in texts:
        readings += [text, *_find_json_strings(text)]
        if _COMMA_IN_NUMBER.search(text):
            readings.append(text.replace(",", ", "))
    return QuotationIndex(" ".join(_TOKEN.findall(_fold(each))) for each in readings)


def count_quoted_rows(
    start: Mapping[str, str], result: Mapping[str, str], tasks: Iterable[Task]
) -> int:
    """Count the inputs that `result` quotes whole and `start` does not, ignoring case and spacing.

    Rows with the same input count once. A one-word input counts only as a worked example, since a
    rule may well name that word.
    """
    if start == result:
        return 0
    rows = {_tokenize_row(task.prompt) for task in tasks} - {""}

    def find_quoted(texts: Collection[str]) -> set[str]:
        examples = {_tokenize_row(given) for text in texts for given, _ in split_examples(text)[1]}
        readings = (each for text in texts for each in (text, *_find_json_strings(text)))
        index = QuotationIndex(map(_tokenize_row, readings))
        return {row for row in rows if row in examples or (" " in row and row in index)}

    return len(find_quoted(result.values()) - find_quoted(start.values()))


def _tokenize_row(text: str) -> str:
    return " ".join(_ROW_TOKEN.findall(text.casefold().strip().rstrip(".?!")))


def _find_json_strings(text: str) -> Iterable[str]:
    """Yield the escaped JSON strings in a text, such as a pool of demonstrations holds."""
    for line in text.split("\n"):
        for found in _JSON_STRING.findall(line) if "\\" in line else ():
            with suppress(ValueError):
                yield json.loads(found)
