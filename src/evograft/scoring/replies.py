"""Decides which of the answers that a reply mentions is the one that it gives.

Each scorer finds the mentions of its own kind: labels, letters, numbers or dates. The words around
a mention then show whether it is stated as the answer, ruled out, corrected or one of several.
"""

from __future__ import annotations

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from evograft.core.parsing import find_json_values, read_tag, strip_fence
from evograft.core.text import as_text, truncate

READ_CHARACTERS = 20_000  # half from each end of a longer reply


class Mention(NamedTuple):
    """A span of a reply. Mentions of the same answer have the same `value`."""

    start: int
    end: int
    value: str


_TO_ASCII = str.maketrans("\u2018\u2019\u201c\u201d\u201e\u2212", '\'\'"""-')
_ANSWER = r"answer|antwort|réponse|respuesta|resposta|risposta|antwoord|ответ"
_NOUN = (
    rf"answer (?:choice|option)|{_ANSWER}|choice|option|label|category|class(?:ification)?|intent"
    r"|sentiment|verdict|prediction|output|decision|topic|letter|rating|kategorie|catégorie"
    r"|categoría|opción|categoria|категория"
)
_OTHER = r"another|other|second|alternative|possible|wrong|incorrect|common|tempting"
_IS = r"is|was|are|(?:would|should|must|will|has to) be|ist|lautet|est|es|é|è"
_BEST = r"(?:correct|right|best|closest|(?:most )?(?:appropriate|suitable|fitting|likely|accurate))"
_MODIFIER = (
    r"(?:here|therefore|thus|then|correcta?e?|corretta|correta|finale?"
    r"|(?:to|for|of|that|which) (?!(?:step|part)\b)[^\n.:=]{1,80}?)"
)
_FILLER = (
    r"""(?:[\s*_`"'«»「」:=>(\[{$#\u2013\u2014-]|\\[(\[]|\\(?:text\w*|math\w+)\{|\b(?:the|an?|la|el"""
    r"|option|choice|letter|opción|therefore|thus|clearly|definitely|probably|most likely|likely"
    r"|indeed|actually|really|simply|exactly|approximately|about|around|roughly|either|both|on)\b)"
    r"{0,40}+"
)
_FIELD = re.compile(rf"(?i)(?:final_?)?(?:{_NOUN}|result)")


def _compile_cue(words: str) -> re.Pattern[str]:
    """Compile words that introduce a mention, which may start anywhere in the group `filler`."""
    return re.compile(rf"(?:{words})(?P<filler>{_FILLER})", re.IGNORECASE | re.MULTILINE)


def _compile_statements(nouns: str, verbs: str = "") -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Compile the cues of a stated answer, and of a final one."""
    not_other = "".join(f"(?<!{word} )" for word in _OTHER.split("|"))
    statement = (
        rf"""\b(?=(?:{nouns})){not_other}(?:{nouns})[*_"']*+"""
        rf"(?: ?[:=]| - |(?: {_MODIFIER})?,? (?:{_IS})\b)"
        rf"|^[#* ]*+(?:{_NOUN})[* ]*+(?::|$){verbs}"
        r"|(?:答案|答え|回答|正解|类别|類別|分类|分類|カテゴリー?|정답|답)(?:是|为|為|は|은|:)|[故应]选"
    )
    final = (
        r"(?<!#)####(?!#)(?! *+(?:\d++[.)] |[a-z]+[^\n]*\n))|\\(?:boxed|fbox)\{"
        r"|^[#* ]*+final answer[* ]*+$"
        rf"|\b(?:final|revised|corrected|updated) (?:{statement})"
        r"|\b(?:so|therefore|thus|hence|but|however|actually|overall|in conclusion|ultimately)\b"
        rf"[,*: ]++(?:(?:the|my|our) )?(?:{_BEST} )?(?:{statement})"
    )
    return _compile_cue(statement), _compile_cue(final)


