"""Reads model replies: reasoning, tags, code fences, verdicts, ratings, JSON and Python.

Each reader accepts the prose and Markdown that models put around an answer. If it finds no answer,
it returns None or an empty list, and never a default.
"""

from __future__ import annotations

import ast
import json
import re
import threading
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

# Reasoning

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
_THINK_BLOCK = re.compile(rf"\s*{THINK_OPEN}(.*?)(?:{THINK_CLOSE}|\Z)", re.DOTALL)


def split_reasoning(text: str) -> tuple[str, str]:
    """Split a reply into its answer and its `<think>` reasoning. Other text is left unchanged.

    A closing tag alone also ends the reasoning, because some chat templates supply the opening tag.
    Reasoning that is never closed leaves no answer. Tags after the start of the answer belong to
    the answer, which may be a prompt that mentions them. So does a closing tag in fenced code.
    """
    reasoning = []
    position = 0
    if (
        THINK_OPEN not in (head := text.partition(THINK_CLOSE)[0])
        and head != text
        and head.count("```") % 2 == 0
    ):
        reasoning.append(head)
        position = len(head) + len(THINK_CLOSE)
    while block := _THINK_BLOCK.match(text, position):
        reasoning.append(block[1])
        position = block.end()
    if not reasoning:
        return text, ""
    return text[position:].strip(), "\n".join(reasoning).strip()


# Tags

_ATTRIBUTES = r"""(?:\s(?:="[^"\n]{0,1000}"|='[^'\n]{0,1000}'|[^<>]){0,1000}+|/)?"""
_VALUE_END = r"(?=\s+[\w-]{1,40} ?=|$)"
_ATTRIBUTE = re.compile(
    rf"""\b([\w-]{{1,40}}) ?= ?"""
    rf"""(?:["“](.*?)["”]{_VALUE_END}|'(.*?)'{_VALUE_END}|"([^"]*)"|(.+?){_VALUE_END})"""
)
_CODE_SPAN = r"(?<!`)`[^`\n]++`(?!`)"
_CDATA = r"<!\[CDATA\[((?s:(?!<!\[CDATA\[).)*?)\]\]>"
_ENTITIES = {"&lt;": "<", "&gt;": ">", "&amp;": "&", "&quot;": '"', "&#34;": '"'}
_ENTITIES |= dict.fromkeys(("&apos;", "&#39;", "&#x27;"), "'")
_ENTITY = re.compile("|".join(_ENTITIES))
_ABOUT_ENTITIES = re.compile(r"(?i)<|\b(?:(?:un)?escap(?:e|ed|ing)|html entit(?:y|ies))\b")


@dataclass(frozen=True)
class XmlTag:
    """An element of a reply. `body` is as written, and `start` and `end` span the whole element.

    `inline` is true if the tag is inside a sentence, where the model may only be mentioning it.
    """

    name: str
    attributes: Mapping[str, str]
    body: str
    start: int
    end: int
    inline: bool = False

    def text(self, source: str = "") -> str:
        """Return the body without XML escapes. `source` is the text that the model was editing."""
        return unescape_xml(self.body, source).strip("\r\n")


def find_tags(reply: str, *names: str, empty: Collection[str] = ()) -> list[XmlTag]:
    """List the complete tags with one of these names, in order, except those inside another.

    Skip a tag that is only mentioned, as in "I will use `<add>`" or "<add>...</add>". The names in
    `empty` need no closing tag.
    """
    token = rf"<(?P<close>/?)(?P<name>{'|'.join(map(re.escape, names))})(?P<rest>{_ATTRIBUTES})>"
    spans = re.finditer(f"{_CDATA}|{_CODE_SPAN}", reply)
    hidden = [each for each in spans if each[0][0] == "<" or each[0][1] + each[0][-2] == "<>"]
    for masked in (hidden, [each for each in hidden if each[0][0] == "<"]):
        tokens = re.finditer(token, _mask_spans(reply, masked), re.IGNORECASE)
        found: list[XmlTag] = []
        for tag in sorted(_pair_tags(reply, [*tokens], empty), key=lambda each: each.start):
            if not found or tag.start >= found[-1].end:
                found.append(tag)
        if found:  # otherwise the model may have put its real tags in backticks
            break
    return found


def find_last_tag(reply: str, *names: str, empty: Collection[str] = ()) -> XmlTag | None:
    """Return the last complete tag, because earlier ones are drafts. Prefer one not inline."""
    found = find_tags(reply, *names, empty=empty)
    return next(reversed([tag for tag in found if not tag.inline] or found), None)


