"""Parses the edits in a reflector's reply, and applies them to an artifact's texts."""

from __future__ import annotations

import re
from collections.abc import Container, Sequence
from difflib import get_close_matches
from textwrap import dedent

from evograft.core.artifact import Artifact, Diff
from evograft.core.errors import Rejected
from evograft.core.parsing import (
    CodeFence,
    XmlTag,
    declines_to_edit,
    find_fences,
    find_tags,
    find_unclosed_tag,
    is_fence,
    is_small_talk,
    read_tag,
    remove_tags,
    split_reasoning,
    strip_fence,
    unescape_xml,
)
from evograft.core.prompts import EXAMPLE_START, PLACEHOLDER, format_example, split_examples
from evograft.core.task import Rollout
from evograft.core.text import append_lines, one_line, split_words

LONGEST_REPLY = 200_000  # characters
MOST_EDITS = 200
LONGEST_BARE = 400  # past this, untagged text is an essay rather than a rule
REASON_CHARS = 600
SNIPPET_LINES = 2
EDITS = ("add", "remove", "replace", "insert", "delete", "rewrite")
_REMARKS = ("why", "no_edit", "wrong_label")
_ANCHORS = ("after", "under", "section")
_ADDITION = re.compile(r"(?i)\b(?:add|adding|append|appending|insert|inserting)\b")
_WHOLE = re.compile(
    r"(?i)\b(?:whole|full|complete|rewritten|revised|updated|improved|new|final) "
    r"(?:system )?(?:prompt|instructions|version|text)\b"
)
_ELISION = re.compile(
    r"(?im)^\W{0,8}(?:the )?(?:rest|remainder|everything else|other \w+|existing \w+)"
    r"[\w ]{0,40}(?:unchanged|the same|as before)\W{0,8}$"
)
_COMMENT = re.compile(  # a sentence about the reflector's work, and not a rule for the assistant
    r"(?i)\b(?:(?:the|this|these) (?:current )?(?:prompt|instructions|failures?|gold)"
    r"|(?:an|any|no) edit|mislabell?ed|labell?ing error|label noise)\b"
)

_REPLACED, _ADDED = -1, -2
_ALIKE = (
    ("'", "\u2018", "\u2019", "&apos;", "&#39;", "&#x27;"),
    ('"', "“", "”", "&quot;", "&#34;"),
    ("-", "\u2013", "\u2014"),
    ("...", "…"),
    ("<", "&lt;"),
    (">", "&gt;"),
    ("&amp;", "&"),
)
_PATTERNS = {sign: f"(?:{'|'.join(map(re.escape, signs))})" for signs in _ALIKE for sign in signs}
_TOKEN = re.compile("|".join([*map(re.escape, _PATTERNS), r"\s+", "."]))

_HEADING = re.compile(r"(#{1,6}) |\*\*[^*]+\*\*:? *$")
_BOLD_LEVEL = 7


def parse_edits(artifact: Artifact, reply: str, home: str, files: bool = False) -> Diff:
    """Applies every edit in the reply, and raises `Rejected` if any of them cannot be made.

    `home` is the part that takes new text if the edit names none. With `files`, parts can be made
    and deleted. A reply that declines to edit is rejected as "no_edit", with the model's reason.
    """
    reply = split_reasoning(reply)[0].replace("\r\n", "\n").strip()
    if len(reply) > LONGEST_REPLY:
        raise Rejected("too_long", f"the reply is over {LONGEST_REPLY:,} characters")
    found = find_tags(reply, *EDITS, *_REMARKS, empty=("delete", "no_edit"))
    prose, edits = remove_tags(reply, found).strip(), [tag for tag in found if _is_edit(tag)]
    edits = edits or [
        tag for tag in find_tags(prose, *EDITS) if _is_edit(tag)
    ]  # those in backticks
    if len(edits) > MOST_EDITS:
        raise Rejected("too_long", f"the reply has more than {MOST_EDITS} edits")
    if name := find_unclosed_tag(prose, *EDITS):
        raise Rejected("unreadable", f"<{name}> is never closed")
    why = one_line(" ".join(tag.text() for tag in found if tag.name == "why"), REASON_CHARS)
    drafts = {key: TextEditBuffer(text) for key, text in artifact.items()}
    for tag in {(tag.name, str(tag.attributes), tag.body): tag for tag in edits}.values():
        _apply(drafts, tag, home, files)
    if not edits and not _apply_untagged(drafts, prose, home, found):
        remarks = " ".join(tag.text() for tag in found if tag.name != "why")
        raise Rejected("no_edit", why or one_line(f"{prose} {remarks}", REASON_CHARS))
    texts = {key: draft.text for key, draft in drafts.items()}
    changed = {k: texts.get(k) for k in {**artifact, **texts} if texts.get(k) != artifact.get(k)}
    return Diff(changed, why)


