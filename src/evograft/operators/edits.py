"""Parses the edits in a reflector's reply, and applies them to an artifact's texts."""

from __future__ import annotations

import re
from collections.abc import Sequence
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
from evograft.core.prompts import (
    EXAMPLE_START,
    LAST_TURN_START,
    format_example,
    read_template,
    split_examples,
)
from evograft.core.templates import PLACEHOLDER
from evograft.core.text import append_lines, one_line, split_words

MAX_REPLY_CHARS = 200_000
MAX_EDITS = 200
MAX_UNTAGGED_CHARS = 400  # longer untagged text is commentary, not a rule
REASON_CHARS = 600
SNIPPET_LINES = 2
EDIT_TAGS = ("add", "remove", "replace", "insert", "delete", "rewrite")
_REMARK_TAGS = ("why", "no_edit", "wrong_label")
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
_COMMENTARY = re.compile(  # a sentence about the reflector's work, and not a rule for the assistant
    r"(?i)\b(?:(?:the|this|these) (?:current )?(?:prompt|instructions|failures?|gold)"
    r"|(?:an|any|no) edit|mislabell?ed|labell?ing error|label noise)\b"
)

_REPLACED, _ADDED = -1, -2  # the origins of characters that are not from the original
_VARIANTS = (  # a quotation may use any sign of a group for another
    ("'", "\u2018", "\u2019", "&apos;", "&#39;", "&#x27;"),
    ('"', "“", "”", "&quot;", "&#34;"),
    ("-", "\u2013", "\u2014"),
    ("...", "…"),
    ("<", "&lt;"),
    (">", "&gt;"),
    ("&amp;", "&"),
)
_PATTERNS = {
    sign: f"(?:{'|'.join(map(re.escape, signs))})" for signs in _VARIANTS for sign in signs
}
_TOKEN = re.compile("|".join([*map(re.escape, _PATTERNS), r"\s+", "."]))

_HEADING = re.compile(r"(#{1,6}) |\*\*[^*]+\*\*:? *$")
_BOLD_LEVEL = 7


def parse_edits(artifact: Artifact, reply: str, default_key: str, files: bool = False) -> Diff:
    """Apply every edit in a reply, or raise `Rejected` if any of them cannot be applied.

    `default_key` takes new text if an edit names no part. With `files`, parts can be created and
    deleted. A reply that declines to edit is rejected as "no_edit", with the model's reason.
    """
    reply = split_reasoning(reply)[0].replace("\r\n", "\n").strip()
    if len(reply) > MAX_REPLY_CHARS:
        raise Rejected("too_long", f"the reply is over {MAX_REPLY_CHARS:,} characters")
    found = find_tags(reply, *EDIT_TAGS, *_REMARK_TAGS, empty=("delete", "no_edit"))
    prose, edits = remove_tags(reply, found).strip(), [tag for tag in found if _is_edit(tag)]
    if not edits:  # they may be in backticks
        edits = [tag for tag in find_tags(prose, *EDIT_TAGS) if _is_edit(tag)]
    if len(edits) > MAX_EDITS:
        raise Rejected("too_long", f"the reply has more than {MAX_EDITS} edits")
    if name := find_unclosed_tag(prose, *EDIT_TAGS):
        raise Rejected("unreadable", f"<{name}> is never closed")
    why = one_line(" ".join(tag.text() for tag in found if tag.name == "why"), REASON_CHARS)
    buffers = {key: TextEditBuffer(text) for key, text in artifact.items()}
    for tag in {(tag.name, str(tag.attributes), tag.body): tag for tag in edits}.values():
        _apply_tag(buffers, tag, default_key, files)
    if not edits and not _apply_untagged(buffers, prose, default_key, found):
        remarks = " ".join(tag.text() for tag in found if tag.name != "why")
        raise Rejected("no_edit", why or one_line(f"{prose} {remarks}", REASON_CHARS))
    texts = {key: buffer.text for key, buffer in buffers.items()}
    changed = {k: texts.get(k) for k in {**artifact, **texts} if texts.get(k) != artifact.get(k)}
    return Diff(changed, why)


def parse_whole_text(body: str, old: str) -> str:
    """Read a tag's body as a new version of `old`, without a fence that the model put round it."""
    text = unescape_xml(body, old).strip("\n")
    return _reject_elision(strip_fence(text) if strip_fence(old) == old else text, old)