_CHOOSES = (
    r"|\bI(?:'d|'ll| would| will)? (?:choose|pick|select|go with|vote for)\b"
    r"|\b(?:classif|categori[sz]|label)\w* (?:[\w']+ ){0,4}?(?:as|under|into)\b"
    rf"|\b{_BEST} (?:one|fit|match|statement|response) (?:{_IS})\b"
)
_CHOICE_CUES, _RESULT_CUES = _compile_statements(_NOUN, _CHOOSES), _compile_statements(_ANSWER)
_NEXT_QUESTION = re.compile(r"\n[#* ]*+(?:Question|Q|Problem|Input|Message|Text|User|Human) ?\d*:")
_CORRECTED = _compile_cue(
    r"\b(?:wait|actually|sorry|on second thought|hmm+)\b"
    r"(?:[^\n]{0,120}?\b(?:it's|it is|this is|that's|should be|must be)\b|[,.!]++(?: no[,.])?)"
    r"|\b(?:I meant?|make that|correction)\b[,:]?"
)
_RETRACTION = re.compile(
    r"(?i)\b(?:I made an? (?:mistake|error)|my (?:mistake|error|bad)|I was wrong|oops|scratch that"
    r"|wait,? no|no,? wait|let me (?:correct|redo|recalculate|reconsider)|correction:"
    r"|that(?:'s| is| was) (?:wrong|not right|incorrect)(?=[,.:;] *+(?:let|it)\b))"
)
_PREDICATE = _compile_cue(
    rf"\b(?:{_IS}|were|be|as|under|seems|about|regarding|concerns|(?:belongs|relates|related"
    r"|refers|points|evaluates|simplifies|reduces) to|falls into|say|think|believe|guess|leaves"
    r"|leaving|so|therefore|thus)\b|'s\b|=|是|为|属于"
)
_NEGATED = _compile_cue(
    r"(?:\b(?:not|never|neither|nor|cannot|instead of|unlike|except|rules? out"
    r"|eliminates?(?! the\b)|nicht|kein\w*|pas|non|no es|não|niet|не)\b|n't\b"
    r"|(?<!\bno )\b(?:rather|more \w+|more|\w+er) than\b)"
    r"(?: (?:be|really|quite|necessarily|think|believe|it's|it is|this is|the answer is|asking"
    r"|for|about|want|need|choose|pick|say|une?|eine?|de)\b){0,4}+(?![.,:;!?]|\s*\n)|不是|并非|不属于"
)
_TENTATIVE = _compile_cue(
    r"\b(?:or|maybe|perhaps|possibly|alternatively|oder|ou|или)\b,?(?: (?:maybe|perhaps|possibly))?"
    r"|\b(?:could|might|may|can) (?:also |equally |well |just as well )?be\b|或者?|または|もしくは"
)
_CLOSERS = r"""[*_`"'»」)\]}$ ]*+"""
_IS_WRONG = re.compile(
    rf"{_CLOSERS}(?:[:,(\u2013\u2014-] ?)?[* ]*+(?:(?:which |this |that )?(?P<verb>is|are|was"
    r"|would be|seems|ist|est|es) (?:also |clearly )?)?[* ]*+(?:(?:incorrect[oa]?|wrong|falsch"
    r"|fausse|faux|ruled out|tempting|a distractor|a trap|too \w+|unlikely|implausible)\b"
    r"(?(verb)|(?! (?!because|as\b|since)\w))|fails\b"  # unlike in `3 wrong answers`
    r"|(?:not|isn't|is not|cannot be|can't be) (?:the (?:\w+ )?(?:answer|option|choice|category)"
    r"|correct|right|true|it\b|quite|applicable|appropriate)|can be (?:ruled out|eliminated)"
    r"|(?:does not|doesn't) (?:fit|apply|work|match|hold)|[❌✗✘]|(?:では|じゃ)(?:な[いく]|あり)"
    r"|不对|不正确|是?错|[이가은는] ?아[니닙])",
    re.IGNORECASE,
)
_IS_RIGHT = re.compile(
    rf"{_CLOSERS}(?:(?:is|would be|seems|ist|est|es) (?:therefore |clearly )?(?:the |my |la )?\**"
    rf"(?:{_BEST}|answer|richtig|correcta|correcte)\b|fits (?:best|better)|[✅✓✔]"
    r"|[(\u2013\u2014-] ?\**correct\b|が正解|正确)",
    re.IGNORECASE,
)
_LINE_VERDICT = re.compile(
    r"(?i)(?P<wrong>\b(?:incorrect|wrong|(?:not|n't) (?:correct|right|true|the))\b|[❌✗✘]"
    r"|[:\u2013\u2014-] ?\**(?:no|false)\b)|\bcorrect\b|[✅✓✔]|[:\u2013\u2014-] ?\**(?:yes|true)\b"
)
_JOINED = re.compile(
    rf"""{_CLOSERS}(?:,? ?(?:and/or|and|und|et|y|&|/|\||和|と)|[,、;])[\s*_`"'「(\[$]*+"""
    r"(?:(?:option|an?) )?",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(
    r"""\n|。|(?<!\b[A-Z])(?<!\bMrs)(?<!\b(?:Mr|Ms|Dr|St|vs))[.!?][*"')]*+ (?![a-z])"""
)
_BULLET = re.compile(r"""(?i)[\s*_`"'#>•(\[-]*+(?:\d++[.)] |option |choice )?[\s*_`"'(\[]*+""")
_EXPLANATION = re.compile(r"(?i)\n\W*(?:explanation|reason|why|(?:the )?other|here's)")
_CONCLUSION = re.compile(
    r"(?i)(?:^|(?<=[,;.\n]))[\s*#]*+(?:so|therefore|thus|hence|but|however|overall|ultimately"
    r"|in conclusion|on balance)\b"
)


def clean_reply(reply: str) -> str:
    """Return the text to read: any tag or JSON field for the answer, in plain typography."""
    text = strip_fence(truncate(reply, READ_CHARACTERS)).strip()
    if "</" in text:
        text = read_tag(text, "answer") or read_tag(text, "final_answer") or text
    if text.startswith("{") and text.endswith("}"):
        for value in find_json_values(text)[:1]:
            fields = value if isinstance(value, dict) else {}
            named = [key for key in fields if len(fields) == 1 or _FIELD.fullmatch(key)]
            text = as_text(fields[named[0]]) if named else text
    text = plain_text(text).strip()
    # A small model may answer, and then go on to make up further questions.
    if "\n" in text and (stated := _CHOICE_CUES[0].search(text)):
        following = _NEXT_QUESTION.search(text, stated.end())
        text = text[: following.start()].strip() if following else text
    return text


def plain_text(text: str) -> str:
    """Replace typographic quotes, full-width forms and Markdown's escapes."""
    if not text.isascii():  # NFKC alone would turn 10² into 102
        pieces = re.split("([\u00b2\u00b3\u00b9\u00bc-\u00be\u2070-\u209f\u2150-\u215e])", text)
        pieces[::2] = (unicodedata.normalize("NFKC", piece) for piece in pieces[::2])
        text = "".join(pieces).translate(_TO_ASCII)
    return text.replace("\\_", "_").replace("\r", "")


class ReplyText:
    """A reply, with the places at which its wording introduces an answer.

    A method that reads the answer returns one mention, several if the reply hedges, or none.
    """

    def __init__(self, reply: str) -> None:
        self.original, self.text = reply, clean_reply(reply)
        self._places: dict[re.Pattern[str], set[int]] = {}
        self._stated, self._final = _CHOICE_CUES

    def as_working(self) -> ReplyText:
        """Return the reply as a calculation, in which `the class is 30` states no answer."""
        working = copy(self)
        working._stated, working._final = _RESULT_CUES
        return working

    @cached_property
    def _breaks(self) -> list[int]:
        return [0, *(match.end() for match in _SENTENCE_END.finditer(self.text)), len(self.text)]

    @cached_property
    def _list_space(self) -> re.Pattern[str]:
        """A line end separates items only among bare numbers. Elsewhere it may end the working."""
        return re.compile(r"\s++" if re.fullmatch(r"[\d\s.]++", self.text) else r"[ \t]++")

    def sentence_at(self, place: int) -> tuple[int, int]:
        """Return the span of the sentence that holds a place in the text."""
        index = min(bisect_right(self._breaks, place), len(self._breaks) - 1)
        return self._breaks[index - 1], self._breaks[index]

    def list_statements(self) -> Iterator[tuple[int, int]]:
        """Yield the span after each phrase such as `The answer is`, the decisive one first."""
        for match in [
            *reversed([*self._final.finditer(self.text)]),
            *self._stated.finditer(self.text),
        ]:
            yield match.start("filler"), self.sentence_at(match.end())[1]

    def is_stated(self, mention: Mention) -> bool:
        return self._follows(self._stated, mention) or self.is_final(mention)

    def is_final(self, mention: Mention) -> bool:
        return self._follows(self._final, mention)

    def is_predicate(self, mention: Mention) -> bool:
        """Return whether a mention follows words such as `this is a`."""
        return self._follows(_PREDICATE, mention)

    def is_bold(self, mention: Mention) -> bool:
        """Return whether a mention is in bold, other than in a heading such as `**Day 2:**`."""
        line = self.text.rfind("\n", 0, mention.start) + 1
        rest = re.match(r"[^*\n]{0,60}+(?<!:)\*\*(?!:)", self.text[mention.end : mention.end + 64])
        return bool(rest) and self.text.count("**", line, mention.start) % 2 == 1

    def is_marked(self, mention: Mention) -> bool:
        """Return whether a mention is in bold, in quotes or in code."""
        before = self.text[max(0, mention.start - 6) : mention.start].rstrip("(\\$ ")
        if before.endswith("**"):
            line = self.text.rfind("\n", 0, mention.start) + 1
            return self.text.count("**", line, mention.start) % 2 == 1
        closing = self.text[mention.end : mention.end + 2].lstrip(".,")
        return before.endswith((*"\"'`«「",)) and closing.startswith((*"\"'`»」",))

    def keep_affirmed(self, mentions: Iterable[Mention]) -> list[Mention]:
        """Drop the mentions that the reply denies or takes back."""
        kept: list[Mention] = []
        denied: Mention | None = None
        for each in mentions:
            continues = denied and re.fullmatch(r"\W* n?or \W*", self.text[denied.end : each.start])
            if continues or self._follows(_NEGATED, each):
                denied = each
            elif _IS_WRONG.match(self.text, each.end):
                last = each
                while kept and self._are_joined(kept[-1], last) and not self.is_stated(kept[-1]):
                    if self.text[kept[-1].end : last.start].strip() == ";":
                        break
                    last = kept.pop()  # "A and B are wrong"
            else:
                kept.append(each)
        for retraction in reversed([*_RETRACTION.finditer(self.text)]):
            if later := [each for each in kept if each.start >= retraction.end()]:
                return later
        return kept

    def read_stated(self, mentions: Sequence[Mention]) -> list[Mention]:
        """Read the last final answer, or else the first that is stated, unless it is corrected."""
        final = [each for each in mentions if self.is_final(each)][-1:]
        stated = [
            each
            for each in mentions
            if self._follows(self._stated, each) or _IS_RIGHT.match(self.text, each.end)
        ]
        if not (chosen := final or stated[:1]):
            return []
        later = (each for each in mentions if each.start > chosen[0].start)
        return self.add_alternatives([*chosen, *self.list_corrected(later)][-1], mentions)

    def list_corrected(self, mentions: Iterable[Mention]) -> list[Mention]:
        """Return the mentions that follow words such as `wait, it should be`."""
        return [each for each in mentions if self._follows(_CORRECTED, each)]

    def add_alternatives(self, chosen: Mention, mentions: Sequence[Mention]) -> list[Mention]:
        """Return a mention with those that the reply offers beside it, as in `B or C`."""
        index = mentions.index(chosen)
        offered, starts = [chosen], {each.start for each in mentions}
        end = self.sentence_at(chosen.end - 1)[1]
        if self._follows(_TENTATIVE, chosen) or re.match(r"Or\b", self.text[end : end + 3]):
            end = chosen.end + 120
        for each in mentions[index + 1 :]:
            is_listed = self._are_joined(offered[-1], each) and self._ends_item(each, starts)
            is_near = each.start < min(end, chosen.end + 120) and self._is_alternative(each, chosen)
            if is_listed or is_near:
                offered.append(each)
        for each in reversed(mentions[:index]):
            is_near = offered[0].start - each.end < 60 and self._is_alternative(offered[0], each)
            is_listed = self._are_joined(each, offered[0]) and not self.is_stated(offered[0])
            if is_near or (is_listed and self._ends_item(offered[0], starts)):
                offered.insert(0, each)
        return _distinct(offered)

    def read_choice(self, mentions: Iterable[Mention]) -> list[Mention]:
        """Read the choice among labels or options."""
        found = self.keep_affirmed(self._drop_listed([*mentions]))
        if chosen := self.read_stated(found):
            return chosen
        if len(_distinct(found)) < 2:
            return found[:1]
        if corrected := self.list_corrected(found[1:]):
            return self.add_alternatives(corrected[-1], found)
        for candidates in self._list_likely_answers(found):
            if len(_distinct(candidates)) == 1:
                return self.add_alternatives(candidates[0], found)
        return _distinct(found)

    def _list_likely_answers(self, found: list[Mention]) -> Iterator[list[Mention]]:
        """Yield the mentions that may be the answer when none is stated, the likeliest first."""
        text, first = self.text, found[0]
        opens = _BULLET.fullmatch(text, 0, first.start)
        if opens and re.match(
            rf"{_CLOSERS}(?:[.,:;!(\n。、\u2013\u2014-]|because)|\)", text[first.end :]
        ):
            yield [first]
        yield [each for each in found if self.is_bold(each)]
        yield [each for each in found if self.is_marked(each)]
        sure = [each for each in found if not self._follows(_TENTATIVE, each)]
        if turns := [*_CONCLUSION.finditer(text, first.end)]:
            end = self.sentence_at(turns[-1].end())[1]
            concluded = [each for each in sure if turns[-1].end() <= each.start < end]
            yield [each for each in concluded if self.is_predicate(each)]
        yield [each for each in sure if self.is_predicate(each)][:1]
        if reason := re.search(r"(?i)\b(?:because|since|although|even though)\b", text):
            yield [each for each in found if each.end <= reason.start()]
        last, opening_end = found[-1], self.sentence_at(first.start)[1]
        if _BULLET.fullmatch(text, text.rfind("\n", 0, last.start) + 1, last.start):
            yield [last] if re.fullmatch(r"\W*", text[last.end :]) else []
        if (
            self.sentence_at(first.start)[0] == 0
            and not turns
            and text[:opening_end].endswith(". ")
        ):
            yield [each for each in sure if each.start < opening_end]

    def _drop_listed(self, mentions: list[Mention]) -> list[Mention]:
        """Drop a list of the options, one to a line, except for any that it calls correct."""
        text = self.text
        listed = [
            each
            for each in mentions
            if _BULLET.fullmatch(text, text.rfind("\n", 0, each.start) + 1, each.start)
        ]
        values = [each.value for each in listed]
        if len({*values}) < 2:
            return mentions
        if self._precedes_list(listed[0], listed[1], is_repeated=values[0] in values[1:]):
            del listed[0]
        if len(listed) > 1:
            repeats = listed[-1].value in (each.value for each in listed[:-1])
            if repeats or self.is_stated(listed[-1]):
                del listed[-1]  # the list, and then the answer
        dropped: set[Mention] = set()
        starts = [each.start for each in mentions]
        for item in listed:
            end = len(text) if (end := text.find("\n", item.end)) < 0 else end
            line = mentions[bisect_right(starts, item.start) - 1 : bisect_right(starts, end)]
            verdict = _LINE_VERDICT.search(text, item.end, end)
            if verdict and not verdict["wrong"]:
                line = line[1:]
            dropped.update(each for each in line if each == item or not self.is_stated(each))
        return [each for each in mentions if each not in dropped]

    def _precedes_list(self, first: Mention, second: Mention, is_repeated: bool) -> bool:
        """Return whether the first line that opens with a mention is the answer, not an item."""
        text, gap = self.text, self.text[first.end : second.start]

        def shape(each: Mention) -> tuple[str, bool]:
            bullet = text[text.rfind("\n", 0, each.start) + 1 : each.start]
            is_alone = re.match(r"[^\w\n]*+(?:\n|$)", text[each.end : each.end + 20])
            return re.sub(r"\d", "", bullet), bool(is_alone)

        is_opening = not re.search(r"\w", text[: first.start]) and shape(first)[1]
        stands_out = (
            is_repeated or self.is_stated(first) or (is_opening and shape(first) != shape(second))
        )
        return (stands_out and gap.count("\n") > 1) or bool(_EXPLANATION.search(gap))

    def _are_joined(self, first: Mention, second: Mention) -> bool:
        """Return whether two mentions are neighbours in a list, which spaces alone may separate."""
        return any(
            gap.fullmatch(self.text, first.end, second.start) for gap in (_JOINED, self._list_space)
        )

    def _is_alternative(self, mention: Mention, first: Mention) -> bool:
        """Return whether a mention is a second guess, unlike the 2 of `120 minutes, or 2 hours`."""
        units = {self.word_after(first), self.word_after(mention)}
        is_converted = len(units - {"", "or"}) > 1 and re.search(r"\d", mention.value)
        return self._follows(_TENTATIVE, mention) and not is_converted

    def word_after(self, mention: Mention) -> str:
        word = re.match(r"[*$\\) ]*+([^\W\d]+)", self.text[mention.end : mention.end + 30])
        return word[1].lower() if word else ""

    def _ends_item(self, mention: Mention, starts: set[int]) -> bool:
        """Return whether a mention is an item of a list, and not the subject of a new clause.

        It is an item if the next word is another mention, which begins at one of `starts`.
        """
        rest = self.text[mention.end : mention.end + 30]
        word = re.match(rf"{_CLOSERS}-?(?!(?:and|or|are|because|both)\b)(?=[a-z])", rest)
        return not word or mention.end + word.end() in starts

    def _follows(self, cue: re.Pattern[str], mention: Mention) -> bool:
        if cue not in self._places:
            spans = (match.span("filler") for match in cue.finditer(self.text))
            self._places[cue] = {place for start, end in spans for place in range(start, end + 1)}
        return mention.start in self._places[cue]


def merge_repeats(text: str, mentions: Sequence[Mention]) -> list[Mention]:
    """Join neighbours that give one answer twice, as a letter and its option's text do."""
    merged = [*mentions[:1]]
    for before, each in pairwise(mentions):
        if each.value == before.value and re.fullmatch(
            r"[^\w\n]{0,8}", text[before.end : each.start]
        ):
            merged[-1] = merged[-1]._replace(end=each.end)
        else:
            merged.append(each)
    return merged


def find_boxed(text: str) -> list[tuple[int, int]]:
    r"""Return the span of what each `\boxed{}` holds."""
    spans, opened = [], list[int | None]()
    for token in re.finditer(r"\\(?:boxed|fbox) ?\{|\\[{}]|[{}]", text):
        if token[0] == "}":
            if opened and (start := opened.pop()) is not None:
                spans.append((start, token.start()))
        elif token[0] not in (r"\{", r"\}"):
            opened.append(None if token[0] == "{" else token.end())
    return spans


def _distinct(mentions: Iterable[Mention]) -> list[Mention]:
    first: dict[str, Mention] = {}
    for each in mentions:
        first.setdefault(each.value, each)
    return [*first.values()]
