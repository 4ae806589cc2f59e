"""Finds duplicate and related tasks, and the tasks that a prompt quotes."""

from __future__ import annotations

import html
import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import chain, pairwise
from math import comb
from statistics import fmean
from typing import Any
from unicodedata import normalize

from evograft.core.attachments import message_text
from evograft.core.prompts import distinctive_text, find_column_slots, split_examples
from evograft.core.task import RowFields, Task
from evograft.core.text import format_count, one_line
from evograft.dataloader import roles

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

ATTACHED = "images and files"  # a column of each task's `attachments_id`
OTHER_TURNS = "the other turns"  # a column of the rest of each task's chat
# evograft itself passes these on.
ALWAYS_INPUT = ("files", "seed", "demonstrations", ATTACHED, OTHER_TURNS)
TEXT_WORDS = 4  # a column with longer cells holds input text, not an attribute of the row
PREDICTIVE_SHARE = 0.2  # of the gap between chance and certainty, for a column to predict the gold
IN_PROMPT = "the customer or account that the prompt names"
DECLARED = "the declared group"
_OWNER = re.compile(
    r"(?i)\b(?:customer|client|patient|account|member|user)[ _]?(?:id|no\.?|number)?[ :=#]{0,3}"
    r"([a-z]{0,4}-?\d{2}[\w-]{0,40})"
)