def whole_prompt(body: str, old: str) -> str:
    """The text of a tag that holds a whole prompt, without a fence that the model put round it."""
    text = unescape_xml(body, old).strip("\n")
    return _complete(strip_fence(text) if strip_fence(old) == old else text, old)


def fenced_prompt(blocks: list[CodeFence], old: str) -> str | None:
    """The last block that is a whole new version of `old`. A lone block may be wholly new."""
    blocks = [each for each in blocks if each.language != "diff"]
    changed = [each for each in blocks if each.body.strip() not in old] or blocks
    wholes = [each for each in changed if _is_whole(each, old)]
    if not wholes and len(blocks) == 1 and not _ADDITION.search(blocks[0].label):
        wholes = [each for each in blocks if not each.label or 2 * len(each.body) >= len(old)]
    wholes.sort(key=lambda each: (_kept(old, each.body) > 0.5, each.language != "json"))
    return _complete(wholes[-1].body, old) if wholes else None


def _complete(text: str, old: str) -> str:
    if _ELISION.search(text) and not _ELISION.search(old):
        raise Rejected("unreadable", "the new text leaves parts out; write all of it")
    return text


def _is_edit(tag: XmlTag) -> bool:
    if tag.name == "delete" or not tag.body:
        return tag.name in EDITS and (bool(tag.attributes or tag.body) or not tag.inline)
    is_refusal = (
        tag.name == "add" and len(split_words(tag.body)) <= 4 and declines_to_edit(tag.body)
    )
    return tag.name in EDITS and not is_refusal


def _apply(drafts: dict[str, TextEditBuffer], tag: XmlTag, home: str, files: bool) -> None:
    part = tag.attributes.get("part", "")
    if part not in drafts:
        part = next((key for key in drafts if key.casefold() == part.casefold()), part)
    named = {part: drafts[part]} if part in drafts else drafts
    inner = find_tags(tag.body, "old", "after", "new")
    if tag.name == "delete" and not tag.body.strip():
        if not files or drafts.pop(part, None) is None:
            raise Rejected("unreadable", f"there is no file {part!r} to delete")
    elif tag.name in ("remove", "delete"):
        replace_quoted([*named.values()], read_tag(tag.body, "old") or tag.body, "")
    elif tag.name == "replace" or (tag.name == "insert" and inner):
        quoting = "old" if tag.name == "replace" else "after"
        olds, news = ([each.body for each in inner if each.name == n] for n in (quoting, "new"))
        if not olds or len(olds) != len(news):
            raise Rejected("unreadable", f"<{tag.name}> needs one <{quoting}> and one <new>")
        for old, new in zip(olds, news, strict=True):
            replace_quoted([*named.values()], old, new, keep=tag.name == "insert")
    elif not tag.text().strip(". \n"):
        raise Rejected("unreadable", f"<{tag.name}> holds no text")
    elif files and part and part not in drafts:
        drafts[part] = TextEditBuffer(f"{tag.text()}\n")
    else:
        key = part if part and len(drafts) > 1 else home
        anchor = next(filter(None, map(tag.attributes.get, _ANCHORS)), "")
        if anchor and not part:
            holders = (k for k in (home, *drafts) if k in drafts and _holds(drafts[k], anchor))
            key = next(holders, home)
        draft = drafts.setdefault(key, TextEditBuffer(""))
        if tag.name == "rewrite":
            draft.rewrite(whole_prompt(tag.body, draft.original))
        else:
            draft.add(tag.text(draft.original), anchor)


def _holds(draft: TextEditBuffer, anchor: str) -> bool:
    return any(line_quoted(text, anchor) is not None for text in (draft.text, draft.original))