def read_tag(reply: str, name: str, source: str = "") -> str | None:
    """Return the text of the last complete tag with this name."""
    return tag.text(source) if (tag := find_last_tag(reply, name)) else None


def remove_tags(reply: str, found: Sequence[XmlTag]) -> str:
    """Replace each of these tags in the reply with a line break."""
    starts, ends = [tag.start for tag in found], [tag.end for tag in found]
    return "\n".join(reply[a:b] for a, b in zip([0, *ends], [*starts, len(reply)], strict=True))


def find_unclosed_tag(prose: str, *names: str) -> str | None:
    """Return the name of a tag that opens a line of `prose`, which must hold no complete tag."""
    opening = rf"(?m)^[ \t]*+<({'|'.join(names)}){_ATTRIBUTES}>(?! [a-z])"
    return found[1] if (found := re.search(opening, prose)) else None


def unescape_xml(text: str, source: str = "") -> str:
    """Remove CDATA markers and entities, unless `source` uses them or `text` discusses them."""
    if "<![CDATA[" not in source and re.search(_CDATA, text):
        return re.sub(_CDATA, lambda found: found[1], text.strip())
    if _ABOUT_ENTITIES.search(text):
        return text
    literal = source + "&amp;" * ("&" in _ENTITY.sub("", text))
    entities = {name: sign for name, sign in _ENTITIES.items() if name not in literal}
    return _ENTITY.sub(lambda found: entities.get(found[0], found[0]), text)


def _mask_spans(text: str, spans: Sequence[re.Match[str]]) -> str:
    """Overwrite the spans with backticks, so that positions in the text stay the same."""
    pieces, position = [], 0
    for span in spans:
        if text[span.start() - 2 : span.start()] != '="':  # an attribute may quote a tag
            pieces += [text[position : span.start()], "`" * len(span[0])]
            position = span.end()
    return "".join([*pieces, text[position:]])


def _pair_tags(reply: str, tokens: list[re.Match[str]], empty: Collection[str]) -> Iterator[XmlTag]:
    """Pair each closing tag with the nearest opening tag that is not only a mention."""
    closings = Counter(each["name"].lower() for each in tokens if each["close"])
    openings = Counter(e["name"].lower() for e in tokens if not e["close"] and e[0][-2] != "/")
    ends = (each for each in tokens if each["close"] and _starts_line(reply, each))
    last = Counter({each["name"].lower(): each.start() for each in ends})
    stacks: dict[str, list[re.Match[str]]] = {}
    latest: dict[str, int] = {}
    for token in tokens:
        name, rest = token["name"].lower(), token["rest"].strip()
        stack = stacks.setdefault(name, [])
        if not token["close"]:
            if rest.endswith("/"):
                yield _build_tag(reply, token, token)
                continue
            openings[name] -= 1
            if not rest or "=" in rest:
                stack.append(token)
            continue
        # If the tags do not balance, treat those inside a line as text, such as a string in code.
        surplus = closings[name] - openings[name]
        closings[name] -= 1
        is_block = bool(stack) and _starts_line(reply, stack[0]) and reply[stack[0].end()] == "\n"
        if is_block and surplus > len(stack) and last[name] > token.start():
            continue
        while len(stack) > max(1, surplus) and (
            _is_inline(reply, stack[-1])
            or (is_block and _starts_line(reply, token) and not _starts_line(reply, stack[-1]))
        ):
            stack.pop()
        if stack:
            opening = stack.pop()
            if _is_inline(reply, opening) and latest.get(name, -1) > opening.start():
                continue  # these two only mention the tag, on either side of the real one
            tag = _build_tag(reply, opening, token)
            if tag.body.strip() not in ("..", "...", "…") and tag.body not in (" and ", "/"):
                latest[name] = tag.start
                yield tag
    for name in empty:
        yield from (_build_tag(reply, token, token) for token in stacks.get(name, ()))


def _starts_line(reply: str, token: re.Match[str]) -> bool:
    return token.start() == 0 or reply[token.start() - 1] == "\n"


def _is_inline(reply: str, token: re.Match[str]) -> bool:
    start, end = token.span()
    before, after = reply[max(0, start - 2) : start], reply[end : end + 2]
    closes = token["rest"].endswith("/") or re.match(r" [a-z]|[,.;)](?![\w.])", after)
    return bool(closes and re.fullmatch(r"[\w,] ", before))


