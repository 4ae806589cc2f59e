"""Cuts a document into passages, at its headings and paragraphs."""

from __future__ import annotations

import re
from collections.abc import Iterator

# Sizes are in UTF-8 bytes, which follow tokens across scripts better than characters do.
LONGEST = 800
SHORT = 200  # a paragraph below this, such as a formula or a lead-in, is joined to the next
HEADINGS = 300

_FENCED = r"^ {0,3}(?P<fence>```|~~~)[^`\n]*\n(?s:.*?)(?:^ {0,3}(?P=fence)|\Z)"
_HASHED = r"^(?P<hashes>#{1,6})[ \t]+(?P<hashed>\S.{0,150})$"
_UNDERLINED = r"(?P<underlined>\S.{0,150})\n(?P<rule>%s)(?P=rule){2,}[ \t]*$"
_ALONE = r"(?:\A\n?|(?<=\n\n))"
_MARKDOWN = re.compile(f"{_FENCED}|{_HASHED}|{_ALONE}{_UNDERLINED % '[=-]'}", re.MULTILINE)
_REST = re.compile(rf"{_ALONE}(?P<over>[-=~^*#+]{{3,}}\n *)?{_UNDERLINED % '[-=~^*#+]'}", re.M)
_LATEX = re.compile(
    r"\\(?P<command>chapter|(?:sub){0,2}section)\*?(?:\[[^]\n]{0,150}\])?"
    r"\{(?P<braced>(?:[^{}]|\{[^{}]{0,150}\}){1,150})\} *"
)
_HEADING = {".rst": _REST, ".tex": _LATEX} | dict.fromkeys(
    [".md", ".markdown", ".mdx", ".txt"], _MARKDOWN
)
# Where a text may be cut, best first: at paragraphs, sentences, lines, words, anywhere.
_CUTS = r"(?<=\n\n)", r"(?<=[.!?]\s)|(?<=\u3002)", r"(?<=\n)", r"(?<= )", r"(?s)(.{1,100})"


def passages(text: str, suffix: str) -> Iterator[str]:
    """Each starts with the headings above it. `suffix` is the file's, which tells their syntax."""
    text = "\n".join(line.rstrip() for line in text.splitlines())
    if suffix == ".tex":
        text = re.sub(r"(?m)^[ \t]*%.*\n?", "", text).split("\\begin{document}", 1)[-1]
        text = text.replace("\\end{document}", "")
    for titles, body in _sections(text, _HEADING.get(suffix)):
        while len(titles) > 1 and _size(" > ".join(titles)) > HEADINGS:
            del titles[0]
        context = " > ".join(titles)
        pieces = [p.strip("\n").rstrip() for p in _cut(body, max(SHORT, LONGEST - _size(context)))]
        for piece in [piece for piece in pieces if piece] or [""]:
            if passage := f"{context}\n{piece}".strip("\n"):
                yield passage


def _sections(text: str, heading: re.Pattern[str] | None) -> Iterator[tuple[list[str], str]]:
    """A heading with no text of its own is a section only if no other lies under it."""
    above: dict[int, str] = {}
    rules: list[str] = []
    start = 0
    for match in heading.finditer(text) if heading else ():
        if found := _level_and_title(match.groupdict(), rules):
            level, title = found
            body, start = text[start : match.start()], match.end()
            if body.strip() or level <= max(above, default=-1):
                yield list(above.values()), body
            above = {n: each for n, each in above.items() if n < level} | {level: title}
    yield list(above.values()), text[start:]


def _level_and_title(parts: dict[str, str], rules: list[str]) -> tuple[int, str] | None:
    if parts.get("hashes"):
        return len(parts["hashes"]), re.sub(r" #+$", "", parts["hashed"])
    if command := parts.get("command"):
        return command.count("sub") + (command != "chapter"), " ".join(parts["braced"].split())
    if not (rule := parts.get("rule")):
        return None  # a block of code
    if "over" not in parts:
        return 1 if rule == "=" else 2, parts["underlined"]
    if (style := rule * (2 if parts["over"] else 1)) not in rules:
        rules.append(style)  # reST ranks its styles in the order in which they appear
    return rules.index(style), parts["underlined"]


def _cut(text: str, limit: int, depth: int = 0) -> Iterator[str]:
    held, size = "", 0
    for part in re.split(_CUTS[depth], text):
        own = _size(part)
        if own > limit and depth + 1 < len(_CUTS):
            yield held
            *whole, held = _cut(part, limit, depth + 1)
            yield from whole
            size = _size(held)
        elif size + own > limit or (depth == 0 and size >= SHORT):
            yield held
            held, size = part, own
        else:
            held, size = held + part, size + own
    yield held


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))