def _apply_untagged(
    drafts: dict[str, TextEditBuffer], prose: str, home: str, found: list[XmlTag]
) -> bool:
    """Reads a fenced prompt, a fenced snippet or a bare sentence. False if it declines to edit."""
    draft, names = drafts.setdefault(home, TextEditBuffer("")), {tag.name for tag in found}
    if "no_edit" in names or (names and not prose):
        return False
    if draft.text.strip() and prose.startswith(draft.text.strip()):
        draft.rewrite(prose)
        return True
    blocks = [b for b in find_fences(prose, prose=True) if b.body.strip() and b.language != "diff"]
    if len(blocks) > MOST_EDITS:
        raise Rejected("too_long", f"the reply has more than {MOST_EDITS} blocks")
    wholes: dict[str, list[CodeFence]] = {}
    for block in blocks:
        key = max(drafts, key=lambda k: (_kept(drafts[k].text, block.body) > 0.5, k == home))
        if block.body.strip() != drafts[key].text.strip() and _is_whole(block, drafts[key].text):
            wholes.setdefault(key, []).append(block)
    for key, versions in wholes.items():
        drafts[key].rewrite(fenced_prompt(versions, drafts[key].text) or "")
    if wholes:
        return True
    if "wrong_label" in names or declines_to_edit(prose):
        return False
    if len(blocks) == 1 and blocks[0].body.strip() == draft.text.strip():
        return True
    if blocks:
        if len(blocks) > 1 or not _is_snippet(blocks[0], draft.text):
            detail = "a fenced block is neither the whole text nor plainly an addition; use tags"
            raise Rejected("unreadable", detail)
        draft.add(blocks[0].body)
        return True
    sentence = "\n" not in prose and len(prose) <= LONGEST_BARE and not prose.startswith("<")
    one_word = prose.isascii() and " " not in prose
    is_remark = is_small_talk(prose) or _COMMENT.search(prose) or prose.endswith(("?", ":"))
    if not sentence or one_word or is_remark:
        raise Rejected("unreadable", f"no edit in {one_line(prose)!r}")
    draft.add(prose)
    return True


def _kept(text: str, block: str) -> float:
    """The share of the words of a prompt's instructions that a block repeats."""
    every = set(split_words(split_examples(text)[0]))
    telling = {word for word in every if len(word) > 3} or every
    return len(telling & set(split_words(block))) / max(1, len(telling))


def _is_whole(block: CodeFence, text: str) -> bool:
    instructions, body = split_examples(text)[0].strip(), block.body.strip()
    kept, is_short = _kept(text, body), body.count("\n") < SNIPPET_LINES
    called_whole, share = _WHOLE.search(block.label), len(body) / max(1, len(instructions))
    if instructions in body:
        return True
    if body in text:  # a quotation
        return False
    if _ADDITION.search(block.label) and not called_whole and (is_short or kept < 0.8):
        return False
    placeholders, given = (set(PLACEHOLDER.findall(each)) for each in (instructions, body))
    if placeholders and not placeholders & given:
        return kept > 0.5 and not is_short
    if is_short:
        return kept > 0.5 or (kept > 0 and share >= 0.5 and bool(called_whole or placeholders))
    return kept > 0.5 or share >= 0.5 or bool(called_whole or placeholders)


def _is_snippet(block: CodeFence, text: str) -> bool:
    """A block that rewords lines of the prompt is no addition: it would contradict them."""
    lines, known = block.body.strip().split("\n"), [line[:300] for line in text.split("\n")]
    if _ADDITION.search(block.label):
        return True
    return len(lines) <= SNIPPET_LINES and not any(
        get_close_matches(line[:300], known, n=1, cutoff=0.8) for line in lines
    )