def _build_tag(reply: str, opening: re.Match[str], closing: re.Match[str]) -> XmlTag:
    rest = reply[opening.start("rest") : opening.end("rest")].removesuffix("/").strip()
    attributes = {name.lower(): "".join(value).strip() for name, *value in _ATTRIBUTE.findall(rest)}
    body, inline = reply[opening.end() : closing.start()], _is_inline(reply, opening)
    return XmlTag(opening["name"].lower(), attributes, body, opening.start(), closing.end(), inline)


# Code fences

_FENCE = re.compile(r"([ \t]*+)(`{3,}+|~{3,}+)([^`]*)")
_FILE = r"\w[\w./+-]{0,200}"
_FILE_LINE = re.compile(
    r"(?i)(?:\d\. )?(?:(?:new|updated|create) )?(?:file(?:name)?(?::|:? ))?"
    r"([^\s:]+):?(?: \([^()]*\))?"
)
_USAGE_LABEL = re.compile(r"(?i)\b(?:run|call|use|usage|test|import|example|output)s?\b(?![./_])")


@dataclass(frozen=True)
class CodeFence:
    """A fenced block. `label` is the last line of prose before it; `info` follows its backticks."""

    label: str
    info: str
    body: str

    @property
    def language(self) -> str:
        return re.split(r"[\s:]", self.info, maxsplit=1)[0].lower()


def is_fence(line: str) -> bool:
    return bool(_FENCE.fullmatch(line))


def find_fences(reply: str, prose: bool = False) -> list[CodeFence]:
    """List the closed fenced blocks of a reply. A nested block is part of the outer one.

    A fence that names a language opens a nested block. If the content is `prose`, such as a prompt,
    so does a bare fence, unless the text after it introduces another block.
    """
    lines = reply.replace("\r\n", "\n").split("\n")
    marks = [(at, mark) for at, line in enumerate(lines) if (mark := _FENCE.fullmatch(line))]
    found, depth, after, first = [], 0, 0, 0
    for number, (at, mark) in enumerate(marks):
        if not depth:
            depth, first = 1, number
            continue
        start, opening = marks[first]
        if len(mark[1]) > len(opening[1]) or not mark[2].startswith(opening[2]):
            continue
        inner = prose and depth == 1 and _opens_bare_block(lines, marks[number : number + 3])
        depth += 1 if mark[3].strip() or inner else -1
        if not depth:
            label = next(filter(None, map(str.strip, reversed(lines[after:start]))), "")
            body = lines[start + 1 : at]
            if all(line.startswith(opening[1]) for line in body if line.strip()):
                body = [line.removeprefix(opening[1]) for line in body]
            found.append(CodeFence(label, opening[3].strip(), "\n".join(body)))
            after = at + 1
    return found


def _opens_bare_block(lines: list[str], marks: list[tuple[int, re.Match[str]]]) -> bool:
    if len(marks) < 3 or marks[1][1][3].strip():
        return False
    between = lines[marks[0][0] + 1 : marks[1][0]]
    introduces = "\n".join(between).rstrip().endswith((":", "**"))
    return bool(between and between[0].strip()) and not introduces


def strip_fence(text: str) -> str:
    """Return the body if the whole text is one fenced block, and otherwise the text."""
    first, _, rest = text.strip("\r\n").lstrip().partition("\n")
    if is_fence(first) and is_fence(rest.rstrip().rpartition("\n")[2]):
        found = find_fences(text, prose=True)
        return found[0].body if len(found) == 1 else text
    return text


def read_file_name(label: str, known: Collection[str] = (), info: str = "") -> str | None:
    """Read a file name from a line such as "**New file: `a.py`**", or from a fence's `info`."""
    label = label[:500]
    if (bare := label.strip("#*`: ")) in known:
        return bare
    line = _FILE_LINE.fullmatch(" ".join(re.sub(r"^#+|[*`]", " ", label).split()).strip(": "))
    names = [line[1]] if line else []
    if not names and label.rstrip("* ").endswith(":") and not _USAGE_LABEL.search(label):
        marked = re.findall(rf"[`*]({_FILE})[`*]", label)
        names = [name for name in marked if name in known or re.search(r"\.[a-z]{1,4}$", name)]
    names = names if len(names) == 1 else []
    names += re.findall(rf"""(?:^|[\s:="'])({_FILE}\.[a-z]{{1,4}})\b""", info[:500])
    names = [name.removeprefix("./") for name in names]
    return next((name for name in names if name in known or re.search(r"[./]\w", name)), None)