def choose_fenced_text(blocks: list[CodeFence], old: str) -> str | None:
    """Return the last block that is a new version of `old`. A lone block need not resemble it."""
    blocks = [each for each in blocks if each.language != "diff"]
    changed = [each for each in blocks if each.body.strip() not in old] or blocks
    rewrites = [each for each in changed if _is_whole_text(each, old)]
    if not rewrites and len(blocks) == 1 and not _ADDITION.search(blocks[0].label):
        rewrites = [each for each in blocks if not each.label or 2 * len(each.body) >= len(old)]
    rewrites.sort(key=lambda each: (_word_overlap(old, each.body) > 0.5, each.language != "json"))
    return _reject_elision(rewrites[-1].body, old) if rewrites else None


def _reject_elision(text: str, old: str) -> str:
    if _ELISION.search(text) and not _ELISION.search(old):
        raise Rejected("unreadable", "the new text leaves parts out; write all of it")
    return text


def _is_edit(tag: XmlTag) -> bool:
    if tag.name == "delete" or not tag.body:
        return tag.name in EDIT_TAGS and (bool(tag.attributes or tag.body) or not tag.inline)
    is_refusal = (
        tag.name == "add" and len(split_words(tag.body)) <= 4 and declines_to_edit(tag.body)
    )
    return tag.name in EDIT_TAGS and not is_refusal


def _apply_tag(
    buffers: dict[str, TextEditBuffer], tag: XmlTag, default_key: str, files: bool
) -> None:
    part = tag.attributes.get("part", "")
    if part not in buffers:
        part = next((key for key in buffers if key.casefold() == part.casefold()), part)
    named = {part: buffers[part]} if part in buffers else buffers
    inner = find_tags(tag.body, "old", "after", "new")
    if tag.name == "delete" and not tag.body.strip():
        if not files or buffers.pop(part, None) is None:
            raise Rejected("unreadable", f"there is no file {part!r} to delete")
    elif tag.name in ("remove", "delete"):
        _replace_quoted([*named.values()], read_tag(tag.body, "old") or tag.body, "")
    elif tag.name == "replace" or (tag.name == "insert" and inner):
        quoting = "old" if tag.name == "replace" else "after"
        olds, news = ([each.body for each in inner if each.name == n] for n in (quoting, "new"))
        if not olds or len(olds) != len(news):
            raise Rejected("unreadable", f"<{tag.name}> needs one <{quoting}> and one <new>")
        for old, new in zip(olds, news, strict=True):
            _replace_quoted([*named.values()], old, new, keep=tag.name == "insert")
    elif not tag.text().strip(". \n"):
        raise Rejected("unreadable", f"<{tag.name}> holds no text")
    elif files and part and part not in buffers:
        buffers[part] = TextEditBuffer(f"{tag.text()}\n")
    else:
        key = part if part and len(buffers) > 1 else default_key
        anchor = next(filter(None, map(tag.attributes.get, _ANCHORS)), "")
        if anchor and not part:
            holders = (
                k
                for k in (default_key, *buffers)
                if k in buffers and _has_anchor(buffers[k], anchor)
            )
            key = next(holders, default_key)
        buffer = buffers.setdefault(key, TextEditBuffer(""))
        if tag.name == "rewrite":
            buffer.rewrite(parse_whole_text(tag.body, buffer.original))
        else:
            buffer.add(tag.text(buffer.original), anchor)


def _has_anchor(buffer: TextEditBuffer, anchor: str) -> bool:
    return any(_find_line(text, anchor) is not None for text in (buffer.text, buffer.original))


def _apply_untagged(
    buffers: dict[str, TextEditBuffer], prose: str, default_key: str, found: list[XmlTag]
) -> bool:
    """Apply a fenced prompt, a fenced snippet or a bare sentence. Return False for no edit."""
    buffer, names = buffers.setdefault(default_key, TextEditBuffer("")), {tag.name for tag in found}
    if "no_edit" in names or (names and not prose):
        return False
    if buffer.text.strip() and prose.startswith(buffer.text.strip()):
        buffer.rewrite(prose)
        return True
    blocks = [b for b in find_fences(prose, prose=True) if b.body.strip() and b.language != "diff"]
    if len(blocks) > MAX_EDITS:
        raise Rejected("too_long", f"the reply has more than {MAX_EDITS} blocks")
    rewrites: dict[str, list[CodeFence]] = {}
    for block in blocks:
        key = max(
            buffers,
            key=lambda k: (_word_overlap(buffers[k].text, block.body) > 0.5, k == default_key),
        )
        if block.body.strip() != buffers[key].text.strip() and _is_whole_text(
            block, buffers[key].text
        ):
            rewrites.setdefault(key, []).append(block)
    for key, versions in rewrites.items():
        buffers[key].rewrite(choose_fenced_text(versions, buffers[key].text) or "")
    if rewrites:
        return True
    if "wrong_label" in names or declines_to_edit(prose):
        return False
    if len(blocks) == 1 and blocks[0].body.strip() == buffer.text.strip():
        return True
    if blocks:
        if len(blocks) > 1 or not _is_snippet(blocks[0], buffer.text):
            detail = "a fenced block is neither the whole text nor plainly an addition; use tags"
            raise Rejected("unreadable", detail)
        buffer.add(blocks[0].body)
        return True
    sentence = "\n" not in prose and len(prose) <= MAX_UNTAGGED_CHARS and not prose.startswith("<")
    one_word = prose.isascii() and " " not in prose
    is_remark = is_small_talk(prose) or _COMMENTARY.search(prose) or prose.endswith(("?", ":"))
    if not sentence or one_word or is_remark:
        raise Rejected("unreadable", f"no edit in {one_line(prose)!r}")
    buffer.add(prose)
    return True