class TextEditBuffer:
    """A text under edit. It records where in the original each of its characters came from."""

    def __init__(self, text: str) -> None:
        self.original = self.text = text
        self._origins = [*range(len(text))]

    def rewrite(self, text: str) -> None:
        """Replaces all of the text, and keeps its final line breaks."""
        self._splice(0, len(self.text.rstrip("\n")), text.strip("\n"))

    def add(self, lines: str, anchor: str = "") -> None:
        """Adds lines after the line that `anchor` quotes or, without one, in the usual place."""
        lines, number = _tidy(lines), self._line_of(anchor)
        old = self.text
        new = insert_line(old, lines) if number is None else with_line_after(old, lines, number)
        grown = len(new) - len(old)
        start = _shared(old, new)
        while start and old[start - 1] == new[start - 1 + grown] and old[start - 1] != "\n":
            start -= 1  # the addition begins as the next line does
        self.text = new
        self._origins[start:start] = [_ADDED] * grown

    def _line_of(self, anchor: str) -> int | None:
        """Earlier additions below a line are passed over, so that additions keep their order."""
        number = line_quoted(self.text, anchor)
        if number is None and (was := line_quoted(self.original, anchor)) is not None:
            end = len("\n".join(self.original.split("\n")[: was + 1]))
            below = (at for at, origin in enumerate(self._origins) if origin >= end)
            number = self.text.count("\n", 0, next(below, len(self.text)))
        if number is None:
            return None
        lines = self.text.split("\n")
        position = len("\n".join(lines[: number + 1])) + 1
        while not lines[number].startswith("#") and self._origins[position : position + 1] == [
            _ADDED
        ]:
            number += 1
            position += len(lines[number]) + 1
        return number

    def replace(self, start: int, end: int, new: str) -> None:
        """Replaces a span of the present text. Removing whole lines leaves no blank line."""
        text = self.text
        opening = text.rfind("\n", 0, start) + 1
        starts_line = not text[opening:start].strip()
        if not new and starts_line and text[end : end + 1] in ("", "\n"):
            start, end = (opening, end + 1) if end < len(text) else (max(0, opening - 1), end)
        elif starts_line and new[:1].isspace():  # the new text brings its own indentation
            start = opening
        else:
            new = new.lstrip()
        self._splice(start, end, new)

    def replace_original(self, start: int, end: int, new: str) -> None:
        """Replaces a span of the original, and keeps what earlier edits did in and around it."""
        olds, news = (re.findall(r"\w+|\W", t) for t in (self.original[start:end], new.lstrip()))
        head = _shared(olds, news)
        tail = _shared(olds[head:][::-1], news[head:][::-1])
        first = start + len("".join(olds[:head]))
        last = start + len("".join(olds[: len(olds) - tail]))
        changed = "".join(news[head : len(news) - tail])
        places = [at for at, origin in enumerate(self._origins) if first <= origin < last]
        if len(places) < last - first:
            quoted = one_line(self.original[start:end])
            raise Rejected("ambiguous", f"two edits change {quoted!r}; make them one")
        if not places:
            below = (at for at, origin in enumerate(self._origins) if origin >= first)
            at = next(below, len(self.text))
            return self._splice(at, at, changed)
        span = range(places[0], places[-1] + 1)
        added = "".join(self.text[at] for at in span if self._origins[at] < 0).strip("\n")
        if not new:
            return self.replace(span.start, span.stop, added)
        return self._splice(span.start, span.stop, f"{changed}\n{added}" if added else changed)

    def _splice(self, start: int, end: int, new: str) -> None:
        self.text = self.text[:start] + new + self.text[end:]
        self._origins[start:end] = [_REPLACED] * len(new)


def replace_quoted(
    drafts: Sequence[TextEditBuffer], old: str, new: str, keep: bool = False
) -> None:
    """Replaces the one place that `old` quotes. With `keep`, `new` goes below it instead."""
    source = "\n".join(draft.original for draft in drafts)
    if not (old := old.strip()) or not (quoted := unescape_xml(old, source).strip()):
        raise Rejected("unreadable", "an edit does not quote the text that it changes")
    now = _places([draft.text for draft in drafts], old, quoted)
    before = now if len(now) == 1 else _places([draft.original for draft in drafts], old, quoted)
    if len(before) != 1:
        if count := len(now or before):
            raise Rejected("ambiguous", f"{one_line(old)!r} occurs {count} times; quote more")
        nearest = get_close_matches(quoted[:500], source.split("\n"), n=1, cutoff=0.3)
        hint = f"; the nearest line is {one_line(nearest[0], 200)!r}" if nearest else ""
        raise Rejected("text_not_found", f"{one_line(old)!r} is not in the text{hint}")
    ((number, start, end),) = before
    draft, new = drafts[number], _tidy(unescape_xml(new, source))
    text, replace = (
        (draft.text, draft.replace) if len(now) == 1 else (draft.original, draft.replace_original)
    )
    replace(start, end, f"{text[start:end]}\n{new}" if keep else new)