# Verdicts

_MARKUP = str.maketrans("\u2019", "'", '*`#>"“”')
_SENTENCE = re.compile(r"(?<=[.!?])\s|\n")
_CLAUSE = re.compile(r"[,;:(\u2013\u2014]| - |\b(?=(?:so|and|but|thus|therefore|while|whereas)\b)")
_NEGATION = re.compile(
    r"(?i)n't\b|\b(?:not|never|cannot|than|instead of|before|until|(?:would|will) be)\b"
)
_CONDITION = re.compile(r"(?i)^\W*(?:\?|no\b\W*$|(?:only )?(?:if|once|after|when|provided)\b)|^\?")
_HYPOTHETICAL = re.compile(r"(?i)\W*+(?:if|once|when|unless)\b")
_YES_NO = re.compile(r"(?i)\W*+(?:(yes|true)|no|false)\b(?! or | ?/)")
_SMALL_TALK = re.compile(
    r"(?i)\W{0,3}(?:sure|certainly|of course|okay|ok|yes|hello|hi|thanks|thank you|sorry|happy to"
    r"|glad to|here is|here are|here's|as an ai|no changes?|none|n/a|i|let me|unfortunately"
    r"|got it|understood|great|absolutely|could you)(?![\w-])"
)
_EDITS = r"(?:edit|change|modification|revision|rewrite|addition|update|fix)(?:e?s)?"
_PROMPT = r"(?:prompt|instructions|document|playbook)"
_NO_EDIT = re.compile(
    rf"\bno (?:\w+ ){{0,2}}{_EDITS}(?: to (?:the|these|this) (?:\w+ )?{_PROMPT})?"
    r"(?: (?:is|are|was|seems?|appears?|would be|will be|really))*"
    r" (?:needed|warranted|necessary|required|justified|called for|recommended|proposed"
    r"|to (?:make|propose|suggest)|(?:would|will|can|could) (?:help|fix))\b"
    rf"|^no {_EDITS}(?: here| this time)?(?:$|[.!:,;]| [-\u2013\u2014(]|\u2014)"
    r"|^nothing (?:needs? )?(?:to (?:be )?(?:add|change|edit|fix)|is missing|changing)"
    r"|\bthere(?: is|'s) nothing (?:\w+ )?to (?:add|change|edit|fix)\b"
    rf"|\bi (?:\w+ )?(?:don't|do not|wouldn't|would not|won't|cannot|can't) "
    rf"(?:\w+ ){{0,5}}{_EDITS}\b"
    rf"|\bi(?:'d)? (?:\w+ )?(?:propose|recommend|suggest|see|have|make|making) (?:making )?"
    rf"(?:no|against) (?:\w+ ){{0,2}}(?:{_EDITS}|changing|editing)\b"
    rf"|\b(?:leave|leaving|keep|keeping) (?:the|these) (?:\w+ )?{_PROMPT} "
    r"(?:as(?: is|-is| it is| they are)|unchanged|alone)"
    rf"|\b(?:the|these|this) (?:\w+ )?{_PROMPT} (?:already (?:cover|handle|address|say|state)"
    r"|(?:is|are|looks?|seems?) (?:already )?(?:fine|correct|good|adequate|sufficient)"
    rf"|needs? no |(?:does|do)(?: not|n't) (?:need|require)|should (?:stay|remain|be left))"
    rf"|^(?:an?|any) (?:\w+ )?{_EDITS} (?:is|would)(?: not|n't| be unn| unn)"
    rf"|\b(?:no (?:need|reason) to|nothing to \w+ in) (?:\w+ ){{0,2}}{_PROMPT}\b"
    rf"|\b(?:changing|editing) (?:the|these) {_PROMPT} (?:(?:would|will)(?: not|n't)|won't)"
    r"|^(?:none|n/a|nothing|looks (?:good|fine)(?: to me)?)[.!]?$",
    re.IGNORECASE,
)


def _split_sentences(reply: str) -> list[str]:
    plain = re.sub(r"\b_++|(?<=[^\W_])_++\b", "", reply.translate(_MARKUP))
    return [*filter(None, map(str.strip, _SENTENCE.split(plain)))]


