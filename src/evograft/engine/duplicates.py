"""Compares texts as a reader would: finds near-duplicates, and the texts that another quotes."""

from __future__ import annotations

import html
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
_REFERENCE = re.compile(  # in an essence; `order` can be a verb, with an amount after it
    r"(?<!\S)((?:ticket|case|ref|reference|invoice|inv|booking|confirmation|tracking|transaction"
    r"|receipt|claim|ord|(?:^|my |our |your |the |for |on |about )order"
    r"|order(?! (?:\d{4}|\d+0) [^\W\d]))"
    r"(?: (?:no|nr|number|id|code)(?: is)?)?(?:(?: [a-z]{1,4})? -)? )"
    r"(?=\d{4,}+(?!\S))"
)
_NUMBERED = re.compile(r"#\d{4,}+")
_OPERATORS = frozenset("+-*/^<>=\xd7\xf7\u2212")
_COMMA_IN_NUMBER = re.compile(r"\d,\d")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?')

SHORT, LONG = 4, 16  # words that two texts have to share
MOST_COPIES = 100  # of one text: a word in more of them belongs to a template
SIGNATURE = 200  # characters at the end of a text
HEAD = 40  # tokens of a long text that stand for it, since a quotation may be cut short

_ROW_CJK = "\u2e80-\u9fff"  # these scripts have no spaces, so each character counts as a word
_ROW_TOKEN = re.compile(rf"[^\W{_ROW_CJK}]+|\S")
_ROW_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?')


def _plain(text: str) -> str:
    return _INVISIBLE.sub("", normalize("NFKC", html.unescape(text)).casefold())


def normalize_text(text: str) -> str:
    """A text's words, numbers and operators, less reply marks, greetings and punctuation."""
    signature = _SIGNATURE.search(text, max(1, len(text) - SIGNATURE))
    body = _ADDRESSEE.sub("", text[: signature.start()] if signature else text)
    plain = _plain(body if any(map(str.isalnum, body)) else text)
    opening = _OPENING.match(plain)
    tokens = _TOKEN.findall(plain[opening.end() :] if opening else plain)
    while len(tokens) > 1 and tokens[-1] in _LAST_WORDS:
        closing = next((c for c in _CLOSINGS if tuple(tokens[-len(c) :]) == c), None)
        if closing is None or len(closing) == len(tokens):
            break
        del tokens[-len(closing) :]
    return " ".join(tokens or _TOKEN.findall(plain) or plain.split())


def most_copies(texts: int) -> int:
    """How many of so many texts may be versions of one. More are instances of a template."""
    return min(MOST_COPIES, max(4, texts // 10))


def near_duplicates(texts: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Pairs among distinct essences that differ by a typo, a small addition or a reference number.

    Each is compared with its neighbours in three orders, so the time is that of sorting.
    """
    texts = [_REFERENCE.sub(r"\1#", text) for text in texts]
    counts = Counter(chain.from_iterable({*text.split()} for text in texts))
    cap = most_copies(len(texts))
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
        if _alike(texts[a].split(), texts[b].split(), rare):
            yield a, b


def _alike(a: list[str], b: list[str], rare: dict[str, int]) -> bool:
    """Texts with other numbers, or another word in one place, are instances of a template."""
    first, second = {*a}, {*b}
    shared = first & second
    if len(shared) < SHORT or 3 * len(shared) < len(first) + len(second) - 2:
        return False
    own = len(rare.keys() & shared)
    words = sum(word[0].isalpha() for word in shared)
    if not own or words < SHORT or _figures(a) != _figures(b):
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


def _figures(tokens: list[str]) -> list[tuple[str, str]]:
    """The numbers, each with any sign or operator before it."""
    return [
        (before if before in _OPERATORS else "", token)
        for before, token in pairwise(["", *tokens])
        if token[0].isdecimal()
    ]


class QuotationIndex:
    """Says whether some texts hold an essence, also inside a JSON string."""

    def __init__(self, texts: Iterable[str]) -> None:
        passages = [_TOKEN.findall(_plain(each)) for text in texts for each in _readings(text)]
        self._text = " " + " \n ".join(map(" ".join, passages)) + " "
        self._words = set(chain.from_iterable(passages))
        self._pairs = set(chain.from_iterable(map(pairwise, passages)))

    def __contains__(self, essence: str) -> bool:
        """Words and pairs of words rule out almost every text, so there is seldom a search."""
        tokens = essence.split()
        if not tokens or not self._words.issuperset(tokens):
            return False
        return self._pairs.issuperset(pairwise(tokens)) and f" {essence} " in self._text


def head(essence: str) -> str:
    return " ".join(essence.split(" ", HEAD)[:HEAD])


def _readings(text: str) -> Iterator[str]:
    """The text itself, with commas as the ends of cells, and the JSON strings in it."""
    yield text
    if _COMMA_IN_NUMBER.search(text):
        yield text.replace(",", ", ")
    for line in text.split("\n"):
        for found in _JSON_STRING.findall(line) if "\\" in line else ():
            with suppress(ValueError):
                yield json.loads(found)


def count_quoted_rows(
    start: Mapping[str, str], result: Mapping[str, str], tasks: Iterable[Task]
) -> int:
    """Count the inputs that `result` holds whole and `start` does not, ignoring case and spacing.

    Rows with one input count once. An input of one word counts only as a worked example, since a
    rule may well name it.
    """
    if start == result:
        return 0
    before, after = _QuotedRowIndex(start), _QuotedRowIndex(result)
    inputs = {_joined(task.prompt) for task in tasks}
    return sum(after.quotes(each) and not before.quotes(each) for each in inputs if each)


class _QuotedRowIndex:
    def __init__(self, texts: Mapping[str, str]) -> None:
        self._examples = {
            _joined(given) for text in texts.values() for given, _ in split_examples(text)[1]
        }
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
    return " ".join(_ROW_TOKEN.findall(text.casefold().strip().rstrip(".?!")))


def _escaped(text: str) -> Iterable[str]:
    """The strings that a text holds as JSON, as a pool of demonstrations does."""
    for line in text.split("\n"):
        for found in _ROW_JSON_STRING.findall(line) if "\\" in line else ():
            with suppress(ValueError):
                yield json.loads(found)