def content_words(text: str) -> frozenset[str]:
    """Return the words of more than three letters or, if there are none, all the words."""
    words = split_words(text)
    return frozenset([word for word in words if len(word) > 3] or words)


def _word_overlap(text: str, block: str) -> float:
    """Return the share of the content words of a prompt's instructions that a block repeats."""
    words = content_words(split_examples(text)[0])
    return len(words.intersection(split_words(block))) / max(1, len(words))


def _is_whole_text(block: CodeFence, text: str) -> bool:
    """Whether a block is a new version of the whole text, not a quotation or an addition."""
    instructions, body = split_examples(text)[0].strip(), block.body.strip()
    kept, is_short = _word_overlap(text, body), body.count("\n") < SNIPPET_LINES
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
    """Whether a block is an addition. One that rewords existing lines would contradict them."""
    lines, known = block.body.strip().split("\n"), [line[:300] for line in text.split("\n")]
    if _ADDITION.search(block.label):
        return True
    return len(lines) <= SNIPPET_LINES and not any(
        get_close_matches(line[:300], known, n=1, cutoff=0.8) for line in lines
    )


class TextEditBuffer:
    """Applies a series of edits to a text. Each may quote the original or the edited text.

    To allow that, it records the position in the original of each of its characters.
    """

    def __init__(self, text: str) -> None:
        self.original = self.text = text
        self._origins = [*range(len(text))]

    def rewrite(self, text: str) -> None:
        """Replace all of the text, but keep its final line breaks."""
        self._splice(0, len(self.text.rstrip("\n")), text.strip("\n"))

    def add(self, lines: str, anchor: str = "") -> None:
        """Add lines after the line that `anchor` quotes or, without one, by `insert_line`."""
        lines, number = _trim(lines), self._find_anchor(anchor)
        old = self.text
        new = insert_line(old, lines) if number is None else _insert_after(old, lines, number)
        grown = len(new) - len(old)
        start = _common_prefix_length(old, new)
        while start and old[start - 1] == new[start - 1 + grown] and old[start - 1] != "\n":
            start -= 1  # the addition starts with the same characters as the next line
        self.text = new
        self._origins[start:start] = [_ADDED] * grown

    def _find_anchor(self, anchor: str) -> int | None:
        """Return the line to insert after. Skip earlier additions, so that they stay in order."""
        number = _find_line(self.text, anchor)
        if number is None and (was := _find_line(self.original, anchor)) is not None:
            end = len("\n".join(self.original.split("\n")[: was + 1]))
            below = (at for at, origin in enumerate(self._origins) if origin >= end)
            number = self.text.count("\n", 0, next(below, len(self.text)))
        if number is None:
            return None
        lines = self.text.split("\n")
        position = len("\n".join(lines[: number + 1])) + 1
        while (
            not lines[number].startswith("#") and _ADDED in self._origins[position : position + 1]
        ):
            number += 1
            position += len(lines[number]) + 1
        return number

    def replace(self, start: int, end: int, new: str) -> None:
        """Replace a span of the edited text. Removing whole lines leaves no blank line."""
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
        """Replace a span of the original, and keep what earlier edits did in and around it."""
        olds, news = (re.findall(r"\w+|\W", t) for t in (self.original[start:end], new.lstrip()))
        head = _common_prefix_length(olds, news)
        tail = _common_prefix_length(olds[head:][::-1], news[head:][::-1])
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