class TaskGroups:
    """Groups tasks by duplicate input, by their `group` and by repeated identifiers (union-find).

    `group_ids[i]` is shared by all tasks that are related to task i. `inputs` are the columns that,
    with the prompt, make up a task. `reads_columns` says that the agent may read any column, and
    not only those that the start has placeholders for. `findings` are sentences for the plan.
    """

    def __init__(
        self, tasks: Sequence[Task], start: Mapping[str, str], reads_columns: bool
    ) -> None:
        self.tasks, self._start = tasks, start
        self._parent, self._size = [*range(len(tasks))], [1] * len(tasks)
        self.columns = _collect_columns(tasks)
        self._normalized_columns: dict[str | None, list[str]] = {
            None: _normalize_all([*map(distinctive_text, tasks)])
        }
        self.inputs = self._find_inputs(reads_columns)
        self.is_declared = any(task.group is not None for task in tasks)
        self.by_identifier = False
        self.grouped_by = [DECLARED] if self.is_declared else []  # names for `identifiers`
        self.findings: list[str] = []
        if self.inputs:
            self.findings.append(
                f"A task is its prompt together with {_format_names(self.inputs)}."
            )
        self._join_duplicates()
        if self.is_declared:
            self._join(None if task.group is None else str(task.group) for task in tasks)
        else:
            self._join_identifiers()
        self.group_ids = self._roots()

    def keys(self, columns: Sequence[str]) -> list[str]:
        """Return the text that identifies each task, if these columns are its input."""
        return [*map("\n".join, zip(*map(self._normalized, (None, *columns)), strict=True))]

    def identifiers(self, name: str) -> list[str]:
        """Return each task's value of an identifier that this run or an earlier one grouped by."""
        if name == DECLARED:
            return ["" if task.group is None else str(task.group) for task in self.tasks]
        cells: Sequence[Any] = self._find_owners() if name == IN_PROMPT else [""] * len(self.tasks)
        for column in (*self.columns, None):
            if name == _name_column(column):
                cells = self.columns[column] if column else self._normalized(None)
        return [*map(roles.normalise_identifier, cells)]

    def _find_owners(self) -> list[str]:
        return [each[1] if (each := _OWNER.search(task.prompt)) else "" for task in self.tasks]

    def find_quoted(self) -> list[bool]:
        """Return whether the start quotes each task: all its input, or a distinctive part."""
        quotations, cap = index_texts(self._start.values()), max_copies(len(self.tasks))
        whole, distinctive = [True] * len(self.tasks), [False] * len(self.tasks)
        for column in (None, *self.inputs):
            texts = self._normalized(column)
            heads = {text: first_tokens(text) for text in texts}
            uses = Counter(map(heads.__getitem__, texts))
            held = {text for text in heads if text in quotations}
            begun = {
                text
                for text, first in heads.items()
                if uses[first] <= cap
                and (column is None or first.count(" ") >= TEXT_WORDS - 1)
                and first in quotations
            }
            for i, text in enumerate(texts):
                whole[i] &= text in held or (not text and column is not None)
                distinctive[i] |= text in begun
        return [a or b for a, b in zip(whole, distinctive, strict=True)]

    def most_quoting_part(self) -> tuple[str, int]:
        """Return the key of the start that quotes the most prompts, and how many it quotes."""
        prompts = {*self._normalized(None)}
        parts = ((name, index_texts([text])) for name, text in self._start.items())
        return max(((n, sum(p in q for p in prompts)) for n, q in parts), key=lambda each: each[1])

    def unsent_columns(self) -> list[str]:
        """Return the columns that would tell the tasks apart, if the agent read them."""
        return [name for name in self._find_inputs(reads_columns=True) if name not in self.inputs]

    def _normalized(self, column: str | None) -> list[str]:
        if column not in self._normalized_columns:
            cells = self.columns.get(column or "", [""] * len(self.tasks))
            self._normalized_columns[column] = _normalize_all([*map(str, cells)])
        return self._normalized_columns[column]

    def _find_inputs(self, reads_columns: bool) -> list[str]:
        placed = {
            n
            for text in self._start.values()
            for n in find_column_slots(text, self.columns).values()
        }
        placed |= {name for task in self.tasks for name in _sent_parts(task)}
        found = [n for n in self.columns if n in placed or n.strip().casefold() in ALWAYS_INPUT]
        others = [n for n in self.columns if n not in found and reads_columns]
        # Where prompts seldom repeat, a repeat is a duplicate row whatever its other columns say.
        if 2 * len({*self.keys(found)}) <= len(self.tasks):
            found += [name for name in others if _is_text(self.columns[name])]
        if len({*self.keys(found)}) < min(roles.FEW_VALUES, len(self.tasks) / 2):
            shared = roles.find_identifier_columns({name: self.columns[name] for name in others})
            found += [n for n in others if n in shared or not roles.is_bookkeeping_column(n)]
        found = [name for name in dict.fromkeys(found) if len({*self._normalized(name)}) > 1]
        # A row's number or date may be sent too, but does not make it another task.
        plain = [name for name in found if not roles.is_bookkeeping_column(name)]
        return plain if len({*self.keys(plain)}) >= roles.FEW_VALUES else found

    def _join_duplicates(self) -> None:
        self._join(keys := self.keys(self.inputs))
        places = dict(zip(keys, range(len(keys)), strict=True))
        rows, cap = [*places.values()], max_copies(len(places))
        versions = dict.fromkeys(map(self._root, rows), 1)
        for pair in find_near_duplicates([*places]):
            a, b = (self._root(rows[each]) for each in pair)
            # Small steps can chain the instances of a template together, so a group is bounded.
            if a != b and (together := versions[a] + versions[b]) <= cap:
                versions[self._union(a, b)] = together
        if copies := len(keys) - len({*self._roots()}):
            self.findings.append(
                f"Duplicates and near-duplicates ({format_count(copies, 'task')}) stay on one side "
                "with their originals."
            )

    def _join_identifiers(self) -> None:
        found = {
            repr(name): self.columns[name] for name in roles.find_identifier_columns(self.columns)
        }
        for column in (*self.inputs, None):
            texts = self._normalized(column)
            repeats = roles.MANY_VALUES <= len({*texts}) < len(texts)
            if repeats and (column == ATTACHED or _is_text(texts)):
                found[_name_column(column)] = texts
        named = self._find_owners()
        if roles.find_identifier_columns({"customer": named}):
            found[IN_PROMPT] = named
        for name, cells in [*found.items()]:
            if cause := _why_no_group(name, cells, self.tasks):
                self.findings.append(f"Tasks are not grouped by {name}, {cause}.")
                del found[name]
        for number, (name, cells) in enumerate(found.items()):
            before, groups = (self._parent[:], self._size[:]), len({*self._roots()})
            self._join(roles.normalise_identifier(cell) or None for cell in cells)
            sizes = Counter(self._roots())
            if number and len(sizes) < groups and 2 * max(sizes.values()) > len(cells):
                # Customers and the agents who serve them, say, link every row to every other.
                self._parent, self._size = before
                self.findings.append(f"Tasks are not grouped by {name}, which would join most.")
                continue
            self.grouped_by.append(name)
            if len(sizes) < groups:
                self.by_identifier = True
                self.findings.append(f"Tasks that share {name} stay on one side.")

    def _join(self, keys: Iterable[Hashable | None]) -> None:
        first: dict[Hashable, int] = {}
        for i, key in enumerate(keys):
            if key is not None and (other := first.setdefault(key, i)) != i:
                self._union(self._root(other), self._root(i))

    def _union(self, a: int, b: int) -> int:
        if a != b:
            a, b = (a, b) if self._size[a] >= self._size[b] else (b, a)
            self._parent[b] = a
            self._size[a] += self._size[b]
        return a

    def _root(self, i: int) -> int:
        while self._parent[i] != i:
            i = self._parent[i]
        return i

    def _roots(self) -> list[int]:
        return [*map(self._root, range(len(self._parent)))]


