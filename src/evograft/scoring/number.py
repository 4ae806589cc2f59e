"""The `number` and `near` scorers, and how a reply is read for the number that is its answer."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby
from typing import NamedTuple

from evograft.core.errors import InputError
from evograft.core.numbers import MAX_NUMBER_CHARS, DecimalMark, parse_number
from evograft.core.task import Task
from evograft.scoring.base import LETTER, quote_text
from evograft.scoring.golds import GoldColumn, list_gold_answers, strip_solution
from evograft.scoring.mathematics import are_equivalent
from evograft.scoring.reading import Expected, Reading, ReadingScorer
from evograft.scoring.replies import Mention, ReplyText, find_boxed, plain_text

ROUNDING = Fraction(1, 10**12)  # a gold answer with decimals may have a float's rounding error
_TOLERANCE_WEIGHTS = {
    t: 1 / (1 + 20 * t) for t in map(Fraction, ("0", "0.01", "0.025", "0.05", "0.1"))
}


class Quantity(NamedTuple):
    """A number's exact value, whether a percent sign follows it, and any scale such as million."""

    value: Fraction
    percent: bool = False
    scale: str = ""


@dataclass(frozen=True)
class NumberScorer(ReadingScorer):
    """Gives 1 if the number that a reply answers with is within the absolute `tolerance`."""

    tolerance: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.tolerance, int | float) or not 0 <= self.tolerance < math.inf:
            raise InputError(f"tolerance must be a number, 0 or more, not {self.tolerance!r}.")

    def _expected(self, task: Task) -> list[Expected]:
        expected = []
        for gold in map(strip_solution, list_gold_answers(task)):
            if not (number := expect_number(gold, task, self.column, self._grade)):
                raise InputError(
                    f"Its gold answer, {quote_text(gold)}, is not a number. Write it like 1234.5, "
                    "with no unit, or choose another scorer."
                )
            expected.append(number)
        return expected

    def _grade(self, gold: Quantity, found: Quantity) -> float:
        return _is_close(gold, found, self.tolerance)


class NearScorer(NumberScorer):
    """Gives part marks: the weighted share of five relative tolerances that the number meets."""

    def __init__(self) -> None:
        super().__init__()

    def _grade(self, gold: Quantity, found: Quantity) -> float:
        error, size = abs(found.value - gold.value), abs(gold.value)
        held = sum(weight for share, weight in _TOLERANCE_WEIGHTS.items() if error <= share * size)
        return super()._grade(gold, found) or float(held / sum(_TOLERANCE_WEIGHTS.values()))


def _is_close(gold: Quantity, found: Quantity, tolerance: float = 0.0) -> float:
    """Compare two numbers. If only one has a percent sign, 50% equals both 50 and 0.5."""
    rescaled = found.value * 100**gold.percent / 100**found.percent
    noise = 0 if gold.value.denominator == 1 else abs(gold.value) * ROUNDING
    difference = min(abs(found.value - gold.value), abs(rescaled - gold.value))
    return float(difference <= Fraction(str(float(tolerance))) + noise)


def parse_gold_number(gold: str, mark: DecimalMark = ".") -> Quantity | None:
    """Parse a gold that is a number in digits, perhaps between LaTeX's dollar signs."""
    text = re.sub(r"^\$(.+)\$$", r"\1", plain_text(gold).strip().removesuffix("."))
    return parse_quantity(text, mark) if re.search(r"\d", text) else None