def states_keyword(reply: str, word: str) -> bool:
    """Return whether the reply gives a keyword, such as APPROVED or NONE, as its verdict.

    The word counts in capitals or as a sentence of its own, unless it is negated or conditional.
    """
    alone = rf"(?i)\W*+(?:[\w ]{{1,20}}:\W*+)?({word})(?=\W*$| with| ?[,:;(\u2013\u2014]| - )"
    for sentence in _split_sentences(reply):
        found = re.match(alone, sentence) or re.search(rf"\b({word})\b", sentence)
        if found and not _HYPOTHETICAL.match(sentence):
            before = _CLAUSE.split(sentence[: found.start(1)])[-1]
            if not _NEGATION.search(before) and not _CONDITION.match(sentence[found.end() :]):
                return True
    return False


def read_yes_no(reply: str, name: str) -> bool | None:
    """Read yes or no from the tag `name`, after "name:", or from the first or last sentence."""
    if (given := read_tag(reply, name)) is not None:
        places = [given]
    else:
        stated = re.findall(rf"(?i)\b{name} ?[:=](.{{0,40}})", reply.translate(_MARKUP))
        ends = [*(sentences := _split_sentences(reply))[-1:], *sentences[:1]]
        places = stated[::-1] + [each for each in ends if re.match(r"\w+(?:$|[^\w ]| \W)", each)]
    found = next(filter(None, map(_YES_NO.match, places)), None)
    return bool(found[1]) if found else None


def declines_to_edit(reply: str) -> bool:
    """Return whether the reply says that nothing should change, as in "No edit is warranted"."""
    stated = (each for each in _split_sentences(reply) if not _HYPOTHETICAL.match(each))
    return any(map(_NO_EDIT.search, stated))


def is_small_talk(reply: str) -> bool:
    """Return whether the reply opens by addressing the user, as in "Happy to help!"."""
    return bool(_SMALL_TALK.match(reply.strip()))


# Ratings and choices

_NUMBER = r"(\d{1,6}(?:[.,]\d{1,9})?|\.\d{1,9})(?!\d)"
_RATING = re.compile(rf"(?i)(?<![\w.-]){_NUMBER}[* ]{{0,4}}(?:(%)|(?:/|out of) ?{_NUMBER})?")
_CHOSEN_BEFORE = re.compile(
    r"(?i)\b(?:answer|choice|choose|chose|pick|select\w*|rout\w+|send|go(?:es)? (?:with|to)|use"
    r"|best|recommend\w*|belongs?|so|thus|therefore|hence|decision|final)\b"
)
_CHOSEN_AFTER = re.compile(
    r"(?i)\b(?:fits?|best|better|right|correct|match\w*|suit\w*|appropriate|applies|because|since"
    r"|should|this|here|the one|handles\W*$)\b"
)
_REFUSED = re.compile(
    r"(?i)n't\b|\b(?:not|no|never|neither|nor|than|over|instead of|unlike|others?|else|less"
    r"|only(?! one| expert)|wrong|poor\w*|unrelated|irrelevant)\b"
)


def parse_rating(text: str, top: float, rescale: bool = True) -> float | None:
    """Read the first number of a text such as "95/100" or "0.9 (high)", on a scale of 0 to `top`.

    A rating on another scale, such as "9/10" or "90%", is converted if `rescale` is true.
    """
    if not (found := _RATING.search(text)):
        return None
    value = float(found[1].replace(",", "."))
    scale = 100 if found[2] else float(found[3].replace(",", ".")) if found[3] else top
    if not scale or value > scale or (scale != top and not rescale):
        return None
    return value if scale == top else value * top / scale


def read_rating(reply: str, name: str, top: float, rescale: bool = True) -> float | None:
    """Read the last rating after "name:", or the one in the tag `name`. Ignore quoted ratings."""
    label = rf"""{name}(?: \([^()\n]{{0,30}}\))?"""
    value = r"(?=\.?\d)([^\n]{0,40})"
    forms = (
        rf"(?:^[ \t#-]*+(?:\w+ )?{label}\s*+(?:[:=\u2013\u2014]|is )?"
        rf"|\b{label} ?[:=](?=\s*+[\d.]++(?: ?(?:/|out of) ?\d++)?[. ]*+$))[\s\[]*+{value}",
        rf"""(?:[.!?] (?:\w+ )?{label}|[{{,]\s*+"{name}") ?[:=]\s*+"?{value}""",
        r"^([\d.]{1,9} ?(?:/|out of) ?\d{1,3})[. ]*+\Z",
    )
    text = re.sub("[*`]", "", reply).strip()
    stated = (re.findall(form, text, re.IGNORECASE | re.MULTILINE) for form in forms)
    given = (
        next(stated) or [*filter(None, [read_tag(reply, name)])] or next(filter(None, stated), [])
    )
    return parse_rating(given[-1], top, rescale) if given else None