def _name_column(column: str | None) -> str:
    return repr(column) if column else "their prompt"


def _why_no_group(name: str, cells: Sequence[Any], tasks: Sequence[Task]) -> str | None:
    """Return why an identifier column should not group tasks, or None if it should.

    A column with few values still groups if it predicts the gold. That allows no verdict, so the
    run is refused.
    """
    if roles.is_handler_column(name):
        return "which says who handled them"
    if roles.has_few_values(cells) and not _predicts_gold(cells, tasks):
        return "which has so few values that it is a category"
    return None


def _predicts_gold(cells: Sequence[Any], tasks: Sequence[Task]) -> bool:
    """Return whether two tasks with one value share their gold far more often than any two do."""

    def pairs(keys: Iterable[Hashable]) -> int:
        return sum(comb(count, 2) for count in Counter(keys).values())

    values, golds = [*map(roles.normalise_identifier, cells)], [task.gold_text for task in tasks]
    usual = pairs(golds) / comb(len(golds), 2)
    predictive = usual + PREDICTIVE_SHARE * (1 - usual)
    return pairs(zip(values, golds, strict=True)) > pairs(values) * predictive


def _collect_columns(tasks: Sequence[Task]) -> dict[str, list[Any]]:
    """Return all columns but the prompt's, with nested keys such as `meta.user` as columns too."""
    columns: dict[str, list[Any]] = {}
    for i, task in enumerate(tasks):
        for name, value in {**task.fields, **_sent_parts(task)}.items():
            inner = value.items() if isinstance(value, Mapping) else ()
            nested = [
                (f"{name}.{key}", each) for key, each in inner if roles.is_bookkeeping_column(key)
            ]
            for column, each in [(str(name), value), *nested[: roles.FEW_VALUES]]:
                if column not in columns and (each is value or i < roles.FEW_VALUES):
                    columns[column] = [""] * len(tasks)
                if column in columns and each is not None:
                    columns[column][i] = each
    if any(attached := [task.attachments_id for task in tasks]):
        columns[ATTACHED] = attached
    if any(others := [*map(_other_turns, tasks)]):
        columns[OTHER_TURNS] = others
    return {
        name: cells for name, cells in columns.items() if not all(map(_is_prompt, cells, tasks))
    }


def _sent_parts(task: Task) -> Mapping[str, str]:
    """Return the context and options that were joined with a task's question."""
    return task.fields.sent if isinstance(task.fields, RowFields) else {}


def _other_turns(task: Task) -> str:
    main = distinctive_text(task)
    return "\n".join(text for text in map(message_text, task.messages) if text != main)


def _is_prompt(cell: Any, task: Task) -> bool:
    if isinstance(cell, dict | list):  # the prompt is then its JSON
        return task.prompt[:1] in "{[" and normalize_text(str(cell)) == normalize_text(task.prompt)
    texts = task.prompt, task.question, distinctive_text(task)
    return normalize("NFC", str(cell)) in ("", *(normalize("NFC", text) for text in texts))


def _normalize_all(texts: Sequence[str]) -> list[str]:
    """Normalize texts, but keep the punctuation if it alone tells most of them apart."""
    found = {text: normalize_text(text) for text in dict.fromkeys(texts)}
    for common, uses in Counter(found.values()).most_common(1):
        if uses > max(roles.MANY_VALUES, len(found) / 2):
            found |= {t: " ".join(t.casefold().split()) for t, e in found.items() if e == common}
    return [found[text] for text in texts]


def _is_text(cells: Sequence[Any]) -> bool:
    sample = cells[:: max(1, len(cells) // 100)]
    return fmean(normalize_text(str(cell)[:200]).count(" ") + 1 for cell in sample) > TEXT_WORDS


def _format_names(names: Iterable[str]) -> str:
    return one_line(", ".join(map(repr, names)), 200)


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
    rows = {_tokenize_row(distinctive_text(task)) for task in tasks} - {""}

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