def expect_number(
    gold: str,
    task: Task,
    column: GoldColumn,
    grade: Callable[[Quantity, Quantity], float] = _is_close,
) -> Expected | None:
    """Expect a number, or return None if the gold is not one."""
    mark = column.decimal_mark
    if not (wanted := parse_gold_number(gold, mark)):
        return None

    def read(reply: ReplyText) -> Reading:
        chosen = read_result(reply, task.question, lambda text: find_numbers(text, mark))
        texts = [reply.text[each.start : each.end].strip() for each in chosen]
        if len(texts) != 1:
            return Reading(texts)
        if found := parse_quantity(_drop_rating_scale(texts[0], column), mark):
            if found.scale and re.search(rf"(?i)\bin {found.scale}s\b", task.question):
                found = Quantity(found.value / _SCALES[found.scale], found.percent)
            # Under a decimal comma, a model may still write 1.125 for 1,125.
            other = parse_quantity(texts[0]) if mark == "," and "," not in texts[0] else None
            return Reading(texts, max(grade(wanted, each) for each in (found, other) if each))
        # A sum that is not stated as the answer is working that was left unfinished.
        is_answer = reply.is_stated(chosen[0]) or re.search(r"[\^²³√]|sqrt|frac", texts[0])
        return Reading(texts, bool(is_answer) and are_equivalent(_as_latex(wanted), texts[0]))

    return Expected(gold, "a number", read, lambda text: parse_gold_number(text, mark))


def _drop_rating_scale(text: str, column: GoldColumn) -> str:
    """Read `4/5` as 4, where the golds are ratings."""
    rating = re.fullmatch(r"(\d+)/(5|10)", text)
    is_scale = rating and column.top and int(rating[2]) == (5 if column.top <= 5 else 10)
    return rating[1] if rating and is_scale else text


def _as_latex(number: Quantity) -> str:
    top, bottom = number.value.as_integer_ratio()
    return str(top) if bottom == 1 else rf"\frac{{{top}}}{{{bottom}}}"


# Finding numbers in a reply