def read_choice(reply: str, noun: str, count: int) -> int | None:
    """Read which of `count` numbered options the reply chooses, counting from 1.

    If it names several, as in "Expert 1 fits; Expert 2 is for others", the nearby words decide.
    """
    named = rf"(?i)\b{noun}\W{{0,3}}(?:number )?(\d{{1,3}})\b"
    alone = rf"(?i)\W*+(?:(?:\w+ )?(?:answer|choice)(?: is)?\W*+)?(?:{noun}\W*+)?(\d{{1,3}})\W*+"
    pattern = named if re.search(named, reply) else r"(?<![\w.])(\d{1,3})\b(?![.,]\d)"
    weights: dict[int, int] = {}
    sentences = _split_sentences(reply)
    for place, sentence in enumerate(sentences):
        if whole := re.fullmatch(alone, sentence):
            is_last = place == len(sentences) - 1
            is_stated = re.search("(?i)answer|choice", whole[0])
            if is_last or is_stated or (place == 0 and not re.search(r"\d\.$|:$", sentence)):
                weights[int(whole[1])] = 5 if is_last or is_stated else 3
                continue
        for clause in _CLAUSE.split(sentence.replace(":", " ")):
            pieces = re.split(pattern, clause)
            for at in range(1, len(pieces), 2):
                before, number, after = pieces[at - 1 : at + 2]
                if at + 2 < len(pieces):  # the last words belong to the next option
                    after = _REFUSED.split(after)[0]
                weight = bool(_CHOSEN_BEFORE.search(before)) + bool(_CHOSEN_AFTER.search(after))
                weight += at == 1 and not re.search(r"\w", before + after)
                refused = _REFUSED.search(f"{before} {after.partition('because')[0]}")
                weights[int(number)] = -1 if refused else max(weight, weights.get(int(number), 0))
    most = max([0, *weights.values()])
    best = [number for number, weight in weights.items() if weight == most and 1 <= number <= count]
    return best[0] if len(best) == 1 else None


# JSON

MAX_JSON_FAILURES = 100  # each failed parse can cost a pass over the text
_JSON_START = re.compile(r'\{\s*+["}]|\[\s*+(?:[-\d"{\[\]]|true|false|null)')


def find_json_values(reply: str) -> list[Any]:
    """Parse the whole reply as JSON, or else its fenced blocks, or else the values in its prose."""
    blocks = (re.sub(r"\A[A-Za-z]\w*\n", "", block) for block in reply.split("```")[1::2])
    return (
        list(_parse_json(reply))
        or [value for block in blocks for value in _parse_json(block)]
        or list(_find_embedded_json(reply))
    )


def read_json_object(reply: str) -> dict[str, Any] | None:
    """Read the last JSON object of a reply. Python syntax and trailing commas are accepted."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if not [*_parse_json(text := strip_fence(reply).strip())]:
            reply = json.dumps(parse_literal(text))
    return next((value for value in find_json_values(reply)[::-1] if isinstance(value, dict)), None)


def _parse_json(text: str) -> Iterator[Any]:
    """Yield the value if the text is JSON, and otherwise nothing, since None is a JSON value."""
    try:
        yield json.loads(text)
    except (ValueError, RecursionError):
        return


def _find_embedded_json(text: str) -> Iterator[Any]:
    decoder = json.JSONDecoder()
    position = failures = 0
    while failures < MAX_JSON_FAILURES and (opening := _JSON_START.search(text, position)):
        try:
            value, position = decoder.raw_decode(text, opening.start())
        except json.JSONDecodeError as error:
            position, failures = max(error.pos, opening.start() + 1), failures + 1
        except (ValueError, RecursionError):
            return
        else:
            yield value


# Python

# Python 3.11's parser keeps its depth in state that threads share, and raises SystemError if one
# thread interrupts another. The warning filters are shared too.
_PARSER_LOCK = threading.RLock()


def parse_module(source: str | bytes) -> ast.Module:
    """Parse Python source. Unlike `ast.parse`, this is thread-safe and emits no warnings."""
    with _PARSER_LOCK, warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


def parse_expression(source: str) -> ast.expr:
    with _PARSER_LOCK, warnings.catch_warnings(action="ignore"):
        return ast.parse(source, mode="eval").body


def parse_literal(source: str) -> Any:
    return ast.literal_eval(parse_expression(source.lstrip(" \t")))