def _places(texts: Sequence[str], old: str, quoted: str) -> list[tuple[int, int, int]]:
    """Exact matches or, if there are none, matches up to typography, entities and spacing."""
    loose = (
        r"\s++" if token.isspace() else _PATTERNS.get(token, re.escape(token))
        for token in _TOKEN.findall(quoted)
    )
    places = []
    for pattern in (re.escape(old), "".join(loose)):
        matches = ((n, m) for n, text in enumerate(texts) for m in re.finditer(pattern, text))
        if places := [(number, *match.span()) for number, match in matches]:
            break
    return places


def _shared(one: Sequence[str], other: Sequence[str]) -> int:
    """The length of the start that two sequences have in common."""
    differences = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _tidy(lines: str) -> str:
    """Drops blank lines at both ends, and the single space that may follow a tag.

    If the closing tag is indented, the indentation is the XML's and not the text's.
    """
    lines = dedent(lines) if lines.rpartition("\n")[2].isspace() else lines
    return re.sub(r"\A(?:[ \t]*\n)+|\A (?=\S)", "", lines.rstrip())


def part_blamed(failure: Rollout, parts: Container[str], otherwise: str) -> str:
    named = failure.score and failure.score.component
    return named if named and named in parts else otherwise


def insert_line(text: str, line: str) -> str:
    examples = f"\n\n{text}".find(f"\n\n{EXAMPLE_START}")
    spot = examples if examples >= 0 else _input_paragraph(text)
    if spot is None:
        return append_lines(text, line)
    above = text[:spot].rstrip("\n")
    return append_lines(above, line) + (text[len(above) :] if above else f"\n\n{text}")


def line_quoted(text: str, anchor: str) -> int | None:
    """The number, from 0, of the line that `anchor` quotes in whole, by its start or in part.

    Letter case, punctuation and Markdown are ignored, and a heading wins a tie.
    """
    if not (
        wanted := " ".join(split_words(unescape_xml(anchor, text).strip().rpartition("\n")[2]))
    ):
        return None
    lines, levels, ranks = text.split("\n"), _headings(text), []
    for number, line in enumerate(lines):
        if f" {wanted}" in f" {(said := ' '.join(split_words(line)))}":
            is_exact, is_prefix = line.strip() == anchor, said.startswith(wanted)
            ranks.append((said == wanted, is_prefix, number in levels, is_exact, -number))
    return -max(ranks)[-1] if ranks else None


def with_line_after(text: str, line: str, number: int) -> str:
    """Puts `line` below the line of this number or, if that is a heading, at its section's end.

    A rule goes before any subsection, since it would be read as part of that. A new heading goes
    after the subsections.
    """
    lines, levels = text.split("\n"), _headings(text)
    if number not in levels:
        return "\n".join([*lines[: number + 1], line, *lines[number + 1 :]])
    own = _headings(line).get(0)
    deepest = max(levels[number], own or 6)
    end = next((n for n, level in levels.items() if n > number and level <= deepest), len(lines))
    section, line = "\n".join(lines[number:end]), f"\n{line}" if own else line
    body = section.rstrip("\n")
    last = end == len(lines) or f"\n\n{EXAMPLE_START}" in body
    grown = insert_line(body, line) if last else append_lines(body, line)
    return "\n".join([*lines[:number], grown + section[len(body) :], *lines[end:]])


def _headings(text: str) -> dict[int, int]:
    """The level of each heading outside fences and worked examples, by its line's number."""
    levels, fenced, example = {}, False, False
    for number, line in enumerate(text.split("\n")):
        example = line == "<example>" or (example and line != "</example>")
        fenced ^= is_fence(line) and not example
        if not fenced and not example and (found := _HEADING.match(line)):
            levels[number] = len(found[1]) if found[1] else _BOLD_LEVEL
    return levels


def insert_example(text: str, prompt: str, answer: str) -> str:
    return insert_example_block(text, format_example(prompt, answer))


def insert_example_block(text: str, example: str) -> str:
    spot = _input_paragraph(text, fallback=0)
    if spot is None:
        return append_lines(text, f"\n{example}") if text else example
    return f"{text[:spot]}{example}\n\n{text[spot:]}"


def _input_paragraph(text: str, fallback: int | None = None) -> int | None:
    """Where the last paragraph starts, if it has a placeholder; `fallback` if it is alone."""
    last = text.rstrip("\n").rfind("\n\n")
    paragraph = text[last + 2 :] if last >= 0 else text
    if paragraph.startswith(EXAMPLE_START) or not PLACEHOLDER.search(paragraph):
        return None
    return last + 2 if last >= 0 else fallback