QUESTION_CHARACTERS = 5_000  # searched, at its end, for the numbers that a reply only repeats
_SCALES = {"hundred": 100, "thousand": 10**3, "k": 10**3, "lakh": 10**5, "million": 10**6}
_SCALES |= {"crore": 10**7, "billion": 10**9, "bn": 10**9, "trillion": 10**12}
_SCALES |= {"万": 10**4, "亿": 10**8, "億": 10**8}
_UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: value for value, word in enumerate(_UNITS.split())}
_WORDS |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
_WORD = "|".join(_WORDS)
_IN_WORDS = re.compile(
    rf"(?i)\b(?:{_WORD})(?:(?:[ -]|(?<=dred) and )(?:{_WORD}|hundred|thousand|million)){{0,12}}\b"
)
_NUMERAL = re.compile(
    rf"""(?:(?<!{LETTER})(?<![)%}}])(?P<minus>-|\u2013|minus\ |negative\ ))?
    (?:\\?[$€£¥₹]\ ?(?P<inner_minus>-)?)?
    (?: (?:(?P<whole>\d++)\ ?)?\\[dt]?frac(?:\{{(?P<over>-?\d++)\}}|(?P<over1>\d))
                                          (?:\{{(?P<under>\d++)\}}|(?P<under1>\d))
      | (?<![A-Za-z\d])(?:(?P<whole2>\d++)\ )?(?P<top>\d++)/(?P<bottom>\d++)(?![.,]\d|/)
      | (?:(?<![A-Za-z\d])|(?<=\\times)|(?<=\\cdot)|(?<=\dx))
        (?P<digits>(?:\d{{1,3}}(?:[ ']\d{{3}}(?!\d))++|\d++)
                   (?:(?:[.,]|\{{,\}}|,?\\[,!])\d++)*+|(?<![.\w])\.\d++)
        (?P<exponent>[eE][-+]?\d{{1,3}}(?!\d))? )
    (?P<percent>\ ?(?:\\?%|percent\b))?
    (?:(?:\ |\ ?\\text\{{\ ?)?(?P<scale>(?:{"|".join(s for s in _SCALES if s[1:])})\b|[万亿億])
      |(?P<k>k\b))?""",
    re.VERBOSE,
)
_ARITHMETIC = r"[-+*/x\u00d7÷·]|\\(?:times|cdot|div)"
_FUNCTION = r"(?:\\?(?:sqrt|log|ln|sin|cos|tan|exp)|√|\\[dt]?frac) ?[({\[]?"
_BETWEEN = re.compile(
    rf"[)}}]*(?: ?(?:{_ARITHMETIC}|\^|(?<! )\*\*(?! )) ?|(?<=\}})\{{|(?={_FUNCTION})|:(?=\d))"
    rf"[({{]*(?:{_FUNCTION})*"
)
_BEFORE = re.compile(rf"(?:{_FUNCTION}|(?:\\pi|π|\b[a-z])(?: ?[+/] ?|\^\{{?|\}}\{{))+\Z")
_AFTER = re.compile(r"(?: ?(?:\\pi|π|pi\b)|[²³⁴½¼¾]|\^\{?[a-z]|[xyn]\b| ?[+/] ?[xyn]\b)+")
_NOT_A_QUANTITY = re.compile(
    r"(?im)^(?!\A[2-9]|\A\d\d)[ \t#*]*+\d++[.)]\**(?= +\S)|\b(?:step|part|option) \d++\b"
    r"|(?<= )\[\d\]|(?:(?<=[a-z]{2})(?<!pi)|(?<=\bm)|(?<=[a-z]\}))\^\{?[23]"  # as in cm^2
)
_EQUALS = re.compile(r"=|≈|\\approx|\bequals\b")
_REMARK = re.compile(
    r"(?i)[\s*#>_-]*+(?:\(|(?:note|check|double-check|verif\w+|to (?:verify|check|confirm)|if you"
    r"|let(?: me|'s) (?:know|check|verify|double)|this (?:is because|assumes|includes|matches|uses)"
    r"|that(?:'s| is) because|(?:I )?hope|confidence)\b)"
)
_REASON = re.compile(r"(?i)\b(?:because|since|given that|assuming|when|if|as there)\b")
_CIRCUMSTANCE = re.compile(
    r"(?i)\b(?:for|in|after|over|across|out of|per|every|each|all|on|from|within|during|among|at"
    r"|with|by|than|of the|of (?:his|her|their)|(?:to|by) \w+)"
    r"(?: (?:the|all|those|these|his|her))? \W*\Z"
)
_CONCLUDES = re.compile(r"\b(?:is|are|be|takes?|took|needs?|has|have) \**\Z")
_UNITS_AND_SPACING = re.compile(
    r"\\(?:text|math|mbox)\w*\{[^{}]*\}?|\\(?:circ|left|right|q?quad|displaystyle|!)"
    r"|(?<![\\a-z])(?!pi\b|sqrt)[a-z]{2,}"
)
_MONEY = re.compile(r"[$€£¥₹]")
_RUNS_ON = re.compile(r"(?: (?!because|since|as\b|in\b|per\b)[a-z]+){3}")
_BREAKS_OFF = re.compile(r"(?:[+=/(\u00d7]|(?<!-)-)\s*\$?\Z")
_EXPLAINS = re.compile(r"(?i)\W*(?:here(?:'s| is)|explanation|reason|why|this is because|steps?\b)")


def parse_quantity(text: str, mark: DecimalMark = ".") -> Quantity | None:
    """Parse a text that is one number: in digits, as a fraction or in English words."""
    if len(text) > MAX_NUMBER_CHARS:
        return None
    if written := parse_number(text, mark):
        return Quantity(Fraction(written.value), written.percent)
    if _IN_WORDS.fullmatch(text):
        return Quantity(Fraction(_add_words(text)))
    if not (match := _NUMERAL.fullmatch(text)):
        return None
    if match["digits"]:
        digits = re.sub(r"\{,\}|,?\\[,!]", ",", match["digits"]) + (match["exponent"] or "")
        if not (written := parse_number(digits, "." if "\\" in text or "{" in text else mark)):
            return None
        value = Fraction(written.value)
    elif bottom := int(match["under"] or match["under1"] or match["bottom"]):
        top = int(match["over"] or match["over1"] or match["top"])
        value = int(match["whole"] or match["whole2"] or 0) + Fraction(top, bottom)
    else:
        return None
    scale = match["scale"] or match["k"] or ""
    sign = -1 if match["minus"] or match["inner_minus"] else 1
    return Quantity(sign * value * _SCALES.get(scale, 1), bool(match["percent"]), scale)