def _replace_quoted(
    buffers: Sequence[TextEditBuffer], old: str, new: str, keep: bool = False
) -> None:
    """Replace the one passage that `old` quotes. With `keep`, put `new` below it instead."""
    source = "\n".join(buffer.original for buffer in buffers)
    if not (old := old.strip()) or not (quoted := unescape_xml(old, source).strip()):
        raise Rejected("unreadable", "an edit does not quote the text that it changes")
    now = _find_quote([buffer.text for buffer in buffers], old, quoted)
    before = (
        now if len(now) == 1 else _find_quote([buffer.original for buffer in buffers], old, quoted)
    )
    if len(before) != 1:
        if count := len(now or before):
            raise Rejected("ambiguous", f"{one_line(old)!r} occurs {count} times; quote more")
        nearest = get_close_matches(quoted[:500], source.split("\n"), n=1, cutoff=0.3)
        hint = f"; the nearest line is {one_line(nearest[0], 200)!r}" if nearest else ""
        raise Rejected("text_not_found", f"{one_line(old)!r} is not in the text{hint}")
    ((number, start, end),) = before
    buffer, new = buffers[number], _trim(unescape_xml(new, source))
    text, replace = (
        (buffer.text, buffer.replace)
        if len(now) == 1
        else (buffer.original, buffer.replace_original)
    )
    replace(start, end, f"{text[start:end]}\n{new}" if keep else new)


def _find_quote(texts: Sequence[str], old: str, quoted: str) -> list[tuple[int, int, int]]:
    """Return (text number, start, end) of exact matches, or else ignore typography and spacing."""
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


def _common_prefix_length(one: Sequence[str], other: Sequence[str]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _trim(lines: str) -> str:
    """Remove blank lines at both ends, and the single space that may follow a tag.

    If the closing tag is indented, the indentation belongs to the XML, so remove that too.
    """
    lines = dedent(lines) if lines.rpartition("\n")[2].isspace() else lines
    return re.sub(r"\A(?:[ \t]*\n)+|\A (?=\S)", "", lines.rstrip())


def insert_line(text: str, line: str) -> str:
    """Add a line at the end of a prompt's instructions, before its examples and its input."""
    examples = f"\n\n{text}".find(f"\n\n{EXAMPLE_START}")
    position = examples if examples >= 0 else _find_input_paragraph(text)
    if position is None:
        return append_lines(text, line)
    above = text[:position].rstrip("\n")
    return append_lines(above, line) + (text[len(above) :] if above else f"\n\n{text}")


def _find_line(text: str, anchor: str) -> int | None:
    """Return the index of the line that `anchor` quotes in whole, by its start or in part.

    Letter case, punctuation and Markdown are ignored, and a heading wins a tie.
    """
    last_line = unescape_xml(anchor, text).strip().rpartition("\n")[2]
    if not (wanted := " ".join(split_words(last_line))):
        return None
    lines, levels, ranks = text.split("\n"), _heading_levels(text), []
    for number, line in enumerate(lines):
        if f" {wanted}" in f" {(said := ' '.join(split_words(line)))}":
            is_exact, is_prefix = line.strip() == anchor, said.startswith(wanted)
            ranks.append((said == wanted, is_prefix, number in levels, is_exact, -number))
    return -max(ranks)[-1] if ranks else None


def _insert_after(text: str, line: str, number: int) -> str:
    """Put `line` below the line with this index or, if that is a heading, at its section's end.

    A rule goes before any subsection, or it would be read as part of that. A new heading goes
    after the subsections.
    """
    lines, levels = text.split("\n"), _heading_levels(text)
    if number not in levels:
        return "\n".join([*lines[: number + 1], line, *lines[number + 1 :]])
    own = _heading_levels(line).get(0)
    deepest = max(levels[number], own or 6)
    end = next((n for n, level in levels.items() if n > number and level <= deepest), len(lines))
    section, line = "\n".join(lines[number:end]), f"\n{line}" if own else line
    body = section.rstrip("\n")
    last = end == len(lines) or f"\n\n{EXAMPLE_START}" in body
    grown = insert_line(body, line) if last else append_lines(body, line)
    return "\n".join([*lines[:number], grown + section[len(body) :], *lines[end:]])


def _heading_levels(text: str) -> dict[int, int]:
    """Map the line index of each heading outside fences and worked examples to its level."""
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
    """Add a formatted example after a prompt's instructions and examples, before its input."""
    position = _find_input_paragraph(text, fallback=0)
    if position is None:
        return append_lines(text, f"\n{example}") if text else example
    return f"{text[:position]}{example}\n\n{text[position:]}"


def _find_input_paragraph(text: str, fallback: int | None = None) -> int | None:
    """Return where the last paragraph starts, if it has a placeholder, or `fallback` if alone."""
    if LAST_TURN_START in text:
        return text.rindex(LAST_TURN_START)
    last, template = text.rstrip("\n").rfind("\n\n"), read_template(text)
    paragraph = text[last + 2 :] if last >= 0 else text
    has_slot = PLACEHOLDER.search(paragraph) or template.has_tags(paragraph)
    if paragraph.startswith(EXAMPLE_START) or not has_slot:
        return None
    # A line inside a loop would be repeated, and one inside a condition would often be left out.
    return template.find_outermost_block(text, last + 2) if last >= 0 else fallback