def _add_words(text: str) -> int:
    total = group = 0
    for word in re.findall(r"\w+", text.casefold()):
        if word == "hundred":
            group *= 100
        elif word in _SCALES:
            total, group = total + group * _SCALES[word], 0
        else:
            group += _WORDS.get(word, 0)
    return total + group


def find_numbers(text: str, mark: DecimalMark = ".") -> list[Mention]:
    """Return the numbers and expressions. A number's value is its fraction, such as `1/2`."""
    boxes = find_boxed(text)
    hidden = _NOT_A_QUANTITY.sub(lambda match: " " * len(match[0]), text)
    spans: list[tuple[int, int]] = []
    for match in _NUMERAL.finditer(hidden):
        start, end = match.span()
        if before := _BEFORE.search(hidden, max(0, start - 20), start):
            start = before.start()
        if after := _AFTER.match(hidden, end):
            end = after.end()
        last = spans[-1][1] if spans else None
        if last is not None and (start < last or _BETWEEN.fullmatch(hidden, last, match.start())):
            start = spans.pop()[0]
        spans.append((start, end))
    # Beside numerals, words are a number only in a conclusion such as `So it takes three days`.
    for match in _IN_WORDS.finditer(text, spans[-1][1] if spans else 0):
        if not spans or _CONCLUDES.search(text, max(0, match.start() - 20), match.start()):
            spans.append(match.span())
    found = []
    for start, end in spans:
        start, end = _widen_to_brackets(text, start, end)
        quantity = parse_quantity(text[start:end], mark)
        found.append(Mention(start, end, str(quantity.value) if quantity else text[start:end]))
    for start, end in boxes[-2:]:  # a box that holds more than one number is one expression
        start += len(text[start:end]) - len(_EQUALS.split(text[start:end])[-1])
        inside = [each for each in found if start <= each.start < end]
        rest = text[start : inside[0].start] + text[inside[0].end : end] if inside else ""
        if len(inside) > 1 or re.search(r"[a-z!]", _UNITS_AND_SPACING.sub("", rest)):
            found = [each for each in found if each not in inside]
            found = sorted([*found, Mention(start, end, text[start:end].strip())])
    return found


def _widen_to_brackets(text: str, start: int, end: int) -> tuple[int, int]:
    """Widen a span to the brackets that match those inside it."""
    for opening, closing in ("{}", "()"):
        depth = text.count(opening, start, end) - text.count(closing, start, end)
        while depth > 0 and text.startswith(closing, end):
            end, depth = end + 1, depth - 1
        while depth < 0 and start and text[start - 1] == opening:
            start, depth = start - 1, depth + 1
    return start, end


# Choosing the one that is the answer


def read_result(
    reply: ReplyText, question: str, find: Callable[[str], list[Mention]]
) -> list[Mention]:
    """Read the number or the date that answers a question, among those that `find` finds."""
    reply, question = reply.as_working(), plain_text(question[-QUESTION_CHARACTERS:])
    text, given = reply.text, {each.value for each in find(question)}
    results = [*_drop_operands(reply, reply.keep_affirmed(find(text)))]
    if stated := reply.read_stated([each for each in results if not _opens_working(reply, each)]):
        return stated
    sentences = [
        (span, [*group]) for span, group in groupby(results, lambda m: reply.sentence_at(m.start))
    ]
    if not sentences or _BREAKS_OFF.search(text[-5:]):
        return []
    if bold := _find_bold_answer(reply, results):
        return reply.add_alternatives(bold, results)
    (start, end), found = sentences[0]
    is_alone = re.fullmatch(r"\W*(?:[^\W\d]+\W*)?", text[found[0].end : end])
    is_alone = None if re.search(r"\w", text[: found[0].start]) else is_alone
    is_summary = start == 0 and bool(_EXPLAINS.match(text, end))
    is_summary = is_summary and (reply.is_marked(found[0]) or "=" not in text[end:])
    # `Answer:` may also introduce a whole sentence, if no working follows that.
    ends = [last for _, last in reply.list_statements() if text.find("=", last) < 0]
    if introduced := [each for each in sentences if ends and each[0][1] == ends[0]]:
        (start, end), found = introduced[0]
    elif found[0].value in given or not (is_alone or is_summary):
        plain = [each for each in sentences if not _REMARK.match(text, each[0][0])]
        (start, end), found = (plain or sentences)[-1]
    elif corrected := reply.list_corrected(results[1:]):
        found = corrected[-1:]
    chosen = _pick_in_sentence(reply, found, start, question, given)
    is_cut_off = len(sentences) > 2 and re.search(r"[a-z] [a-z]+\Z", text[-40:])
    if is_cut_off and chosen.value in given and "=" not in text[start : chosen.start]:
        return []
    return reply.add_alternatives(chosen, results)


def _find_bold_answer(reply: ReplyText, results: list[Mention]) -> Mention | None:
    """Return the only result in bold, unless the reply works on from it to another."""
    bold = [each for each in results if reply.is_bold(each) and reply.is_marked(each)]
    if len({each.value for each in bold}) != 1:
        return None
    start, end = reply.sentence_at(bold[-1].start)
    later = [each for each in results if each.start >= end and each.value != bold[-1].value]
    is_opening = start == 0 and "=" not in reply.text[:end]
    goes_on = re.search(
        r"(?im)(?:^|[.!] )\W*(?:so|therefore|thus|then|in total)\b", reply.text[end:]
    )
    if later and (
        goes_on or reply.list_corrected(later) or (not is_opening and "=" in reply.text[end:])
    ):
        return None
    return bold[-1]


def _opens_working(reply: ReplyText, mention: Mention) -> bool:
    """Return whether a number only starts a calculation, as in `Answer: 16 eggs are laid...`."""
    runs_on = _RUNS_ON.match(reply.text, mention.end)
    is_working = runs_on and reply.is_stated(mention) and not reply.is_final(mention)
    return bool(is_working) and reply.text.find("=", mention.end) >= 0


def _drop_operands(reply: ReplyText, found: list[Mention]) -> Iterator[Mention]:
    """Drop what stands to the left of an equals sign, unless that is in an aside."""
    for each in found:
        end = min(reply.sentence_at(each.start)[1], each.end + 200)
        rest = reply.text[each.end : end]
        if (
            not (equals := _EQUALS.search(rest))
            or not re.search(r"\d", rest[equals.end() :])
            or rest.count("(", 0, equals.start()) > rest.count(")", 0, equals.start())
            or re.search(r", |;|: | (?:because|since|as) ", rest[: equals.start()])
        ):
            yield each


def _pick_in_sentence(
    reply: ReplyText, found: list[Mention], start: int, question: str, given: set[str]
) -> Mention:
    """Pick the number that a sentence is about: 64 in `She pays $64 for 16 glasses`."""
    text = reply.text

    def before(each: Mention) -> str:
        return text[max(start, each.start - 200) : each.start]

    def is_money(each: Mention) -> bool:
        return (
            bool(_MONEY.search(text[each.start : each.end])) or reply.word_after(each) == "dollars"
        )

    wants_money = _MONEY.search(question) and not re.search(
        r"(?i)how (?:many|long)|percent", question
    )
    for is_less_likely in (
        lambda each: not reply.is_marked(each),
        lambda each: before(each).count("(") - before(each).count("\\(") > before(each).count(")"),
        lambda each: _REASON.search(re.split(r", | then | so ", before(each))[-1]),
        lambda each: not re.search(r"(?:=|round\w* (?:\w+ )?to)[\s*\\$]*\Z", before(each)),
        lambda each: not (wants_money and is_money(each) and each.value not in given),
        lambda each: _CIRCUMSTANCE.search(before(each)[-30:]),
        lambda each: each.value in given,
        lambda each: f"how many {reply.word_after(each) or '?'}" not in question.lower(),
        lambda each: before(each).rstrip(" $*").endswith(" or"),
    ):
        found = [each for each in found if not is_less_likely(each)] or found
    return found[-1]
